"""The model for many or free-text labels: the slots are the answers given, and "none of these".

It looks only at who agrees with whom, so its cost does not grow with the number of labels.
"""

import math
from collections.abc import Sequence

import numpy as np

import votesack
from votesack import Floats, Ints
from votesack_plugins.objectives.weighted._records import Records, by_member
from votesack_plugins.objectives.weighted._softmax import Design, fit, prior_precision

_EXAMPLES_IN_SEARCH = 4000
_CELLS_IN_FINAL_FIT = 20_000_000
_MOST_SLOTS = 64
_ABSENT = -1e4
# The scale of the bias for "none of these": its weight has a standard deviation of 1.
_NONE_OF_THESE = 3.0
# What a truth that nobody gave costs, as the number of answers among which it would have to be guessed.
_UNSEEN_ANSWERS = 20


class OpenModel:
    def __init__(self, votes: votesack.Votes, records: Records, rows: Ints) -> None:
        self._votes, self._records, self._rows = votes, records, rows
        self._search_rows = rows[:_EXAMPLES_IN_SEARCH]
        self.examples = len(self._search_rows)
        # Memory grows with the slots, which only a small ensemble or a sparse table keeps few.
        few_slots = len(_distinct_answers(votes.codes.take(self._search_rows, axis=1))) <= _MOST_SLOTS
        self.max_size = 2000 if few_slots else _MOST_SLOTS
        odds = records.accuracy / (1 - records.accuracy) * _wrong_answers(votes, self._search_rows)
        # Among many labels, a poor member's answer is still no evidence against that answer.
        self._evidence = np.log1p(odds)

    def design(self, members: Sequence[int], rows: Ints | None = None) -> Design:
        rows = self._search_rows if rows is None else rows
        slots = _distinct_answers(self._answers(members, rows))
        exists, groups = slots >= 0, self._records.sharing_weights(members)
        features = np.zeros((len(groups) + 1, len(slots) + 1, len(rows)), dtype=np.float32)
        features[0, -1] = _NONE_OF_THESE
        for feature, group in zip(features[1:, :-1], groups, strict=True):
            for answers, evidence in zip(self._answers(group, rows), self._evidence[group], strict=True):
                feature += (slots == answers) * np.float32(evidence)
            feature *= exists
        always = np.ones(len(rows), dtype=bool)
        truth = np.vstack([slots == self._votes.truth[rows], always]).argmax(axis=0)
        offsets = np.where(np.vstack([exists, always]), 0, _ABSENT).astype(np.float32)
        unseen = np.count_nonzero(truth == len(slots))
        return Design(features, truth, offsets, unseen * math.log(_UNSEEN_ANSWERS))

    def guesses(self, base: Sequence[int], weights: Floats, candidates: Ints) -> Floats:
        """The value when the candidate joins at the others' mean weight or a part of it, and theirs stay."""
        design, rows = self.design(base), self._search_rows
        loss, chances = design.loss(weights)
        truth, theirs = self._votes.truth[rows], self._answers(candidates, rows)
        backed = np.zeros(theirs.shape, dtype=np.float32)
        for answers, chance in zip(_distinct_answers(self._answers(base, rows)), chances, strict=False):
            backed += (theirs == answers) * chance
        fresh = (backed == 0) & (theirs >= 0)
        none_score = weights[0] * _NONE_OF_THESE
        backed += fresh * (chances[-1] * np.float32(math.exp(-none_score)))
        right = theirs == truth
        newly_right = (right & (design.truth == len(chances) - 1)).sum(axis=1)
        guesses = []
        for part in (0.3, 1):
            say = part * (max(weights[1:].mean(), 0.05) if len(base) else 1) * self._evidence[candidates]
            grown = np.log1p(backed * (np.exp(say).astype(np.float32)[:, np.newaxis] - ~fresh)).sum(axis=1)
            guesses.append(
                grown - say * right.sum(axis=1) + newly_right * (none_score - math.log(_UNSEEN_ANSWERS))
            )
        return np.asarray(
            loss + weights @ prior_precision(len(weights) - 1) @ weights / 2 + np.min(guesses, axis=0)
        )

    def rule(self, members: Sequence[int], names: Sequence[str]) -> votesack.Vote:
        groups = self._records.sharing_weights(members)
        rows = self._rows[: max(self.examples, _CELLS_IN_FINAL_FIT // (len(groups) + 1) ** 2)]
        weight_of = by_member(groups, fit(self.design(members, rows)).weights[1:])
        weights = np.array([weight_of[member] * self._evidence[member] for member in members])
        return votesack.Vote(weights=dict(zip(names, weights.round(4).tolist(), strict=True)))

    def _answers(self, members: votesack.Members, rows: Ints) -> Ints:
        return np.asarray(self._votes.codes[np.ix_(np.asarray(members, dtype=np.intp), rows)])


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
