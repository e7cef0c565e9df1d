"""What the scorers of votes and of cascades share: judging a learned rule as it is served."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._model import Model, model_for
from votesack_plugins.evidence._rules import learned_rule
from votesack_plugins.forecasts._informed import InformedPool, informed_pool
from votesack_plugins.objectives._notes import measured_on
from votesack_plugins.objectives._winners_curse import FEW_EXAMPLES, are_weak, is_proven_better
from votesack_plugins.rules.soft import Soft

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
