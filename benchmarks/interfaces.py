"""Times each job through Python, the command line and HTTP, on small and large generated inputs."""

import asyncio
import json
import logging
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import gateway
import numpy as np
import polars as pl
import worlds
from scale import COMMAND, write_members, write_votes

import votesack

SMALL, LARGE, QUICK = 1_000, 50_000, 200
SHORT, LONG = 400, 100_000
MEMBERS = """
import votesack


def answer(row, errs_on):
    number = int(row["id"])
    is_wrong = number % errs_on == 0
    return votesack.Answer(["yes", "no"][number // 7 % 2 != is_wrong], 0.6 if is_wrong else 0.9)


async def small(row):
    return answer(row, 9)


async def large(row):
    return answer(row, 97)
"""


class Job(NamedTuple):
    """A command, whose flags are the keywords of the function of the same name."""

    command: str
    arguments: list[Any]
    options: dict[str, Any]

    def in_python(self) -> None:
        if self.command in ("predict", "evaluate"):
            getattr(votesack.load(self.arguments[0]), self.command)(self.arguments[1])
        else:
            name = {"truth": "infer_truth", "pool": "make_pool"}.get(self.command, self.command)
            getattr(votesack, name)(*self.arguments, **self.options)

    def as_a_command(self) -> None:
        line = [COMMAND, self.command]
        for argument in self.arguments:
            line += argument if isinstance(argument, list) else [argument]
        for name, value in self.options.items():
            flag = f"--{name.replace('_', '-')}"
            line += [flag] if value is True else [flag, ",".join(value) if isinstance(value, list) else value]
        subprocess.run(list(map(str, line)), check=True, capture_output=True)


def job(command: str, *arguments: Any, **options: Any) -> Job:
    return Job(command, list(arguments), options)


POOL, ROUTING = {"votes": "traffic.csv"}, {"inputs": ["topic", "prompt"], "mean_budget": 5}
JOBS = {
    "`select` from accuracies": job("select", "members.csv", budget=300),
    "`select`, a vote among 30": job("select", "members.csv", votes="votes.csv", budget=300),
    "`select`, a cascade": job("select", "five.csv", **POOL, mean_budget=5),
    "the same with `report`": job("select", "five.csv", **POOL, mean_budget=5, report="page.html"),
    "the same with `require`": job("select", "five.csv", **POOL, mean_budget=5, require="f1_macro >= 0.5"),
    "the same with `promise`": job("select", "five.csv", **POOL, mean_budget=5, promise=0.9),
    "`select`, a cascade with inputs": job("select", "five.csv", **POOL, **ROUTING),
    "`select`, a router on scores": job("select", "five.csv", votes="scores.csv", **ROUTING),
    "`frontier` of votes among 30": job("frontier", "members.csv", votes="votes.csv", budget=300),
    "`frontier` of cascades": job("frontier", "five.csv", **POOL, cascade=True),
    "`score`": job("score", "members.csv", ["m0", "m1", "m2"], votes="votes.csv"),
    "`predict`": job("predict", "cascade.json", "traffic.csv"),
    "`evaluate`": job("evaluate", "cascade.json", "traffic.csv"),
    "`truth`": job("truth", "answers.csv"),
    "`redundancy`": job("redundancy", "votes.csv"),
    "`collect`, a long table": job("collect", ["long.csv"], out="out"),
    "`record`, two members": job("record", "models.json", "data.csv", out="out"),
    "`label` under a promise": job(
        "label", "models.json", "data.csv", out="out", reference="large", promise=0.95
    ),
    "`pool`, three classifiers": job("pool", "pool.json", out="out"),
    "`run`, six selections": job("run", "experiment.json", out="out"),
    "`summary` of those": job("summary", "runs"),
    "`report` of those": job("report", "runs"),
    "`status`": job("status", "gateway"),
}


