"""The solver for small problems: Newton's method on a fixed set of Sobol points."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.special import logsumexp
from scipy.stats import qmc

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.classifiers.entropy_soft.model import Array, Diagnostics, Problem, Solution

MOST_CELLS = 2**26
# The gain at which the dual counts as least. It is near the dual's own rounding.
_TOLERANCE = 1e-12
# The most imbalance that such a gain leaves.
_BALANCED = 1e-7


@lru_cache(maxsize=4)
def sobol_cube(dims: int, log_points: int) -> Floats:
    """Scrambled with a fixed seed, so the multipliers never depend on `random_state`."""
    return np.asarray(2 * qmc.Sobol(dims, seed=0).random_base2(log_points) - 1) if dims else np.zeros((1, 0))


def _resampled(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Systematic, over shuffled points: Sobol points at an even stride all lie in one part of the cube."""
    order = rng.permutation(len(weights))
    picks = np.searchsorted(np.cumsum(weights[order]), (np.arange(count) + rng.random()) / count)
    return np.asarray(order[rng.permutation(picks.clip(max=len(weights) - 1))])


def solve_by_quadrature(
    problem: Problem, n_rules: int, rng: np.random.Generator, log_points: int
) -> Solution:
    cube = sobol_cube(problem.dims, log_points)
    outputs = problem.outputs(cube)

    def sample_weights(multipliers: Floats) -> tuple[Floats, float]:
        """Each point's share of the density, and the log of the density's total."""
        logs = -outputs @ multipliers
        log_total = float(logsumexp(logs))
        return np.exp(logs - log_total), log_total

    def dual(multipliers: Floats) -> plugin.Expansion:
        weights, log_total = sample_weights(multipliers)
        mean = weights @ outputs

        def gradient() -> Floats:
            # Once the density rests on one point, the sample can tell no more, so the fit ends.
            has_collapsed = 1 / (weights @ weights) < 2 < len(cube)
            return np.zeros_like(mean) if has_collapsed else -problem.imbalance(multipliers, mean)

        def hessian() -> Floats:
            spread = (outputs - mean) * np.sqrt(weights)[:, np.newaxis]
            return np.asarray(spread.T @ spread + np.diag(problem.noise_hessian(multipliers) + 1e-12))

        noise = problem.row_weights @ problem.noise(multipliers).log_normalizer
        value = float(log_total + noise + multipliers @ problem.targets)
        return plugin.Expansion(value, gradient, hessian)

    multipliers, _ = plugin.minimise(dual, np.zeros(len(problem.targets)), _TOLERANCE)
    weights, _ = sample_weights(multipliers)
    mean = weights @ outputs
    log_z = problem.log_volume + logsumexp(-outputs @ multipliers) - np.log(len(cube))
    residual = float(np.abs(problem.imbalance(multipliers, mean)).max())
    effective = float(1 / (weights @ weights)) if problem.dims else np.inf
    return Solution(
        multipliers,
        float(log_z + multipliers @ mean),
        float(log_z),
        cube[_resampled(weights, n_rules, rng)],
        Diagnostics("quadrature", residual, 1.0, effective, residual < _BALANCED),
    )


# MERGED Many Markov chains that sample exp(−θ·s(a)) side by side, by Hamiltonian Monte Carlo.
#
# They move in u, where the cube's point is tanh(u). That leaves no walls, and a density that piles up against
# one keeps a width of about 1 in u however steep it is.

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


# MERGED The solver for large problems: damped Newton steps on the dual, with moments from persistent chains.

_ROUNDS_IN_BLOCK = 20
_MOST_BLOCKS = 12
_DAMPING = 0.3
_DRAWS = 16
_THINNING = (1, 2, 4)


