"""What every selector must do."""

from contextlib import suppress
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np

import votesack
from votesack import plugin
from votesack.testing._contract import Case, Contract, assert_round_trips, close, least_error
from votesack.testing._seeds import seeds_used
from votesack.testing._strategies import hard_problems, problems, roomy_problems


def _traced(selector: plugin.Selector, **options: Any) -> tuple[votesack.Result, list[list[int]]]:
    """A selection, and the ensembles that the selector proposed one at a time."""
    path, consider = [], plugin.Search.consider

    def spy(search: plugin.Search, members: plugin.Members) -> float:
        path.append(sorted(map(int, members)))
        return consider(search, members)

    with patch.object(plugin.Search, "consider", spy):
        return votesack.select(**options, selector=selector, estimate=False, time_limit=600), path


class _Lottery(plugin.Objective):
    """Errors with no pattern, so that nothing short of trying every ensemble is a proof."""

    kind: str = "lottery"

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return _LotteryScorer(pool)


class _LotteryScorer(plugin.Scorer):
    capabilities = ()

    def __init__(self, pool: votesack.Pool) -> None:
        super().__init__(pool)
        self._errors = np.random.default_rng(0).random(2 ** len(pool))
        self._tried: set[int] = set()

    def error(self, members: plugin.Members) -> float:
        self._tried.add(ticket := sum(1 << int(member) for member in members))
        self.details["tried"] = len(self._tried)
        return float(self._errors[ticket])


class SelectorContract(Contract):
    """Needs the fixture `selector`. It is tried on every installed objective that needs no options."""

    max_examples = 8

    def test_config_round_trips(self, selector: plugin.Selector) -> None:
        assert_round_trips(selector)

    def test_its_claims_are_true_and_its_runs_repeat(self, selector: plugin.Selector) -> None:
        accepted = []
        for objective in self._objectives():

            def check(problem: Case, objective: plugin.Objective = objective) -> None:
                options = {"members": problem[0], "budget": problem[1], "objective": objective}
                with suppress(plugin.DeclinedError):
                    (first, path), (second, again) = (_traced(selector, **options) for _ in range(2))
                    accepted.append(objective.kind)
                    least = least_error(objective, *problem)
                    assert first.evaluations > 0, "it must show the search at least one ensemble"
                    assert (first.members, path) == (second.members, again), "draw from `search.rng`"
                    if first.status == "optimal" or (first.surrogate and first.surrogate.optimal):
                        assert first._minimised == close(least), "it claimed an optimum that is none"
                    assert first.error_bound is None or first.error_bound <= least + 1e-9 * abs(least)

            self._for_all(problems(objective.needs), check)
            self._for_all(roomy_problems(objective.needs), check, examples=1)
        assert accepted, "it declined every objective"

    def test_it_claims_no_optimum_that_it_merely_found(self, selector: plugin.Selector) -> None:
        """On small pools a good heuristic is always right, so these are larger."""
        options: dict[str, Any] = {"selector": selector, "estimate": False, "time_limit": 5}
        pool = votesack.read_pool({"name": range(13), "accuracy": np.linspace(0.6, 0.8, 13)})
        with suppress(plugin.DeclinedError):
            result = votesack.select(pool, objective=_Lottery(), **options)
            assert result.status != "optimal" or result.details["tried"] == 2**13 - 1, (
                "it claimed an optimum that is none: the objective has no bounds, and ensembles went untried"
            )
        for objective, (pool, budget) in product(self._objectives(), list(hard_problems())):
            if not set(objective.needs) <= {"accuracy", "votes"}:
                continue
            scorer = objective.bind(pool)
            if scorer.offered(plugin.Counting) or scorer.offered(plugin.Proving):
                with suppress(plugin.DeclinedError):
                    result = votesack.select(
                        pool, budget, objective=objective, selector=selector, estimate=False, time_limit=0.3
                    )
                    if result.error_bound:
                        least = votesack.select(pool, budget, objective=objective, estimate=False).error
                        assert result.error_bound <= least * (1 + 1e-9), "it claimed an optimum that is none"

    def test_it_has_no_seed_of_its_own(self, selector: plugin.Selector) -> None:
        pool, budget = next(hard_problems())
        for objective in self._objectives():
            used = []
            for seed in (1, 2) if set(objective.needs) <= {"accuracy", "votes"} else ():
                with suppress(plugin.DeclinedError), seeds_used(selector) as seeds:
                    votesack.select(
                        pool,
                        budget,
                        objective=objective,
                        selector=selector,
                        estimate=False,
                        seed=seed,
                        time_limit=0.2,
                    )
                used.append(set(seeds))
            assert not used or not used[0] & used[1], "its seed is hard-coded; draw from `search.rng`"

    def test_it_answers_when_there_is_no_time(self, selector: plugin.Selector) -> None:
        for objective in self._objectives():

            def check(problem: Case, objective: plugin.Objective = objective) -> None:
                with suppress(plugin.DeclinedError):
                    result = votesack.select(*problem, objective=objective, selector=selector, time_limit=0)
                    assert plugin.Budget(*problem).fits(problem[0].positions(result.members))

            self._for_all(problems(objective.needs), check)

    def _objectives(self) -> list[plugin.Objective]:
        objectives = []
        for entry in votesack.plugins().kinds:
            with suppress(votesack.VotesackError):
                objectives += [plugin.Objective.of(entry.kind)] if entry.role == "objective" else []
        return objectives
