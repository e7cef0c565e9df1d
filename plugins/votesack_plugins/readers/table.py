"""Tables of answers: wide, long, or one for each model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import ClassVar, Literal

import numpy as np

from votesack import VotesackError, plugin
from votesack_plugins.chat import prompt_of, tokens_of

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".xlsm")
_PLAIN_STEMS = ("answers", "outputs", "predictions", "preds", "responses", "results")
_TRUTH_STEMS = ("truth", "truths", "gold")
_IDS = (
    *("id", "example_id", "sample_id", "question_id", "doc_id", "task_id", "item_id", "uuid", "task", "key"),
    "custom_id",
)
_MEMBERS = ("worker", "member", "model")
_ANSWERS = ("prediction", "pred", "output", "response", "model_answer", "predicted_answer", "answer", "label")
_TRUTHS = ("truth", "target", "gold", "expected", "ground_truth", "label", "answer")
_QUESTIONS = ("question", "input", "text")
_INPUTS = {
    "task": ["task", "dataset"],
    "category": ["category", "subject"],
    "prompt": ["prompt", *_QUESTIONS],
}
_VERDICTS = ("correct", "is_correct", "passed")
_REPEATS = ("epoch", "repeat")
_TOKENS = (("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens"))
_SETTINGS = ("revision", "temperature", "reasoning_effort", "prompt_name", "prompt_version", "variant")
# A column with more values than this describes the examples, as a temperature may.
_MOST_VARIANTS = 20
_BLANKS = ("", "na", "n/a", "nan", "null", "none")
_MARKS = {
    **dict.fromkeys(["1", "1.0", "true", "pass", "passed", "yes"], 1.0),
    **dict.fromkeys(["0", "0.0", "false", "fail", "failed", "no"], 0.0),
    **dict.fromkeys(_BLANKS, np.nan),
}


class TableReader(plugin.Reader):
    """A wide or long table, or a table of one model's answers, which is named after its file."""

    kind: Literal["table"] = "table"
    generic: ClassVar[bool] = True
    id: str | None = None
    """The column that names the example, if its title is not a usual one."""
    answer: str | None = None
    """The column of answers, if its title is not a usual one."""
    truth: str | None = None
    """The column of truths, if its title is not a usual one."""
    score: str | None = None
    """The column of scores, if its title is not a usual one."""

    def claims(self, file: plugin.LogFile) -> bool:
        return file.suffix in _SUFFIXES

    def read(self, file: plugin.LogFile) -> Iterable[plugin.Entry]:
        return super().read(file)

    def read_columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        named = [title.casefold() for title in (self.id, self.answer, self.truth, self.score) if title]
        titles = [*_IDS, *_MEMBERS, *_ANSWERS, *_TRUTHS, *_INPUTS["prompt"], *named]
        sheet = file.table(titles)
        # In a crowd's export, `id` numbers the answers.
        key = self.id or ("task" if sheet.has("task") and sheet.has("worker") else _first(sheet, _IDS))
        only_truths = file.stem.casefold() in _TRUTH_STEMS
        answer = None if only_truths else self.answer or _first(sheet, _ANSWERS, but=self.truth)
        truth = self.truth if self.truth and sheet.has(self.truth) else _first(sheet, _TRUTHS, but=answer)
        if truth and answer and truth in _ANSWERS:
            file.notes.append(f"Took the column {answer!r} as the answer, and {truth!r} as the truth.")
        about_examples = {*named, key, truth, *chain(*_INPUTS.values())}
        if (
            answer
            or _first(sheet, _MEMBERS)
            or (not only_truths and self._is_one_members(sheet, truth, file))
        ):
            examples = _examples(sheet, key, truth, [answer], file)
            yield from _by_member(self._with_answers(examples, sheet, answer, "", file), sheet, file)
        elif only_truths or {title.casefold() for title in sheet.header if title} <= about_examples:
            yield _examples(sheet, key, truth, [], file)
        else:
            others = (*named, truth, *_REPEATS)
            names = [name for name in file.answer_columns() if name.casefold() not in others]
            if file.suffix not in (".csv", ".tsv") and sheet.has(f"{names[0]}_score"):
                # Scored answers may be objects, which are kept only in the columns that are asked for.
                sheet = file.table([*titles, *map(str.casefold, names)])
            examples = _examples(sheet, key, truth, names, file)
            for name in names:
                yield replace(self._with_answers(examples, sheet, name, f"{name}_", file), member=name)

    def _is_one_members(self, sheet: plugin.Sheet, truth: str | None, file: plugin.LogFile) -> bool:
        """Whether a table without a column of answers is one member's, and not a wide one."""
        if self.score or _probability_titles(sheet, ""):
            return True
        if truth or not _first(sheet, ["score", *_VERDICTS]):
            return False
        with suppress(VotesackError):
            return len(set(map(str.casefold, file.answer_columns())) - {"score", *_VERDICTS, *_REPEATS}) < 2
        return True

    def _with_answers(
        self,
        examples: plugin.Entries,
        sheet: plugin.Sheet,
        title: str | None,
        prefix: str,
        file: plugin.LogFile,
    ) -> plugin.Entries:
        """The examples with the answers under `title`. The titles of their figures start with `prefix`."""
        scores = self._scores(sheet, prefix, examples.truths is not None, file)
        by_label = _probability_titles(sheet, prefix)
        has_none = (scores is not None or by_label) and not (title and sheet.has(title))
        labels = examples.labels if has_none else sheet.values(title or "answer")
        if by_label:
            by_label = _as_in_cells(by_label, set(map(str, chain(examples.truths or (), labels))))
        seconds = None
        # Only a limit on latency needs the seconds, so a fault in them does not stop the rest.
        with suppress(VotesackError):
            seconds = _figures(sheet, f"{prefix}seconds")
        return replace(
            examples,
            labels=labels,
            scores=scores,
            confidences=_figures(sheet, f"{prefix}confidence"),
            probabilities={label: sheet.numbers(column, blanks=True) for label, column in by_label.items()},
            costs=_figures(sheet, f"{prefix}cost"),
            seconds=seconds,
            setup=plugin.Setup(scores_may_be_confidences=not self.score and sheet.has(f"{prefix}score")),
        )

    def _scores(
        self, sheet: plugin.Sheet, prefix: str, has_truths: bool, file: plugin.LogFile
    ) -> plugin.Floats | None:
        title = self.score if self.score and not prefix else f"{prefix}score"
        if title != self.score and not sheet.has(title):
            verdicts = _first(sheet, [prefix + usual for usual in _VERDICTS], but=self.truth)
            if (marks := _marks(sheet, verdicts) if verdicts else None) is not None:
                file.notes.append(f"Took the column {verdicts!r} as the verdict on each answer.")
            return marks
        try:
            return _figures(sheet, title) if (marks := _marks(sheet, title)) is None else marks
        except VotesackError as error:
            beside = (path.name.casefold().partition(".")[0] for path in file.path.parent.iterdir())
            if title == self.score or not (has_truths or any(stem in _TRUTH_STEMS for stem in beside)):
                raise
            file.notes.append(f"Ignored the scores, and went by the truths: {error}.")
            return None


