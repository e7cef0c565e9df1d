"""Minimises the dual by Newton's method: on fixed Sobol points, or with moments from Markov chains."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.special import logsumexp
from scipy.stats import qmc

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.classifiers.entropy_soft.model import Array, RuleModel

_MOST_CELLS = 2**26
_LOG_POINTS = (15, 18)
_TRUSTED_SAMPLE = 8000
# The gain at which the dual counts as least. It is near the dual's own rounding.
_TOLERANCE = 1e-12
# The most imbalance that such a gain leaves.
_BALANCED = 1e-7

_LEAPFROG_STEPS = 5
_ACCEPTANCE = 0.75
_JUMPS_IN_FEW_DIMENSIONS = 12
_ROUNDS_IN_BLOCK = 20
_MOST_BLOCKS = 12
_DAMPING = 0.3
_DRAWS = 16
_THINNING = (1, 2, 4)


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
class Density:
    """P(a) = exp(−θ·s(a)) / Z, as a solver found it."""

    multipliers: Floats
    entropy: float
    log_z: float
    """ln ∫ exp(−θ·s) over the box of the random parameters."""
    rules: Array
    """Drawn from the density."""
    diagnostics: Diagnostics


def solve(model: RuleModel, solver: str, n_rules: int, rng: np.random.Generator) -> Density:
    rows = len(model.targets)
    forced = solver == "quadrature" or not model.dims
    if forced or (solver == "auto" and model.dims <= 6 and rows <= 24):
        largest = int(math.log2(_MOST_CELLS / rows))
        # With little noise the dual is nearly flat, and its minimum needs a finer integral.
        for log_points in _LOG_POINTS[model.noise_width < 0.5 :]:
            density = _solve_by_quadrature(model, n_rules, rng, min(log_points, largest))
            if density.diagnostics.settled and density.diagnostics.effective_sample_size >= _TRUSTED_SAMPLE:
                return density
        if forced or density.diagnostics.converged:
            return density
    return _solve_by_mcmc(model, n_rules, rng)


def _solve_by_quadrature(
    model: RuleModel, n_rules: int, rng: np.random.Generator, log_points: int
) -> Density:
    cube = _sobol_cube(model.dims, log_points)
    outputs = model.outputs(cube)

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
            return np.zeros_like(mean) if has_collapsed else -model.imbalance(multipliers, mean)

        def hessian() -> Floats:
            spread = (outputs - mean) * np.sqrt(weights)[:, np.newaxis]
            return np.asarray(spread.T @ spread + np.diag(model.noise_hessian(multipliers) + 1e-12))

        noise = model.row_weights @ model.noise(multipliers).log_normalizer
        value = float(log_total + noise + multipliers @ model.targets)
        return plugin.Expansion(value, gradient, hessian)

    multipliers, _ = plugin.minimise(dual, np.zeros(len(model.targets)), _TOLERANCE)
    weights, log_total = sample_weights(multipliers)
    mean = weights @ outputs
    log_z = float(model.log_volume + log_total - np.log(len(cube)))
    residual = float(np.abs(model.imbalance(multipliers, mean)).max())
    effective = float(1 / (weights @ weights)) if model.dims else np.inf
    diagnostics = Diagnostics("quadrature", residual, 1.0, effective, residual < _BALANCED)
    # Shuffled, since Sobol points at an even stride all lie in one part of the cube.
    order = rng.permutation(len(cube))
    rules = model.rules(cube[order[rng.permutation(_resampled(weights[order], n_rules, rng))]])
    return Density(multipliers, float(log_z + multipliers @ mean), log_z, rules, diagnostics)


@lru_cache(maxsize=4)
def _sobol_cube(dims: int, log_points: int) -> Floats:
    """Sobol points in [−1, 1]^dims. The seed is fixed, so the multipliers never depend on `random_state`."""
    return np.asarray(2 * qmc.Sobol(dims, seed=0).random_base2(log_points) - 1) if dims else np.zeros((1, 0))


def _resampled(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Systematic resampling: the places of `count` evenly spaced draws by weight."""
    spokes = (np.arange(count) + rng.random()) / count
    return np.asarray(np.searchsorted(np.cumsum(weights), spokes).clip(max=len(weights) - 1))


