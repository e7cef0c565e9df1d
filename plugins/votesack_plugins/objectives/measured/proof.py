"""The exact search for `measured`: a depth-first walk over subsets that adds one member's votes at a time.

A branch is cut when the examples that it cannot win back already outnumber the incumbent's. Blocks are
tallied lazily, hardest first, so most subsets are dismissed on a small part of the examples.
"""

import itertools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import Incumbent, incumbent, kernel, may_win
from votesack_plugins.objectives.measured.tally import (
    Planes,
    add_vote,
    aligned_zeros,
    count,
    examples_lost,
    load,
    nothing,
    planes_in_tally,
    store,
)

_WORK_IN_SLICE = 500_000
# The tree is dealt out in a fixed number of shares, so that the number of cores changes no result.
_SHARES = 4
_LEVEL, _NEXT, _VISITED = range(3)


class _Tree(NamedTuple):
    """The problem, with members in search order. The last cost column is the one that breaks ties."""

    packed: Planes
    members: Ints
    costs: Floats
    ceilings: Floats
    cheapest_from: Floats
    right_from: Planes
    """Per example, how many members from this place on are right, capped to the counter's range."""
    examples: int
    split_ties: bool
    prunes: bool
    required: int
    """So many members come first, are always chosen, and count for neither cost nor size."""


class _Path(NamedTuple):
    """Where the walk stands. `ready[level]` blocks of `tallies[level]` are up to date."""

    share: int
    cursor: Ints
    places: Ints
    chosen: Ints
    spent: Floats
    tallies: Planes
    ready: Ints


def prove(
    search: plugin.Search, packed: Planes, split_ties: bool, floor: float, *, prunes: bool
) -> Iterator[float]:
    pool, budget = search.pool, search.budget
    members = budget.affordable[np.argsort(-pool.accuracy[budget.affordable], kind="stable")]
    members, required = np.append(np.array(budget.required, dtype=np.intp), members), len(budget.required)
    costs = np.column_stack([budget.costs[members], pool.cost[members]])
    deepest = budget.max_size + required
    digits = deepest.bit_length()
    right_from = aligned_zeros(len(packed), len(members) + 1, digits)
    _count_right(packed, members, right_from)
    tree = _Tree(
        packed,
        members,
        costs,
        np.append(budget.ceilings, math.inf),
        np.minimum.accumulate(costs[::-1])[::-1].copy(),
        right_from,
        pool.examples,
        split_ties,
        prunes,
        required,
    )
    paths = [_new_path(tree, deepest, share) for share in range(_SHARES)]
    with ThreadPoolExecutor(min(_SHARES, _cores())) as threads:
        for turn in itertools.count():
            if not (paths := [path for path in paths if path.cursor[_LEVEL] >= required]):
                break
            yield floor
            step = partial(_advance, tree, best=incumbent(search), work=_WORK_IN_SLICE)
            # The first turn stays in this thread, which can stop the clock while the kernel compiles.
            sizes = list(threads.map(step, paths) if turn else map(step, paths))
            for path, size in zip(paths, sizes, strict=True):
                search.evaluations += int(path.cursor[_VISITED])
                if size:
                    search.consider(path.chosen[required:size])
    yield math.inf


def _new_path(tree: _Tree, deepest: int, share: int) -> _Path:
    blocks = len(tree.packed)
    ready = np.zeros(deepest + 1, dtype=np.intp)
    ready[0] = blocks
    return _Path(
        share=share,
        cursor=np.array([tree.required, tree.required, 0], dtype=np.intp),
        places=np.arange(deepest, dtype=np.intp),
        chosen=tree.members[:deepest].copy(),
        spent=np.zeros((deepest + 1, len(tree.ceilings))),
        tallies=aligned_zeros(deepest + 1, blocks, planes_in_tally(tree.right_from.shape[2])),
        ready=ready,
    )


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@kernel
def _count_right(packed: Planes, members: Ints, right_from: Planes) -> None:
    for block in range(len(packed)):
        for place in range(len(members) - 1, -1, -1):
            full = ~nothing()
            for digit in range(right_from.shape[2]):
                full &= load(right_from, (block, place + 1, digit))
            carry = load(packed, (block, members[place], 0)) & ~full
            for digit in range(right_from.shape[2]):
                old = load(right_from, (block, place + 1, digit))
                store(right_from, (block, place, digit), old ^ carry)
                carry &= old


