"""Real providers' rejections, errors, bills and replies, as their docs and their users report them."""

import asyncio
import json
import re
import shutil
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import votesack
from chat import LABELS, Raw, chunk, completion, last_chunks, reviews
from gateways import user
from votesack import plugin
from votesack_plugins.connectors import OpenAI, completions

PRICES = {"input_per_million": 1e6, "output_per_million": 2e6}
TOOLS = [{"type": "function", "function": {"name": "read"}}]


def error(message, status=400, headers=None, **fields):
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


def mistrals(*places):
    detail = [
        {"type": "extra_forbidden", "loc": ["body", *place], "msg": "Not permitted"} for place in places
    ]
    return Raw(422, {"object": "error", "message": {"detail": detail}})


def geminis(message, status=400, **fields):
    return Raw(status, [{"error": {"code": status, "message": message, **fields}}])


def call(name, **fields):
    return {"id": name, "type": "function", "function": {"name": "read", "arguments": "{}"}, **fields}


def loop(name="call_1", **fields):
    result = {"role": "tool", "tool_call_id": name, "content": "Text"}
    return [
        *user("Read it"),
        {"role": "assistant", "content": None, "tool_calls": [call(name, **fields)]},
        result,
    ]


@contextmanager
def asking(server, **options):
    """Gives a function that makes one attempt, always through the same client."""
    client = OpenAI(**server.member("m", **options)).bind(Path())

    def ask(messages=None, *, forward=None, labels=None, **fields):
        request = plugin.Request({}, messages or user("Hello"), labels, options=fields)
        return runner.run(client.stream(request, forward) if forward else client.call(request))

    with asyncio.Runner() as runner:
        try:
            yield ask
        finally:
            runner.run(client.close())


def rejecting(server, complaint):
    server.respond = lambda heard: complaint(heard.body) or completion("Fine")


def sent(server):
    return [
        {name: own.body[name] for name in own.body.keys() - {"model", "messages"}} for own in server.take()
    ]


def without(field, rejection):
    return lambda body: field in body and rejection


@pytest.mark.parametrize(
    ("complaint", "given", "taken"),
    [
        (
            without("max_tokens", error("Unsupported parameter: 'max_tokens'.", param="max_tokens")),
            {"max_tokens": 9},
            {"max_completion_tokens": 9},
        ),
        (
            without("max_completion_tokens", error("Unrecognized request argument: max_completion_tokens")),
            {"max_completion_tokens": 9, "max_tokens": 9},
            {"max_tokens": 9},
        ),
        (
            lambda body: (odd := [[name] for name in ("store", "seed") if name in body]) and mistrals(*odd),
            {"store": True, "metadata": {}, "seed": 1, "top_p": 1},
            {"random_seed": 1, "top_p": 1},
        ),
        (
            lambda body: (
                (odd := [name for name in body if "seed" in name]) and geminis(f"Unknown name {odd}")
            ),
            {"seed": 1},
            {},
        ),
        (
            without("store", error("property 'store' is unsupported, did you mean 'stop'?")),
            {"stop": ["."], "store": True},
            {"stop": ["."]},
        ),
        (
            without("temperature", error("`temperature` is deprecated for this model.")),
            {"temperature": 0, "user": "a"},
            {"user": "a"},
        ),
        (
            without("logprobs", error("You are not allowed to request logprobs from this model", 403)),
            {"logprobs": True, "top_logprobs": 20},
            {},
        ),
        (
            lambda body: body["top_logprobs"] > 5 and error("logprobs is over 5", param="logprobs"),
            {"logprobs": True, "top_logprobs": 20},
            {"logprobs": True, "top_logprobs": 5},
        ),
        (
            without("max_tokens", error("max_tokens is too large: 99999.", param="max_tokens")),
            {"max_tokens": 99_999},
            {},
        ),
        (
            lambda body: (
                "reasoning_effort" not in body and error("For tools, set reasoning_effort to 'none'.")
            ),
            {"tools": TOOLS},
            {"tools": TOOLS, "reasoning_effort": "none"},
        ),
        (
            without("response_format", error("response_format.type: it should be 'json_schema'")),
            {"response_format": {"type": "text"}},
            {},
        ),
    ],
)
def test_a_rejected_field_is_translated_or_left_out_and_that_is_remembered(server, complaint, given, taken):
    rejecting(server, complaint)
    with asking(server) as ask:
        ask(**given)
        assert sent(server)[-1] == taken
        ask(**given)
        assert sent(server) == [taken]


