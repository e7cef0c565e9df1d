"""Promises, the drift check, and the time that serving takes."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from check_references import cases
from soft import halves, read, row

import votesack


def generated(rng: np.random.Generator, examples: int, *, confidences: bool = True) -> dict[str, Any]:
    """Five members that see one of four labels through noise, part of which they share."""
    truth, shared = rng.integers(4, size=examples), rng.normal(size=(examples, 4))
    table = {"truth": truth}
    for place, skill in enumerate((1.5, 1.7, 1.9, 2.1, 2.3)):
        seen = skill * np.eye(4)[truth] + 0.6 * shared + 0.8 * rng.normal(size=(examples, 4))
        table[f"m{place}"] = seen.argmax(axis=1)
        table |= {f"m{place}_confidence": np.diff(np.sort(seen)[:, -2:])[:, 0]} if confidences else {}
    return table


def promises(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    print("| pool | promise | answered | their accuracy | best single | trial |")
    table = []
    for case in cases(folder, "promise")[3 if quick else 0 :]:
        found = [
            votesack.select(seen, promise=case["promise"], estimate=False).ensemble.evaluate(new)
            for seen, new in halves(read(folder, case["pool"]), 1 if quick else case["seeds"])
        ]
        accuracy = np.mean([one.accuracy for one in found if one.coverage])
        table.append([np.mean([one.coverage for one in found]), accuracy, case["best_single"], case["trial"]])
        print(f"| {case['pool']} | {case['promise']} | {row(table[-1])} |", flush=True)
    print(f"| mean | | {row(np.mean(table, axis=0))} |")


def guarantees(*, quick: bool) -> None:
    rng, runs, members = (
        np.random.default_rng(0),
        2 if quick else 200,
        {"name": [f"m{place}" for place in range(5)]},
    )
    world = votesack.read_pool(members, generated(rng, 30_000))
    for examples, promise in ((100, 0.85), (1000, 0.95)):
        chosen = (
            votesack.select(members, votes=generated(rng, examples), promise=promise, estimate=False)
            for _ in range(runs)
        )
        found = [result.ensemble.evaluate(world) for result in chosen]
        broken, coverage = (
            sum((one.accuracy or 1) < promise for one in found),
            np.mean([one.coverage for one in found]),
        )
        print(
            f"{promise} on {examples} rows: broken in {broken} of {runs} runs, answering {coverage:.0%}",
            flush=True,
        )

    alarms = catches = 0
    for _ in range(runs):
        ensemble = votesack.select(
            members, votes=generated(rng, 1000, confidences=False), estimate=False
        ).ensemble
        new, victim = generated(rng, 500, confidences=False), rng.choice(ensemble.members)
        alarms += bool(ensemble.evaluate(new).drift)
        right = new[victim] == new["truth"]
        new[victim] = (new[victim] + (right & (rng.random(500) < 0.1 / right.mean()))) % 4
        catches += any(drift.member == victim for drift in ensemble.evaluate(new).drift)
    print(
        f"drift, chosen on 1,000 rows and checked on 500: {alarms} false alarms and {catches} catches "
        f"in {runs} runs"
    )

    covered, runs = 0, 1 if quick else 100
    for _ in range(runs):
        distinct = generated(rng, 80, confidences=False) | {"question": np.arange(80)}
        rows = np.repeat(np.arange(80), rng.integers(1, 10, 80))
        result = votesack.select(
            members, 3, votes={title: column[rows] for title, column in distinct.items()}, groups="question"
        )
        covered += result.estimate.low <= result.ensemble.right_on(world).mean() <= result.estimate.high
    print(f"with repeated rows and groups, the interval covered the truth in {covered} of {runs} tables")


def serving(*, quick: bool) -> None:
    table = generated(np.random.default_rng(0), 3000)
    names, calls = [f"m{place}" for place in range(5)], 100 if quick else 2000
    bare = [{name: str(table[name][row]) for name in names} for row in range(calls)]
    sure = [
        {name: votesack.Answer(labels[name], float(table[f"{name}_confidence"][row])) for name in names}
        for row, labels in enumerate(bare)
    ]
    for kind, rows, options in (
        ("vote", bare, {"evidence": "labels"}),
        ("soft", sure, {}),
        ("cascade", sure, {"mean_budget": 2.5}),
    ):
        ensemble = votesack.select(
            {"name": names}, votes=table, include=names, estimate=False, **options
        ).ensemble
        seconds = min(
            timeit.repeat(lambda own=ensemble, rows=rows: [own.decide(row.get) for row in rows], number=1)
        )
        print(f"{kind}: {1e6 * seconds / calls:.0f} µs a decision")
    with tempfile.TemporaryDirectory() as folder:
        ensemble.save(Path(folder, "e.json"))
        command = [sys.executable, "-c", "import votesack; votesack.load('e.json').decide(lambda name: '1')"]
        seconds = min(
            timeit.repeat(
                lambda: subprocess.run(command, cwd=folder, check=True), number=1, repeat=1 if quick else 9
            )
        )
    print(f"a process that loads it and decides once: {seconds:.2f} s")
