"""`record` when servers fail, when it is killed or runs twice; and where the keys go."""

import asyncio
import json
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
import zlib
from collections import Counter
from contextlib import closing
from email.utils import formatdate

import pytest

import votesack
from chat import ChatServer, Raw, completion, noisy, reviews

KEY = "sk-test-4f9a1c77d2e0"


def error(status, message="Trouble.", headers=None, **fields):
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


FAULTS = {
    "429": error(429),
    "500": Raw(500, "<html>Oops</html>"),
    "timeout": "hang",
    "hang-up": None,
    "half of the JSON": Raw(200, '{"choices": [{"mess'),
    "half of the body": Raw(200, '{"choices"', {"Content-Length": 500}),
    "no choices": {"choices": []},
    "no message": {"choices": [{"message": None}]},
    "a list": Raw(200, []),
    "an error as 200": error(200),
    "broken off": completion("posi", ending="error"),
    "an odd ending": completion("", ending="overloaded"),
    "an error in the choice": {"choices": [{"message": {"content": ""}, "error": {"code": 502}}]},
}


def without_seconds(votes):
    """The lines of two members' votes, less their last columns."""
    return [line.rsplit(",", 2)[0] for line in votes.read_text().splitlines()]


def failing(server, fault, when):
    def respond(heard):
        if not when(heard):
            return noisy(heard)
        return server.hang() if fault == "hang" else fault

    server.respond = respond


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_failed_call_is_retried_left_out_and_made_in_the_next_run(server, tmp_path, fault):
    config = server.config("small", "large", retries=1, timeout=0.5 if fault == "hang" else 60)
    votesack.record(config, reviews(6), tmp_path / "clean")
    server.take()

    def is_troubled(heard):
        always, once = heard.prompt.endswith("2"), heard.prompt.endswith("4") and heard.attempt == 1
        return heard.model == "large" and (always or once)

    failing(server, fault, is_troubled)
    pool = votesack.record(config, reviews(6), tmp_path / "pool")
    clean = without_seconds(tmp_path / "clean/votes.csv")
    # A prompt on which only this member runs out of time may well do so again.
    blank = [re.sub(r"(,[^,]*){3}$", ",,,", clean[3])] if fault == "hang" else []
    assert without_seconds(tmp_path / "pool/votes.csv") == clean[:3] + blank + clean[4:]
    assert "1 call to 'large' failed" in pool.notes[0]
    server.take()
    server.respond = noisy
    votesack.record(config, reviews(6), tmp_path / "pool")
    assert [(heard.model, heard.prompt) for heard in server.heard] == [("large", "Review number 2")]
    assert without_seconds(tmp_path / "pool/votes.csv") == clean


@pytest.mark.parametrize("header", ["seconds", "milliseconds", "date"])
def test_retry_after_pauses_all_of_a_members_calls(server, tmp_path, header):
    """The second call is refused. The third is under way by then, and its slot's next call must wait too."""

    def respond(heard):
        headers = {
            "seconds": {"Retry-After": "0.8"},
            "milliseconds": {"retry-after-ms": 800, "Retry-After": 0},
            "date": {"Retry-After": formatdate(time.time() + 2, usegmt=True)},
        }
        if server.heard[1:2] == [heard]:
            return error(429, headers=headers[header])
        time.sleep(0.3 * (server.heard[2:3] == [heard]))
        return noisy(heard)

    server.respond = respond
    assert votesack.record(server.config("small", concurrency=2), reviews(6), tmp_path).examples == 6
    assert min(heard.time for heard in server.heard[3:]) - server.heard[1].time >= 0.8


def test_waits_grow_and_a_pause_of_hours_is_not_sat_out(server, tmp_path, monkeypatch):
    monkeypatch.setattr("votesack.runtime.caller._FIRST_WAIT", 0.04)
    failing(server, error(503), lambda heard: heard.attempt < 5)
    votesack.record(server.config("small"), reviews(1), tmp_path)
    times = [heard.time for heard in server.take()]
    assert all(times[retry + 1] - times[retry] >= 0.02 * 2**retry for retry in range(4))
    failing(server, error(429, headers={"Retry-After": 7200}), lambda heard: heard.model == "small")
    with pytest.raises(
        votesack.VotesackError, match="stopped early, since 'small' asks for a pause of 7,200 s"
    ):
        votesack.record(server.config("small", "large"), reviews(200), tmp_path)
    assert len(server.heard) == 2


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (error(401), "name a key's variable"),
        (error(404, "The model `large` does not exist"), "check `base_url`, `model`"),
        (error(400, "Invalid model name passed in"), "check `base_url`, `model`"),
        (error(403), "name a key's variable"),
        (error(400, "Unrecognized request argument supplied: foo"), "`params`"),
        (error(400, "API key not valid."), "API key not valid"),
        (error(429, code="insufficient_quota"), "credit"),
    ],
)
def test_a_wrong_key_or_model_stops_the_run_at_once(server, tmp_path, reply, advice):
    failing(server, reply, lambda heard: heard.model == "large")
    with pytest.raises(votesack.VotesackError, match=f"stopped at a call to 'large'.*{advice}"):
        votesack.record(server.config("small", "large"), reviews(100), tmp_path)
    assert len(server.heard) <= 2


