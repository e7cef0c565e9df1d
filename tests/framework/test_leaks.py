"""What a client, the terminal and the log are told, and what they are not."""

import json
import stat

import openai
import pytest

import votesack
from chat import Raw, chunk, noisy, reviews
from gateways import classifier, router, user

KEY, SECRET = "sk-test-4f9a1c77d2e0", "The merger is on Friday"
MATHS = {"metadata": {"topic": "maths"}}


def quoting(heard):
    return f"{heard.body} {heard.headers}"


FAULTS = {
    **{
        status: lambda heard, status=status: Raw(
            status, {"error": {"message": quoting(heard), "code": SECRET, "param": SECRET}}
        )
        for status in (200, 400, 401, 404, 429, 500)
    },
    "beside choices": lambda heard: noisy(heard) | {"error": quoting(heard)},
    "no JSON": lambda heard: Raw(200, quoting(heard)),
    "amid a stream": lambda heard: iter([chunk("Half"), {"error": {"message": quoting(heard)}}]),
    "hangs up": lambda heard: None,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_servers_words_reach_nobody(server, serve, tmp_path, monkeypatch, caplog, fault, stream):
    monkeypatch.setenv("PROVIDER", KEY)
    ensemble, config = router(server)
    for member in config["members"].values():
        member |= {"api_key_env": "PROVIDER", "system": "The operator's own prompt"}
    gateway = serve(ensemble, config, log=tmp_path / "log.jsonl")
    server.respond = FAULTS[fault]
    _, reply = gateway.send({"messages": user(SECRET), "stream": stream, **MATHS})
    assert "'large'" in reply
    assert "127.0.0.1" not in reply
    for told in (reply, caplog.text, (tmp_path / "log.jsonl").read_text()):
        assert not [word for word in (KEY, SECRET, "operator") if word in told]


@pytest.mark.parametrize("log_prompts", [False, True])
def test_an_exception_is_quoted_only_with_log_prompts_and_never_with_a_key(
    serve, functions, tmp_path, monkeypatch, caplog, log_prompts
):
    monkeypatch.setenv("VENDOR_TOKEN", KEY)
    functions("""
        import os
        def member(row):
            if "merger" in row["prompt"]:
                raise ValueError(row["prompt"], os.environ["VENDOR_TOKEN"])
            return "positive"
    """)
    config = {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}
    ensemble = votesack.select(votesack.record(config, reviews(9), "pool")).ensemble
    gateway = serve(ensemble, config, log=tmp_path / "log.jsonl", log_prompts=log_prompts)
    status, reply = gateway.send({"messages": user(SECRET)})
    assert (status, json.loads(reply)["error"]["message"]) == (502, "Every member failed. 'a': error.")
    assert "ValueError" in caplog.text
    assert (SECRET in caplog.text, KEY in caplog.text) == (log_prompts, False)


def test_a_client_gets_a_code_and_a_param_that_it_can_act_on(server, serve):
    gateway = serve(*router(server))
    for given, expected in (
        ({"code": "unsupported_value", "param": "temperature"}, ("unsupported_value", "temperature")),
        (
            {"message": "The prompt is too long", "param": "messages[0]"},
            ("context_length_exceeded", "messages"),
        ),
        ({"code": "tenant_acme", "param": "operators_own"}, ("rejected_by_members", None)),
    ):
        server.respond = lambda heard, given=given: Raw(400, {"error": given})
        with pytest.raises(openai.BadRequestError) as caught:
            gateway.ask("Prove it", temperature=2, **MATHS)
        assert (caught.value.code, caught.value.param) == expected


def test_a_fault_of_our_own_quotes_no_request(server, serve, monkeypatch, caplog):
    gateway = serve(*router(server))
    monkeypatch.setattr("votesack.gateway.protocol.ChatRequest.chat", lambda request: int(str(request)))
    status, reply = gateway.send({"messages": user(SECRET), **MATHS})
    assert (status, "ValueError" in caplog.text) == (500, True)
    assert SECRET not in reply + caplog.text


def test_metadata_is_logged_only_by_name(server, serve, tmp_path, caplog):
    log = tmp_path / "log.jsonl"
    gateway = serve(*classifier(server, tmp_path), log=log, log_columns=["Region"])
    gateway.ask("A review", metadata={"id": "7", "region": "north", "note": SECRET, SECRET: "1"})
    line = json.loads(log.read_text())
    assert (line["id"], line["region"]) == ("7", "north")
    assert "merger" not in log.read_text() + caplog.text


def test_a_log_is_private_also_after_rotation(server, tmp_path):
    log = tmp_path / "log.jsonl"
    with votesack.connect(*classifier(server, tmp_path), log=log, log_prompts=True) as served:
        for made_by_the_rotation in (None, 0o644, 0o640):
            log.replace(tmp_path / "log.1")
            if made_by_the_rotation:
                log.touch()
                log.chmod(made_by_the_rotation)
            served.decide(SECRET)
            # A group that may read it was somebody's choice.
            assert stat.S_IMODE(log.stat().st_mode) == (0o640 if made_by_the_rotation == 0o640 else 0o600)
