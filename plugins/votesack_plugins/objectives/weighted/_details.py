"""A member's confidences and probabilities as evidence on a closed set of labels.

They are three terms beside the member's table: its sureness, on the label that it gave; its log
probabilities; and its probabilities. Each is centred on what is usual for that label, so a row without them
falls back on the table.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.objectives.weighted._softmax import ROUGH, Design, Singles, fit
from votesack_plugins.objectives.weighted._sureness import fit_sureness
from votesack_plugins.rules._score_table import PROBABILITY_FLOOR, ScoreTable

# The prior for a lone member's weights on its table and on the three terms.
_CENTRE = np.array([1.0, 0.5, 0.3, 0.7])
_SPREAD = np.array([0.5, 0.4, 0.4, 2.0])
_LEAST_GAIN = 3.0


class Details:
    """`answers` are in slots, with −1 for an abstention."""

    def __init__(self, answers: plugin.Answers, truth: Ints, size: int, weights: Floats | None) -> None:
        slots = self._slots = answers.values
        self.sureness = fit_sureness(answers, slots, size, slots == truth, weights)
        self._usual: Floats | None = None
        """Terms × labels given × labels scored."""
        if answers.probabilities is not None:
            self._chances = np.ascontiguousarray(answers.distribution(size).T, dtype=np.float32)
            self._missing = np.isnan(self._chances[0]) | (slots < 0)
            self._chances[:, np.flatnonzero(self._missing)] = 0
            if 2 * np.count_nonzero(~self._missing) > np.count_nonzero(slots >= 0):
                self._usual = self._means(size)
        self.used = np.array([True, self.sureness is not None, *[self._usual is not None] * 2])
        self.mix = _CENTRE * self.used
        """The weights of the table and the terms that make the member's evidence calibrated."""

    def _means(self, size: int) -> Floats:
        """One imagined answer that is certain stands in for a label that was never given."""
        slots, certain = np.where(self._missing, size, self._slots), np.eye(size + 1, size, dtype=np.float32)
        given = certain.take(slots, axis=0)
        sums = [
            (term @ given).T + imagined
            for term, imagined in zip(_transforms(self._chances), _transforms(certain[:-1]), strict=True)
        ]
        return np.asarray(np.array(sums) / (np.bincount(slots, minlength=size)[:size, np.newaxis] + 1.0))

    def terms(self, table: Singles, rows: Ints) -> list[Singles]:
        """The table's evidence and the terms in use, each as slots × rows."""
        slots, terms = self._slots.take(rows), [table]
        if self.sureness:
            terms.append(np.zeros_like(table))
            terms[-1][slots, np.arange(len(rows))] = self.sureness.by_example.take(rows)
        if self._usual is not None:
            chances, missing = self._chances.take(rows, axis=1), np.flatnonzero(self._missing.take(rows))
            for term, usual in zip(_transforms(chances), self._usual.astype(np.float32), strict=True):
                term -= usual.T.take(slots, axis=1)
                term[:, missing] = 0
                terms.append(term)
        return terms

    def mixed(self, table: Singles, rows: Ints) -> Singles:
        """The member's calibrated evidence."""
        weights = self.mix[self.used].astype(np.float32)
        return np.asarray(sum(map(np.multiply, weights, self.terms(table, rows))))

    def calibrate(self, design: Design) -> bool:
        """Fit `mix` on a design of the prior and the terms.

        Returns whether they add anything to the table.
        """
        centre, precision = (
            np.append(1, _CENTRE[self.used]),
            np.diag(np.append(1, _SPREAD[self.used]) ** -2.0),
        )
        whole = fit(design, centre, precision, centre, ROUGH / 2)
        self.mix[self.used] = whole.weights[1:]
        # The table is calibrated already, so one step predicts its fit well.
        plain = fit(
            replace(design, features=design.features[:2]), centre[:2], precision[:2, :2], centre[:2], math.inf
        )
        return whole.value < plain.value - _LEAST_GAIN

    def say(self, bare: Floats, table: Floats, weights: Floats) -> ScoreTable:
        """For these weights on the table and the terms in use."""
        full = np.zeros(len(self.used))
        full[self.used] = weights.round(5)
        centred = full[0] * table - (0 if self._usual is None else np.tensordot(full[2:], self._usual, 1))
        sureness = self.sureness
        if not sureness and not full[2:].any():
            return ScoreTable(bare=rounded(bare))
        return ScoreTable(
            bare=rounded(bare),
            table=rounded(centred),
            edges=sureness.edges.tolist() if sureness else [],
            sureness=rounded(full[1] * sureness.shifts) if sureness else [],
            by_probability=bool(sureness and sureness.by_probability),
            log_weight=full[2],
            weight=full[3],
        )


def _transforms(chances: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.log(chances + np.float32(PROBABILITY_FLOOR)), chances


def rounded(scores: Floats) -> Any:
    return (scores.round(4) + 0.0).tolist()
