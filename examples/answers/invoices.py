"""Extracts JSON from invoices with a check, offline. Three functions stand in for models."""

import json
import random
import re
import tempfile
from collections.abc import Mapping

import votesack

CONFIG = {
    "match": "json",
    "check": "invoices:adds_up",
    "members": {
        name: {"kind": "python", "function": f"invoices:{name}", "cost": cost}
        for name, cost in {"small": 1, "medium": 3, "large": 20}.items()
    },
}


def adds_up(row: Mapping[str, str], answer: str) -> bool:
    """The check. It needs no truth, so it works in serving too."""
    invoice = json.loads(answer)
    return invoice["net"] + invoice["tax"] == invoice["total"]


def small(row: Mapping[str, str]) -> str:
    return f"Here you are:\n```json\n{json.dumps(_read(row, 'small', 0.08), indent=2)}\n```"


def medium(row: Mapping[str, str]) -> str:
    return json.dumps({field: float(value) for field, value in _read(row, "medium", 0.05).items()})


def large(row: Mapping[str, str]) -> str:
    return json.dumps(_read(row, "large", 0.01), sort_keys=True)


def _read(row: Mapping[str, str], model: str, slips: float) -> dict[str, int]:
    """The invoice's figures, each of which is misread with this chance."""
    rng = random.Random(model + row["prompt"])
    figures = re.findall(r"(\w+) (\d+)", row["prompt"])
    return {field: int(value) + (rng.random() < slips) * rng.randint(1, 9) for field, value in figures}


def invoices(numbers: range) -> list[dict[str, str]]:
    rows = []
    for number in numbers:
        net = random.Random(number).randrange(100, 9000, 5)
        truth = {"invoice": number, "net": net, "tax": net // 5, "total": net + net // 5}
        prompt = ", ".join(f"{field} {value}" for field, value in truth.items())
        rows.append({"prompt": prompt, "truth": json.dumps(truth)})
    return rows


def main(folder: str) -> None:
    pool = votesack.record(CONFIG, invoices(range(600)), folder)
    for name, accuracy, cost in zip(pool.names, pool.accuracy, pool.cost, strict=True):
        print(f"{name}: {accuracy:.1%} right, at {cost:g} a call")
    result = votesack.select(pool, mean_budget=6)
    print(f"\nEstimate: {result.estimate.accuracy:.1%} right, at {result.expected_cost:.1f} a decision")

    rows = invoices(range(600, 1600))
    with votesack.connect(result.ensemble, CONFIG, log=f"{folder}/log.jsonl") as served:
        decisions = [served.decide(row) for row in rows]
    found = result.ensemble.evaluate(f"{folder}/log.jsonl")
    print(f"Served:   {found.accuracy:.1%} right, at {found.mean_cost:.1f} a decision\n")
    decision = next(decision for decision in decisions if decision.problems)
    print(*decision.problems, f"The reply of {decision.member!r} was served:", decision.label, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