def _first(sheet: plugin.Sheet, titles: Iterable[str], but: str | None = None) -> str | None:
    """The first of the titles that the sheet has."""
    return next((title for title in titles if sheet.has(title) and title != (but or "").casefold()), None)


def _examples(
    sheet: plugin.Sheet,
    key: str | None,
    truth: str | None,
    answers: Sequence[str | None],
    file: plugin.LogFile,
) -> plugin.Entries:
    """What the table says of each row's example. `answers` are the titles of the members' columns."""
    if not key and len(answers) < 2:
        raise file.mistake(
            "there is no column 'id', and rows are never joined by position; add one, or name it in the "
            "reader's option `id`"
        )
    taken = {title.casefold() for title in (key, truth, *answers) if title}
    inputs = {
        name: [cell if isinstance(cell, str) else prompt_of(cell) for cell in sheet.values(title)]
        for name, titles in _INPUTS.items()
        if (title := _first(sheet, [usual for usual in titles if usual not in taken]))
    }
    # Without ids, the rows of a wide table match those of no other file.
    ids = sheet.values(key) if key else [f"{file.path}:{number}" for number in sheet.row_numbers]
    question = _first(sheet, _QUESTIONS)
    repeats = _figures(sheet, *_REPEATS)
    return plugin.Entries(
        None,
        ids,
        [None] * len(ids),
        np.array(sheet.row_numbers),
        truths=sheet.values(truth) if truth else None,
        questions=sheet.values(question) if question and question not in taken else None,
        repeats=None if repeats is None else np.nan_to_num(repeats).astype(int),
        inputs=inputs,
    )


