"""The logs of Inspect: `.eval` archives, and `.json`."""

import math
import re
from collections.abc import Iterator
from typing import Any, Literal

import votesack
from votesack import plugin
from votesack_plugins.readers._picking import pick

_RIGHT, _WRONG = ("c", "yes", "true", "1", "1.0"), ("i", "n", "no", "false", "0", "0.0")
_HEADERS = ("header.json", "_journal/start.json")
_INPUT_TOKENS = ("input_tokens", "input_tokens_cache_read", "input_tokens_cache_write")


class Inspect(plugin.Reader):
    """The logs of Inspect. A multiple-choice answer is the choice's text, since choices may be shuffled."""

    kind: Literal["inspect"] = "inspect"
    scorer: str | None = None
    """What says whether an answer is right. The default is the task's first."""
    epoch: int | None = None
    """Read only this epoch. By default, each sample's first that did not fail is taken."""

    def claims(self, file: plugin.LogFile) -> bool:
        if file.suffix != ".json":
            return file.suffix == ".eval"
        return isinstance(file.document(), dict) and {"eval", "status"} <= file.document().keys()

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        if file.suffix == ".json":
            header = file.document()
            samples = iter(header.get("samples") or ())
        else:
            # A run that was cut short has only the second.
            header = {key: value for part in file.parts(_HEADERS.__contains__) for key, value in part.items()}
            samples = file.parts(lambda name: name.startswith("samples/") and name.endswith(".json"))
        model, task = header["eval"]["model"], header["eval"]["task"]
        if (status := header.get("status", "started")) != "success":
            file.notes.append(f"{file.where}: the run did not finish; its status is {status!r}.")
        count = 0
        for count, sample in enumerate(samples, 1):
            file.place = f"sample {sample.get('id', count)!r}"
            if self.epoch in (None, sample["epoch"]):
                yield self._entry(sample, model, task, file)
        if not count:
            file.place = ""
            raise file.mistake(
                f"the log of {model!r} holds no samples; remove it, or run with samples logged"
            )

    def _entry(self, sample: dict[str, Any], model: str, task: str, file: plugin.LogFile) -> plugin.Entry:
        choices, target = sample.get("choices") or [], sample["target"]
        targets = target if isinstance(target, list) else [target]
        truth = _chosen(",".join(targets), choices)
        label, correct, output = None, None, sample.get("output") or {}
        if not sample.get("error") or sample.get("scores"):
            scores = sample.get("scores") or {}
            score = scores[pick(file, "scorer", self.scorer, list(scores))] if scores else {}
            label = _completion(output) if score.get("answer") is None else score["answer"]
            label = (truth and _chosen(label, choices)) or label
            correct = _verdict(score.get("value"), file)
        # A grader's tokens are not the member's.
        usage = (sample.get("model_usage") or {}).get(model) or output.get("usage") or {}
        tokens = (sum(usage.get(key) or 0 for key in _INPUT_TOKENS), usage.get("output_tokens") or 0)
        return plugin.Entry(
            model,
            f"{task}/{sample['id']}",
            votesack.Answer(label, _log_probability(output), cost=usage.get("total_cost")),
            truth or next(iter(targets), None),
            question=[_text(sample["input"]), sorted(choices)],
            correct=correct,
            repeat=sample["epoch"],
            tokens=tokens if any(tokens) else None,
            failed=label is None,
        )


def _chosen(letters: str, choices: list[str]) -> str | None:
    """The texts that letters such as `A, C` stand for. Past Z, Inspect counts 1, 2, 3."""
    marks = re.findall(r"\d+|[^,\s]", letters.upper())
    places = [
        25 + int(mark) if mark.isdecimal() else ord(mark) - ord("A") for mark in marks[: len(choices) + 1]
    ]
    if not places or len(set(places)) < len(marks) or not all(0 <= place < len(choices) for place in places):
        return None
    return " | ".join(sorted(choices[place] for place in places))


def _verdict(value: Any, file: plugin.LogFile) -> bool | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if (text := str(value).lower()) not in _RIGHT + _WRONG:
        raise file.mistake(
            f"the score {value!r:.80} is neither right nor wrong; pick another `reader.scorer`"
        )
    return text in _RIGHT


def _text(content: Any) -> str:
    """Of messages or their parts, without the ids that differ from run to run."""
    if isinstance(content, str):
        return content
    return "\n".join(_text(part.get("content") or part.get("text") or "") for part in content)


def _completion(output: dict[str, Any]) -> str:
    return output.get("completion") or _text([choice["message"] for choice in output.get("choices", [])[:1]])


def _log_probability(output: dict[str, Any]) -> float | None:
    first = (output.get("choices") or [{}])[0]
    tokens = (first.get("logprobs") or {}).get("content")
    return sum(token["logprob"] for token in tokens) if tokens else None
