"""The gateway while members stream, fail or hang, and while clients leave or crowd in."""

import http.client
import json
import threading
import time
from contextlib import closing
from functools import cache

import numpy as np
import openai
import pytest

import votesack
from chat import Raw, chunk, completion, last_chunks, noisy, reviews, truth_of
from gateways import classifier, essay, router, topics, user, wait_until
from votesack.runtime.caller import SERVING

MATHS = {"metadata": {"topic": "maths"}}
STREAM = {"stream": True, "stream_options": {"include_usage": True}, **MATHS}


def text_of(chunks):
    return "".join(own.choices[0].delta.content or "" for own in chunks if own.choices)


def decisions_in(log):
    return [json.loads(line)["decision"] for line in log.read_text().splitlines()]


def confident_router(server):
    """Maths goes straight to `large`. Chat goes to `small`, and on if that is unsure."""
    return _confident_ensemble(), router(server)[1]


@cache
def _confident_ensemble():
    rng, votes = np.random.default_rng(0), topics(1500)
    is_chat = np.array(votes["topic"]) == "chat"
    votes["small_confidence"] = rng.random(1500)
    votes["small_score"] = is_chat & (votes["small_confidence"] > 0.3)
    votes["large_score"] = rng.random(1500) < 0.95
    members = {"name": ["small", "large"], "cost": [3, 10]}
    ensemble = votesack.select(
        members, votes=votes, inputs=["topic"], mean_budget=8.5, estimate=False
    ).ensemble
    assert ensemble.rule.graph.routing
    return ensemble


def lone_member(server):
    votes = {"truth": list(range(200)), "large": [*range(150), *range(-50, 0)]}
    return votesack.select(votes=votes, estimate=False).ensemble, router(server)[1]


def as_a_leaf(ensemble):
    """With no way on from `large`, as when it always answered in the recording."""
    document = ensemble.model_dump(mode="json")
    for state in document["rule"]["graph"]["states"]:
        if list(state["pick"]["predictions"]) == ["large"]:
            state["branches"] = []
    return votesack.Ensemble.model_validate(document)


def leaf_router(server):
    ensemble, config = confident_router(server)
    return as_a_leaf(ensemble), config


@pytest.mark.parametrize("make", [router, leaf_router, lone_member])
def test_tokens_pass_through_as_they_come_where_the_member_is_sure_to_be_served(
    server, serve, tmp_path, make
):
    gateway, has_arrived = (
        serve(*make(server), log=tmp_path / "log.jsonl", log_prompts=True),
        threading.Event(),
    )

    def slowly(heard):
        yield from [chunk("", role="assistant"), chunk("Né"), chunk("")]
        yield chunk(" ok" if has_arrived.wait(20) else " late")
        yield from last_chunks(usage=(40, 4))

    server.respond = slowly
    stream, headers = gateway.ask("Prove it", **STREAM)
    chunks = [next(stream), next(stream)]
    has_arrived.set()
    chunks += stream
    assert (text_of(chunks), {own.id for own in chunks}) == ("Né ok", {"streamed"})
    assert (chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens) == ("stop", 44)
    assert [own.usage for own in chunks[:-1]] == [None] * 5
    for own in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(own.to_dict())
    assert (headers["x-votesack-member"], headers["x-votesack-cost-estimated"]) == ("large", "true")
    (decision,) = decisions_in(tmp_path / "log.jsonl")
    assert (decision["label"], decision["cost"]) == ("Né ok", pytest.approx(20))
    assert all(own.choices for own in gateway.ask("Prove it", stream=True, **MATHS)[0])


def test_a_reply_that_may_yet_be_overruled_is_streamed_only_once_it_is_chosen(server, serve, tmp_path):
    ensemble, config = confident_router(server)
    gateway = serve(ensemble, config)
    server.respond = lambda heard: completion(heard.model, [{"token": "a", "logprob": 0}])
    stream, headers = gateway.ask("Hello", stream=True, metadata={"topic": "chat"})
    assert text_of(stream) == headers["x-votesack-member"]
    assert not server.take()[0].body.get("stream")

    server.respond = noisy
    stream, headers = serve(*classifier(server, tmp_path, max_members=1)).ask("Review number 5", **STREAM)
    chunks = list(stream)
    assert (text_of(chunks).lower(), chunks[-1].usage.completion_tokens) == (truth_of("Review number 5"), 2)
    assert (chunks[0].choices[0].delta.role, chunks[1].choices[0].finish_reason) == ("assistant", "stop")
    assert "x-votesack-cost-estimated" not in headers
    assert not server.take()[0].body.get("stream")


