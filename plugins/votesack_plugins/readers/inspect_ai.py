"""The logs of Inspect: `.eval` archives, and `.json`."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from string import digits
from typing import Any, Literal, NamedTuple, TypeAlias

import votesack
from votesack import plugin
from votesack_plugins.chat import (
    SUMMED_LOG_PROBABILITIES,
    category_of,
    log_probability,
    prompt_of,
    text_of,
    tokens_of,
    with_tool_calls,
)
from votesack_plugins.readers.options import ColumnarReader, as_variant, names_in, pick

# MERGED What Inspect's scorers made of each reply.

# As Inspect's `value_to_float` has them.
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_UNNAMED = "score"
# For these, the options tell how an answer is taken.
_BUILT_IN = ("answer", "choice", "exact", "f1", "includes", "match", "pattern", _UNNAMED)


class ScoreReader:
    """Reads one scorer's scores throughout a log."""

    def __init__(self, wanted: str | None, metric: str | None, file: plugin.LogFile) -> None:
        self._wanted, self._metric, self._file = wanted, metric, file
        self.name = ""
        """Empty until a sample with scores has been seen."""

    def answer_and_score(self, sample: dict[str, Any]) -> tuple[Any, float | None]:
        # The first format of logs had one score, without a name.
        scores = sample.get("scores") or ({_UNNAMED: sample["score"]} if sample.get("score") else {})
        if scores and not self.name:
            self.name = pick(self._file, "scorer", self._wanted, list(scores))
        if not (score := scores.get(self.name)):
            return None, None
        value = score.get("value")
        if isinstance(value, dict):
            self._metric = pick(self._file, "metric", self._metric, list(value))
            value = value[self._metric]
        elif self._metric and (number := self._number(value)) is not None:
            raise self._file.mistake(f"there is no metric {self._metric!r}; the score is just {number:g}")
        return score.get("answer"), self._number(value)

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


def extracts_by_target(
    scorer: str, header: dict[str, Any], judged: Iterable[tuple[Any, str | None, float | None]]
) -> bool:
    """Whether the scorer looks for the target in the reply, and logs what it found as the answer.

    Right answers then agree and wrong ones never do, which no vote could bring about at serving. `judged` has
    each answer, reply and score.
    """
    if any(map(_searches, _options_of(scorer, header))):
        return True
    if {scorer, scorer.rstrip(digits)} & set(_BUILT_IN):
        return False
    # A scorer of the user's own shows it by taking answers from right replies only.
    is_taken: dict[bool, set[bool]] = {True: set(), False: set()}
    for answer, reply, score in judged:
        if reply and score is not None:
            is_taken[score > 0].add(
                str(answer or "").strip().casefold() not in ("", reply.strip().casefold())
            )
    return True in is_taken[True] and is_taken[False] == {False}


