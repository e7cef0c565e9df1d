"""Finds which of the declared labels a reply gives. Where that is in doubt, it gives none."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

DECORATION = " \t\r\n*_`\"'“”‘’()[]{}#>:.,!$"
"""What may stand around a label: spaces, markdown, quotes and punctuation."""

_DECORATED = f"[{re.escape(DECORATION)}]*"
_CLOSING = r"[*_`\"'”’]*"
# As many characters before a label as a clause mostly has.
_CONTEXT = 100

# What stands before a label.
_ANNOUNCED = re.compile(
    r"(?:\b(?:answer|label|class|classification|category|sentiment|verdict|rating|score|"
    rf"(?:correct|right|best) (?:choice|option)){_CLOSING}\s*(?:is\b|:|=)|\\boxed){_DECORATED}\Z",
    re.I,
)
_DENIED = re.compile(r"(?:\b(?:not|non|never|neither|nor|than|out of)|n['’]t)[ *_\"'-]+(?:an? )?\Z", re.I)
_DOUBTED = re.compile(r"(?:\b(?:not|never|cannot|unable|hardly|whether|if)|n['’]t)\b[^.,;:!?\n]*\Z", re.I)
_STATED = re.compile(rf"\b(?:is|as){_DECORATED}\Z", re.I)
_STARTS_A_LINE = re.compile(r"(?:\A|\n)[ *(]*\Z")

# What stands between two labels, or after one.
_OR = re.compile(rf"{_DECORATED}(?:/|\||\bor\b){_DECORATED}", re.I)
_AND = re.compile(rf"{_DECORATED}(?:,|\band\b){_DECORATED}", re.I)
_HAS_A_VERB = re.compile(r" (?:is|was)\b", re.I)
_MARKS_AN_ITEM = re.compile(r"[.)]\** +\S")
_ENDS_ITS_LINE = re.compile(r"[^\w\n]*(?:\n|\Z)")
_ENDS_ITS_CLAUSE = re.compile(rf"{_CLOSING}(?:[.,;:!)\]]| [-–—(])")
_ENDS_ITS_SENTENCE = re.compile(rf"{_CLOSING}(?:[.!\n]|\Z)")
_GOES_ON_TO_DENY = re.compile(rf",? or\b|{_CLOSING}(?:: *false|\)? is (?:wrong|incorrect))\b", re.I)
_HEADS_A_VALUE = re.compile(rf"{_CLOSING} *[:=]")
_GOES_ON_TO_OBJECT = re.compile(rf"{_CLOSING},? (?:but|yet|although|though)\b", re.I)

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
    ranked, pattern = _pattern(tuple(labels))
    named = [Mention(ranked[(found.lastindex or 1) - 1], *found.span()) for found in pattern.finditer(text)]
    if not named:
        return _begun(text, labels) if is_cut_off else None
    named = [mention for mention in named if not _is_a_plain_word(text, mention)]
    dismissed = {*_in_a_list(text, named), *_item_marks(text, named)}
    meant = [mention for mention in named if mention not in dismissed and not _is_denied(text, mention)]
    headings = _headings(text, meant)
    meant = [mention for mention in meant if mention not in headings]
    return next(_by_clarity(text, meant, is_cut_off), None) if meant else None


def _by_clarity(text: str, meant: Sequence[Mention], is_cut_off: bool) -> Iterator[Mention]:
    """The rules of the manual, in their order."""
    first, last = meant[0], meant[-1]
    opens_the_reply = not text[: first.start].strip(DECORATION)
    if opens_the_reply and _ENDS_ITS_LINE.match(text, first.end):
        yield first
    rest_of_the_last_line = text[: last.start].rpartition("\n")[2] + text[last.end :]
    if not (is_cut_off or rest_of_the_last_line.strip(DECORATION)):
        yield last
    yield from (mention for mention in reversed(meant) if _ANNOUNCED.search(_before(text, mention)))
    if opens_the_reply and _ENDS_ITS_CLAUSE.match(text, first.end):
        yield first
    # Amid prose, a small letter is no choice: think of "e.g." or "x = b + c".
    in_prose = [own for own in meant if len(own.label) > 1 or text[own.start : own.end] == own.label]
    if len({mention.label for mention in in_prose}) == 1:
        yield from (mention for mention in in_prose if _is_a_conclusion(text, mention, is_cut_off))


def _before(text: str, mention: Mention) -> str:
    return text[max(0, mention.start - _CONTEXT) : mention.start]


def _is_a_plain_word(text: str, mention: Mention) -> bool:
    return mention.label.casefold() in _PLAIN_WORDS and bool(_CONTINUES.match(text, mention.end))


def _is_denied(text: str, mention: Mention) -> bool:
    return bool(_DENIED.search(_before(text, mention)) or _GOES_ON_TO_DENY.match(text, mention.end))


def _in_a_list(text: str, named: Sequence[Mention]) -> Iterator[Mention]:
    """As in "A or B" and "A, B", but not in "B, and A is wrong"."""
    for first, second in pairwise(named):
        is_joined = _AND.fullmatch(text, first.end, second.start) and not _HAS_A_VERB.match(text, second.end)
        if first.label != second.label and (is_joined or _OR.fullmatch(text, first.end, second.start)):
            yield from (first, second)


def _item_marks(text: str, named: Sequence[Mention]) -> list[Mention]:
    """The "1." and "2." of numbered steps, or the "A)" and "B)" of choices that are gone through."""
    marks = [
        mention
        for mention in named
        if _MARKS_AN_ITEM.match(text, mention.end) and _STARTS_A_LINE.search(_before(text, mention))
    ]
    return marks if len({mention.label for mention in marks}) > 1 else []


def _headings(text: str, named: Sequence[Mention]) -> set[Mention]:
    """As in "Positive: 10%, Negative: 90%"."""
    headings = {mention for mention in named if _HEADS_A_VALUE.match(text, mention.end)}
    return headings if len({mention.label for mention in headings}) > 1 else set()


def _is_a_conclusion(text: str, mention: Mention, is_cut_off: bool) -> bool:
    """For a label that is merely named. A reply that was cut off may have been about to say otherwise."""
    before = _before(text, mention)
    if _DOUBTED.search(before):
        return False
    if not is_cut_off or _ENDS_ITS_SENTENCE.match(text, mention.end):
        return True
    is_stated = _STATED.search(before) or not before.strip(DECORATION)
    return bool(is_stated) and not _GOES_ON_TO_OBJECT.match(text, mention.end)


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
