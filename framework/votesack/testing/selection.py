"""The contracts for choosing an ensemble: learners, objectives, providers, selectors and constraints."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations, groupby, product
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack.selection.search import SubsetSearch
from votesack.selection.solution import Judge, ensemble_of, is_over
from votesack.testing.checks import (
    Contract,
    assert_repeats,
    assert_round_trips,
    assert_serves_alike,
    call_every_method,
    close,
    seeds_used,
)
from votesack.testing.strategies import Case, hard_problem, problems, roomy_problem, roomy_problems

_NOT_SERVED = "the served rule is not the scored one; return it from `rule`, or explain in `mismatch`"
_NO_OPTIMUM = "it claimed an optimum that is none"

_select = partial(votesack.select, estimate=False, time_limit=600)


class LearnerContract(Contract):
    """Needs the fixture `learner`."""

    max_examples = 5

    def test_config_round_trips(self, learner: plugin.Learner) -> None:
        assert_round_trips(learner)

    def test_it_keeps_to_each_budget_and_states_true_figures(
        self, learner: plugin.Learner, tmp_path: Path
    ) -> None:
        def check(problem: Case) -> None:
            pool, limits = problem
            fit, whole = learner.fit(pool, plugin.Goal(cascade=True)), plugin.Budget(pool, limits)
            cheapest = pool.mean_cost[whole.affordable].min()
            for mean in (cheapest, 1.3 * cheapest, 2 * cheapest, math.inf):
                budget = whole.with_mean(mean).with_at_most(fit.max_size)
                learned = fit.policy(budget.for_learner())
                if learned is None and mean < math.inf:
                    continue
                assert learned, "it makes no choice, even without a mean budget; `decline` such a pool"
                assert budget.allows(learned.members), "its members are over the budget; ask `budget.allows`"
                ensemble = ensemble_of(fit, sorted(learned.members), learned.rule)
                judged = Judge(learner, fit)(ensemble, pool, metered=True)
                spent = judged.outcomes.mean(judged.spent)
                assert not is_over(budget, spent), f"it spends {spent:.4g} under a mean budget of {mean:.4g}"
                for stated, found in ((learned.mean_cost, spent), (learned.value, judged.value)):
                    assert stated in (None, pytest.approx(found, abs=1e-6)), "its rule gives other figures"
            assert_serves_alike(ensemble, _table(pool, ensemble), tmp_path)

        for seed in range(2):
            check(roomy_problem(learner.needs, seed))
        self.for_all(problems(learner.needs), partial(_unless_declined, check))

    def test_every_method_works_and_repeats(self, learner: plugin.Learner) -> None:
        def use(pool: votesack.Pool, limits: dict[str, float]) -> object:
            fit = learner.fit(pool, plugin.Goal(cascade=True))
            budget = plugin.Budget(pool, limits).with_mean(pool.mean_cost.mean()).with_at_most(fit.max_size)
            found = call_every_method(fit, plugin.Fit, budget=budget, member=0, members=budget.affordable)
            return found, list(found["policy"].remarks()) if found["policy"] else None

        for seed in range(2):
            assert_repeats(learner, partial(use, *roomy_problem(learner.needs, seed)))


def _unless_declined(check: Callable[..., None], *arguments: object) -> None:
    with suppress(plugin.DeclinedError):
        check(*arguments)


class ObjectiveContract(Contract):
    """Needs the fixture `objective`."""

    def test_config_round_trips(self, objective: plugin.Objective) -> None:
        assert_round_trips(objective)

    def test_scores_are_finite_repeatable_and_ignore_order(self, objective: plugin.Objective) -> None:
        def check(problem: Case) -> None:
            scorer, again = objective.bind(problem[0]), objective.bind(problem[0])
            scores = []
            for members in _subsets(range(len(problem[0])), scorer.max_size):
                error, accuracy = scorer.error(members), scorer.accuracy(members)
                assert np.isfinite(error)
                assert again.error(members[::-1]) == close(error)
                is_share = accuracy is None or 0 <= accuracy <= 1
                assert is_share or problem[0].scores, "return None where accuracy has no meaning"
                scores += [] if accuracy is None or scorer.surrogate else [(error, -accuracy)]
            rising = np.diff([figure for _, figure in sorted(scores)])
            assert np.all(rising >= -1e-9), "accuracy must fall as the error rises, or name a `surrogate`"

        self.for_all(problems(objective.needs, max_size=4), check)

    def test_every_method_works_and_repeats(self, objective: plugin.Objective) -> None:
        def use(pool: votesack.Pool) -> list[object]:
            scorer = objective.bind(pool)
            members = np.arange(min(2, scorer.max_size or 2))
            on_one = {"members": members, "member": 0, "best": members, "single": [0]}
            on_many = {"base": [], "chosen": [], "candidates": members, "seats": 1, "size": 1}
            found: list[object] = [
                call_every_method(objective, plugin.Objective, pool=pool, goal=plugin.Goal(), options={}),
                call_every_method(scorer, plugin.Scorer, **on_one),
            ]
            for capability in scorer.capabilities or ():
                assert isinstance(scorer, capability), (
                    f"it declares {capability.__name__} without its methods"
                )
                found.append(call_every_method(scorer, capability, **on_many))
            return found

        for seed in range(2):
            assert_repeats(objective, partial(use, roomy_problem(objective.needs, seed)[0]))

    def test_batches_and_bounds_agree_with_single_scores(self, objective: plugin.Objective) -> None:
        def agree(scorer: plugin.Scorer, base: list[int], others: list[int], seats: int) -> None:
            if batching := scorer.offered(plugin.BatchScoring):
                singly = [scorer.error([*base, other]) for other in others]
                assert batching.errors_with(base, np.array(others)).tolist() == close(singly)
            if screening := scorer.offered(plugin.Screening):
                guesses = screening.guesses_with(base, np.array(others))
                assert np.isfinite(guesses).tolist() == [True] * len(others), "each needs a finite guess"
            if bounding := scorer.offered(plugin.Bounding):
                least = min(scorer.error(base + subset) for subset in _subsets(others, seats))
                assert bounding.bound(base, np.array(others), seats) <= least + 1e-12 * abs(least)

        def check(drawn: tuple[Case, int]) -> None:
            (pool, _), seed = drawn
            scorer, rng = objective.bind(pool), np.random.default_rng(seed)
            most = min(len(pool), scorer.max_size or len(pool))
            for size in range(most):
                members = rng.permutation(len(pool)).tolist()
                others = members[size : rng.integers(size, len(pool)) + 1]
                agree(scorer, members[:size], others, int(rng.integers(most - size)) + 1)

        self.for_all(st.tuples(_any_problems(objective), st.integers(0, 99)), check)

    def test_the_default_search_finds_the_optimum_and_it_can_be_saved(
        self, objective: plugin.Objective, tmp_path: Path
    ) -> None:
        def check(problem: Case) -> None:
            result = _select(*problem, objective=objective)
            if result.surrogate is None or result.surrogate.optimal:
                assert result.minimised == close(_least_error(objective, *problem))
            assert_serves_alike(result.ensemble, _table(problem[0], result.ensemble), tmp_path)

        self.for_all(_any_problems(objective), check)

    def test_its_own_searches_find_the_optimum(self, objective: plugin.Objective) -> None:
        """The built-in selectors leave `prove` and `score_all` out of small problems."""

        def check(problem: Case) -> None:
            for method in ("prove", "score_all"):
                result = _select(*problem, objective=objective, selector=_OwnSearch(method=method))
                if result.stop_reason == "proved":
                    assert result.minimised == close(_least_error(objective, *problem)), _NO_OPTIMUM

        self.for_all(_any_problems(objective), check)

    def test_the_served_rule_is_the_scored_one(self, objective: plugin.Objective) -> None:
        """A scorer that knowingly differs says how, in `mismatch`."""

        def on_examples(problem: Case) -> None:
            scorer = objective.bind(problem[0])
            if scorer.mismatch or not (scorer.basis == "measured" or "votes" in objective.needs):
                return
            fit = SubsetSearch(scorer, plugin.Goal(), plugin.Selector.of("auto"))
            judge = Judge(objective, fit)
            for members in _subsets(range(len(problem[0])), scorer.max_size):
                if (scored := scorer.accuracy(members)) is not None:
                    ensemble = ensemble_of(fit, members, scorer.rule(members))
                    served = judge(ensemble, problem[0]).value
                    assert served == pytest.approx(scored, abs=1e-9), _NOT_SERVED

        self.for_all(_any_problems(objective), on_examples)
        # A prediction can be checked where members are always right or always wrong. Odd sizes have no ties.
        for size, right in ((n, k) for n in (1, 3, 5, 7) for k in range(n + 1)):
            names = [f"m{place}" for place in range(size)]
            table = {name: [int(place < right)] for place, name in enumerate(names)}
            pool = votesack.read_pool({"name": names}, {"truth": [1], **table})
            if objective.needs != ("accuracy",) or (scorer := objective.bind(pool)).mismatch:
                return
            if size <= (scorer.max_size or size) and (rule := scorer.rule(range(size))).takes == "labels":
                scored = scorer.accuracy(range(size))
                assert scored is None or _could_serve(pool, rule, [names[:right]], scored), _NOT_SERVED


def _table(pool: votesack.Pool, ensemble: votesack.Ensemble) -> dict[str, list[Any]]:
    """New answers from the ensemble's members, among the pool's labels and one more."""
    rng = np.random.default_rng(0)
    if ensemble.rule.takes == "points":
        return {
            f"{name}_{axis}": rng.integers(5, size=8).tolist() for name in ensemble.members for axis in "xy"
        }
    labels = [*(pool.votes.labels if pool.votes else ()), "another", ""]
    return {name: rng.choice(labels, 20).tolist() for name in ensemble.members}


class _OwnSearch(plugin.Selector):
    """Runs one of the scorer's own exact searches, if it offers that."""

    kind: str = "own-search"
    method: str

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        scorer = search.scorer.offered(plugin.Proving if self.method == "prove" else plugin.Enumerating)
        bounds = (scorer and getattr(scorer, self.method)(search)) or ()
        return plugin.Stop("proved", optimal=True) if math.inf in bounds else plugin.Stop("unprovable")


