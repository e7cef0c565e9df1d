"""Held-out accuracy of the default selection, the honesty of its estimate, and what early exit saves.

Usage: python benchmarks/heldout.py FOLDER, where FOLDER holds data/ and reference/.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from check_references import cases

import votesack


def halves(folder: Path, case: dict[str, Any]) -> Iterator[tuple[Path, pl.DataFrame, pl.DataFrame]]:
    """For each seed: the members table, the rows to select on, and the rows to score on."""
    data = folder / "data" / case["pool"]
    votes = pl.read_csv(data / "votes.csv", infer_schema=False)
    for seed in range(case["seeds"]):
        order = np.random.default_rng(seed).permutation(len(votes))
        yield data / "members.csv", votes[order[: len(votes) // 2]], votes[order[len(votes) // 2 :]]


def run(members: Path, budget: float, seen: pl.DataFrame, new: pl.DataFrame) -> dict[str, Any]:
    result = votesack.select(members, budget, votes=seen)
    accuracy = np.mean(np.array(result.ensemble.predict(new.drop("truth"))) == new["truth"].to_numpy())
    cost_of, spent = dict(zip(result.members, result.ensemble.costs, strict=True)), []

    def ask(name: str, rows: np.ndarray) -> list[str | None]:
        spent.append(cost_of[name] * len(rows))
        return new[name].gather(rows).to_list()

    result.ensemble.decide_many(ask, len(new))
    return {
        "accuracy": accuracy,
        "bias": result.estimate.accuracy - accuracy,
        "covered": result.estimate.low <= accuracy <= result.estimate.high,
        "saving": 1 - sum(spent) / len(new) / result.cost if len(result.members) >= 3 else None,
        "seconds": result.seconds,
    }


def main(folder: Path) -> None:
    print(
        "| pool | budget | votesack | best single | Caruana | estimate's bias | early exit saves | seconds |"
    )
    runs, rows = [], []
    for case in cases(folder, "heldout"):
        own = [run(members, case["budget"], seen, new) for members, seen, new in halves(folder, case)]
        mean = pl.DataFrame(own, schema_overrides={"saving": pl.Float64}).mean().row(0, named=True)
        runs += own
        rows.append(
            [mean["accuracy"], case["best_single"], case["caruana"], mean["bias"], mean["saving"] or np.nan]
        )
        figures = " | ".join(f"{100 * it:.2f}" for it in rows[-1])
        print(f"| {case['pool']} | {case['budget']} | {figures} | {mean['seconds']:.1f} |", flush=True)
    print(f"| mean | | {' | '.join(f'{100 * it:.2f}' for it in np.nanmean(rows, axis=0))} | |")
    print(f"The interval covered it in {sum(it['covered'] for it in runs)} of {len(runs)} runs.")
    data = folder / "data" / "mmlu_pro"
    for budget in (30, 60, 150, 300):
        started = time.perf_counter()
        result = votesack.select(data / "members.csv", budget, votes=data / "votes.csv")
        seconds = time.perf_counter() - started
        print(
            f"mmlu_pro at {budget}: {seconds:.1f} s, {result.stop_reason}, hurried: {result.estimate.hurried}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
