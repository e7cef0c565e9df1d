"""The rows that a cascade learns from, and what each member costs there.

What the members say, and what a decision earns, depends on whether the pool has votes or scores.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import Evidence, Pick, Prediction, SubsetVote, lottery_ticket
from votesack_plugins.forecasts.fit import StandardScores
from votesack_plugins.forecasts.forecast import Foreseen
from votesack_plugins.shortcuts import memoised
from votesack_plugins.voting.evidence import Model
from votesack_plugins.voting.member_models import fit_confidence, rounded
from votesack_plugins.voting.tally import ScoreTable, Standing, Table
from votesack_plugins.voting.weights import SubsetVotes, own_table

# Past this, more rows no longer move a threshold. With inputs there are more plans to hold in memory.
_MOST_ROWS, _MOST_ROWS_WITH_INPUTS = 30_000, 12_000
# More members hardly change the teacher. Any share from 0.3 to 0.85 does about as well.
_TEACHER_SIZE, _TEACHER_SHARE = 12, 0.6
# Room for the teacher and a shortlist.
_MEMBERS_CACHED = 24


class Examples(ABC):
    """They are in a fixed random order, so the first so many are a sample too.

    Attributes:
        counts: What each counts for, in independent examples.
        skill: By member: its mean reward alone, from 0 to 1.
        foreseen: What the inputs foretell about them, if the rule has a forecast.
    """

    labels: Sequence[str] = ()
    """Empty unless the labels are a closed set."""
    gains: Table
    """Truths × decisions; empty if the likeliest label serves the metric."""
    draws_lots = False
    """Whether a hash of an answer can split examples that look alike."""
    has_chances = True
    """Whether a stage's confidence is a probability."""

    def __init__(
        self, pool: votesack.Pool, rows: Ints, counts: Floats | None, skill: Floats, foreseen: Foreseen | None
    ) -> None:
        """`rows` are in random order, and the first so many are taken."""
        self.pool = pool
        self.is_informed = bool(foreseen and foreseen.traits.size)
        rows = rows[: _MOST_ROWS_WITH_INPUTS if self.is_informed else _MOST_ROWS]
        self.rows = rows
        self.counts: Floats = np.ones(len(rows)) if counts is None else counts[rows]
        self.skill = skill
        self.gains = []
        self.foreseen = foreseen.take(rows) if foreseen else None
        self.traits: Floats = self.foreseen.traits if self.foreseen else np.empty((len(rows), 0))

        self.evidence = memoised(self._evidence, _MEMBERS_CACHED)
        self.is_missing = memoised(self._is_missing)
        self.forecast_costs = memoised(self._forecast_costs)
        self.costs = memoised(self._costs)

        self._ranks = np.argsort(np.lexsort((pool.name_rank, -skill))).tolist()
        self._teachers = self.best_first(range(len(pool)))[:_TEACHER_SIZE]

    @abstractmethod
    def table(self, member: int) -> ScoreTable: ...

    @abstractmethod
    def decided(
        self, members: Sequence[int], heard: Mapping[str, Evidence], *, is_draft: bool
    ) -> tuple[SubsetVote | Pick, Standing]:
        """How these members decide together, and what they decide on the first so many."""

    @abstractmethod
    def rewards(self, standing: Standing) -> Floats:
        """For decisions on the first so many."""

    def tickets(self, member: int) -> Floats:
        """If it `draws_lots`: from the member's answers."""
        raise NotImplementedError

    @abstractmethod
    def _evidence(self, member: int) -> Evidence: ...

    @abstractmethod
    def _shortfall(self, member: int) -> Floats:
        """By example: 1 less the member's recorded reward."""

    def best_first(self, members: Iterable[int]) -> list[int]:
        return sorted(members, key=self._ranks.__getitem__)

    def mean(self, values: Floats) -> float:
        """Of a figure for each of the first so many."""
        counts = self.counts[: len(values)]
        return float(values @ counts / counts.sum())

    def standard_error(self, values: Floats) -> float:
        return math.sqrt(self.mean((values - self.mean(values)) ** 2) / self.counts[: len(values)].sum())

    def loadings(self, member: int) -> Floats:
        """What each trait adds to the member's skill."""
        assert self.foreseen is not None
        return np.array(self.foreseen.members[self.pool.names[member]].skill_by_trait)

    def _is_missing(self, member: int) -> NDArray[np.bool_]:
        return self.evidence(member).codes < 0

    def _forecast_costs(self, member: int) -> Floats:
        """What the inputs foretell, and the served rule charges for by itself. Without inputs it is 0."""
        if self.foreseen and self.is_informed:
            return self.foreseen.cost(self.pool.names[member])
        return np.zeros(len(self.rows))

    def _costs(self, member: int) -> Floats:
        """2 × examples: what could be foreseen, and what was recorded. Both have the member's mean cost.

        A call's own cost is not known before it is made. Regressed on, a heavy tail would pass for a pattern.
        But hard examples often do cost more, so to the inputs' forecast comes a line in the difficulty.
        """
        usual = self.pool.mean_cost[member]
        recorded = self.pool.call_costs(member)
        if recorded is None or not self.mean(recorded := recorded[self.rows]):
            return np.full((2, len(self.rows)), usual)
        by_inputs = self.forecast_costs(member)
        left = recorded - by_inputs
        foreseen = np.maximum(by_inputs + self.mean(left) + self._credible_slope(left) * self._difficulty, 0)
        return np.array([costs * usual / self.mean(costs) for costs in (foreseen, recorded)])

    @cached_property
    def _difficulty(self) -> Floats:
        """The share of the teachers that are wrong, centred."""
        wrong = np.mean(list(map(self._shortfall, self._teachers)), axis=0)
        return np.asarray(wrong - self.mean(wrong))

    def _credible_slope(self, costs: Floats) -> float:
        """On the difficulty, shrunk by its own noise as James and Stein do."""
        products = (costs - self.mean(costs)) * self._difficulty
        covariance, noise = self.mean(products), self.standard_error(products)
        if abs(covariance) <= noise:
            return 0.0
        return covariance * (1 - (noise / covariance) ** 2) / self.mean(self._difficulty**2)


