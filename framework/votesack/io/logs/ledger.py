"""The ledger: every logged call as a row of one table of numbers, with each text kept once.

Its columns are `example`, `label` and `reply` (codes of texts), `target` (a code), `question` (a hash),
`repeat`, `failed`, `score`, `confidence`, `bill`, the fields of `Tokens`, and a probability under each
label's code. The rows come in runs, and each run belongs to one member.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import ABSTAIN, LabelCodes, unlisted_label
from votesack.data.call import Tokens
from votesack.data.text import clean, one_value, to_text
from votesack.data.types import Ints
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.outputs import storable
from votesack.plugin.reader import Entries, Setup

UNKNOWN = -1
"""In place of a target's code or a question's hash. No hash is −1."""
# What stands for a missing cell, which also gives each column its type. In all others it is NaN.
_BLANKS: dict[str | int, Any] = {
    **dict.fromkeys(["example", "label", "reply"], np.int32(ABSTAIN)),
    "target": np.int32(UNKNOWN),
    "question": np.int64(UNKNOWN),
    "repeat": np.int64(0),
    "failed": np.False_,
}
_HASHABLE = (str, int, type(None))
_AMOUNTS = ("bill", *Tokens._fields)

_sorted_json = partial(json.dumps, sort_keys=True, default=str)

_CREDENTIAL = re.compile(r"(?i)token$|key|secret|password|credential|auth|header")
_OF_NO_EFFECT = re.compile(
    r"(?i)batch|device|parallel|concurren|connections|retries|timeout|cache(?!_dtype)|memory|trust_remote"
)
# A setting that is longer, or has an address in it, is shown as a hash.
_SHORT = re.compile(r"[\w .+/-]{1,40}")
# A member may run each task with its own prompt and limits, but hardly with its own value of these.
_LASTING = ("revision", "reasoning_effort", "temperature")


class Texts(LabelCodes):
    """Maps a text, or None, to its code. The texts are kept as they will be read back from votes.csv."""

    def __missing__(self, cell: Any) -> int:
        self[cell] = super().__missing__(storable((cell or "").strip()))
        return self[cell]

    def codes(self, cells: Sequence[Any]) -> Ints:
        return np.fromiter(map(self.__getitem__, cells), dtype=np.int32, count=len(cells))

    def spelt(self, codes: Ints | Sequence[int]) -> list[str]:
        return [self.labels[code] if code >= 0 else "" for code in np.asarray(codes).tolist()]


@dataclass(eq=False)
class LoggedRun:
    """One member's calls from one file. `run[title]` is a column, which takes no memory if it is blank."""

    model: str | None
    name: str | None
    """The user's name for the member."""
    setup: Setup
    path: Path
    rows: range
    """Its rows in the ledger."""
    places: str | Ints
    """Rows' numbers in the file, or else one text with a NUL between the places, which saves much memory."""
    replies: Callable[[], Sequence[Any]] | None
    """Reads the whole replies, if they are more than the labels."""
    columns: dict[str | int, NDArray[Any]] = field(default_factory=dict)

    def __getitem__(self, title: str | int) -> NDArray[Any]:
        return self.columns.get(title, np.broadcast_to(_BLANKS.get(title, np.nan), len(self.rows)))

    def __setitem__(self, title: str | int, cells: Any) -> None:
        blank = _BLANKS.get(title, np.nan)
        self.columns[title] = column = np.array(() if cells is None else cells, dtype=type(blank))
        if (np.isnan(column) | (column == blank)).all():
            del self.columns[title]

    @property
    def labels_with_probabilities(self) -> list[int]:
        return [title for title in self.columns if isinstance(title, int)]

    def where(self, row: int) -> str:
        """The file and the place of one of its own rows, counted from 0."""
        place = self.places.split("\0")[row] if isinstance(self.places, str) else f"row {self.places[row]}"
        return printable(f"{self.path}, {place}" if place else str(self.path))

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            raise VotesackError(f"{self.where(int(wrong.argmax()))}: {problem}")

    def fill_in_likeliest(self, classes: Collection[int]) -> None:
        """Beside probabilities, a blank label is the likeliest, as it is in a votes table and at serving."""
        if not (labels := self.labels_with_probabilities):
            return
        if (rest := unlisted_label(labels, classes)) is not None:
            self[rest] = (1 - np.sum([self[label] for label in labels], axis=0)).clip(0)
            labels.append(rest)
        blank = (self["label"] == ABSTAIN) & ~self["failed"]
        if len(labels) == 1:
            is_open = blank & (self[labels[0]] < 0.5)
            self.refuse(is_open, "only one label has a probability, which does not tell the answer")
        chances = np.nan_to_num([self[label] for label in labels])
        likeliest = np.array(labels)[chances.argmax(axis=0)]
        self["label"] = np.where(blank & chances.any(axis=0), likeliest, self["label"])


