"""Audits, the learner's process, reloads and `status`, through `connect` and the gateway."""

import json
import re
import threading
import time
from unittest import mock

import pytest

import chat
import votesack
from chat import chunk, completion, last_chunks, noisy
from gateways import classifier, router, topics, user, wait_until
from live_members import Members, truth_of


def learning(config, folder, **options):
    return votesack.connect(config=config, reference="large", promise=0.9, out=folder, **options)


@pytest.fixture
def no_learner(monkeypatch):
    """For what happens before anything is learned. The learner's process takes a second to start."""
    monkeypatch.setattr("votesack.runtime.learner.LearnerProcess.keep_running", lambda *_, **__: None)


def reasons(folder):
    return " ".join(change.reason for change in votesack.status(folder).changes)


def send_until(members, live, folder, words, count=1):
    """However slow the learner is."""
    for _ in range(600):
        if reasons(folder).count(words) >= count:
            return time.sleep(0.2)
        members.send(live, 20)
        time.sleep(0.02)
    pytest.fail(reasons(folder))


def all_text(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode(errors="ignore")


def test_it_gets_cheaper_steps_back_and_keeps_no_text(tmp_path, cli, caplog):
    caplog.set_level("INFO", "votesack")
    members = Members()
    with learning(members.config("small", "medium", "noise", "large"), tmp_path) as live:
        assert live.decide("secret").asked == ["large"]
        send_until(members, live, tmp_path, "Learned from")
        wait_until(lambda: "Learned from" in caplog.text)
        noise = members.calls["noise"]
        members.send(live, 200)
        assert members.calls["noise"] == noise
        members.send(live, 1000)
        agreement, cost = members.send(live, 3000)
        assert (agreement > 0.85, cost < 12) == (True, True)
        members.misled = 0.6
        send_until(members, live, tmp_path, "Stepped back")
        assert members.send(live, 1500)[0] > 0.85
    assert "Stepped back to the reference" in caplog.text
    found = votesack.status(tmp_path)
    assert (found.requests, found.cost) == (members.sent + 1, members.paid)
    assert found.reference_cost == pytest.approx(20 * found.requests)
    assert "secret" not in all_text(tmp_path)
    said = cli("status", tmp_path).out
    assert all(words in said for words in ("The promise is 90%.", "is saved.", "Started, with 'large'."))
    assert json.loads(cli("status", tmp_path, "--json").out)["low"] == found.low


@pytest.mark.slow
def test_a_restart_goes_on_and_a_new_member_is_adopted_only_if_it_earns_it(tmp_path):
    members, folder, path = Members(), tmp_path / "out", tmp_path / "models.json"
    path.write_text(json.dumps(members.config("small", "large")))
    with learning(path, folder) as live:
        send_until(members, live, folder, "Learned from")
        members.send(live, 1500)
    with learning(path, folder) as live:
        assert len(live._live.lineup.rungs) > 1
        members.send(live, 100)
        assert votesack.status(folder).requests == members.sent
        for name, verdict in (("noise", "of no gain: 'noise'"), ("twin", "Adopted 'twin'")):
            path.write_text(json.dumps(members.config("small", name, "large")))
            live.reload()
            send_until(members, live, folder, verdict)
        members.send(live, 1000)
        assert members.send(live, 1000)[1] < 6
    with votesack.connect(config=path, reference="twin", promise=0.9, out=folder) as live:
        assert live.decide("secret").asked == ["twin"]
    assert votesack.status(folder).requests == 1


def test_if_nothing_cheaper_works_it_says_so_and_stops_auditing(tmp_path, caplog):
    members = Members()
    with learning(members.config("noise", "large"), tmp_path) as live:
        send_until(members, live, tmp_path, "Nothing cheaper works")
        wait_until(lambda: "Nothing cheaper works" in caplog.text)
        time.sleep(0.1)
        assert members.send(live, 1000) == (1, 20)


def test_what_is_learned_on_digests_serves_the_members_own_words(tmp_path):
    members = Members()
    config = members.config("small", "large")
    with learning(config, tmp_path) as live:
        send_until(members, live, tmp_path, "Learned from")
    chosen = votesack.select(
        tmp_path / "members.csv",
        votes=tmp_path / "votes.csv",
        reference="large",
        mean_budget=8,
        estimate=False,
    )
    for ensemble in (chosen.ensemble, next((tmp_path / "ensembles").iterdir())):
        with votesack.connect(ensemble, config) as live:
            assert members.send(live, 300)[0] > 0.8


@pytest.mark.usefixtures("no_learner")
def test_the_gateway_starts_as_the_reference_and_streams_its_reply(server, serve, tmp_path):
    server.respond = lambda heard: (
        iter([chunk("An ", role="assistant"), chunk("essay."), *last_chunks()])
        if heard.body.get("stream")
        else completion("Another.")
    )
    config = {"members": {"small": server.member("small"), "large": server.member("large", cost=9)}}
    gateway = serve(None, config, reference="large", promise=0.9, out=tmp_path)
    stream, headers = gateway.ask("Write.", stream=True)
    assert [own.choices[0].delta.content for own in stream][:2] == ["An ", "essay."]
    wait_until(lambda: gateway.metrics(1)["audits"] == 1)
    metrics = gateway.metrics(1)
    figures = [metrics[name] for name in ("agreement_low", "promise", "savings", "spend_total small")]
    assert figures == [1, 0.9, -1, 1]
    assert metrics[f"policy_info {headers['x-votesack-version']}"] == 1
    assert json.loads(gateway.send(path="/health")[1])["version"] == headers["x-votesack-version"]


@pytest.mark.parametrize("log_prompts", [False, True])
def test_audits_count_in_the_bill_and_form_a_pool(tmp_path, log_prompts):
    members = Members()
    ensemble, config = (
        members.selected("small", "medium", budget=5),
        members.config("small", "medium", "large"),
    )
    with votesack.connect(
        ensemble, config, audit=0.5, reference="large", out=tmp_path, log_prompts=log_prompts
    ) as live:
        agreement, _ = members.send(live, 600)
    found = votesack.status(tmp_path)
    assert (found.cost, found.audits) == (members.paid, members.calls["large"])
    assert 230 < found.audits < 370
    assert found.agreement == pytest.approx(agreement, abs=0.05)
    assert ("secret prompt" in all_text(tmp_path)) == log_prompts
    evaluation = ensemble.evaluate(tmp_path / "votes.csv", reference="large")
    assert (evaluation.examples, evaluation.accuracy) == (found.audits, pytest.approx(agreement, abs=0.06))
    pool = votesack.read_pool(tmp_path / "members.csv", tmp_path / "votes.csv", reference="large")
    assert (list(pool.names), list(pool.cost)) == (["small", "medium", "large"], [1, 4, 20])
    assert votesack.load(tmp_path / f"ensembles/{ensemble.version}.json") == ensemble


def test_a_judge_scores_the_audits(server, tmp_path):
    ensemble, config = router(server)
    essay = server.respond
    server.respond = lambda heard: (
        completion("9" if "by large" in heard.prompt else "4") if heard.model == "judge" else essay(heard)
    )
    config["judge"] = server.member("judge", cost=100)
    with votesack.connect(ensemble, config, audit=1, out=tmp_path) as live:
        for prompt, topic in zip(*topics(12).values(), strict=True):
            live.decide(prompt, inputs={"topic": topic})
    found = votesack.status(tmp_path)
    assert (found.agreement, found.cost) == (None, pytest.approx(12 * 211))
    assert "essay" not in all_text(tmp_path)
    assert list(votesack.read_pool(tmp_path / "members.csv", tmp_path / "votes.csv").accuracy) == [4, 9]
    assert ensemble.evaluate(tmp_path / "votes.csv", metric="mean_score").accuracy == pytest.approx(6.5)


@pytest.mark.usefixtures("no_learner")
def test_an_audit_that_hangs_holds_up_no_reply(server, serve, tmp_path):
    ensemble, config = classifier(server, tmp_path, mean_budget=1e-4, include=["small", "large"])
    config["members"]["large"]["concurrency"] = 1
    gateway = serve(ensemble.replaced(neighbours=[]), config, audit=1, out=tmp_path / "out")
    asked = {
        f"Review number {row}": own.asked
        for row, own in enumerate(ensemble.predict(tmp_path / "pool/votes.csv", trace=True))
    }
    easy, hard = (
        next(own for own in asked if ("large" in asked[own]) == is_hard) for is_hard in (False, True)
    )
    server.respond = lambda heard: (
        ((heard.model, heard.prompt) == ("large", easy) and server.hang()) or noisy(heard)
    )
    gateway.ask(easy)
    wait_until(lambda: any(heard.model == "large" for heard in server.heard))
    started = time.monotonic()
    assert gateway.send({"messages": user(hard)})[0] == 200
    assert time.monotonic() - started < 30
    server.released.set()


@pytest.mark.usefixtures("no_learner")
def test_a_plain_function_is_never_in_two_threads_through_audits_and_reloads(functions, tmp_path):
    functions("""
        import threading, time
        lock = threading.Lock()
        def answer(row):
            assert lock.acquire(blocking=False)
            time.sleep(0.002)
            lock.release()
            return "yes"
        def other(row):
            return "yes"
    """)
    members = {
        name: {"kind": "python", "function": f"my_functions:{own}", "cost": cost}
        for name, own, cost in (("large", "answer", 9), ("small", "other", 1))
    }
    failed, config = [], {"members": members}
    with learning(config, tmp_path / "out") as live:
        threads = [
            threading.Thread(
                target=lambda: failed.extend(own for _ in range(80) for own in live.decide("Go").failed)
            )
            for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        for cost in (10, 11, 12):
            members["large"]["cost"] = cost
            live.reload()
            time.sleep(0.05)
        for thread in threads:
            thread.join()
    assert failed == []


def test_a_reload_swaps_the_ensemble_and_a_bad_file_changes_nothing(serve, tmp_path, caplog):
    members, path = Members(), tmp_path / "e.json"
    first, second = (members.selected(name, budget=99) for name in ("small", "large"))
    first.save(path)
    gateway = serve(path, members.config("small", "large"), log=tmp_path / "log.jsonl")
    path.write_text("{")
    gateway.live.reload_soon()
    wait_until(lambda: "go on serving" in caplog.text)
    assert gateway.ask("Go")[1]["x-votesack-version"] == first.version
    path.unlink()
    second.save(path)
    gateway.live.reload_soon()
    wait_until(lambda: second.version in gateway.send(path="/health")[1])
    reply, headers = gateway.ask("Go")
    assert (reply.choices[0].message.content, headers["x-votesack-member"]) == (truth_of("Go"), "large")
    assert gateway.metrics(2)["calls_total large"] == 1
    lines = (tmp_path / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["policy_version"] for line in lines] == [first.version, second.version]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either an ensemble or a --reference and a --promise"),
        (["--reference", "large"], "--reference: it needs a --promise or"),
        (["--promise", "0.9", "--out", "o"], "--promise: it needs a --reference"),
        (["--reference", "large", "--promise", "90%"], "a folder in --out"),
        (["--reference", "lage", "--promise", "0.9", "--out", "o"], "unknown member 'lage'.*'large'"),
        (["--reference", "large", "--promise", "1", "--out", "o"], "--promise: "),
        (["--reference", "large", "--promise", "0.9", "--out", "mine"], "votesack did not write it"),
        (
            ["--reference", "large", "--promise", "0.9", "--out", "o", "--on-defer", "large"],
            "--on-defer: only",
        ),
        (["--audit", "0.1"], "--audit: it needs a folder"),
        (["--out", "o"], "--out: it needs"),
    ],
)
def test_options_that_do_not_go_together_are_refused_by_name(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.set_threshold", lambda _: None)
    (tmp_path / "models.json").write_text(json.dumps(Members().config("small", "large")))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/votes.csv").write_text("truth,a\n1,1\n")
    ran = cli("serve", "models.json", "--port", 0, *flags)
    assert ran.code == 2
    assert re.search(message, ran.err), ran.err
    assert "not the" in cli("status", "mine").err


@pytest.mark.slow
def test_where_no_reply_has_a_label_the_references_tool_call_is_served(server, serve, tmp_path):
    def respond(heard):
        call = {"id": "1", "type": "function", "function": {"name": heard.model, "arguments": "{}"}}
        return (
            completion(None, tool_calls=[call])
            if heard.body.get("tools")
            else completion(chat.truth_of(heard.prompt))
        )

    server.respond = respond
    config = {
        "labels": chat.LABELS,
        "members": {"small": server.member("small"), "large": server.member("large", cost=9)},
    }
    gateway = serve(None, config, reference="large", promise=0.9, out=tmp_path)
    wait_until(lambda: gateway.ask(f"Review {time.time()}")[1]["x-votesack-member"] == "small")
    tools = [{"type": "function", "function": {"name": name}} for name in ("small", "large")]
    replies = [gateway.ask(f"Call {number}", tools=tools) for number in range(40)]
    assert {reply.choices[0].message.tool_calls[0].function.name for reply, _ in replies} == {"large"}
    assert all(
        (tmp_path / f"ensembles/{headers['x-votesack-version']}.json").exists() for _, headers in replies
    )


@pytest.mark.usefixtures("no_learner")
def test_audits_that_lack_an_answer_say_why_and_show_no_agreement(server, tmp_path, caplog):
    members = Members()
    ensemble, config = members.selected("small", budget=1), members.config("small", "medium")
    config["members"]["large"] = server.member("large", cost=20, template="{prompt} {region}")
    config["judge"] = server.member("judge", template="{answer} {region}")
    with votesack.connect(ensemble, config, audit=1, reference="medium", out=tmp_path / "a") as live:
        members.send(live, 30)
    assert votesack.status(tmp_path / "a").cost == members.paid == 150
    assert caplog.text.count("the template needs 'region'") == 2

    members.down = {"large"}
    with (
        mock.patch("votesack.runtime.exchange._PAUSES_FOR_THE_REFERENCE", ()),
        votesack.connect(ensemble, members.config("small", "large"), audit=1, out=tmp_path / "b") as live,
    ):
        members.send(live, 30)
    assert votesack.status(tmp_path / "b").agreement is None
    assert "No audit has an answer of 'large' yet" in str(votesack.status(tmp_path / "b"))


@pytest.mark.usefixtures("no_learner")
def test_a_stream_counts_the_references_latest_bill(server, serve, tmp_path):
    server.respond = lambda _: iter([chunk("An essay.", role="assistant"), *last_chunks()])
    config = {"members": {"large": server.member("large", input_per_million=1e6, output_per_million=1e6)}}
    gateway = serve(None, config, reference="large", promise=0.9, out=tmp_path)
    list(gateway.ask("Write.", stream=True)[0])
    assert gateway.ask("Write.", stream=True)[1]["x-votesack-cost"] == "22"


@pytest.mark.parametrize(
    ("name", "message"), [("audit", "clashes"), ("large_cost", "rename one"), ("small", "it has no price")]
)
def test_a_config_that_cannot_be_learned_from_is_refused(tmp_path, name, message):
    members = Members().config("small", "large")["members"]
    members[name] = members.pop("small")
    del members["large"]["cost"]
    with pytest.raises(votesack.VotesackError, match=message):
        learning({"members": members}, tmp_path)


def test_keeping_text_from_now_on_mixes_no_digests_into_the_pool(tmp_path):
    members = Members()
    for log_prompts in (False, True):
        with learning(members.config("small", "large"), tmp_path, log_prompts=log_prompts) as live:
            members.send(live, 30)
    assert "digest" not in (tmp_path / "votes.csv").read_text()
