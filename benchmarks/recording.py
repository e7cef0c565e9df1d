"""The rate and the memory of `record` and `label`: against a mock on 127.0.0.1, and with instant members.

Run alone, this file is that mock.
"""

import asyncio
import json
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from aiohttp import web
from scale import timed

import votesack

CONCURRENCY, DELAY = 64, 0.1
RUNS = 3
# As many as a real server lists for each token.
TOP = [{"token": f"word{place}", "logprob": -5.0 - place, "bytes": [119] * 6} for place in range(18)]
TOP += [{"token": "Positive", "logprob": -0.2}, {"token": " negative", "logprob": -2.0}]
INSTANT_MEMBERS = """
import random

import votesack

draw = random.Random(0)
TRUTHS = [draw.choice([-1, 1]) for _ in range(4099)]
SEEN = [[draw.gauss(skill * truth) for truth in TRUTHS] for skill in (1, 1.5)]
SMALL, MEDIUM = ([votesack.Answer("yes" if seen > 0 else "no", abs(seen)) for seen in own] for own in SEEN)

async def small(row): return SMALL[int(row["id"]) % len(TRUTHS)]
async def medium(row): return MEDIUM[int(row["id"]) % len(TRUTHS)]
async def large(row): return "yes" if TRUTHS[int(row["id"]) % len(TRUTHS)] > 0 else "no"
"""


async def complete(request: web.Request) -> web.Response:
    """The request's own parameters say how long to take, and how many characters to write."""
    body = await request.json()
    await asyncio.sleep(body["delay"])
    prompt = body["messages"][-1]["content"]
    text = f"Positive. {(prompt + ' ') * (body['length'] // len(prompt))}"[: body["length"]]
    logprobs = {"content": [{**TOP[-2], "top_logprobs": TOP}]} if body.get("logprobs") else None
    choice = {"message": {"content": text}, "logprobs": logprobs, "finish_reason": "stop"}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 2}})


@contextmanager
def mock() -> Iterator[str]:
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}/v1"
        finally:
            server.terminate()


def record(
    url: str, rows: int, params: dict[str, Any], command: str = "record", **config: Any
) -> tuple[float, float]:
    """The whole command's seconds and peak megabytes, with an empty cache."""
    prices = {"input_per_million": 1, "output_per_million": 4}
    member = {"kind": "openai", "base_url": url, "model": "m", "concurrency": CONCURRENCY, "params": params}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "models.json").write_text(json.dumps({"members": {"m": member | prices}, **config}))
        (folder / "judges.py").write_text("async def length(row, answer): return len(answer) % 10")
        lines = (f"This is review number {row} of a product,positive\n" for row in range(rows))
        (folder / "data.csv").write_text("prompt,truth\n" + "".join(lines))
        alone = votesack.select({"name": ["m"], "accuracy": [0.9]}, estimate=False).ensemble
        alone.save(folder / "alone.json")
        options = ["--out", folder, *(["--ensemble", folder / "alone.json"] if command == "label" else [])]
        seconds, gigabytes, said = timed(command, folder / "models.json", folder / "data.csv", *options)
    assert f"{rows:,} rows" in said
    return seconds, 1024 * gigabytes


def main(*, quick: bool) -> None:
    labels = ["positive", "negative"]
    with mock() as url:
        print("| command | rows | whole command | calls a second | of the possible rate |")
        for command, rows in product(("record", "label"), (200,) if quick else (2_000, 20_000)):
            runs = [
                record(url, rows, {"delay": DELAY, "length": 9}, command, labels=labels)
                for _ in range(1 if quick else RUNS)
            ]
            seconds = statistics.median(run[0] for run in runs)
            share = rows / seconds / (CONCURRENCY / DELAY)
            print(
                f"| {command} | {rows:,} | {seconds:.1f} s | {rows / seconds:.0f} | {share:.0%} |", flush=True
            )

        sizes = [(100, 5_000)] if quick else [(10_000, 50), (10_000, 5_000), (100_000, 50), (100_000, 5_000)]
        print(
            "\n| answers |",
            " | ".join(f"{rows:,} rows × {length:,} characters" for rows, length in sizes),
            "|",
        )
        judge = {"kind": "python", "function": "judges:length"}
        for kind, config in {
            "labels": {"labels": labels},
            "free text": {},
            "judged": {"judge": judge},
        }.items():
            peaks = [record(url, rows, {"delay": 0, "length": length}, **config)[1] for rows, length in sizes]
            print(f"| {kind} |", " | ".join(f"{peak:.0f} MB" for peak in peaks), "|", flush=True)


def instant(*, quick: bool) -> None:
    """Members that answer at once, from a table, so that all the time is our own."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "instant.py").write_text(INSTANT_MEMBERS)
        members = {
            name: {"kind": "python", "function": f"instant:{name}", "cost": cost}
            for name, cost in {"small": 0.1, "medium": 1, "large": 10}.items()
        }

        def run(command: str, rows: int, names: list[str], *options: object) -> str:
            config = {"labels": ["yes", "no"], "members": {name: members[name] for name in names}}
            (folder / "models.json").write_text(json.dumps(config))
            lines = (f"{row},This is review number {row} of a product\n" for row in range(rows))
            (folder / "data.csv").write_text("id,prompt\n" + "".join(lines))
            shutil.rmtree(out := folder / "out", ignore_errors=True)
            seconds, gigabytes, said = timed(
                command, folder / "models.json", folder / "data.csv", "--out", out, *options
            )
            calls = int(re.search(r"([\d,]+) calls", said)[1].replace(",", ""))
            return f"{rows:,} | {calls:,} | {calls / seconds:,.0f} | {1024 * gigabytes:.0f} MB"

        run("record", 2000, [*members])
        tables = {"members": folder / "out/members.csv", "votes": folder / "out/votes.csv"}
        votesack.select(**tables, reference="large", mean_budget=1, estimate=False).ensemble.save(
            folder / "cascade.json"
        )
        jobs = {
            "record, three members": ("record", [*members]),
            "record, one member": ("record", ["small"]),
            "label, a cascade": ("label", [*members], "--ensemble", folder / "cascade.json"),
            "label, a promise": ("label", [*members], "--reference", "large", "--promise", 0.97),
        }
        print("| command | rows | calls | calls a second | peak memory |")
        sizes = [(title, 300 if quick else 100_000) for title in jobs]
        for title, rows in (
            sizes if quick else [*sizes, ("label, a cascade", 10**6), ("label, a promise", 10**6)]
        ):
            command, *rest = jobs[title]
            print(f"| {title} | {run(command, rows, *rest)} |", flush=True)


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    listening = socket.create_server(("127.0.0.1", 0))
    print(listening.getsockname()[1], flush=True)
    web.run_app(app, sock=listening, print=None)
