"""A prior that takes members to err independently until enough examples show how they really combine.

With few examples, some subset always fits them by luck. The independent model estimates least, so it is the
safest guide there. It counts as a fixed number of imagined examples, and fades as real ones accumulate.
"""

import numpy as np

import votesack
from votesack import Floats

IMAGINED_EXAMPLES = 40
_MOST_CLASSES = 10


def error_factors(votes: votesack.Votes) -> Floats:
    """By what factor each independent member would shrink the error: its Bhattacharyya coefficient."""
    frequency = np.append(np.bincount(votes.truth, minlength=len(votes.labels)) / len(votes.truth), 0)
    right, answered, by_luck = np.array(
        [
            (np.count_nonzero(it == votes.truth), np.count_nonzero(it >= 0), frequency[it].sum())
            for it in votes.codes
        ]
    ).T
    classes = int(np.clip(np.count_nonzero(frequency), 2, _MOST_CLASSES))
    # Measured against luck, so that always naming the commonest label earns nothing.
    skill = ((right - by_luck) / (answered - by_luck + 1)).clip(-1 if classes == 2 else 0, 1)
    accuracy = (1 + skill * (classes - 1)) / classes
    wrong = (1 - accuracy) / (classes - 1)
    when_answering = 2 * np.sqrt(accuracy * wrong) + (classes - 2) * wrong
    return np.asarray(1 - answered / len(votes.truth) * (1 - when_answering))
