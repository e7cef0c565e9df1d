"""Whether a table's column `score` is credit for each answer. Classifiers call their confidence so too."""

import numpy as np

from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._formats.logs.joining import Joined

# Free text seldom equals its reference, and seldom comes twice. Labels do far more often than this.
_OFTEN_EXACT = 0.1
_OFTEN_REPEATED = 0.5


def doubtful_members(joined: Joined) -> list[str]:
    return [
        name
        for name, member in joined.members.items()
        if "score" in member.figures and any(run.setup.scores_may_be_confidences for run in member.runs)
    ]


def are_confidences(joined: Joined, names: list[str]) -> bool:
    # Both are members × examples.
    scores = np.array([joined.members[name].figures["score"] for name in names])
    labels = np.array([joined.members[name].labels for name in names])
    is_known = ~np.isnan(scores) & (labels != ABSTAIN)
    if not is_known.any() or set(np.unique(scores[is_known])) == {0, 1}:
        return False
    if (joined.first_forms == ABSTAIN).all():
        return _repeat(labels) and _are_probabilities(scores)
    is_exact = (labels == joined.first_forms) & is_known
    are_labels = is_exact.sum() >= _OFTEN_EXACT * is_known.sum() or (is_exact.any() and _repeat(labels))
    return bool(are_labels and not (_top_scores(scores[is_exact], scores) and _go_by_answer(labels, scores)))


def _repeat(labels: Ints) -> bool:
    """Whether each member mostly gives answers that it gave before, of several kinds."""
    distinct = max(len(np.unique(own)) for own in labels)
    return bool(1 < distinct <= _OFTEN_REPEATED * labels.shape[1])


def _are_probabilities(scores: Floats) -> bool:
    """A rubric from 0 to 1 has a few steps, such as 0, ½ and 1."""
    values = np.unique(scores[~np.isnan(scores)])
    return bool(values[0] > 0 and values[-1] <= 1 and len(values) > 2)


def _top_scores(of_exact: Floats, scores: Floats) -> bool:
    """Credit is given in full for an exact answer, and for some other answer it is not."""
    top = np.nanmax(scores)
    return bool(top % 1 == 0 and np.nanmin(scores) < top and (of_exact == top).all())


def _go_by_answer(labels: Ints, scores: Floats) -> bool:
    """Whether members with the same answer to an example get the same score, as they would credit."""
    order = np.argsort(labels, axis=0)
    is_same_answer = np.diff(np.take_along_axis(labels, order, axis=0), axis=0) == 0
    gaps = np.abs(np.diff(np.take_along_axis(scores, order, axis=0), axis=0))
    return not (gaps[is_same_answer] > 0).any()
