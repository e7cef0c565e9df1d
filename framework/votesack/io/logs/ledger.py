"""All that the logs hold, with each text kept once and each answer as a few numbers."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import unlisted_label
from votesack.data.entries import Entries, Figures, Setup
from votesack.data.examples import ABSTAIN, label_of
from votesack.data.text import clean, one_value, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.outputs import storable

UNKNOWN = -1
"""In place of a target's code or a question's hash. No hash is −1."""
TOKENS = ("input_tokens", "output_tokens", "cached_tokens")


class Texts(dict[str | None, int]):
    """Maps a text to its code. The texts are kept as they will be read back from votes.csv."""

    def __init__(self) -> None:
        super().__init__({"": ABSTAIN, None: ABSTAIN})
        self.texts: list[str] = []

    def __missing__(self, cell: str) -> int:
        text = label_of(storable(cell.strip()))
        if text not in self:
            self[text] = len(self.texts)
            self.texts.append(text)
        self[cell] = code = self[text]
        return code

    def codes(self, cells: Sequence[str | None]) -> Ints:
        return np.fromiter(map(self.__getitem__, cells), dtype=np.int32, count=len(cells))

    def spelt(self, codes: Ints) -> list[str]:
        return [self.texts[code] if code >= 0 else "" for code in codes.tolist()]


class Targets(dict[Any, int]):
    """Maps a target, which is a truth or a tuple of its forms, to its code."""

    def __init__(self, labels: Texts) -> None:
        super().__init__()
        self._labels = labels
        self._by_forms: dict[tuple[int, ...], int] = {}
        self.forms: list[tuple[int, ...]] = []
        """By target: the codes of its forms, the likeliest first."""

    def __missing__(self, target: Any) -> int:
        given = target if isinstance(target, tuple) else (target,)
        codes = dict.fromkeys(self._labels[to_text(form)] for form in given)
        if not (forms := tuple(code for code in codes if code != ABSTAIN)):
            self[target] = UNKNOWN
        else:
            self[target] = self._by_forms.setdefault(forms, len(self.forms))
            if self[target] == len(self.forms):
                self.forms.append(forms)
        return self[target]


@dataclass(eq=False)
class Run:
    """One member's answers from one file. Each array has an item for each answer."""

    model: str | None
    name: str | None
    """The user's name for the member."""
    setup: Setup
    path: Path
    places: str | Ints
    """Rows' numbers, or else one text with a NUL between the places, which saves much memory."""
    examples: Ints
    labels: Ints
    targets: Ints | None
    questions: Ints | None
    repeats: Ints
    failed: NDArray[np.bool_]
    figures: dict[str, Floats]
    """Those of `score`, `confidence`, `cost` and the tokens that it has."""
    probabilities: dict[int, Floats]
    """By the label's code."""
    replies: Callable[[], Sequence[Any]] | None
    """Reads the whole replies, if they are more than the labels."""

    def where(self, row: SupportsIndex) -> str:
        places = self.places.split("\0") if isinstance(self.places, str) else self.places
        return _where(self.path, places[int(row)])

    def mistake(self, row: SupportsIndex, problem: str) -> VotesackError:
        return VotesackError(f"{self.where(row)}: {problem}")

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            raise self.mistake(wrong.argmax(), problem)


