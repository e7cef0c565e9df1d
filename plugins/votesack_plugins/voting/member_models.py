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
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.voting.softmax import Design, Floats32, Prior, fit
from votesack_plugins.voting.tally import PROBABILITY_FLOOR, ScoreTable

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


# MERGED What a member's confidence says about its being right.
#
#     logit P(right) = level + curve(rank) + label_level[the label given] + label_slope[the label given] · rank
#
# Only the confidence's rank is used, so any rising transform gives the same answer. The curve is piecewise
# linear. Gaussian priors keep it straight, and the labels alike, until the examples show otherwise.

# Confidences are binned by rank, which makes the fit quick and the saved rule small. A bin is 2% of them.
_BINS = 48
# The curve has this many straight pieces.
_PIECES = 7
# The priors' standard deviations, in log odds. Members' levels and slopes vary widely; their bends do not.
_LEVEL_SD, _SLOPE_SD, _BEND_SD = 5.0, 2.0, 0.5
# A label strays from its member by about a third of that.
_LABEL_LEVEL_SD, _LABEL_SLOPE_SD = 1.5, 0.7
# In nats of marginal likelihood: what the curve must gain, or the confidences are taken for noise.
_LEAST_GAIN = 1.0
# Keeps a chance from rounding to 0 or 1.
_MOST_LOG_ODDS = 15


@dataclass(frozen=True)
class ConfidenceCurve:
    edges: Floats
    """They cut the confidences into bins."""
    shifts: Floats
    """Labels given × bins: the log odds of being right, less those for that label on the whole."""
    by_example: Floats
    """The shift of each recorded answer; 0 for an abstention, or without a confidence."""
    by_probability: bool
    """Whether the answer's own probability stands for its confidence."""


def fit_confidence(
    answers: plugin.Answers, given: Ints, labels: int, right: NDArray[Any], weights: Floats | None
) -> ConfidenceCurve | None:
    """None if there are no confidences, or they tell nothing. `given` is below `labels`, or else −1.

    `right` may also be a share, from 0 to 1.
    """
    confidence = answers.own_probability() if answers.confidence is None else answers.confidence
    rows = np.flatnonzero(~np.isnan(confidence) & (given >= 0))
    rows = rows[np.argsort(confidence[rows])]
    ordered = confidence[rows]
    if not rows.size or ordered[0] == ordered[-1]:
        return None
    edges = _edges(ordered)
    bins = len(edges) + 1
    cells = given[rows] * np.intp(bins) + np.searchsorted(edges, ordered, "right")
    counts = np.ones(len(rows)) if weights is None else weights[rows]
    trials = np.bincount(cells, counts, labels * bins).reshape(labels, bins).astype(float)
    hits = np.bincount(cells, counts * right[rows], labels * bins).reshape(labels, bins).astype(float)
    if (shifts := _shifts(hits, trials)) is None:
        return None
    by_example = np.zeros(len(given))
    by_example[rows] = shifts.take(cells)
    return ConfidenceCurve(edges, shifts, by_example, by_probability=answers.confidence is None)


def _shifts(hits: Floats, trials: Floats) -> Floats | None:
    """All are labels × bins. None if a flat curve explains the hits as well."""
    labels, bins = trials.shape
    bin_shares = trials.sum(axis=0) / trials.sum()
    ranks = np.cumsum(bin_shares) - bin_shares / 2

    # Terms × labels. Many labels get no terms of their own, which would make the fit slow.
    by_label = np.eye(labels) if 1 < labels <= plugin.FEW_LABELS else np.empty((0, labels))
    levels = np.vstack([np.ones(labels), by_label])
    level_sds = np.array([_LEVEL_SD] + [_LABEL_LEVEL_SD] * len(by_label))
    flat = plugin.LogisticRegression(levels, level_sds, hits.sum(axis=1), trials.sum(axis=1))
    flat_fit = flat.fit()

    # Terms × (labels · bins).
    slopes = np.kron(levels, 2 * ranks - 1)
    knots = np.arange(1, _PIECES)[:, np.newaxis] / _PIECES
    # Hinges that open outward from the middle, where most members turn very sure or very unsure.
    bends = np.tile(np.maximum((ranks - knots) * np.where(knots < 0.5, -1, 1), 0) * _PIECES, labels)
    features = np.vstack([np.repeat(levels, bins, axis=1), slopes, bends])
    curve_sds = [_SLOPE_SD] + [_LABEL_SLOPE_SD] * len(by_label) + [_BEND_SD] * len(bends)
    curved = plugin.LogisticRegression(
        features, np.append(level_sds, curve_sds), hits.ravel(), trials.ravel()
    )
    curved_fit = curved.fit(start=np.append(flat_fit, np.zeros(len(curve_sds))))
    if curved.log_marginal_likelihood(curved_fit) < flat.log_marginal_likelihood(flat_fit) + _LEAST_GAIN:
        return None

    log_odds = (curved_fit @ features).clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS).reshape(labels, bins)
    # One pseudo-count, spread over the bins, stands in for a label that was never given.
    usual = np.average(1 / (1 + np.exp(-log_odds)), axis=1, weights=trials + bin_shares, keepdims=True)
    return np.asarray(log_odds - np.log(usual / (1 - usual)))


