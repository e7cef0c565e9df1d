"""An experiment's folder: a file for each run, and a manifest that lists the latest grid.

Every file is replaced in one step, so a crash or a second process leaves each of them whole.
"""

import json
import logging
import os
import re
from pathlib import Path

from pydantic import ValidationError

from votesack import _limits
from votesack._errors import VotesackError, printable
from votesack._experiments.records import Manifest, Run
from votesack._io.documents import read_document, refuse_newer
from votesack._io.writing import csv_text, readable_json, write_atomically, writing

FORMAT_VERSION = 1
MANIFEST, TABLE, REPORT = "votesack-store.json", "results.csv", "report.html"

_log = logging.getLogger("votesack")
_KEY = re.compile("[0-9a-f]{32}")


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        if not path.is_file():
            raise VotesackError(
                f"{printable(str(self.folder))}: it is not a folder that `votesack run` wrote"
            )
        document = read_document(path, _limits.STORED_BYTES)
        refuse_newer(document, FORMAT_VERSION, self.folder)
        try:
            return Manifest.model_validate(document)
        except ValidationError:
            raise VotesackError(f"{printable(str(path))}: it is damaged; run the experiment again") from None

    def begin(self, manifest: Manifest) -> None:
        """Make this grid the latest. Another grid's table and report go, lest they pass for this one's."""
        path, table, document = self.folder / MANIFEST, self.folder / TABLE, manifest.model_dump(mode="json")
        with writing(table):
            foreign = table.exists() and not (
                path.exists() or any(map(self.owns, self.folder.glob("runs/*")))
            )
        if foreign:
            raise VotesackError(
                f"{printable(str(table))}: no experiment wrote it; move it, or name another folder"
            )
        try:
            earlier = read_document(path, _limits.STORED_BYTES)
        except VotesackError:
            earlier = {}
        refuse_newer(earlier, FORMAT_VERSION, self.folder)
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
            run = Run.model_validate(read_document(path, _limits.STORED_BYTES))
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
            document["result"]["ensemble"] = run.result.ensemble.model_dump(mode="json")
        write_atomically(self._path(run.key), readable_json(document))

    def write_table(self, runs: list[Run]) -> None:
        rows = [_row(run) for run in runs]
        columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        # The byte-order mark is what makes Excel read the names as UTF-8.
        write_atomically(
            self.folder / TABLE,
            "\ufeff" + csv_text([columns, *([row[it] for it in columns] for row in rows)]),
        )

    def _path(self, key: str) -> Path:
        return self.folder / "runs" / f"{key}.json"


def _row(run: Run) -> dict[str, object]:
    flat = run.flat()
    estimate = flat.get("estimate") or {}
    options = (
        "budget",
        "max_members",
        "estimate",
        "time_limit",
        "holdout",
        "train_size",
        "batch_size",
        "folds",
        "seed",
    )
    provider = run.config.get("objective", {}).get("provider")
    labels = {"provider": provider.get("kind") if isinstance(provider, dict) else None} | run.labels
    figures = ("cost", "expected_cost", "basis", "accuracy", "error", "error_bound")
    row: dict[str, object] = {
        "pool": run.pool,
        **{role: labels.get(role) for role in ("objective", "provider", "selector", "classifier")},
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
        "stop_reason": flat.get("stop_reason"),
        "key": run.key,
    }
    return {
        name: json.dumps(it, ensure_ascii=False) if isinstance(it, list | dict) else it
        for name, it in row.items()
    }


def load_runs(folder: str | os.PathLike[str]) -> list[Run]:
    """The stored runs of a folder's latest grid, in grid order. Runs that are still missing are left out."""
    store = Store(folder)
    return store.runs_of(store.manifest())
