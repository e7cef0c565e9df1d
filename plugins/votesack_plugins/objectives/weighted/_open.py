"""The model for many or free-text labels: the slots are the answers given, and "none of these".

It looks only at who agrees with whom, so its cost does not grow with the number of labels.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.objectives.weighted._records import Records
from votesack_plugins.objectives.weighted._sample import Sample
from votesack_plugins.objectives.weighted._softmax import Design, Fit, Singles, prior_precision
from votesack_plugins.objectives.weighted._sureness import Sureness, fit_sureness

_EXAMPLES_IN_SEARCH = 3000
_MOST_SLOTS = 64
_ABSENT = -1e4
# The scale of the bias for "none of these": its weight has a standard deviation of 1.
NONE_OF_THESE = 3.0
# What a truth that nobody gave costs, as the number of answers among which it would have to be guessed.
_UNSEEN_ANSWERS = 20


class OpenModel:
    labels: Sequence[str] = ()

    def __init__(self, votes: plugin.Votes, records: Records) -> None:
        self.votes, self.records, self.truth = votes, records, votes.truth
        self.search = records.thinned_sample(_EXAMPLES_IN_SEARCH)
        self.examples = self.search.total(self.search.rows)
        self._in_search = votes.codes.take(self.search.rows, axis=1)
        # Memory grows with the slots, which only a small ensemble or a sparse table keeps few.
        few_slots = len(votes.codes) <= _MOST_SLOTS or len(_distinct_answers(self._in_search)) <= _MOST_SLOTS
        self.max_size = 2000 if few_slots else _MOST_SLOTS
        spread = _wrong_answers(votes, records.rows[:_EXAMPLES_IN_SEARCH])
        self._odds = records.accuracy / (1 - records.accuracy) * spread
        # Among many labels, a poor member's answer is still no evidence against that answer.
        self.worth = np.log1p(self._odds)
        self.details = cache(self._sureness)
        self._latest = lru_cache(maxsize=2)(lambda members: self.slotted(members, self.search))

    def worth_with(self, member: int, shifts: Floats) -> Floats:
        """An answer's worth, when its confidence shifts the log odds of its being right by this much."""
        return np.asarray(np.log1p(self._odds[member] * np.exp(shifts)))

    def design(self, members: Sequence[int]) -> Design:
        return self._latest(tuple(members))[1]

    def slotted(self, members: Sequence[int], sample: Sample, *, plain: bool = False) -> tuple[Ints, Design]:
        """The answer in each slot, and the design. With `plain`, confidences are left out."""
        rows, groups = sample.rows, self.records.sharing_weights(members)
        given = self._answers(members, rows)
        slots, answers_of = _distinct_answers(given), dict(zip(members, given, strict=True))
        exists = slots >= 0
        # An empty slot must not match an abstention.
        filled = np.where(exists, slots, -2)
        features = np.zeros((len(groups) + 1, len(slots) + 1, len(rows)), dtype=np.float32)
        features[0, -1] = NONE_OF_THESE
        for feature, group in zip(features[1:, :-1], groups, strict=True):
            for member in group:
                worths = np.float32(self.worth[member]) if plain else self._worths(member, rows)
                feature += (filled == answers_of[member]) * worths
        always = np.ones(len(rows), dtype=bool)
        truth = np.vstack([slots == self.votes.truth[rows], always]).argmax(axis=0)
        offsets = ~np.vstack([exists, always]) * np.float32(_ABSENT)
        unseen = sample.total(rows[truth == len(slots)]) * math.log(_UNSEEN_ANSWERS)
        return slots, Design(features, truth, offsets, unseen, sample.counts)

    def guesses(
        self,
        base: Sequence[int],
        candidates: Ints,
        fitted: Callable[[Sequence[int]], Fit],
        near: Sequence[int],
    ) -> Floats:
        """The value when the candidate joins at the others' mean weight or a part of it, and theirs stay.

        Slots change with the members, so `near` is of no use here. One candidate is simply fitted.
        """
        if len(candidates) == 1:
            return np.array([fitted([*base, candidates[0]]).value])
        rows, weights = self.search.rows, fitted(base).weights
        slots, design = self._latest(tuple(base))
        loss, chances = design.loss(weights)
        truth, theirs = self.votes.truth[rows], self._in_search[candidates]
        slot = np.zeros(theirs.shape, dtype=np.int8)
        for place, answers in enumerate(np.where(slots >= 0, slots, -2), 1):
            slot += (theirs == answers).view(np.int8) * np.int8(place)
        by_slot = np.vstack([np.zeros_like(chances[0]), chances])
        backed = by_slot.take(slot * np.intp(len(rows)) + np.arange(len(rows)))
        fresh = (slot == 0) & (theirs >= 0)
        none_score = weights[0] * NONE_OF_THESE
        backed += fresh * (chances[-1] * np.float32(math.exp(-none_score)))
        right = theirs == truth
        counts = design.counted(np.ones(len(rows), dtype=np.float32))
        newly_right = (right & (design.truth == len(chances) - 1)) @ counts
        worths = self.worth[candidates, np.newaxis].astype(np.float32)
        if self.votes.detailed:
            worths = np.array(
                np.broadcast_arrays(*(self._worths(other, rows) for other in candidates.tolist()))
            )
        guesses = []
        for part in (0.3, 1):
            say = np.float32(part * (max(weights[1:].mean(), 0.05) if len(base) else 1)) * worths
            grown = (np.log(1 + backed * (np.exp(say) - ~fresh)) - say * right) @ counts
            guesses.append(grown + newly_right * (none_score - math.log(_UNSEEN_ANSWERS)))
        return np.asarray(
            loss + weights @ prior_precision(len(weights) - 1) @ weights / 2 + np.min(guesses, axis=0)
        )

    def unanswered(self, members: Sequence[int], rows: Ints) -> Ints:
        return np.asarray(rows[(self._answers(members, rows) < 0).all(axis=0)])

    def answers(self, member: int) -> plugin.Answers:
        return self.votes.answers(member)

    def _worths(self, member: int, rows: Ints) -> Singles:
        """For each row, or one for all."""
        if not (sureness := self.details(member)):
            return np.array([self.worth[member]], dtype=np.float32)
        return self.worth_with(member, sureness.by_example.take(rows)).astype(np.float32)

    def _sureness(self, member: int) -> Sureness | None:
        if (own := self.votes.detailed.get(member)) is None:
            return None
        return fit_sureness(
            own, np.minimum(own.values, 0), 1, own.values == self.votes.truth, self.records.weights
        )

    def _answers(self, members: Sequence[int], rows: Ints) -> Ints:
        if rows is self.search.rows:
            return self._in_search.take(np.asarray(members, dtype=np.intp), axis=0)
        return np.array([self.votes.codes[member].take(rows) for member in members])


