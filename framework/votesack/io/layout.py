"""The layout of a votes table: which column holds what, and for which member.

A wide table has a row for each example, and columns for each member: `NAME`, `NAME_confidence` and so on. A
long table has a row for each answer. Its members share one such set of columns, with no name in the titles.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Literal, NamedTuple, TypeAlias

from votesack.data import limits
from votesack.data.answer import LabelCodes, label_of
from votesack.data.examples import FALLBACK_COST, STAYED, VERSION, column_name, lot_titles
from votesack.data.pool import Reading
from votesack.data.samples import sample_in
from votesack.data.sheet import EveryTitle, Expected, Header
from votesack.data.text import GAP, ID_TITLE, Spellings, fold, loose_form, parse_number, words
from votesack.errors import VotesackError, listed, quoted
from votesack.io.table import Block, TableSource, open_table
from votesack.plugin.answer_format import Matching, recognised

Truths: TypeAlias = Literal["required", "optional", "ignored"]
"""Whether the truths or scores are needed: to select, to evaluate or infer, and to predict, respectively."""

_LONG_TITLES = ("task", "worker", "label")
UNRATED = "unrated"
"""Ends the title of a column with what a blank score counts as, where it is not missing at random."""
PARTS = ""
"""The name, among the inputs, of the column that `by` names."""
REGRESSION = (
    "That is regression, and votesack does not combine numbers. It can choose whose number to serve: in "
    "place of the truth, give each member a column NAME_score, such as minus its absolute error"
)
MULTI_LABEL = (
    'For multi-label targets, give each set as a sorted JSON list, with `match="json"`; only the very same '
    "set is then right. For partial credit, give each member a column NAME_score in place of the truth"
)

# After the p, a hyphen that follows the gap is the label's own sign.
_PART = re.compile(
    rf"(?i)(?:^|(?<={GAP}))(?=(?P<part>confidence$|cost$|score$|seconds$)|p(?P<gap>\s{GAP}\s|{GAP})(?P<label>.+))"
)
_LAST_GAP = re.compile(rf"(?:\s{GAP}\s|\s+|{GAP})$")
_NEAR_MISS = re.compile(
    r"(?:conf(?:idence)?|prob(?:a|ability|abilities)?|cost)s?(?![a-z])|(?<![a-z])p(?=[(\[.:=])"
)
_NOT_MEMBERS = re.compile(r"|truth|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
_MOST_NUMBERED_CLASSES = 15
_SAMPLE_ROWS, _ROWS_TO_RECOGNISE = 2000, 64


@dataclass
class MemberColumns:
    """The places of one member's columns in a wide table, or of all members' in a long one."""

    answer: int | None = None
    confidence: int | None = None
    cost: int | None = None
    seconds: int | None = None
    score: int | None = None
    unrated: int | None = None
    probabilities: dict[int, str] = field(default_factory=dict)
    """The label of each column, as its title spells it."""
    worded: set[int] = field(default_factory=set)
    """The probabilities whose titles have other gaps than underscores around the p."""

    @property
    def figures(self) -> list[int]:
        """The numbers that come with an answer. Its score is not among them, since a judge gives that."""
        places = (self.confidence, self.cost, self.seconds, *self.probabilities)
        return [place for place in places if place is not None]

    def probabilities_among(
        self, coder: LabelCodes, header: Header, unread: Collection[int]
    ) -> tuple[dict[str, int], list[str]]:
        """The column of each label's probability, and notes. A title may differ in case and gaps."""
        spelt = set(self.probabilities.values())
        is_exact = all(label in coder for label in spelt)
        known = Spellings(() if is_exact else (label for label in coder.labels if label not in spelt))
        # Beside titles with `_p_`, one like `bert-p-tuning` is more likely another member's.
        doubtful = self.worded if len(self.worded) < len(self.probabilities) else set()
        is_lone = self.answer is not None and len(self.probabilities) == 1
        places: dict[str, int] = {}
        notes = []
        for place, label in self.probabilities.items():
            alike = [label] if label in coder else known.nearest(label)
            if not alike and (is_lone or place in doubtful):
                if place not in unread:
                    notes.append(header.note(place, "is ignored, since it names no label"))
                continue
            if len(alike) > 1:
                remark = f"counts as a label of its own, since it could be any of {listed(alike)}"
                notes.append(header.note(place, remark))
            if (first := places.setdefault(alike[0] if len(alike) == 1 else label, place)) != place:
                raise _same_column_twice(header, first, place)
        return places, notes


