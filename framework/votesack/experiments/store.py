"""An experiment's folder: a file for each run, and a manifest that lists the latest grid.

Every file is replaced in one step, so a crash or a second process leaves each of them whole.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import polars as pl
from pydantic import ValidationError

from votesack.data import limits
from votesack.errors import VotesackError, printable
from votesack.experiments.config import LIMITS, is_share
from votesack.experiments.records import Manifest, Run, value_text
from votesack.io import outputs
from votesack.io.files import read_document, refuse_newer
from votesack.io.outputs import csv_text, readable_json, write_atomically, writing
from votesack.io.stored_runs import NEWEST_FOLDER, read_manifest, read_run, stored_run
from votesack.options import ALWAYS_RECORDED, OPTIONS
from votesack.plugin.registry import ROLES
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import MissingPluginError, ensemble_from

# MERGED Runs as the rows of a table, for results.csv and for data frames.

_BESIDE_THE_HELD_OUT = ("heldout_cost", "heldout_coverage", "single_heldout_value", "heldout_stand_in")


def columns_of(runs: Sequence[Run], *, every_value: bool = False) -> dict[str, list[object]]:
    """Without the empty ones. Values that repeat the accuracies are left out, unless `every_value`."""
    every_value = every_value or any("metric" in run.labels for run in runs)
    rows = [_row(run, every_value) for run in runs]
    columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
    return {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}


def _row(run: Run, every_value: bool) -> dict[str, object]:
    flat = run.flat()
    estimate = flat.get("estimate") or {}
    options = [
        *(name for name in dict.fromkeys([*ALWAYS_RECORDED, *OPTIONS]) if name not in ROLES),
        "holdout",
        "train_size",
        "batch_size",
    ]
    # These two have always come last, and a program may count on their places.
    options.sort(key=lambda name: name in ("folds", "seed"))
    provider = run.config.get("objective", {}).get("provider")
    labels = {"provider": provider.get("kind") if isinstance(provider, dict) else None} | run.labels
    shares = {name: value_text(run.config[name]) for name in LIMITS if is_share(run.config.get(name))}
    figures = ("cost", "expected_cost", "basis", "accuracy", "error", "error_bound")
    row: dict[str, object] = {
        "pool": run.pool,
        **{role: labels.get(role) for role in ("objective", "provider", "selector", "classifier", "metric")},
        **{name: shares.get(name, run.config.get(name)) for name in options},
        "status": run.status,
        "reason": run.reason,
        "warnings": " ".join(run.warnings) or None,
        **{name: flat.get(name) for name in ("members", *figures)},
        **{f"estimate_{name}": estimate.get(name) for name in ("accuracy", "low", "high")},
        **{
            name: flat.get(name)
            for name in ("measured_accuracy", "heldout_accuracy", "evaluations", "seconds")
        },
        **{
            name: flat.get(name) if every_value else None
            for name in ("value", "measured_value", "heldout_value")
        },
        "estimate_value": estimate.get("value") if every_value else None,
        "stop_reason": flat.get("stop_reason"),
        "cut_short": (run.result and run.result.cut_short) or None,
        "key": run.key,
        **{name: flat.get(name) for name in _BESIDE_THE_HELD_OUT},
        **{
            f"resolved_{name}": run.result.config[name] if run.result and name in shares else None
            for name in LIMITS
        },
    }
    return row


MANIFEST, TABLE, REPORT = "votesack-store.json", "results.csv", "report.html"

_log = logging.getLogger("votesack")
_KEY = re.compile("[0-9a-f]{32}")


class Store:
    def __init__(self, folder: str | os.PathLike[str], rules: Iterable[type[Rule]] = ()) -> None:
        self.folder, self._rules = Path(folder), tuple(rules)

    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        if not path.is_file():
            raise VotesackError(
                f"{printable(str(self.folder))}: it is not a folder that `votesack run` wrote"
            )
        document = read_document(path, limits.STORED_BYTES)
        refuse_newer(document, NEWEST_FOLDER, self.folder)
        try:
            return Manifest.model_validate(read_manifest(document))
        except ValidationError:
            raise VotesackError(f"{printable(str(path))}: it is damaged; run the experiment again") from None

    def begin(self, manifest: Manifest) -> None:
        """Make this grid the latest. Another grid's table and report go, lest they pass for this one's."""
        path, table = self.folder / MANIFEST, self.folder / TABLE
        document = {"format_version": NEWEST_FOLDER, **manifest.model_dump(mode="json")}
        with writing(table):
            foreign = table.exists() and not (
                path.exists() or any(map(self.owns, self.folder.glob("runs/*")))
            )
        if foreign:
            raise VotesackError(
                f"{printable(str(table))}: no experiment wrote it; move it, or name another folder"
            )
        try:
            earlier = read_document(path, limits.STORED_BYTES)
        except VotesackError:
            earlier = {}
        refuse_newer(earlier, NEWEST_FOLDER, self.folder)
        if earlier != document:
            write_atomically(path, readable_json(document))
            with writing(table):
                table.unlink(missing_ok=True)
                with suppress(VotesackError):
                    outputs.REPORT.check(self.folder / REPORT)
                    (self.folder / REPORT).unlink(missing_ok=True)

    def owns(self, path: Path) -> bool:
        """Whether a run would write to this path."""
        path, folder = path.resolve(), self.folder.resolve()
        stored_run = path.parent == folder / "runs" and bool(_KEY.fullmatch(path.stem))
        return stored_run or path in (folder / MANIFEST, folder / TABLE)

    def get(self, key: str, pool: str) -> Run | None:
        """The stored run, under the name that its pool has now."""
        path = self._path(key)
        if not _KEY.fullmatch(key) or not path.is_file():
            return None
        try:
            fields = read_run(read_document(path, limits.STORED_BYTES))
            if fields["result"]:
                fields["result"]["ensemble"] = ensemble_from(fields["result"]["ensemble"], self._rules)
            run = Run.model_validate(fields)
        except MissingPluginError as error:
            _log.warning("%s: %s; until then its run counts as missing", path, error)
            return None
        except ValueError:
            run = None
        if run is None or run.key != key:
            _log.warning("%s is damaged, so its run counts as missing", path)
            return None
        return run.model_copy(update={"pool": pool})

    def runs_of(self, manifest: Manifest) -> list[Run]:
        return [run for key, pool in manifest.runs if (run := self.get(key, pool))]

    def put(self, run: Run) -> None:
        document = run.model_dump(mode="json")
        if run.result:
            document["result"]["ensemble"] = run.result.ensemble.document()
        write_atomically(self._path(run.key), readable_json(stored_run(document)))

    def write_table(self, runs: list[Run]) -> None:
        columns = columns_of(runs)
        write_atomically(self.folder / TABLE, csv_text([list(columns), *zip(*columns.values(), strict=True)]))

    def _path(self, key: str) -> Path:
        return self.folder / "runs" / f"{key}.json"


def load_runs(folder: str | os.PathLike[str], *, rules: Iterable[type[Rule]] = ()) -> list[Run]:
    """The stored runs of a folder's latest grid, in grid order. Runs that are still missing are left out.

    Args:
        rules: As for `load`.
    """
    store = Store(folder, rules)
    return store.runs_of(store.manifest())


def runs_in(source: str | os.PathLike[str] | Iterable[Run]) -> tuple[list[Run], int]:
    """The given runs, or a folder's; and how many of that folder's are missing."""
    if isinstance(source, str | os.PathLike):
        store = Store(source)
        manifest = store.manifest()
        runs = store.runs_of(manifest)
        return runs, len(manifest.runs) - len(runs)
    runs = list(source) if isinstance(source, Iterable) else [source]
    if not all(isinstance(run, Run) for run in runs):
        raise VotesackError("runs: should be a folder that `votesack run` wrote, or a list of runs")
    return runs, 0


# MERGED An experiment's runs as a data frame.


def runs_frame(runs: str | os.PathLike[str] | Iterable[Run]) -> pl.DataFrame:
    """A polars frame with a row for each run, and the columns of results.csv.

    Args:
        runs: A folder that `run` wrote, or runs.
    """
    columns = columns_of(runs_in(runs)[0], every_value=True)
    return pl.DataFrame([_series(name, cells) for name, cells in columns.items()])


def _series(name: str, cells: list[object]) -> pl.Series:
    """Tables, and columns that mix numbers with text, become text."""
    known = [cell for cell in cells if cell is not None]
    types = set(map(type, known))
    nested = any(isinstance(part, dict) for cell in known if isinstance(cell, list) for part in cell)
    if types == {int, float}:
        return pl.Series(name, cells, pl.Float64)
    if len(types) > 1 or dict in types or nested:
        cells = [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
    return pl.Series(name, cells)