def _edges(ordered: Floats) -> Floats:
    """Just below the first value of each bin, and just above a value that fills one: ties stay together."""
    places = np.arange(1, _BINS) * len(ordered) // _BINS
    starts = np.union1d(
        np.searchsorted(ordered, ordered[places]), np.searchsorted(ordered, ordered[places - 1], "right")
    )
    starts = starts[(starts > 0) & (starts < len(ordered))]
    # A saved rule cannot hold infinity.
    below, above = ordered[[starts - 1, starts]].clip(-1e300, 1e300)
    # The slack lets a value through that was rounded on its way, as to a float32.
    return np.asarray(above - np.minimum(1e-6 * np.abs(above), (above - below) / 2))


# MERGED A member's confidences and probabilities as evidence on closed labels. For an answer with the label a:
#
#     evidence[k] = mix.table · table[a, k]
#                 + mix.confidence · (what the confidence adds to the log odds of being right, if k = a)
#                 + mix.probability · (log p[k] − what that usually is when the member answers a)
#
# The last two terms average 0, so an example without them falls back on the table. The mix is fitted for the
# member alone, which makes its evidence calibrated.

# The prior on the mix: table, confidence, probability. The table is calibrated already. The other two say
# much the same thing, so each starts at less than its full weight.
_MIX_MEAN = np.array([1.0, 0.5, 0.3])
_MIX_SD = np.array([0.5, 0.4, 0.4])
MOST_TERMS = len(_MIX_MEAN)


class SoftOutputs:
    """`answers` and `truth` are in slots, with −1 for an abstention."""

    def __init__(self, answers: plugin.Answers, truth: Ints, labels: int, weights: Floats | None) -> None:
        self._given = answers.values
        self._curve = fit_confidence(answers, self._given, labels, self._given == truth, weights)
        self._probabilities = _LogProbabilities.of(answers, labels)
        self._is_used = np.array([True, self._curve is not None, self._probabilities is not None])
        self.mix = _MIX_MEAN[self._is_used]
        """The weights of `terms`."""

    @property
    def tell_anything(self) -> bool:
        return bool(self._is_used[1:].any())

    def fit_mix(self, table: Floats32, rows: Ints, design_of: Callable[[list[Floats32]], Design]) -> None:
        """`table` is the evidence of the labels alone on these rows. The first weight is the bias's."""
        mean = np.append(1, _MIX_MEAN[self._is_used])
        precision = np.diag(np.append(1, _MIX_SD[self._is_used]) ** -2.0)
        self.mix = fit(design_of(self.terms(table, rows)), mean, Prior(mean, precision)).weights[1:]

    def evidence(self, table: Floats32, rows: Ints) -> Floats32:
        """Slots × rows."""
        return np.asarray(sum(map(np.multiply, self.mix.astype(np.float32), self.terms(table, rows))))

    def score_table(self, weights: Floats, table: Floats, bare: Floats) -> ScoreTable:
        """`terms` with these weights, in the form that is served. `bare` is for a label on its own."""
        of_each = np.zeros(len(self._is_used))
        of_each[self._is_used] = weights.round(5)
        of_table, of_confidence, of_probability = of_each
        curve = self._curve
        if not curve and not of_probability:
            return ScoreTable(bare=rounded(bare))
        usual = self._probabilities.usual if self._probabilities else 0
        return ScoreTable(
            bare=rounded(bare),
            table=rounded(of_table * table - of_probability * usual),
            edges=curve.edges.tolist() if curve else [],
            sureness=rounded(of_confidence * curve.shifts) if curve else [],
            by_probability=bool(curve and curve.by_probability),
            log_weight=of_probability,
        )

    def terms(self, table: Floats32, rows: Ints) -> list[Floats32]:
        """Those in use, each as slots × rows."""
        given = self._given.take(rows)
        terms = [table]
        if self._curve:
            on_own_label = np.zeros_like(table)
            on_own_label[given, np.arange(len(rows))] = self._curve.by_example.take(rows)
            terms.append(on_own_label)
        if self._probabilities:
            terms.append(self._probabilities.centred.take(rows, axis=1))
        return terms


class _LogProbabilities:
    """A member's log probabilities.

    Attributes:
        usual: Labels given × labels scored: their mean.
        centred: Slots × examples: less that mean; 0 where there are none.
    """

    def __init__(self, chances: Floats32, given: Ints) -> None:
        """`chances` are slots × examples, and `given` is −1 where there are none."""
        labels = len(chances)
        missing = np.flatnonzero(given < 0)
        logs = np.log(chances + np.float32(PROBABILITY_FLOOR))
        logs[:, missing] = 0
        # Examples × labels. The last row of this identity is all 0, for the missing.
        is_given = np.eye(labels + 1, labels, dtype=np.float32).take(given, axis=0)
        # One pseudo-count of an answer that is certain stands in for a label that was never given.
        totals = (logs @ is_given).T + np.log(np.eye(labels) + PROBABILITY_FLOOR)
        self.usual: Floats = totals / (np.bincount(given + 1, minlength=labels + 1)[1:, np.newaxis] + 1)
        logs -= self.usual.T.astype(np.float32).take(given, axis=1)
        logs[:, missing] = 0
        self.centred = logs

    @classmethod
    def of(cls, answers: plugin.Answers, labels: int) -> "_LogProbabilities | None":
        """None unless most answers have them: a rule that reads probabilities needs them for all else."""
        if answers.probabilities is None:
            return None
        chances = np.ascontiguousarray(answers.distribution(labels).T, dtype=np.float32)
        given = np.where(np.isnan(chances[0]), -1, answers.values).astype(np.intp)
        has_most = 2 * np.count_nonzero(given >= 0) > np.count_nonzero(answers.values >= 0)
        return cls(chances, given) if has_most else None


def rounded(scores: Floats) -> Any:
    """As lists for a saved rule, without negative zeros."""
    return (scores.round(4) + 0.0).tolist()
