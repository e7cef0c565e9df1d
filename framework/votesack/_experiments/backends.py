"""Where tasks run. Each backend yields runs as they finish; only the caller writes to disk."""

import os
import pickle
import queue
import sys
import warnings
from collections.abc import Generator, Mapping
from concurrent.futures import CancelledError
from contextlib import redirect_stdout
from typing import Any

from votesack._evaluate.helper import end_with
from votesack._experiments.records import Run
from votesack._experiments.tasks import Tables, Task, perform
from votesack._plugin.errors import VotesackError, quoted

Data = Mapping[str, Tables]
Runs = Generator[Run, None, None]

_SECONDS_TO_CONNECT = 10
_SECONDS_TO_RECOVER = 60


def in_this_process(tasks: list[Task], data: Data) -> Runs:
    for task in tasks:
        yield _quietly(task, data[task.digest])


def in_processes(tasks: list[Task], data: Data, jobs: int) -> Runs:
    from joblib import Parallel, delayed, parallel_config
    from joblib.externals.loky.process_executor import BrokenProcessPool

    def attempt(batch: list[Task]) -> Runs:
        calls = (delayed(_as_worker)(task, data[task.digest], os.getpid()) for task in batch)
        # Spelt out, or the caller's `parallel_config` could put the runs in threads.
        where = {"backend": "loky", "prefer": "processes", "require": None}
        with parallel_config(**where):
            workers = Parallel(jobs, **where, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        yield from workers(calls)

    pending = {task.key: task for task in tasks}
    try:
        for run in attempt(tasks):
            del pending[run.key]
            yield run
    except BrokenProcessPool:
        # A worker died, and took the others' runs with it. One at a time shows which run is to blame.
        for task in pending.values():
            try:
                yield from attempt([task])
            except BrokenProcessPool:
                yield task.record(status="failed", reason="its worker process died")


def on_cluster(tasks: list[Task], data: Data, address: str) -> Runs:
    try:
        from distributed import Client
    except ImportError:
        raise VotesackError("scheduler: this needs Dask; install votesack with its extra `dask`") from None
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise VotesackError(f"scheduler: cannot connect to {quoted(address)}: {error}") from None
    with client:
        _await_workers(client, address, _SECONDS_TO_CONNECT)
        # As tasks, the data can be made again on another worker. Scattered data would be lost with its own.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            digests = {task.digest for task in tasks}
            sent = {
                digest: client.submit(pickle.loads, pickle.dumps(data[digest]), pure=False)
                for digest in digests
            }
        lost: list[Task] = []
        yield from _submitted(client, address, tasks, sent, lost)
        # A dying worker takes its other runs with it. One at a time shows which run is to blame.
        for task in lost:
            again: list[Task] = []
            yield from _submitted(client, address, [task], sent, again)
            if again:
                yield task.record(status="failed", reason="its worker process died")


def _submitted(
    client: Any, address: str, tasks: list[Task], sent: Mapping[str, Any], lost: list[Task]
) -> Runs:
    from distributed import KilledWorker

    finished: queue.Queue[Any] = queue.Queue()
    running = {client.submit(perform, task, sent[task.digest], pure=False): task for task in tasks}
    for future in running:
        future.add_done_callback(finished.put)
    while running:
        try:
            future = finished.get(timeout=1)
        except queue.Empty:
            _await_workers(client, address, _SECONDS_TO_RECOVER)
            continue
        task = running.pop(future)
        try:
            run = future.result()
        except (KilledWorker, CancelledError):
            lost.append(task)
            continue
        except Exception as error:
            run = task.record(status="failed", reason=f"{type(error).__name__}: {error}")
        yield run


def _await_workers(client: Any, address: str, seconds: float) -> None:
    try:
        client.wait_for_workers(1, timeout=seconds)
    except (TimeoutError, OSError):
        raise VotesackError(
            f"scheduler: {quoted(address)} has no workers; the finished runs are stored"
        ) from None


def _quietly(task: Task, data: Tables) -> Run:
    """What a plugin prints must not spoil --json."""
    with redirect_stdout(sys.stderr):
        return perform(task, data)


def _as_worker(task: Task, data: Tables, parent: int) -> Run:
    # Where a launcher stands between the two processes, the parent's id says nothing.
    if os.getppid() == parent:
        end_with(parent)
    return _quietly(task, data)
