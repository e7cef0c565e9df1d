"""The harmonic mean of precision and recall.

    F1[k] = 2 · hits[k] / (truths[k] + decisions[k])

It is no mean over the examples, so a decision's gain is its first-order effect on the expected F1.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.metrics._labels import Label, place_of, require, totals

_ROUNDS = 12


class F1Macro(plugin.Metric):
    """The mean F1 of the labels that are a truth or a decision."""

    kind: Literal["f1_macro"] = "f1_macro"

    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        true, decided, hits = totals(outcomes)
        occurs = true + decided > 0
        return float(np.mean(2 * hits[occurs] / (true + decided)[occurs]))

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        return _marginal_gains(probabilities, weights, np.ones(len(labels)))


class F1(plugin.Metric):
    """The F1 of one label against all others."""

    kind: Literal["f1"] = "f1"
    positive: Label = "1"

    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        if (place := place_of(self.positive, outcomes.labels)) is None:
            return 0.0
        true, decided, hits = (float(by_label[place]) for by_label in totals(outcomes))
        return 2 * hits / (true + decided) if hits else 0.0

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        # The other labels count just enough to be told apart.
        counts = np.where(np.arange(len(labels)) == place_of(self.positive, labels), 1, 1e-4)
        return _marginal_gains(probabilities, weights, counts)

    def check_labels(self, labels: Sequence[str]) -> None:
        require(self.positive, labels, "positive")


def _marginal_gains(probabilities: Floats, weights: Floats, importance: Floats) -> Floats:
    """Deciding label k changes its F1 by (2·[k is true] − F1_k) / (decided_k + true_k).

    That is iterated to a fixed point on expected counts. The truths play no part, so nothing overfits.
    """
    weights, size = weights / weights.mean(), probabilities.shape[1]
    true = weights @ probabilities
    decided, hits = true.copy(), true / 2
    for turn in range(_ROUNDS):
        scale = importance * true / (true + 1) / (true + decided + 1)
        gains = (2 * np.eye(size) - 2 * hits / (true + decided + 1e-9)) * scale
        choice = (probabilities @ gains).argmax(axis=1)
        chance = probabilities[np.arange(len(choice)), choice]
        step = 0.5 if turn else 1.0
        decided += step * (np.bincount(choice, weights, size) - decided)
        hits += step * (np.bincount(choice, weights * chance, size) - hits)
    return np.asarray(gains * len(weights) / importance.sum())
