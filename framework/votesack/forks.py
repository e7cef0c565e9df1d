"""Work that is shared with copies of this process on the spare cores.

Experiments use joblib, whose fresh workers last for many runs. Here such a worker would spend half a second
on imports, which is as long as many searches take, and a fork starts in milliseconds. Threads gain nothing,
since a search is made of small numpy calls that wait for each other's lock.
"""

import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import chain
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from threadpoolctl import threadpool_limits

_Result = TypeVar("_Result")

_SECONDS_BETWEEN_LOOKS = 0.05


def spare_cores() -> int:
    """The cores to fork for: none beside other threads, where a fork is unsafe, or inside a worker."""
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


class SharedTasks(ExitStack, Generic[_Result]):
    """Up to 256 numbered tasks. Forks start on them at once, and the caller joins in with `results`.

    Each task is `run(number, argument)`. If the argument is not known at the start, each fork will `prepare`
    its share of the tasks until it is announced. The caller does the tasks of a fork that fails in any way.
    """

    def __init__(
        self,
        count: int,
        forks: int,
        run: Callable[[int, Any], _Result],
        prepare: Callable[[int], None],
        argument: Any = None,
    ) -> None:
        super().__init__()
        self._run = run
        self._prepare = prepare
        self._argument = argument
        self._share = -(-count // (forks + 1))
        # A pipe with a byte for each task is a queue with no lock, which a killed fork could leave held.
        self._queue, writer = os.pipe()
        self.callback(os.close, self._queue)
        os.write(writer, bytes(range(forks, count)))
        os.close(writer)
        if forks:
            # A library's idle threads spin, and would take the very cores that the forks are on.
            self.enter_context(threadpool_limits(1, "blas"))
        self.forks = list(map(self._forked, range(forks)))

    def announce(self, argument: Any) -> None:
        if self._argument is None:
            self._argument = argument
            for fork in self.forks:
                try:
                    fork.send(argument)
                except Exception:
                    # It has died, or the argument cannot be pickled, as with a class from inside a function.
                    with suppress(OSError):
                        fork.send(None)

    def results(self, wanted: int, worth_waiting: Callable[[], bool]) -> list[_Result]:
        """Those of the first `wanted` tasks."""
        found = {task: self._run(task, self._argument) for task in self._taken() if task < wanted}
        for fork in self.forks:
            with suppress(Exception):
                while not fork.poll(_SECONDS_BETWEEN_LOOKS) and worth_waiting():
                    pass
                found |= fork.recv() if fork.poll() else {}
        return [found.get(task) or self._run(task, self._argument) for task in range(wanted)]

    def _taken(self) -> Iterator[int]:
        while task := os.read(self._queue, 1):
            yield task[0]

    def _forked(self, first: int) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        self.enter_context(ours)
        process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(first, theirs, os.getpid()), daemon=True
        )
        # Python warns of the idle threads of native libraries too, which the work does not use.
        with theirs, suppress(OSError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            process.start()
            self.callback(process.join)
            self.callback(process.kill)
        return ours

    def _serve(self, first: int, caller: Connection, parent: int) -> None:
        end_with(parent)
        with suppress(BaseException):
            tasks, prepared, argument = chain([first], self._taken()), [], self._argument
            if argument is None:
                for task in tasks:
                    prepared.append(task)
                    self._prepare(task)
                    if caller.poll() or len(prepared) == self._share:
                        break
                argument = caller.recv()
            if argument is not None:
                caller.send({task: self._run(task, argument) for task in chain(prepared, tasks)})
