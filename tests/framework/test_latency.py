"""Seconds in tables, the time of a whole decision, and requirements on it."""

import asyncio
import json
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import answer_in, assert_drivers_agree, chosen, names_in, sure_votes, with_holes
from votesack import VotesackError
from votesack.plugin import DeclinedError

COSTS = [1, 1.5, 2, 3, 10]
MEMBERS = {"name": [f"m{place}" for place in range(5)], "cost": COSTS}


@cache
def timed(rows, seed=0, detail="confidence"):
    """The best member is slow, and all have heavy tails."""
    votes = sure_votes(rows, (1.1, 1.2, 1.2, 1.3, 1.9), seed=seed, detail=detail, shared=0.1)
    rng = np.random.default_rng(seed)
    usual = zip(names_in(votes), (0.2, 0.2, 0.25, 0.3, 2), strict=True)
    return votes.assign(**{f"{name}_seconds": rng.lognormal(np.log(own), 0.6, rows) for name, own in usual})


def walked(ensemble, votes):
    """Each decision's seconds, from driving its session as the gateway does."""
    seconds = []
    for row in votes.to_dict("records"):
        session, total = ensemble.session(row), 0
        while wanted := session.wanted:
            total += max(row[f"{name}_seconds"] for name in wanted)
            for name in wanted:
                session.tell(name, answer_in(row, name))
        seconds.append(total)
    return np.array(seconds)


@pytest.mark.parametrize("detail", ["confidence", None])
@pytest.mark.parametrize(
    "options",
    [{}, {"objective": "measured", "selector": "all"}, {"mean_budget": 5}, {"require": "p95_seconds <= 1.5"}],
    ids=str,
)
def test_the_figures_are_those_of_the_rounds_that_a_session_asks_in(detail, options):
    votes = timed(400, detail=detail)
    result = chosen(votes, costs=COSTS, **options)
    seconds = walked(result.ensemble, votes)
    for found in (result, result.ensemble.evaluate(votes)):
        assert found.mean_seconds == pytest.approx(seconds.mean())
        assert found.p95_seconds == pytest.approx(np.quantile(seconds, 0.95, method="inverted_cdf"))
        assert re.search(r"Latency +[\d.]+ s on average", str(found))


def test_later_rounds_of_a_large_vote_count_as_their_slowest():
    votes = sure_votes(300, [0.8] * 9, detail=None)
    votes = votes.assign(**{f"{name}_seconds": 1.0 for name in names_in(votes)})
    result = chosen(votes, objective="measured", selector="all")
    calls = np.mean([len(decision.asked) for decision in result.ensemble.predict(votes, trace=True)])
    assert result.mean_seconds == pytest.approx(walked(result.ensemble, votes).mean())
    assert result.mean_seconds < calls - 4.1


@pytest.mark.parametrize("budget", [{"budget": 20}, {"mean_budget": 9}, {"mean_budget": 3}], ids=str)
@pytest.mark.parametrize("require", ["p95_seconds <= 1.2", "mean_seconds <= 0.5"])
def test_the_limit_holds_on_new_rows_with_more_than_one_member(budget, require):
    result, new = chosen(timed(2000), costs=COSTS, require=require, estimate=True, **budget), timed(20_000, 1)
    name, _, limit = require.split()
    found = result.ensemble.evaluate(new)
    assert getattr(found, name) <= float(limit)
    assert found.requirements[0].value == getattr(found, name)
    assert result.estimate.low <= found.accuracy <= result.estimate.high
    assert result.best_single.name == "m3"
    assert found.accuracy > (new["m3"] == new["truth"]).mean() + 0.02
    assert found.mean_cost <= 1.02 * next(iter(budget.values()))


def test_members_are_asked_at_once_only_where_that_is_needed(tmp_path):
    votes = timed(2000, detail=None)
    plain = chosen(votes, costs=COSTS, exclude="m4")
    loose, tight = (chosen(votes, costs=COSTS, exclude="m4", require=f"p95_seconds <= {s}") for s in (9, 1.1))
    assert loose.ensemble.replaced(require=[]) == plain.ensemble
    assert (tight.ensemble.at_once, tight.members) == (True, plain.members)
    assert tight.ensemble.predict(votes) == plain.ensemble.predict(votes)
    assert tight.expected_cost == tight.cost > plain.expected_cost
    tight.ensemble.save(tmp_path / "ensemble.json")
    assert votesack.load(tmp_path / "ensemble.json").session().wanted == tight.ensemble.order


@pytest.mark.parametrize("options", [{}, {"mean_budget": 5}, {"require": "recall(2) >= 0.9"}], ids=str)
def test_every_driver_asks_at_once_alike(options):
    ensemble = chosen(timed(400), costs=COSTS, **options).ensemble.replaced(at_once=True)
    assert_drivers_agree(ensemble, with_holes(timed(100, 1), 0))
    assert {len(found.asked) for found in ensemble.predict(timed(100), trace=True)} == {len(ensemble.members)}


def test_adecide_calls_side_by_side_under_a_limit():
    ensemble = chosen(timed(2000), costs=COSTS, require="p95_seconds <= 1.1").ensemble
    everyone = asyncio.Barrier(len(ensemble.members))

    async def ask(name):
        await everyone.wait()
        return votesack.Answer("1", 0.9)

    assert asyncio.run(ensemble.adecide(ask, timeout=30)) == "1"


