"""The files that lm-evaluation-harness writes with `--log_samples`."""

import ast
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal

import votesack
from votesack import plugin
from votesack_plugins.readers._picking import pick

_FILE_NAME = re.compile(r"samples_(?P<task>.+?)(?:_(?P<date>\d{4}-\d\d-\d\dT[\d.:-]+))?")
_USUAL_METRICS = ("acc", "exact_match", "acc_norm")
_LONGEST_LIST = 100_000


@dataclass(frozen=True)
class _Sample:
    place: str
    doc_id: str
    question: Any
    target: str
    correct: bool
    text: Any = None
    choices: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    """For each choice, what the metric maximises."""

    @property
    def chosen(self) -> int:
        return self.scores.index(max(self.scores))


class LmEval(plugin.Reader):
    """The samples of lm-evaluation-harness, for multiple-choice and generative tasks."""

    kind: Literal["lm-eval"] = "lm-eval"
    task: str | None = None
    """Read only this task."""
    filter: str | None = None
    """Each example is logged once for each filter. The default is the first by name."""
    metric: str | None = None
    """What says whether an answer is right. The default is `acc` or `exact_match`."""

    def claims(self, file: plugin.LogFile) -> bool:
        if file.suffix == ".json":
            return isinstance(file.document(), dict) and "lm_eval_version" in file.document()
        return file.suffix == ".jsonl" and {"doc_id", "filtered_resps"} <= next(file.records(), {}).keys()

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        if file.suffix == ".json":
            if not any(file.path.parent.glob("samples_*")):
                file.notes.append(f"{file.where} holds only totals; run lm-eval with --log_samples.")
            return
        named = _FILE_NAME.fullmatch(file.stem)
        task = named["task"] if named else ""
        if self.task not in (None, task):
            return
        results = file.beside(f"results_{named['date']}.json") if named else None
        member = results.document().get("model_name") if results else None
        member = member or (file.path.absolute().parent.name if named else file.stem)
        filters = sorted({record.get("filter", "none") for record in file.records()})
        chosen = "none" if filters == ["none"] else pick(file, "filter", self.filter, filters)
        samples = [
            self._sample(record, file) for record in file.records() if record.get("filter", "none") == chosen
        ]
        answers = _picked(samples, file) if samples[0].choices else map(_written, samples)
        for sample, (answer, truth) in zip(samples, answers, strict=True):
            file.place = sample.place
            example = f"{task}/{sample.doc_id}".removeprefix("/")
            yield plugin.Entry(member, example, answer, truth, sample.question, sample.correct)

    def _sample(self, record: dict[str, Any], file: plugin.LogFile) -> _Sample:
        responses = record["filtered_resps"]
        is_choice = len(responses) > 1
        if not is_choice and _is_likelihood(responses[0], record):
            raise file.mistake("the task measures the likelihood of a given text, so there is no answer")
        offered = dict.fromkeys(
            [*(name for name in _USUAL_METRICS if name in record), *record.get("metrics", ())]
        )
        metric = pick(file, "metric", self.metric, list(offered))
        if record[metric] not in (0, 1):
            raise file.mistake(f"the metric {metric!r} is not 0 or 1, so it does not say what is right")
        question = record["doc"] if "doc" in record else record.get("doc_hash")
        common = (file.place, str(record["doc_id"]), question, str(record["target"]), bool(record[metric]))
        if not is_choice:
            return _Sample(*common, text=responses[0])
        if metric not in ("acc", "acc_norm"):
            raise file.mistake(f"choices can be read under the metric 'acc' or 'acc_norm', not {metric!r}")
        # Mutual information asks for every choice a second time, without the question.
        count = len(responses) // (2 if "acc_mutual_info" in record else 1)
        requests = _requests(record)[:count]
        choices = tuple(request[1].removeprefix(" ") for request in requests)
        scores = tuple(
            float(response[0]) / (max(len(choice), 1) if metric == "acc_norm" else 1)
            for response, choice in zip(responses[:count], choices, strict=True)
        )
        return _Sample(*common, choices=choices, scores=scores)


def _requests(record: dict[str, Any]) -> list[list[Any]]:
    requests = record["arguments"]
    return (
        [list(request.values()) for request in requests.values()] if isinstance(requests, dict) else requests
    )


def _is_likelihood(response: Any, record: dict[str, Any]) -> bool:
    """A request to generate has its settings after the prompt."""
    return "word_perplexity" in record or (
        isinstance(response, list) and not isinstance(_requests(record)[0][-1], dict)
    )


def _written(sample: _Sample) -> tuple[votesack.Answer, str]:
    text = sample.text[0] if isinstance(sample.text, list) and sample.text else sample.text
    # GSM8K's target is a worked solution, which ends in its result.
    truth = sample.target.rpartition("\n#### ")[2]
    if truth.startswith(("['", '["')) and len(truth) < _LONGEST_LIST and truth != text:
        # Several accepted answers, as Python prints a list. Only literals are parsed; nothing is run.
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            truth = str(ast.literal_eval(truth)[0])
    return votesack.Answer(None if text == "[invalid]" else text), truth


def _picked(samples: list[_Sample], file: plugin.LogFile) -> Iterator[tuple[votesack.Answer, str]]:
    """Labels are the choices' texts if all questions share them, and otherwise letters."""
    shared = samples[0].choices
    by_text = len(set(map(str.strip, shared))) == len(shared) and all(
        sample.choices == shared for sample in samples
    )
    for sample, gold in zip(samples, _golds(samples, file), strict=True):
        labels = shared if by_text else [_letter(place) for place in range(len(sample.choices))]
        best = sample.scores[sample.chosen]
        weights = [math.exp(score - best) for score in sample.scores]
        total = sum(weights)
        chances = {label: weight / total for label, weight in zip(labels, weights, strict=True)}
        answer = votesack.Answer(labels[sample.chosen], probabilities=chances if total >= 1 else None)
        yield answer, labels[gold]


def _letter(place: int) -> str:
    return ascii_uppercase[place] if place < len(ascii_uppercase) else str(place + 1)


def _by_index(sample: _Sample) -> int:
    return int(sample.target)


def _by_text(sample: _Sample) -> int:
    return [choice.strip() for choice in sample.choices].index(sample.target.strip())


def _by_letter(sample: _Sample) -> int:
    return list(ascii_uppercase).index(sample.target.strip(" ()"))


def _by_verdict(sample: _Sample) -> int:
    """Where two contexts share one ending, as in Winogrande, the target is only that ending."""
    first, second = sample.choices
    return int(sample.chosen == sample.correct) if first == second else -1


def _golds(samples: list[_Sample], file: plugin.LogFile) -> list[int]:
    """The target `2` may be an index or a choice's text. The right reading gives every verdict."""
    readings: list[Callable[[_Sample], int]] = [_by_index, _by_text, _by_letter, _by_verdict]
    furthest = 0
    for reading in readings:
        golds = []
        with suppress(ValueError):
            for sample in samples:
                gold = reading(sample)
                if not 0 <= gold < len(sample.choices) or (gold == sample.chosen) != sample.correct:
                    break
                golds.append(gold)
        if len(golds) == len(samples):
            return golds
        furthest = max(furthest, len(golds))
    file.place = samples[furthest].place
    raise file.mistake(
        f"the target {samples[furthest].target[:80]!r} is no index, letter or text of one choice that agrees "
        "with the logged score"
    )
