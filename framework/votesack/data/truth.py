"""Examples without a truth: inferring one from the members' agreement, and weighing the few that are known.

Dawid and Skene's method can lock on to mistakes that most members share, and a few anchored rows do not pull
it away. So where a vote that is fitted to the known truths predicts them better, that vote takes its place.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from votesack.data.answer import ABSTAIN
from votesack.data.examples import FEW_LABELS, SparseVotes, Votes, random_rows, spread
from votesack.data.types import Floats, Ints
from votesack.statistics import LogisticRegression

# On fewer, neither method could be told from the other.
_FEWEST_TRUTHS_TO_COMPARE = 10
# The fitted vote must lead by this many standard errors. The bar is low, since a close call costs little.
_LEAD_TO_OVERRULE = 1.0
# About so many random truths tell two methods apart that differ widely.
_TRUTHS_THAT_SETTLE_IT = 100
# The share of the examples on which the method overturns the majority. On public pools where both do about
# equally well, it is mostly under this.
_WIDE_DISAGREEMENT = 0.1
# The prior on the intercept and the slope with which known truths correct the confidences' log odds.
_CORRECTION_SD = (0.7, 0.3)
# A table that is fitted to so many answers mostly repeats the guesses that it was fitted to.
_ANSWERS_FOR_HALF_TRUST = 10
# A float tells no probability from 1 beyond this.
_EDGE = 1e-15

# The rounds end once no probability moves by this much, or else at this many.
_SETTLED, _MOST_ROUNDS = 1e-3, 60
# They shrink a member's confusions toward its one accuracy, and that toward the pool's. They are fixed, since
# the counts rest on guessed truths, which would fit them too.
_CONFUSION_PSEUDO_COUNT, _ACCURACY_PSEUDO_COUNT = 1.0, 4.0
# Among open labels, wrong answers gather on a few. Taking them as spread over all would overrate agreement.
_MOST_WRONG_ANSWERS = 10

# The fitted vote's prior, as standard deviations in log odds. With few truths it stays near the majority.
_SHARED, _OWN = 2.0, 0.7
_FOLDS = 5

# A member's skill takes three others. Past the larger number, all those triples take too long.
_FEWEST_MEMBERS, _MOST_MEMBERS = 4, 300
# Members × examples in the sample. With 300 members, that still gives each kappa to about 0.02.
_CELLS = 600_000
# Among the many pairs of a sparse crowd, some agree by luck on fewer shared examples than this.
_FEWEST_SHARED = 50
# Rarer labels add next to nothing to the agreement by chance.
_COMMON_LABELS = 64
# The error correlations from which two members begin to count as one, and wholly do.
_UNRELATED, _COPIES = 0.3, 0.55
# How much farther than from each other a family's members are from anyone else.
_APART = 1.75

# The chance of taking a random sample for a chosen one.
_RISK = 0.01
# The normal approximation needs this many known rows on each side of a yes-or-no covariate.
_FEWEST_EXPECTED = 5
# Covariates for more labels or members would only dilute the test.
_MOST_LABELS, _MOST_COMPARED = 10, 20
# The largest share of the surest rows that may go without a truth, and be judged by their neighbours.
_MOST_UNCOVERED = 0.1
# By Kish's count. With fewer, an interval says next to nothing, and the weights could not be checked.
_FEWEST_EFFECTIVE = 15

NOT_TYPICAL = "The examples that have a truth are not typical of the rest"
REMEDY = "It takes at least 20 truths on rows drawn at random; every second row of `label_next` is one."


@dataclass(frozen=True)
class Posterior:
    """The likeliest truths, their chances, and the members' accuracies that they imply."""

    codes: Ints
    """−1 for an example that nobody answered."""
    confidences: Floats
    accuracies: Floats

    @classmethod
    def of(cls, votes: SparseVotes, members: int, codes: Ints, confidences: Floats, right: Floats) -> Self:
        """`right` is each answer's chance of being the truth. Known truths stay as they are."""
        is_known = votes.truth >= 0
        heard = np.bincount(votes.examples, minlength=len(codes)) > 0
        return cls(
            np.where(is_known, votes.truth, np.where(heard, codes, ABSTAIN)),
            np.where(is_known, 1.0, confidences * heard),
            _accuracies(votes, members, right),
        )

    @property
    def uncertainty(self) -> Floats:
        return 1 - self.confidences


