"""A prior that takes members to err independently until enough examples show how they really combine.

With few examples, some subset always fits them by luck. The independent model estimates least, so it is the
safest guide there. It counts as a fixed number of imagined examples, and fades as real ones accumulate.
"""

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.objectives.weighted._records import Records

_IMAGINED_ANSWERS = 40
_MOST_CLASSES = 10
# Enough to see how often a member would be right by luck, from the labels that it likes to give.
_ROWS_FOR_HABITS = 3000


def imagined_examples(records: Records) -> float:
    """Enough for the mean member to answer a fixed number of them. A sparse table says little of each."""
    return _IMAGINED_ANSWERS * records.examples / max(1.0, float(records.answered.mean()))


def error_factors(votes: plugin.Votes, records: Records, accuracy: Floats) -> Floats:
    """By what factor each independent member would shrink the error: its Bhattacharyya coefficient."""
    frequency = np.append(np.bincount(votes.truth, records.weights, len(votes.labels)) / records.examples, 0)
    right, answered = accuracy * records.answered, records.answered
    rows = records.rows[:_ROWS_FOR_HABITS]
    counts = np.ones(len(rows)) if records.weights is None else records.weights[rows]
    given = votes.codes.take(rows, axis=1)
    by_luck = answered * [frequency.take(own) @ counts / (counts @ (own >= 0) + 1e-300) for own in given]
    classes = int(np.clip(np.count_nonzero(frequency), 2, _MOST_CLASSES))
    # Measured against luck, so that always naming the commonest label earns nothing.
    skill = ((right - by_luck) / (answered - by_luck + 1)).clip(-1 if classes == 2 else 0, 1)
    accuracy = (1 + skill * (classes - 1)) / classes
    wrong = (1 - accuracy) / (classes - 1)
    when_answering = 2 * np.sqrt(accuracy * wrong) + (classes - 2) * wrong
    return np.asarray(1 - answered / records.examples * (1 - when_answering))
