"""The solver for small problems: Newton's method on a fixed set of Sobol points."""

from functools import lru_cache

import numpy as np
from scipy.special import logsumexp
from scipy.stats import qmc

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.classifiers.entropy_soft._model import Diagnostics, Problem, Solution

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


def solve(problem: Problem, n_rules: int, rng: np.random.Generator, log_points: int) -> Solution:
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
