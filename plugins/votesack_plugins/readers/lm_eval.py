"""The files that lm-evaluation-harness writes with `--log_samples`, from version 0.4.0 on."""

import ast
import json
import marshal
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from votesack import plugin
from votesack_plugins.chat import category_of, prompt_of
from votesack_plugins.readers.options import ColumnarReader, as_variant, names_in, pick_for_task

# MERGED One record of a file of samples, in the same form whichever version wrote it.

_LONGEST_LIST = 100_000


class Samples(NamedTuple):
    """A file's records under one filter, as columns."""

    places: Sequence[str]
    doc_ids: Sequence[Any]
    questions: Sequence[Any]
    targets: Sequence[str]
    scores: Sequence[float | None]
    prompts: Sequence[str]
    categories: Sequence[str]
    outputs: Sequence[Any]
    """What the filter left of each reply; or for multiple choice, the log likelihoods."""
    texts: Sequence[Any]
    """Each whole reply; or the choices."""


def first_request(record: dict[str, Any]) -> list[Any]:
    """A prompt, and then the text whose likelihood is measured or the settings to generate with."""
    requests = record.get("arguments", [["", {}]])
    if isinstance(requests, dict):
        return [requests["gen_args_0"]["arg_0"], requests["gen_args_0"].get("arg_1")]
    return list(requests[0])


def has_choices(record: dict[str, Any], file: plugin.LogFile) -> bool:
    """Otherwise, the task generates text."""
    responses = record["filtered_resps"]
    is_likelihood = isinstance(responses[0], list) and not isinstance(first_request(record)[1], dict)
    if "word_perplexity" in record or (is_likelihood and len(responses) == 1):
        raise file.mistake(
            "the task measures the likelihood of a given text, so there is no answer; `reader.task` picks "
            "other tasks"
        )
    return is_likelihood


def row_of(record: dict[str, Any], place: str, metric: str, is_choice: bool) -> tuple[Any, ...]:
    """With an item for each column of `Samples`."""
    doc, score = record.get("doc"), record.get(metric)
    if isinstance(doc, dict):
        question, category = _checksum(doc), category_of(doc)
    else:
        question, category = doc or record.get("doc_hash", ""), ""
    output, text = _likelihoods_and_choices(record, metric) if is_choice else _answer_and_reply(record)
    return (
        place,
        record["doc_id"],
        question,
        str(record["target"]),
        None if score is None else float(score),
        prompt_of(first_request(record)[0]),
        category,
        output,
        text,
    )


def _checksum(doc: dict[str, Any]) -> int:
    """Whatever the order of its keys. Unless it holds further objects, marshal is far quicker than JSON."""
    content = marshal.dumps(sorted(doc.items()), 2)
    # Marshal, too, opens an object with a brace.
    return zlib.crc32(json.dumps(doc, sort_keys=True).encode() if b"{" in content else content)


def _answer_and_reply(record: dict[str, Any]) -> tuple[Any, Any]:
    """Where a request was repeated, the score is of no one reply, but of what the filter made of them all."""
    answer = record["filtered_resps"][0]
    while isinstance(answer, list):
        answer = answer[0] if answer else None
    return answer, replies[0] if len(replies := replies_in(record)) == 1 else answer


def replies_in(record: dict[str, Any]) -> list[Any]:
    return record["resps"][0] if "resps" in record else []


def _likelihoods_and_choices(record: dict[str, Any], metric: str) -> tuple[list[float], list[str]]:
    requests = record["arguments"]
    if isinstance(requests, dict):
        choices = [requests[key]["arg_1"] for key in _request_keys(len(requests))]
    else:
        choices = [request[1] for request in requests]
    likelihoods = [float(response[0]) for response in record["filtered_resps"]]
    if "acc_mutual_info" not in record:
        return likelihoods, choices
    # Mutual information asks for every choice a second time, without the question.
    count = len(choices) // 2
    return likelihoods if metric == "acc_mutual_info" else likelihoods[:count], choices[:count]


@cache
def _request_keys(count: int) -> list[str]:
    """A file whose keys were sorted has the tenth before the second."""
    return [f"gen_args_{place}" for place in range(count)]