@dataclass
class Layout:
    """The places of the columns that are to be read. A table that lacks one is refused.

    Attributes:
        owners: By member's name. A long table has one owner, with the empty name.
        members: Each member's entry in `owners`.
        truth: None if the table has no truths, or if they are not read from it.
        keys: Those of the task and the worker, in a long table.
        sampling: By option: `weights`, `groups` and `time`.
        inputs: By the input's name.
        ids: Those that name a wide table's examples. Selecting needs none.
        lots: In a table of scores, those that seed a policy's random draw for an example.
        notes: About columns that are ignored.
    """

    header: Header
    names: Sequence[str]
    reading: Reading
    truths: Truths
    is_scored: bool
    truth_table: TableSource | None = None

    def __post_init__(self) -> None:
        header = self.header
        self.is_long = _is_long(header, self.names)
        if self.truth_table is not None and not self.is_long:
            raise header.mistake(f"a truth table goes with the columns {listed(_LONG_TITLES)}")
        self.sampling = {
            option: header.place(title, f"column for `{option}`,")
            for option in ("weights", "groups", "time")
            if (title := getattr(self.reading, option))
        }
        self.keys = header.places(_LONG_TITLES[:2]) if self.is_long else []
        self.truth = self._truth_place()
        taken = [] if self.is_scored else list(self.sampling.values())
        self.owners, self.notes = _owners(header, [""] if self.is_long else self.names, taken, self.is_scored)
        self.members = [self.owners["" if self.is_long else name] for name in self.names]

        self.inputs = input_places(header, self.reading)
        outcomes = {self.truth, *self.keys[1:]}
        for columns in self.owners.values():
            # As an input, such a column is about the example, like the length of a recording.
            columns.seconds = None if columns.seconds in self.inputs.values() else columns.seconds
            outcomes.update([columns.answer, columns.score, columns.unrated, *columns.figures])
        for name, place in self.inputs.items():
            if name != PARTS and (place in outcomes or place == header.find("truth")):
                problem = "is not known before a member is asked, so it cannot be an input"
                raise VotesackError(f"inputs: {quoted(name)} {problem}")
        outcomes.update(self.sampling.values())
        self.ids = [
            place
            for place, title in enumerate([] if self.is_long or self.truths == "required" else header.titles)
            if place not in outcomes and (place in header.index or ID_TITLE.fullmatch(fold(title)))
        ]

        known = {title: place for place, title in enumerate(header.titles) if place not in outcomes}
        self.lots = [known[title] for title in lot_titles(known)] if self.is_scored else []

        if self.is_scored:
            self._keep_for_scores()
        else:
            self._keep_for_labels()
        for columns in self.owners.values() if self.reading.evidence == "labels" else ():
            columns.confidence = None
            # Without a column of answers, the probabilities tell the label.
            if columns.answer is not None:
                columns.probabilities = {}

    def _truth_place(self) -> int | None:
        header = self.header
        if self.truths == "ignored" or self.is_scored or self.truth_table is not None:
            return None
        if self.truths == "optional" or self.is_long or header.has("truth"):
            return header.find("truth")
        if header.has("score"):
            raise header.mistake(
                "there is no column 'truth'; a table with a `score` in each row needs the columns 'task' "
                "and 'worker'"
            )
        return header.place("truth")

    def _keep_for_labels(self) -> None:
        """Each member needs answers, or probabilities that tell them. Scores are ignored."""
        header = self.header
        labelled = {
            name or "label": columns
            for name, columns in self.owners.items()
            if columns.answer is not None or not columns.probabilities
        }
        truth = [] if self.truth is None or self.is_long else ["truth"]
        unanswered = (columns for columns in labelled.values() if columns.answer is None)
        if truth and any(columns.score is not None for columns in unanswered):
            raise header.mistake(
                "beside a 'truth', each member needs a column of answers; to go by the scores, remove or "
                "rename 'truth'"
            )
        header.places([*truth, *labelled], "column" if self.is_long else "column for the member")
        if self.truths == "required" and self.truth is None and self.truth_table is None:
            raise header.mistake("votes in long form need a column 'truth', or a table of them as `truth`")
        ignored = [header.titles[own.score] for own in self.owners.values() if own.score is not None]
        for columns in self.owners.values():
            columns.score = None
        if ignored:
            self.notes.append(
                f"{header.source}: ignored {listed(ignored, 4)}; scores count only in a table without a "
                "truth, and without `infer_truth` or `reference`"
            )

    def _keep_for_scores(self) -> None:
        """To select, each member needs scores. Probabilities are ignored."""
        header = self.header
        lacking = [f"{name}_score" for name, columns in self.owners.items() if columns.score is None]
        if lacking and self.truths == "required":
            raise header.mistake(f"every member needs scores, and there is no {listed(lacking)}")
        has_none = all(columns == MemberColumns() for columns in self.owners.values())
        if has_none and not (self.is_long or self.reading.inputs):
            raise header.mistake(f"there is no column for any of the members {listed(self.owners)}")
        ignored: list[str] = []
        for columns in self.owners.values():
            ignored += (header.titles[place] for place in columns.probabilities)
            columns.probabilities = {}
            if self.truths == "ignored":
                columns.score = None
        if ignored:
            self.notes.append(f"{header.source}: a table of scores makes no use of {listed(ignored, 4)}")


