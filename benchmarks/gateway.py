"""The delay and the rate of `serve` beside a bare proxy and LiteLLM's, and a soak test, all on 127.0.0.1."""

import asyncio
import itertools
import json
import os
import re
import secrets
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

import aiohttp
import numpy as np
from scale import COMMAND

import votesack

PRICES = {"small": 1, "medium": 3, "large": 10}
ROWS = 600
ROUNDS, CLIENTS, SOAK_CLIENTS = 5, 32, 200
FEW_CLIENTS, LONG_STREAM, RELOADS = 2, 200_000, 100
TIMED_ROUNDS, SECONDS = 9, 0.6
BARE = "a bare proxy"
KEY = f"sk-{secrets.token_hex(32)}"
# So that LiteLLM fetches nothing as it starts.
LOCAL_TO_LITELLM = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


class Case(NamedTuple):
    ensemble: str
    fields: dict[str, Any]
    """What a proxy must be sent to get the reply that the ensemble's members give."""


CASES = {
    "a router": Case("router", {}),
    "a router, streamed": Case("router", {"stream": True}),
    "a cascade": Case("cascade", {"logprobs": True, "top_logprobs": 20}),
}


def prompt_of(number: int) -> str:
    # The router reads a prompt's length too, so longer numbers would change the traffic.
    number %= ROWS
    return f"{'Prove this theorem' if number % 3 else 'Suggest a film'}, {'and so on ' * 40}number {number}"


def write_ensembles(folder: Path, url: str) -> None:
    """A router that reads the prompt, and a cascade on labels; each with its config."""
    members = {
        name: {"kind": "openai", "base_url": f"{url}/v1", "model": name, "cost": price}
        for name, price in PRICES.items()
    }
    labelled = {"members": members, "labels": ["positive", "negative"]}
    (folder / "router-models.json").write_text(json.dumps({"members": members}))
    (folder / "cascade-models.json").write_text(json.dumps(labelled))
    rows = range(ROWS)
    prompts = list(map(prompt_of, rows))
    data = {"prompt": prompts, "truth": [labelled["labels"][row % 2] for row in rows]}
    pool = votesack.record(labelled, data, folder / "pool")
    votesack.select(pool, mean_budget=3, estimate=False).ensemble.save(folder / "cascade.json")
    votes = {
        "prompt": prompts,
        "small_score": [row % 3 == 0 or row % 5 == 0 for row in rows],
        "large_score": [row % 20 > 0 for row in rows],
    }
    costs = {"name": ["small", "large"], "cost": [1, 10]}
    result = votesack.select(costs, votes=votes, inputs=["prompt"], mean_budget=7.5, estimate=False)
    result.ensemble.save(folder / "router.json")


