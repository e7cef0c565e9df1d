from edit import *
P="plugins/votesack_plugins/"
tally, soft, graph, policy, rules, forecast = (old(P+n+".py") for n in "voting/tally voting/soft cascades/graph cascades/policy cascades/rules forecasts/forecast".split())

# ---------------------------------------------------------------- forecast
body = between(forecast, "LARGEST_WEIGHT = 999", "# MERGED Puts")
body = sub(body, "Foreseen", "Predicted", "A line may foretell a call", "A linear model may predict a call",
 "# Bounds the memory", "# A linear model may predict a chance beyond 0 or 1.\n_LEAST_CHANCE = 0.02\n# Bounds the memory",
 "_Weight = Annotated", "Score = Annotated[float, Field(ge=-1e6, le=1e6)]\n_Weight = Annotated",
 '"""What one input adds to the traits. It', '"""What one input adds to the principal components. It',
 "For each of those traits, what", "For each of those components, what", "Sets × those traits × features", "Sets × those components × features",
 "{len(own) for by_trait in self.weights for own in by_trait}", "{len(row) for matrix in self.weights for row in matrix}",
 "each trait needs a scale", "each component needs a scale", "Examples × its traits.", "Its part in its components, as examples × components.",
 "np.bincount(features.rows, own, len(column)) for own in terms", "np.bincount(features.rows, row, len(column)) for row in terms",
 "Sets × features × traits", "Sets × features × components", "Examples × traits.", "Examples × principal components.",
 "Examples × (the traits, and", "Examples × (the components, and", '"""One member\'s forecast."""', '"""A member\'s mean skill and cost, and their loadings on the principal components."""',
 "class Forecast(plugin.Config):\n", 'class Forecast(plugin.Config):\n    """Predicts each member\'s skill and cost on an example, from its inputs."""\n\n',
 between(body, "        lengths = {\n            len(loadings)", "        if self.lots is not None and"),
 '''        lengths = {len(member.skill_by_trait) for member in self.members.values()}
        lengths |= {len(member.cost_by_trait) for member in self.members.values()}
        used = [place for regression in self.inputs.values() for place in regression.traits]
        if len(lengths) > 1 or max(used, default=-1) >= self.traits:
            raise ValueError("each member needs a figure for each component")
''',
 "{name: own.featurizer for name, own in", "{name: regression.featurizer for name, regression in",
 "By the hash's last digits, so that it is independent of the luck of the ticket.", "Each example's set of weights. It goes by the hash's last digits, so it is independent of the ticket.",
 )
Path(P+"forecasts/forecast.py").write_text('''"""What the inputs predict about an example before anyone is asked, as it is saved and served.

    z       = Σ over the inputs of ( its features · its weights )
    skill_m = mean skill + skill_by_trait · z
    cost_m  = mean cost · ( 1 + cost_by_trait · z ), give or take the example's lottery ticket

z holds the principal components of the members' scores and costs. Saved ensembles call them `traits`.

A wide input has several sets of weights, each fitted without the examples whose hash picks it. So the
examples that it was learned from get forecasts like those of new ones, and a budget met there holds later.
"""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Self
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints

''' + body + between(forecast, "def log_odds", "class Blend") + '''Foreseen = Predicted  # MOVED


def __getattr__(name: str):  # type: ignore[no-untyped-def]  # MOVED
    if name != "Blend":  # MOVED
        raise AttributeError(name)  # MOVED
    return __import__("votesack_plugins.voting.tally", fromlist=[name]).Blend  # MOVED
''')

# ---------------------------------------------------------------- tally
table = between(tally, "class ScoreTable", "def check_scoring")
table = sub(table, '''    """Tables have a row for each label answered, and a column for each label scored.

    Among open labels they have one row and one column, and score only the label that was answered.
''', '''    """What one member's answer adds to the labels' scores.

    Tables have a row for each label answered, and a column for each label scored. Among open labels they
    have one row and one column, and score only the label that was answered.
''', '''    """A label with the probability p gets log_weight · log(p + 0.01) + weight · p."""\n''', "",
 "    def worst_swings(self)", '''    def scored(self, answers: plugin.Answers) -> tuple[Ints, Floats]:
        """The answers' codes, with −1 for a label outside a closed set; and what they add to the scores."""
        codes = answers.values.astype(np.intp)
        if len(self.bare) == 1:
            return codes, self.many(answers, np.minimum(codes, 0))
        codes[codes >= len(self.bare)] = -1
        return codes, self.many(answers, codes)

    def worst_swings(self)''')
