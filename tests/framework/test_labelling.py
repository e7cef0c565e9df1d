"""`label` as a user meets it, and the arithmetic of its promise."""

import csv
import html
import io
import json
import math
import random
import re
import subprocess
import sys
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from chat import LABELS, Raw, completion, noisy, reviews, truth_of
from votesack.data.call import Reply
from votesack.runtime.cache import open_cache
from votesack.selection import imitation
from votesack.selection.labelling import RISK, Asker, CheaperMember, LabellingPlan, catches_allowed

MEMBERS = """
    import os
    import random

    import votesack

    calls = []
    broken = set()

    def truth(row):
        return random.Random(row["prompt"]).choice(["pos", "neg"])

    def heard(name, row):
        calls.append((name, row["prompt"]))
        if log := os.environ.get("CALLS"):
            with open(log, "a") as stream:
                print(name, row["prompt"], file=stream)
            if len(calls) == int(os.environ["DIES_AT"]):
                os._exit(9)
        if (name, row["prompt"]) in broken:
            raise RuntimeError("out of order")

    async def small(row):
        heard("small", row)
        seen = random.Random("small" + row["prompt"]).gauss(1.3 if truth(row) == "pos" else -1.3)
        return votesack.Answer("pos" if seen > 0 else "neg", min(abs(seen) / 4, 1))

    async def coin(row):
        heard("coin", row)
        return random.Random("coin" + row["prompt"]).choice(["pos", "neg"])

    async def large(row):
        heard("large", row)
        return truth(row)
"""


def config(*names, **costs):
    costs = {"small": 0.5, "coin": 2, "large": 10} | costs
    members = {
        name: {"kind": "python", "function": f"my_functions:{name}", "cost": costs[name], "version": 1}
        for name in names
    }
    return {"members": members}


def rows(count):
    return {"id": [f"r{row}" for row in range(count)], "prompt": [f"text {row}" for row in range(count)]}


def said(data):
    return [random.Random(prompt).choice(["pos", "neg"]) for prompt in data["prompt"]]


def agreement(result, data):
    return np.mean(np.array(result.labels) == said(data))