class Ledger:
    """`ledger[title]` is a column of all runs. It ends on an extra blank, which the row −1 finds."""

    def __init__(self, *, ids_within_tasks: bool) -> None:
        self._ids_within_tasks = ids_within_tasks
        self.reuses_ids = False
        """Whether an id has turned up in two tasks. The logs must then be read with `ids_within_tasks`."""
        self.runs: list[LoggedRun] = []
        self.examples = Texts()
        self.texts = Texts()
        """The answers and the truths."""
        self.targets: dict[tuple[int, ...], int] = {}
        """A target is the labels that a truth may stand for, the likeliest first. This gives each a code."""
        self.inputs: dict[str, dict[int, str]] = defaultdict(dict)
        """By column and example. Where members' prompts differ, the shortest is nearest to the question."""
        self.objects: list[str] = []
        """A sentence for each run in which an answer or a truth is a list or an object."""
        self.notes: list[str] = []
        self._codes_by_truth: dict[Any, int] = {}
        self._probability_cells = 0

    def __getitem__(self, title: str | int) -> NDArray[Any]:
        return np.concatenate([*(run[title] for run in self.runs), [_BLANKS.get(title, np.nan)]])

    def run_at(self, row: int) -> LoggedRun:
        return next(run for run in self.runs if row < run.rows.stop)

    def where(self, row: int) -> str:
        run = self.run_at(row)
        return run.where(row - run.rows.start)

    def id_at(self, row: int) -> str:
        """The example's id, quoted for a message."""
        return quoted(self.examples.labels[self["example"][row]])

    def add(
        self, entries: Entries, path: Path, name: str | None, replies: Callable[[], Sequence[Any]] | None
    ) -> None:
        start = self.runs[-1].rows.stop if self.runs else 0
        rows = range(start, start + len(entries.examples))
        limits.LOGGED_ANSWERS.check(rows.stop, printable(str(path)))
        self._probability_cells += len(rows) * len(entries.probabilities)
        limits.LOGGED_CELLS.check(self._probability_cells, printable(str(path)))
        if not rows:
            return
        run = LoggedRun(
            model=entries.member and clean(storable(entries.member)),
            name=name and clean(storable(name)),
            setup=entries.setup,
            path=path,
            rows=rows,
            places=entries.places if isinstance(entries.places, np.ndarray) else "\0".join(entries.places),
            replies=replies,
        )
        ids, row = as_texts(entries.examples)
        if row is not None:
            raise VotesackError(f"{run.where(row)}: the id {quoted(ids[row])} is a list or an object")
        if self._ids_within_tasks and "task" in entries.inputs:
            ids = list(map(_within_task, ids, entries.inputs["task"]))
        run["example"] = self.examples.codes(ids)
        run["failed"] = entries.failed
        labels = self.texts.codes(self._plain(entries.labels, "answer", run))
        run["label"] = np.where(run["failed"], ABSTAIN, labels)
        run["target"] = self._target_codes(entries.truths or (), run)
        run["question"] = _hashes_of(entries.questions or ())
        run["repeat"] = entries.repeats
        run["score"] = entries.scores
        run["confidence"] = entries.confidences
        run["bill"] = entries.costs
        run["seconds"] = entries.seconds
        if entries.tokens is not None:
            for title, counts in zip(Tokens._fields, entries.tokens, strict=True):
                run[title] = counts
        for label, column in entries.probabilities.items():
            if (code := self.texts[to_text(label)]) != ABSTAIN:
                # Spellings of one label add up.
                chances = np.array([run[code], column], dtype=float)
                run[code] = np.where(np.isnan(chances).all(axis=0), np.nan, np.nansum(chances, axis=0))
        _refuse_impossible(run)
        self._keep_inputs(run["example"].tolist(), entries.inputs)
        self.runs.append(run)

    def _plain(self, values: Sequence[Any], what: str, run: LoggedRun) -> Sequence[str | None]:
        texts, row = as_texts(values)
        if row is not None:
            self.objects.append(
                f"the {what} {quoted(values[row])} in {run.where(row)} is a list or an object"
            )
        return texts

    def _target_codes(self, truths: Sequence[Any], run: LoggedRun) -> list[int]:
        if not set(map(type, truths)) <= {str, tuple, type(None)}:
            texts = self._plain([None if isinstance(own, tuple) else own for own in truths], "truth", run)
            truths = [truth if isinstance(truth, tuple) else texts[row] for row, truth in enumerate(truths)]
        codes = self._codes_by_truth
        for truth in filterfalse(codes.__contains__, truths):
            forms = (self.texts[to_text(form)] for form in (truth if isinstance(truth, tuple) else [truth]))
            target = tuple(dict.fromkeys(form for form in forms if form != ABSTAIN))
            codes[truth] = self.targets.setdefault(target, len(self.targets)) if target else UNKNOWN
        return list(map(codes.__getitem__, truths))

    def _keep_inputs(self, examples: list[int], inputs: Mapping[str, Sequence[str]]) -> None:
        for name, column in inputs.items():
            kept = self.inputs[name]
            # As a rule, a column is blank or as another member's was.
            is_new = any(column) and list(map(kept.get, examples)) != list(column)
            for example, text in zip(examples, column, strict=True) if is_new else ():
                if text and (earlier := kept.setdefault(example, text)) != text:
                    kept[example] = min(earlier, text, key=len)
                    self.reuses_ids |= name == "task" and earlier.casefold() != text.casefold()


