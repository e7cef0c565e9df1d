"""Runs what is missing of an experiment."""

import logging
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from votesack._data.pool import Pool
from votesack._experiments import backends
from votesack._experiments.plan import Plan, plan
from votesack._experiments.records import Manifest, Run, Singles
from votesack._experiments.store import Store
from votesack._experiments.tasks import selected_from
from votesack._formats.documents import ConfigSource
from votesack._plugin.errors import VotesackError, printable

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
        finishing = backends.on_cluster(missing, planned.data, scheduler)
    elif jobs != 1 and missing:
        finishing = backends.in_processes(missing, planned.data, jobs)
    else:
        finishing = backends.in_this_process(missing, planned.data)
    with closing(finishing):
        for finished in finishing:
            store.put(finished)
            done[finished.key] = finished
            _log.info("[%d/%d] %s: %s", len(done), len(tasks), finished._title, finished._standing)
            for message in finished.warnings:
                _log.warning("%s: %s", finished._title, message)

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
                priced = pool._priced_for(task.limited_columns)
                _, pool = priced.cost, priced
            shown = slice(None, None, -(-len(pool) // _MOST_SINGLES))
            singles[name] = Singles(costs=pool.cost[shown].tolist(), accuracies=pool.accuracy[shown].tolist())
    return Manifest(runs=[(task.key, task.pool) for task in planned.tasks], singles=singles)
