"""A jury of language models, chosen from recorded calls and served with an async client. It runs offline.

A mock chat-completions server on 127.0.0.1 stands in for the providers. In production one of its models turns
slow and another fails, and the cascade falls through to the next.
"""

import asyncio
import json
import math
import random
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, ClassVar

import votesack

LABELS = ["A", "B", "C", "D"]
PRICES = {"tiny": 1, "small": 3, "medium": 8, "large": 30}
SKILLS = {"tiny": 1.5, "small": 1.9, "medium": 2.2, "large": 3.0}


def truth_of(question: str) -> str:
    return random.Random(question).choice(LABELS)


class MockProvider(BaseHTTPRequestHandler):
    troubles: ClassVar[dict[str, str]] = {}

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model, question = request["model"], request["messages"][-1]["content"]
        if self.troubles.get(model) == "failing":
            self.send_error(503)
            return
        if self.troubles.get(model) == "slow":
            time.sleep(2)
        rng, skill = random.Random(model + question), SKILLS[model]
        scores = {label: skill * (skill * (label == truth_of(question)) + rng.gauss()) for label in LABELS}
        total = math.log(sum(map(math.exp, scores.values())))
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        top = [
            {"token": label, "logprob": scores[label] - total} for label in ranked[: request["top_logprobs"]]
        ]
        choice = {
            "message": {"content": ranked[0]},
            "logprobs": {"content": [{**top[0], "top_logprobs": top}]},
        }
        # A client that gave up has closed its end.
        with suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


async def post(port: int, request: dict[str, Any]) -> dict[str, Any]:
    """Just enough HTTP for the mock. Use your provider's async client here."""
    body = json.dumps(request).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        head, _, content = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if head.split()[1] != b"200":
        raise ConnectionError(head.splitlines()[0].decode())
    return json.loads(content)


async def ask(port: int, question: str, model: str) -> votesack.Answer:
    messages = [{"role": "user", "content": question}]
    reply = await post(port, {"model": model, "messages": messages, "logprobs": True, "top_logprobs": 3})
    choice = reply["choices"][0]
    top = choice["logprobs"]["content"][0]["top_logprobs"]
    chances = {entry["token"]: math.exp(entry["logprob"]) for entry in top}
    return votesack.Answer(choice["message"]["content"], probabilities=chances)


async def record(port: int, questions: list[str]) -> dict[str, list[Any]]:
    votes: dict[str, list[Any]] = {"truth": list(map(truth_of, questions))}
    for model in PRICES:
        answers = [await ask(port, question, model) for question in questions]
        votes[model] = [answer.label for answer in answers]
        votes |= {
            f"{model}_p_{label}": [answer.probabilities.get(label) for answer in answers] for label in LABELS
        }
    return votes


async def main(port: int) -> None:
    votes = await record(port, [f"Question {number}" for number in range(300)])
    members = {"name": list(PRICES), "cost": list(PRICES.values())}
    ensemble = votesack.select(members, votes=votes, mean_budget=10, labels=LABELS, estimate=False).ensemble
    print(*ensemble.rule.steps(), sep="\n")

    questions = [f"New question {number}" for number in range(4)]
    for troubles in ({}, dict(zip(ensemble.order[:-1], ("slow", "failing"), strict=False))):
        MockProvider.troubles = troubles
        print(f"\nTroubles: {troubles or 'none'}")
        options = {"timeout": 1, "on_error": "abstain", "parallel": True, "trace": True}
        calls = (ensemble.adecide(partial(ask, port, question), **options) for question in questions)
        for question, decision in zip(questions, await asyncio.gather(*calls), strict=True):
            print(f"truth {truth_of(question)}: {decision}")


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), MockProvider) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        asyncio.run(main(server.server_port))
        server.shutdown()
