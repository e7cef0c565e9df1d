"""The log loss of a subset's fitted vote, and quick guesses of it for a subset with one more member.

All subsets are fitted on one sample of the examples, from a start that the pool sets. So within a pool a
loss depends on the subset alone, and only the guesses depend on what was asked before.
"""

import math
from abc import ABC, abstractmethod
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.evidence._closed import ClosedModel
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._open import (
    MOST_SLOTS,
    NONE_OF_THESE,
    UNSEEN_ANSWERS,
    OpenModel,
    distinct_answers,
)
from votesack_plugins.evidence._records import MOST_OWN_WEIGHTS
from votesack_plugins.evidence._softmax import Design, Fit, Floats32, fit, prior_precision, start_weights
from votesack_plugins.objectives.weighted._copies import originals
from votesack_plugins.objectives.weighted._neighbours import MOST_DROPPED, Neighbours
from votesack_plugins.objectives.weighted._thinning import thinned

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
    """Its methods take a `subset`.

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

    @abstractmethod
    def _guesses(self, base: tuple[int, ...], candidates: Ints) -> Floats: ...

    @abstractmethod
    def _design(self, members: tuple[int, ...]) -> Design: ...

    def _fitted(self, members: tuple[int, ...]) -> Fit:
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
        if self._neighbours is None or not self._neighbours.covers(self._one_per_weight(base)):
            centre = self._centre_for(base)
            self._neighbours = Neighbours(
                self._one_per_weight(centre), self._fit(centre).weights, self._design(centre), self._evidence
            )
        return self._neighbours.losses(self._one_per_weight(base), candidates.tolist())

    def _centre_for(self, base: tuple[int, ...]) -> tuple[int, ...]:
        """A selector that drops members asks about parts of what it has just scored, so that serves."""
        is_small_enough = len(self._latest) <= min(len(base) + MOST_DROPPED, MOST_OWN_WEIGHTS)
        return self._latest if is_small_enough and set(base) <= set(self._latest) else base

    def _design(self, members: tuple[int, ...]) -> Design:
        return self._designs(members)

    def _stacked(self, members: tuple[int, ...]) -> Design:
        groups = self._model.records.weight_groups(members)
        return self._model.design_of((self._evidence(*group) for group in groups), self.sample)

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
            # Its fit is no dearer than the base's would be, and an exchange needs it anyway.
            return np.array([self.of(self.subset([*base, candidates[0]]))])
        weights = self._fit(base).weights
        slots, design = self._slotted(base)
        loss, chances = design.loss(weights)
        loss += float(weights @ prior_precision(len(weights) - 1) @ weights) / 2
        none_score = weights[0] * NONE_OF_THESE
        counts = design.counted(np.ones(len(design.truth), dtype=np.float32))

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
