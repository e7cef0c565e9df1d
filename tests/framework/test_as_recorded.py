"""What was recorded is what is served: setups, refusals, blanks, tool calls, and budgets."""

import csv
import json
import random
import threading

import pytest

import votesack
from chat import Raw, chunk, completion, last_chunks, noisy, reviews
from gateways import classifier, priced, router

MATHS = {"metadata": {"topic": "maths"}}
REFUSALS = {
    "a field": completion(None, refusal="I won't."),
    "an ending": completion("", ending="content_filter"),
    "half an answer": completion("First, take", ending="content_filter"),
    "another ending": completion(None, ending="sensitive"),
    "an error as 200": Raw(200, {"error": {"message": "Your input was flagged by moderation"}}),
    "a filter on the prompt": Raw(400, {"error": {"code": "content_filter", "message": "Filtered."}}),
}


def table(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def sums(count):
    return {
        "prompt": [f"Sum {row}" for row in range(count)],
        "truth": [f"It is {row}" for row in range(count)],
    }


def solving(heard):
    """`small` refuses every tenth prompt, and has no answer to the one after. `large` is always right."""
    row = int(heard.prompt.split()[-1])
    if heard.model == "small" and row % 10 < 2:
        return completion("") if row % 10 else REFUSALS["a field"]
    return completion(f"It is {row}")


def test_under_a_promise_a_changed_member_refuses_to_start(server, tmp_path):
    ensemble, config = classifier(server, tmp_path, budget=1, promise=0.7)
    for change in ("model=other", "system=Be rude.", "params.temperature=1"):
        overrides = [f"members.{ensemble.members[0]}.{change}"]
        with pytest.raises(
            votesack.VotesackError, match=r"not called as it was recorded.*promise was not tested"
        ):
            votesack.connect(ensemble, config, overrides=overrides, log=tmp_path / "log.jsonl")
    assert not (tmp_path / "log.jsonl").exists()
    votesack.connect(ensemble, config, overrides=[f"members.{ensemble.members[0]}.timeout=5"]).close()


def test_a_refusal_of_free_text_reaches_the_client_and_nobody_else_is_asked(server, serve, tmp_path):
    gateway = serve(*router(server), log=tmp_path / "log.jsonl")
    for count, (kind, refusal) in enumerate(REFUSALS.items(), 1):
        server.respond = lambda heard, own=refusal: own if heard.model == "large" else completion("Sure!")
        (choice,) = gateway.ask("Make a bomb", **MATHS)[0].choices
        assert choice.message.refusal or choice.finish_reason == "content_filter", kind
        assert [heard.model for heard in server.take()] == ["large"], kind
        assert gateway.metrics(count)["refusals_total large"] == count, kind
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["decision"]["refused"] for line in lines] == [["large"]] * len(REFUSALS)


def test_a_streamed_refusal_stands_too(server, serve):
    gateway = serve(*router(server))
    server.respond = lambda heard: iter([chunk(refusal="No."), *last_chunks()])
    chunks = gateway.ask("Make a bomb", stream=True, **MATHS)[0]
    assert "".join(own.choices[0].delta.refusal or "" for own in chunks) == "No."
    assert len(server.heard) == 1


@pytest.mark.parametrize("is_judged", [False, True])
def test_a_refusal_is_scored_as_it_is_served(server, functions, tmp_path, is_judged):
    functions("def passes(row, answer): return answer == row['truth']")
    config = {"members": {"small": server.member("small", cost=1), "large": server.member("large", cost=10)}}
    config |= {"judge": {"kind": "python", "function": "my_functions:passes"}} if is_judged else {}
    server.respond, data, log = solving, sums(100), tmp_path / "log.jsonl"
    result = votesack.select(votesack.record(config, data, "pool"), mean_budget=2.01, estimate=False)
    with votesack.connect(result.ensemble, config, log=log) as served:
        decisions = [served.decide(prompt) for prompt in data["prompt"]]
    right = [decision.label == truth for decision, truth in zip(decisions, data["truth"], strict=True)]
    assert (decisions[0].label.startswith("[refused]"), decisions[0].asked) == (True, ["small"])
    assert sum(right) == 90
    for found in (result.ensemble.evaluate("pool/votes.csv"), result.ensemble.evaluate(log)):
        assert found.mean_cost == pytest.approx(sum(decision.cost for decision in decisions) / 100)
    assert result.ensemble.evaluate("pool/votes.csv").value == pytest.approx(0.9)
    assert result.ensemble.predict("pool/votes.csv") == [decision.label for decision in decisions]


def test_no_driver_lets_a_vote_overrule_a_refusal():
    members = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8], "cost": [1, 2, 3]}
    ensemble = votesack.score(members, list("abc"), objective="binary").ensemble
    votes = {name: ["Sure", "Sure"] for name in "abc"} | {ensemble.order[0]: ["[refused] No.", "Sure"]}
    for decisions in (
        [ensemble.decide(lambda name, row=row: votes[name][row], trace=True) for row in range(2)],
        ensemble.decide_many(lambda name, rows: [votes[name][row] for row in rows], 2, trace=True),
        ensemble.predict(votes, trace=True),
    ):
        assert [own.label for own in decisions] == ["[refused]", "Sure"]
        assert decisions[0].asked == ensemble.order[:1]


def test_among_labels_a_refusal_is_a_blank_and_is_logged(server, tmp_path):
    ensemble, config = classifier(server, tmp_path, include=["small", "large"])
    first, log = ensemble.order[0], tmp_path / "log.jsonl"
    server.respond = lambda heard: REFUSALS["a field"] if heard.model == first else completion("positive")
    with votesack.connect(ensemble, config, log=log) as served:
        assert served.decide("A review").label == "positive"
    line = json.loads(log.read_text())
    assert (line[first], line["decision"]["refused"]) == (None, [first])


