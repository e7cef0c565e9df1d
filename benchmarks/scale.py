"""Time and memory of whole commands, on generated pools of growing size."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtri

COMMAND = str(Path(sys.executable).with_name("votesack"))


def timed(*arguments: object) -> tuple[float, float, str]:
    """Seconds, peak gigabytes and output of one command. A launcher keeps our own memory out of the count."""
    launcher = (
        "import resource, subprocess, sys, time; started = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True, stderr=subprocess.DEVNULL); "
        "print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", launcher, COMMAND, *map(str, arguments)], text=True
    )
    output, _, figures = printed.rstrip().rpartition("\n")
    seconds, gigabytes = map(float, figures.split())
    return seconds, gigabytes, output


@contextmanager
def busy(processes: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(processes)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def write_members(folder: Path, members: int) -> np.ndarray:
    """Cost rises with accuracy, and a budget of 300 buys about ten."""
    rng = np.random.default_rng(members)
    accuracy = rng.uniform(0.5, 0.85, members).round(5)
    cost = (10 * np.exp(6 * (accuracy - 0.5) + rng.normal(0, 0.3, members))).round(2)
    names = [f"m{place}" for place in range(members)]
    pl.DataFrame({"name": names, "cost": cost, "accuracy": accuracy}).write_csv(folder / "members.csv")
    return accuracy


def write_votes(folder: Path, accuracy: np.ndarray, examples: int, labels: int | None) -> None:
    """Members share a difficulty. With `labels` None, every row has labels of its own, as with free text."""
    rng = np.random.default_rng(examples)
    choices, ease = labels or 10, rng.normal(size=examples)
    truth = rng.integers(choices, size=examples)
    columns = {"truth": truth}
    for place, score in enumerate(ndtri(accuracy)):
        right = 0.6 * ease + 0.8 * rng.normal(size=examples) < score
        columns[f"m{place}"] = np.where(right, truth, (truth + rng.integers(1, choices, examples)) % choices)
    offsets = 0 if labels else np.arange(examples) * choices
    table = pl.DataFrame({name: (column + offsets).astype(np.int32) for name, column in columns.items()})
    table.write_csv(folder / "votes.csv")


def select(folder: Path, *flags: object) -> tuple[str, dict[str, Any]]:
    seconds, gigabytes, output = timed("select", folder / "members.csv", *flags, "--json")
    return f"{seconds:.1f} s, {gigabytes:.2f} GB", json.loads(output)


def under_load(quiet: dict[str, Any], folder: Path, *flags: object) -> str:
    with busy(4):
        _, loaded = select(folder, *flags)
    same = all(loaded[key] == quiet[key] for key in ("members", "accuracy", "expected_cost"))
    outcome = "the same ensemble" if same else f"{100 * (loaded['accuracy'] - quiet['accuracy']):+.2f} points"
    cut_short = loaded["stop_reason"] == "time-limit" or loaded["estimate"]["hurried"]
    return f"  beside four busy processes: {outcome}{', cut short' * cut_short}"


def main(*, quick: bool) -> None:
    shrink = 20 if quick else 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_members(folder, 30)
        for label, arguments in (
            ("--help", ["--help"]),
            ("a small select", ["select", folder / "members.csv", "--budget", 300]),
        ):
            print(f"{label}: {np.median([timed(*arguments)[0] for _ in range(2 if quick else 9)]):.2f} s")

        digits = Path(__file__).parents[1] / "examples/digits"
        flags = ("--votes", digits / "votes.csv", "--mean-budget", 0.8)
        spent, result = select(digits, *flags)
        print(f"a cascade on the digits: {spent}")
        if not quick:
            print(under_load(result, digits, *flags))

        write_members(folder, 100_000 // shrink)
        for budget in (300,) if quick else (300, 3000):
            spent, result = select(
                folder, "--objective", "binary", "--budget", budget, "--time-limit", 10 / shrink
            )
            facts = ", ".join(f"{key} {result[key]:.4g}" for key in ("seconds", "error", "error_bound"))
            print(f"binary, {100_000 // shrink:,} members at {budget}: {spent}; {result['status']}, {facts}")

        shapes = [(30, 100_000, 10), (30, 100_000, None), (1000, 100_000, 10)]
        for members, examples, labels in shapes[:1] if quick else shapes:
            write_votes(folder, write_members(folder, members), examples // shrink, labels)
            flags = ("--budget", 300, "--votes", folder / "votes.csv")
            spent, result = select(folder, *flags)
            estimate = result["estimate"]
            print(
                f"default, {members:,} × {examples // shrink:,} × {labels or 'free text'}: {spent}; search "
                f"{result['seconds']:.1f} s, {result['stop_reason']}, {estimate['accuracy']:.1%} against "
                f"{estimate['best_single']['accuracy']:.1%}, {estimate['folds']} folds",
                flush=True,
            )
        if not quick:
            print(under_load(result, folder, *flags))
