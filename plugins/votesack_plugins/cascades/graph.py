"""A cascade that may branch, as it is saved. A state is the set of members that have been asked.

In a state, the vote gives a decision and its stopping score s. Each branch then predicts what asking its
member would gain, less the price of all further calls:

    gain = curve(s) + by_label[decision] · (1 − s)

With a forecast from the inputs, it goes on:

         + ( by_trait + by_trait_in_doubt · (1 − s) ) · traits − price · the member's forecast cost

The branch with the largest gain is taken if that passes `least_gain`, or if the last answer is missing.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat, zip_longest
from operator import add, mul
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.voting.tally import (
    TIE,
    ClosedAccumulator,
    ClosedBatchAccumulator,
    OpenAccumulator,
    OpenBatchAccumulator,
    Score,
    ScoreTable,
    Standing,
    Table,
    check_scoring,
    first_true,
)

# MERGED The vote of some of a cascade's members. Each member has one score table, which all the votes share.
#
#     score[k] = bias[k] + Σ_m ( weight_m · evidence_m[k] + by_answer_m[a][k] + by_strength_m[k] · strength_m )
#     strength_m = what its soft outputs add to its own answer a, in log odds, squashed into ±2
#
# Among open labels, only weight_m · evidence_m counts, for the answer that m gave.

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


# MERGED Which of the answers so far to serve, where they cannot be compared: the one whose score is foretold best.
#
#     score_m = level + by_evidence · evidence + ( by_trait + by_trait_and_evidence · evidence_m ) · traits
#
# A member's evidence is what its confidence alone says about its own score.


class Prediction(plugin.Config):
    level: Score
    by_evidence: list[Score]
    """For each member that has been asked, in the order of the pick."""
    by_trait: list[Score] = Field(default=[])
    by_trait_and_evidence: list[Score] = Field(default=[])

    def of(self, evidence: Floats, own: Floats, traits: Floats) -> Floats:
        """`evidence` is members × examples, and `traits` examples × traits."""
        by_input = traits @ self.by_trait + own * (traits @ self.by_trait_and_evidence)
        return np.asarray(self.level + self.by_evidence @ evidence + by_input)


class Pick(plugin.Config):
    predictions: Annotated[dict[str, Prediction], Field(min_length=1)]
    """By member. A tie goes to the first."""

    def check(self, traits: int) -> None:
        for own in self.predictions.values():
            shape = len(own.by_evidence), len(own.by_trait), len(own.by_trait_and_evidence)
            if shape != (len(self.predictions), traits, traits):
                raise ValueError("a prediction needs a figure for each member asked, and for each trait")

    def many(self, heard: Mapping[str, Evidence], traits: Floats) -> Standing:
        codes = np.array([heard[name].codes for name in self.predictions])
        evidence = np.array([heard[name].scores[0] for name in self.predictions])
        scores = np.array(
            [
                prediction.of(evidence, own, traits)
                for prediction, own in zip(self.predictions.values(), evidence, strict=True)
            ]
        )
        scores[codes < 0] = -np.inf
        best = scores.max(axis=0)
        decisions = codes[first_true(scores >= best - TIE), np.arange(len(best))]
        return Standing(decisions, np.where(decisions < 0, 0, best), None)

    def one(
        self, answers: Mapping[str, votesack.Answer], tables: Mapping[str, ScoreTable], traits: Floats
    ) -> Standing:
        names = list(self.predictions)
        heard = {}
        for place, name in enumerate(names):
            is_missing = answers[name].label is None
            evidence = [0.0] if is_missing else tables[name].one(answers[name], 0, ())
            heard[name] = Evidence(np.array([-1 if is_missing else place]), np.array([evidence]), np.zeros(1))
        (place,), (score,), *_ = self.many(heard, traits)
        return Standing(None if place < 0 else names[place], float(score), None)


GAIN_TIE = 1e-10
"""Gains closer than this are equal, so that sums in another order take the same branch."""
LOTTERY_SPAN = 1e-4
"""Far below any gain that matters, so that a lottery only ranks examples that look alike."""

_Share = Annotated[float, Field(ge=0, le=1)]


def lottery_ticket(label: str | None) -> float:
    """What a lottery adds to the gain. It is drawn from the answer, whichever way `match` spells that."""
    return plugin.checksum_of(label or "") / 2**32 * LOTTERY_SPAN


class Branch(plugin.Config):
    ask: str
    curve: list[Score]
    """Its value at each of the state's knots. It is straight between them, and level beyond."""
    by_label: list[Score] = Field(default=[])
    by_trait: list[Score] = Field(default=[])
    by_trait_in_doubt: list[Score] = Field(default=[])


class Fork(plugin.Config):
    knots: list[Score] = Field(default=[])
    """Stopping scores, ascending."""
    branches: list[Branch] = Field(default=[])
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


