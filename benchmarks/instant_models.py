"""A chat-completions server on 127.0.0.1 that answers at once. It prints its port.

POST /down/MODEL makes that model fail, in one of four ways for each call, until POST /up/MODEL.
"""

import asyncio
import json
import random
import socket
from typing import Any

from aiohttp import web

WORDS = [f"word{place} " for place in range(20)]
USAGE = {"prompt_tokens": 30, "completion_tokens": len(WORDS), "total_tokens": 30 + len(WORDS)}
SKILLS = {"small": 1.0, "medium": 1.3, "large": 2.0}

down: set[str] = set()


def label_choice(model: str, prompt: str) -> dict[str, Any]:
    """A review that ends in an even digit is positive, which the model sees through noise."""
    seen = SKILLS[model] * (1 - 2 * (int(prompt[-1]) % 2)) + random.Random(model + prompt).gauss()
    said, other = ("Positive", "Negative") if seen > 0 else ("Negative", "Positive")
    top = [
        {"token": said, "logprob": -0.7 / (1 + 4 * seen**2)},
        {"token": other, "logprob": -1 - 2 * abs(seen)},
    ]
    top += [{"token": word, "logprob": -20.0, "bytes": list(word.encode())} for word in WORDS[:18]]
    logprobs = {"content": [{**top[0], "top_logprobs": top}]}
    return {"message": {"role": "assistant", "content": said}, "logprobs": logprobs}


def events(envelope: dict[str, Any]) -> str:
    choices = [{"delta": {"role": "assistant", "content": word}} for word in WORDS]
    choices.append({"delta": {}, "finish_reason": "stop"})
    chunks = [{"choices": [{"index": 0, **own}]} for own in choices] + [{"choices": [], "usage": USAGE}]
    lines = [json.dumps({**envelope, "object": "chat.completion.chunk", **own}) for own in chunks]
    return "".join(f"data: {line}\n\n" for line in [*lines, "[DONE]"])


async def fail(request: web.Request) -> web.Response:
    way = random.choice(["error", "limit", "hang", "drop"])
    if way == "hang":
        await asyncio.sleep(10)
    if way == "drop" and request.transport:
        request.transport.abort()
    return (
        web.Response(status=429, headers={"Retry-After": "1"}) if way == "limit" else web.Response(status=500)
    )


async def complete(request: web.Request) -> web.Response:
    body = await request.json()
    envelope = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": body["model"]}
    if body["model"] in down:
        return await fail(request)
    if body.get("stream"):
        return web.Response(text=events(envelope), content_type="text/event-stream")
    choice = {"message": {"role": "assistant", "content": "".join(WORDS)}}
    if body.get("logprobs"):
        choice = label_choice(body["model"], body["messages"][-1]["content"])
    choices = [{"index": 0, "finish_reason": "stop", **choice}]
    return web.json_response({**envelope, "choices": choices, "usage": USAGE})


async def switch(request: web.Request) -> web.Response:
    (down.add if request.match_info["state"] == "down" else down.discard)(request.match_info["model"])
    return web.Response()


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_post("/{state:down|up}/{model}", switch)
    listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listening.getsockname()[1], flush=True)
    web.run_app(app, sock=listening, print=None, backlog=1024)
