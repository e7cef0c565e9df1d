"""Solves sums by asking a cheap reasoner again, offline. Two functions stand in for models."""

import random
import tempfile
from collections import Counter
from collections.abc import Mapping

import votesack

CONFIG = {
    "match": "number",
    "members": {
        "small": {"kind": "python", "function": "reasoning:small", "cost": 1, "samples": 7},
        "large": {"kind": "python", "function": "reasoning:large", "cost": 25},
    },
}
_times_asked: Counter[str] = Counter()


def small(row: Mapping[str, str]) -> str:
    return f"I multiply the digits in turn, and carry twice. The answer is {_product(row, 0.5):,}."


def large(row: Mapping[str, str]) -> str:
    return f"Splitting {row['prompt']} into two parts gives $\\boxed{{{_product(row, 0.15)}}}$"


def _product(row: Mapping[str, str], slips: float) -> int:
    """Some sums are harder than others, and each try at one may slip in its own way."""
    _times_asked[question := f"{slips} {row['prompt']}"] += 1
    difficulty, rng = (
        random.Random(row["prompt"]).random(),
        random.Random(f"{question} {_times_asked[question]}"),
    )
    left, right = map(int, row["prompt"].split(" × "))
    return left * right + (rng.random() < slips * difficulty) * rng.choice([-100, -10, 10, 100])


def sums(numbers: range) -> list[dict[str, str]]:
    return [{"prompt": f"{number} × 37", "truth": str(number * 37)} for number in numbers]


def main(folder: str) -> None:
    pool = votesack.record(CONFIG, sums(range(100, 600)), folder)
    for name in ("small#1", "large"):
        place = pool.names.index(name)
        print(f"{name}: {pool.accuracy[place]:.1%} right, at {pool.cost[place]:g} a call")
    result = votesack.select(pool, mean_budget=4)
    print(f"\nEstimate: {result.estimate.accuracy:.1%} right, at {result.expected_cost:.1f} a decision")

    rows = sums(range(600, 1600))
    with votesack.connect(result.ensemble, CONFIG, log=f"{folder}/log.jsonl") as served:
        decisions = [served.decide(row) for row in rows]
    found = result.ensemble.evaluate(f"{folder}/log.jsonl")
    print(f"Served:   {found.accuracy:.1%} right, at {found.mean_cost:.1f} a decision\n")
    for asked, count in Counter(", ".join(decision.asked) for decision in decisions).most_common(4):
        print(f"{count / len(rows):4.0%} asked {asked}")
    print(f"\n{rows[0]['prompt']}: {decisions[0].label}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
