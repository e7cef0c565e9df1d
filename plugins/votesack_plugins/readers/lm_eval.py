"""The files that lm-evaluation-harness writes with `--log_samples`, from version 0.4.0 on.

Up to version 0.4.2 they are `MODEL_ARGS_TASK.jsonl` and `results.json`, which the next run overwrites. Later
they are `samples_TASK_DATE.jsonl` and `results_DATE.json`. The results may have another stem.
"""

import ast
import json
import marshal
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Literal

import numpy as np

from votesack import plugin
from votesack_plugins.chat import category_of, prompt_of

_SAMPLES_NAME = re.compile(r"samples_(?P<task>.+?)(?:_(?P<date>\d{4}-\d\d-\d\dT[\d.:-]+))?")
_USUAL_METRICS = ("acc", "exact_match", "acc_norm")
# Before version 0.4.6, the metrics are whatever else a record holds.
_NO_METRICS = ("doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "bypass")
_OTHER_WEIGHINGS = ("acc_norm", "acc_bytes", "acc_mutual_info")
# In lm-eval's own order.
_NAMING_THE_MODEL = ("peft", "delta", "pretrained", "model", "path", "engine")
_ABOUT_THE_PROMPT = ("num_fewshot", "description", "doc_to_text", "gen_prefix")
_ABOUT_THE_CHAT = ("system_instruction", "chat_template", "fewshot_as_multiturn")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_CREDENTIAL = re.compile(r"(?i),?\b\w*(token|key|secret|password)__[^,]*")
_NOTHING_FOUND = "[invalid]"
_LONGEST_LIST = 100_000
_NOWHERE = -1


class LmEval(plugin.Reader):
    """The samples of lm-evaluation-harness, for multiple-choice and generative tasks."""

    kind: Literal["lm-eval"] = "lm-eval"
    survives_fork: ClassVar[bool] = True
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
        return file.suffix == ".json" and _is_results(file.document())

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        """An entry has its question's whole doc, where the columns have only a checksum."""
        records = file.records() if _holds_samples(file) else ()
        docs = {file.place: record.get("doc", record.get("doc_hash")) for record in records}  # noqa: B035
        return (replace(entry, question=docs[file.place]) for entry in super().read(file))

    def read_columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        if not _holds_samples(file):
            if not [*file.path.parent.glob("samples_*"), *file.path.parent.glob("*.jsonl*")]:
                file.notes.append(f"{file.where} holds only totals; run lm-eval with --log_samples.")
            return
        run = _run_of(file)
        if not file.offers("task", self.task, run.names):
            return
        first = next(file.records())
        is_choice = _has_choices(first, file)
        metric = self._metric(first, run, is_choice, file)
        by_filter = _columns_by_filter(file, run, metric, is_choice)
        filters = sorted(by_filter)
        filter_name = "none" if filters == ["none"] else run.pick(file, "filter", self.filter, filters)
        columns = by_filter[filter_name]

        inputs = {name: columns.pop(name) for name in ("category", "prompt")}
        if self.tasks_are_prompts:
            setup = plugin.Setup({"task": run.task, **run.settings(first)})
        else:
            setup = plugin.Setup(run.settings(first), run.invocation)
            prefix = f"{run.task}/" if run.task else ""
            columns["examples"] = [f"{prefix}{doc_id}" for doc_id in columns["examples"]]
            inputs["task"] = [run.task] * len(columns["examples"])
        if is_choice:
            returns = _weigh_choices(columns, metric, run.config)
        else:
            if (repeats := len(first.get("resps", [[]])[0])) > 1:
                file.notes.append(
                    f"In {run.task!r}, an answer takes {repeats} calls; a price must be for them all."
                )
            returns = _read_generated(columns, filter_name, repeats, run.config)
        yield plugin.Entries(run.model, inputs=inputs, setup=replace(setup, returns=returns), **columns)

    def _metric(self, record: dict[str, Any], run: "_TaskRun", is_choice: bool, file: plugin.LogFile) -> str:
        """The metric that scores the answers. Empty if there is none, as after `--predict_only`."""
        logged = [
            name
            for name in dict.fromkeys([*_USUAL_METRICS, *record.get("metrics", record)])
            if name in record and name not in _NO_METRICS and not name.endswith("_hash")
        ]
        is_higher_better = _part(run.results, "higher_is_better", run.task).get
        usable = [
            name
            for name in logged
            if isinstance(record[name], int | float) and is_higher_better(name) is not False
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
        return run.pick(file, "metric", self.metric, usable)


@dataclass(frozen=True)
class _TaskRun:
    """Which model and task a file of samples is of, and how it was run."""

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
    def names(self) -> list[str]:
        """The task's own name, its tags, and the groups around it at any depth."""
        found = [self.task] if self.task else []
        for tags in (self.config.get("tag") or [], self.config.get("group") or []):
            found += [tags] if isinstance(tags, str) else tags
        groups = _part(self.results, "group_subtasks")
        for name in found:
            found += [group for group, tasks in groups.items() if name in tasks and group not in found]
        return found

    def pick(self, file: plugin.LogFile, option: str, wanted: str | None, offered: Sequence[str]) -> str:
        """As `LogFile.pick`, but since tasks differ, it is enough that one of them has what is wanted."""
        is_offered = file.offers(option, [wanted] if wanted else [], offered)
        if not offered:
            return ""
        if is_offered:
            return file.pick(option, wanted, offered)
        file.notes.append(f"The task {self.task!r} has no {option} {wanted!r}, so {offered[0]!r} is taken.")
        return offered[0]

    def settings(self, first_record: dict[str, Any]) -> dict[str, Any]:
        invocation = _part(self.results, "config")
        generation = _first_request(first_record)[1]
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


def _holds_samples(file: plugin.LogFile) -> bool:
    # Some builds of 2024 wrote JSON Lines under the name .json.
    named = _SAMPLES_NAME.fullmatch(file.stem)
    return file.suffix == ".jsonl" or (file.suffix == ".json" and bool(named and named["date"]))


def _is_results(document: Any) -> bool:
    keys = document.keys() if isinstance(document, dict) else set()
    return "lm_eval_version" in keys or (
        "results" in keys and bool(keys & {"configs", "group_subtasks", "model_name"})
    )


def _run_of(file: plugin.LogFile) -> _TaskRun:
    """The run of a file of samples, from its name and the results beside it."""
    if not (named := _SAMPLES_NAME.fullmatch(file.stem)):
        return _early_run(file)
    results = next(_results_beside(file, f"_{named['date']}.json" if named["date"] else "results.json"), {})
    model_args = _arguments(_part(results, "config").get("model_args"))
    model = results.get("model_name") or _model_in(model_args) or file.path.absolute().parent.name
    return _TaskRun(model, named["task"], model_args, results, f"{file.path.parent}/{named['date']}")


def _early_run(file: plugin.LogFile) -> _TaskRun:
    """The run of a file named `MODEL_ARGS_TASK`, where only the results tell where the task's name starts."""
    best = _TaskRun(_CREDENTIAL.sub("", file.stem) or "model", "", {}, {})
    for results in _results_beside(file, ".json"):
        tasks = [task for task in _part(results, "configs") if file.stem.endswith(f"_{task}")]
        task = max(tasks, key=len, default="")
        spelt = file.stem.removesuffix(f"_{task}")
        shown = _CREDENTIAL.sub("", spelt) or "model"
        command, invocation = f"{file.path.parent}/{spelt}", _part(results, "config")
        if task and re.sub("[/=]", "__", str(invocation.get("model_args"))) == spelt:
            model_args = _arguments(invocation["model_args"])
            return _TaskRun(
                _model_in(model_args) or invocation.get("model") or shown, task, model_args, results, command
            )
        if len(task) > len(best.task):
            # These are another model's results, so they tell only about the task.
            pairs = (argument.partition("__") for argument in spelt.split(","))
            model_args = {key: value.replace("__", "/") for key, _, value in pairs}
            about_tasks = {key: results.get(key) for key in ("configs", "group_subtasks")}
            best = _TaskRun(_model_in(model_args) or shown, task, model_args, about_tasks, command)
    return best


def _results_beside(file: plugin.LogFile, ending: str) -> Iterator[dict[str, Any]]:
    for name in sorted(path.name for path in file.path.parent.glob("*.json*")):
        is_candidate = name.removesuffix(".gz").endswith(ending) and not name.startswith((".", "samples_"))
        if is_candidate and (other := file.beside(name)) and _is_results(other.document()):
            yield other.document()


def _part(document: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) or {}
    return document


def _arguments(given: Any) -> dict[str, Any]:
    """Arguments such as `a=1,b=x` as a dict, which is how newer versions log them."""
    if not isinstance(given, str):
        return dict(given or {})
    pairs = (argument.strip().partition("=") for argument in given.split(",") if "=" in argument)
    return {key: {"true": True, "false": False}.get(value.lower(), value) for key, _, value in pairs}


def _model_in(model_args: dict[str, Any]) -> str | None:
    return next((str(model_args[key]) for key in _NAMING_THE_MODEL if model_args.get(key)), None)


def _first_request(record: dict[str, Any]) -> Sequence[Any]:
    """A prompt, and then the text whose likelihood is measured or the settings to generate with."""
    requests = record.get("arguments", [["", {}]])
    if isinstance(requests, dict):
        return requests["gen_args_0"]["arg_0"], requests["gen_args_0"].get("arg_1")
    return list(requests[0])


def _has_choices(record: dict[str, Any], file: plugin.LogFile) -> bool:
    """Whether the task measures the likelihood of each choice. Otherwise, it generates text."""
    responses = record["filtered_resps"]
    is_likelihood = isinstance(responses[0], list) and not isinstance(_first_request(record)[1], dict)
    if "word_perplexity" in record or (is_likelihood and len(responses) == 1):
        raise file.mistake(
            "the task measures the likelihood of a given text, so there is no answer; `reader.task` picks "
            "other tasks"
        )
    return is_likelihood


def _columns_by_filter(file: plugin.LogFile, run: _TaskRun, metric: str, is_choice: bool) -> dict[str, Any]:
    """The little that is needed of the records, by filter. Most of the columns are those of `Entries`."""
    by_filter: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    # Before version 0.4.6, a record does not name its filter, but the filters come in their order.
    in_order = [step["name"] for step in run.config.get("filter_list") or [{"name": "none"}]]
    turns = Counter[Any]()
    for record in file.records():
        if (name := record.get("filter")) is None:
            turns[record["doc_id"]] = turn = turns[record["doc_id"]] + 1
            name = in_order[turn - 1] if turn <= len(in_order) else f"none-{turn}"
        doc, score = record.get("doc"), record.get(metric)
        outputs = _likelihoods_and_choices(record, metric) if is_choice else _answer_and_reply(record)
        question = _checksum(doc) if isinstance(doc, dict) else doc or record.get("doc_hash", "")
        columns = by_filter[name]
        columns["places"].append(file.place)
        columns["outputs"].append(outputs)
        columns["examples"].append(record["doc_id"])
        columns["questions"].append(question)
        columns["truths"].append(str(record["target"]))
        columns["scores"].append(None if score is None else float(score))
        columns["prompt"].append(prompt_of(_first_request(record)[0]))
        columns["category"].append(category_of(doc) if isinstance(doc, dict) else "")
    return by_filter


def _checksum(doc: dict[str, Any]) -> int:
    """The same for any order of the keys. Unless they hold objects, marshal is far quicker than JSON."""
    content = marshal.dumps(sorted(doc.items()), 2)
    # Marshal, too, opens an object with a brace.
    return zlib.crc32(json.dumps(doc, sort_keys=True).encode() if b"{" in content else content)


def _listed_in(target: str) -> list[str]:
    """The items of a target that is a list as Python prints it. Only literals are parsed; nothing is run."""
    if len(target) < _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [str(item) for item in ast.literal_eval(target)]
    return []


def _answer_and_reply(record: dict[str, Any]) -> tuple[Any, Any]:
    """What the filter left, and the reply. The score of a repeated request is that of no single reply."""
    answer, replies = record["filtered_resps"][0], record.get("resps", [[]])[0]
    while isinstance(answer, list):
        answer = answer[0] if answer else None
    return answer, replies[0] if len(replies) == 1 else answer


def _read_generated(columns: dict[str, Any], filter_name: str, repeats: int, config: dict[str, Any]) -> str:
    """Turns a generative task's outputs into labels, and its targets into forms. Returns `Setup.returns`."""
    answers, replies = map(list, zip(*columns.pop("outputs"), strict=True))
    choices = config.get("doc_to_choice")
    texts = list(choices.values()) if isinstance(choices, dict) else choices
    by_index = {str(index): str(text) for index, text in enumerate(texts)} if isinstance(texts, list) else {}
    columns["labels"] = [None if answer == _NOTHING_FOUND else answer for answer in answers]
    columns["replies"] = None if repeats > 1 else replies
    columns["truths"] = [_forms(target, by_index) for target in columns["truths"]]
    if columns["labels"] == columns["replies"]:
        return ""
    source = f"its {repeats} replies" if repeats > 1 else "its reply"
    return f"what lm-eval's filter {filter_name!r} leaves of {source}, with None for {_NOTHING_FOUND}"


def _forms(target: str, by_index: dict[str, str]) -> str | tuple[str, ...]:
    """A list holds the accepted answers, unless it is the answer. GSM8K's target ends in its result."""
    if target in by_index:
        return by_index[target], target
    if target.startswith("["):
        return *_listed_in(target), target
    return target.rpartition("\n#### ")[2]


def _likelihoods_and_choices(record: dict[str, Any], metric: str) -> tuple[list[float], list[str]]:
    requests = record["arguments"]
    if isinstance(requests, dict):
        # A file whose keys were sorted has the tenth before the second.
        choices = [requests[f"gen_args_{place}"]["arg_1"] for place in range(len(requests))]
    else:
        choices = [request[1] for request in requests]
    likelihoods = [float(response[0]) for response in record["filtered_resps"]]
    if "acc_mutual_info" not in record:
        return likelihoods, choices
    # Mutual information asks for every choice a second time, without the question.
    count = len(choices) // 2
    return likelihoods if metric == "acc_mutual_info" else likelihoods[:count], choices[:count]


def _weigh_choices(columns: dict[str, Any], metric: str, config: dict[str, Any]) -> str:
    """Turns log likelihoods into labels and probabilities, and targets into forms. Returns `Setup.returns`.

    Labels are the choices' texts if all questions share them, and otherwise letters.
    """
    likelihoods, logged = zip(*columns.pop("outputs"), strict=True)
    delimiter = config.get("target_delimiter", " ")
    choices = [[text.removeprefix(delimiter) for text in texts] for texts in logged]
    shared = [text.strip() for text in choices[0]]
    by_text = all(shared) and len(set(shared)) == len(shared) and choices.count(choices[0]) == len(choices)
    counts = np.array(list(map(len, choices)))
    names = shared if by_text else plugin.choice_letters(counts.max())
    weighing = metric if metric in _OTHER_WEIGHINGS else "acc"

    chosen = np.zeros(len(choices), dtype=int)
    chances = np.full((len(choices), len(names)), np.nan)
    for count in np.unique(counts):
        rows = np.flatnonzero(counts == count).tolist()
        chosen[rows], chances[rows, :count] = plugin.weigh_choices(
            [choices[row] for row in rows], np.array([likelihoods[row] for row in rows]), weighing
        )
    columns["labels"] = [names[place] for place in chosen.tolist()]
    columns["probabilities"] = dict(zip(names, chances.T, strict=True))
    readings = list(_readings(columns["truths"], choices, chosen.tolist(), columns["scores"], names))
    columns["truths"] = _likeliest_first(readings, columns["labels"], columns["scores"])
    options = ', labels="texts"' * by_text + f', metric="{weighing}"' * (weighing != "acc")
    return f"votesack.choice_answer(choices, log_likelihoods{options})"


def _readings(
    targets: list[str], choices: list[list[str]], chosen: list[int], scores: list[Any], names: list[str]
) -> Iterator[tuple[str, ...]]:
    """The labels that each target may stand for: as an index, a text and a letter; or a list's items."""

    def named(places: list[int], count: int) -> tuple[str, ...]:
        return tuple(names[place] if 0 <= place < count else "" for place in places)

    @cache
    def readings(target: str, as_text: int, count: int) -> tuple[str, ...]:
        as_letter = _place(target.strip("()"), plugin.choice_letters(26))
        return named([int(target) if target.isdecimal() else _NOWHERE, as_text, as_letter], count)

    for target, texts, pick, score in zip(targets, choices, chosen, scores, strict=True):
        as_text = _place(target.strip(), [*map(str.strip, texts)])
        if texts.count(texts[0]) == len(texts) > 1:
            # Contexts share one ending, as in Winogrande, and the target is only that ending.
            yield (names[pick == score],) if len(texts) == 2 and score in (0, 1) else ()
        elif as_text == _NOWHERE and target.startswith("["):
            items = _listed_in(target)
            yield named(
                [int(item) if item.isdecimal() else _place(item, texts) for item in items], len(texts)
            )
        else:
            yield readings(target.strip(), as_text, len(texts))


def _likeliest_first(
    readings: list[tuple[str, ...]], labels: list[str], scores: list[Any]
) -> list[tuple[str, ...]]:
    """The readings reordered. Whether `2` is an index or a text shows in which gives more of the verdicts."""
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
