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
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.kernels import kernel

# MERGED A numba type for 512 bits, one for each example. LLVM maps it to the widest registers there are.
#
# `load(array, index)` and `store(array, index, lanes)` address the last axis of an array of shape (..., 8),
# and the operators &, |, ^ and ~ work on all the bits at once.

WORDS = 8
ROWS = 64 * WORDS

_VECTOR = ir.VectorType(ir.IntType(64), WORDS)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Lanes")


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


register_model(_LanesType)(_LanesModel)
_LANES = _LanesType()


def _instruction(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(definition))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    parts = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    index = [context.cast(builder, part, its_type, types.intp) for part, its_type in parts]
    first_word = cgutils.get_item_pointer(
        context, builder, array_type, array, [*index, context.get_constant(types.intp, 0)]
    )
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
            its_type = ir.FunctionType(returns, [_VECTOR])
            function = cgutils.get_or_insert_function(builder.module, its_type, f"llvm.{name}.v{WORDS}i64")
            return builder.call(function, [argument])

        return call("vector.reduce.add", ir.IntType(64), call("ctpop", _VECTOR, arguments[0]))

    return types.int64(lanes), emit


def _define_binary(operation: Callable[..., Any], instruction: str) -> None:
    @_instruction
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _LANES(left, right), lambda _, builder, __, both: getattr(builder, instruction)(*both)

    def typed(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None

    overload(operation, jit_options={"_nrt": False}, strict=False)(typed)


@_instruction
def _inverted(_: Any, lanes: Any) -> Any:
    return _LANES(lanes), lambda _, builder, __, one: builder.xor(one[0], ir.Constant(_VECTOR, [-1] * WORDS))


def _typed_invert(lanes: Any) -> Any:
    return (lambda lanes: _inverted(lanes)) if lanes == _LANES else None


overload(operator.invert, jit_options={"_nrt": False}, strict=False)(_typed_invert)
for _operations, _name in (
    ((operator.and_, operator.iand), "and_"),
    ((operator.or_, operator.ior), "or_"),
    ((operator.xor,), "xor"),
):
    for _operation in _operations:
        _define_binary(_operation, _name)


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


# MERGED A pool's votes as bit planes.

# Member-blocks in one call of the kernel: some hundredths of a second.
_WORK_IN_SLICE = 4_000_000


class Packed:
    """Hardest examples first, so that a search sees early that an ensemble has lost.

    Examples that every member gets right are left out, since no ensemble loses them.
    """

    def __init__(self, votes: plugin.Votes) -> None:
        members = len(votes.codes)
        right = np.zeros(len(votes.truth), dtype=np.int32)
        for answers in votes.codes:
            right += answers == votes.truth
        rows = np.argsort(right, kind="stable")[: np.count_nonzero(right < members)]
        blocks = max(1, -(-len(rows) // ROWS))
        self.planes = packed = aligned_zeros(
            blocks, members, 1 + min(members, len(votes.labels)).bit_length()
        )
        # One entry more than there are labels: an abstention's code, −1, lands on it.
        numbers = np.zeros(len(votes.labels) + 1, dtype=np.intp)
        planes = 1 + pack(votes.codes, votes.truth, rows, numbers, packed).bit_length()
        if planes < packed.shape[2]:
            self.planes = aligned_zeros(blocks, members, planes)
            self.planes[:] = packed[:, :, :planes]

    def lost_with(self, base: Members, candidates: Ints, split_ties: bool) -> Floats:
        size = len(base) + 1
        chosen = np.array([*base, 0], dtype=np.intp)
        candidates = np.ascontiguousarray(candidates, dtype=np.intp)
        tallies = aligned_zeros(size + 1, 1, planes_in_tally(size.bit_length()))
        lost = np.zeros(len(candidates))
        step = max(1, _WORK_IN_SLICE // (size * (size + len(candidates))))
        for start in range(0, len(self.planes), step):
            if start:
                plugin.checkpoint()
            lost_with(self.planes[start : start + step], chosen, candidates, split_ties, tallies, lost)
        return lost
