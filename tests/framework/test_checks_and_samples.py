"""`match`, `check` and `samples` in recording and serving."""

import json
import random
from pathlib import Path

import pytest

import votesack
from chat import Raw, chunk, completion, last_chunks
from gateways import router
from votesack import VotesackError

CHECKS = """
    import json, time
    def is_even(row, answer):
        return json.loads(answer)["n"] % 2 == 0
    def accepts(row, answer):
        return True
    def rates(row, answer):
        return json.loads(answer)["n"] / 1000
    def raises(row, answer):
        return 1 / ("7" not in row["prompt"]) > 0
    def hangs(row, answer):
        return time.sleep(3 * ("7" in row["prompt"])) is None
"""
PRICES = {"input_per_million": 1e6, "output_per_million": 1e6}


def doubles(count, start=0):
    numbers = range(start, start + count)
    return {"prompt": list(map(str, numbers)), "truth": [json.dumps({"n": 2 * number}) for number in numbers]}


def doubling(heard):
    """`small` is off by one on every third number."""
    number = int(heard.prompt)
    found = 2 * number + (heard.model == "small" and number % 3 == 0)
    return completion(f'{heard.model} says:\n```json\n{{"n": {found}.0}}\n```', reasoning_content="Twice.")


@pytest.fixture
def config(server, functions):
    functions(CHECKS)
    server.respond = doubling
    members = {"small": server.member("small"), "large": server.member("large", cost=10)}
    return {"match": "json", "check": "my_functions:is_even", "members": members}


def cascade(config, **options):
    pool = votesack.record(config, doubles(90), "pool")
    return votesack.select(pool, **{"mean_budget": 6, "estimate": False} | options).ensemble