def test_what_is_remembered_is_no_broader_than_the_complaint(server):
    def complaint(body):
        if body.get("temperature", 0) > 1:
            return error("temperature should be at most 1")
        if {"temperature", "top_p"} <= body.keys():
            return error("`top_p` and `temperature` cannot both be specified for this model.")
        if body.get("reasoning_effort") == "minimal":
            return error("It takes no 'minimal'.", param="reasoning_effort", code="unsupported_value")
        if "thinking" in body and "temperature" in body:
            return error("`temperature` may only be set to 1 when thinking is enabled.")
        if body.get("service_tier") == "priority":
            return error("The requested service tier is not allowed.", param="service_tier")
        if "typo" in body.get("options", ()):
            return error("Unknown parameter: 'options.typo'.", param="options.typo")
        if "stop" in body and body.get("reasoning_effort") != "none":
            return error("Unsupported parameter: 'stop'.", param="stop")
        return body.get("max_tokens", 0) > 100 and error("max_tokens is too large", param="max_tokens")

    rejecting(server, complaint)
    odd = [{"temperature": 1.5}, {"temperature": 0, "top_p": 1}, {"reasoning_effort": "minimal"}]
    usual = [{"temperature": 0.5, "max_tokens": 9}, {"top_p": 1}, {"reasoning_effort": "none", "stop": "."}]
    odd += [{"thinking": {}, "temperature": 0.5}, {"service_tier": "priority"}, {"options": {"typo": 1}}]
    usual += [{"service_tier": "flex"}, {"options": {"mode": 1}}]
    with asking(server) as ask:
        for fields in [*odd, {"stop": "."}, {"max_tokens": 999}]:
            ask(**fields)
        server.take()
        for fields in [*usual, {"stop": "!"}]:
            ask(**fields)
    assert sent(server) == [*usual, {}]


