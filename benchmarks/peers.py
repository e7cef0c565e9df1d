"""Other tools on the same work, each set up as well as we know how. They come from the extra `bench`."""

import math
import time

import numba
import numpy as np
import optuna
from autogluon.core.metrics import get_metric
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection
from ortools.sat.python import cp_model
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import Problem
from pymoo.core.repair import Repair
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.mutation.bitflip import BitflipMutation
from pymoo.optimize import minimize
from pymoo.termination.max_time import TimeBasedTermination
from sklearn.linear_model import LogisticRegression

import votesack


@numba.njit
def _repaired(chosen: np.ndarray, cost: np.ndarray, budget: float, order: np.ndarray) -> np.ndarray:
    """Keep the chosen members, in the given order, as far as they fit; and never nobody."""
    kept = np.zeros_like(chosen)
    for member in order:
        if chosen[member] and cost[member] <= budget:
            kept[member] = True
            budget -= cost[member]
    if not kept.any():
        kept[cost.argmin()] = True
    return kept


def genetic(scorer: votesack.plugin.Scorer, budget: float, seconds: float) -> float:
    """pymoo's genetic algorithm, with a repair operator, on our compiled scorer."""
    cost, rng = scorer.pool.cost, np.random.default_rng(0)

    class Errors(Problem):
        def _evaluate(self, population: np.ndarray, out: dict, *_: object, **__: object) -> None:
            out["F"] = [math.log(scorer.error(np.flatnonzero(chosen))) for chosen in population]

    class ToBudget(Repair):
        def _do(self, _: Problem, population: np.ndarray, **__: object) -> np.ndarray:
            return np.array(
                [
                    _repaired(genome.astype(bool), cost, budget, rng.permutation(len(cost)))
                    for genome in population
                ]
            )

    # Each starting ensemble draws on the members below a price of its own, so that all sizes are present.
    start = (rng.random((100, len(cost))) < 0.5) & (
        cost <= np.quantile(cost, np.geomspace(0.02, 1, 100))[:, np.newaxis]
    )
    _repaired(start[0], cost, budget, rng.permutation(len(cost)))
    algorithm = GA(
        100, sampling=start, crossover=UniformCrossover(), mutation=BitflipMutation(), repair=ToBudget()
    )
    problem = Errors(n_var=len(cost), n_obj=1, xl=0, xu=1, vtype=bool)
    return math.exp(minimize(problem, algorithm, TimeBasedTermination(seconds), seed=0).F[0])


def tree_parzen(scorer: votesack.plugin.Scorer, budget: float, seconds: float) -> float:
    """Optuna's default sampler with a switch for each member, repaired in order of accuracy per cost."""
    pool = scorer.pool
    order = np.argsort(pool.cost / pool.accuracy)

    def log_error(trial: optuna.Trial) -> float:
        chosen = np.array([trial.suggest_categorical(name, (False, True)) for name in pool.names])
        return math.log(scorer.error(np.flatnonzero(_repaired(chosen, pool.cost, budget, order))))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(log_error, timeout=seconds)
    return math.exp(study.best_value)


