"""What every component must do, as tests that its author inherits."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import votesack
from votesack._component import Component
from votesack.testing._strategies import problems

Problem = tuple[votesack.Pool, dict[str, float]]


def _close(value: Any) -> Any:
    return pytest.approx(value, rel=1e-9, abs=1e-15)


def _subsets(members: range | list[int]) -> Iterator[list[int]]:
    return (list(it) for size in range(1, len(members) + 1) for it in combinations(members, size))


def _least_error(objective: votesack.Objective, pool: votesack.Pool, limits: dict[str, float]) -> float:
    scorer, budget = objective.bind(pool), votesack.Budget(pool, limits)
    return min(scorer.error(it) for it in _subsets(range(len(pool))) if budget.fits(it))


def _minimised(result: votesack.Result) -> float:
    return result.surrogate.value if result.surrogate else result.error


def _assert_round_trips(component: Component) -> None:
    options = component.model_dump(mode="json")
    assert options["kind"] == type(component).model_fields["kind"].default, "`kind` needs a default"
    assert type(component).model_validate(options) == component, "its config must rebuild it"


class _Contract:
    max_examples = 25
    """Problems drawn for each property. The draws are the same on every run."""

    def _for_all(self, strategy: st.SearchStrategy[Any], check: Callable[[Any], None]) -> None:
        options = settings(
            max_examples=self.max_examples,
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

        self._for_all(st.tuples(problems(), st.integers(1, 16)), check)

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
            for members in _subsets(range(len(problem[0]))):
                error, accuracy = scorer.error(members), scorer.accuracy(members)
                assert np.isfinite(error)
                assert again.error(members[::-1]) == _close(error)
                assert accuracy is None or 0 <= accuracy <= 1, "return None where accuracy has no meaning"

        self._for_all(problems(objective.needs, max_size=4), check)

    def test_batches_and_bounds_agree_with_single_scores(self, objective: votesack.Objective) -> None:
        def check(drawn: tuple[Problem, int, int]) -> None:
            (pool, _), cut, seats = drawn
            scorer = objective.bind(pool)
            base, others = list(range(cut % len(pool))), list(range(cut % len(pool), len(pool)))
            if isinstance(scorer, votesack.BatchScoring):
                singly = [scorer.error([*base, other]) for other in others]
                assert scorer.errors_with(base, np.array(others)).tolist() == _close(singly)
            if isinstance(scorer, votesack.Bounding):
                least = min(scorer.error(base + it) for it in _subsets(others) if len(it) <= seats)
                assert scorer.bound(base, np.array(others), seats) <= least + 1e-12 * abs(least)

        self._for_all(st.tuples(problems(objective.needs), st.integers(0, 5), st.integers(1, 6)), check)

    def test_the_default_search_finds_the_optimum_and_it_can_be_saved(
        self, objective: votesack.Objective, tmp_path: Any
    ) -> None:
        def check(problem: Problem) -> None:
            result = votesack.select(*problem, objective=objective, estimate=False, time_limit=600)
            if result.surrogate is None or result.surrogate.optimal:
                assert _minimised(result) == _close(_least_error(objective, *problem))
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
                options: dict[str, Any] = {"objective": objective, "selector": selector, "estimate": False}
                with suppress(votesack.DeclinedError):
                    first, second = (votesack.select(*problem, **options, time_limit=600) for _ in range(2))
                    accepted.append(objective.kind)
                    least = _least_error(objective, *problem)
                    assert first.evaluations > 0, "it must show the search at least one ensemble"
                    assert (first.members, first.evaluations) == (second.members, second.evaluations)
                    if first.status == "optimal" or (first.surrogate and first.surrogate.optimal):
                        assert _minimised(first) == _close(least), "it claimed an optimum that is none"
                    assert first.error_bound is None or first.error_bound <= least + 1e-9 * abs(least)

            self._for_all(problems(objective.needs), check)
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