@pytest.mark.parametrize(
    ("options", "fields", "name"),
    [
        ({}, {"tools": TOOLS}, "tools"),
        ({}, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({}, {"response_format": {"type": "json_object"}}, "response_format"),
        ({}, {"temperature": 5}, "temperature"),
        ({"params": {"temperature": 0}}, {}, "temperature"),
        ({"params": {"top_logprobs": 9}}, {"labels": LABELS}, "logprobs"),
    ],
)
def test_what_a_request_or_its_config_needs_is_never_left_out(server, options, fields, name):
    rejecting(server, without(name, error(f"Unsupported parameter: '{name}'.")))
    with asking(server, **options) as ask, pytest.raises(plugin.CallError, match=name) as caught:
        ask(**fields)
    assert caught.value.rejected
    assert len(server.heard) == 1


def test_a_limit_is_never_lost_and_one_that_is_ignored_is_renamed(server):
    rejecting(server, lambda body: error(f"Unknown parameter: {[name for name in body if 'max' in name]}"))
    with asking(server) as ask:
        with pytest.raises(plugin.CallError):
            ask(max_tokens=9)
        assert sent(server) == [{"max_tokens": 9}, {"max_completion_tokens": 9}]
        rejecting(server, lambda body: error("`max_tokens` must be greater than `thinking.budget_tokens`."))
        with pytest.raises(plugin.CallError):
            ask(max_tokens=9)
        assert len(server.take()) == 1
        server.respond = lambda heard: completion("Fine", usage=(5, heard.body.get("max_tokens", 400)))
        assert [ask(max_completion_tokens=9).tokens.written for _ in range(2)] == [400, 9]


def test_a_limit_that_overfills_the_context_is_left_out_only_that_once(server):
    complaint = error("'max_tokens' is too large. This model's maximum context length is 4096 tokens.")
    rejecting(server, lambda body: "max_tokens" in body and "Long" in str(body) and complaint)
    with asking(server) as ask:
        ask(user("Long"), max_tokens=4000)
        ask(user("Short"), max_tokens=4000)
    assert sent(server) == [{"max_tokens": 4000}, {}, {"max_tokens": 4000}]


def test_a_field_that_a_complaint_only_happens_to_name_stays(server):
    def complaint(body):
        return "top_k" in body and error("The user sent top_k, which is not supported")

    rejecting(server, complaint)
    with asking(server) as ask:
        ask(user="a", top_k=1)
    assert sent(server)[-1] == {"user": "a"}


def test_a_recording_does_without_log_probabilities_and_renames_its_limit(server, tmp_path, caplog):
    def respond(heard):
        odd = [name for name in ("max_tokens", "logprobs") if name in heard.body]
        return error(f"Unsupported parameter: {odd[0]}") if odd else completion("positive")

    server.respond = respond
    config = server.config("m", params={"max_tokens": 4})
    assert votesack.record(config, reviews(10), tmp_path).examples == 10
    assert len(server.take()) == 12
    assert caplog.text.count("`logprobs` is left out") == 1
    votesack.record(config, reviews(10), tmp_path)
    assert not server.heard


def calls_in(body):
    return [own for message in body["messages"] for own in message.get("tool_calls") or ()]


def as_mistral(body):
    messages = body["messages"]
    if odd := [["messages", 1, name] for own in messages for name in own if name.startswith("reasoning")]:
        return mistrals(*odd)
    ids = {own["id"] for own in calls_in(body)} | {
        own["tool_call_id"] for own in messages if "tool_call_id" in own
    }
    if len(ids) > 1 or not re.fullmatch("[a-zA-Z0-9]{9}", *ids):
        return Raw(400, {"message": "Tool call id must be a-z, A-Z, 0-9, with a length of 9."})
    return messages[-2]["role"] == "tool" and Raw(
        400, {"message": "Unexpected role 'user' after role 'tool'"}
    )


def as_gemini(body):
    if any(value is None for own in body["messages"] for name, value in own.items() if name != "content"):
        return geminis("Value is not a string: null")
    for own in calls_in(body):
        if "extra_content" not in own:
            return geminis("Function call is missing a thought_signature in functionCall parts.")
        if own["extra_content"]["google"]["thought_signature"] not in (
            "own",
            "skip_thought_signature_validator",
        ):
            return geminis("Corrupted thought signature.")
    return None


def signed(signature):
    return {"extra_content": {"google": {"thought_signature": signature}}}


@pytest.mark.parametrize("complaint", [as_mistral, as_gemini])
def test_another_members_conversation_is_made_to_fit_and_then_fits_at_once(server, complaint):
    messages = [*loop("function-call-" + "0" * 36), *user("Go on")]
    messages[1] |= {"reasoning_content": "Hm.", "refusal": None}
    rejecting(server, complaint)
    with asking(server) as ask:
        ask(messages, user="a")
        server.take()
        ask(messages, user="a")
    assert sent(server) == [{"user": "a"}]


def test_a_member_keeps_its_own_signatures_and_loses_only_anothers(server):
    rejecting(server, as_gemini)
    with asking(server) as ask:
        ask([*loop("a", **signed("foreign")), *loop("b", **signed("own"))])
        first, second = calls_in(server.take()[-1].body)
        assert (first, second) == (
            call("a", **signed("skip_thought_signature_validator")),
            call("b", **signed("own")),
        )
        ask(loop("a", **signed("foreign")))
        server.take()
        ask(own := [*loop("a", **signed("own")), *user("Go on")])
    assert [heard.body["messages"] for heard in server.heard] == [own]


def test_a_template_without_a_system_role_gets_its_text_from_the_user(server):
    jinja = error("Jinja Exception: System role not supported", 500)
    rejecting(server, lambda body: body["messages"][0]["role"] == "system" and jinja)
    with asking(server) as ask:
        ask([{"role": "system", "content": "Be brief."}, *user("Hello")])
    assert server.heard[-1].body["messages"] == user("Be brief.\n\nHello")


def test_a_filtered_prompt_is_not_sent_again_in_another_form(server):
    server.respond = lambda heard: error("The user's prompt was flagged", code="invalid_prompt")
    with asking(server) as ask:
        assert ask(loop(**signed("foreign")), user="a").problem == "refused"
    assert len(server.heard) == 1


QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.mark.parametrize(
    ("reply", "meaning", "wait"),
    [
        (geminis(QUOTA, 429, details=[{"retryDelay": "2.5s"}]), "wait", 2.5),
        (error("Rate limit reached. Please try again in 1m30.5s.", 429), "wait", 90.5),
        (error("Rate limit reached. Please try again in 402ms.", 429), "wait", 0.402),
        (error("Please retry after 37 seconds.", 429), "wait", 37),
        (error("Insufficient credits for now", 402, {"Retry-After": 3}), "wait", 3),
        (error("Full", 498, code="capacity_exceeded"), "wait", None),
        (error("Slow down", 200, code=429), "wait", None),
        (error("Overloaded", 529), "retry", None),
        (error("Loading model", 503), "retry", None),
        (error("Provider disconnected", 200, code=502), "retry", None),
        (error("Trouble", 200), "retry", None),
        (error("Every member failed", 502, {"x-should-retry": "false"}), "give up", None),
        (error(QUOTA, 429, type="insufficient_quota"), "stop", None),
        (error("Limit", 429, code="project_spend_limit_exceeded"), "stop", None),
        (geminis("Your prepayment credits are depleted.", 429), "stop", None),
        (error("Your credit balance is too low"), "stop", None),
        (error("You have reached your specified API usage limits"), "stop", None),
        (error("Blocked", code="blocked_api_access"), "stop", None),
        (error("Pay first", 200, code=402), "stop", None),
        (Raw(401, {"detail": "Invalid API Key"}), "stop", None),
        (error("Request too large for gpt-4o on tokens per min", 429), "too long", None),
        (error("Over the tokens per minute", 413, code="rate_limit_exceeded"), "too long", None),
        (error("The request exceeds the available context size", 500), "too long", None),
        (Raw(200, {"object": "error", "message": "Over the context length", "code": 400}), "too long", None),
        (error("Invalid schema for function get_credit_balance"), "rejected", None),
        (error("Tool 'set_context_window' is given twice, as is \"get_usage_policy\""), "rejected", None),
        (error('Upstream - {"type": "error", "message": "Your credit balance is too low"}'), "stop", None),
        (error("No endpoints found that support tool use.", 404), "rejected", None),
        (error("tools param requires --jinja flag", 500), "rejected", None),
        (error("Bad", 200, type="invalid_request_error"), "rejected", None),
        (
            error("Bad JSON", code="json_validate_failed", failed_generation="Credit balance"),
            "rejected",
            None,
        ),
        (
            Raw(422, {"detail": [{"msg": "Bad", "input": "My card says insufficient funds"}]}),
            "rejected",
            None,
        ),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
def test_an_error_means_what_its_provider_means(server, reply, meaning, wait, streams):
    server.respond = lambda heard: iter([reply.content]) if streams and reply.status == 200 else reply
    with asking(server) as ask, pytest.raises(plugin.CallError) as caught:
        ask(forward=print if streams else None)
    found = caught.value
    meanings = {
        "stop": found.fatal,
        "too long": found.rejected and found.code == "context_length_exceeded",
        "rejected": found.rejected,
        "wait": found.transient and found.kind == "rate limit",
        "retry": found.transient,
        "give up": True,
    }
    assert (next(filter(meanings.get, meanings)), found.retry_after) == (meaning, pytest.approx(wait))
    assert len(server.heard) == 1


def test_an_older_llama_cpps_error_in_a_stream_is_read(server):
    line = 'error: {"code": 400, "message": "Over the context size"}\n\ndata: [DONE]\n\n'
    server.respond = lambda heard: Raw(200, line, {"Content-Type": "text/event-stream"})
    with asking(server) as ask, pytest.raises(plugin.CallError) as caught:
        ask(forward=print)
    assert caught.value.code == "context_length_exceeded"


def billed(fields=None, **usage):
    usual = {"prompt_tokens": 100, "completion_tokens": 10}
    return completion("positive", usage=usual | usage) | (fields or {})


@pytest.mark.parametrize(
    ("reply", "options", "cost"),
    [
        (billed(cost=7, cost_details={"upstream_inference_cost": 6}), {}, 7),
        (billed(cost=0.5, is_byok=True, cost_details={"upstream_inference_cost": 6}), {}, 6.5),
        (billed(cost=0), {}, 0),
        (billed(cost="free"), {}, 120),
        (billed(prompt_tokens_details={"cached_tokens": 20, "cache_write_tokens": 40}), {}, 130),
        (
            billed(prompt_tokens_details={"cached_tokens": 20, "cache_write_tokens": 40}),
            {"cached_input_per_million": 1e5, "cache_write_per_million": 3e6},
            40 + 2 + 120 + 20,
        ),
        (billed(cache_creation_input_tokens=400, total_tokens=110), {}, 620),
        (billed(cache_creation_input_tokens=40, total_tokens=110), {}, 130),
        (billed(cache_read_input_tokens=400), {"cached_input_per_million": 1e5}, 160),
        (billed(cache_creation_input_tokens=400, cache_creation={"ephemeral_1h_input_tokens": 400}), {}, 920),
        (billed(total_tokens=150), {}, 200),
        (billed({"service_tier": "flex"}), {}, 60),
        (billed({"service_tier": "flex", "x_groq": {}}), {}, 120),
        (billed({"service_tier": "priority"}), {"service_tiers": {"priority": 2.5}}, 300),
        (
            billed({"service_tier": "priority"}),
            {"params": {"service_tier": "fast"}, "service_tiers": {"priority": 2.5}},
            120,
        ),
        (billed({"service_tier": "default"}), {"params": {"service_tier": "priority"}}, 60),
        (billed({"usage": None, "x_groq": {"usage": billed()["usage"]}}), {}, 120),
        (error("Stopped", code="content_filter", innererror={"code": "ResponsibleAIPolicyViolation"}), {}, 3),
        (error("max_tokens or model output limit was reached"), {"params": {"max_tokens": 50}}, 103),
    ],
)
def test_the_bill_is_the_providers_also_from_the_cache(server, tmp_path, reply, options, cost):
    server.respond = lambda heard: reply
    for _ in range(2):
        pool = votesack.record(server.config("m", **PRICES, **options), reviews(1), tmp_path)
        assert pool.cost[0] == pytest.approx(cost)
    assert len(server.heard) == 1


def test_a_stated_cost_is_held_to_the_cap(server, tmp_path):
    server.respond = lambda heard: billed(cost=0.02)
    config = server.config("m", input_per_million=1, output_per_million=2, params={"max_tokens": 8})
    with pytest.raises(votesack.VotesackError, match="give it a `cost` that none of its calls passes"):
        votesack.record(config, reviews(30), tmp_path / "by tokens", max_spend=0.1)
    assert len(server.take()) == 1
    votesack.record(server.config("m", cost=0.03), reviews(30), tmp_path, max_spend=0.1)
    assert len(server.heard) == 4


def piece(name=None, arguments=None, **fields):
    function = {
        key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None
    }
    return chunk(tool_calls=[{"function": function, **fields}])


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("a", '{"n": 1}', id="x"), piece("b", '{"n": 2}', id="y")],
        [piece("a", '{"n": 1}', id="x", index=0), piece("b", '{"n": 2}', id="y", index=0)],
        [piece("a", '{"n": 1}', id="x", index=0), piece("b", '{"n": 2}', id="x", index=1)],
        [piece("a", '{"n"', id="x", index=0), piece("a", ": 1}", index=0), piece("b", '{"n": 2}', index=1)],
        [piece("a", {"n": 1}, id="null", index=0), piece("b", {"n": 2}, id="null", index=0)],
        [piece("a", '{"n"', id=""), piece(None, ": 1}"), piece("b", '{"n": 2}', id="")],
        [
            piece("a", '{"n"', id="x", index=1),
            piece("a", ": 1}", id="x", index=1),
            piece("b", '{"n": 2}', index=2),
        ],
        [
            *(piece(name, "", id=name, index=place) for place, name in enumerate("ab")),
            *(
                piece(None, text % (place + 1), index=place)
                for text in ('{"n": %d', "%.0s}")
                for place in (0, 1)
            ),
        ],
    ],
)
def test_streamed_calls_can_be_joined_as_openais_clients_do(server, pieces):
    server.respond = lambda heard: iter([*pieces, *last_chunks("stop")])
    forwarded, joined = [], {}
    with asking(server) as ask:
        whole = ask(forward=forwarded.append).completion["choices"][0]
    deltas = [own["choices"][0]["delta"] for own in forwarded]
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        own = joined.setdefault(part["index"], dict.fromkeys(["id", "type", "name", "arguments"], ""))
        for name in own:
            own[name] += (part | part["function"]).get(name, "")
    expected = [("function", "a", '{"n": 1}'), ("function", "b", '{"n": 2}')]
    assert [tuple(joined[place].values())[1:] for place in (0, 1)] == expected
    ids = [own["id"] for own in whole["message"]["tool_calls"]]
    assert ids == [own["id"] for own in joined.values()]
    assert len(set(ids) - {"", "null"}) == 2
    assert forwarded[-1]["choices"][0]["finish_reason"] == whole["finish_reason"] == "tool_calls"
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * len(pieces)