@dataclass(frozen=True)
class Inference:
    posterior: Posterior
    blind: Posterior
    """From the answers alone. Labelling more rows does not move it."""
    confidences: Floats
    """Each label's chance of being right. The posterior's own are only fit to rank the examples."""
    notes: list[str]


def infer_blind(votes: SparseVotes, members: int) -> Posterior:
    """The truths by the answers alone, as if none were known."""
    return _dawid_skene(replace(_valid(votes), truth=np.full(len(votes.truth), ABSTAIN)), members)


def infer(votes: SparseVotes, members: int) -> Inference:
    """The missing truths, by whichever method predicts the known ones better."""
    votes, blind = _valid(votes), infer_blind(votes, members)
    known = np.flatnonzero(votes.truth >= 0)
    if len(known) >= _FEWEST_TRUTHS_TO_COMPARE and votes.codes.size:
        theirs = blind.codes[known] == votes.truth[known]
        ours = _cross_validated(votes.take(known), members) == votes.truth[known]
        # McNemar's test.
        if ours.sum() - theirs.sum() > _LEAD_TO_OVERRULE * math.sqrt(np.sum(ours != theirs)):
            note = (
                f"The members' agreement gets {theirs.mean():.0%} of the known truths right, and a vote "
                f"fitted to them {ours.mean():.0%}, cross-validated. So that vote infers the rest."
            )
            candidates = _Candidates(votes, members)
            posterior = candidates.posterior(candidates.chances(_fitted_weights(votes.take(known), members)))
            return Inference(posterior, blind, posterior.confidences, [note])
    posterior = _dawid_skene(votes, members) if known.size else blind
    confidences = _calibrated(posterior, blind, votes)
    overturned = _share_overturned(votes, members, posterior.codes)
    is_doubtful = len(known) < _TRUTHS_THAT_SETTLE_IT and overturned >= _WIDE_DISAGREEMENT
    note = (
        f"On {overturned:.0%} of the examples, the inferred label is not the majority's. Either a few "
        "members know better, or related ones share their mistakes, and agreement cannot tell which. "
        f"About {_TRUTHS_THAT_SETTLE_IT} truths on random rows would."
    )
    return Inference(posterior, blind, confidences, [note] if is_doubtful else [])


def _calibrated(posterior: Posterior, blind: Posterior, votes: SparseVotes) -> Floats:
    """Discounted confidences, corrected by how often the blind ones held on the known truths."""
    if not votes.codes.size:
        return posterior.confidences
    log_odds = _discounted_log_odds(posterior, votes)
    if (checked := np.flatnonzero((votes.truth >= 0) & (blind.codes >= 0))).size:
        seen = _discounted_log_odds(blind, votes)[checked]
        intercept, slope = LogisticRegression(
            features=np.vstack([np.ones(len(seen)), seen]),
            prior_sd=np.array(_CORRECTION_SD),
            hits=(blind.codes == votes.truth)[checked].astype(float),
            trials=np.ones(len(seen)),
            offsets=seen,
        ).fit()
        log_odds = intercept + max(0, 1 + slope) * log_odds
    return np.where(votes.truth >= 0, 1, (posterior.codes >= 0) / (1 + np.exp(-log_odds)))


def _discounted_log_odds(posterior: Posterior, votes: SparseVotes) -> Floats:
    """The posterior's log odds, corrected for its taking each agreeing answer as independent evidence.

    1. Members share an example's difficulty, so evidence is added instead, much as in a Pólya urn:
       odds = 1 + the model's log odds. Those count for less where a member's table rests on few answers.
    2. Some examples mislead everyone, which no agreement shows. Their share is taken to be half of that on
       which two independent members would both be wrong.
    """
    answers = len(votes.codes) / int(np.count_nonzero(np.bincount(votes.members)))
    trust = answers / (answers + _ANSWERS_FOR_HALF_TRUST)
    odds = 1 + trust * _log_odds(posterior.confidences).clip(0)
    misleading = (1 - posterior.accuracies[votes.members].mean()) ** 2 / 2
    return _log_odds(np.minimum(posterior.confidences, odds / (1 + odds)) * (1 - misleading))


