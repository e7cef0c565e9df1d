"""The answers and truths of a task that generates text."""

from dataclasses import replace
from typing import Any

from votesack import plugin
from votesack_plugins.readers.lm_eval._samples import Samples, listed_in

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
