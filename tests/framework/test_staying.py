"""A conversation stays with its member, and `/v1/route` says who that is."""

import json
import random
from functools import cache

import pytest

import votesack
from chat import Raw, chunk, completion, last_chunks, token
from gateways import essay, user

HARD, EASY = "Prove the secret theorem 4", "Suggest a film for evening 5"
LONG_HARD, LONG_EASY = (" ".join([prompt] * 3) for prompt in (HARD, EASY))
CALL = {"id": "call_1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "Text"}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}


def turns(*prompts):
    replies = ([*user(prompt), {"role": "assistant", "content": "Well."}] for prompt in prompts)
    return [message for pair in replies for message in pair][:-1]


def by_words(server):
    """A router that sends proofs to `large`, and films to `small`, whatever their length."""
    prompts = [" ".join([prompt] * (1 + row % 4)) + f" {row}" for row in range(60) for prompt in (HARD, EASY)]
    votes = {"prompt": prompts, "small_score": [0, 1] * 60, "large_score": [1, 0] * 60}
    server.respond = essay
    return selected(server, votes, inputs=["prompt"], mean_budget=8)


COSTS = {"small": 1, "large": 10}


@cache
def ensemble_of(arguments):
    members = {"name": list(COSTS), "cost": list(COSTS.values())}
    return votesack.select(members, estimate=False, **json.loads(arguments)).ensemble


def selected(server, votes, **options):
    members = {name: server.member(name, cost=cost) for name, cost in COSTS.items()}
    return ensemble_of(json.dumps({"votes": votes, **options})), {"members": members}


def routed(gateway, messages, **fields):
    status, text = gateway.send({"messages": messages, **fields}, "/v1/route")
    assert status == 200, text
    return json.loads(text)["member"]


@pytest.mark.parametrize(
    ("messages", "member"),
    [
        (turns(HARD, EASY), "large"),
        (turns(HARD, LONG_EASY, "yes"), "large"),
        (turns(EASY, LONG_HARD), "large"),
        (turns(EASY, LONG_HARD, *[f"{LONG_EASY[:70]} {number}" for number in range(200)]), "large"),
        (turns(EASY, LONG_EASY), "small"),
        (turns(LONG_EASY, "Prove"), "small"),
        ([*user(HARD), CALLING, RESULT, *user(LONG_EASY)], "large"),
        ([*user(EASY), CALLING, RESULT, *user(f"<reminder>{LONG_HARD}</reminder>")], "small"),
        ([*user(EASY), CALLING, RESULT, *user(LONG_HARD)], "large"),
        (turns(LONG_EASY, HARD), "large"),
        ([*user(LONG_HARD), *turns(EASY, "yes")], "small"),
    ],
)
def test_a_conversation_moves_only_up_and_only_for_a_new_task(server, serve, messages, member):
    ensemble, config = by_words(server)
    gateway = serve(ensemble, config)
    assert routed(gateway, messages) == member
    assert not server.heard
    assert (
        gateway.ask(messages)[0].choices[0].message.to_dict()
        == essay(server.heard[0])["choices"][0]["message"]
    )
    with votesack.connect(ensemble, config) as served:
        assert served.decide({"messages": messages}).asked == [member]
    assert [heard.model for heard in server.heard] == [member] * 2


def test_examples_are_no_conversation_without_sticky(server, serve):
    assert routed(serve(*by_words(server), sticky=False), turns(HARD, EASY)) == "small"


def test_a_conversation_draws_its_lot_once(server, serve):
    rng = random.Random(0)
    prompts = [f"Question {rng.random()} " * 3 for _ in range(400)]
    votes = {"prompt": prompts, "topic": ["maths", "chat"] * 200, "small_score": [0.4, 0.9] * 200}
    votes["large_score"] = [0.9] * 400
    gateway = serve(*selected(server, votes, inputs=["topic", "prompt"], mean_budget=3))
    maths = {"metadata": {"topic": "maths"}}
    openings = [routed(gateway, user(prompt), **maths) for prompt in prompts[:30]]
    assert set(openings) == {"small", "large"}
    assert [routed(gateway, turns(prompt, *prompts[-8:]), **maths) for prompt in prompts[:30]] == openings


def cascade(server):
    """It keeps the answer of `small` if that is sure."""
    rng = random.Random(0)
    sure = [rng.random() < 0.6 for _ in range(300)]
    confidences = [-0.01 - rng.random() / 10 if own else -3 - rng.random() for own in sure]
    votes = {"small": ["a"] * 300, "small_score": sure, "small_confidence": confidences}
    votes |= {"large": ["b"] * 300, "large_score": [True] * 300}
    return selected(server, votes, mean_budget=6)


@pytest.mark.parametrize("calls_a_tool", [False, True])
@pytest.mark.parametrize("api", ["chat", "stream", "responses"])
def test_a_cascade_that_went_on_is_found_by_another_worker(server, serve, calls_a_tool, api):
    def respond(heard):
        is_first = len(heard.body["messages"]) == 1
        fields = {"tool_calls": [CALL]} if is_first and calls_a_tool else {}
        return completion(None if fields else "Well.", [token("Well.", 0.04 if is_first else 0.95)], **fields)

    one, another = serve(*cascade(server)), serve(*cascade(server))
    server.respond = respond
    if api == "responses":
        output = one.client.responses.create(model="any", input="Go").output
        result = {
            "type": "function_call_output",
            "call_id": getattr(output[0], "call_id", 0),
            "output": "Text",
        }
        items = [*user("Go"), *output, *([result] if calls_a_tool else user("More"))]
        another.client.responses.create(model="any", input=items)
    else:
        if api == "stream":
            with one.client.chat.completions.stream(model="any", messages=user("Go")) as stream:
                message = stream.get_final_completion().choices[0].message
        else:
            message = one.ask("Go")[0].choices[0].message
        later = [RESULT | {"tool_call_id": message.tool_calls[0].id}] if calls_a_tool else user("More")
        another.ask([*user("Go"), message, *later])
    assert [heard.model for heard in server.heard] == ["small", "large", "large"]
    _, reply, last = server.heard[-1].body["messages"]
    assert "name" not in reply
    assert not calls_a_tool or reply["tool_calls"][0]["id"] == last["tool_call_id"] == "call_1"
    assert another.ask(turns("Go", "More"))[1]["x-votesack-member"] == "small"


def test_a_stream_that_took_over_from_a_cheaper_member_keeps_the_conversation(server, serve):
    gateway = serve(*by_words(server), overrides=["members.small.retries=0"])
    chunks = [chunk(tool_calls=[CALL]), *last_chunks("tool_calls")]
    server.respond = lambda heard: Raw(500) if heard.model == "small" else iter(chunks)
    with gateway.client.chat.completions.stream(model="any", messages=user(EASY)) as stream:
        message = stream.get_final_completion().choices[0].message.to_dict()
    assert routed(gateway, [*user(EASY), message, RESULT]) == "large"


def test_others_answer_when_the_conversations_member_fails(server, serve):
    gateway = serve(*by_words(server), overrides=["members.large.retries=0"])
    server.respond = lambda heard: Raw(500) if heard.model == "large" else essay(heard)
    _, headers = gateway.ask(turns(HARD, LONG_EASY))
    assert (headers["x-votesack-member"], headers["x-votesack-failed"]) == ("small", "large")


@pytest.mark.parametrize("log_prompts", [False, True])
def test_the_log_has_the_real_cost_and_blames_no_member_that_was_not_asked(
    server, serve, tmp_path, log_prompts
):
    log = tmp_path / "log.jsonl"
    ensemble, config = by_words(server)
    gateway = serve(ensemble, config, log=log, log_prompts=log_prompts)
    for messages in [user(HARD), user(EASY), turns(HARD, LONG_EASY)] * 30:
        gateway.ask(messages, metadata={"stayed_with": "nobody"})
    found = ensemble.evaluate(log)
    assert (found.examples, found.coverage, found.mean_cost) == (90, 1, pytest.approx(7))
    assert not [drift for drift in found.drift if not drift.input]
    assert "30 of the examples stayed" in " ".join(found.notes)


def test_a_route_names_the_model_and_is_neither_logged_nor_counted(server, serve, tmp_path):
    gateway = serve(*by_words(server), log=tmp_path / "log.jsonl")
    route = {"object": "route", "member": "large", "model": "large", "members": ["large"], "final": True}
    assert json.loads(gateway.send({"input": HARD}, "/v1/route/")[1]) == route
    assert gateway.send({"messages": []}, "/v1/route")[0] == 400
    assert not json.loads(serve(*cascade(server)).send({"input": HARD}, "/v1/route")[1])["final"]
    assert (server.heard, (tmp_path / "log.jsonl").read_text()) == ([], "")
    assert not [name for name in gateway.metrics() if name.startswith("requests_total")]


def test_a_scored_recording_says_that_later_turns_will_stay(server, tmp_path):
    server.respond = lambda heard: completion("7")
    config = {"members": {"small": server.member("small")}, "judge": server.member("judge")}
    pool = votesack.record(config, [{"messages": turns(HARD, "yes")}, {"messages": user(EASY)}], tmp_path)
    assert "1 rows have earlier turns" in " ".join(pool.notes)


def test_recorded_examples_do_not_send_every_request_to_the_expensive_member(server, serve, tmp_path):
    def respond(heard):
        if heard.model != "judge":
            return essay(heard)
        return completion("9" if ("Suggest" in heard.prompt) == ("by small" in heard.prompt) else "1")

    _, config = by_words(server)
    server.respond = respond
    rows = [{"messages": turns(HARD, f"{prompt} {row}")} for row in range(40) for prompt in (HARD, EASY)]
    pool = votesack.record(config | {"judge": server.member("judge")}, rows, tmp_path)
    assert "earlier turns" not in " ".join(pool.notes)
    result = votesack.select(pool, inputs=["prompt"], mean_budget=8, estimate=False)
    result.ensemble.save(tmp_path / "ensemble.json")
    gateway = serve(tmp_path / "ensemble.json", config)
    costs = [float(gateway.ask(row["messages"])[1]["x-votesack-cost"]) for row in rows]
    assert sum(costs) / len(rows) == pytest.approx(result.expected_cost) == 5.5
    assert routed(gateway, turns(HARD, f"{HARD} 7", f"{EASY} 7")) == "large"
    assert routed(gateway, [*user(HARD), {"role": "assistant", "content": "So."}, *user(EASY)]) == "large"


def test_a_tools_image_does_not_take_the_prompts_place(server, serve):
    ensemble, config = by_words(server)
    gateway = serve(ensemble, config | {"template": "Task: {prompt}"}, sticky=False)
    image = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
    gateway.ask([*user(HARD), CALLING, RESULT, *image])
    (heard,) = server.heard
    assert (heard.model, heard.body["messages"]) == (
        "large",
        [*user(f"Task: {HARD}"), CALLING, RESULT, *image],
    )