class Ledger:
    def __init__(self, *, ids_within_tasks: bool) -> None:
        self._ids_within_tasks = ids_within_tasks
        self.reuses_ids = False
        """Whether an id has turned up in two tasks. The logs must then be read with `ids_within_tasks`."""
        self.runs: list[Run] = []
        self.examples = Texts()
        self.labels = Texts()
        self.targets = Targets(self.labels)
        self.inputs: dict[str, dict[int, str]] = {}
        """By column and example. Where members' prompts differ, the shortest is nearest to the question."""
        self.objects: list[str] = []
        """A sentence for each run in which an answer or a truth is a list or an object."""
        self.notes: list[str] = []
        self._count = 0
        self._probability_cells = 0

    def add(
        self, entries: Entries, path: Path, name: str | None, replies: Callable[[], Sequence[Any]]
    ) -> None:
        self._count += len(entries.examples)
        limits.LOGGED_ANSWERS.check(self._count, printable(str(path)))
        self._probability_cells += len(entries.examples) * len(entries.probabilities)
        limits.LOGGED_CELLS.check(self._probability_cells, printable(str(path)))
        if not (size := len(entries.examples)):
            return
        ids, first_object = as_texts(entries.examples)
        if self._ids_within_tasks and "task" in entries.inputs:
            ids = list(map(_within_task, ids, entries.inputs["task"]))
        places = entries.places
        run = Run(
            model=None if entries.member is None else clean(storable(entries.member)),
            name=name and clean(storable(name)),
            setup=entries.setup,
            path=path,
            places=places if isinstance(places, np.ndarray) else "\0".join(places),
            examples=self.examples.codes(ids),
            labels=self.labels.codes(self._plain(entries.labels, "answer", entries, path)),
            targets=self._target_codes(entries, path),
            questions=_hashes(entries.questions or ()),
            repeats=np.broadcast_to(0, size) if entries.repeats is None else np.array(entries.repeats, int),
            failed=np.broadcast_to(False, size) if entries.failed is None else np.array(entries.failed, bool),
            figures=_figures(entries),
            probabilities=self._by_label(entries.probabilities),
            replies=replies if entries.replies and entries.replies != entries.labels else None,
        )
        if first_object is not None:
            raise run.mistake(first_object, f"the id {quoted(ids[first_object])} is a list or an object")
        _refuse_impossible(run)
        run.labels[run.failed] = ABSTAIN
        self._keep_inputs(run.examples.tolist(), entries.inputs)
        self.runs.append(run)

    def _plain(self, values: Sequence[Any], what: str, entries: Entries, path: Path) -> Sequence[Any]:
        texts, row = as_texts(values)
        if row is not None:
            where = _where(path, entries.places[row])
            self.objects.append(f"the {what} {quoted(values[row])} in {where} is a list or an object")
        return texts

    def _target_codes(self, entries: Entries, path: Path) -> Ints | None:
        targets = entries.truths or ()
        if not set(map(type, targets)) <= {str, tuple, type(None)}:
            singles = [None if isinstance(target, tuple) else target for target in targets]
            texts = self._plain(singles, "truth", entries, path)
            targets = [
                own if isinstance(own, tuple) else text for own, text in zip(targets, texts, strict=True)
            ]
        codes = np.fromiter(map(self.targets.__getitem__, targets), dtype=np.int32)
        return codes if (codes != UNKNOWN).any() else None

    def _by_label(self, given: Mapping[Any, Figures]) -> dict[int, Floats]:
        """Spellings of one label add up."""
        columns: dict[int, Floats] = {}
        for label, column in given.items():
            code, chances = self.labels[to_text(label)], np.array(column, dtype=float)
            if code in columns:
                is_blank = np.isnan(chances) & np.isnan(columns[code])
                chances = np.where(is_blank, np.nan, np.nansum([chances, columns[code]], axis=0))
            if code != ABSTAIN and not np.isnan(chances).all():
                columns[code] = chances
        return columns

    def _keep_inputs(self, examples: list[int], inputs: Mapping[str, Sequence[str]]) -> None:
        for name, column in inputs.items():
            kept = self.inputs.setdefault(name, {})
            # As a rule, a column is blank or as another member's was.
            is_new = any(column) and list(map(kept.get, examples)) != list(column)
            for example, text in zip(examples, column, strict=True) if is_new else ():
                if text and (earlier := kept.setdefault(example, text)) != text:
                    kept[example] = min(earlier, text, key=len)
                    self.reuses_ids |= name == "task" and earlier.casefold() != text.casefold()


def as_texts(values: Sequence[Any]) -> tuple[Sequence[str | None], int | None]:
    """With JSON for a list or an object; and the row of the first of those. A list of one is that one."""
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


def _where(path: Path, place: Any) -> str:
    within = place if isinstance(place, str) else f"row {place}"
    return printable(f"{path}, {within}" if within else str(path))


