"""Finds the one form of each target that agrees best with the tool's verdicts. No answer is changed.

A log's target is seldom spelt as an answer is: it may be an index, a list of aliases, or in capitals.
Examples of one task with one target make a *case*, and share their truth.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from votesack._data.labels import ABSTAIN
from votesack._data.loose import loose_form
from votesack._data.types import Ints
from votesack._formats.logs.joining import Joined

_MARKS = re.compile(r"[\W_]+")
# Quotes, a fence or a currency sign add no more characters than this. It spares comparing whole essays.
_MOST_MARKS = 20


def agreeing_forms(
    joined: Joined, labels: Ints, accepted: NDArray[np.bool_], rejected: NDArray[np.bool_]
) -> Ints:
    """By example: the code of its truth. The arrays are members × examples."""
    cases, forms = _cases(joined)
    truths: dict[int, int] = {}
    for case, label, examples in _commonest_answers(cases, labels, accepted):
        if forms[case] and case not in truths:
            # What is accepted for one target again and again is its text, as "yes" is for the index 1.
            is_form = label in forms[case] or examples > 1
            if is_form or _spells_one_of(label, forms[case], joined.labels.texts):
                truths[case] = label

    # Where nobody was right, the truth is the first form that nobody was marked wrong for.
    is_open = np.array([case not in truths for case in range(len(forms))])[cases]
    ruled_out = {(case, label) for case, label, _ in _commonest_answers(cases, labels, rejected & is_open)}
    for case in np.unique(cases[is_open]).tolist():
        possible = [form for form in forms[case] if (case, form) not in ruled_out]
        truths[case] = next(iter(possible or forms[case]), ABSTAIN)
    return np.array([truths[case] for case in cases.tolist()], dtype=np.int32)


def _cases(joined: Joined) -> tuple[Ints, list[tuple[int, ...]]]:
    """Each example's case, and each case's forms. The target `0` may mean "no" in one task only."""
    numbers: dict[tuple[str, int], int] = {}
    pairs = zip(joined.tasks, joined.targets.tolist(), strict=True)
    cases = np.array([numbers.setdefault(pair, len(numbers)) for pair in pairs])
    return cases, [joined.forms[target] if target >= 0 else () for _, target in numbers]


def _commonest_answers(cases: Ints, labels: Ints, counted: NDArray[np.bool_]) -> list[tuple[int, int, int]]:
    """Each case with each label of its counted answers, and on how many examples. Most answers go first."""
    members, examples = np.nonzero(counted & (labels != ABSTAIN))
    # A pair of numbers is sorted as one: first × width + second.
    width = int(labels.max()) + 2
    example_labels, answers = np.unique(examples * width + labels[members, examples], return_counts=True)
    example, label = np.divmod(example_labels, width)
    case_labels, places, example_counts = np.unique(
        cases[example] * width + label, return_inverse=True, return_counts=True
    )
    order = np.argsort(-np.bincount(places, answers), kind="stable")
    columns = (*np.divmod(case_labels[order], width), example_counts[order])
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _spells_one_of(label: int, forms: Sequence[int], texts: Sequence[str]) -> bool:
    return any(
        abs(len(texts[label]) - len(texts[form])) <= _MOST_MARKS and _bare(texts[label]) == _bare(texts[form])
        for form in forms
    )


def _bare(text: str) -> str:
    return _MARKS.sub("", loose_form(text))
