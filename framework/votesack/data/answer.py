"""What one member says about one example or about many, and the codes that stand for labels."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from string import ascii_uppercase
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from votesack.data.text import clean, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted, suggestion

Point: TypeAlias = tuple[float, float]
_Label = TypeVar("_Label", int, str)

ABSTAIN = -1
REFUSED = "[refused]"
"""How an answer that is a safety refusal begins. As labels, all refusals are this one."""

_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,4})?", re.ASCII)
_BOOLEANS = ("True", "False")
_METRICS = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_LABELS = ("letters", "texts")


@dataclass(frozen=True, slots=True)
class Answer:
    """A member's answer. A callback returns one, or a bare label.

    Attributes:
        label: None abstains, unless there are probabilities: then it is the likeliest. A detector's label is
            a point, (x, y). A rule sees labels as text.
        confidence: Any number that rises with the member's certainty, on the scale that it had in the votes.
        probabilities: By label. A top-k list may sum to less than 1.
        cost: What this call cost, if not the member's usual cost.
        fingerprint: For a rule that `compares_answers`: a hash that is equal for the same answers. The
            ensemble fills it in.
    """

    label: Any = None
    confidence: float | None = None
    probabilities: Mapping[Any, float] | None = None
    cost: float | None = None
    fingerprint: int | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Answers:
    """One member's answers on many examples. A figure that is not given is NaN, or None on all of them.

    Attributes:
        values: Label codes, with −1 for an abstention; or rows × 2 points, with NaN.
        probabilities: A rows × columns array, whose columns are the labels with the codes `listed`.
        fingerprints: For scored answers that are known: each one's `Answer.fingerprint`, or −1.
    """

    values: NDArray[Any]
    confidence: Floats | None = None
    probabilities: Floats | None = None
    listed: Sequence[int] = ()
    cost: Floats | None = None
    fingerprints: Ints | None = None

    def take(self, rows: Ints) -> "Answers":
        def of_rows(figures: NDArray[Any] | None) -> NDArray[Any] | None:
            # `take` copies whole rows at once, but would read a mask as positions.
            is_positions = isinstance(rows, np.ndarray) and rows.dtype.kind == "i"
            return None if figures is None else figures.take(rows, axis=0) if is_positions else figures[rows]

        confidence, probabilities, cost = map(of_rows, (self.confidence, self.probabilities, self.cost))
        fingerprints = of_rows(self.fingerprints)
        return Answers(self.values[rows], confidence, probabilities, self.listed, cost, fingerprints)

    def recoded(self, codes: Ints) -> "Answers":
        """These answers with `codes[old]` for each code. The last of the `codes` is for an abstention."""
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
            # With a column for each label, one look-up a row replaces a comparison with every column.
            columns = np.argsort(self.listed).take(self.values, mode="clip")
            found = self.probabilities.take(columns + np.arange(0, size * len(columns), size))
            return np.asarray(np.where((self.values >= 0) & (self.values < np.intp(size)), found, np.nan))
        is_own = (self.values[:, np.newaxis] == np.array(self.listed)) & ~np.isnan(self.probabilities)
        given = np.where(is_own, self.probabilities, 0).sum(axis=1)
        return np.asarray(np.where(is_own.any(axis=1), given, np.nan))


def is_no_answer(answer: Any) -> bool:
    """Whether a reply that is served whole, and so may be any object, is blank."""
    if isinstance(answer, str):
        return not answer or answer.isspace()
    return not hasattr(answer, "__len__") and not to_text(answer)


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


def label_of(cell: str) -> str:
    """Labels are trimmed text, but 1.0 is 1: that is how a data frame saves integers beside blanks."""
    text = clean(cell)
    if text.startswith(REFUSED):
        return REFUSED
    whole = _WHOLE_FLOAT.fullmatch(text)
    return (whole[1] if whole[1] != "-0" else "0") if whole else text


def is_refusal(answer: object) -> bool:
    return isinstance(answer, str) and answer.startswith(REFUSED)


def _value_spelt(label: str) -> Decimal | str | None:
    """The number or the boolean that a label spells, if any."""
    if _NUMBER.fullmatch(label):
        return Decimal(label)
    return label.title() if len(label) <= 5 and label.title() in _BOOLEANS else None


class LabelCodes(dict[str, int]):
    """Maps a cell to its label's code, by first appearance. Held as text, a large table would not fit."""

    def __init__(
        self,
        known: Iterable[str] = (),
        *,
        serving: bool = False,
        respelling: Callable[[str], str | None] | None = None,
        closed: bool = False,
    ) -> None:
        """When `serving`, the text `true` also matches a label that a typed boolean gave.

        Labels with one `respelling` are the same, and a new one is spelt so. When `closed`, none is new.
        """
        self.labels = list(known)
        self.known = len(self.labels)
        """How many of the labels were given at the start."""
        super().__init__(zip(self.labels, range(len(self.labels)), strict=True))
        self[""] = ABSTAIN
        self._serving = serving
        self._respelling = respelling
        self._closed = closed
        self._by_form: dict[str | None, str] | None = None
        self._spellings: dict[Decimal | str | None, list[int]] = {}
        self._spelt = 0

    def __missing__(self, cell: str) -> int:
        label = label_of(cell)
        if label not in self and self._respelling:
            if self._by_form is None:
                self._by_form = {self._respelling(known): known for known in reversed(self.labels)}
            label = self._by_form.get(form, form) if (form := self._respelling(label)) else ""
        if label not in self:
            if self._serving and label.title() in _BOOLEANS and label.title() in self:
                label = label.title()
            elif self._closed:
                label = ""
            else:
                self[label] = len(self.labels)
                self.labels.append(label)
        self[cell] = self[label]
        return self[cell]

    def of_value(self, value: Any) -> int:
        """The code of any plain value. A typed boolean or number matches the one label that spells it."""
        text = to_text(value)
        if isinstance(value, str) or text in self:
            return self[text]
        for code in range(self._spelt, len(self.labels)):
            self._spellings.setdefault(_value_spelt(self.labels[code]), []).append(code)
        self._spelt = len(self.labels)
        codes = self._spellings.get(spelt, []) if (spelt := _value_spelt(text)) is not None else []
        if len(codes) > 1:
            raise VotesackError(
                f"the value {text} could be {listed(self.labels[code] for code in codes)}; give it as text"
            )
        return codes[0] if codes else self[text]

    def codes_of(self, labels: Iterable[str]) -> Ints:
        """The code for each of these labels, and a last one for an abstention, so that codes can index it."""
        return np.array([*map(self.__getitem__, labels), ABSTAIN], dtype=np.int32)

    def renumbered(self, newest: list[int]) -> Ints:
        """Put the newest labels in this order. Returns each old code's new one."""
        start = len(self.labels) - len(newest)
        moved = np.append(np.arange(len(self.labels)), ABSTAIN)
        if newest != sorted(newest):
            moved[newest] = np.arange(start, len(self.labels))
            self.labels[start:] = [self.labels[code] for code in newest]
            self.update({cell: int(moved[code]) for cell, code in self.items()})
            self._spellings = {}
            self._spelt = 0
        return moved

    @property
    def dtype(self) -> np.dtype[np.signedinteger]:
        """One byte for a closed label set. Only two widths, since each width compiles its own kernels."""
        return np.dtype(np.int8 if len(self.labels) <= 127 else np.int32)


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
            merits = merits / [list(map(len, texts)) for texts in choices]
        elif metric == "acc_bytes":
            merits = merits / [[len(text.encode(errors="replace")) for text in texts] for texts in choices]
        elif metric == "acc_mutual_info":
            merits = np.subtract(*np.hsplit(merits, 2))
        weights = np.exp(merits - merits.max(axis=1, keepdims=True))
        return merits.argmax(axis=1).tolist(), weights / weights.sum(axis=1, keepdims=True)


@lru_cache(maxsize=1024)
def _places_of(letters: str, count: int) -> list[int]:
    """Empty unless all are letters of different choices. Past Z, Inspect counts 1, 2, 3."""
    marks = re.findall(r"[1-9]\d{0,5}|[^,\s]", letters.upper())
    places = [
        len(ascii_uppercase) - 1 + int(mark) if mark[0] in "123456789" else ascii_uppercase.find(mark)
        for mark in marks[: count + 1]
    ]
    return places if len(set(places)) == len(marks) and all(0 <= place < count for place in places) else []
