"""What the gateway's metrics say, and what its log holds and withholds."""

import json
import random

import numpy as np
import openai
import pytest

import votesack
from chat import Raw, completion, noisy, reviews
from gateways import PRICES, classifier, priced, router, topics
from votesack.data.limits import Limit
from votesack.data.text import checksum_of, digest_of, loose_form
from votesack.runtime.overspending import Overspending


def lines_in(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_the_metrics_count_what_the_log_shows(server, serve, tmp_path):
    log = tmp_path / "log.jsonl"
    gateway = serve(*classifier(server, tmp_path, budget=0.5, promise=0.7, include=list(PRICES)), log=log)
    assert gateway.metrics()["failures_total small"] == 0
    odd = {"3": Raw(500), "4": completion("Positive")}
    server.respond = lambda heard: (heard.model == "large" and odd.get(heard.prompt[-1])) or noisy(heard)
    for prompt in reviews(30)["prompt"]:
        gateway.ask(prompt)
    with pytest.raises(openai.BadRequestError):
        gateway.ask("A review", n=2)
    metrics, lines = gateway.metrics(31), lines_in(log)
    decisions = [line["decision"] for line in lines]
    for name in PRICES:
        calls = sum(name in own["asked"] for own in decisions)
        assert metrics[f"calls_total {name}"] == metrics[f"call_seconds_count {name}"] == calls
        assert metrics[f"spend_total {name}"] == pytest.approx(
            sum(own.get(f"{name}_cost", 0) for own in lines)
        )
        assert metrics[f"served_total {name}"] == sum(own["member"] == name for own in decisions)
    assert metrics["failures_total large"] == sum(bool(own["failed"]) for own in decisions) > 0
    assert metrics["problems_total large"] == sum(len(own["problems"]) for own in decisions) > 0
    assert metrics["deferrals_total"] == sum(own["deferred"] for own in decisions) > 0
    assert metrics["mean_cost"] == pytest.approx(np.mean([own["cost"] for own in decisions]))
    assert (metrics["budget"], metrics["over_budget"]) == (0.5, 0)
    assert (metrics["requests_total 200"], metrics["requests_total 400"]) == (30, 1)
    assert {line["large_cost"] for line in lines if line["decision"]["failed"]} == {0}


def test_it_warns_once_when_the_cost_is_over_the_budget(server, serve, tmp_path, caplog):
    ensemble, config = classifier(server, tmp_path, mean_budget=1e-4)
    ensemble.save(tmp_path / "ensemble.json")
    costlier = [f"members.{name}.input_per_million={10 * price}" for name, price in PRICES.items()]
    for options, budget, is_over in (
        ({}, 1e-4, False),
        ({"overrides": costlier, "mean_budget": 1}, 1, False),
        ({"overrides": costlier}, 1e-4, True),
    ):
        gateway = serve(tmp_path / "ensemble.json", config, **options)
        for prompt in reviews(60)["prompt"]:
            gateway.ask(prompt)
        metrics = gateway.metrics(60)
        assert (metrics["budget"], metrics["over_budget"]) == (budget, is_over)
        assert caplog.text.count("over the budget of 0.0001 beyond noise") == is_over


@pytest.mark.parametrize("share_costly", [0.02, 0.3, 0.98])
def test_costs_at_the_budget_raise_no_alarm_but_a_rise_does_until_it_ends(share_costly):
    rng, budget = random.Random(0), 1 + 19 * share_costly
    spread = 19 * (share_costly * (1 - share_costly)) ** 0.5

    def alarms(watch, count, factor=1):
        return [
            watch.add(factor * (20 if rng.random() < share_costly else 1)) or watch.is_over
            for _ in range(count)
        ]

    assert not any(any(alarms(Overspending(budget, spread), 500)) for _ in range(100))
    watch = Overspending(budget, spread)
    assert not any(alarms(watch, 50_000))
    assert alarms(watch, 2_000, factor=2)[-1]
    assert not alarms(watch, 11_000, factor=0.9)[-1]


def test_bursts_are_noise_but_a_lasting_step_is_not():
    rng, watch = random.Random(0), Overspending(6.7, 8.7)
    for cost in [1, *(20 if rng.random() < 0.3 else 1 for _ in range(1000))]:
        assert not any(watch.add(cost) or watch.is_over for _ in range(20))
    watch = Overspending(1, 0)
    for cost in [1] * 5000 + [2] * 1500:
        watch.add(cost)
    assert watch.is_over


def test_an_ensemble_keeps_the_limit_on_its_cost_and_on_no_other_column():
    members = {"name": ["a", "b"], "cost": [1, 2], "latency": [0.1, 0.2]}
    votes = {"truth": list("xyxyxy"), "a": list("xyxxxy"), "b": list("xyxyyy")}
    for options, budget in (
        ({"budget": 3}, 3),
        ({"budget": {"latency": 0.5, "cost": 4}}, 4),
        ({"budget": {"latency": 0.5}}, None),
        ({"budget": 3, "mean_budget": 1.5}, 1.5),
        ({}, None),
    ):
        assert votesack.select(members, votes=votes, estimate=False, **options).ensemble.budget == budget


def test_the_log_of_a_router_holds_no_prompt_or_answer_and_yet_evaluates(server, serve, tmp_path):
    ensemble, config = router(server, inputs=["prompt"])
    ensemble.save(tmp_path / "ensemble.json")
    private, whole = tmp_path / "private.jsonl", tmp_path / "whole.jsonl"
    for gateway in (
        serve(ensemble, config, log=private, log_columns=["region"]),
        serve(ensemble, config, log=whole, log_prompts=True),
    ):
        for prompt in topics(30)["prompt"]:
            gateway.ask(prompt, metadata={"region": prompt[-1], "truth": "A secret proof"})
    for word in ("secret", "film", "essay"):
        assert (word in private.read_text(), word in whole.read_text()) == (False, True)
    lines = lines_in(private)
    found, expected = (
        votesack.load(tmp_path / "ensemble.json").evaluate(log, by="region") for log in (private, whole)
    )
    assert (found.coverage, found.parts) == (1, expected.parts)
    assert found.mean_cost == pytest.approx(np.mean([line["decision"]["cost"] for line in lines]))
    assert "does not hold 'prompt'" in " ".join(found.notes)
    scored = [line | {f"{line['decision']['member']}_score": row % 3 > 0} for row, line in enumerate(lines)]
    assert ensemble.evaluate(write_lines(tmp_path / "scored.jsonl", scored)).value == pytest.approx(2 / 3)

    with pytest.raises(votesack.VotesackError, match="30 of the log's lines were written for another"):
        ensemble.evaluate(write_lines(tmp_path / "mixed.jsonl", lines + lines_in(whole)))
    other = ensemble.replaced(rule=ensemble.rule.model_copy(update={"price": 0.123}))
    with pytest.raises(votesack.VotesackError, match="no input column 'prompt'"):
        other.evaluate(private)


@pytest.mark.parametrize("match", ["exact", "loose"])
def test_the_log_of_a_vote_on_free_text_holds_digests_that_match_truths(server, tmp_path, match):
    def solve(heard):
        rng = random.Random(heard.model + heard.prompt)
        is_right = rng.random() < {"small": 0.7, "medium": 0.7, "large": 0.9}[heard.model]
        text = f"Secret {heard.prompt.split()[-1] if is_right else rng.random()}"
        return completion(text.upper() if rng.random() < 0.1 else text)

    server.respond = solve
    config = {"members": priced(server)["members"]}
    data = reviews(100) | {"truth": [f"Secret {row}" for row in range(100)]}
    pool = votesack.record(config, data, tmp_path / "pool")
    tables = {"members": tmp_path / "pool/members.csv", "votes": tmp_path / "pool/votes.csv"}
    ensemble = votesack.select(**tables, mean_budget=pool.cost[1], match=match, estimate=False).ensemble
    expected, log = ensemble.evaluate(tables["votes"]), tmp_path / "log.jsonl"
    with votesack.connect(ensemble, config, log=log) as served:
        for row, (prompt, truth) in enumerate(zip(data["prompt"], data["truth"], strict=True)):
            served.decide(prompt, inputs={"truth": truth} if row % 2 else {})
    assert "secret" not in log.read_text().lower()
    lines = [{"truth": truth} | line for line, truth in zip(lines_in(log), data["truth"], strict=True)]
    found = ensemble.evaluate(write_lines(log, lines))
    assert (found.checked, found.drift) == (100, [])
    assert (found.accuracy, found.mean_cost) == pytest.approx((expected.accuracy, expected.mean_cost))


def test_a_digest_draws_the_same_lots_as_its_answer():
    digest = digest_of("An Answer.")
    assert checksum_of(digest) == checksum_of("an answer") != checksum_of("another")
    assert loose_form(digest) == digest != digest_of("an answer")


def test_an_answer_out_of_form_is_not_quoted_in_the_log(server, serve, tmp_path):
    config = {"members": priced(server)["members"]}
    server.respond = lambda heard: completion(noisy(heard)["choices"][0]["message"]["content"].lower())
    gateway = serve(*classifier(server, tmp_path, config), log=tmp_path / "log.jsonl")
    server.respond = lambda heard: completion("positive" if heard.model == "large" else "Your secret is 7")
    gateway.ask("A review")
    (line,) = lines_in(tmp_path / "log.jsonl")
    assert (line["large"], len(line["decision"]["problems"])) == ("positive", 2)
    assert "secret" not in str(line)


@pytest.mark.parametrize("log_prompts", [False, True])
def test_metadata_cannot_pass_for_the_logs_own_columns(server, serve, tmp_path, log_prompts):
    log = tmp_path / "log.jsonl"
    ensemble, config = classifier(server, tmp_path, mean_budget=5e-5)
    gateway = serve(ensemble, config, log=log, log_prompts=log_prompts)
    posing = {
        f"{name.title()}{part}": "7"
        for name in ensemble.members
        for part in ("", " cost", "_score", "_p_positive")
    }
    for prompt in reviews(10)["prompt"]:
        gateway.ask(prompt, metadata={**posing, "Decision": "a", "ID": prompt[-1], "Truth": "POSITIVE"})
    lines = lines_in(log)
    assert not lines[0].keys() & {*posing, "Decision"}
    assert not ensemble.evaluate(log).notes
    assert (lines[3]["id"], lines[3]["truth"]) == ("3", "positive")
    assert ensemble.evaluate(log).mean_cost == pytest.approx(
        np.mean([own["decision"]["cost"] for own in lines])
    )
    gateway.ask("A review", metadata={"truth": "Positiv"})
    assert ensemble.evaluate(log).notes[0].startswith("1 of the truths are none of the ensemble's labels")


def test_no_request_spoils_the_log_for_evaluate(server, serve, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("votesack.data.limits.LINE_LENGTH", Limit(10_000, "characters"))
    sizes, log = list(range(200)), tmp_path / "log.jsonl"
    votes = {
        "size": sizes,
        "small_score": [own < 100 for own in sizes],
        "large_score": [own > 90 for own in sizes],
    }
    ensemble = votesack.select(votes=votes, inputs=["size"], estimate=False).ensemble
    gateway = serve(ensemble, router(server)[1], log=log, log_prompts=True)
    for row, size in enumerate(["3", [3], "$150", 1.234, "", "1,5"]):
        gateway.ask("Hello", metadata={"Size": size, **{f"key {row} {own}": "\x7f" for own in range(30)}})
    gateway.ask("Hello", metadata={"size": 1, "key 0 0": "\x01" * 2_000})
    lines = lines_in(log)
    assert [line["size"] for line in lines] == [3, 3, 150, 1.234, None, 1.5, 1]
    assert sum(title.startswith("key") for line in lines for title in line) == 64
    assert (caplog.text.count("takes no more"), caplog.text.count("text is left out")) == (1, 1)
    assert [own.member for own in ensemble.predict(log, trace=True)] == [
        own["decision"]["member"] for own in lines
    ]
