"""What one member's answer adds to the labels' scores.

For an answer with the label a, a confidence in bin b and the probabilities p, the label k gets

    table[a][k] + (sureness[a][b] if k = a) + log_weight · log(p[k] + 0.01) + weight · p[k].

An answer without those soft outputs adds bare[a][k] instead. The fields' names are those of saved ensembles.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints

PROBABILITY_FLOOR = 0.01
"""Added to a probability before its logarithm is taken, since members' zeros are not to be believed."""

Score = Annotated[float, Field(ge=-1e6, le=1e6)]
Table = list[list[Score]]


class ScoreTable(plugin.Config):
    """Tables have a row for each label answered, and a column for each label scored.

    Among open labels they have one row and one column, and score only the label that was answered.
    """

    bare: Table
    """For an answer without the soft outputs that the rest needs."""
    table: Table = Field(default=[])
    """Empty if the member's soft outputs are not used."""
    edges: list[float] = Field(default=[])
    """Ascending. They cut the confidences into bins."""
    sureness: Table = Field(default=[])
    """By label answered and by bin: what the confidence adds to that label."""
    by_probability: bool = False
    """Whether the answer's own probability stands for its confidence."""
    log_weight: Score = 0.0
    weight: Score = 0.0
    """A label with the probability p gets log_weight · log(p + 0.01) + weight · p."""

    def check(self, size: int) -> None:
        shapes = ((self.bare, size), (self.table or self.bare, size), (self.sureness, len(self.edges) + 1))
        is_misshapen = any(rows and [len(row) for row in rows] != [width] * size for rows, width in shapes)
        if not self.bare or is_misshapen:
            raise ValueError("each member's tables need a row for each label, of the right length")
        reads_soft_outputs = bool(self.sureness) or self.reads_probabilities
        if self.edges != sorted(self.edges) or bool(self.table) != reads_soft_outputs:
            raise ValueError("a member's edges must ascend, and its table goes with its soft outputs")

    @property
    def reads_probabilities(self) -> bool:
        return bool(self.log_weight or self.weight)

    def one(self, answer: votesack.Answer, code: int, labels: Sequence[str]) -> list[float]:
        """Each label's score, for an answer whose label has the row `code`."""
        if not self.table:
            return self.bare[code]
        listed = answer.probabilities or {}
        confidence = listed.get(answer.label) if self.by_probability else answer.confidence
        scores = self.table[code].copy()
        if self.log_weight or self.weight:
            if not listed:
                return self.bare[code]
            for place, chance in enumerate(_distribution(listed, labels)):
                scores[place] += self.log_weight * math.log(chance + PROBABILITY_FLOOR) + self.weight * chance
        elif confidence is None:
            return self.bare[code]
        if self.sureness and confidence is not None:
            scores[code] += self.sureness[code][bisect_right(self.edges, confidence)]
        return scores

    def many(self, answers: plugin.Answers, codes: Ints) -> Floats:
        """`one` for each answer, as labels × examples. A code of −1 adds nothing."""
        size = len(self.bare)
        bare = np.array([*self.bare, [0] * size], dtype=float).T
        if not self.table:
            return bare.take(codes, axis=1)
        confidence = answers.own_probability() if self.by_probability else answers.confidence
        if confidence is None:
            confidence = np.full(len(codes), np.nan)
        is_given = ~np.isnan(confidence)
        scores = np.array(self.table, dtype=float).T.take(codes, axis=1)
        if self.sureness:
            voted = np.maximum(codes, 0, dtype=np.intp)
            shifts = np.take(self.sureness, voted * (len(self.edges) + 1) + _bins(self.edges, confidence))
            scores.ravel()[voted * len(codes) + np.arange(len(codes))] += shifts * is_given
        if self.reads_probabilities:
            chances = answers.distribution(size).T
            is_given = ~np.isnan(chances[0])
            logs = chances + PROBABILITY_FLOOR
            scores += np.multiply(np.log(logs, out=logs), self.log_weight, out=logs)
            scores += np.multiply(chances, self.weight, out=chances)
        without = np.flatnonzero(~is_given | (codes < 0))
        scores[:, without] = bare[:, codes[without]]
        return scores

    def worst_swings(self) -> Floats:
        """[a, b]: no answer adds less than this to a's lead over b."""
        lows, highs = self._score_ranges()
        if len(self.bare) == 1:
            return np.full((2, 2), -float(np.abs([lows, highs]).max()))
        swings = np.zeros((len(self.bare), len(self.bare)))
        for low, high in zip(lows, highs, strict=True):
            np.minimum(swings, low[:, np.newaxis] - high, out=swings)
        return swings

    def _score_ranges(self) -> tuple[Floats, Floats]:
        """The least and the most that each kind of answer adds to each label, up to a constant."""
        bare = np.array(self.bare, dtype=float)
        if not self.table:
            return bare, bare
        shifts = np.array(self.sureness or [[0]] * len(bare))
        spans = np.array([self.log_weight * math.log(1 + 1 / PROBABILITY_FLOOR), self.weight])
        low = self.table + np.diag(shifts.min(axis=1, initial=0)) + spans.clip(max=0).sum()
        high = self.table + np.diag(shifts.max(axis=1, initial=0)) + spans.clip(min=0).sum()
        return np.vstack([bare, low]), np.vstack([bare, high])


def check_scoring(labels: Sequence[str], tables: Iterable[ScoreTable], gains: Table) -> None:
    """Raise a ValueError unless they suit these labels, which are none for an open set."""
    if gains and [len(row) for row in gains] != [len(labels)] * len(labels):
        raise ValueError("the gains need a row and a column for each label")
    for table in tables:
        table.check(len(labels) or 1)
        if table.reads_probabilities and not labels:
            raise ValueError("weights on probabilities need a closed set of labels")


def _distribution(listed: Mapping[str | None, float], labels: Sequence[str]) -> list[float]:
    """Labels that are not listed share what is left of 1."""
    unlisted = max(0.0, 1 - sum(listed.values())) / max(1, sum(label not in listed for label in labels))
    chances = [listed.get(label, unlisted) + 1e-300 for label in labels]
    total = sum(chances)
    return [chance / total for chance in chances]


def _bins(edges: list[float], confidences: Floats) -> Ints:
    """Comparing with each edge beats a binary search, whose branches cannot be foreseen."""
    if len(edges) > np.iinfo(np.int8).max:
        return np.searchsorted(edges, confidences, "right")
    return np.asarray(
        (confidences >= np.array(edges)[:, np.newaxis]).view(np.int8).sum(axis=0, dtype=np.int8)
    )
