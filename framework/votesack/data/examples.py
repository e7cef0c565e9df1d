"""The recorded examples: the members' answers in each form, the inputs, and how examples were sampled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import Answers, label_of
from votesack.data.text import ID_TITLE, fingerprint_of, fold, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError
from votesack.statistics import accuracy_prior

FEW_LABELS = 32
"""Up to this many, a table for each pair of labels is quick to fit and is not mostly noise."""
# The chance of a new truth that a closed set may leave; and the same, where all else speaks for a closed set.
_RARELY_NEW, _SELDOM_NEW = 0.01, 0.1
# An outlier lies beyond all but this share of the scores, by so many times their span.
_TAIL, _FAR = 0.01, 3.0

Takes: TypeAlias = Literal["text", "numbers"]
InputColumn: TypeAlias = NDArray[Any]
"""Text is an array of strings, with "" for a blank. Numbers are examples × width, with NaN."""

SUMMARY = "summary_of_inputs_"
"""The start of the title under which a log holds `Policy.summary`."""
STAYED = "stayed_with"
"""The column in which a log names a conversation's member, if the rule would have asked another first."""
VERSION = "policy_version"
"""The column in which a log names the ensemble, or the neighbour, that decided."""
FALLBACK_COST = "cost_of_fallback"
"""The column in which a log has the cost of a call that the rule itself did not make."""

# Enough to estimate a variance from, and few enough that neighbouring periods have little in common.
_PERIODS = 20
FEWEST_PERIODS = 4
"""Fewer tell neither a trend nor how much a figure varies with time."""
_RISK_OF_A_FALSE_TREND = 0.05
# The middle of the next quarter, in spans from the middle of the examples.
_HORIZON = 0.625
FORECAST_INFLATION = 1 + 12 * _HORIZON**2
"""The variance of a trend line's value at the horizon, over the variance of the mean."""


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
    are_keys: bool = False
    """Whether the labels only stand for whole replies, so that none can be served unless it was given."""

    def answers(self, member: int) -> Answers:
        return self.detailed.get(member) or Answers(self.codes[member])

    def take(self, rows: Ints) -> "Votes":
        detailed = {member: answers.take(rows) for member, answers in self.detailed.items()}
        return replace(self, codes=self.codes.take(rows, axis=1), truth=self.truth[rows], detailed=detailed)

    def recoded(self, codes: Ints, labels: Sequence[str]) -> "Votes":
        codes = codes.astype(np.int8 if len(labels) <= 127 else np.int32)
        detailed = {member: answers.recoded(codes) for member, answers in self.detailed.items()}
        truth = codes[self.truth]
        return replace(self, codes=codes[self.codes], truth=truth, labels=tuple(labels), detailed=detailed)

    def gathered(self, sources: Ints) -> "Votes":
        """Each cell's answer from the member that `sources`, as members × examples, names."""
        codes, detailed = np.take_along_axis(self.codes, sources, axis=0), {}
        for member, row in enumerate(sources if self.detailed else ()):
            places, which = np.unique(row, return_inverse=True)
            if not self.detailed.keys().isdisjoint(places.tolist()):
                detailed[member] = _mixed(list(map(self.answers, places.tolist())), which, codes[member])
        return replace(self, codes=codes, detailed=detailed)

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
        if len(truths) > FEW_LABELS or self.are_keys:
            return closed_truths(self.truth, _SELDOM_NEW if lenient else _RARELY_NEW)
        # However few the examples, free text would soon show more answers than this.
        return truths if len(self.used_labels()) <= FEW_LABELS else closed_truths(self.truth, _SELDOM_NEW)


def _mixed(parts: Sequence[Answers], which: Ints, codes: Ints) -> Answers:
    """Answers with these codes, and on each row the figures of the part that `which` names."""

    def mixed(columns: Sequence[NDArray[Any] | None], blank: float = np.nan) -> Any:
        if all(column is None for column in columns):
            return None
        filled = [np.full(len(which), blank) if column is None else column for column in columns]
        return np.array(filled)[which, np.arange(len(which))]

    def probability(part: Answers, code: int) -> Floats | None:
        is_listed = part.probabilities is not None and code in part.listed
        return cast(Floats, part.probabilities)[:, list(part.listed).index(code)] if is_listed else None

    listed = list(dict.fromkeys(code for part in parts for code in part.listed))
    chances = [mixed([probability(part, code) for part in parts]) for code in listed]
    return Answers(
        codes,
        mixed([part.confidence for part in parts]),
        np.column_stack(chances) if chances else None,
        listed,
        mixed([part.cost for part in parts]),
        mixed([part.fingerprints for part in parts], -1),
    )


