"""What one member's answer says about the truth, learned from that member alone.

An answer's evidence is a log likelihood for each label k. For the answer a, with the probabilities p:

    evidence[k] = mix[0] · log P(a | truth = k)                                       `confusion_evidence`
                + mix[1] · (what its confidence adds to the log odds of a, if k = a)  `fit_confidence`
                + mix[2] · (log p[k] − the mean of that over the member's answers a)  `SoftOutputs`

Confidences and probabilities are called soft outputs. Their terms average 0, so an answer without them falls
back on the first term. The mix is fitted to the member alone, which makes its evidence calibrated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.voting.tally import PROBABILITY_FLOOR, ScoreTable

Floats32: TypeAlias = NDArray[np.float32]
"""The large arrays are in single precision, which halves the time of a fit."""

MOST_OWN_WEIGHTS = 64
"""A fit takes time in the square of its weights, so any further members share one more."""
# Enough members to tell how easy each example is.
_MEMBERS_TO_JUDGE_EASE = 50
# A batch has few members × examples × labels, and few members, since only one of them may be needed.
_CELLS_IN_A_BATCH, _MOST_IN_A_BATCH = 600_000, 32


@dataclass(frozen=True, eq=False)
class Sample:
    """The examples that a fit looks at."""

    rows: Ints
    weights: Floats | None
    """What each example of the whole pool counts for; None if each counts as one."""

    @property
    def counts(self) -> Floats32 | None:
        """What each of `rows` counts for."""
        return None if self.weights is None else self.weights[self.rows].astype(np.float32)

    def total(self, rows: Ints) -> float:
        return len(rows) if self.weights is None else float(self.weights[rows].sum())


class Records:
    """How many examples each member `answered` and got `right`, and its `accuracy` when it answers.

    Attributes:
        weights: What each example counts for, in independent examples; None if each counts as one.
        examples: The total of those weights.
        rows: The examples, shuffled.
    """

    def __init__(self, pool: votesack.Pool) -> None:
        votes = pool.votes
        assert votes is not None
        self.weights = effective_weights(
            pool, lambda: (votes.codes[:_MEMBERS_TO_JUDGE_EASE] == votes.truth).mean(axis=0)
        )
        self.examples = pool.examples if self.weights is None else float(self.weights.sum())
        self.rows = shuffled_rows(pool)
        self._first_sample = pool.first_sample
        self._name_rank = pool.name_rank
        self.right = np.array([self._count(answers == votes.truth) for answers in votes.codes])
        self.answered = np.array([self._count(answers >= 0) for answers in votes.codes])
        self.accuracy = self.accuracy_among(self.answered)

    def accuracy_among(self, answered: Floats) -> Floats:
        """Each member's share of right answers. The more it skipped, the more it is shrunk to the mean."""
        mean, pseudo_count = plugin.accuracy_prior(self.right, answered)
        pseudo_counts = pseudo_count * (1 - answered / self.examples)
        # Jeffreys' half count keeps a flawless member's evidence finite.
        return np.asarray((self.right + pseudo_counts * mean + 0.5) / (answered + pseudo_counts + 1))

    @plugin.cached_method()
    def sample(self, size: int) -> Sample:
        return Sample(self.rows[:size], self.weights)

    def batch_of(self, member: int, labels: int) -> tuple[int, ...]:
        """Those whose soft outputs are fitted together. It goes by names, and not by who is needed first."""
        size = max(1, min(_CELLS_IN_A_BATCH // (len(self.rows) * labels), _MOST_IN_A_BATCH))
        batches = self._name_rank // size
        return tuple((batches == batches[member]).nonzero()[0].tolist())

    def shares_weights(self, members: Sequence[int]) -> bool:
        return bool(self._first_sample) or len(members) > MOST_OWN_WEIGHTS

    def weight_groups(self, members: Sequence[int]) -> list[list[int]]:
        """Who has each weight of a vote: one each, with their samples. In a large one, the weakest share."""
        if self._first_sample:
            firsts = dict.fromkeys(map(self._first_sample.__getitem__, members))
            return [[member for member in members if self._first_sample[member] == first] for first in firsts]
        if len(members) <= MOST_OWN_WEIGHTS:
            return [[member] for member in members]
        ranked = sorted(members, key=lambda member: -self.right[member])
        return [*([member] for member in ranked[:MOST_OWN_WEIGHTS]), ranked[MOST_OWN_WEIGHTS:]]

    def _count(self, where: NDArray[np.bool_]) -> float:
        return float(np.count_nonzero(where) if self.weights is None else self.weights @ where)


def shuffled_rows(pool: votesack.Pool) -> Ints:
    """The examples in one fixed random order. Every sample in every model is the first so many of these."""
    return np.random.default_rng(0).permutation(pool.examples)


def effective_weights(pool: votesack.Pool, ease_of_examples: Callable[[], Floats]) -> Floats | None:
    """The examples' weights over Kish's design effect: uneven weights, and similar rows, tell less."""
    if pool.weights is None and pool.groups is None:
        return None
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights / pool.weights.mean()
    design_effect = float(np.mean(weights**2))
    if pool.groups is not None:
        ease = ease_of_examples()
        deviations = weights * (ease - np.average(ease, weights=weights))
        by_group = np.bincount(pool.groups, deviations)
        design_effect *= max(1.0, float(by_group @ by_group) / float(deviations @ deviations + 1e-12))
    return np.asarray(weights / design_effect)


PSEUDO_COUNTS = np.array([1e9, 1000, 300, 100, 30, 10, 3])
"""How far a share may be shrunk. The first leaves only the simpler model. Finer steps would hardly matter."""
# Members share the pool's best pseudo-count. One gets its own if that gains this many nats, as where its
# labels are mixed up; by luck, that happens to under 1 member in 500.
_GAIN_FOR_OWN = 5.0
# Keeps a rate of answering off 0 and 1. With more, a loose table would win just by undoing the smoothing.
_SMOOTHING = 0.01


def confusion_evidence(counts: Floats, accuracy: Floats, *, per_label: bool) -> Floats:
    """log P(vote | truth), from members × votes × truths counts in which the last vote is an abstention.

        P(vote | truth) = P(answers | truth) · P(right | truth)                            for a right vote
                        = P(answers | truth) · P(wrong | truth) · P(vote | wrong, truth)   for a wrong one

    Each factor is a share of the examples, shrunk toward a simpler model that ignores the truth.
    The result is two such tables: from all examples, and without one example of that very vote and truth.
    """
    labels = counts.shape[2]
    is_right = np.eye(labels, dtype=bool)
    mistakes = counts[:, :-1] * ~is_right
    # These are members × 1 × truths.
    right = counts.diagonal(axis1=1, axis2=2)[:, np.newaxis]
    wrong = mistakes.sum(axis=1, keepdims=True)
    answered = right + wrong
    silent = counts[:, -1:]
    pseudo_counts = PSEUDO_COUNTS if per_label else PSEUDO_COUNTS[:1]

    def either_way(yes: Floats, no: Floats, usual: Floats) -> list[Floats]:
        both = np.hstack([yes, no])
        return np.split(_shrunk(both, yes + no, np.hstack([usual, 1 - usual]), both, pseudo_counts), 2, 2)

    examples = counts.sum(axis=(1, 2), keepdims=True)
    rate = (answered.sum(axis=2, keepdims=True) + _SMOOTHING) / (examples + 2 * _SMOOTHING)
    p_answers, p_silent = either_way(answered, silent, rate)
    p_right, p_wrong = either_way(right, wrong, accuracy[:, np.newaxis, np.newaxis])
    # A member's habit is the labels that it gives when wrong, among all that would be wrong for that truth.
    given = mistakes.sum(axis=2, keepdims=True)
    others_given = given.sum(axis=1, keepdims=True) - given.transpose(0, 2, 1)
    habit = _shrunk(given, others_given, 1 / (labels - 1), mistakes, pseudo_counts)
    p_mistake = _shrunk(mistakes, wrong, habit, mistakes, pseudo_counts)
    p_vote = p_answers * np.where(is_right, p_right, p_wrong * p_mistake)
    tables = np.log(np.concatenate([p_vote, p_silent], axis=2))

    # The softmax ignores a constant, so the labels that a vote does not name are made to average 0.
    others = (tables[0, :, :-1].sum(axis=2) - tables[0].diagonal(axis1=1, axis2=2)) / (labels - 1)
    tables[:, :, :-1] -= others[:, :, np.newaxis]
    # An abstention gives no evidence, so that early exit stays possible. Nor does a constant member.
    tables[:, :, -1] = 0
    tables[:, np.count_nonzero(counts.sum(axis=2), axis=1) < 2] = 0
    return np.asarray(tables)


def _shrunk(
    part: Floats, whole: Floats, toward: Floats | float, observed: Floats, pseudo_counts: Floats
) -> Floats:
    """(part + c · toward) / (whole + c), as 2 × members × votes × truths: from all examples, and without one.

    The pseudo-count c is the one that gives the `observed` counts the best leave-one-out likelihood.
    """
    parts = np.array([part, np.maximum(part - 1, 0)])
    wholes = np.array([whole, np.maximum(whole - 1, 0)])
    towards = np.broadcast_to(toward, (2, *observed.shape))
    logs = (np.log((parts[1] + count * towards[1]) / (wholes[1] + count)) for count in pseudo_counts)
    # Pseudo-counts × members.
    likelihoods = np.array([np.einsum("mvt,mvt->m", observed, log_shares) for log_shares in logs])
    common = likelihoods.sum(axis=1).argmax()
    has_own = likelihoods.max(axis=0) > likelihoods[common] + _GAIN_FOR_OWN
    chosen = pseudo_counts[np.where(has_own, likelihoods.argmax(axis=0), common), np.newaxis, np.newaxis]
    return np.asarray((parts + chosen * towards) / (wholes + chosen))


# Confidences are binned by rank, which makes the fit quick and the saved rule small. A bin is 2% of them.
_BINS = 48
# The curve has this many straight pieces.
_PIECES = 7
# The priors' standard deviations, in log odds. Members' levels and slopes vary widely; their bends do not.
_LEVEL_SD, _SLOPE_SD, _BEND_SD = 5.0, 2.0, 0.5
# Where a fit starts, which saves it a step.
_USUAL_SLOPE = 1.5
# A label strays from its member by about a third of that.
_LABEL_LEVEL_SD, _LABEL_SLOPE_SD = 1.5, 0.7
# In nats of marginal likelihood: what the curve must gain, or the confidences are taken for noise.
_LEAST_GAIN = 1.0
# Keeps a probability from rounding to 0 or 1.
_MOST_LOG_ODDS = 15
# Keeps the odds finite on the way.
_OVERFLOW = 300
# In nats. The last step is still taken, and chance alone moves a curve by more than this.
_TOLERANCE = 0.3
_KNOTS = np.arange(1, _PIECES)[:, np.newaxis] / _PIECES
# The curve's hinges open outward from the middle, where most members turn very sure or very unsure.
_HINGE_SLOPES = np.where(_KNOTS < 0.5, -_PIECES, _PIECES)


@dataclass(frozen=True)
class ConfidenceCurve:
    """What a member's confidence says about its being right.

        logit P(right) = level + curve(rank) + label_level[label given] + label_slope[label given] · rank

    Only the confidence's rank is used, so any rising transform gives the same answer. The curve is piecewise
    linear. Gaussian priors keep it straight, and the labels alike, until the examples show otherwise.
    """

    edges: Floats
    """The confidences at which one bin ends and the next begins."""
    shifts: Floats
    """Labels given × bins: the log odds of being right, less those for that label on the whole."""
    by_example: Floats
    """The shift of each recorded answer; 0 for an abstention, or without a confidence."""
    by_probability: bool
    """Whether the answer's own probability stands for its confidence."""


class Binned(NamedTuple):
    """A member's answers, counted in cells by their label and by the bin of their confidence."""

    edges: Floats
    by_probability: bool
    cells: Ints
    """Each example's cell, or −1."""
    hits: Floats
    trials: Floats
    """Both are labels × bins."""


def fit_confidence(
    answers: plugin.Answers, given: Ints, labels: int, right: NDArray[Any], weights: Floats | None
) -> ConfidenceCurve | None:
    """A member's curve; None if it has no confidences, or they tell nothing. The arguments are `binned`'s."""
    return fit_confidences({0: binned(answers, given, labels, right, weights)}).get(0)


def fit_confidences(members: Mapping[int, Binned | None]) -> dict[int, ConfidenceCurve]:
    """The curves of those whose confidences tell anything. A fit of many takes little longer than of one."""
    if not (counted := {member: own for member, own in members.items() if own}):
        return {}
    # Members × labels × bins, padded with empty bins.
    hits, trials = np.zeros((2, len(counted), *max(own.hits.shape for own in counted.values())))
    for place, own in enumerate(counted.values()):
        hits[place, :, : len(own.edges) + 1] = own.hits
        trials[place, :, : len(own.edges) + 1] = own.trials
    curves = {}
    for (member, own), padded, gain in zip(counted.items(), *_fit_shifts(hits, trials), strict=True):
        if gain >= _LEAST_GAIN:
            shifts = padded[:, : len(own.edges) + 1]
            by_example = np.append(shifts, 0).take(own.cells)
            curves[member] = ConfidenceCurve(own.edges, shifts, by_example, own.by_probability)
    return curves


def binned(
    answers: plugin.Answers, given: Ints, labels: int, right: NDArray[Any], weights: Floats | None
) -> Binned | None:
    """By example, `given` is a label below `labels` or −1 to skip it, and `right` is from 0 to 1."""
    confidence = answers.own_probability() if answers.confidence is None else answers.confidence
    rows = (~np.isnan(confidence) & (given >= 0)).nonzero()[0]
    rows = rows[confidence[rows].argsort()]
    ordered = confidence[rows]
    if not rows.size or ordered[0] == ordered[-1]:
        return None
    bounds = _bin_bounds(ordered)
    bins = len(bounds) - 1
    cells = np.full(len(given), -1)
    cells[rows] = counted = given[rows] * np.intp(bins) + np.arange(bins).repeat(bounds[1:] - bounds[:-1])
    counts = np.ones(len(rows)) if weights is None else weights[rows]
    trials = np.bincount(counted, counts, labels * bins).reshape(labels, bins)
    hits = np.bincount(counted, counts * right[rows], labels * bins).reshape(labels, bins)
    # A saved rule cannot hold infinity.
    below, above = ordered[np.stack([bounds[1:-1] - 1, bounds[1:-1]])].clip(-1e300, 1e300)
    # An edge lies just below its bin, which lets a value in that was rounded on its way, as to a float32.
    edges = above - np.minimum(1e-6 * np.abs(above), (above - below) / 2)
    return Binned(edges, answers.confidence is None, cells, hits.astype(float), trials.astype(float))


def _bin_bounds(ordered: Floats) -> Ints:
    """Where each bin starts, and then the end. Ties stay whole, in a bin of their own if need be."""
    places = np.arange(1, _BINS) * len(ordered) // _BINS
    starts = ordered.searchsorted(ordered[places]).tolist()
    ends = ordered.searchsorted(ordered[places - 1], "right").tolist()
    return np.array(sorted({0, *starts, *ends, len(ordered)}))


def _fit_shifts(hits: Floats, trials: Floats) -> tuple[Floats, Floats]:
    """From members × labels × bins counts: the curves' shifts, and what each gains over a flat one."""
    bin_shares = trials.sum(axis=1, keepdims=True) / trials.sum(axis=(1, 2), keepdims=True)
    ranks = bin_shares.cumsum(axis=2) - bin_shares / 2
    # Members × pieces × bins: the level, the slope and the hinges.
    pieces = np.hstack([np.ones_like(ranks), 2 * ranks - 1, np.maximum((ranks - _KNOTS) * _HINGE_SLOPES, 0)])
    terms, prior_sd = _terms_for(trials.shape[1])
    start = np.zeros((len(hits), len(prior_sd)))
    start[:, 0] = np.log((hits.sum(axis=(1, 2)) + 1) / ((trials - hits).sum(axis=(1, 2)) + 1))

    is_level = terms[:, 0].any(axis=0)
    totals = hits.sum(axis=2, keepdims=True), trials.sum(axis=2, keepdims=True)
    flat = _Regressions(terms[:, :1, is_level], prior_sd[is_level], pieces[:, :1, :1], *totals)
    start[:, is_level], flat_likelihoods = flat.fit(start[:, is_level])
    start[:, 1] = _USUAL_SLOPE
    curved = _Regressions(terms, prior_sd, pieces, hits, trials)
    fitted, likelihoods = curved.fit(start)

    log_odds = curved.log_odds(fitted).clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    # One pseudo-count, spread over the bins, stands in for a label that was never given.
    misses = (trials + bin_shares) / (1 + (odds := np.exp(log_odds)))
    usual_odds = np.vecdot(misses, odds) / misses.sum(axis=2)
    return log_odds - np.log(usual_odds)[:, :, np.newaxis], likelihoods - flat_likelihoods


@cache
def _terms_for(labels: int) -> tuple[Floats, Floats]:
    """Labels × pieces × coefficients: 1 where a coefficient adds to that label's piece; and their prior."""
    shared = np.tile(np.eye(2 + len(_KNOTS)), (labels, 1, 1))
    # Many labels get no level and slope of their own, which would make the fit slow.
    is_own = np.eye(labels, labels if 1 < labels <= plugin.FEW_LABELS else 0)[:, np.newaxis]
    terms = np.dstack([shared, shared[:, :, :1] * is_own, shared[:, :, 1:2] * is_own])
    sds = [_LEVEL_SD, _SLOPE_SD, _BEND_SD, _LABEL_LEVEL_SD, _LABEL_SLOPE_SD]
    return terms, np.repeat(sds, [1, 1, len(_KNOTS), is_own.shape[2], is_own.shape[2]])


class _Regressions(NamedTuple):
    """A `LogisticRegression` for each member, with features in two factors that make its Hessian cheap.

    log odds[member, label, bin] = coefficients[member] · terms[label]ᵀ · pieces[member, :, bin]
    """

    terms: Floats
    prior_sd: Floats
    pieces: Floats
    hits: Floats
    trials: Floats

    def log_odds(self, coefficients: Floats) -> Floats:
        return np.asarray((self.terms @ coefficients.T).transpose(2, 0, 1) @ self.pieces)

    def fit(self, start: Floats) -> tuple[Floats, Floats]:
        """By member: the most probable coefficients, and Laplace's log marginal likelihood."""
        members, size, bins = self.pieces.shape
        products = (self.pieces[:, np.newaxis] * self.pieces[:, :, np.newaxis]).reshape(members, -1, bins)
        all_terms, precision = np.concatenate(self.terms), self.prior_sd**-2.0
        latest: dict[str, Floats] = {}

        def penalised_loss(coefficients: Floats) -> plugin.Expansion:
            log_odds = self.log_odds(coefficients).clip(-_OVERFLOW, _OVERFLOW)
            misses = 1 / (1 + (odds := np.exp(log_odds)))
            expected = self.trials * odds * misses
            by_label = np.vecdot(self.trials, np.log(misses)) + np.vecdot(self.hits, log_odds)
            losses = coefficients**2 @ precision / 2 - by_label.sum(axis=1)
            by_piece = (expected - self.hits) @ self.pieces.mT
            gradient = by_piece.reshape(members, -1) @ all_terms + precision * coefficients
            latest.update(point=coefficients, losses=losses, gradient=gradient)

            def hessian() -> Floats:
                by_pieces = ((expected * misses) @ products.mT).reshape(members, -1, size, size)
                halfway = (by_pieces @ self.terms).reshape(members, *all_terms.shape)
                latest["hessian"] = all_terms.T @ halfway + np.diag(precision)
                return latest["hessian"]

            return plugin.Expansion(float(losses.sum()), lambda: gradient, hessian)

        fitted = plugin.minimise(penalised_loss, start, _TOLERANCE)[0]
        least = latest["losses"] + np.vecdot(latest["gradient"], fitted - latest["point"]) / 2
        return fitted, -least - np.linalg.slogdet(latest["hessian"])[1] / 2 - np.log(self.prior_sd).sum()


def curve_table(
    curve: ConfidenceCurve | None, score_of_shifts: Callable[[Floats], Floats], bare: float = 0
) -> ScoreTable:
    """The score table for a curve that ignores the label. An answer without a confidence scores `bare`."""
    if curve is None:
        return ScoreTable(bare=[[bare]])
    return ScoreTable(
        bare=[[bare]],
        table=[[0]],
        edges=curve.edges.tolist(),
        sureness=rounded(score_of_shifts(curve.shifts)),
        by_probability=curve.by_probability,
    )


class SoftOutputs:
    """The three terms of one member's evidence on closed labels. One that tells nothing is 0.

    Attributes:
        mix: The terms' weights, once they are fitted.
    """

    mix: Floats

    def __init__(self, answers: plugin.Answers, labels: int, curve: ConfidenceCurve | None) -> None:
        self._given = answers.values.astype(np.intp, copy=False)
        self._curve = curve
        self._usual_logs, self._centred_logs = _log_probabilities(answers, labels)

    @property
    def tell_anything(self) -> bool:
        return self._curve is not None or self._centred_logs is not None

    def add_confidence(self, evidence: Floats32, rows: Ints, weight: float = 1) -> None:
        """Add the second term to labels × rows of evidence."""
        if self._curve:
            own_cells = self._given.take(rows) * len(rows) + np.arange(len(rows))
            evidence.ravel()[own_cells] += weight * self._curve.by_example.take(rows)

    def add_probabilities(self, evidence: Floats32, rows: Ints, weight: float = 1) -> None:
        """Likewise the third."""
        if self._centred_logs is not None:
            evidence += np.float32(weight) * self._centred_logs.take(rows, axis=1, mode="wrap")

    def evidence(self, of_label: Floats32, rows: Ints) -> Floats32:
        """Labels × rows: the mix of the terms. It overwrites the first, `of_label`."""
        of_label *= np.float32(self.mix[0])
        self.add_confidence(of_label, rows, self.mix[1])
        self.add_probabilities(of_label, rows, self.mix[2])
        return of_label

    def score_table(self, weight: float, table: Floats, bare: Floats) -> ScoreTable:
        """The evidence times a weight, in the form that is served. `bare` is for a label that comes alone."""
        is_used = [True, self._curve is not None, self._centred_logs is not None]
        of_table, of_confidence, of_probability = (weight * self.mix * is_used).round(5) + 0.0
        curve = self._curve
        if not curve and not of_probability:
            return ScoreTable(bare=rounded(bare))
        return ScoreTable(
            bare=rounded(bare),
            table=rounded(of_table * table - of_probability * self._usual_logs),
            edges=curve.edges.tolist() if curve else [],
            sureness=rounded(of_confidence * curve.shifts) if curve else [],
            by_probability=bool(curve and curve.by_probability),
            log_weight=of_probability,
        )


def _log_probabilities(answers: plugin.Answers, labels: int) -> tuple[Floats | float, Floats32 | None]:
    """The mean logs, as labels given × labels; and labels × examples, each example's less that mean.

    They are 0 and None unless most answers have probabilities: a rule that reads those needs them throughout.
    """
    if answers.probabilities is None:
        return 0, None
    logs = np.ascontiguousarray(answers.distribution(labels).T, dtype=np.float32)
    given = np.where(np.isnan(logs[0]), -1, answers.values)
    missing = np.flatnonzero(given < 0)
    if 2 * (len(given) - len(missing)) <= np.count_nonzero(answers.values >= 0):
        return 0, None
    logs += np.float32(PROBABILITY_FLOOR)
    np.log(logs, out=logs)
    logs[:, missing] = 0
    # Labels × examples.
    is_given = (given == np.arange(labels)[:, np.newaxis]).astype(np.float32)
    # One pseudo-count of an answer that is certain stands in for a label that was never given.
    totals = is_given @ logs.T + np.log(np.eye(labels) + PROBABILITY_FLOOR)
    usual = totals / (is_given.sum(axis=1, keepdims=True) + 1)
    logs -= usual.T.astype(np.float32) @ is_given
    return usual, logs


def rounded(scores: Floats) -> Any:
    """The scores as lists for a saved rule, without negative zeros."""
    return (scores.round(4) + 0.0).tolist()
