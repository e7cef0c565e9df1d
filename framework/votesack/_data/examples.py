"""What the members answered on recorded examples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from votesack._data import limits
from votesack._data.answer import Answers
from votesack._data.types import Floats, Ints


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

    def _recoded(self, codes: Ints, labels: Sequence[str]) -> "Votes":
        codes = codes.astype(np.int8 if len(labels) <= 127 else np.int32)
        detailed = {member: answers.recoded(codes) for member, answers in self.detailed.items()}
        return Votes(codes[self.codes], codes[self.truth], tuple(labels), detailed, self.declared)

    def closed_labels(self) -> Ints | None:
        """The codes of the truths, unless new ones still keep turning up, as free text does."""
        counts = np.bincount(self.truth, minlength=len(self.labels)) + 2 * self.declared
        labels = np.flatnonzero(counts)
        settled = np.count_nonzero(counts == 1) <= 0.01 * len(self.truth)
        return labels if len(labels) <= 32 or (settled and len(labels) <= limits.CLOSED_LABELS.most) else None


@dataclass(frozen=True, eq=False)
class SparseVotes:
    """Recorded answers where each member was asked about few examples: an entry for each answer given."""

    members: Ints
    examples: Ints
    codes: Ints
    truth: Ints
    """By example."""
    labels: tuple[str, ...]

    @classmethod
    def of(cls, votes: Votes) -> "SparseVotes":
        members, examples = np.nonzero(votes.codes >= 0)
        return cls(members, examples, votes.codes[members, examples], votes.truth, votes.labels)

    def take(self, rows: Ints) -> "SparseVotes":
        place = np.full(len(self.truth), -1)
        place[rows] = np.arange(len(rows))
        kept = place[self.examples] >= 0
        return SparseVotes(
            self.members[kept], place[self.examples[kept]], self.codes[kept], self.truth[rows], self.labels
        )

    def accuracy(self, size: int, weights: Floats | None) -> Floats:
        """Each member's share of right answers, pulled toward the crowd's by a beta-binomial fit."""
        counts = None if weights is None else weights[self.examples] / weights.mean()
        hits = self.codes == self.truth[self.examples]
        answered = np.bincount(self.members, counts, size)
        right = np.bincount(self.members, hits if counts is None else counts * hits, size)
        mean = float(np.mean((right + 0.5) / (answered + 1), where=answered > 0)) if answered.any() else 0.5

        def likelihood(pull: float) -> float:
            a, b = pull * mean, pull * (1 - mean)
            terms = np.frompyfunc(math.lgamma, 1, 1)(
                np.array([right + a, answered - right + b, answered + pull])
            )
            return float(terms.sum(axis=1) @ [1, 1, -1]) - size * (
                math.lgamma(a) + math.lgamma(b) - math.lgamma(pull)
            )

        pull = max((2, 4, 8, 16, 32), key=likelihood)
        return np.asarray((right + pull * mean) / (answered + pull))

    def _recoded(self, codes: Ints, labels: Sequence[str]) -> "SparseVotes":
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
