"""Scores a subset by how well a weighted vote of its members explains the truth. Lower is better.

    score = ( −log(likelihood · the weights' prior) of the subset's fitted vote
            + a small penalty for each member
            + pseudo-examples · the error under independence
            + a penalty for each answer that a quorum lacks ) / the examples in the search's sample

The terms are in nats. `_penalties` holds all but the first, for exact scores and for guesses alike. The model
of the vote is in vote_models.py. The score is no error rate: an example that nobody answers, for one,
costs only a guess. So `prefers_single` ends the search with a check of the decisions themselves.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.voting.learned import (
    JudgedRule,
    LearnedVotes,
    error_factors,
    one_thread,
    pseudo_examples,
)
from votesack_plugins.voting.member_models import MOST_OWN_WEIGHTS, Floats32, Sample
from votesack_plugins.voting.vote_models import (
    MOST_SLOTS,
    NONE_OF_THESE,
    UNSEEN_ANSWERS,
    ClosedModel,
    Design,
    FittedWeights,
    Model,
    OpenModel,
    distinct_answers,
    fit,
    prior_precision,
    start_weights,
    systematic_draws,
)


def originals(pool: votesack.Pool) -> Ints:
    """For each member, the first by name of those with the same answers. A copy adds nothing to a vote."""
    votes = pool.votes
    assert votes is not None
    original = np.arange(len(pool))
    by_checksum: dict[int, list[int]] = defaultdict(list)
    for member in np.argsort(pool.name_rank).tolist():
        answers = votes.answers(member)
        alike = by_checksum[zlib.crc32(answers.values.tobytes())]
        original[member] = next(
            (other for other in alike if _are_same(answers, votes.answers(other))), member
        )
        if original[member] == member:
            alike.append(member)
    return original


def _are_same(first: plugin.Answers, second: plugin.Answers) -> bool:
    pairs = [
        (getattr(first, part), getattr(second, part)) for part in ("values", "confidence", "probabilities")
    ]
    return list(first.listed) == list(second.listed) and all(
        ours is theirs if ours is None or theirs is None else np.array_equal(ours, theirs, equal_nan=True)
        for ours, theirs in pairs
    )


MOST_DROPPED = 2
"""An exchange asks about the members without any two, so one expansion serves those."""
# As many candidates as stay in the processor's cache.
_CANDIDATES_AT_ONCE = 16
# Rounding must not make a Schur complement negative.
_TINY = 1e-6


class Neighbours:
    """The loss near a fitted ensemble, to second order. One pass over a candidate then prices any exchange.

    With the gradient g and the Hessian H at the fitted weights v, where an outsider's weight is 0:

        loss(w) ≈ loss(v) + g·(w − v) + (w − v)·H·(w − v) / 2  =  at_zero − b·w + w·H·w / 2,     b = H·v − g

    For any subset, the least of this plus the weights' prior is  at_zero − b·(H + precision)⁻¹·b / 2,
    over the subset's rows of b and H. A candidate adds one row, so the Schur complement gives its gain.

    It is close while the weights move little. It overrates a candidate that is far better than any member.
    """

    def __init__(
        self, members: Sequence[int], weights: Floats, design: Design, evidence_of: Callable[[int], Floats32]
    ) -> None:
        """The members' `design` has the fitted `weights`, and `evidence_of` gives any member's feature."""
        self._place = {member: place for place, member in enumerate(members, 1)}
        self._weights = weights
        self._evidence_of = evidence_of
        loss, chances = design.loss(weights)
        gradient = design.gradient(chances)
        self._residuals = design.residuals(chances).ravel()
        self._subsample = design.hessian_subsample(chances)
        self._whitened = self._subsample.whitened(design.features.take(self._subsample.rows, axis=2))
        self._hessian = (self._whitened @ self._whitened.T).astype(float)
        self._b = self._hessian @ weights - gradient
        self._at_zero = loss - gradient @ weights + weights @ self._hessian @ weights / 2
        self._rows = {
            member: np.array([self._b[place], self._hessian[place, place], *self._hessian[place]])
            for member, place in self._place.items()
        }
        """For each member seen so far: its b, its own entry of H, and its entries with each feature."""

    def covers(self, base: Sequence[int]) -> bool:
        return len(self._place) - MOST_DROPPED <= len(base) and all(member in self._place for member in base)

    def losses(self, bases: Sequence[Sequence[int]], candidates: Sequence[int]) -> Floats:
        """Bases × candidates: the least loss of each of these equally large bases, plus each candidate."""
        unseen = [candidate for candidate in candidates if candidate not in self._rows]
        for start in range(0, len(unseen), _CANDIDATES_AT_ONCE):
            self._add_rows(unseen[start : start + _CANDIDATES_AT_ONCE])
        rows = np.array([self._rows[candidate] for candidate in candidates]).T
        own_b, with_itself, with_features = rows[0], rows[1], rows[2:]
        # The candidate comes last.
        precision = prior_precision(len(bases[0]) + 1)
        kept, hessians = self._blocks(bases)
        inverses = np.linalg.inv(hessians + precision[:-1, :-1])
        base_weights = self._b[kept][:, np.newaxis] @ inverses
        base_losses = self._at_zero - np.vecdot(base_weights, self._b[kept][:, np.newaxis]) / 2

        # Bases × features × candidates.
        coupling = with_features[kept] + precision[:-1, -1:]
        unexplained = own_b - (base_weights @ coupling)[:, 0]
        complement = with_itself + precision[-1, -1] - ((inverses @ coupling) * coupling).sum(axis=1)
        return np.asarray(base_losses - unexplained**2 / np.maximum(complement, _TINY) / 2)

    def own_losses(self, bases: Sequence[Sequence[int]]) -> Floats:
        """The least loss of each of these equally large bases."""
        kept, hessians = self._blocks(bases)
        weights = np.linalg.solve(hessians + prior_precision(len(bases[0])), self._b[kept, np.newaxis])
        return np.asarray(self._at_zero - np.vecdot(weights[..., 0], self._b[kept]) / 2)

    def _blocks(self, bases: Sequence[Sequence[int]]) -> tuple[Ints, Floats]:
        """For each base: the places of its features, and its block of H."""
        kept = np.array([[0, *map(self._place.__getitem__, base)] for base in bases])
        return kept, self._hessian[kept[:, :, np.newaxis], kept[:, np.newaxis]]

    def _add_rows(self, candidates: list[int]) -> None:
        evidence = [self._evidence_of(candidate) for candidate in candidates]
        gradients = np.array([own.ravel() @ self._residuals for own in evidence])
        whitened = self._subsample.whitened(
            np.array([own.take(self._subsample.rows, axis=1) for own in evidence])
        )
        with_features = whitened @ self._whitened.T
        with_itself = np.einsum("jc,jc->j", whitened, whitened)
        rows = np.column_stack([with_features @ self._weights - gradients, with_itself, with_features])
        self._rows.update(zip(candidates, rows, strict=True))


# Fewer rows are quick to fit as they are.
_LEAST_ROWS = 1500
# Fewer members cannot tell which examples are easy, and more would only take longer.
_LEAST_JUDGES, _MOST_JUDGES = 10, 60
# An example that this share of the members gets wrong can go either way in a vote, so it is always kept.
_HARD = 0.5
# No example counts for more than one over this, which bounds the noise from an easy one that goes wrong.
_LEAST_CHANCE = 0.15


def thinned(sample: Sample, votes: plugin.Votes, best_first: Ints) -> Sample:
    """A smaller sample that compares ensembles as well as the whole one does.

        P(an example is kept) = (the share of members that get it wrong / HARD)²,  between LEAST_CHANCE and 1

    One that is kept counts for 1 / P, so sums have no bias. Nearly all of an ensemble's loss comes from the
    hard examples, so this is about as exact with half the rows. Weights that are to be served use the whole
    sample. `best_first` are all the members.
    """
    if len(sample.rows) <= _LEAST_ROWS or len(best_first) < _LEAST_JUDGES:
        return sample
    judges = best_first[:: math.ceil(len(best_first) / _MOST_JUDGES)]
    is_wrong = (
        np.array([votes.codes[judge].take(sample.rows) for judge in judges]) != votes.truth[sample.rows]
    )
    # The best member's mistakes are what an ensemble has to mend, so all of those are kept.
    chances = np.maximum((is_wrong.mean(axis=0) / _HARD) ** 2, is_wrong[0]).clip(_LEAST_CHANCE, 1)
    # In order of hardness, so that each degree of it keeps its share.
    order = np.argsort(chances, kind="stable")
    kept = np.sort(order[systematic_draws(chances[order]) > 0])
    weights = np.ones(len(votes.truth)) if sample.weights is None else sample.weights.copy()
    weights[sample.rows] /= chances
    return Sample(sample.rows[kept], weights)


# The sample's rows. With few labels a row is cheap and tells little, so it may then have this many cells.
_ROWS, _CELLS = 3000, 50_000
# No fit of more members would end within a usual time limit.
_MOST_MEMBERS = 2000
# In nats for each example. Only the loss is needed here, and it settles a step sooner than the weights do.
_TOLERANCE = 4e-4
# The best members, whose fit shows how correlated the pool's errors are. A typical ensemble has so many.
_MEMBERS_IN_TRIAL = 6
# Room for the evidence of all the candidates that `stepwise` looks at.
_MEMBERS_CACHED = 300
# Bounds the memory of guesses.
_GUESSES_AT_ONCE = 256
# Among open labels, a candidate is tried at these parts of the others' mean weight, and gets the better.
# A weak one needs the small part; one part between them lost a quarter of a point on generated free text.
_PARTS_OF_MEAN_WEIGHT = (0.3, 1.0)


class Losses(ABC):
    """The log loss of a subset's fitted vote, and quick guesses of it for a subset with one more member.

    All subsets are fitted on one sample of the examples, from a start that the pool sets. So within a pool a
    loss depends on the subset alone, and only the guesses depend on what was asked before.
    The methods take members as `subset` gives them.

    Attributes:
        original: For each member, the one that stands for all its copies.
        examples: What the sample counts for in all.
        max_size: The largest subset that can be fitted.
    """

    max_size = _MOST_MEMBERS

    def __init__(self, pool: votesack.Pool, model: Model, rows: int) -> None:
        self.original = originals(pool)
        self._is_mute = model.is_mute
        self._name_rank = pool.name_rank
        self._best_first = np.lexsort((pool.name_rank, -model.records.right))
        self.sample = thinned(model.records.sample(rows), model.votes, self._best_first)
        self.examples = self.sample.total(self.sample.rows)
        self._fit = cache(self._fitted)

    def subset(self, members: Members) -> tuple[int, ...]:
        """Without those who add no evidence, or a fit's rounding could pass for their gain.

        It is in the order of names, so that the order of the pool's columns changes no rounding either.
        """
        distinct = {int(self.original[member]) for member in members if not self._is_mute[member]}
        return tuple(sorted(distinct, key=self._name_rank.__getitem__))

    def of(self, members: tuple[int, ...]) -> float:
        """In nats, summed over the sample, with the weights' prior."""
        return self._fit(members).loss

    def guesses(self, base: tuple[int, ...], candidates: Ints) -> Floats:
        """Roughly the loss of `base` plus each candidate, without a fit for each."""
        candidates = self.original[candidates]
        batches = range(0, len(candidates), _GUESSES_AT_ONCE)
        guesses = np.concatenate(
            [self._guesses(base, candidates[at : at + _GUESSES_AT_ONCE]) for at in batches]
        )
        adds_nothing = self._is_mute[candidates] | [candidate in base for candidate in candidates.tolist()]
        if adds_nothing.any():
            guesses[adds_nothing] = self._fit(base).loss
        return guesses

    def guesses_without(self, rests: list[list[int]], candidates: list[int]) -> Floats | None:
        """As for `Pruning`, where each of the `rests` is the members without one."""
        return None

    @abstractmethod
    def _guesses(self, base: tuple[int, ...], candidates: Ints) -> Floats: ...

    @abstractmethod
    def _design(self, members: tuple[int, ...]) -> Design: ...

    def _fitted(self, members: tuple[int, ...]) -> FittedWeights:
        design = self._design(members)
        start = start_weights(len(design.features) - 1, *self._correlation_and_bias)
        return fit(design, start, tolerance=_TOLERANCE * self.examples)

    @cached_property
    def _correlation_and_bias(self) -> tuple[float, float]:
        """What `start_weights` needs to match a trial fit. From there, most fits take one or two steps."""
        bias, *weights = fit(self._design(self.subset(self._best_first[:_MEMBERS_IN_TRIAL].tolist()))).weights
        if len(weights) < 2:
            return 0.0, bias
        level = float(np.clip(np.mean(weights), 1 / len(weights), 1))
        return (1 / level - 1) / (len(weights) - 1), bias


