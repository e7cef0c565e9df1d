"""The logs of Inspect: `.eval` archives, and `.json`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from string import digits
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

import votesack
from votesack import plugin
from votesack_plugins import chat

# A run that was cut short has only the second.
_HEADERS = ("header.json", "_journal/start.json")
_SAMPLE_START = r'\{\s*"id":[^,]{1,200},\s*"epoch":'
# As Inspect's `value_to_float` has them.
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_UNNAMED = "score"
# For these scorers, the options tell how an answer is taken.
_BUILT_IN = ("answer", "choice", "exact", "f1", "includes", "match", "pattern", _UNNAMED)
_TELLING_EVENTS = ("span_begin", "model", "step", "tool", "subtask")
# Enough to spread the work for each column, and few enough to stay in the processor's cache.
_PARTS_AT_ONCE = 32

_Samples: TypeAlias = list[dict[str, Any]]


class Inspect(plugin.Reader):
    """The logs of Inspect. A multiple-choice answer is the choice's text, since choices may be shuffled."""

    kind: Literal["inspect"] = "inspect"
    survives_fork: ClassVar[bool] = True
    scorer: str | None = None
    """What scores an answer. The default is the task's first."""
    epoch: int | None = None
    """Read only this epoch. By default, each sample's first that did not fail is taken."""
    task: str | None = None
    """Read only this task; or several, with commas."""
    metric: str | None = None
    """For a scorer that gives several values. The default is its first."""
    tasks_are_prompts: bool = False
    """The tasks ask the same questions in different ways, so each makes a member of its own."""

    def claims(self, file: plugin.LogFile) -> bool:
        if file.suffix != ".json":
            return file.suffix == ".eval"
        return _is_log(next(file.sections("samples", _SAMPLE_START))) or _is_log(file.document())

    def read(self, file: plugin.LogFile) -> Iterable[plugin.Entry]:
        return super().read(file)

    def read_columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        header, batches = _header_and_samples(file)
        model, task = header["eval"]["model"], header["eval"]["task"]
        if not file.offers("task", self.task, [task, task.rpartition("/")[2]]):
            return
        if (status := header.get("status", "started")) != "success":
            file.notes.append(f"{file.where}: the run did not finish; its status is {status!r}.")
        scorer = _ScoreReader(self.scorer, self.metric, file)
        columns: dict[str, Any] = defaultdict(list)
        system = None
        for samples in filter(None, batches):
            for name, cells in _columns_or_fault(
                samples, len(columns["places"]), model, scorer, file
            ).items():
                columns[name] += cells
            if system is None:
                messages = [] if isinstance(samples[0]["input"], str) else samples[0]["input"]
                system = chat.text_of([turn for turn in messages if turn.get("role") == "system"])
        file.place = ""
        if not columns:
            raise file.mistake(
                f"the log of {model!r} holds no samples; remove it, or run with samples logged"
            )

        settings = _settings(header) | {"system": system}
        labels, returns = _labels(columns, scorer.name, header)
        bills, *tokens, seconds = np.concatenate(columns.pop("usage")).T
        inputs = {name: columns.pop(name) for name in ("category", "prompt")}
        if self.tasks_are_prompts:
            settings = {"task": task, **settings}
            del columns["questions"]
        else:
            columns["examples"] = [f"{task}/{example}" for example in columns["examples"]]
            inputs["task"] = [task] * len(labels)
        entries = plugin.Entries(
            model,
            labels=labels,
            costs=bills,
            tokens=None if math.inf in tokens[0] else tokens,
            seconds=seconds,
            inputs=inputs,
            setup=plugin.Setup(settings, returns=returns, confidence=chat.SUMMED_LOG_PROBABILITIES),
            **columns,
        )
        if self.epoch is None:
            yield entries
        elif file.offers("epoch", str(self.epoch), set(map(str, columns["repeats"]))):
            yield entries.take([row for row, epoch in enumerate(columns["repeats"]) if epoch == self.epoch])