def written(folder):
    with (folder / "labels.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def calls():
    """Those since the last time."""
    made = sys.modules["my_functions"].calls
    taken, made[:] = made.copy(), []
    return taken


def bill(made, prices):
    return sum(prices["members"][name]["cost"] for name, _ in made)


@pytest.fixture
def members(functions):
    functions(MEMBERS)


@pytest.fixture
def cascade(members, tmp_path):
    votesack.record(config("small", "large"), rows(400), tmp_path / "pool")
    calls()
    tables = {"members": tmp_path / "pool/members.csv", "votes": tmp_path / "pool/votes.csv"}
    return votesack.select(**tables, reference="large", mean_budget=3, estimate=False).ensemble


def promised(data, out, *names, promise=0.95, **options):
    return votesack.label(
        config(*names or ("small", "large")), data, out, reference="large", promise=promise, **options
    )


def test_an_ensemble_gives_the_labels_that_it_serves_and_pays_only_for_those_calls(cascade, tmp_path):
    models, data = config("small", "large"), rows(300)
    result = votesack.label(models, data, tmp_path / "out", cascade)
    made, lines = calls(), written(tmp_path / "out")
    with votesack.connect(cascade, models) as served:
        decisions = [
            served.decide({"id": own, "prompt": prompt}) for own, prompt in zip(*data.values(), strict=True)
        ]

    assert result.labels == [decision.label for decision in decisions] == [line["label"] for line in lines]
    assert [line["id"] for line in lines] == data["id"]
    assert [float(line["cost"]) for line in lines] == [decision.cost for decision in decisions]
    assert [line["member"] or None for line in lines] == [decision.member for decision in decisions]
    assert result.cost == bill(made, models) < 0.5 * 10 * 300
    assert (result.promise, result.is_complete) == (None, True)


def test_it_shares_the_cache_of_a_recording(cascade, tmp_path):
    result = votesack.label(config("small", "large"), rows(400), tmp_path / "pool", cascade)
    assert (calls(), result.progress.spent) == ([], 0)
    assert result.cost > 400 * 0.5


def test_a_shared_call_is_billed_to_the_first_of_its_rows(cascade, tmp_path):
    result = votesack.label(
        config("small", "large"), {"prompt": ["a", "b", "a", "a"]}, tmp_path / "out", cascade
    )
    costs = [float(line["cost"]) for line in written(tmp_path / "out")]
    assert (costs[2:], result.cost) == ([0, 0], bill(calls(), config("small", "large")))
    assert result.labels[0] == result.labels[2] == result.labels[3] is not None


def test_a_row_without_a_label_says_why(cascade, tmp_path):
    data = rows(30)
    data["prompt"][3] = " "
    sys.modules["my_functions"].broken |= {("small", "text 5"), ("large", "text 5"), ("small", "text 6")}
    result = votesack.label(config("small", "large"), data, tmp_path / "out", cascade)
    lines = written(tmp_path / "out")

    assert [row for row, label in enumerate(result.labels) if label is None] == [3, 5]
    assert lines[3]["problem"] == "Its prompt was not sent: it is empty."
    assert "The call to 'large' failed: RuntimeError: out of order" in lines[5]["problem"]
    assert (lines[6]["member"], lines[6]["problem"][:26]) == ("large", "The call to 'small' failed")
    assert str(result).startswith("Labelled 28 of 30 rows")


def test_a_cap_leaves_the_other_rows_for_the_next_run(cascade, tmp_path):
    models, data = config("small", "large"), rows(300)
    capped = votesack.label(models, data, tmp_path / "out", cascade, max_spend=200)
    first, lines = calls(), written(tmp_path / "out")
    assert 150 < bill(first, models) <= 200
    assert not capped.is_complete
    assert {line["problem"] for line in lines if not line["label"]} == {"The run ended before this row."}

    whole = votesack.label(models, data, tmp_path / "out", cascade)
    assert None not in whole.labels
    assert whole.cost == bill(first + calls(), models)


def test_a_promise_is_kept_for_less_and_leaves_a_pool_and_an_ensemble(members, tmp_path):
    data, seen = rows(3000), []
    result = promised(data, out := tmp_path / "out", progress=seen.append)
    made = calls()

    assert 0.95 <= agreement(result, data) < 0.99
    assert result.cost == bill(made, config("small", "large")) < 0.5 * result.reference_cost
    assert result.cost == pytest.approx(sum(float(line["cost"]) for line in written(out)))
    assert (result.promise, result.reference_cost, len(set(made))) == (0.95, 30_000, len(made))
    assert str(result).endswith(
        "about 30,000. At least 95% of the labels are what 'large' would have said, with 90% confidence."
    )
    assert (seen[-1].rows_done, seen[-1].forecast) == (3000, result.cost)
    asked = {prompt for name, prompt in made if name == "large"}
    assert all(
        line["member"] == "large"
        for line, prompt in zip(written(out), data["prompt"], strict=True)
        if prompt in asked
    )

    assert votesack.read_pool(out / "members.csv", out / "votes.csv", reference="large").names == (
        "small",
        "large",
    )
    later = {"prompt": [f"later {row}" for row in range(1000)]}
    again = votesack.label(config("small", "large"), later, tmp_path / "later", out / "ensemble.json")
    assert agreement(again, later) > 0.94
    assert again.cost < 0.6 * 10_000


def test_the_order_of_the_file_changes_no_label(members, tmp_path):
    data = rows(600)
    order = np.argsort(said(data), kind="stable")
    by_class = {title: [cells[row] for row in order] for title, cells in data.items()}
    labels = promised(data, tmp_path / "a", promise=0.9).labels
    assert promised(by_class, tmp_path / "b", promise=0.9).labels == [labels[row] for row in order]
    assert promised(data, tmp_path / "c", promise=0.9, seed=1).labels != labels


def test_copies_get_one_label_and_count_in_the_promise(members, tmp_path):
    copies = np.random.default_rng(0).zipf(2, 1500).clip(max=300)
    data = {"prompt": [f"text {row}" for row in np.repeat(range(1500), copies)]}
    result = promised(data, tmp_path / "out")
    assert len(set(zip(data["prompt"], result.labels, strict=True))) == 1500
    assert agreement(result, data) >= 0.95
    assert result.cost == bill(calls(), config("small", "large")) < result.reference_cost == 15_000


@pytest.mark.parametrize(
    ("count", "promise", "names", "cause"),
    [
        (30, 0.9, ("small", "large"), "too small"),
        (1000, 1, ("small", "large"), "too small"),
        (1000, 0.9, ("coin", "large"), "no cheaper member was of use"),
        (100, 0.9, ("large",), "no other member is clearly cheaper"),
    ],
)
def test_where_nothing_can_be_saved_the_reference_is_used(members, tmp_path, count, promise, names, cause):
    result = promised(data := rows(count), tmp_path / "out", *names, promise=promise)
    assert result.labels == said(data)
    assert result.cost <= 1.02 * 10 * count
    assert cause in result.notes[-1]
    assert str(result).endswith("All the labels are from 'large'.")
    assert votesack.load(tmp_path / "out/ensemble.json").members == ["large"]


def test_members_that_cannot_help_are_dropped(members, tmp_path):
    promised(rows(1000), tmp_path / "a", "small", "coin", "large")
    assert 0 < Counter(name for name, _ in calls())["coin"] <= 70
    votesack.label(
        config("small", "coin", "large", coin=9), rows(1000), tmp_path / "b", reference="large", promise=0.9
    )
    assert "coin" not in dict(calls())


def test_a_member_that_turns_out_expensive_is_asked_once_and_spoils_nothing(functions, tmp_path):
    functions(
        MEMBERS
        + """
    async def costly(row):
        heard("costly", row)
        return votesack.Answer(truth(row), cost=300)
    """
    )
    models = config("small", "costly", "large", costly=None)
    result = votesack.label(models, rows(1000), tmp_path / "out", reference="large", promise=0.9)
    assert Counter(name for name, _ in calls())["costly"] == 1
    assert result.cost < 0.5 * 10_000


def test_a_cap_claims_no_promise_and_the_next_run_gives_the_same_labels(members, tmp_path):
    data = rows(1500)
    whole = promised(data, tmp_path / "whole")
    all_calls, made = calls(), []
    # Each run goes on from the last. They end before the pilot, in it, and in two later stages.
    for cap in (0, 100, 1400, 2500):
        capped = promised(data, tmp_path / "out", max_spend=cap)
        made += (own := calls())
        assert (capped.promise, capped.is_complete, len(capped.labels)) == (None, False, 1500)
        assert "No promise is made" in str(capped)
        assert bill(own, config("small", "large")) <= cap
    resumed = promised(data, tmp_path / "out")
    assert (resumed.labels, resumed.cost, resumed.promise) == (whole.labels, whole.cost, 0.95)
    assert sorted(made + calls()) == sorted(all_calls)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 0.3, 0.7, 0.99])