class _WithSamples(frozenset[str]):
    """Titles, each of which also stands for its samples' titles."""

    def __contains__(self, title: object) -> bool:
        return super().__contains__(title) or super().__contains__(sample_in(str(title))[0])


def expected_votes(names: Sequence[str], reading: Reading) -> Expected:
    """The titles by which a votes table's header is found. Answers may be lists or objects."""
    owners = ("truth", *names)
    endings = ("", "_x", "_y", "_confidence", "_score", "#1", "#1_score")
    titles = {fold(name) + ending for name in owners for ending in endings}
    titles |= {words(name) + ending for name in owners for ending in ("", " x", " confidence", " score")}
    inputs = _input_titles(reading)
    kept = _WithSamples({*inputs, *map(words, [*owners, "label"])})
    return Expected("votes", {*titles, *_LONG_TITLES, *inputs}, limits.VOTE_CELLS, whole=kept)


def sample_counts(header: Header, names: Sequence[str]) -> list[int]:
    """How many samples each member has in a wide table. One with a column under its own name has one."""
    numbers = defaultdict(set)
    for title in (title for title in header.titles if "#" in title):
        for name, number in map(sample_in, [title, *(split.name for split in splits(title))]):
            numbers[words(name)].add(number)
    counts = []
    for name in names:
        # A sample that is missing among them is then reported as any member's column is.
        counts.append(max([1, *(() if header.has(name) else numbers.get(words(name), ()))]))
        limits.SAMPLES.check(counts[-1], f"{header.source}, {quoted(name)}")
    return counts


def _is_long(header: Header, names: Sequence[str]) -> bool:
    """Whether a row is one answer. Two of the titles and no member will do, so an error names the third."""
    titles = sum(map(header.has, _LONG_TITLES))
    members = sum(map(header.has, names))
    return members < len(names) if titles == 3 else titles == 2 and not members


def has_scores(header: Header, names: Sequence[str]) -> bool:
    """Whether the table has scores in place of a truth."""
    if header.has("truth"):
        return False
    if _is_long(header, names):
        return header.has("score")
    owners, _ = _owners(header, names, (), is_scored=True)
    return any(columns.score is not None for columns in owners.values())


