"""Proofs and scoring, beside the peers when they are given."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np
from check_references import cases
from scale import timed
from threadpoolctl import threadpool_limits

import votesack


def read(folder: Path, name: str) -> votesack.Pool:
    data = folder / "data" / name
    return votesack.read_pool(
        data / "members.csv", data / "votes.csv" if (data / "votes.csv").exists() else None
    )


def timed_select(pool: votesack.Pool, budget: float, objective: object) -> tuple[votesack.Result, float]:
    """Wall time of the whole call, binding included, after a first call has loaded the kernels."""
    votesack.select(pool, budget, objective=objective, time_limit=0.01)
    started = time.perf_counter()
    result = votesack.select(pool, budget, objective=objective, time_limit=60)
    return result, time.perf_counter() - started


@contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def independent(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    # The short first call of `timed_select` may end before it loads a kernel, which outlasts these proofs.
    votesack.warm()
    seconds, proved, ratios = [], 0, []
    for case in cases(folder, "independent")[:: 4 if quick else 1]:
        pool = read(folder, case["pool"])
        result, spent = timed_select(pool, case["budget"], case["objective"])
        seconds.append(spent)
        proved += result.status == "optimal"
        if peers:
            scorer = votesack.plugin.Objective.of(case["objective"]).bind(pool)
            ratios.append(
                [
                    peer(scorer, case["budget"], 10) / result.error
                    for peer in (peers.genetic, peers.tree_parzen)
                ]
            )
    print(
        f"{proved} of {len(seconds)} proved; median {np.median(seconds):.4f} s, slowest {max(seconds):.4f} s"
    )
    command = ("select", folder / "data/timm_imagenet/members.csv", "--budget", 1)
    whole = np.median([timed(*command)[0] for _ in range(1 if quick else 9)])
    print(f"timm_imagenet at 1, as a whole command: {whole:.2f} s")
    for name, column in zip(("pymoo", "Optuna"), np.transpose(ratios), strict=False):
        print(
            f"{name} in 10 s: optimal in {np.sum(column < 1 + 1e-9)}; its error is {column.min():.3f} to "
            f"{column.max():.3f} times the least, {np.median(column):.3f} at the median"
        )


def scoring(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    """The work of a greedy round: a base of five, and each other member added in turn, on every example."""
    pool = read(folder, "mmlu_pro")
    scorer, rng = votesack.plugin.Objective.of("measured").bind(pool), np.random.default_rng(0)
    rounds = [np.split(rng.permutation(len(pool)), [5]) for _ in range(100 if quick else 20_000)]
    scorer.errors_with(*rounds[0])
    with one_core():
        started = time.perf_counter()
        rate = sum(len(scorer.errors_with(*a_round)) for a_round in rounds) / (time.perf_counter() - started)
        theirs = peers.autogluon_rate(pool) if peers else None
    print(f"votesack, one core: {rate:,.0f} ensembles a second")
    if theirs:
        print(f"AutoGluon, one core: {theirs:,.0f}, so votesack does {rate / theirs:,.0f} times as many")
    with one_core():
        for objective in ("measured", "binary"):
            options = {
                "objective": objective,
                "selector": "exhaustive",
                "estimate": False,
                "max_members": 2 if quick else 8,
            }
            result = [votesack.select(pool, **options) for _ in range(2)][-1]
            print(f"exhaustive on {objective}: {result.evaluations / result.seconds:,.0f} ensembles a second")
    larger = read(folder, "mmlu_pro_all")
    with one_core():
        _, alone = timed_select(larger, 9, "measured")
    _, together = timed_select(larger, 9, "measured")
    print(f"proving mmlu_pro_all at 9: {alone:.2f} s on one core, {together:.2f} s on all")


def measured(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    for name, budget in (("crowd_bluebirds", 7), ("mmlu_pro", 60), ("digits", 5))[quick:]:
        pool = read(folder, name)
        result, spent = timed_select(pool, budget, "measured")
        print(f"{name} at {budget}: {result.accuracy:.2%}, {result.status} in {spent:.3f} s")
        if peers:
            accuracy, proved, spent = peers.constraint_solver(pool, budget, 60)
            print(f"  CP-SAT: {accuracy:.2%}, {'proved' if proved else 'not proved'} in {spent:.1f} s")
