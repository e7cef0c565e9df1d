"""Plurality among c classes, where a wrong vote picks any wrong class alike (eq. 9 of the voting paper).

Eq. 9 sums over compositions, which is exponential. Symmetry gives a short cut. Let W(n,k) count the ways
for n votes to fall on c classes with at most k on each. In W(n,k) − W(n,k−1) of them the winner has
exactly k, and with ties split each class wins a c-th of those. So

    p(n,k) = (W(n,k) − W(n,k−1)) / (c · C(n,k) · (c−1)^(n−k)).

The counts are exact integers, so p and 1 − p are both correctly rounded, however small.
"""

import math
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from votesack import plugin

Classes = Annotated[int, Field(ge=2, le=1_000_000)]

_SIZES_AT_ONCE = 32


class ClosedForm(plugin.Provider):
    """The exact chance that plurality is right, with ties split and wrong classes equally likely."""

    kind: Literal["closed-form"] = "closed-form"
    classes: Classes
    """All classes, the right one included. The paper's d is one less."""

    def table(self, n: int) -> plugin.Floats:
        return _tables(self.classes, n // _SIZES_AT_ONCE)[n][0].copy()

    def miss(self, n: int) -> plugin.Floats:
        return _tables(self.classes, n // _SIZES_AT_ONCE)[n][1].copy()

    def rule(self) -> plugin.Rule:
        return plugin.Vote()


@lru_cache(maxsize=256)
def _tables(classes: int, batch: int) -> dict[int, tuple[plugin.Floats, plugin.Floats]]:
    """p and 1 − p for a run of sizes, which share their counts."""
    sizes = range(batch * _SIZES_AT_ONCE, (batch + 1) * _SIZES_AT_ONCE)
    tables = {}
    for n in sizes:
        outright = 2 * np.arange(n + 1) > n
        tables[n] = outright.astype(float), (~outright).astype(float)
    fewer = [1] + [0] * sizes[-1]  # W(m, 0)
    for k in range(1, sizes[-1] // 2 + 1):
        plugin.checkpoint()
        capped = _capped_counts(classes, k, sizes[-1])
        for n in range(max(sizes[0], 2 * k), sizes.stop):
            wins = capped[n] - fewer[n]
            cases = classes * math.comb(n, k) * (classes - 1) ** (n - k)
            tables[n][0][k] = wins / cases
            tables[n][1][k] = (cases - wins) / cases
        fewer = capped
    return tables


def _capped_counts(classes: int, cap: int, most: int) -> list[int]:
    """W(m, cap) for m = 0..most: m! times the coefficients of the truncated exponential series to the c.

    A further vote may go to any class, unless that class is full:
    W_c(m+1) = c · (W_c(m) − C(m, cap) · W_{c−1}(m − cap)).
    """
    choose = [1]
    for extra in range(1, most - cap + 1):
        choose.append(choose[-1] * (cap + extra) // extra)
    counts = [1] + [0] * most
    for full in range(min(classes - 1, most // (cap + 1)), -1, -1):
        with_one_less, counts = counts, [1]
        for votes in range(most - full * (cap + 1)):
            blocked = choose[votes - cap] * with_one_less[votes - cap] if votes >= cap else 0
            counts.append((classes - full) * (counts[votes] - blocked))
    return counts
