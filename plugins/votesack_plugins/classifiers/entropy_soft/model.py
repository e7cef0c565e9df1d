"""The randomised rule, the noise, and the balances that tie them to the targets.

A rule is a = (b, slope, threshold), and outputs s_i(a) = sigm(slope · (⟨x_i, b⟩ − threshold)). The density of
most entropy whose mean outputs plus mean noise equal the targets is P(a) ∝ exp(−θ·s(a)). The multipliers θ
have the sign of the paper's eq. 9, and minimise the dual ln Z(θ) + Σ ln(sinh(wθ_i)/(wθ_i)) + θ·y.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog

import votesack
from votesack.plugin import Floats

Array = NDArray[np.floating[Any]]

_EXACT = 1e-7


@dataclass(frozen=True)
class NoiseDensities:
    """Row i's noise ζ has a density on [−width, width] that is proportional to exp(−rates[i]·ζ)."""

    width: float
    rates: Floats

    @property
    def mean(self) -> Floats:
        tilt, small = self._tilts
        return -self.width * np.where(small, self.width * self.rates / 3, 1 / np.tanh(tilt) - 1 / tilt)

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
        inside = np.clip(noise, -self.width, self.width)
        logs = -np.outer(self.rates, inside) - self.log_normalizer[:, np.newaxis]
        return np.asarray(np.exp(logs) / (2 * self.width) * (np.abs(noise) <= self.width))

    @property
    def _tilts(self) -> tuple[Floats, NDArray[np.bool_]]:
        """wθ, with 1 in place of values so small that the series must be used instead."""
        tilt = self.width * self.rates
        small = np.abs(tilt) < 1e-3
        return np.where(small, 1.0, tilt), small


@dataclass(frozen=True)
class RuleModel:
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
        by_coefficient = signed @ self._design[cube.dtype.char]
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
        signed: Array = coefficients @ self._design[rules.dtype.char].T
        np.tanh(signed, out=signed)
        return signed

    @cached_property
    def _half_widths(self) -> Floats:
        return np.asarray((self.high - self.low)[self.free] / 2)

    @cached_property
    def _design(self) -> dict[str, Array]:
        """The features and the threshold's −1, by precision."""
        design = np.column_stack([self.features, -np.ones(len(self.features))])
        return {"d": design, "f": design.astype(np.float32)}


class InfeasibleError(votesack.VotesackError):
    """No density meets the balances. Any noise above `least_noise` would work."""

    def __init__(self, message: str, least_noise: float = math.nan) -> None:
        super().__init__(message)
        self.least_noise = least_noise


def require_feasible(model: RuleModel) -> None:
    """Raise, with the noise that would allow one, if no density meets the balances.

    The mean outputs that densities can reach are the mixtures of single rules' outputs. So the least noise is
    a linear programme over mixtures, solved by column generation: its dual says which rule to look for next.
    """
    rng = np.random.default_rng(0)
    rows, allowed = len(model.targets), model.noise_width
    enough, needed = float(np.maximum(model.targets, 1 - model.targets).max()), 0.0
    if enough <= allowed:
        return
    # A sigmoid never reaches 0 or 1, however closely a programme gets there.
    unreachable = not allowed and bool(np.any((model.targets <= 0) | (model.targets >= 1)))
    cube = rng.uniform(-1, 1, (128, model.dims))
    cube = np.concatenate([cube, -cube, np.zeros((1, model.dims))])
    for _ in range(int(np.clip(8000 / rows, 2, 60))):
        outputs = model.outputs(cube)
        if not (closest := _closest_mixture(outputs, model.targets)):
            break
        enough, mixture, prices = closest
        if enough < max(allowed, _EXACT):
            break
        promising = cube[np.argsort(outputs @ prices)[:16]]
        starts = np.concatenate([promising, rng.uniform(-1, 1, (48, model.dims))])
        found = _descended(model, starts, prices)
        needed = float((model.outputs(found) @ prices).min() - model.targets @ prices)
        if enough - needed < 1e-4 * enough:
            break
        cube = np.concatenate([cube[(mixture > 0) | (np.arange(len(cube)) >= len(cube) - 192)], found])
    # Where the search stays undecided, the fit goes ahead, and warns if it does not converge.
    if unreachable or (enough >= max(allowed, _EXACT) and needed >= allowed):
        digits = 3 - math.floor(math.log10(max(enough, _EXACT)))
        shown = math.ceil(max(enough, _EXACT) * 10**digits) / 10**digits
        raise InfeasibleError(
            f"the balances are infeasible: no density meets the targets. The smallest noise that would "
            f"work is about {shown:.4g}, and noise is {allowed:g}; raise it, or widen the bounds",
            enough,
        )


def _closest_mixture(outputs: Array, targets: Floats) -> tuple[float, Floats, Floats] | None:
    """The least largest gap that a mixture of these rules leaves, that mixture, and the rows' dual prices."""
    rules, rows = outputs.shape
    gaps = outputs.T - targets[:, np.newaxis]
    answer = linprog(
        c=np.append(np.zeros(rules), 1),
        A_ub=np.column_stack([np.concatenate([gaps, -gaps]), -np.ones(2 * rows)]),
        b_ub=np.zeros(2 * rows),
        A_eq=[np.append(np.ones(rules), 0)],
        b_eq=[1],
        # The rules' outputs are nearly collinear, and the simplex method can cycle on them for ever.
        method="highs-ipm",
        options={"maxiter": 2000},
    )
    if not answer.success:
        return None
    marginals = answer.ineqlin.marginals
    return float(answer.fun), answer.x[:-1], marginals[rows:] - marginals[:rows]


def _descended(model: RuleModel, cube: Array, prices: Floats) -> Array:
    """Local minima of prices·s, by projected gradient steps that each point sizes for itself."""
    energy, gradient = model.energy(cube, prices)
    reach = np.full((len(cube), 1), 0.3)
    for _ in range(60):
        inward = np.where((np.abs(cube) == 1) & (gradient * cube < 0), 0, gradient)
        longest = np.abs(inward).max(axis=1, keepdims=True, initial=1e-300)
        trial = np.clip(cube - reach * inward / longest, -1, 1)
        trial_energy, trial_gradient = model.energy(trial, prices)
        better = (trial_energy < energy)[:, np.newaxis]
        cube, gradient = np.where(better, trial, cube), np.where(better, trial_gradient, gradient)
        energy, reach = np.minimum(energy, trial_energy), reach * np.where(better, 1.5, 0.4)
    return cube
