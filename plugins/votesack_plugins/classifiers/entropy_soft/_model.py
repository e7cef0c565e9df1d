"""The randomised rule, the noise, and the balances that tie them to the targets.

A rule is a = (b, slope, threshold), and outputs s_i(a) = sigm(slope · (⟨x_i, b⟩ − threshold)). The density of
most entropy whose mean outputs plus mean noise equal the targets is P(a) ∝ exp(−θ·s(a)). The multipliers θ
have the sign of the paper's eq. 9, and minimise the dual ln Z(θ) + Σ ln(sinh(wθ_i)/(wθ_i)) + θ·y.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats

Array = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class NoiseDensities:
    """Row i's noise ζ has a density on [−width, width] that is proportional to exp(−rates[i]·ζ)."""

    width: float
    rates: Floats

    @property
    def mean(self) -> Floats:
        tilt, small = self._tilts
        return np.asarray(
            -self.width * np.where(small, self.width * self.rates / 3, 1 / np.tanh(tilt) - 1 / tilt)
        )

    @property
    def variance(self) -> Floats:
        tilt, small = self._tilts
        return np.asarray(self.width**2 * np.where(small, 1 / 3, 1 / tilt**2 + 1 - 1 / np.tanh(tilt) ** 2))

    @property
    def log_normalizer(self) -> Floats:
        """ln(sinh(wθ)/(wθ))."""
        tilt, small = np.abs(self._tilts[0]), self._tilts[1]
        exact = tilt + np.log(-np.expm1(-2 * tilt) / (2 * tilt))
        return np.where(small, (self.width * self.rates) ** 2 / 6, exact)

    def pdf(self, noise: Floats) -> Floats:
        """A rows × len(noise) array of densities. Without noise there is no density, and all are NaN."""
        if not self.width:
            return np.full((len(self.rates), len(noise)), np.nan)
        logs = (
            -np.outer(self.rates, np.clip(noise, -self.width, self.width))
            - self.log_normalizer[:, np.newaxis]
        )
        return np.asarray(np.exp(logs) / (2 * self.width) * (np.abs(noise) <= self.width))

    @property
    def _tilts(self) -> tuple[Floats, NDArray[np.bool_]]:
        """wθ, with 1 in place of values so small that the series must be used instead."""
        tilt = self.width * self.rates
        small = np.abs(tilt) < 1e-3
        return np.where(small, 1.0, tilt), small


@dataclass(frozen=True)
class Problem:
    """One two-class fit. Solvers work in the cube [−1, 1]^dims, which spans the random parameters."""

    features: Floats
    targets: Floats
    low: Floats
    high: Floats
    """The box for (b, slope, threshold). A fixed parameter has low = high."""
    noise_width: float
    row_weights: Floats
    """A row of weight c counts as c copies, so its noise has the rate θ/c."""

    @cached_property
    def free(self) -> NDArray[np.bool_]:
        return self.high > self.low

    @property
    def dims(self) -> int:
        return int(self.free.sum())

    @property
    def log_volume(self) -> float:
        return float(np.log((self.high - self.low)[self.free]).sum())

    def rules(self, cube: Array) -> Array:
        rules = np.tile(((self.low + self.high) / 2).astype(cube.dtype), (len(cube), 1))
        rules[:, self.free] += cube * self._half_widths.astype(cube.dtype)
        return rules

    def contains(self, rules: Floats) -> NDArray[np.bool_]:
        """Which rules lie in the box. The slack keeps those that rounding put just past a wall."""
        slack = 1e-12 * np.maximum(np.abs(self.low), np.abs(self.high))
        return np.asarray(((rules >= self.low - slack) & (rules <= self.high + slack)).all(axis=1))

    def outputs(self, cube: Array) -> Array:
        """A points × rows array of s, in the precision of `cube`."""
        outputs = self._tanh(self.rules(cube))
        outputs += 1
        outputs *= 0.5
        return outputs

    def energy(self, cube: Array, multipliers: Floats) -> tuple[Array, Array]:
        """θ·s at each point, less a constant, and its gradient in the cube."""
        rules, halved = self.rules(cube), (multipliers / 2).astype(cube.dtype)
        signed = self._tanh(rules)
        energy = signed @ halved
        np.square(signed, out=signed)
        np.subtract(1, signed, out=signed)
        signed *= halved / 2
        by_coefficient = signed @ self._design(cube.dtype)
        slope = rules[:, -2:-1]
        by_slope = (by_coefficient * np.delete(rules, -2, axis=1)).sum(axis=1) if self.free[-2] else 0
        gradient = np.insert(by_coefficient * slope, -1, by_slope, axis=1)
        return energy, gradient[:, self.free] * self._half_widths.astype(cube.dtype)

    def noise(self, multipliers: Floats) -> NoiseDensities:
        return NoiseDensities(self.noise_width, multipliers / self.row_weights)

    def imbalance(self, multipliers: Floats, mean_outputs: Array) -> Floats:
        """Mean output plus mean noise, less the target: the dual's gradient, negated."""
        return np.asarray(mean_outputs + self.noise(multipliers).mean - self.targets)

    def noise_hessian(self, multipliers: Floats) -> Floats:
        return self.noise(multipliers).variance / self.row_weights

    def _tanh(self, rules: Array) -> Array:
        """2s − 1."""
        coefficients = np.delete(rules, -2, axis=1) * (rules[:, -2:-1] / 2)
        signed: Array = coefficients @ self._design(rules.dtype).T
        np.tanh(signed, out=signed)
        return signed

    @cached_property
    def _half_widths(self) -> Floats:
        return np.asarray((self.high - self.low)[self.free] / 2)

    @cached_property
    def _designs(self) -> tuple[Array, Array]:
        design = np.column_stack([self.features, -np.ones(len(self.features))])
        return design, design.astype(np.float32)

    def _design(self, dtype: np.dtype[Any]) -> Array:
        return self._designs[dtype == np.float32]


@dataclass(frozen=True)
class Diagnostics:
    """How far a fit can be trusted. `r_hat` is 1 for quadrature, which has no chains."""

    solver: str
    residual: float
    """The largest gap between a target and its mean output plus mean noise."""
    r_hat: float
    effective_sample_size: float
    settled: bool
    """Whether Newton's method had come to rest."""

    @property
    def converged(self) -> bool:
        return (
            self.settled and self.residual <= 0.05 and self.r_hat <= 1.1 and self.effective_sample_size >= 400
        )


@dataclass(frozen=True)
class Solution:
    multipliers: Floats
    entropy: float
    log_z: float
    """ln ∫ exp(−θ·s) over the box of the random parameters."""
    cube: Array
    """The rules drawn, as points of the cube."""
    diagnostics: Diagnostics
