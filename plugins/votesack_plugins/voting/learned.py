"""A weighted vote that is learned from a pool, judged as it is served. Cascades build on it too.

With few examples, some subset always fits them by luck: the winner's curse. Two guards against that rest on
the error that a subset would have if its members erred independently, since that model estimates least:

    error ≤ Π_m factor[m],      factor[m] = Σ_vote √( P(vote | truth) · P(vote | another truth) )

This is Bhattacharyya's bound. It enters a vote's score as a fixed number of pseudo-examples, which fade as
the sample grows. And a member that is far ahead stands alone if its helpers are weak by that measure.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.forecasts.fit import informed_pool
from votesack_plugins.voting.member_models import Records
from votesack_plugins.voting.tally import Soft
from votesack_plugins.voting.vote_models import model_for

# The answers that the pseudo-examples give the mean member. Without them, the held-out benchmark
# loses a quarter of a point, nearly all on its smallest pool.
_PSEUDO_ANSWERS = 40
# Wrong answers gather on a few labels. Taking them as spread over more than this would overrate weak members.
_MOST_CLASSES = 10
# Enough to see which labels a member likes to give.
_ROWS_FOR_HABITS = 3000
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
# Bounds the memory of a frontier.
_RULES_CACHED = 256
_BLAS_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers

# Once glibc has freed so large a block, it keeps smaller ones for reuse. Until then it returns each array of
# a few hundred kilobytes to the system, and the page faults take a sixth of a fit's time.
np.empty(30_000_000, dtype=np.uint8)


@contextmanager
def one_thread() -> Iterator[None]:
    """The matrix products are small, and on a busy machine their threads mostly wait for each other.

    A search enters this hundreds of times, and threadpoolctl's own `limit` takes ten times as long.
    """
    threads = {library: count for library in _BLAS_LIBRARIES if (count := library.get_num_threads()) != 1}
    for library in threads:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, count in threads.items():
            library.set_num_threads(count)


class JudgedRule(NamedTuple):
    """A rule, and how it does on the pool's examples."""

    rule: plugin.Rule
    accuracy: float
    value: float


