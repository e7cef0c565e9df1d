"""When an ensemble may be said to match a member."""

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import accuracy, chosen, names_in, sure_votes

SKILLS, COSTS = (1.6, 1.7, 1.8, 2.0), [1, 1, 1, 20]


def with_target(votes, target, costs=COSTS, **options):
    members = {"name": names_in(votes), "cost": costs}
    (result,) = votesack.frontier(members, votes=votes, target=target, time_limit=600, **options)
    return result


def near_twins(rows, gap):
    """The cheap member is right wherever the costly one is, but for this share of the rows."""
    rng = np.random.default_rng(0)
    truth, luck = rng.integers(2, size=rows), rng.permutation(rows) / rows
    return pd.DataFrame({"truth": truth, "m0": truth ^ (luck >= 0.9 - gap), "m1": truth ^ (luck >= 0.9)})


def test_a_match_states_its_margin(cli, tmp_path):
    sure_votes(2000, SKILLS).to_csv(tmp_path / "votes.csv", index=False)
    pd.DataFrame({"name": ["m0", "m1", "m2", "m3"], "cost": COSTS}).to_csv(
        tmp_path / "members.csv", index=False
    )
    shown = cli("select", tmp_path / "members.csv", "--votes", tmp_path / "votes.csv", "--mean-budget", 3).out
    assert "matches m3 at" in shown
    assert "at most 1 point worse" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("rows", "gap", "matched"), [(10_000, 0.005, True), (400, 0.005, False), (10_000, 0.012, False)]
)
def test_a_match_must_be_shown_beyond_noise(rows, gap, matched):
    votes = near_twins(rows, gap)
    assert bool(chosen(votes, costs=[1, 20], mean_budget=1, estimate=True).matches) == matched
    result = with_target(votes, "m1", [1, 20])
    assert (result.members, bool(result.matches)) == (["m0"] if matched else ["m1"], matched)
    assert ("No cheaper ensemble could be shown" in " ".join(result.notes)) != matched


def test_no_member_matches_itself():
    for seed in range(5):
        result = chosen(sure_votes(300, (0.5, 2), seed=seed), costs=[30, 100], mean_budget=100, estimate=True)
        assert result.matches is None


def test_under_a_reference_a_target_is_held_to_the_same_truths():
    skills, costs = (1.0, 1.3, 1.6, 2.6), [1, 1.5, 3, 20]
    result = with_target(sure_votes(600, skills), "m3", costs, reference="m2", folds=2)
    new = sure_votes(10_000, skills, seed=1)
    assert accuracy(result.ensemble, new) > np.mean(new["m3"] == new["truth"]) - 0.01


def test_inferred_labels_match_nobody():
    votes = sure_votes(2000, SKILLS).drop(columns="truth")
    assert chosen(votes, costs=COSTS, mean_budget=3, infer_truth=True, estimate=True).matches is None


def test_a_target_within_the_interval_is_noted():
    votes = near_twins(400, 0)
    assert "may be missed" in " ".join(with_target(votes, 0.89, [1, 20]).notes)
    assert "may be missed" not in " ".join(with_target(votes, 0.8, [1, 20]).notes)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 12), marks=pytest.mark.slow)], ids=str)
def test_the_cost_interval_holds_the_cascade_that_is_served(seeds):
    for seed in seeds:
        votes = sure_votes(150, (1, 1.5, 2), seed=seed)
        result = chosen(votes, costs=[1, 3, 20], mean_budget=15, estimate=True)
        assert result.estimate.mean_cost_low <= result.expected_cost + 1e-9
        assert result.expected_cost <= result.estimate.mean_cost_high + 1e-9


def test_intervals_reach_to_where_a_trend_leads():
    rng, rows = np.random.default_rng(0), 6000
    truth = rng.integers(2, size=rows)
    votes = pd.DataFrame({"truth": truth, "m0": truth ^ (rng.random(rows) > np.linspace(0.95, 0.75, rows))})
    declining = chosen(votes.assign(day=np.arange(rows)), time="day", estimate=True)
    assert declining.estimate.low < 0.725
    assert "moving with time" in " ".join(declining.notes)
    steady = chosen(votes.assign(day=rng.permutation(rows)), time="day", estimate=True)
    assert steady.estimate.low > 0.82
    assert "moving with time" not in " ".join(steady.notes)
