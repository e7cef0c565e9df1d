"""Truths from the members' agreement, checked against those that are known.

Dawid and Skene's method can lock on to mistakes that most members share, and a few anchored rows do not pull
it away. So where a vote that is fitted to the known truths predicts them better, that vote takes its place.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from votesack.data.examples import ABSTAIN, FEW_LABELS, SparseVotes, random_rows
from votesack.data.types import Floats, Ints
from votesack.statistics import LogisticRegression

# MERGED The labels that were proposed for each example, so that an open set of labels needs no table.


class Candidates:
    """A candidate is an example and a label that somebody gave it. Scores and chances are by candidate.

    Attributes:
        of_answer: For each answer in the votes, its candidate.
        examples, codes: For each candidate, its example and its label.
    """

    def __init__(self, votes: SparseVotes) -> None:
        self._truth = votes.truth
        pairs, self.of_answer = np.unique(
            votes.examples.astype(np.int64) * len(votes.labels) + votes.codes, return_inverse=True
        )
        self.examples, self.codes = np.divmod(pairs, len(votes.labels))
        self.is_true = votes.truth[self.examples] == self.codes

    def softmax(self, scores: NDArray[Any]) -> tuple[Floats, Floats]:
        """The chances, and each example's log normaliser. Beside the candidates, "none of these" scores 0."""
        top = np.zeros(len(self._truth))
        np.maximum.at(top, self.examples, scores)
        odds = np.exp(scores - top[self.examples])
        totals = np.bincount(self.examples, odds, len(top)) + np.exp(-top)
        return odds / totals[self.examples], top + np.log(totals)

    def anchored(self, scores: NDArray[Any]) -> Floats:
        """The chances, with the known truths certain."""
        return np.asarray(np.where(self._truth[self.examples] >= 0, self.is_true, self.softmax(scores)[0]))

    def likeliest(self, scores: Floats) -> Ints:
        codes, order = np.full(len(self._truth), ABSTAIN), np.argsort(scores, kind="stable")
        codes[self.examples[order]] = self.codes[order]
        return codes

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        return np.asarray(
            np.bincount(self.examples, chances * (self.codes == codes[self.examples]), len(codes))
        )


# MERGED Finds families of members whose errors are correlated, without any truth.
#
# If members err independently, the agreement C of two beyond chance is the product of their skills. So any
# two others give a member's skill: s_i² = C_ik · C_il / C_kl. A family agrees far more than those skills
# allow. So do good members that share the examples' difficulty, but they shade into the rest, where a family
# stands apart.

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


def family_weights(votes: SparseVotes, members: int) -> Floats:
    """One over the size of each member's family."""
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
    for own, row in zip(together, distances, strict=True):
        order = np.argsort(row, kind="stable")
        # Each size at which the next member is much farther than the last, with two outsiders left at least.
        gaps = np.flatnonzero(row[order[2:-1]] > _APART * row[order[1:-2]])
        own[order[: gaps[-1] + 2 if gaps.size else 0]] = True
    return np.asarray(together & together.T)


