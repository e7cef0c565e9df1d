"""Which columns hold a member's confidence, probabilities, cost and score, going by their titles."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from votesack._data.labels import label_of
from votesack._data.sheet import Header
from votesack._data.text import GAP, fold, words
from votesack._plugin.errors import VotesackError, listed, quoted

# After the p, a hyphen that follows the gap is the label's own sign.
_MARK = re.compile(
    rf"(?i)(?:^|(?<={GAP}))(?=(?P<part>confidence$|cost$|score$)|p(?P<gap>\s{GAP}\s|{GAP})(?P<label>.+))"
)
_LAST_GAP = re.compile(rf"(?:\s{GAP}\s|\s+|{GAP})$")
_HINT = re.compile(
    r"(?:conf(?:idence)?|prob(?:a|ability|abilities)?|cost)s?(?![a-z])|(?<![a-z])p(?=[(\[.:=])"
)


@dataclass
class Extras:
    """The columns of one member in a wide table, or of all in a long one."""

    confidence: int | None = None
    cost: int | None = None
    score: int | None = None
    probabilities: dict[int, str] = field(default_factory=dict)
    """The label of each column, as its title spells it."""
    worded: set[int] = field(default_factory=set)
    """The probabilities whose titles have other gaps than underscores around the p."""

    @property
    def places(self) -> list[int]:
        """Without the score, which is no part of an answer."""
        return [place for place in (self.confidence, self.cost, *self.probabilities) if place is not None]


class Split(NamedTuple):
    """One way to read a title."""

    name: str
    part: str
    """`confidence`, `cost`, `score` or `p`."""
    label: str
    worded: bool


def splits(title: str) -> list[Split]:
    """The longest name first, since a name or a label may itself hold "_p_"."""
    found = []
    for mark in _MARK.finditer(title):
        start = title[: mark.start()]
        name = _LAST_GAP.sub("", start)
        if name or not start:
            worded = start[-1:] not in "_" or mark["gap"] not in (None, "_")
            found.append(Split(name, (mark["part"] or "p").lower(), label_of(mark["label"] or ""), worded))
    return found[::-1]


class Spellings:
    """Finds the names or labels that a title may stand for."""

    def __init__(self, known: Iterable[str]) -> None:
        self._by_words: dict[str, list[str]] = defaultdict(list)
        for text in known:
            self._by_words[words(text)].append(text)

    def nearest(self, text: str) -> list[str]:
        """Itself, or else those that differ in letter case, or else those that differ in their gaps too."""
        alike = self._by_words.get(words(text), [])
        return [text] if text in alike else [known for known in alike if fold(known) == fold(text)] or alike


def find_extras(
    header: Header, names: Sequence[str], taken: Collection[int], *, uses_scores: bool = False
) -> tuple[dict[str, Extras], list[str]]:
    """By name, which is empty in a long table; and notes. Columns that are `taken` stay their owners'."""
    spare = {place: title for place, title in enumerate(header.titles) if place not in taken}
    members, found = Spellings(names if spare else ()), defaultdict[str, Extras](Extras)
    places: dict[tuple[str, str, str], int] = {}
    for place, title in list(spare.items()):
        for split in splits(title):
            if (name := _owner(header, members, split.name, title)) is None:
                continue
            first = places.setdefault((name, split.part, split.label), place)
            if first != place and (uses_scores or split.part != "score"):
                raise twice(header, first, place)
            if split.part == "p":
                found[name].probabilities[place] = split.label
                found[name].worded.update([place] * split.worded)
            else:
                setattr(found[name], split.part, place)
            del spare[place]
            break
    return dict(found), _near_misses(header, spare.values(), names)


def unused_scores(header: Header, extras: Iterable[Extras]) -> list[str]:
    """The note for scores in a table that is judged by its labels."""
    titles = [header.titles[own.score] for own in extras if own.score is not None]
    reason = "scores count only in a table without a truth, and without `infer_truth` or `reference`"
    return [f"{header.source}: ignored {listed(titles, 4)}; {reason}"] * bool(titles)


def twice(header: Header, first: int, second: int) -> VotesackError:
    one, other = quoted(header.titles[first]), quoted(header.titles[second])
    if one == other:
        return VotesackError(f"{header.source}: the column {one} appears twice")
    return VotesackError(f"{header.source}: {one} and {other} are one column twice; remove or rename one")


def _owner(header: Header, members: Spellings, spelt: str, title: str) -> str | None:
    names = members.nearest(spelt)
    if len(names) > 1:
        raise VotesackError(
            f"{header.source}: the column {quoted(title)} could be for any of {listed(names)}; "
            "spell the member's name exactly"
        )
    if not names or names == [spelt]:
        return next(iter(names), None)
    # A column of that very spelling may be a member that was not asked for.
    is_another = header.has(spelt) and header.has(names[0]) and header.place(spelt) != header.place(names[0])
    return None if is_another else names[0]


def _near_misses(header: Header, titles: Iterable[str], names: Sequence[str]) -> list[str]:
    """Titles such as `a_conf` or `A Cost (cents)`, whose meaning or unit would be a guess."""
    hints = [(title, hint) for title in titles for hint in _HINT.finditer(fold(title))]
    known, missed = set(map(_letters, names if hints else ())), dict[str, None]()
    for title, hint in hints:
        if (_letters(hint.string[: hint.start()]) or _letters(hint.string[hint.end() :])) in known or (
            "" in known and not hint.start()
        ):
            missed[title] = None
    start = "" if "" in names else "NAME_"
    forms = f"{start}confidence, {start}p_LABEL or {start}cost"
    return [f"{header.source}: ignored {listed(missed)}; such columns are read only as {forms}"] * bool(
        missed
    )


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, fold(text)))
