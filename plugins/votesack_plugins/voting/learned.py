"""What the scorers of votes and of cascades share: judging a learned rule as it is served."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.forecasts.fit import InformedPool, informed_pool
from votesack_plugins.objectives.independent import measured_on
from votesack_plugins.shortcuts import memoised
from votesack_plugins.voting.evidence import Model, model_for
from votesack_plugins.voting.soft import Soft
from votesack_plugins.voting.softmax import Records
from votesack_plugins.voting.weights import learned_rule

# MERGED The error that a subset would have if its members erred independently.
#
#     error ≤ Π_m factor[m],      factor[m] = Σ_vote √( P(vote | truth) · P(vote | another truth) )
#
# This is Bhattacharyya's bound, for members that have one accuracy each. With few examples, some subset always
# fits them by luck: the winner's curse. The independent model estimates least, so it is the safest guide there.
# It enters the score as a fixed number of pseudo-examples, and so fades as the search's sample grows.

# The answers that the pseudo-examples give the mean member. Without them, the held-out benchmark
# loses a quarter of a point, nearly all on its smallest pool.
_PSEUDO_ANSWERS = 40
# Wrong answers gather on a few labels. Taking them as spread over more than this would overrate weak members.
_MOST_CLASSES = 10
# Enough to see which labels a member likes to give.
_ROWS_FOR_HABITS = 3000


def pseudo_examples(records: Records) -> float:
    """More of them where the table is sparse, since each example then says little about any one member."""
    return _PSEUDO_ANSWERS * records.examples / max(1.0, float(records.answered.mean()))


def error_factors(votes: plugin.Votes, records: Records, accuracy: Floats) -> Floats:
    """By member: from 0 for a flawless one to 1 for a useless one."""
    label_shares = np.bincount(votes.truth, records.weights, len(votes.labels)) / records.examples
    classes = int(np.clip(np.count_nonzero(label_shares), 2, _MOST_CLASSES))
    # Of two labels, a member that is always wrong tells as much as one that is always right.
    kappa = _kappa(votes, records, accuracy, label_shares).clip(-1 if classes == 2 else 0, 1)
    right = (1 + kappa * (classes - 1)) / classes
    each_wrong = (1 - right) / (classes - 1)
    when_answering = 2 * np.sqrt(right * each_wrong) + (classes - 2) * each_wrong
    return np.asarray(1 - records.answered / records.examples * (1 - when_answering))


def _kappa(votes: plugin.Votes, records: Records, accuracy: Floats, label_shares: Floats) -> Floats:
    """Cohen's: accuracy beyond chance, so that always naming the commonest label earns nothing."""
    rows = records.rows[:_ROWS_FOR_HABITS]
    counts = np.ones(len(rows)) if records.weights is None else records.weights[rows]
    # The last is for an abstention.
    chance_of_label = np.append(label_shares, 0)
    chance = [
        chance_of_label.take(answers) @ counts / (counts @ (answers >= 0) or 1)
        for answers in votes.codes.take(rows, axis=1)
    ]
    by_chance = records.answered * chance
    # The 1 is a pseudo-count, for a member with no answers.
    return np.asarray((accuracy * records.answered - by_chance) / (records.answered - by_chance + 1))


# MERGED Guards a member that is far ahead on few examples.
#
# Among many weak members, some always happen to mend a few of its mistakes. So it stands alone if its helpers
# are weak beside it, and the examples do not prove them of use all the same. A member's strength is −log of its
# factor in `_independence`. The helpers were picked for looking good, so their accuracies are shrunk first.

