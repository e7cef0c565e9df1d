"""What every selector must do, and how the simple ones choose."""

import math
import os
import signal
from typing import ClassVar

import numpy as np
import pytest

import votesack

SELECTORS = [
    entry.kind
    for entry in votesack.plugins().kinds
    if entry.role == "selector" and not entry.component.is_baseline
]


class Value(votesack.plugin.Objective):
    """A third party's objective: no accuracy, no batches, and negative errors."""

    kind: str = "value"
    bounded: bool = False
    needs: ClassVar = ("value",)

    def bind(self, pool):
        return (BoundedValueScorer if self.bounded else ValueScorer)(pool)


class ValueScorer(votesack.plugin.Scorer):
    def error(self, members):
        return -self.pool.column("value")[list(members)].sum()

    def accuracy(self, members):
        return None


class BoundedValueScorer(ValueScorer):
    capabilities = (votesack.plugin.Bounding,)

    def bound(self, chosen, candidates, seats):
        return self.error(chosen) - np.sort(self.pool.column("value")[candidates])[::-1][:seats].sum()


KNAPSACK = {"name": list("abcde"), "cost": [5, 4, 3, 2, 1], "value": [10, 7, 6, 3, 1]}


def endless_problem():
    """Coin flips leave nothing to prune, and there are 2^60 subsets."""
    flips = np.random.default_rng(0).integers(2, size=(61, 600))
    names = [f"m{place}" for place in range(60)]
    return votesack.read_pool({"name": names}, dict(zip(["truth", *names], flips, strict=True)))


@pytest.mark.parametrize("selector", SELECTORS)
def test_works_with_an_objective_that_has_no_accuracy(selector):
    result = votesack.select(KNAPSACK, 8, objective=Value(bounded=True), selector=selector)
    assert (result.members, result.error, result.accuracy) == (["a", "c"], -16, None)


def test_branch_and_bound_declines_an_objective_without_a_bound():
    with pytest.raises(votesack.plugin.DeclinedError, match=r"no p\(n,k\) table and no bound"):
        votesack.select(KNAPSACK, 8, objective=Value(), selector="branch-and-bound")
    assert votesack.select(KNAPSACK, 8, objective=Value()).status == "optimal"


@pytest.mark.parametrize("selector", SELECTORS)
def test_with_no_time_there_is_still_an_honest_answer(selector):
    result = votesack.select(endless_problem(), 30, objective="measured", selector=selector, time_limit=0)
    assert (result.status, result.stop_reason) == ("feasible", "time-limit")
    assert 1 <= result.cost <= 30
    assert 0 <= result.error_bound <= result.error


@pytest.mark.parametrize("selector", ["exhaustive", "branch-and-bound", "auto"])
def test_ctrl_c_returns_the_best_so_far(selector):
    # A shell starts a background job with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    seen = []

    def press_ctrl_c(progress):
        seen.append(progress.error)
        os.kill(os.getpid(), signal.SIGINT)

    options = {"objective": "measured", "selector": selector, "time_limit": 600, "progress": press_ctrl_c}
    result = votesack.select(endless_problem(), 30, **options)
    assert (result.status, result.stop_reason) == ("feasible", "interrupted")
    assert result.error <= seen[0] <= result.best_single.error
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("order", "members"), [("ratio", ["b", "c", "d"]), ("accuracy", ["a"]), ("gain", ["a"])]
)
def test_greedy_keeps_its_best_prefix(order, members):
    pool = {"name": list("abcde"), "cost": [4, 1, 1, 1, 1], "accuracy": [0.85, 0.8, 0.8, 0.8, 0.6]}
    result = votesack.select(pool, 5, selector={"kind": "greedy", "order": order})
    assert (result.members, result.status) == (members, "feasible")


class Reckless(votesack.plugin.Selector):
    kind: str = "reckless"

    def run(self, search):
        search.consider(range(len(search.pool)))
        return votesack.plugin.Stop("done", optimal=True)


def test_no_selector_can_exceed_the_budget_or_prove_nothing():
    result = votesack.select(KNAPSACK, 8, objective=Value(), selector=Reckless())
    assert (result.members, result.status) == (["a"], "feasible")


def test_a_size_cap_of_the_objective_withholds_the_proof(monkeypatch):
    monkeypatch.setattr(ValueScorer, "max_size", 1)
    result = votesack.select(KNAPSACK, 8, objective=Value())
    assert (result.status, result.stop_reason, result.error_bound) == ("feasible", "size-limit", None)


def test_an_error_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setattr(ValueScorer, "error", lambda *_: math.nan)
    with pytest.raises(votesack.VotesackError, match="must be finite"):
        votesack.select(KNAPSACK, 8, objective=Value())


def related_pool(seed, size=80):
    rng = np.random.default_rng(seed)
    accuracy = rng.uniform(0.55, 0.9, size)
    return {
        "name": range(size),
        "accuracy": accuracy,
        "cost": np.exp(4 * accuracy + rng.normal(0, 0.3, size)),
    }


@pytest.mark.parametrize("seed", range(4))
def test_the_heuristics_beat_greedy_and_repeat_themselves(seed):
    def run(selector):
        return votesack.select(related_pool(seed), 200, selector=selector, seed=seed, time_limit=600)

    local, stochastic = run("local-search"), run("stochastic")
    assert local.error == pytest.approx(run("auto").error, rel=0.02)
    assert stochastic.error <= run("greedy").error
    selector, first = ("local-search", local) if seed % 2 else ("stochastic", stochastic)
    assert run(selector).model_dump(exclude={"seconds"}) == first.model_dump(exclude={"seconds"})


@pytest.mark.parametrize(
    ("law", "reason"), [({"a": 60, "b": 40}, "statistical"), ({"a": 99, "b": 1}, "stalled")]
)
def test_stochastic_says_which_rule_ended_it(law, reason):
    result = votesack.select(
        related_pool(0), 200, objective="binary", selector={"kind": "stochastic", **law}, time_limit=600
    )
    assert (result.stop_reason, result.status) == (reason, "feasible")


def test_auto_searches_locally_where_a_proof_is_out_of_reach():
    pool = {"name": range(22), "value": range(22)}
    result = votesack.select(pool, 6, objective=Value(), time_limit=600)
    assert (result.error, result.status, result.stop_reason) == (-sum(range(16, 22)), "feasible", "stalled")


@pytest.mark.parametrize(
    ("worth_enumerating", "members", "status"),
    [(True, list("ac"), "optimal"), (False, list("bc"), "feasible")],
)
def test_auto_runs_a_scorers_own_search_unless_enumerating_is_better(worth_enumerating, members, status):
    class Exploring(ValueScorer):
        capabilities = (votesack.plugin.Searching,)

        def explore(self, search):
            search.consider([1, 2])

    class OwnSearch(Value):
        def bind(self, pool):
            scorer = Exploring(pool)
            scorer.worth_enumerating = worth_enumerating
            return scorer

    result = votesack.select(KNAPSACK, 8, objective=OwnSearch())
    assert (result.members, result.status) == (members, status)
