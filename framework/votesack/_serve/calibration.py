"""The chance that a decision is right, from the answers seen so far. It suits any rule on labels."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack._data.answer import Answer
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._interfaces.rule import Verdict, Verdicts
from votesack._plugin.config import Config
from votesack._serve.batches import Metered

_Figure = Annotated[float, Field(ge=-1e6, le=1e6)]
_EDGE = 1e-6
# Standard deviations of the prior: for what all members or labels share, and for how one may differ.
_SHARED, _OWN = 2.0, 0.3


class Calibration(Config):
    """logit(confidence) = intercept + slope · logit(the rule's own) + a term for each member's answer."""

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

    def many(self, verdicts: Verdicts, batch: Metered) -> Floats:
        by_code = np.array(
            [*(self.by_label.get(label, 0) for label in batch.labels), 0] if self.by_label else [0]
        )
        scores = (
            self.intercept + self.slope * _logits(verdicts) + by_code[verdicts.values if self.by_label else 0]
        )
        for name, rows, values in batch.heard:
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
        sure = confidence[decided].clip(_EDGE, 1 - _EDGE)
        chances[decided] = np.minimum(
            chances[decided] * (1 - sure)[:, np.newaxis], sure[:, np.newaxis] * (1 - _EDGE)
        )
        chances[decided, decisions[decided]] = sure
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))


def _logits(verdicts: Verdicts) -> Floats:
    if verdicts.confidence is None:
        return np.zeros(len(verdicts.values))
    own = np.nan_to_num(verdicts.confidence, nan=0.5).clip(_EDGE, 1 - _EDGE)
    return np.asarray(np.log(own / (1 - own)))


def fit_calibration(
    verdicts: Verdicts,
    batch: Metered,
    truth: Ints,
    weights: Floats,
    members: Sequence[str],
    labels: Mapping[int, str],
) -> Calibration:
    """A logistic regression of being right. `labels` are a closed set by their codes, if there is one."""
    classes = list(labels)
    decisions, size = verdicts.values, len(members)
    sides, place_of = np.zeros((2, size, len(truth))), {name: place for place, name in enumerate(members)}
    for name, rows, values in batch.heard:
        sides[(values != decisions[rows]).astype(int), place_of[name], rows] = values != ABSTAIN
    # Too many own terms would be slow to fit, and would hardly move.
    own = sides if size <= 64 else sides[:, :0]
    named = (decisions == np.array(classes, dtype=int)[:, np.newaxis])[: 64 if len(classes) <= 64 else 0]
    logits, rule_knows = _logits(verdicts), verdicts.confidence is not None
    features = np.vstack([np.ones(len(truth)), logits, sides.sum(axis=1), *own, named])
    # A rule's own confidence needs only a correction.
    spread = np.array([_SHARED] * 4 + [_OWN] * (len(features) - 4)) * (0.25 if rule_knows else 1)
    counted = weights / weights.mean() * (decisions != ABSTAIN)
    fitted = _logistic(features, logits, decisions == truth, counted, spread**-2).round(5)
    own_terms = fitted[4 : 4 + 2 * own.shape[1]].reshape(2, -1) if own.size else np.zeros((2, size))
    by_label = fitted[len(fitted) - len(named) :] if len(named) else np.zeros(len(classes))
    return Calibration(
        intercept=fitted[0],
        slope=1 + fitted[1],
        agreeing=dict(zip(members, (fitted[2] + own_terms[0]).round(5).tolist(), strict=True)),
        disagreeing=dict(zip(members, (fitted[3] + own_terms[1]).round(5).tolist(), strict=True)),
        by_label={labels[code]: term for code, term in zip(classes, by_label.tolist(), strict=True)},
        mistakes=_mistakes(decisions, truth, weights / weights.mean(), classes, len(batch.labels))
        if len(classes) and verdicts.probabilities is None
        else [],
    )


def _logistic(
    features: Floats, offsets: Floats, right: NDArray[np.bool_], weights: Floats, precision: Floats
) -> Floats:
    def loss(terms: Floats) -> float:
        return float(
            weights @ np.logaddexp(0, (offsets + terms @ features) * (1 - 2 * right))
            + precision @ terms**2 / 2
        )

    terms = np.zeros(len(features))
    for _ in range(30):
        chances = 0.5 + np.tanh((offsets + terms @ features) / 2) / 2
        slope = features @ (weights * (chances - right)) + precision * terms
        step = np.linalg.solve(
            (features * (weights * chances * (1 - chances))) @ features.T + np.diag(precision), slope
        )
        if slope @ step < 1e-3:
            break
        before = loss(terms)
        terms = next(
            (
                terms - length * step
                for length in 0.5 ** np.arange(20)
                if loss(terms - length * step) < before
            ),
            terms,
        )
    return terms


def _mistakes(
    decisions: Ints, truth: Ints, weights: Floats, classes: Sequence[int], labels: int
) -> list[list[float]]:
    size = len(classes)
    place = np.full(labels + 1, size)
    place[list(classes)] = np.arange(size)
    counts = np.zeros((size + 1, size + 1))
    np.add.at(counts, (place[decisions], place[truth]), weights * (decisions != truth))
    shares = np.bincount(place[truth], weights, size + 1)[:size] + 1
    smoothed = counts[:, :size] + size * shares / shares.sum()
    return cast(
        list[list[float]], (smoothed / smoothed.sum(axis=1, keepdims=True)).round(6).clip(1e-6).tolist()
    )
