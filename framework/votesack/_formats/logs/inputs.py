"""The inputs of the joined examples."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from votesack._data.types import Ints
from votesack._formats.logs.ledger import UNKNOWN, Ledger
from votesack._formats.writing import storable
from votesack._plugin.errors import listed

_FIRST = ("task", "category", "prompt")


def input_columns(
    ledger: Ledger, examples: Sequence[int], truths: Sequence[str], notes: list[str]
) -> dict[str, list[str]]:
    columns = {
        name: [storable(kept.get(example, "").strip()) for example in examples]
        for name in [*_FIRST, *sorted(ledger.inputs.keys() - set(_FIRST))]
        if (kept := ledger.inputs.get(name))
    }
    pairs = [pair for pair in zip(columns.get("category", ()), truths, strict=False) if all(pair)]
    if pairs and all(category.casefold() == truth.casefold() for category, truth in pairs):
        del columns["category"]
        notes.append("Left out the category, since it is the truth.")
    return {name: cells for name, cells in columns.items() if any(cells)}


def task_notes(inputs: Mapping[str, list[str]], questions: Ints) -> Iterator[str]:
    """`questions` has each example's hash."""
    if len(tasks := sorted(set(inputs.get("task", ())) - {""})) < 2:
        return
    yield f"Joined {len(tasks):,} different tasks, which the column 'task' keeps: {listed(tasks)}."
    known = questions != UNKNOWN
    in_tasks = set(zip(questions[known].tolist(), np.array(inputs["task"], object)[known], strict=True))
    if repeats := len(in_tasks) - len(np.unique(questions[known])):
        yield (
            f"{repeats:,} questions recur in another task, which makes estimates too hopeful. If they are "
            "one task under several prompts, give `reader.tasks_are_prompts=true`."
        )
