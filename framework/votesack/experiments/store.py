"""An experiment's folder: a file for each run, and a manifest that lists the latest grid.

Every file is replaced in one step, so a crash or a second process leaves each of them whole.
"""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal

from pydantic import Field, ValidationError

from votesack.config import Record
from votesack.data import limits
from votesack.errors import VotesackError
from votesack.experiments.config import LIMITS, is_share
from votesack.experiments.records import COMPONENTS, Run, given_in, is_cut_short, value_text
from votesack.io import outputs
from votesack.io.files import file_mistake, read_document, refuse_newer
from votesack.io.outputs import csv_text, readable_json, write_atomically, writing
from votesack.options import OPTIONS
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import MissingPluginError, ensemble_from

if TYPE_CHECKING:
    import polars as pl

FORMAT: Final = 3
MANIFEST, TABLE, REPORT = "votesack-store.json", "results.csv", "report.html"

_log = logging.getLogger("votesack")
_KEY = re.compile("[0-9a-f]{32}")
# The options in results.csv. Programs may count on the places of the first and the last.
_FIRST_OPTIONS = ("budget", "max_members", "estimate", "time_limit")
_LAST_OPTIONS = ("holdout", "train_size", "batch_size", "folds", "seed")
_OTHER_OPTIONS = [name for name in OPTIONS if name not in (*_FIRST_OPTIONS, *_LAST_OPTIONS, *COMPONENTS)]


class Singles(Record):
    """A pool's members, for comparison in plots."""

    costs: list[float]
    accuracies: list[float]


class Manifest(Record):
    """The latest grid that was run in a folder."""

    format_version: Literal[1, 2, 3]
    """That of the newest runs in the folder."""
    runs: list[tuple[str, str]]
    """Each run's key and pool, in grid order."""
    methods: list[dict[str, Any]] = Field(default=[], exclude_if=lambda methods: not methods)
    """If the experiment names its methods: each run's, likewise."""
    singles: dict[str, Singles]


class Store:
    def __init__(self, folder: str | os.PathLike[str], rules: Iterable[type[Rule]] = ()) -> None:
        self.folder = Path(folder)
        self._rules = tuple(rules)

    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        if not path.is_file():
            raise file_mistake(self.folder, "it is not a folder that `votesack run` wrote")
        document = read_document(path, limits.STORED_BYTES)
        refuse_newer(document, FORMAT, self.folder)
        try:
            return Manifest.model_validate(document)
        except ValidationError:
            raise file_mistake(path, "it is damaged; run the experiment again") from None

    def begin(self, manifest: Manifest) -> None:
        """Make this grid the latest. Another grid's table and report are deleted, as they are out of date."""
        path, table = self.folder / MANIFEST, self.folder / TABLE
        document = manifest.model_dump(mode="json")
        with writing(table):
            is_ours = not table.exists() or path.exists() or any(map(self.owns, self.folder.glob("runs/*")))
        if not is_ours:
            raise file_mistake(table, "no experiment wrote it; move it, or name another folder")
        try:
            earlier = read_document(path, limits.STORED_BYTES)
        except VotesackError:
            earlier = {}
        refuse_newer(earlier, FORMAT, self.folder)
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

    def get(self, key: str, pool: str, method: Mapping[str, Any] | None = None) -> Run | None:
        """The stored run, under the names that its pool and its method have now."""
        path = self._path(key)
        if not _KEY.fullmatch(key) or not path.is_file():
            return None
        try:
            fields = _migrated(read_document(path, limits.STORED_BYTES))
            if result := fields.get("result"):
                result["ensemble"] = ensemble_from(result["ensemble"], self._rules)
            if (run := Run.model_validate(fields)).key == key:
                return run.named(pool, method)
        except MissingPluginError as error:
            _log.warning("%s: %s; until then its run counts as missing", path, error)
            return None
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        _log.warning("%s is damaged, so its run counts as missing", path)
        return None

    def runs(self) -> tuple[list[Run], int]:
        """The latest grid's stored runs, and how many of its runs are missing."""
        manifest = self.manifest()
        names = zip_longest(manifest.runs, manifest.methods)
        found = [self.get(key, pool, method) for (key, pool), method in names]
        return list(filter(None, found)), found.count(None)

    def put(self, run: Run) -> None:
        document = run.model_dump(mode="json")
        if run.result:
            document["result"]["ensemble"] = run.result.ensemble.document()
            document["result"]["overview"] = run.result.overview and run.result.overview.model_dump()
        write_atomically(self._path(run.key), readable_json(document | {"format_version": FORMAT}))

    def write_table(self, runs: list[Run]) -> None:
        columns = _columns_of(runs)
        write_atomically(self.folder / TABLE, csv_text([list(columns), *zip(*columns.values(), strict=True)]))

    def _path(self, key: str) -> Path:
        return self.folder / "runs" / f"{key}.json"


