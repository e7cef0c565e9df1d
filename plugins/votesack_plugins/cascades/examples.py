"""The examples that a cascade learns from: what each call costs, and what stopping after some calls earns.

    reward = TEACHER_SHARE · (the decision's worth according to a teacher) + the rest · (its recorded worth)

The teacher is a model that sees the answers of the pool's best members together. Recorded outcomes alone are
too noisy to regress on, and the teacher alone has its blind spots. With a truth (`VotedExamples`), the
members asked so far vote. With a judge's scores (`ScoredExamples`), one of their answers is picked.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import (
    Pick,
    Prediction,
    agreements,
    cached_ticket,
    predicted_scores,
    same_answers,
    ticket_from,
)
from votesack_plugins.cascades.samples import by_member
from votesack_plugins.forecasts.forecast import MemberForecast, Predicted
from votesack_plugins.voting.member_models import (
    Floats32,
    curve_table,
    effective_weights,
    fit_confidence,
    rounded,
    shuffled_rows,
)
from votesack_plugins.voting.tally import Contribution, Correction, ScoreTable, Standing, SubsetVote, Table
from votesack_plugins.voting.vote_models import Model, fit, label_shifts, start_weights

# Past this, more rows no longer move a threshold. With inputs there are more plans to hold in memory.
_MOST_ROWS, _MOST_ROWS_WITH_INPUTS = 30_000, 12_000
# More members hardly change the teacher. Any share from 0.3 to 0.85 does about as well.
_TEACHER_SIZE, _TEACHER_SHARE = 12, 0.6
_TEACHERS_SAMPLES = 30
# Room for the teacher and a shortlist.
_MEMBERS_CACHED = 40
# A ridge is a gain's variance, about 0.1, over its coefficient's prior variance. Those are 0.7² along a
# member's skill, and 0.15² in any other direction.
_SKILL_RIDGE, _OTHER_RIDGE = 0.2, 4.5


class Examples(ABC):
    """Some of a pool's `rows`. They are shuffled, so a shorter array holds a random sample of them.

    Attributes:
        counts: What each counts for, in independent examples.
        skill: By member: its mean reward alone, from 0 to 1.
        predicted: What the inputs predict about each, if the rule has a forecast.
        components: Examples × the principal components of that forecast.
        is_informed: Whether there are any such components.
    """

    labels: Sequence[str] = ()
    """Empty unless the labels are a closed set."""
    draws_lots = False
    """Whether a hash of an answer can split examples that look alike."""
    has_probabilities = True
    """Whether a decision's confidence is a probability."""

    def __init__(
        self,
        pool: votesack.Pool,
        rows: Ints,
        counts: Floats | None,
        skill: Floats,
        predicted: Predicted | None,
    ) -> None:
        self.pool = pool
        self.is_informed = bool(predicted and predicted.components.size)
        self.rows = rows[: _MOST_ROWS_WITH_INPUTS if self.is_informed else _MOST_ROWS]
        self.counts: Floats = np.ones(len(self.rows)) if counts is None else counts[self.rows]
        self.skill = skill
        self.predicted = predicted.take(self.rows) if predicted else None
        self.components: Floats = (
            self.predicted.components if self.predicted else np.empty((len(self.rows), 0))
        )
        self.gains: Table = []
        """The metric's gains, as truths × decisions; empty if the likeliest label serves it."""
        self._firsts = list(pool.first_sample or range(len(pool)))
        self._ranks = np.argsort(np.lexsort((pool.name_rank, -skill[self._firsts]))).tolist()
        best = by_member(pool, self.best_first(range(len(pool))))[:_TEACHER_SIZE]
        self._teachers = [sample for samples in best for sample in samples][:_TEACHERS_SAMPLES]

    @abstractmethod
    def table(self, member: int) -> ScoreTable:
        """What the member's answers say, in the form that is served. All states share it."""

    @abstractmethod
    def decide(
        self, members: Sequence[int], rows: int, *, screening: bool
    ) -> tuple[SubsetVote | Pick, Standing]:
        """How these members decide together, and what they decide on the first `rows` examples."""

    @abstractmethod
    def rewards(self, decided: Standing) -> Floats:
        """What each of these decisions earns."""

    @abstractmethod
    def _recorded_rewards(self, member: int) -> Floats:
        """By example: what the member earned alone."""

    def best_first(self, members: Iterable[int]) -> list[int]:
        return sorted(members, key=self._ranks.__getitem__)

    def mean(self, values: Floats) -> float:
        counts = self.counts[: len(values)]
        return float(values @ counts / counts.sum())

    def standard_error(self, values: Floats) -> float:
        return math.sqrt(self.mean((values - self.mean(values)) ** 2) / self.counts[: len(values)].sum())

    @plugin.cached_method(_MEMBERS_CACHED)
    def evidence(self, member: int) -> Contribution:
        """The member's evidence as it is served.

        It is not the leave-one-out evidence that weights are fitted on. That is lower just at each example's
        truth, so a plan could read the truth from it.
        """
        return Contribution.of(self.table(member), self._answers(member).take(self.rows))

    def _answers(self, member: int) -> plugin.Answers:
        return self.pool.answers(member)

    def _heard(self, members: Sequence[int], rows: int) -> dict[str, Contribution]:
        return {self.pool.names[member]: self.evidence(member).take(slice(rows)) for member in members}

    @plugin.cached_method()
    def is_missing(self, member: int) -> NDArray[np.bool_]:
        return self.evidence(member).codes < 0

    @plugin.cached_method()
    def tickets(self, member: int) -> Floats:
        """Each example's lottery ticket, which is a hash of the member's answer."""
        assert self.pool.votes is not None
        codes, places = np.unique(self.evidence(member).codes, return_inverse=True)
        labels = self.pool.votes.labels
        return np.array([cached_ticket(labels[code] if code >= 0 else None) for code in codes])[places]

    def forecast_of(self, member: int) -> MemberForecast:
        assert self.predicted is not None
        return self.predicted.members[self.pool.names[member]]

    @plugin.cached_method()
    def component_precision(self, members: frozenset[int]) -> Floats:
        """The prior's precision for a gain's terms by component, where these members are in play.

        It is wide along their skills, and narrow elsewhere. One that is narrow all round loses 0.1 points.
        """
        skills = np.array([self.forecast_of(member).skill_by_component for member in sorted(members)])
        return np.linalg.inv(skills.T @ skills / _SKILL_RIDGE + np.eye(skills.shape[1]) / _OTHER_RIDGE)

    @plugin.cached_method()
    def unknown_costs(self, member: int) -> Floats32:
        """Each call's expected cost, less what is known of it."""
        return np.asarray(self.costs(member)[0] - self.known_costs(member), dtype=np.float32)

    @plugin.cached_method()
    def known_costs(self, member: int) -> Floats:
        """Each call's cost as the inputs predict it, which the served rule knows too. Without inputs, 0."""
        if self.predicted and self.is_informed:
            return self.predicted.cost(self.pool.names[member])
        return np.zeros(len(self.rows))

    @plugin.cached_method()
    def costs(self, member: int) -> Floats:
        """2 × examples: each call's expected cost, and its recorded bill. Both have the member's mean cost.

        A bill is not known before the call, and in a regression a heavy tail would pass for a pattern. But
        hard examples often do cost more, so the expected cost is the known one plus a line in the difficulty.
        """
        usual = self.pool.mean_cost[member]
        bills = self.pool.call_costs(member)
        if bills is None or not self.mean(bills := bills[self.rows]):
            return np.full((2, len(self.rows)), usual)
        known = self.known_costs(member)
        slope = self._slope_on_difficulty(bills - known)
        expected = np.maximum(known + self.mean(bills - known) + slope * self._difficulty, 0)
        return np.array([costs * usual / self.mean(costs) for costs in (expected, bills)])

    @cached_property
    def _difficulty(self) -> Floats:
        """By example: the share of the teacher's members that are wrong, centred."""
        wrong = np.mean([1 - self._recorded_rewards(member) for member in self._teachers], axis=0)
        return np.asarray(wrong - self.mean(wrong))

    def _slope_on_difficulty(self, costs: Floats) -> float:
        """The least squares slope, shrunk by its own noise as James and Stein do."""
        products = (costs - self.mean(costs)) * self._difficulty
        covariance = self.mean(products)
        noise = self.standard_error(products)
        if abs(covariance) <= noise:
            return 0.0
        return covariance * (1 - (noise / covariance) ** 2) / self.mean(self._difficulty**2)