def test_a_rejected_answer_goes_to_the_next_member_in_recording_and_serving(server, config, serve):
    ensemble = cascade(config)
    assert ensemble.evaluate("pool/votes.csv").accuracy == 1
    with votesack.connect(ensemble, config, log="log.jsonl") as served:
        rejected, passed = (
            served.decide(prompt, inputs={"truth": f'{{"n": {prompt * 2}}}'}) for prompt in (3, 4)
        )
    assert (rejected.asked, rejected.member, passed.asked) == (["small", "large"], "large", ["small"])
    assert rejected.problems == ["The answer of 'small' was rejected by the check."]
    assert passed.label == 'small says:\n```json\n{"n": 8.0}\n```'
    assert ensemble.evaluate("log.jsonl").accuracy == 1
    assert "says" not in Path("log.jsonl").read_text()

    gateway = serve(ensemble, config)
    reply, _ = gateway.ask("3")
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content) == (rejected.label, "Twice.")
    assert reply.usage.prompt_tokens == 40
    chunks, _ = gateway.ask("3", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == rejected.label


def test_changing_the_check_or_the_format_pays_for_no_call_again(server, config):
    ensemble = cascade(config)
    server.take()
    accepting = config | {"check": "my_functions:accepts", "match": {"kind": "json", "fields": ["n"]}}
    pool = votesack.record(accepting, doubles(90), "pool")
    assert not server.take()
    assert pool.answers(0).values.min() >= 0
    with pytest.warns(UserWarning, match="check"):
        votesack.connect(ensemble, accepting)


def test_a_number_from_the_check_is_the_confidence(config):
    pool = votesack.record(config | {"check": "my_functions:rates"}, doubles(3), "pool")
    assert pool.answers(1).confidence.tolist() == [0, 0.002, 0.004]


@pytest.mark.parametrize(("name", "cause"), [("raises", "ZeroDivisionError"), ("hangs", "within 0.3 s")])
def test_a_check_that_raises_or_hangs_has_failed_and_is_reported(config, caplog, name, cause):
    config["check"] = {"function": f"my_functions:{name}", "timeout": 0.3}
    pool = votesack.record(config, doubles(10), "pool")
    assert pool.accuracy[1] == 0.9
    assert cause in next(note for note in pool.notes if "could not be checked" in note)
    caplog.clear()
    with votesack.connect(votesack.select(pool, estimate=False).ensemble, config) as served:
        decision = served.decide("7")
    assert decision.label is None
    assert cause in decision.problems[0]
    assert "the check failed" in caplog.text


def test_a_requests_schema_is_a_check(server, config, serve):
    del config["check"], config["match"]
    server.respond = lambda heard: completion(
        json.dumps(
            {"n": "many" if heard.model == "small" and int(heard.prompt) % 3 == 0 else 2 * int(heard.prompt)}
        )
    )
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    rows = [
        {"messages": [{"role": "user", "content": prompt}], "response_format": form, "truth": truth}
        for prompt, truth in zip(*doubles(90).values(), strict=True)
    ]
    pool = votesack.record(config, rows, "pool")
    assert "30 of 90 times, the answer of 'small' does not fit" in " ".join(pool.notes)
    gateway = serve(votesack.select(pool, mean_budget=6, estimate=False).ensemble, config)
    assert gateway.ask("3", response_format=form)[0].choices[0].message.content == '{"n": 6}'
    assert gateway.ask("3")[0].choices[0].message.content == '{"n": "many"}'

    server.respond = lambda heard: completion('{"n": 8}' if heard.model == "large" else 'Sure! {"n": 8}')
    assert gateway.ask("4", response_format=form)[0].choices[0].message.content == '{"n": 8}'

    # A client's schema must not make the gateway fetch anything.
    server.take()
    form["json_schema"]["schema"] = {"$ref": f"{server.url}/schema"}
    server.RequestHandlerClass.do_GET = lambda handler: server.heard.append("fetched")
    gateway.ask("4", response_format=form)
    del server.RequestHandlerClass.do_GET
    assert "fetched" not in server.heard


def sampling(heard, takes_n=True):
    """Each sample is right three times in four, and takes 10 tokens after a prompt of 100."""
    count, rng = heard.body.get("n", 1) if takes_n else 1, random.Random(f"{heard.prompt} {heard.attempt}")
    found = [2 * int(heard.prompt) + (rng.random() < 0.25) * rng.randint(1, 9) for _ in range(count)]
    choices = [completion(f"So it is {number:04}.")["choices"][0] for number in found]
    return {"choices": choices, "usage": {"prompt_tokens": 100, "completion_tokens": 10 * count}}


def refusing_n(heard):
    error = {
        "error": {
            "message": "Multiple candidates is not enabled for this model",
            "type": "invalid_request_error",
        }
    }
    return Raw(400, error) if "n" in heard.body else sampling(heard)


def sampled(server, samples=5, **options):
    return {"match": "number", "members": {"a": server.member("a", samples=samples, **PRICES, **options)}}


NUMBERS = {"prompt": list(map(str, range(60))), "truth": list(range(0, 120, 2))}


@pytest.mark.parametrize(
    ("respond", "paid_calls"),
    [(sampling, 60), (lambda heard: sampling(heard, takes_n=False), 300), (refusing_n, 300)],
    ids=["takes n", "ignores n", "refuses n"],
)
def test_the_prompt_is_paid_once_where_the_server_takes_n(server, tmp_path, respond, paid_calls):
    replies = []
    server.respond = lambda heard: replies.append(reply := respond(heard)) or reply
    pool = votesack.record(sampled(server), NUMBERS, tmp_path)
    assert sum(isinstance(reply, dict) for reply in replies) == paid_calls
    assert pool.names == ("a#1", "a#2", "a#3", "a#4", "a#5")
    # In serving, a sample may be asked for alone.
    assert pool.cost == pytest.approx([110] * 5)
    assert len({tuple(pool.answers(place).values) for place in range(5)}) == 5
    assert (tmp_path / "members.csv").read_text().count("\n") == 2

    server.take()
    again = votesack.record(sampled(server, 6), NUMBERS, tmp_path)
    assert len(server.take()) == 60
    assert len(again) == 6


def test_the_cap_holds_with_samples(server, tmp_path):
    server.respond = sampling
    pool = votesack.record(sampled(server, params={"max_tokens": 10}), NUMBERS, tmp_path, max_spend=5000)
    assert 150 * pool.examples == 150 * len(server.heard) <= 5000


def test_samples_that_are_asked_together_are_served_by_one_call(server, tmp_path, serve):
    server.respond = sampling
    pool = votesack.record(config := sampled(server), NUMBERS, tmp_path)
    ensemble = votesack.select(pool, mean_budget=400, estimate=False).ensemble
    server.take()
    with votesack.connect(ensemble, config) as served:
        decisions = [served.decide(prompt) for prompt in map(str, range(100, 140))]
    heard = server.take()
    assert sum(own.body.get("n", 1) for own in heard) == sum(len(own.asked) for own in decisions) > len(heard)
    assert sum(own.cost for own in decisions) == sum(100 + 10 * own.body.get("n", 1) for own in heard)
    reply, _ = serve(ensemble, config).ask("7")
    assert len(reply.choices) == 1
    assert reply.usage.total_tokens == sum(100 + 10 * own.body.get("n", 1) for own in server.take())


def test_a_fixed_seed_does_not_make_the_samples_the_same(server, tmp_path):
    server.respond = lambda heard: sampling(heard, takes_n=False)
    votesack.record(sampled(server, 3, params={"seed": 7}), {"prompt": ["1"], "truth": [2]}, tmp_path)
    assert sorted(own.body["seed"] for own in server.heard) == [7, 8, 9]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": ["a", "b"]}, "labels: they do not go with"),
        ({"match": {"kind": "regex", "pattern": "("}}, "no regular expression"),
        ({"check": "my_functions:absent"}, "check: function: cannot load"),
    ],
)
def test_a_faulty_config_is_refused_before_any_call(server, config, change, message):
    with pytest.raises(VotesackError, match=message):
        votesack.record(config | change, doubles(3), "pool")
    assert not server.heard


