"""Checks votesack against answers that were computed apart from it.

Usage: python benchmarks/check_references.py FOLDER, where FOLDER holds data/ and reference/.
"""

import csv
import json
import math
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import votesack
from votesack_plugins.classifiers import EntropySoftClassifier

Check = tuple[str, bool]

# These check answers, not speed. The slowest proof takes 14 s of a core, and CI gives it only idle time.
TIME_LIMIT = 600


def cases(folder: Path, name: str) -> list[dict[str, Any]]:
    return json.loads((folder / "reference" / f"{name}.json").read_text())


def tables(folder: Path) -> Iterator[Check]:
    for case in cases(folder, "pnk"):
        table = votesack.pnk(case["n"], {"kind": "closed-form", "classes": case["classes"]})
        yield f"p({case['n']},k) for {case['classes']} classes", np.abs(table - case["p"]).max() <= 1e-12


def independent(folder: Path) -> Iterator[Check]:
    for case in cases(folder, "independent"):
        members = folder / "data" / case["pool"] / "members.csv"
        result = votesack.select(members, case["budget"], objective=case["objective"], time_limit=TIME_LIMIT)
        matches = math.isclose(result.error, case["error"], rel_tol=1e-9)
        # Where the reference is only the best known, doing better is right too.
        right = matches or (not case["proved"] and result.error < case["error"])
        name = f"{case['pool']} at {case['budget']}, {case['objective']['kind']}"
        yield name, right and result.status == "optimal" and result.cost <= case["budget"] * (1 + 1e-9)


def measured(folder: Path) -> Iterator[Check]:
    for case in cases(folder, "measured"):
        data = folder / "data" / case["pool"]
        result = votesack.select(
            data / "members.csv",
            case["budget"],
            votes=data / "votes.csv",
            objective="measured",
            time_limit=TIME_LIMIT,
        )
        matches = math.isclose(result.accuracy, case["accuracy"], rel_tol=1e-9)
        yield f"{case['pool']} at {case['budget']}, measured", matches and result.status == "optimal"


def entropy(folder: Path) -> Iterator[Check]:
    for case in cases(folder, "entropy"):
        options = {name: case[name] for name in ("bounds", "slope", "threshold", "noise")}
        for solver, relative, nats, share in (("auto", 0.005, 0.01, 0.03), ("mcmc", 0.06, 0.2, 0.05)):
            model = EntropySoftClassifier(
                **options, standardize=False, probability="share", solver=solver, random_state=0
            ).fit_soft(case["X"], case["y"])
            shares = model.predict_proba(case["test_points"])[:, 1]
            largest = np.abs(case["multipliers"]).max()
            yield (
                f"{case['name']}, {solver}",
                np.abs(model.multipliers_ - case["multipliers"]).max() <= relative * largest
                and abs(model.entropy_ - case["entropy"]) <= nats
                and np.abs(shares - case["class_1_share"]).max() <= share,
            )


def knapsacks(folder: Path) -> Iterator[Check]:
    data = folder / "data" / "knapsack_kplib"
    plugin = runpy.run_path(
        str(Path(__file__).parents[1] / "examples/votesack-knapsack/votesack_knapsack.py")
    )
    for case in csv.DictReader((data / "index.csv").read_text().splitlines()):
        pool = votesack.read_pool(data / f"{case['instance']}.csv")
        options = {"objective": plugin["Knapsack"](), "selector": plugin["Milp"](), "time_limit": TIME_LIMIT}
        result = votesack.select(pool, float(case["capacity"]), **options)
        value = pool.column("value")[pool.positions(result.members)].sum()
        yield case["instance"], value == float(case["optimum_recomputed"]) and result.status == "optimal"


def main(folder: Path) -> int:
    checks = [
        check for group in (tables, independent, measured, entropy, knapsacks) for check in group(folder)
    ]
    failed = [name for name, passed in checks if not passed]
    for name in failed:
        print(f"FAILED: {name}")
    print(f"references: {len(checks) - len(failed)} passed, {len(failed)} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
