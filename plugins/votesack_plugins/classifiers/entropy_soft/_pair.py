"""One fitted two-class model: scaling, the choice of solver, the rules, and their calibration."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, logit
from threadpoolctl import threadpool_limits

import votesack
from votesack.plugin import Floats
from votesack_plugins.classifiers.entropy_soft import _mcmc, _quadrature
from votesack_plugins.classifiers.entropy_soft._feasibility import require_feasible
from votesack_plugins.classifiers.entropy_soft._model import Diagnostics, NoiseDensities, Problem, Solution
from votesack_plugins.classifiers.entropy_soft._options import Options

_ROWS_AT_ONCE = 1000
_LOG_POINTS = (15, 18)
_TRUSTED_SAMPLE = 8000


@dataclass(frozen=True)
class Pair:
    centre: Floats
    scale: Floats
    rules: Floats
    multipliers: Floats
    entropy: float
    noise: NoiseDensities
    diagnostics: Diagnostics
    temperature: float
    problem: Problem
    log_z: float

    def probability(self, features: Floats) -> Floats:
        """Of the class whose target is 1."""
        scaled = (features - self.centre) * self.scale
        parts = np.array_split(scaled, -(-len(scaled) // _ROWS_AT_ONCE))
        share = np.concatenate([(_margins(self.rules, part) >= 0).mean(axis=0) for part in parts])
        if math.isnan(self.temperature):
            return share
        return np.asarray(expit(self.temperature * _log_odds(share, len(self.rules))))

    def log_density(self, rules: Floats) -> Floats:
        """−θ·s(a) − ln Z in the box, and −∞ outside it."""
        logs = np.full(len(rules), -np.inf)
        inside = np.flatnonzero(self.problem.contains(rules))
        for start in range(0, len(inside), _ROWS_AT_ONCE):
            part = inside[start : start + _ROWS_AT_ONCE]
            logs[part] = -expit(_margins(rules[part], self.problem.features)) @ self.multipliers - self.log_z
        return logs


def fit_pair(options: Options, features: Floats, targets: Floats, rng: np.random.Generator) -> Pair:
    centre, scale = np.zeros(features.shape[1]), np.ones(features.shape[1])
    if options.standardize:
        centre, spread = features.mean(axis=0), features.std(axis=0)
        # A constant column says nothing, so its random weight must not blur later predictions.
        scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-12 * np.abs(centre))
    problem = _problem(options, (features - centre) * scale, targets)
    # Small matrix products lose more to threads' start-up than they gain.
    with threadpool_limits(1 if features.size < 100_000 else None, "blas"):
        require_feasible(problem)
        solution = _solved(problem, options, rng)
        rules = problem.rules(solution.cube.astype(float)).astype(float)
        calibrated = options.probability == "calibrated"
        temperature = _temperature(problem, rules, solution.multipliers, rng) if calibrated else math.nan
    noise = problem.noise(solution.multipliers)
    return Pair(
        centre,
        scale,
        rules,
        solution.multipliers,
        solution.entropy,
        noise,
        solution.diagnostics,
        temperature,
        replace(problem),  # Without the solvers' cached copies of the features.
        solution.log_z,
    )


def _problem(options: Options, features: Floats, targets: Floats) -> Problem:
    rows, width = features.shape
    bounds = np.array(options.bounds) if options.bounds else np.outer(_reach(features, targets), (-1, 1))
    if bounds.ndim == 2 and len(bounds) != width:
        raise votesack.VotesackError(f"bounds: there are {len(bounds)} intervals for {width} features")
    intervals = [np.broadcast_to(ends, 2) for ends in (options.slope, options.threshold)]
    low, high = np.vstack([np.broadcast_to(bounds, (width, 2)), *intervals]).T
    first = targets >= 0.5
    weights = np.ones(rows)
    if options.balanced and 0 < first.sum() < rows:
        weights = rows / 2 / np.where(first, first.sum(), rows - first.sum())
    noise = max(1.0, (rows / 400) ** 0.25) if options.noise is None else options.noise
    return Problem(features, targets, low, high, noise, weights)


def _reach(features: Floats, targets: Floats) -> Floats:
    """The weights' half-widths by default. In an even box, a feature with all the signal would drown."""
    width = max(1, int(features.any(axis=0).sum()))
    centred, aims = features - features.mean(axis=0), targets - targets.mean()
    explained = (aims @ centred) ** 2 / ((centred**2).sum(axis=0) * (aims @ aims) + 1e-300)
    beyond_chance = (explained - 2 * math.log(10 * width) / len(targets)).clip(0)
    share = beyond_chance / (beyond_chance.sum() + 0.25)
    return np.asarray(2 * math.sqrt(3) * np.maximum(share, width**-0.5))


def _solved(problem: Problem, options: Options, rng: np.random.Generator) -> Solution:
    rows = len(problem.targets)
    forced = options.solver == "quadrature" or not problem.dims
    if forced or (options.solver == "auto" and problem.dims <= 6 and rows <= 24):
        largest = int(math.log2(_quadrature.MOST_CELLS / rows))
        # With little noise the dual is nearly flat, and its minimum needs a finer integral.
        for log_points in _LOG_POINTS[problem.noise_width < 0.5 :]:
            solution = _quadrature.solve(problem, options.n_rules, rng, min(log_points, largest))
            if solution.diagnostics.settled and solution.diagnostics.effective_sample_size >= _TRUSTED_SAMPLE:
                return solution
        if forced or solution.diagnostics.converged:
            return solution
    return _mcmc.solve(problem, options.n_rules, rng)


def _margins(rules: Floats, features: Floats) -> Floats:
    """A rules × rows array of the sigmoid's argument."""
    return np.asarray(rules[:, -2:-1] * (rules[:, :-2] @ features.T - rules[:, -1:]))


def _log_odds(share: Floats, rules: int) -> Floats:
    return np.asarray(logit((share * rules + 0.5) / (rules + 1)))


def _temperature(problem: Problem, rules: Floats, multipliers: Floats, rng: np.random.Generator) -> float:
    """The T for which sigm(T · logit share) best predicts each row from the density without that row.

    Leaving row i out is approximated by undoing its factor exp(−θ_i·s_i) with importance weights.
    """
    rows = rng.permutation(len(multipliers))[:_ROWS_AT_ONCE]
    margins = _margins(rules, problem.features[rows]).astype(np.float32)
    logs = (multipliers[rows] / 2).astype(np.float32) * np.tanh(margins / 2)
    weights = np.exp(logs - logs.max(axis=0))
    shares = ((weights * (margins >= 0)).sum(axis=0) / weights.sum(axis=0)).astype(float).clip(0, 1)
    agreement = _log_odds(shares, len(rules)) * np.where(problem.targets[rows] >= 0.5, 1, -1)

    def loss(log_temperature: float) -> float:
        # The prior keeps T finite when every row is predicted correctly.
        fit = problem.row_weights[rows] @ log_expit(math.exp(log_temperature) * agreement)
        return float(log_temperature**2 / 2 - fit)

    return math.exp(minimize_scalar(loss, bounds=(-4, 3), method="bounded").x)
