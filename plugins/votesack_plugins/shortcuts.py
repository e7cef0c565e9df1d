"""Leaves the compiler out of small problems."""

import votesack

# Small problems are done with numpy, since loading the compiler takes far longer than they do.
_MOST_MEMBERS = 20
_MOST_CALLS = 3000


class Allowance:
    """Says, call by call, whether a scorer's problem still counts as small."""

    def __init__(self, pool: votesack.Pool) -> None:
        self._calls = _MOST_CALLS if is_small(pool) else 0

    def spend(self) -> bool:
        self._calls -= 1
        return self._calls >= 0


def is_small(pool: votesack.Pool) -> bool:
    return len(pool) <= _MOST_MEMBERS and pool.examples <= 2000
