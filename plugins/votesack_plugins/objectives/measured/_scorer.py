"""Scores plurality on packed votes."""

from collections.abc import Iterator

import numpy as np

import votesack
from votesack import Floats, Ints, Members
from votesack_plugins.objectives._notes import measured_on
from votesack_plugins.objectives.measured import _tally
from votesack_plugins.objectives.measured._lanes import ROWS

# Member-blocks in one call of the kernel: some hundredths of a second.
_WORK_IN_SLICE = 4_000_000


class PluralityScorer(votesack.Scorer):
    basis = "measured"
    max_size = 1023
    honours_required = True
    capabilities = (votesack.BatchScoring, votesack.Bounding, votesack.Proving)

    def __init__(self, pool: votesack.Pool, *, split_ties: bool) -> None:
        super().__init__(pool)
        assert pool.votes is not None
        self.note = measured_on(pool)
        self._split_ties = split_ties
        if split_ties:
            self.mismatch = "The score splits ties, and serving gives them to the most accurate member."
        self._packed = _packed(pool.votes)

    def rule(self, members: Members) -> votesack.Vote:
        return votesack.Vote(ties="most-accurate" if self._split_ties else "lose")

    def error(self, members: Members) -> float:
        return float(self.errors_with(members[:-1], np.asarray(members[-1:]))[0])

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        size = len(base) + 1
        chosen = np.array([*base, 0], dtype=np.intp)
        candidates = np.ascontiguousarray(candidates, dtype=np.intp)
        tallies = _tally.aligned_zeros(size + 1, 1, _tally.planes_in_tally(size.bit_length()))
        lost = np.zeros(len(candidates))
        step = max(1, _WORK_IN_SLICE // (size * (size + len(candidates))))
        for start in range(0, len(self._packed), step):
            if start:
                votesack.checkpoint()
            blocks = self._packed[start : start + step]
            _tally.lost_with(blocks, chosen, candidates, self._split_ties, tallies, lost)
        return lost / self.pool.examples

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        """An example on which nobody is right is lost."""
        right = np.bitwise_or.reduce(self._packed[:, [*chosen, *candidates], 0], axis=1)
        return float(np.bitwise_count(~right).sum() / self.pool.examples)

    def prove(self, search: votesack.Search) -> Iterator[float]:
        from votesack_plugins.objectives.measured._proof import prove

        floor = self.bound(search.budget.required, search.budget.affordable, search.budget.max_size)
        return prove(search, self._packed, self._split_ties, floor)


def _packed(votes: votesack.Votes) -> _tally.Planes:
    """Hardest examples first, so that a search sees early that an ensemble has lost.

    Examples that every member gets right are left out, since no ensemble loses them.
    """
    members = len(votes.codes)
    right = np.zeros(len(votes.truth), dtype=np.int32)
    for answers in votes.codes:
        right += answers == votes.truth
    rows = np.argsort(right, kind="stable")[: np.count_nonzero(right < members)]
    blocks = max(1, -(-len(rows) // ROWS))
    packed = _tally.aligned_zeros(blocks, members, 1 + min(members, len(votes.labels)).bit_length())
    # One entry more than there are labels: an abstention's code, −1, lands on it.
    numbers = np.zeros(len(votes.labels) + 1, dtype=np.intp)
    planes = 1 + _tally.pack(votes.codes, votes.truth, rows, numbers, packed).bit_length()
    if planes == packed.shape[2]:
        return packed
    trimmed = _tally.aligned_zeros(blocks, members, planes)
    trimmed[:] = packed[:, :, :planes]
    return trimmed
