"""A false `optimal` is the worst fault there can be, so every proof is compared with brute force."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack
from votesack import testing
from votesack_plugins.selectors import branch_and_bound

EXACT = ("exhaustive", "branch-and-bound", "auto")
PROVIDERS = [
    *({"kind": "majority", "ties": ties} for ties in ("lose", "split", "win")),
    *({"kind": "closed-form", "classes": classes} for classes in (3, 10)),
]
SIZES = st.none() | st.integers(1, 5)


class Arbitrary(votesack.plugin.Provider):
    """Any monotone table at all, flat stretches included."""

    kind: str = "arbitrary"
    seed: int

    def table(self, n):
        return np.sort(np.random.default_rng([self.seed, n]).uniform(-0.5, 1.5, n + 1).clip(0, 1))


def counted_error(pool, provider):
    tables = votesack.plugin.Provider.of(provider).bind(None)
    return lambda subset: twins.error_by_enumeration(
        [pool["accuracy"][i] for i in subset], tables.miss(len(subset))
    )


def assert_proves(result, names, error):
    assert (sorted(result.members), result.status) == (names, "optimal")
    assert math.isclose(result.error, error, rel_tol=1e-11)
    assert result.error_bound == result.error


@given(st.data(), testing.pools(), st.sampled_from(PROVIDERS), SIZES)
def test_exact_selectors_match_brute_force_from_accuracies(data, pool, provider, size):
    budget = data.draw(testing.budgets(pool))
    expected = twins.brute_force(pool, budget, counted_error(pool, provider), size)
    objective = {"kind": "multiclass", "provider": provider}
    for selector in EXACT:
        result = votesack.select(pool, budget, objective=objective, selector=selector, max_members=size)
        assert_proves(result, *expected)


@given(st.data(), testing.pools(), st.sampled_from(["split", "lose"]), SIZES)
def test_exact_selectors_match_brute_force_on_votes(data, pool, ties, size):
    budget, votes = data.draw(testing.budgets(pool)), data.draw(testing.votes(pool["name"]))
    expected = twins.brute_force(
        pool,
        budget,
        lambda subset: twins.plurality_error(votes, [pool["name"][i] for i in subset], ties),
        size,
    )
    objective = {"kind": "measured", "ties": ties}
    for selector in EXACT:
        result = votesack.select(
            pool, budget, votes=votes, objective=objective, selector=selector, max_members=size
        )
        assert_proves(result, *expected)


def random_pool(rng, size):
    """Cost tracks accuracy, more or less closely, which is what makes a proof hard."""
    accuracy = rng.uniform(rng.choice([0.1, 0.5, 0.7]), rng.choice([0.75, 0.99]), size).round(
        rng.choice([2, 4])
    )
    cost = np.exp(rng.uniform(0, 5) * accuracy + rng.choice([0, 0.02, 0.5]) * rng.normal(size=size)).round(2)
    pool = {"name": [f"m{i}" for i in rng.permutation(size)], "accuracy": accuracy, "cost": cost}
    pool["memory"] = rng.integers(0, 9, size)
    budget = {
        "cost": cost.sum() * rng.uniform(0.15, 0.6),
        "memory": pool["memory"].sum() * rng.uniform(0.3, 1),
    }
    return pool, budget if rng.random() < 0.5 else budget["cost"]


@given(st.integers(0, 2**32), st.sampled_from([*PROVIDERS, None]))
def test_pruning_loses_nothing_on_larger_pools(seed, provider):
    pool, budget = random_pool(np.random.default_rng(seed), 13)
    options = {"objective": {"kind": "multiclass", "provider": provider or Arbitrary(seed=seed)}}
    everything = votesack.select(pool, budget, selector="exhaustive", **options)
    pruned = votesack.select(pool, budget, selector="branch-and-bound", **options)
    assert (pruned.status, pruned.cost) == ("optimal", pytest.approx(everything.cost))
    assert math.isclose(pruned.error, everything.error, rel_tol=1e-11)


@given(st.integers(0, 2**32), st.sampled_from(["split", "lose"]))
def test_pruning_loses_nothing_on_many_blocks_of_votes(seed, ties):
    rng = np.random.default_rng(seed)
    pool, budget = random_pool(rng, 11)
    examples, labels = rng.choice([40, 1400]), rng.choice([1, 2, 6])
    right = rng.random((11, examples)) < np.c_[pool["accuracy"]] + rng.normal(0, 0.3, examples)
    answers = np.where(right, 0, rng.integers(0, labels + 1, right.shape) + 1.0)
    answers[answers > labels] = np.nan
    both = votesack.read_pool(
        pool, {"truth": [0] * examples, **dict(zip(pool["name"], answers, strict=True))}
    )
    objective = {"kind": "measured", "ties": ties}
    everything = votesack.select(both, budget, objective=objective, selector="exhaustive")
    pruned = votesack.select(both, budget, objective=objective, selector="branch-and-bound")
    assert_proves(pruned, sorted(everything.members), everything.error)


@given(st.data(), st.lists(st.floats(0.001, 1), min_size=1, max_size=7))
def test_equal_members_at_the_shifted_mean_are_never_worse(data, wrong):
    seats = len(wrong)
    tail = 1 - data.draw(testing.tables(seats))
    shift = branch_and_bound.safe_shift(-np.diff(tail), seats, min(wrong), np.empty(seats + 1))
    bound = branch_and_bound.error_of_equals(tail, seats, np.log(np.array(wrong) + shift).sum(), shift)
    assert bound <= twins.error_by_enumeration([1 - chance for chance in wrong], tail) * (1 + 1e-12) + 1e-18


@given(st.data(), testing.pools(min_size=2))
def test_the_knapsack_dual_bounds_every_affordable_choice(data, pool):
    logs, costs = np.sort(pool["accuracy"]), np.array(pool["cost"])
    seats = data.draw(st.integers(1, len(logs)))
    room = np.sort(costs)[:seats].sum() + data.draw(st.floats(1e-6, 5))
    rises, scratch = np.empty((2, len(logs)))
    bound, _ = branch_and_bound.least_log_sum(logs, costs, len(logs), seats, room, rises, scratch)
    for subset in twins.affordable_subsets(pool, room / (1 + 1e-9)):
        if len(subset) == seats:
            assert logs[list(subset)].sum() >= bound + rises[list(subset)].max() - 1e-12


@given(st.data(), testing.pools())
def test_more_budget_never_hurts(data, pool):
    budget = data.draw(testing.budgets(pool))
    larger = {column: limit + data.draw(st.floats(0, 5)) for column, limit in budget.items()}
    assert votesack.select(pool, larger).error <= votesack.select(pool, budget).error * (1 + 1e-12)


@given(st.data(), testing.pools(), st.sampled_from(["binary", "measured"]))
def test_order_and_spelling_never_matter(data, pool, objective):
    budget, votes = data.draw(testing.budgets(pool)), data.draw(testing.votes(pool["name"]))
    members = data.draw(st.permutations(range(len(pool["name"]))))
    rows = data.draw(st.permutations(range(len(votes["truth"]))))
    respelt = dict(zip([f"c{i}" for i in range(5)], data.draw(st.permutations("vwxyz")), strict=True))
    other_pool = {column: [pool[column][i] for i in members] for column in reversed(pool)}
    other_votes = {name: [respelt.get(votes[name][row]) for row in rows] for name in reversed(votes)}
    first = votesack.select(pool, budget, votes=votes, objective=objective)
    second = votesack.select(other_pool, budget, votes=other_votes, objective=objective)
    assert_proves(second, sorted(first.members), first.error)


def test_an_error_that_underflows_is_not_called_optimal():
    result = votesack.select({"name": range(400), "accuracy": [0.999] * 400}, 400, objective="binary")
    assert (result.status, result.stop_reason, result.error_bound) == ("feasible", "unprovable", 0)
    assert 0 < result.error < 1e-280


def test_a_perfect_member_is_proved_among_many_free_ones():
    pool = {"name": range(60), "accuracy": [1] + [0.9] * 59, "cost": [1] + [0] * 59}
    assert_proves(votesack.select(pool, 1), ["0"], 0)
