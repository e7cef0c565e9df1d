"""Adds up what the members' answers say, and decides. Soft votes and cascades share this one tally.

    P(truth = k) = softmax over k of ( bias[k] + Σ_m weight_m · what member m's answer adds to k )

An answer with the label a, a confidence in bin b and the probabilities p adds

    table[a][k] + (sureness[a][b] if k = a) + log_weight · log(p[k] + 0.01) + weight · p[k],

or bare[a][k] if it lacks those soft outputs. Among open labels, k runs over the answers given and "none of
these". The likeliest label decides; or with gains, the label d with the highest Σ_k P(k) · gains[k][d].
"""

import copy
import math
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import repeat
from operator import add, mul, not_
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.forecasts.forecast import Forecast, Score, log_odds

PROBABILITY_FLOOR = 0.01
"""Added to a probability before its logarithm is taken, since members' zeros are not to be believed."""
TIE = 1e-7
"""Scores closer than this are equal, so that sums in another order settle a tie the same way."""
# Well above a tie, so that rounding cannot make an early exit change the decision.
_MARGIN = 1e-5
# Its exponential is still a finite float.
_MOST_LOG_ODDS = 700
# Keeps a few very sure answers from setting the correction for all.
_STRONGEST = 2.0
# Each order of asking that is offered is tried on the recorded examples, which is slow for many members.
_MOST_MEMBERS_REORDERED = 30
_CELLS_AT_ONCE = 100_000

Table = list[list[Score]]


class ScoreTable(plugin.Config):
    """What one member's answer adds to the labels' scores.

    Tables have a row for each label answered, and a column for each label scored. Among open labels they
    have one row and one column, and score only the label that was answered.
    """

    # In a slot, the arrays are neither copied, compared nor pickled.
    __slots__ = ("_made",)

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

    @property
    def arrays(self) -> "_ScoreArrays":
        try:
            return cast(_ScoreArrays, object.__getattribute__(self, "_made"))
        except AttributeError:
            object.__setattr__(self, "_made", _ScoreArrays(self))
            return self.arrays

    def many(self, answers: plugin.Answers, codes: Ints) -> Floats:
        """`one` for each answer, as labels × examples. A code of −1 adds nothing."""
        arrays = self.arrays
        if not self.table:
            return arrays.bare.take(codes, axis=1, mode="wrap")
        scores = arrays.table.take(codes, axis=1, mode="wrap")
        lacks_soft_outputs = np.ones(len(codes), dtype=bool)
        confidence = answers.own_probability() if self.by_probability else answers.confidence
        if self.sureness and confidence is not None:
            lacks_soft_outputs = np.isnan(confidence)
            voted = np.maximum(codes, 0, dtype=np.intp)
            shifts = arrays.sureness.take(voted * (len(self.edges) + 1) + _bins(arrays.edges, confidence))
            shifts[lacks_soft_outputs] = 0
            scores.ravel()[voted * len(codes) + np.arange(len(codes))] += shifts
        if self.reads_probabilities:
            chances = answers.distribution(len(self.bare)).T
            lacks_soft_outputs = np.isnan(chances[0])
            if self.weight:
                scores += self.weight * chances
            chances += PROBABILITY_FLOOR
            scores += np.multiply(np.log(chances, out=chances), self.log_weight, out=chances)
        if (without := (lacks_soft_outputs | (codes < 0)).nonzero()[0]).size:
            scores[:, without] = arrays.bare[:, codes[without]]
        return scores

    def scored(self, answers: plugin.Answers) -> tuple[Ints, Floats]:
        """The answers' codes, with −1 for a label outside a closed set; and what they add to the scores."""
        codes = answers.values.astype(np.intp)
        if len(self.bare) == 1:
            return codes, self.many(answers, np.minimum(codes, 0))
        codes[codes >= len(self.bare)] = -1
        return codes, self.many(answers, codes)