def has_points(header: Header, names: Sequence[str]) -> bool:
    """Whether the table's truths are positions in the plane."""
    has_x = header.has("truth_x") or header.has("truth.x")
    return has_x and not header.has("truth") and not _is_long(header, names)


def input_places(header: Header, reading: Reading) -> dict[str, int]:
    """The column of each input, by its name. A log's summary stands in for inputs that are missing."""
    names = list(dict.fromkeys(map(column_name, reading.inputs or ())))
    if reading.summary and header.has(reading.summary):
        names = [*filter(header.has, names), reading.summary]
    if reading.is_served:
        names += filter(header.has, (STAYED, VERSION, FALLBACK_COST))
    places = dict(zip(names, header.places(names, "input column"), strict=True))
    if reading.by:
        places[PARTS] = header.place(reading.by, "column for `by`,")
    return places


def _input_titles(reading: Reading) -> set[str]:
    return {words(column_name(spec)) for spec in reading.inputs or ()}


class TitleParts(NamedTuple):
    """One way to read a title such as `bert_p_cat`."""

    name: str
    part: str
    """`confidence`, `cost`, `seconds`, `score` or `p`."""
    label: str
    worded: bool
    """Whether it has other gaps than underscores."""


def splits(title: str) -> list[TitleParts]:
    """Each way to read a title, the longest name first. A name or a label may itself hold "_p_"."""
    found = []
    for mark in _PART.finditer(title):
        start = title[: mark.start()]
        name = _LAST_GAP.sub("", start)
        if name or not start:
            worded = start[-1:] not in "_" or mark["gap"] not in (None, "_")
            label = label_of(mark["label"] or "")
            found.append(TitleParts(name, (mark["part"] or "p").lower(), label, worded))
    return found[::-1]


def _owners(
    header: Header, names: Sequence[str], taken: Collection[int], is_scored: bool
) -> tuple[dict[str, MemberColumns], list[str]]:
    """The columns of each name, other than those that are `taken`; and a note on any near misses."""
    owners = {name: MemberColumns(answer=header.find(name or "label")) for name in names}
    for name in names if is_scored else ():
        owners[name].unrated = header.find(f"{name}_{UNRATED}" if name else UNRATED)
    claimed = {*taken, *(columns.answer for columns in owners.values())}
    spare = {place: title for place, title in enumerate(header.titles) if place not in claimed}
    members = Spellings(names)
    places: dict[tuple[str, str, str], int] = {}
    for place, title in list(spare.items()):
        for split in splits(title):
            if (owner := _owner(header, members, split.name, title)) is None:
                continue
            first = places.setdefault((owner, split.part, split.label), place)
            if first != place and (is_scored or split.part != "score"):
                raise _same_column_twice(header, first, place)
            if split.part == "p":
                owners[owner].probabilities[place] = split.label
                owners[owner].worded.update([place] * split.worded)
            else:
                setattr(owners[owner], split.part, place)
            del spare[place]
            break
    return owners, _near_misses(header, spare.values(), names)


def _same_column_twice(header: Header, first: int, second: int) -> VotesackError:
    one, other = quoted(header.titles[first]), quoted(header.titles[second])
    if one == other:
        return header.mistake(f"the column {one} appears twice")
    return header.mistake(f"{one} and {other} are one column twice; remove or rename one")


def _owner(header: Header, members: Spellings, spelt: str, title: str) -> str | None:
    """The member whose name is `spelt` so in a title, if any."""
    names = members.nearest(spelt)
    if len(names) > 1:
        raise header.mistake(
            f"the column {quoted(title)} could be for any of {listed(names)}; spell the member's name exactly"
        )
    if not names or names == [spelt]:
        return next(iter(names), None)
    # A column of that very spelling may be a member that was not asked for.
    is_another = header.has(spelt) and header.has(names[0]) and header.place(spelt) != header.place(names[0])
    return None if is_another else names[0]


