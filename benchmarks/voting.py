"""The inexact selectors against proved optima, and predicted against measured accuracy.

Usage: python benchmarks/voting.py FOLDER, where FOLDER holds data/ and reference/.
"""

import sys
from pathlib import Path

import numpy as np
from check_references import cases

import votesack


def heuristics(folder: Path) -> None:
    proved = [case for case in cases(folder, "independent") if case["proved"]]
    gaps = {}
    for selector in ("greedy", "stochastic", "local-search"):
        errors = [
            votesack.select(
                folder / "data" / case["pool"] / "members.csv",
                case["budget"],
                objective=case["objective"],
                selector=selector,
                time_limit=2,
            ).error
            for case in proved
        ]
        gaps[selector] = gap = np.divide(errors, [case["error"] for case in proved]) - 1
        as_good = np.sum(gap <= gaps["greedy"] + 1e-9)
        print(
            f"{selector}: optimal in {np.sum(gap < 1e-9)} of {len(gap)}, median gap {np.median(gap):.1%}, "
            f"worst {gap.max():.1%}, at least as good as greedy in {as_good}"
        )


def predictions(folder: Path) -> None:
    data = folder / "data" / "mmlu_pro"
    pool = votesack.read_pool(data / "members.csv", data / "votes.csv")
    rng = np.random.default_rng(0)
    ensembles = [rng.choice(len(pool), size, replace=False) for size in (3, 5, 9) for _ in range(100)]

    def accuracies(objective: object) -> np.ndarray:
        scorer = votesack.Objective.of(objective).bind(pool)
        return np.array([scorer.accuracy(members) for members in ensembles])

    measured = accuracies("measured")
    for objective in (
        {"kind": "multiclass", "classes": 10},
        {"kind": "correlated", "classes": 10},
        {"kind": "correlated", "provider": "empirical"},
    ):
        print(f"{objective}: off by {100 * np.abs(accuracies(objective) - measured).mean():.2f} points")


def points(folder: Path) -> None:
    data = folder / "data" / "points_cephalometric"
    objective = {"kind": "measured-points", "diameter": 4}
    result = votesack.select(data / "members.csv", 5, votes=data / "votes.csv", objective=objective)
    print(f"points: {result.members}, {result.accuracy:.2%}, {result.status} in {result.seconds:.2f} s")


if __name__ == "__main__":
    for benchmark in (heuristics, predictions, points):
        benchmark(Path(sys.argv[1]))
