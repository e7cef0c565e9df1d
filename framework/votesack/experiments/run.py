"""Runs what is missing of an experiment."""

import logging
import os
import pickle
import queue
import sys
import warnings
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from votesack.data.pool import Pool
from votesack.errors import VotesackError, printable, quoted
from votesack.experiments.plan import Plan, plan
from votesack.experiments.records import Manifest, Run, Singles
from votesack.experiments.store import Store
from votesack.experiments.tasks import Tables, Task, perform, selected_from
from votesack.io.files import ConfigSource
from votesack.selection.estimate import end_with

_log = logging.getLogger("votesack")
_MOST_SINGLES = 2000
_MOST_JOBS = 1024


def run(
    config: ConfigSource,
    out: str | os.PathLike[str],
    *,
    overrides: Iterable[str] = (),
    jobs: int = 1,
    scheduler: str | None = None,
    root: str | os.PathLike[str] | None = None,
) -> list[Run]:
    """Run an experiment's grid, and return a record for each run, in grid order.

    Args:
        config: A TOML, YAML or JSON file, or a mapping of the same shape.
        out: The folder that stores the runs. Those already in it are not repeated, unless they failed.
        overrides: Settings such as `grid.seed=[0, 1]`.
        jobs: Processes to run in; −1 for one on each core.
        scheduler: The address of a Dask scheduler, to run on its workers instead.
        root: The folder that the config's paths start from. By default, the config's own.
    """
    if not (jobs == -1 or 1 <= jobs <= _MOST_JOBS) or (scheduler and jobs != 1):
        raise VotesackError(
            f"jobs: should be 1 to {_MOST_JOBS}, or -1 for every core; and 1 with `scheduler`"
        )
    if root is not None and not Path(root).is_dir():
        raise VotesackError(f"root: there is no folder {printable(str(root))}")
    planned, store = plan(config, overrides, None if root is None else Path(root)), Store(out)
    for path in planned.inputs:
        if store.owns(path):
            raise VotesackError(f"out: the results would overwrite the input {printable(str(path))}")
    manifest = _manifest(planned)
    store.begin(manifest)

    tasks = {task.key: task for task in planned.tasks}
    stored = {key: store.get(key, task.pool) for key, task in tasks.items()}
    done = {key: earlier for key, earlier in stored.items() if earlier and earlier.status != "failed"}
    missing = [task for key, task in tasks.items() if key not in done]
    _log.info("%d runs: %d stored, %d to do", len(tasks), len(done), len(missing))
    if scheduler and missing:
        finishing = on_cluster(missing, planned.data, scheduler)
    elif jobs != 1 and missing:
        finishing = in_processes(missing, planned.data, jobs)
    else:
        finishing = in_this_process(missing, planned.data)
    with closing(finishing):
        for finished in finishing:
            store.put(finished)
            done[finished.key] = finished
            _log.info("[%d/%d] %s: %s", len(done), len(tasks), finished.heading, finished.standing)
            for message in finished.warnings:
                _log.warning("%s: %s", finished.heading, message)

    runs = [done[task.key].model_copy(update={"pool": task.pool}) for task in planned.tasks]
    # Another process may have begun a grid of its own here in the meantime.
    store.begin(manifest)
    store.write_table(runs)
    return runs


def _manifest(planned: Plan) -> Manifest:
    singles = {}
    for name, task in {task.pool: task for task in planned.tasks}.items():
        pool = selected_from(planned.data[task.digest])
        if isinstance(pool, Pool) and pool.has_accuracy:
            with suppress(VotesackError):
                priced = pool.priced_for(task.limited_columns)
                _, pool = priced.cost, priced
            shown = slice(None, None, -(-len(pool) // _MOST_SINGLES))
            singles[name] = Singles(costs=pool.cost[shown].tolist(), accuracies=pool.accuracy[shown].tolist())
    return Manifest(runs=[(task.key, task.pool) for task in planned.tasks], singles=singles)


# MERGED Where tasks run. Each backend yields runs as they finish; only the caller writes to disk.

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