def _near_misses(header: Header, titles: Iterable[str], names: Sequence[str]) -> list[str]:
    """A note on titles such as `a_conf` or `A Cost (cents)`, whose meaning or unit would be a guess."""

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, fold(text)))

    def is_near(hint: re.Match[str]) -> bool:
        name = letters(hint.string[: hint.start()]) or letters(hint.string[hint.end() :])
        return name in known or ("" in known and not hint.start())

    known = set(map(letters, names))
    missed = [title for title in dict.fromkeys(titles) if any(map(is_near, _NEAR_MISS.finditer(fold(title))))]
    start = "" if "" in names else "NAME_"
    forms = f"{start}confidence, {start}p_LABEL or {start}cost"
    note = f"{header.source}: ignored {listed(missed)}; such columns are read only as {forms}"
    return [note] if missed else []


def members_in(
    source: TableSource, reading: Reading, *, may_be_scored: bool = False
) -> tuple[list[str], str]:
    """The members of a votes table that comes without a members table, and a note that names them."""
    start = "There is no members table, so"
    matching = Matching(reading.match)
    expected = expected_votes([], reading)
    if matching.extracts:
        expected = replace(expected, whole=EveryTitle())
    with open_table(source, expected) as table:
        header = table.header
        if all(map(header.has, _LONG_TITLES[:2])):
            workers = LabelCodes()
            for block in table.blocks():
                block.codes([header.place("worker")], workers)
            if not workers.labels:
                raise header.mistake("there is no row that names a worker")
            return workers.labels, f"{start} the {len(workers.labels):,} workers are the members."
        spoken_for = {words(title) for title in (reading.weights, reading.groups, reading.time) if title}
        spoken_for |= _input_titles(reading)
        titles = {
            place: title
            for place, title in enumerate(header.titles)
            if not (_NOT_MEMBERS.fullmatch(title) or place in header.index or words(title) in spoken_for)
        }
        every_split = (split for title in titles.values() for split in splits(title))
        scored = [split.name for split in every_split if split.part == "score" and split.name]
        if scored and may_be_scored and not header.has("truth"):
            return scored, f"{start} those with scores are the members: {listed(scored, 40)}."
        first = next(blocks := table.blocks(), None)
        if first and reading.match is None and not reading.labels:
            places = [header.place("truth")] if header.has("truth") else list(titles)[-1:]
            replies = [cell for place in places for cell in first.values(place)[:_ROWS_TO_RECOGNISE]]
            if found := recognised(replies):
                # Answers that differ as text may agree, and so show their columns to be members'.
                return members_in(source, replace(reading, match=found.spec), may_be_scored=may_be_scored)
        names, others = _answering(header, chain([first] if first else [], blocks), titles, matching)
    if not names:
        truths = first.cells(header.place("truth")) if first and header.has("truth") else ()
        if are_quantities(truths):
            raise header.mistake(f"the truths are numbers that no column's answers equal. {REGRESSION}")
        raise header.mistake("no column seems to hold a member's answers; give a members table")
    left_out = f" These do not seem to hold answers: {listed(others)}." if others else ""
    return names, f"{start} these columns are the members: {listed(names, 40)}.{left_out}"


def are_quantities(cells: Iterable[str]) -> bool:
    """Whether these are numbers, and too many different ones to be classes."""
    distinct = set(filter(None, islice(cells, _SAMPLE_ROWS)))
    return len(distinct) > _MOST_NUMBERED_CLASSES and all(map(parse_number, distinct))


