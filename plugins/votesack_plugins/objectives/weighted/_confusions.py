"""What a member's vote says about the truth: log P(vote | truth), shrunk toward a single accuracy.

P(vote | truth) is a product of four estimates. Each has a pseudo-count that pulls it toward the simplest
model, in which a member is equally accurate on every label and equally likely to give each wrong one:

0. its accuracy on that truth, pulled toward its overall accuracy;
1. the labels that it gives when wrong, pulled toward uniform;
2. the wrong labels that it gives for that truth, pulled toward those;
3. how often it answers for that truth, pulled toward its overall rate.

Leave-one-out likelihood picks the pseudo-counts, so a richer table is used only where it predicts better.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from votesack.plugin import Floats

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
        if per_label:
            estimates = _Estimates(counts, self._accuracy, less=1)
            self._pseudo_counts[0] = _chosen(estimates.fit_of_accuracy)
            self._pseudo_counts[1] = habit = _chosen(estimates.fit_of_habit)
            self._pseudo_counts[2] = _chosen(
                partial(estimates.fit_of_confusion, estimates.habit(_deep(habit)))
            )
            self._pseudo_counts[3] = _chosen(estimates.fit_of_silence)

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
            _Estimates(counts, self._accuracy[members], less).log_chances(*_deep(pseudo_counts))
            for less in (0, 1)
        )
        shift = (whole[:, :-1].sum(axis=2) - whole.diagonal(axis1=1, axis2=2)) / (whole.shape[2] - 1)
        # A member that always gives the same answer says nothing.
        is_constant = np.count_nonzero(counts.sum(axis=2), axis=1) < 2
        for table in (whole, left_out):
            table[:, :-1] -= shift[:, :, np.newaxis]
            table[:, -1] = table[is_constant] = 0
        return whole, left_out


def _deep(by_member: Floats) -> Floats:
    return by_member[..., np.newaxis, np.newaxis]


def _chosen(likelihood: Callable[[float], Floats]) -> Floats:
    """Each member's pseudo-count, from each one's log likelihood under any of them."""
    scores = np.array(list(map(likelihood, _PSEUDO_COUNTS)))
    # The median keeps one odd member from loosening everyone's tables.
    gains = scores - scores[0]
    typical = (gains.sum(axis=1) + np.median(gains, axis=1) * scores.shape[1]) / 2
    common = int(np.argmax(typical - _POOL_EVIDENCE * np.arange(len(typical))))
    own = scores.max(axis=0) > scores[common] + _MEMBER_EVIDENCE
    return np.asarray(_PSEUDO_COUNTS[np.where(own, scores.argmax(axis=0), common)])


class _Share:
    """Part / whole, with `less` examples taken out of both."""

    def __init__(self, part: Floats, whole: Floats, less: int) -> None:
        self._count = part
        self._part, self._whole = np.maximum(part - less, 0), np.maximum(whole - less, 0)

    def shrunk(self, pseudo_count: Floats | float, prior: Floats | float) -> Floats:
        return np.asarray((self._part + pseudo_count * prior) / (self._whole + pseudo_count))

    def fit(self, pseudo_count: float, prior: Floats | float, counts: Floats | None = None) -> Floats:
        """Each member's log likelihood."""
        logs = np.log(self.shrunk(pseudo_count, prior))
        return np.asarray(np.einsum("mvt,mvt->m", self._count if counts is None else counts, logs))


class _Estimates:
    """The four estimates, with `less` examples taken out of the cell in question.

    They multiply, so each one's pseudo-count is chosen by its own part of the likelihood.
    """

    def __init__(self, counts: Floats, accuracy: Floats, less: int) -> None:
        self._accuracy, self._same = accuracy, np.eye(counts.shape[2], dtype=bool)
        silent, self._wrong = counts[:, -1:], counts[:, :-1] * ~self._same
        right = counts.diagonal(axis1=1, axis2=2)[:, np.newaxis]
        missed, given = self._wrong.sum(axis=1, keepdims=True), self._wrong.sum(axis=2, keepdims=True)
        answered, others = right + missed, given.sum(axis=1, keepdims=True) - given.transpose(0, 2, 1)
        # Hardly smoothed: a looser table would win on a sparse one just by undoing the smoothing.
        self._rate = (answered.sum(axis=2, keepdims=True) + 0.01) / (
            counts.sum(axis=(1, 2), keepdims=True) + 0.02
        )
        self._right, self._missed = (_Share(part, answered, less) for part in (right, missed))
        self._answers, self._abstains = (_Share(part, answered + silent, less) for part in (answered, silent))
        self._habit, self._confusion = _Share(given, others, less), _Share(self._wrong, missed, less)
        self._uniform = 1 / (counts.shape[2] - 1)

    def habit(self, pseudo_count: Floats) -> Floats:
        return self._habit.shrunk(pseudo_count, self._uniform)

    def fit_of_accuracy(self, pseudo_count: float) -> Floats:
        return self._right.fit(pseudo_count, self._accuracy) + self._missed.fit(
            pseudo_count, 1 - self._accuracy
        )

    def fit_of_habit(self, pseudo_count: float) -> Floats:
        return self._habit.fit(pseudo_count, self._uniform, self._wrong)

    def fit_of_confusion(self, habit: Floats, pseudo_count: float) -> Floats:
        return self._confusion.fit(pseudo_count, habit)

    def fit_of_silence(self, pseudo_count: float) -> Floats:
        return self._answers.fit(pseudo_count, self._rate) + self._abstains.fit(pseudo_count, 1 - self._rate)

    def log_chances(
        self, by_accuracy: Floats, by_habit: Floats, by_confusion: Floats, by_silence: Floats
    ) -> Floats:
        """log P(vote | truth)."""
        when_wrong = self._missed.shrunk(by_accuracy, 1 - self._accuracy) * self._confusion.shrunk(
            by_confusion, self.habit(by_habit)
        )
        when_answering = np.where(self._same, self._right.shrunk(by_accuracy, self._accuracy), when_wrong)
        answers = self._answers.shrunk(by_silence, self._rate) * when_answering
        return np.asarray(
            np.log(np.concatenate([answers, self._abstains.shrunk(by_silence, 1 - self._rate)], axis=1))
        )
