"""`record`: its tables, its cache, its costs and its cap."""

import csv
import json
import random
import sys

import jsonschema
import numpy as np
import pandas as pd
import pytest

import votesack
from chat import LABELS, Raw, completion, noisy, reviews
from votesack.runtime.judge import score_of

BY_TOKEN = {"input_per_million": 1e6, "output_per_million": 2e6}


def table(path):
    with path.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def function(name, **options):
    return {"kind": "python", "function": f"my_functions:{name}", **options}


def test_the_command_writes_both_tables_and_says_what_it_spent(server, cli, write, tmp_path):
    config = write(json.dumps(server.config("small", "large", **BY_TOKEN)), "models.json")
    jsonschema.validate(json.loads(config.read_text()), votesack.schema("models"))
    data = write('My reviews\n\nPrompt;Truth;Topic\n=1+1;POSITIVE;a\n\n"two\nlines";negative;b\n')
    ran = cli("record", config, data, "--out", tmp_path / "pool")
    assert ran.code == 0
    assert "2 rows, with 4 calls for 42." in ran.out
    first, second = table(tmp_path / "pool/votes.csv")
    assert list(first)[:8] == [
        "id",
        "prompt",
        "truth",
        "Topic",
        "small",
        "small_p_positive",
        "small_p_negative",
        "small_cost",
    ]
    assert [first[title] for title in ("id", "prompt", "truth", "large_cost")] == [
        "1",
        "\u200b=1+1",
        "positive",
        "8.0",
    ]
    assert second["prompt"] == "two\nlines"
    assert [(row["name"], row["cost"]) for row in table(tmp_path / "pool/members.csv")] == [
        ("small", "10.5"),
        ("large", "10.5"),
    ]
    assert cli(*ran.out.split("Next: votesack ")[1].split("\n")[0].split()).code == 0


def test_only_what_is_new_is_paid_for(server, tmp_path):
    def calls(config, data):
        votesack.record(config, data, tmp_path)
        return sorted(heard.model for heard in server.take())

    assert calls(server.config("small"), reviews(5)) == ["small"] * 5
    written = (tmp_path / "votes.csv").read_bytes()
    assert calls(server.config("small"), reviews(5)) == []
    assert (tmp_path / "votes.csv").read_bytes() == written
    assert calls(server.config("large", "small"), reviews(5)) == ["large"] * 5
    assert calls(server.config("large", "small"), reviews(7)) == ["large"] * 2 + ["small"] * 2
    renamed = {"labels": LABELS[::-1], "members": {"new": server.member("small", timeout=9, **BY_TOKEN)}}
    assert calls(renamed, {**reviews(7), "truth": ["positive"] * 7, "topic": list("abcdefg")}) == []
    assert table(tmp_path / "members.csv")[0]["cost"] == "19"
    for change in (
        {"params": {"temperature": 1}},
        {"system": "Be brief."},
        {"base_url": f"{server.url}/other"},
    ):
        assert calls(server.config("small", **change), reviews(2)) == ["small"] * 2
    assert calls(server.config("small") | {"template": "Review: {prompt}"}, reviews(2)) == ["small"] * 2


def test_equal_rows_share_a_call_and_equal_members_do_not(server, tmp_path):
    server.respond = lambda heard: completion(f"sample {heard.attempt}")
    config = {"members": dict.fromkeys("abc", server.member("small"))}
    votesack.record(config, {"prompt": ["?", "!", "!", "!", "?"], "truth": ["sample 1"] * 5}, tmp_path)
    assert len(server.heard) == 6
    for row in table(tmp_path / "votes.csv"):
        assert sorted(row[name] for name in "abc") == ["sample 1", "sample 2", "sample 3"]


def test_replies_without_a_label_are_blank_and_counted(server, tmp_path):
    odd = {
        "Review number 0": completion(None, refusal="No."),
        "Review number 1": completion("Let me see", ending="length"),
        "Review number 2": completion("negative"),
    }
    server.respond = lambda heard: odd.get(heard.prompt) or noisy(heard)
    notes = " ".join(votesack.record(server.config("small"), reviews(4), tmp_path).notes)
    rows = table(tmp_path / "votes.csv")
    assert [(row["small"], row["small_p_negative"]) for row in rows[:3]] == [
        ("", ""),
        ("", ""),
        ("negative", ""),
    ]
    for part in (
        "on 2 of 4 rows, as in 'Let me see'",
        "1 was refused",
        "1 was cut off",
        "no log probabilities for 1",
    ):
        assert part in notes