def _answering(
    header: Header, blocks: Iterable[Block], titles: dict[int, str], matching: Matching
) -> tuple[list[str], list[str]]:
    """Going by the first rows: the members among these columns, and the titles that belong to none."""
    figures = {place: split for place, title in titles.items() if (split := _likeliest_split(header, title))}
    counts = Counter(split.name for split in figures.values())
    doubtful = {
        place: split
        for place, split in figures.items()
        if split.part == "p" and (split.worded or counts[split.name] == 1)
    }
    _, owned = _implied(header, figures)
    sampled = [place for place in titles if place in doubtful or place not in owned]
    truth_place = header.find("truth")
    samples = _samples(blocks, sampled, truth_place, matching)
    truth = [] if truth_place is None else samples.pop(truth_place)
    for place in _not_probabilities(doubtful, samples, truth):
        del figures[place]
    implied, owned = _implied(header, figures)
    samples = {place: cells for place, cells in samples.items() if place not in owned}
    columns = list(samples.values())
    names = [
        titles[place]
        for place, cells in samples.items()
        if not ID_TITLE.fullmatch(fold(titles[place]))
        and _holds_answers(cells, truth, columns, matching.extracts)
    ] + implied
    return names, [title for place, title in titles.items() if place not in owned and title not in names]


def _likeliest_split(header: Header, title: str) -> TitleParts | None:
    """The split with the longest name that has a column; or else the shortest, with underscores if any."""
    found = [split for split in splits(title) if split.name and split.part != "score"]
    with_column = (split for split in found if header.has(split.name))
    return next(with_column, min(reversed(found), key=lambda split: split.worded, default=None))


def _implied(header: Header, figures: dict[int, TitleParts]) -> tuple[list[str], set[int]]:
    """The members that have probabilities but no column of labels; and the figures that have a member."""
    with_chances = dict.fromkeys(split.name for split in figures.values() if split.part == "p")
    names = [name for name in with_chances if not header.has(name)]
    known = set(map(words, names))
    owned = {
        place for place, split in figures.items() if header.has(split.name) or words(split.name) in known
    }
    return names, owned


def _not_probabilities(
    doubtful: dict[int, TitleParts], samples: dict[int, list[str]], truth: list[str]
) -> list[int]:
    """`bert-p-tuning` is a name, unless one of bert's such columns names a label or holds a fraction."""
    if not doubtful:
        return []
    answers = set(truth).union(*(cells for place, cells in samples.items() if place not in doubtful))
    labels = set(map(words, answers))
    proved = {
        words(split.name)
        for place, split in doubtful.items()
        if words(loose_form(split.label)) in labels
        or any(number and (number.value % 1 or number.unit) for number in map(parse_number, samples[place]))
    }
    return [place for place, split in doubtful.items() if words(split.name) not in proved]


def _samples(
    blocks: Iterable[Block], places: Sequence[int], truth: int | None, matching: Matching
) -> dict[int, list[str]]:
    """The first answers in these columns and in the truth's, in their loose form."""
    form = lru_cache(maxsize=4096)(loose_form)
    samples: dict[int, list[str]] = {place: [] for place in (*places, truth) if place is not None}
    for block in blocks:
        for place, cells in samples.items():
            given = block.values(place) if matching.extracts else block.cells(place)
            found = map(partial(matching.label, is_truth=place == truth), given) if matching.format else given
            cells += map(form, islice(found, _SAMPLE_ROWS - len(cells)))
        if all(len(cells) == _SAMPLE_ROWS for cells in samples.values()):
            break
    return samples


def _holds_answers(cells: list[str], truth: list[str], columns: list[list[str]], are_keys: bool) -> bool:
    """Answers are mostly drawn from the truths, or at least agree now and then with some other column."""
    given = [cell for cell in cells if cell]
    truths = set(truth)
    # A format finds something in other columns too, such as a number in a prompt, or no call of a tool.
    if are_keys and len(set(given)) < 2:
        return False
    if not are_keys and 2 * sum(cell in truths for cell in given) >= len(given) > 0:
        return True
    others = [truth] if truth and all(truth) else [truth, *columns[:30]]
    agreed = (
        sum(bool(cell) and cell == theirs for cell, theirs in zip(cells, other, strict=False))
        for other in others
        if other is not cells
    )
    return any(count > max(0.05 * len(given), len(cells) > 10) for count in agreed)