def test_a_kill_repeats_only_the_call_in_flight(members, tmp_path, monkeypatch, share):
    whole = promised(data := rows(1500), tmp_path / "whole")
    count = len(calls())
    (tmp_path / "models.json").write_text(json.dumps(config("small", "large")))
    (tmp_path / "data.csv").write_text("\n".join(map(",".join, [data, *zip(*data.values(), strict=True)])))
    monkeypatch.setenv("CALLS", "calls.txt")
    command = [sys.executable, "-m", "votesack", "label", "models.json", "data.csv", "--out", "out"]
    for dies_at, code in ((int(share * count), 9), (0, 0)):
        monkeypatch.setenv("DIES_AT", str(dies_at))
        assert (
            subprocess.run(
                [*command, "--reference", "large", "--promise", "95%"], capture_output=True
            ).returncode
            == code
        )
    assert [line["label"] for line in written(tmp_path / "out")] == whole.labels
    assert len((tmp_path / "calls.txt").read_text().splitlines()) == count + 1


def test_failures_that_the_plan_built_on_do_not_change_the_next_runs_plan(members, tmp_path):
    promised(rows(30), tmp_path / "import")
    broken = sys.modules["my_functions"].broken
    broken |= {(name, f"text {row}") for row in range(0, 1500, 25) for name in ("small", "large")}
    first = promised(rows(1500), tmp_path / "out")
    assert first.labels.count(None) == 60
    broken.clear()
    calls()

    second = promised(rows(1500), tmp_path / "out")
    assert sorted(calls()) == sorted(("large", f"text {row}") for row in range(0, 1500, 25))
    assert None not in second.labels
    assert all(old in (None, new) for old, new in zip(first.labels, second.labels, strict=True))


def test_no_promise_is_made_while_the_reference_owes_answers(server, tmp_path):
    server.respond = lambda heard: Raw(429) if heard.prompt == "Review number 7" else noisy(heard)
    models = server.config("large", retries=0)
    result = votesack.label(models, reviews(40), tmp_path, reference="large", promise=0.9)
    assert (result.promise, result.labels.count(None)) == (None, 1)
    server.respond = noisy
    assert votesack.label(models, reviews(40), tmp_path, reference="large", promise=0.9).promise == 0.9


