"""What every metric must do."""

import numpy as np
from hypothesis import strategies as st

from votesack import plugin
from votesack.testing._contract import Contract, assert_round_trips, close


def _outcomes(seed: int, rows: plugin.Ints, weights: plugin.Floats, noise: float = 0.4) -> plugin.Outcomes:
    rng = np.random.default_rng(seed)
    truth = np.arange(30) % 3
    decisions = np.where(rng.random(30) < noise, rng.integers(-1, 3, 30), truth)
    chances = 0.1 + 0.7 * np.eye(3)[decisions]
    scores = (decisions == truth)[rows].astype(float)
    return plugin.Outcomes(
        truth[rows], decisions[rows], ("c0", "c1", "c2"), weights, chances[rows], range(3), scores=scores
    )


class MetricContract(Contract):
    """Needs the fixture `metric`. The labels that it is tried on are c0, c1 and c2."""

    def test_config_round_trips(self, metric: plugin.Metric) -> None:
        assert_round_trips(metric)

    def test_a_weight_counts_like_repeats_and_credits_add_up(self, metric: plugin.Metric) -> None:
        def check(seed: int) -> None:
            repeats = np.append(np.ones(3, dtype=int), np.random.default_rng(seed).integers(0, 3, 27))
            weighted = _outcomes(seed, np.arange(30), repeats.astype(float))
            repeated = _outcomes(seed, np.repeat(np.arange(30), repeats), np.ones(repeats.sum()))
            value = metric.value(weighted)
            assert value == close(metric.value(repeated)), "it must honour the weights"
            assert not metric.is_share or 0 <= value <= 1, "set `is_share` to False"
            if (credits := metric.credits(weighted)) is not None:
                assert weighted.mean(credits) == close(value), "the credits' mean must be the value"

        self._for_all(st.integers(0, 999), check)

    def test_right_decisions_are_better(self, metric: plugin.Metric) -> None:
        perfect, poor = (metric.value(_outcomes(0, np.arange(30), np.ones(30), noise)) for noise in (0, 1))
        assert (perfect > poor) == metric.higher_is_better, "`higher_is_better` is the wrong way round"
