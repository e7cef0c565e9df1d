"""What a judge said, as a score."""

import math
import re
from collections.abc import Iterator
from typing import Any

from votesack._calling.rows import as_text
from votesack._formats.scored_form import MARKS

_MARKS = MARKS | {"correct": 1.0, "incorrect": 0.0}
_MARK = "|".join(_MARKS)
# Not a part of a word, or of a range such as 6-7.
_SCORE = rf"(?<![\w.-])(-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|{_MARK})(?!\w|[.,-]\d)"
_OUT_OF = re.compile(r"(?<=\d)\**\s*(?:/|out of)\s*\d+", re.I)
_ANNOUNCEMENT = r"\[\[|\b(?:score|rating|grade|verdict)[*\"']*\s*(?:is|of|:|=)[\s*\"':]*"
_ANNOUNCED = re.compile(f"(?:{_ANNOUNCEMENT}){_SCORE}", re.I)
_ALONE = re.compile(rf"[^\w-]*{_SCORE}\W*", re.I)
_OPENING_MARK = re.compile(rf"\W*({_MARK})[*\"']*[.,:;!]", re.I)


def score_of(verdict: Any) -> float | None:
    """A number or a mark; None unless it is clear which was meant."""
    if isinstance(verdict, int | float):
        score = float(verdict)
    elif spelt := next(_scores_in(_OUT_OF.sub("", as_text(verdict).strip())), None):
        score = _MARKS[spelt.lower()] if spelt.lower() in _MARKS else float(spelt)
    else:
        return None
    return score if math.isfinite(score) else None


def _scores_in(text: str) -> Iterator[str]:
    """The clearest first: announced, as by "Score:"; alone on the last or first line; or an opening mark."""
    yield from reversed(_ANNOUNCED.findall(text))
    lines = text.split("\n")
    for found in (_ALONE.fullmatch(lines[-1]), _ALONE.fullmatch(lines[0]), _OPENING_MARK.match(text)):
        if found:
            yield found[1]