def _options_of(scorer: str, header: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Versions differ in where they keep them. A scorer that is used twice gets a number after its name."""
    results = header.get("results") or {}
    for own in [
        *(header["eval"].get("scorers") or ()),
        *(results.get("scores") or ()),
        results.get("scorer"),
    ]:
        if own and (scorer == _UNNAMED or own["name"].rpartition("/")[2] in (scorer, scorer.rstrip(digits))):
            yield own.get("options") or own.get("params") or {}


def _searches(options: dict[str, Any]) -> bool:
    """`match` does for a number in any location, and `pattern` among several groups."""
    is_any_number = options.get("numeric") and options.get("location") == "any"
    return bool(is_any_number or options.get("match_all") or _groups_in(options.get("pattern")) > 1)


def _groups_in(pattern: Any) -> int:
    with suppress(re.error, TypeError):
        return re.compile(pattern).groups
    return 0


# MERGED What a member used for one sample. Inspect's own total includes the grader, if that is the same model.

Usage: TypeAlias = tuple[float, float, float, float]
"""The logged cost, and the tokens that were read, written, and read from the cache. NaN is unknown.

Where the solver calls another model too, the tokens read are infinite, since no one price fits them.
"""


def member_usage(sample: dict[str, Any], model: str, file: plugin.LogFile) -> Usage:
    events = sample.get("events") or (sample["transcript"]["events"] if sample.get("transcript") else None)
    calls = [call for call in _solver_calls(events or ()) if call["output"].get("usage")]
    if not calls:
        return _counted(_without_events(sample, model))
    cost, read, written, cached = map(
        sum, zip(*(_counted(call["output"]["usage"]) for call in calls), strict=True)
    )
    others = sorted({call["model"] for call in calls} - {model})
    note = f"{model!r} also calls {', '.join(map(repr, others))}, so it cannot be priced by token."
    if others and note not in file.notes:
        file.notes.append(note)
    return cost, math.inf if others else read, written, cached


def _counted(usage: dict[str, Any]) -> Usage:
    read, written = usage.get("input_tokens") or 0, usage.get("output_tokens") or 0
    cost, cached = usage.get("total_cost"), usage.get("input_tokens_cache_read") or 0
    in_cache, thinking = (
        cached + (usage.get("input_tokens_cache_write") or 0),
        usage.get("reasoning_tokens") or 0,
    )
    if (total := usage.get("total_tokens") or 0) != read + written:
        read, written, _ = tokens_of(
            read, written, cached=in_cache, thinking=thinking, total=total, cache_is_apart=True
        )
    return math.nan if cost is None else cost, read if read or written else math.nan, written, cached


def _solver_calls(events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The model events outside any scorer, which is a span or, in older logs, a pair of steps."""
    scoring_spans, open_steps = set(), 0
    for event in events:
        kind, is_scorer = event.get("event"), event.get("type") in ("scorer", "scorers")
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


def _without_events(sample: dict[str, Any], model: str) -> dict[str, Any]:
    """The model's total, unless it graded itself: then only its last call is known to be its own."""
    totals = sample.get("model_usage") or {}
    graded_itself = len(totals) == 1 and "model_graded" in "".join(sample.get("scores") or ())
    usage: dict[str, Any] | None = None if graded_itself else totals.get(model)
    return usage or (sample.get("output") or {}).get("usage") or {}


_HEADERS = ("header.json", "_journal/start.json")


class _Samples(NamedTuple):
    """As columns."""

    places: Sequence[str]
    ids: Sequence[Any]
    epochs: Sequence[int]
    prompts: Sequence[str]
    categories: Sequence[str]
    questions: Sequence[str]
    truths: Sequence[str | tuple[str, ...]]
    replies: Sequence[str | None]
    answers: Sequence[Any]
    """What the scorer took from each reply."""
    choices: Sequence[list[str] | None]
    """None unless the target is the letter of one."""
    scores: Sequence[float | None]
    confidences: Sequence[float | None]
    costs: Sequence[float | None]
    tokens_read: Sequence[float]
    tokens_written: Sequence[float]
    tokens_cached: Sequence[float]


class Inspect(ColumnarReader):
    """The logs of Inspect. A multiple-choice answer is the choice's text, since choices may be shuffled."""

    kind: Literal["inspect"] = "inspect"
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
        return isinstance(file.document(), dict) and {"eval", "status"} <= file.document().keys()

    def _columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        header, records = _opened(file)
        model, task = header["eval"]["model"], header["eval"]["task"]
        if not file.offers("task", names_in(self.task), [task, task.rpartition("/")[2]]):
            return
        if (status := header.get("status", "started")) != "success":
            file.notes.append(f"{file.where}: the run did not finish; its status is {status!r}.")
        scorer = ScoreReader(self.scorer, self.metric, file)
        rows, system = [], None
        for count, record in enumerate(records, 1):
            file.place = f"sample {record.get('id', count)!r}"
            rows.append(_row(record, model, scorer, file))
            system = _system_message(record["input"]) if count == 1 else system
        file.place = ""
        if not rows:
            raise file.mistake(
                f"the log of {model!r} holds no samples; remove it, or run with samples logged"
            )
        samples = _Samples(*zip(*rows, strict=True))
        entries = _as_served(_entries(header, samples, system), samples, scorer.name, header)
        if self.tasks_are_prompts:
            entries = replace(as_variant(entries, task, samples.ids), questions=None)
        if self.epoch is None:
            yield entries
        elif file.offers("epoch", [str(self.epoch)], set(map(str, samples.epochs))):
            yield entries.take([row for row, epoch in enumerate(samples.epochs) if epoch == self.epoch])


def _opened(file: plugin.LogFile) -> tuple[dict[str, Any], Iterable[dict[str, Any]]]:
    if file.suffix == ".json":
        return file.document(), file.document().get("samples") or ()
    # A run that was cut short has only the second header.
    header = {key: value for part in file.parts(_HEADERS.__contains__) for key, value in part.items()}
    return header, file.parts(lambda name: name.startswith("samples/") and name.endswith(".json"))


def _row(record: dict[str, Any], model: str, scorer: ScoreReader, file: plugin.LogFile) -> tuple[Any, ...]:
    """With an item for each column of `_Samples`."""
    choices, target, output = record.get("choices"), record["target"], record.get("output") or {}
    first = output["choices"][0] if output.get("choices") else {}
    truths = tuple(target) if isinstance(target, list) else target
    answer, score = scorer.answer_and_score(record)
    has_failed = score is None and record.get("error")
    reply = None if has_failed else output.get("completion") or _reply_in(first.get("message") or {})
    if right_choice := choices and _chosen(",".join(target) if isinstance(target, list) else target, choices):
        truths = right_choice
    prompt = prompt_of(record["input"])
    return (
        file.place,
        record["id"],
        record["epoch"],
        prompt,
        category_of(record["metadata"]) if record.get("metadata") else "",
        "\n".join([prompt, *sorted(choices)]) if choices else prompt,
        truths,
        reply,
        answer,
        choices if right_choice else None,
        score,
        log_probability(first) if first else None,
        *member_usage(record, model, file),
    )


def _reply_in(message: dict[str, Any]) -> str:
    """An agent may end on a call of a tool."""
    calls = [
        {key: call.get(key) for key in ("function", "arguments")} for call in message.get("tool_calls") or ()
    ]
    return with_tool_calls(text_of(message), calls)


def _system_message(messages: Any) -> str:
    return (
        "" if isinstance(messages, str) else text_of([own for own in messages if own.get("role") == "system"])
    )


def _chosen(letters: str, choices: list[str]) -> Any:
    return votesack.choice_answer(choices, letters, labels="texts").label


def _labels(samples: _Samples) -> Iterator[Any]:
    """The reply, unless the scorer takes answers from replies: then the answer, or None if it found none."""
    takes_answers = any(answer is not None for answer in samples.answers)
    columns = (samples.answers, samples.replies, samples.scores, samples.choices)
    for answer, reply, score, choices in zip(*columns, strict=True):
        label = reply if answer is None and (score is None or not takes_answers) else answer
        yield (_chosen(label, choices) or label) if choices and isinstance(label, str) else label


def _entries(header: dict[str, Any], samples: _Samples, system: str | None) -> plugin.Entries:
    task = header["eval"]["task"]
    tokens = [samples.tokens_read, samples.tokens_written, samples.tokens_cached]
    return plugin.Entries(
        header["eval"]["model"],
        [f"{task}/{own}" for own in samples.ids],
        tuple(_labels(samples)),
        samples.places,
        truths=samples.truths,
        questions=samples.questions,
        scores=samples.scores,
        confidences=samples.confidences,
        costs=samples.costs,
        tokens=None if math.inf in samples.tokens_read else tokens,
        repeats=samples.epochs,
        failed=[reply is None for reply in samples.replies],
        replies=samples.replies,
        inputs={"task": [task] * len(samples.ids), "category": samples.categories, "prompt": samples.prompts},
        setup=plugin.Setup({**_settings(header), "system": system}, confidence=SUMMED_LOG_PROBABILITIES),
    )


def _as_served(
    entries: plugin.Entries, samples: _Samples, scorer: str, header: dict[str, Any]
) -> plugin.Entries:
    """Says how a label comes from a reply. One that was found with the target in hand is not used."""
    if entries.labels == samples.replies:
        return entries
    if extracts_by_target(scorer, header, zip(samples.answers, samples.replies, samples.scores, strict=True)):
        return replace(entries, labels=samples.replies)
    if any(samples.choices):
        returns = 'its choice\'s text: votesack.choice_answer(choices, letter, labels="texts").label'
    else:
        returns = f"the answer that Inspect's scorer {scorer!r} takes from its reply, or None"
    return replace(entries, setup=replace(entries.setup, returns=returns))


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