def test_a_reference_that_gives_no_label_ends_the_run_in_the_pilot(server, tmp_path):
    server.respond = lambda heard: completion("Hard to say")
    with pytest.raises(votesack.VotesackError, match=r"no label in the pilot.*'Hard to say'"):
        votesack.label(server.config("large"), reviews(500), tmp_path, reference="large", promise=0.9)
    assert len(server.heard) < 50


@pytest.mark.parametrize(
    ("match", "ours", "theirs"),
    [
        ("number", "So the answer is {:,}.", "Answer: {}"),
        ("json", '```json\\n{{"b": 1, "a": {}}}\\n```', '{{"a":{},"b":1}}'),
        (None, '{{"b": 1, "a": {}}}', '{{"a":{},"b":1}}'),
        ("loose", "ANSWER {}.", "answer {}"),
    ],
)
def test_answers_are_compared_by_their_format(functions, tmp_path, match, ours, theirs):
    functions(f"""
        import votesack

        async def small(row):
            number = int(row["prompt"].split()[1])
            is_hard = number % 5 == 0
            return votesack.Answer('{ours}'.format(1000 * number + is_hard), 0.2 if is_hard else 0.9)

        async def large(row):
            return '{theirs}'.format(1000 * int(row["prompt"].split()[1]))
    """)
    models = config("small", "large") | {"match": match}
    result = votesack.label(models, rows(1000), tmp_path / "out", reference="large", promise=0.95)
    assert result.cost < 0.55 * 10_000
    assert f'in the format "{match or "json"}"' in str(result)
    assert (
        sum(f"{1000 * row + 1}" in label.replace(",", "") for row, label in enumerate(result.labels) if row)
        <= 50
    )


def test_a_member_with_samples_takes_part(functions, tmp_path):
    functions(
        MEMBERS
        + """
    async def sampled(row):
        heard("sampled", row)
        return truth(row) if random.random() < 0.85 else random.choice("abcdefgh")
    """
    )
    models = config("sampled", "large", sampled=0.2)
    models["members"]["sampled"]["samples"] = 3
    models["members"]["large"]["samples"] = 2
    result = votesack.label(models, data := rows(1500), tmp_path / "out", reference="large", promise=0.9)
    assert result.cost == pytest.approx(bill(calls(), models))
    assert result.cost < 0.5 * 15_000
    assert agreement(result, data) > 0.87


def test_samples_that_came_in_one_call_cost_what_that_call_did(server, tmp_path):
    def respond(heard):
        reply = noisy(heard)
        return reply | {"choices": reply["choices"] * heard.body.get("n", 1)}

    server.respond = respond
    models = server.config("large", input_per_million=1e4, output_per_million=1e4)
    models["members"]["small"] = server.member(
        "small", input_per_million=100, output_per_million=100, samples=3
    )
    result = votesack.label(models, reviews(200), tmp_path, reference="large", promise=0.8)
    assert any(heard.body.get("n") == 3 for heard in server.heard)
    assert result.cost == pytest.approx(result.progress.spent)


def test_the_promise_is_about_the_labels_where_the_reference_leaves_rows_blank(functions, tmp_path):
    functions(
        MEMBERS
        + """
    def blanking(member):
        async def answer(row):
            return None if row["prompt"].startswith("junk") else await member(row)
        return answer

    small, large = blanking(small), blanking(large)
    """
    )
    for seed, junk in enumerate([[f"junk {row}" for row in range(3000)], ["junk"] * 3000]):
        data = rows(1500)
        result = promised({"prompt": data["prompt"] + junk}, tmp_path / str(seed), promise=0.97)
        assert set(result.labels[1500:]) == {None}
        assert 0.97 <= np.mean(np.array(result.labels[:1500]) == said(data)) <= 1


def test_a_failure_on_the_first_row_drops_no_member(server, tmp_path):
    def respond(heard):
        first = (
            next(own.prompt for own in server.heard if own.model == "small")
            if heard.model == "small"
            else None
        )
        # Without noise, since the server's port decides which rows the pilot gets.
        return Raw(503) if heard.prompt == first else completion(truth_of(heard.prompt))

    server.respond = respond
    models = server.config("small", retries=0)
    models["members"]["large"] = server.member("large", cost=100)
    assert votesack.label(models, reviews(300), tmp_path, reference="large", promise=0.8).cost < 0.7 * 30_000


