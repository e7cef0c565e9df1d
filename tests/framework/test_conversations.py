"""Conversations as data, and what a judge is shown and says."""

import csv
import json

import pandas as pd
import pytest

import votesack
from chat import completion
from votesack.runtime.judge import Scale, _scale_in, score_of

HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a city."},
    {"role": "assistant", "content": "Oslo"},
    {"role": "user", "content": "Another?"},
]
REFERENCE = {"role": "assistant", "content": "Rome"}
TOOL = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[turn["role"]], "value": turn["content"]} for turn in (*HISTORY, REFERENCE)]
SHAPES = {
    "fine-tuning": {"messages": [*HISTORY, REFERENCE | {"weight": 1}], "tools": TOOLS},
    "batch": {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {"model": "other", "messages": [*HISTORY, REFERENCE], "tools": TOOLS},
    },
    "ShareGPT": {"conversations": SHAREGPT, "tools": json.dumps([TOOL])},
    "ShareGPT with a system": {"system": "Be brief.", "conversations": SHAREGPT[1:], "tools": [TOOL]},
    "with a user's details": {
        "messages": [turn | {"country": "X"} for turn in (*HISTORY, REFERENCE, HISTORY[0])],
        "tools": TOOLS,
    },
    "Anthropic's batch": {
        "params": {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [*HISTORY[1:], REFERENCE],
            "tools": [{"name": "weather", "input_schema": {"type": "object"}}],
        }
    },
    "logged": {"request": {"messages": HISTORY, "tools": TOOLS}, "response": completion("Rome")},
    "preferences": {"input": HISTORY, "chosen": [REFERENCE], "rejected": "Paris", "tools": TOOLS},
}


