"""Every built-in, found from the registry, keeps its interface's contract; and wrong plugins do not."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

import votesack
from votesack import testing

OPTIONS = {
    "closed-form": {"classes": 4},
    "measured-points": {"diameter": 2},
    "multiclass": {"classes": 4},
    "simulated": {"classes": 4, "trials": 500},
    "sklearn": {"name": "ExtraTreeClassifier"},
    "spatial": {"diameter": 0.3, "trials": 200},
    "stochastic": {"patience": 10, "min_passes": 5},
}


def every(role):
    entries = [
        entry for entry in votesack.plugins().kinds if entry.role == role and entry.package == "votesack"
    ]

    @pytest.fixture(params=entries, ids=lambda entry: entry.kind)
    def component(self, request):
        return request.param.component(**OPTIONS.get(request.param.kind, {}))

    return component


class TestProviders(testing.ProviderContract):
    provider = every("provider")


class TestObjectives(testing.ObjectiveContract):
    objective = every("objective")


class TestSelectors(testing.SelectorContract):
    selector = every("selector")


class TestClassifiers(testing.ClassifierContract):
    classifier = every("classifier")


class Falling(votesack.Provider):
    kind: str = "falling"

    def table(self, n):
        return np.linspace(1, 0, n + 1)


class FirstCounts(votesack.Objective):
    kind: str = "first-counts"

    def bind(self, pool):
        return FirstCountsScorer(pool)


class FirstCountsScorer(votesack.Scorer):
    def error(self, members):
        return 1 - self.pool.accuracy[members[0]]

    def bound(self, chosen, candidates, seats):
        return 0.5


class Boastful(votesack.Selector):
    kind: str = "boastful"

    def run(self, search):
        search.consider(search.budget.affordable[:1])
        return votesack.Stop("proved", optimal=True)


class Unseeded(votesack.Classifier):
    kind: str = "unseeded"

    def build(self, seed):
        return DummyClassifier(strategy="uniform")


@pytest.mark.parametrize(
    ("check", "wrong", "message"),
    [
        (testing.ProviderContract().test_tables_are_valid_and_repeatable, Falling(), "non-decreasing"),
        (testing.ObjectiveContract().test_scores_are_finite_repeatable_and_ignore_order, FirstCounts(), "=="),
        (
            testing.ObjectiveContract().test_batches_and_bounds_agree_with_single_scores,
            FirstCounts(),
            "0.5 <=",
        ),
        (
            testing.SelectorContract().test_its_claims_are_true_and_its_runs_repeat,
            Boastful(),
            "an optimum that is none",
        ),
        (testing.ClassifierContract().test_it_predicts_text_labels_repeatably, Unseeded(), "the same seed"),
    ],
)
def test_each_suite_fails_a_wrong_plugin(check, wrong, message):
    with pytest.raises((AssertionError, votesack.VotesackError), match=message):
        check(wrong)
