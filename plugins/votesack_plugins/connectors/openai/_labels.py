"""Finds which of the declared labels a reply gives. Where that is in doubt, it gives none."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

DECORATION = " \t\r\n*_`\"'“”‘’()[]{}#>:.,!"
"""What may stand around a label: spaces, markdown, quotes and punctuation."""

_DECORATED = f"[{re.escape(DECORATION)}]*"
# Enough for the longest of the phrases below.
_CONTEXT = 40
_ANNOUNCED = re.compile(
    r"\b(?:answer|label|class|classification|category|sentiment|verdict|choice|option)"
    rf"[*_\"']*\s*(?:is\b|:|=){_DECORATED}\Z",
    re.I,
)
_DENIED = re.compile(r"(?:\b(?:not|non|never|neither|nor|than|out of)|n['’]t)[ *_\"'-]+(?:an? )?\Z", re.I)
_LISTING = re.compile(rf"{_DECORATED}(?:,|/|\||\bor\b|\band\b){_DECORATED}", re.I)
_ENDS_ITS_LINE = re.compile(r"[^\w\n]*(?:\n|\Z)")
_ENDS_ITS_CLAUSE = re.compile(r"[*_`\"'”’]*(?:[.,;:!)\]]| [-–—(])")
_GOES_ON_TO_CHOOSE = re.compile(r",? or\b", re.I)
# These labels are also plain words, as in "a good one" and "no idea", unless one of a few words follows.
_PLAIN_WORDS = ("a", "i", "no")
_CONTINUES = re.compile(r" +(?!(?:is|was|and|or|because|since|as|it|the|this|that)\b)[^\W\d]", re.I)
# One letter starts too many words to tell which was meant.
_SHORTEST_START = 2


class Mention(NamedTuple):
    label: str
    start: int
    end: int


def find_label(text: str, labels: Sequence[str], *, is_cut_off: bool = False) -> Mention | None:
    """The first of these: a label alone on the first line, the last one announced, as by "Answer:", one that
    opens the reply, or the only one that is named. A label that is denied, or one of a list, does not count.
    """
    ranked, pattern = _pattern(tuple(labels))
    named = [Mention(ranked[(found.lastindex or 1) - 1], *found.span()) for found in pattern.finditer(text)]
    if not named:
        return _begun(text, labels) if is_cut_off else None
    listed = {
        mention
        for first, second in pairwise(named)
        if first.label != second.label and _LISTING.fullmatch(text, first.end, second.start)
        for mention in (first, second)
    }
    meant = [mention for mention in named if mention not in listed and _is_meant(text, mention)]
    opening = meant[0] if meant and not text[: meant[0].start].strip(DECORATION) else None
    if opening and _ENDS_ITS_LINE.match(text, opening.end):
        return opening
    if announced := [mention for mention in meant if _ANNOUNCED.search(_before(text, mention))]:
        return announced[-1]
    if opening and _ENDS_ITS_CLAUSE.match(text, opening.end):
        return opening
    # Amid prose, a small letter is no choice: think of "e.g." or "x = b + c".
    clear = [own for own in meant if len(own.label) > 1 or text[own.start : own.end] == own.label]
    return clear[0] if len({mention.label for mention in clear}) == 1 else None


def _before(text: str, mention: Mention) -> str:
    return text[max(0, mention.start - _CONTEXT) : mention.start]


def _is_meant(text: str, mention: Mention) -> bool:
    is_plain_word = mention.label.casefold() in _PLAIN_WORDS and _CONTINUES.match(text, mention.end)
    return not (
        is_plain_word or _DENIED.search(_before(text, mention)) or _GOES_ON_TO_CHOOSE.match(text, mention.end)
    )


def _begun(text: str, labels: Sequence[str]) -> Mention | None:
    """For a reply that was cut off in its first words, such as "Neg": the one label that starts so."""
    start = text.strip(DECORATION)
    begun = [label for label in labels if label.casefold().startswith(start.casefold())]
    if len(begun) != 1 or len(start) < _SHORTEST_START:
        return None
    return Mention(begun[0], text.index(start), len(text))


@lru_cache(maxsize=16)
def _pattern(labels: tuple[str, ...]) -> tuple[list[str], re.Pattern[str]]:
    """With a group for each label. The longest go first, so that "not spam" is never taken for "spam"."""
    ranked = sorted(labels, key=len, reverse=True)
    return ranked, re.compile("|".join(map(_as_a_whole_word, ranked)), re.I)


def _as_a_whole_word(label: str) -> str:
    spelt = r"[ _-]".join(map(re.escape, re.split(r"(?<=\w)[ _-](?=\w)", label)))
    before = r"(?<![^\W_])(?<!\w['’])" if _needs_a_gap(label[0]) else ""
    after = r"(?![^\W_])(?!['’]\w)" if _needs_a_gap(label[-1]) else ""
    # 5 is no part of 4.5, -5 or 4/5.
    before += r"(?<!\d[.,/])(?<![-−])" if label[0].isdigit() else ""
    after += r"(?![.,]\d*[1-9])" if label[-1].isdigit() else ""
    return f"{before}({spelt}){after}"


def _needs_a_gap(character: str) -> bool:
    """Chinese and Japanese put none between words."""
    return character.isalnum() and unicodedata.east_asian_width(character) != "W"
