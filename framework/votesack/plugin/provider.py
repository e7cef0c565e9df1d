"""The provider interface: p(n,k), the chance of a right decision when k of n members are right."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from votesack.data import limits
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError
from votesack.plugin.registry import Component
from votesack.plugin.rule import Rule

_ROUNDING = 1e-12


class Tables:
    """A provider's tables, checked and cached. Exact searches rely on the checks."""

    def __init__(
        self, provider: "Provider", table: Callable[[int], Floats], miss: Callable[[int], Floats]
    ) -> None:
        self._kind = provider.kind
        self._limit = replace(limits.TABLE_SIZE, most=min(provider.max_size, limits.TABLE_SIZE.most))
        self._table = table
        self._miss = miss
        self._checked: dict[int, tuple[Floats, Floats]] = {}

    def table(self, n: int) -> Floats:
        """p(n,k) for k = 0..n, non-decreasing."""
        return self._pair(n)[0]

    def miss(self, n: int) -> Floats:
        """1 − p(n,k), non-increasing, and accurate where it is tiny."""
        return self._pair(n)[1]

    def _pair(self, n: int) -> tuple[Floats, Floats]:
        if n not in self._checked:
            self._limit.check(n, f"provider {self._kind!r}, n = {n}")
            table, miss = (np.asarray(make(n), dtype=float) for make in (self._table, self._miss))
            if fault := _fault(n, table, miss):
                raise VotesackError(f"provider {self._kind!r}: its table for n = {n} {fault}")
            table = np.maximum.accumulate(table.clip(0, 1))
            miss = np.minimum.accumulate(miss.clip(0, 1))
            self._checked[n] = table, miss
        return self._checked[n]


def _fault(n: int, table: Floats, miss: Floats) -> str | None:
    if table.shape != (n + 1,) or miss.shape != (n + 1,):
        return f"must have {n + 1} entries"
    if not np.all((table >= -_ROUNDING) & (table <= 1 + _ROUNDING)):
        return "must hold probabilities, from 0 to 1"
    if np.any(np.diff(table) < -_ROUNDING):
        return "must be non-decreasing in k"
    if not np.all(np.abs(table + miss - 1) <= 1e-9):
        return "disagrees with its `miss`"
    return None


class Provider(Component):
    """Says how likely the vote is right, given how many of its members are."""

    role: ClassVar[str] = "provider"

    max_size: ClassVar[int] = limits.TABLE_SIZE.most
    """The largest n that it has a table for."""

    @abstractmethod
    def table(self, n: int) -> Floats:
        """p(n,k) for k = 0..n. It must not fall as k grows."""

    def miss(self, n: int) -> Floats:
        """1 − p(n,k). Override it where that difference would lose a tiny value."""
        return np.asarray(np.subtract(1.0, self.table(n)))

    def standard_error(self, n: int) -> Floats | None:
        """Of each entry of a table that is estimated; None for an exact one."""
        return None

    def limit(self, share: float) -> float | None:
        """F(share), if p(n,k) = F(k/n) for a distribution function F; otherwise None."""
        return None

    def rule(self) -> Rule | None:
        """The rule that the table describes. With None, plurality is served, and results say so."""
        return None

    def bind(self, pool: Pool | None) -> Tables:
        """The tables for this pool. Only a provider that learns from votes overrides it."""
        return Tables(self, self.table, self.miss)