def listed_in(target: str) -> list[str]:
    """The items of a target that is a list as Python prints it. Only literals are parsed; nothing is run."""
    if len(target) < _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [str(item) for item in ast.literal_eval(target)]
    return []


# MERGED The answers and truths of a task that measures the likelihood of each choice.

_OTHER_WEIGHINGS = ("acc_norm", "acc_bytes", "acc_mutual_info")
_NOWHERE = -1


def with_choices(
    entries: plugin.Entries, samples: Samples, metric: str, config: dict[str, Any]
) -> plugin.Entries:
    """Labels are the choices' texts if all questions share them, and otherwise letters."""
    delimiter = config.get("target_delimiter", " ")
    choices = [[text.removeprefix(delimiter) for text in own] for own in samples.texts]
    shared = [text.strip() for text in choices[0]]
    by_text = all(shared) and len(set(shared)) == len(shared) and choices.count(choices[0]) == len(choices)
    names = shared if by_text else plugin.choice_letters(max(map(len, choices)))
    weighing = metric if metric in _OTHER_WEIGHINGS else "acc"
    chosen, chances = _weighed(samples.outputs, choices, weighing)
    labels = [names[place] for place in chosen]
    options = ', labels="texts"' * by_text + f', metric="{weighing}"' * (weighing != "acc")
    return replace(
        entries,
        labels=labels,
        probabilities=dict(zip(names, chances.T, strict=True)),
        truths=_likeliest_first(list(_readings(samples, choices, chosen, names)), labels, samples.scores),
        setup=replace(entries.setup, returns=f"votesack.choice_answer(choices, log_likelihoods{options})"),
    )


def _weighed(
    log_likelihoods: Sequence[list[float]], choices: list[list[str]], metric: str
) -> tuple[list[int], plugin.Floats]:
    """The place chosen in each sample, and samples × places of probabilities."""
    by_count = defaultdict(list)
    for row, own in enumerate(choices):
        by_count[len(own)].append(row)
    chosen, chances = np.zeros(len(choices), dtype=int), np.full((len(choices), max(by_count)), np.nan)
    for count, rows in by_count.items():
        chosen[rows], chances[rows, :count] = plugin.weigh_choices(
            [choices[row] for row in rows], np.array([log_likelihoods[row] for row in rows]), metric
        )
    return chosen.tolist(), chances


def _readings(
    samples: Samples, choices: list[list[str]], chosen: list[int], names: list[str]
) -> Iterator[tuple[str, ...]]:
    """The labels that each target may stand for: as an index, a text and a letter; or a list's items."""

    def named(places: list[int], count: int) -> tuple[str, ...]:
        return tuple(names[place] if 0 <= place < count else "" for place in places)

    @cache
    def readings(target: str, as_text: int, count: int) -> tuple[str, ...]:
        as_letter = _place(target.strip("()"), plugin.choice_letters(26))
        return named([int(target) if target.isdecimal() else _NOWHERE, as_text, as_letter], count)

    for target, own, pick, score in zip(samples.targets, choices, chosen, samples.scores, strict=True):
        as_text = _place(target.strip(), [*map(str.strip, own)])
        if own.count(own[0]) == len(own) > 1:
            # Contexts share one ending, as in Winogrande, and the target is only that ending.
            yield (names[pick == score],) if len(own) == 2 and score in (0, 1) else ()
        elif as_text == _NOWHERE and target.startswith("["):
            items = listed_in(target)
            yield named([int(item) if item.isdecimal() else _place(item, own) for item in items], len(own))
        else:
            yield readings(target.strip(), as_text, len(own))


def _likeliest_first(
    readings: list[tuple[str, ...]], labels: list[str], scores: Sequence[float | None]
) -> list[tuple[str, ...]]:
    """Whether the target `2` is an index or a text shows in which reading gives more of the verdicts."""
    agreed = Counter[int]()
    for (forms, label, score), count in Counter(zip(readings, labels, scores, strict=True)).items():
        agreed.update({place: count for place, form in enumerate(forms) if (form == label) == score})
    ordered = {
        forms: tuple(forms[place] for place in sorted(range(len(forms)), key=lambda place: -agreed[place]))
        for forms in set(readings)
    }
    return [ordered[forms] for forms in readings]