def _migrated(run: dict[str, Any]) -> dict[str, Any]:
    """A run's document in the newest format. Later formats only added fields, most of them with defaults."""
    if run.get("format_version", 1) not in range(1, FORMAT + 1):
        raise ValueError("unknown format")
    if "format_version" not in run and (result := run.get("result")):
        # Format 1 knew no metric but accuracy.
        estimates = [result["estimate"], result["estimate"]["best_single"]] if result["estimate"] else []
        for figures in (result, result["best_single"], *estimates):
            figures |= {"metric": "accuracy", "value": figures["accuracy"]}
    return run


def load_runs(folder: str | os.PathLike[str], *, rules: Iterable[type[Rule]] = ()) -> list[Run]:
    """The stored runs of a folder's latest grid, in grid order. Runs that are still missing are left out.

    Args:
        rules: As for `load`.
    """
    return Store(folder, rules).runs()[0]


def runs_in(source: str | os.PathLike[str] | Iterable[Run]) -> tuple[list[Run], int]:
    """The given runs, or a folder's; and how many of that folder's are missing."""
    if isinstance(source, str | os.PathLike):
        return Store(source).runs()
    runs = list(source) if isinstance(source, Iterable) else [source]
    if not all(isinstance(run, Run) for run in runs):
        raise VotesackError("runs: should be a folder that `votesack run` wrote, or a list of runs")
    return runs, 0


def runs_frame(runs: str | os.PathLike[str] | Iterable[Run]) -> "pl.DataFrame":
    """A polars frame with a row for each run, and the columns of results.csv.

    Args:
        runs: A folder that `run` wrote, or runs.
    """
    import polars as pl

    series = []
    for name, cells in _columns_of(runs_in(runs)[0], every_value=True).items():
        known = [cell for cell in cells if cell is not None]
        types = set(map(type, known))
        is_nested = any(isinstance(part, dict) for cell in known if isinstance(cell, list) for part in cell)
        # Tables, and columns that mix numbers with text, become text.
        if types != {int, float} and (len(types) > 1 or dict in types or is_nested):
            cells = [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
        series.append(pl.Series(name, cells, pl.Float64 if types == {int, float} else None))
    return pl.DataFrame(series)


def _columns_of(runs: Sequence[Run], *, every_value: bool = False) -> dict[str, list[object]]:
    """The columns with any content. Values that repeat the accuracies are left out, unless `every_value`."""
    every_value = every_value or any("metric" in run.labels for run in runs)
    rows = [_row(run, every_value) for run in runs]
    columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
    return {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}


def _row(run: Run, every_value: bool) -> dict[str, object]:
    flat = run.flat()
    flat |= {f"estimate_{name}": value for name, value in (flat.get("estimate") or {}).items()}
    flat |= {"warnings": " ".join(run.warnings) or None, "cut_short": is_cut_short(run) or None}
    provider = run.config.get("objective", {}).get("provider")
    labels = {"provider": provider.get("kind") if isinstance(provider, dict) else None} | run.labels
    options = given_in(run) | {name: run.config.get(name) for name in ("time_limit", "folds", "seed")}
    for name in LIMITS:
        if is_share(options.get(name)):
            options[name] = value_text(options[name])
            flat[f"resolved_{name}"] = run.result and run.result.config[name]
    outcome = [
        *("status", "reason", "warnings", "members", "cost", "expected_cost", "basis", "accuracy", "error"),
        *("error_bound", "estimate_accuracy", "estimate_low", "estimate_high", "measured_accuracy"),
        *("heldout_accuracy", "evaluations", "seconds"),
        *(("value", "measured_value", "heldout_value", "estimate_value") if every_value else ()),
        *("stop_reason", "cut_short", "key", "heldout_cost", "heldout_coverage", "single_heldout_value"),
        *("heldout_stand_in", "resolved_budget", "resolved_mean_budget", "mean_seconds", "p95_seconds"),
        "heldout_requirements_kept",
    ]
    return {
        "pool": run.pool,
        "method": run.method,
        **{role: labels.get(role) for role in COMPONENTS},
        **{name: options.get(name) for name in (*_FIRST_OPTIONS, *_OTHER_OPTIONS, *_LAST_OPTIONS)},
        **{name: flat.get(name) for name in outcome},
    }