@pytest.mark.parametrize(
    ("given", "ending"),
    [("eos", "stop"), ("model_length", "length"), ("content_filter: OTHER", "content_filter")],
)
def test_a_whole_reply_gets_text_and_one_of_openais_endings(server, given, ending):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [thinking, {"type": "text", "text": "It is "}, {"type": "text", "text": "42."}]
    server.respond = lambda heard: completion(parts, ending=given)
    with asking(server) as ask:
        (choice,) = ask().completion["choices"]
    assert choice["message"] == {"role": "assistant", "content": "It is 42.", "reasoning_content": "Hm."}
    assert choice["finish_reason"] == ending


def test_long_thinking_counts_by_what_it_says_and_not_by_its_envelopes(server, monkeypatch):
    monkeypatch.setattr(completions, "MOST_BYTES", 100_000)
    monkeypatch.setattr("votesack_plugins.connectors.endpoint.MOST_BYTES", 300_000)
    thought = chunk(reasoning_content="Hm. ") | {"system_fingerprint": "f" * 300}
    with asking(server) as ask:
        server.respond = lambda heard: iter([*[thought] * 2000, chunk("42"), *last_chunks()])
        assert ask(forward=len).content["message"]["content"] == "42"
        server.respond = lambda heard: iter([thought] * 4000)
        with pytest.raises(plugin.CallError, match="over the limit"):
            ask(forward=len)