@contextmanager
def running(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def listening(script: str, *arguments: str) -> Iterator[tuple[str, int]]:
    """The address and the process id of a server beside this file, which prints its port."""
    with running(
        [sys.executable, Path(__file__).with_name(script), *arguments], stdout=subprocess.PIPE
    ) as own:
        yield f"http://127.0.0.1:{own.stdout.readline().strip()}", own.pid


@contextmanager
def models_and_ensembles() -> Iterator[tuple[str, Path]]:
    with listening("instant_models.py") as (url, _), tempfile.TemporaryDirectory() as folder:
        write_ensembles(Path(folder), url)
        yield url, Path(folder)


def served(folder: Path, name: str, *flags: str) -> AbstractContextManager[tuple[str, int]]:
    """One of the ensembles, with a log."""
    return serving(
        folder / f"{name}.json", folder / f"{name}-models.json", "--log", folder / f"{name}.jsonl", *flags
    )


@contextmanager
def serving(*arguments: Any) -> Iterator[tuple[str, int]]:
    """Its address and its process id. It checks a key."""
    command = [COMMAND, "serve", *arguments, "--port", 0, "--api-key-env", "GATEWAY_KEY"]
    with running(command, env=os.environ | {"GATEWAY_KEY": KEY}, stderr=subprocess.PIPE) as process:
        found = next(filter(None, (re.search(r"at (http://.*)/v1", line) for line in process.stderr)))
        # Or its pipe would fill up.
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield found[1], process.pid


@contextmanager
def litellm(folder: Path, url: str) -> Iterator[tuple[str, int]]:
    model = {"model": "openai/small", "api_base": f"{url}/v1", "api_key": "none"}
    # JSON is YAML.
    config = folder / "litellm.yaml"
    config.write_text(json.dumps({"model_list": [{"model_name": "small", "litellm_params": model}]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(COMMAND).with_name("litellm"), "--config", config, "--host", "127.0.0.1", "--port", port]
    environment = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL_TO_LITELLM}
    environment |= {"LITELLM_LOG": "ERROR", "LITELLM_MASTER_KEY": KEY}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running([*command, "--telemetry", "False"], env=environment, **quiet) as process:
        for _ in range(120):
            time.sleep(1)
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health/liveliness", timeout=5):
                break
            assert process.poll() is None, "LiteLLM's proxy did not start"
        yield f"http://127.0.0.1:{port}", process.pid


async def load(
    url: str, fields: Callable[[int], dict[str, Any]], clients: int, seconds: float
) -> tuple[list[float], Counter[str]]:
    """Each client sends one request after another. The times of all, and how they ended."""
    times: list[float] = []
    endings: Counter[str] = Counter()
    numbers, end = itertools.count(), time.perf_counter() + seconds

    async def client(session: aiohttp.ClientSession) -> None:
        while (started := time.perf_counter()) < end:
            messages = [{"role": "user", "content": prompt_of(number := next(numbers))}]
            body = {"model": "small", "messages": messages, **fields(number)}
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                text = await response.text()
            times.append(time.perf_counter() - started)
            is_whole = not body.get("stream") or text.endswith("[DONE]\n\n")
            is_answer = response.status == 200 and is_whole and re.search(r'"content": ?"\w', text)
            endings["answered" if is_answer else f"{response.status} {text[:200]}"] += 1

    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return times, endings


class Speed(NamedTuple):
    delay: float
    """The median milliseconds for one client."""
    rate: float
    """The requests a second for many clients."""
    work: float
    """The server's milliseconds of CPU time for each of those requests."""


def cpu_seconds(process: int | None) -> float:
    tasks = Path(f"/proc/{process}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def measured(url: str, process: int | None, fields: dict[str, Any], seconds: float) -> Speed:
    alone, endings = asyncio.run(load(url, lambda _: fields, 1, seconds / 2))
    started, worked = time.perf_counter(), cpu_seconds(process)
    crowd, more_endings = asyncio.run(load(url, lambda _: fields, CLIENTS, seconds))
    rate = len(crowd) / (time.perf_counter() - started)
    assert set(endings + more_endings) == {"answered"}, endings + more_endings
    return Speed(1000 * statistics.median(alone), rate, 1000 * (cpu_seconds(process) - worked) / len(crowd))


def beside_litellm(*, quick: bool, has_peers: bool) -> None:
    with ExitStack() as stack:
        url, folder = stack.enter_context(models_and_ensembles())
        ours = {name: stack.enter_context(served(folder, name)) for name in ("router", "cascade")}
        proxies = {BARE: stack.enter_context(listening("bare_proxy.py", url))}
        if has_peers:
            proxies[f"LiteLLM {version('litellm')}"] = stack.enter_context(litellm(folder, url))
        print("| serving | through | ms added | requests a second | ms of CPU | delay / bare | bare / rate |")
        for title, case in CASES.items():
            # The ensemble asks for log probabilities by itself.
            own_fields = {name: value for name, value in case.fields.items() if name == "stream"}
            targets = {"nothing": (url, None, case.fields), "votesack": (*ours[case.ensemble], own_fields)}
            targets |= {name: (*proxy, case.fields) for name, proxy in proxies.items()}
            # In turns, so that a slow spell of the machine falls on all. The first round warms them up.
            rounds = [
                {name: measured(*target, 0.1 if quick else SECONDS) for name, target in targets.items()}
                for _ in range(2 if quick else 1 + TIMED_ROUNDS)
            ][1:]
            direct, bare = (np.array([own[name] for own in rounds]) for name in ("nothing", BARE))
            for name in targets:
                delays, rates, work = np.array([own[name] for own in rounds]).T
                added = delays - direct[:, 0]
                figures = [added, rates, work, added / (bare[:, 0] - direct[:, 0]), bare[:, 1] / rates]
                row = "{:.2f} | {:,.0f} | {:.2f} | {:.2f} | {:.2f}".format(*np.median(figures, axis=1))
                print(f"| {title} | {name} | {row} |", flush=True)
        asked = [len(line["decision"]["asked"]) for line in lines_in(folder / "cascade.jsonl")]
        print(f"The cascade asked {statistics.mean(asked):.2f} members for a request.")


def lines_in(log: Path) -> list[dict[str, Any]]:
    with log.open() as stream:
        return list(map(json.loads, stream))


def megabytes(process: int) -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1024


async def outage(url: str, process: int, seconds: float) -> list[float]:
    """`small` is down for the middle third. The gateway's memory after each twelfth."""
    memory = []
    async with aiohttp.ClientSession() as session:
        for twelfth in range(12):
            (await session.post(f"{url}/{'down' if 4 <= twelfth < 8 else 'up'}/small")).release()
            await asyncio.sleep(seconds / 12)
            memory.append(megabytes(process))
    return memory


def soak(*, quick: bool) -> None:
    seconds, clients = (2, 10) if quick else (120, SOAK_CLIENTS)

    async def together(address: str, url: str, process: int) -> tuple[Any, list[float]]:
        traffic = load(address, lambda number: {"stream": number % 2 == 0}, clients, seconds)
        return await asyncio.gather(traffic, outage(url, process, seconds))

    print(f"| {clients} clients for {seconds} s | requests | answered | lines | with a failure | MB |")
    with models_and_ensembles() as (url, folder):
        for name in ("router", "cascade"):
            with served(folder, name, "--set", "members.small.timeout=2") as (address, process):
                (times, endings), memory = asyncio.run(together(address, url, process))
            decisions = [line["decision"] for line in lines_in(folder / f"{name}.jsonl")]
            failed = sum(bool(own["failed"]) for own in decisions)
            counts = " | ".join(
                f"{own:,}" for own in (len(times), endings["answered"], len(decisions), failed)
            )
            print(f"| a {name} | {counts} | {' '.join(f'{own:.0f}' for own in memory)} |", flush=True)
            assert len(times) == endings["answered"] == len(decisions), endings
            assert quick or (failed and any(own["member"] == "small" for own in decisions[-100:]))


def learning(*, quick: bool) -> None:
    """The slowest replies while it learns, its memory, and reloads under load."""
    seconds, requests, reloads = (0.2, 1, 2) if quick else (10, LONG_STREAM, RELOADS)
    with models_and_ensembles() as (_, folder):
        config = folder / "cascade-models.json"

        def promising(out: str, *flags: Any) -> Any:
            return serving(config, "--reference", "large", "--promise", 0.9, "--out", folder / out, *flags)

        print(f"| {FEW_CLIENTS} clients for {seconds} s | median ms | 99th percentile | times learned |")
        for turn in range(1 if quick else ROUNDS):
            with promising(f"learned{turn}") as (address, _):
                times = {"learning": asyncio.run(load(address, lambda _: {}, FEW_CLIENTS, seconds))[0]}
            _, *learned = changes = votesack.status(folder / f"learned{turn}").changes
            with serving(folder / f"learned{turn}/ensembles/{changes[-1].version}.json", config) as (
                address,
                _,
            ):
                times["its last ensemble"] = asyncio.run(load(address, lambda _: {}, FEW_CLIENTS, seconds))[0]
            for title, own in times.items():
                median, slow = 1000 * np.percentile(own, [50, 99])
                print(
                    f"| {title} | {median:.2f} | {slow:.2f} | {len(learned) * (title == 'learning')} |",
                    flush=True,
                )

        with promising("long") as (address, process):
            learner = int(Path(f"/proc/{process}/task/{process}/children").read_text().split()[0])
            print("| requests | the gateway's MB | the learner's |")
            sent = 0
            while sent < requests:
                sent += len(asyncio.run(load(address, lambda _: {}, CLIENTS, 2 * seconds))[0])
                print(f"| {sent:,} | {megabytes(process):.0f} | {megabytes(learner):.0f} |", flush=True)

        for workers in (1,) if quick else (1, 2):
            with served(folder, "cascade", "--workers", str(workers)) as (address, process):
                endings = asyncio.run(reloading(address, process, folder, reloads))
            print(
                f"{reloads} reloads with {workers} workers and {CLIENTS} clients: {dict(endings)}", flush=True
            )
            assert set(endings) == {"answered"}


async def reloading(address: str, process: int, folder: Path, reloads: int) -> Counter[str]:
    """Each reload has another price, so that members are bound anew."""
    path = folder / "cascade-models.json"
    config = json.loads(path.read_text())
    traffic = asyncio.create_task(
        load(address, lambda number: {"stream": number % 2 == 0}, CLIENTS, 0.25 * reloads)
    )
    for turn in range(reloads):
        config["members"]["small"]["cost"] = 1 + turn / 1000
        path.with_suffix(".new").write_text(json.dumps(config))
        path.with_suffix(".new").replace(path)
        os.kill(process, signal.SIGHUP)
        await asyncio.sleep(0.2)
    return (await traffic)[1]