def solve_by_mcmc(problem: Problem, n_rules: int, rng: np.random.Generator) -> Solution:
    # Small problems get more chains, since they are cheap and their multipliers are read closely.
    count = int(np.clip(2 ** int(np.log2(16384 / (len(problem.targets) + problem.dims))), 256, 4096))
    chains = Chains(problem, count, rng)
    multipliers, settled = _newton(problem, chains)
    for thinning in _THINNING:
        draws = _draws(chains, multipliers, max(_DRAWS, -(-n_rules // count)), thinning)
        mean = np.mean([problem.outputs(cube).mean(axis=0) for cube in draws], axis=0, dtype=float)
        residual = float(np.abs(problem.imbalance(multipliers, mean)).max())
        diagnostics = Diagnostics("mcmc", residual, *mixing(draws), settled)
        if diagnostics.converged:
            break
    log_z = _log_z(problem, multipliers, Chains(problem, count, rng), rng)
    entropy = float(log_z + multipliers @ mean)
    cube = draws.reshape(-1, problem.dims)
    return Solution(multipliers, entropy, log_z, cube[rng.permutation(len(cube))[:n_rules]], diagnostics)


def _newton(problem: Problem, chains: Chains) -> tuple[Floats, bool]:
    """The multipliers averaged over a block of rounds, from the first block in which they only jitter."""
    multipliers = np.zeros(len(problem.targets))
    for block in range(_MOST_BLOCKS):
        path, imbalances = [], []
        for round_number in range(_ROUNDS_IN_BLOCK):
            outputs = problem.outputs(chains.cube)
            mean = outputs.mean(axis=0, dtype=float)
            imbalances.append(problem.imbalance(multipliers, mean))
            spread = (outputs - mean) / np.sqrt(len(outputs))
            step = _newton_step(spread, problem.noise_hessian(multipliers) + 1e-9, imbalances[-1])
            # No step may shift the energy by more than the chains can follow.
            multipliers = multipliers + step * min(_DAMPING, 1 / (np.linalg.norm(spread @ step) + 1e-30))
            chains.move(multipliers, jump=round_number % 3 == 0 or problem.dims <= 4)
            path.append(multipliers)
        drift = np.linalg.norm(path[-1] - path[0])
        walked = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
        at_rest = drift < 0.3 * walked or drift < 0.01 * np.linalg.norm(multipliers)
        if block and at_rest and np.abs(np.mean(imbalances, axis=0)).max() < 0.02:
            return np.mean(path, axis=0), True
    return np.mean(path, axis=0), False


def _newton_step(spread: Array, diagonal: Floats, imbalance: Floats) -> Floats:
    """Solve (spreadᵀ·spread + diag)·step = imbalance; by Woodbury's identity when rows outnumber chains."""
    scale = 1 / np.sqrt(diagonal)
    scaled, target = spread * scale, imbalance * scale
    tall = len(diagonal) > len(spread)
    gram = scaled @ scaled.T if tall else scaled.T @ scaled
    factor = cho_factor(gram + np.eye(len(gram)), check_finite=False)
    if tall:
        return np.asarray(scale * (target - scaled.T @ cho_solve(factor, scaled @ target)))
    return np.asarray(scale * cho_solve(factor, target))


def _draws(chains: Chains, multipliers: Floats, count: int, thinning: int) -> Array:
    for _ in range(3):
        chains.move(multipliers, jump=True)
    draws = []
    for _ in range(count):
        for _move in range(thinning):
            chains.move(multipliers, adapt=False, jump=True)
        draws.append(chains.cube)
    return np.array(draws)


def _log_z(problem: Problem, multipliers: Floats, chains: Chains, rng: np.random.Generator) -> float:
    """ln Z, by sequential Monte Carlo along the straight path from θ = 0, where Z is the box's volume."""
    log_z, reached = problem.log_volume, 0.0
    while reached < 1:
        energy = problem.outputs(chains.cube) @ multipliers
        stride = min(1 - reached, max(0.002, 0.7 / (energy.std() + 1e-30)))
        log_total = logsumexp(-stride * energy)
        log_z += float(log_total - np.log(len(energy)))
        reached = 1.0 if stride == 1 - reached else reached + stride
        cumulative = np.cumsum(np.exp(-stride * energy - log_total))
        spokes = (np.arange(len(energy)) + rng.random()) / len(energy)
        chains.keep(np.searchsorted(cumulative, spokes).clip(max=len(energy) - 1))
        chains.move(reached * multipliers)
    return log_z