FEW_EXAMPLES = 300
"""A heuristic: from here on, an accuracy is known to about 2.5 points, and the score tells luck from help."""
# Helpers are weak while together they have less than this part of the leader's strength. At 1, real helpers
# are lost too often; at 0, the leader of the few-rows benchmark loses 1.5 points to lucky ones.
_WEAK = 0.85
# In standard errors. The helpers are the best of many subsets, so the usual 2 would be too easy.
_PROVEN = 3.0
# Rounds of expectation–maximisation, and the pseudo-count of members that keeps the fitted prior wide.
_ROUNDS, _PSEUDO_MEMBERS = 30, 0.5
_ACCURACIES = np.linspace(0.005, 0.995, 100)


def are_weak(votes: plugin.Votes, records: Records, helpers: Sequence[int], leader: int) -> bool:
    accuracy = _posterior_accuracy(records.right, records.answered)
    # One member that stands out would set its own prior.
    accuracy[leader] = records.accuracy[leader]
    strength = -np.log(error_factors(votes, records, accuracy))
    return bool(strength[list(helpers)].sum() < _WEAK * strength[leader])


def is_proven_better(ensemble_right: NDArray[np.bool_], leader_right: NDArray[np.bool_]) -> bool:
    """McNemar's test. It saves a helper that is seldom right but tells much, as with mixed-up labels."""
    lead = ensemble_right.sum() - leader_right.sum()
    return bool(lead > _PROVEN * math.sqrt(np.count_nonzero(ensemble_right != leader_right)))


def _posterior_accuracy(right: Floats, answered: Floats) -> Floats:
    """Nonparametric empirical Bayes: each member's mean under a prior that is fitted to the whole pool.

    Unlike a beta prior, it shrinks the lucky toward the many that are like them, and not toward the leader.
    """
    # Members × accuracies.
    logs = np.outer(right, np.log(_ACCURACIES)) + np.outer(answered - right, np.log1p(-_ACCURACIES))
    likelihood = np.exp(logs - logs.max(axis=1, keepdims=True))
    prior = np.ones(len(_ACCURACIES))
    for _ in range(_ROUNDS):
        posterior = likelihood * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = posterior.sum(axis=0) + _PSEUDO_MEMBERS / len(_ACCURACIES)
    return np.asarray(posterior @ _ACCURACIES)


# Bounds the memory of a frontier.
_RULES_CACHED = 256
# The matrix products are small, and on a busy machine their threads mostly wait for each other.
one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")


class Served(NamedTuple):
    """A rule, and how it does on the pool's examples."""

    rule: plugin.Rule
    accuracy: float
    value: float


class Lessons(NamedTuple):
    """What the answers say about the truth, given what the inputs foretell."""

    model: Model
    informed: InformedPool | None
    """None without inputs, or if they tell nothing."""
    notes: list[str]


def lessons_from(
    objective: plugin.Objective, pool: votesack.Pool, goal: plugin.Goal, *, per_label: bool
) -> Lessons:
    with one_thread():
        found = informed_pool(pool, with_costs=goal.cascade) if pool.inputs else None
    useful = found if found and found.fitted.forecast.inputs else None
    model = model_for(useful.pool if useful else pool, goal, per_label=per_label)
    if not model.labels and not goal.is_accuracy:
        raise objective.decline(f'`metric="{goal.metric.kind}"` needs a closed set of 2 to 256 labels')
    return Lessons(model, useful, found.fitted.notes if found else [])


