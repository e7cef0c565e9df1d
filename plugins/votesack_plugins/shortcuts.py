"""Ways to skip work: caching a method's results, and leaving the compiler out of small problems."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast
from weakref import WeakMethod

import votesack

# Small problems are done with numpy, since loading the compiler takes far longer than they do.
_MOST_MEMBERS = 20
_MOST_CALLS = 3000


class Allowance:
    """Says, call by call, whether a scorer's problem still counts as small."""

    def __init__(self, pool: votesack.Pool) -> None:
        self._calls = _MOST_CALLS if is_small(pool) else 0

    def spend(self) -> bool:
        self._calls -= 1
        return self._calls >= 0


def is_small(pool: votesack.Pool) -> bool:
    return len(pool) <= _MOST_MEMBERS and pool.examples <= 2000


_Method = TypeVar("_Method", bound=Callable[..., Any])


def cached_method(most: int | None = None) -> Callable[[_Method], _Method]:
    """Like `functools.lru_cache` on a method, but each object has a cache of its own, which dies with it."""
    return lambda method: cast(Any, cached_property(lambda self: memoised(method.__get__(self), most)))


def memoised(method: _Method, most: int | None = None) -> _Method:
    """Caches a bound method without keeping its object alive, so whoever calls it must.

    A plain cache would be a reference cycle, where large arrays long outlive their use.
    """
    reference = WeakMethod(method)
    return cast(_Method, lru_cache(most)(lambda *arguments: cast(_Method, reference())(*arguments)))
