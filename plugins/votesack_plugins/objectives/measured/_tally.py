"""Bit-packed plurality: each machine operation tallies one block of 512 examples.

`packed[block, member]` holds bit planes. Plane 0 marks the member's right votes. The others spell a number
for its wrong label, counted per example from 1, so an open label set needs no more planes than members do.

A tally is three counters per example, a bit plane for each binary digit:
- top: the most votes on any wrong label;
- rivals: how many wrong labels have that many;
- lead: right votes minus top, in two's complement.

`tallies[level]` holds the tally of the first `level` chosen members, and its last planes are scratch space.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats, Ints
from votesack_plugins._jit import kernel
from votesack_plugins.objectives.measured._lanes import ROWS, WORDS, count, load, nothing, store

Planes = NDArray[np.uint64]


def aligned_zeros(*shape: int) -> Planes:
    """Zeroed planes that start on a cache line, so that no load straddles two."""
    words = int(np.prod(shape)) * WORDS
    spare = np.zeros(words + WORDS, dtype=np.uint64)
    start = -spare.ctypes.data // 8 % WORDS
    return spare[start : start + words].reshape(*shape, WORDS)


def planes_in_tally(digits: int) -> int:
    return 4 * digits + 1


@kernel
def pack(codes: NDArray[Any], truth: NDArray[Any], rows: Ints, numbers: Ints, packed: Planes) -> int:
    """Fill `packed` with the given rows, in that order, and return the highest wrong label's number."""
    highest = 0
    for place in range(packed.shape[0] * ROWS):
        block, word, bit = place // ROWS, place % ROWS // 64, np.uint64(1) << np.uint64(place % 64)
        if place >= len(rows):
            # Everyone is right on the padding, so it never adds to an error.
            for member in range(len(codes)):
                packed[block, member, 0, word] |= bit
            continue
        row, seen = rows[place], 0
        for member in range(len(codes)):
            label = codes[member, row]
            if label == truth[row]:
                packed[block, member, 0, word] |= bit
            elif label >= 0:
                if numbers[label] == 0:
                    seen += 1
                    numbers[label] = seen
                for plane in range(1, packed.shape[2]):
                    packed[block, member, plane, word] |= bit * np.uint64(numbers[label] >> (plane - 1) & 1)
        for member in range(len(codes)):
            numbers[codes[member, row]] = 0
        highest = max(highest, seen)
    return highest


@kernel
def add_vote(packed: Planes, block: int, chosen: Ints, level: int, tallies: Planes, slot: int) -> None:
    """Make `tallies[level + 1, slot]` from `tallies[level, slot]` and the votes of `chosen[level]`."""
    digits = tallies.shape[2] // 4
    top, rivals, lead, support = 0, digits, 2 * digits, 3 * digits + 1
    member, after = chosen[level], level + 1
    wrong = nothing()
    for plane in range(1, packed.shape[2]):
        wrong |= load(packed, (block, member, plane))

    overtakes, joins = wrong, nothing()
    if packed.shape[2] > 2:
        # Count the earlier members who gave the same wrong label.
        for digit in range(digits):
            store(tallies, (after, slot, support + digit), nothing())
        for earlier in range(level):
            carry = wrong
            for plane in range(1, packed.shape[2]):
                carry &= ~(
                    load(packed, (block, member, plane)) ^ load(packed, (block, chosen[earlier], plane))
                )
            for digit in range(digits):
                old = load(tallies, (after, slot, support + digit))
                store(tallies, (after, slot, support + digit), old ^ carry)
                carry &= old
        joins, carry = wrong, wrong
        for digit in range(digits):
            old = load(tallies, (after, slot, support + digit))
            highest = load(tallies, (level, slot, top + digit))
            overtakes &= ~(old ^ highest)
            joins &= ~(old ^ carry ^ highest)
            carry &= old

    carry, restart = overtakes, overtakes
    for digit in range(digits):
        old = load(tallies, (level, slot, top + digit))
        store(tallies, (after, slot, top + digit), old ^ carry)
        carry &= old
        old = load(tallies, (level, slot, rivals + digit))
        store(tallies, (after, slot, rivals + digit), ((old ^ joins) & ~overtakes) | restart)
        joins &= old
        restart = nothing()
    carry = load(packed, (block, member, 0)) | overtakes
    for digit in range(digits + 1):
        old = load(tallies, (level, slot, lead + digit))
        store(tallies, (after, slot, lead + digit), old ^ carry)
        carry &= old ^ overtakes


@kernel
def examples_lost(tallies: Planes, level: int, slot: int, split_ties: bool) -> float:
    """Wrong examples in one block. A split tie with r rivals counts as r / (r + 1) of one."""
    digits = tallies.shape[2] // 4
    rivals, lead = digits, 2 * digits
    behind = load(tallies, (level, slot, lead + digits))
    level_with_top = ~behind
    contested = nothing()
    for digit in range(digits):
        level_with_top &= ~load(tallies, (level, slot, lead + digit))
        contested |= load(tallies, (level, slot, rivals + digit))
    if not split_ties:
        return float(count(behind | level_with_top))
    lost = float(count(behind | (level_with_top & ~contested)))
    open_ties, number = count(level_with_top & contested), 0
    while open_ties:
        number += 1
        matching = level_with_top
        for digit in range(digits):
            plane = load(tallies, (level, slot, rivals + digit))
            matching &= plane if number >> digit & 1 else ~plane
        ties = count(matching)
        lost += ties * number / (number + 1)
        open_ties -= ties
    return lost


@kernel
def lost_with(
    packed: Planes, chosen: Ints, candidates: Ints, split_ties: bool, tallies: Planes, lost: Floats
) -> None:
    """Add to `lost` the wrong examples of the base plus each candidate. `chosen` is the base and a spare."""
    base, slot = len(chosen) - 1, len(tallies[0]) - 1
    for block in range(len(packed)):
        for level in range(base):
            add_vote(packed, block, chosen, level, tallies, slot)
        for place in range(len(candidates)):
            chosen[base] = candidates[place]
            add_vote(packed, block, chosen, base, tallies, slot)
            lost[place] += examples_lost(tallies, base + 1, slot, split_ties)