def test_headers_are_sent_and_their_keys_are_neither_shown_nor_paid_for_again(server, tmp_path, monkeypatch):
    def record(title, token):
        headers = {"X-Title": title, "X-Proxy": "Basic ${PROXY_KEY}", "X-Token": token}
        config = server.config("m", api_key_env="KEY", api_key_header="api-key", headers=headers)
        return votesack.record(config, reviews(1), tmp_path)

    monkeypatch.setenv("KEY", "the-members-key")
    monkeypatch.setenv("PROXY_KEY", "the-proxys-word")
    record("Shop", "the-first-token")
    (heard,) = server.take()
    assert (heard.headers["api-key"], heard.headers["X-Proxy"]) == (
        "the-members-key",
        "Basic the-proxys-word",
    )
    assert "Authorization" not in heard.headers
    monkeypatch.setenv("PROXY_KEY", "the-proxys-next-word")
    record("Shop", "the-second-token")
    assert not server.heard
    server.respond = lambda heard: error(json.dumps(heard.headers), 401)
    with pytest.raises(votesack.VotesackError, match="Another shop") as caught:
        record("Another shop", "the-second-token")
    assert "the-" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": {"sk-secret: a": "b"}}, "a name such as"),
        ({"headers": {"Content-Length": "1"}}, "a name such as"),
        ({"headers": {"A": "sk-secret\nB: c"}}, "on one line"),
        ({"headers": {"A": "${UNSET}"}}, "headers: the variable UNSET is not set"),
        ({"headers": {"authorization": "sk-secret"}, "api_key_env": "KEY"}, "give just one"),
        ({"api_key_header": "api-key"}, "needs `api_key_env`"),
        ({"service_tiers": {"flex": 1}}, "need prices by the token"),
    ],
)
def test_a_mistake_in_the_headers_or_the_prices_is_named(server, tmp_path, options, message):
    with pytest.raises(votesack.VotesackError, match=message) as caught:
        votesack.record(server.config("m", **options), reviews(1), tmp_path)
    assert "sk-secret" not in str(caught.value)


