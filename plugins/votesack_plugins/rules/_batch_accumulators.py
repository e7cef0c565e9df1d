"""Adds up the members' scores for many examples at once, and decides as `_accumulators` does for one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._score_table import ScoreTable, Table

# Sums in another order must not settle a tie another way.
TIE = 1e-7
# Its exponential is still a finite float.
MOST_LOG_ODDS = 700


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


class BatchAccumulator(ABC):
    @abstractmethod
    def add(self, name: str, answers: plugin.Answers) -> None: ...

    @abstractmethod
    def take(self, rows: Ints) -> Self:
        """The scores of only these examples."""

    @abstractmethod
    def standing(self) -> Standing: ...

    @abstractmethod
    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        """Where the leader a is ahead of each other b by needed[a, b]."""

    def of(self, heard: Mapping[str, plugin.Answers]) -> Standing:
        for name, answers in heard.items():
            self.add(name, answers)
        return self.standing()


@dataclass
class ClosedBatchAccumulator(BatchAccumulator):
    tables: Mapping[str, ScoreTable]
    gains: Table
    scores: Floats
    """Labels × examples."""
    answered: NDArray[np.bool_]

    @classmethod
    def empty(cls, tables: Mapping[str, ScoreTable], gains: Table, bias: list[float], examples: int) -> Self:
        scores = np.repeat(np.array(bias, dtype=float)[:, np.newaxis], examples, axis=1)
        return cls(tables, gains, scores, np.zeros(examples, dtype=bool))

    def add(self, name: str, answers: plugin.Answers) -> None:
        codes = answers.values.astype(np.intp)
        codes[codes >= len(self.scores)] = -1
        self.scores += self.tables[name].many(answers, codes)
        self.answered |= codes >= 0

    def take(self, rows: Ints) -> Self:
        return replace(self, scores=self.scores.take(rows, axis=1), answered=self.answered[rows])

    def standing(self) -> Standing:
        chances = self.scores - self.scores.max(axis=0)
        np.exp(chances, out=chances)
        chances *= 1 / chances.sum(axis=0)
        expected_gains = np.transpose(self.gains) @ chances if self.gains else chances
        best = expected_gains.max(axis=0)
        codes = first_true(expected_gains >= best - TIE)
        rows = np.arange(len(best))
        if not self.gains:
            # The label that won a tie must be the likeliest.
            chances[codes, rows] = best * (1 + 1e-12)
        decisions = np.where(self.answered, codes, -1)
        return Standing(decisions, chances[codes, rows].clip(0, 1), self.scores.T, chances.T)

    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        leads = self.scores.max(axis=0) - self.scores
        # A cheap first pass, by the smallest of all the leads that are needed, rules out most examples.
        least = needed[~np.eye(len(needed), dtype=bool)].min()
        settled: NDArray[np.bool_] = self.answered & ((leads < least).sum(axis=0, dtype=np.int16) == 1)
        close = leads[:, settled]
        settled[settled] = (close >= needed.T.take(close.argmin(axis=0), axis=1)).all(axis=0)
        return settled


@dataclass
class OpenBatchAccumulator(BatchAccumulator):
    none_score: float
    tables: Mapping[str, ScoreTable]
    priority: Sequence[str]
    heard: dict[str, tuple[Ints, Floats]]
    """Each member's answers, and what each adds to its label."""

    def add(self, name: str, answers: plugin.Answers) -> None:
        self.heard[name] = answers.values, self.tables[name].many(answers, np.minimum(answers.values, 0))[0]

    def take(self, rows: Ints) -> Self:
        heard = {name: (values[rows], added[rows]) for name, (values, added) in self.heard.items()}
        return replace(self, heard=heard)

    def standing(self) -> Standing:
        values, scores = self.candidates()
        rows = np.arange(values.shape[1])
        leader = first_true(scores >= scores.max(axis=0) - TIE)
        answered = (values >= 0).any(axis=0)
        top = np.where(answered, scores[leader, rows], 0)
        scores[leader, rows] = -np.inf
        rivals = np.vstack([scores, np.full(len(rows), self.none_score)])
        odds_against = np.exp(np.minimum(rivals - top, MOST_LOG_ODDS)).sum(axis=0)
        first_and_second = np.column_stack([top, scores.max(axis=0, initial=0)])
        return Standing(values[leader, rows], answered / (1 + odds_against), first_and_second)

    def candidates(self) -> tuple[Ints, Floats]:
        """Members × examples: the answers, and each one's whole score where it is first given, else −∞."""
        heard = [self.heard[name] for name in self.priority if name in self.heard]
        values = np.array([own for own, _ in heard])
        scores = np.zeros(values.shape)
        is_first = values >= 0
        for place, (own, added) in enumerate(heard):
            same = values == own
            scores += same * added
            is_first[place + 1 :] &= ~same[place + 1 :]
        return values, np.where(is_first, scores, -np.inf)

    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        decisions, _, scores, _ = self.standing()
        return np.asarray((decisions >= 0) & (scores[:, 0] - scores[:, 1] >= needed[0, 1]))


def first_true(marks: NDArray[np.bool_]) -> Ints:
    """The first marked row of each column, which must have one. `argmax` is far slower down the columns."""
    countdown = np.arange(len(marks), 0, -1, dtype=np.min_scalar_type(len(marks)))
    return np.asarray(len(marks) - (marks * countdown[:, np.newaxis]).max(axis=0).astype(np.intp))


def stopping_score(confidence: Floats, probabilities: Floats | None, gains: Floats | None) -> Floats:
    """The confidence; or with gains, 1 less what knowing the truth would be expected to gain."""
    if gains is None or probabilities is None:
        return confidence
    return np.asarray(1 - probabilities @ gains.max(axis=1) + (probabilities @ gains).max(axis=-1))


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
