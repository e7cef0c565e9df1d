"""A reply to a multiple-choice question, in the form that a collected pool holds."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Literal

import numpy as np

from votesack._data.answer import Answer
from votesack._data.types import Floats
from votesack._plugin.errors import VotesackError, quoted, suggestion

_METRICS = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_LABELS = ("letters", "texts")


def choice_answer(
    choices: Iterable[str],
    reply: Iterable[float] | str | None,
    *,
    labels: Literal["letters", "texts"] = "letters",
    metric: str = "acc",
) -> Answer:
    """A reply to a multiple-choice question, in the form of a collected pool. Its notes give the call.

    Args:
        choices: Their texts, in the order in which this member saw them.
        reply: The log likelihood of each choice, which gives an answer with probabilities. Or the letters
            that the member chose, such as "B" or "A, C"; any other text abstains.
        labels: Whether a choice goes by its letter or by its text.
        metric: lm-eval's. `acc_norm` divides each log likelihood by the choice's characters, and `acc_bytes`
            by its bytes. `acc_mutual_info` takes them twice: with the question, and then without.

    >>> choice_answer(["7", "12"], [-3.0, -0.5]).label
    'B'
    >>> choice_answer(["7", "12"], "B", labels="texts").label
    '12'
    """
    for option, value, known in (("labels", labels, _LABELS), ("metric", metric, _METRICS)):
        if value not in known:
            raise VotesackError(f"{option}: {quoted(value)} is unknown; {suggestion(str(value), known)}")
    if isinstance(choices, str):
        raise VotesackError(f"choices: should be a list of texts, not {quoted(choices)}")
    texts = list(map(str, choices))
    names = [text.strip() for text in texts] if labels == "texts" else choice_letters(len(texts))
    if reply is None or isinstance(reply, str):
        chosen = sorted(names[place] for place in _places_of(reply or "", len(texts)))
        return Answer(" | ".join(chosen) or None)
    try:
        likelihoods = np.array([list(reply)], dtype=float)
    except (TypeError, ValueError):
        raise VotesackError(f"reply: should be log likelihoods or letters, not {quoted(reply)}") from None
    wanted = len(texts) * (2 if metric == "acc_mutual_info" else 1)
    if likelihoods.shape != (1, wanted) or not wanted:
        raise VotesackError(f"reply: it should have {wanted} log likelihoods, not {likelihoods.size}")
    (chosen_place,), (chances,) = weigh_choices([texts], likelihoods, metric)
    if np.isnan(chances).any():
        return Answer(names[chosen_place])
    by_name = dict.fromkeys(names, 0.0)
    for name, chance in zip(names, chances.tolist(), strict=True):
        by_name[name] += chance
    return Answer(names[chosen_place], by_name[names[chosen_place]], by_name)


def choice_letters(count: int) -> list[str]:
    """A to Z, and then 27, 28 and so on."""
    return [*ascii_uppercase, *map(str, range(len(ascii_uppercase) + 1, count + 1))][:count]


def weigh_choices(
    choices: Sequence[Sequence[str]], log_likelihoods: Floats, metric: str
) -> tuple[list[int], Floats]:
    """`choice_answer` for many questions with equally many choices: the places chosen, and the probabilities.

    These are the softmax of what the metric maximises, or NaN on a row where that is not defined.
    """
    with np.errstate(all="ignore"):
        merits = log_likelihoods
        if metric == "acc_norm":
            merits = merits / [list(map(len, own)) for own in choices]
        elif metric == "acc_bytes":
            merits = merits / [[len(text.encode(errors="replace")) for text in own] for own in choices]
        elif metric == "acc_mutual_info":
            merits = np.subtract(*np.hsplit(merits, 2))
        weights = np.exp(merits - merits.max(axis=1, keepdims=True))
        return merits.argmax(axis=1).tolist(), weights / weights.sum(axis=1, keepdims=True)


def _places_of(letters: str, count: int) -> list[int]:
    """Empty unless all are letters of different choices. Past Z, Inspect counts 1, 2, 3."""
    marks = re.findall(r"[1-9]\d{0,5}|[^,\s]", letters.upper())
    places = [
        len(ascii_uppercase) - 1 + int(mark) if mark[0] in "123456789" else ascii_uppercase.find(mark)
        for mark in marks[: count + 1]
    ]
    return places if len(set(places)) == len(marks) and all(0 <= place < count for place in places) else []
