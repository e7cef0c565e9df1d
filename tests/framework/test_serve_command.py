"""`votesack serve` as a process: its start, its workers and its end."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import votesack
from chat import noisy, reviews
from gateways import Gateway, classifier, priced, user, wait_until


@pytest.fixture
def files(server, tmp_path):
    ensemble, config = classifier(server, tmp_path, budget=1, include=["small", "large"], quorum=2)
    ensemble.save(tmp_path / "ensemble.json")
    (tmp_path / "models.json").write_text(json.dumps(config))
    return tmp_path / "ensemble.json", tmp_path / "models.json"


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", "votesack", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stderr if not line.startswith("The ensemble"))
            yield process, Gateway(int(re.fullmatch(r"Serving .* at http://127.0.0.1:(\d+)/v1\n", said)[1]))
        finally:
            process.terminate()


def is_closed(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "ending"), [(1, signal.SIGTERM), (1, signal.SIGINT), (2, signal.SIGTERM)]
)
def test_workers_share_the_log_and_the_metrics_and_a_signal_lets_requests_finish(
    server, files, tmp_path, workers, ending
):
    log, prompts = tmp_path / "log.jsonl", reviews(60)["prompt"]
    with started(*files, "--log", log, "--workers", workers) as (process, gateway):
        with ThreadPoolExecutor(8) as threads:
            replies = list(threads.map(lambda prompt: gateway.send({"messages": user(prompt)}), prompts))
        labels = [json.loads(text)["choices"][0]["message"]["content"].lower() for _, text in replies]
        assert labels == votesack.load(files[0]).predict(tmp_path / "pool/votes.csv")[:60]
        for _ in range(5):
            metrics = gateway.metrics(60)
            assert (metrics["requests_total 200"], metrics["budget"], metrics["over_budget"]) == (60, 1, 0)
            assert metrics["mean_cost"] == pytest.approx(votesack.load(files[0]).evaluate(log).mean_cost)

        server.take()
        server.respond = lambda heard: server.hang() or noisy(heard)
        still_open = gateway.start({"messages": user("A review")})
        wait_until(lambda: server.heard)
        process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)
        assert gateway.send(path="/health")[0] == 200
        process.send_signal(ending)
        if workers == 1:
            wait_until(lambda: is_closed(gateway.port))
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        server.released.set()
        assert still_open.getresponse().status == 200
        assert process.wait(60) == 0
        assert re.fullmatch(r"Reloaded, with .*\n", process.stderr.read())
    assert len(log.read_text().splitlines()) == 61


@pytest.mark.slow
def test_workers_end_when_their_parent_is_killed(files):
    with started(*files, "--workers", 2) as (process, gateway):
        process.kill()
        wait_until(lambda: is_closed(gateway.port))


def test_it_refuses_to_start_by_name(files, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: pytest.fail("It started."))
    monkeypatch.setattr("gc.set_threshold", lambda _: None)
    monkeypatch.setenv("EMPTY", " ")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            (["--host", "0.0.0.0"], "--host: whoever reaches '0.0.0.0' .* needs --api-key-env"),
            (["--host", ""], "--host: "),
            (["--api-key-env", "sk-a-key-itself"], "--api-key-env: that variable is not set"),
            (["--api-key-env", "EMPTY"], "--api-key-env: that variable is not set, or empty"),
            (
                ["--port", taken.getsockname()[1]],
                r"cannot listen on 127.0.0.1, port \d+: Address already in use$",
            ),
            (["--port", 70_000], "--port: "),
            (["--workers", 0], "--workers: "),
            (["--max-open", 0], "--max-open: "),
            (["--mean-budget", "-1"], "--mean-budget: "),
            (["--log-prompts"], "--log-prompts: it needs a --log"),
            (["--log", tmp_path / "log.txt"], "--log: the name must end in .jsonl"),
            (["--set", "members.small.timeout=0"], "members.small.timeout"),
        ):
            ran = cli("serve", *files, "--port", 0, *flags)
            assert (ran.code, "sk-a" in ran.err) == (2, False)
            assert re.search(message, ran.err), ran.err
    with pytest.raises(votesack.VotesackError, match="give both as files"):
        votesack.serve(votesack.load(files[0]), files[1], workers=2)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "extra `llm`" in cli("serve", *files).err


FUNCTION = """
import ctypes, os

