"""What one member's answer adds to the labels' scores.

For an answer with the label a, a confidence in bin b and the probabilities p, the label k gets

    table[a][k] + (sureness[a][b] if k = a) + log_weight · log(p[k] + 0.01) + weight · p[k].

An answer without those soft outputs adds bare[a][k] instead. The fields' names are those of saved ensembles.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import add, mul
from typing import Annotated, Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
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


# MERGED Adds up the members' scores for many examples at once, and decides as `_accumulators` does for one.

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


# MERGED Adds up the members' scores for one example, and decides. Plain Python, since arrays this small are slow.
#
# score[k] = bias[k] + Σ what each answer adds to k,     probability = softmax(score)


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
