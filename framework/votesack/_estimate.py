"""Accuracy on new examples, from cross-validating the whole selection."""

import math
from collections.abc import Callable

import numpy as np

from votesack._clock import TIME_LIMIT, Clock
from votesack._objective import bound
from votesack._pool import Pool
from votesack._result import Estimate, Interval
from votesack._search import Progress
from votesack._serving.building import scored_ensemble
from votesack._settings import Settings
from votesack._solve import Solver
from votesack._types import Floats, Members

FEWEST_EXAMPLES = 2
# More held-out examples than this would narrow the interval by less than a further fold is worth.
_ENOUGH_EXAMPLES = 20_000
_Z = 1.959964


class CrossValidation:
    """The folds of one pool. Their solvers last, so several budgets share their work."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._objective = pool, settings.objective
        order = np.random.default_rng(settings.seed).permutation(pool.examples)
        self._parts = np.array_split(order, min(settings.folds, pool.examples))
        self.folds = min(len(self._parts), math.ceil(_ENOUGH_EXAMPLES / len(self._parts[0])))
        self._solvers: dict[int, Solver] = {}

    def estimate(
        self, settings: Settings, clock: Clock, deadline: float, progress: Callable[[Progress], None] | None
    ) -> Estimate | None:
        """None if interrupted. Once time is up, it makes do with the folds that it has."""
        ours, singles, hurried = [], [], False
        for fold in range(self.folds):
            if fold and clock.seconds >= deadline:
                hurried = True
                break
            solver = self._solver(fold)
            share = (deadline - clock.seconds) / (self.folds - fold)
            solution = solver.solve(settings, clock, clock.seconds + share, progress)
            if clock.interrupted:
                return None
            hurried |= solution.stop.reason == TIME_LIMIT
            held_out = self._pool.take(self._parts[fold])
            ours.append(self._credit(solver, solution.best.members, held_out, alone=False))
            singles.append(self._credit(solver, solution.best_single.members, held_out, alone=True))

        right, single_right = np.concatenate(ours), np.concatenate(singles)
        # Folds share most of their training rows, so they vary more than independent ones would. This is
        # Nadeau and Bengio's correction for that.
        effective = len(right) / (1 + len(ours) / (len(self._parts) - 1))
        gain = right - single_right
        margin = _Z * math.sqrt((gain.var() + 1 / len(gain)) / effective)
        return Estimate(
            **_wilson(right, effective).model_dump(),
            best_single=_wilson(single_right, effective),
            gain=float(gain.mean()),
            gain_margin=margin,
            within_noise=bool(abs(gain.mean()) <= margin),
            folds=len(ours),
            examples=len(right),
            hurried=hurried,
        )

    def _solver(self, fold: int) -> Solver:
        if fold not in self._solvers:
            rows = np.sort(np.concatenate(self._parts[:fold] + self._parts[fold + 1 :]))
            self._solvers[fold] = Solver(bound(self._objective, self._pool.take(rows)))
        return self._solvers[fold]

    def _credit(self, solver: Solver, members: Members, held_out: Pool, *, alone: bool) -> Floats:
        if held_out.votes is None:
            # Only the objective knows when a point is right.
            rows = np.arange(held_out.examples)[:, np.newaxis]
            return np.array([bound(self._objective, held_out.take(row)).accuracy(members) for row in rows])
        if alone:
            return np.asarray(held_out.votes.codes[members[0]] == held_out.votes.truth, dtype=float)
        return scored_ensemble(solver.scorer, members).right_on(held_out).astype(float)


def _wilson(right: Floats, effective: float) -> Interval:
    share, pull = float(right.mean()), _Z**2 / effective
    centre = (share + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Interval(
        accuracy=share, low=min(share, max(0, centre - radius)), high=max(share, min(1, centre + radius))
    )
