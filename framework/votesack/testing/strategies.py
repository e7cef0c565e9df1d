"""Hypothesis strategies that draw votesack's inputs, with the awkward cases well represented."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from hypothesis import strategies as st

from votesack.data.pool import Pool
from votesack.io.pool import read_pool
from votesack.plugin import Floats

Columns = dict[str, list[Any]]
Case = tuple[Pool, dict[str, float]]
"""A pool and its budget."""

# The needs that are no column of the members table.
_RECORDED = ("accuracy", "votes", "scores", "points")
# Few distinct values, so that members are often equal in one respect or in all.
_THOUSANDTHS = st.integers(1, 999).map(lambda steps: steps / 1000)
_ACCURACIES = st.sampled_from([0.0, 0.3, 0.5, 0.6, 0.7, 0.9, 1.0]) | _THOUSANDTHS
_COSTS = st.sampled_from([0.0, 0.1, 0.2, 1.0, 2.0]) | st.integers(1, 60).map(lambda steps: steps / 10)


def _cells(draw: st.DrawFn, choices: Sequence[Any], rows: int) -> list[Any]:
    """A column of these values. It takes one draw, since hypothesis is slow to draw each cell."""
    return [choices[byte % len(choices)] for byte in draw(st.binary(min_size=rows, max_size=rows))]


@st.composite
def pools(
    draw: st.DrawFn, min_size: int = 1, max_size: int = 7, columns: Sequence[str] = ("memory",)
) -> Columns:
    """Members tables with `name`, `cost`, `accuracy` and further columns of amounts.

    They include zero costs, equal members, and accuracies of 0, 1 and under one half.
    """
    size = draw(st.integers(min_size, max_size))
    table: Columns = {"name": list(draw(st.permutations([f"m{place}" for place in range(size)])))}
    for column in ("accuracy", "cost", *columns):
        values = _ACCURACIES if column == "accuracy" else _COSTS
        table[column] = draw(st.lists(values, min_size=size, max_size=size))
    return table


@st.composite
def votes(draw: st.DrawFn, names: Sequence[str], max_examples: int = 12, max_labels: int = 5) -> Columns:
    """Votes tables for the named members, with abstentions."""
    examples = draw(st.integers(1, max_examples))
    labels = [f"c{place}" for place in range(draw(st.integers(1, max_labels)))]
    answers = {name: _cells(draw, [*labels, ""], examples) for name in names}
    return {"truth": _cells(draw, labels, examples), **answers}


@st.composite
def scores(draw: st.DrawFn, names: Sequence[str], max_examples: int = 12) -> Columns:
    """Tables of the named members' scores: passes and fails, or grades in steps."""
    examples = draw(st.integers(1, max_examples))
    values = [0.0, 1.0] if draw(st.booleans()) else [-2.5, 0.0, 3.0, 70.0]
    return {f"{name}_score": _cells(draw, values, examples) for name in names}


@st.composite
def budgets(draw: st.DrawFn, pool: Columns, columns: Sequence[str] = ("cost", "memory")) -> dict[str, float]:
    """Limits on one or more of the pool's columns. Something always fits, often exactly."""
    places = st.integers(0, len(pool["name"]) - 1)
    subset = draw(st.sets(places, min_size=1))
    limited = [column for column in columns if column in pool]
    return {
        column: sum(pool[column][place] for place in subset) + draw(st.sampled_from([0.0, 0.05, 1.0]))
        for column in limited[: draw(st.integers(1, len(limited)))]
    }


def tables(n: int) -> st.SearchStrategy[Floats]:
    """Valid p(n,k) tables, flat stretches and jumps included."""
    chances = st.sampled_from([0.0, 1.0]) | st.integers(0, 100).map(lambda steps: steps / 100)
    return st.lists(chances, min_size=n + 1, max_size=n + 1).map(np.sort)


@st.composite
def points(draw: st.DrawFn, names: Sequence[str], max_examples: int = 5) -> Columns:
    """Votes tables of points on a small grid, so that they often coincide or line up."""
    examples = draw(st.integers(1, max_examples))
    return {f"{name}_{axis}": _cells(draw, range(5), examples) for name in ("truth", *names) for axis in "xy"}


@st.composite
def problems(draw: st.DrawFn, needs: Sequence[str] = (), max_size: int = 6) -> Case:
    """A pool that has votes, scores or points, all else that `Objective.needs` names, and a budget for it."""
    columns = [need for need in needs if need not in ("cost", "memory", *_RECORDED)]
    members = draw(pools(max_size=max_size, columns=["memory", *columns]))
    recorded = points if "points" in needs else scores if "scores" in needs else votes
    return read_pool(members, draw(recorded(members["name"]))), draw(budgets(members))


def roomy_problems(needs: Sequence[str] = ()) -> st.SearchStrategy[Case]:
    """Like `problems`, but with independent members and a wide budget, so that the optimum is large."""
    return st.integers(0, 99).map(partial(roomy_problem, tuple(needs)))


@cache
def roomy_problem(needs: tuple[str, ...], seed: int) -> Case:
    rng, names = np.random.default_rng(seed), [f"m{place}" for place in range(6)]
    columns = ["cost", "memory", *(need for need in needs if need not in _RECORDED)]
    members: Columns = {"name": names} | {column: rng.integers(2, 5, 6).tolist() for column in columns}
    if "points" in needs:
        columns = [f"{name}_{axis}" for name in ("truth", *names) for axis in "xy"]
        recorded = {column: rng.integers(5, size=5).tolist() for column in columns}
    elif "scores" in needs:
        chances = dict(zip(names, rng.random((len(names), 200)), strict=True))
        recorded = {f"{name}_score": (rng.random(200) < chance).tolist() for name, chance in chances.items()}
        recorded |= {f"{name}_confidence": chance.tolist() for name, chance in chances.items()}
    else:
        recorded = {"truth": [0, 1] * 100}
        recorded |= {name: (recorded["truth"] ^ (rng.random(200) < 0.3)).tolist() for name in names}
        for name in names:
            is_right = np.equal(recorded[name], recorded["truth"])
            recorded[f"{name}_confidence"] = (0.5 + 0.1 * is_right + 0.4 * rng.random(200)).tolist()
    return read_pool(members, recorded), {"cost": sum(members["cost"]) - 1.0}


@cache
def hard_problem(seed: int) -> Case:
    """A pool that is too large for luck: costs follow accuracy closely, and the votes are mostly noise."""
    rng, names = np.random.default_rng(seed), [f"m{place}" for place in range(26)]
    accuracy = rng.uniform(0.52, 0.7, len(names))
    cost = np.log(accuracy / (1 - accuracy)) + rng.uniform(0.2, 0.22, len(names))
    truth = rng.integers(2, size=300)
    recorded = {
        name: truth ^ (rng.random(300) > chance) for name, chance in zip(names, accuracy, strict=True)
    }
    return read_pool({"name": names, "cost": cost}, {"truth": truth, **recorded}), {"cost": cost.sum() / 3.5}
