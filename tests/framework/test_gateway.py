"""The gateway's protocol, as OpenAI's own client sees it."""

import asyncio
import json
from contextlib import suppress

import openai
import pytest

import votesack
from chat import LABELS, Raw, chunk, completion, noisy, reviews, token, truth_of
from gateways import PRICES, ROWS, classifier, priced, recording, router, topics, user

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
MATHS = {"metadata": {"topic": "maths"}}
LEXICON = """
    import random, votesack
    from chat import truth_of
    def lexicon(row):
        return votesack.Answer(truth_of(row["prompt"]) if row["prompt"][-1] != "7" else None, 0.9)
"""


def label_in(text):
    return text and text.lower()


@pytest.mark.parametrize(
    "options", [{"budget": 1}, {"mean_budget": 1e-4}, {"budget": 1, "promise": 0.8}], ids=str
)
def test_its_decisions_are_those_of_predict_plain_async_and_streamed(server, serve, tmp_path, options):
    config = priced(server, system="Be brief.", template="{prompt}")
    pool, recorded = recording(server, tmp_path, config, reviews(ROWS))
    ensemble = votesack.select(pool, estimate=False, **options).ensemble
    expected, prompts = ensemble.predict(tmp_path / "pool/votes.csv", trace=True), reviews(ROWS)["prompt"]
    gateway = serve(ensemble, config, log=tmp_path / "log.jsonl")
    for prompt, decision in zip(prompts, expected, strict=True):
        reply, headers = gateway.ask(prompt)
        message = reply.choices[0].message
        assert (label_in(message.content), bool(message.refusal)) == (decision.label, decision.deferred)
        assert headers.get("x-votesack-member") == decision.member
        assert float(headers["x-votesack-cost"]) == pytest.approx(decision.cost)
        assert reply.usage.prompt_tokens == len(prompt) * len(decision.asked)
        assert reply.usage.total_tokens == (len(prompt) + 2) * len(decision.asked)
    assert {json.dumps(heard.body) for heard in server.heard} <= recorded
    logged, whole = (ensemble.evaluate(tmp_path / name) for name in ("log.jsonl", "pool/votes.csv"))
    assert (logged.coverage, logged.mean_cost) == pytest.approx((whole.coverage, whole.mean_cost))

    async def streamed(client, prompt):
        async with client.chat.completions.stream(model="any", messages=user(prompt)) as stream:
            # The SDK's helper raises where there is no answer, so that it is not taken for one.
            with suppress(openai.ContentFilterFinishReasonError):
                await stream.until_done()
            return stream.current_completion_snapshot

    async def together():
        http = openai.DefaultAsyncHttpxClient(verify=False)
        async with openai.AsyncOpenAI(**gateway.options, http_client=http) as client:
            plain = (client.chat.completions.create(model="any", messages=user(own)) for own in prompts[:10])
            return await asyncio.gather(*plain, *(streamed(client, own) for own in prompts[10:20]))

    messages = [reply.choices[0].message for reply in asyncio.run(together())]
    assert [(label_in(own.content), bool(own.refusal)) for own in messages] == [
        (decision.label, decision.deferred) for decision in expected[:20]
    ]


def test_a_router_decides_as_predict_does_by_the_metadata_and_the_prompt(server, serve):
    ensemble, config = router(server, inputs=["prompt"])
    rows = topics(20) | {"small": ["a"] * 20, "large": ["b"] * 20}
    gateway = serve(ensemble, config)
    replies = [gateway.ask(prompt)[0].choices[0].message.content for prompt in rows["prompt"]]
    members = [decision.member for decision in ensemble.predict(rows, trace=True)]
    assert replies == [f"An essay by {member}." for member in members]
    assert set(members) == {"small", "large"}
    gateway = serve(*router(server))
    assert gateway.ask("Hello", metadata={"Topic": "maths"})[1]["x-votesack-member"] == "large"
    assert gateway.ask("Hello", metadata={"topic": "chat"})[1]["x-votesack-member"] == "small"
    with pytest.raises(openai.BadRequestError, match="metadata: this ensemble reads 'topic'"):
        gateway.ask("Hello")


