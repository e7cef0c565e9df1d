"""Chooses the model that suits a pool's labels."""

from typing import TypeAlias

import numpy as np

import votesack
from votesack import plugin
from votesack_plugins.objectives.weighted._closed import ClosedModel
from votesack_plugins.objectives.weighted._open import OpenModel
from votesack_plugins.objectives.weighted._records import Records

Model: TypeAlias = ClosedModel | OpenModel

_MOST_CLOSED_LABELS = 32
# Tables by label are slow and mostly noise past 32 labels, but probabilities and metrics need them.
_MOST_LABELS_WHEN_NEEDED = 256


def model_for(pool: votesack.Pool, goal: plugin.Goal, *, per_label: bool) -> Model:
    votes, records = pool.votes, Records(pool)
    assert votes is not None
    as_truth = np.bincount(votes.truth, minlength=len(votes.labels))
    as_vote = np.zeros(len(votes.labels) + 1, dtype=bool)
    for answers in votes.codes:
        if as_vote[:-1].all():
            break
        as_vote[answers] = True
    labels, closed = np.flatnonzero(as_vote[:-1] | (as_truth > 0) | votes.declared), False
    if len(labels) > _MOST_CLOSED_LABELS:
        # Few truths among many answers: the others are noise, unless new truths still keep turning up.
        labels, closed = np.flatnonzero(as_truth), True
    unsettled = closed and np.count_nonzero(as_truth == 1) > 0.01 * pool.examples
    needed = not goal.is_accuracy or any(own.probabilities is not None for own in votes.detailed.values())
    if needed and len(labels) <= 0.5 * pool.examples:
        unsettled = unsettled and np.count_nonzero(as_truth == 1) > 0.1 * pool.examples
    if unsettled or not 2 <= len(labels) <= (_MOST_LABELS_WHEN_NEEDED if needed else _MOST_CLOSED_LABELS):
        return OpenModel(votes, records)
    labels = labels[np.argsort(-as_truth[labels], kind="stable")]
    return ClosedModel(votes, records, labels, closed=closed, per_label=per_label)