def _log_odds(chances: Floats) -> Floats:
    clipped = chances.clip(_EDGE, 1 - _EDGE)
    return np.asarray(np.log(clipped / (1 - clipped)))


def labelling_order(uncertainty: Floats) -> Ints:
    """In turn, the most uncertain row that is left and a random one."""
    by_uncertainty = iter(np.argsort(-uncertainty, kind="stable").tolist())
    by_chance = iter(np.random.default_rng(0).permutation(len(uncertainty)).tolist())
    order: dict[int, None] = {}
    while len(order) < len(uncertainty):
        source = by_chance if len(order) % 2 else by_uncertainty
        order[next(row for row in source if row not in order)] = None
    return np.array(list(order), dtype=np.intp)


def _valid(votes: SparseVotes) -> SparseVotes:
    valid = votes.codes >= 0
    codes = votes.codes[valid].astype(np.intp)
    return replace(votes, members=votes.members[valid], examples=votes.examples[valid], codes=codes)


def _share_overturned(votes: SparseVotes, members: int, inferred: Ints) -> float:
    """Of the answered examples without a truth: those where another label has more votes."""
    candidates = _Candidates(votes, members)
    counts = np.bincount(candidates.of_answer)
    most = np.zeros(len(inferred))
    np.maximum.at(most, candidates.examples, counts)
    ours = np.bincount(votes.examples, votes.codes == inferred[votes.examples], len(inferred))
    counted = (most > 0) & (votes.truth < 0)
    return float(np.mean(ours[counted] < most[counted])) if counted.any() else 0.0


def _dawid_skene(votes: SparseVotes, members: int) -> Posterior:
    """Dawid and Skene's method on valid answers, guarded against families of members.

        P(truth = k | answers) ∝ P(k) · Π_m P(member m's answer | truth = k) ^ family_weight[m]

    Expectation–maximisation alternates between these probabilities and each member's P(answer | truth).
    It takes members to err independently, so a family that shares its mistakes would pass for a set of
    experts. Here a family has the weight of one member. Known truths stay fixed, and so anchor the rest.
    """
    if not votes.codes.size:
        return Posterior(votes.truth, (votes.truth >= 0).astype(float), np.zeros(members))
    model = _closed_labels if 2 <= len(votes.labels) <= FEW_LABELS else _open_labels
    return model(votes, members, _family_weights(votes, members))


def _closed_labels(votes: SparseVotes, members: int, weights: Floats) -> Posterior:
    """Each member has a confusion matrix. Chances are examples × labels."""
    from scipy.sparse import csr_array

    size = len(votes.labels)
    same = np.eye(size)
    known = np.flatnonzero(votes.truth >= 0)
    entries = (votes.examples, votes.members * size + votes.codes)
    heard = csr_array((np.ones(len(votes.codes)), entries), shape=(len(votes.truth), members * size))

    def anchored(odds: Floats) -> Floats:
        odds[known] = same[votes.truth[known]]
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def updated(chances: Floats) -> Floats:
        # Members × labels answered × truths.
        counts = (heard.T @ chances).reshape(members, size, size)
        accuracy = _shrunk(np.einsum("mkk->m", counts), counts.sum(axis=(1, 2)))[:, np.newaxis, np.newaxis]
        counts += _CONFUSION_PSEUDO_COUNT * (accuracy * same + (1 - accuracy) * (1 - same) / (size - 1))
        evidence = np.log(counts / counts.sum(axis=1, keepdims=True)) * weights[:, np.newaxis, np.newaxis]
        scores = heard @ evidence.reshape(-1, size) + np.log(chances.sum(axis=0) + 1)
        return anchored(np.exp(scores - scores.max(axis=1, keepdims=True)))

    chances = _fixed_point(updated, anchored(heard @ np.kron(weights[:, np.newaxis], same) + 1e-9))
    right = chances[votes.examples, votes.codes]
    return Posterior.of(votes, members, chances.argmax(axis=1), chances.max(axis=1), right)


