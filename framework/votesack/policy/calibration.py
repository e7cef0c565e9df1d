"""The calibrated confidence: the chance that a decision is right. It suits any rule on labels.

    logit(confidence) = intercept + slope · logit(the rule's own confidence) + by_label[decision]
                        + Σ agreeing[member], or disagreeing[member], over those who answered

The terms are a logistic regression of being right, shrunk toward the rule's own confidence.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack.config import Config
from votesack.data.answer import ABSTAIN, Answer
from votesack.data.types import Floats, Ints
from votesack.plugin.rule import Verdict, Verdicts
from votesack.statistics import LogisticRegression

Heard: TypeAlias = list[tuple[str, Ints, Ints]]
"""A batch's questions in turn: the member, the rows, and the values that it answered."""

_Figure = Annotated[float, Field(ge=-1e6, le=1e6)]
# Keeps a probability's logit finite.
_EDGE = 1e-6
# Standard deviations of the prior: for what all members or labels share, and for how one may differ.
_SHARED_SD, _OWN_SD = 2.0, 0.3
# A rule's own confidence needs only a correction, so the prior narrows by this factor.
_CORRECTION = 0.25
# More members or labels than this get no terms of their own, which would be slow to fit and hardly move.
_MOST_OWN_TERMS = 64


class Calibration(Config):
    """The fitted parameters of the calibrated confidence."""

    intercept: _Figure
    slope: _Figure
    agreeing: dict[str, _Figure]
    disagreeing: dict[str, _Figure]
    by_label: dict[str, _Figure]
    """Added for that decision. For a rule without probabilities, its keys are the closed set of labels."""
    mistakes: list[list[Annotated[float, Field(gt=0, le=1)]]]
    """For those labels: where the truth lies if the decision is wrong, with a last row for no decision."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.by_label)
        if self.mistakes and [len(row) for row in self.mistakes] != [size] * (size + 1):
            raise ValueError("mistakes must have a row and a column for each label, and one more row")
        return self

    def one(self, verdict: Verdict, answers: Mapping[str, Answer]) -> float:
        score = self.intercept + self.by_label.get(cast(str, verdict.label), 0)
        if verdict.confidence is not None:
            own = min(max(verdict.confidence, _EDGE), 1 - _EDGE)
            score += self.slope * math.log(own / (1 - own))
        for name, answer in answers.items():
            if answer.label is not None:
                score += (self.agreeing if answer.label == verdict.label else self.disagreeing)[name]
        return 0.5 + math.tanh(score / 2) / 2

    def many(self, verdicts: Verdicts, heard: Heard, labels: Sequence[str]) -> Floats:
        """`one` for each row. `labels` spell the codes."""
        scores = self.intercept + self.slope * _logits(verdicts)
        if self.by_label:
            scores += np.array([*(self.by_label.get(label, 0) for label in labels), 0])[verdicts.values]
        for name, rows, values in heard:
            term = np.where(values == verdicts.values[rows], self.agreeing[name], self.disagreeing[name])
            scores[rows] += term * (values != ABSTAIN)
        return np.asarray(0.5 + np.tanh(scores / 2) / 2)

    def probabilities(self, decisions: Ints, confidence: Floats) -> Floats:
        """For decisions as places among its labels. No other label passes the decided one."""
        size = len(self.by_label)
        decided = np.flatnonzero((decisions >= 0) & (decisions < size))
        chances = np.array(self.mistakes)[np.where(decisions < size, decisions, ABSTAIN)]
        chances[decided, decisions[decided]] = 0
        chances /= chances.sum(axis=1, keepdims=True).clip(1e-300)
        own = confidence[decided, np.newaxis].clip(_EDGE, 1 - _EDGE)
        chances[decided] = np.minimum(chances[decided] * (1 - own), own * (1 - _EDGE))
        chances[decided, decisions[decided]] = own[:, 0]
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))


def _logits(verdicts: Verdicts) -> Floats:
    if verdicts.confidence is None:
        return np.zeros(len(verdicts.values))
    own = np.nan_to_num(verdicts.confidence, nan=0.5).clip(_EDGE, 1 - _EDGE)
    return np.asarray(np.log(own / (1 - own)))


def fit_calibration(
    verdicts: Verdicts,
    heard: Heard,
    truth: Ints,
    weights: Floats,
    members: Sequence[str],
    labels: Mapping[int, str],
) -> Calibration:
    """Fit it to a metered run. `labels` are a closed set by their codes, if there is one."""
    decisions = verdicts.values
    classes = list(labels)
    counts = weights / weights.mean()
    sides = _sides(decisions, heard, members)
    logits = _logits(verdicts)

    shared = np.vstack([np.ones(len(truth)), logits, sides.sum(axis=1)])
    by_member = sides.reshape(-1, len(truth))[: None if len(members) <= _MOST_OWN_TERMS else 0]
    by_label = decisions == np.array(classes if len(classes) <= _MOST_OWN_TERMS else [])[:, np.newaxis]
    prior_sd = np.repeat([_SHARED_SD, _OWN_SD], [len(shared), len(by_member) + len(by_label)])
    trials = counts * (decisions != ABSTAIN)
    fitted = LogisticRegression(
        features=np.vstack([shared, by_member, by_label]),
        prior_sd=prior_sd if verdicts.confidence is None else prior_sd * _CORRECTION,
        hits=trials * (decisions == truth),
        trials=trials,
        offsets=logits,
    ).fit()

    (intercept, slope, *by_side), member_terms, label_terms = np.split(
        fitted.round(5), np.cumsum([len(shared), len(by_member)])
    )
    own_terms = member_terms.reshape(2, -1) if member_terms.size else np.zeros((2, len(members)))
    agreeing, disagreeing = (np.c_[by_side] + own_terms).round(5).tolist()
    needs_mistakes = classes and verdicts.probabilities is None
    return Calibration(
        intercept=intercept,
        slope=1 + slope,
        agreeing=dict(zip(members, agreeing, strict=True)),
        disagreeing=dict(zip(members, disagreeing, strict=True)),
        by_label=dict.fromkeys(labels.values(), 0.0) | dict(zip(labels.values(), label_terms, strict=False)),
        mistakes=_mistakes(decisions, truth, counts, classes) if needs_mistakes else [],
    )


def _sides(decisions: Ints, heard: Heard, members: Sequence[str]) -> NDArray[np.bool_]:
    """2 × members × examples: who agreed with the decision, and who disagreed."""
    place_of = {name: place for place, name in enumerate(members)}
    answers = np.full((len(members), len(decisions)), ABSTAIN, dtype=np.int32)
    for name, rows, values in heard:
        answers[place_of[name]][rows] = values
    agrees = answers == decisions
    return np.asarray(np.array([agrees, ~agrees]) & (answers != ABSTAIN))


def _mistakes(decisions: Ints, truth: Ints, weights: Floats, classes: Sequence[int]) -> list[list[float]]:
    """P(truth | a wrong decision), with one pseudo-count a label, shared out as the truths are."""
    size = len(classes)
    # The last entry is for no decision.
    place = np.full(max(int(decisions.max()), int(truth.max()), *classes) + 2, size)
    place[list(classes)] = np.arange(size)
    counts = np.zeros((size + 1, size + 1))
    np.add.at(counts, (place[decisions], place[truth]), weights * (decisions != truth))
    shares = np.bincount(place[truth], weights, size + 1)[:size] + 1
    smoothed = counts[:, :size] + size * shares / shares.sum()
    smoothed /= smoothed.sum(axis=1, keepdims=True)
    return cast(list[list[float]], smoothed.round(6).clip(1e-6).tolist())