def test_a_function_gets_the_row_without_its_truth(functions, tmp_path):
    functions("""
        import numpy as np, votesack
        seen = []
        def member(row):
            seen.append((dict(row), row["size"], row.get("truth")))
            row["Size"] = "spoilt"
            return votesack.Answer(np.True_, np.float32(0.5), {True: 0.6, False: 0.2, "maybe": 0.2})
        async def other(row):
            return "maybe" if row["size"] == 3 else 1 / 0
    """)
    data = pd.DataFrame({"Prompt": [7], "Size": [3], "tags": [["a"]], "gap": [np.nan], "truth": [True]})
    config = {"labels": ["true", "false"], "members": {"a": function("member"), "b": function("other")}}
    pool = votesack.record(config, data, tmp_path / "pool")
    assert sys.modules["my_functions"].seen == [
        ({"prompt": "7", "Size": 3, "tags": ["a"], "gap": None}, 3, None)
    ]
    assert pool.accuracy.tolist() == [1, 0]
    (row,) = table(tmp_path / "pool/votes.csv")
    assert (row["a"], row["a_confidence"], row["b"], row["tags"]) == ("true", "0.5", "", '["a"]')
    assert float(row["a_p_true"]) == pytest.approx(0.75)


def test_without_prices_the_cost_is_time_and_members_take_turns(functions, tmp_path):
    functions("""
        import asyncio, time
        busy, most = [], [0]
        def enter():
            busy.append(1)
            most[0] = max(most[0], len(busy))
        def slow(row):
            enter(); time.sleep(0.01); busy.pop()
            return "positive"
        async def awaited(row):
            enter(); await asyncio.sleep(0.01); busy.pop()
            return "negative"
    """)
    config = {"members": {"a": function("slow"), "b": function("awaited")}}
    pool = votesack.record(config, reviews(6), tmp_path / "pool")
    assert (pool.cost >= 0.009).all()
    assert sys.modules["my_functions"].most == [1]
    assert "costs are the measured seconds" in " ".join(pool.notes)
    priced = {"members": {name: own | {"cost_per_second": 100} for name, own in config["members"].items()}}
    assert votesack.record(priced, reviews(6), tmp_path / "pool").cost == pytest.approx(100 * pool.cost)


def test_units_are_never_mixed_and_nothing_is_paid_before_that_is_known(server, functions, tmp_path):
    functions("""
        import votesack
        def timed(row): return "positive"
        def billed(row): return votesack.Answer("positive", cost=0.25)
    """)
    for other in (function("timed"), server.member("large", cost=None)):
        with pytest.raises(votesack.VotesackError, match="two units: 'a' has a price, but 'b' has none"):
            votesack.record({"members": {"a": server.member("small"), "b": other}}, reviews(9), "pool")
    with pytest.raises(votesack.VotesackError, match="two units: 'a' has a price, but 'b' has none"):
        votesack.record({"members": {"a": function("billed"), "b": function("timed")}}, reviews(9), "pool")
    assert not server.heard
    config = {"members": {"a": server.member("small"), "b": function("billed")}}
    assert votesack.record(config, reviews(3), "pool").cost.tolist() == [1, 0.25]


def test_the_cap_is_kept_and_leaves_a_fair_sample_of_complete_rows(server, cli, write, tmp_path):
    rows = sorted(zip(*list(reviews(200).values())[1:], strict=True), key=lambda row: row[1])
    data = write("prompt,truth\n" + "".join(f"{prompt},{truth}\n" for prompt, truth in rows))
    config = write(json.dumps(server.config("small", "large", cost=0.01)), "models.json")
    ran = cli("record", config, data, "--out", tmp_path / "pool", "--max-spend", "1.01")
    assert (ran.code, len(server.take())) == (0, 100)
    assert "stopped at --max-spend" in ran.err
    votes = table(tmp_path / "pool/votes.csv")
    assert len(votes) == 50
    assert all(row["small"] and row["large"] for row in votes)
    assert 15 < sum(row["truth"] == "positive" for row in votes) < 35
    assert votesack.select(tmp_path / "pool/members.csv", 1, votes=tmp_path / "pool/votes.csv").members
    assert votesack.record(config, data, tmp_path / "pool", max_spend=0).examples == 50
    assert not server.heard
    assert votesack.record(config, data, tmp_path / "pool", max_spend=0.1).examples == 55


