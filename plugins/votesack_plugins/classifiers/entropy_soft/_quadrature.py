"""The solver for small problems: Newton's method on a fixed set of Sobol points."""

from functools import lru_cache

import numpy as np
from scipy.special import logsumexp
from scipy.stats import qmc

from votesack.plugin import Floats, Ints
from votesack_plugins.classifiers.entropy_soft._model import Diagnostics, Problem, Solution

MOST_CELLS = 2**26


@lru_cache(maxsize=4)
def sobol_cube(dims: int, log_points: int) -> Floats:
    """Scrambled with a fixed seed, so the multipliers never depend on `random_state`."""
    return np.asarray(2 * qmc.Sobol(dims, seed=0).random_base2(log_points) - 1) if dims else np.zeros((1, 0))


def _resampled(weights: Floats, count: int, rng: np.random.Generator) -> Ints:
    """Systematic, over shuffled points: Sobol points at an even stride all lie in one part of the cube."""
    order = rng.permutation(len(weights))
    picks = np.searchsorted(np.cumsum(weights[order]), (np.arange(count) + rng.random()) / count)
    return np.asarray(order[rng.permutation(picks.clip(max=len(weights) - 1))])


def solve(problem: Problem, n_rules: int, rng: np.random.Generator, log_points: int) -> Solution:
    cube = sobol_cube(problem.dims, log_points)
    outputs = problem.outputs(cube)

    def dual(multipliers: Floats) -> tuple[float, Floats]:
        logs = -outputs @ multipliers
        log_total = float(logsumexp(logs))
        noise = problem.row_weights @ problem.noise(multipliers).log_normalizer
        return float(log_total + noise + multipliers @ problem.targets), np.exp(logs - log_total)

    multipliers = np.zeros(len(problem.targets))
    value, weights = dual(multipliers)
    settled = False
    for _ in range(80):
        mean = weights @ outputs
        imbalance = problem.imbalance(multipliers, mean)
        if settled := bool(np.abs(imbalance).max() < 1e-7):
            break
        spread = (outputs - mean) * np.sqrt(weights)[:, np.newaxis]
        step = np.linalg.solve(
            spread.T @ spread + np.diag(problem.noise_curvature(multipliers) + 1e-12), imbalance
        )
        for length in 0.5 ** np.arange(30):
            trial_value, trial_weights = dual(multipliers + length * step)
            if trial_value <= value - 1e-4 * length * (imbalance @ step) + 1e-13 * abs(value):
                break
        multipliers, value, weights = multipliers + length * step, trial_value, trial_weights
        if 1 / (weights @ weights) < 2 < len(cube):
            break

    mean = weights @ outputs
    log_z = problem.log_volume + logsumexp(-outputs @ multipliers) - np.log(len(cube))
    residual = float(np.abs(problem.imbalance(multipliers, mean)).max())
    effective = float(1 / (weights @ weights)) if problem.dims else np.inf
    return Solution(
        multipliers,
        float(log_z + multipliers @ mean),
        float(log_z),
        cube[_resampled(weights, n_rules, rng)],
        Diagnostics("quadrature", residual, 1.0, effective, settled),
    )