def test_a_call_in_flight_at_a_fatal_error_is_kept_unless_it_hangs(server, tmp_path, monkeypatch):
    monkeypatch.setattr("votesack.runtime.job._SECONDS_OF_GRACE", 1.5)

    def respond(heard):
        {"small": lambda: time.sleep(0.2), "medium": server.hang, "large": lambda: time.sleep(0.1)}[
            heard.model
        ]()
        return error(401) if heard.model == "large" else noisy(heard)

    server.respond = respond
    with pytest.raises(votesack.VotesackError, match="That was at 0 of 9 rows, 1 call for 1"):
        votesack.record(server.config("small", "medium", "large"), reviews(9), tmp_path)


def test_one_forbidden_row_does_not_block_the_others(server, tmp_path):
    failing(server, error(403, "Request blocked"), lambda heard: heard.prompt.endswith(" 17"))
    for examples in (39, 40):
        assert votesack.record(server.config("small"), reviews(40), tmp_path).examples == examples


@pytest.mark.parametrize("reply", [error(400, "It exceeds the context size"), error(403, "It was flagged")])
def test_a_prompt_that_is_refused_is_a_blank_and_the_command_says_so(server, cli, write, tmp_path, reply):
    failing(server, reply, lambda heard: heard.prompt == "b")
    config = write(json.dumps(server.config("small")), "models.json")
    ran = cli(
        "record", config, write("prompt,truth\na,positive\nb,negative\nc,negative"), "--out", tmp_path / "p"
    )
    assert (ran.code, len(server.heard)) == (0, 3)
    assert re.search("'small' .* on 1 of 3 .* as they will be in serving", ran.out + ran.err)


def test_a_member_that_never_answers_is_given_up(server, tmp_path):
    failing(server, error(500), lambda heard: heard.model == "large")
    with pytest.raises(votesack.VotesackError, match=r"(?s)no row is complete.*'large' kept failing.*500"):
        votesack.record(server.config("small", "large"), reviews(500), tmp_path)
    assert Counter(heard.model for heard in server.heard) == {"large": 10, "small": 2}
    assert not (tmp_path / "votes.csv").exists()


def test_a_lasting_outage_ends_the_run_with_the_rows_so_far(server, tmp_path, monkeypatch):
    monkeypatch.setattr("votesack.runtime.job._OUTAGE_SECONDS", 0)
    failing(server, error(500), lambda heard: len(server.heard) > 10)
    pool = votesack.record(server.config("small", concurrency=1), reviews(500), tmp_path)
    assert (pool.examples, len(server.heard)) == (10, 20)


def test_a_server_that_is_not_there_is_named(server, tmp_path):
    with ChatServer() as gone:
        config = gone.config("small")
    with pytest.raises(votesack.VotesackError, match=f"cannot reach 127.0.0.1:{gone.server_port}"):
        votesack.record(config, reviews(2), tmp_path)


def test_each_member_has_its_own_limit_on_concurrent_calls(server, tmp_path):
    limits, busy, most = {"small": 6, "large": 2}, Counter(), Counter()
    filled = {model: threading.Event() for model in limits}

    def respond(heard):
        with server.lock:
            busy[heard.model] += 1
            most[heard.model] = max(most[heard.model], busy[heard.model])
            is_first = sum(own.model == heard.model for own in server.heard) == 1
        if is_first or busy[heard.model] == limits[heard.model]:
            filled[heard.model].set() if not is_first else None
        else:
            filled[heard.model].wait(20)
        time.sleep(0.005)
        with server.lock:
            busy[heard.model] -= 1
        return noisy(heard)

    server.respond = respond
    members = {model: server.member(model, concurrency=limit) for model, limit in limits.items()}
    votesack.record({"members": members}, reviews(30), tmp_path)
    assert most == limits


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise KeyError('oops')", "KeyError: 'oops' (my_functions.py, line 5)"),
        ("sys.exit(3)", "SystemExit"),
        ("next(iter([]))", "StopIteration"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("time.sleep(3)", "no reply within 0.5 s"),
        ("return object()", "cannot be kept"),
        ("return votesack.Answer('positive', cost=-1)", "its cost should be 0 or more"),
        ("return votesack.Answer('positive', probabilities={'positive': 2})", "sum to at most 1"),
    ],
)
def test_a_function_that_fails_gives_no_answer_and_is_asked_again(functions, tmp_path, body, cause):
    functions(f"""
        import asyncio, pathlib, sys, time, votesack
        def member(row):
            if row["id"] == "r1" and not pathlib.Path("mended").exists():
                {body}
            return "positive"
    """)
    config = {"members": {"a": {"kind": "python", "function": "my_functions:member", "timeout": 0.5}}}
    pool = votesack.record(config, reviews(3), "pool")
    assert cause in pool.notes[0]
    assert (tmp_path / "pool/votes.csv").read_text().count(",positive,positive") < 2
    (tmp_path / "mended").touch()
    votesack.record(config, reviews(3), "pool")
    assert (tmp_path / "pool/votes.csv").read_text().count(",positive,positive") == 2


