"""The files that lm-evaluation-harness writes with `--log_samples`, from version 0.4.0 on."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from votesack import plugin
from votesack_plugins.readers._columnar import ColumnarReader
from votesack_plugins.readers._picking import as_variant, names_in, pick_for_task
from votesack_plugins.readers.lm_eval._choices import with_choices
from votesack_plugins.readers.lm_eval._runs import SAMPLES_NAME, TaskRun, is_results, run_of
from votesack_plugins.readers.lm_eval._samples import Samples, has_choices, replies_in, row_of
from votesack_plugins.readers.lm_eval._written import with_written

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