def _with_teacher(believed: Floats, recorded: Floats) -> Floats:
    return np.asarray(_TEACHER_SHARE * believed + (1 - _TEACHER_SHARE) * recorded)


# Rows × labels bound the memory, at 12 MB for a member.
_MOST_CELLS = 1_500_000
# Rows × labels past which more rows no longer move a vote. Open labels need only the least rows.
_CELLS_FOR_A_VOTE, _LEAST_ROWS_FOR_A_VOTE = 60_000, 2000
# Keeps the logarithm of a probability finite.
_LEAST_PROBABILITY = 1e-6


class VotedExamples(Examples):
    """Examples with a truth. Each set of members has a weighted vote, and the teacher is one of those."""

    def __init__(
        self, pool: votesack.Pool, model: Model, goal: plugin.Goal, predicted: Predicted | None = None
    ) -> None:
        rows = model.records.rows[: _MOST_CELLS // max(len(model.labels), 1)]
        super().__init__(pool, rows, model.records.weights, pool.accuracy, predicted)
        self.labels = model.labels
        # Closed labels are too few to draw lots with.
        self.draws_lots = not model.labels
        self.truth = model.truth[self.rows]
        self._model = model
        self._by_likelihood = goal.metric.needs_probabilities
        size = _CELLS_FOR_A_VOTE // len(model.labels) if model.labels else 0
        self._sample = model.records.sample(max(size, _LEAST_ROWS_FOR_A_VOTE))

        teacher = self._fitted_vote(self._teachers)
        heard = self._heard(self._teachers, len(self.rows))
        # Slots × examples, where a slot is a possible truth: a label or, among open labels, an answer given.
        if self.labels:
            self._beliefs = teacher.many(heard, []).probabilities.T
        else:
            self._candidates, scores = teacher.tally(heard).candidates()
            self._beliefs = np.exp(scores - np.logaddexp.reduce(scores, axis=0, initial=teacher.bias[0]))
        if not goal.is_accuracy:
            gains = goal.metric.gains(self._beliefs.T, self.counts, model.labels)
            self.gains = [] if gains is None else (gains / (np.ptp(gains) or 1)).round(8).tolist()
        self._is_tilted = goal.has_threshold and bool(self.gains)

    @plugin.cached_method()
    def table(self, member: int) -> ScoreTable:
        return self._model.score_table(self._firsts[member])

    def decide(self, members: Sequence[int], rows: int, *, screening: bool) -> tuple[SubsetVote, Standing]:
        heard = self._heard(members, rows)
        if screening:
            groups = self._model.records.weight_groups(members)
            vote = self._vote(groups, start_weights(len(groups), bias=1))
        else:
            vote = self._fitted_vote(members)
            if self._model.per_label and not self.pool.is_repeat[list(members)].any():
                sample = self._model.records.sample(min(len(self._sample.rows), rows))
                on_sample = self._heard(members, len(sample.rows))
                corrections = _corrections(vote, on_sample, self._model.truth[sample.rows], sample.counts)
                vote = vote.model_copy(update={"corrections": corrections}) if corrections else vote
        return vote, vote.many(heard, self.gains)

    def rewards(self, decided: Standing) -> Floats:
        decisions = decided.decision
        first = np.s_[..., : len(decisions)]
        if not self.labels:
            believed = ((self._candidates[first] == decisions) * self._beliefs[first]).sum(axis=0)
            return _with_teacher(believed, decisions == self.truth[first])
        if self._by_likelihood:
            chances = decided.probabilities
            if self._is_tilted:
                chances = chances * np.diagonal(self.gains).astype(chances.dtype)
                chances /= chances.sum(axis=1, keepdims=True)
            logs = np.log(chances + _LEAST_PROBABILITY)
            return np.asarray(np.einsum("kr,rk->r", self._worth[:-1][first], logs))
        return np.asarray(self._worth[decisions, np.arange(len(decisions))])

    @cached_property
    def _worth(self) -> Floats:
        """Decisions × examples, with a last row for no decision. Without gains, each label's probability."""
        worth = _with_teacher(self._beliefs, self.truth == np.arange(len(self.labels))[:, np.newaxis])
        if not self.gains or (self._by_likelihood and not self._is_tilted):
            return np.vstack([worth, np.zeros(len(self.rows))])
        worth = np.transpose(self.gains) @ worth
        return np.vstack([worth, worth.min(axis=0)])

    def _fitted_vote(self, members: Sequence[int]) -> SubsetVote:
        groups = self._model.records.weight_groups(members)
        design = self._model.design(members, self._sample)
        design.features[1:] *= _sample_shares(groups)[:, np.newaxis, np.newaxis]
        weights = fit(design).weights
        return self._vote(groups, weights, label_shifts(design, weights) if self._model.per_label else 0)

    def _vote(self, groups: list[list[int]], weights: Floats, shifts: Floats | float = 0) -> SubsetVote:
        """`groups` has each member's samples, which share its weight."""
        shared = zip(groups, rounded(weights[1:] * _sample_shares(groups)), strict=True)
        by_name = {self.pool.names[sample]: weight for samples, weight in shared for sample in samples}
        bias, only_given = (
            weights[0] * self._model.bias + shifts,
            self._model.votes.are_keys and bool(self.labels),
        )
        return SubsetVote(weights=by_name, bias=rounded(bias), only_given=only_given)

    def _answers(self, member: int) -> plugin.Answers:
        return self._model.answers(member)

    def _recorded_rewards(self, member: int) -> Floats:
        return np.asarray(self.evidence(member).codes == self.truth)


def _sample_shares(groups: list[list[int]]) -> Floats:
    """What each of a member's n samples counts for. They share its mistakes, so together n^0.3."""
    return np.array([len(samples) ** -0.7 for samples in groups])


# In log odds, for a correction. Anything from 0.2 to 0.5 does about as well.
_SD = 0.3
# With more labels, each confusion is too rare to learn, and the terms grow with their square.
_MOST_LABELS = 12
# More steps no longer change the accuracy.
_STEPS = 3
# The Hessian is the expensive part, and is needed only roughly.
_HESSIAN_ROWS = 2000
# The Hessian leaves out how labels compete, so full steps would overshoot: twofold with two labels.
_DAMPING, _DAMPING_FOR_TWO = 0.7, 0.5
# The part of the Occam factor that the fit must gain. The vote has fitted part of the noise already, so the
# whole factor would reject corrections that do help on new examples.
_PART_OF_OCCAM = 0.35


def _corrections(
    vote: SubsetVote, heard: Mapping[str, Contribution], truth: Ints, counts: Floats32 | None
) -> dict[str, Correction]:
    """What one weight for each member cannot express: that related members confuse the same labels.

        score[k] += Σ_j correction[k, j] · feature[j],          correction ~ Normal(0, SD²)

    The features are each member's answer, one-hot, and that answer's strength. The result is empty unless a
    score test finds them needed. They are too many for `fit`, so each label has its own block of the Hessian.
    """
    labels = np.arange(len(vote.bias))[:, np.newaxis]
    is_one_bare_member = len(heard) == 1 and not any(member.strength.any() for member in heard.values())
    if len(labels) > _MOST_LABELS or is_one_bare_member:
        return {}
    # Features × examples; and then labels × examples.
    blocks = [block for member in heard.values() for block in (member.codes == labels, member.strength)]
    features = np.vstack(blocks, dtype=np.float32)
    scores = vote.tally(heard).scores.astype(np.float32)
    is_true = (truth == labels).astype(np.float32)
    counts = np.ones(len(truth), dtype=np.float32) if counts is None else counts
    probabilities = _softmax(scores)
    variances = probabilities * (1 - probabilities) * counts

    # Labels × features. The test sets what each term alone would gain against its Occam factor.
    descent = ((is_true - probabilities) * counts) @ features.T
    curvature = variances @ np.square(features).T
    if (descent**2 / (curvature + _SD**-2)).sum() <= _PART_OF_OCCAM * np.log1p(curvature * _SD**2).sum():
        return {}

    few = np.s_[:, :_HESSIAN_ROWS]
    hessians = np.array([(features[few] * of_label) @ features[few].T for of_label in variances[few]])
    hessians *= counts.sum() / counts[:_HESSIAN_ROWS].sum()
    damping = _DAMPING if len(labels) > 2 else _DAMPING_FOR_TWO
    inverses = np.linalg.inv(hessians / damping + np.eye(len(features)) / _SD**2).astype(np.float32)
    terms = np.einsum("kij,kj->ki", inverses, descent)
    for _ in range(_STEPS - 1):
        descent = ((is_true - _softmax(scores + terms @ features)) * counts) @ features.T - terms / _SD**2
        terms += np.einsum("kij,kj->ki", inverses, descent)
    return {
        name: Correction(by_answer=rounded(block[:-1]), by_strength=rounded(block[-1]))
        for name, block in zip(heard, np.split(terms.T.astype(float), len(heard)), strict=True)
    }


def _softmax(scores: Floats32) -> Floats32:
    odds = np.exp(scores - scores.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


# Far above the rounding that a change of unit brings, and far below any difference that matters.
_SCORE_DECIMALS = 6
# In examples, for a member that has hardly any known scores: how firmly it is held to the pool's mean.
_PSEUDO_COUNTS = 10.0
# A known score stands for at most so many. Beyond that, its noise does more harm than a flatter fit.
_MOST_WEIGHT = 10.0


class StandardScores:
    """A judge's scores in a unit of their own, so that the user's unit changes no decision.

    Two values become 0 and 1. Any others get the mean ½ and the standard deviation ½, like a fair coin's
    hits, for which the learners' constants were chosen.

    Attributes:
        known: Members × examples; NaN where the score is not known.
        counts: What each example counts for, in independent examples; None if each counts as one.
        means: By member. The more of its scores are unknown, the more it is shrunk to the pool's.
    """

    def __init__(self, pool: votesack.Pool) -> None:
        assert pool.scores is not None
        self.known = _standardised(pool.scores.values)
        is_known = ~np.isnan(self.known)
        self.lowest = float(self.known[is_known].min(initial=0))
        weights = np.ones(pool.examples) if pool.weights is None else pool.weights / pool.weights.mean()
        judged = is_known @ weights
        totals = np.nan_to_num(self.known) @ weights
        pseudo_counts = _PSEUDO_COUNTS * (1 - is_known.mean(axis=1))
        means = (totals + pseudo_counts * totals.sum() / (judged.sum() or 1)) / (judged + pseudo_counts)
        self.means: Floats = np.where(judged > 0, means, self.lowest).round(_SCORE_DECIMALS + 3)
        self._stands_for = pool.examples / np.maximum(judged, pool.examples / _MOST_WEIGHT)
        self.counts = effective_weights(pool, lambda: self.on(np.arange(pool.examples)).mean(axis=0))

    def of(self, members: Ints | int, rows: Ints) -> Floats:
        """The scores in these cells. A known one also stands for the unknown, which would flatten a fit."""
        deviations = np.nan_to_num(self.known[members, rows] - self.means[members])
        return np.asarray(self.means[members] + deviations * self._stands_for[members])

    def on(self, rows: Ints) -> Floats:
        """All members × those rows."""
        return self.of(np.arange(len(self.means))[:, np.newaxis], rows)

    def served(self, members: Ints) -> Floats:
        """Each example's score, given the member that is served there, or −1 for none."""
        return np.where(members < 0, self.lowest, self.of(members, np.arange(len(members))))


def _standardised(scores: Floats) -> Floats:
    known = scores[~np.isnan(scores)]
    if not known.size or known.min() == known.max():
        return scores * 0
    shares = (scores - known.min()) / np.ptp(known)
    known = shares[~np.isnan(scores)]
    centre, spread = (0.5, 0.5) if np.isin(known, (0, 1)).all() else (known.mean(), known.std())
    return np.asarray((0.5 + (shares - centre) / (2 * spread)).round(_SCORE_DECIMALS))


# More rows no longer move a pick.
_ROWS_FOR_A_PICK = 10_000
# A ridge is a score's variance, about 0.15, over its coefficient's prior variance: 0.5² on evidence, and
# 0.25² on a component.
_EVIDENCE_RIDGE, _COMPONENT_RIDGE = 0.6, 2.5
# Likewise, for 0.2² on agreeing with one member in particular.
_AGREEMENT_RIDGE = 4.0
# In standard errors: how clearly answers that agree must score better.
_TELLING = 4.0


class ScoredExamples(Examples):
    """Examples with scores. A pick predicts each answer's score from confidences and agreement."""

    def __init__(self, pool: votesack.Pool, scores: StandardScores, predicted: Predicted) -> None:
        assert pool.scores is not None
        super().__init__(pool, shuffled_rows(pool), scores.counts, scores.means.clip(0, 1), predicted)
        self.has_probabilities = pool.scores.are_marks
        self._scores = scores
        self.compares_answers = self.draws_lots = self._agreement_tells()

    def _agreement_tells(self) -> bool:
        """Whether the best members' answers score better where others among them agree."""
        if any(self.pool.answers(member).fingerprints is None for member in range(len(self.pool))):
            return False
        heard = [self.evidence(member) for member in self._teachers]
        products = np.zeros(len(self.rows))
        for member, same in zip(self._teachers, same_answers(heard), strict=True):
            if (given := ~self.is_missing(member)).any():
                support, scores = same.sum(axis=0), self._recorded_rewards(member)
                products += given * (support - support[given].mean()) * (scores - scores[given].mean())
        return self.mean(products) > _TELLING * self.standard_error(products) + 1e-9

    def tickets(self, member: int) -> Floats:
        return np.asarray(ticket_from(self.evidence(member).fingerprints))

    @plugin.cached_method()
    def table(self, member: int) -> ScoreTable:
        """By bin of the confidence: the mean score there, less the member's."""
        answers = self.pool.answers(member := self._firsts[member])
        is_judged = (answers.values >= 0) & ~np.isnan(self._scores.known[member])
        shares = np.nan_to_num(self._scores.known[member]).clip(0, 1)

        def score_of_shifts(shifts: Floats) -> Floats:
            usual = shares[is_judged].mean()
            odds = usual * np.exp(shifts)
            return np.asarray(odds / (odds + 1 - usual) - usual)

        curve = fit_confidence(answers, np.where(is_judged, 0, -1), 1, shares, self._scores.counts)
        return curve_table(curve, score_of_shifts)

    def decide(self, members: Sequence[int], rows: int, *, screening: bool) -> tuple[Pick, Standing]:
        heard = self._heard(members, rows)
        evidence = np.array([member.scores[0] for member in heard.values()])
        predictions = self._predictions(members, evidence, self._agreements([*heard.values()]))
        pick = Pick(predictions=dict(zip(heard, predictions, strict=True)))
        return pick, pick.many(heard, self.components[:rows])

    def rewards(self, decided: Standing) -> Floats:
        rewards = np.full(len(decided.decision), self._scores.lowest)
        for member in np.flatnonzero(np.bincount(decided.decision + 1)[1:]).tolist():
            np.copyto(rewards, self._worth(member)[: len(rewards)], where=decided.decision == member)
        return rewards

    @plugin.cached_method()
    def _worth(self, member: int) -> Floats:
        """By example: the reward for serving this member's answer."""
        teachers = dict.fromkeys([member, *self._teachers])
        heard = list(map(self.evidence, teachers))
        evidence, agreement = np.array([said.scores[0] for said in heard]), self._agreements(heard)
        predictions = self._predictions([member], evidence, agreement)
        (believed,) = predicted_scores(predictions, evidence, agreement, self.components)
        return _with_teacher(believed, self._recorded_rewards(member))

    def _agreements(self, heard: Sequence[Contribution]) -> Floats:
        """As `agreements`, but with no terms where there is nothing to compare."""
        if self.compares_answers and len(heard) > 1:
            return agreements(heard)
        return np.empty((len(heard), 0, len(heard[0].codes)))

    def _predictions(self, members: Sequence[int], evidence: Floats, agreement: Floats) -> list[Prediction]:
        """For each member, a ridge regression of what the forecast left of its score.

        These members come first in `evidence`, which is members × examples, and in their `agreements`.
        """
        rows = min(evidence.shape[1], _ROWS_FOR_A_PICK)
        components = self.components[:rows].T.astype(np.float32, order="C")
        own, agrees = evidence[: len(members), np.newaxis, :rows], agreement[: len(members), :, :rows]
        # Each has a row for each of its terms, perhaps by member. They are in the order of `Prediction`.
        blocks: list[NDArray[Any]] = [
            np.ones((1, 1)),
            evidence[:, :rows],
            components,
            components * own.astype(np.float32),
            agrees,
        ]
        blocks.append(components * agrees[:, :1].astype(np.float32) if agrees.size else agrees)
        ends = list(accumulate(block.shape[-2] for block in blocks))
        parts = list(starmap(slice, pairwise([0, *ends])))
        # Members × terms × examples, with the target as a last term.
        table = np.empty((len(members), ends[-1] + 1, rows), dtype=np.float32)
        for part, block in zip(parts, blocks, strict=True):
            table[:, part] = block
        table[:, -1] = [self._residuals(member)[:rows] for member in members]
        table *= np.array([self._root_counts(member)[np.newaxis, :rows] for member in members])
        products = (table @ table.transpose(0, 2, 1)).astype(float)

        ridges = np.full((len(members), ends[-1]), _COMPONENT_RIDGE)
        ridges[:, 0] = 1
        ridges[:, parts[1]] = _EVIDENCE_RIDGE
        ridges[:, parts[3]] = _COMPONENT_RIDGE * own.var(axis=2) + 1e-3
        ridges[:, parts[4]] = _AGREEMENT_RIDGE
        ridges[:, parts[4]][:, :2] = _EVIDENCE_RIDGE
        precisions = products[:, :-1, :-1] + ridges[:, np.newaxis] * np.eye(ends[-1])
        fitted = np.linalg.solve(precisions, products[:, :-1, -1:])[:, :, 0]
        forecasts = [self.forecast_of(member) for member in members]
        fitted[:, 0] += [forecast.skill for forecast in forecasts]
        fitted[:, parts[2]] += [forecast.skill_by_component for forecast in forecasts]
        fields = list(zip(Prediction.model_fields, [0, *parts[1:]], strict=True))
        return [Prediction(**{field: terms[part] for field, part in fields}) for terms in rounded(fitted)]

    @plugin.cached_method()
    def _residuals(self, member: int) -> Floats:
        assert self.predicted is not None
        return self._recorded_rewards(member) - self.predicted.skill(self.pool.names[member])

    @plugin.cached_method()
    def _root_counts(self, member: int) -> Floats32:
        """The square root of what each example counts for, or 0 where the member gave no answer."""
        return np.asarray(np.sqrt(self.counts) * ~self.is_missing(member), dtype=np.float32)

    @plugin.cached_method()
    def _recorded_rewards(self, member: int) -> Floats:
        return self._scores.of(member, self.rows)
