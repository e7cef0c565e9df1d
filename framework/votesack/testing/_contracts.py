"""What every component must do, as tests that its author inherits."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import votesack
from votesack._component import Component
from votesack.testing._strategies import problems, roomy_problems

Problem = tuple[votesack.Pool, dict[str, float]]


def _close(value: Any) -> Any:
    return pytest.approx(value, rel=1e-9, abs=1e-15)


def _subsets(members: range | list[int], most: int | None) -> Iterator[list[int]]:
    sizes = range(1, min(len(members), most or len(members)) + 1)
    return (list(it) for size in sizes for it in combinations(members, size))


def _least_error(objective: votesack.Objective, pool: votesack.Pool, limits: dict[str, float]) -> float:
    scorer, budget = objective.bind(pool), votesack.Budget(pool, limits)
    return min(scorer.error(it) for it in _subsets(range(len(pool)), scorer.max_size) if budget.fits(it))


def _any_problems(objective: votesack.Objective) -> st.SearchStrategy[Problem]:
    return problems(objective.needs) | roomy_problems(objective.needs)


def _traced(selector: votesack.Selector, **options: Any) -> tuple[votesack.Result, list[list[int]]]:
    """A selection, and the ensembles that the selector proposed one at a time."""
    path, consider = [], votesack.Search.consider

    def spy(search: votesack.Search, members: votesack.Members) -> float:
        path.append(sorted(map(int, members)))
        return consider(search, members)

    with patch.object(votesack.Search, "consider", spy):
        return votesack.select(**options, selector=selector, estimate=False, time_limit=600), path


def _assert_round_trips(component: Component) -> None:
    options = component.model_dump(mode="json")
    assert options["kind"] == type(component).model_fields["kind"].default, "`kind` needs a default"
    assert type(component).model_validate(options) == component, "its config must rebuild it"


class _Contract:
    max_examples = 25
    """Problems drawn for each property. The draws are the same on every run."""

    def _for_all(
        self, strategy: st.SearchStrategy[Any], check: Callable[[Any], None], examples: int = 0
    ) -> None:
        options = settings(
            max_examples=examples or self.max_examples,
            derandomize=True,
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        options(given(strategy)(lambda drawn: check(drawn)))()


class ProviderContract(_Contract):
    """Needs the fixture `provider`."""

    def test_config_round_trips(self, provider: votesack.Provider) -> None:
        _assert_round_trips(provider)

    def test_tables_are_valid_and_repeatable(self, provider: votesack.Provider) -> None:
        def check(drawn: tuple[Problem, int]) -> None:
            (pool, _), n = drawn
            # Binding checks the length, the range, that it never falls, and that `miss` agrees.
            assert np.array_equal(provider.bind(pool).table(n), provider.bind(pool).table(n))

        self._for_all(st.tuples(problems(), st.integers(1, min(16, provider.max_size))), check)

    def test_its_limit_and_standard_errors_make_sense(self, provider: votesack.Provider) -> None:
        limits = [it for share in range(21) if (it := provider.limit(share / 20)) is not None]
        assert len(limits) in (0, 21), "`limit` must be defined everywhere or nowhere"
        assert np.all(np.diff([0, *limits, 1]) >= -1e-12), "`limit` must be a distribution function"
        for n in range(1, min(5, provider.max_size) + 1):
            if (errors := provider.standard_error(n)) is not None:
                assert np.shape(errors) == (n + 1,), "`standard_error` needs an entry for each k"
                assert np.all(np.greater_equal(errors, 0)), "`standard_error` cannot be negative"

    def test_the_exact_search_works_with_it(self, provider: votesack.Provider) -> None:
        objective = votesack.Objective.of({"kind": "multiclass", "provider": provider})

        def check(problem: Problem) -> None:
            result = votesack.select(
                *problem, objective=objective, selector="branch-and-bound", estimate=False
            )
            assert result.error == _close(_least_error(objective, *problem))

        self._for_all(problems(), check)


class ObjectiveContract(_Contract):
    """Needs the fixture `objective`."""

    def test_config_round_trips(self, objective: votesack.Objective) -> None:
        _assert_round_trips(objective)

    def test_scores_are_finite_repeatable_and_ignore_order(self, objective: votesack.Objective) -> None:
        def check(problem: Problem) -> None:
            scorer, again = objective.bind(problem[0]), objective.bind(problem[0])
            scores = []
            for members in _subsets(range(len(problem[0])), scorer.max_size):
                error, accuracy = scorer.error(members), scorer.accuracy(members)
                assert np.isfinite(error)
                assert again.error(members[::-1]) == _close(error)
                assert accuracy is None or 0 <= accuracy <= 1, "return None where accuracy has no meaning"
                scores += [] if accuracy is None or scorer.surrogate else [(error, -accuracy)]
            rising = np.diff([it for _, it in sorted(scores)])
            assert np.all(rising >= -1e-9), "accuracy must fall as the error rises, or name a `surrogate`"

        self._for_all(problems(objective.needs, max_size=4), check)

    def test_batches_and_bounds_agree_with_single_scores(self, objective: votesack.Objective) -> None:
        def agree(scorer: votesack.Scorer, base: list[int], others: list[int], seats: int) -> None:
            if isinstance(scorer, votesack.BatchScoring):
                singly = [scorer.error([*base, other]) for other in others]
                assert scorer.errors_with(base, np.array(others)).tolist() == _close(singly)
            if isinstance(scorer, votesack.Screening):
                guesses = scorer.guesses_with(base, np.array(others))
                assert np.isfinite(guesses).tolist() == [True] * len(others), "each needs a finite guess"
            if isinstance(scorer, votesack.Bounding):
                least = min(scorer.error(base + it) for it in _subsets(others, seats))
                assert scorer.bound(base, np.array(others), seats) <= least + 1e-12 * abs(least)

        def check(drawn: tuple[Problem, int]) -> None:
            (pool, _), seed = drawn
            scorer, rng = objective.bind(pool), np.random.default_rng(seed)
            most = min(len(pool), scorer.max_size or len(pool))
            for size in range(most):
                members = rng.permutation(len(pool)).tolist()
                others = members[size : rng.integers(size, len(pool)) + 1]
                agree(scorer, members[:size], others, int(rng.integers(most - size)) + 1)

        self._for_all(st.tuples(_any_problems(objective), st.integers(0, 99)), check)

    def test_the_default_search_finds_the_optimum_and_it_can_be_saved(
        self, objective: votesack.Objective, tmp_path: Any
    ) -> None:
        def check(problem: Problem) -> None:
            result = votesack.select(*problem, objective=objective, estimate=False, time_limit=600)
            if result.surrogate is None or result.surrogate.optimal:
                assert result._minimised == _close(_least_error(objective, *problem))
            result.ensemble.save(tmp_path / "ensemble.json")
            assert votesack.load(tmp_path / "ensemble.json") == result.ensemble

        self._for_all(problems(objective.needs), check)


class SelectorContract(_Contract):
    """Needs the fixture `selector`. It is tried on every installed objective that needs no options."""

    max_examples = 8

    def test_config_round_trips(self, selector: votesack.Selector) -> None:
        _assert_round_trips(selector)

    def test_its_claims_are_true_and_its_runs_repeat(self, selector: votesack.Selector) -> None:
        accepted = []
        for objective in self._objectives():

            def check(problem: Problem, objective: votesack.Objective = objective) -> None:
                options = {"members": problem[0], "budget": problem[1], "objective": objective}
                with suppress(votesack.DeclinedError):
                    (first, path), (second, again) = (_traced(selector, **options) for _ in range(2))
                    accepted.append(objective.kind)
                    least = _least_error(objective, *problem)
                    assert first.evaluations > 0, "it must show the search at least one ensemble"
                    assert (first.members, path) == (second.members, again), "draw from `search.rng`"
                    if first.status == "optimal" or (first.surrogate and first.surrogate.optimal):
                        assert first._minimised == _close(least), "it claimed an optimum that is none"
                    assert first.error_bound is None or first.error_bound <= least + 1e-9 * abs(least)

            self._for_all(problems(objective.needs), check)
            self._for_all(roomy_problems(objective.needs), check, examples=1)
        assert accepted, "it declined every objective"

    def test_it_answers_when_there_is_no_time(self, selector: votesack.Selector) -> None:
        for objective in self._objectives():

            def check(problem: Problem, objective: votesack.Objective = objective) -> None:
                with suppress(votesack.DeclinedError):
                    result = votesack.select(*problem, objective=objective, selector=selector, time_limit=0)
                    assert votesack.Budget(*problem).fits(problem[0].positions(result.members))

            self._for_all(problems(objective.needs), check)

    def _objectives(self) -> list[votesack.Objective]:
        objectives = []
        for entry in votesack.plugins().kinds:
            with suppress(votesack.VotesackError):
                objectives += [votesack.Objective.of(entry.kind)] if entry.role == "objective" else []
        return objectives


class ClassifierContract(_Contract):
    """Needs the fixture `classifier`."""

    def test_config_round_trips(self, classifier: votesack.Classifier) -> None:
        _assert_round_trips(classifier)

    def test_it_builds_a_fresh_scikit_learn_classifier(self, classifier: votesack.Classifier) -> None:
        from sklearn.base import clone, is_classifier

        assert is_classifier(clone(classifier.build(0)))
        assert classifier.build(0) is not classifier.build(0), "each call must build a new estimator"

    def test_it_predicts_text_labels_repeatably(self, classifier: votesack.Classifier) -> None:
        rng = np.random.default_rng(0)
        codes = np.arange(300) % 3
        features, labels = rng.random((300, 4)) + 0.3 * np.eye(3, 4)[codes], np.array(["a", "b", "c"])[codes]
        first, second = (
            classifier.build(7).fit(features[:60], labels[:60]).predict(features[60:]) for _ in range(2)
        )
        assert len(first) == 240
        assert set(first) <= set(labels)
        assert np.array_equal(first, second), "the same seed must give the same predictions"