def _distinct_answers(answers: Ints) -> Ints:
    """Slots × examples: each example's different answers, padded with −1."""
    is_first = answers >= 0
    if len(answers) > _MOST_SLOTS:
        answers = np.sort(answers, axis=0)
        is_first = np.diff(answers, axis=0, prepend=-1) != 0
    else:
        for place, own in enumerate(answers[:-1], 1):
            is_first[place:] &= answers[place:] != own
    # Each new answer goes to the next slot, and all others to a spare one at the start.
    places = np.cumsum(is_first, axis=0, dtype=np.int32)
    slots = np.full((int(places.max(initial=0)) + 1, answers.shape[1]), -1, dtype=answers.dtype)
    slots.ravel()[places * is_first * np.intp(answers.shape[1]) + np.arange(answers.shape[1])] = answers
    return slots[1:]


def _wrong_answers(votes: plugin.Votes, rows: Ints) -> float:
    """Among how many wrong answers the members seem to choose, going by how often two wrong ones agree."""
    answers = np.sort(votes.codes[:200].take(rows, axis=1), axis=0)
    wrong = (answers >= 0) & (answers != votes.truth[rows])
    run, agreeing = np.zeros(len(rows)), 0.0
    for place in range(1, len(answers)):
        run = (run + 1) * (wrong[place] & (answers[place] == answers[place - 1]))
        agreeing += run.sum()
    counts = wrong.sum(axis=0)
    return float(((counts * (counts - 1)).sum() / 2 + _UNSEEN_ANSWERS) / (agreeing + 1))
