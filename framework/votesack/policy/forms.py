"""The form that each member's answers had in the votes, and the screen that holds its replies against that.

A label that is out of form abstains. A confidence or probabilities that are out of form are dropped, so that
the label counts as a bare one.
"""

import math
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack.config import Config
from votesack.data.answer import ABSTAIN, Answer, Answers
from votesack.data.examples import closed_truths
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.errors import listed, quoted
from votesack.plugin.answer_format import Matching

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
    answered = pool.replies or pool.sparse
    assert answered is not None
    answers, mistakes = {}, []
    for name in names:
        (member,) = pool.positions(name)
        if pool.sparse:
            entries = pool.sparse.members == member
            given = Answers(pool.sparse.codes[entries])
            truth = answered.truth[pool.sparse.examples[entries]]
        else:
            given = pool.answers(member) if reads_details else Answers(pool.answers(member).values)
            truth = answered.truth
        answers[name] = given
        mistakes.append(given.values[(given.values != truth) & (given.values >= 0) & (truth >= 0)])
    declared = pool.reading.labels
    truths = set(range(len(declared))) if declared else None
    if not (declared or Matching(pool.reading.match).extracts):
        truths = _enforceable_truths(answered.truth, pool.groups, mistakes)
    return {name: _form_of(answers[name], answered.labels, truths, bool(declared)) for name in names}


def has_probabilities(answers: Answers, codes: Collection[int] | None) -> NDArray[np.bool_]:
    """By row: whether any of these labels has one. None stands for all labels."""
    if answers.probabilities is None:
        return np.zeros(len(answers.values), dtype=bool)
    counted = [codes is None or code in codes for code in answers.listed]
    if not (is_missing := np.isnan(answers.probabilities)).any():
        return np.full(len(answers.values), any(counted))
    return np.asarray(~is_missing @ np.array(counted, dtype=bool))


def _enforceable_truths(truth: Ints, groups: Ints | None, mistakes: list[Ints]) -> set[int] | None:
    """The closed set of truths, if it is so certain that a reply outside it may be distrusted."""
    known = truth >= 0
    # Within a group, a truth counts once.
    seen = truth[known] if groups is None else np.unique([truth[known], groups[known]], axis=1)[0]
    if len(seen) < _FEWEST_EXAMPLES:
        return None
    if (codes := closed_truths(seen, _LOSS_IN_NOISE / math.sqrt(len(seen)))) is None:
        return None
    if len(codes) > _OBVIOUS_CLASSES:
        confused = np.isin(np.concatenate(mistakes), codes)
        if confused.sum() <= _NEARLY_ALL * len(confused):
            return None
    return set(codes.tolist())


def _codes_among(values: Ints) -> set[int]:
    return set(np.bincount(values[values >= 0]).nonzero()[0].tolist())


def _form_of(answers: Answers, labels: Sequence[str], truths: set[int] | None, is_declared: bool) -> Form:
    given = answers.values >= 0
    codes = None
    if truths is not None:
        strays = _codes_among(answers.values) - truths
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


class Flaw(IntEnum):
    """What is wrong with a reply. Where several things are, the highest counts."""

    NONE = 0
    UNTESTED = 1
    """It is in form, but not of the kind that a promise's test rested on."""
    NO_PROBABILITIES = 2
    NO_CONFIDENCE = 3
    OTHER_SCALE = 4
    OTHER_LABEL = 5


