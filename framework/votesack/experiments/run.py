"""Runs what is missing of an experiment: in this process, in others, or on a Dask cluster.

Workers read and write no file. They get a task with its data, and give back a `Run`, which the caller stores.
"""

import logging
import os
import pickle
import queue
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, redirect_stdout, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController, threadpool_limits

from votesack.data.examples import Sampling
from votesack.data.pool import Pool
from votesack.errors import DeclinedError, VotesackError, printable, quoted
from votesack.experiments.plan import Split, Task, TrialOptions, Workload, plan
from votesack.experiments.records import Run
from votesack.experiments.store import FORMAT, Manifest, Singles, Store
from votesack.forks import end_with
from votesack.io.files import ConfigSource
from votesack.plugin.clock import running_clock
from votesack.policy.judged import Judged
from votesack.selection.estimate import halves
from votesack.selection.selection import Selection
from votesack.settings import Settings
from votesack.sklearn.pools import Labelled, trial

_log = logging.getLogger("votesack")
_MOST_SINGLES = 2000
_MOST_JOBS = 1024
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_RECOVER = 60
# Found once, since the search for them is slow and swallows a Ctrl-C.
_thread_pools = cache(ThreadpoolController)

_Runs = Generator[Run, None, None]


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
        finishing = _on_cluster(missing, planned.data, scheduler)
    elif jobs != 1 and missing:
        finishing = _surviving(missing, partial(_in_processes, planned.data, jobs))
    else:
        finishing = (_quietly(task, planned.data[task.digest]) for task in missing)
    with closing(finishing):
        for finished in finishing:
            store.put(finished)
            done[finished.key] = finished
            _log.info("[%d/%d] %s: %s", len(done), len(tasks), finished.heading, finished.standing)
            for message in finished.warnings:
                _log.warning("%s: %s", finished.heading, message)

    runs = [done[task.key].named(task.pool, task.method) for task in planned.tasks]
    # Another process may have begun a grid of its own here in the meantime.
    store.begin(manifest)
    store.write_table(runs)
    return runs