class ProviderContract(Contract):
    """Needs the fixture `provider`."""

    def test_config_round_trips(self, provider: plugin.Provider) -> None:
        assert_round_trips(provider)

    def test_tables_are_valid_and_repeatable(self, provider: plugin.Provider) -> None:
        def check(drawn: tuple[Case, int]) -> None:
            (pool, _), n = drawn
            # Binding checks the length, the range, that it never falls, and that `miss` agrees.
            assert_repeats(provider, lambda: (provider.bind(pool).table(n).tolist(), provider.rule()))

        self.for_all(st.tuples(problems(), st.integers(1, min(16, provider.max_size))), check)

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
                is_possible = _could_serve(pool, rule, combinations(names, k), chance)
                assert is_possible, f"its rule cannot give p({n},{k}) = {chance}"

    def test_the_exact_search_works_with_it(self, provider: plugin.Provider) -> None:
        objective = plugin.Objective.of({"kind": "multiclass", "provider": provider})

        def check(problem: Case) -> None:
            result = _select(*problem, objective=objective, selector="branch-and-bound")
            assert result.error == close(_least_error(objective, *problem))

        self.for_all(problems(), check)


class SelectorContract(Contract):
    """Needs the fixture `selector`. It is tried on every installed objective that needs no options."""

    max_examples = 8

    seconds = 0.3
    """The time limit of each search on a pool that is too large to finish."""

    def test_config_round_trips(self, selector: plugin.Selector) -> None:
        assert_round_trips(selector)

    def test_its_claims_are_true_and_its_runs_repeat(self, selector: plugin.Selector) -> None:
        accepted: list[votesack.Result] = []

        def proposals(objective: plugin.Objective, problem: Case) -> object:
            seen: list[object] = []
            with _spy("consider", seen), _spy("consider_each", seen):
                accepted.append(_select(*problem, objective=objective, selector=selector))
            return accepted[-1].members, seen

        def check(objective: plugin.Objective, problem: Case) -> None:
            assert_repeats(selector, partial(proposals, objective, problem))
            result = accepted[-1]
            assert result.evaluations > 0, "it must show the search at least one ensemble"
            if result.status == "optimal" or (result.surrogate and result.surrogate.optimal):
                assert result.minimised == close(_least_error(objective, *problem)), _NO_OPTIMUM
            if result.error_bound is not None:
                least = _least_error(objective, *problem)
                assert result.error_bound <= least + 1e-9 * abs(least)

        self._for_all_objectives(check)
        for objective in plugin.Objective.without_options():
            _unless_declined(check, objective, roomy_problem(objective.needs, 0))
        assert accepted, "it declined every objective"

    def test_it_claims_no_optimum_that_it_merely_found(self, selector: plugin.Selector) -> None:
        """On small pools a good heuristic is always right, so these are larger."""
        pool = votesack.read_pool({"name": range(13), "accuracy": np.linspace(0.6, 0.8, 13)})
        with suppress(plugin.DeclinedError):
            result = _select(pool, objective=_Lottery(), selector=selector, time_limit=5)
            is_proved = result.status != "optimal" or result.details["tried"] == 2**13 - 1
            assert is_proved, f"{_NO_OPTIMUM}: the objective has no bounds, and ensembles went untried"
        for objective, problem in product(_objectives_on_votes(), map(hard_problem, range(3))):
            scorer = objective.bind(problem[0])
            if scorer.offered(plugin.Counting) or scorer.offered(plugin.Proving):
                with suppress(plugin.DeclinedError):
                    result = _select(
                        *problem, objective=objective, selector=selector, time_limit=self.seconds
                    )
                    if result.error_bound:
                        least = _select(*problem, objective=objective).error
                        assert result.error_bound <= least * (1 + 1e-9), _NO_OPTIMUM

    def test_it_has_no_seed_of_its_own(self, selector: plugin.Selector) -> None:
        select = partial(_select, *hard_problem(0), selector=selector, time_limit=self.seconds / 2)
        for objective in _objectives_on_votes():
            used = []
            for seed in (1, 2):
                with seeds_used(selector) as seeds, suppress(plugin.DeclinedError):
                    select(objective=objective, seed=seed)
                used.append(set(seeds))
            assert not used[0] & used[1], "its seed is hard-coded; draw from `search.rng`"

    def test_it_answers_when_there_is_no_time(self, selector: plugin.Selector) -> None:
        def check(objective: plugin.Objective, problem: Case) -> None:
            result = votesack.select(*problem, objective=objective, selector=selector, time_limit=0)
            assert plugin.Budget(*problem).fits(problem[0].positions(result.members))

        self._for_all_objectives(check)

    def _for_all_objectives(self, check: Callable[[plugin.Objective, Case], None]) -> None:
        def check_each(objectives: list[plugin.Objective], problem: Case) -> None:
            for objective in objectives:
                _unless_declined(check, objective, problem)

        for needs, objectives in groupby(plugin.Objective.without_options(), attrgetter("needs")):
            self.for_all(problems(needs), partial(check_each, list(objectives)))


