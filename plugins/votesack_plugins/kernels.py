"""Compiles kernels with numba: cached on disk where possible, announced, and outside the time limit.

Importing numba is slow, so only kernel modules import this one, and they are imported on first use.
A kernel sees neither the clock nor Ctrl-C, so a search keeps its state in arrays and runs in short slices.
"""

import hashlib
import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from votesack import plugin

with plugin.off_the_clock():
    import numba
    from numba.core import caching, event
    from numba.extending import register_jitable

_Function = TypeVar("_Function", bound=Callable[..., Any])
_log = logging.getLogger("votesack")
_OPTIONS: dict[str, object] = {"_nrt": False, "error_model": "numpy"}
_cache_is_writable = True


def kernel(function: _Function, **options: object) -> _Function:
    """Compile a function that Python calls. By default it may not allocate, which saves reference counts."""
    global _cache_is_writable
    compiled = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS | options)(function)
    # This method both compiles and loads from the cache.
    compiled.compile = plugin.off_the_clock()(compiled.compile)
    try:
        compiled._cache = _KernelCache(function)
    except RuntimeError:
        # Neither the install nor the home folder can be written, as in many containers.
        _cache_is_writable = False
    return cast(_Function, compiled)


def inner_kernel(function: _Function) -> _Function:
    """Compile a function for other kernels only, which takes far less time. Python runs it uncompiled."""
    return cast(_Function, register_jitable(**_OPTIONS)(function))


def inlined_kernel(function: _Function) -> _Function:
    """Compile a function into each kernel that calls it. It may then take another kernel as an argument."""
    return kernel(function, inline="always")


def allocating_kernel(function: _Function) -> _Function:
    """Compile a function that creates arrays. Its sums may be reordered, so that they vectorise."""
    return kernel(function, _nrt=True, fastmath={"reassoc", "contract"})


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """numba's disk cache, made safe to lose and safe to upgrade."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = self._cache_file._source_stamp, _sources()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            # A file was emptied or cut, which unpickling reports in many ways. The kernel is compiled anew.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # A full or read-only disk costs only the time to compile again.
        with suppress(Exception):
            super().save_overload(signature, compiled)


@cache
def _sources() -> str:
    """numba watches only a kernel's own file, and would miss a change to a function that it calls."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        if re.search(rb"kernels import|numba", source := path.read_bytes()):
            digest.update(source)
    return digest.hexdigest()


class _Announce(event.Listener):  # type: ignore[misc]
    said = False

    def on_start(self, started: Any) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.said = True
            _log.info(
                "Compiling the search kernels. This happens once, and takes a few seconds."
                if _cache_is_writable
                else "Compiling the search kernels. To keep them, set NUMBA_CACHE_DIR to a writable folder."
            )

    def on_end(self, _: object) -> None:
        pass


event.register("numba:compile", _Announce())

# Errors or costs this close, relative to their size, are tied, as in `Candidate.beats`.
TOLERANCE = 1e-12

Incumbent = tuple[float, float, int]
"""The error, cost and size of the best ensemble so far."""


def incumbent(search: plugin.Search) -> Incumbent:
    best = search.best
    return (best.error, best.cost, len(best.members)) if best else (math.inf, math.inf, 0)


@inner_kernel
def may_win(error: float, cost: float, size: int, best: Incumbent) -> bool:
    """Whether an ensemble with at least this error, cost and size could replace the incumbent."""
    if error * (1 - TOLERANCE) > best[0]:
        return False
    if error < best[0] * (1 - TOLERANCE):
        return True
    if cost * (1 - TOLERANCE) > best[1]:
        return False
    return cost < best[1] * (1 - TOLERANCE) or size <= best[2]