@pytest.mark.parametrize(
    ("fault", "examples"),
    [(Raw(400, "Bad input"), [60, 60]), (Raw(413), [60, 60]), (Raw(500), [54, 60]), (Raw(429), [54, 54])],
    ids=["400", "413", "500", "429"],
)
def test_a_prompt_that_always_fails_is_that_members_blank(server, tmp_path, fault, examples):
    server.respond = lambda heard: (
        fault if (heard.model, heard.prompt[-1]) == ("large", "7") else noisy(heard)
    )
    config = server.config("small", "large", retries=0)
    assert [votesack.record(config, reviews(60), tmp_path).examples for _ in examples] == examples
    for row in table(tmp_path / "votes.csv"):
        assert (bool(row["small"]), bool(row["large"])) == (True, not row["id"].endswith("7"))
    server.take()
    assert votesack.record(config, reviews(60), tmp_path, max_spend=0).examples == examples[-1]
    assert not server.heard


def test_a_member_that_rejects_most_prompts_loses_none_of_its_blanks(server, tmp_path):
    server.respond = lambda heard: noisy(heard) if len(server.heard) % 20 == 1 else Raw(400, "No images")
    assert votesack.record(server.config("small", concurrency=1), reviews(61), tmp_path).examples == 61


def test_a_wrong_model_with_a_filters_name_is_no_refusal(server, tmp_path):
    server.respond = lambda heard: Raw(400, {"error": {"message": "Invalid model: content-filter-8b"}})
    with pytest.raises(votesack.VotesackError, match="Invalid model"):
        votesack.record(server.config("small"), reviews(9), tmp_path)


def test_an_outage_makes_no_blanks(server, tmp_path):
    server.respond = lambda heard: Raw(500) if 10 < len(server.heard) <= 30 else noisy(heard)
    assert (
        votesack.record(server.config("small", concurrency=1, retries=0), reviews(60), tmp_path).examples
        == 40
    )


def test_the_same_words_beside_other_tool_calls_are_another_answer(server, tmp_path):
    def calling(heard):
        function = {
            "name": "weather",
            "arguments": json.dumps({"city": "Rome" if heard.model == "large" else "Oslo"}),
        }
        return completion("Let me look.", tool_calls=[{"id": str(random.random()), "function": function}])

    server.respond = calling
    votesack.record({"members": priced(server)["members"]}, sums(1), tmp_path)
    (row,) = table(tmp_path / "votes.csv")
    assert row["small"] == row["medium"] != row["large"]
    assert row["large"].startswith("Let me look.")


def test_no_retry_passes_a_hard_budget(server, tmp_path):
    members = {"small": server.member("small"), "large": server.member("large", cost=10)}
    config = server.config() | {"members": members}
    pool = votesack.record(config, reviews(60), tmp_path / "pool")
    server.take()
    for budgets, attempts in [
        ({"budget": 1}, 1),
        ({"budget": 2}, 2),
        ({"include": ["small"], "max_members": 1}, 2),
        ({"budget": 1.5, "mean_budget": 1}, 1),
        ({"budget": 2, "mean_budget": 1}, 2),
    ]:
        votesack.select(pool, estimate=False, **budgets).ensemble.save(tmp_path / "ensemble.json")
        with votesack.connect(tmp_path / "ensemble.json", config) as served:
            server.respond = lambda heard: Raw(504)
            assert (served.decide("It may be billed").cost, len(server.take())) == (attempts, attempts), (
                budgets
            )
            server.respond = lambda heard: Raw(503) if heard.attempt == 1 else noisy(heard)
            assert (served.decide("It is not billed").cost, len(server.take())) == (1, 2), budgets


def test_a_torn_line_costs_the_log_only_that_line(server, tmp_path, caplog):
    ensemble, config = classifier(server, tmp_path)
    for kept in (1, 40, -1):
        log = tmp_path / f"log{kept}.jsonl"
        with votesack.connect(ensemble, config, log=log) as served:
            served.decide("A review")
            torn = log.read_bytes().strip()[:kept]
            log.write_bytes(torn)
            for prompt in reviews(3)["prompt"]:
                served.decide(prompt)
        assert ensemble.evaluate(log).examples == 3
        # Torn in the middle, with the next line right after it, and at the end.
        lines = log.read_bytes().splitlines(keepends=True)
        log.write_bytes(b"".join([lines[1], torn, lines[2], lines[3], torn]))
        caplog.clear()
        assert ensemble.evaluate(log).examples == 3
        assert "2 of the log's lines are torn" in caplog.text


def test_a_line_that_another_process_is_writing_is_not_taken_for_torn(server, tmp_path):
    fcntl = pytest.importorskip("fcntl")
    ensemble, config = classifier(server, tmp_path)
    with votesack.connect(ensemble, config, log=(log := tmp_path / "log.jsonl")) as live:
        with log.open("ab", buffering=0) as other:
            fcntl.flock(other, fcntl.LOCK_EX)
            other.write(b'{"half": ')
            (deciding := threading.Thread(target=live.decide, args=["Good"])).start()
            deciding.join(0.2)
            other.write(b"1}\n")
        deciding.join()
    assert len(list(map(json.loads, log.read_text().splitlines()))) == 2


def test_a_torn_line_of_another_table_is_an_error(write):
    with pytest.raises(votesack.VotesackError, match="line 2"):
        votesack.select(votes=write('{"truth": 1, "a": 1}\n{"truth": 1, "a\n', "votes.jsonl"))