def test_the_reply_is_the_members_own_with_the_usage_of_all(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path))
    details = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}
    server.respond = lambda heard: {
        **completion(f"Positive, says {heard.model}.", [token("Positive", 0.9)], usage=details, own_field=1),
        "id": f"id-{heard.model}",
        "model": f"{heard.model}-2026",
        "system_fingerprint": "fp",
    }
    reply, headers = gateway.ask("A review")
    assert headers["x-votesack-member"] == "large"
    assert (reply.id, reply.model, reply.system_fingerprint) == ("id-large", "large-2026", "fp")
    assert (reply.choices[0].message.content, reply.choices[0].message.own_field) == (
        "Positive, says large.",
        1,
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (21, 9, 30)
    assert reply.usage.prompt_tokens_details.cached_tokens == 6
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())


def test_a_label_that_nobody_gave_is_the_reply_unless_a_format_was_demanded(server, serve):
    rule = {"kind": "vote", "labels": LABELS, "bias": [0, 0], "tables": {"small": [[0, 1], [1, 0]]}}
    names = dict.fromkeys(["members", "priority", "order"], ("small",))
    gateway = serve(
        votesack.Ensemble(format_version=1, costs=[1], rule=rule, **names), server.config("small")
    )
    server.respond = lambda heard: completion('{"label": "positive"}')
    reply, headers = gateway.ask("A review")
    assert (reply.choices[0].message.content, reply.model) == ("negative", "votesack")
    assert "x-votesack-member" not in headers
    message = gateway.ask("A review", response_format={"type": "json_object"})[0].choices[0].message
    assert (message.content, "response_format" in message.refusal) == (None, True)


@pytest.mark.parametrize(
    ("said", "refusal"),
    [(completion("Hard to say."), "reached no decision"), (completion(None, refusal="I won't."), "I won't.")],
)
def test_no_decision_is_a_refusal(server, serve, tmp_path, said, refusal):
    gateway = serve(*classifier(server, tmp_path))
    server.respond = lambda heard: said
    message = gateway.ask("A review")[0].choices[0].message
    assert message.content is None
    assert refusal in message.refusal


def test_history_and_fields_are_passed_on_around_the_members_own_prompt(server, serve, tmp_path):
    config = priced(server, system="Classify.", template="Review: {prompt}")
    config["members"]["small"]["params"] = {"max_completion_tokens": 4, "temperature": 0, "seed": 1}
    gateway = serve(*classifier(server, tmp_path, config))
    history = [
        {"role": "system", "content": "You work for a shop."},
        {"role": "user", "content": "Earlier", "name": "a"},
        {"role": "assistant", "content": "Negative"},
    ]
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}, "temperature": 0.5}
    gateway.ask(
        [*history, *user("Fine")], **fields, max_tokens=9, seed=None, extra_body={"top_k": 3}, **MATHS
    )
    system = {"role": "system", "content": "Classify.\n\nYou work for a shop."}
    messages = [system, *history[1:], *user("Review: Fine")]
    common = {**fields, "top_k": 3, "logprobs": True, "top_logprobs": 20, "messages": messages}
    bodies = {heard.model: heard.body for heard in server.take()}
    assert bodies["small"] == {**common, "model": "small", **config["members"]["small"]["params"]}
    assert bodies["large"] == {**common, "model": "large", "max_tokens": 9}

    server.respond = lambda heard: completion("Positive")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    parts = [image, {"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    own = {"role": "system", "content": "Classify."}
    gateway.ask([own, *user(parts)], store=True, **MATHS)
    body = server.take()[0].body
    assert body["messages"] == [own, *user([image, {"type": "text", "text": "Review: One\nTwo"}])]
    assert body["metadata"] == MATHS["metadata"]


def test_the_application_gets_the_log_probabilities_that_it_asked_for(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path))
    assert gateway.ask("A review", logprobs=False)[0].choices[0].logprobs is None
    (first,) = gateway.ask("A review", logprobs=True, top_logprobs=1)[0].choices[0].logprobs.content
    assert [own.token for own in first.top_logprobs] == [first.token]
    assert {(heard.body["logprobs"], heard.body["top_logprobs"]) for heard in server.heard} == {(True, 20)}


@pytest.mark.parametrize("kind", ["router", "classifier"])
def test_a_tool_is_called_and_its_result_goes_back(server, serve, tmp_path, kind):
    gateway = serve(*(router(server) if kind == "router" else classifier(server, tmp_path)))
    server.respond = lambda heard: (
        completion("Positive")
        if heard.body["messages"][-1]["role"] == "tool"
        else completion(None, tool_calls=[CALL], ending="tool_calls")
    )
    reply, headers = gateway.ask("Is it nice in Oslo?", tools=TOOLS, **MATHS)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.message.tool_calls[0].to_dict()) == ("tool_calls", CALL)
    assert headers["x-votesack-member"] == "large"
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"}
    chat = [*user("Is it nice in Oslo?"), choice.message, result]
    assert gateway.ask(chat, tools=TOOLS, **MATHS)[0].choices[0].message.content == "Positive"
    assert server.heard[-1].body["messages"][1:] == [choice.message.to_dict(), result]
    with gateway.client.chat.completions.stream(model="any", messages=chat[:1], **MATHS) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.id, streamed.function.arguments) == (CALL["id"], CALL["function"]["arguments"])


