"""Whether the labels are a closed set, or new truths keep turning up, as in free text.

    P(the next truth is new) ≈ (the truths that occurred only once) / examples     (Good and Turing)

The set is closed if that chance is within what the caller can bear.
"""

import numpy as np

from votesack._data import limits
from votesack._data.types import Ints

FEW_LABELS = 32
"""Up to this many, a table for each pair of labels is quick to fit and is not mostly noise."""


def closed_truths(truth: Ints, bearable_chance: float) -> Ints | None:
    """The codes that a truth can have, or None if the labels are open."""
    counts = np.bincount(truth)
    codes = np.flatnonzero(counts)
    is_settled = np.count_nonzero(counts == 1) <= bearable_chance * len(truth)
    return codes if is_settled and len(codes) <= limits.CLOSED_LABELS.most else None
