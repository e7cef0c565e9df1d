"""Finds the one form of each target that agrees best with the tool's verdicts. No answer is changed.

A log's target is seldom spelt as an answer is: it may be an index, a list of aliases, or in capitals.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from votesack._data.labels import ABSTAIN
from votesack._data.loose import loose_form
from votesack._data.types import Ints
from votesack._formats.logs.joining import Joined
from votesack._formats.logs.ledger import UNKNOWN

_MARKS = re.compile(r"[\W_]+")
# Quotes, a fence or a currency sign add no more characters than this. It spares comparing whole essays.
_MOST_MARKS = 20


def first_forms(joined: Joined) -> Ints:
    """By example: the code of its truth where no verdict speaks for any form."""
    firsts = [next(form for form in forms if form != ABSTAIN) for forms in joined.forms]
    return np.array([*firsts, ABSTAIN], dtype=np.int32)[joined.targets]


def agreeing_forms(
    joined: Joined, labels: Ints, accepted: NDArray[np.bool_], rejected: NDArray[np.bool_]
) -> Ints:
    """By example: the code of its truth. The arrays are members × examples."""
    # The target `0` may mean "no" in one task and zero in another, so a key is a target within a task.
    numbers: dict[tuple[str, int], int] = {}
    in_tasks = zip(joined.inputs.get("task") or [""] * len(joined.ids), joined.targets.tolist(), strict=True)
    keys = np.array([numbers.setdefault(pair, len(numbers)) for pair in in_tasks])
    tasks = [task for task, _ in numbers]
    forms = [() if target == UNKNOWN else joined.forms[target] for _, target in numbers]

    truths: dict[int, int] = {}
    uses = Counter[tuple[str, int]]()
    for key, label, examples in _given(keys, labels, accepted):
        if key in truths or not forms[key]:
            continue
        if label in forms[key]:
            truths[key] = label
            uses[tasks[key], forms[key].index(label)] += examples
        # What is accepted for one target again and again is its text, as "yes" is for the index 1.
        elif examples > 1 or _spells_one_of(label, forms[key], joined.labels.texts):
            truths[key] = label

    # Where nobody was right, the target is read as it mostly is in its task.
    is_open = np.array([key not in truths for key in range(len(forms))])[keys]
    ruled_out = {(key, label) for key, label, _ in _given(keys, labels, rejected & is_open)}
    for key in np.unique(keys[is_open]).tolist():
        ranked = [
            ((key, form) in ruled_out, -uses[tasks[key], place], place, form)
            for place, form in enumerate(forms[key])
            if form != ABSTAIN
        ]
        truths[key] = min(ranked)[-1] if ranked else ABSTAIN
    return np.array([truths[key] for key in keys.tolist()], dtype=np.int32)


def _given(keys: Ints, labels: Ints, counted: NDArray[np.bool_]) -> list[tuple[int, int, int]]:
    """Each key with each label among the counted answers, and on how many examples; most answers first."""
    members, examples = np.nonzero(counted & (labels != ABSTAIN))
    width = int(labels.max()) + 2
    in_examples, answers = np.unique(examples * width + labels[members, examples], return_counts=True)
    example, label = np.divmod(in_examples, width)
    pairs, pair_of, counts = np.unique(keys[example] * width + label, return_inverse=True, return_counts=True)
    order = np.argsort(-np.bincount(pair_of, answers), kind="stable")
    columns = (*np.divmod(pairs[order], width), counts[order])
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _spells_one_of(label: int, forms: Sequence[int], texts: Sequence[str]) -> bool:
    return any(
        abs(len(texts[label]) - len(texts[form])) <= _MOST_MARKS and _bare(texts[label]) == _bare(texts[form])
        for form in forms
        if form != ABSTAIN
    )


def _bare(text: str) -> str:
    return _MARKS.sub("", loose_form(text))