def constraint_solver(pool: votesack.Pool, budget: float, seconds: float) -> tuple[float, bool, float]:
    """CP-SAT on both cores: its accuracy, whether it is proved, and the seconds that solving took.

    Equal examples are merged. An example earns 1/(r + 1) if no wrong label leads the truth and r of them tie.
    """
    model, scale = cp_model.CpModel(), 2520
    chosen = np.array([model.new_bool_var(name) for name in pool.names])
    model.add(
        sum(round(cost * 1e6) * taken for cost, taken in zip(pool.cost, chosen, strict=True))
        <= round(budget * 1e6)
    )
    patterns, counts = np.unique(np.vstack([pool.votes.truth, pool.votes.codes]), axis=1, return_counts=True)
    credits = []
    for (truth, *answers), count in zip(patterns.T, counts, strict=True):
        right = sum(chosen[np.equal(answers, truth)])
        if isinstance(right, int):
            continue
        alive, credit, ties = model.new_bool_var(""), model.new_int_var(0, scale, ""), []
        model.add(right >= 1).only_enforce_if(alive)
        for label in set(answers) - {truth, -1}:
            ties.append(model.new_bool_var(""))
            model.add(right + ties[-1] > sum(chosen[np.equal(answers, label)])).only_enforce_if(alive)
        shares = [model.new_bool_var("") for _ in range(len(ties) + 1)]
        model.add(sum(shares) == alive)
        model.add(sum(rivals * share for rivals, share in enumerate(shares)) >= sum(ties))
        model.add(credit == sum(scale // (rivals + 1) * share for rivals, share in enumerate(shares)))
        credits.append(int(count) * credit)
    model.maximize(sum(credits))
    solver = cp_model.CpSolver()
    # Eight workers bring its full portfolio of strategies, which does better than two even on two cores.
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 8
    status = solver.solve(model)
    found = status in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    return (
        solver.objective_value / scale / pool.examples if found else math.nan,
        status == cp_model.OPTIMAL,
        solver.wall_time,
    )


def _one_hot(pool: votesack.Pool, members: np.ndarray) -> list[np.ndarray]:
    """AutoGluon takes probabilities. An abstention is uniform."""
    labels = len(pool.votes.labels)
    return list(np.vstack([np.eye(labels), np.full(labels, 1 / labels)])[pool.votes.codes[members]])


def _selection(rounds: int) -> EnsembleSelection:
    return EnsembleSelection(rounds, "multiclass", get_metric("accuracy", "multiclass"))


def autogluon_rate(pool: votesack.Pool, rounds: int = 25) -> float:
    """Ensembles scored in a second: each round tries every member."""
    predictions, started = _one_hot(pool, np.arange(len(pool))), time.perf_counter()
    _selection(rounds).fit(predictions, pool.votes.truth)
    return rounds * len(pool) / (time.perf_counter() - started)


def autogluon_heldout(seen: votesack.Pool, new: votesack.Pool, budget: float) -> float:
    """It knows no budget. While its choice is over it, the member with least weight per cost is barred."""
    allowed = np.flatnonzero(seen.cost <= budget)
    while True:
        selection = _selection(25).fit(_one_hot(seen, allowed), seen.votes.truth)
        used = np.flatnonzero(selection.weights_)
        if seen.cost[allowed[used]].sum() <= budget * (1 + 1e-9):
            return float(
                np.mean(selection.predict_proba(_one_hot(new, allowed)).argmax(axis=1) == new.votes.truth)
            )
        allowed = np.delete(allowed, used[np.argmin(selection.weights_[used] / seen.cost[allowed[used]])])


def _probabilities(pool: votesack.Pool) -> list[np.ndarray]:
    return [pool.votes.answers(member).distribution(len(pool.votes.labels)) for member in range(len(pool))]


def by_autogluon(seen: votesack.Pool, new: votesack.Pool) -> tuple[float, float]:
    """The held-out accuracy and the seconds to fit."""
    train, test = _probabilities(seen), _probabilities(new)
    started = time.perf_counter()
    selection = _selection(25).fit(train, seen.votes.truth)
    seconds = time.perf_counter() - started
    return float(np.mean(selection.predict_proba(test).argmax(axis=1) == new.votes.truth)), seconds


def by_stacking(seen: votesack.Pool, new: votesack.Pool) -> tuple[float, float]:
    """Likewise for StackingClassifier's default final estimator, on the members' recorded probabilities."""
    train, test = np.hstack(_probabilities(seen)), np.hstack(_probabilities(new))
    started = time.perf_counter()
    stacked = LogisticRegression(max_iter=1000).fit(train, seen.votes.truth)
    seconds = time.perf_counter() - started
    return stacked.score(test, new.votes.truth), seconds
