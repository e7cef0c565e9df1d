"""Bit-packed plurality: each machine operation tallies one block of 512 examples.

`packed[block, member]` holds bit planes. Plane 0 marks the member's right votes. The others spell a number
for its wrong label, counted per example from 1, so an open label set needs no more planes than members do.

A tally is three counters per example, a bit plane for each binary digit:
- top: the most votes on any wrong label;
- rivals: how many wrong labels have that many;
- lead: right votes minus top, in two's complement.

`tallies[level]` holds the tally of the first `level` chosen members, and its last planes are scratch space.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.kernels import Incumbent, inlined_kernel, inner_kernel, kernel, may_win
from votesack_plugins.objectives.walk import SHARES, Walk, walk_on, walk_subsets

WORDS = 8
ROWS = 64 * WORDS
# Member-blocks in one call of the kernel that scores: some hundredths of a second.
_WORK_IN_SLICE = 4_000_000

Planes = NDArray[np.uint64]
"""Its last axis has the `WORDS` of one plane."""


class Packed:
    """Votes as bit planes, hardest examples first, so that a search sees early that an ensemble has lost.

    Examples that every member gets right are left out, since no ensemble loses them.
    """

    def __init__(self, votes: plugin.Votes) -> None:
        members = len(votes.codes)
        right = np.zeros(len(votes.truth), dtype=np.int32)
        for answers in votes.codes:
            right += answers == votes.truth
        rows = np.argsort(right, kind="stable")[: np.count_nonzero(right < members)]
        blocks = max(1, -(-len(rows) // ROWS))
        packed = _aligned_zeros(blocks, members, 1 + min(members, len(votes.labels)).bit_length())
        self.planes = packed
        # One entry more than there are labels: an abstention's code, −1, lands on it.
        numbers = np.zeros(len(votes.labels) + 1, dtype=np.intp)
        planes = 1 + _pack(votes.codes, votes.truth, rows, numbers, packed).bit_length()
        if planes < packed.shape[2]:
            self.planes = _aligned_zeros(blocks, members, planes)
            self.planes[:] = packed[:, :, :planes]

    def lost_with(self, base: Members, candidates: Ints, split_ties: bool) -> Floats:
        """The examples that `base` plus one candidate gets wrong, for each candidate."""
        size = len(base) + 1
        chosen = np.array([*base, 0], dtype=np.intp)
        candidates = np.ascontiguousarray(candidates, dtype=np.intp)
        tallies = _tallies(size, blocks=1)
        lost = np.zeros(len(candidates))
        step = max(1, _WORK_IN_SLICE // (size * (size + len(candidates))))
        for start in range(0, len(self.planes), step):
            if start:
                plugin.checkpoint()
            _lost_with(self.planes[start : start + step], chosen, candidates, split_ties, tallies, lost)
        return lost

    def prove(
        self, search: plugin.Search, split_ties: bool, floor: float, *, prunes: bool
    ) -> Iterator[float]:
        """The exact search: walk the subsets, the most accurate members first, adding one's votes at a time.

        A branch is cut when the examples that it cannot win back already outnumber the incumbent's. Blocks
        are tallied lazily, hardest first, so most subsets are dismissed on a small part of the examples.
        """
        budget, blocks = search.budget, len(self.planes)
        members = budget.affordable[np.argsort(-search.pool.accuracy[budget.affordable], kind="stable")]
        members = np.append(np.array(budget.required, dtype=np.intp), members)
        deepest = budget.max_size + len(budget.required)
        right_from = _aligned_zeros(blocks, len(members) + 1, deepest.bit_length())
        _count_right(self.planes, members, right_from)
        kernels = []
        for _ in range(SHARES):
            ready = np.array([blocks] + [0] * deepest, dtype=np.intp)
            tallies = _tallies(deepest, blocks)
            state = _ProofState(
                self.planes, right_from, search.pool.examples, split_ties, prunes, tallies, ready
            )
            kernels.append(partial(_advance, state))
        yield from walk_subsets(search, members, kernels, floor)


class _ProofState(NamedTuple):
    packed: Planes
    right_from: Planes
    """Per example, how many members from each place on are right, capped to the counter's range."""
    examples: int
    split_ties: bool
    prunes: bool
    tallies: Planes
    ready: Ints
    """`ready[level]` blocks of `tallies[level]` are up to date."""


def _tallies(size: int, blocks: int) -> Planes:
    return _aligned_zeros(size + 1, blocks, 4 * size.bit_length() + 1)


def _aligned_zeros(*shape: int) -> Planes:
    """Zeroed planes that start on a cache line, so that no load straddles two."""
    words = int(np.prod(shape)) * WORDS
    spare = np.zeros(words + WORDS, dtype=np.uint64)
    start = -spare.ctypes.data // 8 % WORDS
    return spare[start : start + words].reshape(*shape, WORDS)


@kernel
def _pack(codes: NDArray[Any], truth: NDArray[Any], rows: Ints, numbers: Ints, packed: Planes) -> int:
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


@inner_kernel
def _add_vote(packed: Planes, block: int, chosen: Ints, level: int, tallies: Planes, slot: int) -> None:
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
        for other in chosen[:level]:
            carry = wrong
            for plane in range(1, packed.shape[2]):
                carry &= ~(load(packed, (block, member, plane)) ^ load(packed, (block, other, plane)))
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