@pytest.mark.parametrize("seed", range(4))
def test_the_cap_holds_whatever_the_calls_cost_within_their_limits(server, tmp_path, seed):
    """Replies have any length, some are lost after they were billed, and a judge reads the others."""
    rng, bills = random.Random(seed), []

    def respond(heard):
        written = rng.choice([1, 1, 1, 400]) if heard.model != "judge" else 1
        bills.append(len(heard.prompt) + 2 * written)
        reply = completion("7" * written, usage=(len(heard.prompt), written))
        return Raw(200, "{") if rng.random() < 0.2 else reply

    server.respond = respond
    config = server.config("small", "large", params={"max_tokens": 400}, **BY_TOKEN)
    config = {
        "members": config["members"],
        "judge": server.member("judge", params={"max_tokens": 1}, **BY_TOKEN),
    }
    pool = votesack.record(config, reviews(300), tmp_path, max_spend=40_000)
    assert 10_000 < sum(bills) <= 40_000
    assert 5 < pool.examples < 300


def test_a_cap_makes_no_call_that_could_cost_any_amount(server, functions, tmp_path):
    functions("def member(row): return 'positive'")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    pictures = {"messages": [[{"role": "user", "content": [image]}]]}
    for config, data, message in (
        (server.config("small", **BY_TOKEN), reviews(9), "Give it `max_tokens`"),
        (server.config("small", params={"max_tokens": 4}, **BY_TOKEN), pictures, "for images and files"),
        ({"members": {"a": function("member")}}, reviews(9), "'a' has no price"),
    ):
        with pytest.raises(votesack.VotesackError, match=message):
            votesack.record(config, data, tmp_path, max_spend=1e12)
    assert not server.heard


def test_a_server_that_ignores_its_limit_on_tokens_stops_a_capped_run(server, tmp_path):
    server.respond = lambda heard: completion("positive", usage=(10, 500))
    config = server.config("small", params={"max_tokens": 4}, **BY_TOKEN)
    with pytest.raises(votesack.VotesackError, match="it cost 1010, where its price allows for"):
        votesack.record(config, reviews(100), tmp_path, max_spend=20_000)
    assert len(server.heard) == 1


def test_a_cap_that_cannot_be_kept_or_used_is_refused(server, tmp_path):
    for config, cap, message in (
        (server.config("small", cost=None), 5, "max_spend: 'small' has no price"),
        (server.config("small") | {"judge": server.member("judge", cost=None)}, 5, "the judge has no price"),
        (server.config("small"), 0.5, "(?s)no row is complete.*another row could cost 1"),
        (server.config("small"), -1, "should be 0 or more"),
    ):
        with pytest.raises(votesack.VotesackError, match=message):
            votesack.record(config, reviews(3), tmp_path, max_spend=cap)
    assert not server.heard
    server.respond = lambda heard: completion("positive", usage=None)
    with pytest.raises(votesack.VotesackError, match="its replies count none; give it a `cost`"):
        votesack.record(server.config("large", concurrency=1, **BY_TOKEN), reviews(30), tmp_path)
    assert len(server.heard) == 5


def test_a_judge_writes_scores_and_can_be_added_later(server, functions, tmp_path):
    functions("def passes(row, answer): return answer.strip().lower() == row['truth']")
    is_blank = {("small", "Review number 3"), ("small", "Review number 4"), ("large", "Review number 5")}
    server.respond = lambda heard: completion("") if (heard.model, heard.prompt) in is_blank else noisy(heard)
    config = {"members": server.config("small", "large")["members"]}
    votesack.record(config, reviews(20), "pool")
    server.take()
    pool = votesack.record(config | {"judge": function("passes")}, reviews(20), "pool", max_spend=5)
    assert not server.heard
    rows = table(tmp_path / "pool/votes.csv")
    assert "truth" not in rows[0]
    for row in rows:
        assert row["large_score"] == (
            str(float(row["large"].lower() == row["expected_answer"])) if row["large"] else ""
        )
    assert pool.scores.are_marks
    assert [float(row["accuracy"]) for row in table(tmp_path / "pool/members.csv")] == pytest.approx(
        pool.accuracy
    )


