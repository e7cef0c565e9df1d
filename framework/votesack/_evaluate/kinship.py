"""How many members each member effectively repeats, judged without any truth.

If members err independently, the agreement of two beyond chance is the product of their skills. So any two
others give a member's skill: s_i² = C_ik · C_il / C_kl. A family agrees far more than those skills
allow. So do good members that share the examples' difficulty, but they shade into the rest, where a family
stands apart.
"""

import math

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import SparseVotes, random_rows
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats

_MOST_MEMBERS = 300
_CELLS = 600_000
_FEWEST_SHARED = 50
# The correlations of errors from which two members begin to count as one, and wholly do.
_UNRELATED, _COPIES = 0.3, 0.55
# How much farther than from each other a family's members are from anyone else.
_APART = 1.75


def says_of(votes: SparseVotes, members: int) -> Floats:
    """One over the size of each member's family."""
    if not 4 <= members <= _MOST_MEMBERS:
        return np.ones(members)
    agreement, noise = _agreement(votes, members)
    high, low = (agreement + noise).clip(0), agreement - noise
    usable = (low > noise) & ~np.eye(members, dtype=bool)
    skills = np.ones(members)
    for member in range(members):
        others = np.arange(members) != member
        bounds = np.outer(high[member], high[member])[pairs := usable & np.outer(others, others)] / low[pairs]
        skills[member] = math.sqrt(bounds.min(initial=0.999))
    correlation = (low - np.outer(skills, skills)) / np.sqrt(np.outer(1 - skills**2, 1 - skills**2))
    kinship = ((correlation - _UNRELATED) / (_COPIES - _UNRELATED)).clip(0, 1)
    kinship *= _set_apart((1 - agreement).clip(0))
    np.fill_diagonal(kinship, 1)
    return np.asarray(1 / kinship.sum(axis=1))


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
    common = np.argsort(-np.bincount(votes.codes))[:64]
    habits = np.array([(table == code).sum(axis=1) for code in common]) / answered.sum(axis=1).clip(1)
    chance = (habits.T @ habits).clip(max=0.999)
    noise = np.sqrt((same * (1 - same) + 1 / (met + 1)) / (met + 1)) / (1 - chance)
    # Among the many pairs of a sparse crowd, some agree on their few shared examples by luck.
    return np.where(met >= _FEWEST_SHARED, [(same - chance) / (1 - chance), noise], [[[0]], [[1]]])