@pytest.fixture
def environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
def test_plain_http_takes_the_proxy_unless_it_stays_on_this_machine(server, environment, variable):
    environment.setenv(variable, f"127.0.0.1:{server.server_port}")
    # Only the proxy gets this name, so nothing looks it up.
    for address in ("http://models.invalid/v1", server.url):
        with asking(server, base_url=address) as ask:
            ask()
    assert [own.path for own in server.heard] == [
        "http://models.invalid/v1/chat/completions",
        "/v1/chat/completions",
    ]
    environment.setenv(variable, "socks5://127.0.0.1:1")
    connector = OpenAI(base_url="http://models.invalid/v1", model="m")
    with pytest.raises(votesack.VotesackError, match="only an HTTP proxy"):
        connector.bind(Path())
    environment.setenv("NO_PROXY", "localhost, .invalid")
    connector.bind(Path())


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes a certificate with openssl")
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_private_certificate_is_trusted_once_a_variable_names_it(server, environment, tmp_path, variable):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    config = server.config("m", base_url=server.url.replace("http", "https"))
    with pytest.raises(votesack.VotesackError, match="is not trusted; name its issuer's in SSL_CERT_FILE"):
        votesack.record(config, reviews(2), tmp_path / "pool")
    environment.setenv(variable, str(certificate))
    assert votesack.record(config, reviews(2), tmp_path / "pool").examples == 2