def test_a_log_of_a_few_classes_is_evaluated_as_it_was_served(server, config):
    config.pop("check")
    server.respond = lambda heard: completion(
        json.dumps({"n": (int(heard.prompt) + (heard.model == "small" and int(heard.prompt) % 7 == 0)) % 2})
    )
    rows = [{"prompt": str(number), "truth": f'{{"n":{number % 2}.0}}'} for number in range(1, 200)]
    ensemble = votesack.select(votesack.record(config, rows, "pool"), include=["small", "large"]).ensemble
    with votesack.connect(ensemble, config, log="log.jsonl") as served:
        assert all(served.decide(row).label for row in rows[:30])
    assert (len(ensemble.labels), ensemble.evaluate("log.jsonl").accuracy) == (2, 1)


def test_a_reply_is_streamed_only_once_it_has_passed(server, functions, serve):
    functions("def is_large(row, answer): return 'large' in answer")
    ensemble, config = router(server)
    gateway = serve(ensemble, config | {"check": "my_functions:is_large"})
    server.respond = lambda heard: (
        iter([chunk(heard.model), *last_chunks()]) if heard.body.get("stream") else completion(heard.model)
    )
    chunks, _ = gateway.ask("Suggest a film", stream=True, metadata={"topic": "chat"})
    assert "".join(own.choices[0].delta.content or "" for own in chunks if own.choices) == "large"
    assert [heard.model for heard in server.heard] == ["small", "large"]


@pytest.mark.parametrize("place", [0, 2])
def test_one_malformed_choice_does_not_lose_the_others(server, tmp_path, place):
    def respond(heard):
        reply = sampling(heard)
        if "n" in heard.body:
            reply["choices"][place] = {"finish_reason": "error"}
        return reply

    server.respond = respond
    pool = votesack.record(sampled(server), {"prompt": ["1"], "truth": [2]}, tmp_path)
    assert [heard.body.get("n", 1) for heard in server.heard] == [5, 1]
    assert pool.votes.codes.min() >= 0
