"""Finds families of members whose errors are correlated, without any truth.

If members err independently, the agreement C of two beyond chance is the product of their skills. So any
two others give a member's skill: s_i² = C_ik · C_il / C_kl. A family agrees far more than those skills
allow. So do good members that share the examples' difficulty, but they shade into the rest, where a family
stands apart.
"""

import math

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import SparseVotes, random_rows
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats

# A member's skill takes three others. Past the larger number, all those triples take too long.
_FEWEST_MEMBERS, _MOST_MEMBERS = 4, 300
# Members × examples in the sample. With 300 members, that still gives each kappa to about 0.02.
_CELLS = 600_000
# Among the many pairs of a sparse crowd, some agree by luck on fewer shared examples than this.
_FEWEST_SHARED = 50
# Rarer labels add next to nothing to the agreement by chance.
_COMMON_LABELS = 64
# The error correlations from which two members begin to count as one, and wholly do.
_UNRELATED, _COPIES = 0.3, 0.55
# How much farther than from each other a family's members are from anyone else.
_APART = 1.75


def family_weights(votes: SparseVotes, members: int) -> Floats:
    """One over the size of each member's family."""
    if not _FEWEST_MEMBERS <= members <= _MOST_MEMBERS:
        return np.ones(members)
    kappa, standard_error = _agreement(votes, members)
    correlation = _error_correlation(kappa, standard_error)
    membership = ((correlation - _UNRELATED) / (_COPIES - _UNRELATED)).clip(0, 1)
    membership *= _set_apart((1 - kappa).clip(0))
    np.fill_diagonal(membership, 1)
    return np.asarray(1 / membership.sum(axis=1))


def _error_correlation(kappa: Floats, standard_error: Floats) -> Floats:
    """Members × members. Each kappa is moved by its standard error toward the lower correlation."""
    members = len(kappa)
    high = (kappa + standard_error).clip(0)
    low = kappa - standard_error
    usable = (low > standard_error) & ~np.eye(members, dtype=bool)
    skills = np.ones(members)
    for member in range(members):
        others = np.arange(members) != member
        pairs = usable & np.outer(others, others)
        squared_skills = np.outer(high[member], high[member])[pairs] / low[pairs]
        skills[member] = math.sqrt(squared_skills.min(initial=0.999))
    return np.asarray((low - np.outer(skills, skills)) / np.sqrt(np.outer(1 - skills**2, 1 - skills**2)))


def _set_apart(distances: Floats) -> NDArray[np.bool_]:
    """Which pairs lie in one cluster that has a clear gap around it."""
    together = np.zeros(distances.shape, dtype=bool)
    for own, row in zip(together, distances, strict=True):
        order = np.argsort(row, kind="stable")
        # Each size at which the next member is much farther than the last, with two outsiders left at least.
        gaps = np.flatnonzero(row[order[2:-1]] > _APART * row[order[1:-2]])
        own[order[: gaps[-1] + 2 if gaps.size else 0]] = True
    return np.asarray(together & together.T)


def _agreement(votes: SparseVotes, members: int) -> Floats:
    """Cohen's kappa for each pair, on a sample of the examples that both answered, and its standard error."""
    sample = votes.take(random_rows(len(votes.truth), _CELLS // members))
    table = np.full((members, len(sample.truth)), ABSTAIN, dtype=np.int32)
    table[sample.members, sample.examples] = sample.codes
    answered = (table >= 0).astype(np.float32)
    met = (answered @ answered.T).astype(float)
    same = np.array([((table == own) & (own >= 0)).sum(axis=1) for own in table]) / met.clip(1)
    common = np.argsort(-np.bincount(votes.codes))[:_COMMON_LABELS]
    label_shares = np.array([(table == code).sum(axis=1) for code in common]) / answered.sum(axis=1).clip(1)
    chance = (label_shares.T @ label_shares).clip(max=0.999)
    standard_error = np.sqrt((same * (1 - same) + 1 / (met + 1)) / (met + 1)) / (1 - chance)
    return np.where(met >= _FEWEST_SHARED, [(same - chance) / (1 - chance), standard_error], [[[0]], [[1]]])
