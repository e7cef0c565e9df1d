"""Async calls, failures, traces, promises and drift."""

import asyncio
import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from pools import answer_in, assert_drivers_agree, chosen, names_in, sure_votes, with_holes
from votesack.errors import VotesackError

VOTES = sure_votes(1200, (1.4, 1.5, 1.6, 1.7, 2))
ROWS = VOTES.head(40).to_dict("records")
OPTIONS = {
    "vote": {"evidence": "labels"},
    "soft": {},
    "cascade": {"mean_budget": 2.5},
    "promise": {"promise": 0.97, "mean_budget": 1.5},
    "quorum": {"quorum": 4, "evidence": "labels"},
    "declared": {"labels": [0, 1, 2], "match": "loose", "objective": "measured"},
}


@cache
def ensemble_of(kind):
    return chosen(VOTES, **OPTIONS[kind]).ensemble


@pytest.mark.parametrize("kind", OPTIONS)
def test_every_option_survives_saving_and_every_driver(kind, tmp_path):
    ensemble_of(kind).save(tmp_path / "ensemble.json")
    loaded = votesack.load(tmp_path / "ensemble.json")
    assert (loaded, loaded.format_version) == (ensemble_of(kind), 4)
    assert_drivers_agree(loaded, with_holes(VOTES.head(200), 0))


@given(
    st.sampled_from(list(OPTIONS)),
    st.sampled_from(ROWS),
    st.sets(st.sampled_from(names_in(VOTES))),
    st.booleans(),
)
def test_all_drivers_agree_under_failures(kind, row, failing, parallel):
    ensemble, called = ensemble_of(kind), []

    def ask(name):
        if name in failing:
            raise ConnectionError
        return answer_in(row, name)

    async def ask_later(name):
        called.append(name)
        await asyncio.sleep(0)
        return ask(name)

    options = {"trace": True, "on_error": "abstain"}
    (expected,) = ensemble.predict(
        {title: [None if title[:2] in failing else value] for title, value in row.items()}, trace=True
    )
    for found in (
        ensemble.decide(ask, **options),
        *ensemble.decide_many(lambda name, _: [ask(name)], 1, **options),
        asyncio.run(ensemble.adecide(ask_later, parallel=parallel, **options)),
    ):
        assert (found.label, found.asked, found.deferred, found.member) == (
            expected.label,
            expected.asked,
            expected.deferred,
            expected.member,
        )
        assert (found.confidence, found.cost) == pytest.approx((expected.confidence, expected.cost))
        assert found.failed == [name for name in expected.asked if name in failing]
    assert called == expected.asked


def test_timeouts_errors_and_cancelling_leave_nothing_running():
    ensemble, running = ensemble_of("quorum"), set()
    first = ensemble.order[0]

    async def ask(name, fault=None):
        running.add(name)
        try:
            await asyncio.sleep(0 if name == first else 600)
            if fault:
                raise fault
            return "1"
        finally:
            running.remove(name)

    async def scenario():
        with pytest.raises(TimeoutError, match=r"'m\d' gave no answer within 0.01 s"):
            await ensemble.adecide(ask, timeout=0.01)
        with pytest.raises(KeyError):
            await ensemble.adecide(partial(ask, fault=KeyError), parallel=True)
        decision = await ensemble_of("vote").adecide(ask, timeout=0.01, on_error="abstain", trace=True)
        assert (decision.label, set(decision.failed)) == ("1", set(decision.asked) - {first})
        assert decision.failed
        task = asyncio.create_task(ensemble.adecide(ask, parallel=True))
        while len(running) < 2:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert (task.cancelled(), running, len(asyncio.all_tasks())) == (True, set(), 1)

    asyncio.run(scenario())
    with pytest.raises(ZeroDivisionError):
        ensemble.decide(lambda name: 1 / 0)


def test_one_ensemble_serves_many_threads():
    ensemble = ensemble_of("cascade").model_copy()
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda row: ensemble.decide(partial(answer_in, row)), ROWS * 10))
    assert found == ensemble.predict(VOTES.head(40)) * 10


@pytest.mark.parametrize("kind", ["vote", "cascade", "declared"])
def test_confidence_is_that_of_the_answers_seen(kind):
    new = sure_votes(6000, (1.4, 1.5, 1.6, 1.7, 2), seed=1)
    decisions = ensemble_of(kind).predict(new, trace=True)
    right = np.array([decision.label for decision in decisions]) == new["truth"].astype(str)
    sure = np.array([decision.confidence for decision in decisions])
    for part in np.array_split(np.argsort(sure, kind="stable"), 4):
        assert sure[part].mean() == pytest.approx(right[part].mean(), abs=0.04)