Path(P+"voting/tally.py").write_text('''"""Adds up what the members' answers say, and decides. Soft votes and cascades share this one tally.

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
from functools import cached_property
from itertools import repeat
from operator import add, mul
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

Table = list[list[Score]]


''' + table + '''class Blend(plugin.Config):
    """Makes a member's confidence of its forecast skill: weight · log odds(skill) + what `own` gives."""

    weight: Score
    own: ScoreTable
    """For the member's own confidence, if it gives one. It has one row and one column."""

''' + between(forecast, "    def many(self, answers: plugin.Answers, skill", "class ForecastPolicy") + '''class Contribution(NamedTuple):
    """What one member's answers add to the scores, on many examples."""

    codes: Ints
    """−1 where it abstains, or gives none of the known labels."""
    scores: Floats
    """Labels × examples. Among open labels there is one row, for the answer given."""
    strength: Floats
    """What its soft outputs add to its own answer, in log odds, squashed into ±2."""

    @classmethod
    def of(cls, table: ScoreTable, answers: plugin.Answers) -> "Contribution":
        codes, scores = table.scored(answers)
        if len(table.bare) == 1:
            return cls(codes, scores, np.zeros(len(codes)))
        usual = np.append(np.diagonal(table.bare), 0)
        added = scores[codes, np.arange(len(codes))] - usual[codes]
        return cls(codes, scores, _STRONGEST * np.tanh(added / _STRONGEST))

    def take(self, rows: Ints | slice) -> "Contribution":
        scores = self.scores[:, rows] if isinstance(rows, slice) else self.scores.take(rows, axis=1)
        return Contribution(self.codes[rows], scores, self.strength[rows])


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

    def write(self, verdicts: plugin.Verdicts, rows: Ints, final: NDArray[np.bool_] | slice = np.s_[:]) -> None:
        """Make it the verdict on those of the batch's `rows` where it is final."""
        for whole, part in zip((verdicts.values, verdicts.confidence, verdicts.probabilities), self, strict=True):
            if whole is not None:
                whole[rows[final]] = part[final]


class SubsetVote(plugin.Config):
    """The vote of some of the members. Each has one score table, which all such votes share."""

''' + sub(between(graph, "    weights: Annotated[dict[str, Score]", "    def scores(self, heard"),
 "[[*own.by_answer, own.by_strength] for own in self.corrections.values()]", "[[*terms.by_answer, terms.by_strength] for terms in self.corrections.values()]",
 "        rows = [[", "        tables = [[",
 "any([len(row) for row in own] != [size] * (size + 1) for own in rows)", "any(list(map(len, rows)) != [size] * (size + 1) for rows in tables)") + '''    def tally(self, heard: Mapping[str, Contribution]) -> "Tally":
        tally = Tally(self, len(heard[next(iter(self.weights))].codes))
        for name, weight in self.weights.items():
            tally.add(name, heard[name].codes, weight * heard[name].scores)
        for name, correction in self.corrections.items():
            codes, _, strength = heard[name]
            tally.scores += np.array([*correction.by_answer, [0] * len(self.bias)]).T.take(codes, axis=1)
            tally.scores += np.outer(correction.by_strength, strength)
        return tally

    def many(self, heard: Mapping[str, Contribution], gains: Table) -> Standing:
        return self.tally(heard).standing(gains)

    def scores(self, heard: Mapping[str, Contribution]) -> Floats:  # MOVED
        return self.tally(heard).scores  # MOVED

    among_open = tally  # MOVED


class Tally:
    """A vote's running sums on many examples. For a closed set, `scores` is labels × examples."""

    def __init__(self, vote: SubsetVote, examples: int) -> None:
        self.scores = np.repeat(np.array(vote.bias, dtype=float)[:, np.newaxis], examples, axis=1)
        self._vote = vote
        self._is_open = len(vote.bias) == 1
        self._answered = np.zeros(examples, dtype=bool)
        # Among open labels: each member's answers, and what each adds to its label.
        self._heard: dict[str, tuple[Ints, Floats]] = {}

    def add(self, name: str, codes: Ints, scores: Floats) -> None:
        self._answered |= codes >= 0
        if self._is_open:
            self._heard[name] = codes, scores[0]
        else:
            self.scores += scores

    def take(self, rows: Ints) -> Self:
        part = copy.copy(self)
        part.scores = self.scores.take(rows, axis=1)
        part._answered = self._answered[rows]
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
        return best_decision(chances, self._answered, gains)

    def settled(self, needed: Floats) -> NDArray[np.bool_]:
        """Where the leader a is ahead of each other b by needed[a, b]."""
        if self._is_open:
            _, top, others = self._open_leader()
            return np.asarray(self._answered & (top - others.max(axis=0, initial=0) >= needed[0, 1]))
        leads = self.scores.max(axis=0) - self.scores
        # A cheap first pass, by the smallest of all the leads that are needed, rules out most examples.
        least = needed[~np.eye(len(needed), dtype=bool)].min()
        settled: NDArray[np.bool_] = self._answered & ((leads < least).sum(axis=0, dtype=np.int16) == 1)
        close = leads[:, settled]
        settled[settled] = (close >= needed.T.take(close.argmin(axis=0), axis=1)).all(axis=0)
        return settled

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
    """`Tally` for one example. Plain Python makes `decide` several times faster than arrays this small."""

    def __init__(
        self, vote: SubsetVote, tables: Mapping[str, ScoreTable], labels: Sequence[str], gains: Table
    ) -> None:
''' + between(graph, "        self._members = [\n            (name, weight, tables[name], vote.corr", "        self._accumulator = Closed") + '''        self._gains_by_decision = list(zip(*gains, strict=True))

    def scores(self, answers: Mapping[str, votesack.Answer]) -> tuple[Sequence[str], list[float]]:
        """The labels that may be decided, of which there are none until someone answers; and their scores."""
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
        return () if scores is self._bias else self._labels, scores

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
        best = first_within(merits, TIE)
        return Standing(candidates[best] if candidates else None, chances[best], chances)


class TallyPolicy(plugin.Policy):
    """What soft votes and cascades share: a score table for each member, and perhaps a forecast.

    The members in `blends` are scored with a confidence that the forecast has informed.

    Attributes:
        predicted: The forecast for the one example of `step`, or for the batch of `fill`.
    """

    def __init__(
        self,
        panel: plugin.Panel,
        labels: Sequence[str],
        tables: Mapping[str, ScoreTable],
        forecast: Forecast | None,
        blends: Mapping[str, Blend] | None,
    ) -> None:
        super().__init__(panel)
        self._forecast = forecast
        self._blends = blends or {}
        if tables.keys() != set(panel.order):
            raise ValueError("the ensemble and its score tables must cover the same members")
        if forecast and not self._blends.keys() <= forecast.members.keys() == tables.keys():
            raise ValueError("the ensemble and its forecast must cover the same members")
        self.labels = labels
        self.reads_details = any(table.table for table in tables.values())
        self.input_featurizers = forecast.featurizers if forecast else {}
        self.predicted = forecast.of(None, 1) if forecast else None

    def for_example(self, inputs: plugin.Inputs | None, examples: int = 1) -> Self:
        policy = copy.copy(self)
        policy.predicted = self._forecast.of(inputs, examples) if self._forecast else None
        return policy

    def summary(self, inputs: plugin.Inputs) -> Floats | None:
        examples = len(next(iter(inputs.columns.values())))
        return self._forecast.of(inputs, examples).summary if self._forecast else None

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        probabilities = np.zeros((batch.examples, len(self.labels))) if self.labels else None
        verdicts = plugin.Verdicts(np.full(batch.examples, -1), np.zeros(batch.examples), probabilities)
        if batch.examples:
            self.for_example(batch.inputs, batch.examples).fill(verdicts, batch)
        return verdicts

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


''' + sub(between(soft, "class Soft(", "    def bind("), '''"""Each answer adds to the labels' scores, whose softmax gives their probabilities."""''', '''"""A vote that weighs each answer by its confidence or its probabilities."""''') + '''    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        return SoftPolicy(self, panel)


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
        self._vote = SubsetVote(weights=dict.fromkeys(panel.priority, 1), bias=rule.bias)
        self._single = SingleTally(self._vote, rule.says, rule.labels, rule.gains)
        # [j, a, b]: the least that the j-th member can add to a's lead over b.
        self._swings = np.array([rule.says[name].worst_swings() for name in panel.order])
        others = ~np.eye(self._swings.shape[1], dtype=bool)
        # [j, a, b]: the lead that a needs over b after j members.
        self._needed = (_MARGIN - np.cumsum(self._swings[::-1], axis=0)[::-1]) * others
        # [j]: the most that the first j members can add to a lead.
        self._largest_leads = [0.0, *np.cumsum(-self._swings.min(axis=(1, 2))).tolist()]
        # [j]: by how much the first j + 1 members can at best pass the least lead that would end it.
        least_needed = np.append(self._needed[1:, others].min(axis=1), 0)
        self._surpluses = (self._largest_leads[1:] - least_needed + _MARGIN).tolist()

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        asked = len(answers)
        if self._rule.gains and not asked:
            return plugin.Ask(self.panel.order)
        candidates, scores = self._single.scores(self.blended(answers)) if asked else self._start
        if asked < len(self.panel.order):
            rivals = scores
            if not self.labels:
                # A label that nobody has given yet has the score 0.
                *others, best = sorted(scores) or [0.0]
                rivals = [best, max([0.0, *others])]
            *_, second, top = sorted(rivals)
            leader = rivals.index(top) if self.labels else 0
            if not candidates or rivals[leader] < max(map(add, rivals, self._needed[asked, leader].tolist())):
                # All who must answer before the vote can possibly be settled are asked at once.
                last = bisect_left(self._surpluses, self._largest_leads[asked] - (top - second), asked)
                return plugin.Ask(self.panel.order[asked : last + 1])
        return plugin.Verdict(*self._single.standing(candidates, scores)[:2])

    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        rows = np.arange(batch.examples)
        tally = Tally(self._vote, batch.examples)
        may_stop = batch.metered and not self._rule.gains
        head_start = np.ptp(self._rule.bias)
        for asked, name in enumerate(self.panel.order, 1):
            tally.add(name, *self._rule.says[name].scored(self.ask(batch, name, rows)))
            if may_stop and asked < len(self.panel.order) and self._surpluses[asked - 1] + head_start >= 0:
                settled = tally.settled(self._needed[asked])
                if settled.all():
                    break
                if (done := np.flatnonzero(settled)).size:
                    tally.take(done).standing([]).write(verdicts, rows[done])
                    rows = rows[~settled]
                    tally = tally.take(np.flatnonzero(~settled))
        tally.standing(self._rule.gains).write(verdicts, rows)

'''.replace(" if asked else self._start", "") + between(soft, "    def orders(") + "\n\n" + between(tally, "def check_scoring", "def _distribution") + '''def best_decision(chances: Floats, answered: NDArray[np.bool_], gains: Table, tie: float = TIE) -> Standing:
    """The first label with the highest expected gain, from probabilities that are labels × examples."""
    expected_gains = np.transpose(gains) @ chances if gains else chances
    best = expected_gains.max(axis=0)
    codes = first_true(expected_gains >= best - tie)
    rows = np.arange(len(best))
    if not gains:
        # The label that won a tie must be the likeliest.
        chances[codes, rows] = best * (1 + 1e-12)
    return Standing(np.where(answered, codes, -1), chances[codes, rows].clip(0, 1), chances.T)


''' + between(tally, "def stopping_score", "def empty_verdicts") + between(tally, "def first_true", "def stopping_score") + '''def first_within(values: list[float], tie: float) -> int:
    """The place of the first value that ties with the largest."""
    enough = max(values) - tie
    place = 0
    while values[place] < enough:
        place += 1
    return place


''' + sub(between(tally, "def _distribution", "# MERGED"), "be foreseen", "be predicted").rstrip() + "\n")
Path(P+"voting/soft.py").write_text("from votesack_plugins.voting.tally import Soft as Soft  # MOVED\n")

