"""The logs of Inspect: `.eval` archives, and `.json`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from string import digits
from typing import Any, Literal

import votesack
from votesack import plugin
from votesack_plugins import chat

# A run that was cut short has only the second.
_HEADERS = ("header.json", "_journal/start.json")
# As Inspect's `value_to_float` has them.
_GRADES = {"c": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_UNNAMED = "score"
# For these scorers, the options tell how an answer is taken.
_BUILT_IN = ("answer", "choice", "exact", "f1", "includes", "match", "pattern", _UNNAMED)


class Inspect(plugin.Reader):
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

    def read(self, file: plugin.LogFile) -> Iterable[plugin.Entry]:
        return super().read(file)

    def read_columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        header, samples = _header_and_samples(file)
        model, task = header["eval"]["model"], header["eval"]["task"]
        if not file.offers("task", self.task, [task, task.rpartition("/")[2]]):
            return
        if (status := header.get("status", "started")) != "success":
            file.notes.append(f"{file.where}: the run did not finish; its status is {status!r}.")
        scorer = _ScoreReader(self.scorer, self.metric, file)
        settings = _settings(header)
        columns: dict[str, Any] = defaultdict(list)
        for count, sample in enumerate(samples, 1):
            file.place = f"sample {sample.get('id', count)!r}"
            _add_sample(columns, sample, model, scorer, file)
            if count == 1:
                messages = [] if isinstance(sample["input"], str) else sample["input"]
                settings["system"] = chat.text_of([turn for turn in messages if turn.get("role") == "system"])
        file.place = ""
        if not columns:
            raise file.mistake(
                f"the log of {model!r} holds no samples; remove it, or run with samples logged"
            )

        labels, returns = _labels(columns, scorer.name, header)
        bills, *tokens, seconds = zip(*columns.pop("usage"), strict=True)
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

    def answer_and_score(self, sample: dict[str, Any]) -> tuple[Any, float | None]:
        # The first format of logs had one score, without a name.
        scores = sample.get("scores") or ({_UNNAMED: sample["score"]} if sample.get("score") else {})
        if scores and not self.name:
            self.name = self._file.pick("scorer", self._wanted, list(scores))
        score = scores.get(self.name) or {}
        value = score.get("value")
        if isinstance(value, dict):
            self._metric = self._file.pick("metric", self._metric, list(value))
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


def _header_and_samples(file: plugin.LogFile) -> tuple[dict[str, Any], Iterable[dict[str, Any]]]:
    if file.suffix == ".json":
        return file.document(), file.document().get("samples") or ()
    header = {key: value for part in file.parts(_HEADERS.__contains__) for key, value in part.items()}
    return header, file.parts(lambda name: name.startswith("samples/") and name.endswith(".json"))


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


def _add_sample(
    columns: dict[str, Any], sample: dict[str, Any], model: str, scorer: _ScoreReader, file: plugin.LogFile
) -> None:
    """Keeps the little that is needed of a sample. Most of the columns are those of `Entries`."""
    choices, target, output = sample.get("choices"), sample["target"], sample.get("output") or {}
    first = output["choices"][0] if output.get("choices") else {}
    answer, score = scorer.answer_and_score(sample)
    has_failed = score is None and bool(sample.get("error"))
    right_choice = choices and _chosen(",".join(target) if isinstance(target, list) else target, choices)
    prompt = chat.prompt_of(sample["input"])
    reply = None if has_failed else output.get("completion") or _reply_in(first.get("message") or {})
    columns["places"].append(file.place)
    columns["examples"].append(sample["id"])
    columns["repeats"].append(sample["epoch"])
    columns["prompt"].append(prompt)
    columns["category"].append(chat.category_of(sample["metadata"]) if sample.get("metadata") else "")
    columns["questions"].append("\n".join([prompt, *sorted(choices)]) if choices else prompt)
    columns["truths"].append(right_choice or (tuple(target) if isinstance(target, list) else target))
    columns["choices"].append(choices if right_choice else None)
    columns["failed"].append(has_failed)
    columns["replies"].append(reply)
    columns["answers"].append(answer)
    columns["scores"].append(score)
    columns["confidences"].append(chat.log_probability(first) if first else None)
    columns["usage"].append(_usage(sample, model, file))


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
    calls = [call for call in _solver_calls(events) if call["output"].get("usage")] if events else []
    if not calls:
        # Of a model that graded itself, only the last call is known to be the member's.
        totals, output = sample.get("model_usage") or {}, sample.get("output") or {}
        graded_itself = len(totals) == 1 and "model_graded" in "".join(sample.get("scores") or ())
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
