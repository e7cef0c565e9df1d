"""`connect`: it serves what was recorded, says when it does not, and logs what `evaluate` reads."""

import asyncio
import gc
import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import votesack
from chat import Raw, completion, noisy, reviews, truth_of
from gateways import PRICES, ROWS, priced, recording


def data():
    return reviews(ROWS) | {"topic": ["short" if row < 60 else "long" for row in range(ROWS)]}


def rows_of(columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def sometimes_odd(heard):
    odd = [completion("Hard to say."), completion("positive"), completion(None, refusal="No.")]
    number = int(heard.prompt.split()[-1]) + len(heard.model)
    return odd[number % 3] if number % 11 == 0 else noisy(heard)


def assert_same(served, predicted):
    for ours, theirs in zip(served, predicted, strict=True):
        assert ours == replace(
            theirs, confidence=pytest.approx(theirs.confidence), cost=pytest.approx(theirs.cost)
        )


@pytest.fixture
def recorded(server, tmp_path):
    """An ensemble that asks all three, and its config."""
    config = priced(server)
    pool, _ = recording(server, tmp_path, config, data())
    return votesack.select(pool, include=list(PRICES), quorum=3, estimate=False).ensemble, config


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 1},
        {"mean_budget": 1e-4},
        {"mean_budget": 1e-4, "inputs": ["topic", "prompt"]},
        {"budget": 1, "promise": 0.7},
        {"budget": 1, "evidence": "labels", "quorum": 2},
    ],
    ids=str,
)
def test_replaying_the_recorded_rows_gives_the_decisions_of_predict(server, tmp_path, options):
    server.respond = sometimes_odd
    config, votes, log = priced(server), tmp_path / "pool/votes.csv", tmp_path / "log.jsonl"
    pool, recorded = recording(server, tmp_path, config, data())
    votesack.select(pool, estimate=False, **options).ensemble.save(tmp_path / "ensemble.json")
    assert "Review" not in (tmp_path / "ensemble.json").read_text()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(recorded:|price)")
        served = votesack.connect(tmp_path / "ensemble.json", config, log=log)
    decisions = [served.decide(row) for row in rows_of(data())]
    assert_same(decisions, served.ensemble.predict(votes, trace=True))
    assert len(server.heard) == sum(len(decision.asked) for decision in decisions)
    assert {json.dumps(heard.body) for heard in server.heard} <= recorded

    assert_same(decisions, served.ensemble.predict(log, trace=True))
    logged, expected = served.ensemble.evaluate(log), served.ensemble.evaluate(votes)
    assert (logged.accuracy, logged.coverage, logged.drift) == (expected.accuracy, expected.coverage, [])
    assert logged.mean_cost == pytest.approx(expected.mean_cost)


def test_a_router_gets_its_inputs_and_serves_an_answer_whole(server, functions, tmp_path):
    functions("def passes(row, answer): return ('large' in answer) == (row['topic'] == 'long')")
    opening = {"small": "    indented by", "medium": "=sum of", "large": "- a list by"}
    server.respond = lambda heard: completion(f'{opening[heard.model]} {heard.model}\n"{heard.prompt}" ')
    config = {
        "members": priced(server)["members"],
        "judge": {"kind": "python", "function": "my_functions:passes"},
    }
    pool = votesack.record(config, data(), "pool")
    ensemble = votesack.select(pool, mean_budget=1, inputs=["topic"], estimate=False).ensemble
    functions("raise ImportError('Serving needs no judge.')")
    with votesack.connect(ensemble, config, log="log.jsonl") as served:
        decisions = [served.decide(row["prompt"], inputs={"Topic": row["topic"]}) for row in rows_of(data())]
        with pytest.raises(votesack.VotesackError, match="reads 'topic', which was not given"):
            served.decide("A prompt")
    assert_same(decisions, ensemble.predict("pool/votes.csv", trace=True))
    assert (decisions[-1].member, decisions[-1].label) == ("large", '- a list by large\n"Review number 119" ')
    assert ensemble.evaluate("log.jsonl").mean_cost == pytest.approx(
        ensemble.evaluate("pool/votes.csv").mean_cost
    )