# ---------------------------------------------------------------- graph
models = between(graph, "class Branch(")
models = sub(models,
 "class Branch(plugin.Config):\n", 'class Branch(plugin.Config):\n    """A member that may be asked next, and what that is predicted to gain."""\n\n',
 '''    """Whether the gain includes a ticket from the first member's answer."""
''', '''    """Whether the gain includes a ticket from the first member's answer."""
    tables: dict[str, ScoreTable] = Field(default={}, exclude_if=lambda tables: not tables)
    """Only from format 2: score tables in place of the graph's. A tie then goes to the most accurate member."""
''',
 "        check_scoring(self.labels, self.evidence.values(), self.gains)\n        for state in self.states:\n",
 '''        check_scoring(self.labels, self.evidence.values(), self.gains)
        for state in self.states:
            check_scoring(self.labels, state.tables.values(), [])
            if any(other.tables for other in self.states[:1]) != (state.tables.keys() == state.asked):
                raise ValueError("all states must have tables for their own members, or else none")
'''.replace("any(other.tables for other in self.states[:1]) != (state.tables.keys() == state.asked)", "state.tables.keys() != (state.asked if self.states[0].tables else set())"),
 "any(own.ask in state.asked or state.asked | {own.ask} not in known for own in state.branches)", "any(way.ask in state.asked or state.asked | {way.ask} not in known for way in state.branches)",
 "for each trait of the forecast", "for each component of the forecast",
 "call + own for call, own in zip_longest", "call + figure for call, figure in zip_longest",
 )
