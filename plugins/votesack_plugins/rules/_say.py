"""What one member's answer adds to the labels' scores."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints

FLOOR = 0.01
"""Added to a probability before its logarithm is taken, since members' zeros are not to be believed."""

_ANSWERS_AT_ONCE = 32

Score = Annotated[float, Field(ge=-1e6, le=1e6)]
Table = list[list[Score]]


class Say(plugin.Config):
    """Tables have a row for each label answered, and a column for each label scored.

    Among open labels they have one row and one column, and score only the label that was answered.
    """

    bare: Table
    """For an answer without the details that the rest needs."""
    table: Table = Field(default=[])
    edges: list[float] = Field(default=[])
    """Ascending. They cut the confidences into bins."""
    sureness: Table = Field(default=[])
    """By label answered and by bin: what is added to that label."""
    by_probability: bool = False
    """Whether the answer's own probability stands for its confidence."""
    log_weight: Score = 0.0
    weight: Score = 0.0
    """A label with the probability p gets log_weight · log(p + 0.01) + weight · p."""

    def check(self, size: int) -> None:
        shapes = ((self.bare, size), (self.table or self.bare, size), (self.sureness, len(self.edges) + 1))
        if not self.bare or any(
            rows and [len(row) for row in rows] != [width] * size for rows, width in shapes
        ):
            raise ValueError("each member's tables need a row for each label, of the right length")
        if self.edges != sorted(self.edges) or bool(self.table) != bool(
            self.sureness or self.reads_probabilities
        ):
            raise ValueError("a member's edges must ascend, and its table goes with its details")

    @property
    def reads_probabilities(self) -> bool:
        return bool(self.log_weight or self.weight)

    def one(self, answer: votesack.Answer, code: int, labels: Sequence[str]) -> list[float]:
        """For an answer whose label has this row."""
        if not self.table:
            return self.bare[code]
        chances, reads_probabilities = answer.probabilities, self.log_weight or self.weight
        sure = (chances.get(answer.label) if chances else None) if self.by_probability else answer.confidence
        if not chances if reads_probabilities else sure is None:
            return self.bare[code]
        scores = self.table[code].copy()
        if chances and reads_probabilities:
            left = max(0.0, 1 - sum(chances.values())) / max(1, sum(label not in chances for label in labels))
            full = [chances.get(label, left) + 1e-300 for label in labels]
            total = sum(full)
            for place, chance in enumerate(full):
                scores[place] += (
                    self.log_weight * math.log(chance / total + FLOOR) + self.weight * chance / total
                )
        if self.sureness and sure is not None:
            scores[code] += self.sureness[code][bisect_right(self.edges, sure)]
        return scores

    def many(self, answers: plugin.Answers, codes: Ints) -> Floats:
        """`one` for each answer, as labels × rows. A code of −1 adds nothing."""
        size = len(self.bare)
        bare = np.array([*self.bare, [0] * size], dtype=float).T
        if not self.table:
            return bare.take(codes, axis=1)
        sure = answers.own_probability() if self.by_probability else answers.confidence
        sure = np.full(len(codes), np.nan) if sure is None else sure
        scores, is_given = np.array(self.table, dtype=float).T.take(codes, axis=1), ~np.isnan(sure)
        if self.sureness:
            rows, voted = np.arange(len(codes)), np.maximum(codes, 0, dtype=np.intp)
            shifts = np.take(self.sureness, voted * (len(self.edges) + 1) + _bins(self.edges, sure))
            scores.ravel()[voted * len(rows) + rows] += shifts * is_given
        if self.reads_probabilities:
            chances = answers.distribution(size).T
            is_given, logs = ~np.isnan(chances[0]), chances + FLOOR
            scores += np.multiply(np.log(logs, out=logs), self.log_weight, out=logs)
            scores += np.multiply(chances, self.weight, out=chances)
        without = np.flatnonzero(~is_given | (codes < 0))
        scores[:, without] = bare[:, codes[without]]
        return scores

    def worst_swings(self) -> Floats:
        """[a, b]: no answer adds less than this to a's lead over b."""
        bare = np.array(self.bare)
        lows, highs = [bare], [bare]
        if self.table:
            sureness = np.array(self.sureness or [[0]] * len(bare))
            ends = (self.log_weight * math.log(1 + 1 / FLOOR), self.weight)
            lows.append(
                self.table + np.diag(sureness.min(axis=1, initial=0)) + sum(min(0, end) for end in ends)
            )
            highs.append(
                self.table + np.diag(sureness.max(axis=1, initial=0)) + sum(max(0, end) for end in ends)
            )
        if len(bare) == 1:
            return np.full((2, 2), -float(np.abs([*lows, *highs]).max()))
        swings, low, high = np.zeros_like(bare, dtype=float), np.vstack(lows), np.vstack(highs)
        for start in range(0, len(low), _ANSWERS_AT_ONCE):
            some = np.s_[start : start + _ANSWERS_AT_ONCE]
            swings = np.minimum(swings, (low[some, :, np.newaxis] - high[some, np.newaxis]).min(axis=0))
        return swings


def _bins(edges: list[float], confidences: Floats) -> Ints:
    """Comparing with each edge beats a binary search, whose branches cannot be foreseen."""
    if len(edges) > np.iinfo(np.int8).max:
        return np.searchsorted(edges, confidences, "right")
    return np.asarray(
        (confidences >= np.array(edges)[:, np.newaxis]).view(np.int8).sum(axis=0, dtype=np.int8)
    )
