"""Requirements: how often they are missed, what they gain over one member, and what they add to the time."""

import asyncio
import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import gateway
import numpy as np
import polars as pl
import worlds
from joblib import Parallel, delayed
from scipy.special import expit
from scipy.stats import binom
from worlds import MEMBERS, NAMES, Table, World

import votesack

RECALL = 0.9
# Of the member's one-sided test: the same as a requirement's, and the most that its guarantee allows.
RISKS = (0.025, 0.1)
RUNS = 200
GOAL = {"metric": "precision", "require": f"recall >= {RECALL}", "time_limit": 600}
Split = Callable[[int], tuple[Any, Table, Table]]


def rare_positives(rows: int, seed: int) -> tuple[Any, Table, Table]:
    """2% are positive. Each member's log odds are a signal, noise that all share, and noise of its own."""
    rng = np.random.default_rng([rows, seed])
    skills, shared = np.sort(rng.uniform(2.2, 3.4, len(NAMES))), rng.uniform(0.3, 0.7)

    def table(size: int) -> Table:
        truth, common = rng.random(size) < 0.02, rng.normal(size=size)
        columns = {"truth": truth.astype(int)}
        for name, skill in zip(NAMES, skills, strict=True):
            seen = skill * truth + shared * common + np.sqrt(1 - shared**2) * rng.normal(size=size)
            columns[f"{name}_p_1"] = expit(skill * (seen - skill / 2) + np.log(0.02 / 0.98))
        return columns

    return MEMBERS, table(rows), table(200_000)


def halves(folder: Path, seed: int) -> tuple[Any, Table, Table]:
    members, votes = (
        pl.read_csv(folder / f"{name}.csv", infer_schema_length=None) for name in ("members", "votes")
    )
    order = np.random.default_rng(seed).permutation(len(votes))
    parts = (votes[rows] for rows in np.array_split(order, 2))
    seen, new = ({column.name: column.to_numpy() for column in part} for part in parts)
    return members.to_dict(as_series=False), seen, new


def tuned_member(members: Any, budget: float, seen: Table, new: Table, risk: float) -> tuple[float, float]:
    """The best affordable member, with the highest threshold that an exact binomial test allows."""

    def figures(table: Table, name: str, threshold: float) -> tuple[float, float]:
        flagged, truth = table[f"{name}_p_1"] >= threshold, table["truth"] == 1
        return truth[flagged].mean(), flagged[truth].mean()

    thresholds = {}
    for name in (name for name, cost in zip(members["name"], members["cost"], strict=True) if cost <= budget):
        scores = np.sort(seen[f"{name}_p_1"][seen["truth"] == 1])
        allowed = np.count_nonzero(binom.cdf(np.arange(len(scores)), len(scores), 1 - RECALL) <= risk)
        thresholds[name] = scores[allowed - 1] if allowed else 0
    best = max(thresholds, key=lambda name: figures(seen, name, thresholds[name])[0])
    return figures(new, best, thresholds[best])


def _run(split: Split, budget: dict[str, float], seed: int) -> tuple[float, ...] | None:
    logging.getLogger("votesack").setLevel(logging.ERROR)
    members, seen, new = split(seed)
    try:
        ensemble = votesack.select(members, votes=seen, **budget, **GOAL).ensemble
    except votesack.plugin.DeclinedError:
        return None
    flagged, truth = np.array(ensemble.predict(new)) == "1", new["truth"] == 1
    alone = (figure for risk in RISKS for figure in tuned_member(members, *budget.values(), seen, new, risk))
    return truth[flagged].mean(), flagged[truth].mean(), *alone


def recall(folder: Path, peers: object, *, quick: bool) -> None:
    cases: dict[str, tuple[Split, list[dict[str, float]]]] = {
        f"2% of {rows:,}": (
            partial(rare_positives, rows),
            [{"budget": 1}, {"budget": 12}, {"mean_budget": 3}],
        )
        for rows in (3000, 10_000, 50_000)
    }
    budgets = [{"budget": 3}, {"budget": 10}, {"budget": 30}, {"mean_budget": 3}]
    cases["proba_phoneme"] = partial(halves, folder / "data/proba_phoneme"), budgets
    print("The mean precision, and how often the recall was missed")
    print("| pool | budget | refused | votesack | one member, tested alike | one member, tested at 10% |")
    for title, (split, budgets) in list(cases.items())[-1:] if quick else cases.items():
        for budget in budgets[:1] if quick else budgets:
            seeds = range(1 if quick else RUNS)
            runs = Parallel(1 if quick else -1)(delayed(_run)(split, budget, seed) for seed in seeds)
            figures = np.array(list(filter(None, runs))).T
            cells = [
                f"{precision.mean():.1%} ({np.mean(found < RECALL):.1%})"
                for precision, found in zip(figures[::2], figures[1::2], strict=True)
            ]
            limit = ", ".join(f"{name} {most}" for name, most in budget.items())
            print(f"| {title} | {limit} | {runs.count(None)} | {' | '.join(cells)} |", flush=True)


