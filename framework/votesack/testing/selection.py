"""What every objective must do."""

from contextlib import suppress
from itertools import combinations, product
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack.selection.ensembles import scored_ensemble
from votesack.selection.estimate import Judge
from votesack.testing.checks import (
    Case,
    Contract,
    assert_round_trips,
    assert_serves_alike,
    close,
    least_error,
    seeds_used,
    served_range,
    subsets,
)
from votesack.testing.strategies import hard_problems, problems, roomy_problems

_NOT_SERVED = "the served rule is not the scored one; return it from `rule`, or explain in `mismatch`"


def any_problems(objective: plugin.Objective) -> st.SearchStrategy[Case]:
    return problems(objective.needs) | roomy_problems(objective.needs)


class ObjectiveContract(Contract):
    """Needs the fixture `objective`."""

    def test_config_round_trips(self, objective: plugin.Objective) -> None:
        assert_round_trips(objective)

    def test_scores_are_finite_repeatable_and_ignore_order(self, objective: plugin.Objective) -> None:
        def check(problem: Case) -> None:
            scorer, again = objective.bind(problem[0]), objective.bind(problem[0])
            scores = []
            for members in subsets(range(len(problem[0])), scorer.max_size):
                error, accuracy = scorer.error(members), scorer.accuracy(members)
                assert np.isfinite(error)
                assert again.error(members[::-1]) == close(error)
                is_share = accuracy is None or 0 <= accuracy <= 1
                assert is_share or problem[0].scores, "return None where accuracy has no meaning"
                scores += [] if accuracy is None or scorer.surrogate else [(error, -accuracy)]
            rising = np.diff([figure for _, figure in sorted(scores)])
            assert np.all(rising >= -1e-9), "accuracy must fall as the error rises, or name a `surrogate`"

        self._for_all(problems(objective.needs, max_size=4), check)

    def test_batches_and_bounds_agree_with_single_scores(self, objective: plugin.Objective) -> None:
        def agree(scorer: plugin.Scorer, base: list[int], others: list[int], seats: int) -> None:
            for capability in scorer.capabilities or ():
                assert isinstance(scorer, capability), (
                    f"it declares {capability.__name__}, but lacks its methods"
                )
            if batching := scorer.offered(plugin.BatchScoring):
                singly = [scorer.error([*base, other]) for other in others]
                assert batching.errors_with(base, np.array(others)).tolist() == close(singly)
            if screening := scorer.offered(plugin.Screening):
                guesses = screening.guesses_with(base, np.array(others))
                assert np.isfinite(guesses).tolist() == [True] * len(others), "each needs a finite guess"
            if bounding := scorer.offered(plugin.Bounding):
                least = min(scorer.error(base + subset) for subset in subsets(others, seats))
                assert bounding.bound(base, np.array(others), seats) <= least + 1e-12 * abs(least)

        def check(drawn: tuple[Case, int]) -> None:
            (pool, _), seed = drawn
            scorer, rng = objective.bind(pool), np.random.default_rng(seed)
            most = min(len(pool), scorer.max_size or len(pool))
            for size in range(most):
                members = rng.permutation(len(pool)).tolist()
                others = members[size : rng.integers(size, len(pool)) + 1]
                agree(scorer, members[:size], others, int(rng.integers(most - size)) + 1)

        self._for_all(st.tuples(any_problems(objective), st.integers(0, 99)), check)

    def test_the_default_search_finds_the_optimum_and_it_can_be_saved(
        self, objective: plugin.Objective, tmp_path: Any
    ) -> None:
        def check(problem: Case) -> None:
            result = votesack.select(*problem, objective=objective, estimate=False, time_limit=600)
            if result.surrogate is None or result.surrogate.optimal:
                assert result.minimised == close(least_error(objective, *problem))
            assert_serves_alike(result.ensemble, _table(problem[0], result.ensemble), tmp_path)

        self._for_all(any_problems(objective), check)

    def test_the_served_rule_is_the_scored_one(self, objective: plugin.Objective) -> None:
        """A scorer that knowingly differs says how, in `mismatch`."""

        def on_examples(problem: Case) -> None:
            scorer = objective.bind(problem[0])
            if scorer.mismatch or not (scorer.basis == "measured" or "votes" in objective.needs):
                return
            judge = Judge(objective, scorer)
            for members in subsets(range(len(problem[0])), scorer.max_size):
                if (scored := scorer.accuracy(members)) is not None:
                    served = judge(scored_ensemble(scorer, members), problem[0]).value
                    assert served == pytest.approx(scored, abs=1e-9), _NOT_SERVED

        self._for_all(any_problems(objective), on_examples)
        # A prediction can be checked where members are always right or always wrong. Odd sizes have no ties.
        for size, right in ((n, k) for n in (1, 3, 5, 7) for k in range(n + 1)):
            names = [f"m{place}" for place in range(size)]
            table = {name: [int(place < right)] for place, name in enumerate(names)}
            pool = votesack.read_pool({"name": names}, {"truth": [1], **table})
            if objective.needs != ("accuracy",) or (scorer := objective.bind(pool)).mismatch:
                return
            if size <= (scorer.max_size or size) and (rule := scorer.rule(range(size))).takes == "labels":
                low, high = served_range(pool, rule, names[:right])
                scored = scorer.accuracy(range(size))
                assert scored is None or low - 1e-9 <= scored <= high + 1e-9, _NOT_SERVED


