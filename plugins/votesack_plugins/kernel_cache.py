"""numba's disk cache, made safe to lose and safe to upgrade."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache


@cache
def _sources() -> str:
    """numba watches only a kernel's own file, and would miss a change to a function that it calls."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        if re.search(rb"kernels import|numba", source := path.read_bytes()):
            digest.update(source)
    return digest.hexdigest()


class KernelCache(FunctionCache):  # type: ignore[misc]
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
