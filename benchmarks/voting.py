"""The inexact selectors against proved optima, and predicted against measured accuracy."""

from pathlib import Path

import numpy as np
from check_references import cases

import votesack


def heuristics(folder: Path, stride: int) -> None:
    proved = [case for case in cases(folder, "independent") if case["proved"]][::stride]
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
        scorer = votesack.plugin.Objective.of(objective).bind(pool)
        return np.array([scorer.accuracy(members) for members in ensembles])

    measured = accuracies("measured")
    for objective in (
        {"kind": "multiclass", "classes": 10},
        {"kind": "correlated", "classes": 10},
        {"kind": "correlated", "provider": "empirical"},
    ):
        print(f"{objective}: off by {100 * np.abs(accuracies(objective) - measured).mean():.2f} points")


def from_accuracies(folder: Path, stride: int) -> None:
    """Chooses by the members table alone, and measures the choice on the votes."""
    figures = []
    for case in cases(folder, "heldout")[::stride]:
        data = folder / "data" / case["pool"]
        results = [
            votesack.select(data / "members.csv", case["budget"], objective=objective)
            for objective in ("correlated", "binary")
        ]
        pairs = [(own.accuracy, own.ensemble.evaluate(data / "votes.csv").accuracy) for own in results]
        figures.append([*pairs[0], *pairs[1], results[0].best_single.accuracy])
    print(f"From accuracies, {len(figures)} cases: predicted and measured for the default and for binary;")
    print(f"and the best member within the budget: {np.round(100 * np.mean(figures, axis=0), 1)}")


def points(folder: Path, size: int) -> None:
    data = folder / "data" / "points_cephalometric"
    objective = {"kind": "measured-points", "diameter": 4}
    result = votesack.select(data / "members.csv", size, votes=data / "votes.csv", objective=objective)
    print(f"points: {result.members}, {result.accuracy:.2%}, {result.status} in {result.seconds:.2f} s")


def main(folder: Path, _: object, *, quick: bool) -> None:
    heuristics(folder, 10 if quick else 1)
    predictions(folder)
    from_accuracies(folder, 12 if quick else 1)
    points(folder, 3 if quick else 5)