def _manifest(planned: Workload) -> Manifest:
    singles = {}
    for name, task in {task.pool: task for task in planned.tasks}.items():
        pool = planned.data[task.digest].seen
        if isinstance(pool, Pool) and pool.has_accuracy:
            # A budget's column may be unfit as a cost, which the run itself reports.
            with suppress(VotesackError):
                priced = pool.priced_for(task.limited_columns)
                _, pool = priced.cost, priced
            shown = slice(None, None, -(-len(pool) // _MOST_SINGLES))
            singles[name] = Singles(costs=pool.cost[shown].tolist(), accuracies=pool.accuracy[shown].tolist())
    runs = [(task.key, task.pool) for task in planned.tasks]
    methods = [dict(task.method) for task in planned.tasks if task.method]
    return Manifest(format_version=FORMAT, runs=runs, methods=methods, singles=singles)


def perform(task: Task, data: Split) -> Run:
    """Do one task. A failure is recorded in the run, and never raised."""
    try:
        task.check_versions()
        if isinstance(task.options, TrialOptions):
            return task.record(**_trial_outcome(task.options, data.seen))
        return task.record(**_selection_outcome(task.options, task.extras, data))
    except DeclinedError as error:
        return task.record(status="declined", reason=str(error))
    except (Exception, SystemExit) as error:
        return _failed(task, error)


def _failed(task: Task, error: BaseException) -> Run:
    kind = "" if isinstance(error, VotesackError) else f"{type(error).__name__}: "
    return task.record(status="failed", reason=f"{kind}{error}")


def _selection_outcome(settings: Settings, extras: Mapping[str, Any], data: Split) -> dict[str, Any]:
    if "provider" in extras:
        objective = settings.objective
        raise DeclinedError(f"the {objective.role} {objective.kind!r} has no place for a provider")
    pool, held_out = _apart(data, extras["holdout"], settings.seed)
    settings = _with_shares_resolved(settings, extras, pool)
    # One thread everywhere, so that sums round alike however the grid is run.
    with _thread_pools().limit(limits=1), running_clock() as clock:
        selection = Selection(pool, settings, is_split=bool(extras["holdout"]))
        result, judge = selection.chosen(), selection.judge
        single = selection.single_ensemble(*selection.pool.positions(result.best_single.name))
    if clock.interrupted:
        raise KeyboardInterrupt

    outcome: dict[str, Any] = {name: getattr(result, name) for name in ("status", "cost", "seconds")}
    if held_out:
        outcome["heldout_examples"] = held_out.examples
        outcome["heldout_stand_in"] = held_out.reading.stand_in if held_out.sampling.known is None else None
    for rows, examples in (("measured", pool), ("heldout", held_out)):
        if examples is None or result.accuracy is None or not judge.can_judge(result.ensemble, examples):
            continue
        judged = judge(result.ensemble, examples, metered=examples is held_out)
        if answered := judged.answered():
            found = answered.interval()
            outcome |= {f"{rows}_accuracy": found.accuracy, f"{rows}_value": found.value}
            outcome[f"{rows}_interval"] = found.low, found.high
        if examples is held_out:
            outcome["heldout_coverage"] = judged.outcomes.mean(~judged.deferred) if result.promise else None
            outcome["heldout_cost"] = judged.mean_cost()[0]
            outcome["single_heldout_value"] = judge(single, examples).value
    if held_out and settings.require:
        findings = result.ensemble.evaluate(held_out).requirements
        if len(findings) == len(settings.require):
            outcome["heldout_requirements_kept"] = all(found.is_kept for found in findings)
    return outcome | {"result": result}


def _apart(data: Split, holdout: float | None, seed: int) -> tuple[Pool, Pool | None]:
    """The examples to select on, and those to score on."""
    pool, held_out = data.seen, data.test
    if holdout:
        seen, rest = halves(pool, holdout, seed)
        if not seen.size or not rest.size:
            raise VotesackError(f"holdout: {pool.examples} examples are too few to split")
        pool, held_out = pool.take(seen), pool.take(rest)
    held_out = held_out and held_out.verified()
    if held_out and (held_out.sparse or not held_out.examples):
        key = "holdout" if holdout else "test"
        raise DeclinedError(
            f"{key}: it needs held-out examples with a truth, that all members were asked about"
        )
    return pool, held_out


def _with_shares_resolved(settings: Settings, extras: Mapping[str, Any], pool: Pool) -> Settings:
    options = dict(settings)
    if share := extras.get("budget"):
        limit = share.limit(pool.costs(share.column), pool)
        options["budget"] = limit if share.column == "cost" else {share.column: limit}
    if share := extras.get("mean_budget"):
        options["mean_budget"] = share.limit(pool.priced_for(options["budget"]).mean_cost, pool)
    return Settings.model_validate(options)


def _trial_outcome(options: TrialOptions, table: Labelled) -> dict[str, Any]:
    # Building loads scikit-learn's native libraries, whose threads can be limited only afterwards.
    options.classifier.build(options.seed)
    with threadpool_limits(1):
        done = trial(options.classifier, table, options)
    found = Judged.of_figures((done.truth == done.answers).astype(float), Sampling()).interval()
    return {
        "status": "done",
        "heldout_accuracy": done.accuracy,
        "heldout_interval": (found.low, found.high),
        "heldout_examples": len(done.truth),
        "cost": done.cost,
        "seconds": done.seconds,
        "warnings": done.warnings,
    }


def _surviving(tasks: list[Task], attempt: Callable[[list[Task]], Iterator[Run]]) -> _Runs:
    """A run for each task, from an `attempt` that leaves out those which it lost with a worker."""
    lost = {task.key: task for task in tasks}
    for run in attempt(tasks):
        del lost[run.key]
        yield run
    # A dying worker takes other runs with it. One at a time shows which run is to blame.
    for task in lost.values():
        yield from list(attempt([task])) or [task.record(status="failed", reason="its worker process died")]


def _in_processes(data: Mapping[str, Split], jobs: int, tasks: list[Task]) -> _Runs:
    from joblib import Parallel, delayed, parallel_config
    from joblib.externals.loky.process_executor import BrokenProcessPool

    # Spelt out, or the caller's `parallel_config` could put the runs in threads.
    where = {"backend": "loky", "prefer": "processes", "require": None}
    with parallel_config(**where):
        workers = Parallel(jobs, **where, return_as="generator_unordered", batch_size=1, max_nbytes=None)
    with suppress(BrokenProcessPool):
        yield from workers(delayed(_quietly)(task, data[task.digest], os.getpid()) for task in tasks)


def _quietly(task: Task, data: Split, parent: int | None = None) -> Run:
    """`perform`, without letting a plugin's prints spoil --json. A worker also ends with its `parent`."""
    # Where a launcher stands between the two processes, the parent's id says nothing.
    if os.getppid() == parent:
        end_with(parent)
    with redirect_stdout(sys.stderr):
        return perform(task, data)


def _on_cluster(tasks: list[Task], data: Mapping[str, Split], address: str) -> _Runs:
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
        digests = {task.digest for task in tasks}
        # As tasks, the data can be made again on another worker. Scattered data would be lost with its own.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            sent = {key: client.submit(pickle.loads, pickle.dumps(data[key]), pure=False) for key in digests}
        yield from _surviving(tasks, partial(_submitted, client, address, sent))


def _submitted(client: Any, address: str, sent: Mapping[str, Any], tasks: list[Task]) -> _Runs:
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
            continue
        except Exception as error:
            run = _failed(task, error)
        yield run


def _await_workers(client: Any, address: str, seconds: float) -> None:
    try:
        client.wait_for_workers(1, timeout=seconds)
    except (TimeoutError, OSError):
        raise VotesackError(
            f"scheduler: {quoted(address)} has no workers; the finished runs are stored"
        ) from None
