"""Routing by inputs and learning from scores, beside the reference methods; and its time and memory."""

import json
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from statistics import median, median_high
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl
import worlds
from check_references import cases
from soft import halves, row

import votesack

REFERENCES = ("mixed_singles", "neighbours", "category", "router", "trial")
SIZES, MEMBERS, WORDS = (25_000, 50_000, 100_000), 10, 80
PROMPT_CHARACTERS = 2000


@cache
def read(folder: Path, name: str, inputs: tuple[str, ...]) -> votesack.Pool:
    """The input `words` is made up, and tells nothing."""
    data = folder / "data" / name
    votes: Any = data / "votes.csv"
    if "words" in inputs:
        votes = pl.read_csv(votes, infer_schema=False)
        words = worlds.random_words(np.random.default_rng(0), np.full(len(votes), 30))
        votes = votes.with_columns(words=pl.Series(words))
    return votesack.read_pool(data / "members.csv", votes, inputs=list(inputs))


def held_out(folder: Path, case: dict[str, Any], inputs: list[str]) -> Any:
    """The means of the accuracy or score, and of the cost as a share of the budget."""
    runs = []
    for seen, new in halves(read(folder, case["pool"], tuple(inputs)), case["seeds"]):
        found = votesack.select(seen, mean_budget=case["mean_budget"], estimate=False).ensemble.evaluate(new)
        runs.append((found.value, found.mean_cost / case["mean_budget"]))
    return np.mean(runs, axis=0)


def main(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    chosen = cases(folder, "routing")[8:9] if quick else cases(folder, "routing")
    _print_values(folder, chosen)
    print("| pool | select, with its estimate | cut short | saved | a decision |")
    for name in dict.fromkeys(case["pool"] for case in chosen):
        own = [case for case in chosen if case["pool"] == name]
        _print_times(folder, own[0], median_high(case["mean_budget"] for case in own))


def _print_values(folder: Path, chosen: list[dict[str, Any]]) -> None:
    titles = ["votesack", "cost / budget", "no inputs", "an id", "random words", *REFERENCES]
    print(f"| pool | mean budget | {' | '.join(titles)} |")
    table = []
    for case in chosen:
        idle = [held_out(folder, case, inputs)[0] for inputs in ([], ["id"], ["words"])]
        # Without prompts there are no neighbours, and the look-up stands in.
        theirs = [case.get(column, case["category"]) for column in REFERENCES]
        table.append([*held_out(folder, case, case["inputs"]), *idle, *theirs])
        print(f"| {case['pool']} | {case['mean_budget']} | {row(table[-1])} |", flush=True)
    ours, spent, plain, by_id, by_words, lottery, *_ = figures = np.array(table).T
    print(f"| mean | | {row(figures.mean(axis=1))} |")
    moved = max(np.abs(by_id - plain).max(), np.abs(by_words - plain).max())
    print(
        f"At worst {100 * (ours - lottery).min():+.2f} points beside the lottery, and {spent.max():.3f} "
        f"budgets. An input that tells nothing moves a case by at most {100 * moved:.2f} points.\n"
    )


def _print_times(folder: Path, case: dict[str, Any], budget: float) -> None:
    pool, seconds = read(folder, case["pool"], tuple(case["inputs"])), []
    for _ in range(3):
        started = time.perf_counter()
        result = votesack.select(pool, mean_budget=budget)
        seconds.append(time.perf_counter() - started)
    with TemporaryDirectory() as scratch:
        result.ensemble.save(path := Path(scratch) / "ensemble.json")
        size, ensemble = path.stat().st_size, votesack.load(path)
    examples = pl.read_csv(folder / "data" / case["pool"] / "votes.csv", infer_schema=False).head(300)
    cells = [f"{median(seconds):.1f} s", result.cut_short, f"{size / 1e3:.0f} kB"]
    print(f"| {case['pool']} | {' | '.join(map(str, cells))} | {1e3 * _routing(ensemble, examples):.2f} ms |")


def _routing(ensemble: votesack.Ensemble, examples: pl.DataFrame) -> float:
    """The median seconds until it says whom to ask, for prompts of 2,000 characters."""
    text = " ".join(examples["prompt"]) * 10 if "prompt" in examples else ""
    seconds = []
    for place, inputs in enumerate(examples.to_dicts()):
        inputs["prompt"] = text[place * 200 :][:PROMPT_CHARACTERS]
        started = time.perf_counter()
        ensemble.session(inputs)
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def generated(*, quick: bool) -> None:
    print(f"| prompts × {MEMBERS} members | read and select, with its estimate | cut short | peak memory |")
    for size in (2000,) if quick else SIZES:
        with TemporaryDirectory() as scratch:
            _write_pool(Path(scratch), size)
            seconds, cut_short, megabytes = _measured(Path(scratch))
        print(f"| {size:,} | {seconds:.1f} s | {cut_short} | {megabytes:.0f} MB |", flush=True)


def _measured(folder: Path) -> tuple[float, bool, float]:
    """The command, in a new process. Its memory includes its helpers', with shared pages counted once."""
    command = [sys.executable, "-m", "votesack", "select", "members.csv", "--votes", "votes.csv"]
    command += ["--inputs", "prompt", "--mean-budget", "5", "--json"]
    started, peak = time.perf_counter(), 0
    with (
        (folder / "result.json").open("w") as out,
        subprocess.Popen(command, cwd=folder, stdout=out) as process,
    ):
        while process.poll() is None:
            peak = max(peak, _kilobytes(process.pid))
            time.sleep(0.2)
    result = json.loads((folder / "result.json").read_text())
    cut_short = result["stop_reason"] == "time-limit" or result["estimate"]["hurried"]
    return time.perf_counter() - started, cut_short, peak / 1024


def _kilobytes(process: int | str) -> int:
    """On Linux."""
    try:
        own = Path(f"/proc/{process}/smaps_rollup").read_text().split("Pss:")[1].split()[0]
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    except (OSError, IndexError):
        return 0
    return int(own) + sum(map(_kilobytes, children))


def _write_pool(folder: Path, size: int) -> None:
    """Marks and confidences. A prompt has about 400 characters, whose first word tells its topic."""
    rng, names = np.random.default_rng(0), [f"m{place}" for place in range(MEMBERS)]
    topic = rng.integers(20, size=size)
    filler = worlds.random_words(rng, rng.integers(WORDS // 2, 3 * WORDS // 2, size))
    table = {"prompt": [f"topic{chr(97 + own)} {words}" for own, words in zip(topic, filler, strict=True)]}
    ease = rng.normal(size=size)
    for name, skill in zip(names, np.linspace(0, 1.5, MEMBERS), strict=True):
        margin = skill + rng.normal(0, 0.6, 20)[topic] + ease + rng.normal(size=size)
        table[f"{name}_score"] = (margin > 0).astype(int)
        table[f"{name}_confidence"] = (margin + rng.normal(0, 2, size)).round(3)
    pl.DataFrame(table).write_csv(folder / "votes.csv")
    pl.DataFrame({"name": names, "cost": np.geomspace(1, 30, MEMBERS)}).write_csv(folder / "members.csv")
