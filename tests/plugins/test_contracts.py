"""Every built-in, found from the registry, keeps its interface's contract; and wrong plugins do not."""

import random
from itertools import combinations
from typing import ClassVar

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


class UpToThree(votesack.Selector):
    kind: str = "up-to-three"

    def run(self, search):
        for size in (1, 2, 3):
            for members in combinations(search.budget.affordable, size):
                search.consider(members)
        return votesack.Stop("proved", optimal=True)


class Dice(votesack.Selector):
    kind: str = "dice"

    def run(self, search):
        for member in random.sample(list(search.budget.affordable), len(search.budget.affordable)):
            search.consider([member])
        return votesack.Stop("done")


class Mean(votesack.Objective):
    """Right for up to two members, but for the named flaw."""

    kind: str = "mean"
    flaw: str = ""

    def bind(self, pool):
        scorer = MeanScorer(pool)
        scorer.flaw = self.flaw
        return scorer


class MeanScorer(votesack.Scorer):
    max_size = 2

    def error(self, members):
        assert len(members) <= 2
        return 1 - self.pool.accuracy[list(members)].mean()

    def accuracy(self, members):
        return self.error(members) if self.flaw == "accuracy" else 1 - self.error(members)

    def errors_with(self, base, candidates):
        base = range(len(base)) if self.flaw == "batch" else base
        return np.array([self.error([*base, it]) for it in candidates])


class Small(votesack.Provider):
    kind: str = "small"
    max_size: ClassVar[int] = 3

    def table(self, n):
        return np.linspace(0, 1, n + 1)


class Overshooting(Small):
    def limit(self, share):
        return 2 * share


class TestAnObjectiveWithASizeLimit(testing.ObjectiveContract):
    @pytest.fixture
    def objective(self):
        return Mean()


class TestAProviderWithASizeLimit(testing.ProviderContract):
    @pytest.fixture
    def provider(self):
        return Small()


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
        (
            testing.ProviderContract().test_its_limit_and_standard_errors_make_sense,
            Overshooting(),
            "distribution",
        ),
        (
            testing.ObjectiveContract().test_scores_are_finite_repeatable_and_ignore_order,
            Mean(flaw="accuracy"),
            "must fall",
        ),
        (
            testing.ObjectiveContract().test_batches_and_bounds_agree_with_single_scores,
            Mean(flaw="batch"),
            "==",
        ),
        (
            testing.SelectorContract().test_its_claims_are_true_and_its_runs_repeat,
            UpToThree(),
            "that is none",
        ),
        (testing.SelectorContract().test_its_claims_are_true_and_its_runs_repeat, Dice(), "search.rng"),
        (testing.ClassifierContract().test_it_predicts_text_labels_repeatably, Unseeded(), "the same seed"),
    ],
)
def test_each_suite_fails_a_wrong_plugin(check, wrong, message):
    with pytest.raises((AssertionError, votesack.VotesackError), match=message):
        check(wrong)