@kernel
def _advance(tree: _Tree, path: _Path, best: Incumbent, work: int) -> int:
    """Walk on for about `work` steps. Return the size of `path.chosen` if it may win, and otherwise 0."""
    level, place = path.cursor[_LEVEL], path.cursor[_NEXT]
    columns, found = len(tree.ceilings), 0
    dealt_at = min(tree.required + 2, len(path.chosen) - 1)
    path.cursor[_VISITED] = 0
    while work > 0 and not found:
        work -= 1
        if place == len(tree.members):
            level -= 1
            if level < tree.required:
                break
            place = path.places[level] + 1
            continue
        fits, seats = True, min(len(path.chosen) - level - 1, len(tree.members) - place - 1)
        if level == dealt_at:
            fits = (place + (path.places[level - 1] if level else 0)) % _SHARES == path.share
        for column in range(columns):
            path.spent[level + 1, column] = path.spent[level, column] + tree.costs[place, column]
            room = tree.ceilings[column] - path.spent[level + 1, column]
            fits &= room >= 0
            if fits and seats and tree.cheapest_from[place + 1, column] * seats > room:
                seats = int(room / tree.cheapest_from[place + 1, column] + 1e-9)
        if fits:
            path.cursor[_VISITED] += 1
            path.places[level], path.chosen[level] = place, tree.members[place]
            wins, promising = _judge(tree, path, level + 1, seats, best)
            work -= path.ready[level + 1] * (level + 2)
            found = level + 1 if wins else 0
            level += promising
        place += 1
    path.cursor[_LEVEL], path.cursor[_NEXT] = level, place
    return found


@kernel
def _judge(tree: _Tree, path: _Path, size: int, seats: int, best: Incumbent) -> tuple[bool, bool]:
    """Whether the chosen members may beat the incumbent, and whether they may with up to `seats` more."""
    blocks, rest = len(tree.packed), path.places[size - 1] + 1
    cost = path.spent[size, -1]
    larger_cost = cost + tree.cheapest_from[rest, -1] if seats else cost
    wins, promising = True, seats > 0
    lost = beyond_saving = 0.0
    path.ready[size] = 0
    for block in range(blocks):
        stale = size
        while path.ready[stale - 1] <= block:
            stale -= 1
        for level in range(stale, size + 1):
            add_vote(tree.packed, block, path.chosen, level - 1, path.tallies, block)
            path.ready[level] = block + 1
        if wins:
            lost += examples_lost(path.tallies, size, block, tree.split_ties)
            wins = may_win(lost / tree.examples, cost, size - tree.required, best)
        hopeless = 0.0
        if promising and tree.prunes:
            hopeless = _beyond_saving(tree, path.tallies, size, block, rest, seats)
            beyond_saving += hopeless
            promising = may_win(beyond_saving / tree.examples, larger_cost, size - tree.required + 1, best)
        # Later blocks are easier. If even this rate would not cut the branch, stop tallying.
        in_reach = beyond_saving + hopeless * (blocks - block - 1) >= best[0] * tree.examples
        if not wins and not (promising and tree.prunes and in_reach):
            break
    return wins, promising


@kernel
def _beyond_saving(tree: _Tree, tallies: Planes, level: int, block: int, rest: int, seats: int) -> float:
    """Examples lost even if each free seat votes right, as far as members from `rest` on are right."""
    digits = tree.right_from.shape[2]
    by_seats, by_votes = nothing(), nothing()
    level_by_seats, level_by_votes = ~nothing(), ~nothing()
    for digit in range(digits):
        lead = load(tallies, (level, block, 2 * digits + digit))
        free = ~nothing() if seats >> digit & 1 else nothing()
        right = load(tree.right_from, (block, rest, digit))
        level_by_seats &= ~(lead ^ free ^ by_seats)
        level_by_votes &= ~(lead ^ right ^ by_votes)
        by_seats = (lead & free) | (by_seats & (lead ^ free))
        by_votes = (lead & right) | (by_votes & (lead ^ right))
    # A negative lead is made up exactly when the addition carries into the sign.
    behind = load(tallies, (level, block, 3 * digits))
    lost = behind & ~(by_seats & by_votes)
    at_best_tied = ((level_by_seats & ~(behind ^ by_seats)) | (level_by_votes & ~(behind ^ by_votes))) & ~lost
    return float(count(lost) + count(at_best_tied) * (0.5 if tree.split_ties else 1.0))
