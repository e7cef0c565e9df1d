"""Work on another core, in a forked copy of this process.

Threads would gain nothing, since a search is made of small numpy calls that wait for each other's lock. A
fresh process would take longer to import its libraries than most searches take.
"""

import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_LOOKS = 0.05


def spare_cores() -> int:
    """None count where a fork is unsafe, as beside other threads, or where this is itself a worker."""
    if sys.platform != "linux" or threading.active_count() > 1 or multiprocessing.parent_process():
        return 0
    return len(os.sched_getaffinity(0)) - 1


@cache
def end_with(parent: int) -> None:
    """End this process once its parent is gone. It would run on for minutes, with nobody to report to."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Helper(Generic[_Result]):
    """It only ever saves time: if it fails in any way there is no result, and the caller does the work."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._results, sender = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(work, sender, os.getpid()), daemon=True
        )
        with sender, suppress(OSError), warnings.catch_warnings():
            # Python warns of the idle threads of native libraries too, which the work does not use.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()

    def _serve(self, work: Callable[[], _Result], sender: Connection, caller: int) -> None:
        end_with(caller)
        with suppress(BaseException):
            sender.send(work())

    def result(self, worth_waiting: Callable[[], bool]) -> _Result | None:
        with suppress(Exception):
            while not self._results.poll(_SECONDS_BETWEEN_LOOKS):
                if not worth_waiting():
                    return None
            found: _Result = self._results.recv()
            return found
        return None

    def close(self) -> None:
        if self._process.pid is not None:
            self._process.kill()
            self._process.join()
        self._results.close()