def test_a_label_in_a_tools_arguments_is_a_vote(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path), log=tmp_path / "log.jsonl")
    call = CALL | {"function": {"name": "file_under", "arguments": '{"label": "negative"}'}}
    server.respond = lambda heard: completion(None, tool_calls=[call], ending="tool_calls")
    assert gateway.ask("A review", tools=TOOLS)[0].choices[0].message.tool_calls[0].to_dict() == call
    assert json.loads((tmp_path / "log.jsonl").read_text())["decision"]["label"] == "negative"
    call["function"] = {"name": "search", "arguments": '{"query": "positive reviews"}'}
    assert gateway.ask("A review", tools=TOOLS)[0].choices[0].message.tool_calls[0].to_dict() == call
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[1])["decision"]["label"] is None


def test_a_reply_that_was_cut_off_before_its_answer_says_so(server, serve):
    gateway = serve(*router(server))
    server.respond = lambda heard: completion(None, ending="length")
    (choice,) = gateway.ask("Think hard", **MATHS)[0].choices
    assert (choice.finish_reason, bool(choice.message.refusal)) == ("length", True)


def test_a_sloppy_reply_is_handed_on_as_valid_json(server, serve):
    gateway = serve(*router(server))
    tokens = [None, {"token": "a", "logprob": float("-inf")}]
    server.respond = lambda heard: completion("Half \ud83d", tokens, ending=None)
    status, text = gateway.send({"messages": user("Hello"), "logprobs": True, **MATHS})
    (choice,) = json.loads(text, parse_constant=pytest.fail)["choices"]
    assert (status, choice["message"]["content"], choice["finish_reason"]) == (200, "Half \ud83d", "stop")
    server.respond = lambda heard: iter([chunk("\ud83d"), {"choices": [{"delta": None}]}, "[DONE]"])
    choices = [own.choices[0] for own in gateway.ask("Hello", stream=True, **MATHS)[0]]
    assert [(own.delta.content, own.finish_reason) for own in choices] == [
        ("\ud83d", None),
        (None, "stop"),
    ]


def test_a_function_answers_with_its_label_but_not_where_a_format_is_demanded(
    server, serve, functions, tmp_path
):
    functions(LEXICON)
    lexicon = {"kind": "python", "function": "my_functions:lexicon", "cost": 0.01}
    config = server.config("large")
    config["members"]["léx=icon 1"] = lexicon
    gateway = serve(*classifier(server, tmp_path, config, mean_budget=0.3))
    reply, headers = gateway.ask("Review number 1")
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == (truth_of("Review number 1"), 0)
    assert (headers["x-votesack-member"], headers["x-votesack-cost"]) == ("l%C3%A9x=icon 1", "0.01")
    for demand in ({"response_format": {"type": "json_object"}}, {"tools": TOOLS, "tool_choice": "required"}):
        with pytest.raises(openai.BadRequestError, match="the member 'léx=icon 1' is a function"):
            gateway.ask("Review number 1", **demand)
    assert gateway.ask("Review number 1", tools=TOOLS)[1]["x-votesack-cost"] == "0.01"
    gateway = serve(*classifier(server, tmp_path, config, budget=0.1))
    for name, value in {"response_format": {"type": "json_object"}, "tools": TOOLS}.items():
        with pytest.raises(openai.BadRequestError, match=f"{name}: it needs chat models"):
            gateway.ask("Review number 1", **{name: value})


