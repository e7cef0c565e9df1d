"""From the answers heard so far to a decision. Each board does it for one example, and for many at once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import add, mul
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import Ints
from votesack_plugins.rules._say import Say, Table

# Sums in another order must not settle a tie another way.
_TIE = 1e-7


class Standing(NamedTuple):
    """How a decision stands. For a batch, each part has a row for each example.

    Attributes:
        decision: A label, or codes; None or −1 until someone has answered.
        confidence: The decision's probability.
        scores: Of the known labels; or among open ones, of the leader and the best other.
        probabilities: Of the known labels, if there are any.
    """

    decision: Any
    confidence: Any
    scores: Any
    probabilities: Any = None


class ClosedBoard:
    def __init__(
        self, labels: Sequence[str], bias: list[float], says: Mapping[str, Say], gains: Table
    ) -> None:
        self._labels, self._bias, self._says = labels, bias, says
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
        code, enough = 0, max(worths) - _TIE
        while worths[code] < enough:
            code += 1
        return Standing(self._labels[code] if heard else None, chances[code], scores, chances)

    def many(self, heard: Mapping[str, votesack.Answers], examples: int) -> Standing:
        scores, answered = (
            np.tile(np.array(self._bias, dtype=float), (examples, 1)),
            np.zeros(examples, dtype=bool),
        )
        for name, answers in heard.items():
            codes = np.where(answers.values < np.intp(len(self._labels)), answers.values, -1)
            scores += self._says[name].many(answers, codes)
            answered |= codes >= 0
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        worths = chances @ np.transpose(self._gains_by_decision) if self._gains_by_decision else chances
        codes = (worths >= worths.max(axis=1, keepdims=True) - _TIE).argmax(axis=1)
        rows = np.arange(examples)
        if not self._gains_by_decision:
            # The label that won a tie must be the likeliest.
            chances[rows, codes] = chances.max(axis=1) * (1 + 1e-12)
        return Standing(np.where(answered, codes, -1), chances[rows, codes].clip(0, 1), scores, chances)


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
        enough = max(scores.values()) - _TIE
        leader = next(label for label, score in scores.items() if score >= enough)
        top = scores.pop(leader)
        odds = sum(math.exp(min(score - top, 700)) for score in (self._none, *scores.values()))
        return Standing(leader, 1 / (1 + odds), [top, max([0.0, *scores.values()])])

    def many(self, heard: Mapping[str, votesack.Answers], examples: int) -> Standing:
        names = [name for name in self._priority if name in heard]
        values = np.array([heard[name].values for name in names])
        scores, is_first = np.zeros(values.shape), values >= 0
        for place, name in enumerate(names):
            same = values == values[place]
            scores += same * self._says[name].many(heard[name], np.minimum(values[place], 0))[:, 0]
            is_first[place + 1 :] &= ~same[place + 1 :]
        scores = np.where(is_first, scores, -np.inf)
        leader, rows = (scores >= scores.max(axis=0) - _TIE).argmax(axis=0), np.arange(examples)
        answered = is_first.any(axis=0)
        top = np.where(answered, scores[leader, rows], 0)
        scores[leader, rows] = -np.inf
        odds = np.exp(np.minimum(np.vstack([scores, np.full(examples, self._none)]) - top, 700)).sum(axis=0)
        return Standing(
            values[leader, rows], answered / (1 + odds), np.column_stack([top, scores.max(axis=0, initial=0)])
        )


def empty_verdicts(examples: int, labels: Sequence[str]) -> votesack.Verdicts:
    return votesack.Verdicts(
        np.full(examples, -1), np.zeros(examples), np.zeros((examples, len(labels))) if labels else None
    )


def record(verdicts: votesack.Verdicts, rows: Ints, standing: Standing, final: NDArray[np.bool_]) -> None:
    """Write down the standing of those of the rows where it is final."""
    parts = (verdicts.values, verdicts.confidence, verdicts.probabilities)
    for whole, part in zip(
        parts, (standing.decision, standing.confidence, standing.probabilities), strict=True
    ):
        if whole is not None:
            whole[rows[final]] = part[final]
