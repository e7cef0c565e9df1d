"""Guards a member that is far ahead.

Among many weak members, some always happen to mend a few of its mistakes.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.objectives.weighted._independence import error_factors
from votesack_plugins.objectives.weighted._records import Records

FEW_EXAMPLES = 300
# Helpers count as weak while together they are worth less than this many leaders.
_WEAK = 0.85
# In standard errors: the lead over the leader that shows weak helpers to be of use all the same.
_PROVEN = 3.0
# Rounds of expectation and maximisation, and the imagined members of any accuracy that keep the prior wide.
_ROUNDS, _STRANGERS = 30, 0.5


def are_weak(votes: plugin.Votes, records: Records, helpers: Sequence[int], leader: int) -> bool:
    """The helpers' luck is taken out, but not the leader's: a single member that stands out sets no prior."""
    accuracy = _among_their_like(records.right, records.answered)
    accuracy[leader] = records.accuracy[leader]
    worth = -np.log(error_factors(votes, records, accuracy))
    return bool(worth[list(helpers)].sum() < _WEAK * worth[leader])


def is_proven(ours: NDArray[np.bool_], leaders: NDArray[np.bool_]) -> bool:
    """McNemar's test, on where each is right."""
    return bool(ours.sum() - leaders.sum() > _PROVEN * math.sqrt(np.count_nonzero(ours != leaders)))


def _among_their_like(right: Floats, answered: Floats) -> Floats:
    """Each member's posterior mean, under a smooth prior fitted to the pool itself.

    On few examples the members that look best are partly lucky. Those are pulled back to the many that are
    like them, while one that is far ahead of all stays there.
    """
    grid = np.linspace(0.005, 0.995, 100)
    logs = np.outer(right, np.log(grid)) + np.outer(answered - right, np.log1p(-grid))
    likelihood = np.exp(logs - logs.max(axis=1, keepdims=True))
    prior = np.full(len(grid), 1 / len(grid))
    for _ in range(_ROUNDS):
        posterior = likelihood * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = (posterior.sum(axis=0) + _STRANGERS / len(grid)) / (len(right) + _STRANGERS)
    return np.asarray(posterior @ grid)
