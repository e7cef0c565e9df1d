"""Held-out accuracy of the default selection, the honesty of its estimate, and what early exit saves."""

import tempfile
import time
import tomllib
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


def study(folder: Path, chosen: list[dict[str, Any]]) -> list[votesack.Run]:
    """The runs of heldout.toml, for these cases."""
    config = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    budgets = {(case["pool"], case["budget"]) for case in chosen}
    config["grid"]["pool"] = [
        pool | {"budget": own}
        for pool in config["grid"]["pool"]
        if (own := [budget for budget in pool["budget"] if (pool["name"], budget) in budgets])
    ]
    with tempfile.TemporaryDirectory() as out:
        runs = votesack.run(config, out, root=folder / "data")
    if reasons := {run.reason for run in runs if run.reason}:
        raise SystemExit("\n".join(reasons))
    return runs


def figures(run: votesack.Run) -> dict[str, Any]:
    estimate, accuracy = run.result.estimate, run.heldout_accuracy
    return {
        "accuracy": accuracy,
        "bias": estimate.accuracy - accuracy,
        "covered": estimate.low <= accuracy <= estimate.high,
        "saving": 1 - run.heldout_cost / run.cost if len(run.result.members) >= 3 else None,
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
    chosen = cases(folder, "heldout")[: 1 if quick else None]
    runs = study(folder, chosen)
    print("| pool | budget | votesack | AutoGluon | Caruana | best single | bias | early exit saves |")
    covered, rows = [], []
    for case in chosen:
        own = [
            figures(run) for run in runs if (run.pool, run.config["budget"]) == (case["pool"], case["budget"])
        ]
        mean = pl.DataFrame(own, schema_overrides={"saving": pl.Float64}).mean().row(0, named=True)
        covered += [run["covered"] for run in own]
        theirs = [autogluon(peers, folder, case) if peers else np.nan, case["caruana"], case["best_single"]]
        rows.append([mean["accuracy"], *theirs, mean["bias"], mean["saving"] or np.nan])
        print(f"| {case['pool']} | {case['budget']} | {percentages(rows[-1])} |", flush=True)
    print(f"| mean | | {percentages(np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan))} |")
    print(f"The interval covered the held-out accuracy in {sum(covered)} of {len(covered)} runs.")
    print(f"\n{votesack.summary(runs).to_markdown()}")
    data = folder / "data" / "mmlu_pro"
    for budget in (30,) if quick else (30, 60, 150, 300):
        started = time.perf_counter()
        result = votesack.select(data / "members.csv", budget, votes=data / "votes.csv")
        print(
            f"mmlu_pro at {budget}: {time.perf_counter() - started:.1f} s, hurried: {result.estimate.hurried}"
        )


def percentages(shares: Iterable[float]) -> str:
    return " | ".join("–" if np.isnan(share) else f"{100 * share:.2f}" for share in shares)
