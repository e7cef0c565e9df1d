"""The default selection with its estimate: on a quiet machine, on a busy one, and beside peers."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scale import busy, write_members, write_votes
from soft import halves, read

import votesack


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def on_labels(members: int, examples: int, labels: int | None) -> votesack.Pool:
    with tempfile.TemporaryDirectory() as name:
        write_votes(Path(name), write_members(Path(name), members), examples, labels)
        return votesack.read_pool(Path(name, "members.csv"), Path(name, "votes.csv"))


def on_probabilities(members: int, examples: int, labels: int) -> votesack.Pool:
    """Members see the truth through noise, part of which they share. A budget of 300 buys about ten."""
    rng = np.random.default_rng(0)
    skill, truth, shared = (
        rng.uniform(1.2, 2.4, members),
        rng.integers(labels, size=examples),
        rng.normal(size=(examples, labels)),
    )
    votes = {"truth": truth}
    for place, own in enumerate(skill):
        odds = np.exp(
            own * (own * np.eye(labels)[truth] + 0.6 * shared + 0.8 * rng.normal(size=shared.shape))
        )
        votes |= {f"m{place}_p_{label}": column for label, column in enumerate(odds.T / odds.sum(axis=1))}
    cost = 10 * np.exp(1.75 * (skill - 1.2) + rng.normal(0, 0.3, members))
    return votesack.read_pool({"name": [f"m{place}" for place in range(members)], "cost": cost}, votes)


def default(*, quick: bool) -> None:
    examples = 500 if quick else 10_000
    pools = {
        "30 members, 10 labels": lambda: on_labels(30, examples, 10),
        "the same with probabilities": lambda: on_probabilities(30, examples, 10),
        "300 members, 10 labels": lambda: on_labels(300, examples, 10),
        "30 members, 100 labels": lambda: on_labels(30, examples, 100),
        "30 members, open answers": lambda: on_labels(30, examples, None),
    }
    print(
        f"| {examples:,} rows | first call | median of five more | estimate | cut short | beside four "
        f"busy processes |"
    )
    for name, make in list(pools.items())[: 1 if quick else None]:
        pool = make()
        calls = [timed(partial(votesack.select, pool, 300)) for _ in range(2 if quick else 6)]
        (quiet, *_), (first, *later) = zip(*calls, strict=True)
        with busy(0 if quick else 4):
            loaded = votesack.select(pool, 300)
        same = (
            "the same ensemble"
            if loaded.ensemble.rule == quiet.ensemble.rule
            else f"{100 * (loaded.accuracy - quiet.accuracy):+.2f} points"
        )
        print(
            f"| {name} | {first:.1f} | {np.median(later):.1f} | {quiet.estimate.accuracy:.2%} | "
            f"{quiet.cut_short} | "
            f"{same}{', cut short' * loaded.cut_short} |",
            flush=True,
        )


def beside_peers(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    """With no budget, since the peers know none, and without the estimate."""
    print("| table | votesack | AutoGluon | stacking | AutoGluon's time / ours |")
    pools = {
        name: read(folder, name)
        for name in ("proba_phoneme", "proba_digits", "proba_wine")[: 1 if quick else None]
    }
    for name, pool in (
        pools if quick else pools | {"30 × 10,000 × 10, generated": on_probabilities(30, 20_000, 10)}
    ).items():
        runs = []
        splits = list(halves(pool, 1 if quick else 3 if pool.examples > 10_000 else 10))
        # Each tool has its turn whole: after a product, BLAS's idle threads spin and would slow the next.
        # The faster of two runs counts, which leaves out imports and a collection of the others' garbage.
        for tool in (ours_on_probabilities, *((peers.by_autogluon, peers.by_stacking) if peers else ())):
            runs.append(np.mean([min(tool(seen, new), tool(seen, new)) for seen, new in splits], axis=0))
        cells = [f"{accuracy:.2%} in {seconds:.3f} s" for accuracy, seconds in runs]
        cells += [f"{runs[1][1] / runs[0][1]:.1f}"] if peers else []
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def ours_on_probabilities(seen: votesack.Pool, new: votesack.Pool) -> tuple[float, float]:
    """The held-out accuracy and the seconds to fit."""
    # A copy has nothing cached from an earlier run.
    seen = seen.take(np.arange(seen.examples))
    result, seconds = timed(lambda: votesack.select(seen, estimate=False))
    return result.ensemble.right_on(new).mean(), seconds