def test_a_dropped_member_that_was_down_holds_no_later_row_up(functions, tmp_path):
    functions("""
        import asyncio

        at_once = [0]

        async def small(row):
            raise RuntimeError

        async def large(row):
            at_once.append(at_once[-1] + 1)
            await asyncio.sleep(0.001)
            at_once.append(at_once[-1] - 1)
            return "pos"
    """)
    votesack.label(config("small", "large", small=6), rows(320), tmp_path / "out", None, "large", 0.9)
    assert max(sys.modules["my_functions"].at_once) == 8


def test_an_outage_of_the_reference_in_the_pilot_is_tried_again(server, tmp_path):
    server.respond = lambda heard: Raw(503)
    label = partial(
        votesack.label, server.config("large", retries=0), reviews(5), tmp_path, None, "large", 0.9
    )
    with pytest.raises(votesack.VotesackError, match="answered 503"):
        label()
    server.respond = noisy
    assert None not in label().labels


def test_a_label_has_one_spelling_and_no_truth_is_read(functions, tmp_path):
    functions(
        MEMBERS
        + """
    async def large(row):
        return random.choice(["{}", "{}."]).format(truth(row).title())
    """
    )
    models, data = config("small", "large") | {"match": "loose"}, rows(600) | {"truth": ["unsure"] * 600}
    assert set(votesack.label(models, data, tmp_path / "a", None, "large", 0.9).labels) == {"pos", "neg"}
    models["labels"] = ["Pos", "Neg"]
    assert set(votesack.label(models, data, tmp_path / "b", None, "large", 0.9).labels) == {"Pos", "Neg"}


def test_a_run_that_ends_early_loses_no_finished_labels(members, tmp_path):
    promised(rows(600), out := tmp_path / "out", promise=0.9)
    finished = (out / "labels.csv").read_bytes()
    for _ in range(2):
        assert None in promised(rows(600), out, promise=1, max_spend=0).labels
        assert (out / "labels-earlier.csv").read_bytes() == finished


def test_an_empty_row_keeps_its_number_in_a_file_without_ids(members, write, tmp_path):
    promised(write('prompt\na\n""\nb\n'), tmp_path / "a")
    assert [line["id"] for line in written(tmp_path / "a") if line["label"]] == ["1", "3"]
    assert len(promised(write("id,prompt\n7,a\n,\n9,b\n"), tmp_path / "b").labels) == 2


def test_rows_that_cannot_be_sent_keep_their_places(members, tmp_path):
    assert [bool(label) for label in promised({"prompt": [None, "a", "", "b"]}, tmp_path / "a").labels] == [
        0,
        1,
        0,
        1,
    ]
    chats = [{"messages": [{"role": role, "content": "Hi"}]} for role in ("system", "user")]
    assert [bool(label) for label in promised(chats, tmp_path / "b").labels] == [0, 1]


def test_a_rare_label_that_the_cheap_member_misses_is_named(functions, tmp_path):
    functions("""
        async def small(row):
            return "ham"

        async def large(row):
            return "spam" if int(row["prompt"].split()[1]) % 25 == 0 else "ham"
    """)
    result = promised(rows(6000), tmp_path / "out", promise=0.9)
    assert result.labels.count("spam") < 100
    assert "which the reference calls 'spam' have another label" in result.notes[-1]


def test_a_dry_run_calls_nobody_and_bounds_the_pilot(members, cascade, tmp_path):
    result = promised(rows(3000), tmp_path / "out", dry_run=True)
    assert str(result) == (
        "The pilot asks 'large', 'small' about at most 146 of the 3,000 distinct rows, and costs up to about "
        "1,533. 'large' alone would cost about 30,000. Nobody was called."
    )
    by_ensemble = votesack.label(config("small", "large"), rows(100), tmp_path / "out", cascade, dry_run=True)
    assert f"about {100 * cascade.expected.mean_cost:.4g}." in str(by_ensemble)
    assert (calls(), (tmp_path / "out").exists()) == ([], False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give either"),
        ({"reference": "large"}, "give either"),
        ({"promise": 0.9, "ensemble": "a.json"}, "give either"),
        ({"reference": "larg", "promise": 0.9}, "reference: unknown member 'larg'; did you mean 'large'"),
        ({"reference": "large", "promise": 95}, "promise: "),
        ({"reference": "large", "promise": 0.9, "max_spend": -1}, "max_spend: "),
        ({"reference": "large", "promise": 0.9, "report": "page.txt"}, "must end in .html"),
        ({"reference": "large", "promise": 0.9, "report": "page.html", "dry_run": True}, "report: "),
    ],
)
def test_options_that_make_no_sense_are_refused(members, tmp_path, options, message):
    with pytest.raises(votesack.VotesackError, match=message):
        votesack.label(config("small", "large"), rows(5), tmp_path / "out", **options)


