"""What one member says about one example, or about many."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from votesack.data.text import to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted, suggestion

Point: TypeAlias = tuple[float, float]
_Label = TypeVar("_Label", int, str)


@dataclass(frozen=True, slots=True)
class Answer:
    """A member's answer. A callback returns one, or a bare label.

    Attributes:
        label: None abstains, unless there are probabilities: then it is the likeliest. A detector's label is
            a point, (x, y). A rule sees labels as text.
        confidence: Any number that rises with the member's certainty, on the scale that it had in the votes.
        probabilities: By label. A top-k list may sum to less than 1.
        cost: What this call cost, if not the member's usual cost.
    """

    label: Any = None
    confidence: float | None = None
    probabilities: Mapping[Any, float] | None = None
    cost: float | None = None


@dataclass(frozen=True)
class Answers:
    """One member's answers on many examples. A figure that is not given is NaN, or None on all of them.

    Attributes:
        values: Label codes, with −1 for an abstention; or rows × 2 points, with NaN.
        probabilities: A rows × columns array, whose columns are the labels with the codes `listed`.
    """

    values: NDArray[Any]
    confidence: Floats | None = None
    probabilities: Floats | None = None
    listed: Sequence[int] = ()
    cost: Floats | None = None

    def take(self, rows: Ints) -> "Answers":
        confidence, probabilities, cost = (
            None if given is None else _rows_of(given, rows)
            for given in (self.confidence, self.probabilities, self.cost)
        )
        return Answers(self.values[rows], confidence, probabilities, self.listed, cost)

    def recoded(self, codes: Ints) -> "Answers":
        """With `codes[old]` for each code. Its last entry is for an abstention."""
        return replace(self, values=codes[self.values], listed=codes[list(self.listed)].tolist())

    def distribution(self, labels: int) -> Floats:
        """Rows × the first `labels` codes.

        What a top-k list leaves is shared among the labels that it omits.
        """
        if self.probabilities is None:
            return np.full((len(self.values), labels), np.nan)
        if sorted(self.listed) == list(range(labels)):
            # With a row for each label, the sums run along the examples, which is several times faster.
            by_label = self.probabilities.T[np.argsort(self.listed)].astype(float, copy=False)
            if (totals := by_label.sum(axis=0)).min(initial=1) > 0:
                by_label *= 1 / totals
                by_label += 1e-300
                return np.asarray(by_label.T)
        given = ~np.isnan(self.probabilities)
        known = np.where(given, self.probabilities, 0)
        chances, omitted = np.zeros((len(known), labels)), np.ones((len(known), labels), dtype=bool)
        for column, code in enumerate(self.listed):
            if 0 <= code < labels:
                chances[:, code] += known[:, column]
                omitted[:, code] &= ~given[:, column]
        left = (1 - known.sum(axis=1)).clip(0) / omitted.sum(axis=1).clip(1)
        chances += omitted * left[:, np.newaxis] + 1e-300
        return np.asarray(chances / np.where(given.any(axis=1), chances.sum(axis=1), np.nan)[:, np.newaxis])

    def own_probability(self) -> Floats:
        """What each answer gave its own label."""
        if self.probabilities is None:
            return np.full(len(self.values), np.nan)
        if sorted(self.listed) == list(range(size := len(self.listed))) and size:
            columns = np.argsort(self.listed).take(self.values, mode="clip")
            found = self.probabilities.take(columns + np.arange(0, size * len(columns), size))
            return np.asarray(np.where((self.values >= 0) & (self.values < np.intp(size)), found, np.nan))
        own = (self.values[:, np.newaxis] == np.array(self.listed)) & ~np.isnan(self.probabilities)
        return np.asarray(np.where(own.any(axis=1), np.where(own, self.probabilities, 0).sum(axis=1), np.nan))


def is_no_answer(answer: Any) -> bool:
    """For an answer that is served whole, and may be any object."""
    if isinstance(answer, str):
        return not answer or answer.isspace()
    return not hasattr(answer, "__len__") and not to_text(answer)


def _rows_of(figures: Floats, rows: Ints) -> Floats:
    """`take` copies whole rows at once, but would read a mask as positions."""
    is_positions = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"
    return figures.take(rows, axis=0) if is_positions else figures[rows]


def sum_tolerance(labels: int) -> float:
    """How far from 1 probabilities may sum: enough for rounding to two decimals."""
    return min(max(0.02, 0.005 * labels), 0.1) + 1e-9


def unlisted_label(listed: Collection[_Label], classes: Collection[_Label]) -> _Label | None:
    """The one class that has no probability, if all others have. It gets what they leave.

    That is how `predict_proba(X)[:, 1]` is read.
    """
    if len(listed) != len(classes) - 1:
        return None
    rest = [label for label in classes if label not in listed]
    return rest[0] if len(rest) == 1 else None


# MERGED A reply to a multiple-choice question, in the form that a collected pool holds.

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
