"""Cascades beside the reference methods: held-out accuracy and mean cost, and the time of a frontier."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median_high
from types import ModuleType
from typing import Any

import numpy as np
import worlds
from check_references import cases
from exact_cascades import gaps
from joblib import Parallel, delayed
from soft import halves, read, row

import votesack

BASELINES = ("mixed_singles", "agreement", "thresholds")
TAIL_SIGMA, TAIL_ROWS = 1.5, 300


def held_out(pool: votesack.Pool, mean_budget: float, seeds: int, first_seed: int = 0) -> Any:
    """The means of the accuracy, of the cost as a share of the budget, and of the best single that fits."""
    runs = []
    for seen, new in halves(pool, seeds, first_seed):
        result = votesack.select(seen, mean_budget=mean_budget, estimate=False)
        found, (single,) = result.ensemble.evaluate(new), pool.positions(result.best_single.name)
        runs.append((found.accuracy, found.mean_cost / mean_budget, new.accuracy[single]))
    return np.mean(runs, axis=0)


def main(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    chosen = cases(folder, "cascade")[: 1 if quick else None]
    _print_accuracy(folder, chosen)
    timed = chosen + [case for case in cases(folder, "routing") if case["pool"] == "text_zeroeval"]
    print("| pool | one cascade | frontier | ratio | points | cut short | matches |")
    for name in () if quick else dict.fromkeys(case["pool"] for case in timed):
        budgets = [case["mean_budget"] for case in timed if case["pool"] == name]
        _print_times(name, read(folder, name), median_high(budgets))


def _print_accuracy(folder: Path, chosen: list[dict[str, Any]]) -> None:
    print(
        f"| pool | mean budget | votesack | cost / budget | best single | {' | '.join(BASELINES)} | trial |"
    )
    table = []
    for case in chosen:
        ours = held_out(read(folder, case["pool"]), case["mean_budget"], case["seeds"])
        table.append([*ours, *(case[column] for column in (*BASELINES, "trial"))])
        print(f"| {case['pool']} | {case['mean_budget']} | {row(table[-1])} |", flush=True)
    figures = np.array(table)
    print(f"| mean | | {row(figures.mean(axis=0))} |")
    behind = (figures[:, 3:-1].max(axis=1) - figures[:, 0]).max()
    print(
        f"At worst {100 * behind:.2f} points under the best baseline, and {figures[:, 1].max():.3f} budgets\n"
    )


def _print_times(name: str, pool: votesack.Pool, budget: float) -> None:
    one, _ = _quickest(lambda: votesack.select(pool, mean_budget=budget))
    whole, results = _quickest(lambda: votesack.frontier(pool, cascade=True))
    matches = [result.matches for result in results if result.matches]
    best = min(matches, key=lambda match: (-match.value, match.cost_share), default=None)
    match = f"{best.name} at {best.cost_share:.0%}" if best else "nobody"
    cut_short = any(result.cut_short for result in results)
    cells = [name, f"{one:.2f} s", f"{whole:.2f} s", f"{whole / one:.1f}", len(results), cut_short, match]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _quickest(call: Callable[[], Any]) -> tuple[float, Any]:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        found = call()
        seconds.append(time.perf_counter() - started)
    return min(seconds), found


def generated(*, quick: bool) -> None:
    """Where the law is known: the gap to the exact best policy, and the cost under heavy-tailed bills."""
    parallel = Parallel(1 if quick else -1)
    behind = 100 * np.array(parallel(delayed(gaps)(seed) for seed in range(2 if quick else 100)))
    for title, points in zip(("the whole budget", "98% of the budget"), behind.T, strict=True):
        print(
            f"Behind the best policy for {title}: {points.mean():.2f} points on average, "
            f"{points.max():.2f} at worst, and over 0.3 in {np.sum(points > 0.3)} of {len(points)} pools"
        )
    spent = parallel(delayed(heavy_tailed_cost)(seed) for seed in range(4 if quick else 400))
    median, high = np.quantile(spent, [0.5, 0.9])
    print(
        f"Lognormal bills, σ = {TAIL_SIGMA}, {TAIL_ROWS} rows: new rows cost {median:.3f} budgets at the "
        f"median, {np.mean(spent):.3f} on average, and over {high:.3f} in a tenth of the runs"
    )


def heavy_tailed_cost(seed: int) -> float:
    """On new rows, in budgets."""
    world = worlds.World(np.random.default_rng(seed))

    def billed(rows: int) -> worlds.Table:
        bills = world.rng.lognormal(-(TAIL_SIGMA**2) / 2, TAIL_SIGMA, (len(worlds.NAMES), rows))
        usual = zip(worlds.NAMES, worlds.MEMBERS["cost"], bills, strict=True)
        return world.table(np.ones(rows)) | {f"{name}_cost": cost * own for name, cost, own in usual}

    budget = world.rng.uniform(2, 12)
    result = votesack.select(worlds.MEMBERS, votes=billed(TAIL_ROWS), mean_budget=budget, estimate=False)
    return result.ensemble.evaluate(billed(worlds.FUTURE_ROWS)).mean_cost / budget