class LearnedScorer(plugin.Scorer):
    """Its rule is the weighted vote, unless a subclass overrides `_learned`."""

    basis = "measured"
    metric: plugin.Metric

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, lessons: Lessons) -> None:
        super().__init__(pool)
        self.note = " ".join([measured_on(pool), *lessons.notes])
        self.metric = goal.metric
        self._by_accuracy = goal.is_accuracy
        self._model = lessons.model
        self._informed = lessons.informed
        self._bare_members: dict[int, Served] = {}
        self._forget_rules()

    def _forget_rules(self) -> None:
        self._rule = memoised(self._learned, _RULES_CACHED)
        self._served = memoised(self._serve, _RULES_CACHED)

    def prefers_single(self, best: Members, single: Members) -> bool:
        """The score can prefer members that make the vote surer of itself, but no more often right.

        So the best member is served alone if, on the given examples:
        1. they are few, and the ensemble's lead may be the winner's curse; or
        2. it decides better than the ensemble; or
        3. it decides as well for no more, and they are not few. A few may hold no mistake to mend.
        """
        (leader,) = map(int, single)
        has_few_examples = self._model.records.examples < FEW_EXAMPLES
        if has_few_examples and self._leads_by_luck(best, leader):
            return True
        ours = self.metric.loss(self.value(best))
        theirs = self.metric.loss(self._lone_value(leader))
        if not math.isclose(ours, theirs, abs_tol=1e-12):
            return ours > theirs
        return not has_few_examples and self.pool.cost[leader] <= math.fsum(self.pool.cost[list(best)])

    def _lone_value(self, member: int) -> float:
        """Of its `lone_rule`."""
        if self._by_accuracy:
            return float(self.pool.accuracy[member])
        return self.value([member]) if self.metric.needs_probabilities else self._bare(member).value

    def _leads_by_luck(self, members: Members, leader: int) -> bool:
        """This goes by the labels' accuracy, so it cannot judge other metrics, or soft outputs."""
        model = self._model
        if not self._by_accuracy or any(map(model.soft_outputs, members)):
            return False
        if not are_weak(
            model.votes, model.records, [member for member in members if member != leader], leader
        ):
            return False
        right = votesack.Ensemble.of(self.pool, members, self.rule(members)).right_on(self.pool)
        return not is_proven_better(right, model.votes.codes[leader] == model.votes.truth)

    def accuracy(self, members: Members) -> float:
        return self._served(ascending(members)).accuracy

    def value(self, members: Members) -> float:
        return self._served(ascending(members)).value

    def rule(self, members: Members) -> plugin.Rule:
        subset = ascending(members)
        return self._served(subset).rule if len(subset) == 1 else self._rule(subset)

    def lone_rule(self, member: int) -> plugin.Rule:
        """A bare label has no probabilities, so for a metric on those the member is calibrated."""
        return self.rule([member]) if self.metric.needs_probabilities else plugin.Vote()

    def lone_errors(self, members: Ints) -> Floats | None:
        if self.metric.needs_probabilities:
            return None
        if self._by_accuracy or self.pool.quorum > 1:
            return super().lone_errors(members)
        return np.array([self.metric.loss(self._bare(member).value) for member in members.tolist()])

    def _learned(self, members: tuple[int, ...]) -> plugin.Rule:
        names = [self.pool.names[member] for member in members]
        with one_thread():
            rule = learned_rule(self._model, members, names, None if self._by_accuracy else self.metric)
        return self._informed.rule(rule) if self._informed and isinstance(rule, Soft) else rule

    def _serve(self, members: tuple[int, ...]) -> Served:
        """The learned rule; but a lone member is left as it is, unless that rule improves on it."""
        learned = self._judged(members, self._rule(members))
        if len(members) > 1 or self.metric.needs_probabilities:
            return learned
        bare = self._bare(members[0])
        if math.isclose(learned.value, bare.value):
            # A rule that reads confidences still knows better when it is unsure.
            return learned if self._model.soft_outputs(members[0]) else bare
        return min(learned, bare, key=lambda served: self.metric.loss(served.value))

    def _bare(self, member: int) -> Served:
        if member not in self._bare_members:
            self._bare_members[member] = self._judged([member], plugin.Vote())
        return self._bare_members[member]

    def _judged(self, members: Sequence[int], rule: plugin.Rule) -> Served:
        outcomes = votesack.Ensemble.of(self.pool, members, rule).outcomes(self.pool, self.metric)
        return Served(rule, outcomes.mean(outcomes.decisions == outcomes.truth), self.metric.value(outcomes))


def ascending(members: Members) -> tuple[int, ...]:
    return tuple(sorted(map(int, members)))
