"""The voting paper's objectives: members with known accuracies that err independently (eqs. 1 and 2).

error = Σ_k (1 − p(n,k)) · P(exactly k of the n members are right)
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.shortcuts import Allowance

# Stands for every error that is too small for a float, so that none is mistaken for an exact zero.
_UNDERFLOW = 1e-300
_LARGEST_BOUNDED = 64

Length = Annotated[float, Field(ge=1e-50, le=1e50)]


class Binary(plugin.Objective):
    """The error of a majority vote among independent members."""

    kind: Literal["binary"] = "binary"
    ties: Literal["lose", "split", "win"] = "lose"
    """What a tie earns: nothing, a fair draw, or a win (eq. 1 as printed)."""

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)
    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return CountingScorer(pool, plugin.Provider.of({"kind": "majority", "ties": self.ties}))


class WithProvider(plugin.Objective):
    """The options of an objective that takes any provider."""

    classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """The number of classes. It stands for the provider `closed-form`."""
    provider: plugin.Provider | None = None
    """Any p(n,k) provider, instead of `classes`."""

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)

    @model_validator(mode="after")
    def _has_at_most_one_table(self) -> Self:
        if self.classes and self.provider and getattr(self.provider, "classes", None) != self.classes:
            raise ValueError("takes `classes` or a `provider`, not both")
        return self

    @classmethod
    def open_provider(cls, options: Mapping[str, Any]) -> str | None:
        return None if "classes" in options else super().open_provider(options)

    def chosen_provider(self) -> plugin.Provider:
        implied = {"kind": "closed-form", "classes": self.classes} if self.classes else "majority"
        return plugin.Provider.of(self.provider or implied)


class Multiclass(WithProvider):
    """The error of a plurality vote among independent members, or of any provider's vote."""

    kind: Literal["multiclass"] = "multiclass"

    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    @model_validator(mode="after")
    def _has_a_table(self) -> Self:
        if self.classes is None and self.provider is None:
            raise ValueError("needs `classes` (such as `objective.classes=10`) or a `provider`")
        return self

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return CountingScorer(pool, self.chosen_provider())


class Spatial(plugin.Objective):
    """The error of independent point detectors whose wrong votes fall anywhere in a rectangle."""

    kind: Literal["spatial"] = "spatial"
    diameter: Length
    """Votes that fit one disc of this diameter vote together."""
    width: Length = 1.0
    height: Length = 1.0
    trials: Annotated[int, Field(ge=1, le=10_000_000)] = 20_000
    """Trials for the simulated p(n,k) table."""
    seed: Annotated[int, Field(ge=0)] = 0

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)
    honours: ClassVar[tuple[str, ...]] = ("weights",)

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return CountingScorer(pool, plugin.Provider.of(self.model_dump()))


class CountingScorer(plugin.Scorer):
    """Members that err independently. A subclass may mix several scenarios."""

    note = (
        "The accuracy is a prediction that assumes independent errors. Real members tend to fail on the same "
        "examples, so expect less."
    )
    capabilities = (plugin.BatchScoring, plugin.Bounding, plugin.Counting, plugin.Enumerating)

    def __init__(self, pool: votesack.Pool, provider: plugin.Provider) -> None:
        super().__init__(pool)
        self.max_size = provider.max_size
        self._tables = provider.bind(pool)
        self._small = Allowance(pool)
        self._rule = provider.rule()
        if self._rule is None:
            self.mismatch = (
                f"The provider {provider.kind!r} names no rule for its table, so plurality is served."
            )
        self._independent = np.ones(1), 1.0 - pool.accuracy[np.newaxis]

    def rule(self, members: Members) -> plugin.Rule:
        return self._rule or plugin.Vote()

    def miss(self, size: int) -> Floats:
        return self._tables.miss(size)

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        return self._independent

    def error(self, members: Members) -> float:
        # A fixed order makes the rounding independent of the pool's order.
        ordered = np.asarray(members, dtype=np.intp)
        ordered = ordered[np.argsort(self.pool.accuracy[ordered])]
        return float(self.errors_with(ordered[:-1], ordered[-1:])[0])

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        chosen = np.asarray(base, dtype=np.intp)
        miss = self.miss(len(chosen) + 1)
        errors = np.zeros(len(candidates))
        weights, wrong = self.scenarios(len(chosen) + 1)
        if self._small.spend():
            # The kernel's sum in numpy, since a small problem is done before the compiler has loaded.
            tail = np.tile(miss, (len(weights), 1))
            for fails in wrong[:, chosen].T[:, :, np.newaxis]:
                tail = fails * tail[:, :-1] + (1 - fails) * tail[:, 1:]
            fails = wrong[:, candidates]
            errors = np.minimum(weights @ (fails * tail[:, :1] + (1 - fails) * tail[:, 1:]), 1)
            least = float(errors.min(initial=1))
        else:
            from votesack_plugins.objectives.walk import errors_with

            least = errors_with(
                miss, weights, wrong, chosen, np.asarray(candidates, np.intp), miss.copy(), errors
            )
        if least < _UNDERFLOW:
            certain = self.pool.accuracy == 1
            surely_right = certain[chosen].sum() + certain[candidates]
            errors[(errors < _UNDERFLOW) & (miss[surely_right] > 0)] = _UNDERFLOW
        return errors

    def score_all(self, search: plugin.Search) -> Iterator[float] | None:
        if len(self.scenarios(1)[0]) > 1:
            return None
        from votesack_plugins.objectives.walk import score_all

        return score_all(search, self)

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        """The least error with the most accurate candidates, since at every size nothing beats those."""
        if len(chosen) + seats > _LARGEST_BOUNDED:
            return 0.0
        strongest = candidates[np.argsort(-self.pool.accuracy[candidates])[:seats]]
        return min(self.error([*chosen, *strongest[: last + 1]]) for last in range(len(strongest)))