def _hashes(questions: Sequence[Any]) -> Ints | None:
    def hashed(question: Any) -> int:
        if type(question) in (int, str):
            return UNKNOWN if question == "" else hash(question)
        return UNKNOWN if question is None else hash(json.dumps(question, sort_keys=True, default=str))

    hashes = np.fromiter(map(hashed, questions), dtype=np.int64)
    return hashes if (hashes != UNKNOWN).any() else None


def _figures(entries: Entries) -> dict[str, Floats]:
    given = {"score": entries.scores, "confidence": entries.confidences, "cost": entries.costs}
    if entries.tokens is not None:
        given.update(zip(TOKENS, entries.tokens, strict=True))
    columns = {name: np.array(column, dtype=float) for name, column in given.items() if column is not None}
    return {name: column for name, column in columns.items() if not np.isnan(column).all()}


def _refuse_impossible(run: Run) -> None:
    if run.model == "":
        raise run.mistake(0, "the member's name is empty")
    run.refuse(run.examples == ABSTAIN, "the example's id is empty")
    amounts = [run.figures[name] for name in ("cost", *TOKENS) if name in run.figures]
    for column in [*amounts, *run.probabilities.values()]:
        wrong = (column < 0) | np.isinf(column)
        run.refuse(
            wrong, f"{column[wrong.argmax()]:g} is not possible as a cost, a count of tokens or a probability"
        )
    if "score" in run.figures:
        run.refuse(np.isinf(run.figures["score"]), "the score is infinite")


def fill_in_likeliest(run: Run, classes: Collection[int]) -> None:
    """Beside probabilities, a blank label is the likeliest, as it is in a votes table and at serving."""
    if not run.probabilities:
        return
    blank = (run.labels == ABSTAIN) & ~run.failed
    if (rest := unlisted_label(run.probabilities, classes)) is not None:
        run.probabilities[rest] = (1 - np.sum([*run.probabilities.values()], axis=0)).clip(0)
    chances = np.nan_to_num([column[blank] for column in run.probabilities.values()])
    if len(run.probabilities) == 1:
        (only,) = run.probabilities.values()
        run.refuse(blank & (only < 0.5), "only one label has a probability, which does not tell the answer")
    likeliest = np.array(list(run.probabilities))[chances.argmax(axis=0)]
    run.labels[blank] = np.where(chances.any(axis=0), likeliest, ABSTAIN)


# MERGED Which runs are one member. A model that was run on the same examples in several ways is several.

_Settings: TypeAlias = dict[str, str]
"""Those that matter, as a name would show them."""

_CREDENTIAL = re.compile(r"(?i)token$|key|secret|password|credential|auth|header")
_OF_NO_EFFECT = re.compile(
    r"(?i)batch|device|parallel|concurren|connections|retries|timeout|cache(?!_dtype)|memory|trust_remote"
)
# Anything longer, or with an address in it, is named by a hash.
_SHORT = re.compile(r"[\w .+/-]{1,40}")
# A member may run each task with its own prompt and limits, but hardly with its own value of these.
_LASTING = ("revision", "reasoning_effort", "temperature")


def runs_by_member(ledger: Ledger, notes: list[str]) -> dict[str, list[Run]]:
    by_model: dict[str, list[Run]] = defaultdict(list)
    for run in ledger.runs:
        if run.model is not None and run.name is None:
            by_model[run.model].append(run)
    names = {run: run.name for run in ledger.runs if run.name}
    for model, runs in by_model.items():
        names |= _variant_names(model, runs, len(ledger.examples.texts), notes)
    members: dict[str, list[Run]] = defaultdict(list)
    for run in filter(names.__contains__, ledger.runs):
        members[names[run]].append(run)
    notes += [note for name, runs in members.items() for note in _mixed(name, runs)]
    for run in ledger.runs:
        if run not in names and run.failed.any():
            notes.append(_adopted(run, members))
    return members


