"""The form that each member's answers had in the votes, which its replies must keep to."""

import math
from collections.abc import Collection, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack._data.answer import Answers
from votesack._data.closed_labels import closed_truths
from votesack._data.pool import Pool
from votesack._data.types import Floats, Ints
from votesack._plugin.config import Config

_Share = Annotated[float, Field(ge=0, le=1)]

RARE = 0.01
"""What a member did less often than this is no part of its form: one odd cell must not switch a check off."""
# Distrusting new labels may cost this part of 1 / √examples, which is about the noise of any accuracy.
_LOSS_IN_NOISE = 0.1
# On fewer examples, even free text can repeat itself by chance.
_FEWEST_EXAMPLES = 20
# More truths than this may recur only because questions were repeated. They are a closed set if nearly all
# wrong answers are among them too.
_OBVIOUS_CLASSES, _NEARLY_ALL = 10, 0.9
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
    takes_fractions: bool
    """Not so for percentages and ratings, where a value between 0 and 1 must be on another scale."""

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
        if not self.takes_fractions:
            within &= (confidence <= 0) | (confidence > 1) | ((confidence == 1) & (self.low <= 1))
        return within  # type: ignore[return-value]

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
    malformed: _Share
    """The share of the recorded replies, all of rare kinds, that may themselves be out of this form."""

    def __str__(self) -> str:
        parts = ["free text" if self.labels is None else "a label"]
        parts += [f"a confidence {self.confidences}"] if self.confidences else []
        parts += ["probabilities"] if self.with_probabilities else []
        return " and ".join(parts)


def recorded_forms(pool: Pool, names: Sequence[str], *, reads_details: bool) -> dict[str, Form]:
    answered = pool._replies or pool.sparse
    assert answered is not None
    answers, mistakes = {}, []
    for name in names:
        (member,) = pool.positions(name)
        if pool.sparse:
            own = pool.sparse.members == member
            given, truth = Answers(pool.sparse.codes[own]), answered.truth[pool.sparse.examples[own]]
        else:
            given = pool.answers(member) if reads_details else Answers(pool.answers(member).values)
            truth = answered.truth
        answers[name] = given
        mistakes.append(given.values[(given.values != truth) & (given.values >= 0) & (truth >= 0)])
    declared = pool._reading.labels
    if declared:
        truths: set[int] | None = set(range(len(declared)))
    else:
        truths = _enforceable_truths(answered.truth, pool.groups, mistakes)
    return {name: _form_of(answers[name], answered.labels, truths, bool(declared)) for name in names}


def has_probabilities(answers: Answers, codes: Collection[int] | None) -> NDArray[np.bool_]:
    """By row: whether any of these labels has one. None stands for all labels."""
    if answers.probabilities is None:
        return np.zeros(len(answers.values), dtype=bool)
    counted = [codes is None or code in codes for code in answers.listed]
    return np.asarray(~np.isnan(answers.probabilities) @ np.array(counted, dtype=bool))


def _enforceable_truths(truth: Ints, groups: Ints | None, mistakes: list[Ints]) -> set[int] | None:
    """The closed set of truths, if it is so certain that a reply outside it may be distrusted."""
    known = truth >= 0
    # Within a group, a truth counts once.
    seen = truth[known] if groups is None else np.unique([truth[known], groups[known]], axis=1)[0]
    if len(seen) < _FEWEST_EXAMPLES:
        return None
    if (codes := closed_truths(seen, _LOSS_IN_NOISE / math.sqrt(len(seen)))) is None:
        return None
    confused = np.isin(np.concatenate(mistakes), codes)
    is_repetition = len(codes) > _OBVIOUS_CLASSES and confused.sum() <= _NEARLY_ALL * len(confused)
    return None if is_repetition else set(codes.tolist())


def _form_of(answers: Answers, labels: Sequence[str], truths: set[int] | None, is_declared: bool) -> Form:
    given = answers.values >= 0
    codes = None
    if truths is not None:
        strays = set(np.unique(answers.values[given]).tolist()) - truths
        codes = truths | strays if sum(len(labels[code]) for code in strays) <= _MOST_STRAY_TEXT else None
    confidences = np.empty(0) if answers.confidence is None else answers.confidence[given]
    confidences = confidences[~np.isnan(confidences)].astype(float).clip(-_HUGE, _HUGE)
    scale = _range_of(confidences) if confidences.size else None
    count = int(given.sum())
    answered, with_confidence = count / max(1, len(given)), len(confidences) / max(1, count)
    with_probabilities = np.count_nonzero(has_probabilities(answers, codes) & given) / max(1, count)
    oddities = [
        1 - with_confidence,
        1 - with_probabilities,
        # Answers outside the declared labels were recorded as blanks.
        1 - answered if is_declared else 0,
        1 - scale.admits(confidences).mean() if scale else 0,
    ]
    return Form(
        labels=None if codes is None else sorted(labels[code] for code in codes),
        answered=answered,
        with_confidence=with_confidence,
        with_probabilities=with_probabilities,
        confidences=scale,
        malformed=sum(share for share in oddities if share < RARE),
    )


def _range_of(confidences: Floats) -> ConfidenceRange:
    low, high = confidences.min(), confidences.max()
    are_whole = high > 1 and np.mean(confidences % 1 != 0) < RARE
    # Margins come too near to 1 for a fraction to stand out.
    are_large = np.median(confidences) > 10 and not ((confidences > 0) & (confidences < 1)).any()
    return ConfidenceRange(low=low, high=high, takes_fractions=not (are_whole or are_large))
