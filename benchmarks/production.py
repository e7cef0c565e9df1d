"""How much a promise answers, and the time that serving takes."""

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


def generated(rng: np.random.Generator, examples: int) -> dict[str, Any]:
    """Five members that see one of four labels through noise, part of which they share."""
    truth, shared = rng.integers(4, size=examples), rng.normal(size=(examples, 4))
    table = {"truth": truth}
    for place, skill in enumerate((1.5, 1.7, 1.9, 2.1, 2.3)):
        seen = skill * np.eye(4)[truth] + 0.6 * shared + 0.8 * rng.normal(size=(examples, 4))
        table[f"m{place}"] = seen.argmax(axis=1)
        table[f"m{place}_confidence"] = np.diff(np.sort(seen)[:, -2:])[:, 0]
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
        program = "import votesack; votesack.load('e.json').decide(lambda name: votesack.Answer('1', 0.5))"
        command = [sys.executable, "-c", program]
        seconds = min(
            timeit.repeat(
                lambda: subprocess.run(command, cwd=folder, check=True), number=1, repeat=1 if quick else 9
            )
        )
    print(f"a process that loads it and decides once: {seconds:.2f} s")