def _place(text: str, among: list[str]) -> int:
    return among.index(text) if text in among else _NOWHERE


# MERGED Which model and task a file of samples is of, and how it was run: from its name, and the results beside it.
#
# Up to version 0.4.2 the files are `MODEL_ARGS_TASK.jsonl` and `results.json`, which the next run overwrites.
# Later they are `samples_TASK_DATE.jsonl` and `results_DATE.json`. The results may have another stem.

SAMPLES_NAME = re.compile(r"samples_(?P<task>.+?)(?:_(?P<date>\d{4}-\d\d-\d\dT[\d.:-]+))?")
# In lm-eval's own order.
_NAMING_THE_MODEL = ("peft", "delta", "pretrained", "model", "path", "engine")
_ABOUT_THE_PROMPT = ("num_fewshot", "description", "doc_to_text", "gen_prefix")
_ABOUT_THE_CHAT = ("system_instruction", "chat_template", "fewshot_as_multiturn")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


@dataclass(frozen=True)
class TaskRun:
    model: str
    task: str
    """Empty if the file does not say."""
    model_args: dict[str, Any]
    results: dict[str, Any]
    invocation: str = ""
    """The same for the tasks of one command."""

    @property
    def config(self) -> dict[str, Any]:
        return _part(self.results, "configs", self.task)

    @property
    def groups(self) -> list[str]:
        """Its tags, and the groups around it at any depth."""
        tags = [self.config.get(key) or [] for key in ("tag", "group")]
        found = [self.task, *(name for own in tags for name in ([own] if isinstance(own, str) else own))]
        for name in found:
            members = _part(self.results, "group_subtasks").items()
            found += [group for group, own in members if name in own and group not in found]
        return found[1:]

    def higher_is_better(self, metric: str) -> bool:
        return _part(self.results, "higher_is_better", self.task).get(metric) is not False

    def filter_at(self, turn: int) -> str:
        names = [own["name"] for own in self.config.get("filter_list") or [{"name": "none"}]]
        return names[turn] if turn < len(names) else f"none-{turn + 1}"

    def settings(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record is the file's first."""
        invocation = _part(self.results, "config")
        generation = first_request(record)[1]
        prompting = {key: self.config.get(key) for key in _ABOUT_THE_PROMPT}
        return {
            **self.model_args,
            **_arguments(invocation.get("gen_kwargs")),
            **(generation if isinstance(generation, dict) else {}),
            # A function is logged with its address in memory.
            **{key: _ADDRESS.sub("", str(value)) for key, value in prompting.items() if value is not None},
            **{key: self.results.get(key) for key in _ABOUT_THE_CHAT},
            "backend": invocation.get("model"),
            **{key: value for key, value in invocation.items() if key.endswith("_seed")},
        }


def is_results(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    marks = ("configs", "group_subtasks", "model_name")
    return "lm_eval_version" in document or ("results" in document and any(key in document for key in marks))


def run_of(file: plugin.LogFile) -> TaskRun:
    if not (named := SAMPLES_NAME.fullmatch(file.stem)):
        return _early_run(file)
    ending = f"_{named['date']}.json" if named["date"] else "results.json"
    results = next(_results_beside(file, lambda name: name.endswith(ending)), {})
    model_args = _arguments(_part(results, "config").get("model_args"))
    model = results.get("model_name") or _model_in(model_args) or file.path.absolute().parent.name
    return TaskRun(model, named["task"], model_args, results, f"{file.path.parent}/{named['date']}")


def _early_run(file: plugin.LogFile) -> TaskRun:
    runs = []
    for results in _results_beside(file, lambda name: name.endswith(".json")):
        tasks = [task for task in _part(results, "configs") if file.stem.endswith(f"_{task}")]
        if not (task := max(tasks, key=len, default="")):
            continue
        spelt, invocation = file.stem.removesuffix(f"_{task}"), _part(results, "config")
        command = f"{file.path.parent}/{spelt}"
        if re.sub("[/=]", "__", str(invocation.get("model_args"))) == spelt:
            model_args = _arguments(invocation["model_args"])
            model = _model_in(model_args) or invocation.get("model") or _without_credentials(spelt)
            return TaskRun(model, task, model_args, results, command)
        # These are another model's results, so they tell only about the task.
        pairs = (argument.partition("__") for argument in spelt.split(","))
        model_args = {key: value.replace("__", "/") for key, _, value in pairs}
        about_tasks = {key: results.get(key) for key in ("configs", "group_subtasks")}
        runs.append(
            TaskRun(
                _model_in(model_args) or _without_credentials(spelt), task, model_args, about_tasks, command
            )
        )
    return max(
        runs, key=lambda run: len(run.task), default=TaskRun(_without_credentials(file.stem), "", {}, {})
    )


def _without_credentials(stem: str) -> str:
    return re.sub(r"(?i),?\b\w*(token|key|secret|password)__[^,]*", "", stem) or "model"


def _results_beside(file: plugin.LogFile, fits: Callable[[str], bool]) -> Iterator[dict[str, Any]]:
    for name in sorted(path.name for path in file.path.parent.glob("*.json*")):
        is_candidate = fits(name.removesuffix(".gz")) and not name.startswith((".", "samples_"))
        if is_candidate and (other := file.beside(name)) and is_results(other.document()):
            yield other.document()


def _part(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) or {}
    return document


def _arguments(given: Any) -> dict[str, Any]:
    """From `a=1,b=x`, typed as newer versions log them."""
    if not isinstance(given, str):
        return dict(given or {})
    pairs = (argument.strip().partition("=") for argument in given.split(",") if "=" in argument)
    return {key: {"true": True, "false": False}.get(value.lower(), value) for key, _, value in pairs}


def _model_in(model_args: dict[str, Any]) -> str | None:
    return next((str(model_args[key]) for key in _NAMING_THE_MODEL if model_args.get(key)), None)


# MERGED The answers and truths of a task that generates text.

_NOTHING_FOUND = "[invalid]"


def with_written(
    entries: plugin.Entries, samples: Samples, filter_name: str, repeats: int, config: dict[str, Any]
) -> plugin.Entries:
    choices = config.get("doc_to_choice")
    texts = list(choices.values()) if isinstance(choices, dict) else choices
    by_index = {str(index): str(text) for index, text in enumerate(texts)} if isinstance(texts, list) else {}
    labels = [None if answer == _NOTHING_FOUND else answer for answer in samples.outputs]
    replies = list(samples.texts)
    source = f"its {repeats} replies" if repeats > 1 else "its reply"
    returns = f"what lm-eval's filter {filter_name!r} leaves of {source}, with None for {_NOTHING_FOUND}"
    return replace(
        entries,
        labels=labels,
        replies=None if repeats > 1 else replies,
        truths=[_forms(target, by_index) for target in samples.targets],
        setup=replace(entries.setup, returns="" if labels == replies and repeats <= 1 else returns),
    )


def _forms(target: str, by_index: dict[str, str]) -> str | tuple[str, ...]:
    """A list holds the accepted answers, unless it is the answer. GSM8K's target ends in its result."""
    if target in by_index:
        return by_index[target], target
    if target.startswith("["):
        return *listed_in(target), target
    return target.rpartition("\n#### ")[2]


_USUAL_METRICS = ("acc", "exact_match", "acc_norm")
# Before version 0.4.6, the metrics are whatever else a record holds.
_NO_METRICS = ("doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "bypass")


class LmEval(ColumnarReader):
    """The samples of lm-evaluation-harness, for multiple-choice and generative tasks."""

    kind: Literal["lm-eval"] = "lm-eval"
    task: str | None = None
    """Read only this task, group or tag; or several, with commas."""
    filter: str | None = None
    """Each example is logged once for each filter. The default is the first by name."""
    metric: str | None = None
    """What scores an answer. The default is `acc`, `exact_match` or else the task's first."""
    tasks_are_prompts: bool = False
    """The tasks ask the same questions in different ways, so each makes a member of its own."""

    def claims(self, file: plugin.LogFile) -> bool:
        if _holds_samples(file):
            return {"doc_id", "filtered_resps"} <= next(file.records(), {}).keys()
        return file.suffix == ".json" and is_results(file.document())

    def _columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        if not _holds_samples(file):
            if not any(
                path for pattern in ("samples_*", "*.jsonl*") for path in file.path.parent.glob(pattern)
            ):
                file.notes.append(f"{file.where} holds only totals; run lm-eval with --log_samples.")
            return
        run = run_of(file)
        if not file.offers("task", names_in(self.task), [*filter(None, [run.task]), *run.groups]):
            return
        first = next(file.records())
        is_choice = has_choices(first, file)
        metric = self._metric(first, run, is_choice, file)
        filter_name, samples = self._samples(run, metric, is_choice, file)
        prefix = f"{run.task}/" if run.task else ""
        entries = plugin.Entries(
            run.model,
            [f"{prefix}{doc_id}" for doc_id in samples.doc_ids],
            labels=(),
            places=samples.places,
            questions=samples.questions,
            scores=samples.scores,
            inputs={
                "task": [run.task] * len(samples.places),
                "category": samples.categories,
                "prompt": samples.prompts,
            },
            setup=plugin.Setup(run.settings(first), run.invocation),
        )
        if self.tasks_are_prompts:
            entries = as_variant(entries, run.task, samples.doc_ids)
        if is_choice:
            yield with_choices(entries, samples, metric, run.config)
            return
        if (repeats := len(replies_in(first))) > 1:
            file.notes.append(
                f"In {run.task!r}, an answer takes {repeats} calls; a price must be for them all."
            )
        yield with_written(entries, samples, filter_name, repeats, run.config)

    def _columns_for_entries(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        """With each question's doc in place of its checksum."""
        for entries in self._columns(file):
            places = set(entries.places)
            records = (record for record in file.records() if file.place in places)
            yield replace(
                entries, questions=[record.get("doc", record.get("doc_hash")) for record in records]
            )

    def _metric(self, record: dict[str, Any], run: TaskRun, is_choice: bool, file: plugin.LogFile) -> str:
        """Empty if there is none, as after `--predict_only`."""
        logged = [
            name
            for name in dict.fromkeys([*_USUAL_METRICS, *record.get("metrics", record)])
            if name in record and name not in _NO_METRICS and not name.endswith("_hash")
        ]
        usable = [
            name for name in logged if isinstance(record[name], int | float) and run.higher_is_better(name)
        ]
        if is_choice and "exact_match" in usable:
            # It is about what the model would generate. The choices are then only the accepted answers.
            usable.remove("exact_match")
        is_of_no_use = bool(logged and not usable and (not is_choice or "exact_match" in logged))
        if is_of_no_use or self.metric in set(logged) - set(usable):
            raise file.mistake(
                f"the metric {self.metric or logged[0]!r} is no score for one logged answer: that is a "
                "number, where higher is better; `reader.metric` picks another, and `reader.task` other tasks"
            )
        if not usable:
            file.offers("metric", names_in(self.metric), ())
        return pick_for_task(file, "metric", self.metric, usable, run.task) if usable else ""

    def _samples(
        self, run: TaskRun, metric: str, is_choice: bool, file: plugin.LogFile
    ) -> tuple[str, Samples]:
        """The filter that is taken, and its samples."""
        by_filter: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        # Before version 0.4.6, a record does not name its filter, but the filters come in their order.
        turns = Counter[Any]()
        for record in file.records():
            if (name := record.get("filter")) is None:
                name = run.filter_at(turns[record["doc_id"]])
                turns[record["doc_id"]] += 1
            by_filter[name].append(row_of(record, file.place, metric, is_choice))
        names = sorted(by_filter)
        name = "none" if names == ["none"] else pick_for_task(file, "filter", self.filter, names, run.task)
        return name, Samples(*zip(*by_filter[name], strict=True))


def _holds_samples(file: plugin.LogFile) -> bool:
    """Some builds of 2024 wrote JSON Lines under the name .json."""
    named = SAMPLES_NAME.fullmatch(file.stem)
    return file.suffix == ".jsonl" or (file.suffix == ".json" and bool(named and named["date"]))
