"""What one weight for each member cannot express: that related members confuse the same labels.

    score[k] += Σ_j correction[k, j] · feature[j],          correction ~ Normal(0, SD²)

The features are each member's answer, one-hot, and that answer's strength. This is a softmax regression on
top of the vote. It is kept only where the examples show that it is needed.
"""

from collections.abc import Mapping

import numpy as np

from votesack.plugin import Ints
from votesack_plugins.evidence._soft_outputs import rounded
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.rules._subset_vote import Correction, Evidence, SubsetVote

# In log odds. Anything from 0.2 to 0.5 does about as well.
_SD = 0.3
# With more labels, each confusion is too rare to learn, and the terms grow with their square.
_MOST_LABELS = 12
# More steps no longer change the accuracy.
_STEPS = 3
# The Hessian is the dear part, and is needed only roughly.
_HESSIAN_ROWS = 2000
# The Hessian leaves out how labels compete, so full steps would overshoot: twofold with two labels.
_DAMPING, _DAMPING_FOR_TWO = 0.7, 0.5
# The part of the Occam factor that the fit must gain. The vote has fitted part of the noise already, so the
# whole factor would reject corrections that do help on new examples.
_PART_OF_OCCAM = 0.35


def corrections_for(
    vote: SubsetVote, heard: Mapping[str, Evidence], truth: Ints, counts: Floats32 | None
) -> dict[str, Correction]:
    """By member; empty if the vote does as well without."""
    labels = np.arange(len(vote.bias))[:, np.newaxis]
    is_one_bare_member = len(vote.weights) == 1 and not heard[next(iter(vote.weights))].strength.any()
    if len(labels) > _MOST_LABELS or is_one_bare_member:
        return {}
    # Members × features × examples.
    features = np.empty((len(vote.weights), len(labels) + 1, len(truth)), dtype=np.float32)
    for own, name in zip(features, vote.weights, strict=True):
        own[:-1] = heard[name].codes == labels
        own[-1] = heard[name].strength
    counts = np.ones(len(truth), dtype=np.float32) if counts is None else counts
    fitted = _fitted(vote.scores(heard).astype(np.float32), features.reshape(-1, len(truth)), truth, counts)
    if fitted is None:
        return {}
    return {
        name: Correction(by_answer=rounded(own[:-1]), by_strength=rounded(own[-1]))
        for name, own in zip(vote.weights, np.split(fitted.T.astype(float), len(vote.weights)), strict=True)
    }


def _fitted(scores: Floats32, features: Floats32, truth: Ints, counts: Floats32) -> Floats32 | None:
    """Labels × features, by Newton's method with one block of the Hessian for each label."""
    is_true = (truth == np.arange(len(scores))[:, np.newaxis]).astype(np.float32)
    chances = _softmax(scores)
    variances = chances * (1 - chances) * counts
    descent = ((is_true - chances) * counts) @ features.T
    if not _is_needed(descent, variances @ np.square(features).T):
        return None
    few = np.s_[:, :_HESSIAN_ROWS]
    hessians = np.array([(features[few] * own) @ features[few].T for own in variances[few]])
    hessians *= counts.sum() / counts[:_HESSIAN_ROWS].sum()
    damping = _DAMPING if len(scores) > 2 else _DAMPING_FOR_TWO
    inverses = np.linalg.inv(hessians / damping + np.eye(len(features)) / _SD**2).astype(np.float32)
    terms: Floats32 = np.einsum("kij,kj->ki", inverses, descent)
    for _ in range(_STEPS - 1):
        descent = ((is_true - _softmax(scores + terms @ features)) * counts) @ features.T - terms / _SD**2
        terms += np.einsum("kij,kj->ki", inverses, descent)
    return terms


def _is_needed(gradient: Floats32, hessian_diagonal: Floats32) -> bool:
    """A score test, which needs no fit: what each term alone would gain, against its Occam factor."""
    gain = (gradient**2 / (hessian_diagonal + _SD**-2)).sum()
    return bool(gain > _PART_OF_OCCAM * np.log1p(hessian_diagonal * _SD**2).sum())


def _softmax(scores: Floats32) -> Floats32:
    odds = np.exp(scores - scores.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))
