"""The form that each member's answers had in the votes, which its replies must keep to."""

import math
from collections.abc import Collection, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack._data import limits
from votesack._data.answer import Answers
from votesack._data.pool import Pool
from votesack._data.types import Floats, Ints
from votesack._plugin.config import Config

_Share = Annotated[float, Field(ge=0, le=1)]

# The share of truths that occur only once estimates the chance of a new one (Good and Turing). Below this,
# distrusting every new label costs no accuracy that could be measured.
_CHANCE_OF_A_NEW_TRUTH = 0.002
# On fewer examples, even free text can repeat itself by chance.
_FEWEST_EXAMPLES = 20
# A member whose wrong labels run to more characters than this answers in free text.
_MOST_STRAY_TEXT = 2_000
# On an open scale, new confidences may pass the recorded ones. Another unit moves them tenfold or more.
_HEADROOM = 3
# Arithmetic in single precision can pass the end of a closed scale by this much.
_ROUNDING = 1e-4
# Stands for infinity, which JSON cannot hold.
_HUGE = 1e300


class ConfidenceRange(Config):
    """The least and the greatest confidence that were recorded."""

    low: float
    high: float
    percent: bool
    """Whether they were so far above 1 that a fraction must be a mistake."""

    def admits(self, confidence: float | Floats) -> NDArray[np.bool_]:
        """Whether a confidence is on the same scale. NaN is not."""
        if self.low >= 0 and self.high <= 1:
            least, most = 0.0, 1.0
        elif self.high <= 0:
            least, most = -math.inf, 0.0
        else:
            least = -math.inf if self.low == -_HUGE else min(0.0, _HEADROOM * self.low)
            most = math.inf if self.high == _HUGE else _HEADROOM * self.high
        within = (confidence >= least - _ROUNDING) & (confidence <= most + _ROUNDING)
        return within & ((confidence <= 0) | (confidence > 1)) if self.percent else within  # type: ignore[return-value]

    def __str__(self) -> str:
        low, high = (end * math.inf if abs(end) == _HUGE else end for end in (self.low, self.high))
        return f"from {low:.3g} to {high:.3g}"


class Form(Config):
    """What one member's recorded answers were like. Confidences that the rule ignores are left out."""

    labels: list[str] | None
    """The truths, and any other label that it gave. None for free text."""
    answered: _Share
    """The share of the examples that it answered."""
    with_confidence: _Share
    with_probabilities: _Share
    """Shares of its answers."""
    confidences: ConfidenceRange | None

    def __str__(self) -> str:
        parts = ["free text" if self.labels is None else "a label"]
        parts += [f"a confidence {self.confidences}"] if self.confidences else []
        parts += ["probabilities"] if self.with_probabilities else []
        return " and ".join(parts)


def recorded_forms(pool: Pool, names: Sequence[str], *, with_soft_outputs: bool) -> dict[str, Form]:
    answered = pool._answered()
    assert answered is not None
    truths = _closed_truths(pool, answered.truth)
    forms = {}
    for name in names:
        (member,) = pool.positions(name)
        if pool.sparse:
            answers = Answers(pool.sparse.codes[pool.sparse.members == member])
        else:
            assert pool.votes is not None
            answers = pool.votes.answers(member) if with_soft_outputs else Answers(pool.votes.codes[member])
        forms[name] = _form_of(answers, answered.labels, truths)
    return forms


def has_probabilities(answers: Answers, codes: Collection[int] | None) -> NDArray[np.bool_]:
    """By row: whether any of these labels has one. None stands for all labels."""
    if answers.probabilities is None:
        return np.zeros(len(answers.values), dtype=bool)
    counted = [codes is None or code in codes for code in answers.listed]
    return np.asarray(~np.isnan(answers.probabilities) @ np.array(counted, dtype=bool))


def _closed_truths(pool: Pool, truth: Ints) -> set[int] | None:
    """The codes that a truth can have; None if new ones may still turn up."""
    if declared := pool._reading.labels:
        return set(range(len(declared)))
    counts = np.bincount(truth[truth >= 0])
    is_settled = np.count_nonzero(counts == 1) <= _CHANCE_OF_A_NEW_TRUTH * counts.sum()
    is_closed = is_settled and np.count_nonzero(counts) <= limits.CLOSED_LABELS.most
    return set(np.flatnonzero(counts).tolist()) if is_closed and counts.sum() >= _FEWEST_EXAMPLES else None


def _form_of(answers: Answers, labels: Sequence[str], truths: set[int] | None) -> Form:
    given = answers.values >= 0
    codes = None
    if truths is not None:
        strays = set(np.unique(answers.values[given]).tolist()) - truths
        codes = truths | strays if sum(len(labels[code]) for code in strays) <= _MOST_STRAY_TEXT else None
    confidences = np.empty(0) if answers.confidence is None else answers.confidence[given]
    confidences = confidences[~np.isnan(confidences)].astype(float).clip(-_HUGE, _HUGE)
    count = int(given.sum())
    return Form(
        labels=None if codes is None else sorted(labels[code] for code in codes),
        answered=count / max(1, len(given)),
        with_confidence=len(confidences) / max(1, count),
        with_probabilities=np.count_nonzero(has_probabilities(answers, codes) & given) / max(1, count),
        confidences=_range_of(confidences) if confidences.size else None,
    )


def _range_of(confidences: Floats) -> ConfidenceRange:
    has_fractions = ((confidences != 0) & (confidences <= 1)).any()
    # Ratings out of five or ten, and margins, come too near to 1 for a fraction to stand out.
    percent = bool(np.median(confidences) > 10 and not has_fractions)
    return ConfidenceRange(low=confidences.min(), high=confidences.max(), percent=percent)