def _open_labels(votes: SparseVotes, members: int, weights: Floats) -> Posterior:
    """Each member has one accuracy. Chances are by candidate."""
    candidates = _Candidates(votes, members)
    wrong_answers = np.clip(len(votes.labels) - 1, 1, _MOST_WRONG_ANSWERS)

    def updated(chances: Floats) -> Floats:
        accuracy = _accuracies(votes, members, chances[candidates.of_answer])
        return candidates.chances(np.log1p(accuracy / (1 - accuracy) * wrong_answers) * weights)

    return candidates.posterior(_fixed_point(updated, candidates.chances(2 * weights)))


def _fixed_point(updated: Callable[[Floats], Floats], chances: Floats) -> Floats:
    for _ in range(_MOST_ROUNDS):
        before = chances
        chances = updated(chances)
        if np.abs(chances - before).max() < _SETTLED:
            break
    return chances


def _accuracies(votes: SparseVotes, members: int, right: Floats) -> Floats:
    """By member, from each answer's chance of being right."""
    return _shrunk(np.bincount(votes.members, right, members), np.bincount(votes.members, minlength=members))


def _shrunk(right: NDArray[Any], answered: NDArray[Any]) -> Floats:
    mean = (right.sum() + 0.5) / (answered.sum() + 1)
    return np.asarray((right + _ACCURACY_PSEUDO_COUNT * mean) / (answered + _ACCURACY_PSEUDO_COUNT))


class _Candidates:
    """A weighted vote among each example's candidates: the labels that somebody gave it.

    So an open set of labels needs no table. Scores and chances are by candidate.

    Attributes:
        of_answer: For each answer in the votes, its candidate.
        examples, codes: For each candidate, its example and its label.
    """

    def __init__(self, votes: SparseVotes, members: int) -> None:
        self._votes = votes
        self._members = members
        keys = votes.examples.astype(np.int64) * len(votes.labels) + votes.codes
        pairs, self.of_answer = np.unique(keys, return_inverse=True)
        self.examples, self.codes = np.divmod(pairs, len(votes.labels))
        self.is_true = votes.truth[self.examples] == self.codes

    def scores(self, weights: Floats) -> Floats:
        return np.bincount(self.of_answer, weights[self._votes.members]).astype(float)

    def softmax(self, scores: Floats) -> tuple[Floats, Floats]:
        """The chances, and each example's log normaliser. Beside the candidates, "none of these" scores 0."""
        top = np.zeros(len(self._votes.truth))
        np.maximum.at(top, self.examples, scores)
        odds = np.exp(scores - top[self.examples])
        totals = np.bincount(self.examples, odds, len(top)) + np.exp(-top)
        return odds / totals[self.examples], top + np.log(totals)

    def chances(self, weights: Floats) -> Floats:
        """The chances under these weights, with the known truths certain."""
        is_known = self._votes.truth[self.examples] >= 0
        return np.asarray(np.where(is_known, self.is_true, self.softmax(self.scores(weights))[0]))

    def likeliest(self, scores: Floats) -> Ints:
        order = np.argsort(scores, kind="stable")
        return spread(self.codes[order], self.examples[order], len(self._votes.truth), ABSTAIN)

    def posterior(self, chances: Floats) -> Posterior:
        codes = self.likeliest(chances)
        confidences = np.bincount(self.examples, chances * (self.codes == codes[self.examples]), len(codes))
        right = chances[self.of_answer]
        return Posterior.of(self._votes, self._members, codes, np.asarray(confidences), right)


def _fitted_weights(known: SparseVotes, members: int) -> Floats:
    """The weights of a vote that is fitted to the known truths alone: a conditional logit.

        P(label | answers) ∝ exp(Σ (shared + own_m)), over the members m that gave the label

    It models the truth given all answers, so members that repeat each other share one weight between them.
    """
    from scipy.optimize import minimize

    candidates = _Candidates(known, members)
    precision = np.array([_SHARED, *[_OWN] * members]) ** -2

    def loss_and_gradient(terms: Floats) -> tuple[float, Floats]:
        scores = candidates.scores(terms[0] + terms[1:])
        chances, log_normalisers = candidates.softmax(scores)
        loss = log_normalisers.sum() - scores @ candidates.is_true + precision @ terms**2 / 2
        residuals = (chances - candidates.is_true)[candidates.of_answer]
        by_member = np.bincount(known.members, residuals, members)
        return loss, np.append(by_member.sum(), by_member) + precision * terms

    terms = minimize(loss_and_gradient, np.zeros(len(precision)), jac=True, method="L-BFGS-B").x
    return np.asarray(terms[0] + terms[1:])


