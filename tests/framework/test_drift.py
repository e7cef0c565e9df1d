"""`evaluate` reports a figure from the very row at which the test, worked out by hand, rejects."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.stats import hypergeom, norm

import votesack

# Of the chance of a false alarm, 3% goes to members that got worse. 1% is shared by the other nine tests of
# one member: deferrals, blanks, cost and the metric in both directions, and a rise in its accuracy.
FALL, OTHER = 0.03, 0.01 / 9


def lone_member(rows, wrong, blank=0, **columns):
    truth = np.arange(rows) % 2
    answers = np.where(np.arange(rows) < wrong, 1 - truth, truth).astype(float)
    answers[rows - blank :] = np.nan
    return pd.DataFrame({"truth": truth, "a": answers, **columns})


def learned(votes, **options):
    return votesack.select({"name": ["a"]}, votes=votes, objective="measured", **options).ensemble


@cache
def usual():
    """Right on 80% of 500 rows, and blank on 10%."""
    return learned(lone_member(500, 50, 50))


def drifts(ensemble, votes, **options):
    found = ensemble.evaluate(votes, **options).drift
    return {(drift.member, drift.figure): (drift.expected, drift.found) for drift in found}


def usual_counts(hits, rows, new_rows, fall, rise):
    """The least and the greatest count of new hits that pass Fisher's exact test, with mid-p values."""
    counts = np.arange(new_rows + 1)
    null = hypergeom(rows + new_rows, hits + counts, new_rows)
    so_few = null.cdf(counts) - null.pmf(counts) / 2
    return counts[(so_few >= fall) & (1 - so_few >= rise)][[0, -1]]


@pytest.mark.parametrize("rows", [60, 900])
def test_a_member_s_accuracy(rows):
    least, most = usual_counts(400, 500, rows, FALL, OTHER)
    for right in (least - 1, least, most, most + 1):
        found = drifts(usual(), lone_member(rows, rows - right)).get(("a", "accuracy"))
        assert found == (None if least <= right <= most else (0.8, right / rows))


@pytest.mark.parametrize("figure", [("a", "blanks"), (None, "deferrals")])
def test_blanks_and_rows_without_a_decision(figure):
    least, most = usual_counts(50, 500, 900, OTHER, OTHER)
    for blank in (least - 1, least, most, most + 1):
        found = drifts(usual(), lone_member(900, 90, blank)).get(figure)
        assert found == (None if least <= blank <= most else (0.1, blank / 900))


def test_without_truths_agreement_with_the_decision_is_watched():
    least, _ = usual_counts(450, 500, 300, FALL, OTHER)
    for agreeing in (least - 1, least):
        found = drifts(usual(), lone_member(300, 0, 300 - agreeing, id=range(300)).drop(columns="truth"))
        assert found.get(("a", "agreement")) == (None if agreeing == least else (0.9, agreeing / 300))


def test_rows_without_a_truth_do_not_count_toward_accuracy():
    votes = pd.concat([lone_member(100, 50)] * 2, ignore_index=True)
    assert drifts(usual(), votes.assign(truth=votes["truth"][:100]))["a", "accuracy"] == (0.8, 0.5)


def test_copies_of_a_row_in_a_group_count_once():
    least, _ = usual_counts(400, 500, 60, FALL, OTHER)
    for right in (least - 1, least):
        votes = pd.concat([lone_member(60, 60 - right, question=range(60))] * 4)
        assert (("a", "accuracy") in drifts(usual(), votes, groups="question")) == (right < least)


