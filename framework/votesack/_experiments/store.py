"""An experiment's folder: a file for each run, and a manifest that lists the latest grid.

Every file is replaced in one step, so a crash or a second process leaves each of them whole.
"""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import ValidationError

from votesack._api.options import ALWAYS_RECORDED, OPTIONS
from votesack._data import limits
from votesack._experiments.records import Manifest, Run
from votesack._formats.documents import read_document, refuse_newer
from votesack._formats.stored.folder import NEWEST_FOLDER, read_manifest, read_run, stored_run
from votesack._formats.writing import csv_text, readable_json, write_atomically, writing
from votesack._interfaces.rule import Rule
from votesack._plugin.errors import VotesackError, printable
from votesack._plugin.registry import ROLES
from votesack._serve.loading import MissingPluginError, ensemble_from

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
                if earlier:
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
            document["result"]["ensemble"] = run.result.ensemble._document()
        write_atomically(self._path(run.key), readable_json(stored_run(document)))

    def write_table(self, runs: list[Run]) -> None:
        rows = [_row(run) for run in runs]
        columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        table: list[Sequence[object]] = [columns, *([row[column] for column in columns] for row in rows)]
        write_atomically(self.folder / TABLE, csv_text(table))

    def _path(self, key: str) -> Path:
        return self.folder / "runs" / f"{key}.json"


def _row(run: Run) -> dict[str, object]:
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
    figures = ("cost", "expected_cost", "basis", "accuracy", "error", "error_bound")
    row: dict[str, object] = {
        "pool": run.pool,
        **{role: labels.get(role) for role in ("objective", "provider", "selector", "classifier", "metric")},
        **{name: run.config.get(name) for name in options},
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
            name: flat.get(name) if "metric" in labels else None
            for name in ("value", "measured_value", "heldout_value")
        },
        "estimate_value": estimate.get("value") if "metric" in labels else None,
        "stop_reason": flat.get("stop_reason"),
        "cut_short": (run.result and run.result.cut_short) or None,
        "key": run.key,
    }
    return row


def load_runs(folder: str | os.PathLike[str], *, rules: Iterable[type[Rule]] = ()) -> list[Run]:
    """The stored runs of a folder's latest grid, in grid order. Runs that are still missing are left out.

    Args:
        rules: As for `load`.
    """
    store = Store(folder, rules)
    return store.runs_of(store.manifest())
