"""The voting paper's objectives: members with known accuracies that err independently (eqs. 1 and 2)."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack_plugins.objectives._counting import CountingScorer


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

    @model_validator(mode="after")
    def _has_at_most_one_table(self) -> Self:
        if self.classes and self.provider and getattr(self.provider, "classes", None) != self.classes:
            raise ValueError("takes `classes` or a `provider`, not both")
        return self

    @classmethod
    def open_provider(cls, options: Mapping[str, Any]) -> str | None:
        return None if "classes" in options else super().open_provider(options)

    def _provider(self) -> plugin.Provider:
        implied = {"kind": "closed-form", "classes": self.classes} if self.classes else "majority"
        return plugin.Provider.of(self.provider or implied)


class Multiclass(WithProvider):
    """The error of a plurality vote among independent members, or of any provider's vote."""

    kind: Literal["multiclass"] = "multiclass"

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)
    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    @model_validator(mode="after")
    def _has_a_table(self) -> Self:
        if self.classes is None and self.provider is None:
            raise ValueError("needs `classes` (such as `objective.classes=10`) or a `provider`")
        return self

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return CountingScorer(pool, self._provider())