def test_calls_without_arguments_get_an_empty_object(server):
    pieces = [piece("a", id=""), piece("b", "", id="")]
    whole = completion(None, tool_calls=[own["choices"][0]["delta"]["tool_calls"][0] for own in pieces])
    server.respond = lambda heard: iter([*pieces, *last_chunks()]) if "stream" in heard.body else whole
    forwarded = []
    with asking(server) as ask:
        for reply in (ask(), ask(forward=forwarded.append)):
            calls = [own["function"] for own in reply.content["message"]["tool_calls"]]
            assert calls == [{"name": name, "arguments": "{}"} for name in "ab"]
    assert json.dumps(forwarded).count('"arguments": "{}"') == 2


def test_a_limit_that_was_left_out_is_not_billed(server):
    too_high = error("max_tokens is too large", param="max_tokens")
    rejecting(server, lambda body: too_high if "max_tokens" in body else error("Output limit was reached"))
    with asking(server) as ask:
        assert ask(max_tokens=99_999).tokens is None


def test_credit_too_low_for_one_limit_stops_a_recording_but_takes_no_member_down(server):
    server.respond = lambda heard: error("This request requires more credits, or fewer max_tokens.", 402)
    with asking(server) as ask, pytest.raises(plugin.CallError) as caught:
        ask(max_tokens=99_999)
    assert (caught.value.fatal, caught.value.kind, len(server.heard)) == (True, "rejected", 1)


def test_a_header_that_chooses_the_model_is_no_secret_and_shapes_the_call(server, tmp_path, monkeypatch):
    server.respond = lambda heard: completion(f"By {heard.headers['x-portkey-provider']}.")
    config = {"members": {"m": server.member("m", headers={"x-portkey-provider": "${PROVIDER}"})}}
    for provider in ("anthropic", "openrouter"):
        monkeypatch.setenv("PROVIDER", provider)
        votesack.record(config, reviews(1), tmp_path)
        assert f"By {provider}." in (tmp_path / "votes.csv").read_text()