class _ScoreReader:
    """Reads one scorer's scores throughout a log."""

    def __init__(self, wanted: str | None, metric: str | None, file: plugin.LogFile) -> None:
        self._wanted, self._metric, self._file = wanted, metric, file
        self.name = ""
        """Empty until a sample with scores has been seen."""

    def answers_and_scores(self, samples: _Samples) -> tuple[list[Any], list[float | None]]:
        # The first format of logs had one score, without a name.
        by_scorer = [
            own.get("scores") or ({_UNNAMED: own["score"]} if own.get("score") else {}) for own in samples
        ]
        if not self.name and (first := next(filter(None, by_scorer), None)):
            self.name = self._file.pick("scorer", self._wanted, list(first))
        scores = [own.get(self.name) or {} for own in by_scorer]
        values = [score.get("value") for score in scores]
        # Grades repeat, so each is read once. That comes last, since another value may name a metric.
        numbers = [None if type(value) is str else self._score(value) for value in values]
        grades = {value: self._score(value) for value in {value for value in values if type(value) is str}}
        numbers = [
            grades[own] if type(own) is str else number for own, number in zip(values, numbers, strict=True)
        ]
        return [score.get("answer") for score in scores], numbers

    def _score(self, value: Any) -> float | None:
        if isinstance(value, dict):
            self._metric = self._file.pick("metric", self._metric, list(value))
            return self._number(value[self._metric])
        if (number := self._number(value)) is not None and self._metric:
            raise self._file.mistake(f"there is no metric {self._metric!r}; the score is just {number:g}")
        return number

    def _number(self, value: Any) -> float | None:
        if value is None:
            return None
        if (grade := _GRADES.get(str(value).lower())) is not None:
            return grade
        with suppress(TypeError, ValueError):
            return None if math.isnan(number := float(value)) else number
        raise self._file.mistake(
            f"the score {value!r:.80} is no number or grade; pick another `reader.scorer`"
        )


def _is_log(document: Any) -> bool:
    return isinstance(document, dict) and {"eval", "status"} <= document.keys()


def _header_and_samples(file: plugin.LogFile) -> tuple[dict[str, Any], Iterable[_Samples]]:
    """The samples come in batches. Fields that follow them in a JSON log join the header as they are read."""
    if file.suffix == ".eval":
        header = {key: value for part in file.parts(_HEADERS.__contains__) for key, value in part.items()}
        parts = file.parts(lambda name: name.startswith("samples/") and name.endswith(".json"))
        return header, iter(lambda: list(islice(parts, _PARTS_AT_ONCE)), [])
    sections = file.sections("samples", _SAMPLE_START)
    if not _is_log(header := next(sections)):
        return file.document(), [file.document().get("samples")]

    def batches() -> Iterator[_Samples]:
        yield header.get("samples")
        for section in sections:
            header.update(section)
            yield section["samples"]

    return header, batches()


def _settings(header: dict[str, Any]) -> dict[str, Any]:
    run, plan = header["eval"], header.get("plan") or {}
    parts = (
        run.get("model_args"),
        run.get("model_generate_config"),
        plan.get("config"),
        run.get("task_args"),
    )
    return {
        **{key: value for part in parts for key, value in (part or {}).items() if value is not None},
        **{key: value for key, value in (run.get("config") or {}).items() if key.endswith("_limit")},
        "solver": [[step.get("solver"), step.get("params")] for step in plan.get("steps") or ()],
        "base_url": run.get("model_base_url"),
    }


def _columns_or_fault(
    samples: _Samples, before: int, model: str, scorer: _ScoreReader, file: plugin.LogFile
) -> dict[str, list[Any]]:
    """A batch with a fault is read again sample by sample, so that the message can name the sample."""
    numbered = enumerate(samples, before + 1)
    places = [f"sample {own.get('id', count) if type(own) is dict else count!r}" for count, own in numbered]
    try:
        return {"places": places, **_columns(samples, model, scorer, file)}
    except Exception:
        for file.place, sample in zip(places, samples, strict=True):
            _columns([sample], model, scorer, file)
        raise