def closed_truths(truth: Ints, bearable_chance: float) -> Ints | None:
    """The codes that a truth can have; None if new ones turn up with more than that chance, as in free text.

    P(the next truth is new) ≈ (the truths that occurred only once) / examples     (Good and Turing)
    """
    counts = np.bincount(truth)
    codes = np.flatnonzero(counts)
    is_settled = np.count_nonzero(counts == 1) <= bearable_chance * len(truth)
    return codes if is_settled and len(codes) <= limits.CLOSED_LABELS.most else None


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
        place = spread(np.arange(len(rows)), rows, len(self.truth), -1)
        kept = place[self.examples] >= 0
        entries = self.members[kept], place[self.examples[kept]], self.codes[kept]
        confidences = None if self.confidences is None else self.confidences[rows]
        return SparseVotes(*entries, self.truth[rows], self.labels, confidences)

    def possible_hits(self) -> list[tuple[Floats, Floats]]:
        """For the case that the truths are right, and the case that they are wrong, a pair of arrays.

        They hold the case's probability by example, and each answer's probability of being right in it.
        """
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
        hits = counts * sum(chances[self.examples] * hit for chances, hit in self.possible_hits())
        right = np.bincount(self.members, hits, size).astype(float)
        mean, pseudo_count = accuracy_prior(right, answered)
        return np.asarray((right + pseudo_count * mean) / (answered + pseudo_count))

    def recoded(self, codes: Ints, labels: Sequence[str]) -> "SparseVotes":
        """An answer that is not valid was still asked for, so it stays, as a wrong one."""
        return SparseVotes(self.members, self.examples, codes[self.codes], codes[self.truth], tuple(labels))


@dataclass(frozen=True, eq=False)
class Scores:
    """Recorded answers that cannot be voted on, each with a judge's score."""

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

    def gathered(self, sources: Ints, replies: Votes) -> "Scores":
        """As `Votes.gathered`, which gave these `replies`. Their labels are the new members' places."""
        codes = np.where(replies.codes < 0, -1, np.arange(len(sources), dtype=replies.codes.dtype)[:, None])
        detailed = {member: replace(own, values=codes[member]) for member, own in replies.detailed.items()}
        refused = None if self.refused is None else np.take_along_axis(self.refused, sources, axis=0)
        replies = replace(replies, codes=codes, detailed=detailed)
        return Scores(np.take_along_axis(self.values, sources, axis=0), replies, self.are_marks, refused)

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
    """Where those real truths are not typical: each one's weight, or 0 for all if none can be used."""
    tickets: Floats | None = None
    """In a scored pool: each example's `ticket_of`, if the table has prompts or ids."""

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


