"""A gateway on 127.0.0.1 with OpenAI's own client, and ensembles to put behind it."""

import asyncio
import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache

import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import votesack
from chat import completion, reviews
from votesack.gateway.app import gateway
from votesack.gateway.settings import GatewaySettings
from votesack.runtime.lineup import LiveOptions
from votesack.runtime.live import LiveEnsemble

ROWS = 120
PRICES = {"small": 1, "medium": 3, "large": 10}


def user(prompt):
    return [{"role": "user", "content": prompt}]


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise TimeoutError


@dataclass
class Gateway:
    port: int
    key: str = "the-clients-key"

    def __post_init__(self):
        self.options = {"base_url": f"http://127.0.0.1:{self.port}/v1", "api_key": self.key, "max_retries": 0}
        # It speaks plain HTTP, and loading certificates would take longer than most tests.
        self.client = openai.OpenAI(**self.options, http_client=openai.DefaultHttpxClient(verify=False))

    def ask(self, prompt, **fields):
        """The completion or the stream, and the headers."""
        messages = user(prompt) if isinstance(prompt, str) else prompt
        raw = self.client.chat.completions.with_raw_response.create(model="any", messages=messages, **fields)
        return raw.parse(), raw.headers

    def send(self, body=None, path="/v1/chat/completions", **headers):
        """Without a client's help: the status and the text."""
        with closing(self.start(body, path, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def start(self, body=None, path="/v1/chat/completions", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def metrics(self, requests=0):
        """Once so many requests are counted, which happens just after their replies."""
        found = {}

        def is_complete():
            _, text = self.send(path="/metrics", Authorization=f"Bearer {self.key}")
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    found[" ".join([sample.name.removeprefix("votesack_"), *sample.labels.values()])] = (
                        sample.value
                    )
            return (
                sum(count for name, count in found.items() if name.startswith("requests_total")) >= requests
            )

        wait_until(is_complete)
        return found


class _Server(uvicorn.Server):
    """Stops as soon as it is told to, whereas uvicorn's own takes 0.2 s."""

    def __init__(self, app):
        super().__init__(uvicorn.Config(app, log_config=None, ws="none"))
        self.stopping = threading.Event()

    async def main_loop(self):
        await asyncio.to_thread(self.stopping.wait)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        await asyncio.gather(*self.server_state.tasks, return_exceptions=True)
        await self.lifespan.shutdown()


@contextmanager
def running_gateway(ensemble, config, **options):
    usual = {name: votesack.serve.__kwdefaults__[name] for name in GatewaySettings.model_fields}
    shared = {name: options.pop(name) for name in LiveOptions.model_fields if name in options}
    live = LiveEnsemble(ensemble, config, LiveOptions(**shared))
    server = _Server(gateway(live, GatewaySettings(**usual | options)))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=[[listening]], daemon=True)
        thread.start()
        running = Gateway(listening.getsockname()[1])
        running.live = live
        try:
            yield running
        finally:
            running.client.close()
            server.stopping.set()
            thread.join(30)


def priced(server, **config):
    members = {
        model: server.member(model, input_per_million=price, output_per_million=price)
        for model, price in PRICES.items()
    }
    return server.config() | {"members": members, **config}


_recordings = {}


def recording(server, folder, config, data):
    """The pool in `folder`/pool, and the bodies that were sent for it. Each is recorded once in a process."""
    key, folder = (server.respond, json.dumps([config, data]).replace(server.url, "")), folder / "pool"
    if key not in _recordings:
        pool = votesack.record(config, data, folder)
        bodies = {json.dumps(heard.body) for heard in server.take()}
        _recordings[key] = pool, bodies, {path.name: path.read_bytes() for path in folder.glob("*.csv")}
    pool, bodies, tables = _recordings[key]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in tables.items():
        (folder / name).write_bytes(content)
    return pool, bodies


def classifier(server, folder, config=None, **options):
    """An ensemble on labels, and its config. By default it asks all three."""
    config = config or priced(server)
    pool, _ = recording(server, folder, config, reviews(ROWS))
    options = options or {"include": list(PRICES), "quorum": 3}
    return votesack.select(pool, estimate=False, **options).ensemble, config


def topics(count=ROWS):
    """`small` is good at chat, and `large` at maths."""
    topic = ["chat" if row % 2 else "maths" for row in range(count)]
    verbs = {"chat": "Suggest a film for evening", "maths": "Prove the secret theorem"}
    return {"prompt": [f"{verbs[own]} {row}" for row, own in enumerate(topic)], "topic": topic}


def essay(heard):
    return completion(f"An essay by {heard.model}.")


@cache
def _router(inputs):
    votes = topics()
    for name, subject in (("small", "chat"), ("large", "maths")):
        votes[f"{name}_score"] = [own == subject for own in votes["topic"]]
    members = {"name": ["small", "large"], "cost": [1, 10]}
    return votesack.select(members, votes=votes, inputs=list(inputs), estimate=False, mean_budget=8).ensemble


def router(server, inputs=("topic",)):
    """An ensemble that serves one member's answer whole, and its config."""
    server.respond = essay
    prices = {"small": 1e6 / 22, "large": 1e7 / 22}
    config = {
        name: server.member(name, input_per_million=price, output_per_million=price)
        for name, price in prices.items()
    }
    return _router(tuple(inputs)), {"members": config}
