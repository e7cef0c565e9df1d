"""Held-out values of each metric with confidences and probabilities, beside the reference methods."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl
from check_references import cases

import votesack

COLUMNS = ("best_single", "averaged", "stacked", "trial")


@cache
def read(folder: Path, name: str) -> votesack.Pool:
    return votesack.read_pool(folder / "data" / name / "members.csv", folder / "data" / name / "votes.csv")


def halves(pool: votesack.Pool, seeds: int, first: int = 0) -> Iterator[tuple[votesack.Pool, votesack.Pool]]:
    for seed in range(first, first + seeds):
        order = np.random.default_rng(seed).permutation(pool.examples)
        yield pool.take(order[: pool.examples // 2]), pool.take(order[pool.examples // 2 :])


def held_out(pool: votesack.Pool, case: dict[str, Any], first_seed: int = 0) -> float:
    # The references clip probabilities at 1e-4.
    metric = votesack.plugin.Metric.of(
        {"kind": "log_loss", "clip": 1e-4} if case["metric"] == "log_loss" else case["metric"]
    )
    values = [
        metric.value(
            votesack.select(seen, case["budget"], metric=metric, estimate=False).ensemble.outcomes(
                new, metric
            )
        )
        for seen, new in halves(pool, case["seeds"], first_seed)
    ]
    return float(np.mean(values))


def robustness(folder: Path, case: dict[str, Any]) -> list[float]:
    """Accuracy with labels only; chosen with details but served bare; with them; transformed; and with
    noise."""
    data = folder / "data" / case["pool"]
    table = pl.read_csv(data / "votes.csv", infer_schema=False)
    pool = read(folder, case["pool"])
    bare = votesack.read_pool(pool, evidence="labels")
    labels = table.select("truth").with_columns(
        pl.Series(name, np.array([*pool.votes.labels, ""])[codes])
        for name, codes in zip(pool.names, pool.votes.codes, strict=True)
    )
    rng, sure = np.random.default_rng(0), pl.col("^.*_confidence$").cast(pl.Float64)
    noise = labels.with_columns(
        pl.Series(f"{name}_confidence", rng.random(len(labels))) for name in pool.names
    )
    logged, noisy = (
        votesack.read_pool(data / "members.csv", votes)
        for votes in (table.with_columns((sure * 100 + 1).log()), noise)
    )

    def accuracy(chosen_on: votesack.Pool, served_on: votesack.Pool) -> float:
        splits = zip(halves(chosen_on, case["seeds"]), halves(served_on, case["seeds"]), strict=True)
        return float(
            np.mean(
                [
                    votesack.select(seen, case["budget"], estimate=False).ensemble.right_on(new).mean()
                    for (seen, _), (_, new) in splits
                ]
            )
        )

    return [
        accuracy(*pair)
        for pair in ((bare, bare), (pool, bare), (pool, pool), (logged, logged), (noisy, noisy))
    ]


def main(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    print(f"| pool | budget | metric | votesack | {' | '.join(COLUMNS)} |")
    by_metric, chosen = defaultdict(list), cases(folder, "soft")[8:9] if quick else cases(folder, "soft")
    for case in chosen:
        figures = [held_out(read(folder, case["pool"]), case), *(case[column] for column in COLUMNS)]
        by_metric[case["metric"]].append(figures)
        print(f"| {case['pool']} | {case['budget']} | {case['metric']} | {row(figures)} |", flush=True)
    for metric, figures in by_metric.items():
        print(f"| mean | | {metric} | {row(np.mean(figures, axis=0))} |")
    if not quick:
        print("| pool | budget | labels only | served bare | as recorded | logarithms | noise |")
        table = []
        for case in (case for case in chosen if case["metric"] == "accuracy"):
            # Serving bare labels is the point here, and each one would warn.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                table.append(robustness(folder, case))
            print(f"| {case['pool']} | {case['budget']} | {row(table[-1])} |", flush=True)
        print(f"| mean | | {row(np.mean(table, axis=0))} |")


def row(figures: Any) -> str:
    return " | ".join(f"{figure:.4f}" for figure in figures)
