"""Decides whether a problem is small. Those are done in numpy, in less time than numba takes to load."""

import votesack

_MOST_MEMBERS = 20
_MOST_CALLS = 3000


class Allowance:
    """Counts a scorer's calls. A small problem that needs very many is worth loading numba for after all."""

    def __init__(self, pool: votesack.Pool) -> None:
        self._calls = _MOST_CALLS if is_small(pool) else 0

    def spend(self) -> bool:
        self._calls -= 1
        return self._calls >= 0


def is_small(pool: votesack.Pool) -> bool:
    return len(pool) <= _MOST_MEMBERS and pool.examples <= 2000