class Screen:
    """Checks one member's replies. Without a form, as from an old file, only declared labels are checked."""

    def __init__(
        self,
        name: str,
        form: Form | None,
        valid: Sequence[str] | None,
        *,
        reads_details: bool,
        warns: bool,
        quotes: bool,
    ) -> None:
        self._name = name
        self._form = form or _ANY_FORM
        self._quotes = quotes
        labels = valid or self._form.labels
        self._labels = None if labels is None else frozenset(labels)
        self._listed_labels = listed(sorted(self._labels or ()), 6)
        self._checks_soft_outputs = form is not None and reads_details
        is_seldom_blank = 1 - self._form.answered < RARE
        self._blank = Flaw.UNTESTED if is_seldom_blank else Flaw.NONE
        # Answers outside the declared labels were recorded as blanks.
        self._stray = Flaw.NONE if valid and not is_seldom_blank else Flaw.OTHER_LABEL
        self._no_confidence = _gap(self._form.with_confidence, Flaw.NO_CONFIDENCE)
        self._no_probabilities = _gap(self._form.with_probabilities, Flaw.NO_PROBABILITIES)
        self._warned: set[Flaw] = set() if warns else set(Flaw)

    def one(self, answer: Answer) -> tuple[Answer, Flaw, str | None]:
        """The answer to use, its flaw, and a sentence if it is out of form."""
        if answer.label is None:
            return answer, self._blank, None
        trusted, flaw = answer, Flaw.NONE
        if self._labels is not None and answer.label not in self._labels:
            trusted, flaw = Answer(cost=answer.cost), self._stray
        elif self._checks_soft_outputs:
            scale, confidence, chances = self._form.confidences, answer.confidence, answer.probabilities
            if not chances or (self._labels is not None and self._labels.isdisjoint(chances)):
                flaw = self._no_probabilities
            if flaw > Flaw.UNTESTED or not self._form.with_probabilities:
                chances = None
            if scale is None:
                confidence = None
            elif confidence is None:
                flaw = max(flaw, self._no_confidence)
            elif not scale.admits(confidence):
                confidence, flaw = None, Flaw.OTHER_SCALE
            if confidence is not answer.confidence or chances is not answer.probabilities:
                trusted = Answer(answer.label, confidence, chances, answer.cost, answer.fingerprint)
        sentence = self._reported(flaw, answer.label, answer.confidence) if flaw > Flaw.UNTESTED else None
        return trusted, flaw, sentence

    def many(
        self, answers: Answers, labels: Sequence[str]
    ) -> tuple[Answers, NDArray[np.int8], dict[int, str]]:
        """`one` for each row, with the sentences by their place. `labels` spell the codes."""
        values, scale = answers.values, self._form.confidences
        given = np.broadcast_to(np.nan, len(values)) if answers.confidence is None else answers.confidence
        flaws = np.zeros(len(values), dtype=np.int8)
        codes = None
        if self._labels is not None:
            codes = {code for code in answers.listed if code >= 0 and labels[code] in self._labels}
        if self._checks_soft_outputs:
            confidence = chances = None
            if self._form.with_probabilities:
                flaws[~has_probabilities(answers, codes)] = self._no_probabilities
                chances = answers.probabilities
                if chances is not None and (dropped := flaws > Flaw.UNTESTED).any():
                    chances = np.where(dropped[:, np.newaxis], np.nan, chances)
            if scale is not None:
                missing, admitted = np.isnan(given), scale.admits(given)
                flaws[missing] = flaws[missing].clip(self._no_confidence)
                flaws[~missing & ~admitted] = Flaw.OTHER_SCALE
                confidence = np.where(admitted, given, np.nan)
            answers = replace(answers, confidence=confidence, probabilities=chances)
        flaws[values < 0] = self._blank
        if (trusted := self.without_strays(values, labels)) is not values:
            flaws[trusted != values] = self._stray
            answers = replace(answers, values=trusted)
        flawed = np.flatnonzero(flaws > Flaw.UNTESTED).tolist()
        sentences = {row: self._reported(Flaw(flaws[row]), labels[values[row]], given[row]) for row in flawed}
        return answers, flaws, sentences

    def without_strays(self, values: Ints, labels: Sequence[str]) -> Ints:
        """The codes, with an abstention for each label that is out of form."""
        if self._labels is None:
            return values
        strays = [code for code in _codes_among(values) if labels[code] not in self._labels]
        return np.where(np.isin(values, strays), ABSTAIN, values) if strays else values

    def _reported(self, flaw: Flaw, label: str, confidence: float | None) -> str:
        """The sentence for a reply. The first with each flaw is also a warning."""
        if flaw is Flaw.OTHER_LABEL:
            what = f"{quoted(label)}, which" if self._quotes else "something that"
            fault = f"answered {what} is none of {self._listed_labels}; it counts as no answer"
        elif flaw is Flaw.OTHER_SCALE:
            recorded = f"its recorded ones run {self._form.confidences}"
            fault = f"gave the confidence {confidence:g}, but {recorded}; it is ignored"
        elif flaw is Flaw.NO_CONFIDENCE:
            fault = "gave no confidence, unlike its recorded answers"
        else:
            fault = "gave no probabilities for its labels, unlike its recorded answers"
        sentence = f"{quoted(self._name)} {fault}."
        if flaw not in self._warned:
            self._warned.add(flaw)
            # No line of the caller's is to blame, so none is named.
            warnings.warn_explicit(sentence, UserWarning, "votesack", 0)
        return sentence


_ANY_FORM = Form.model_construct(
    labels=None, answered=0, with_confidence=0, with_probabilities=0, confidences=None, malformed=0
)


def _gap(share_given: float, if_rare: Flaw) -> Flaw:
    """The flaw of a reply that lacks what this share of the recorded answers had.

    A promise is about the mix of replies that it was tested on. If those that lack a confidence were the
    lesser part, it says nothing of a member that stops giving any.
    """
    if 1 - share_given < RARE:
        return if_rare
    return Flaw.UNTESTED if share_given > 0.5 else Flaw.NONE
