"""The error that a subset would have if its members erred independently.

    error ≤ Π_m factor[m],      factor[m] = Σ_vote √( P(vote | truth) · P(vote | another truth) )

This is Bhattacharyya's bound, for members that have one accuracy each. With few examples, some subset always
fits them by luck: the winner's curse. The independent model estimates least, so it is the safest guide there.
It enters the score as a fixed number of pseudo-examples, and so fades as the search's sample grows.
"""

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.evidence._records import Records

# The answers that the pseudo-examples give the mean member. Without them, the held-out benchmark
# loses a quarter of a point, nearly all on its smallest pool.
_PSEUDO_ANSWERS = 40
# Wrong answers gather on a few labels. Taking them as spread over more than this would overrate weak members.
_MOST_CLASSES = 10
# Enough to see which labels a member likes to give.
_ROWS_FOR_HABITS = 3000


def pseudo_examples(records: Records) -> float:
    """More of them where the table is sparse, since each example then says little about any one member."""
    return _PSEUDO_ANSWERS * records.examples / max(1.0, float(records.answered.mean()))


def error_factors(votes: plugin.Votes, records: Records, accuracy: Floats) -> Floats:
    """By member: from 0 for a flawless one to 1 for a useless one."""
    label_shares = np.bincount(votes.truth, records.weights, len(votes.labels)) / records.examples
    classes = int(np.clip(np.count_nonzero(label_shares), 2, _MOST_CLASSES))
    # Of two labels, a member that is always wrong tells as much as one that is always right.
    kappa = _kappa(votes, records, accuracy, label_shares).clip(-1 if classes == 2 else 0, 1)
    right = (1 + kappa * (classes - 1)) / classes
    each_wrong = (1 - right) / (classes - 1)
    when_answering = 2 * np.sqrt(right * each_wrong) + (classes - 2) * each_wrong
    return np.asarray(1 - records.answered / records.examples * (1 - when_answering))


def _kappa(votes: plugin.Votes, records: Records, accuracy: Floats, label_shares: Floats) -> Floats:
    """Cohen's: accuracy beyond chance, so that always naming the commonest label earns nothing."""
    rows = records.rows[:_ROWS_FOR_HABITS]
    counts = np.ones(len(rows)) if records.weights is None else records.weights[rows]
    # The last is for an abstention.
    chance_of_label = np.append(label_shares, 0)
    chance = [
        chance_of_label.take(answers) @ counts / (counts @ (answers >= 0) or 1)
        for answers in votes.codes.take(rows, axis=1)
    ]
    by_chance = records.answered * chance
    # The 1 is a pseudo-count, for a member with no answers.
    return np.asarray((accuracy * records.answered - by_chance) / (records.answered - by_chance + 1))
