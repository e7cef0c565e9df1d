"""The model for many or free-text labels: the slots are the answers given, and "none of these".

It looks only at who agrees with whom, so its cost does not grow with the number of labels.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

import votesack
from votesack import Floats, Ints
from votesack_plugins.objectives.weighted._records import Records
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

    def __init__(self, votes: votesack.Votes, records: Records) -> None:
        self.votes, self.records, self.truth = votes, records, votes.truth
        self.search_rows = records.rows[:_EXAMPLES_IN_SEARCH]
        self.examples = records.total(self.search_rows)
        # Memory grows with the slots, which only a small ensemble or a sparse table keeps few.
        few_slots = (
            len(votes.codes) <= _MOST_SLOTS
            or len(_distinct_answers(votes.codes.take(self.search_rows, axis=1))) <= _MOST_SLOTS
        )
        self.max_size = 2000 if few_slots else _MOST_SLOTS
        self._odds = records.accuracy / (1 - records.accuracy) * _wrong_answers(votes, self.search_rows)
        # Among many labels, a poor member's answer is still no evidence against that answer.
        self.worth = np.log1p(self._odds)
        self.details = cache(self._sureness)

    def worth_with(self, member: int, shifts: Floats) -> Floats:
        """An answer's worth, when its confidence shifts the log odds of its being right by this much."""
        return np.asarray(np.log1p(self._odds[member] * np.exp(shifts)))

    def design(self, members: Sequence[int], rows: Ints | None = None, *, plain: bool = False) -> Design:
        """With `plain`, confidences are left out."""
        rows = self.search_rows if rows is None else rows
        slots = self.candidates(members, rows)
        exists, groups = slots >= 0, self.records.sharing_weights(members)
        features = np.zeros((len(groups) + 1, len(slots) + 1, len(rows)), dtype=np.float32)
        features[0, -1] = NONE_OF_THESE
        for feature, group in zip(features[1:, :-1], groups, strict=True):
            for member, answers in zip(group, self._answers(group, rows), strict=True):
                feature += (slots == answers) * (
                    np.float32(self.worth[member]) if plain else self._worths(member, rows)
                )
            feature *= exists
        always = np.ones(len(rows), dtype=bool)
        truth = np.vstack([slots == self.votes.truth[rows], always]).argmax(axis=0)
        offsets = np.where(np.vstack([exists, always]), np.float32(0), np.float32(_ABSENT))
        unseen = self.records.total(rows[truth == len(slots)]) * math.log(_UNSEEN_ANSWERS)
        return Design(features, truth, offsets, unseen, self.records.weights_of(rows))

    def guesses(
        self, base: tuple[int, ...], fitted: Callable[[tuple[int, ...]], Fit], candidates: Ints
    ) -> Floats:
        """The value when the candidate joins at the others' mean weight or a part of it, and theirs stay."""
        design, rows, weights = self.design(base), self.search_rows, fitted(base).weights
        loss, chances = design.loss(weights)
        truth, theirs = self.votes.truth[rows], self._answers(candidates, rows)
        backed = np.zeros(theirs.shape, dtype=np.float32)
        for answers, chance in zip(_distinct_answers(self._answers(base, rows)), chances, strict=False):
            backed += (theirs == answers) * chance
        fresh = (backed == 0) & (theirs >= 0)
        none_score = weights[0] * NONE_OF_THESE
        backed += fresh * (chances[-1] * np.float32(math.exp(-none_score)))
        right = theirs == truth
        newly_right = design.counted(right & (design.truth == len(chances) - 1)).sum(axis=1)
        worths = np.array(
            np.broadcast_arrays(*(self._worths(candidate, rows) for candidate in candidates.tolist()))
        )
        guesses = []
        for part in (0.3, 1):
            say = np.float32(part * (max(weights[1:].mean(), 0.05) if len(base) else 1)) * worths
            grown = design.counted(np.log1p(backed * (np.exp(say) - ~fresh)) - say * right).sum(axis=1)
            guesses.append(grown + newly_right * (none_score - math.log(_UNSEEN_ANSWERS)))
        return np.asarray(
            loss + weights @ prior_precision(len(weights) - 1) @ weights / 2 + np.min(guesses, axis=0)
        )

    def candidates(self, members: Sequence[int], rows: Ints) -> Ints:
        return _distinct_answers(self._answers(members, rows))

    def unanswered(self, members: Sequence[int], rows: Ints) -> Ints:
        return np.asarray(rows[(self._answers(members, rows) < 0).all(axis=0)])

    def answers(self, member: int) -> votesack.Answers:
        return self.votes.answers(member)

    def _worths(self, member: int, rows: Ints) -> Singles:
        """For each row, or one for all."""
        if not (sureness := self.details(member)):
            return np.array([self.worth[member]], dtype=np.float32)
        answers = self.votes.answers(member).take(rows)
        return self.worth_with(member, sureness.of(answers, np.minimum(answers.values, 0))).astype(np.float32)

    def _sureness(self, member: int) -> Sureness | None:
        if (own := self.votes.detailed.get(member)) is None:
            return None
        return fit_sureness(
            own, np.minimum(own.values, 0), 1, own.values == self.votes.truth, self.records.weights
        )

    def _answers(self, members: votesack.Members, rows: Ints) -> Ints:
        return np.asarray(self.votes.codes[np.ix_(np.asarray(members, dtype=np.intp), rows)])


def _distinct_answers(answers: Ints) -> Ints:
    """Slots × examples: each example's different answers, padded with −1."""
    ordered = np.sort(answers, axis=0)
    ordered[1:][ordered[1:] == ordered[:-1]] = -1
    ordered.sort(axis=0)
    return np.asarray(ordered[(ordered >= 0).any(axis=1)])


def _wrong_answers(votes: votesack.Votes, rows: Ints) -> float:
    """Among how many wrong answers the members seem to choose, going by how often two wrong ones agree."""
    answers = np.sort(votes.codes[:200].take(rows, axis=1), axis=0)
    wrong = (answers >= 0) & (answers != votes.truth[rows])
    run, agreeing = np.zeros(len(rows)), 0.0
    for place in range(1, len(answers)):
        run = (run + 1) * (wrong[place] & (answers[place] == answers[place - 1]))
        agreeing += run.sum()
    counts = wrong.sum(axis=0)
    return float(((counts * (counts - 1)).sum() / 2 + _UNSEEN_ANSWERS) / (agreeing + 1))
