"""Held-out accuracy and mean cost of cascades, beside the reference methods."""

import time
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from check_references import cases
from soft import halves, read, row

import votesack

COLUMNS = ("mixed_singles", "agreement", "thresholds", "trial")


def held_out(pool: votesack.Pool, mean_budget: float, seeds: int, first_seed: int = 0) -> Any:
    """The means of the accuracy, of the cost as a share of the budget, and of the best single that fits."""
    runs = []
    for seen, new in halves(pool, seeds, first_seed):
        result = votesack.select(seen, mean_budget=mean_budget, estimate=False)
        found, (single,) = result.ensemble.evaluate(new), pool.positions(result.best_single.name)
        runs.append((found.accuracy, found.mean_cost / mean_budget, new.accuracy[single]))
    return np.mean(runs, axis=0)


def share_that_matches(pool: votesack.Pool) -> str:
    """The held-out mean cost at the lowest of a ladder of budgets whose held-out accuracy is the best
    member's."""
    best = int(pool.accuracy.argmax())
    target = np.mean([new.accuracy[best] for _, new in halves(pool, 3)])
    for share in np.arange(1, 21) / 20:
        if share * pool.mean_cost[best] > 1.1 * pool.mean_cost.min():
            accuracy, spent, _ = held_out(pool, share * pool.mean_cost[best], 3)
            if accuracy >= target - 1e-12:
                return f"{pool.names[best]} | {target:.2%} | {spent * share:.0%}"
    return f"{pool.names[best]} | {target:.2%} | not below its own"


def main(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    print(f"| pool | mean budget | votesack | cost / budget | best single | {' | '.join(COLUMNS)} |")
    chosen, table = cases(folder, "cascade")[: 1 if quick else None], []
    for case in chosen:
        ours = held_out(read(folder, case["pool"]), case["mean_budget"], case["seeds"])
        table.append([*ours, *(case[column] for column in COLUMNS)])
        print(f"| {case['pool']} | {case['mean_budget']} | {row(table[-1])} |", flush=True)
    print(f"| mean | | {row(np.mean(table, axis=0))} |")
    print("| pool | best member | its accuracy | reached at | slowest with the estimate | cut short |")
    for name in () if quick else dict.fromkeys(case["pool"] for case in chosen):
        timings = []
        for case in (case for case in chosen if case["pool"] == name):
            pool, started = read(folder, name), time.perf_counter()
            result = votesack.select(pool, mean_budget=case["mean_budget"])
            timings.append((time.perf_counter() - started, result.cut_short))
        seconds, cut_short = np.max(timings, axis=0)
        print(f"| {name} | {share_that_matches(pool)} | {seconds:.1f} s | {bool(cut_short)} |", flush=True)
