"""Ways to skip work: caching a method's results, and leaving the compiler out of small problems."""

from collections.abc import Callable
from functools import lru_cache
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


def memoised(method: _Method, most: int | None = None) -> _Method:
    """Caches a method's results for as long as its object lives.

    A plain cache of a bound method is a reference cycle, where large arrays long outlive their use.
    This one does not keep the object alive, so whoever calls it must.
    """
    reference = WeakMethod(method)
    return cast(_Method, lru_cache(most)(lambda *arguments: cast(_Method, reference())(*arguments)))
