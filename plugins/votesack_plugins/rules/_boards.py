"""From the answers heard so far to a decision on one example, without arrays. A count does it for many."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import add, mul
from typing import cast

import numpy as np

import votesack
from votesack_plugins.rules._counts import TIE, ClosedCount, Count, OpenCount, Standing
from votesack_plugins.rules._say import Say, Table


class ClosedBoard:
    def __init__(
        self, labels: Sequence[str], bias: list[float], says: Mapping[str, Say], gains: Table
    ) -> None:
        self._labels, self._bias, self._says, self._gains = labels, bias, says, gains
        self._codes = {label: code for code, label in enumerate(labels)}
        self._gains_by_decision = list(zip(*gains, strict=True))

    def scores(self, answers: Mapping[str, votesack.Answer]) -> list[float] | None:
        """None until someone has answered."""
        scores: Iterable[float] = self._bias
        for name, answer in answers.items():
            if (code := self._codes.get(answer.label)) is not None:
                scores = list(map(add, scores, self._says[name].one(answer, code, self._labels)))
        return None if scores is self._bias else cast(list[float], scores)

    def one(self, answers: Mapping[str, votesack.Answer]) -> Standing:
        heard = self.scores(answers)
        scores = heard or self._bias
        top = max(scores)
        odds = [math.exp(score - top) for score in scores]
        total = sum(odds)
        chances = worths = [share / total for share in odds]
        if self._gains_by_decision:
            worths = [sum(map(mul, chances, gains)) for gains in self._gains_by_decision]
        code, enough = 0, max(worths) - TIE
        while worths[code] < enough:
            code += 1
        return Standing(self._labels[code] if heard else None, chances[code], scores, chances)

    def count(self, examples: int) -> Count:
        scores = np.repeat(np.array(self._bias, dtype=float)[:, np.newaxis], examples, axis=1)
        return ClosedCount(self._says, self._gains, scores, np.zeros(examples, dtype=bool))


class OpenBoard:
    """The candidates are the answers given, and "none of these". A tie goes to the most accurate member."""

    def __init__(self, none_score: float, says: Mapping[str, Say], priority: Sequence[str]) -> None:
        self._none, self._says, self._priority = none_score, says, priority

    def scores(self, answers: Mapping[str, votesack.Answer]) -> list[float] | None:
        standing = self.one(answers)
        return None if standing.decision is None else cast(list[float], standing.scores)

    def one(self, answers: Mapping[str, votesack.Answer]) -> Standing:
        scores: dict[str, float] = {}
        for name in self._priority:
            if (answer := answers.get(name)) and answer.label is not None:
                scores[answer.label] = scores.get(answer.label, 0) + self._says[name].one(answer, 0, ())[0]
        if not scores:
            return Standing(None, 0.0, [0.0, 0.0])
        enough = max(scores.values()) - TIE
        leader = next(label for label, score in scores.items() if score >= enough)
        top = scores.pop(leader)
        odds = sum(math.exp(min(score - top, 700)) for score in (self._none, *scores.values()))
        return Standing(leader, 1 / (1 + odds), [top, max([0.0, *scores.values()])])

    def count(self, examples: int) -> Count:
        return OpenCount(self._none, self._says, self._priority)