def test_what_cannot_be_honoured_is_refused_by_name_before_any_call(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path))
    for fields, param in [
        ({"n": 2}, "n"),
        ({"n": "1"}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"audio": {"voice": "a"}}, "audio"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"base_url": server.url}, "base_url"),
        ({"api_base": server.url}, "api_base"),
        ({"api_key": "mine"}, "api_key"),
        ({"aws_access_key_id": "mine"}, "aws_access_key_id"),
        ({"vertex_credentials": "mine"}, "vertex_credentials"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": ["Hello"]}, "messages.0"),
        ({"messages": [{"content": "Hello"}]}, "messages.0.role"),
        ({"messages": [{"role": "system", "content": "Hello"}]}, "messages"),
        ({"messages": user(" ")}, "messages"),
        ({"messages": user(None)}, "messages.0.content"),
        ({"messages": user([{"type": "text"}])}, "messages.0.content"),
        ({"metadata": ["a"]}, "metadata"),
        ({"metadata": {"Prompt": "Another"}}, "metadata"),
        ({"metadata": {"truth": ["a", "b"]}}, "metadata"),
        ({"metadata": {"a b": "1", "A_b": "2"}}, "metadata"),
        ({"metadata": dict.fromkeys(map(str, range(200)), "")}, "metadata"),
    ]:
        status, text = gateway.send({"messages": user("A review"), **fields})
        error = json.loads(text)["error"]
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert error["message"].startswith(param)
    for body in ("", "{", "[]", '{"n": NaN}', b"\xff", '"\\ud800"', "[" * 10_000):
        status, text = gateway.send(body)
        assert (status, json.loads(text)["error"]["code"]) == (400, "invalid_json")
    assert not server.heard
    assert gateway.send({"messages": user("A review"), "n": 1, "stream": None, "api_key": None})[0] == 200


def test_the_other_routes(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path))
    assert [model.id for model in gateway.client.models.list()] == ["votesack"]
    assert gateway.client.models.retrieve("org/name").id == "org/name"
    assert gateway.send(path="/health") == (
        200,
        f'{{"status":"ok","version":"{gateway.live.lineup.home.ensemble.version}"}}',
    )
    with pytest.raises(openai.NotFoundError, match="no POST '/v1/embeddings'"):
        gateway.client.embeddings.create(model="any", input="Hello")
    status, text = gateway.send()
    assert (status, json.loads(text)["error"]["code"]) == (405, "unknown_url")


def test_only_the_key_opens_it_and_no_member_hears_that_key(server, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", "the-clients-key")
    monkeypatch.setenv("SMALL", "the-members-key")
    config = priced(server)
    config["members"]["small"]["api_key_env"] = "SMALL"
    gateway = serve(*classifier(server, tmp_path, config), api_key_env="GATE")
    body = {"messages": user("A review")}
    for headers in (
        {},
        *({"Authorization": own} for own in ("Bearer the-clients-ke", "the-clients-key", "Bearer é")),
    ):
        for arguments in ((body,), (None, "/v1/models"), (None, "/metrics")):
            status, text = gateway.send(*arguments, **headers)
            assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
    assert (gateway.send(path="/health")[0], server.heard) == (200, [])
    gateway.ask("A review", extra_headers={"x-api-key": "the-clients-key", "Cookie": "a=the-clients-key"})
    assert {heard.model: heard.headers.get("Authorization") for heard in server.heard} == {
        **dict.fromkeys(PRICES),
        "small": "Bearer the-members-key",
    }
    assert "the-clients-key" not in str(server.heard)
    server.respond = lambda heard: Raw(500, f"Bad: {heard.headers.get('Authorization')}")
    with pytest.raises(openai.InternalServerError) as caught:
        gateway.ask("A review")
    assert "the-members-key" not in str(caught.value)
    assert gateway.metrics(6)["requests_total 401"] == 4


def test_without_a_key_a_foreign_web_page_is_refused(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path))
    server.respond = noisy
    origins = ["https://shop.example", "null", "http://[", "http://localhost:3000", "http://127.0.0.1"]
    statuses = [gateway.send({"messages": user("A review")}, Origin=origin)[0] for origin in origins]
    assert statuses == [403, 403, 403, 200, 200]