def test_a_promise_holds_and_defers_the_rest(cli, write, tmp_path):
    sure_votes(3000).to_csv(tmp_path / "votes.csv")
    sure_votes(8000, seed=1).to_csv(new := tmp_path / "new.csv", index_label="example_id")
    saved, plot = tmp_path / "ensemble.json", tmp_path / "promise.svg"
    shown = cli(
        "select", "--votes", tmp_path / "votes.csv", "--promise", 0.97, "--out", saved, "--plot", plot
    ).out
    assert re.search(r"Promise +answers \d\d\.\d% of the examples", shown)
    assert "share answered" in plot.read_text()
    found = votesack.load(saved).evaluate(new)
    assert (found.accuracy > 0.97, 0.2 < found.coverage < 0.9, found.drift) == (True, True, [])
    table = pd.read_csv(io.StringIO(cli("predict", saved, new, "--trace").out))
    assert list(table) == [
        "example_id",
        "prediction",
        "confidence",
        "deferred",
        "asked",
        "cost",
        "member",
        "problems",
    ]
    assert table["prediction"].notna().mean() == (~table["deferred"]).mean() == found.coverage


def test_too_few_rows_promise_nothing():
    result = chosen(sure_votes(40, (3, 3, 3)), promise=0.95)
    assert (result.coverage, set(result.ensemble.predict(VOTES))) == (0, {None})
    assert "too few to promise" in " ".join(result.notes)


def test_evaluate_refits_nothing_and_names_the_member_that_moved(cli, tmp_path):
    ensemble_of("vote").save(saved := tmp_path / "ensemble.json")
    new = sure_votes(600, (1.4, 1.5, 1.6, 1.7, 2), seed=3, detail=None)
    assert (
        ensemble_of("vote").evaluate(new).drift
        == ensemble_of("vote").evaluate(new.drop(columns="truth")).drift
        == []
    )
    moved = new.assign(m1=new["m1"].mask(new.index % 5 == 0, 0), m2=new["m2"].mask(new.index % 4 == 0))
    found = {(drift.member, drift.figure) for drift in ensemble_of("vote").evaluate(moved).drift}
    assert {("m1", "accuracy"), ("m2", "blanks")} <= found
    assert "m0" not in dict(found)
    assert ("m1", "agreement") in {
        (drift.member, drift.figure)
        for drift in ensemble_of("vote").evaluate(moved.drop(columns="truth")).drift
    }
    new.assign(truth=(new["truth"] + 1) % 3).to_csv(tmp_path / "shifted.csv")
    ran = cli("evaluate", saved, tmp_path / "shifted.csv", "--fail-under", "80%")
    assert (ran.code, bool(re.search(r"Accuracy +\d\.\d\d% ", ran.out)), "m0: accuracy fell" in ran.out) == (
        1,
        True,
        True,
    )
    assert cli("evaluate", saved, tmp_path / "shifted.csv").code == 0
    assert "use `evaluate`" in votesack.score(None, ["m0"], votes=new).notes[-1]


def test_declared_labels_keep_refusals_from_winning(tmp_path):
    votes = sure_votes(300, (2, 1, 1, 1), detail=None).astype(str)
    votes.loc[::2, ["m1", "m2", "m3"]] = "I cannot answer"
    names = names_in(votes)
    plain, declared = (
        votesack.score({"name": names}, names, votes=votes, objective="measured", labels=labels)
        for labels in (None, [0, 1, 2])
    )
    assert (plain.accuracy < 0.5, declared.accuracy > 0.8) == (True, True)
    assert "'I cannot answer' is 38% of the answers, but never the truth" in " ".join(plain.notes)
    assert declared.ensemble.decide(lambda name: "2" if name == "m1" else "Sorry") == "2"
    with pytest.raises(VotesackError, match="labels: the truth '2' is not among them"):
        chosen(votes, labels=[0, 1])


def test_loading_and_deciding_import_nothing_heavy(tmp_path):
    ensemble_of("promise").save(tmp_path / "e.json")
    heavy = "{'numba', 'sklearn', 'polars', 'scipy', 'matplotlib'}"
    probe = (
        f"import sys, votesack; votesack.load('e.json').decide(lambda name: '1'); print({heavy} & "
        f"set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], cwd=tmp_path, text=True).strip() == "set()"
