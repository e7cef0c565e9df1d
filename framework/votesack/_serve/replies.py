"""What a callback returns, checked and made into an answer."""

import inspect
import math
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, cast

import numpy as np

from votesack._data.answer import Answer, Point
from votesack._data.column import Column
from votesack._data.labels import LabelCodes
from votesack._data.text import one_value
from votesack._plugin.errors import VotesackError, quoted


def point_of(name: str, reply: Any) -> Point | None:
    reply = reply.label if isinstance(reply, Answer) else reply
    try:
        if isinstance(reply, str | bytes | Mapping | set):
            raise TypeError
        x, y = (math.nan, math.nan) if reply is None else map(float, reply)
    except (TypeError, ValueError):
        raise _refusal(name, reply, "(x, y) or None") from None
    if math.isinf(x) or math.isinf(y) or math.isnan(x) != math.isnan(y):
        raise _refusal(name, reply, "two finite numbers, or None")
    return None if math.isnan(x) else (x, y)


def code_of(name: str, reply: Any, coder: LabelCodes) -> int:
    if type(reply) is str:
        return coder[reply]
    try:
        return coder.of_value(one_value(reply.label if isinstance(reply, Answer) else reply))
    except TypeError:
        raise _refusal(name, reply, "one label, a votesack.Answer, or None") from None


def replies_for(name: str, given: Any, rows: int) -> Sequence[Any]:
    """What `decide_many`'s callback returned, as a sequence with a reply for each row."""
    if (
        isinstance(given, str | bytes | Mapping | set)
        or not isinstance(given, Sized)
        or getattr(given, "ndim", 1) == 0
    ):
        raise _refusal(name, given, "a sequence, with an answer for each row")
    if len(given) != rows:
        raise VotesackError(f"{quoted(name)} gave {len(given)} answers for {rows} rows")
    if hasattr(given, "dtype") and len(getattr(given, "shape", ())) == 1:
        # Through its column, so that it is read as it is in a frame.
        with suppress(TypeError):
            values, _, places = Column.of(given).factorized()
            return list(map([*values, None].__getitem__, places.tolist()))
    # Iterating over a data frame would give its columns.
    return cast(Sequence[Any], np.asarray(given) if hasattr(given, "columns") else given)


def _refusal(name: str, reply: Any, wanted: str) -> VotesackError:
    if inspect.iscoroutine(reply):
        reply.close()
        return VotesackError(f"{quoted(name)} answered with a coroutine; await it, or use `adecide`")
    return VotesackError(f"{quoted(name)} answered {quoted(reply)}; it should be {wanted}")
