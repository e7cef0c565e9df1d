"""Chooses the model that suits a pool's labels."""

from typing import TypeAlias

import numpy as np

import votesack
from votesack import plugin
from votesack_plugins.evidence._closed import ClosedModel
from votesack_plugins.evidence._open import OpenModel
from votesack_plugins.evidence._records import Records

Model: TypeAlias = ClosedModel | OpenModel


def model_for(pool: votesack.Pool, goal: plugin.Goal, *, per_label: bool) -> Model:
    """Among many labels the open model is quicker, but metrics and probabilities need the closed one."""
    votes = pool.votes
    assert votes is not None
    records = Records(pool)
    needs_labels = not goal.is_accuracy or any(
        own.probabilities is not None for own in votes.detailed.values()
    )
    labels = votes.used_labels()
    has_strays = len(labels) > plugin.FEW_LABELS
    if has_strays:
        closed = votes.closed_labels(lenient=needs_labels)
        if closed is None or (len(closed) > plugin.FEW_LABELS and not needs_labels):
            return OpenModel(votes, records)
        labels = closed
    if len(labels) < 2:
        return OpenModel(votes, records)
    truths = np.bincount(votes.truth, minlength=len(votes.labels))
    commonest_first = labels[np.argsort(-truths[labels], kind="stable")]
    return ClosedModel(votes, records, commonest_first, has_strays=has_strays, per_label=per_label)
