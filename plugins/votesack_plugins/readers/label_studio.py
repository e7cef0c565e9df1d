"""Label Studio's exports: JSON, with all that a project holds; and JSON-MIN, CSV and TSV, which are flat."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import votesack
from votesack import plugin
from votesack_plugins.chat import category_of
from votesack_plugins.readers.options import pick

_FLAT_MARKS = ("annotator", "annotation_id")
_BOOKKEEPING = ("id", *_FLAT_MARKS, "created_at", "updated_at", "lead_time", "agreement", "history")
_USUAL_FIELDS = ("label", "choice", "sentiment", "answer", "rating")
# The keys under which a control that labels a whole task keeps its value.
_VALUES = ("choices", "taxonomy", "rating", "number", "selected", "datetime", "text")
_CROWD = plugin.Setup(confidence="its prediction's score", in_crowd=True)


class _Annotation(NamedTuple):
    place: str
    task: Any
    data: dict[str, Any]
    member: str | None
    """None if it is marked as the ground truth."""
    number: int
    fields: dict[str, Any]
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
            offered = [
                name for name, _ in Counter(name for own in annotations for name in own.fields).most_common()
            ]
        else:
            annotations = list(_flat(file))
            offered = self._likely_fields(annotations, file)
        file.place = ""
        if not offered:
            raise file.mistake(
                "no annotation gives a whole task a label; spans and regions cannot be voted on"
            )
        field = pick(file, "field", self.field and _key(self.field), offered)
        latest = {(own.task, own.member): own for own in sorted(annotations, key=lambda own: own.number)}
        if earlier := len(annotations) - len(latest):
            file.notes.append(f"Dropped {earlier:,} annotations that their annotator made again later.")
        # A flat export has the task's data in each of its rows.
        data = {own.task: own.data for own in reversed(annotations)}
        for own in annotations:
            if own is latest[own.task, own.member] and (label := _label(own.fields.get(field))) is not None:
                file.place = own.place
                yield self._entry(
                    own, label, {key: value for key, value in data[own.task].items() if key != field}
                )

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
        )

    def _likely_fields(self, annotations: Sequence[_Annotation], file: plugin.LogFile) -> list[str]:
        """A flat export mixes labels with the task's data, but only labels differ within a task."""
        titles = [
            *dict.fromkeys(name for own in annotations for name in own.fields if name not in _BOOKKEEPING)
        ]
        if self.field:
            return titles
        firsts: dict[Any, dict[str, Any]] = {}
        varying = {
            title
            for own in annotations
            for title in titles
            if own.fields.get(title) != firsts.setdefault(own.task, own.fields).get(title)
        }
        likely = [title for title in titles if title in (varying or _USUAL_FIELDS)]
        # A text that was edited once varies too. Labels have fewer values.
        likely.sort(key=lambda title: len({str(own.fields.get(title)) for own in annotations}))
        if annotations and not likely:
            raise file.mistake(
                f"any of {', '.join(map(repr, titles))} could be the label; name it in `reader.field`"
            )
        return likely


def _key(title: str) -> str:
    return "_".join(title.casefold().replace("-", " ").split())


def _whole(file: plugin.LogFile) -> Iterator[_Annotation]:
    for task in file.records():
        data = {_key(name): value for name, value in task["data"].items()}
        for own in task["annotations"]:
            if not (own.get("was_cancelled") or own.get("skipped")):
                author = own["completed_by"]
                name = (author.get("email") or author["id"]) if isinstance(author, dict) else author
                member = None if own.get("ground_truth") else str(name)
                yield _Annotation(file.place, task["id"], data, member, int(own.get("id") or 0), _fields(own))
        # An export may hold only the predictions' ids.
        for own in (own for own in task.get("predictions") or () if isinstance(own, dict)):
            model, number = own.get("model_version") or "predictions", int(own.get("id") or 0)
            yield _Annotation(file.place, task["id"], data, model, number, _fields(own), own.get("score"))


def _fields(annotation: dict[str, Any]) -> dict[str, Any]:
    """By control, for those that label the whole task."""
    regions = ("start", "x", "points", "rle")
    return {
        _key(part["from_name"]): value
        for part in annotation.get("result") or ()
        if (value := part.get("value")) and value.keys() & _VALUES and not value.keys() & regions
    }


def _flat(file: plugin.LogFile) -> Iterator[_Annotation]:
    for row in file.records() if file.suffix == ".json" else _rows(file):
        fields = {_key(title): value for title, value in row.items()}
        # A task that nobody has labelled has a row too.
        if fields["annotation_id"] not in (None, ""):
            number = int(float(fields["annotation_id"]))
            yield _Annotation(file.place, fields["id"], fields, str(fields["annotator"]), number, fields)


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