def as_texts(values: Sequence[Any]) -> tuple[Sequence[str | None], int | None]:
    """The values as text, with JSON for a list or an object; and the first row that holds one of those."""
    if set(map(type, values)) <= {str, type(None)}:
        return values, None
    texts, object_rows = [], []
    for row, value in enumerate(values):
        try:
            texts.append(to_text(one_value(value)))
        except TypeError:
            texts.append(json.dumps(value, ensure_ascii=False, default=str))
            object_rows.append(row)
    return texts, next(iter(object_rows), None)


def _within_task(example: str | None, task: str) -> str | None:
    return f"{task}/{example}" if task and example and not example.startswith(f"{task}/") else example


def _hashes_of(questions: Sequence[Any]) -> Ints:
    """A question is any JSON value. None and the empty text are unknown."""
    keys = (question if type(question) in _HASHABLE else _sorted_json(question) for question in questions)
    return np.fromiter((hash(key) if key or key == 0 else UNKNOWN for key in keys), np.int64, len(questions))


def _refuse_impossible(run: LoggedRun) -> None:
    if run.model == "":
        raise VotesackError(f"{run.where(0)}: the member's name is empty")
    run.refuse(run["example"] == ABSTAIN, "the example's id is empty")
    for title in (title for title in run.columns if title in _AMOUNTS or isinstance(title, int)):
        wrong = (run[title] < 0) | np.isinf(run[title])
        value = run[title][wrong.argmax()]
        run.refuse(wrong, f"{value:g} is not possible as a cost, a count of tokens or a probability")
    run.refuse(np.isinf(run["score"]), "the score is infinite")


def runs_by_member(ledger: Ledger) -> dict[str, list[LoggedRun]]:
    """Which runs are one member. A model that was run on the same examples in several ways is several."""
    settings = {run: _shown_settings(run.setup.settings) for run in ledger.runs}
    by_model = defaultdict(list)
    for run in ledger.runs:
        if run.model is not None and run.name is None:
            by_model[run.model].append(run)
    names = {run: run.name for run in ledger.runs if run.name}
    for model, runs in by_model.items():
        names |= _variant_names(model, {run: settings[run] for run in runs}, ledger)
    members = defaultdict(list)
    for run in filter(names.__contains__, ledger.runs):
        members[names[run]].append(run)
    for name, runs in members.items():
        for key in _LASTING:
            if len(values := _values_of(key, [settings[run] for run in runs])) > 1:
                ledger.notes.append(f"{quoted(name)} joins runs with the {key} {listed(values)}.")
    for run in ledger.runs:
        if run not in names and run["failed"].any():
            ledger.notes.append(_adopt(run, members))
    return members


