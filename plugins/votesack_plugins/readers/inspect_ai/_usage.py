"""What a member used for one sample. Inspect's own total includes the grader, if that is the same model."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from votesack import plugin
from votesack_plugins.readers._chat import tokens_of

_UNKNOWN = (math.nan, math.nan, math.nan)


def member_usage(
    sample: dict[str, Any], model: str, file: plugin.LogFile
) -> tuple[float | None, tuple[float, float, float]]:
    """The logged cost, and the tokens: in, out, and read from the cache."""
    events = sample.get("events") or (sample.get("transcript") or {}).get("events")
    calls = [(call["model"], call["output"].get("usage")) for call in _solver_calls(events)] if events else ()
    if not (usages := [usage for name, usage in calls if name == model and usage]):
        usages = [_without_events(sample, model)]
    for name, _ in calls:
        if (
            name != model
            and (note := f"{model!r} also calls {name!r}, which is not in its cost.") not in file.notes
        ):
            file.notes.append(note)
    cost, read, written, cached = 0.0, 0.0, 0.0, 0.0
    for usage in usages:
        reread = usage.get("input_tokens_cache_read") or 0
        tokens = tokens_of(
            usage.get("input_tokens") or 0,
            usage.get("output_tokens") or 0,
            cached=reread + (usage.get("input_tokens_cache_write") or 0),
            thinking=usage.get("reasoning_tokens") or 0,
            total=usage.get("total_tokens") or 0,
            cache_is_apart=True,
        )
        cost += math.nan if usage.get("total_cost") is None else usage["total_cost"]
        read += tokens.read
        written += tokens.written
        cached += reread
    return None if math.isnan(cost) else cost, (read, written, cached) if read or written else _UNKNOWN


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
    totals, last = sample.get("model_usage") or {}, (sample.get("output") or {}).get("usage")
    graded_itself = len(totals) == 1 and any("model_graded" in name for name in sample.get("scores") or ())
    usage: dict[str, Any] = (last if graded_itself else totals.get(model) or last) or {}
    return usage