def _table(pool: votesack.Pool, ensemble: votesack.Ensemble) -> dict[str, list[Any]]:
    """New answers from the ensemble's members, among the pool's labels and one more."""
    rng = np.random.default_rng(0)
    if ensemble.rule.takes == "points":
        return {
            f"{name}_{axis}": rng.integers(5, size=8).tolist() for name in ensemble.members for axis in "xy"
        }
    labels = [*(pool.votes.labels if pool.votes else ()), "another", ""]
    return {name: rng.choice(labels, 20).tolist() for name in ensemble.members}


# MERGED What every provider must do.


class ProviderContract(Contract):
    """Needs the fixture `provider`."""

    def test_config_round_trips(self, provider: plugin.Provider) -> None:
        assert_round_trips(provider)

    def test_tables_are_valid_and_repeatable(self, provider: plugin.Provider) -> None:
        def check(drawn: tuple[Case, int]) -> None:
            (pool, _), n = drawn
            # Binding checks the length, the range, that it never falls, and that `miss` agrees.
            assert np.array_equal(provider.bind(pool).table(n), provider.bind(pool).table(n))

        self._for_all(st.tuples(problems(), st.integers(1, min(16, provider.max_size))), check)

    def test_its_limit_and_standard_errors_make_sense(self, provider: plugin.Provider) -> None:
        limits = [limit for share in range(21) if (limit := provider.limit(share / 20)) is not None]
        assert len(limits) in (0, 21), "`limit` must be defined everywhere or nowhere"
        assert np.all(np.diff([0, *limits, 1]) >= -1e-12), "`limit` must be a distribution function"
        for n in range(1, min(5, provider.max_size) + 1):
            if limits:
                shares = [provider.limit(k / n) for k in range(n + 1)]
                assert shares == pytest.approx(provider.table(n), abs=1e-9), "`limit` at k/n must be p(n,k)"
            if (errors := provider.standard_error(n)) is not None:
                assert np.shape(errors) == (n + 1,), "`standard_error` needs an entry for each k"
                assert np.all(np.greater_equal(errors, 0)), "`standard_error` cannot be negative"

    def test_its_rule_is_the_one_that_its_table_describes(self, provider: plugin.Provider) -> None:
        rule = provider.rule()
        if rule is None or rule.takes != "labels":
            return
        for n in range(1, min(7, provider.max_size) + 1):
            names = [f"m{place}" for place in range(n)]
            pool = votesack.read_pool({"name": names}, dict.fromkeys(["truth", *names], ("right",)))
            for k, chance in enumerate(provider.bind(pool).table(n)):
                ends = np.array([served_range(pool, rule, right) for right in combinations(names, k)])
                assert ends.min() - 1e-9 <= chance <= ends.max() + 1e-9, (
                    f"its rule cannot give p({n},{k}) = {chance}"
                )

    def test_the_exact_search_works_with_it(self, provider: plugin.Provider) -> None:
        objective = plugin.Objective.of({"kind": "multiclass", "provider": provider})

        def check(problem: Case) -> None:
            result = votesack.select(
                *problem, objective=objective, selector="branch-and-bound", estimate=False
            )
            assert result.error == close(least_error(objective, *problem))

        self._for_all(problems(), check)


# MERGED What every selector must do.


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
                        assert first.minimised == close(least), "it claimed an optimum that is none"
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