def _by_member(
    entries: plugin.Entries, sheet: plugin.Sheet, file: plugin.LogFile
) -> Iterator[plugin.Entries]:
    """The rows of each member and each of its settings."""
    entries = replace(entries, tokens=_tokens(sheet))
    by = _first(sheet, _MEMBERS)
    # Where each example has one row, an annotator is who gave its truth.
    if not by and sheet.has("annotator") and entries.repeats is None:
        by = "annotator" if len(set(map(str, entries.examples))) < len(entries.examples) else None
    # One model's table is `big.csv`, or `big/predictions.csv`.
    model = file.path.absolute().parent.name if file.stem.casefold() in _PLAIN_STEMS else file.stem
    members = sheet.text(by) if by else [model] * len(entries.examples)
    columns = {title: sheet.text(title) for title in _SETTINGS if sheet.has(title)}
    settings = {title: cells for title, cells in columns.items() if len(set(cells)) <= _MOST_VARIANTS}
    runs = defaultdict(list)
    for row, run in enumerate(zip(members, *settings.values(), strict=True)):
        runs[run].append(row)
    for (member, *values), rows in runs.items():
        setup = replace(entries.setup, settings=dict(zip(settings, values, strict=True)))
        yield replace(entries if len(runs) == 1 else entries.take(rows), member=member, setup=setup)


def _figures(sheet: plugin.Sheet, *titles: str) -> plugin.Floats | None:
    """The numbers under the first of the titles that the sheet has, with NaN for a blank."""
    if not (title := _first(sheet, titles)):
        return None
    with suppress(VotesackError):
        return sheet.numbers(title, blanks=True)
    # Programs spell a blank in many ways.
    columns = list(sheet.cells)
    columns[sheet.columns.place(title)] = [
        "" if cell.casefold() in _BLANKS else cell for cell in sheet.text(title)
    ]
    return plugin.Sheet(sheet.columns, columns, sheet.row_numbers).numbers(title, blanks=True)


def _marks(sheet: plugin.Sheet, title: str) -> plugin.Floats | None:
    """1 for a pass and 0 for a fail. None unless every cell says one of them, in some spelling."""
    cells = sheet.text(title)
    values = {cell: _MARKS.get(cell.casefold()) for cell in set(cells)}
    return None if None in values.values() else np.array(list(map(values.__getitem__, cells)), dtype=float)


def _tokens(sheet: plugin.Sheet) -> plugin.Floats | None:
    """A row of counts for each field of `Tokens`."""
    titles = next((pair for pair in _TOKENS if sheet.has(pair[0])), _TOKENS[0])
    read, written = (_figures(sheet, title) for title in titles)
    if read is None or written is None:
        return None

    def or_zeros(*titles: str) -> plugin.Floats:
        return np.zeros(len(read)) if (column := _figures(sheet, *titles)) is None else np.nan_to_num(column)

    cached = or_zeros("cached_tokens", "cached_input_tokens")
    thinking = or_zeros("reasoning_tokens", "thinking_tokens")
    total = or_zeros("total_tokens")
    counts = np.array([read, written, cached])
    for row in np.flatnonzero((total != read + written) & (cached + thinking + total > 0)):
        counts[:, row] = tokens_of(
            read[row], written[row], cached=cached[row], thinking=thinking[row], total=total[row]
        )
    return counts


def _probability_titles(sheet: plugin.Sheet, prefix: str) -> dict[str, str]:
    """By label: the title of its column of probabilities, such as `small_p_yes`."""
    gap = r"(?:\s[_-]\s|[\s_-])"
    name = r"[\s_-]+".join(map(re.escape, re.split(r"[\s_-]+", prefix)))
    found = [match for title in sheet.header if (match := re.fullmatch(f"(?i){name}p{gap}(.+)", title))]
    # Beside titles with `_p_`, one like `bert-p-tuning` is more likely another member's.
    plain = [match for match in found if match[0].lower().startswith(f"{prefix}p_".lower())]
    return {match[1]: match[0] for match in plain or found}


def _as_in_cells(titles: dict[str, str], cells: set[str]) -> dict[str, str]:
    """The titles by label as the cells spell it, since a title's letter case and gaps are unreliable."""
    spellings = defaultdict(list)
    for label in cells - set(titles):
        spellings[_words(label)].append(label)
    respelt = {}
    for label, title in titles.items():
        alike = [] if label in cells else spellings.pop(_words(label), [])
        respelt[alike[0] if len(alike) == 1 else label] = title
    return respelt


def _words(label: str) -> str:
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=.)", " ", label.casefold())
