"""The one error class, limits that raise it, and the helpers that word its messages."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


class VotesackError(ValueError):
    """A mistake that the user can fix. The message names the file, row, column or option."""


class DeclinedError(VotesackError):
    """An objective or a selector cannot take this problem. The message gives its reason."""


@dataclass(frozen=True)
class Limit:
    """The most of something that an input may have."""

    most: int
    unit: str

    def check(self, amount: int, where: str) -> None:
        if amount > self.most:
            raise VotesackError(f"{where}: over the limit of {self.most:,} {self.unit}")


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer a terminal."""
    return _CONTROL.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def quoted(text: object) -> str:
    """A user's value as it appears in a message: quoted, escaped and short."""
    shown = repr(text)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = list(names)
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(map(quoted, shown[:most])) + rest


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else the choices."""
    folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.casefold()[:200], folded, n=1):
        return f"did you mean {quoted(folded[nearest[0]])}?"
    return f"choose from {listed(folded.values())}" if folded else "there are none"