def with_teacher(believed: Floats, recorded: Floats) -> Floats:
    return np.asarray(_TEACHER_SHARE * believed + (1 - _TEACHER_SHARE) * recorded)


# MERGED Examples with a truth: what each member's answer says, and what a decision earns.
#
#     reward = TEACHER_SHARE · (the decision's worth according to a teacher) + the rest · (its recorded worth)
#
# The teacher is the vote of the pool's best members together. Recorded hits alone are too noisy to regress on,
# and the teacher alone has its blind spots. Evidence depends on an example's answers alone, as it does
# when served: leaving the example out of its own tables would leak its truth into the stopping rule.

# Rows × labels bound the memory, at 12 MB for a member.
_MOST_CELLS = 1_500_000
# Keeps the logarithm of a probability finite.
_LEAST_CHANCE = 1e-6


class VotedExamples(Examples):
    def __init__(
        self, pool: votesack.Pool, model: Model, goal: plugin.Goal, foreseen: Foreseen | None = None
    ) -> None:
        rows = model.records.rows[: _MOST_CELLS // max(len(model.labels), 1)]
        super().__init__(pool, rows, model.records.weights, pool.accuracy, foreseen)
        self.labels = model.labels
        # Closed labels are too few to draw lots with.
        self.draws_lots = not model.labels
        self.truth = model.truth[self.rows]
        self._votes = SubsetVotes(model, pool.names)
        self._model = model
        self._by_likelihood = goal.metric.needs_probabilities
        self._tables = cache(partial(own_table, model))
        self._drawn = memoised(self._tickets)

        self._candidates, self._chances = self._teachers_view()
        if not goal.is_accuracy:
            gains = goal.metric.gains(self._chances.T, self.counts, model.labels)
            self.gains = [] if gains is None else (gains / (np.ptp(gains) or 1)).round(8).tolist()

    def table(self, member: int) -> ScoreTable:
        return self._tables(member)

    def tickets(self, member: int) -> Floats:
        return self._drawn(member)

    def decided(
        self, members: Sequence[int], heard: Mapping[str, Evidence], *, is_draft: bool
    ) -> tuple[SubsetVote, Standing]:
        votes = self._votes
        vote = votes.guessed(members) if is_draft else votes.corrected(votes.fitted(members), heard)
        return vote, vote.many(heard, self.gains)

    def rewards(self, standing: Standing) -> Floats:
        decisions = standing.decision
        first = np.s_[..., : len(decisions)]
        if self._candidates is not None:
            believed = ((self._candidates[first] == decisions) * self._chances[first]).sum(axis=0)
            return np.asarray(with_teacher(believed, decisions == self.truth[first]))
        worth = self._worth[first]
        if self._by_likelihood:
            return np.asarray(np.einsum("kr,rk->r", worth, np.log(standing.probabilities + _LEAST_CHANCE)))
        return np.asarray(worth[decisions, np.arange(len(decisions))])

    @cached_property
    def _worth(self) -> Floats:
        """Decisions × examples, with a last row for no decision. For a likelihood: each label's chance."""
        belief = with_teacher(self._chances, self.truth == np.arange(len(self.labels))[:, np.newaxis])
        if self._by_likelihood:
            return belief
        if not self.gains:
            return np.vstack([belief, np.zeros(len(self.rows))])
        worth = np.transpose(self.gains) @ belief
        return np.vstack([worth, worth.min(axis=0)])

    def _teachers_view(self) -> tuple[Ints | None, Floats]:
        """The candidate answers, among open labels; and the slots × examples probabilities."""
        vote = self._votes.fitted(self._teachers)
        heard = {self.pool.names[member]: self.evidence(member) for member in self._teachers}
        if self.labels:
            return None, vote.many(heard, []).probabilities.T
        candidates, scores = vote.among_open(heard).candidates()
        return candidates, np.exp(scores - np.logaddexp.reduce(scores, axis=0, initial=vote.bias[0]))

    def _evidence(self, member: int) -> Evidence:
        return Evidence.of(self.table(member), self._model.answers(member).take(self.rows))

    def _tickets(self, member: int) -> Floats:
        codes, places = np.unique(self.evidence(member).codes, return_inverse=True)
        labels = self._model.votes.labels
        return np.array([lottery_ticket(labels[code] if code >= 0 else None) for code in codes])[places]

    def _shortfall(self, member: int) -> Floats:
        return np.asarray(self.evidence(member).codes != self.truth)


# MERGED Examples with scores: what each member's confidence says, and what serving its answer earns.
#
#     reward = TEACHER_SHARE · (the answer's score, as foretold from the best members' confidences and its own)
#              + the rest · (its recorded score)
#
# A pick's predictions are ridge regressions of what the forecast left of each score.

# More rows no longer move a pick.
_ROWS_TO_FIT = 10_000
# A score's variance over the prior's, for each coefficient: 0.5 either way on evidence, and 0.25 on a trait.
_EVIDENCE_RIDGE, _TRAIT_RIDGE = 0.6, 2.5


class ScoredExamples(Examples):
    def __init__(self, pool: votesack.Pool, scores: StandardScores, foreseen: Foreseen) -> None:
        assert pool.scores is not None
        rows = np.random.default_rng(0).permutation(pool.examples)
        super().__init__(pool, rows, scores.counts, scores.means.clip(0, 1), foreseen)
        self.has_chances = pool.scores.are_marks
        self._scores = scores
        self._tables = memoised(self._table)
        self._recorded = memoised(self._recorded_scores)
        self._worth = memoised(self._worth_of)

    def table(self, member: int) -> ScoreTable:
        return self._tables(member)

    def decided(
        self, members: Sequence[int], heard: Mapping[str, Evidence], *, is_draft: bool
    ) -> tuple[Pick, Standing]:
        evidence = np.array([own.scores[0] for own in heard.values()])
        predictions = [self._prediction(member, evidence, place) for place, member in enumerate(members)]
        pick = Pick(predictions=dict(zip(heard, predictions, strict=True)))
        return pick, pick.many(heard, self.traits[: evidence.shape[1]])

    def rewards(self, standing: Standing) -> Floats:
        decisions = standing.decision
        rewards = np.full(len(decisions), self._scores.lowest)
        for member in np.flatnonzero(np.bincount(decisions + 1)[1:]).tolist():
            np.copyto(rewards, self._worth(member)[: len(rewards)], where=decisions == member)
        return rewards

    def _worth_of(self, member: int) -> Floats:
        teachers = dict.fromkeys([member, *self._teachers])
        evidence = np.array([self.evidence(teacher).scores[0] for teacher in teachers])
        foretold = self._prediction(member, evidence, 0).of(evidence, evidence[0], self.traits)
        return with_teacher(foretold, self._recorded(member))

    def _prediction(self, member: int, evidence: Floats, place: int) -> Prediction:
        """`evidence` is members × the first so many, and has this member's at `place`."""
        assert self.foreseen is not None
        rows = slice(min(evidence.shape[1], _ROWS_TO_FIT))
        name, traits = self.pool.names[member], self.traits[rows].T
        counts = self.counts[rows] * ~self.is_missing(member)[rows]
        features = np.vstack(
            [np.ones(len(counts)), evidence[:, rows], traits, traits * evidence[place, rows]]
        )
        ridges = [1.0, *[_EVIDENCE_RIDGE] * len(evidence), *[_TRAIT_RIDGE] * len(traits)]
        ridges += [_TRAIT_RIDGE * np.var(evidence[place]) + 1e-3] * len(traits)
        left = self._recorded(member)[rows] - self.foreseen.take(rows).skill(name)
        counted = features * counts
        fit = np.linalg.solve(counted @ features.T + np.diag(ridges), counted @ left)
        level, by_evidence, by_trait, by_both = np.split(fit, np.cumsum([1, len(evidence), len(traits)]))
        return Prediction(
            level=rounded(self.foreseen.members[name].skill + level[0]),
            by_evidence=rounded(by_evidence),
            by_trait=rounded(self.loadings(member) + by_trait),
            by_trait_and_evidence=rounded(by_both),
        )

    def _table(self, member: int) -> ScoreTable:
        """By bin of the confidence: the mean score there, less the member's."""
        answers, known = self.pool.answers(member), self._scores.known[member]
        is_judged = (answers.values >= 0) & ~np.isnan(known)
        shares = np.nan_to_num(known).clip(0, 1)
        curve = fit_confidence(answers, np.where(is_judged, 0, -1), 1, shares, self._scores.counts)
        if curve is None:
            return ScoreTable(bare=[[0]])
        usual = shares[is_judged].mean()
        odds = usual * np.exp(curve.shifts)
        return ScoreTable(
            bare=[[0]],
            table=[[0]],
            edges=curve.edges.tolist(),
            sureness=rounded(odds / (odds + 1 - usual) - usual),
        )

    def _evidence(self, member: int) -> Evidence:
        return Evidence.of(self.table(member), self.pool.answers(member).take(self.rows))

    def _recorded_scores(self, member: int) -> Floats:
        return np.asarray(self._scores.on(self.rows, np.array([member]))[0])

    def _shortfall(self, member: int) -> Floats:
        return 1 - self._recorded(member)