def test_nothing_of_the_users_is_overwritten(cascade, tmp_path):
    cascade.save(tmp_path / "pool/ensemble.json")
    before = {name: (tmp_path / "pool" / name).read_bytes() for name in ("votes.csv", "ensemble.json")}
    for _ in range(2):
        assert "were not written" in promised(rows(400), tmp_path / "pool", promise=0.9).notes[0]
    assert before == {name: (tmp_path / "pool" / name).read_bytes() for name in before}
    (tmp_path / "labels.csv").write_text("id,label\n1,mine\n")
    with pytest.raises(votesack.VotesackError, match="is not a table of labels"):
        promised(rows(50), tmp_path)
    assert calls() == []


def test_the_command_ends_with_its_statement(members, cli, write, tmp_path):
    models = write(json.dumps(config("small", "large")), "models.json")
    data = write("Prompt\n" + "\n".join(["=1+1", *rows(999)["prompt"]]))
    ran = cli("label", models, data, "--out", tmp_path / "out", "--reference", "large", "--promise", "90%")
    assert ran.code == 0
    assert " ".join(ran.out.split()).endswith("are what 'large' would have said, with 90% confidence.")
    assert [line["id"] for line in written(tmp_path / "out")] == list(map(str, range(1, 1001)))


def with_page(label, *arguments, **options):
    result = label(*arguments, report=(page := io.StringIO()), **options)
    text = re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", page.getvalue())
    return result, " ".join(html.unescape(text).split())


def test_the_page_of_a_promise_has_its_bill_and_its_risk(members, tmp_path, monkeypatch):
    plotted = []
    monkeypatch.setattr(sys.modules[votesack.label.__module__], "curve_of_imitations", plotted.append)
    _, page = with_page(promised, rows(1000), tmp_path / "out", promise=0.9, max_spend=300)
    assert ("No promise is made" in page, "less than" in page, "Saved" in page) == (True, False, False)
    result, page = with_page(promised, rows(1000), tmp_path / "out", promise=0.9)
    assert f"large alone 10,000 This labelling {result.cost:,.0f} Saved" in page
    assert "At most 100 in 1,000 labels differ from what large would have said, with 90% confidence." in page
    assert f"large {result.members['large']} {result.members['large'] / 1000:.1%}" in page
    assert plotted[-1].reading.reference == "large"
    assert "All the labels are from large" in with_page(promised, rows(20), tmp_path / "few")[1]


def test_the_page_of_an_ensemble_prices_its_rival_as_the_config_does(cascade, tmp_path):
    models, data = config("small", "large", large=40), {"prompt": rows(100)["prompt"] * 2}
    result, page = with_page(votesack.label, models, data, tmp_path / "out", cascade)
    assert f"large alone 20,000 This labelling {5 * result.cost:,.0f} Saved" in page
    assert "The risk is not known" in page

    expected = cascade.expected.model_copy(update={"estimate": [0.9, 0.85, 0.95]})
    easy = {
        "prompt": [
            row
            for row, line in zip(data["prompt"], written(tmp_path / "out"), strict=True)
            if line["cost"] == "0.5"
        ]
    }
    _, page = with_page(votesack.label, models, easy, tmp_path / "out", cascade.replaced(expected=expected))
    assert "large alone 40,000 This labelling 500 Saved" in page
    assert "estimated at 90.00%. With 95% confidence, the true figure is between 85.00% and 95.00%." in page


@given(st.integers(0, 400), st.floats(0.005, 0.5))
def test_the_catches_are_the_most_that_keep_the_risk(differences, rate):
    def risk(catches):
        tosses = differences + catches
        return sum(
            math.comb(tosses, heads) * rate**heads * (1 - rate) ** (tosses - heads)
            for heads in range(catches)
        )

    catches = catches_allowed(differences, rate)
    assert risk(catches) <= RISK + 1e-9 < risk(catches + 1) + 2e-9


@cache
def flawless_pilot(rows, cost):
    votes = dict.fromkeys(["small", "large"], list("ab" * rows)[:rows])
    return votesack.read_pool({"name": list(votes), "cost": [cost, 1]}, votes, reference="large")


