"""Tables that depend only on k/n: the majority (eq. 1 of the voting paper), and F(k/n) (section 4)."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from votesack import plugin

_Shape = Annotated[float, Field(gt=0, le=1e6)]
_PARAMETERS = {"arcsine": [], "generalized-arcsine": ["alpha"], "beta": ["a", "b"]}


class Cdf(plugin.Provider):
    """p(n,k) = F(k/n), where F is the distribution function of a Beta law."""

    kind: Literal["cdf"] = "cdf"
    law: Literal["arcsine", "generalized-arcsine", "beta"] = "arcsine"
    """Beta(½, ½), Beta(1 − alpha, alpha) or Beta(a, b)."""
    alpha: Annotated[float, Field(gt=0, lt=1)] | None = None
    a: _Shape | None = None
    b: _Shape | None = None

    @model_validator(mode="after")
    def _has_its_law_s_parameters(self) -> Self:
        wanted = _PARAMETERS[self.law]
        if [name for name in ("alpha", "a", "b") if getattr(self, name) is not None] != wanted:
            raise ValueError(f"the law {self.law!r} takes {' and '.join(wanted) or 'no parameters'}")
        return self

    def table(self, n: int) -> plugin.Floats:
        return _beta_cdf(*self._shape, np.arange(n + 1) / n)

    def miss(self, n: int) -> plugin.Floats:
        # 1 − F(y) is the mirrored law's F(1 − y).
        return _beta_cdf(*self._shape[::-1], np.arange(n, -1, -1) / n)

    def limit(self, share: float) -> float:
        return float(_beta_cdf(*self._shape, share))

    @property
    def _shape(self) -> tuple[float, float]:
        if self.a and self.b:
            return self.a, self.b
        alpha = self.alpha or 0.5
        return 1 - alpha, alpha


def _beta_cdf(a: float, b: float, shares: plugin.Floats | float) -> plugin.Floats:
    with plugin.off_the_clock():
        from scipy.special import betainc

    return np.asarray(betainc(a, b, shares))


class Majority(plugin.Provider):
    """Right when more than half of the members are right."""

    kind: Literal["majority"] = "majority"
    ties: Literal["lose", "split", "win"] = "lose"
    """What exactly half earns: nothing, a fair draw, or a win (eq. 1 as printed)."""

    def table(self, n: int) -> plugin.Floats:
        lead = 2 * np.arange(n + 1) - n
        return np.where(lead == 0, {"lose": 0.0, "split": 0.5, "win": 1.0}[self.ties], lead > 0)

    def rule(self) -> plugin.Rule | None:
        """No rule can win every tie."""
        if self.ties == "win":
            return None
        return plugin.Vote(ties="lose" if self.ties == "lose" else "most-accurate")