def test_functions_are_served_as_they_were_recorded_and_in_seconds(functions, tmp_path):
    functions("""
        import random, votesack
        from chat import truth_of
        def member(row):
            sure = random.Random(row["id"]).random()
            return votesack.Answer(truth_of(row["prompt"]).upper() if sure > 0.3 else "positive", sure)
    """)
    config = {
        "labels": ["positive", "negative"],
        "members": {"a": {"kind": "python", "function": "my_functions:member"}},
    }
    ensemble = votesack.select(votesack.record(config, data(), "pool"), estimate=False).ensemble
    served = votesack.connect(ensemble, config)
    assert [served.decide(row).label for row in rows_of(data())] == ensemble.predict("pool/votes.csv")
    with pytest.warns(UserWarning, match="has a price, which is not used"):
        with_price = votesack.connect(ensemble, config, overrides=["members.a.cost=1000"])
    assert 0 < with_price.decide(rows_of(data())[0]).cost < 1000


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        (
            "members.small.model=medium",
            "'small' is not called as it was recorded: its model is 'medium', not 'small'",
        ),
        ("members.large.template=Review: {prompt}", "'large' .* its prompt differs"),
        ("members.large.system=Be brief.", "'large' .* its prompt differs"),
        ("members.large.params.temperature=1", "'large' .* its parameters or its code differ"),
        ('labels=["positive", "negative", "mixed"]', "its labels differ"),
    ],
)
def test_it_warns_of_a_member_that_is_called_otherwise(recorded, override, warning):
    with pytest.warns(UserWarning, match="not called as it was recorded") as caught:
        votesack.connect(*recorded, overrides=[override])
    with pytest.warns(UserWarning, match=warning):
        warnings.warn(caught[0].message, stacklevel=1)
    assert caught[0].filename == __file__


def test_a_new_address_price_or_limit_is_no_change_and_the_cost_is_todays(recorded, server):
    ensemble, config = recorded
    members = {model: server.member(model, cost=5, timeout=9, base_url=f"{server.url}/2") for model in PRICES}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert votesack.connect(ensemble, config | {"members": members}).decide("A prompt").cost == 15
    members = {model: server.member(model, cost=None) for model in PRICES}
    with pytest.warns(UserWarning, match="has no price now"):
        served = votesack.connect(ensemble, config | {"members": members})
    assert served.decide("A prompt").cost == pytest.approx(sum(ensemble.costs))


@pytest.mark.parametrize(
    "fault", [Raw(500), Raw(401), Raw(200, "{"), Raw(429, "", {"Retry-After": 60}), "hang"], ids=str
)
def test_a_member_that_fails_is_passed_over_and_reported_once(recorded, server, tmp_path, caplog, fault):
    ensemble, config = recorded
    ensemble = ensemble.replaced(quorum=2)
    first, log = ensemble.order[0], tmp_path / "log.jsonl"
    server.respond = lambda heard: (
        noisy(heard) if heard.model != first else server.hang() if fault == "hang" else fault
    )
    overrides = [f"members.{first}.timeout={0.2 if fault == 'hang' else 60}"]
    with votesack.connect(ensemble, config, log=log, overrides=overrides) as served:
        decisions = [served.decide("Review number 5") for _ in range(2)]
    assert [(decision.label, decision.failed) for decision in decisions] == [
        (truth_of("Review number 5"), [first])
    ] * 2
    assert caplog.text.count(f"a call to {first!r} failed") == 1
    assert json.loads(log.read_text().splitlines()[0])["decision"]["failed"] == [first]
    with pytest.raises(votesack.VotesackError, match=f"a call to {first!r} failed"):
        votesack.connect(ensemble, config, on_error="raise", overrides=overrides).decide("A prompt")


def test_truths_are_logged_as_they_were_recorded_and_evaluate_takes_other_spellings(recorded, tmp_path):
    log, rows = tmp_path / "log.jsonl", rows_of(data())[:30]
    with votesack.connect(*recorded, log=log) as served:
        right = [served.decide(row | {"truth": row["truth"].title()}).label == row["truth"] for row in rows]
    found = served.ensemble.evaluate(log)
    assert found.accuracy == pytest.approx(sum(right) / 30)
    assert not found.notes
    log.write_text(log.read_text().replace('"truth": "positive"', '"truth": "Positive"'))
    assert served.ensemble.evaluate(log).accuracy == found.accuracy