@inner_kernel
def _examples_lost(tallies: Planes, level: int, slot: int, split_ties: bool) -> float:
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
def _lost_with(
    packed: Planes, chosen: Ints, candidates: Ints, split_ties: bool, tallies: Planes, lost: Floats
) -> None:
    """Add to `lost` the wrong examples of the base plus each candidate. `chosen` is the base and a spare."""
    base, slot = len(chosen) - 1, len(tallies[0]) - 1
    for block in range(len(packed)):
        for level in range(base):
            _add_vote(packed, block, chosen, level, tallies, slot)
        for place in range(len(candidates)):
            chosen[base] = candidates[place]
            _add_vote(packed, block, chosen, base, tallies, slot)
            lost[place] += _examples_lost(tallies, base + 1, slot, split_ties)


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
def _advance(state: _ProofState, walk: Walk, best: Incumbent) -> int:
    return walk_on(_judge, state, walk, best)


@inlined_kernel
def _judge(state: _ProofState, walk: Walk, size: int, best: Incumbent) -> tuple[bool, bool, int]:
    """The judge that `walk_on` calls. It stops tallying as soon as neither of its answers can change."""
    blocks, rest = len(state.packed), walk.places[size - 1] + 1
    seats = min(len(walk.chosen) - size, len(walk.members) - rest)
    for column in range(len(walk.ceilings)):
        room = walk.ceilings[column] - walk.spent[size, column]
        if seats and walk.cheapest_from[rest, column] * seats > room:
            seats = int(room / walk.cheapest_from[rest, column] + 1e-9)
    cost = walk.spent[size, -1]
    larger_cost = cost + walk.cheapest_from[rest, -1] if seats else cost
    wins, promising = True, seats > 0
    lost = beyond_saving = 0.0
    state.ready[size] = 0
    for block in range(blocks):
        stale = size
        while state.ready[stale - 1] <= block:
            stale -= 1
        for level in range(stale, size + 1):
            _add_vote(state.packed, block, walk.chosen, level - 1, state.tallies, block)
            state.ready[level] = block + 1
        if wins:
            lost += _examples_lost(state.tallies, size, block, state.split_ties)
            wins = may_win(lost / state.examples, cost, size - walk.required, best)
        hopeless = 0.0
        if promising and state.prunes:
            hopeless = _beyond_saving(state, size, block, rest, seats)
            beyond_saving += hopeless
            promising = may_win(beyond_saving / state.examples, larger_cost, size - walk.required + 1, best)
        # Later blocks are easier. If even this rate would not cut the branch, stop tallying.
        in_reach = beyond_saving + hopeless * (blocks - block - 1) >= best[0] * state.examples
        if not wins and not (promising and state.prunes and in_reach):
            break
    return wins, promising, state.ready[size] * (size + 1)


@inner_kernel
def _beyond_saving(state: _ProofState, level: int, block: int, rest: int, seats: int) -> float:
    """Examples lost even if each free seat votes right, as far as members from `rest` on are right."""
    digits = state.right_from.shape[2]
    by_seats, by_votes = nothing(), nothing()
    level_by_seats, level_by_votes = ~nothing(), ~nothing()
    for digit in range(digits):
        lead = load(state.tallies, (level, block, 2 * digits + digit))
        free = ~nothing() if seats >> digit & 1 else nothing()
        right = load(state.right_from, (block, rest, digit))
        level_by_seats &= ~(lead ^ free ^ by_seats)
        level_by_votes &= ~(lead ^ right ^ by_votes)
        by_seats = (lead & free) | (by_seats & (lead ^ free))
        by_votes = (lead & right) | (by_votes & (lead ^ right))
    # A negative lead is made up exactly when the addition carries into the sign.
    behind = load(state.tallies, (level, block, 3 * digits))
    lost = behind & ~(by_seats & by_votes)
    at_best_tied = ((level_by_seats & ~(behind ^ by_seats)) | (level_by_votes & ~(behind ^ by_votes))) & ~lost
    return float(count(lost) + count(at_best_tied) * (0.5 if state.split_ties else 1.0))


# The kernels above work on a numba type for 512 bits, which LLVM maps to the widest registers there are.
# `load(array, index)` and `store(array, index, lanes)` address the last axis of `Planes`, and the operators
# &, |, ^ and ~ work on all the bits at once.

_VECTOR = ir.VectorType(ir.IntType(64), WORDS)


class _LanesType(types.Type):  # type: ignore[misc]
    """numba's type for a `_VECTOR`."""


register_model(_LanesType)(partial(models.PrimitiveModel, be_type=_VECTOR))
_LANES = _LanesType("Lanes")
_instruction: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    parts = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    index = [context.cast(builder, part, part_type, types.intp) for part, part_type in parts]
    index.append(context.get_constant(types.intp, 0))
    first_word = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(first_word, _VECTOR.as_pointer())


@_instruction
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=8, typ=_VECTOR)

    return _LANES(array, index), emit


@_instruction
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=8)

    return types.void(array, index, lanes), emit


@_instruction
def nothing(_: Any) -> Any:
    return _LANES(), lambda *_: ir.Constant(_VECTOR, [0] * WORDS)


@_instruction
def count(_: Any, lanes: Any) -> Any:
    """The number of set bits."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def call(name: str, returns: Any, argument: Any) -> Any:
            declared = ir.FunctionType(returns, [_VECTOR])
            function = cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.v{WORDS}i64")
            return builder.call(function, [argument])

        return call("vector.reduce.add", ir.IntType(64), call("ctpop", _VECTOR, arguments[0]))

    return types.int64(lanes), emit


def _define_operator(operation: Callable[..., Any], instruction: str, operands: int) -> None:
    def result_type(*given: Any) -> Any:
        return _LANES if given == (_LANES,) * operands else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments)

    type_callable(operation)(lambda _: result_type)
    lower_builtin(operation, *[_LANES] * operands)(emit)


_define_operator(operator.invert, "not_", operands=1)
for _name, _llvm_name in {"and_": "and_", "iand": "and_", "or_": "or_", "ior": "or_", "xor": "xor"}.items():
    _define_operator(getattr(operator, _name), _llvm_name, operands=2)
