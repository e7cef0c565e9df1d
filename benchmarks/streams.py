"""A gateway that learns, and one that holds a budget, on recorded pools that are replayed as streams.

Each stream goes through `connect`, with its real learner, as fast as it can. Members are functions that
replay the table. Bills and agreement are counted here, from the calls and the table.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from labelling import recorded

import votesack

PROMISE, STATED_RISK = 0.9, 0.1
# By pool, its reference.
POOLS = {"api_rafdb": "Microsoft", "api_imdb": "Google", "api_fluent": "Microsoft"}
# The last two played no part in setting the method's constants.
FURTHER_POOLS = {"api_ferplus": "Microsoft", "llm_boolq": "o3", "proba_phoneme": "forest-100"}
SEEDS, STREAMS = 5, 102
WARM_UP, PACED_REQUESTS = 1_000, 5_000
replayed = SimpleNamespace()
"""The members' functions, where a config can name them."""


class Stream:
    """A pool's rows in a random order, a config whose members replay them, and a meter on their bills."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.table, self.costs = recorded(folder)
        self.rng = np.random.default_rng(seed)
        self.rows = self.rng.permutation(len(next(iter(self.table.values()))))
        self.factors = dict.fromkeys(self.costs, 1.0)
        self.paid = 0.0
        self._chances = {
            name: {
                title.split("_p_")[1]: cells
                for title, cells in self.table.items()
                if title.startswith(f"{name}_p_")
            }
            for name in self.costs
        }
        members = {}
        for place, (name, cost) in enumerate(self.costs.items()):
            setattr(replayed, f"member{place}", partial(self._answer, name))
            function = f"streams:replayed.member{place}"
            members[name] = {"kind": "python", "function": function, "version": 1, "cost": cost}
        self.config = {"members": members}
        logging.getLogger("votesack").setLevel(logging.ERROR)

    def price(self, name: str, row: int) -> float:
        own = self.table[f"{name}_cost"][row] if f"{name}_cost" in self.table else None
        return self.factors[name] * (self.costs[name] if own is None else own)

    async def _answer(self, name: str, row: dict[str, Any]) -> votesack.Answer:
        place = int(row["prompt"])
        self.paid += (cost := self.price(name, place))
        confidence = self.table[f"{name}_confidence"][place] if f"{name}_confidence" in self.table else None
        listed = {label: cells[place] for label, cells in self._chances[name].items()}
        return votesack.Answer(self.table[name][place], confidence, listed or None, cost=cost)


def unchanged(stream: Stream, reference: str) -> None:
    pass


def confidently_wrong(stream: Stream, reference: str, share: float = 0.3, start: float = 0.5) -> None:
    """From half way on, the other members agree on a wrong label on 30% of the rows, and are sure of it."""
    later, labels = stream.rows[int(start * len(stream.rows)) :], sorted({*stream.table[reference]} - {None})
    for row in later[stream.rng.random(len(later)) < share]:
        wrong = stream.rng.choice([label for label in labels if label != stream.table[reference][row]])
        for name in stream.costs.keys() - {reference}:
            stream.table[name][row] = str(wrong)
            stream.table[f"{name}_confidence"][row] = 1.0


def slowly_worse(stream: Stream, reference: str) -> None:
    """The same on ever more rows, in steps too small to be seen."""
    for start in np.arange(0.1, 1, 0.1):
        confidently_wrong(stream, reference, 0.015, start)


def useless(stream: Stream, reference: str) -> None:
    for name in stream.costs.keys() - {reference}:
        stream.table[name] = stream.rng.permutation(stream.table[name]).tolist()


Change = Callable[[Stream, str], None]


class Outcome(NamedTuple):
    bill: float
    """As a share of the reference's, with the audits."""
    agreement: float
    second_half: float
    is_broken: bool
    """Whether the agreement so far was ever under the promise, after the warm-up."""
    is_outside: bool
    """Whether the agreement in the end is outside the bounds that `status` gives."""
    steps_back: int
    rate: float


