"""Caches a method's results for as long as its object lives."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast
from weakref import WeakMethod

_Method = TypeVar("_Method", bound=Callable[..., Any])


def memoised(method: _Method, most: int | None = None) -> _Method:
    """A plain cache of a bound method is a reference cycle, where large arrays long outlive their use.

    This one does not keep the object alive, so whoever calls it must.
    """
    reference = WeakMethod(method)
    return cast(_Method, lru_cache(most)(lambda *arguments: cast(_Method, reference())(*arguments)))