class State(Fork):
    vote: SubsetVote | None = None
    """Of all who have been asked."""
    pick: Pick | None = None
    """In place of a vote, where answers cannot be compared. Its score is the stopping score."""
    least_gain: Score = 0.0
    lottery: bool = False
    """Whether the gain includes a ticket from the first member's answer."""

    @property
    def asked(self) -> frozenset[str]:
        return frozenset(self.vote.weights if self.vote else self.pick.predictions if self.pick else ())


class Path(plugin.Config):
    """A way through the graph, as the examples that it was learned from took it."""

    asked: Annotated[list[str], Field(min_length=1)]
    share: _Share
    confidences: list[_Share]
    """The leading answer's median probability after the opening, and after each further member.

    Empty where scores are no chances.
    """


class Graph(plugin.Config):
    labels: list[Annotated[str, Field(min_length=1)]]
    """Any other answer abstains. Empty for an open set of labels."""
    evidence: dict[str, ScoreTable]
    """Each member's score table."""
    gains: Table = Field(default=[])
    """gains[truth][decision]. The highest expected gain decides; without gains, the likeliest label."""
    opening: list[str]
    """The members that are always asked."""
    routing: Fork | None = None
    """In place of an opening: the forecast decides who is asked first. The stopping score is 0 there."""
    states: list[State]
    paths: list[Path] = Field(default=[])
    """The commonest, for people to read. They decide nothing."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.labels)
        if len(set(self.labels)) < size or size == 1:
            raise ValueError("the labels must be distinct, and not just one")
        check_scoring(self.labels, self.evidence.values(), self.gains)
        for state in self.states:
            if (state.vote is None) != self.picks or (state.pick is None) == self.picks:
                raise ValueError("all states must have a vote, or else all a pick")
            if state.vote:
                state.vote.check(self.labels)
            elif self.labels:
                raise ValueError("picks do not go with labels")
        for fork in self._forks:
            if fork.knots != sorted(set(fork.knots)) or (fork.branches and not fork.knots):
                raise ValueError("a state with branches needs knots, which must ascend")
            for branch in fork.branches:
                if len(branch.curve) != len(fork.knots) or len(branch.by_label) not in (0, size):
                    raise ValueError("a branch needs a value for each knot, and for each label or for none")
        return self

    @model_validator(mode="after")
    def _states_connect(self) -> Self:
        known = {state.asked for state in self.states}
        if len(known) < len(self.states) or not all(asked <= self.evidence.keys() for asked in known):
            raise ValueError("each state must be another set of the members that have a score table")
        if self.routing:
            firsts = {frozenset([branch.ask]) for branch in self.routing.branches}
            if self.opening or not firsts or not firsts <= known:
                raise ValueError("the routing takes the opening's place, and must lead to states")
        elif frozenset(self.opening) not in known or len(set(self.opening)) < len(self.opening):
            raise ValueError("the opening must name the members of a state")
        for state in self.states:
            if any(own.ask in state.asked or state.asked | {own.ask} not in known for own in state.branches):
                raise ValueError("each branch must ask a new member, and lead to a state")
        return self

    @property
    def picks(self) -> bool:
        return any(state.pick for state in self.states)

    @property
    def has_prices(self) -> bool:
        return self.routing is not None or any(state.price for state in self.states)

    @property
    def _forks(self) -> list[Fork]:
        return [*self.states, *([self.routing] if self.routing else [])]

    def check_traits(self, traits: int) -> None:
        for branch in (branch for fork in self._forks for branch in fork.branches):
            if not len(branch.by_trait) == len(branch.by_trait_in_doubt) == traits:
                raise ValueError("a branch needs two figures for each trait of the forecast")
        for state in self.states:
            if state.pick:
                state.pick.check(traits)

    def in_words(self) -> list[str]:
        lines = [f"{path.share:6.1%}  {self._calls_on(path)}" for path in self.paths]
        rest = 1 - sum(path.share for path in self.paths)
        if lines and rest >= 0.0005:
            lines.append(f"{rest:6.1%}  other paths")
        if lines:
            sureness = ", and how sure the leading answer typically is" if self.paths[0].confidences else ""
            lines.insert(0, f"The paths that the given examples take{sureness}:")
        if self.routing:
            lines.append("The inputs decide who is asked first.")
        if any(len(state.branches) > 1 for state in self.states):
            lines.append("The answers so far decide who is asked next.")
        if any(state.lottery for state in self.states):
            lines.append("Among examples that look alike, a hash of the first answer draws lots.")
        return lines

    def _calls_on(self, path: Path) -> str:
        at_once = max(len(self.opening), 1)
        calls = [" and ".join(path.asked[:at_once]), *path.asked[at_once:]]
        sureness = [f" ({min(confidence, 0.99):.0%})" for confidence in path.confidences]
        return ", then ".join(call + own for call, own in zip_longest(calls, sureness, fillvalue=""))
