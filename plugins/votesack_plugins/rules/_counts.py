"""The running scores of many examples at once, as one member after another answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._say import Say, Table

# Sums in another order must not settle a tie another way.
TIE = 1e-7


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


class Count(ABC):
    @abstractmethod
    def add(self, name: str, answers: plugin.Answers) -> None: ...

    @abstractmethod
    def on(self, rows: Ints) -> "Count":
        """The count of only these examples."""

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        """Where the leader a is ahead of each other b by needed[a, b]."""

    def of(self, heard: Mapping[str, plugin.Answers]) -> Standing:
        for name, answers in heard.items():
            self.add(name, answers)
        return self.standing()


class ClosedCount(Count):
    def __init__(
        self, says: Mapping[str, Say], gains: Table, scores: Floats, answered: NDArray[np.bool_]
    ) -> None:
        """`scores` is labels × examples."""
        self._says, self._gains, self._scores, self._answered = says, gains, scores, answered

    def add(self, name: str, answers: plugin.Answers) -> None:
        codes = answers.values.astype(np.intp)
        codes[codes >= len(self._scores)] = -1
        self._scores += self._says[name].many(answers, codes)
        self._answered |= codes >= 0

    def on(self, rows: Ints) -> "ClosedCount":
        return ClosedCount(self._says, self._gains, self._scores.take(rows, axis=1), self._answered[rows])

    def standing(self) -> Standing:
        chances = np.exp(self._scores - self._scores.max(axis=0))
        chances /= chances.sum(axis=0)
        worths = np.transpose(self._gains) @ chances if self._gains else chances
        best = worths.max(axis=0)
        codes, rows = (worths >= best - TIE).argmax(axis=0), np.arange(len(best))
        if not self._gains:
            # The label that won a tie must be the likeliest.
            chances[codes, rows] = best * (1 + 1e-12)
        decisions = np.where(self._answered, codes, -1)
        return Standing(decisions, chances[codes, rows].clip(0, 1), self._scores.T, chances.T)

    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        leads = self._scores.max(axis=0) - self._scores
        least = needed[~np.eye(len(needed), dtype=bool)].min()
        settled: NDArray[np.bool_] = self._answered & ((leads < least).sum(axis=0, dtype=np.int16) == 1)
        close = leads[:, settled]
        settled[settled] = (close >= needed.T.take(close.argmin(axis=0), axis=1)).all(axis=0)
        return settled


class OpenCount(Count):
    """The candidates are the answers given, and "none of these". A tie goes to the most accurate member."""

    def __init__(self, none_score: float, says: Mapping[str, Say], priority: Sequence[str]) -> None:
        self._none, self._says, self._priority = none_score, says, priority
        self._heard: dict[str, tuple[Ints, Floats]] = {}
        """Each member's answers, and what each adds to its label."""

    def add(self, name: str, answers: plugin.Answers) -> None:
        self._heard[name] = answers.values, self._says[name].many(answers, np.minimum(answers.values, 0))[0]

    def on(self, rows: Ints) -> "OpenCount":
        part = OpenCount(self._none, self._says, self._priority)
        part._heard = {name: (values[rows], added[rows]) for name, (values, added) in self._heard.items()}
        return part

    def standing(self) -> Standing:
        heard = [self._heard[name] for name in self._priority if name in self._heard]
        values = np.array([own for own, _ in heard])
        scores, is_first, rows = np.zeros(values.shape), values >= 0, np.arange(values.shape[1])
        for place, (own, added) in enumerate(heard):
            same = values == own
            scores += same * added
            is_first[place + 1 :] &= ~same[place + 1 :]
        scores = np.where(is_first, scores, -np.inf)
        leader, answered = (scores >= scores.max(axis=0) - TIE).argmax(axis=0), is_first.any(axis=0)
        top = np.where(answered, scores[leader, rows], 0)
        scores[leader, rows] = -np.inf
        odds = np.exp(np.minimum(np.vstack([scores, np.full(len(rows), self._none)]) - top, 700)).sum(axis=0)
        return Standing(
            values[leader, rows], answered / (1 + odds), np.column_stack([top, scores.max(axis=0, initial=0)])
        )

    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        decisions, _, scores, _ = self.standing()
        return np.asarray((decisions >= 0) & (scores[:, 0] - scores[:, 1] >= needed[0, 1]))


def empty_verdicts(examples: int, labels: Sequence[str]) -> plugin.Verdicts:
    return plugin.Verdicts(
        np.full(examples, -1), np.zeros(examples), np.zeros((examples, len(labels))) if labels else None
    )


def record(
    verdicts: plugin.Verdicts, rows: Ints, standing: Standing, final: NDArray[np.bool_] | slice = np.s_[:]
) -> None:
    """Write down the standing of those of the rows where it is final."""
    parts = (verdicts.values, verdicts.confidence, verdicts.probabilities)
    for whole, part in zip(
        parts, (standing.decision, standing.confidence, standing.probabilities), strict=True
    ):
        if whole is not None:
            whole[rows[final]] = part[final]
