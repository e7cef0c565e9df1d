"""Writes traffic/members.csv and traffic/votes.csv: made-up prompts, and a made-up judge's grades."""

import csv
from pathlib import Path

import numpy as np

ROWS = 2000
COSTS = {"small": 1, "coder": 2, "large": 10}
# Each category's verbs, and the mean grades of the three members there.
CATEGORIES = {
    "chat": (["Suggest", "Describe", "Recommend"], [8.0, 6.5, 8.3]),
    "code": (["Implement", "Debug", "Refactor"], [4.5, 7.8, 8.0]),
    "maths": (["Prove", "Compute", "Bound"], [4.0, 5.0, 7.8]),
}
# What each word does to the grades of the two cheap members.
MANNERS = {"briefly": 1.0, "simply": 0.5, "carefully": -0.5, "rigorously": -1.5}


def main() -> None:
    rng, folder = np.random.default_rng(0), Path("traffic")
    folder.mkdir(exist_ok=True)
    votes = [["category", "prompt", *(f"{name}{end}" for name in COSTS for end in ("", "_score"))]]
    for row in range(ROWS):
        category, manner = rng.choice(list(CATEGORIES)), rng.choice(list(MANNERS))
        verbs, means = CATEGORIES[category]
        grades = means + MANNERS[manner] * np.array([1, 1, 0.2]) + rng.normal() + rng.normal(size=3)
        votes.append([category, f"{rng.choice(verbs)} item {row} {manner}."])
        for name, grade in zip(COSTS, grades.round().clip(1, 10), strict=True):
            votes[-1] += [f"What {name} wrote.", f"{grade:.0f}"]
    for name, rows in (("members", [("name", "cost"), *COSTS.items()]), ("votes", votes)):
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


if __name__ == "__main__":
    main()
