"""Many Markov chains that sample exp(−θ·s(a)) side by side, by Hamiltonian Monte Carlo.

They move in u, where the cube's point is tanh(u). That leaves no walls, and a density that piles up against
one keeps a width of about 1 in u however steep it is.
"""

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats, Ints
from votesack_plugins.classifiers.entropy_soft._model import Array, Problem

_LEAPFROG_STEPS = 5
_ACCEPTANCE = 0.75
_JUMPS_IN_FEW_DIMENSIONS = 12


class Chains:
    def __init__(self, problem: Problem, count: int, rng: np.random.Generator) -> None:
        self._problem, self._rng = problem, rng
        self._step = 0.3
        self._position = self._uniform(count)

    @property
    def cube(self) -> Array:
        return np.asarray(np.tanh(self._position))

    def keep(self, survivors: Ints) -> None:
        self._position = self._position[survivors]

    def move(self, multipliers: Floats, *, adapt: bool = True, jump: bool = False) -> None:
        """One Hamiltonian move for each chain. With `jump`, also proposals that can cross between modes."""
        if adapt:
            self._scales = self._position.std(axis=0) + np.float32(1e-3)
        start, gradient = self._potential(self._position, multipliers)
        momentum = self._rng.standard_normal(self._position.shape, dtype=np.float32)
        before = start + (momentum**2).sum(axis=1) / 2
        # A step of its own for each chain, so that none resonates or sticks.
        lengths = self._rng.uniform(0.4, 1.4, (len(momentum), 1)).astype(np.float32)
        step = np.float32(self._step) * lengths * self._scales
        position = self._position
        for leap in range(_LEAPFROG_STEPS):
            momentum -= step * gradient * (1 if leap else 0.5)
            position = position + step * momentum
            potential, gradient = self._potential(position, multipliers)
        momentum -= step * gradient * 0.5
        accepted = self._accept(position, before - potential - (momentum**2).sum(axis=1) / 2)
        if adapt:
            self._step = min(0.45, self._step * float(np.exp(accepted.mean() - _ACCEPTANCE)))
        if jump:
            self._jump(multipliers.astype(np.float32))

    def _jump(self, multipliers: Array) -> None:
        """Propose a → −a or a uniform point. Both keep the uniform density, so only the energy decides."""
        energy = self._problem.outputs(self.cube) @ multipliers
        # Uniform points are accepted often only in few dimensions.
        for _ in range(_JUMPS_IN_FEW_DIMENSIONS if self._problem.dims <= 4 else 1):
            mirror = self._rng.random((len(energy), 1)) < 0.3
            proposal = np.where(mirror, -self._position, self._uniform(len(energy)))
            proposed = self._problem.outputs(np.tanh(proposal)) @ multipliers
            energy = np.where(self._accept(proposal, energy - proposed), proposed, energy)

    def _potential(self, position: Array, multipliers: Floats) -> tuple[Array, Array]:
        cube = np.tanh(position)
        energy, gradient = self._problem.energy(cube, multipliers)
        distance = np.abs(position)
        # −ln(1 − tanh²u), written so that it cannot overflow.
        walls = 2 * (distance + np.log1p(np.exp(-2 * distance))).sum(axis=1)
        return energy + walls, gradient * (1 - cube**2) + 2 * cube

    def _accept(self, proposal: Array, log_ratio: Array) -> NDArray[np.bool_]:
        accepted = -self._rng.standard_exponential(len(proposal)) < log_ratio
        self._position = np.where(accepted[:, np.newaxis], proposal, self._position)
        return accepted

    def _uniform(self, count: int) -> Array:
        return self._rng.logistic(scale=0.5, size=(count, self._problem.dims)).astype(np.float32)


def mixing(draws: Array) -> tuple[float, float]:
    """The worst parameter's split R-hat and effective sample size, for a draws × chains × dims array."""
    length = len(draws) // 2
    halves = np.concatenate([draws[:length], draws[-length:]], axis=1).astype(float)
    within = halves.var(axis=0, ddof=1).mean(axis=0) + 1e-30
    pooled = within * (length - 1) / length + halves.mean(axis=0).var(axis=0, ddof=1)
    # The chains are many, so the spread of their means measures the Monte Carlo error directly.
    effective = draws.shape[1] * pooled / (draws.mean(axis=0).var(axis=0, ddof=1) + 1e-30)
    return float(np.sqrt(pooled / within).max()), float(min(effective.min(), len(draws) * draws.shape[1]))