class Chains:
    """Many Markov chains that sample exp(−θ·s(a)) side by side, by Hamiltonian Monte Carlo.

    They move in u, where the cube's point is tanh(u). That leaves no walls, and a density that piles up
    against one keeps a width of about 1 in u however steep it is.
    """

    def __init__(self, model: RuleModel, count: int, rng: np.random.Generator) -> None:
        self._model = model
        self._rng = rng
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
        energy = self._model.outputs(self.cube) @ multipliers
        # Uniform points are accepted often only in few dimensions.
        for _ in range(_JUMPS_IN_FEW_DIMENSIONS if self._model.dims <= 4 else 1):
            mirror = self._rng.random((len(energy), 1)) < 0.3
            proposal = np.where(mirror, -self._position, self._uniform(len(energy)))
            proposed = self._model.outputs(np.tanh(proposal)) @ multipliers
            energy = np.where(self._accept(proposal, energy - proposed), proposed, energy)

    def _potential(self, position: Array, multipliers: Floats) -> tuple[Array, Array]:
        cube = np.tanh(position)
        energy, gradient = self._model.energy(cube, multipliers)
        distance = np.abs(position)
        # −ln(1 − tanh²u), written so that it cannot overflow.
        walls = 2 * (distance + np.log1p(np.exp(-2 * distance))).sum(axis=1)
        return energy + walls, gradient * (1 - cube**2) + 2 * cube

    def _accept(self, proposal: Array, log_ratio: Array) -> NDArray[np.bool_]:
        accepted = -self._rng.standard_exponential(len(proposal)) < log_ratio
        self._position = np.where(accepted[:, np.newaxis], proposal, self._position)
        return accepted

    def _uniform(self, count: int) -> Array:
        return self._rng.logistic(scale=0.5, size=(count, self._model.dims)).astype(np.float32)


def _solve_by_mcmc(model: RuleModel, n_rules: int, rng: np.random.Generator) -> Density:
    # Small problems get more chains, since they are cheap and their multipliers are read closely.
    count = int(np.clip(2 ** int(np.log2(16384 / (len(model.targets) + model.dims))), 256, 4096))
    chains = Chains(model, count, rng)
    multipliers, settled = _newton(model, chains)
    for thinning in _THINNING:
        draws = _draws(chains, multipliers, max(_DRAWS, -(-n_rules // count)), thinning)
        mean = np.mean([model.outputs(cube).mean(axis=0) for cube in draws], axis=0, dtype=float)
        residual = float(np.abs(model.imbalance(multipliers, mean)).max())
        diagnostics = Diagnostics("mcmc", residual, *_mixing(draws), settled)
        if diagnostics.converged:
            break
    log_z = _log_z(model, multipliers, Chains(model, count, rng), rng)
    cube = rng.permutation(draws.reshape(-1, model.dims))[:n_rules].astype(float)
    return Density(multipliers, float(log_z + multipliers @ mean), log_z, model.rules(cube), diagnostics)


def _newton(model: RuleModel, chains: Chains) -> tuple[Floats, bool]:
    """The multipliers averaged over a block of rounds, from the first block in which they only jitter."""
    multipliers = np.zeros(len(model.targets))
    for block in range(_MOST_BLOCKS):
        path, imbalances = [], []
        for round_number in range(_ROUNDS_IN_BLOCK):
            outputs = model.outputs(chains.cube)
            mean = outputs.mean(axis=0, dtype=float)
            imbalances.append(model.imbalance(multipliers, mean))
            spread = (outputs - mean) / np.sqrt(len(outputs))
            step = _newton_step(spread, model.noise_hessian(multipliers) + 1e-9, imbalances[-1])
            # No step may shift the energy by more than the chains can follow.
            multipliers = multipliers + step * min(_DAMPING, 1 / (np.linalg.norm(spread @ step) + 1e-30))
            chains.move(multipliers, jump=round_number % 3 == 0 or model.dims <= 4)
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


def _log_z(model: RuleModel, multipliers: Floats, chains: Chains, rng: np.random.Generator) -> float:
    """ln Z, by sequential Monte Carlo along the straight path from θ = 0, where Z is the box's volume."""
    log_z, reached = model.log_volume, 0.0
    while reached < 1:
        energy = model.outputs(chains.cube) @ multipliers
        stride = min(1 - reached, max(0.002, 0.7 / (energy.std() + 1e-30)))
        log_total = logsumexp(-stride * energy)
        log_z += float(log_total - np.log(len(energy)))
        reached = 1.0 if stride == 1 - reached else reached + stride
        chains.keep(_resampled(np.exp(-stride * energy - log_total), len(energy), rng))
        chains.move(reached * multipliers)
    return log_z


def _mixing(draws: Array) -> tuple[float, float]:
    """The worst parameter's split R-hat and effective sample size, for a draws × chains × dims array."""
    length = len(draws) // 2
    halves = np.concatenate([draws[:length], draws[-length:]], axis=1).astype(float)
    within = halves.var(axis=0, ddof=1).mean(axis=0) + 1e-30
    pooled = within * (length - 1) / length + halves.mean(axis=0).var(axis=0, ddof=1)
    # The chains are many, so the spread of their means measures the Monte Carlo error directly.
    effective = draws.shape[1] * pooled / (draws.mean(axis=0).var(axis=0, ddof=1) + 1e-30)
    return float(np.sqrt(pooled / within).max()), float(min(effective.min(), len(draws) * draws.shape[1]))