def test_a_router_over_declared_labels_waits_for_the_label(server, serve):
    ensemble, config = router(server)
    server.respond = lambda heard: completion("Hmm" if heard.model == "large" else "Yes")
    stream, _ = serve(ensemble, config | {"labels": ["yes", "no"]}).ask("Is it?", **STREAM)
    assert text_of(stream) == "Yes"
    assert not any(heard.body.get("stream") for heard in server.heard)


def test_a_streamed_tool_call_arrives_whole_and_is_an_answer(server, serve, tmp_path):
    gateway = serve(*router(server), log=tmp_path / "log.jsonl", log_prompts=True)
    opening = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "f", "arguments": ""}}
    pieces = [{"index": 0, "function": {"arguments": piece}} for piece in ('{"a"', ": 1}")]
    server.respond = lambda heard: iter(
        [
            chunk(role="assistant"),
            *(chunk(tool_calls=[own]) for own in (opening, *pieces)),
            *last_chunks("tool_calls"),
        ]
    )
    with gateway.client.chat.completions.stream(model="any", messages=user("Go"), **MATHS) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.id, call.function.name, call.function.arguments) == ("call_1", "f", '{"a": 1}')
    (decision,) = decisions_in(tmp_path / "log.jsonl")
    assert json.loads(decision["label"]) == [{"name": "f", "arguments": '{"a": 1}'}]


def test_the_timeout_of_a_stream_is_for_the_wait_between_chunks(server, serve):
    gateway = serve(*router(server), overrides=["members.large.timeout=1"])

    def steadily(heard):
        for _ in range(15):
            yield chunk("a")
            time.sleep(0.1)
        server.hang()

    server.respond = steadily
    chunks = []
    with pytest.raises(openai.APIError, match="'large' broke off: timeout"):
        chunks.extend(gateway.ask("Prove it", **STREAM)[0])
    assert text_of(chunks) == "a" * 15


