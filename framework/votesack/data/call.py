"""The tokens of a call to a language model, and their price."""

from typing import NamedTuple, TypeVar

from votesack.data.types import Floats

_Count = TypeVar("_Count", float, Floats)


class Tokens(NamedTuple):
    """What one call read and wrote."""

    read: float
    """With the cached ones."""
    written: float
    """With those of thinking."""
    cached: float = 0


def bill(read: _Count, written: _Count, cached: _Count, prices: Tokens) -> _Count:
    """For one call or many. `cached` is part of `read`, and `prices` has the price of each kind of token."""
    return (read - cached) * prices.read + cached * prices.cached + written * prices.written