pick = sub(between(graph, "class Prediction(", "    def one(\n"), "Evidence]", "Contribution]", "0, best), None)", "0, best))",
 "class Prediction(plugin.Config):\n", '''class Prediction(plugin.Config):
    """Of one answer's score: level + by_evidence · evidence + (by_trait + by_trait_and_evidence · its own) · z.

    A member's evidence is what its confidence alone says about its own score.
    """

''', "examples × traits", "examples × components",
 "class Pick(plugin.Config):\n", 'class Pick(plugin.Config):\n    """Where answers cannot be compared, it serves the one whose predicted score is highest."""\n\n',
 "for own in self.predictions.values():\n            shape = len(own.by_evidence), len(own.by_trait), len(own.by_trait_and_evidence)",
 "for terms in self.predictions.values():\n            shape = len(terms.by_evidence), len(terms.by_trait), len(terms.by_trait_and_evidence)",
 "for each member asked, and for each trait", "for each member asked, and for each component",
 between(graph, "        scores = np.array(\n            [\n                prediction.of", "        scores[codes < 0]"), "        scores = self._scores(evidence, traits)\n")
Path(P+"cascades/graph.py").write_text('''"""The rule `cascade`: a graph whose states are the sets of members that have been asked.

In a state, their vote gives a decision and its stopping score s. Each branch then predicts what asking its
member would gain, less the price of all further calls:

    gain = curve(s) + by_label[decision] · (1 − s)

With a forecast, whose principal components are z, it goes on:

         + ( by_trait + by_trait_in_doubt · (1 − s) ) · z − price · the member's predicted cost

The branch with the largest gain is taken if that passes `least_gain`, or if the last answer is missing.
A chain is a graph with one branch in each state.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import zip_longest
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.forecasts.forecast import Forecast, Predicted, Score
from votesack_plugins.voting.tally import (
    TIE,
    Blend,
    Contribution,
    ScoreTable,
    SingleTally,
    Standing,
    Table,
    TallyPolicy,
    check_scoring,
    first_true,
    first_within,
    stopping_score,
)
from votesack_plugins.voting.tally import Correction as Correction  # MOVED
from votesack_plugins.voting.tally import SubsetVote as SubsetVote  # MOVED

Evidence = Contribution  # MOVED

''' + between(graph, "GAIN_TIE = 1e-10", "\n_Share") + '''# A router's graph has a state for every set of members, so only so many are kept ready.
_MOST_STATES_KEPT = 4096

_Share = Annotated[float, Field(ge=0, le=1)]


''' + pick + '''    def one(
        self, answers: Mapping[str, votesack.Answer], tables: Mapping[str, ScoreTable], traits: Floats
    ) -> Standing:
        names = list(self.predictions)
        given = [answers[name].label is not None for name in names]
        if not any(given):
            return Standing(None, 0.0)
        evidence = [[0.0] if answers[name].label is None else tables[name].one(answers[name], 0, ()) for name in names]
        scores = np.where(given, self._scores(np.array(evidence), traits)[:, 0], -np.inf).tolist()
        return Standing(names[first_within(scores, TIE)], max(scores))

    def _scores(self, evidence: Floats, traits: Floats) -> Floats:
        pairs = zip(self.predictions.values(), evidence, strict=True)
        return np.array([prediction.of(evidence, own, traits) for prediction, own in pairs])


''' + models + '''

class CascadeRule(plugin.Rule):
    """By the answers so far, it chooses the next member or stops. It never stops on a missing answer."""

    kind: Literal["cascade"] = "cascade"
    graph: Graph
    """For each set of members that may have been asked: their vote, and whom to ask next."""

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, options: Any) -> Any:
        if not isinstance(options, dict) or "chain" not in options or "graph" in options:
            return options
        others = {name: value for name, value in options.items() if name != "chain"}
        try:
            return others | {"graph": _graph_of_chain(options["chain"])}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ValueError("each step of a chain asks a member, and has a vote with `stop_at` or neither") from None

    @model_validator(mode="after")
    def _needs_no_forecast(self) -> Self:
        if self.graph.picks or self.graph.has_prices:
            raise ValueError("this graph needs a forecast, which the rules `informed` and `router` have")
        self.graph.check_traits(0)
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        return GraphPolicy(self.graph, panel)

    def steps(self) -> list[str]:
        return self.graph.in_words()


class _Node:
    """A state or the routing, in the shape that serving needs."""

    def __init__(self, fork: Fork, graph: Graph) -> None:
        self.names = [branch.ask for branch in fork.branches]
        self._fork = fork
        self._gains = np.array(graph.gains) if graph.gains else None
        self._by_label = [dict(zip(graph.labels, way.by_label, strict=False)) for way in fork.branches]
        self._by_trait = np.array([[way.by_trait, way.by_trait_in_doubt] for way in fork.branches])

    def gains(self, standing: Standing, predicted: Predicted | None) -> Floats:
        """Of each branch, as branches × examples."""
        scores = stopping_score(standing.confidence, standing.probabilities, self._gains)
        gains = np.array([np.interp(scores, self._fork.knots, way.curve) for way in self._fork.branches])
        for gain, branch in zip(gains, self._fork.branches, strict=True):
            if branch.by_label:
                gain += np.append(branch.by_label, 0)[standing.decision] * (1 - scores)
        return gains if predicted is None else gains + self._predicted_gains(predicted, 1 - scores)

    def gains_for_one(self, standing: Standing, predicted: Predicted | None) -> list[float]:
        """`gains` in plain Python, which halves the time of `decide`."""
        knots = self._fork.knots
        decision, score, probabilities = standing
''' + between(policy, "        if self._gains is not None:\n            score = float", "        gains = [\n") + '''        gains = [
            way.curve[below] + part * (way.curve[above] - way.curve[below]) + by_label.get(decision, 0) * doubt
            for way, by_label in zip(self._fork.branches, self._by_label, strict=True)
        ]
        return gains if predicted is None else list((gains + self._predicted_gains(predicted, doubt)[:, 0]).tolist())

    def _predicted_gains(self, predicted: Predicted, doubts: Floats | float) -> Floats:
        plain, in_doubt = self._by_trait.transpose(1, 0, 2) @ predicted.traits.T
        costs = np.array([predicted.cost(name) for name in self.names])
        return np.asarray(plain + in_doubt * doubts - self._fork.price * costs)


class _Group(NamedTuple):
    """Examples that have taken the same path."""

    rows: Ints
    heard: dict[str, Any]
    """In the order of asking, each member's `Contribution`; or its answers, if states have their own tables."""

    def take(self, places: Ints) -> "_Group":
        return _Group(self.rows[places], {name: said.take(places) for name, said in self.heard.items()})


class GraphPolicy(TallyPolicy):
    """Walks a graph: `step` with one example, and `fill` with groups of examples."""

    def __init__(
        self,
        graph: Graph,
        panel: plugin.Panel,
        forecast: Forecast | None = None,
        blends: Mapping[str, Blend] | None = None,
        *,
        state_of: Callable[[frozenset[str]], State] | None = None,
        has_confidence: bool = True,
    ) -> None:
        """`state_of` makes the states, for a graph that has too many to list."""
        super().__init__(panel, graph.labels, graph.evidence, forecast, blends)
        self.reads_details |= any(table.table for state in graph.states for table in state.tables.values())
        self._graph = graph
        self._known = set(graph.labels)
        self._has_confidence = has_confidence
        self._routing = _Node(graph.routing, graph) if graph.routing else None
        self._state_of = state_of or {state.asked: state for state in graph.states}.__getitem__
        self._reached = lru_cache(_MOST_STATES_KEPT)(self._prepared)

    def _prepared(self, asked: frozenset[str]) -> tuple[State, _Node, SingleTally | None]:
        graph, state = self._graph, self._state_of(asked)
        if state.vote and state.tables:
            weights = {name: state.vote.weights[name] for name in self.panel.priority if name in asked}
            state = state.model_copy(update={"vote": state.vote.model_copy(update={"weights": weights})})
        tables = state.tables or graph.evidence
        return state, _Node(state, graph), state.vote and SingleTally(state.vote, tables, graph.labels, graph.gains)

''' + between(policy, "    def orders(self) -> Iterable[Sequence[str]]:\n        \"\"\"The graph", "    def step(") + '''    def serves_any_answer(self, answers: Mapping[str, votesack.Answer], name: str) -> bool:
        asked = {*answers, name}
        is_last = any(state.pick and not state.branches and state.asked == asked for state in self._graph.states)
        return is_last and all(answer.label is None for answer in answers.values())

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        opening = self._graph.opening
        if not answers and self._routing:
            gains = self._routing.gains_for_one(Standing(None, 0.0, [0.0] * len(self.labels)), self.predicted)
            return plugin.Ask([self._routing.names[first_within(gains, GAIN_TIE)]])
        if not answers:
            return plugin.Ask(opening)
        state, node, tally = self._reached(frozenset(answers))
        if tally:
            standing = tally.standing(*tally.scores(self.blended(answers)))
        else:
            assert state.pick and self.predicted
            standing = state.pick.one(answers, self._graph.evidence, self.predicted.traits)
        if node.names:
            # The opening's answers may arrive in any order, but all others come singly.
            latest = answers[opening[-1] if len(answers) == len(opening) else list(answers)[-1]].label
            is_missing = latest not in self._known if self._known else latest is None
            if is_missing or state.least_gain < math.inf:
                gains = node.gains_for_one(standing, self.predicted)
                ticket = lottery_ticket(answers[next(iter(opening or answers))].label) if state.lottery else 0
                if is_missing or max(gains) + ticket > state.least_gain:
                    return plugin.Ask([node.names[first_within(gains, GAIN_TIE)]])
        confidence = min(max(standing.confidence, 0), 1) if self._has_confidence else None
        return plugin.Verdict(standing.decision, confidence)

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        verdicts = super().run(batch)
        assert verdicts.confidence is not None
        return replace(verdicts, confidence=verdicts.confidence.clip(0, 1) if self._has_confidence else None)

    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        groups = [_Group(np.arange(batch.examples), {})]
        for name in self._graph.opening:
            groups = self._asked(batch, name, groups)
        while groups:
            waiting = defaultdict(list)
            for group in groups:
                for name, going_on in self._decided(batch, group, verdicts):
                    waiting[name].append(going_on)
            groups = [group for name, parts in waiting.items() for group in self._asked(batch, name, parts)]

    def _asked(self, batch: plugin.Batch, name: str, groups: list[_Group]) -> list[_Group]:
        """The groups with this member's answers. It gets one question, since a large batch is cheaper."""
        everyone = groups[0].rows if len(groups) == 1 else np.sort(np.concatenate([rows for rows, _ in groups]))
        answers = self.ask(batch, name, everyone)
        said = answers if self._graph.states[0].tables else Contribution.of(self._graph.evidence[name], answers)
        return [
            _Group(rows, heard | {name: said if rows is everyone else said.take(np.searchsorted(everyone, rows))})
            for rows, heard in groups
        ]

    def _decided(
        self, batch: plugin.Batch, group: _Group, verdicts: plugin.Verdicts
    ) -> Iterator[tuple[str, _Group]]:
        """Writes the verdicts of the examples that stop here. Yields the others, with their next member."""
        rows, heard = group
        predicted = self.predicted.take(rows) if self.predicted else None
        if not heard:
            yield from ()
        state, node, _ = self._reached(frozenset(heard))
        if state.tables:
            heard = {name: Contribution.of(state.tables[name], answers) for name, answers in heard.items()}
        if state.vote:
            standing = state.vote.many(heard, self._graph.gains)
        else:
            assert state.pick and predicted
            standing = state.pick.many(heard, predicted.traits)
        first, *_ = in_turn = list(heard.values())
        goes_on = in_turn[-1].codes < 0
        if not (node.names and (state.least_gain < math.inf or goes_on.any())):
            standing.write(verdicts, rows)
            return
        gains = node.gains(standing, predicted)
        best = gains.max(axis=0)
        goes_on |= best > state.least_gain
        if state.lottery:
            close = np.flatnonzero(~goes_on & (best > state.least_gain - 2 * LOTTERY_SPAN))
            goes_on[close] = best[close] + _tickets(batch, first.codes[close]) > state.least_gain
        standing.write(verdicts, rows, ~goes_on)
        chosen = best_of(gains)
        for place, name in enumerate(node.names):
            if (places := np.flatnonzero(goes_on & (chosen == place))).size:
                yield name, group.take(places)


def best_of(gains: Floats) -> Ints:
    """The row with the largest gain in each column. A tie goes to the first."""
    return first_true(gains >= gains.max(axis=0) - GAIN_TIE)


''' + between(graph, "def lottery_ticket", "class Branch") + between(policy, "def _tickets", "# MERGED A router") + '''def _graph_of_chain(chain: list[dict[str, Any]]) -> dict[str, Any]:
    """Format 2 held a cascade as steps, each with a member, perhaps a vote of all so far, and a threshold."""
    names = [step["ask"] for step in chain]
    voting = [place for place, step in enumerate(chain) if step.get("vote")]
    states = []
    for place in range(voting[0], len(chain)):
        # A step without a vote always goes on, so the next vote can stand in.
        vote = chain[min(later for later in voting if later >= place)]["vote"]
        tables = {name: vote["says"][name] for name in names[: place + 1]}
        state = {"vote": {"weights": dict.fromkeys(tables, 1), "bias": vote["bias"]}, "tables": tables}
        if place + 1 < len(chain):
            # No stopping score passes 1. The gain is above 0 just where the score is below the threshold.
            threshold = min(max(chain[place]["stop_at"], -1e5), 2) if place in voting else 2
            state |= {"knots": [threshold - 1, threshold], "branches": [{"ask": names[place + 1], "curve": [1, 0]}]}
        states.append(state)
    opening = names[: voting[0] + 1]
    return {"labels": vote["labels"], "gains": vote.get("gains", []), "evidence": tables, "opening": opening, "states": states}
''')
t = Path(P+"cascades/graph.py").read_text()
# The routing is the state in which nobody has been asked.
t = sub(t,
 "        if not heard:\n            yield from ()\n", "",
 "        if not answers and self._routing:\n            gains = self._routing.gains_for_one(Standing(None, 0.0, [0.0] * len(self.labels)), self.predicted)\n            return plugin.Ask([self._routing.names[first_within(gains, GAIN_TIE)]])\n        if not answers:\n            return plugin.Ask(opening)\n",
 "        if not answers:\n            return plugin.Ask(opening or [self._routing.names[first_within(self._routing.first_gains(self.predicted)[:, 0].tolist(), GAIN_TIE)]])\n".replace("opening or [self._routing.names[first_within(self._routing.first_gains(self.predicted)[:, 0].tolist(), GAIN_TIE)]]", "opening or [self._routing.names[self._first_choices()[0]]]"),
 "        self._routing = _Node(graph.routing, graph) if graph.routing else None\n", "        self._routing = _Node(graph.routing or Fork(), graph)\n",
 "            groups = self._asked(batch, name, groups)\n        while", '''            groups = self._asked(batch, name, groups)
        if self._graph.routing:
            routed = self._routing.split(groups[0], self._first_choices())
            groups = [group for name, part in routed for group in self._asked(batch, name, [part])]
        while''',
 "    def _asked(self, batch", '''    def _first_choices(self) -> Ints:
        """The routing's branch for each example. With no answer yet, the stopping score is 0."""
        assert self._graph.routing and self.predicted
        levels = [branch.curve[:1] for branch in self._graph.routing.branches]
        return best_of(self._routing.predicted_gains(self.predicted, 1) + levels)

    def _asked(self, batch''',
 "_predicted_gains(", "predicted_gains(",
 "doubts: Floats | float) -> Floats:\n", 'doubts: Floats | float) -> Floats:\n        """What the forecast adds, as branches × examples."""\n',
 "- self._fork.price * costs)\n", '''- self._fork.price * costs)

    def split(self, group: "_Group", chosen: Ints) -> Iterator[tuple[str, "_Group"]]:
        """Each member that is asked next, with the examples that chose its branch. −1 chooses none."""
        for place, name in enumerate(self.names):
            if (places := np.flatnonzero(chosen == place)).size:
                yield name, group.take(places)
''',
 between(t, "        chosen = best_of(gains)\n", "\n\ndef best_of"), "        yield from node.split(group, np.where(goes_on, first_true(gains >= best - GAIN_TIE), -1))\n",
 )
