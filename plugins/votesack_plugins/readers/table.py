"""Tables of answers: wide, long, or one for each model."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

import votesack
from votesack import plugin

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx", ".xlsm")
_PLAIN_STEMS = ("answers", "outputs", "predictions", "preds", "responses", "results")
_IDS = ("id", "example_id", "sample_id", "question_id", "doc_id", "task_id", "item_id", "uuid", "task", "key")
_MEMBERS = ("worker", "member", "model")
_ANSWERS = ("prediction", "pred", "output", "response", "answer", "label")
_TRUTHS = ("truth", "target", "gold", "expected", "label", "answer")
_QUESTIONS = ("question", "input", "text")
_REPEATS = ("epoch", "repeat")
_TOKENS = (("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens"))


class Table(plugin.Reader):
    """A wide or long table, or a table of one model's answers, which is named after its file."""

    kind: Literal["table"] = "table"
    generic: ClassVar[bool] = True
    id: str | None = None
    """The column that names the example, if its title is not a usual one."""
    answer: str | None = None
    """Likewise for the answer."""
    truth: str | None = None
    """Likewise for the truth."""

    def claims(self, file: plugin.LogFile) -> bool:
        return file.suffix in _SUFFIXES

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        named = [title.casefold() for title in (self.id, self.answer, self.truth) if title]
        sheet = file.table([*_IDS, *_MEMBERS, *_ANSWERS, *_TRUTHS, *named])
        # In a crowd's export, `id` numbers the answers.
        key = self.id or ("task" if sheet.has("task") and sheet.has("worker") else _first(sheet, _IDS))
        only_truths = file.stem.casefold() in ("truth", "truths", "gold")
        answer = None if only_truths else self.answer or _first(sheet, _ANSWERS, but=self.truth)
        truth = self.truth if self.truth and sheet.has(self.truth) else _first(sheet, _TRUTHS, but=answer)
        if truth and answer and truth in _ANSWERS:
            file.notes.append(f"Took the column {answer!r} as the answer, and {truth!r} as the truth.")
        blank = [""] * len(sheet.row_numbers)
        truths = sheet.text(truth) if truth else blank
        columns: list[tuple[Sequence[str | None], list[votesack.Answer]]]
        if answer or _first(sheet, _MEMBERS) or (_probability_titles(sheet, "") and not only_truths):
            by = _first(sheet, _MEMBERS)
            columns = [
                (
                    sheet.text(by) if by else [_model_of(file)] * len(blank),
                    _answers(sheet, answer, "", truths),
                )
            ]
        elif only_truths or {title.casefold() for title in sheet.header} <= {*named, key, truth, *_QUESTIONS}:
            columns = [([None] * len(blank), [votesack.Answer(None)] * len(blank))]
        else:
            names = [
                name for name in file.answer_columns() if name.casefold() not in (*named, truth, *_REPEATS)
            ]
            columns = [([name] * len(blank), _answers(sheet, name, f"{name}_", truths)) for name in names]
        if not key and len(columns) < 2:
            raise file.mistake(
                "there is no column 'id', and rows are never joined by position; add one, or name it in the "
                "reader's option `id`"
            )
        # Without ids, the rows of a wide table match those of no other file.
        examples = sheet.text(key) if key else [f"{file.path}:{number}" for number in sheet.row_numbers]
        questions = sheet.text(title) if (title := _first(sheet, _QUESTIONS)) else blank
        repeats, tokens = _figures(sheet, _first(sheet, _REPEATS)), _tokens(sheet)
        for row, number in enumerate(sheet.row_numbers):
            file.place = f"row {number}"
            for members, answers in columns:
                yield plugin.Entry(
                    members[row],
                    examples[row],
                    answers[row],
                    truths[row],
                    questions[row] or None,
                    repeat=int(repeats[row] or 0),
                    tokens=tokens[row] if len(columns) == 1 else None,
                )


def _model_of(file: plugin.LogFile) -> str:
    """`big.csv`, or `big/predictions.csv`."""
    return file.path.absolute().parent.name if file.stem.casefold() in _PLAIN_STEMS else file.stem


def _first(sheet: plugin.Sheet, titles: Iterable[str], but: str | None = None) -> str | None:
    return next((title for title in titles if sheet.has(title) and title != (but or "").casefold()), None)


def _figures(sheet: plugin.Sheet, title: str | None) -> list[float | None]:
    if not title or not sheet.has(title):
        return [None] * len(sheet.row_numbers)
    return [None if math.isnan(value) else value for value in sheet.numbers(title, blanks=True).tolist()]


def _tokens(sheet: plugin.Sheet) -> list[tuple[float, float] | None]:
    titles = next((pair for pair in _TOKENS if sheet.has(pair[0])), _TOKENS[0])
    return [
        None if read is None or written is None else (read, written)
        for read, written in zip(*(_figures(sheet, title) for title in titles), strict=True)
    ]


def _probability_titles(sheet: plugin.Sheet, prefix: str) -> dict[str, str]:
    """By label."""
    gap = r"(?:\s[_-]\s|[\s_-])"
    name = r"[\s_-]+".join(map(re.escape, re.split(r"[\s_-]+", prefix)))
    found = [match for title in sheet.header if (match := re.fullmatch(f"(?i){name}p{gap}(.+)", title))]
    # Beside titles with `_p_`, one like `bert-p-tuning` is more likely another member's.
    plain = [match for match in found if match[0].lower().startswith(f"{prefix}p_".lower())]
    return {match[1]: match[0] for match in plain or found}


def _words(label: str) -> str:
    return re.sub(r"(?<=[^\s_-])[\s_-]+(?=.)", " ", label.casefold())


def _as_in_cells(titles: dict[str, str], cells: set[str]) -> dict[str, str]:
    """By label as the cells spell it, since a title's letter case and gaps are not to be trusted."""
    spellings = defaultdict(list)
    for label in cells - set(titles) if titles else ():
        spellings[_words(label)].append(label)
    respelt = {}
    for label, title in titles.items():
        alike = [] if label in cells else spellings.pop(_words(label), [])
        respelt[alike[0] if len(alike) == 1 else label] = title
    return respelt


def _answers(sheet: plugin.Sheet, title: str | None, prefix: str, truths: list[str]) -> list[votesack.Answer]:
    titles = _probability_titles(sheet, prefix)
    implied = titles and not (title and sheet.has(title))
    labels = [""] * len(sheet.row_numbers) if implied else sheet.text(title or "answer")
    chances = {label: _figures(sheet, own) for label, own in _as_in_cells(titles, {*truths, *labels}).items()}
    confidences, costs = _figures(sheet, f"{prefix}confidence"), _figures(sheet, f"{prefix}cost")
    answers = []
    for row, label in enumerate(labels):
        own = {option: chance for option, column in chances.items() if (chance := column[row]) is not None}
        likeliest = max(own, key=own.__getitem__) if any(own.values()) else None
        answers.append(votesack.Answer(label or likeliest, confidences[row], own or None, costs[row]))
    return answers
