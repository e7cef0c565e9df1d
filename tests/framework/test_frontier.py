import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack
from votesack import testing

DIGITS = Path(__file__).parents[2] / "examples" / "digits"


def true_frontier(pool):
    scorer = votesack.plugin.Objective.of("binary").bind(votesack.read_pool(pool))
    points = sorted(
        (round(sum(pool["cost"][i] for i in subset), 9), scorer.error(subset))
        for subset in twins.affordable_subsets(pool, math.inf)
    )
    kept = points[:1]
    for cost, error in points:
        if error < kept[-1][1] * (1 - 1e-12):
            kept.append((cost, error))
    return kept


@given(testing.pools(max_size=6))
def test_a_short_frontier_is_found_whole(pool):
    found = votesack.frontier(pool, objective="binary", steps=200, time_limit=600)
    assert [(result.cost, result.error) for result in found] == [
        pytest.approx(point) for point in true_frontier(pool)
    ]
    assert all(
        result.status == "optimal" and result.cost <= result.config["budget"] * (1 + 1e-9) for result in found
    )


@given(testing.pools(max_size=6), st.sampled_from([0.3141, 0.7071, 0.9313]))
def test_a_target_gets_the_cheapest_ensemble_that_reaches_it(pool, target):
    reaching = [cost for cost, error in true_frontier(pool) if 1 - error >= target]
    if reaching:
        (found,) = votesack.frontier(pool, objective="binary", target=target, time_limit=600)
        assert found.cost == pytest.approx(reaching[0])
    else:
        with pytest.raises(votesack.VotesackError, match="no ensemble was found that reaches"):
            votesack.frontier(pool, target=target, time_limit=600)


def test_table_json_and_plot(cli, tmp_path):
    arguments = [
        "frontier",
        DIGITS / "members.csv",
        "--votes",
        DIGITS / "votes.csv",
        "--budget",
        1,
        "--time-limit",
        600,
    ]
    assert "on new examples" in cli(*arguments, "--plot", tmp_path / "frontier.svg").out
    assert "estimate for new examples" in (tmp_path / "frontier.svg").read_text()

    found = json.loads(cli(*arguments, "--no-estimate", "--json").out)
    pool = votesack.read_pool(DIGITS / "members.csv", DIGITS / "votes.csv")
    for cost, accuracy in zip(pool.cost[pool.cost <= 1], pool.accuracy[pool.cost <= 1], strict=True):
        assert max(result["accuracy"] for result in found if result["cost"] <= cost) >= accuracy
    (cheapest,) = json.loads(cli(*arguments, "--target", "92%", "--json").out)
    assert cheapest["estimate"]["accuracy"] >= 0.92


@pytest.mark.parametrize(
    ("accuracies", "drawn", "label"),
    [
        ([0.9, 0.89, 0.88, 0.2], [0.9, 0.89, 0.88], "single members (1 more below)"),
        ([0.7] * 9, [0.7] * 9, "single members"),
    ],
)
def test_a_plot_leaves_out_only_members_far_below_the_rest(accuracies, drawn, label):
    pool = votesack.read_pool({"name": range(len(accuracies)), "accuracy": accuracies})
    (singles,) = votesack.plot_frontier([votesack.select(pool)], pool).axes[0].collections
    assert (singles.get_offsets()[:, 1].tolist(), singles.get_label()) == (drawn, label)


def test_a_frontier_that_was_cut_short_says_so(cli):
    arguments = ["frontier", DIGITS / "members.csv", "--votes", DIGITS / "votes.csv", "--time-limit", 0]
    shown = cli(*arguments).out
    assert "not proved, cut short" in shown
    assert "cut the frontier short" in shown
    assert "the time limit cut the search short" in cli(*arguments, "--target", 0.99).err
    assert "no ensemble was found" in cli(*arguments[:2], "--budget", 1, "--target", 0.999).err


def test_a_frontier_covers_its_range_before_it_refines():
    budgets = []

    class Watching(votesack.plugin.Selector):
        kind: str = "watching"

        def run(self, search):
            budgets.append(search.budget.limits["cost"])
            return votesack.plugin.Selector.of("auto").run(search)

    votesack.frontier({"name": range(64), "accuracy": [0.6] * 64}, selector=Watching(), steps=8)
    assert budgets[:4] == pytest.approx([1, 4, 16, 64])
