"""What a member's vote says about the truth: log P(vote | truth), shrunk toward a single accuracy.

P(vote | truth) is a product of four estimates. Each has a pseudo-count that pulls it toward the simplest
model, in which a member is equally accurate on every label and equally likely to give each wrong one:

0. its accuracy on that truth, pulled toward its overall accuracy;
1. the labels that it gives when wrong, pulled toward uniform;
2. the wrong labels that it gives for that truth, pulled toward those;
3. how often it answers for that truth, pulled toward its overall rate.

Leave-one-out likelihood picks the pseudo-counts, so a richer table is used only where it predicts better.
"""

from functools import cache

import numpy as np

from votesack import Floats

_CELLS_AT_ONCE = 10_000
_RIGID = 1e9
_PSEUDO_COUNTS = np.array([_RIGID, 1000, 300, 100, 30, 10, 3])
# In nats: what a looser pseudo-count must gain for the pool, and what a member's own must gain on that.
_POOL_EVIDENCE, _MEMBER_EVIDENCE = 1.0, 5.0


class Confusions:
    """`counts` is members × votes × truths, where the last vote is an abstention."""

    def __init__(self, counts: Floats, accuracy: Floats, *, per_label: bool) -> None:
        self._counts, self._accuracy = counts, accuracy[:, np.newaxis, np.newaxis]
        self._pseudo_counts = np.full((4, len(counts)), _RIGID)
        self._batches = cache(self._batch)
        for factor in range(4 if per_label else 0):
            self._choose(factor)

    def evidence(self, member: int, least_pseudo_count: float = 0) -> tuple[Floats, Floats]:
        """Votes × truths tables of log likelihood: from all examples, and without one of that very cell.

        A vote's row is shifted so that the labels it does not name average 0. An abstention's row is 0.
        """
        # Several members at once cost no more than one, since the tables are small.
        together = max(1, _CELLS_AT_ONCE // self._counts[0].size)
        whole, left_out = self._batches(member - member % together, together, least_pseudo_count)
        return whole[member % together], left_out[member % together]

    def _batch(self, start: int, size: int, least_pseudo_count: float) -> tuple[Floats, Floats]:
        members = slice(start, start + size)
        counts, pseudo_counts = self._counts[members], self._pseudo_counts[:, members].copy()
        pseudo_counts[0] = np.maximum(pseudo_counts[0], least_pseudo_count)
        whole, left_out = (
            _log_chances(counts, self._accuracy[members], pseudo_counts, less) for less in (0, 1)
        )
        shift = (whole[:, :-1].sum(axis=2) - whole.diagonal(axis1=1, axis2=2)) / (whole.shape[2] - 1)
        # A member that always gives the same answer says nothing.
        is_constant = np.count_nonzero(counts.sum(axis=2), axis=1) < 2
        for table in (whole, left_out):
            table[:, :-1] -= shift[:, :, np.newaxis]
            table[:, -1] = table[is_constant] = 0
        return whole, left_out

    def _choose(self, factor: int) -> None:
        scores = np.empty((len(_PSEUDO_COUNTS), len(self._counts)))
        for place, pseudo_count in enumerate(_PSEUDO_COUNTS):
            self._pseudo_counts[factor] = pseudo_count
            log_chances = _log_chances(self._counts, self._accuracy, self._pseudo_counts, 1)
            scores[place] = (self._counts * log_chances).sum(axis=(1, 2))
        # The median keeps one odd member from loosening everyone's tables.
        gains = scores - scores[0]
        typical = (gains.sum(axis=1) + np.median(gains, axis=1) * len(self._counts)) / 2
        common = int(np.argmax(typical - _POOL_EVIDENCE * np.arange(len(typical))))
        own = scores.max(axis=0) > scores[common] + _MEMBER_EVIDENCE
        self._pseudo_counts[factor] = _PSEUDO_COUNTS[np.where(own, scores.argmax(axis=0), common)]


def _log_chances(counts: Floats, accuracy: Floats, pseudo_counts: Floats, less: int) -> Floats:
    """log P(vote | truth), with `less` examples taken out of the cell in question."""
    labels = counts.shape[2]
    by_accuracy, by_habit, by_confusion, by_silence = pseudo_counts[:, :, np.newaxis, np.newaxis]
    same = np.eye(labels, dtype=bool)
    silent, wrong = counts[:, -1:], counts[:, :-1] * ~same
    right = (counts[:, :-1] * same).sum(axis=1, keepdims=True)
    missed = wrong.sum(axis=1, keepdims=True)
    answered = right + missed

    def shrunk(part: Floats, whole: Floats, pseudo_count: Floats, prior: Floats) -> Floats:
        return np.asarray(
            ((part - less).clip(0) + pseudo_count * prior) / ((whole - less).clip(0) + pseudo_count)
        )

    # Hardly smoothed: a looser table would win on a sparse one just by undoing the smoothing.
    rate = (answered.sum(axis=2, keepdims=True) + 0.01) / (counts.sum(axis=(1, 2), keepdims=True) + 0.02)
    given = wrong.sum(axis=2, keepdims=True)
    others = given.sum(axis=1, keepdims=True) - given.transpose(0, 2, 1)
    habit = shrunk(given, others, by_habit, np.asarray(1 / (labels - 1)))
    when_wrong = shrunk(missed, answered, by_accuracy, 1 - accuracy) * shrunk(
        wrong, missed, by_confusion, habit
    )
    when_answering = np.where(same, shrunk(right, answered, by_accuracy, accuracy), when_wrong)
    answers, abstains = (
        shrunk(part, answered + silent, by_silence, prior)
        for part, prior in ((answered, rate), (silent, 1 - rate))
    )
    return np.asarray(np.log(np.concatenate([answers * when_answering, abstains], axis=1)))