def periods_of(time: Floats, groups: Ints | None) -> Ints:
    """Each example's period, numbered in time order. Equal times stay together, and so do groups.

    Neighbours in time tend to be alike, so periods are the independent units.
    """
    if groups is not None:
        starts = np.full(groups.max() + 1, np.inf)
        np.minimum.at(starts, groups, time)
        time = starts[groups]
    earlier = np.searchsorted(np.sort(time), time)
    return np.unique(earlier * _PERIODS // len(time), return_inverse=True)[1]


def forecast_shift(influences: Floats) -> float:
    """How far from its mean a figure is heading in the next quarter of the span, along a straight line.

    `influences` are what each period, in time order, adds to the figure's deviation from its mean.
    """
    return _HORIZON * _slope(influences)[0]


def has_trend(influences: Floats) -> bool:
    from scipy.special import stdtrit

    if (count := len(influences)) < FEWEST_PERIODS:
        return False
    slope, standard_error = _slope(influences)
    return bool(abs(slope) > stdtrit(count - 2, 1 - _RISK_OF_A_FALSE_TREND / 2) * standard_error + 1e-12)


def _slope(influences: Floats) -> tuple[float, float]:
    """The least-squares change over the whole span, and its standard error."""
    if (count := len(influences)) < FEWEST_PERIODS:
        return 0.0, 0.0
    deviations = count * influences
    position = (np.arange(count) + 0.5) / count - 0.5
    slope = deviations @ position / (position @ position)
    residuals = deviations - deviations.mean() - slope * position
    return float(slope), float(np.sqrt(residuals @ residuals / (count - 2) / (position @ position)))


@dataclass(frozen=True, eq=False)
class Inputs:
    """What is known about the examples before anyone is asked, by the names that `inputs` gave."""

    columns: Mapping[str, InputColumn]
    featurizers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """In a pool: the config of each column's featurizer, for `Featurizer.of`."""
    opening: "Inputs | None" = None
    """For a later turn of a conversation: the inputs of its first, from which any lots are drawn."""
    tickets: Floats | None = None
    """For a policy that `draws_lots`: each example's ticket."""

    @property
    def summary(self) -> Floats | None:
        """What `Policy.summary` gave, if these are a log's rows. The other columns may then be missing."""
        summary = next((column for name, column in self.columns.items() if name.startswith(SUMMARY)), None)
        if summary is not None and (lacking := np.isnan(summary).any(axis=1).sum()):
            raise VotesackError(
                f"{lacking:,} of the log's lines were written for another ensemble, or with their prompts; "
                "evaluate those apart"
            )
        return None if summary is None else summary.astype(float)

    def take(self, rows: Ints) -> "Inputs":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Inputs(columns, self.featurizers, tickets=None if self.tickets is None else self.tickets[rows])


def lot_titles(titles: Iterable[Any]) -> list[Any]:
    """Among these titles, the prompt's and the first id's: what seeds a policy's random draw."""
    folded = {title: fold(str(title)) for title in titles}
    ids = [title for title in folded if ID_TITLE.fullmatch(folded[title])]
    return [title for title in folded if folded[title] == "prompt"][:1] + ids[:1]


def ticket_of(values: Iterable[Any]) -> float:
    """An example's repeatable random draw, from 0 to 1: a hash of its first filled value, or else NaN."""
    text = next(filter(None, (label_of(to_text(value)).replace("\r\n", "\n") for value in values)), None)
    return np.nan if text is None else fingerprint_of(text) / 2**32


def drawn(tickets: Floats | None, examples: int, seed: int | None) -> Floats:
    """The tickets, with a random one for each example that has none, so that they are uniform on 0 to 1."""
    if tickets is not None and not np.isnan(tickets).any():
        return tickets
    random = np.random.default_rng(seed).random(examples)
    return random if tickets is None else np.where(np.isnan(tickets), random, tickets)


def form_of(column: InputColumn) -> Takes:
    return "text" if column.ndim == 1 else "numbers"


def column_name(spec: str | Mapping[str, Any]) -> str:
    """The column that one entry of the option `inputs` names."""
    return spec if isinstance(spec, str) else str(spec["column"])


def as_first_spelt(column: InputColumn) -> list[str]:
    """A category's values. Those that differ only in letter case are one."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(value.casefold(), value) for value in column.tolist()]


def random_rows(count: int, most: int) -> Ints:
    """At most so many rows, ascending. They are seeded but random, since even steps may follow a pattern."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def spread(values: NDArray[Any], rows: Ints, count: int, blank: object) -> NDArray[Any]:
    """An array of `count` rows, with the values at these rows and `blank` at the others."""
    whole = np.full((count, *values.shape[1:]), blank, dtype=values.dtype)
    whole[rows] = values
    return whole


def by_example(values: NDArray[Any], examples: Ints, count: int) -> tuple[NDArray[Any], Ints]:
    """A long table's column as each example's first value that is not blank; and the rows that differ.

    `examples` has each row's example, or −1 for none. A value is a code, a text, a number or a vector.
    """
    blank = {"O": "", "f": np.nan}.get(values.dtype.kind, -1)
    within = tuple(range(1, values.ndim))
    is_given = (values != blank) & (values == values)
    rows = np.flatnonzero(is_given.any(axis=within) & (examples >= 0))
    # Backwards, so that the first is written last.
    first = spread(values[rows[::-1]], examples[rows[::-1]], count, blank)
    return first, rows[((first[examples[rows]] != values[rows]) & is_given[rows]).any(axis=within)]