def test_a_router_leaves_out_a_slow_member():
    rng = np.random.default_rng(0)
    votes = {"topic": (topic := rng.integers(2, size=1000)).astype(str)}
    for name, chances, usual in (("a", [0.9, 0.4], 0.2), ("b", [0.4, 0.85], 0.3), ("slow", [0.7, 0.99], 3)):
        votes[f"{name}_score"] = rng.random(1000) < np.take(chances, topic)
        votes[f"{name}_seconds"] = rng.lognormal(np.log(usual), 0.5, 1000)
    options = {"votes": votes, "inputs": [{"column": "topic", "kind": "category"}], "estimate": False}
    assert "slow" in votesack.select(**options).members
    assert votesack.select(**options, require="p95_seconds <= 1").members == ["a", "b"]


def test_a_refusal_names_the_nearest_or_the_cause():
    with pytest.raises(DeclinedError, match="The nearest that can be had") as refusal:
        chosen(timed(2000), require="p95_seconds <= 0.1")
    (nearest,) = re.findall("had is '(.*)'", str(refusal.value))
    assert len(chosen(timed(2000), require=nearest).members) == 1
    with pytest.raises(DeclinedError, match=r"to any\), since the timed examples"):
        chosen(timed(50), require="p99_seconds <= 100")
    without = timed(400).drop(columns="m1_seconds")
    with pytest.raises(VotesackError, match=r"none for 'm1'. Add those, or `exclude`"):
        chosen(without, require="p95_seconds <= 9")
    assert chosen(without, require="p95_seconds <= 9", exclude="m1").requirements


def test_a_frontier_shows_and_keeps_it():
    found = votesack.frontier(MEMBERS, votes=timed(1000), require="p90_seconds <= 1", estimate=False, steps=4)
    assert "p95 seconds" in str(found)
    assert len(found) > 1
    assert (found.to_frame()["p90_seconds"] <= 1).all()


def test_a_long_table_and_blanks():
    rows = {"task": [1, 1, 2, 2, 3, 3], "worker": [*"ababab"], "label": [*"xxyyxx"], "truth": [*"xxyyxx"]}
    pool = votesack.read_pool(None, rows | {"Seconds": [1, 2, 3, None, -1, 5]})
    assert [pool.call_seconds(member).tolist() for member in (0, 1)] == [[1, 3, 3], [2, 5, 5]]
    assert pool.take(np.array([2])).seconds[1].tolist() == [5]
    assert "count as" not in str(votesack.select(pool, estimate=False)).replace("counts as", "")
    assert "Each counts as its member's slowest" in str(votesack.select(pool, estimate=False))
    assert votesack.read_pool(None, rows | {"seconds": [1, 1, 2, 2, 3, 3]}, inputs="seconds").seconds is None


MEMBERS_SOURCE = """
    import asyncio, random

    async def _answer(name, row):
        await asyncio.sleep(0.02)
        return str((int(row["prompt"]) + (random.Random(name + row["prompt"]).random() > 0.8)) % 2)

    async def a(row): return await _answer("a", row)
    async def b(row): return await _answer("b", row)
    async def c(row): return await _answer("c", row)
"""


@pytest.mark.parametrize("price", [{"cost": 1}, {}], ids=["priced", "timed"])
def test_seconds_go_from_a_recording_through_serving_to_the_logs_evaluation(functions, tmp_path, price):
    functions(MEMBERS_SOURCE)
    member = {"kind": "python", "concurrency": 50, **price}
    config = {"members": {name: member | {"function": f"my_functions:{name}"} for name in "abc"}}
    data = {"prompt": list(map(str, range(60))), "truth": [row % 2 for row in range(60)]}
    pool = votesack.record(config, data, tmp_path / "pool")
    assert (pd.read_csv(tmp_path / "pool/votes.csv")[["a_seconds", "c_seconds"]] >= 0.019).all(axis=None)
    result = votesack.select(pool, objective="measured", selector="all", require="mean_seconds <= 60")
    with votesack.connect(result.ensemble, config, log=tmp_path / "log.jsonl") as live:
        for prompt in data["prompt"][:6]:
            live.decide(prompt)
    expected = []
    for line in map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()):
        first, second, *third = line["decision"]["seconds"].values()
        expected.append((max if price else sum)([first, second]) + sum(third))
    assert result.ensemble.evaluate(tmp_path / "log.jsonl").mean_seconds == pytest.approx(np.mean(expected))


def test_collect_keeps_the_seconds_of_logs(write, tmp_path):
    paths = [write(f"id,truth,answer,seconds\n1,x,x,{own}\n2,y,x,0.5\n", f"m{own}.csv") for own in (1, 2)]
    assert votesack.collect(paths, out=tmp_path / "pool").seconds.tolist() == [[1, 0.5], [2, 0.5]]


@pytest.mark.parametrize("options", [{"quorum": 2}, {"include": ["m3"]}], ids=str)
def test_the_nearest_allows_for_members_that_must_be_asked(options):
    with pytest.raises(DeclinedError) as refusal:
        chosen(timed(1000), require="p95_seconds <= 0.1", **options)
    assert 0.6 < float(re.findall("<= ([\\d.]+)'$", str(refusal.value))[0]) < 1


@pytest.mark.parametrize("limit", ["p95_seconds <= 9", "mean_seconds <= 9"])
def test_a_few_timed_calls_show_no_limit(limit):
    votes = timed(1000).filter(regex="truth|m0")
    ensemble = chosen(votes, require=limit).ensemble
    assert ensemble.evaluate(votes.head(1)).requirements[0].status == "unclear"
    with pytest.raises(DeclinedError, match="too few to bound"):
        chosen(votes.assign(m0_seconds=votes["m0_seconds"].head(5)), require=limit)
