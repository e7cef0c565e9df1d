"""The solver for large problems: damped Newton steps on the dual, with moments from persistent chains."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import logsumexp

from votesack.plugin import Floats
from votesack_plugins.classifiers.entropy_soft._chains import Chains, mixing
from votesack_plugins.classifiers.entropy_soft._model import Array, Diagnostics, Problem, Solution

_ROUNDS_IN_BLOCK = 20
_MOST_BLOCKS = 12
_DAMPING = 0.3
_DRAWS = 16
_THINNING = (1, 2, 4)


def solve(problem: Problem, n_rules: int, rng: np.random.Generator) -> Solution:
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