def test_a_model_can_judge(server, tmp_path):
    def respond(heard):
        if heard.model != "judge":
            return completion(f"{heard.model} on {heard.prompt}")
        return completion("No idea" if "small on Review number 1" in str(heard.body) else "Score: 8/10")

    server.respond = respond
    config = {"system": "Be brief.", "members": server.config("small", "large")["members"]}
    seen = []
    pool = votesack.record(
        config | {"judge": server.member("judge", cost=10)}, reviews(3), tmp_path, progress=seen.append
    )
    asked = next(
        heard
        for heard in server.heard
        if heard.model == "judge" and "large on Review number 0" in heard.prompt
    )
    assert len(asked.body["messages"]) == 1
    assert f"Reference:\n{reviews(1)['truth'][0]}" in asked.prompt
    assert dict(zip(pool.names, pool.accuracy, strict=True)) == pytest.approx({"small": 16 / 3, "large": 8})
    # The judge was reminded once.
    assert (pool.cost.tolist(), seen[-1].spent) == ([1, 1], 76)
    assert "1 of the judge's replies hold no clear score, such as 'No idea'" in " ".join(pool.notes)


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        (True, 1),
        (-2.5, -2.5),
        (float("inf"), None),
        (None, None),
        ("7", 7),
        ("**7.5**/10", 7.5),
        ("1e-3", 0.001),
        ("-1", -1),
        ("9" * 400, None),
        ("8 out of 10.", 8),
        ("It makes 2 errors in 3 steps. Rating: [[4]]", 4),
        ('{"reason": "2 slips", "score": 6}', 6),
        ("Step 1 is right.\n\n9", 9),
        ("PASS", 1),
        ("Incorrect. It should be 12.", 0),
        ("No errors here", None),
        ("Not correct", None),
        ("Between 6 and 7", None),
        ("Score: 6-7", None),
        ("3\n\nA score of 10 would need sources.", 3),
        ("It does not deserve a score of 10.\n\n6", 6),
        ("No, wait, it is right.\nI give it 9", 9),
        ("I would give it a score of 7.", 7),
        ("Style score: 9\nFact score: 2", None),
    ],
)
def test_a_verdict_gives_a_score_only_where_that_is_clear(verdict, score):
    assert score_of(verdict) == score


def test_without_truths_they_are_inferred_and_columns_can_be_inputs(server, tmp_path):
    data = {"prompt": reviews(40)["prompt"], "topic": ["a", "b"] * 20}
    assert votesack.record(server.config("small"), data, tmp_path).examples == 40
    pool = votesack.record(server.config("small", "medium", "large"), data, tmp_path)
    assert "40 rows have no truth" in " ".join(pool.notes)
    assert votesack.select(pool, mean_budget=2, inputs=["topic"], estimate=False).stand_in


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        ({}, {"text": ["a"]}, "no column 'prompt'"),
        ({}, {"prompt": ["a", " "], "id": [1, 2]}, "row 2, column 'prompt': it is empty"),
        ({}, {"prompt": [[{"role": "user"}]]}, "content should be text"),
        ({}, {"prompt": [["a", "b"]]}, "it should be text"),
        ({}, {"prompt": []}, "no rows"),
        ({}, {"prompt": ["a"], "truth": ["neutral"]}, "'neutral' is none of the `labels`"),
        ({}, {"prompt": ["a"], "image": [object()]}, "column 'image': a value of the type object"),
        ({}, {"prompt": ["a"], "Small": ["b"]}, "'small' clashes with the column 'Small'"),
        ({}, {"prompt": ["a"], "small cost": [1]}, "would be read as a column of the member 'small'"),
        ({}, {"prompt": ["a"], "my topic": [1], "My_Topic": [1]}, "differ only in their spelling"),
        ({"template": "{prompt} {topic}"}, {"prompt": ["a"]}, "no column 'topic'"),
        ({"template": "{prompt} {Truth}"}, reviews(1), "template: a member must not see the truth"),
        ({"template": "{{prompt}}"}, reviews(1), "template: it names no column"),
        ({"template": '{prompt} {"label": 1}'}, reviews(1), "a brace itself as {{"),
        ({"template": "{prompt.__class__}"}, reviews(1), "no column 'prompt.__class__'"),
        (
            {"judge": {"kind": "python", "function": "a:b"}},
            {**reviews(1), "Expected answer": [1]},
            "'truth' is written as 'expected_answer'",
        ),
        ({"template": "{prompt} {labels}"}, reviews(1), "templates need 'prompt', 'labels'"),
        ({"system": "Classify: {prompt}"}, reviews(1), "system: it is sent as it stands"),
        ({"members": {"gpt-4": {"1": {"kind": "openai"}}}}, reviews(1), "with a dot in double quotes"),
        ({"members": {"a": {"kind": "openai", "labels": LABELS}}}, reviews(1), "move them to the top"),
        ({"members": {"a": {"kind": "openai", "max_tokens": 4}}}, reviews(1), "goes in `params`"),
        ({}, ["a prompt"], "a mapping for each row"),
        ({"labels": ["Yes", "yes"]}, reviews(1), "cannot be told apart"),
        ({"lables": LABELS}, reviews(1), "did you mean 'labels'"),
        ({"members": {"a": {"kind": "opena"}}}, reviews(1), "did you mean 'openai'"),
    ],
)
def test_bad_input_is_refused_before_any_call(server, tmp_path, change, data, message):
    with pytest.raises(votesack.VotesackError, match=message):
        votesack.record(server.config("small") | change, data, tmp_path / "pool")
    assert not server.heard
    assert not (tmp_path / "pool").exists()


