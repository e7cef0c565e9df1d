"""`label` under a promise: its bill beside BARGAIN's on recorded pools, and how often the promise breaks.

Members are functions that replay a table. Bills and agreement are counted here, from the calls and the table.
"""

import json
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from joblib import Parallel, delayed
from worlds import MEMBERS, NAMES, Table, World

import votesack

SEEDS, RUNS, QUICK_RUNS = 5, 200, 1
STATED_RISK = 0.1
# By pool, its reference. These played no part in setting the method's constants.
FURTHER_POOLS = {
    "frugalml_fluent": "Microsoft",
    "mmlu_pro": "Meta-Llama-3_1-70B-Instruct",
    "llm_lineage": "gemini-3-pro-preview",
    "digits": "svc_rbf",
}
replayed = SimpleNamespace()
"""The members' functions, where a config can name them."""


class Outcome(NamedTuple):
    bill: float
    """As a share of the reference's."""
    agreement: float
    seconds: float


def labelled(
    table: Table, costs: dict[str, float], reference: str, promise: float, seed: int, rows: Any = None
) -> Outcome:
    """`rows` are those of the table that the file holds, in order; by default, each once."""
    rows = np.arange(len(table[reference])) if rows is None else rows
    prices = {name: _prices(table, name, cost) for name, cost in costs.items()}
    paid = []

    async def answer(name: str, row: dict[str, Any]) -> votesack.Answer:
        place = int(row["prompt"])
        paid.append(prices[name][place])
        confidence = table[f"{name}_confidence"][place] if f"{name}_confidence" in table else None
        listed = {
            title.split("_p_")[1]: table[title][place] for title in table if title.startswith(f"{name}_p_")
        }
        return votesack.Answer(table[name][place], confidence, listed or None, cost=paid[-1])

    members = {}
    for place, (name, cost) in enumerate(costs.items()):
        setattr(replayed, f"member{place}", partial(answer, name))
        members[name] = {
            "kind": "python",
            "function": f"labelling:replayed.member{place}",
            "version": 1,
            "cost": cost,
        }
    logging.getLogger("votesack").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        data = {"prompt": list(map(str, rows))}
        result = votesack.label(
            {"members": members}, data, out, reference=reference, promise=promise, seed=seed
        )
    assert result.promise == promise
    assert np.isclose(result.cost, sum(paid))
    agreement = np.mean(
        [label == table[reference][row] for label, row in zip(result.labels, rows, strict=True)]
    )
    return Outcome(
        sum(paid) / prices[reference][np.unique(rows)].sum(), agreement, time.perf_counter() - started
    )


def _prices(table: Table, name: str, cost: float) -> Any:
    return np.nan_to_num(np.array(table.get(f"{name}_cost", [cost] * len(table[name])), float), nan=cost)


def recorded(folder: Path) -> tuple[Table, dict[str, float]]:
    costs = dict(pl.read_csv(folder / "members.csv", columns=["name", "cost"]).rows())
    votes = pl.read_csv(folder / "votes.csv", infer_schema=False)
    figures = [title for title in votes.columns if title not in costs and title.startswith(tuple(costs))]
    return votes.select(*costs, pl.col(figures).cast(float)).to_dict(as_series=False), costs


def by_bargain(
    table: Table, costs: dict[str, float], proxy: str, reference: str, promise: float, seed: int
) -> Outcome:
    """BARGAIN-A with its defaults, which state the same risk."""
    from BARGAIN import BARGAIN_A, Oracle, Proxy

    asked = set()

    class Cheap(Proxy):
        def proxy_func(self, place: int) -> tuple[str, float]:
            return table[proxy][place] or "", table[f"{proxy}_confidence"][place] or 0

    class Trusted(Oracle):
        def oracle_func(self, place: int, proposed: str) -> tuple[bool, str]:
            asked.add(int(place))
            return (table[reference][place] or "") == proposed, table[reference][place] or ""

    started, rows = time.perf_counter(), list(range(len(table[reference])))
    method = BARGAIN_A(
        Cheap(verbose=False), Trusted(verbose=False), promise, STATED_RISK, verbose=False, seed=seed
    )
    labels = method.process(rows)
    prices = _prices(table, reference, costs[reference])
    bill = _prices(table, proxy, costs[proxy]).sum() + prices[list(asked)].sum()
    agreement = np.mean([label == (own or "") for label, own in zip(labels, table[reference], strict=True)])
    return Outcome(bill / prices.sum(), agreement, time.perf_counter() - started)