def test_periods_that_differ_make_the_record_count_for_fewer_rows():
    """Days are 60% or 100% right. Their mean varies as that of 80 independent rows would."""
    day = np.arange(1000) // 50
    votes = pd.concat([lone_member(50, wrong) for wrong in [0, 20, 20, 0] * 5]).assign(day=day)
    assert learned(votes, time="day").expected.overall["a"].examples == pytest.approx(
        0.16 / (0.04 / 20), abs=1
    )
    assert learned(votes.assign(day=np.arange(1000) // 50 % 2), time="day").expected.examples == 1000


@pytest.mark.parametrize("direction", [-1, 1])
def test_the_mean_cost_may_move_by_its_noise_and_one_percent(direction):
    ensemble = learned(lone_member(400, 40, a_cost=[8.0, 12.0] * 200))
    allowed = norm.isf(OTHER) * np.sqrt((2**2 + 3**2) / 2 * (1 / 400 + 1 / 100)) + 0.01 * 10
    for share in (0.999, 1.001):
        mean = 10 + direction * share * allowed
        found = drifts(ensemble, lone_member(100, 10, a_cost=[mean - 3, mean + 3] * 50))
        assert found == ({} if share < 1 else {(None, "mean cost"): pytest.approx((10, mean))})


def test_the_ensemble_s_figure_may_move_by_the_noise_of_both_intervals():
    votes = lone_member(500, 100)
    result = votesack.select({"name": ["a"]}, votes=votes, objective="measured", estimate=True, folds=2)
    z, shares = norm.ppf(0.975), np.arange(401) / 400
    wilson_radius = z * np.sqrt(shares * (1 - shares) / 400 + z**2 / (4 * 400**2)) / (1 + z**2 / 400)
    noise = np.hypot((result.estimate.high - result.estimate.low) / 2, wilson_radius) / z
    least, most = np.flatnonzero(np.abs(shares - 0.8) <= norm.isf(OTHER) * noise)[[0, -1]]
    for right in (least - 1, least, most, most + 1):
        found = drifts(result.ensemble, lone_member(400, 400 - right)).get((None, "accuracy"))
        assert found == (None if least <= right <= most else (0.8, right / 400))


def test_malformed_replies():
    _, most = usual_counts(0, 500, 300, 0, 0.001)
    for strange in (most, most + 1):
        votes = lone_member(300, 30, 30)
        votes.loc[: strange - 1, "a"] = 7
        found = drifts(usual(), votes).get(("a", "malformed replies"))
        assert found == (None if strange == most else (0, strange / 300))


def test_in_a_log_a_member_is_compared_where_it_was_asked():
    """The third member is needed on the quarter of the rows where the first two differ."""
    truth, row = np.arange(800) % 2, np.arange(800) // 2
    votes = pd.DataFrame(
        {"truth": truth, "a": truth ^ (row % 8 == 0), "b": truth ^ (row % 8 == 1), "c": truth}
    )
    members = {"name": list("abc"), "cost": [1, 1, 9]}
    ensemble = votesack.score(members, list("abc"), votes=votes, objective="measured").ensemble
    is_needed = votes["a"] != votes["b"]
    assert drifts(ensemble, votes.assign(c=votes["c"].where(is_needed))) == {}
    assert drifts(ensemble, votes.assign(c=votes["c"].where(row % 8 == 0)))["c", "blanks"] == (0, 0.5)
    assert drifts(ensemble, votes.assign(c=votes["c"].mask(row % 8 == 7)))["c", "blanks"] == (0, 0.125)


@pytest.mark.parametrize(
    ("member", "figure", "found", "sentence"),
    [
        ("a", "accuracy", 0.25, "a: accuracy fell from 50.0% to 25.0%"),
        (None, "mean cost", 1.25, "The ensemble: mean cost rose from 0.5 to 1.25"),
    ],
)
def test_a_drift_reads_as_a_sentence(member, figure, found, sentence):
    assert str(votesack.Drift(member=member, figure=figure, expected=0.5, found=found)) == sentence


def test_weights_count_in_every_figure_of_an_evaluation():
    votes = {"truth": [0, 1, 0, 1], "a": [0, 0, None, 1], "a_cost": [1, 2, 3, 4], "weight": [1, 2, 3, 4]}
    found = usual().evaluate(votes, weights="weight")
    assert (found.examples, found.checked) == (4, 4)
    assert (found.accuracy, found.coverage, found.mean_cost) == pytest.approx((0.5, 0.7, 3))