def answer(row):
    if row["prompt"] == "busy":
        # It keeps the GIL, as a compiled model may.
        ctypes.PyDLL(None).sleep(7)
    return str(os.getpid())
"""


@pytest.fixture
def own_pids(tmp_path):
    """The files for a member that answers with its worker's process id, and costs 1."""
    (tmp_path / "pids.py").write_text(FUNCTION)
    votes = {"pid": [f"Text {row}" for row in range(30)], "pid_score": [1, 2, 3] * 10}
    votesack.select({"name": ["pid"], "cost": [1]}, 1, votes=votes, estimate=False).ensemble.save(
        tmp_path / "e.json"
    )
    member = {"kind": "python", "function": "pids:answer", "cost": 1}
    (tmp_path / "models.json").write_text(json.dumps({"members": {"pid": member}}))
    return tmp_path / "e.json", tmp_path / "models.json"


@pytest.mark.slow
def test_a_worker_that_is_busy_in_a_function_is_not_killed(own_pids):
    with started(*own_pids, "--workers", 2) as (_, gateway):
        assert gateway.send({"messages": user("busy")})[0] == 200


@pytest.mark.slow
def test_over_budget_holds_while_any_living_worker_is_over(own_pids):
    def pid():
        return json.loads(gateway.send({"messages": user("Go")})[1])["choices"][0]["message"]["content"]

    with started(*own_pids, "--workers", 2, "--mean-budget", 0.5) as (_, gateway):
        # One connection, and so one worker.
        (spender,) = {gateway.ask("Go")[0].choices[0].message.content for _ in range(60)}
        assert gateway.metrics(60)["over_budget"] == 1
        os.kill(int(spender), signal.SIGSTOP)
        try:
            assert pid() != spender
            assert gateway.metrics(61)["over_budget"] == 1
        finally:
            os.kill(int(spender), signal.SIGKILL)
        wait_until(lambda: gateway.metrics()["over_budget"] == 0)


@pytest.mark.slow
def test_workers_share_one_learner_reload_together_and_outlive_a_kill(server, tmp_path):
    config, out = priced(server), tmp_path / "out"
    (path := tmp_path / "models.json").write_text(json.dumps(config))
    command = [path, "--reference", "large", "--promise", "90%", "--out", out, "--workers", 2]

    def send(count, start=0):
        with ThreadPoolExecutor(4) as threads:
            bodies = ({"messages": user(prompt)} for prompt in reviews(count, start)["prompt"])
            assert {status for status, _ in threads.map(gateway.send, bodies)} == {200}
        return {heard.model for heard in server.take()}

    with started(*command) as (process, gateway):
        send(220)
        wait_until(lambda: len(votesack.status(out).changes) == 2)
        config["members"]["large"]["model"] = "larger"
        assert gateway.metrics(220)["audits"] >= 200
        process.kill()
        wait_until(lambda: is_closed(gateway.port))
    assert votesack.status(out).requests == 220
    with started(*command) as (process, gateway):
        send(300, start=220)
        assert gateway.metrics(300)["served_total large"] < 300
        assert votesack.status(out).requests == 520
        path.write_text(json.dumps(config))
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: "large" not in send(40))


@pytest.mark.slow
def test_workers_that_replace_others_start_on_the_files_that_were_sound(own_pids):
    def pid():
        return json.loads(gateway.send({"messages": user("Go")})[1])["choices"][0]["message"]["content"]

    with started(*own_pids, "--workers", 2) as (process, gateway):
        own_pids[0].write_text("{")
        process.send_signal(signal.SIGHUP)
        assert "go on serving" in process.stderr.readline()
        for _ in range(2):
            os.kill(int(pid()), signal.SIGKILL)
            time.sleep(0.2)
        assert pid().isdigit()