class Misleading(Asker):
    """A cheap member that is flawless in the pilot, and then wrong on some rows, and sure of it."""

    def __init__(self, wrong, cost):
        self.wrong, self.cost = wrong, cost
        self.asked, self.cheap_calls = np.zeros(len(wrong), dtype=bool), 0

    def survey(self, rows, members):
        self.asked[:rows], self.wrong[:rows], self.cheap_calls = True, False, rows
        return flawless_pilot(rows, self.cost)

    def propose(self, ensemble, rows):
        self.cheap_calls += len(rows)
        return np.full(len(rows), 0.001)

    def test(self, rows):
        self.asked[rows] = True
        return self.wrong[rows]

    def paid(self):
        return np.where(self.asked, 1, np.nan), self.cheap_calls * self.cost


@pytest.mark.parametrize(
    ("cost", "share_wrong"), [(0.01, 0.15), pytest.param(0.3, 0.15, marks=pytest.mark.slow), (0.3, 1)]
)
def test_a_misleading_pilot_neither_breaks_the_promise_often_nor_costs_much(cost, share_wrong, monkeypatch):
    # Every seed has the same pilot, so its cascades are learned only once.
    learn = cache(imitation.cascades)
    monkeypatch.setattr(imitation, "cascades", lambda pool, name, members: learn(pool, name, tuple(members)))
    broken = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        asker = Misleading(rng.random(2000) < share_wrong, cost)
        plan = LabellingPlan("large", {"small": CheaperMember(cost, 1)}, np.ones(2000, dtype=int), 0.95, rng)
        plan.run(asker)
        broken += (asker.wrong & plan.test.is_kept).sum() > 100
        assert not (asker.asked & plan.test.is_kept).any()
        assert asker.cheap_calls * cost + (~plan.test.is_kept).sum() <= 1.025 * 2000
    assert broken <= 12


def test_a_journal_that_a_kill_cut_short_keeps_its_whole_lines(tmp_path):
    with open_cache(tmp_path) as cache:
        cache.put("first", Reply("half a pair: \ud83d\n"))
        cache.put("second", Reply("lost"))
        journal = (tmp_path / "calls.journal").read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["calls.sqlite"]
    (tmp_path / "calls.sqlite").unlink()
    (tmp_path / "calls.journal").write_bytes(journal[:-3])
    for _ in range(2):
        with open_cache(tmp_path) as cache:
            assert (cache.get("first").content, cache.get("second")) == ("half a pair: \ud83d\n", None)


def logged(count, **response):
    return [
        {
            "request": {"messages": [{"role": "user", "content": prompt}]},
            "response": completion(f"It is {truth_of(prompt)}.", **response) | {"model": "large-2026"},
        }
        for prompt in reviews(count)["prompt"]
    ]


def test_logged_responses_are_a_members_answers_and_are_not_paid_for(server, tmp_path):
    data = logged(30, usage=(100, 10))
    data[4]["response"] = {"error": {"message": "overloaded"}}
    models = server.config("small", "large", input_per_million=1e6, output_per_million=1e6)
    pool = votesack.record(models, data, tmp_path, answered_by="large")

    assert [heard.prompt for heard in server.heard if heard.model == "large"] == ["Review number 4"]
    assert (pool.reading.reference, pool.accuracy[1], np.median(pool.call_costs(1))) == ("large", 1, 110)
    with (tmp_path / "votes.csv").open() as stream:
        lines = list(csv.DictReader(stream))
    assert "truth" not in lines[0]
    assert [line["large"] for line in lines[5:]] == reviews(30)["truth"][5:]


@pytest.mark.parametrize("shape", ["last turn", "column"])
def test_a_function_can_have_given_the_answers_and_no_member_sees_them(functions, tmp_path, shape):
    functions("""
        def small(row):
            return "seen" if "secret" in str(row) else "unseen"

        def large(row):
            raise AssertionError
    """)
    turns = [{"role": "user", "content": "Say it"}, {"role": "assistant", "content": "secret"}]
    row = {"messages": turns} if shape == "last turn" else {"prompt": "Say it", "Response": "secret"}
    pool = votesack.record(
        config("small", "large"), [row | {"truth": "unseen"}], tmp_path / "out", answered_by="large"
    )
    assert [pool.votes.labels[codes[0]] for codes in pool.votes.codes] == ["unseen", "secret"]
    assert (pool.reading.reference, pool.accuracy.tolist()) == (None, [1, 0])