def _cross_validated(known: SparseVotes, members: int) -> Ints:
    """The fitted vote's label for each known example, from weights that were fitted without it."""
    fold_of = np.random.default_rng(0).permutation(len(known.truth)) % _FOLDS
    labels = np.empty(len(fold_of), dtype=np.intp)
    for fold in range(_FOLDS):
        weights = _fitted_weights(known.take(np.flatnonzero(fold_of != fold)), members)
        held_out = _Candidates(known.take(np.flatnonzero(fold_of == fold)), members)
        labels[fold_of == fold] = held_out.likeliest(held_out.scores(weights))
    return labels


def _family_weights(votes: SparseVotes, members: int) -> Floats:
    """One over the size of each member's family: the members whose errors are correlated with its own.

    If members err independently, the agreement C of two beyond chance is the product of their skills. So any
    two others give a member's skill: s_i² = C_ik · C_il / C_kl. A family agrees far more than those skills
    allow. So do good members that share the examples' difficulty, but they shade into the rest, where a
    family stands apart.
    """
    if not _FEWEST_MEMBERS <= members <= _MOST_MEMBERS:
        return np.ones(members)
    kappa, standard_error = _agreement(votes, members)
    correlation = _error_correlation(kappa, standard_error)
    membership = ((correlation - _UNRELATED) / (_COPIES - _UNRELATED)).clip(0, 1)
    membership *= _set_apart((1 - kappa).clip(0))
    np.fill_diagonal(membership, 1)
    return np.asarray(1 / membership.sum(axis=1))


def _error_correlation(kappa: Floats, standard_error: Floats) -> Floats:
    """Members × members. Each kappa is moved by its standard error toward the lower correlation."""
    members = len(kappa)
    high = (kappa + standard_error).clip(0)
    low = kappa - standard_error
    usable = (low > standard_error) & ~np.eye(members, dtype=bool)
    skills = np.ones(members)
    for member in range(members):
        others = np.arange(members) != member
        pairs = usable & np.outer(others, others)
        squared_skills = np.outer(high[member], high[member])[pairs] / low[pairs]
        skills[member] = math.sqrt(squared_skills.min(initial=0.999))
    return np.asarray((low - np.outer(skills, skills)) / np.sqrt(np.outer(1 - skills**2, 1 - skills**2)))


def _set_apart(distances: Floats) -> NDArray[np.bool_]:
    """Which pairs lie in one cluster that has a clear gap around it."""
    together = np.zeros(distances.shape, dtype=bool)
    for cluster, row in zip(together, distances, strict=True):
        order = np.argsort(row, kind="stable")
        # Each size at which the next member is much farther than the last, with two outsiders left at least.
        gaps = np.flatnonzero(row[order[2:-1]] > _APART * row[order[1:-2]])
        cluster[order[: gaps[-1] + 2 if gaps.size else 0]] = True
    return np.asarray(together & together.T)