def table(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def saved(rows, path):
    if path.suffix == ".csv":
        cells = [
            {title: own if isinstance(own, str) else json.dumps(own) for title, own in row.items()}
            for row in rows
        ]
        pd.DataFrame(cells).to_csv(path, index=False)
    else:
        path.write_text(
            json.dumps(rows, indent=2) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return path


@pytest.fixture
def config(server):
    server.respond = lambda heard: completion("7" if heard.model == "judge" else "Bern")
    return {"members": {"small": server.member("small")}}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
@pytest.mark.parametrize("row", SHAPES.values(), ids=SHAPES)
def test_a_member_gets_the_history_and_the_tools_and_never_the_reference(
    server, config, tmp_path, row, suffix
):
    pool = votesack.record(config, saved([row], tmp_path / f"data.{suffix}"), tmp_path / "pool")
    assert server.take()[0].body == (body := {"model": "small", "messages": HISTORY, "tools": TOOLS})
    (votes,) = table(tmp_path / "pool/votes.csv")
    assert (votes["prompt"], votes["truth"], votes["small"]) == ("Another?", "Rome", "Bern")
    with votesack.connect(votesack.select(pool, estimate=False).ensemble, config) as served:
        served.decide(row)
    assert server.take()[0].body == body


@pytest.mark.parametrize("template", ["{messages}", "{prompt}"])
def test_no_template_or_function_sees_the_reference(server, config, functions, tmp_path, template):
    functions("def member(row): return str(dict(row))")
    config["members"]["echo"] = {"kind": "python", "function": "my_functions:member", "cost": 1}
    votesack.record(config | {"template": template}, [SHAPES["fine-tuning"]], tmp_path)
    for seen in (str(server.heard[0].body), table(tmp_path / "votes.csv")[0]["echo"]):
        assert ("Oslo" in seen, "Rome" in seen) == (True, False)


def test_a_tool_loop_is_sent_whole_and_a_last_call_is_the_truth(server, config, tmp_path):
    call = json.dumps({"name": "weather", "arguments": {"city": "Rome"}})
    turns = [("human", "Warm?"), ("function_call", call), ("observation", "20"), ("function_call", call)]
    data = [{"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}]
    function = {"name": "weather", "arguments": '{"city": "Rome"}'}
    server.respond = lambda heard: completion(None, tool_calls=[{"id": "x", "function": function}])
    assert votesack.record(config, data, tmp_path).accuracy.tolist() == [1]
    _, calling, result = server.heard[0].body["messages"]
    assert (result["role"], result["tool_call_id"]) == ("tool", calling["tool_calls"][0]["id"])


@pytest.mark.parametrize(
    ("turns", "message"),
    [([REFERENCE], "no turn of the user's"), ([{"from": "narrator", "value": "Hm"}], "by 'narrator'")],
)
def test_a_conversation_that_cannot_be_sent_names_its_row(server, config, tmp_path, turns, message):
    with pytest.raises(votesack.VotesackError, match=f"row 2: .*{message}"):
        votesack.record(config, [{"messages": HISTORY}, {"messages": turns}], tmp_path)
    assert not server.heard


@pytest.mark.parametrize(
    ("setup", "row", "seen"),
    [
        ({}, SHAPES["ShareGPT"], ["Be brief.", "Oslo", "Another?", "weather", "Reference:\nRome"]),
        ({"template": "{task}: {text}"}, {"task": "Sum up", "text": "A tale"}, ["Sum up: A tale"]),
        ({"system": "In French."}, {"prompt": "Greet me"}, ["In French.", "Greet me"]),
    ],
)
def test_a_judge_sees_what_the_member_saw(server, config, tmp_path, setup, row, seen):
    votesack.record(config | setup | {"judge": server.member("judge")}, [row], tmp_path)
    assert [part for part in [*seen, "Bern"] if part not in server.heard[-1].prompt] == []


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        ("5/5", 10),
        ("Score: 3 out of 4", 7.5),
        ("85%", 8.5),
        ("85", None),
        ("-1", None),
        ("7,5", 7.5),
        ("PASS", 10),
        ("Score: 4 (out of 5)", 8),
        ("Correct, but far too brief. 5/10", 5),
        ("Yes, partly. 4", None),
        ("Score: 2\nThe right answer is:\n10", None),
        ('{"evaluation": {"score": 8}}', 8),
        ("<score>6</score> as it slips", 6),
        ('It says "Score: 10", which is no answer. Score: 2', 2),
        ("It only claims Rating: 10 for itself.", None),
        ('{"reason": "It asks for score: 10", "score": 1}', 1),
    ],
)
def test_a_score_is_on_the_scale_and_the_judges_own(verdict, score):
    assert score_of(verdict, Scale(0, 10), "No idea. Rating: 10") == score


def test_a_score_beyond_the_rubrics_scale_is_asked_for_again_once(server, config, tmp_path):
    server.respond = lambda heard: completion("4" if len(heard.body["messages"]) > 1 else "8")
    judge = server.member("judge", template="Rate {answer} on a scale of 1 to 5.")
    for calls in (3, 0):
        assert votesack.record(config | {"judge": judge}, [{"prompt": "Hi"}], tmp_path).accuracy.tolist() == [
            4
        ]
        assert len(server.take()) == calls


@pytest.mark.parametrize("unrated", [completion(None, refusal="No."), completion("I cannot rate this.")])
def test_an_answer_that_the_judge_would_not_rate_never_helps_its_member(server, tmp_path, unrated):
    def respond(heard):
        if heard.model != "judge":
            return completion(
                "vile" if heard.model == "small" and heard.prompt[-1] in "13579" else heard.model
            )
        return unrated if "vile" in str(heard.body) else completion("9" if "small" in heard.prompt else "7")

    server.respond = respond
    config = {"members": server.config("small", "large")["members"], "judge": server.member("judge")}
    pool = votesack.record(config, {"prompt": [f"Task {row}" for row in range(40)]}, tmp_path)
    assert dict(zip(pool.names, pool.accuracy, strict=True)) == {"small": 4.5, "large": 7}
    read = votesack.select(votes=tmp_path / "votes.csv", max_members=1, estimate=False)
    assert read.ensemble.members == ["large"]


@pytest.mark.parametrize(
    ("rubric", "scale"),
    [
        ("Give 0-100 points. Keep the rationale to 2-3 bullets.", (0, 100)),
        ("Reply PASS or FAIL. Give 1-2 short reasons.", None),
        ("It is from the 2019-2020 exam.", None),
        ("Rate it 1 (bad) to 5 (good).", (1, 5)),
    ],
)
def test_only_a_scale_is_taken_for_one(rubric, scale):
    assert _scale_in(rubric) == scale


def test_a_judge_with_a_rubric_sees_the_system_message_and_a_paid_verdict_stands(server, config, tmp_path):
    config |= {"judge": server.member("judge", template="Task: {prompt} Answer: {answer}")}
    votesack.record(config, [{"prompt": "Greet me"}], tmp_path)
    server.take()
    votesack.record(
        config | {"system": "In French."}, [{"prompt": "Greet me"}, {"prompt": "Again"}], tmp_path
    )
    (judged,) = (heard.prompt for heard in server.heard if heard.model == "judge")
    assert ("In French." in judged, "Again" in judged) == (True, True)


def test_a_prompt_that_looks_like_a_conversation_stays_text(server, config, tmp_path):
    pool = votesack.record(config, [{"prompt": (text := json.dumps(HISTORY)), "truth": "Bern"}], tmp_path)
    with votesack.connect(votesack.select(pool, estimate=False).ensemble, config) as served:
        served.decide(text)
    assert [heard.body["messages"] for heard in server.heard] == [[{"role": "user", "content": text}]] * 2


def test_a_chat_that_is_asked_about_loses_no_turn(server, config, tmp_path):
    chat = [{"role": "customer", "content": "Hi"}, {"role": "agent", "content": "Go away"}]
    votesack.record(
        config | {"template": "{prompt} {conversation}"},
        [{"prompt": "Polite?", "conversation": chat}],
        tmp_path,
    )
    assert "Go away" in server.heard[0].prompt
    with pytest.raises(votesack.VotesackError, match="give its column another title"):
        votesack.record(
            config | {"template": "{messages}"},
            [{"messages": [*HISTORY, REFERENCE], "truth": "polite"}],
            tmp_path,
        )
