"""`Tally` for one example, in plain Python: numpy's overhead would be most of a decision's time."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from operator import add

import numpy as np

from votesack._serve.tally import WEIGHT_DECIMALS, Tally

_UNIT = 10.0**-WEIGHT_DECIMALS


class SingleTally:
    def __init__(self, tally: Tally, labels: Sequence[str]) -> None:
        self._labels, self._closed, self._ties_lose = labels, tally.closed, tally.ties_lose
        self._codes = {label: code for code, label in enumerate(labels)}
        self._ranks, self._weights, self._bias = (
            tally.ranks.tolist(),
            tally.weights.tolist(),
            tally.bias.tolist(),
        )
        self._tables, self._swings = tally.tables.tolist(), tally.worst_swings.tolist()
        self._best_rank_from = np.minimum.accumulate(tally.ranks[::-1])[::-1].tolist()
        # After j members, a decision is final only if the leader is this far ahead of the second.
        others = ~np.eye(len(labels) + 1, dtype=bool)
        others[-1, -1] = True
        least_lead = np.append(-tally.worst_swings[1:, others].max(axis=1), 0)
        self._sway_before = [0, *np.cumsum(tally.sway).tolist()]
        self._reach = (np.cumsum(tally.sway) - least_lead).tolist()

    def outcome(self, votes: Sequence[str | None]) -> tuple[str | None, float | None, int]:
        """From the first votes: the decision, its probability, and how many more votes it needs for sure."""
        known, nobody, asked = len(self._labels), len(self._ranks), len(votes)
        scores, backers, strangers = self._bias, dict[int, int](), dict[str, int]()
        extra: list[int] = []
        for member, vote in enumerate(votes):
            if vote is None:
                continue
            if (slot := self._codes.get(vote)) is not None:
                scores = list(map(add, scores, self._tables[member][slot]))
            elif self._closed:
                continue
            else:
                slot = strangers.setdefault(vote, known + len(strangers))
                extra += [0] * (slot - known == len(extra))
                extra[slot - known] += self._weights[member]
            if self._ranks[member] < backers.get(slot, nobody):
                backers[slot] = self._ranks[member]
        scores = scores + extra
        rivals = scores if self._closed else [*scores, 0]
        if backers:
            top = max(scores)
            leader, tie = scores.index(top), scores.count(top) > 1
            if tie:
                tied = (slot for slot, score in enumerate(scores) if score == top)
                leader = min(tied, key=lambda slot: backers.get(slot, nobody))
            if not (tie and self._ties_lose) and (
                asked == nobody or self._is_safe(leader, rivals, backers, asked)
            ):
                if leader >= known:
                    return list(strangers)[leader - known], None, 0
                return (
                    self._labels[leader],
                    1 / sum([math.exp((score - top) * _UNIT) for score in scores[:known]]),
                    0,
                )
        if asked == nobody:
            return None, None, 0
        *_, second, first = (
            sorted(rivals) if len(rivals) > 1 else (0 if not self._closed else -math.inf, rivals[0])
        )
        last = bisect_left(self._reach, self._sway_before[asked] - (first - second), asked)
        return None, None, min(last + 1, nobody) - asked

    def _is_safe(self, leader: int, rivals: list[int], backers: dict[int, int], asked: int) -> bool:
        known, nobody, top = len(self._labels), len(self._ranks), rivals[leader]
        swings = self._swings[asked][min(leader, known)]
        for slot, score in enumerate(rivals):
            margin = top - score + swings[slot if slot < known else known]
            if margin <= 0 and slot != leader:
                best_rival = min(backers.get(slot, nobody), self._best_rank_from[asked])
                if margin < 0 or self._ties_lose or backers.get(leader, nobody) >= best_rival:
                    return False
        return True
