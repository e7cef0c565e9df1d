"""What the members answered on recorded examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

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

    def answers(self, member: int) -> Answers:
        return self.detailed.get(member) or Answers(self.codes[member])

    def take(self, rows: Ints) -> "Votes":
        detailed = {member: answers.take(rows) for member, answers in self.detailed.items()}
        return Votes(self.codes.take(rows, axis=1), self.truth[rows], self.labels, detailed)

    def closed_labels(self) -> Ints | None:
        """The codes of the truths, unless new ones still keep turning up, as free text does."""
        counts = np.bincount(self.truth, minlength=len(self.labels))
        labels = np.flatnonzero(counts)
        settled = np.count_nonzero(counts == 1) <= 0.01 * len(self.truth)
        return labels if len(labels) <= 32 or (settled and len(labels) <= limits.CLOSED_LABELS.most) else None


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

    def take(self, rows: Ints) -> "Sampling":
        return Sampling(*(None if given is None else given[rows] for given in vars(self).values()))