def _spy(name: str, seen: list[object]) -> Any:
    """While it is entered, the arguments of this method of `Search` are added to `seen`."""
    method = getattr(plugin.Search, name)

    def watched(search: plugin.Search, *arguments: Any, **keywords: Any) -> Any:
        seen.append([np.asarray(members).tolist() for members in (*arguments, *keywords.values())])
        return method(search, *arguments, **keywords)

    return patch.object(plugin.Search, name, watched)


def _objectives_on_votes() -> list[plugin.Objective]:
    objectives = plugin.Objective.without_options()
    return [objective for objective in objectives if set(objective.needs) <= {"accuracy", "votes"}]


class _Lottery(plugin.Objective):
    """Errors with no pattern, so that nothing short of trying every ensemble is a proof."""

    kind: str = "lottery"

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return _LotteryScorer(pool)


class _LotteryScorer(plugin.Scorer):
    def __init__(self, pool: votesack.Pool) -> None:
        super().__init__(pool)
        self._errors = np.random.default_rng(0).random(2 ** len(pool))
        self._tried: set[int] = set()

    def error(self, members: plugin.Members) -> float:
        self._tried.add(ticket := sum(1 << int(member) for member in members))
        self.details["tried"] = len(self._tried)
        return float(self._errors[ticket])