def _agreement(votes: SparseVotes, members: int) -> Floats:
    """Cohen's kappa for each pair, on a sample of the examples that both answered, and its standard error."""
    sample = votes.take(random_rows(len(votes.truth), _CELLS // members))
    table = np.full((members, len(sample.truth)), ABSTAIN, dtype=np.int32)
    table[sample.members, sample.examples] = sample.codes
    answered = (table >= 0).astype(np.float32)
    met = (answered @ answered.T).astype(float)
    same = np.array([((table == own) & (own >= 0)).sum(axis=1) for own in table]) / met.clip(1)
    common = np.argsort(-np.bincount(votes.codes))[:_COMMON_LABELS]
    label_shares = np.array([(table == code).sum(axis=1) for code in common]) / answered.sum(axis=1).clip(1)
    chance = (label_shares.T @ label_shares).clip(max=0.999)
    standard_error = np.sqrt((same * (1 - same) + 1 / (met + 1)) / (met + 1)) / (1 - chance)
    return np.where(met >= _FEWEST_SHARED, [(same - chance) / (1 - chance), standard_error], [[[0]], [[1]]])


# MERGED Truths from the members' agreement: Dawid and Skene's method, guarded against families of members.
#
#     P(truth = k | answers) ∝ P(k) · Π_m P(member m's answer | truth = k) ^ family_weight[m]
#
# Expectation–maximisation alternates between these probabilities and each member's P(answer | truth).
# It takes members to err independently, so a family that shares its mistakes would pass for a set of
# experts. Here a family has the weight of one member. Known truths stay fixed, and so anchor the rest.

# The rounds end once no probability moves by this much, or else at this many.
_SETTLED, _MOST_ROUNDS = 1e-3, 60
# They shrink a member's confusions toward its one accuracy, and that toward the pool's. They are fixed, since
# the counts rest on guessed truths, which would fit them too.
_CONFUSION_PSEUDO_COUNT, _ACCURACY_PSEUDO_COUNT = 1.0, 4.0
# Among open labels, wrong answers gather on a few. Taking them as spread over all would overrate agreement.
_MOST_WRONG_ANSWERS = 10


@dataclass(frozen=True)
class Posterior:
    codes: Ints
    """The likeliest truths; −1 for an example that nobody answered."""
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
            _shrunk(
                np.bincount(votes.members, right, members), np.bincount(votes.members, minlength=members)
            ),
        )

    @property
    def uncertainty(self) -> Floats:
        return 1 - self.confidences


def dawid_skene(votes: SparseVotes, members: int) -> Posterior:
    """For votes that hold valid answers only."""
    if not votes.codes.size:
        return Posterior(votes.truth, (votes.truth >= 0).astype(float), np.zeros(members))
    model = (_Closed if 2 <= len(votes.labels) <= FEW_LABELS else _Open)(votes, members)
    weights = family_weights(votes, members)
    chances = model.start(weights)
    for _ in range(_MOST_ROUNDS):
        before = chances
        chances = model.updated(chances, weights)
        if np.abs(chances - before).max() < _SETTLED:
            break
    codes = model.decided(chances)
    return Posterior.of(votes, members, codes, model.chance_of(chances, codes), model.right(chances))


def _shrunk(right: NDArray[Any], answered: NDArray[Any]) -> Floats:
    mean = (right.sum() + 0.5) / (answered.sum() + 1)
    return np.asarray((right + _ACCURACY_PSEUDO_COUNT * mean) / (answered + _ACCURACY_PSEUDO_COUNT))


class _Closed:
    """Chances are examples × labels, and each member has a table of confusions."""

    def __init__(self, votes: SparseVotes, members: int) -> None:
        from scipy.sparse import csr_array

        self._votes = votes
        self._members = members
        self._size = len(votes.labels)
        shape = (len(votes.truth), members * self._size)
        self._heard = csr_array(
            (np.ones(len(votes.codes)), (votes.examples, votes.members * self._size + votes.codes)),
            shape=shape,
        )
        self._known = np.flatnonzero(votes.truth >= 0)

    def start(self, weights: Floats) -> Floats:
        counts = self._heard @ np.kron(weights[:, np.newaxis], np.eye(self._size))
        return self._anchored(counts + 1e-9)

    def updated(self, chances: Floats, weights: Floats) -> Floats:
        size = self._size
        same = np.eye(size)
        # Members × labels answered × truths.
        counts = (self._heard.T @ chances).reshape(self._members, size, size)
        accuracy = _shrunk(np.einsum("mkk->m", counts), counts.sum(axis=(1, 2)))[:, np.newaxis, np.newaxis]
        counts += _CONFUSION_PSEUDO_COUNT * (accuracy * same + (1 - accuracy) * (1 - same) / (size - 1))
        evidence = np.log(counts / counts.sum(axis=1, keepdims=True)) * weights[:, np.newaxis, np.newaxis]
        scores = self._heard @ evidence.reshape(-1, size) + np.log(chances.sum(axis=0) + 1)
        return self._anchored(np.exp(scores - scores.max(axis=1, keepdims=True)))

    def decided(self, chances: Floats) -> Ints:
        return np.asarray(chances.argmax(axis=1))

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        return chances[np.arange(len(codes)), codes]

    def right(self, chances: Floats) -> Floats:
        return chances[self._votes.examples, self._votes.codes]

    def _anchored(self, odds: Floats) -> Floats:
        odds[self._known] = np.eye(self._size)[self._votes.truth[self._known]]
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


class _Open:
    """Chances are by candidate, and each member has one accuracy."""

    def __init__(self, votes: SparseVotes, members: int) -> None:
        self._votes = votes
        self._members = members
        self._candidates = Candidates(votes)

    def start(self, weights: Floats) -> Floats:
        return self._chances(2 * weights)

    def updated(self, chances: Floats, weights: Floats) -> Floats:
        who = self._votes.members
        accuracy = _shrunk(
            np.bincount(who, self.right(chances), self._members), np.bincount(who, minlength=self._members)
        )
        wrong_answers = np.clip(len(self._votes.labels) - 1, 1, _MOST_WRONG_ANSWERS)
        return self._chances(np.log1p(accuracy / (1 - accuracy) * wrong_answers) * weights)

    def decided(self, chances: Floats) -> Ints:
        return self._candidates.likeliest(chances)

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        return self._candidates.chance_of(chances, codes)

    def right(self, chances: Floats) -> Floats:
        return chances[self._candidates.of_answer]

    def _chances(self, weights: Floats) -> Floats:
        return self._candidates.anchored(
            np.bincount(self._candidates.of_answer, weights[self._votes.members])
        )


# MERGED A weighted vote that is fitted to the known truths alone: a conditional logit.
#
#     P(label | answers) ∝ exp(Σ (shared + own_m)), over the members m that gave the label
#
# It models the truth given all answers, so members that repeat each other share one weight between them.

# Standard deviations of the prior, in log odds. With few truths it stays near the plain majority.
_SHARED, _OWN = 2.0, 0.7
_FOLDS = 5


class FittedVote:
    def __init__(self, votes: SparseVotes, members: int) -> None:
        self._votes, self._members = votes, members
        self._known = votes.take(np.flatnonzero(votes.truth >= 0))

    def cross_validated(self) -> Ints:
        """The label for each known example, from weights that were fitted without it."""
        count = len(self._known.truth)
        fold_of = np.random.default_rng(0).permutation(count) % _FOLDS
        labels = np.empty(count, dtype=np.intp)
        for fold in range(_FOLDS):
            weights = self._weights(self._known.take(np.flatnonzero(fold_of != fold)))
            held_out = self._known.take(np.flatnonzero(fold_of == fold))
            candidates = Candidates(held_out)
            labels[fold_of == fold] = candidates.likeliest(_scores(held_out, candidates, weights))
        return labels

    def posterior(self) -> Posterior:
        votes, candidates = self._votes, Candidates(self._votes)
        chances = candidates.anchored(_scores(votes, candidates, self._weights(self._known)))
        codes = candidates.likeliest(chances)
        right = chances[candidates.of_answer]
        return Posterior.of(votes, self._members, codes, candidates.chance_of(chances, codes), right)

    def _weights(self, votes: SparseVotes) -> Floats:
        from scipy.optimize import minimize

        candidates = Candidates(votes)
        precision = np.array([_SHARED, *[_OWN] * self._members]) ** -2

        def loss_and_gradient(terms: Floats) -> tuple[float, Floats]:
            scores = _scores(votes, candidates, terms[0] + terms[1:])
            chances, log_normalisers = candidates.softmax(scores)
            loss = log_normalisers.sum() - scores @ candidates.is_true + precision @ terms**2 / 2
            residuals = (chances - candidates.is_true)[candidates.of_answer]
            by_member = np.bincount(votes.members, residuals, self._members)
            return loss, np.append(by_member.sum(), by_member) + precision * terms

        terms = minimize(loss_and_gradient, np.zeros(len(precision)), jac=True, method="L-BFGS-B").x
        return np.asarray(terms[0] + terms[1:])


def _scores(votes: SparseVotes, candidates: Candidates, weights: Floats) -> Floats:
    return np.bincount(candidates.of_answer, weights[votes.members]).astype(float)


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


@dataclass(frozen=True)
class Inference:
    posterior: Posterior
    blind: Posterior
    """From the answers alone. Labelling more rows does not move it."""
    confidences: Floats
    """Each label's chance of being right. The posterior's own are only fit to rank the examples."""
    notes: list[str]


def infer_blind(votes: SparseVotes, members: int) -> Posterior:
    return dawid_skene(replace(_valid(votes), truth=np.full(len(votes.truth), ABSTAIN)), members)


def infer(votes: SparseVotes, members: int) -> Inference:
    votes, blind = _valid(votes), infer_blind(votes, members)
    known = np.flatnonzero(votes.truth >= 0)
    if len(known) >= _FEWEST_TRUTHS_TO_COMPARE and votes.codes.size:
        vote = FittedVote(votes, members)
        theirs = blind.codes[known] == votes.truth[known]
        ours = vote.cross_validated() == votes.truth[known]
        if _leads(ours, theirs):
            note = (
                f"The members' agreement gets {theirs.mean():.0%} of the known truths right, and a vote "
                f"fitted to them {ours.mean():.0%}, cross-validated. So that vote infers the rest."
            )
            posterior = vote.posterior()
            return Inference(posterior, blind, posterior.confidences, [note])
    posterior = dawid_skene(votes, members) if known.size else blind
    confidences = _calibrated(posterior, blind, votes)
    overturned = _share_overturned(votes, posterior.codes)
    if len(known) >= _TRUTHS_THAT_SETTLE_IT or overturned < _WIDE_DISAGREEMENT:
        return Inference(posterior, blind, confidences, [])
    note = (
        f"On {overturned:.0%} of the examples, the inferred label is not the majority's. Either a few "
        "members know better, or related ones share their mistakes, and agreement cannot tell which. "
        f"About {_TRUTHS_THAT_SETTLE_IT} truths on random rows would."
    )
    return Inference(posterior, blind, confidences, [note])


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
    """The model multiplies the odds for each agreeing answer, as if it were independent evidence.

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
    by_lot = iter(np.random.default_rng(0).permutation(len(uncertainty)).tolist())
    order: dict[int, None] = {}
    while len(order) < len(uncertainty):
        source = by_lot if len(order) % 2 else by_uncertainty
        order[next(row for row in source if row not in order)] = None
    return np.array(list(order), dtype=np.intp)


def _valid(votes: SparseVotes) -> SparseVotes:
    valid = votes.codes >= 0
    codes = votes.codes[valid].astype(np.intp)
    return replace(votes, members=votes.members[valid], examples=votes.examples[valid], codes=codes)


def _leads(ours: NDArray[np.bool_], theirs: NDArray[np.bool_]) -> bool:
    """McNemar's test."""
    return int(ours.sum()) - int(theirs.sum()) > _LEAD_TO_OVERRULE * math.sqrt(np.sum(ours != theirs))


def _share_overturned(votes: SparseVotes, inferred: Ints) -> float:
    """Of the answered examples without a truth: those where another label has more votes."""
    candidates = Candidates(votes)
    counts = np.bincount(candidates.of_answer)
    most = np.zeros(len(inferred))
    np.maximum.at(most, candidates.examples, counts)
    ours = np.bincount(votes.examples, votes.codes == inferred[votes.examples], len(inferred))
    counted = (most > 0) & (votes.truth < 0)
    return float(np.mean(ours[counted] < most[counted])) if counted.any() else 0.0
