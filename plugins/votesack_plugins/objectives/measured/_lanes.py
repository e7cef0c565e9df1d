"""A numba type for 512 bits, one for each example. LLVM maps it to the widest registers there are.

`load(array, index)` and `store(array, index, lanes)` address the last axis of an array of shape (..., 8),
and the operators &, |, ^ and ~ work on all the bits at once.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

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
