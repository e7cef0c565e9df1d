"""A member's confidences and probabilities as evidence on closed labels. For an answer with the label a:

    evidence[k] = mix.table · table[a, k]
                + mix.confidence · (what the confidence adds to the log odds of being right, if k = a)
                + mix.probability · (log p[k] − what that usually is when the member answers a)

The last two terms average 0, so an example without them falls back on the table. The mix is fitted for the
member alone, which makes its evidence calibrated.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._confidence import fit_confidence
from votesack_plugins.evidence._softmax import Design, Floats32, Prior, fit
from votesack_plugins.rules._score_table import PROBABILITY_FLOOR, ScoreTable

# The prior on the mix: table, confidence, probability. The table is calibrated already. The other two say
# much the same thing, so each starts at less than its full weight.
_MIX_MEAN = np.array([1.0, 0.5, 0.3])
_MIX_SD = np.array([0.5, 0.4, 0.4])
MOST_TERMS = len(_MIX_MEAN)


class SoftOutputs:
    """`answers` and `truth` are in slots, with −1 for an abstention."""

    def __init__(self, answers: plugin.Answers, truth: Ints, labels: int, weights: Floats | None) -> None:
        self._given = answers.values
        self._curve = fit_confidence(answers, self._given, labels, self._given == truth, weights)
        self._probabilities = _LogProbabilities.of(answers, labels)
        self._is_used = np.array([True, self._curve is not None, self._probabilities is not None])
        self.mix = _MIX_MEAN[self._is_used]
        """The weights of `terms`."""

    @property
    def tell_anything(self) -> bool:
        return bool(self._is_used[1:].any())

    def fit_mix(self, table: Floats32, rows: Ints, design_of: Callable[[list[Floats32]], Design]) -> None:
        """`table` is the evidence of the labels alone on these rows. The first weight is the bias's."""
        mean = np.append(1, _MIX_MEAN[self._is_used])
        precision = np.diag(np.append(1, _MIX_SD[self._is_used]) ** -2.0)
        self.mix = fit(design_of(self.terms(table, rows)), mean, Prior(mean, precision)).weights[1:]

    def evidence(self, table: Floats32, rows: Ints) -> Floats32:
        """Slots × rows."""
        return np.asarray(sum(map(np.multiply, self.mix.astype(np.float32), self.terms(table, rows))))

    def score_table(self, weights: Floats, table: Floats, bare: Floats) -> ScoreTable:
        """`terms` with these weights, in the form that is served. `bare` is for a label on its own."""
        of_each = np.zeros(len(self._is_used))
        of_each[self._is_used] = weights.round(5)
        of_table, of_confidence, of_probability = of_each
        curve = self._curve
        if not curve and not of_probability:
            return ScoreTable(bare=rounded(bare))
        usual = self._probabilities.usual if self._probabilities else 0
        return ScoreTable(
            bare=rounded(bare),
            table=rounded(of_table * table - of_probability * usual),
            edges=curve.edges.tolist() if curve else [],
            sureness=rounded(of_confidence * curve.shifts) if curve else [],
            by_probability=bool(curve and curve.by_probability),
            log_weight=of_probability,
        )

    def terms(self, table: Floats32, rows: Ints) -> list[Floats32]:
        """Those in use, each as slots × rows."""
        given = self._given.take(rows)
        terms = [table]
        if self._curve:
            on_own_label = np.zeros_like(table)
            on_own_label[given, np.arange(len(rows))] = self._curve.by_example.take(rows)
            terms.append(on_own_label)
        if self._probabilities:
            terms.append(self._probabilities.centred.take(rows, axis=1))
        return terms


class _LogProbabilities:
    """A member's log probabilities.

    Attributes:
        usual: Labels given × labels scored: their mean.
        centred: Slots × examples: less that mean; 0 where there are none.
    """

    def __init__(self, chances: Floats32, given: Ints) -> None:
        """`chances` are slots × examples, and `given` is −1 where there are none."""
        labels = len(chances)
        missing = np.flatnonzero(given < 0)
        logs = np.log(chances + np.float32(PROBABILITY_FLOOR))
        logs[:, missing] = 0
        # Examples × labels. The last row of this identity is all 0, for the missing.
        is_given = np.eye(labels + 1, labels, dtype=np.float32).take(given, axis=0)
        # One pseudo-count of an answer that is certain stands in for a label that was never given.
        totals = (logs @ is_given).T + np.log(np.eye(labels) + PROBABILITY_FLOOR)
        self.usual: Floats = totals / (np.bincount(given + 1, minlength=labels + 1)[1:, np.newaxis] + 1)
        logs -= self.usual.T.astype(np.float32).take(given, axis=1)
        logs[:, missing] = 0
        self.centred = logs

    @classmethod
    def of(cls, answers: plugin.Answers, labels: int) -> "_LogProbabilities | None":
        """None unless most answers have them: a rule that reads probabilities needs them for all else."""
        if answers.probabilities is None:
            return None
        chances = np.ascontiguousarray(answers.distribution(labels).T, dtype=np.float32)
        given = np.where(np.isnan(chances[0]), -1, answers.values).astype(np.intp)
        has_most = 2 * np.count_nonzero(given >= 0) > np.count_nonzero(answers.values >= 0)
        return cls(chances, given) if has_most else None


def rounded(scores: Floats) -> Any:
    """As lists for a saved rule, without negative zeros."""
    return (scores.round(4) + 0.0).tolist()
