"""Estimates on examples that have a time."""

import pandas as pd
import pytest

from pools import chosen, sure_votes


def over_days(votes, days):
    return chosen(votes.assign(day=days), mean_budget=2, time="day", estimate=True)


@pytest.mark.parametrize("days", [2, 3, 6, 12])
def test_periods_that_happen_to_be_alike_do_not_narrow_an_interval(days):
    """Each day has the same rows, so the days do not vary at all."""
    votes = pd.concat([sure_votes(200)] * days, ignore_index=True)
    result = over_days(votes, votes.index // 200)
    estimate = result.estimate
    rows_alone = 1.96 * (estimate.accuracy * (1 - estimate.accuracy) / estimate.examples) ** 0.5
    assert estimate.high - estimate.low > 2 * rows_alone
    assert estimate.gain_margin > rows_alone / 2
    assert estimate.mean_cost_high - estimate.mean_cost_low > 2 / estimate.examples**0.5
    assert ("too few distinct times" in " ".join(result.notes)) == (days < 5)


def test_days_that_are_alike_do_not_hide_the_noise_of_groups():
    """Each day has the same 40 questions, each in five equal rows."""
    one_day = sure_votes(40).loc[lambda votes: votes.index.repeat(5)]
    votes = pd.concat([one_day] * 12, ignore_index=True)
    votes = votes.assign(question=votes.index // 5, day=votes.index // 200)
    estimate = chosen(votes, mean_budget=2, groups="question", time="day", estimate=True).estimate
    questions_alone = 1.96 * (estimate.accuracy * (1 - estimate.accuracy) / (estimate.examples / 5)) ** 0.5
    assert estimate.high - estimate.low > 2 * questions_alone