def write_inputs(rows: int) -> None:
    """Into the current folder."""
    world = worlds.World(np.random.default_rng(2027))
    write_votes(Path(), write_members(Path(), 30), rows, 10)
    pl.DataFrame(worlds.MEMBERS, strict=False).write_csv("five.csv")
    traffic = pl.DataFrame(worlds.mixed_traffic(world, rows).votes)
    traffic.write_csv("traffic.csv")
    pl.DataFrame(worlds.scored(worlds.mixed_traffic)(world, rows).votes).write_csv("scores.csv")
    votes = pl.read_csv("votes.csv")
    votes.drop("truth").write_csv("answers.csv")
    long = votes.with_row_index("task").unpivot(
        index=["task", "truth"], variable_name="member", value_name="label"
    )
    long.write_csv("long.csv")
    traffic.select("prompt").with_row_index("id").write_csv("data.csv")
    Path("timed_members.py").write_text(MEMBERS)
    costs = {"small": 1, "large": 10}
    members = {
        name: {"kind": "python", "function": f"timed_members:{name}", "cost": costs[name]} for name in costs
    }
    classifiers = ("GaussianNB", "RidgeClassifier", "DecisionTreeClassifier")
    configs = {
        "models": {"labels": ["yes", "no"], "members": members},
        "pool": {
            "data": "votes.csv",
            "members": {name: {"kind": "sklearn", "name": name} for name in classifiers},
        },
        "experiment": {
            "members": "members.csv",
            "votes": "votes.csv",
            "holdout": 0.5,
            "estimate": False,
            "grid": {"budget": [100, 300], "seed": [0, 1, 2]},
        },
    }
    for name, config in configs.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    votesack.select("five.csv", **POOL, mean_budget=5, estimate=False).ensemble.save("cascade.json")
    votesack.run("experiment.json", "runs")
    alone = votesack.select({"name": ["small"], "accuracy": [0.9]}).ensemble
    with votesack.connect(alone, "models.json", audit=0.1, reference="large", out="gateway") as live:
        for row in range(rows // 10):
            live.decide({"id": row, "prompt": "A review."})


def seconds_of(work: Callable[[], None], runs: int) -> float:
    """The median. Each run starts without an earlier one's folder, and so without its cache."""
    times = []
    for _ in range(runs):
        shutil.rmtree("out", ignore_errors=True)
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def job_times(rows: int, *, quick: bool) -> Iterator[list[float]]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs(rows)
        runs = 1 if quick or rows == LARGE else 3
        for own in JOBS.values():
            ways = [own.in_python] if quick else [own.in_python, own.as_a_command]
            yield [seconds_of(way, runs) for way in ways]


async def request_times(url: str, route: str, body: dict[str, Any], requests: int) -> float:
    """The median milliseconds of one client."""
    times = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {gateway.KEY}"}) as session:
        for _ in range(requests):
            started = time.perf_counter()
            async with session.post(f"{url}/v1/{route}", json={"model": "small", **body}) as response:
                assert response.status == 200, await response.text()
                await response.read()
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def requests_table(*, quick: bool) -> None:
    requests = 3 if quick else 300
    prompts = [f"Prove this theorem, {'and so on ' * (length // 10)}number 1" for length in (SHORT, LONG)]
    print(f"\n| one request, in ms | {SHORT:,} characters | {LONG:,} characters |")

    def over_http(title: str, url: str, route: str, **fields: Any) -> None:
        key = "input" if route == "responses" else "messages"
        bodies = ({key: [{"role": "user", "content": prompt}], **fields} for prompt in prompts)
        times = (asyncio.run(request_times(url, route, body, requests)) for body in bodies)
        print(f"| {title} |", " | ".join(f"{own:.2f}" for own in times), "|", flush=True)

    with gateway.models_and_ensembles() as (models, folder):
        over_http("the mock alone", models, "chat/completions")
        for name in ("router",) if quick else ("router", "cascade"):
            with votesack.connect(folder / f"{name}.json", folder / f"{name}-models.json") as live:
                times = (seconds_of(lambda own=own: live.decide(own), requests) for own in prompts)
                print(f"| a {name}, `connect` |", " | ".join(f"{1000 * own:.2f}" for own in times), "|")
            with gateway.served(folder, name) as (url, _):
                for title, route in (("chat", "chat/completions"), ("responses", "responses")):
                    over_http(f"a {name}, HTTP {title}", url, route)
                    over_http(f"a {name}, HTTP {title}, streamed", url, route, stream=True)


def first_use() -> float:
    program = "import votesack; votesack.select('members.csv', 1, votes='votes.csv')"
    with chdir(Path(__file__).parent.parent / "examples/digits"):
        return seconds_of(lambda: subprocess.run([sys.executable, "-c", program], check=True), 5)


def main(*, quick: bool) -> None:
    logging.getLogger("votesack").setLevel(logging.ERROR)
    sizes = [QUICK] if quick else [SMALL, LARGE]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        columns = [list(job_times(rows, quick=quick)) for rows in sizes]
    print("| seconds |", " | ".join(f"{rows:,} rows, Python | command" for rows in sizes), "|")
    for title, *times in zip(JOBS, *columns, strict=True):
        print(f"| {title} |", " | ".join(f"{own:.2f}" for pair in times for own in pair), "|")
    requests_table(quick=quick)
    if not quick:
        print(f"\nA new process imports votesack and selects a vote on the digits in {first_use():.2f} s.")
