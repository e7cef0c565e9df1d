"""A pool's votes as bit planes."""

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.objectives.measured import _tally
from votesack_plugins.objectives.measured._lanes import ROWS

# Member-blocks in one call of the kernel: some hundredths of a second.
_WORK_IN_SLICE = 4_000_000


class Packed:
    """Hardest examples first, so that a search sees early that an ensemble has lost.

    Examples that every member gets right are left out, since no ensemble loses them.
    """

    def __init__(self, votes: plugin.Votes) -> None:
        members = len(votes.codes)
        right = np.zeros(len(votes.truth), dtype=np.int32)
        for answers in votes.codes:
            right += answers == votes.truth
        rows = np.argsort(right, kind="stable")[: np.count_nonzero(right < members)]
        blocks = max(1, -(-len(rows) // ROWS))
        self.planes = packed = _tally.aligned_zeros(
            blocks, members, 1 + min(members, len(votes.labels)).bit_length()
        )
        # One entry more than there are labels: an abstention's code, −1, lands on it.
        numbers = np.zeros(len(votes.labels) + 1, dtype=np.intp)
        planes = 1 + _tally.pack(votes.codes, votes.truth, rows, numbers, packed).bit_length()
        if planes < packed.shape[2]:
            self.planes = _tally.aligned_zeros(blocks, members, planes)
            self.planes[:] = packed[:, :, :planes]

    def lost_with(self, base: Members, candidates: Ints, split_ties: bool) -> Floats:
        size = len(base) + 1
        chosen = np.array([*base, 0], dtype=np.intp)
        candidates = np.ascontiguousarray(candidates, dtype=np.intp)
        tallies = _tally.aligned_zeros(size + 1, 1, _tally.planes_in_tally(size.bit_length()))
        lost = np.zeros(len(candidates))
        step = max(1, _WORK_IN_SLICE // (size * (size + len(candidates))))
        for start in range(0, len(self.planes), step):
            if start:
                plugin.checkpoint()
            _tally.lost_with(self.planes[start : start + step], chosen, candidates, split_ties, tallies, lost)
        return lost