FAULTS = {
    "500": lambda server: Raw(500),
    "401": lambda server: Raw(401),
    "400": lambda server: Raw(400),
    "hangs up": lambda server: None,
    "hangs": lambda server: server.hang(),
    "blank": lambda server: completion(" "),
    "says nothing": lambda server: iter([chunk("\n", role="assistant"), *last_chunks()]),
    "ends early": lambda server: iter([chunk("", role="assistant")]),
    "streams an error": lambda server: iter([{"error": {"message": "Overloaded"}}]),
    "streams rubbish": lambda server: iter(["[1]"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_router_passes_over_a_member_until_its_first_token(server, serve, fault):
    gateway = serve(*router(server), overrides=[f"members.large.timeout={0.2 if fault == 'hangs' else 60}"])
    server.respond = lambda heard: (
        FAULTS[fault](server)
        if heard.model == "large"
        else iter([chunk("By small"), *last_chunks()])
        if heard.body.get("stream")
        else essay(heard)
    )
    stream, headers = gateway.ask("Prove it", **STREAM)
    assert (text_of(stream), headers["x-votesack-member"]) == ("By small", "small")
    assert gateway.ask("Prove it", **MATHS)[0].choices[0].message.content == "An essay by small."


def test_a_rule_with_no_way_on_from_a_failed_member_asks_the_others(server, serve, tmp_path):
    ensemble, config = leaf_router(server)
    assert ensemble.decide(lambda name: None, inputs={"topic": "maths"}, trace=True).asked == [
        "large",
        "small",
    ]
    gateway = serve(ensemble, config, log=tmp_path / "log.jsonl")
    server.respond = lambda heard: Raw(503) if heard.model == "large" else essay(heard)
    reply, headers = gateway.ask("Prove it", **MATHS)
    assert (reply.choices[0].message.content, headers["x-votesack-cost"]) == ("An essay by small.", "1")
    assert text_of(gateway.ask("Prove it", **STREAM)[0]) == "An essay by small."
    assert server.heard[-1].body["stream"]
    decision = decisions_in(tmp_path / "log.jsonl")[0]
    assert (decision["asked"], decision["failed"]) == (["large", "small"], ["large"])


@pytest.mark.parametrize(
    "rest", [[], [{"error": {"message": "Out of memory"}}], [chunk(ending="error")]], ids=str
)
def test_a_stream_that_breaks_ends_in_an_error_and_nobody_starts_over(server, serve, tmp_path, rest):
    gateway = serve(*router(server), log=tmp_path / "log.jsonl")
    server.respond = lambda heard: iter([chunk("Half"), *rest])
    with pytest.raises(openai.APIError, match="The reply of 'large' broke off"):
        list(gateway.ask("Prove it", **STREAM)[0])
    assert len(server.heard) == 1
    (decision,) = decisions_in(tmp_path / "log.jsonl")
    assert (decision["label"], decision["asked"], decision["failed"]) == (None, ["large"], ["large"])
    assert gateway.metrics(1)["requests_total 502"] == 1


@pytest.mark.parametrize("options", [{}, {"budget": 1, "promise": 0.7}], ids=str)
@pytest.mark.parametrize("stream", [False, True])
def test_if_all_fail_it_is_502_and_if_all_reject_the_request_400(server, serve, tmp_path, options, stream):
    gateway = serve(*classifier(server, tmp_path, **options), log=tmp_path / "log.jsonl")
    too_long = Raw(400, {"error": {"message": "The context length is exceeded."}})
    for respond, status, words in (
        (lambda heard: Raw(500), 502, "Every member failed"),
        (lambda heard: Raw(400, "Invalid API key"), 502, "Every member failed"),
        (lambda heard: too_long if heard.model != "large" else Raw(503), 502, "'small': rejected"),
        (lambda heard: too_long, 400, "context_length_exceeded"),
    ):
        server.respond = respond
        with pytest.raises(openai.APIStatusError, match=words) as caught:
            gateway.ask("A review", stream=stream)
        assert caught.value.status_code == status
    assert len(decisions_in(tmp_path / "log.jsonl")) == 4


@pytest.mark.parametrize("moment", ["before the reply", "in a stream"])
def test_a_client_that_hangs_up_cancels_the_calls_which_still_count(server, serve, tmp_path, moment):
    is_stream = moment == "in a stream"
    ensemble, config = router(server) if is_stream else classifier(server, tmp_path)
    gateway = serve(ensemble, config, log=tmp_path / "log.jsonl")
    dropped = []

    def endlessly(heard):
        yield chunk("One")
        dropped.append(heard.is_dropped())

    server.respond = endlessly if is_stream else lambda heard: dropped.append(heard.is_dropped())
    with closing(gateway.start({"messages": user("A review"), "stream": is_stream, **MATHS})) as connection:
        if is_stream:
            with connection.getresponse() as response:
                assert b"One" in response.readline()
        wait_until(lambda: server.heard)
    metrics = gateway.metrics(1)
    wait_until(lambda: len(dropped) == len(server.heard))
    assert all(dropped)
    assert (metrics["requests_total 499"], metrics["decision_cost_count"]) == (1, 1)
    first = server.heard[0].model
    assert (metrics[f"calls_total {first}"], metrics[f"failures_total {first}"]) == (1, 1)
    assert metrics[f"spend_total {first}"] > 0
    (decision,) = decisions_in(tmp_path / "log.jsonl")
    assert (decision["label"], decision["errors"][first]) == (None, "cancelled")
    assert decision["cost"] == pytest.approx(metrics["mean_cost"])
    assert ensemble.evaluate(tmp_path / "log.jsonl").mean_cost == pytest.approx(metrics["mean_cost"])


def test_only_attempts_that_went_out_and_may_be_billed_cost_anything(server, serve):
    ensemble, config = lone_member(server)
    config = {"members": {"large": server.member("large", cost=10, concurrency=1)}}
    gateway = serve(ensemble, config)
    for first, cost in ((Raw(504), "20"), (Raw(500), "10")):
        server.respond = lambda heard, first=first: first if heard.attempt == 1 else essay(heard)
        assert gateway.ask(f"Status {first.status}")[1]["x-votesack-cost"] == cost
    server.take()
    server.respond = lambda heard: server.hang()
    with closing(gateway.start({"messages": user("Holds the slot")})):
        wait_until(lambda: server.heard)
        with closing(gateway.start({"messages": user("Waits for it")})):
            time.sleep(0.2)
        assert gateway.metrics(3)["spend_total large"] == 30
    assert gateway.metrics(4)["spend_total large"] == 40


def test_a_long_retry_after_does_not_take_a_member_away_for_long(server, serve, monkeypatch):
    monkeypatch.setattr("votesack.runtime.roster.SERVING", SERVING._replace(longest_pause=0.01))
    gateway = serve(*router(server), overrides=["members.large.retries=0"])
    server.respond = lambda heard: (
        Raw(429, "", {"Retry-After": 86_400}) if len(server.heard) == 1 else essay(heard)
    )
    assert [gateway.ask("Prove it", **MATHS)[1]["x-votesack-member"] for _ in range(2)] == ["small", "large"]


def test_if_all_ask_for_a_pause_the_client_is_told_the_shortest(server, serve):
    gateway = serve(*router(server), overrides=["members.large.retries=0", "members.small.retries=0"])
    server.respond = lambda heard: Raw(429, "", {"Retry-After": 9 if heard.model == "large" else 4.5})
    with pytest.raises(openai.RateLimitError) as caught:
        gateway.ask("Prove it", **MATHS)
    assert caught.value.response.headers["retry-after"] == "5"


def test_a_client_that_stops_reading_loses_its_place(server, serve, monkeypatch):
    monkeypatch.setattr("votesack.gateway.admission._SECONDS_FOR_A_CLIENT", 0.1)
    gateway = serve(*router(server))
    server.respond = lambda heard: iter([chunk("a" * 2**20)] * 30)
    with closing(gateway.start({"messages": user("Prove it"), **STREAM})):
        assert gateway.metrics(1)["requests_total 499"] == 1


def test_a_function_whose_client_has_left_still_runs_alone(serve, functions):
    functions("""
        import threading
        go_on, running, seen = threading.Event(), [], []
        def member(row):
            running.append(row)
            seen.append((row["prompt"], len(running)))
            if row["prompt"] == "slow":
                go_on.wait(30)
            running.pop()
            return "positive"
    """)
    config = {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}
    gateway = serve(votesack.select(votesack.record(config, reviews(9), "pool")).ensemble, config)
    import my_functions

    my_functions.seen.clear()
    with closing(gateway.start({"messages": user("slow")})):
        wait_until(lambda: my_functions.seen)
    gateway.start({"messages": user("given up")}).close()
    gateway.metrics(2)
    with closing(gateway.start({"messages": user("next")})) as waiting:
        time.sleep(0.2)
        my_functions.go_on.set()
        assert waiting.getresponse().status == 200
    assert my_functions.seen == [("slow", 1), ("next", 1)]


def test_past_its_limits_it_refuses_without_waiting(server, serve, monkeypatch):
    monkeypatch.setattr("votesack.gateway.admission._SECONDS_FOR_A_CLIENT", 0.1)
    gateway = serve(*router(server), max_open=2, max_body=1000)
    # The first sends no body at all, and the second does not say how long it is.
    assert gateway.send("", **{"Content-Length": "1001"})[0] == 413
    assert gateway.send(iter([b" " * 600] * 2))[0] == 413
    assert gateway.send("", **{"Content-Length": "1000"})[0] == 408
    with pytest.raises(openai.APIStatusError, match="over the limit of 1,000 bytes"):
        gateway.ask("word " * 200_000, **MATHS)
    gateway.metrics(4)

    server.respond = lambda heard: server.hang() or essay(heard)
    held = [gateway.start({"messages": user("Prove it"), **MATHS}) for _ in range(2)]
    wait_until(lambda: len(server.heard) == 2)
    with pytest.raises(openai.InternalServerError, match="limit of 2 open requests") as caught:
        gateway.ask("Prove it", **MATHS)
    assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "1")
    assert gateway.send(path="/health")[0] == 200
    server.released.set()
    assert [connection.getresponse().status for connection in held] == [200, 200]
    gateway.metrics(7)
    assert gateway.ask("Prove it", **MATHS)[1]["x-votesack-member"] == "large"


@pytest.mark.parametrize("fault", ["500", "401", "hangs", "hangs up"])
def test_a_member_that_is_down_is_skipped_and_probed_until_it_is_back(server, serve, monkeypatch, fault):
    monkeypatch.setattr("votesack.runtime.caller._FIRST_PROBE", 600)
    monkeypatch.setattr("votesack.runtime.caller._RAREST_PROBE", 600)
    overrides = [f"members.large.timeout={0.2 if fault == 'hangs' else 60}", "members.large.retries=0"]
    gateway = serve(*router(server), overrides=overrides)
    server.respond = lambda heard: FAULTS[fault](server) if heard.model == "large" else essay(heard)
    for _ in range(20):
        headers = gateway.ask("Prove it", **MATHS)[1]
        assert (headers["x-votesack-member"], headers["x-votesack-failed"]) == ("small", "large")
    calls, metrics = 3 if fault == "hangs" else 5, gateway.metrics(20)
    assert sum(heard.model == "large" for heard in server.heard) == calls
    assert (metrics["member_up large"], metrics["member_up small"]) == (0, 1)
    assert (metrics["failures_total large"], metrics["skips_total large"]) == (calls, 20 - calls)

    server.respond = essay
    monkeypatch.setattr("votesack.runtime.caller.CircuitBreaker.seconds_to_probe", 0)
    assert gateway.ask("Prove it", **MATHS)[1]["x-votesack-member"] == "large"
    assert gateway.metrics(21)["member_up large"] == 1


def test_a_member_that_hangs_is_skipped_long_before_its_timeout(server, serve, monkeypatch):
    monkeypatch.setattr("votesack.runtime.caller._OVERDUE_SECONDS", 0.1)
    monkeypatch.setattr("votesack.runtime.caller._FIRST_PROBE", 4)
    gateway = serve(*router(server), overrides=["members.large.timeout=8"])
    gateway.ask("Prove it", **MATHS)
    server.respond = lambda heard: server.hang() if heard.model == "large" else essay(heard)
    held = [gateway.start({"messages": user("Prove it"), **MATHS}) for _ in range(3)]
    wait_until(lambda: gateway.metrics()["member_up large"] == 0)
    assert not gateway.metrics()["failures_total large"]
    held.append(gateway.start({"messages": user("The probe"), **MATHS}))
    wait_until(lambda: server.heard[-1].prompt == "The probe")
    assert gateway.ask("Prove it", **MATHS)[1]["x-votesack-member"] == "small"
    for connection in held:
        connection.close()


def test_clients_that_leave_a_long_reply_cost_the_next_client_nothing(server, serve):
    gateway = serve(*router(server))
    server.respond = lambda heard: server.hang() if heard.prompt == "Long" else essay(heard)
    for count in range(1, 6):
        with closing(gateway.start({"messages": user("Long"), **MATHS})):
            wait_until(lambda count=count: len(server.heard) == count)
        gateway.metrics(count)
    assert gateway.ask("Short", **MATHS)[1]["x-votesack-member"] == "large"


def test_bad_requests_take_no_member_down(server, serve):
    gateway = serve(*router(server))
    server.respond = lambda heard: Raw(400) if heard.prompt == "Bad" else essay(heard)
    assert {gateway.send({"messages": user("Bad"), **MATHS})[0] for _ in range(20)} == {400}
    assert gateway.ask("Prove it", **MATHS)[1]["x-votesack-member"] == "large"


def test_the_wait_in_our_own_queue_is_not_the_members_time(server, serve):
    gateway = serve(*router(server), overrides=["members.large.concurrency=1", "members.large.timeout=1"])
    server.respond = lambda heard: time.sleep(0.15) or essay(heard)
    for connection in [gateway.start({"messages": user("Prove it"), **MATHS}) for _ in range(12)]:
        with closing(connection):
            assert connection.getresponse().getheader("x-votesack-member") == "large"


@pytest.mark.parametrize("limit", ["requests", "bytes"])
def test_stalled_requests_give_way(server, serve, monkeypatch, limit):
    monkeypatch.setattr("votesack.gateway.admission._MOST_BYTES", 0)
    gateway = serve(*router(server), max_open=2 if limit == "requests" else 100, max_body=1000)
    stalled = [gateway.start(" " * 990, **{"Content-Length": "1000"}) for _ in range(2)]
    time.sleep(0.3)
    assert gateway.ask("Prove it", **MATHS)[1]["x-votesack-member"] == "large"
    assert stalled[0].getresponse().status == 408
    for connection in stalled:
        connection.close()


def test_open_requests_have_a_cap_on_their_bytes(server, serve, monkeypatch):
    monkeypatch.setattr("votesack.gateway.admission._MOST_BYTES", 0)
    gateway, body = serve(*router(server), max_body=1000), {"messages": user("a" * 800), **MATHS}
    server.respond = lambda heard: server.hang() or essay(heard)
    held = [gateway.start(body) for _ in range(2)]
    wait_until(lambda: len(server.heard) == 2)
    assert gateway.send(body)[0] == 503
    server.released.set()
    assert [connection.getresponse().status for connection in held] == [200, 200]
    gateway.metrics(3)
    assert gateway.send(body)[0] == 200


@pytest.mark.parametrize(
    ("reply", "status", "calls"),
    [
        (Raw(504), 502, 4),
        (Raw(429), 429, 4),
        (Raw(402), 502, 2),
        (Raw(429, "", {"Retry-After": 0.05}), 429, 4),
    ],
)
def test_an_sdk_does_not_repeat_what_the_gateway_has_tried(server, serve, reply, status, calls):
    gateway = serve(*router(server))
    server.respond = lambda heard: reply
    with pytest.raises(openai.APIStatusError) as caught:
        gateway.client.with_options(max_retries=2).chat.completions.create(
            model="a", messages=user("Go"), **MATHS
        )
    assert (caught.value.status_code, len(server.heard)) == (status, calls)


def test_an_sdk_may_sit_out_a_wait_that_the_gateway_did_not(server, serve):
    gateway = serve(*router(server))
    too_long = Raw(400, {"error": {"code": "context_length_exceeded"}})
    server.respond = lambda heard: too_long if heard.model == "small" else Raw(429, "", {"Retry-After": 20})
    with pytest.raises(openai.RateLimitError) as caught:
        gateway.ask("Prove it", **MATHS)
    assert caught.value.response.headers["retry-after"] == "20"
    assert "x-should-retry" not in caught.value.response.headers


@pytest.mark.parametrize(("given", "ending"), [("stop", "content_filter"), ("length", "length")])
@pytest.mark.parametrize("thought", [chunk(reasoning_content="Hm."), chunk("<think>Hm.</think>")])
def test_a_stream_of_nothing_but_thinking_is_no_empty_answer(server, serve, thought, given, ending):
    gateway = serve(*router(server))
    server.respond = lambda heard: iter([thought, *last_chunks(given)])
    choices = [own.choices[0] for own in gateway.ask("Prove it", stream=True, **MATHS)[0]]
    assert [own.finish_reason for own in choices if own.finish_reason] == [ending]
    assert "no decision" in choices[-1].delta.refusal


def test_a_page_needs_no_key_for_its_preflight_and_can_read_the_headers(server, serve, monkeypatch):
    def send(gateway, method, origin, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", gateway.port)) as connection:
            body = json.dumps({"messages": user("Go"), **MATHS})
            connection.request(method, "/v1/chat/completions/", body, {"Origin": origin, **headers})
            return (response := connection.getresponse()).status, response.headers

    monkeypatch.setenv("CLIENTS_KEY", "the-clients-key")
    keyed, keyless = serve(*router(server), api_key_env="CLIENTS_KEY"), serve(*router(server))
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    site = "https://shop.example"
    assert send(keyed, "OPTIONS", site, **asks)[1]["access-control-allow-headers"] == "authorization"
    status, headers = send(keyed, "POST", site, Authorization="Bearer the-clients-key")
    assert (status, headers["access-control-allow-origin"]) == (200, "*")
    assert "x-votesack-cost" in headers["access-control-expose-headers"]
    assert send(keyed, "POST", site)[0] == 401
    assert send(keyless, "OPTIONS", "http://localhost:5173", **asks)[0] == 200
    assert "access-control-allow-origin" not in send(keyless, "OPTIONS", site, **asks)[1]
    assert len(server.heard) == 1


def test_a_number_too_large_for_a_float_is_refused_but_the_word_is_not(server, serve):
    gateway = serve(*router(server))
    body = json.dumps({"messages": user("Infinity"), "tools": [{"maximum": 12345}], **MATHS})
    assert gateway.send(body)[0] == 200
    status, text = gateway.send(body.replace("12345", "-1e400"))
    assert (status, json.loads(text)["error"]["param"]) == (400, "tools")


def test_half_a_character_passes_from_a_member_to_the_client_and_the_log(server, serve, tmp_path):
    gateway = serve(*router(server), log=tmp_path / "log.jsonl", log_prompts=True)
    server.respond = lambda heard: completion("Cut at \ud83d")
    assert gateway.ask("Prove it", **MATHS)[0].choices[0].message.content == "Cut at \ud83d"
    assert [own["label"] for own in decisions_in(tmp_path / "log.jsonl")] == ["Cut at \ud83d"]