def _columns(
    samples: _Samples, model: str, scorer: _ScoreReader, file: plugin.LogFile
) -> dict[str, list[Any]]:
    """The little that is needed of the samples. Most of the columns are those of `Entries`."""
    truths = [sample["target"] for sample in samples]
    answers, scores = scorer.answers_and_scores(samples)
    prompts = [chat.prompt_of(sample["input"]) for sample in samples]
    failed = [score is None and bool(own.get("error")) for own, score in zip(samples, scores, strict=True)]
    outputs = [sample.get("output") or {} for sample in samples]
    firsts: list[Any] = [output["choices"][0] if output.get("choices") else {} for output in outputs]
    replies = [
        None if has_failed else output.get("completion") or _reply_in(first.get("message") or {})
        for output, first, has_failed in zip(outputs, firsts, failed, strict=True)
    ]
    questions = prompts.copy()
    offered = [None] * len(samples)
    for row, sample in enumerate(samples):
        if isinstance(target := truths[row], list):
            truths[row] = tuple(target)
        if choices := sample.get("choices"):
            questions[row] = "\n".join([prompts[row], *sorted(choices)])
            if right := _chosen(",".join(target) if isinstance(target, list) else target, choices):
                truths[row] = right
                offered[row] = choices
    usages = [_usage(sample, model, file) for sample in samples]
    return {
        "examples": [sample["id"] for sample in samples],
        "repeats": [sample["epoch"] for sample in samples],
        "prompt": prompts,
        "category": [chat.category_of(own["metadata"]) if own.get("metadata") else "" for own in samples],
        "questions": questions,
        "truths": truths,
        "choices": offered,
        "failed": failed,
        "replies": replies,
        "answers": answers,
        "scores": scores,
        "confidences": [chat.log_probability(first) if first else None for first in firsts],
        "usage": [np.fromiter(chain.from_iterable(usages), float).reshape(len(samples), -1)],
    }


def _reply_in(message: dict[str, Any]) -> str:
    """A message's text with its calls of tools, since an agent may end on one."""
    calls = [
        {key: call.get(key) for key in ("function", "arguments")} for call in message.get("tool_calls") or ()
    ]
    return chat.with_tool_calls(chat.text_of(message), calls)


def _chosen(letters: str, choices: list[str]) -> Any:
    return votesack.choice_answer(choices, letters, labels="texts").label


def _labels(columns: dict[str, Any], scorer: str, header: dict[str, Any]) -> tuple[list[Any], str]:
    """Each sample's label, and how a member gets one from its reply: empty where the reply is the label.

    A scorer that takes `answers` from replies gives the labels, with None where it found nothing.
    """
    answers, choices = columns.pop("answers"), columns.pop("choices")
    replies, scores = columns["replies"], columns["scores"]
    takes_answers = any(answer is not None for answer in answers)
    labels = []
    for answer, reply, score, offered in zip(answers, replies, scores, choices, strict=True):
        label = reply if answer is None and (score is None or not takes_answers) else answer
        labels.append((_chosen(label, offered) or label) if offered and isinstance(label, str) else label)
    if labels == replies or _searches_for_target(scorer, header, zip(answers, replies, scores, strict=True)):
        return replies, ""
    if any(choices):
        return labels, 'its choice\'s text: votesack.choice_answer(choices, letter, labels="texts").label'
    return labels, f"the answer that Inspect's scorer {scorer!r} takes from its reply, or None"


