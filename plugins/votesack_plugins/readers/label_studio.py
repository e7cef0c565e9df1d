"""Label Studio's exports: JSON, with all that a project holds; and JSON-MIN, CSV and TSV, which are flat."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import votesack
from votesack import plugin
from votesack_plugins.chat import category_of

_FLAT_MARKS = ("annotator", "annotation_id")
_BOOKKEEPING = ("id", *_FLAT_MARKS, "created_at", "updated_at", "lead_time", "agreement", "history")
_USUAL_FIELDS = ("label", "choice", "sentiment", "answer", "rating")
# The keys under which a control that labels a whole task keeps its value.
_VALUES = ("choices", "taxonomy", "rating", "number", "selected", "datetime", "text")
_REGIONS = ("start", "x", "points", "rle")
_SECONDS = re.compile(r"\d+\.?\d*")
_CROWD = plugin.Setup(confidence="its prediction's score", in_crowd=True)


class _Annotation(NamedTuple):
    place: str
    task: Any
    data: dict[str, Any]
    member: str | None
    """None if it is marked as the ground truth."""
    number: int
    fields: dict[str, Any]
    seconds: Any = None
    confidence: float | None = None


class LabelStudio(plugin.Reader):
    """An export of Label Studio. Each annotator is a member, as is each model that made predictions."""

    kind: Literal["label-studio"] = "label-studio"
    field: str | None = None
    """The name of the control that holds the label. The default is the one that is used most."""
    truth: str | None = None
    """The field of a task's data that holds the truth. By default, `truth` or a ground-truth annotation."""

    def claims(self, file: plugin.LogFile) -> bool:
        if file.suffix in (".csv", ".tsv"):
            return set(_FLAT_MARKS) <= set(map(_key, file.header(_BOOKKEEPING)))
        tasks = file.document() if file.suffix == ".json" else None
        if not (isinstance(tasks, list) and tasks and isinstance(tasks[0], dict)):
            return False
        return {"data", "annotations"} <= tasks[0].keys() or set(_FLAT_MARKS) <= tasks[0].keys()

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        if file.suffix == ".json" and "annotations" in file.document()[0]:
            annotations = list(_whole(file))
            used = Counter(name for annotation in annotations for name in annotation.fields)
            offered = [name for name, _ in used.most_common()]
        else:
            annotations = list(_flat(file))
            offered = self._likely_fields(annotations, file)
        file.place = ""
        if not offered:
            raise file.mistake(
                "no annotation gives a whole task a label; spans and regions cannot be voted on"
            )
        field = file.pick("field", self.field and _key(self.field), offered)
        latest = {(made.task, made.member): made for made in sorted(annotations, key=attrgetter("number"))}
        if earlier := len(annotations) - len(latest):
            file.notes.append(f"Dropped {earlier:,} annotations that their annotator made again later.")
        # A flat export has the task's data in each of its rows.
        data = {annotation.task: annotation.data for annotation in reversed(annotations)}
        for annotation in annotations:
            label = _label(annotation.fields.get(field))
            if label is not None and annotation is latest[annotation.task, annotation.member]:
                file.place = annotation.place
                about = {key: value for key, value in data[annotation.task].items() if key != field}
                yield self._entry(annotation, label, about)

    def _entry(self, annotation: _Annotation, label: Any, data: dict[str, Any]) -> plugin.Entry:
        truth = data[_key(self.truth)] if self.truth else data.get("truth")
        prompt = next((data[key] for key in ("prompt", "question", "text") if key in data), "")
        return plugin.Entry(
            annotation.member,
            annotation.task,
            votesack.Answer(label, annotation.confidence),
            label if annotation.member is None and not self.truth else truth,
            question=prompt,
            inputs={"prompt": str(prompt or ""), "category": category_of(data)},
            setup=_CROWD,
            seconds=float(annotation.seconds) if _SECONDS.fullmatch(str(annotation.seconds)) else None,
        )

    def _likely_fields(self, annotations: Sequence[_Annotation], file: plugin.LogFile) -> list[str]:
        """The fields of a flat export that may hold the label: unlike the data, it differs within a task."""
        rows = [annotation.fields for annotation in annotations]
        titles = [*dict.fromkeys(title for row in rows for title in row if title not in _BOOKKEEPING)]
        if self.field:
            return titles
        firsts = {row["id"]: row for row in reversed(rows)}
        varying = {
            title for row in rows for title in titles if row.get(title) != firsts[row["id"]].get(title)
        }
        likely = [title for title in titles if title in (varying or _USUAL_FIELDS)]
        # A text that was edited once varies too. Labels have fewer values.
        likely.sort(key=lambda title: len({str(row.get(title)) for row in rows}))
        if annotations and not likely:
            raise file.mistake(
                f"any of {', '.join(map(repr, titles))} could be the label; name it in `reader.field`"
            )
        return likely


def _key(title: str) -> str:
    return "_".join(title.casefold().replace("-", " ").split())


def _whole(file: plugin.LogFile) -> Iterator[_Annotation]:
    """The annotations and predictions of a JSON export that holds whole tasks."""
    for task in file.records():
        data = {_key(name): value for name, value in task["data"].items()}
        of_task = partial(_Annotation, file.place, task["id"], data)
        for made in task["annotations"]:
            if not (made.get("was_cancelled") or made.get("skipped")):
                author = made["completed_by"]
                name = (author.get("email") or author["id"]) if isinstance(author, dict) else author
                member = None if made.get("ground_truth") else str(name)
                yield of_task(member, int(made.get("id") or 0), _fields(made), made.get("lead_time"))
        # An export may hold only the predictions' ids.
        for made in (made for made in task.get("predictions") or () if isinstance(made, dict)):
            model = made.get("model_version") or "predictions"
            yield of_task(model, int(made.get("id") or 0), _fields(made), confidence=made.get("score"))


def _fields(annotation: dict[str, Any]) -> dict[str, Any]:
    """The value of each control that labels the whole task."""
    return {
        _key(part["from_name"]): value
        for part in annotation.get("result") or ()
        if (value := part.get("value")) and value.keys() & _VALUES and not value.keys() & _REGIONS
    }


def _flat(file: plugin.LogFile) -> Iterator[_Annotation]:
    """The annotations of an export with a row for each."""
    for record in file.records() if file.suffix == ".json" else _rows(file):
        row = {_key(title): value for title, value in record.items()}
        # A task that nobody has labelled has a row too.
        if row["annotation_id"] not in (None, ""):
            member, number = str(row["annotator"]), int(float(row["annotation_id"]))
            yield _Annotation(file.place, row["id"], row, member, number, row, row.get("lead_time"))


def _rows(file: plugin.LogFile) -> Iterator[dict[str, Any]]:
    sheet = file.table(_BOOKKEEPING)
    titles = list(filter(None, sheet.header))
    for number, *cells in zip(sheet.row_numbers, *map(sheet.text, titles), strict=True):
        # Joined exports repeat their header.
        if cells != titles:
            file.place = f"row {number}"
            yield dict(zip(titles, cells, strict=True))


def _label(value: Any) -> Any:
    """Several choices are one label, with ` | ` between them. What is no label is passed on, and refused."""
    if isinstance(value, str) and value.startswith(('{"', '[{"')):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, dict) or "start" in value or not value.keys() & _VALUES:
        return None if value == "" else value
    chosen = next(value[key] for key in _VALUES if key in value)
    if not isinstance(chosen, list):
        return chosen
    return " | ".join(sorted(" / ".join(path) if isinstance(path, list) else str(path) for path in chosen))
