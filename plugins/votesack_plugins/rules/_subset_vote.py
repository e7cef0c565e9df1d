"""The vote of some of a cascade's members. Each member has one score table, which all the votes share.

    score[k] = bias[k] + Σ_m ( weight_m · evidence_m[k] + by_answer_m[a][k] + by_strength_m[k] · strength_m )
    strength_m = what its soft outputs add to its own answer a, in log odds, squashed into ±2

Among open labels, only weight_m · evidence_m counts, for the answer that m gave.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import add, mul
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._accumulators import ClosedAccumulator, OpenAccumulator
from votesack_plugins.rules._batch_accumulators import ClosedBatchAccumulator, OpenBatchAccumulator, Standing
from votesack_plugins.rules._score_table import Score, ScoreTable, Table

# Keeps a few very sure answers from setting the correction for all.
_STRONGEST = 2.0


class Evidence(NamedTuple):
    """What one member's answers say, on many examples."""

    codes: Ints
    """−1 where it abstains, or gives none of the known labels."""
    scores: Floats
    """Labels × examples. Among open labels there is one row, for the answer given."""
    strength: Floats

    @classmethod
    def of(cls, table: ScoreTable, answers: plugin.Answers) -> "Evidence":
        codes = answers.values.astype(np.intp)
        if len(table.bare) == 1:
            return cls(codes, table.many(answers, np.minimum(codes, 0)), np.zeros(len(codes)))
        codes[codes >= len(table.bare)] = -1
        scores = table.many(answers, codes)
        usual = np.append(np.diagonal(table.bare), 0)
        added = scores[codes, np.arange(len(codes))] - usual[codes]
        return cls(codes, scores, _STRONGEST * np.tanh(added / _STRONGEST))

    def take(self, rows: Ints | slice) -> "Evidence":
        scores = self.scores[:, rows] if isinstance(rows, slice) else self.scores.take(rows, axis=1)
        return Evidence(self.codes[rows], scores, self.strength[rows])


class Correction(plugin.Config):
    """What a member's answer says in this company, beyond its own evidence. Columns are the labels scored."""

    by_answer: Table
    by_strength: list[Score]


class SubsetVote(plugin.Config):
    weights: Annotated[dict[str, Score], Field(min_length=1)]
    """By member. Among open labels, a tie goes to the first."""
    bias: list[Score]
    """By label; for an open set, the one score of "none of the answers"."""
    corrections: dict[str, Correction] = Field(default={})

    def check(self, labels: Sequence[str]) -> None:
        size = len(labels) or 1
        rows = [[*own.by_answer, own.by_strength] for own in self.corrections.values()]
        if len(self.bias) != size or any([len(row) for row in own] != [size] * (size + 1) for own in rows):
            raise ValueError("a vote's bias and corrections need an entry for each label")
        if not self.corrections.keys() <= (self.weights.keys() if labels else set()):
            raise ValueError("corrections are for a vote's own members, on a closed set of labels")

    def scores(self, heard: Mapping[str, Evidence]) -> Floats:
        """Labels × examples, for a closed set."""
        weighted = (weight * heard[name].scores for name, weight in self.weights.items())
        scores = next(weighted)
        scores += np.array(self.bias)[:, np.newaxis]
        for own in weighted:
            scores += own
        for name, correction in self.corrections.items():
            codes, _, strength = heard[name]
            scores += np.array([*correction.by_answer, [0] * len(scores)]).T.take(codes, axis=1)
            scores += np.outer(correction.by_strength, strength)
        return scores

    def among_open(self, heard: Mapping[str, Evidence]) -> OpenBatchAccumulator:
        added = {
            name: (heard[name].codes, weight * heard[name].scores[0]) for name, weight in self.weights.items()
        }
        return OpenBatchAccumulator(self.bias[0], {}, list(added), added)

    def many(self, heard: Mapping[str, Evidence], gains: Table) -> Standing:
        if len(self.bias) == 1:
            return self.among_open(heard).standing()
        answered = np.logical_or.reduce([heard[name].codes >= 0 for name in self.weights])
        return ClosedBatchAccumulator({}, gains, self.scores(heard), answered).standing()


class OpenTally:
    """`SubsetVote.many` for one example, among open labels."""

    def __init__(self, vote: SubsetVote, tables: Mapping[str, ScoreTable]) -> None:
        self._members = [(name, weight, tables[name]) for name, weight in vote.weights.items()]
        self._accumulator = OpenAccumulator(vote.bias[0], {}, ())

    def one(self, answers: Mapping[str, votesack.Answer]) -> Standing:
        scores: dict[str, float] = {}
        for name, weight, table in self._members:
            answer = answers[name]
            if answer.label is not None:
                scores[answer.label] = scores.get(answer.label, 0) + weight * table.one(answer, 0, ())[0]
        return self._accumulator.standing(scores)


class ClosedTally:
    """`SubsetVote.many` for one example, among known labels."""

    def __init__(
        self, vote: SubsetVote, tables: Mapping[str, ScoreTable], labels: Sequence[str], gains: Table
    ) -> None:
        self._members = [
            (name, weight, tables[name], vote.corrections.get(name)) for name, weight in vote.weights.items()
        ]
        self._bias = vote.bias
        self._labels = labels
        self._codes = {label: code for code, label in enumerate(labels)}
        self._accumulator = ClosedAccumulator(labels, vote.bias, {}, gains)

    def one(self, answers: Mapping[str, votesack.Answer]) -> Standing:
        scores = self._bias
        for name, weight, table, correction in self._members:
            answer = answers[name]
            if (code := self._codes.get(answer.label)) is None:
                continue
            own = table.one(answer, code, self._labels)
            scores = list(map(add, scores, map(mul, own, repeat(weight))))
            if correction:
                strength = _STRONGEST * math.tanh((own[code] - table.bare[code][code]) / _STRONGEST)
                shifts = map(
                    add, correction.by_answer[code], map(mul, correction.by_strength, repeat(strength))
                )
                scores = list(map(add, scores, shifts))
        return self._accumulator.standing(None if scores is self._bias else scores)
