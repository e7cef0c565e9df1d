"""A frontier of cascades: its points, its matches, its table and its plot."""

import json
import re
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest

import votesack
from pools import names_in, sure_votes
from votesack.selection import claims

VOTES = sure_votes(1500, (1.7, 1.8, 2.0, 2.3))
MEMBERS = {"name": names_in(VOTES), "cost": [1, 2, 4, 40]}
OPTIONS = {"votes": VOTES, "time_limit": 600, "folds": 3}


@pytest.fixture(scope="module")
def results():
    return votesack.frontier(MEMBERS, cascade=True, **OPTIONS)


def test_it_is_a_rising_curve_whose_points_are_what_select_gives(results):
    assert len(results) >= 20
    assert (np.diff([[result.expected_cost, result.accuracy] for result in results], axis=0) > 0).all()
    point = results[len(results) // 2]
    alone = votesack.select(MEMBERS, mean_budget=point.config["mean_budget"], **OPTIONS)
    # Its neighbours are the frontier's other points.
    assert (alone.ensemble.replaced(neighbours=point.ensemble.neighbours), alone.estimate) == (
        point.ensemble,
        point.estimate,
    )
    assert len(point.ensemble.neighbours) > 3
    assert {own.version for own in point.ensemble.neighbours} < {own.ensemble.version for own in results}


def test_a_member_as_target_is_the_cheapest_point_that_matches_it(results):
    cheapest = next(result for result in results if result.matches and result.matches.name == "m3")
    (found,) = votesack.frontier(MEMBERS, cascade=True, target="m3", **OPTIONS)
    assert (found.ensemble, found.matches) == (cheapest.ensemble.replaced(neighbours=[]), cheapest.matches)
    assert found.matches.cost_share < 0.1


def test_matches_end_at_the_first_budget_that_fails(monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(claims, "is_non_inferior", lambda *_: next(verdicts, True))
    members = {"name": ["m0", "m3"], "cost": [1, 40]}
    results = votesack.frontier(
        members, mean_budget=10, steps=5, **OPTIONS | {"votes": VOTES.filter(regex="truth|m[03]")}
    )
    assert [bool(result.matches) for result in results] == [False] * 4 + [True]


def test_the_members_share_the_risk_of_a_match():
    looks = [claims.Matcher.looks(SimpleNamespace(_rivals=dict.fromkeys("abc")), name) for name in "abc"]
    assert sum(1 / own for own in looks) == pytest.approx(1)
    assert looks[2] < looks[0] == looks[1]


def test_a_printed_target_saves_that_very_row(cli, write, tmp_path, results):
    VOTES.to_csv(tmp_path / "votes.csv", index=False)
    members = write("name,cost\nm0,1\nm1,2\nm2,4\nm3,40")
    command = [
        "frontier",
        members,
        "--votes",
        tmp_path / "votes.csv",
        "--cascade",
        "--folds",
        3,
        "--time-limit",
        600,
    ]
    printed = cli(*command).out
    rows = re.findall(r"(?m)^ +([\d.]+)  [\d.]+% \(.* (0\.\d+)  m", printed)
    assert 4 <= len(rows) <= 10
    assert f"of the {len(results)} cascades" in printed
    assert printed.splitlines()[-1].startswith("A cascade matches m3 at")
    cost, target = rows[2]
    (saved,) = json.loads(cli(*command, "--target", target, "--out", tmp_path / "e.json", "--json").out)
    assert f"{saved['expected_cost']:.4g}" == cost
    assert votesack.load(tmp_path / "e.json").evaluate(VOTES).mean_cost == pytest.approx(
        saved["expected_cost"]
    )


def test_a_single_member_on_it_is_estimated_as_itself_although_its_bills_vary():
    rng = np.random.default_rng(0)
    votes = sure_votes(600, (0.3, 3), detail=None).assign(m1_cost=rng.uniform(1, 3, 600))
    *_, costlier = (
        result
        for result in votesack.frontier(
            {"name": ["m0", "m1"], "cost": [1, 2]}, votes=votes, cascade=True, time_limit=600
        )
        if result.members == ["m1"]
    )
    assert costlier.estimate.accuracy == pytest.approx(costlier.accuracy)


def test_the_plot_names_the_members_and_keeps_its_texts_apart(results):
    figure = votesack.plot_frontier(results, votesack.read_pool(MEMBERS, VOTES))
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert sorted(text.get_text() for text in axes.texts) == MEMBERS["name"]
    assert not any(
        a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(axes.texts, 2)
    )
    legend = axes.get_legend()
    assert not legend.get_window_extent().overlaps(axes.bbox)
    assert any(text.get_text().startswith("matches m3 at") for text in legend.get_texts())
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    estimates = [result.estimate for result in results]
    assert (band.min(), band.max()) == (min(own.low for own in estimates), max(own.high for own in estimates))


def test_a_name_in_the_plot_stays_text(tmp_path):
    pool = votesack.read_pool({"name": ["$\\oops$", "模型" * 40], "accuracy": [0.8, 0.81], "cost": [1, 2]})
    figure = votesack.plot_frontier(votesack.frontier(pool), pool)
    assert sorted(len(text.get_text()) for text in figure.axes[0].texts) == [7, 30]
