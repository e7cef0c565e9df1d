"""`stepwise` beside a search of every subset."""

import numpy as np
import pytest

import votesack
from pools import as_open, chosen, sure_votes
from votesack import plugin


def gap_to_exhaustive(seed, form):
    rng = np.random.default_rng(seed)
    skills = rng.uniform(0.7, 1.7, 9)
    costs = np.exp(2 * skills + rng.normal(0, 0.4, 9)).round(1).tolist()
    votes = form(sure_votes(400, skills, 4, seed, shared=0.3, detail=None))
    found, best = (
        chosen(votes, 0.35 * sum(costs), costs, selector=selector).surrogate.value
        for selector in ("stepwise", "exhaustive")
    )
    return found / best - 1


@pytest.mark.parametrize("form", [lambda votes: votes, as_open], ids=["closed", "open"])
def test_it_nearly_always_finds_the_best_weighted_vote(form):
    gaps = np.array([gap_to_exhaustive(seed, form) for seed in range(20)])
    assert gaps.min() >= 0
    assert np.count_nonzero(gaps) <= 2
    assert gaps.max() < 0.05


class Knapsack(plugin.Objective):
    """The error falls by each member's `value`."""

    kind: str = "knapsack"

    def bind(self, pool):
        return KnapsackScorer(pool)


class KnapsackScorer(plugin.Scorer):
    def error(self, members):
        return 1 - self.pool.costs("value")[list(members)].sum() / 1000


@pytest.mark.parametrize(
    ("costs", "values", "budget", "best"),
    [
        ([10, *[2] * 5], [30, *[10] * 5], 10, "bcdef"),
        ([5, 5, 1], [50, 49, 30], 10, "ab"),
        ([6, 4, 2, 2], [90, 50, 27, 26], 10, "acd"),
        ([6, 1, 1, 5, 5], [66, 30, 5, 60, 59], 11, "bde"),
        ([8, 2, 2, 6, 6], [100, 36, 35, 75, 74], 14, "bde"),
    ],
    ids=["by gain for cost", "by gain", "one for two", "one for one, refilled", "two for one"],
)
def test_each_kind_of_step_solves_a_knapsack_that_needs_it(costs, values, budget, best):
    members = {"name": list("abcdef"[: len(costs)]), "cost": costs, "value": values}
    for selector in ("exhaustive", "stepwise"):
        assert (
            "".join(votesack.select(members, budget, objective=Knapsack(), selector=selector).members) == best
        )


@pytest.mark.parametrize("form", [lambda votes: votes, as_open], ids=["closed", "open"])
@pytest.mark.parametrize("seed", range(4))
def test_of_two_copies_the_cheaper_is_chosen(form, seed):
    votes = form(sure_votes(600, np.linspace(1.0, 1.5, 8), seed=seed, shared=0.3, detail=None))
    votes = votes.assign(m8=votes["m6"], m9=votes["m5"])
    for copies, costly in (([5, 5, 1, 1, 1], {"m5", "m6"}), ([1, 1, 1, 5, 5], {"m8", "m9"})):
        assert not costly & set(
            chosen(votes, costs=[1] * 5 + copies, max_members=4, selector="stepwise").members
        )
