"""What the members answered on recorded examples."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import Answers
from votesack.data.text import clean, loose_form, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed
from votesack.statistics import accuracy_prior

# MERGED Whether the labels are a closed set, or new truths keep turning up, as in free text.
#
#     P(the next truth is new) ≈ (the truths that occurred only once) / examples     (Good and Turing)
#
# The set is closed if that chance is within what the caller can bear.

FEW_LABELS = 32
"""Up to this many, a table for each pair of labels is quick to fit and is not mostly noise."""


def closed_truths(truth: Ints, bearable_chance: float) -> Ints | None:
    """The codes that a truth can have, or None if the labels are open."""
    counts = np.bincount(truth)
    codes = np.flatnonzero(counts)
    is_settled = np.count_nonzero(counts == 1) <= bearable_chance * len(truth)
    return codes if is_settled and len(codes) <= limits.CLOSED_LABELS.most else None


# The chance of a new truth that a closed set may leave; and the same, where all else speaks for a closed set.
_RARELY_NEW, _SELDOM_NEW = 0.01, 0.1


@dataclass(frozen=True, eq=False)
class Votes:
    """Recorded answers, as positions in `labels`."""

    codes: Ints
    """A members × examples array; −1 where the member abstained."""
    truth: Ints
    labels: tuple[str, ...]
    detailed: Mapping[int, Answers] = field(default_factory=dict)
    """By position: the answers of the members that have confidences, probabilities or costs."""

    declared: bool = False
    """Whether the user declared the labels, so that all of them are valid, seen or not."""

    def answers(self, member: int) -> Answers:
        return self.detailed.get(member) or Answers(self.codes[member])

    def take(self, rows: Ints) -> "Votes":
        detailed = {member: answers.take(rows) for member, answers in self.detailed.items()}
        return Votes(self.codes.take(rows, axis=1), self.truth[rows], self.labels, detailed, self.declared)

    def recoded(self, codes: Ints, labels: Sequence[str]) -> "Votes":
        codes = codes.astype(np.int8 if len(labels) <= 127 else np.int32)
        detailed = {member: answers.recoded(codes) for member, answers in self.detailed.items()}
        return Votes(codes[self.codes], codes[self.truth], tuple(labels), detailed, self.declared)

    def used_labels(self) -> Ints:
        """The codes of the labels that are declared, or that some truth or answer has."""
        is_used = np.full(len(self.labels) + 1, self.declared)
        for codes in (self.truth, *self.codes):
            if is_used[:-1].all():
                break
            is_used[codes] = True
        return np.flatnonzero(is_used[:-1])

    def closed_labels(self, *, lenient: bool = False) -> Ints | None:
        """The codes of the truths, unless new ones still keep turning up, as free text does.

        `lenient` is for a caller that has other grounds to expect a closed set, such as a metric by label.
        """
        if self.declared:
            return np.arange(len(self.labels)) if len(self.labels) <= limits.CLOSED_LABELS.most else None
        truths = np.flatnonzero(np.bincount(self.truth))
        if len(truths) > FEW_LABELS:
            return closed_truths(self.truth, _SELDOM_NEW if lenient else _RARELY_NEW)
        # However few the examples, free text would soon show more answers than this.
        return truths if len(self.used_labels()) <= FEW_LABELS else closed_truths(self.truth, _SELDOM_NEW)


@dataclass(frozen=True, eq=False)
class SparseVotes:
    """Recorded answers where each member was asked about few examples: an entry for each answer given."""

    members: Ints
    examples: Ints
    codes: Ints
    truth: Ints
    """By example."""
    labels: tuple[str, ...]
    confidences: Floats | None = None
    """By example, where truths were inferred: the chance that each is right."""

    @classmethod
    def of(cls, votes: Votes) -> "SparseVotes":
        members, examples = np.nonzero(votes.codes >= 0)
        return cls(members, examples, votes.codes[members, examples], votes.truth, votes.labels)

    def take(self, rows: Ints) -> "SparseVotes":
        place = np.full(len(self.truth), -1)
        place[rows] = np.arange(len(rows))
        kept = place[self.examples] >= 0
        entries = self.members[kept], place[self.examples[kept]], self.codes[kept]
        confidences = None if self.confidences is None else self.confidences[rows]
        return SparseVotes(*entries, self.truth[rows], self.labels, confidences)

    def possible_hits(self) -> list[tuple[Floats, Floats]]:
        """If the truths are right, and if they are not: that chance by example, and each answer's then."""
        agrees = self.codes == self.truth[self.examples]
        if self.confidences is None:
            return [(np.ones(len(self.truth)), agrees.astype(float))]
        rivals = max(1, len(np.unique(self.truth)) - 1)
        return [
            (self.confidences, agrees.astype(float)),
            (1 - self.confidences, (~agrees & (self.codes >= 0)) / rivals),
        ]

    def accuracy(self, size: int, weights: Floats | None) -> Floats:
        """Each member's share of right answers, shrunk toward the crowd's by a beta-binomial fit."""
        counts = np.ones(len(self.codes)) if weights is None else weights[self.examples] / weights.mean()
        answered = np.bincount(self.members, counts, size).astype(float)
        hits = counts * sum(chances[self.examples] * own for chances, own in self.possible_hits())
        right = np.bincount(self.members, hits, size).astype(float)
        mean, pseudo_count = accuracy_prior(right, answered)
        return np.asarray((right + pseudo_count * mean) / (answered + pseudo_count))

    def recoded(self, codes: Ints, labels: Sequence[str]) -> "SparseVotes":
        """An answer that is not valid was still asked for, so it stays, as a wrong one."""
        return SparseVotes(self.members, self.examples, codes[self.codes], codes[self.truth], tuple(labels))


