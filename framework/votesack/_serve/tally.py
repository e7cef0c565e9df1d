"""Applies a `Vote` to some or all of the members' answers, and says whether the rest could change it.

    score[k] = bias[k] + Σ_m table_m[member m's answer, k]

The leader is certain once its lead over each rival is more than the unasked members can take from it. Scores
are whole numbers, so that sums are exact in any order.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from votesack._data.labels import ABSTAIN
from votesack._data.types import Ints

WEIGHT_DECIMALS = 4
_CELLS_AT_ONCE = 1_000_000
_NEVER = -(2**60)


def _whole(weights: object) -> Ints:
    return np.asarray(np.rint(np.asarray(weights, dtype=float) * 10**WEIGHT_DECIMALS), dtype=np.int64)


class Tally:
    """Members stand in the order in which they are asked.

    Answers are codes: the rule's own labels come first, and any other label has a higher code.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        weights: Sequence[float],
        bias: Sequence[float],
        tables: Sequence[object],
        *,
        closed: bool,
        ties_lose: bool,
    ) -> None:
        self.closed, self.ties_lose = closed, ties_lose
        known = self._known = len(bias)
        self.ranks, self.weights, self.bias = np.array(ranks), _whole(weights), _whole(bias)
        # The last row is for an abstention or an unknown label, and adds nothing.
        self.tables = np.zeros((len(ranks), known + 1, known), dtype=np.int64)
        if known:
            self.tables[:, :known] = _whole(tables)

    def scores(self, codes: Ints) -> Ints:
        """Known labels × examples, from the first members' answers."""
        scores = np.tile(self.bias, (codes.shape[1], 1))
        for table, votes in zip(self.tables, np.minimum(codes, self._known, dtype=np.intp), strict=False):
            scores += table.take(votes, axis=0)
        return np.ascontiguousarray(scores.T)

    def outcome(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """From the first members' answers, by example: the leading code or −1, and whether it is final."""
        step = max(1, _CELLS_AT_ONCE // (len(codes) + self._known))
        parts = [
            self._outcome(codes[:, start : start + step]) for start in range(0, codes.shape[1] or 1, step)
        ]
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def _outcome(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """The known labels' scores settle most examples. Ties, new labels and silence need the full count."""
        if not (known := self._known):
            is_complete = len(codes) == len(self.ranks)
            return self._by_majority(codes) if is_complete else self._in_full(codes)
        scores, highest = self.scores(codes), codes.max(axis=0).astype(np.intp)
        top = scores.max(axis=0)
        leads = top - scores
        decision, final = leads.argmin(axis=0), np.ones(len(top), dtype=bool)
        odd = (highest < 0) | (highest >= known) | ((leads == 0).sum(axis=0, dtype=np.int16) > 1)
        if len(codes) < len(self.ranks):
            swings = self.worst_swings[len(codes)].T.take(decision, axis=1)
            leads += swings[:known]
            leads[decision, np.arange(len(top))] = 1 if self.closed else top + swings[known]
            margin = leads.min(axis=0)
            final, odd = margin > 0, odd | (margin == 0)
        if odd.any():
            decision[odd], final[odd] = self._in_full(codes[:, odd])
        return decision, final

    def _by_majority(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Among open labels, the heaviest member mostly has over half of all the weight behind it."""
        decision = codes[self.weights.argmax()].astype(np.int64)
        support = sum((own == decision) * weight for own, weight in zip(codes, self.weights, strict=True))
        if (odd := (2 * support <= np.abs(self.weights).sum()) | (decision < 0)).any():
            decision[odd] = self._in_full(codes[:, odd])[0]
        return decision, np.ones(len(decision), dtype=bool)

    def _in_full(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        asked, rows, known = len(codes), np.arange(codes.shape[1]), self._known
        nobody = len(self.ranks)
        if self.closed:
            codes = np.where(codes < known, codes, ABSTAIN)
        slots = _slots(codes.astype(np.int64), known)
        # Two slots are spare: one for a label that nobody has given yet, and the last for abstentions.
        width = int(slots.max(initial=known - 1)) + 3
        scores = np.zeros((width, len(rows)), dtype=np.int64)
        backer = np.full(scores.shape, nobody)
        label = np.full(scores.shape, ABSTAIN)
        label[:known] = np.arange(known)[:, np.newaxis]
        scores[:known] = self.bias[:, np.newaxis]
        for member in np.argsort(-self.ranks[:asked]):
            slot = slots[member]
            if known:
                scores[:known] += self.tables[member, np.minimum(slot, known)].T
            scores[slot, rows] += self.weights[member] * (slot >= known)
            backer[slot, rows], label[slot, rows] = self.ranks[member], codes[member]
        scores, backer, label = scores[:-1], backer[:-1], label[:-1]

        standing = np.where(label >= 0, scores, _NEVER)
        tied = standing == standing.max(axis=0)
        leader = np.where(tied, backer, nobody + 1).argmin(axis=0)
        undecided = (codes < 0).all(axis=0) | (self.ties_lose & (tied.sum(axis=0) > 1))
        decision = np.where(undecided, ABSTAIN, label[leader, rows])
        if asked == nobody:
            return decision, np.ones(len(rows), dtype=bool)

        rivals = np.arange(len(scores))[:, np.newaxis]
        swing = self.worst_swings[asked][np.minimum(leader, known), np.minimum(rivals, known)]
        margin = scores[leader, rows] - scores + swing
        wins_tie = backer[leader, rows] < np.minimum(backer, self.ranks[asked:].min())
        safe = (margin > 0) | ((margin == 0) & wins_tie & (not self.ties_lose)) | (rivals == leader)
        return decision, safe[: known if self.closed else None].all(axis=0) & ~undecided

    @cached_property
    def sway(self) -> Ints:
        """The most that each member's answer can add to any lead."""
        return np.asarray(-self._swings.min(axis=(1, 2)))

    @cached_property
    def sway_needed(self) -> Ints:
        """After j + 1 members, no decision is final unless the sways of those who answered add up to this."""
        rivals = slice(self._known if self.closed else None)
        lead = (-self.worst_swings[1:, rivals, rivals]).max(axis=2).min(axis=1)
        return np.append(lead - np.ptp(np.append(self.bias, 0)), 0)

    @cached_property
    def _swings(self) -> Ints:
        """[j, a, b]: the least that member j adds to a's lead over b. The last label is any other."""
        swings = []
        for table, weight in zip(self.tables, self.weights * (not self.closed), strict=True):
            added = np.pad(table, ((0, 0), (0, 1)))
            swing = (added[:, :, np.newaxis] - added[:, np.newaxis]).min(axis=0)
            swing[-1], swing[:, -1] = np.minimum(swing[-1], weight), np.minimum(swing[:, -1], -weight)
            swing[-1, -1] = -abs(weight)
            swings.append(swing)
        return np.array(swings)

    @cached_property
    def worst_swings(self) -> Ints:
        """The same for all members from j on."""
        return np.cumsum(self._swings[::-1], axis=0)[::-1]


def _slots(codes: Ints, known: int) -> Ints:
    """Known labels keep their code. Others are numbered per example, so an open label set stays small."""
    if codes.max(initial=0) < known + max(len(codes), 16):
        return codes
    order = np.argsort(codes, axis=0)
    ordered = np.take_along_axis(codes, order, axis=0)
    fresh = (np.diff(ordered, axis=0, prepend=ABSTAIN) != 0) & (ordered >= known)
    slots = np.empty_like(codes)
    np.put_along_axis(slots, order, np.where(ordered >= known, known - 1 + fresh.cumsum(axis=0), ordered), 0)
    return slots