def test_the_command_does_not_take_the_labels_for_a_flag(server, cli, write, tmp_path):
    config = write(json.dumps(server.config("small")), "models.json")
    ran = cli("record", config, write("prompt,truth\na,neutral\n"), "--out", tmp_path / "pool")
    assert "none of the `labels`" in ran.err


def test_a_list_of_rows_gives_a_pool_whose_columns_are_found_in_any_case(server, tmp_path):
    rows = [
        {"prompt": f"Review {row}", "truth": LABELS[row % 2], "Topic": "ab"[row % 2]} for row in range(40)
    ]
    del rows[0]["Topic"]
    config = server.config("gpt-4.1", "large")
    pool = votesack.record(config, rows, tmp_path, overrides='members."gpt-4.1".cost=0.5')
    assert list(pool.cost) == [0.5, 1]
    assert repr(pool) == "<Pool of 'gpt-4.1', 'large', with 40 examples>"
    ours, read = (
        votesack.select(own, mean_budget=1, inputs=["topic"], estimate=False)
        for own in (
            pool,
            votesack.read_pool(tmp_path / "members.csv", tmp_path / "votes.csv", inputs=["topic"]),
        )
    )
    assert ours.ensemble == read.ensemble


@pytest.mark.parametrize(
    ("reply", "change", "warning"),
    [
        (completion("", ending="length"), {}, "20 were cut off by `max_tokens`"),
        (completion("Positive"), {"labels": None}, "never gave the truth as it is spelt: it said 'Positive'"),
        (completion("Positive"), {"judge": function("vague")}, "20 of the judge's replies hold no clear"),
        (completion("Positive"), {}, None),
    ],
)
def test_calls_of_no_use_are_reported_before_most_are_paid_for(
    server, cli, write, functions, tmp_path, reply, change, warning
):
    functions("def vague(row, answer): return 'Hard to say.'")
    server.respond = lambda heard: reply
    config = write(json.dumps(server.config("small") | change), "models.json")
    pd.DataFrame(reviews(60)).to_csv(tmp_path / "data.csv", index=False)
    ran = cli("record", config, tmp_path / "data.csv", "--out", tmp_path / "pool")
    early = [line for line in ran.err.splitlines() if "After the first 20 rows" in line]
    assert [warning in line for line in early] == ([True] if warning else [])


def test_a_truth_under_another_name_is_pointed_out(server, tmp_path, caplog):
    votesack.record(server.config("small"), {"prompt": ["a"], "topic": ["b"], "gold": ["Positive"]}, tmp_path)
    assert "If 'gold' holds the truth" in caplog.text
    assert "'topic'" not in caplog.text


def test_files_that_are_not_ours_are_left_alone(server, write, tmp_path):
    votes = write("prompt\na\n", "votes.csv")
    with pytest.raises(votesack.VotesackError, match="overwrite its own data"):
        votesack.record(server.config("small"), votes, tmp_path)
    with pytest.raises(votesack.VotesackError, match="did not write it"):
        votesack.record(server.config("small"), reviews(1), tmp_path)
    votes.unlink()
    cache = write("These are my notes, and no database at all.", "calls.sqlite")
    with pytest.raises(votesack.VotesackError, match=r"calls\.sqlite: cannot use the cache"):
        votesack.record(server.config("small"), reviews(1), tmp_path)
    assert cache.read_text().startswith("These are my notes")
    assert not server.heard