class LearnedVotes:
    """What the members' answers say about the truth, and the vote that follows for any of them.

    Attributes:
        model: The evidence in each member's answers.
        informed: What the inputs predict; None without inputs, or if they tell nothing.
        vote: For members in ascending order, their vote with its figures.
    """

    def __init__(
        self,
        decline: Callable[[str], Exception],
        pool: votesack.Pool,
        goal: plugin.Goal,
        *,
        per_label: bool,
    ) -> None:
        with one_thread():
            found = informed_pool(pool, with_costs=goal.cascade) if pool.inputs else None
        self.informed = found if found and found.fitted.forecast.inputs else None
        self.model = model_for(self.informed.pool if self.informed else pool, goal, per_label=per_label)
        if not self.model.labels and not goal.is_accuracy:
            raise decline(f'`metric="{goal.metric.kind}"` needs a closed set of 2 to 256 labels')
        self.note = " ".join([plugin.measured_on(pool), *(found.fitted.notes if found else ())])
        self._pool = pool
        self._metric = goal.metric
        self._by_accuracy = goal.is_accuracy
        self._has_threshold = goal.has_threshold
        self._bare = plugin.memoised(self._judge_bare)
        self.vote = plugin.memoised(self._vote, _RULES_CACHED)

    def judged(self, members: Members, rule: plugin.Rule) -> JudgedRule:
        outcomes = votesack.Ensemble.of(self._pool, members, rule).outcomes(self._pool, self._metric)
        accuracy = outcomes.mean(outcomes.decisions == outcomes.truth)
        return JudgedRule(rule, accuracy, self._metric.value(outcomes))

    def lone_rule(self, member: int) -> plugin.Rule:
        """The member as it is. A bare label has no probabilities, so a metric on those calibrates it."""
        return self.vote((member,)).rule if self._metric.needs_probabilities else plugin.Vote()

    def lone_losses(self, members: Ints) -> Floats | None:
        """The members' losses as they are; None for a metric on probabilities, which needs a fit for each."""
        if self._metric.needs_probabilities:
            return None
        if self._by_accuracy or self._pool.quorum > 1:
            return 1 - self._pool.accuracy[members]
        return np.array([self._metric.loss(self._bare(member).value) for member in members.tolist()])

    def prefers_single(self, members: Members, ensemble: JudgedRule, leader: int) -> bool:
        """Whether to serve the best member alone, although a search preferred these members.

        A search can prefer members that make the vote surer of itself, but no more often right. So the
        leader wins if, on the given examples:

        1. they are few, and the ensemble's lead may be the winner's curse; or
        2. it decides better than the ensemble; or
        3. it decides as well for no more, and they are not few. A few may hold no mistake to mend.
        """
        has_few_examples = self.model.records.examples < FEW_EXAMPLES
        if has_few_examples and self._leads_by_luck(members, ensemble.rule, leader):
            return True
        ours = self._metric.loss(ensemble.value)
        theirs = self._metric.loss(self._lone_value(leader))
        if not math.isclose(ours, theirs, abs_tol=1e-12):
            return ours > theirs
        return not has_few_examples and self._pool.cost[leader] <= math.fsum(self._pool.cost[list(members)])

    def _lone_value(self, member: int) -> float:
        if self._by_accuracy:
            return float(self._pool.accuracy[member])
        return (self.vote((member,)) if self._metric.needs_probabilities else self._bare(member)).value

    def _leads_by_luck(self, members: Members, rule: plugin.Rule, leader: int) -> bool:
        """Whether the leader's helpers are weak, and not proven of use all the same.

        This goes by the labels' accuracy, so it cannot judge other metrics, or soft outputs.
        """
        model = self.model
        if not self._by_accuracy or any(map(model.soft_outputs, members)):
            return False
        if not are_weak(
            model.votes, model.records, [member for member in members if member != leader], leader
        ):
            return False
        right = votesack.Ensemble.of(self._pool, members, rule).right_on(self._pool)
        return not is_proven_better(right, model.votes.codes[leader] == model.votes.truth)

    def _vote(self, members: tuple[int, ...]) -> JudgedRule:
        """The learned vote; but a lone member is left as it is, unless that vote improves on it."""
        names = [self._pool.names[member] for member in members]
        with one_thread():
            rule = self.model.rule(members, names, None if self._by_accuracy else self._metric)
        if self._has_threshold and isinstance(rule, Soft):
            # With any gains, a vote asks everyone.
            rule = rule.model_copy(update={"gains": np.eye(len(rule.labels)).tolist()})
        if self.informed and isinstance(rule, Soft):
            rule = self.informed.rule(rule)
        learned = self.judged(members, rule)
        if len(members) > 1 or self._metric.needs_probabilities:
            return learned
        bare = self._bare(members[0])
        if math.isclose(learned.value, bare.value):
            # A rule that reads confidences still knows better when it is unsure.
            return learned if self.model.soft_outputs(members[0]) else bare
        return min(learned, bare, key=lambda judged: self._metric.loss(judged.value))

    def _judge_bare(self, member: int) -> JudgedRule:
        return self.judged([member], plugin.Vote())


def pseudo_examples(records: Records) -> float:
    """The weight of the independent model: more in a sparse table, whose examples say little of a member."""
    return _PSEUDO_ANSWERS * records.examples / max(1.0, float(records.answered.mean()))


def error_factors(votes: plugin.Votes, records: Records, accuracy: Floats) -> Floats:
    """Each member's factor in the bound: from 0 for a flawless one to 1 for a useless one."""
    label_shares = np.bincount(votes.truth, records.weights, len(votes.labels)) / records.examples
    classes = int(np.clip(np.count_nonzero(label_shares), 2, _MOST_CLASSES))
    # Of two labels, a member that is always wrong tells as much as one that is always right.
    kappa = _kappa(votes, records, accuracy, label_shares).clip(-1 if classes == 2 else 0, 1)
    right = (1 + kappa * (classes - 1)) / classes
    each_wrong = (1 - right) / (classes - 1)
    when_answering = 2 * np.sqrt(right * each_wrong) + (classes - 2) * each_wrong
    return np.asarray(1 - records.answered / records.examples * (1 - when_answering))


def _kappa(votes: plugin.Votes, records: Records, accuracy: Floats, label_shares: Floats) -> Floats:
    """Cohen's kappa: accuracy beyond chance, so that always naming the commonest label earns nothing."""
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


def are_weak(votes: plugin.Votes, records: Records, helpers: Sequence[int], leader: int) -> bool:
    """A member's strength is −log of its factor. Helpers were picked as looking good, so theirs is shrunk."""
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
