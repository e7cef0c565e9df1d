"""The files that lm-evaluation-harness writes with `--log_samples`, from version 0.4.0 on."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from votesack import plugin
from votesack_plugins.readers._columnar import ColumnarReader
from votesack_plugins.readers._picking import names_in, pick
from votesack_plugins.readers.lm_eval._choices import with_choices
from votesack_plugins.readers.lm_eval._runs import SAMPLES_NAME, Run, is_results, run_of
from votesack_plugins.readers.lm_eval._samples import Sample, has_choices, sample_of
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
        samples = self._samples(run, metric, is_choice, file)
        file.place = ""
        entries = plugin.Entries(
            run.model,
            [f"{run.task}/{sample.doc_id}" if run.task else sample.doc_id for sample in samples],
            labels=(),
            places=[sample.place for sample in samples],
            questions=[sample.question for sample in samples],
            scores=[sample.score for sample in samples],
            inputs={
                "task": [run.task] * len(samples),
                "category": [sample.category for sample in samples],
                "prompt": [sample.prompt for sample in samples],
            },
            setup=plugin.Setup(run.settings(first)),
        )
        if is_choice:
            yield with_choices(entries, samples, metric, run.config)
        else:
            yield with_written(entries, samples, run.config)

    def _metric(self, record: dict[str, Any], run: Run, is_choice: bool, file: plugin.LogFile) -> str | None:
        logged = [
            name
            for name in dict.fromkeys([*_USUAL_METRICS, *record.get("metrics", record)])
            if name in record and name not in _NO_METRICS and not name.endswith("_hash")
        ]
        usable = [name for name in logged if isinstance(record[name], int | float) and run.is_a_merit(name)]
        if self.metric in set(logged) - set(usable) or (logged and not usable and not is_choice):
            raise file.mistake(
                f"the metric {self.metric or logged[0]!r} is no score for one answer: that is a number, "
                "where higher is better; `reader.metric` picks another, and `reader.task` other tasks"
            )
        return pick(file, "metric", self.metric, usable) if usable or self.metric else None

    def _samples(self, run: Run, metric: str | None, is_choice: bool, file: plugin.LogFile) -> list[Sample]:
        by_filter: dict[str, list[Sample]] = defaultdict(list)
        # Before version 0.4.6, a record does not name its filter, but the filters come in their order.
        turns = Counter[Any]()
        for record in file.records():
            if (name := record.get("filter")) is None:
                name = run.filter_at(turns[record["doc_id"]])
                turns[record["doc_id"]] += 1
            samples = by_filter[name]
            if self.filter in (None, name) or name == "none":
                samples.append(sample_of(record, name, metric, is_choice, file))
        file.place = ""
        is_unfiltered = list(by_filter) == ["none"]
        return by_filter["none" if is_unfiltered else pick(file, "filter", self.filter, sorted(by_filter))]


def _holds_samples(file: plugin.LogFile) -> bool:
    """Some builds of 2024 wrote JSON Lines under the name .json."""
    named = SAMPLES_NAME.fullmatch(file.stem)
    return file.suffix == ".jsonl" or (file.suffix == ".json" and bool(named and named["date"]))