def losses_for(pool: votesack.Pool, model: Model) -> Losses:
    return _OpenLosses(pool, model) if isinstance(model, OpenModel) else _ClosedLosses(pool, model)


class _ClosedLosses(Losses):
    def __init__(self, pool: votesack.Pool, model: ClosedModel) -> None:
        super().__init__(pool, model, max(_ROWS, _CELLS // len(model.labels)))
        self._model = model
        self._evidence = lru_cache(_MEMBERS_CACHED)(lambda *group: model.evidence(group, self.sample.rows))
        self._alone = cache(self._guess_alone)
        # A subset is fitted, and then asked about.
        self._designs = lru_cache(2)(self._stacked)
        self._latest: tuple[int, ...] = ()
        self._neighbours: Neighbours | None = None

    def of(self, members: tuple[int, ...]) -> float:
        self._latest = members
        return super().of(members)

    def _guesses(self, base: tuple[int, ...], candidates: Ints) -> Floats:
        if not base:
            return np.array([self._alone(candidate) for candidate in candidates.tolist()])
        return self._around(base).losses([self._one_per_weight(base)], candidates.tolist()).ravel()

    def guesses_without(self, rests: list[list[int]], candidates: list[int]) -> Floats | None:
        everyone = {*rests[0], *rests[1], *candidates}
        subset = self.subset(list(everyone))
        members = tuple(member for member in subset if member not in candidates)
        # A copy, a mute member or a further sample has no weight of its own to drop.
        if set(subset) != everyone or self._model.records.shares_weights(members) or len(rests) < 3:
            return None
        neighbours = self._around(members)
        swapped = [neighbours.losses(rests, candidates)] if candidates else []
        return np.column_stack([neighbours.own_losses(rests), *swapped])

    def _around(self, base: tuple[int, ...]) -> Neighbours:
        if self._neighbours is None or not self._neighbours.covers(self._one_per_weight(base)):
            centre = self._centre_for(base)
            self._neighbours = Neighbours(
                self._one_per_weight(centre), self._fit(centre).weights, self._design(centre), self._evidence
            )
        return self._neighbours

    def _centre_for(self, base: tuple[int, ...]) -> tuple[int, ...]:
        """A selector that drops members asks about parts of what it has just scored, so that serves."""
        is_small_enough = len(self._latest) <= min(len(base) + MOST_DROPPED, MOST_OWN_WEIGHTS)
        return self._latest if is_small_enough and set(base) <= set(self._latest) else base

    def _design(self, members: tuple[int, ...]) -> Design:
        return self._designs(members)

    def _stacked(self, members: tuple[int, ...]) -> Design:
        groups = self._model.records.weight_groups(members)
        return self._model.design_of(groups, lambda group: self._evidence(*group), self.sample)

    def _one_per_weight(self, members: tuple[int, ...]) -> list[int]:
        return [group[0] for group in self._model.records.weight_groups(members)]

    def _guess_alone(self, member: int) -> float:
        """A member's evidence is calibrated, so on its own the best weights are near 1."""
        if self._model.soft_outputs(member):
            return self._design((member,)).loss(np.ones(2))[0]
        return self._model.label_loss(member) * self.examples


class _OpenLosses(Losses):
    def __init__(self, pool: votesack.Pool, model: OpenModel) -> None:
        super().__init__(pool, model, _ROWS)
        self._model = model
        self._answers = model.votes.codes.take(self.sample.rows, axis=1)
        if len(self._answers) > MOST_SLOTS and len(distinct_answers(self._answers)) > MOST_SLOTS:
            self.max_size = MOST_SLOTS
        # A subset is fitted, and then asked about.
        self._slotted = lru_cache(2)(lambda members: model.slotted(members, self.sample))

    def _guesses(self, base: tuple[int, ...], candidates: Ints) -> Floats:
        """The base's weights stay. A candidate adds its score s to one slot, which has the chance p. So

        loss = the base's + Σ over examples of ( log(1 − p + p · eˢ) − s if the candidate is right )
        """
        if len(candidates) == 1:
            # Its fit is no more work than the base's would be, and an exchange needs it anyway.
            return np.array([self.of(self.subset([*base, candidates[0]]))])
        weights = self._fit(base).weights
        slots, design = self._slotted(base)
        loss, chances = design.loss(weights)
        loss += float(weights @ prior_precision(len(weights) - 1) @ weights) / 2
        none_score = weights[0] * NONE_OF_THESE
        counts = design.all_counts

        # These are candidates × examples.
        answers = self._answers[candidates]
        is_right = answers == self._model.truth[self.sample.rows]
        slot_chance, is_known = _chance_of(answers, slots, chances)
        other_slots = 1 - slot_chance
        # A new answer opens a slot. At a score of 0, it would have this chance, on top of all the others.
        slot_chance += (~is_known & (answers >= 0)) * (chances[-1] * np.float32(math.exp(-none_score)))

        # Where only the candidate has the truth, that leaves "none of these", and need not be guessed.
        found = (is_right & (design.truth == len(slots))) @ counts
        guesses = loss + found * (none_score - math.log(UNSEEN_ANSWERS))

        evidence = [self._model.evidence(candidate, self.sample.rows) for candidate in candidates.tolist()]
        full_scores = np.array(
            np.broadcast_arrays(*evidence) if self._model.votes.detailed else evidence
        ) * np.float32(weights[1:].mean() if base else 1)
        for_truth = (full_scores * is_right) @ counts
        changes = [
            np.log(other_slots + slot_chance * np.exp(part * full_scores)) @ counts - part * for_truth
            for part in _PARTS_OF_MEAN_WEIGHT
        ]
        return np.asarray(guesses + np.min(changes, axis=0))

    def _design(self, members: tuple[int, ...]) -> Design:
        return self._slotted(members)[1]


def _chance_of(answers: Ints, slots: Ints, chances: Floats32) -> tuple[Floats32, NDArray[np.bool_]]:
    """Candidates × examples: the chance of the slot that holds each answer, and whether there is one."""
    # Counted from 1, with 0 for no slot.
    slot = np.zeros(answers.shape, dtype=np.int8)
    for place, own in enumerate(np.where(slots >= 0, slots, -2), 1):
        slot += (answers == own).view(np.int8) * np.int8(place)
    padded = np.vstack([np.zeros_like(chances[0]), chances])
    examples = answers.shape[1]
    return padded.take(slot * np.intp(examples) + np.arange(examples)), slot > 0


# A tie-breaker, far below what a useful member gains. It keeps out those that add nothing.
_MEMBER_PENALTY = 0.05
# An example without its quorum is lost, so it counts like one whose truth was given a chance of 5%.
_MISSING_ANSWER_PENALTY = 3.0


class WeightedScorer(plugin.Scorer):
    basis = "measured"
    surrogate = "penalised log loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Screening, plugin.Pruning)

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, votes: LearnedVotes) -> None:
        super().__init__(pool)
        self.note = votes.note
        self.metric = goal.metric
        self._votes = votes
        model = votes.model
        self._losses = losses_for(pool, model)
        self.max_size = self._losses.max_size
        self._error_factors = error_factors(model.votes, model.records, model.records.accuracy)
        self._pseudo_examples = pseudo_examples(model.records)

    def error(self, members: Members) -> float:
        with one_thread():
            loss = self._losses.of(self._losses.subset(members))
        return float(loss + self._penalties(np.array([sorted(members)]))[0]) / self._losses.examples

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        """The score, roughly, with each one of the candidates."""
        if not len(candidates):
            return np.empty(0)
        with one_thread():
            losses = self._losses.guesses(self._losses.subset(base), candidates)
        return np.asarray((losses + self._penalties_with(base, candidates)) / self._losses.examples)

    def guesses_without(self, members: Members, candidates: Ints) -> Floats | None:
        rests = [[int(other) for other in members if other != leaver] for leaver in members]
        with one_thread():
            if (losses := self._losses.guesses_without(rests, candidates.tolist())) is None:
                return None
        losses[:, 0] += self._penalties(np.array(rests))
        if len(candidates):
            losses[:, 1:] += self._penalties_with(rests, candidates)
        return losses / self._losses.examples

    def accuracy(self, members: Members) -> float:
        return self._vote(members).accuracy

    def value(self, members: Members) -> float:
        return self._vote(members).value

    def rule(self, members: Members) -> plugin.Rule:
        return self._vote(members).rule

    def lone_rule(self, member: int) -> plugin.Rule:
        return self._votes.lone_rule(member)

    def lone_errors(self, members: Ints) -> Floats | None:
        return self._votes.lone_losses(members)

    def prefers_single(self, best: Members, single: Members) -> bool:
        return self._votes.prefers_single(best, self._vote(best), int(single[0]))

    def _vote(self, members: Members) -> JudgedRule:
        return self._votes.vote(tuple(sorted(map(int, members))))

    def _penalties_with(self, bases: ArrayLike, candidates: Ints) -> Floats:
        """For one base or several, with each candidate."""
        *several, size = np.shape(bases)
        subsets = np.empty((*several, len(candidates), size + 1), dtype=np.intp)
        subsets[..., :-1] = np.expand_dims(bases, -2)
        subsets[..., -1] = candidates
        return self._penalties(subsets.reshape(-1, size + 1)).reshape(subsets.shape[:-1])

    def _penalties(self, subsets: Ints) -> Floats:
        """In nats, for each row of members."""
        return np.asarray(
            _MEMBER_PENALTY * subsets.shape[1]
            + self._pseudo_examples * self._independent_errors(subsets)
            + _MISSING_ANSWER_PENALTY * self._missing_answers(subsets)
        )

    def _independent_errors(self, subsets: Ints) -> Floats:
        """A copy counts once."""
        members = np.sort(self._losses.original[subsets], axis=1)
        factors = self._error_factors[members]
        factors[:, 1:][members[:, 1:] == members[:, :-1]] = 1
        return np.asarray(factors.prod(axis=1))

    def _missing_answers(self, subsets: Ints) -> Floats:
        """From the quorum, over the sample."""
        if self.pool.quorum == 1:
            return np.zeros(len(subsets))
        sample = self._losses.sample
        answered = {
            member: self.pool.answers(member).values.take(sample.rows) >= 0 for member in np.unique(subsets)
        }
        answers = np.array([sum(answered[member] for member in subset) for subset in subsets])
        missing = (self.pool.quorum - answers).clip(0)
        return np.asarray(np.average(missing, axis=1, weights=sample.counts) * self._losses.examples)