class ConstraintContract(Contract):
    """Needs the fixture `constraint`. Set `members` to a table that has the columns and names it reads."""

    members: ClassVar[dict[str, list[Any]]] = {"name": ["a", "b", "c"], "accuracy": [0.7, 0.8, 0.9]}

    def test_config_round_trips(self, constraint: plugin.Constraint) -> None:
        assert_round_trips(constraint)

    def test_a_selection_takes_it_and_it_repeats(self, constraint: plugin.Constraint) -> None:
        pool = votesack.read_pool(self.members)
        assert_repeats(constraint, lambda: constraint.bind(pool))
        _select(pool, constraints=[constraint])


def _any_problems(objective: plugin.Objective) -> st.SearchStrategy[Case]:
    return problems(objective.needs) | roomy_problems(objective.needs)


def _subsets(members: range | list[int], most: int | None) -> Iterator[list[int]]:
    sizes = range(1, min(len(members), most or len(members)) + 1)
    return (list(subset) for size in sizes for subset in combinations(members, size))


def _least_error(objective: plugin.Objective, pool: votesack.Pool, limits: dict[str, float]) -> float:
    scorer, budget = objective.bind(pool), plugin.Budget(pool, limits)
    return min(
        scorer.error(subset) for subset in _subsets(range(len(pool)), scorer.max_size) if budget.fits(subset)
    )


def _could_serve(
    pool: votesack.Pool, rule: plugin.Rule, rights: Iterable[Collection[str]], chance: float
) -> bool:
    """Whether the rule can be right with this chance, when the members in one of `rights` are right.

    The other members either all agree on a wrong answer, or are silent.
    """
    cases = list(product(rights, ("wrong", "")))
    table = {name: ["right" if name in right else other for right, other in cases] for name in pool.names}
    decisions = votesack.Ensemble.of(pool, range(len(pool)), rule).predict(table)
    wins = [decision == "right" for decision in decisions]
    return all(wins) - 1e-9 <= chance <= any(wins) + 1e-9