@pytest.mark.parametrize(
    "reply",
    [
        '{"body": {"x":1}}',
        "[]",
        "{}",
        '{"error": null, "v": 2}',
        "0",
        '{"choices": ["a"]}',
        '{"choices": [null]}',
    ],
)
def test_a_logged_answer_in_json_is_taken_as_it_is(server, tmp_path, reply):
    failures = ['{"status_code": 500, "body": "Trouble"}', json.dumps(completion(None, ending="error"))]
    data = {"prompt": ["a", "b", "c"], "response": [reply, *failures]}
    votesack.record({"members": {"large": server.member("large")}}, data, tmp_path, answered_by="large")
    assert sorted(heard.prompt for heard in server.heard) == ["b", "c"]
    with (tmp_path / "votes.csv").open() as stream:
        assert next(csv.DictReader(stream))["large"] == reply


def test_answered_by_needs_a_member_and_responses(server, tmp_path):
    with pytest.raises(votesack.VotesackError, match="answered_by: unknown member"):
        votesack.record(server.config("large"), logged(3), tmp_path, answered_by="lage")
    with pytest.raises(votesack.VotesackError, match="answered_by: no row of"):
        votesack.record(server.config("large"), reviews(3), tmp_path, answered_by="large")
    assert not server.heard


def test_evaluate_gives_the_agreement_with_a_member_outside_the_ensemble(cli, write, tmp_path):
    votes = {"truth": LABELS * 20, "a": LABELS * 20}
    ensemble = votesack.select(votes=votes, estimate=False).ensemble
    ensemble.save(tmp_path / "a.json")
    table = write(
        "truth,a,judge\n" + "positive,positive,positive\n" * 30 + "negative,negative,positive\n" * 10
    )
    found = ensemble.evaluate(table, reference="judge")
    assert (found.accuracy, found.reference, ensemble.evaluate(table).accuracy) == (0.75, "judge", 1)
    assert not any(drift.figure == "accuracy" for drift in found.drift)
    ran = cli("evaluate", tmp_path / "a.json", table, "--reference", "judge", "--fail-under", "0.8")
    assert (ran.code, "Agreement  75.00%" in ran.out, "Accuracy" in ran.out) == (1, True, False)


def test_evaluate_refuses_a_reference_that_answered_only_where_it_was_served(cascade, tmp_path):
    with votesack.connect(cascade, config("small", "large"), log=tmp_path / "log.jsonl") as served:
        for prompt in rows(60)["prompt"]:
            served.decide(prompt)
    with pytest.raises(votesack.VotesackError, match="as in a log"):
        cascade.evaluate(tmp_path / "log.jsonl", reference="large")
    assert 0.9 < cascade.evaluate(tmp_path / "pool/votes.csv", reference="large").accuracy < 1


def test_the_page_quotes_no_error(members, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules[votesack.label.__module__], "curve_of_imitations", lambda _: None)
    promised(rows(5), tmp_path / "first")
    sys.modules["my_functions"].broken.add(("large", "text 7"))
    result, page = with_page(promised, rows(20), tmp_path / "out")
    assert "out of order" in " ".join(result.notes)
    assert "out of order" not in page
    assert "for the engineer" in page


def test_the_page_does_not_price_the_file_by_its_longest_rows(write, tmp_path, monkeypatch):
    functions = """
import votesack
def large(row):
    return votesack.Answer(row["prompt"][-1], cost=len(row["prompt"]))
def small(row):
    is_long = len(row["prompt"]) > 50
    return votesack.Answer("0" if is_long else row["prompt"][-1], 0.1 if is_long else 0.9, cost=0.01)
"""
    monkeypatch.syspath_prepend(write(functions, "by_length.py").parent)
    models = {
        "members": {name: {"kind": "python", "function": f"by_length:{name}"} for name in ("small", "large")}
    }
    prompts = [f"{row:04}{row % 2}".rjust(10 if row % 5 else 110, "x") for row in range(300)]
    pool = votesack.record(
        models, {"prompt": prompts, "truth": [own[-1] for own in prompts]}, tmp_path / "pool"
    )
    ensemble = votesack.select(pool, mean_budget=25, estimate=False).ensemble
    _, page = with_page(votesack.label, models, {"prompt": prompts}, tmp_path / "out", ensemble)
    assert "large alone 30,000" in page
