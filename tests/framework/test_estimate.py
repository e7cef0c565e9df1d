import numpy as np
import pytest
from scipy.stats import norm

import votesack


def wilson(share, examples):
    z = norm.ppf(0.975)
    return sorted(np.roots([1 + z**2 / examples, -2 * share - z**2 / examples, share**2]))


@pytest.mark.parametrize(("folds", "inflation"), [(5, 2.25), (2, 3), (10, 1 + 10 / 9)])
def test_the_interval_is_wilson_s_with_nadeau_and_bengio_s_correction(folds, inflation):
    votes = {"truth": [1] * 200, "a": [1] * 160 + [0] * 40}
    estimate = votesack.select(
        {"name": ["a"]}, votes=votes, objective="measured", estimate=True, folds=folds
    ).estimate
    assert [estimate.low, estimate.high] == pytest.approx(wilson(0.8, 200 / inflation), rel=1e-6)
    assert estimate.gain_margin == pytest.approx(norm.ppf(0.975) * inflation**0.5 / 200, rel=1e-6)


class Recall(votesack.plugin.Metric):
    kind: str = "recall"

    def value(self, outcomes):
        rare = outcomes.weights * (outcomes.truth == outcomes.labels.index("rare"))
        return float(np.average(outcomes.decisions == outcomes.truth, weights=rare))


class ByRecall(votesack.plugin.Objective):
    kind: str = "by-recall"

    def bind(self, pool):
        class Scorer(votesack.plugin.Scorer):
            basis, metric, max_size = "measured", Recall(), 1

            def error(self, members):
                rare = pool.votes.truth == pool.votes.labels.index("rare")
                return np.mean(pool.votes.codes[members[0], rare] != pool.votes.truth[rare])

        return Scorer(pool)


def test_the_estimate_is_in_the_objective_s_own_metric():
    votes = {"truth": ["rare"] * 40 + ["common"] * 360, "a": ["rare"] * 20 + ["common"] * 380}
    result = votesack.select({"name": ["a"]}, votes=votes, objective=ByRecall())
    estimate = result.estimate
    assert (result.metric, estimate.metric, estimate.value, estimate.accuracy) == (
        "recall",
        "recall",
        0.5,
        0.95,
    )
    assert [estimate.low, estimate.high] == pytest.approx(wilson(0.5, 40 / 2.25), abs=0.02)