def _variant_names(model: str, runs: list[Run], examples: int, notes: list[str]) -> dict[Run, str]:
    settings = {run: _spelt(run.setup.settings) for run in runs}
    keys: list[str] = []
    for rivals in (
        _rivals(runs, examples) if any(own != settings[runs[0]] for own in settings.values()) else ()
    ):
        while key := _telling_key([settings[run] for run in rivals], keys):
            keys.append(key)
    # The tasks of one invocation stay together, though each may have its own prompt.
    invocations: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        invocations[run.setup.invocation or run].append(run)
    names: dict[Run, str] = {}
    first_files: dict[str, str] = {}
    for together in invocations.values():
        values = {
            key: sorted({settings[run][key] for run in together if key in settings[run]}) for key in keys
        }
        variant = " ".join(f"{key}={_short('+'.join(own))}" for key, own in values.items() if own)
        name = f"{model} ({variant})" if variant else model
        names |= dict.fromkeys(together, name)
        first_files.setdefault(name, str(together[0].path))
    if keys:
        origins = ", ".join(f"{quoted(name)} from {path!r}" for name, path in first_files.items())
        are_apart = len(set(first_files.values())) > 1
        notes.append(
            f"The runs of {quoted(model)} differ in {listed(keys)}, so they are separate members"
            + (f": {origins}. `names` gives them other names." if are_apart else ".")
        )
    return names


def _spelt(settings: Mapping[str, Any]) -> _Settings:
    """One that is off is as one that an older log lacks."""
    spelt = {}
    for key, value in settings.items():
        is_credential = _CREDENTIAL.search(key) and not isinstance(value, bool)
        if is_credential or _OF_NO_EFFECT.search(key) or value is False or value in (None, "", [], {}):
            continue
        if isinstance(value, float):
            value = f"{value:.12g}"
        spelt[key] = _hashed_if_long(
            value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        )
    return spelt


def _hashed_if_long(text: str) -> str:
    return (
        text
        if _SHORT.fullmatch(text)
        else "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    )


def _short(values: str) -> str:
    """A hash is not hashed again."""
    return values if re.fullmatch("#[0-9a-f]+", values) else _hashed_if_long(values)


def _rivals(runs: Sequence[Run], examples: int) -> list[list[Run]]:
    """Each set of runs that answered some example together."""
    answered = [np.unique(run.examples[~run.failed]) for run in runs]
    # Examples with the same runs get the same sum of the runs' random marks.
    sums = np.zeros(examples, dtype=np.uint64)
    for own, mark in zip(
        answered, np.random.default_rng(0).integers(2**63, size=len(runs), dtype=np.uint64), strict=True
    ):
        sums[own] += mark
    by_sum = defaultdict(list)
    for run, own in zip(runs, answered, strict=True):
        for total in np.unique(sums[own]).tolist():
            by_sum[total].append(run)
    return list(by_sum.values())


def _telling_key(rivals: Sequence[_Settings], keys: Sequence[str]) -> str | None:
    """The plainest further key that tells apart rivals which agree in `keys`; None if none differ."""
    alike = defaultdict(list)
    for own in rivals:
        alike[tuple(map(own.get, keys))].append(own)
    values: dict[str, set[str]] = {}
    for group in alike.values():
        for key in dict.fromkeys(key for own in group for key in own):
            if len(found := {own.get(key, "") for own in group}) > 1:
                values.setdefault(key, set()).update(found)

    def obscurity(key: str) -> tuple[bool, bool, bool]:
        return any(value.startswith("#") for value in values[key]), key not in _LASTING, "true" in values[key]

    return min(values, key=obscurity, default=None)


def _mixed(name: str, runs: Sequence[Run]) -> Iterator[str]:
    settings = [_spelt(run.setup.settings) for run in runs]
    for key in _LASTING:
        if len(values := sorted({own[key] for own in settings if key in own})) > 1:
            yield f"{quoted(name)} joins runs with the {key} {listed(values)}."


def _adopted(failures: Run, members: Mapping[str, list[Run]]) -> str:
    """Gives failed requests that name no model to the one member that lacks them all, and says so."""
    lacking = [
        name
        for name, runs in members.items()
        if not any(np.isin(failures.examples, run.examples).any() for run in runs)
    ]
    path = str(failures.path)
    if len(lacking) != 1:
        return f"Left out {path!r}, which has only failed requests; `names` says whose they are."
    members[lacking[0]].append(failures)
    return f"Took the failed requests in {path!r} for those of {quoted(lacking[0])}, which lacks them."