def beside_bargain(folder: Path, peers: Any, *, quick: bool) -> None:
    cases = json.loads((folder / "reference/label_free.json").read_text())
    further = [
        {"pool": pool, "reference": name, "agreement": promise}
        for pool, name in FURTHER_POOLS.items()
        for promise in (0.9, 0.95)
    ]
    seeds, in_parallel = range(1 if quick else SEEDS), Parallel(1 if quick else -1)
    for group in [cases[-1:]] if quick else [cases, further]:
        print("| pool | promise | bill | highest | least agreement | s | BARGAIN: cheapest | best | s |")
        bills = []
        for case in group:
            table, costs = recorded(folder / "data" / case["pool"])
            task = case["reference"], case["agreement"]
            ours = np.array(in_parallel(delayed(labelled)(table, costs, *task, seed) for seed in seeds))
            cheaper = [name for name in sorted(costs, key=costs.get) if costs[name] < costs[task[0]]]
            theirs = [
                np.mean(
                    in_parallel(delayed(by_bargain)(table, costs, proxy, *task, seed) for seed in seeds),
                    axis=0,
                )
                for proxy in cheaper
                if peers and f"{proxy}_confidence" in table
            ] or [np.full(3, np.nan)]
            bills.append([ours[:, 0].mean(), theirs[0][0], min(own[0] for own in theirs)])
            shares = [bills[-1][0], ours[:, 0].max(), ours[:, 1].min(), *bills[-1][1:]]
            line = "| {0} | {1} | {4:.3f} | {5:.3f} | {6:.3f} | {2:.1f} | {7:.3f} | {8:.3f} | {3:.1f} |"
            print(line.format(case["pool"], task[1], ours[:, 2].mean(), theirs[0][2], *shares), flush=True)
        print("| mean | | {:.3f} | | | | {:.3f} | {:.3f} | |\n".format(*np.mean(bills, axis=0)))


File = tuple[Table, Any]
"""The members' answers, and which of their rows the file holds."""


def plain(world: World, rows: int) -> File:
    return world.table(np.full(rows, 1.3)), np.arange(rows)


def sorted_by_class(world: World, rows: int) -> File:
    table, _ = plain(world, rows)
    return table, np.argsort(table[NAMES[-1]], kind="stable")


def sorted_by_difficulty(world: World, rows: int) -> File:
    return world.table(np.linspace(2.2, 0.4, rows)), np.arange(rows)


def repeated(world: World, rows: int) -> File:
    """Most rows are there once, and a few hundreds of times."""
    return plain(world, rows)[0], np.repeat(np.arange(rows), world.rng.zipf(2.2, rows).clip(max=500))


def useless(world: World, rows: int) -> File:
    table, order = plain(world, rows)
    return {
        title: cells if title == NAMES[-1] else world.rng.permutation(cells) for title, cells in table.items()
    }, order


def confidently_wrong(world: World, rows: int) -> File:
    """On a few rows at the end, the cheap members agree on a wrong label, and are sure of it."""
    table, order = plain(world, rows)
    topic = order > rows * world.rng.uniform(0.85, 0.97)
    for name in NAMES[:-1]:
        table[name] = np.where(topic, table[NAMES[-1]] == 0, table[name])
        table[f"{name}_confidence"] = np.where(topic, 1, table.get(f"{name}_confidence", 0.9))
    return table, order


FILES = (plain, sorted_by_class, sorted_by_difficulty, repeated, useless, confidently_wrong)


def broken_promises(*, quick: bool) -> None:
    """Exits with an error if the promise breaks more often than it says."""
    runs, broken = QUICK_RUNS if quick else RUNS, 0
    print("| file | broken promises | mean bill | highest |")
    for file in FILES:
        found = np.array(Parallel(1 if quick else -1)(delayed(_run)(file, seed) for seed in range(runs)))
        broken += found[:, 0].sum()
        title = file.__name__.replace("_", " ")
        bills = f"{found[:, 1].mean():.2f} | {found[:, 1].max():.3f}"
        print(f"| {title} | {found[:, 0].sum():.0f}/{runs} | {bills} |", flush=True)
    if not quick and broken > STATED_RISK * runs * len(FILES):
        raise SystemExit("the promise of `label` broke too often")


def _run(file: Callable[[World, int], File], seed: int) -> tuple[bool, float]:
    world = World(np.random.default_rng([FILES.index(file), seed]))
    table, rows = file(world, (300, 1000, 3000)[seed % 3])
    table = {
        title: [f"{cell:.0f}" for cell in cells] if title in NAMES else cells.tolist()
        for title, cells in table.items()
    }
    promise = world.rng.choice([0.8, 0.9, 0.95, 0.98])
    costs = dict(zip(NAMES, MEMBERS["cost"], strict=True))
    outcome = labelled(table, costs, NAMES[-1], float(promise), seed, rows)
    return outcome.agreement < promise - 1e-12, outcome.bill
