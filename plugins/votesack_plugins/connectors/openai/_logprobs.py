"""Each label's probability, from the log probabilities of the tokens where the reply gives its label.

A label's mass is the sum over the listed tokens that spell it, such as " A" and "a", or that start it and no
other label. Where the reply's own token starts several labels, as "very" may, the next token divides its
probability among them. The masses are scaled to sum to 1: the probabilities given that some label is said.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeAlias

from votesack_plugins.connectors.openai._labels import DECORATION, Mention, find_label

Token: TypeAlias = Mapping[str, Any]

# Some servers show a tokenizer's own marks for a space and a line end.
_MARKS = str.maketrans("▁ĠĊ", "  \n")
_GAP = re.compile(r"(?<=\w)[ _-]")


def label_probabilities(
    tokens: Sequence[Token], text: str, mention: Mention, labels: Sequence[str]
) -> dict[str, float] | None:
    """`mention` is in `text`. None if the tokens do not show that label."""
    if (first := _first_token(tokens, text, mention, labels)) is None:
        return None
    spellings = _spellings(tuple(labels))
    masses = dict.fromkeys(labels, 0.0)
    said, reach, unlisted = b"", 1.0, 0.0
    for token in tokens[first:]:
        chances = _chances(token)
        own = _bytes_of(token)
        forks = _labels_started(said + own, spellings)
        for piece, chance in chances.items():
            if piece != own or len(forks) <= 1:
                # What does not go on with a longer label ends the short one, as a full stop does after 1.
                label = _only_label(said + piece, spellings) or spellings.get(_plain(said))
                if label:
                    masses[label] += reach * chance
        # No token that is left out is likelier than the last one listed.
        unlisted = max(unlisted, reach * min(*chances.values(), 1 - sum(chances.values())))
        reach *= chances[own]
        said += own
        if len(forks) <= 1:
            break
    else:
        # The reply ended while a longer label was still possible.
        masses[mention.label] += reach
    return _completed(masses, unlisted) if masses[mention.label] > 0 else None


def _completed(masses: dict[str, float], most: float) -> dict[str, float]:
    """Labels that were not listed share what is left, up to `most` each. Then all are scaled to sum to 1."""
    unseen = [label for label, mass in masses.items() if not mass]
    share = max(0, 1 - sum(masses.values())) / max(1, len(unseen))
    masses = masses | dict.fromkeys(unseen, min(share, most))
    total = sum(masses.values())
    return {label: mass / total for label, mass in masses.items()}


def _first_token(tokens: Sequence[Token], text: str, mention: Mention, labels: Sequence[str]) -> int | None:
    """The place of the token in which the label starts. The tokens may include the model's thinking."""
    pieces = list(map(_bytes_of, tokens))
    whole = b"".join(pieces).decode(errors="surrogateescape")
    if (offset := whole.rfind(text)) >= 0:
        start = offset + mention.start
    elif (found := find_label(whole, labels)) and found.label == mention.label:
        start = found.start
    else:
        return None
    before = len(whole[:start].encode(errors="surrogateescape"))
    return sum(end <= before for end in accumulate(map(len, pieces)))


def _chances(token: Token) -> dict[bytes, float]:
    """Of the tokens that could have stood in this place, with the one that does."""
    chances: dict[bytes, float] = {}
    for other in token.get("top_logprobs") or ():
        piece = _bytes_of(other)
        chances[piece] = chances.get(piece, 0) + _probability(other)
    chances.setdefault(_bytes_of(token), _probability(token))
    return chances


def _probability(token: Token) -> float:
    """JSON has no minus infinity, and servers send null in its place."""
    return 0.0 if token["logprob"] is None else math.exp(min(token["logprob"], 0))


def _bytes_of(token: Token) -> bytes:
    """A token may be part of a character, which its text cannot show."""
    if token.get("bytes"):
        return bytes(list(token["bytes"]))
    return str(token["token"]).translate(_MARKS).encode(errors="replace")


@lru_cache(maxsize=4096)
def _plain(piece: bytes) -> bytes:
    """The form in which tokens and labels are compared."""
    text = piece.decode(errors="surrogateescape").casefold()
    return _GAP.sub(" ", text.strip(DECORATION)).encode(errors="surrogateescape")


@lru_cache(maxsize=16)
def _spellings(labels: tuple[str, ...]) -> dict[bytes, str]:
    return {spelling: label for label in labels if (spelling := _plain(label.encode()))}


def _labels_started(piece: bytes, spellings: Mapping[bytes, str]) -> list[str]:
    start = _plain(piece)
    return [label for spelling, label in spellings.items() if spelling.startswith(start)] if start else []


def _only_label(piece: bytes, spellings: Mapping[bytes, str]) -> str | None:
    """The label that this spells, or else the one that it starts."""
    started = _labels_started(piece, spellings)
    return spellings.get(_plain(piece)) or (started[0] if len(started) == 1 else None)
