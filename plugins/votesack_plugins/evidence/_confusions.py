"""What a member's vote says about the truth: log P(vote | truth), shrunk toward a single accuracy.

    P(vote | truth) = P(answers | truth) · P(right | truth)                             if the vote is right
                    = P(answers | truth) · P(wrong | truth) · P(vote | wrong, truth)    if it is wrong

Each factor is a share of the examples, with a pseudo-count that shrinks it toward something simpler:

    P(answers | truth)        toward how often the member answers at all
    P(right | truth)          toward its overall accuracy
    P(vote | wrong, truth)    toward its habit: the labels that it gives when wrong, whatever the truth
    that habit                toward all wrong labels alike

Leave-one-out likelihood picks the pseudo-counts, so a richer table is used only where it predicts better.
All arrays here are members × votes × truths, or broadcast to that.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from votesack.plugin import Floats

# The first leaves nothing but the simpler model. Finer steps would hardly change the likelihood.
PSEUDO_COUNTS = np.array([1e9, 1000, 300, 100, 30, 10, 3])
# Members share the pool's best pseudo-count. One gets its own if that gains this many nats, as where its
# labels are mixed up; by luck, that happens to under 1 member in 500.
_GAIN_FOR_OWN = 5.0
# Keeps a rate of answering off 0 and 1. With more, a loose table would win just by undoing the smoothing.
_SMOOTHING = 0.01


class Evidence(NamedTuple):
    """Log likelihoods. Each vote's are shifted so that the labels it does not name average 0."""

    whole: Floats
    """From all examples."""
    left_out: Floats
    """Without one example of that very vote and truth."""


def confusion_evidence(counts: Floats, accuracy: Floats, *, per_label: bool) -> Evidence:
    """The last vote in `counts` is an abstention. It gives no evidence, so that early exit stays possible."""
    left_out = _Factors(counts, accuracy, removed=1)
    pseudo_counts = left_out.best_pseudo_counts() if per_label else _PseudoCounts(*[PSEUDO_COUNTS[:1]] * 4)
    evidence = Evidence(
        whole=_Factors(counts, accuracy, removed=0).log_likelihoods(pseudo_counts),
        left_out=left_out.log_likelihoods(pseudo_counts),
    )
    labels = counts.shape[2]
    others = (evidence.whole[:, :-1].sum(axis=2) - evidence.whole.diagonal(axis1=1, axis2=2)) / (labels - 1)
    # A member that always gives the same answer says nothing.
    is_constant = np.count_nonzero(counts.sum(axis=2), axis=1) < 2
    for tables in evidence:
        tables[:, :-1] -= others[:, :, np.newaxis]
        tables[:, -1] = 0
        tables[is_constant] = 0
    return evidence


class _PseudoCounts(NamedTuple):
    answering: Floats
    accuracy: Floats
    habit: Floats
    confusion: Floats


class _Share:
    """Part / whole, with some examples removed from both."""

    def __init__(self, part: Floats, whole: Floats, removed: int) -> None:
        self._counts = part
        self._part = np.maximum(part - removed, 0)
        self._whole = np.maximum(whole - removed, 0)

    def shrunk(self, pseudo_count: Floats | float, toward: Floats | float) -> Floats:
        return np.asarray((self._part + pseudo_count * toward) / (self._whole + pseudo_count))

    def log_likelihood(self, pseudo_count: float, toward: Floats | float, of: Floats | None = None) -> Floats:
        """By member: of these counts, which by default are the part's own."""
        logs = np.log(self.shrunk(pseudo_count, toward))
        return np.asarray(np.einsum("mvt,mvt->m", self._counts if of is None else of, logs))


class _Factors:
    """The shares in P(vote | truth), with `removed` examples taken out of the cell in question."""

    def __init__(self, counts: Floats, accuracy: Floats, removed: int) -> None:
        labels = counts.shape[2]
        self._is_right = np.eye(labels, dtype=bool)
        self._mistakes = counts[:, :-1] * ~self._is_right
        right = counts.diagonal(axis1=1, axis2=2)[:, np.newaxis]
        wrong = self._mistakes.sum(axis=1, keepdims=True)
        answered = right + wrong
        silent = counts[:, -1:]
        wrongly_given = self._mistakes.sum(axis=2, keepdims=True)
        # By truth: the wrong votes for all the labels that would be wrong there.
        others_given = wrongly_given.sum(axis=1, keepdims=True) - wrongly_given.transpose(0, 2, 1)

        self._answers = _Share(answered, answered + silent, removed)
        self._abstains = _Share(silent, answered + silent, removed)
        self._right = _Share(right, answered, removed)
        self._wrong = _Share(wrong, answered, removed)
        self._confusion = _Share(self._mistakes, wrong, removed)
        self._habit = _Share(wrongly_given, others_given, removed)

        examples = counts.sum(axis=(1, 2), keepdims=True)
        self._rate = (answered.sum(axis=2, keepdims=True) + _SMOOTHING) / (examples + 2 * _SMOOTHING)
        self._accuracy = accuracy[:, np.newaxis, np.newaxis]
        self._uniform = 1 / (labels - 1)

    def best_pseudo_counts(self) -> _PseudoCounts:
        """The factors multiply, so each one's pseudo-count is chosen by its own part of the likelihood."""

        def either_way(yes: _Share, no: _Share, toward: Floats) -> Floats:
            return _best(
                lambda count: yes.log_likelihood(count, toward) + no.log_likelihood(count, 1 - toward)
            )

        for_habit = _best(lambda count: self._habit.log_likelihood(count, self._uniform, of=self._mistakes))
        habit = self._habit.shrunk(for_habit, self._uniform)
        return _PseudoCounts(
            answering=either_way(self._answers, self._abstains, self._rate),
            accuracy=either_way(self._right, self._wrong, self._accuracy),
            habit=for_habit,
            confusion=_best(lambda count: self._confusion.log_likelihood(count, habit)),
        )

    def log_likelihoods(self, pseudo_counts: _PseudoCounts) -> Floats:
        """log P(vote | truth)."""
        habit = self._habit.shrunk(pseudo_counts.habit, self._uniform)
        confusion = self._confusion.shrunk(pseudo_counts.confusion, habit)
        right = self._right.shrunk(pseudo_counts.accuracy, self._accuracy)
        wrong = self._wrong.shrunk(pseudo_counts.accuracy, 1 - self._accuracy)
        answers = self._answers.shrunk(pseudo_counts.answering, self._rate)
        abstains = self._abstains.shrunk(pseudo_counts.answering, 1 - self._rate)
        votes = answers * np.where(self._is_right, right, wrong * confusion)
        return np.asarray(np.log(np.concatenate([votes, abstains], axis=1)))


def _best(log_likelihoods: Callable[[float], Floats]) -> Floats:
    """Each member's pseudo-count, from the members' log likelihoods under any one."""
    scores = np.array([log_likelihoods(count) for count in PSEUDO_COUNTS])
    common = scores.sum(axis=1).argmax()
    has_own = scores.max(axis=0) > scores[common] + _GAIN_FOR_OWN
    chosen = np.where(has_own, scores.argmax(axis=0), common)
    return np.asarray(PSEUDO_COUNTS[chosen, np.newaxis, np.newaxis])
