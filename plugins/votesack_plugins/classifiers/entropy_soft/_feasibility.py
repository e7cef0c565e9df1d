"""Whether any density meets the balances and, if none does, how much noise would allow one.

The mean outputs that densities can reach are the mixtures of single rules' outputs. So the least noise is a
linear programme over mixtures, solved by column generation: its dual says which rule to look for next.
"""

import math

import numpy as np
from scipy.optimize import linprog

import votesack
from votesack.plugin import Floats
from votesack_plugins.classifiers.entropy_soft._model import Array, Problem

_EXACT = 1e-7


class InfeasibleError(votesack.VotesackError):
    """No density meets the balances. Any noise above `least_noise` would work."""

    def __init__(self, message: str, least_noise: float = math.nan) -> None:
        super().__init__(message)
        self.least_noise = least_noise


def require_feasible(problem: Problem) -> None:
    rng = np.random.default_rng(0)
    rows, allowed = len(problem.targets), problem.noise_width
    enough, needed = float(np.maximum(problem.targets, 1 - problem.targets).max()), 0.0
    if enough <= allowed:
        return
    # A sigmoid never reaches 0 or 1, however closely a programme gets there.
    unreachable = not allowed and bool(np.any((problem.targets <= 0) | (problem.targets >= 1)))
    cube = rng.uniform(-1, 1, (128, problem.dims))
    cube = np.concatenate([cube, -cube, np.zeros((1, problem.dims))])
    for _ in range(int(np.clip(8000 / rows, 2, 60))):
        outputs = problem.outputs(cube)
        if not (closest := _closest_mixture(outputs, problem.targets)):
            break
        enough, mixture, prices = closest
        if enough < max(allowed, _EXACT):
            break
        promising = cube[np.argsort(outputs @ prices)[:16]]
        found = _descended(
            problem, np.concatenate([promising, rng.uniform(-1, 1, (48, problem.dims))]), prices
        )
        needed = float((problem.outputs(found) @ prices).min() - problem.targets @ prices)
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


def _descended(problem: Problem, cube: Array, prices: Floats) -> Array:
    """Local minima of prices·s, by projected gradient steps that each point sizes for itself."""
    energy, gradient = problem.energy(cube, prices)
    reach = np.full((len(cube), 1), 0.3)
    for _ in range(60):
        inward = np.where((np.abs(cube) == 1) & (gradient * cube < 0), 0, gradient)
        longest = np.abs(inward).max(axis=1, keepdims=True, initial=1e-300)
        trial = np.clip(cube - reach * inward / longest, -1, 1)
        trial_energy, trial_gradient = problem.energy(trial, prices)
        better = (trial_energy < energy)[:, np.newaxis]
        cube, gradient = np.where(better, trial, cube), np.where(better, trial_gradient, gradient)
        energy, reach = np.minimum(energy, trial_energy), reach * np.where(better, 1.5, 0.4)
    return cube