def time_added(folder: Path, peers: object, *, quick: bool) -> None:
    """The median of nine selections with a requirement, over that of nine without, taken in turn."""
    print("| pool | budget | requirement | seconds without | with | ratio |")
    for title, pool, options, require in _timed_cases(folder):
        seconds: dict[Any, list[float]] = {None: [], require: []}
        for given in [None, require] * (1 if quick else 9):
            started = time.perf_counter()
            votesack.select(pool, **options, require=given, time_limit=600)
            seconds[given].append(time.perf_counter() - started)
        without, with_it = map(median, seconds.values())
        budget = "mean" if "mean_budget" in options else "hard"
        print(
            f"| {title} | {budget} | `{require}` | {without:.2f} | {with_it:.2f} | {with_it / without:.1f} |"
        )
        if quick:
            return


def _timed_cases(folder: Path) -> Iterator[tuple[str, votesack.Pool, dict[str, Any], str]]:
    pools = {f"2% of {rows:,}": rare_positives(rows, 0) for rows in (3000, 20_000, 200_000)}
    pools["proba_phoneme"] = halves(folder / "data/proba_phoneme", 0)
    for title, (members, votes, _) in pools.items():
        pool = votesack.read_pool(members, votes)
        for budget in ({"budget": 12}, {"mean_budget": 3}):
            yield title, pool, budget | {"metric": "precision"}, f"recall >= {RECALL}"
    for title, make in {"votes": worlds.independent, "marks": worlds.scored(worlds.mixed_traffic)}.items():
        for rows in (1000, 10_000):
            found = worlds.with_seconds(make)(World(np.random.default_rng(1)), rows)
            pool = votesack.read_pool(MEMBERS, found.votes, **found.options)
            for budget in ({"budget": 32}, {"mean_budget": 8}):
                free = votesack.select(pool, **budget, estimate=False).p95_seconds
                yield f"{title}, {rows:,} rows", pool, budget, f"p95_seconds <= {0.6 * free:.2g}"


async def slow_member(name: str, row: dict[str, str]) -> str:
    """Right with a chance that rises with its place, after a lognormal time with a median of 40 to 120 ms."""
    place, number = NAMES.index(name), int(row["prompt"])
    rng = np.random.default_rng([place, number])
    await asyncio.sleep(rng.lognormal(np.log(0.04 + 0.02 * place), 0.7))
    return str((number + (rng.random() > 0.72 + 0.04 * place)) % 2)


a, b, c, d, e = (partial(slow_member, name) for name in NAMES)


def in_the_gateway(*, quick: bool) -> None:
    """Records members that sleep, selects under a limit, and times new requests as the gateway's client."""
    rows = 150 if quick else 3000
    members = {
        name: {"kind": "python", "function": f"requirements:{name}", "cost": cost, "concurrency": 64}
        for name, cost in zip(NAMES, MEMBERS["cost"], strict=True)
    }
    cases = [
        ({"budget": 32}, 0.6),
        ({"budget": 32}, 0.45),
        ({"budget": 32}, 0.35),
        ({"mean_budget": 10}, 0.45),
    ]
    # The gateway's process must find the members here.
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    print("| budget | limit | members | at once | estimated p95 | the client's p95 |")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        config = {"members": members, "labels": ["0", "1"]}
        (folder / "models.json").write_text(json.dumps(config))
        data = {"prompt": list(map(str, range(rows))), "truth": [row % 2 for row in range(rows)]}
        pool = votesack.record(config, data, folder / "pool")
        for budget, limit in cases[:1] if quick else cases:
            result = votesack.select(pool, **budget, require=f"p95_seconds <= {limit}")
            result.ensemble.save(folder / "ensemble.json")
            with gateway.serving(folder / "ensemble.json", folder / "models.json") as (url, _):
                measured = np.quantile(asyncio.run(_client_seconds(url, range(rows, 2 * rows))), 0.95)
            shown = f"{', '.join(result.members)} | {result.ensemble.at_once} | {result.p95_seconds:.3f}"
            print(f"| {budget} | {limit} | {shown} | {measured:.3f} |", flush=True)


async def _client_seconds(url: str, numbers: range) -> list[float]:
    waiting, seconds = iter(numbers), []

    async def client(session: aiohttp.ClientSession) -> None:
        for number in waiting:
            body = {"model": "any", "messages": [{"role": "user", "content": str(number)}]}
            started = time.perf_counter()
            async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
                await reply.read()
            seconds.append(time.perf_counter() - started)

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {gateway.KEY}"}) as session:
        await asyncio.gather(*(client(session) for _ in range(gateway.CLIENTS)))
    return seconds