def _agreement(votes: SparseVotes, members: int) -> Floats:
    """Cohen's kappa for each pair, on a sample of the examples that both answered, and its standard error."""
    sample = votes.take(random_rows(len(votes.truth), _CELLS // members))
    table = np.full((members, len(sample.truth)), ABSTAIN, dtype=np.int32)
    table[sample.members, sample.examples] = sample.codes
    answered = (table >= 0).astype(np.float32)
    met = (answered @ answered.T).astype(float)
    same = np.array([((table == row) & (row >= 0)).sum(axis=1) for row in table]) / met.clip(1)
    common = np.argsort(-np.bincount(votes.codes))[:_COMMON_LABELS]
    label_shares = np.array([(table == code).sum(axis=1) for code in common]) / answered.sum(axis=1).clip(1)
    chance = (label_shares.T @ label_shares).clip(max=0.999)
    standard_error = np.sqrt((same * (1 - same) + 1 / (met + 1)) / (met + 1)) / (1 - chance)
    return np.where(met >= _FEWEST_SHARED, [(same - chance) / (1 - chance), standard_error], [[[0]], [[1]]])


def verification_weights(
    known: NDArray[np.bool_], uncertainty: Floats, guesses: Ints, votes: Votes | None, groups: Ints | None
) -> Floats | None:
    """Each row's weight: all 0 if no weights will do, and None if the known rows look like a random sample.

    People label the rows that look doubtful (*verification bias*). So the known rows are compared with all
    rows, on covariates that need no truth. If they differ, each counts for 1 / P(known | uncertainty). If
    they differ even then, or leave out the surest rows, no estimate can be made from them.

    `uncertainty` and `guesses`, the likeliest labels, must not depend on the truths.
    """
    if known.all() or not known.any():
        return None
    covariates = list(_covariates(uncertainty, guesses, votes, int(known.sum())))
    if _are_balanced(known / known.mean(), covariates, groups):
        return None
    weights = _inverse_propensities(known, uncertainty)
    is_enough = weights.any() and weights.sum() ** 2 / (weights @ weights) >= _FEWEST_EFFECTIVE
    return weights if is_enough and _are_balanced(weights, covariates, groups) else np.zeros(len(known))


def verification_note(weights: Floats) -> str:
    if weights.any():
        return f"{NOT_TYPICAL}, so each counts for the rows that it stands for."
    return f"{NOT_TYPICAL}, so the accuracy on new examples cannot be told from them. {REMEDY}"


def _covariates(uncertainty: Floats, guesses: Ints, votes: Votes | None, known: int) -> Iterator[Floats]:
    rank = _ranks(uncertainty)
    yield rank
    # This one stands out for a handful of rows from the very top.
    yield -np.log1p(-rank)
    commonest = np.argsort(-np.bincount(guesses + 1), kind="stable")[:_MOST_LABELS] - 1
    marks = [guesses == label for label in commonest]
    for answers in map(votes.answers, range(min(len(votes.codes), _MOST_COMPARED))) if votes else ():
        marks.append(answers.values == guesses)
        if answers.confidence is not None or answers.probabilities is not None:
            confidence = answers.own_probability() if answers.confidence is None else answers.confidence
            yield _ranks(np.nan_to_num(confidence, nan=-np.inf))
    for mark in marks:
        if known * min(mark.mean(), 1 - mark.mean()) >= _FEWEST_EXPECTED:
            yield mark.astype(float)


def _ranks(values: Floats) -> Floats:
    """Each value's rank as a share, strictly between 0 and 1. Ties get their middle."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[places] / len(values))


def _are_balanced(weights: Floats, covariates: list[Floats], groups: Ints | None) -> bool:
    """Whether each covariate's weighted sum is its plain sum, within the noise of drawing rows or groups."""
    excess = weights - 1
    limit = NormalDist().inv_cdf(1 - _RISK / (2 * len(covariates)))
    for covariate in covariates:
        deviations = covariate - covariate.mean()
        variance = deviations.var() * (excess @ excess)
        if groups is not None:
            group_means = np.bincount(groups, deviations)[groups] / np.bincount(groups)[groups]
            variance = max(variance, group_means.var() * np.sum(np.bincount(groups, excess) ** 2))
        if abs(excess @ deviations) > limit * np.sqrt(variance) + 1e-9:
            return False
    return True


def _inverse_propensities(known: NDArray[np.bool_], uncertainty: Floats) -> Floats:
    """Each row's weight, by isotonic regression; all 0 if too many of the surest rows have no truth."""
    from scipy.optimize import isotonic_regression

    _, level, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    propensity = isotonic_regression(np.bincount(level, known) / sizes, weights=sizes).x[level]
    if np.mean(propensity == 0) > _MOST_UNCOVERED:
        return np.zeros(len(known))
    surest = propensity <= propensity[known].min()
    propensity[surest] = known[surest].mean()
    return np.asarray(known / propensity)