@dataclass(frozen=True, eq=False)
class Points:
    """Recorded answers that are points in the plane."""

    xy: Floats
    """A members × examples × 2 array; NaN where the member abstained."""
    truth: Floats

    def take(self, rows: Ints) -> "Points":
        return Points(self.xy.take(rows, axis=1), self.truth[rows])


@dataclass(frozen=True, eq=False)
class Sampling:
    """How the examples relate to each other. Each array is None if it was not given."""

    weights: Floats | None = None
    groups: Ints | None = None
    time: Floats | None = None
    known: Ints | None = None
    """Where something stands in for the truth: the real one, or −1."""
    verification: Floats | None = None
    """Where those real truths are not typical: what each counts for, or 0 for all if none can be used."""

    @property
    def has_unusable_truths(self) -> bool:
        return self.verification is not None and not self.verification.any()

    @property
    def verified(self) -> NDArray[np.bool_] | None:
        """Which examples have a real truth that can test a claim; None if all truths are of one kind."""
        if self.known is None:
            return None
        return self.known >= 0 if self.verification is None else self.verification > 0

    def take(self, rows: Ints) -> "Sampling":
        return Sampling(*(None if given is None else given[rows] for given in vars(self).values()))


def random_rows(count: int, most: int) -> Ints:
    """The same random ones each time, ascending. Even steps could fall in with a table's order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


# MERGED Labels as small integer codes. Held as text, a large table would not fit.

ABSTAIN = -1
REFUSED = "[refused]"
"""How an answer that is a safety refusal begins. As labels, all refusals are this one."""

_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,4})?", re.ASCII)
_BOOLEANS = ("True", "False")


def label_of(cell: str) -> str:
    """Labels are trimmed text, but 1.0 is 1: that is how a data frame saves integers beside blanks."""
    text = clean(cell)
    if text.startswith(REFUSED):
        return REFUSED
    whole = _WHOLE_FLOAT.fullmatch(text)
    return (whole[1] if whole[1] != "-0" else "0") if whole else text


def is_refusal(answer: object) -> bool:
    return isinstance(answer, str) and answer.startswith(REFUSED)


def value_spelt(label: str) -> Decimal | str | None:
    """The number or the boolean that a label spells, if any."""
    if _NUMBER.fullmatch(label):
        return Decimal(label)
    return label.title() if len(label) <= 5 and label.title() in _BOOLEANS else None


class LabelCodes(dict[str, int]):
    """Maps a cell of text to its label's code. Labels are numbered as they first appear."""

    def __init__(
        self, known: Iterable[str] = (), *, serving: bool = False, loose: bool = False, closed: bool = False
    ) -> None:
        """When `serving`, the text `true` also matches a label that a typed boolean gave.

        When `loose`, a new label is spelt in its loose form. When `closed`, there are no new labels.
        """
        self.labels = list(known)
        self.known = len(self.labels)
        """How many of the labels were given at the start."""
        super().__init__(zip(self.labels, range(len(self.labels)), strict=True))
        self[""] = ABSTAIN
        self._serving, self._loose, self._closed = serving, loose, closed
        self._by_form: dict[str, str] | None = None
        self._spellings: dict[Decimal | str | None, list[int]] = {}
        self._spelt = 0

    def __missing__(self, cell: str) -> int:
        label = label_of(cell)
        if label not in self and self._loose:
            if self._by_form is None:
                self._by_form = {loose_form(known): known for known in reversed(self.labels)}
            label = self._by_form.get(form := loose_form(label), form)
        if label not in self:
            if self._serving and label.title() in _BOOLEANS and label.title() in self:
                label = label.title()
            elif self._closed:
                label = ""
            else:
                self[label] = len(self.labels)
                self.labels.append(label)
        self[cell] = self[label]
        return self[cell]

    def of_value(self, value: Any) -> int:
        """The code of any plain value. A typed boolean or number matches the one label that spells it."""
        text = to_text(value)
        if isinstance(value, str) or text in self:
            return self[text]
        for code in range(self._spelt, len(self.labels)):
            self._spellings.setdefault(value_spelt(self.labels[code]), []).append(code)
        self._spelt = len(self.labels)
        codes = self._spellings.get(spelt, []) if (spelt := value_spelt(text)) is not None else []
        if len(codes) > 1:
            raise VotesackError(
                f"the value {text} could be {listed(self.labels[code] for code in codes)}; give it as text"
            )
        return codes[0] if codes else self[text]

    def codes_of(self, labels: Iterable[str]) -> Ints:
        """The code for each of these labels, and a last one for an abstention, so that codes can index it."""
        return np.array([*map(self.__getitem__, labels), ABSTAIN], dtype=np.int32)

    def renumbered(self, newest: list[int]) -> Ints:
        """Put the newest labels in this order. Returns each old code's new one."""
        start, moved = len(self.labels) - len(newest), np.append(np.arange(len(self.labels)), ABSTAIN)
        if newest != sorted(newest):
            moved[newest] = np.arange(start, len(self.labels))
            self.labels[start:] = [self.labels[code] for code in newest]
            self.update({cell: int(moved[code]) for cell, code in self.items()})
            self._spellings, self._spelt = {}, 0
        return moved

    @property
    def dtype(self) -> np.dtype[np.signedinteger]:
        """One byte for a closed label set. Only two widths, since each width compiles its own kernels."""
        return np.dtype(np.int8 if len(self.labels) <= 127 else np.int32)


