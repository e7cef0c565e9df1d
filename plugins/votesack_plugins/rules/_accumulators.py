"""Adds up the members' scores for one example, and decides. Plain Python, since arrays this small are slow.

score[k] = bias[k] + Σ what each answer adds to k,     probability = softmax(score)
"""

import math
from collections.abc import Mapping, Sequence
from operator import add, mul
from typing import cast

import votesack
from votesack_plugins.rules._batch_accumulators import (
    MOST_LOG_ODDS,
    TIE,
    BatchAccumulator,
    ClosedBatchAccumulator,
    OpenBatchAccumulator,
    Standing,
)
from votesack_plugins.rules._score_table import ScoreTable, Table


class ClosedAccumulator:
    def __init__(
        self, labels: Sequence[str], bias: list[float], tables: Mapping[str, ScoreTable], gains: Table
    ) -> None:
        self._labels = labels
        self._bias = bias
        self._tables = tables
        self._gains = gains
        self._codes = {label: code for code, label in enumerate(labels)}
        self._gains_by_decision = list(zip(*gains, strict=True))

    def scores(self, answers: Mapping[str, votesack.Answer]) -> list[float] | None:
        """None until someone has answered."""
        scores = self._bias
        for name, answer in answers.items():
            if (code := self._codes.get(answer.label)) is not None:
                scores = list(map(add, scores, self._tables[name].one(answer, code, self._labels)))
        return None if scores is self._bias else scores

    def one(self, answers: Mapping[str, votesack.Answer]) -> Standing:
        return self.standing(self.scores(answers))

    def standing(self, heard: list[float] | None) -> Standing:
        """For these scores, or for None until someone has answered."""
        scores = heard or self._bias
        top = max(scores)
        odds = [math.exp(score - top) for score in scores]
        total = sum(odds)
        chances = expected_gains = [share / total for share in odds]
        if self._gains_by_decision:
            expected_gains = [sum(map(mul, chances, gains)) for gains in self._gains_by_decision]
        enough = max(expected_gains) - TIE
        code = 0
        while expected_gains[code] < enough:
            code += 1
        return Standing(self._labels[code] if heard else None, chances[code], scores, chances)

    def batch(self, examples: int) -> BatchAccumulator:
        return ClosedBatchAccumulator.empty(self._tables, self._gains, self._bias, examples)


class OpenAccumulator:
    """The candidates are the answers given, and "none of these". A tie goes to the most accurate member."""

    def __init__(self, none_score: float, tables: Mapping[str, ScoreTable], priority: Sequence[str]) -> None:
        self._none_score = none_score
        self._tables = tables
        self._priority = priority

    def scores(self, answers: Mapping[str, votesack.Answer]) -> list[float] | None:
        standing = self.one(answers)
        return None if standing.decision is None else cast(list[float], standing.scores)

    def one(self, answers: Mapping[str, votesack.Answer]) -> Standing:
        scores: dict[str, float] = {}
        for name in self._priority:
            if (answer := answers.get(name)) and answer.label is not None:
                scores[answer.label] = scores.get(answer.label, 0) + self._tables[name].one(answer, 0, ())[0]
        return self.standing(scores)

    def standing(self, scores: dict[str, float]) -> Standing:
        """For these scores by answer, of which the first wins a tie. It takes the leader out of them."""
        if not scores:
            return Standing(None, 0.0, [0.0, 0.0])
        enough = max(scores.values()) - TIE
        leader = next(label for label, score in scores.items() if score >= enough)
        top = scores.pop(leader)
        rivals = (self._none_score, *scores.values())
        odds_against = sum(math.exp(min(score - top, MOST_LOG_ODDS)) for score in rivals)
        return Standing(leader, 1 / (1 + odds_against), [top, max([0.0, *scores.values()])])

    def batch(self, examples: int) -> BatchAccumulator:
        return OpenBatchAccumulator(self._none_score, self._tables, self._priority, {})
