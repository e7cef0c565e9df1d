"""This tree beside another checkout, such as the last release. The two take turns, in new processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any

import collecting
import numpy as np
from check_references import cases

TURNS = 3
# It uses only names that every release has. It prints the seconds of a second call, and the held-out value.
PROGRAM = """
import json, sys, time
import numpy as np
import votesack

data, function, inputs, options, budgets, seeds = json.loads(sys.argv[1])
pool = votesack.read_pool(f"{data}/members.csv", f"{data}/votes.csv", inputs=inputs)
for _ in range(2):
    started = time.perf_counter()
    getattr(votesack, function)(pool, **options)
    seconds = time.perf_counter() - started
values = []
for seed in range(seeds):
    seen, new = map(pool.take, np.array_split(np.random.default_rng(seed).permutation(pool.examples), 2))
    if function == "frontier":
        found = votesack.frontier(seen, cascade=True, estimate=False)
        tested = [result.ensemble.evaluate(new) for result in found]
        curve = sorted((own.mean_cost, own.value) for own in tested)
        values += np.interp(budgets, *zip(*curve)).tolist()
    else:
        found = (votesack.select(seen, mean_budget=budget, estimate=False) for budget in budgets)
        values += [result.ensemble.evaluate(new).value for result in found]
print(json.dumps([seconds, sum(values) / max(len(values), 1)]))
"""
# The slower kinds of log get fewer examples.
LOGS = [
    ("Inspect, JSON", collecting.write_inspect_json, 50_000),
    ("Inspect, `.eval`", collecting.write_inspect_archives, 15_000),
    ("Inspect, JSON with transcripts", partial(collecting.write_transcripts, suffix=".json"), 3_000),
    ("Inspect, `.eval` with transcripts", partial(collecting.write_transcripts, suffix=".eval"), 4_000),
]


def python_in(checkout: Path, *arguments: str) -> str:
    paths = os.pathsep.join(str(checkout.resolve() / folder) for folder in ("framework", "plugins"))
    environment = os.environ | {"PYTHONPATH": paths}
    ran = subprocess.run([sys.executable, *arguments], env=environment, text=True, capture_output=True)
    assert not ran.returncode, ran.stderr
    return ran.stdout


def selections(folder: Path, trees: list[Path], kind: str, *, quick: bool) -> None:
    """The frontier for the cases of `cascade`, and `select` for those of `routing`."""
    chosen, table = cases(folder, kind), []
    print(f"\n| {kind} | theirs, seconds | ours | times as fast | theirs, held out | ours |")
    for name in list(dict.fromkeys(case["pool"] for case in chosen))[: 1 if quick else None]:
        own = [case for case in chosen if case["pool"] == name]
        budgets = [case["mean_budget"] for case in own]
        call: list[Any] = ["frontier", None, {"cascade": True}]
        if kind == "routing":
            call = ["select", own[0]["inputs"], {"mean_budget": median_high(budgets)}]
        turns = []
        for seeds in [1] if quick else [3] + [0] * (TURNS - 1):
            job = json.dumps([str(folder / "data" / name), *call, budgets, seeds])
            turns.append([json.loads(python_in(tree, "-c", PROGRAM, job)) for tree in trees])
        seconds, values = np.min(turns, axis=0)[:, 0], np.array(turns[0])[:, 1]
        table.append([*seconds, *values])
        print_row(f"`{name}`", *table[-1])
    print_row("mean", *np.mean(table, axis=0))


def print_row(title: str, theirs: float, ours: float, *values: float) -> None:
    cells = [title, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}", *(f"{own:.2%}" for own in values)]
    print(f"| {' | '.join(cells)} |", flush=True)


def seconds_to_collect(checkout: Path, logs: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        python_in(checkout, "-m", "votesack", "collect", logs, "--out", out)
        return time.perf_counter() - started


def main(folder: Path, checkout: Path, *, quick: bool) -> None:
    """Each time is the least of its turns."""
    trees = [checkout, collecting.TREE]
    for kind in ("cascade", "routing"):
        selections(folder, trees, kind, quick=quick)
    print("\n| `collect` | theirs, seconds | ours | times as fast |")
    for title, write, examples in LOGS:
        quiz = collecting.Quiz(50 if quick else examples)
        with tempfile.TemporaryDirectory() as logs:
            write(Path(logs), quiz)
            turns = [[seconds_to_collect(tree, logs) for tree in trees] for _ in range(1 if quick else 2)]
        print_row(f"{title}: {collecting.MEMBERS * quiz.examples:,} answers", *np.min(turns, axis=0))
