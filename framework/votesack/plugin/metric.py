"""The metric interface: how good are these decisions?"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from votesack import defaults
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.errors import DeclinedError
from votesack.plugin.registry import Component

# Tuning takes time in the cube of the labels.
_MOST_TUNED_LABELS = 32
# What a label's weight is multiplied by in each round, from coarse to fine. The smallest moves come first.
_FACTORS = [
    np.exp(step * np.outer(np.arange(1, steps + 1), [1, -1]).ravel())
    for step, steps in ((0.5, 14), (0.25, 4), (0.05, 5))
]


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
    def joined(parts: Sequence["Outcomes"]) -> "Outcomes":
        """The examples of all these parts of one pool, which share its labels."""
        classes = sorted({code for part in parts for code in part.classes})
        columns: dict[str, Any] = {}
        for name in ("truth", "decisions", "weights", "groups", "scores"):
            given = [column for part in parts if (column := getattr(part, name)) is not None]
            columns[name] = np.concatenate(given) if given else None
        if classes:
            blocks = [np.zeros((len(part.truth), len(classes))) for part in parts]
            for part, block in zip(parts, blocks, strict=True):
                block[:, np.searchsorted(classes, part.classes)] = part.probabilities
            columns["probabilities"] = np.concatenate(blocks)
        return Outcomes(labels=max((part.labels for part in parts), key=len), classes=classes, **columns)


class Metric(Component):
    """Judges decisions against the truth."""

    role: ClassVar[str] = "metric"

    higher_is_better: ClassVar[bool] = True
    is_share: ClassVar[bool] = True
    """Whether its values lie from 0 to 1. They are then shown as percentages."""

    needs_probabilities: ClassVar[bool] = False
    needs_scores: ClassVar[bool] = False
    """Whether it is for scored pools. No other metric applies to those."""

    caveat: ClassVar[str | None] = None
    """A note for a result that optimises it with no requirement, if a useless rule can excel at it."""

    @abstractmethod
    def value(self, outcomes: Outcomes) -> float:
        """The metric over all the examples. It must honour their weights, some of which may be 0."""

    def credits(self, outcomes: Outcomes) -> Floats | None:
        """A number for each example, if the value is their weighted mean. It makes intervals quicker."""
        return None

    def leverage(self, outcomes: Outcomes) -> Floats | None:
        """How much each example can move the value, if not all alike. For a recall, only positives can.

        A share's interval is as wide as these examples' number makes it, however many others there are.
        """
        return None

    def positive_in(self, labels: Sequence[str]) -> int | None:
        """The position of the one label that it is about, if there is one."""
        return None

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats | None:
        """What each decision is worth, as truths × decisions, given typical examples' label probabilities.

        The decision with the highest expected gain is served. With None, it is the likeliest label.
        By default the gains are the `credits`, or else a weight for each label that is tuned on `value`.
        """
        if self.needs_probabilities:
            return None
        size = len(labels)
        truth, decisions = np.divmod(np.arange(size * size), size)
        pairs = Outcomes(truth, decisions, labels, np.ones(size * size))
        if (credits := self.credits(pairs)) is not None:
            return np.reshape(credits, (size, size)) * (1.0 if self.higher_is_better else -1.0)
        if size > _MOST_TUNED_LABELS:
            raise DeclinedError(
                f"metric: among more than {_MOST_TUNED_LABELS} labels, {self.kind!r} must define `credits` "
                "or `gains` to guide the decisions"
            )
        expected = probabilities * weights[:, np.newaxis]

        def loss(label_weights: Floats) -> float:
            """On the expected confusion matrix. The truths play no part, so nothing overfits."""
            chosen = (probabilities * label_weights).argmax(axis=1)
            confusions = np.array([np.bincount(chosen, column, size) for column in expected.T], dtype=float)
            return self.loss(self.value(replace(pairs, weights=confusions.ravel())))

        return np.diag(_tuned_weights(loss, size))

    def check_labels(self, labels: Sequence[str]) -> None:
        """Raise if an option names a label that is not among the votes'."""

    def loss(self, value: float) -> float:
        """The value as an error: the lower, the better."""
        return (1 - value if self.is_share else -value) if self.higher_is_better else value

    @property
    def heading(self) -> str:
        return self.kind.replace("_", " ") if self.needs_scores else self.kind

    def formatted(self, value: float) -> str:
        return f"{value:.2%}" if self.is_share else f"{value:.4g}"


def _tuned_weights(loss: Callable[[Floats], float], size: int) -> Floats:
    """Coordinate search from equal weights. It needs no gradient, so a metric may have steps and limits."""
    weights = np.ones(size)
    least = loss(weights)
    for factors in _FACTORS:
        for label in range(size):
            trials = np.tile(weights, (len(factors), 1))
            trials[:, label] *= factors
            losses = np.nan_to_num(list(map(loss, trials)), nan=np.inf)
            if losses.min() < least:
                weights, least = trials[losses.argmin()], losses.min()
    return weights


def usual_metric(pool: Pool) -> Metric:
    """The metric that judges this pool's examples unless the user names another."""
    if pool.scores is None:
        return Metric.of(defaults.METRIC)
    return Metric.of(defaults.METRIC_FOR_MARKS if pool.scores.are_marks else defaults.METRIC_FOR_SCORES)