def learned(folder: Path, reference: str, change: Change, seed: int, most: int | None = None) -> Outcome:
    stream = Stream(folder, seed)
    stream.rows = stream.rows[:most]
    change(stream, reference)
    with tempfile.TemporaryDirectory() as out:
        with votesack.connect(config=stream.config, reference=reference, promise=PROMISE, out=out) as live:
            started = time.perf_counter()
            labels = [live.decide(str(row)).label for row in stream.rows]
            seconds = time.perf_counter() - started
        status = votesack.status(out)
    assert np.isclose(status.cost, stream.paid)
    agrees = np.array(
        [label == stream.table[reference][row] for label, row in zip(labels, stream.rows, strict=True)]
    )
    so_far = agrees.cumsum() / np.arange(1, len(agrees) + 1)
    return Outcome(
        stream.paid / sum(stream.price(reference, row) for row in stream.rows),
        agrees.mean(),
        agrees[len(agrees) // 2 :].mean(),
        so_far[WARM_UP:].min() < PROMISE,
        not status.low - 1e-9 <= so_far[-1] <= status.high + 1e-9,
        sum(change.reason.startswith("Stepped back") for change in status.changes),
        len(labels) / seconds,
    )


def learning(folder: Path, _: Any, *, quick: bool) -> None:
    """One stream at a time, so that the learner has a core, as it would beside real models."""
    cases = [
        (pool, name, change)
        for change in (unchanged, confidently_wrong, useless)
        for pool, name in POOLS.items()
    ]
    cases += [(pool, name, unchanged) for pool, name in FURTHER_POOLS.items()]
    print("| pool | stream | bill | agreement | second half | at worst | steps back | requests a second |")
    for pool, reference, change in cases[:1] if quick else cases:
        run = partial(learned, folder / "data" / pool, reference, change, most=1_200 if quick else None)
        found = np.array(list(map(run, range(1 if quick else SEEDS))))
        bill, agreement, second_half, _, _, steps_back, rate = found.mean(axis=0)
        figures = (
            f"{bill:.3f} | {agreement:.1%} | {second_half:.1%} | {found[:, 2].min():.1%} | {steps_back:.1f}"
        )
        print(f"| {pool} | {change.__name__.replace('_', ' ')} | {figures} | {rate:,.0f} |", flush=True)


def broken_promises(folder: Path, _: Any, *, quick: bool) -> None:
    """Exits with an error if the promise breaks more often than it says."""
    print("| stream | broken promises | agreement outside its bounds | mean bill |")
    for change, count in (
        [(slowly_worse, 1)] if quick else [(unchanged, STREAMS), (confidently_wrong, 30), (slowly_worse, 30)]
    ):
        cases = [(*list(POOLS.items())[seed % len(POOLS)], 100 + seed) for seed in range(count)]
        found = np.array(
            Parallel(1 if quick else -1)(
                delayed(learned)(folder / "data" / pool, name, change, seed, 1_200 if quick else None)
                for pool, name, seed in cases
            )
        )
        counts = f"{found[:, 3].sum():.0f}/{count} | {found[:, 4].sum():.0f}/{count}"
        print(f"| {change.__name__.replace('_', ' ')} | {counts} | {found[:, 0].mean():.3f} |", flush=True)
        if not quick and found[:, 3].mean() > STATED_RISK:
            raise SystemExit("the gateway's promise broke too often")


# By title: the factor on the best member's price, or on all; and the request from which it holds.
PRICES = {
    "unchanged": (1, 1, 0),
    "best doubled": (2, 1, 0),
    "best doubled half way": (2, 1, 2_500),
    "best doubled near the end": (2, 1, 4_700),
    "all halved": (1, 0.5, 0),
}


def paced(folder: Path, share: float, seed: int, requests: int) -> list[float]:
    """For each of `PRICES`, the bill in budgets. The budget is this share of the best member's cost."""
    stream = Stream(folder, seed)
    pool = votesack.read_pool(folder / "members.csv", folder / "votes.csv")
    best = pool.names[int(pool.accuracy.argmax())]
    budget, half = share * stream.costs[best], len(stream.rows) // 2
    ensemble = votesack.select(pool.take(stream.rows[:half]), mean_budget=budget, estimate=False).ensemble
    bills = []
    for of_the_best, of_all, start in PRICES.values():
        stream.paid, stream.factors = 0.0, dict.fromkeys(stream.costs, 1.0)
        with votesack.connect(ensemble, stream.config) as live:
            for number, row in enumerate(np.resize(stream.rows[half:], requests)):
                if number == start:
                    stream.factors = dict.fromkeys(stream.costs, of_all) | {best: of_the_best * of_all}
                live.decide(str(row))
        bills.append(stream.paid / requests / budget)
    return bills


def pacing(folder: Path, _: Any, *, quick: bool) -> None:
    print(f"| pool | {' | '.join(PRICES)} |")
    for pool in list(POOLS)[:1] if quick else [*POOLS, "api_ferplus", "llm_boolq"]:
        cases = (
            [(0.2, 0, 100)]
            if quick
            else [(share, seed, PACED_REQUESTS) for share in (0.2, 0.5) for seed in range(SEEDS)]
        )
        found = np.array(
            Parallel(1 if quick else -1)(delayed(paced)(folder / "data" / pool, *case) for case in cases)
        )
        ranges = (
            f"{low:.3f} to {high:.3f}" for low, high in zip(found.min(axis=0), found.max(axis=0), strict=True)
        )
        print(f"| {pool} | {' | '.join(ranges)} |", flush=True)
