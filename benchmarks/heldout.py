"""Held-out accuracy of the default selection, the honesty of its estimate, and what early exit saves."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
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
    }


def autogluon(peers: ModuleType, folder: Path, case: dict[str, Any]) -> float:
    accuracies = []
    for members, seen, new in halves(folder, case):
        # Read together, so that both halves share their label codes.
        pool = votesack.read_pool(members, pl.concat([seen, new]))
        parts = map(pool.take, np.split(np.arange(pool.examples), [len(seen)]))
        accuracies.append(peers.autogluon_heldout(*parts, case["budget"]))
    return float(np.mean(accuracies))


def main(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    print("| pool | budget | votesack | AutoGluon | Caruana | best single | bias | early exit saves |")
    covered, rows = [], []
    for case in cases(folder, "heldout")[: 1 if quick else None]:
        own = [run(members, case["budget"], seen, new) for members, seen, new in halves(folder, case)]
        mean = pl.DataFrame(own, schema_overrides={"saving": pl.Float64}).mean().row(0, named=True)
        covered += [run["covered"] for run in own]
        theirs = [autogluon(peers, folder, case) if peers else np.nan, case["caruana"], case["best_single"]]
        rows.append([mean["accuracy"], *theirs, mean["bias"], mean["saving"] or np.nan])
        print(f"| {case['pool']} | {case['budget']} | {percentages(rows[-1])} |", flush=True)
    print(f"| mean | | {percentages(np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan))} |")
    print(f"The interval covered the held-out accuracy in {sum(covered)} of {len(covered)} runs.")
    data = folder / "data" / "mmlu_pro"
    for budget in (30,) if quick else (30, 60, 150, 300):
        started = time.perf_counter()
        result = votesack.select(data / "members.csv", budget, votes=data / "votes.csv")
        print(
            f"mmlu_pro at {budget}: {time.perf_counter() - started:.1f} s, hurried: {result.estimate.hurried}"
        )


def percentages(shares: Iterable[float]) -> str:
    return " | ".join("–" if np.isnan(share) else f"{100 * share:.2f}" for share in shares)