Path(P+"cascades/graph.py").write_text(t)

# ---------------------------------------------------------------- rules
informed = sub(between(rules, "class Informed(", "# MERGED The rule `router`"), "inputs foretell", "inputs predict",
 between(rules, "        if self.graph:\n            inner: plugin", "\n    def steps"), '''        policy: plugin.Policy
        if self.graph:
            policy = GraphPolicy(self.graph, panel, self.forecast, self.blends)
        else:
            assert self.vote is not None
            policy = SoftPolicy(self.vote, panel, self.forecast, self.blends)
        # Its tables read the blended confidences, whether or not the members give any.
        policy.reads_details = self.reads_soft_outputs
        return policy
''')
router = sub(between(rules, "class Router(", "class _Routing"), "class Router(", "class RouterRule(", "foretold", "predicted",
 between(rules, "        if self.forecast is None:\n            return Rank", "\n    def steps"), '''        if self.graph:
            return GraphPolicy(self.graph, panel, self.forecast, has_confidence=self.chances)
        alike = MemberForecast(skill=0, cost=0)
        forecast = self.forecast or Forecast(members=dict.fromkeys(panel.priority, alike))
        state_of = partial(_ranking_state, forecast, self.price)
        start = state_of(frozenset())
        evidence = dict.fromkeys(panel.order, ScoreTable(bare=[[0]]))
        graph = Graph.model_construct(labels=[], evidence=evidence, opening=[], routing=start, states=[start])
        has_confidence = self.chances and self.forecast is not None
        return GraphPolicy(graph, panel, forecast, state_of=state_of, has_confidence=has_confidence)
''')
Path(P+"cascades/rules.py").write_text('''"""The rules that go by an example's inputs: `informed` for labels, and `router` for answers served whole."""

import math
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from votesack import plugin
from votesack_plugins.cascades.graph import Branch, CascadeRule, Graph, GraphPolicy, Pick, Prediction, State
from votesack_plugins.forecasts.forecast import Forecast, MemberForecast
from votesack_plugins.voting.tally import Blend, ScoreTable, Soft, SoftPolicy


''' + informed + router + '''def _ranking_state(forecast: Forecast, price: float, asked: frozenset[str]) -> State:
    """A ranking by skill − price · cost is a graph that goes on only after a missing answer."""
    zeros = [0.0] * forecast.traits
    predictions, branches = {}, []
    for name, member in forecast.members.items():
        level, slopes = member.skill, member.skill_by_trait
        if name in asked:
            predictions[name] = Prediction(level=level, by_evidence=[0] * len(asked), by_trait=slopes, by_trait_and_evidence=zeros)
        else:
            branches.append(Branch(ask=name, curve=[level], by_trait=slopes, by_trait_in_doubt=zeros))
    pick = Pick(predictions=predictions) if asked else None
    return State.model_construct(pick=pick, knots=[0], branches=branches, price=price, least_gain=math.inf)


Cascade = CascadeRule  # MOVED
Router = RouterRule  # MOVED
''')
Path(P+"cascades/policy.py").write_text('''from collections.abc import Callable  # MOVED

import numpy as np  # MOVED
from numpy.typing import NDArray  # MOVED

from votesack.plugin import Floats, Ints  # MOVED
from votesack_plugins.cascades.graph import best_of as best_of  # MOVED


# MOVED: only the router's learner uses this now, so it belongs there.
''' + between(policy, "def ask_in_turn", "\n\nclass RankingPolicy"))
Path(P+"cascades/__init__.py").write_text('''"""Cascades and routers. All the built-in rules are registered here, those of the core too."""

from votesack.plugin import Disc, Vote
from votesack_plugins.cascades.graph import CascadeRule
from votesack_plugins.cascades.rules import Informed, RouterRule
from votesack_plugins.voting.average_rule import AverageRule
from votesack_plugins.voting.tally import Soft

__all__ = ["AverageRule", "CascadeRule", "Disc", "Informed", "RouterRule", "Soft", "Vote"]

COMPONENTS: list[type] = [Vote, Disc, Soft, AverageRule, CascadeRule, Informed, RouterRule]
''')
avg = old(P+"voting/average_rule.py")
Path(P+"voting/average_rule.py").write_text(sub(avg, "class Average(", "class AverageRule(",
 '"""The rule `average`."""', '"""The rule `average`: the plain mean of the members\' probabilities."""',
 "from votesack.plugin import Floats\n", "from votesack.plugin import Floats\nfrom votesack_plugins.voting.tally import best_decision\n",
 between(avg, "def averaged", "\n\nclass _Av"), '''def averaged(sums: Floats) -> plugin.Verdicts:
    """The decisions, from the sums of the members' `shares`."""
    totals = sums.sum(axis=1)
    chances = np.divide(sums.T, totals, out=np.full(sums.T.shape, 1 / sums.shape[1]), where=totals > 0)
    return plugin.Verdicts(*best_decision(chances, totals > 0, [], tie=1e-9))
''', "        self.labels, self._codes = labels, {", "        self.labels = labels\n        self._codes = {") + "\n\nAverage = AverageRule  # MOVED\n")
