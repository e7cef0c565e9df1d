"""Guards a member that is far ahead on few examples.

Among many weak members, some always happen to mend a few of its mistakes. So it stands alone if its helpers
are weak beside it, and the examples do not prove them of use all the same. A member's strength is −log of its
factor in `_independence`. The helpers were picked for looking good, so their accuracies are shrunk first.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.evidence._records import Records
from votesack_plugins.objectives._independence import error_factors

FEW_EXAMPLES = 300
"""A heuristic: from here on, an accuracy is known to about 2.5 points, and the score tells luck from help."""
# Helpers are weak while together they have less than this part of the leader's strength. At 1, real helpers
# are lost too often; at 0, the leader of the few-rows benchmark loses 1.5 points to lucky ones.
_WEAK = 0.85
# In standard errors. The helpers are the best of many subsets, so the usual 2 would be too easy.
_PROVEN = 3.0
# Rounds of expectation–maximisation, and the pseudo-count of members that keeps the fitted prior wide.
_ROUNDS, _PSEUDO_MEMBERS = 30, 0.5
_ACCURACIES = np.linspace(0.005, 0.995, 100)


def are_weak(votes: plugin.Votes, records: Records, helpers: Sequence[int], leader: int) -> bool:
    accuracy = _posterior_accuracy(records.right, records.answered)
    # One member that stands out would set its own prior.
    accuracy[leader] = records.accuracy[leader]
    strength = -np.log(error_factors(votes, records, accuracy))
    return bool(strength[list(helpers)].sum() < _WEAK * strength[leader])


def is_proven_better(ensemble_right: NDArray[np.bool_], leader_right: NDArray[np.bool_]) -> bool:
    """McNemar's test. It saves a helper that is seldom right but tells much, as with mixed-up labels."""
    lead = ensemble_right.sum() - leader_right.sum()
    return bool(lead > _PROVEN * math.sqrt(np.count_nonzero(ensemble_right != leader_right)))


def _posterior_accuracy(right: Floats, answered: Floats) -> Floats:
    """Nonparametric empirical Bayes: each member's mean under a prior that is fitted to the whole pool.

    Unlike a beta prior, it shrinks the lucky toward the many that are like them, and not toward the leader.
    """
    # Members × accuracies.
    logs = np.outer(right, np.log(_ACCURACIES)) + np.outer(answered - right, np.log1p(-_ACCURACIES))
    likelihood = np.exp(logs - logs.max(axis=1, keepdims=True))
    prior = np.ones(len(_ACCURACIES))
    for _ in range(_ROUNDS):
        posterior = likelihood * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = posterior.sum(axis=0) + _PSEUDO_MEMBERS / len(_ACCURACIES)
    return np.asarray(posterior @ _ACCURACIES)