# MERGED Answers that cannot be compared or voted on, each with a judge's score.

# An outlier lies beyond all but this share of the scores, by so many times their span.
_TAIL, _FAR = 0.01, 3.0


@dataclass(frozen=True, eq=False)
class Scores:
    """A scored pool's examples."""

    values: Floats
    """A members × examples array; NaN where the score is not known."""
    replies: Votes
    """Who answered, with confidences and costs. A label is its member's name, and no truth is known."""
    are_marks: bool
    """Whether every score of the table is 1 for a pass, or 0."""
    refused: NDArray[np.bool_] | None = None
    """Members × examples: which answers are safety refusals. None if none is."""

    @classmethod
    def of(cls, values: Floats, replies: Votes, refused: NDArray[np.bool_] | None = None) -> "Scores":
        return cls(values, replies, bool(((values == 0) | (values == 1) | np.isnan(values)).all()), refused)

    def take(self, rows: Ints) -> "Scores":
        refused = None if self.refused is None else self.refused.take(rows, axis=1)
        return Scores(self.values.take(rows, axis=1), self.replies.take(rows), self.are_marks, refused)

    def means(self, weights: Floats | None) -> Floats:
        """By member, over its known scores. One that has none gets the lowest score of all."""
        counts = ~np.isnan(self.values) * (1.0 if weights is None else weights)
        totals = counts.sum(axis=1)
        sums = (np.nan_to_num(self.values) * counts).sum(axis=1)
        return np.asarray(np.divide(sums, totals, out=np.full(len(sums), self.range[0]), where=totals > 0))

    @cached_property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest score, other than a few that lie far outside, such as −999."""
        known = self.values[~np.isnan(self.values)]
        if self.are_marks or not known.size:
            return 0.0, 1.0
        low, high = np.quantile(known, [_TAIL, 1 - _TAIL])
        if reach := _FAR * (high - low):
            known = known[(known >= low - reach) & (known <= high + reach)]
        return float(known.min()), float(known.max())


# MERGED What is known about the examples before anyone is asked.

Takes: TypeAlias = Literal["text", "numbers"]
InputColumn: TypeAlias = NDArray[Any]
"""Text is an array of strings, with "" for a blank. Numbers are examples × width, with NaN."""

SUMMARY = "summary_of_inputs_"
"""The start of the title under which a log holds `Policy.summary`."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """Input columns, by the names that `inputs` gave them."""

    columns: Mapping[str, InputColumn]
    featurizers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """In a pool: the config of each column's featurizer, for `Featurizer.of`."""

    @property
    def summary(self) -> Floats | None:
        """What `Policy.summary` gave, if these are a log's rows. The other columns may then be missing."""
        summary = next((own for name, own in self.columns.items() if name.startswith(SUMMARY)), None)
        if summary is not None and (lacking := np.isnan(summary).any(axis=1).sum()):
            raise VotesackError(
                f"{lacking:,} of the log's lines were written for another ensemble, or with their prompts; "
                "evaluate those apart"
            )
        return None if summary is None else summary.astype(float)

    def take(self, rows: Ints) -> "Inputs":
        return Inputs({name: column[rows] for name, column in self.columns.items()}, self.featurizers)


def form_of(column: InputColumn) -> Takes:
    return "text" if column.ndim == 1 else "numbers"


def column_name(spec: str | Mapping[str, Any]) -> str:
    """Of one entry of the option `inputs`."""
    return spec if isinstance(spec, str) else str(spec["column"])


def as_first_spelt(column: InputColumn) -> list[str]:
    """A category's values. Those that differ only in letter case are one."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(value.casefold(), value) for value in column.tolist()]
