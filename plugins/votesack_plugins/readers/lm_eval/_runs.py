"""Which model and task a file of samples is of, and how it was run: from its name, and the results beside it.

Up to version 0.4.2 the files are `MODEL_ARGS_TASK.jsonl` and `results.json`, which the next run overwrites.
Later they are `samples_TASK_DATE.jsonl` and `results_DATE.json`. The results may have another stem.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from votesack import plugin
from votesack_plugins.readers.lm_eval._samples import first_request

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