def _shown_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that matter, as a name shows them. One that is off is left out, as older logs lack it."""
    shown = {}
    for key, value in settings.items():
        is_credential = _CREDENTIAL.search(key) and not isinstance(value, bool)
        if is_credential or _OF_NO_EFFECT.search(key) or value is False or value in (None, "", [], {}):
            continue
        if isinstance(value, float):
            value = f"{value:.12g}"
        shown[key] = _short(value if isinstance(value, str) else _sorted_json(value))
    return shown


def _short(text: str) -> str:
    if _SHORT.fullmatch(text):
        return text
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def _values_of(key: str, runs_settings: Sequence[Mapping[str, str]]) -> list[str]:
    return sorted({settings[key] for settings in runs_settings if key in settings})


def _variant_names(
    model: str, settings: Mapping[LoggedRun, dict[str, str]], ledger: Ledger
) -> dict[LoggedRun, str]:
    """A member's name for each run of a model: the model's, with the settings that tell its rivals apart."""
    keys: list[str] = []
    if len({frozenset(shown.items()) for shown in settings.values()}) > 1:
        for rivals in _rivals(list(settings), len(ledger.examples.labels)):
            while key := _telling_key([settings[run] for run in rivals], keys):
                keys.append(key)
    # The tasks of one invocation stay together, though each may have its own prompt.
    invocations: dict[object, list[LoggedRun]] = defaultdict(list)
    for run in settings:
        invocations[run.setup.invocation or run].append(run)
    names: dict[LoggedRun, str] = {}
    first_files: dict[str, str] = {}
    for together in invocations.values():
        variant = " ".join(
            f"{key}={_short('+'.join(values)) if len(values) > 1 else values[0]}"
            for key in keys
            if (values := _values_of(key, [settings[run] for run in together]))
        )
        name = f"{model} ({variant})" if variant else model
        names |= dict.fromkeys(together, name)
        first_files.setdefault(name, str(together[0].path))
    if keys:
        origins = ", ".join(f"{quoted(name)} from {path!r}" for name, path in first_files.items())
        are_apart = len(set(first_files.values())) > 1
        ledger.notes.append(
            f"The runs of {quoted(model)} differ in {listed(keys)}, so they are separate members"
            + (f": {origins}. `names` gives them other names." if are_apart else ".")
        )
    return names


def _rivals(runs: Sequence[LoggedRun], examples: int) -> list[list[LoggedRun]]:
    """Each set of runs that answered some example together."""
    answered = {run: np.unique(run["example"][~run["failed"]]) for run in runs}
    # Examples with the same runs get the same sum of the runs' random marks.
    rng = np.random.default_rng(0)
    sums = np.zeros(examples, dtype=np.uint64)
    for run in runs:
        sums[answered[run]] += rng.integers(2**63, dtype=np.uint64)
    by_sum = defaultdict(list)
    for run in runs:
        for total in np.unique(sums[answered[run]]).tolist():
            by_sum[total].append(run)
    return list(by_sum.values())


def _telling_key(rivals: Sequence[Mapping[str, str]], keys: Sequence[str]) -> str | None:
    """The plainest further setting that tells apart rivals which agree in `keys`; None if none differ."""
    alike = defaultdict(list)
    for settings in rivals:
        alike[tuple(map(settings.get, keys))].append(settings)
    values: dict[str, set[str]] = {}
    for group in alike.values():
        for key in dict.fromkeys(key for settings in group for key in settings):
            if len(found := {settings.get(key, "") for settings in group}) > 1:
                values.setdefault(key, set()).update(found)

    def obscurity(key: str) -> tuple[bool, bool, bool]:
        return any(value.startswith("#") for value in values[key]), key not in _LASTING, "true" in values[key]

    return min(values, key=obscurity, default=None)


def _adopt(failures: LoggedRun, members: Mapping[str, list[LoggedRun]]) -> str:
    """Gives failed requests that name no model to the one member that lacks them all. Returns a note."""
    lacking = [
        name
        for name, runs in members.items()
        if not any(np.isin(failures["example"], run["example"]).any() for run in runs)
    ]
    path = str(failures.path)
    if len(lacking) != 1:
        return f"Left out {path!r}, which has only failed requests; `names` says whose they are."
    members[lacking[0]].append(failures)
    return f"Took the failed requests in {path!r} for those of {quoted(lacking[0])}, which lacks them."