class _ScoreArrays:
    """A `ScoreTable` for batches. Its tables are labels scored × labels answered; `bare` also has a blank."""

    def __init__(self, lists: ScoreTable) -> None:
        size = len(lists.bare)
        self.bare = np.array([*lists.bare, [0] * size], dtype=float).T.copy()
        self.table = np.array(lists.table, dtype=float).T.copy()
        self.edges = np.array(lists.edges)
        self.sureness = np.array(lists.sureness or [[0]] * size, dtype=float)
        self._spans = [lists.log_weight * math.log(1 + 1 / PROBABILITY_FLOOR), lists.weight]

    @cached_property
    def worst_swings(self) -> Floats:
        """[a, b]: no answer adds less than this to a's lead over b."""
        lows, highs = self._extremes(np.minimum), self._extremes(np.maximum)
        if len(lows) == 1:
            return np.full((2, 2), -float(np.abs([lows, highs]).max()))
        step = max(1, _CELLS_AT_ONCE // highs.size)
        parts = (lows[start : start + step, np.newaxis] for start in range(0, len(lows), step))
        return np.concatenate([(part - highs).min(axis=2) for part in parts])

    def _extremes(self, extreme: np.ufunc) -> Floats:
        """Labels × kinds of answer: the least or the most that each adds, up to a constant."""
        if not self.table.size:
            return self.bare[:, :-1]
        shifts = np.diag(extreme.reduce(self.sureness, axis=1, initial=0))
        return np.hstack([self.bare[:, :-1], self.table + shifts + extreme(self._spans, 0).sum()])


class Blend(plugin.Config):
    """Makes a member's confidence of its forecast skill: weight · log odds(skill) + what `own` gives."""

    weight: Score
    own: ScoreTable
    """For the member's own confidence, if it gives one. It has one row and one column."""

    def many(self, answers: plugin.Answers, skill: Floats) -> plugin.Answers:
        own = self.own.many(answers, np.zeros(len(skill), dtype=np.intp))[0]
        return replace(answers, confidence=self.weight * log_odds(skill) + own)

    def one(self, answer: votesack.Answer, skill: Floats) -> votesack.Answer:
        confidence = math.fsum([self.weight * log_odds(skill)[0], *self.own.one(answer, 0, ())])
        return replace(answer, confidence=confidence)


class Contribution(NamedTuple):
    """What one member's answers add to the scores, on many examples."""

    codes: Ints
    """−1 where it abstains, or gives none of the known labels."""
    scores: Floats
    """Labels × examples. Among open labels there is one row, for the answer given."""
    strength: Floats
    """What its soft outputs add to its own answer, in log odds, squashed into ±2."""
    fingerprints: Ints
    """Of scored answers; −1 where there is none."""

    @classmethod
    def of(cls, table: ScoreTable, answers: plugin.Answers) -> "Contribution":
        codes, scores = table.scored(answers)
        fingerprints = (
            np.broadcast_to(-1, len(codes)) if answers.fingerprints is None else answers.fingerprints
        )
        if len(table.bare) == 1:
            return cls(codes, scores, np.zeros(len(codes)), fingerprints)
        usual = np.append(table.arrays.bare.diagonal(), 0)
        added = scores.take(codes * len(codes) + np.arange(len(codes))) - usual[codes]
        return cls(codes, scores, _STRONGEST * np.tanh(added / _STRONGEST), fingerprints)

    def take(self, rows: Ints | slice) -> "Contribution":
        scores = self.scores[:, rows] if isinstance(rows, slice) else self.scores.take(rows, axis=1)
        return Contribution(self.codes[rows], scores, self.strength[rows], self.fingerprints[rows])


class Correction(plugin.Config):
    """In one subset's vote, a member's answer a also adds by_answer[a][k] + by_strength[k] · its strength."""

    by_answer: Table
    by_strength: list[Score]


class Standing(NamedTuple):
    """How a decision stands. For a batch, each part has a row for each example."""

    decision: Any
    """A label, or codes; None or −1 until someone has answered."""
    confidence: Any
    probabilities: Any = None
    """Of the known labels, if there are any."""

    def write(
        self, verdicts: plugin.Verdicts, rows: Ints, final: NDArray[np.bool_] | slice = np.s_[:]
    ) -> None:
        """Make it the verdict on those of the batch's `rows` where it is final."""
        for whole, part in zip(
            (verdicts.values, verdicts.confidence, verdicts.probabilities), self, strict=True
        ):
            if whole is not None:
                whole[rows[final]] = part[final]


class SubsetVote(plugin.Config):
    """The vote of some of the members. Each has one score table, which all such votes share."""

    weights: Annotated[dict[str, Score], Field(min_length=1)]
    """By member. Among open labels, a tie goes to the first."""
    bias: list[Score]
    """By label; for an open set, the one score of "none of the answers"."""
    corrections: dict[str, Correction] = Field(default={})
    only_given: bool = Field(default=False, exclude_if=not_)
    """Whether a label can win only if some member gave it, since that member's reply is what is served."""

    def check(self, labels: Sequence[str]) -> None:
        size = len(labels) or 1
        tables = [[*terms.by_answer, terms.by_strength] for terms in self.corrections.values()]
        if len(self.bias) != size or any(list(map(len, rows)) != [size] * (size + 1) for rows in tables):
            raise ValueError("a vote's bias and corrections need an entry for each label")
        if not self.corrections.keys() <= (self.weights.keys() if labels else set()):
            raise ValueError("corrections are for a vote's own members, on a closed set of labels")

    def tally(self, heard: Mapping[str, Contribution]) -> "Tally":
        tally = Tally(self, len(heard[next(iter(self.weights))].codes))
        for name, weight in self.weights.items():
            tally.add(name, heard[name].codes, weight * heard[name].scores)
        for name, correction in self.corrections.items():
            by_answer = np.array([*correction.by_answer, [0] * len(self.bias)])
            tally.scores += by_answer.T.take(heard[name].codes, axis=1)
        if self.corrections:
            by_strength = np.array([correction.by_strength for correction in self.corrections.values()])
            tally.scores += by_strength.T @ np.array([heard[name].strength for name in self.corrections])
        return tally

    def many(self, heard: Mapping[str, Contribution], gains: Table) -> Standing:
        return self.tally(heard).standing(gains)


class Tally:
    """A vote's running sums on many examples. For a closed set, `scores` is labels × examples."""

    def __init__(self, vote: SubsetVote, examples: int) -> None:
        self.scores = np.repeat(np.array(vote.bias, dtype=float)[:, np.newaxis], examples, axis=1)
        self._vote = vote
        self._is_open = len(vote.bias) == 1
        self._answered = np.zeros(examples, dtype=bool)
        self._given = np.zeros(self.scores.shape, dtype=bool) if vote.only_given else None
        # Among open labels: each member's answers, and what each adds to its label.
        self._heard: dict[str, tuple[Ints, Floats]] = {}

    def add(self, name: str, codes: Ints, scores: Floats) -> None:
        self._answered |= codes >= 0
        if self._is_open:
            self._heard[name] = codes, scores[0]
        else:
            self.scores += scores
        if self._given is not None:
            self._given |= codes == np.arange(len(self._given))[:, np.newaxis]

    def take(self, rows: Ints) -> Self:
        part = copy.copy(self)
        part.scores = self.scores.take(rows, axis=1)
        part._answered = self._answered[rows]
        part._given = None if self._given is None else self._given[:, rows]
        part._heard = {name: (codes[rows], added[rows]) for name, (codes, added) in self._heard.items()}
        return part

    def standing(self, gains: Table) -> Standing:
        if self._is_open:
            decisions, top, others = self._open_leader()
            odds_against = np.exp(np.minimum(np.vstack([others, self.scores]) - top, _MOST_LOG_ODDS))
            return Standing(decisions, self._answered / (1 + odds_against.sum(axis=0)))
        chances = self.scores - self.scores.max(axis=0)
        np.exp(chances, out=chances)
        chances *= 1 / chances.sum(axis=0)
        return best_decision(chances, self._answered, gains, allowed=self._given)

    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        """Where the leader a is ahead of each other b by needed[a, b]."""
        if self._is_open:
            _, top, others = self._open_leader()
            return np.asarray(self._answered & (top - others.max(axis=0, initial=0) >= needed[0, 1]))
        leads = self.scores.max(axis=0) - self.scores
        leader = first_true(leads == 0)
        settled: NDArray[np.bool_] = self._answered & (leads >= needed.T.take(leader, axis=1)).all(axis=0)
        return settled if self._given is None else settled & (self._given & (leads == 0)).any(axis=0)

    def candidates(self) -> tuple[Ints, Floats]:
        """Members × examples: open answers, and each one's whole score where it is first given, else −∞."""
        heard = [self._heard[name] for name in self._vote.weights if name in self._heard]
        values = np.array([codes for codes, _ in heard])
        scores = np.zeros(values.shape)
        is_first = values >= 0
        for place, (codes, added) in enumerate(heard):
            same = values == codes
            scores += same * added
            is_first[place + 1 :] &= ~same[place + 1 :]
        return values, np.where(is_first, scores, -np.inf)

    def _open_leader(self) -> tuple[Ints, Floats, Floats]:
        """The leading answer, its score, and the scores of the other `candidates`."""
        values, scores = self.candidates()
        leader = first_true(scores >= scores.max(axis=0) - TIE), np.arange(values.shape[1])
        top = np.where(self._answered, scores[leader], 0)
        scores[leader] = -np.inf
        return values[leader], top, scores


class SingleTally:
    """`Tally` for one example. In plain Python, `decide` takes a tenth of the time of a batch of one."""

    def __init__(
        self, vote: SubsetVote, tables: Mapping[str, ScoreTable], labels: Sequence[str], gains: Table
    ) -> None:
        self._members = [
            (name, weight, tables[name], vote.corrections.get(name)) for name, weight in vote.weights.items()
        ]
        self._bias = vote.bias
        self._only_given = vote.only_given
        self._labels = labels
        self._codes = {label: code for code, label in enumerate(labels)}
        self._gains_by_decision = list(zip(*gains, strict=True))

    def scores(self, answers: Mapping[str, votesack.Answer]) -> tuple[Sequence[str], list[float]]:
        """The labels, with "" for one that cannot win, and none until someone answers; and their scores."""
        scores = self._bias
        by_answer: dict[str, float] = {}
        for name, weight, table, correction in self._members:
            if name not in answers or (label := answers[name].label) is None:
                continue
            if not self._labels:
                by_answer[label] = by_answer.get(label, 0) + weight * table.one(answers[name], 0, ())[0]
            elif (code := self._codes.get(label)) is not None:
                added = table.one(answers[name], code, self._labels)
                scores = list(map(add, scores, added if weight == 1 else map(mul, added, repeat(weight))))
                if correction:
                    strength = _STRONGEST * math.tanh((added[code] - table.bare[code][code]) / _STRONGEST)
                    by_strength = map(mul, correction.by_strength, repeat(strength))
                    scores = list(map(add, scores, map(add, correction.by_answer[code], by_strength)))
        if not self._labels:
            return list(by_answer), list(by_answer.values())
        labels = self._labels
        if self._only_given:
            given = {answers[name].label for name, *_ in self._members if name in answers}
            labels = [label if label in given else "" for label in labels]
        return () if scores is self._bias else labels, scores

    def probabilities(self, answers: Mapping[str, votesack.Answer]) -> Sequence[float] | None:
        return self.standing(*self.scores(answers)).probabilities if self._labels else None

    def standing(self, candidates: Sequence[str], scores: list[float]) -> Standing:
        if not scores:
            return Standing(None, 0.0)
        rivals = scores if self._labels else scores + self._bias
        top = max(rivals)
        odds = [math.exp(score - top) for score in rivals]
        total = sum(odds)
        chances = [share / total for share in odds]
        merits = chances if self._labels else scores
        if self._gains_by_decision:
            merits = [sum(map(mul, chances, gains)) for gains in self._gains_by_decision]
        if self._only_given and candidates:
            merits = [merit if label else -math.inf for label, merit in zip(candidates, merits, strict=True)]
        best = first_within(merits, TIE)
        return Standing(candidates[best] if candidates else None, chances[best], chances)


class TallyPolicy(plugin.Policy):
    """What soft votes, cascades and routers share: a score table for each member, and perhaps a forecast.

    The members in `blends` are scored with a confidence that the forecast has informed.

    Attributes:
        predicted: The forecast for the one example of `step`, or for the batch of `fill`.
        has_confidence: False for a router whose scores are no chances.
    """

    has_confidence = True
    _inputs: plugin.Inputs | None = None

    def __init__(
        self,
        panel: plugin.Panel,
        labels: Sequence[str],
        tables: Mapping[str, ScoreTable],
        forecast: Forecast | None,
        blends: Mapping[str, Blend] | None,
    ) -> None:
        super().__init__(panel)
        self.forecast = forecast
        self._blends = blends or {}
        if tables.keys() != set(panel.order):
            raise ValueError("the ensemble and its score tables must cover the same members")
        if forecast and not self._blends.keys() <= forecast.members.keys() == tables.keys():
            raise ValueError("the ensemble and its forecast must cover the same members")
        self.labels = labels
        self.reads_details = any(table.table for table in tables.values())
        self.input_featurizers = forecast.featurizers if forecast else {}
        self.draws_lots = bool(forecast and forecast.draws_lots)
        self.predicted = forecast.of(None, 1) if forecast else None

    def for_example(self, inputs: plugin.Inputs | None, examples: int = 1) -> Self:
        if self.forecast is None:
            return self
        # A gateway does this for each request, and `copy.copy` takes five times as long.
        policy = object.__new__(type(self))
        policy.__dict__ = vars(self) | {"predicted": self.forecast.of(inputs, examples), "_inputs": inputs}
        return policy

    def summary(self, inputs: plugin.Inputs) -> Floats | None:
        if self.forecast is None:
            return None
        if self.predicted and inputs is self._inputs:
            return self.predicted.summary
        column = next(iter(inputs.columns.values()), inputs.tickets)
        return self.forecast.of(inputs, 1 if column is None else len(column)).summary

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        probabilities = np.zeros((batch.examples, len(self.labels))) if self.labels else None
        confidence = np.zeros(batch.examples)
        verdicts = plugin.Verdicts(np.full(batch.examples, -1), confidence, probabilities)
        if batch.examples:
            self.for_example(batch.inputs, batch.examples).fill(verdicts, batch)
        return replace(verdicts, confidence=confidence.clip(0, 1) if self.has_confidence else None)

    def verdict(self, label: str | None, confidence: float) -> plugin.Verdict:
        return plugin.Verdict(label, min(max(confidence, 0), 1) if self.has_confidence else None)

    @abstractmethod
    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        """Ask the members, and write the verdict on every row."""

    def ask(self, batch: plugin.Batch, name: str, rows: Ints) -> plugin.Answers:
        answers = batch.ask(name, rows)
        if self.predicted and name in self._blends:
            return self._blends[name].many(answers, self.predicted.skill(name)[rows])
        return answers

    def blended(self, answers: Mapping[str, votesack.Answer]) -> Mapping[str, votesack.Answer]:
        if not (predicted := self.predicted):
            return answers
        return {
            name: self._blends[name].one(answer, predicted.skill(name)) if name in self._blends else answer
            for name, answer in answers.items()
        }


class Soft(plugin.Rule):
    """A vote that weighs each answer by its confidence or its probabilities."""

    kind: Literal["soft"] = "soft"
    labels: list[Annotated[str, Field(min_length=1)]]
    """Any other answer abstains. Empty for an open set of labels."""
    bias: list[Score]
    """By label; for an open set, the one score of "none of the answers"."""
    says: dict[str, ScoreTable]
    """Each member's score table."""
    gains: Table = Field(default=[])
    """gains[truth][decision]. The highest expected gain decides; without gains, the likeliest label."""
    only_given: bool = Field(default=False, exclude_if=not_)
    """As in a `SubsetVote`."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.labels) or 1
        if len(set(self.labels)) < len(self.labels) or len(self.bias) != size or len(self.labels) == 1:
            raise ValueError("the labels must be distinct and not just one, with an entry each in the bias")
        check_scoring(self.labels, self.says.values(), self.gains)
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        return SoftPolicy(self, panel)


class _Leads(NamedTuple):
    """What the members, in the order of asking, can do to one label's lead over another."""

    swings: Floats
    """[j, a, b]: the least that the j-th member can add to a's lead over b."""
    needed: Floats
    """[j, a, b]: the lead that a needs over b after j members."""
    largest: list[float]
    """[j]: the most that the first j members can add to a lead."""
    surpluses: list[float]
    """[j]: by how much the first j + 1 members can at best pass the least lead that would end it."""

    @classmethod
    def of(cls, tables: list[ScoreTable]) -> "_Leads":
        swings = np.array([table.arrays.worst_swings for table in tables])
        others = ~np.eye(swings.shape[1], dtype=bool)
        needed = (_MARGIN - swings[::-1].cumsum(axis=0)[::-1]) * others
        largest = -swings.min(axis=(1, 2)).cumsum()
        least_needed = np.append(needed[1:, others].min(axis=1), 0)
        return cls(swings, needed, [0.0, *largest.tolist()], (largest - least_needed + _MARGIN).tolist())

    def first_stop(self, bias: list[float]) -> int:
        """No vote can be settled by fewer members than this."""
        return bisect_left(self.surpluses, min(bias) - max(bias)) + 1


class SoftPolicy(TallyPolicy):
    """Stops once no answers of the rest could change the likeliest label. With gains, it asks everyone."""

    def __init__(
        self,
        rule: Soft,
        panel: plugin.Panel,
        forecast: Forecast | None = None,
        blends: Mapping[str, Blend] | None = None,
    ) -> None:
        super().__init__(panel, rule.labels, rule.says, forecast, blends)
        self._rule = rule
        self._vote = SubsetVote(
            weights=dict.fromkeys(panel.priority, 1), bias=rule.bias, only_given=rule.only_given
        )
        self._single = SingleTally(self._vote, rule.says, rule.labels, rule.gains)
        # Made on first use, and shared with the copies for single examples.
        self._leads = cache(lambda: _Leads.of([rule.says[name] for name in panel.order]))

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        asked = len(answers)
        if self._rule.gains and not asked:
            return plugin.Ask(self.panel.order)
        candidates, scores = self._single.scores(self.blended(answers))
        if asked < len(self.panel.order):
            _, needed, largest, surpluses = self._leads()
            rivals = scores
            if not self.labels:
                # A label that nobody has given yet has the score 0.
                *others, best = sorted(scores) or [0.0]
                rivals = [best, max([0.0, *others])]
            *_, second, top = sorted(rivals)
            leader = rivals.index(top) if self.labels else 0
            may_win = candidates and candidates[leader]
            if not may_win or rivals[leader] < max(map(add, rivals, needed[asked, leader].tolist())):
                # All who must answer before the vote can possibly be settled are asked at once.
                last = bisect_left(surpluses, largest[asked] - (top - second), asked)
                return plugin.Ask(self.panel.order[asked : last + 1])
        return plugin.Verdict(*self._single.standing(candidates, scores)[:2])

    def probabilities(self, heard: Mapping[str, votesack.Answer]) -> Sequence[float] | None:
        return self._single.probabilities(self.blended(heard))

    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        rows = np.arange(batch.examples)
        tally = Tally(self._vote, batch.examples)
        may_stop = batch.metered and not self._rule.gains
        stops = range(self._leads().first_stop(self._rule.bias), len(self.panel.order)) if may_stop else ()
        for asked, name in enumerate(self.panel.order, 1):
            tally.add(name, *self._rule.says[name].scored(self.ask(batch, name, rows)))
            if asked in stops and (settled := tally.settled(self._leads().needed[asked])).any():
                if settled.all():
                    break
                tally.take(settled.nonzero()[0]).standing([]).write(verdicts, rows[settled])
                rows = rows[~settled]
                tally = tally.take((~settled).nonzero()[0])
        tally.standing(self._rule.gains).write(verdicts, rows)

    def asked_in(self, orders: Sequence[Sequence[str]], batch: plugin.Batch) -> Ints | None:
        """Each answer is scored once, for all the orders."""
        says, rows = self._rule.says, np.arange(batch.examples)
        policy = self.for_example(batch.inputs, batch.examples)
        scored = {name: says[name].scored(policy.ask(batch, name, rows)) for name in says}
        counts = np.full((len(orders), batch.examples), len(says))
        for order, own_counts in zip(orders, counts, strict=True):
            leads, tally = _Leads.of([says[name] for name in order]), Tally(self._vote, batch.examples)
            first_stop = leads.first_stop(self._rule.bias)
            for asked, name in enumerate(order[:-1], 1):
                tally.add(name, *scored[name])
                if asked >= first_stop:
                    np.minimum(own_counts, asked, out=own_counts, where=tally.settled(leads.needed[asked]))
        return counts

    def orders(self) -> Iterable[Sequence[str]]:
        """By cost, to some power, for each unit of influence on the vote."""
        influence = dict(zip(self.panel.order, 1e-9 - self._leads().swings.mean(axis=(1, 2)), strict=True))
        is_worth_trying = len(influence) <= _MOST_MEMBERS_REORDERED and not self._rule.gains
        for power in (1, 0.5, 0) if is_worth_trying else (1,):
            price = {name: self.panel.costs[name] ** power / influence[name] for name in influence}
            yield sorted(self.panel.priority, key=price.__getitem__)


def check_scoring(labels: Sequence[str], tables: Iterable[ScoreTable], gains: Table) -> None:
    """Raise a ValueError unless they suit these labels, which are none for an open set."""
    if gains and [len(row) for row in gains] != [len(labels)] * len(labels):
        raise ValueError("the gains need a row and a column for each label")
    for table in tables:
        table.check(len(labels) or 1)
        if table.reads_probabilities and not labels:
            raise ValueError("weights on probabilities need a closed set of labels")


def best_decision(
    chances: Floats, answered: NDArray[np.bool_], gains: Table, tie: float = TIE, allowed: Any = None
) -> Standing:
    """The first label with the highest expected gain, from probabilities that are labels × examples."""
    expected_gains = np.transpose(gains) @ chances if gains else chances
    if allowed is not None:
        expected_gains = np.where(allowed | ~answered, expected_gains, -np.inf)
    best = expected_gains.max(axis=0)
    codes = first_true(expected_gains >= best - tie)
    cells = codes * len(best) + np.arange(len(best))
    if not gains:
        # The label that won a tie must be the likeliest.
        chances.put(cells, best * (1 + 1e-12))
    return Standing(np.where(answered, codes, -1), np.minimum(chances.take(cells), 1), chances.T)


def stopping_score(confidence: Floats, probabilities: Floats | None, gains: Floats | None) -> Floats:
    """The confidence; or with gains, 1 less what knowing the truth would be expected to gain."""
    if gains is None or probabilities is None:
        return confidence
    return np.asarray(1 - probabilities @ gains.max(axis=1) + (probabilities @ gains).max(axis=-1))


def first_true(marks: NDArray[np.bool_]) -> Ints:
    """The first marked row of each column, which must have one. `argmax` is far slower down the columns."""
    countdown = np.arange(len(marks), 0, -1, dtype=np.min_scalar_type(len(marks)))
    return np.asarray(len(marks) - (marks * countdown[:, np.newaxis]).max(axis=0).astype(np.intp))


def first_within(values: list[float], tie: float) -> int:
    """The place of the first value that ties with the largest."""
    enough = max(values) - tie
    place = 0
    while values[place] < enough:
        place += 1
    return place


def _distribution(listed: Mapping[str | None, float], labels: Sequence[str]) -> list[float]:
    """Labels that are not listed share what is left of 1."""
    unlisted = max(0.0, 1 - sum(listed.values())) / max(1, sum(label not in listed for label in labels))
    chances = [listed.get(label, unlisted) + 1e-300 for label in labels]
    total = sum(chances)
    return [chance / total for chance in chances]


def _bins(edges: Floats, confidences: Floats) -> Ints:
    """Comparing with each edge beats a binary search, whose branches cannot be predicted."""
    with np.errstate():
        # numpy copies rows that are shorter than its buffer, which makes this four times slower.
        np.setbufsize(256)
        is_past = (confidences >= edges[:, np.newaxis]).view(np.uint8)
    return np.asarray(is_past.sum(axis=0, dtype=np.min_scalar_type(len(edges))))
