"""A chat-completions server on 127.0.0.1 that does as a test tells it, and configs and data to go with it."""

import json
import math
import random
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LABELS = ["positive", "negative"]
SKILLS = {"small": 0.8, "medium": 1.2, "large": 2.0}


def token(text, chance=1.0, others=None):
    listed = {text: chance, **(others or {})}
    top = [{"token": own, "logprob": math.log(value)} for own, value in listed.items()]
    return {**top[0], "top_logprobs": top}


def completion(content, tokens=None, *, ending="stop", usage=(20, 2), **message):
    choice = {
        "message": {"role": "assistant", "content": content, **message},
        "logprobs": tokens and {"content": tokens},
        "finish_reason": ending,
    }
    if isinstance(usage, tuple):
        usage = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return {"choices": [choice], "usage": usage}


def chunk(content=None, *, ending=None, **delta):
    delta = delta if content is None else {"content": content, **delta}
    return {"id": "streamed", "choices": [{"index": 0, "delta": delta, "finish_reason": ending}]}


def last_chunks(ending="stop", usage=(20, 2)):
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return [chunk(ending=ending), {"choices": [], "usage": counts}, "[DONE]"]


def truth_of(prompt):
    return random.Random(prompt).choice(LABELS)


def reviews(count, start=0):
    prompts = [f"Review number {number}" for number in range(start, start + count)]
    return {
        "id": [f"r{start + row}" for row in range(count)],
        "prompt": prompts,
        "truth": list(map(truth_of, prompts)),
    }


def noisy(heard):
    """Sees the truth through noise that is fixed by the model and the prompt."""
    skill = SKILLS.get(heard.model, 1)
    seen = skill * (1 if truth_of(heard.prompt) == "positive" else -1)
    seen += random.Random(heard.model + heard.prompt).gauss()
    chance = 1 / (1 + math.exp(-abs(seen) * skill))
    said, other = ("Positive", " negative") if seen > 0 else ("Negative", " positive")
    return completion(said, [token(said, chance, {other: 1 - chance})], usage=(len(heard.prompt), 2))


@dataclass
class Heard:
    body: dict
    headers: dict
    path: str
    attempt: int
    """1 the first time that this model gets this prompt."""
    connection: socket.socket
    time: float = field(default_factory=time.monotonic)

    @property
    def model(self):
        return self.body["model"]

    @property
    def prompt(self):
        return [own["content"] for own in self.body["messages"] if own["role"] == "user"][-1]

    def is_dropped(self):
        """Waits for the caller to close the connection."""
        self.connection.settimeout(30)
        return self.connection.recv(1) == b""


@dataclass
class Raw:
    status: int
    content: object = ""
    headers: dict = field(default_factory=dict)


class ChatServer(ThreadingHTTPServer):
    """`respond` takes a `Heard`, and gives a completion, a `Raw`, chunks one by one, or None to hang up."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.respond = noisy
        self.heard = []
        self.lock = threading.Lock()
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def hang(self):
        self.released.wait(60)

    def member(self, model, **options):
        prices = {} if options.keys() & {"cost", "input_per_million", "cost_per_second"} else {"cost": 1}
        return {"kind": "openai", "base_url": self.url, "model": model, **prices, **options}

    def config(self, *models, **options):
        return {"labels": LABELS, "members": {model: self.member(model, **options) for model in models}}

    def take(self):
        """What was heard since the last time."""
        with self.lock:
            heard, self.heard = self.heard, []
        return heard

    def handle_error(self, request, client_address):
        """Clients that time out or are killed leave broken connections."""

    def __exit__(self, *details):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            attempt = 1 + sum(own.body == body for own in self.server.heard)
            self.server.heard.append(
                heard := Heard(body, dict(self.headers), self.path, attempt, self.connection)
            )
        reply = self.server.respond(heard)
        self.close_connection = reply is None
        with suppress(ConnectionError):
            if isinstance(reply, Iterator):
                self._stream(reply)
            elif reply is not None:
                self._send(reply if isinstance(reply, Raw) else Raw(200, reply))

    def _stream(self, chunks):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        for own in chunks:
            data = own if isinstance(own, str) else json.dumps(own)
            self.wfile.write(f": a comment\r\ndata: {data}\r\n\r\n".encode())

    def _send(self, raw):
        content = (raw.content if isinstance(raw.content, str) else json.dumps(raw.content)).encode()
        self.close_connection = "Content-Length" in raw.headers
        self.send_response(raw.status)
        for name, value in {"Content-Length": len(content), **raw.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