def _searches_for_target(scorer: str, header: dict[str, Any], judged: Iterable[tuple[Any, ...]]) -> bool:
    """Whether the scorer looks for the target in the reply, and logs what it found as the answer.

    That is label leakage: right answers then agree and wrong ones never do, which no vote could bring about
    at serving. `judged` has each answer, reply and score.
    """
    # A scorer that is used twice gets a number after its name. Versions differ in where they describe it.
    names = {scorer, scorer.rstrip(digits)}
    results = header.get("results") or {}
    described = [
        *(header["eval"].get("scorers") or ()),
        *(results.get("scores") or ()),
        results.get("scorer"),
    ]
    for description in filter(None, described):
        is_ours = scorer == _UNNAMED or description["name"].rpartition("/")[2] in names
        if is_ours and _options_search(description.get("options") or description.get("params") or {}):
            return True
    if not names.isdisjoint(_BUILT_IN):
        return False
    # A scorer of the user's own shows it by taking answers from right replies only.
    is_taken: dict[bool, set[bool]] = {True: set(), False: set()}
    for answer, reply, score in judged:
        if reply and score is not None:
            is_taken[score > 0].add(
                str(answer or "").strip().casefold() not in ("", reply.strip().casefold())
            )
    return True in is_taken[True] and is_taken[False] == {False}


def _options_search(options: dict[str, Any]) -> bool:
    """Whether a scorer searches for the target: `match` at any location, or `pattern` among its groups."""
    if options.get("match_all") or (options.get("numeric") and options.get("location") == "any"):
        return True
    with suppress(re.error, TypeError):
        return re.compile(options.get("pattern", "")).groups > 1
    return False


def _usage(sample: dict[str, Any], model: str, file: plugin.LogFile) -> tuple[float, ...]:
    """The bill, the three counts of `Tokens` and the seconds of a member's calls. NaN is unknown.

    Inspect's own total includes the grader, if that is the same model. Where the solver calls another model
    too, the tokens read are infinite, since no one price fits them.
    """
    events = sample.get("events") or (sample["transcript"]["events"] if sample.get("transcript") else None)
    if not (calls := events and [call for call in _solver_calls(events) if call["output"].get("usage")]):
        # Of a model that graded itself, only the last call is known to be the member's.
        totals, output = sample.get("model_usage") or {}, sample.get("output") or {}
        graded_itself = "model_graded" in "".join(sample.get("scores") or ()) and len(totals) == 1
        return _counted((not graded_itself and totals.get(model)) or output.get("usage") or {}, output)
    counts = (_counted(call["output"]["usage"], call["output"]) for call in calls)
    bill, read, *rest = map(sum, zip(*counts, strict=True))
    if others := ", ".join(map(repr, sorted({call["model"] for call in calls} - {model}))):
        file.notes.append(f"{model!r} also calls {others}, so it cannot be priced by token.")
    return bill, math.inf if others else read, *rest


def _counted(usage: dict[str, Any], output: dict[str, Any]) -> tuple[float, ...]:
    """The figures of `_usage` for one call."""
    read, written = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    cached = usage.get("input_tokens_cache_read") or 0
    if (total := usage.get("total_tokens") or 0) != read + written:
        in_cache = cached + (usage.get("input_tokens_cache_write") or 0)
        thinking = usage.get("reasoning_tokens") or 0
        read, written, _ = chat.tokens_of(
            read, written, cached=in_cache, thinking=thinking, total=total, cache_is_apart=True
        )
    bill = math.nan if usage.get("total_cost") is None else usage["total_cost"]
    return bill, read if read or written else math.nan, written, cached, output.get("time") or math.nan


def _solver_calls(events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The model events outside any scorer, which is a span or, in older logs, a pair of steps."""
    scoring_spans = set()
    open_steps = 0
    for event in events:
        if (kind := event.get("event")) not in _TELLING_EVENTS:
            continue
        is_scorer = event.get("type") in ("scorer", "scorers")
        if kind == "span_begin" and (is_scorer or event.get("parent_id") in scoring_spans):
            scoring_spans.add(event["id"])
        elif kind == "step" and is_scorer:
            open_steps += 1 if event["action"] == "begin" else -1
        elif open_steps or event.get("span_id") in scoring_spans or event.get("role") == "grader":
            continue
        elif kind == "model":
            yield event
        elif kind in ("tool", "subtask"):
            yield from _solver_calls(event.get("events") or ())