@pytest.mark.parametrize("log_prompts", [False, True])
def test_the_columns_of_a_template_are_as_private_as_the_prompt(server, tmp_path, log_prompts):
    config, log = server.config("small") | {"template": "{id}: {text}"}, tmp_path / "log.jsonl"
    pool = votesack.record(config, {"id": [1], "text": ["a"], "truth": ["positive"]}, tmp_path)
    ensemble = votesack.select(pool, budget=1, estimate=False).ensemble

    async def serve():
        options = {"log": log, "log_prompts": log_prompts, "log_columns": ["Topic"]}
        async with votesack.connect(ensemble, config, **options) as served:
            await served.adecide({"id": 2, "Text": "My secret", "topic": "b"})
        with pytest.raises(votesack.VotesackError, match="closed"):
            served.decide({"id": 2, "text": "a"})

    asyncio.run(serve())
    line = json.loads(log.read_text())
    assert (line["id"], line["topic"], "Text" in line) == (2, "b", log_prompts)


def test_one_connection_serves_threads_and_loops_with_a_whole_line_for_each(recorded, tmp_path):
    prompts, log = data()["prompt"][:30], tmp_path / "logs/log.jsonl"
    expected = recorded[0].predict(tmp_path / "pool/votes.csv")[:30]

    async def together():
        return await asyncio.gather(*map(served.adecide, prompts))

    with votesack.connect(*recorded, log=log) as served, ThreadPoolExecutor(8) as threads:
        for decisions in (
            asyncio.run(together()),
            asyncio.run(together()),
            threads.map(served.decide, prompts),
        ):
            assert [decision.label for decision in decisions] == expected
    assert len(list(map(json.loads, log.read_text().splitlines()))) == 90
    assert "Review" not in log.read_text()
    with pytest.raises(votesack.VotesackError, match="closed"):
        served.decide("A prompt")
    votesack.connect(*recorded, log=log, log_prompts=True).decide("Review number 1")
    assert "Review number 1" in log.read_text()


def test_cancelling_a_decision_cancels_its_call(functions):
    functions("""
        import asyncio, threading
        started, cancelled = threading.Event(), threading.Event()
        async def member(row):
            try:
                if row["prompt"] == "hang":
                    started.set()
                    await asyncio.sleep(60)
            except asyncio.CancelledError:
                cancelled.set()
                raise
            return "positive"
    """)
    config = {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}
    served = votesack.connect(votesack.select(votesack.record(config, reviews(9), "pool")).ensemble, config)
    import my_functions

    async def give_up():
        decision = asyncio.create_task(served.adecide("hang"))
        await asyncio.to_thread(my_functions.started.wait, 30)
        decision.cancel()

    asyncio.run(give_up())
    assert my_functions.cancelled.wait(30)
    assert not served.decide("fine").failed


def test_a_connection_that_is_dropped_leaves_no_thread(recorded):
    before = set(threading.enumerate())
    votesack.connect(*recorded).decide("A prompt")
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - before if "votesack" in thread.name]


def test_what_cannot_be_served_is_refused_by_name(recorded, server, tmp_path):
    ensemble, config = recorded
    for arguments, options, message in (
        ((ensemble, server.config("small")), {}, "the config lacks the ensemble's 'medium', 'large'"),
        ((3, config), {}, "should be a path or a result's `ensemble`"),
        (recorded, {"log": tmp_path / "log.csv"}, r"must end in \.jsonl"),
        (recorded, {"log_prompts": True}, "it needs a `log`"),
        (recorded, {"on_error": "ignore"}, "on_error"),
    ):
        with pytest.raises(votesack.VotesackError, match=message):
            votesack.connect(*arguments, **options)
    with pytest.warns(UserWarning, match="prompt differs"):
        served = votesack.connect(ensemble, config | {"template": "{topic}: {prompt}"})
    for prompt, message in (
        ("A prompt", "the template needs 'topic'"),
        (["a"], "should be text"),
        ("", "empty"),
    ):
        with pytest.raises(votesack.VotesackError, match=message):
            served.decide(prompt)
    assert not server.heard


def test_a_members_table_may_use_the_columns_title_for_something_else():
    members = {"name": ["a"], "recorded_with": ["a microphone"]}
    result = votesack.select(members, votes={"truth": list("xyxy"), "a": list("xyxx")}, estimate=False)
    assert result.ensemble.recorded_with is None
