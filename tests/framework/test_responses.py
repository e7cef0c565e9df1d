"""POST /v1/responses, with OpenAI's own client and its types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from chat import Raw, chunk, completion, last_chunks, token
from gateways import classifier, router, user

MATHS = {"model": "any", "metadata": {"topic": "maths"}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SCHEMA = {"type": "object", "properties": {}}
SIGNED = {"extra_content": {"google": {"thought_signature": "abc"}}}
IMAGE = "data:image/png;base64,AAAA"


def call(name, **fields):
    return {"id": name, "type": "function", "function": {"name": "read", "arguments": '{"n": 1}'}, **fields}


@pytest.fixture
def gateway(server, serve):
    return serve(*router(server))


def events_of(gateway, **fields):
    """Each is checked against the SDK's strict type."""
    status, text = gateway.send({"input": "Go", "stream": True, **MATHS, **fields}, "/v1/responses")
    assert status == 200
    lines = [block.split("\n") for block in text.strip().split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in lines]
    assert [f"event: {event.type}" for event in events] == [name for name, _ in lines]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_a_request_becomes_the_chat_request_that_asks_the_same(server, gateway):
    image = {"type": "input_image", "image_url": IMAGE, "detail": "low"}
    said = {"type": "output_text", "text": "Let me look.", "annotations": []}
    calls = [{"type": "function_call", "call_id": name, **call(name)["function"]} for name in "ab"]
    gateway.client.responses.create(
        **MATHS,
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
            *user([{"type": "input_text", "text": "Read"}, {"type": "input_file", "file_data": "AA"}]),
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "another server's"},
            {"type": "message", "role": "assistant", "id": "msg_1", "content": [said]},
            *calls,
            {"type": "function_call_output", "call_id": "a", "output": [image]},
            {"type": "function_call_output", "call_id": "b", "output": "Text"},
        ],
        tools=[{"type": "function", "name": "read", "parameters": SCHEMA, "strict": None}],
        tool_choice={"type": "function", "name": "read"},
        text={"format": {"type": "json_schema", "name": "A", "schema": SCHEMA}, "verbosity": "low"},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=50,
        temperature=0.5,
        store=True,
        include=["reasoning.encrypted_content"],
    )
    assert server.heard[0].body == {
        "model": "large",
        "messages": [
            {"role": "system", "content": "Be brief.\n\nBe kind."},
            *user([{"type": "text", "text": "Read"}, {"type": "file", "file": {"file_data": "AA"}}]),
            {"role": "assistant", "content": "Let me look.", "tool_calls": [call("a"), call("b")]},
            {"role": "tool", "tool_call_id": "a", "content": ""},
            {"role": "tool", "tool_call_id": "b", "content": "Text"},
            *user([{"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}}]),
        ],
        "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "read"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "A", "schema": SCHEMA}},
        "verbosity": "low",
        "reasoning_effort": "low",
        "max_tokens": 50,
        "temperature": 0.5,
    }


@pytest.mark.parametrize("streams", [False, True])
def test_thinking_text_and_calls_come_as_items_and_go_back_as_the_member_wrote_them(server, gateway, streams):
    message = {"reasoning_content": "Hm, so.", "tool_calls": [call("a", **SIGNED), call("b")]}
    pieces = [
        chunk(reasoning_content="Hm, "),
        chunk(reasoning_content="so."),
        chunk("Let me "),
        chunk("look."),
    ]
    pieces += [chunk(tool_calls=[own]) for own in message["tool_calls"]]
    whole = completion("Let me look.", **message)
    server.respond = lambda heard: iter([*pieces, *last_chunks()]) if heard.body.get("stream") else whole
    if streams:
        events = events_of(gateway)
        response = events[-1].response
        assert [
            event.item for event in events if event.type == "response.output_item.done"
        ] == response.output
        assert [event.delta for event in events if event.type == "response.output_text.delta"] == [
            "Let me ",
            "look.",
        ]
    else:
        response = Response.model_validate_json(gateway.send({"input": "Go", **MATHS}, "/v1/responses")[1])
    kinds = ["reasoning", "message", "function_call", "function_call", "reasoning"]
    assert [item.type for item in response.output] == kinds
    assert (response.status, response.output_text, response.usage.total_tokens) == (
        "completed",
        "Let me look.",
        22,
    )
    assert response.output[0].summary[0].text == "Hm, so."
    results = [{"type": "function_call_output", "call_id": name, "output": "Text"} for name in "ab"]
    gateway.client.responses.create(input=[*user("Go"), *response.output, *results], **MATHS)
    assert server.heard[-1].body["messages"][1] == whole["choices"][0]["message"]


def test_a_custom_tool_and_log_probabilities_pass_both_ways(server, gateway):
    custom = {"id": "a", "type": "custom", "custom": {"name": "shell", "input": "ls"}}
    server.respond = lambda heard: completion("So", [token("So", 0.5)], tool_calls=[custom])
    fields = {"tools": [{"type": "custom", "name": "shell"}], "top_logprobs": 1, **MATHS}
    said, called = gateway.client.responses.create(input="Go", **fields).output
    assert (said.content[0].logprobs[0].token, called.type, called.input) == ("So", "custom_tool_call", "ls")
    result = {"type": "custom_tool_call_output", "call_id": "a", "output": "a.txt"}
    gateway.client.responses.create(input=[*user("Go"), called, result], **fields)
    assert server.heard[-1].body["messages"][1]["tool_calls"] == [custom]


def test_a_vote_is_streamed_once_it_is_known_and_no_decision_is_incomplete(server, serve, tmp_path):
    gateway = serve(*classifier(server, tmp_path))
    server.respond = lambda heard: completion("Positive")
    with gateway.client.responses.stream(model="any", input="A review") as stream:
        assert stream.get_final_response().output_text == "Positive"
    for ending, reason in (("stop", "content_filter"), ("length", "max_output_tokens")):
        server.respond = lambda heard, ending=ending: completion("Hard to", ending=ending)
        last = events_of(gateway)[-1]
        assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", reason)
        assert "no decision" in last.response.output[0].content[0].refusal


def test_a_stream_that_breaks_raises_in_the_client(server, gateway):
    server.respond = lambda heard: iter([chunk("It is")])
    assert [event.type for event in events_of(gateway)[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="broke off"):
        list(gateway.client.responses.create(input="Go", stream=True, **MATHS))


REFUSED = [
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"background": True}, "background"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ({"tools": [{"type": "web_search"}]}, "tools.0"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
    ({"input": [*user("Go"), {"id": "msg_1"}]}, "input.1"),
    ({"input": [*user("Go"), {"type": "web_search_call"}]}, "input.1"),
    ({"input": user([{"type": "input_image", "file_id": "file_1"}])}, "input.0"),
    ({"input": user([{"type": "input_text", "text": 1}])}, "input.0"),
    *(({"input": given}, "input") for given in (None, 1, "", [], [{"role": "system", "content": "A"}])),
    *(({"input": [given]}, "input.0") for given in (1, {"role": "user"}, {"type": []})),
    *(({name: 1}, name) for name in ("text", "reasoning", "instructions", "include", "tools")),
    ({"api_base": "elsewhere"}, "api_base"),
]


def test_what_needs_state_or_is_malformed_is_refused_by_name(server, gateway):
    for fields, param in REFUSED:
        status, text = gateway.send({"input": "Go", **MATHS, **fields}, "/v1/responses")
        found = json.loads(text)["error"]
        assert (status, found["param"], server.heard) == (400, param, []), fields
        assert found["message"].startswith(f"{param}: ")


def test_a_members_rejection_names_the_clients_own_field(server, gateway):
    server.respond = lambda heard: Raw(
        400, {"error": {"message": "Over the context length", "param": "messages"}}
    )
    with pytest.raises(openai.BadRequestError) as caught:
        gateway.client.responses.create(input="Go", **MATHS)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


def test_a_filtered_prompt_is_a_refusal_in_words(server, gateway):
    server.respond = lambda heard: Raw(400, {"error": {"code": "content_filter"}})
    response = gateway.client.responses.create(input="Go", **MATHS)
    assert (response.status, response.output[0].content[0].type) == ("incomplete", "refusal")


@pytest.mark.parametrize("logprobs", [1, {"content": 1}, {"content": [{"top_logprobs": 1}]}])
def test_malformed_details_cost_no_answer(server, gateway, logprobs):
    reply = completion("Fine", usage={"prompt_tokens": 2, "completion_tokens": 1, "prompt_tokens_details": 1})
    reply["choices"][0]["logprobs"] = logprobs
    server.respond = lambda heard: reply
    assert gateway.client.responses.create(input="Go", top_logprobs=1, **MATHS).output_text == "Fine"
