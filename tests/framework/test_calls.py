"""The one record of a call, the caller that fills it in, and a gateway route of one's own."""

import asyncio
import json
import time
from pathlib import Path

import pytest

import votesack
from chat import Raw, completion, noisy
from gateways import classifier
from votesack.data.call import Call
from votesack.gateway import app
from votesack.gateway.responder import Responder
from votesack.runtime.cache import Spending, open_cache
from votesack.runtime.caller import RECORDING, SERVING, Caller
from votesack.runtime.member import Member, ModelsConfig
from votesack.runtime.rows import Row


def member_of(server):
    return Member("small", ModelsConfig.model_validate(server.config("small", retries=1)), Path())


def made(caller, *prompts):
    member = caller.member
    requests = [member.request(Row(prompt=prompt), None) for prompt in prompts]
    calls = [member.cached_call(request, member.key(request)) for request in requests]

    async def main():
        await asyncio.gather(*map(caller.make, calls))
        await member.client.close()

    asyncio.run(main())
    return calls


@pytest.mark.parametrize("patience", [RECORDING, SERVING], ids=["recording", "serving"])
@pytest.mark.parametrize(
    ("reply", "outcome", "bill", "attempts"),
    [
        (completion("positive"), "answered", 1, 1),
        (completion(None, refusal="No."), "refused", 1, 1),
        (Raw(400), "rejected", None, 1),
        (Raw(500), "failed", None, 2),
    ],
)
def test_a_call_ends_alike_for_every_command(server, patience, reply, outcome, bill, attempts):
    server.respond = lambda heard: time.sleep(0.02) or reply
    (call,) = made(Caller(member_of(server), patience, whole=False), "A review")
    assert (call.outcome, call.bill, call.attempts) == (outcome, bill, attempts)
    assert call.tokens == (bill and (20, 2, 0))
    assert call.seconds >= 0.02


def test_a_cached_call_keeps_its_seconds_and_twins_share_it(server, tmp_path):
    server.respond = lambda heard: time.sleep(0.02) or noisy(heard)
    calls: list[Call] = []
    for _ in range(2):
        with open_cache(tmp_path) as cache:
            calls += made(Caller(member_of(server), RECORDING, whole=False, cache=cache), "Same", "Same")
    assert len(server.heard) == 1
    assert {(call.outcome, call.seconds) for call in calls} == {("answered", calls[0].seconds)}
    assert calls[0].seconds >= 0.02


def test_a_call_that_the_cap_leaves_out_is_no_failure(server):
    member = member_of(server)
    calls = made(Caller(member, RECORDING, whole=False, cap=Spending(1, [member])), "One", "Two")
    assert [(call.outcome, call.error) for call in calls] == [("answered", None), ("cancelled", None)]


def test_the_log_has_the_seconds_of_each_call(server, tmp_path):
    ensemble, config = classifier(server, tmp_path)
    server.respond = lambda heard: time.sleep(0.05) or (Raw(400) if heard.model == "small" else noisy(heard))
    with votesack.connect(ensemble, config, log=tmp_path / "log.jsonl") as served:
        served.decide("A review")
    seconds = json.loads((tmp_path / "log.jsonl").read_text())["decision"]["seconds"]
    assert seconds.keys() == {"small", "medium", "large"}
    assert min(seconds.values()) >= 0.05


class BareLabel(Responder):
    def as_chat(self, document):
        return {"messages": [{"role": "user", "content": document["text"]}]}

    def body_of(self, completion):
        return json.dumps(self.exchange.decision.label).encode()


def test_a_new_route_gets_the_key_the_limits_and_the_metrics(server, serve, tmp_path, monkeypatch):
    monkeypatch.setitem(app._DECIDING_ROUTES, "/label", BareLabel)
    monkeypatch.setenv("CLIENTS_KEY", "the-clients-key")
    gateway = serve(*classifier(server, tmp_path), api_key_env="CLIENTS_KEY", max_body=100)
    server.respond = lambda heard: completion("positive")
    key = {"Authorization": f"Bearer {gateway.key}"}
    assert gateway.send({"text": "A review"}, "/label", **key) == (200, '"positive"')
    assert gateway.send({"text": "A review"}, "/label")[0] == 401
    assert gateway.send({"text": "A review" * 20}, "/label", **key)[0] == 413
    assert gateway.metrics(3)["calls_total large"] == 1


def test_a_line_that_another_process_tore_costs_no_further_line(server, tmp_path):
    log = tmp_path / "log.jsonl"
    with votesack.connect(*classifier(server, tmp_path), log=log) as served:
        served.decide("A review")
        with log.open("a") as stream:
            stream.write('{"torn": ')
        served.decide("Another")
    assert [line.endswith("}") for line in log.read_text().splitlines()] == [True, False, True]