def test_it_records_inside_a_running_loop_as_in_a_notebook(server, tmp_path):
    async def cell():
        return votesack.record(server.config("small"), reviews(3), tmp_path)

    assert asyncio.run(cell()).examples == 3


@pytest.fixture
def start(server, write, tmp_path):
    config = write(json.dumps(server.config("small", concurrency=4)), "models.json")
    data = write("prompt,truth\n" + "".join(f"Review number {row},positive\n" for row in range(40)))
    command = [sys.executable, "-m", "votesack", "record", config, data, "--out", tmp_path / "pool"]
    started = []

    def start():
        # A shell's background job inherits an ignored Ctrl-C.
        started.append(
            subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def stall_after(server, replies):
    """Returns an event that is set once all four slots hang."""
    stalled = threading.Event()

    def respond(heard):
        if (place := [own is heard for own in server.heard].index(True)) >= replies:
            if place == replies + 3:
                stalled.set()
            server.hang()
        return noisy(heard)

    server.respond = respond
    return stalled


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
@pytest.mark.slow
def test_a_kill_loses_only_the_calls_in_flight(server, start, tmp_path, how):
    stalled = stall_after(server, 15)
    process = start()
    assert stalled.wait(60)
    process.send_signal(how)
    _, said = process.communicate(timeout=30)
    assert process.returncode != 0
    assert how == signal.SIGKILL or (
        "15 calls for 15" in said and "--max-spend 0" in said and "Traceback" not in said
    )
    answered = {heard.prompt for heard in server.take()[:15]}
    server.respond = noisy
    assert start().wait(60) == 0
    assert len(server.heard) == 25
    assert not answered & {heard.prompt for heard in server.heard}
    assert len((tmp_path / "pool/votes.csv").read_text().splitlines()) == 41


def test_a_second_run_on_the_folder_waits_and_pays_for_nothing(server, start, tmp_path):
    stalled = stall_after(server, 15)
    first = start()
    assert stalled.wait(60)
    second = start()
    assert "Another run is recording" in second.stderr.readline()
    server.released.set()
    assert (first.wait(60), second.wait(60), len(server.heard)) == (0, 0, 40)
    assert "40 rows, with 0 calls" in second.stdout.read()


def test_runs_that_start_together_share_the_work(server, tmp_path):
    pools = []

    def run():
        pools.append(votesack.record(server.config("small"), reviews(10), tmp_path))

    threads = [threading.Thread(target=run) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ([pool.examples for pool in pools], len(server.heard)) == ([10] * 4, 10)


def test_a_damaged_entry_is_fetched_again_and_a_newer_cache_is_refused(server, tmp_path):
    def run(statement):
        with closing(sqlite3.connect(tmp_path / "calls.sqlite", isolation_level=None)) as database:
            database.execute(statement)
        return votesack.record(server.config("small"), reviews(3), tmp_path)

    run("SELECT 1")
    run("UPDATE replies SET reply = x'00' WHERE rowid = 2")
    assert len(server.heard) == 4
    with pytest.raises(votesack.VotesackError, match="upgrade votesack"):
        run("PRAGMA user_version = 2")


def everything_in(folder):
    texts = [path.read_bytes().decode(errors="replace") for path in folder.rglob("*") if path.is_file()]
    for path in folder.rglob("calls.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            texts += [
                zlib.decompress(own).decode() for (own,) in database.execute("SELECT reply FROM replies")
            ]
    return "\n".join(texts)


def test_a_key_goes_to_its_own_server_and_nowhere_else(server, cli, write, tmp_path, monkeypatch, caplog):
    """The server repeats the key in answers and in errors, and sets it as a cookie."""
    monkeypatch.setenv("MINE", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-usual-000000000")

    def echo(heard):
        said = f"You sent {heard.headers['Authorization']}"
        return (
            error(500, said)
            if "bad" in heard.prompt
            else Raw(200, completion(said), {"Set-Cookie": f"k={KEY}"})
        )

    server.respond = echo
    with ChatServer() as other:
        members = {"a": server.member("small", api_key_env="MINE"), "b": other.member("large")}
        config = write(json.dumps({"members": members}), "models.json")
        ran = cli("record", config, write("prompt,truth\nx,1\ny,2\nbad,3"), "--out", tmp_path / "pool")
        tables = {"members": tmp_path / "pool/members.csv", "votes": tmp_path / "pool/votes.csv"}
        votesack.select(**tables, include=["a", "b"], estimate=False).ensemble.save(
            tmp_path / "ensemble.json"
        )
        with votesack.connect(tmp_path / "ensemble.json", config, log=tmp_path / "log.jsonl") as served:
            decisions = [served.decide(prompt) for prompt in ("x", "bad")]
        assert other.heard
        assert not any({"Authorization", "Cookie"} & heard.headers.keys() for heard in other.heard)
    assert {heard.headers["Authorization"] for heard in server.heard} == {f"Bearer {KEY}"}
    seen = everything_in(tmp_path) + ran.out + ran.err + caplog.text + repr(decisions)
    assert "You sent Bearer [key]" in seen
    assert KEY not in seen


def test_a_redirect_is_not_followed(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", KEY)
    with ChatServer() as other:
        server.respond = lambda heard: Raw(307, "", {"Location": f"{other.url}/chat/completions"})
        with pytest.raises(votesack.VotesackError, match="answered 307"):
            votesack.record(server.config("small", api_key_env="MINE"), reviews(3), tmp_path)
        assert not other.heard


@pytest.mark.parametrize(
    ("key", "said"),
    [(KEY, "Wrong key: sk-test*********d2e0."), ("abc/1", "Wrong key: abc/1"), (KEY, "x" * 290 + KEY)],
)
def test_no_part_of_a_wrong_key_is_shown(server, tmp_path, monkeypatch, key, said):
    monkeypatch.setenv("MINE", key)
    server.respond = lambda heard: Raw(401, json.dumps({"error": said}).replace("/", "\\/"))
    with pytest.raises(votesack.VotesackError, match=r"\[key\]; check the key"):
        votesack.record(server.config("small", api_key_env="MINE"), reviews(3), tmp_path)


def test_a_function_does_not_show_another_members_key(server, functions, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MINE", KEY)
    functions("import os\ndef leaks(row): raise RuntimeError('bad ' + os.environ['MINE'])")
    config = server.config("small", api_key_env="MINE")
    config["members"]["own"] = {"kind": "python", "function": "my_functions:leaks", "cost": 1}
    with pytest.raises(votesack.VotesackError, match=r"bad \[key\]"):
        votesack.record(config, reviews(2), tmp_path / "pool")
    assert KEY not in caplog.text


@pytest.mark.parametrize("lines", [f'api_key: "{KEY}', f"api_key: {KEY}\napi_key: {KEY}", f"a: {KEY}: b"])
def test_a_syntax_error_does_not_quote_a_key(write, tmp_path, lines):
    with pytest.raises(votesack.VotesackError, match=r"not valid YAML: .*\(at line 1") as caught:
        votesack.record(write(lines, "models.yaml"), reviews(1), tmp_path / "pool")
    assert KEY[:10] not in str(caught.value)


def test_the_rows_that_fail_are_named(server, tmp_path):
    failing(server, error(429), lambda heard: heard.prompt.endswith("7"))
    data = reviews(20)
    assert (
        "The incomplete rows, by id: 'r7', 'r17'."
        in votesack.record(server.config("small"), data, tmp_path).notes
    )
    del data["id"]
    assert (
        "The incomplete rows, by number: '8', '18'."
        in votesack.record(server.config("small"), data, tmp_path).notes
    )


def test_a_key_that_is_missing_or_misplaced_is_not_shown(server, functions, monkeypatch):
    monkeypatch.setenv("BROKEN", "two\nlines")
    for variable, message in (
        ("ABSENT", "ABSENT is not set"),
        ("hf_abc123", "that it names"),
        ("BROKEN", "BROKEN holds"),
    ):
        with pytest.raises(
            votesack.VotesackError, match=f"members.small: api_key_env: the variable {message}"
        ) as raised:
            votesack.record(server.config("small", api_key_env=variable), reviews(1), "pool")
        assert "abc123" not in str(raised.value)
        assert "lines" not in str(raised.value)
    monkeypatch.setenv("VENDOR_API_KEY", KEY)
    functions("import os\ndef member(row): raise ValueError('bad ' + os.environ['VENDOR_API_KEY'])")
    with pytest.raises(votesack.VotesackError, match=r"ValueError: bad \[key\]"):
        votesack.record(
            {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}, reviews(1), "pool"
        )
    ensemble = votesack.select({"name": ["a"], "accuracy": [0.9]}).ensemble
    config = {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}
    with pytest.raises(votesack.VotesackError) as raised:
        votesack.connect(ensemble, config, on_error="raise").decide("A prompt")
    assert KEY not in "".join(traceback.format_exception(raised.value))
