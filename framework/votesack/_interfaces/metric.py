"""The metric interface: how good are these decisions?"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from votesack._data.pool import Pool
from votesack._data.types import Floats, Ints
from votesack._plugin import defaults
from votesack._plugin.component import Component


@dataclass(frozen=True, eq=False)
class Outcomes:
    """An ensemble's decisions beside the truth, a row for each example.

    Attributes:
        truth: Positions in `labels`; or rows × 2 points.
        decisions: Likewise, with −1 or NaN where there is none.
        weights: What each example counts for.
        probabilities: Rows × `classes`, for a metric that needs them.
        classes: The positions in `labels` of the probabilities' columns.
        groups: Equal for examples that are not independent.
        scores: In a scored pool: the score of each answer that is served, or NaN if it is not known. The
            labels are then the members' names, and the truth is the decision wherever it scored a pass.
    """

    truth: NDArray[Any]
    decisions: NDArray[Any]
    labels: Sequence[str]
    weights: Floats
    probabilities: Floats | None = None
    classes: Sequence[int] = ()
    groups: Ints | None = None
    scores: Floats | None = None

    @property
    def are_points(self) -> bool:
        return self.truth.ndim == 2

    def mean(self, values: NDArray[Any]) -> float:
        """The weighted mean of a value for each example."""
        return float(np.average(values, weights=self.weights))

    @staticmethod
    def _joined(parts: Sequence["Outcomes"]) -> "Outcomes":
        """For parts of one pool, which share its labels."""
        truth, decisions, weights = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("truth", "decisions", "weights")
        )
        classes = sorted({code for part in parts for code in part.classes})
        probabilities = np.zeros((len(truth), len(classes))) if classes else None
        for part, end in zip(parts, accumulate(len(part.truth) for part in parts), strict=True):
            if probabilities is not None:
                probabilities[end - len(part.truth) : end, np.searchsorted(classes, part.classes)] = (
                    part.probabilities
                )
        groups = [part.groups for part in parts if part.groups is not None]
        scores = [part.scores for part in parts if part.scores is not None]
        labels = max((part.labels for part in parts), key=len)
        return Outcomes(
            truth,
            decisions,
            labels,
            weights,
            probabilities,
            classes,
            np.concatenate(groups) if groups else None,
            np.concatenate(scores) if scores else None,
        )


class Metric(Component):
    """Judges decisions against the truth."""

    role: ClassVar[str] = "metric"

    higher_is_better: ClassVar[bool] = True
    is_share: ClassVar[bool] = True
    """Whether its values lie from 0 to 1. They are then shown as percentages."""

    needs_probabilities: ClassVar[bool] = False
    needs_scores: ClassVar[bool] = False
    """Whether it is for scored pools. No other metric applies to those."""

    @abstractmethod
    def value(self, outcomes: Outcomes) -> float:
        """The metric over all the examples. It must honour their weights, some of which may be 0."""

    def credits(self, outcomes: Outcomes) -> Floats | None:
        """A number for each example, if the value is their weighted mean. It makes intervals quicker."""
        return None

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats | None:
        """What each decision is worth, as truths × decisions, given typical examples' label probabilities.

        The decision with the highest expected gain is served. With None, it is the likeliest label.
        """
        return None

    def check_labels(self, labels: Sequence[str]) -> None:
        """Raise if an option names a label that is not among the votes'."""

    def loss(self, value: float) -> float:
        """The value as an error: the lower, the better."""
        return (1 - value if self.is_share else -value) if self.higher_is_better else value

    @property
    def _title(self) -> str:
        return self.kind.replace("_", " ") if self.needs_scores else self.kind

    def _shown(self, value: float) -> str:
        return f"{value:.2%}" if self.is_share else f"{value:.4g}"


def usual_metric(pool: Pool) -> Metric:
    """The one that judges this pool's examples unless the user names another."""
    if pool.scores is None:
        return Metric.of(defaults.METRIC)
    return Metric.of(defaults.METRIC_FOR_MARKS if pool.scores.are_marks else defaults.METRIC_FOR_SCORES)
