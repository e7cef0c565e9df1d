"""Runs what the voting paper describes: the knapsack and its search, the p(n,k) tables, and Theorem 4.1.

Usage: python examples/voting_paper.py [FOLDER] [--quick]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import votesack
from votesack import plugin

A, B = 17, 5
POOL_SIZE = 30
VOTES: dict[str, dict[str, Any]] = {
    "binary": {"kind": "binary"},
    "4 classes": {"kind": "multiclass", "classes": 4},
    "spatial": {"kind": "spatial", "diameter": 0.2},
}
OPTIMUM = "proved optimum"
SEARCHES: dict[str, dict[str, Any]] = {
    OPTIMUM: {"kind": "branch-and-bound"},
    "stochastic": {"kind": "stochastic"},
    "stochastic, no stopping rule": {"kind": "stochastic", "significance": 0},
}


def compare_tables(effort: dict[str, int], n: int = 15) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for classes in (3, 4, 5):
        exact = votesack.pnk(n, {"kind": "closed-form", "classes": classes})
        simulated = votesack.pnk(n, {"kind": "simulated", "classes": classes, **effort})
        (line,) = axes.plot(exact, label=f"{classes} classes, closed form")
        axes.plot(simulated, "o", color=line.get_color(), fillstyle="none", label="simulated")
        print(f"{classes} classes: the two differ by at most {abs(exact - simulated).max():.4f}")
    axes.set(xlabel="right members k", ylabel=f"p({n}, k)", title="Plurality with ties split")
    axes.legend()
    return figure


def sampled_accuracies(n: int, provider: str = "cdf", draws: int = 4000) -> plugin.Floats:
    """The exact accuracy q of each of many random ensembles."""
    counts = np.ones((draws, 1))
    for accuracy in np.random.default_rng(n).beta(A, B, (n, draws, 1)):
        counts = np.pad(counts * (1 - accuracy), ((0, 0), (0, 1))) + np.pad(
            counts * accuracy, ((0, 0), (1, 0))
        )
    return counts @ votesack.pnk(n, provider)


def compare_theorem(sizes: tuple[int, ...] = (1, 3, 5, 9, 17, 33, 65, 101)) -> Figure:
    theories = [votesack.theory(n, "cdf", a=A, b=B) for n in sizes]
    samples = [sampled_accuracies(n) for n in sizes]
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Theorem 4.1 for Beta({A}, {B}) accuracies and the arcsine law")
    means, variances = figure.subplots(1, 2)
    means.plot(sizes, [theory.mean for theory in theories], label="eq. 5")
    means.plot(sizes, [sample.mean() for sample in samples], "o", label="Monte Carlo")
    means.axhline(theories[0].limit, color="grey", linestyle="--", label="limit F(μ)")
    means.set(xscale="log", xlabel="members n", ylabel="mean of q")
    variances.plot(sizes, [theory.variance for theory in theories], label="exact")
    variances.plot(sizes, [sample.var() for sample in samples], "o", label="Monte Carlo")
    variances.axhline(theories[0].variance_bound, color="grey", linestyle="--", label="the bound of eq. 7")
    variances.set(xscale="log", yscale="log", xlabel="members n", ylabel="variance of q")
    means.legend()
    variances.legend()
    for exact, drawn in zip(theories, samples, strict=True):
        print(
            f"n = {exact.n:3}: mean {exact.mean:.4f} (sampled {drawn.mean():.4f}), "
            f"variance {exact.variance:.2e} (sampled {drawn.var():.2e})"
        )
    return figure


def random_pool(seed: int) -> votesack.Pool:
    """Accuracies from Beta(A, B), and running times that grow with them, give or take."""
    rng = np.random.default_rng(seed)
    accuracy = rng.beta(A, B, POOL_SIZE)
    cost = rng.uniform(0.5, 1.5, POOL_SIZE) / (1 - accuracy)
    names = [f"detector-{number}" for number in range(POOL_SIZE)]
    return votesack.read_pool({"name": names, "accuracy": accuracy, "cost": cost * POOL_SIZE / cost.sum()})


def solve_knapsack(
    objective: dict[str, Any], pools: list[votesack.Pool], budget: float, patience: int
) -> dict[str, list[votesack.Result]]:
    """Each search's result on each pool."""
    searches = {
        name: selector if name == OPTIMUM else {**selector, "patience": patience}
        for name, selector in SEARCHES.items()
    }
    results = {
        search: [
            votesack.select(pool, budget, objective=objective, selector=selector, seed=seed, time_limit=600)
            for seed, pool in enumerate(pools)
        ]
        for search, selector in searches.items()
    }
    if any(result.status != "optimal" for result in results[OPTIMUM]):
        raise SystemExit("An optimum was not proved in time.")
    return results


def compare_searches(pool_count: int, budgets: tuple[float, ...], patience: int) -> Figure:
    """Eqs 3 and 4: the stochastic search, with and without its stopping rule, beside the optimum."""
    pools = [random_pool(seed) for seed in range(pool_count)]
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    figure.suptitle(f"The knapsack: means over {pool_count} pools of {POOL_SIZE} members, of mean cost 1")
    panels = figure.subplots(2, len(VOTES), sharex=True, sharey="row")
    print("| vote | search | optimal | error ÷ least | evaluations | ended by the rule |")
    for (vote, objective), (errors, efforts) in zip(VOTES.items(), panels.T, strict=True):
        solved = [solve_knapsack(objective, pools, budget, patience) for budget in budgets]
        least = np.array([[result.error for result in results[OPTIMUM]] for results in solved])
        for search, style in zip(SEARCHES, ("k-", "o--", "x:"), strict=True):
            runs = [[(run.error, run.evaluations) for run in results[search]] for results in solved]
            error, evaluations = np.moveaxis(np.array(runs), -1, 0)
            ruled = np.mean(
                [run.stop_reason == "statistical" for results in solved for run in results[search]]
            )
            errors.plot(budgets, error.mean(axis=1), style, label=search)
            efforts.plot(budgets, evaluations.mean(axis=1), style)
            print(
                f"| {vote} | {search} | {np.mean(error <= least * (1 + 1e-9)):.0%} "
                f"| {np.mean(error / least):.3f} | {evaluations.mean():,.0f} | {ruled:.0%} |"
            )
        errors.set(title=vote, yscale="log")
        efforts.set(xlabel="budget T", yscale="log")
    panels[0, 0].set(ylabel="error 1 − q")
    panels[1, 0].set(ylabel="ensembles scored or bounded")
    panels[0, 0].legend()
    return figure


def show_stopping_rule(sizes: tuple[int, ...] = (3, 5, 9)) -> Figure:
    """The chance of a better ensemble, which ends the search, against random ensembles."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    chances = np.geomspace(0.002, 0.9, 15)
    significance = plugin.Selector.of("stochastic").model_dump()["significance"]
    for n in sizes:
        theory = votesack.theory(n, "majority", a=A, b=B)
        sampled = 1 - sampled_accuracies(n, "majority", draws=50_000)
        errors = np.quantile(sampled, chances)
        (line,) = axes.plot(
            errors, [theory.chance_of_error_below(error) for error in errors], label=f"n = {n}"
        )
        axes.plot(errors, chances, "o", color=line.get_color(), fillstyle="none")
        predicted = theory.chance_of_error_below(float(np.quantile(sampled, significance)))
        print(f"n = {n}: where {significance:.0%} of ensembles are better, the rule expects {predicted:.1%}")
    axes.axhline(significance, color="grey", linestyle="--", label="the search stops below")
    axes.set(xscale="log", yscale="log", xlabel="least error so far", ylabel="chance of a better ensemble")
    axes.set(title="The stopping rule (lines) and Monte Carlo (circles)")
    axes.legend()
    return figure


def compare_spatial(effort: dict[str, int], n: int = 9) -> Figure:
    """Eq. 2's p(n,k) for votes in the unit square, and the two entries that geometry gives exactly."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("Spatial voting in the unit square")
    tables, checks = figure.subplots(1, 2)
    diameters = np.array([0.05, 0.2, 0.4, 0.6, 0.8])
    providers = [{"kind": "spatial", "diameter": diameter, **effort} for diameter in diameters.tolist()]
    for provider in providers:
        tables.plot(votesack.pnk(n, provider), ".-", label=f"diameter {provider['diameter']}")
    tables.plot(votesack.pnk(n, "majority"), "k:", label="majority")
    tables.set(xlabel="right members k", ylabel=f"p({n}, k)")
    # The chance that two uniform points are at most a diameter apart.
    close = np.pi * diameters**2 - 8 * diameters**3 / 3 + diameters**4 / 2
    for (size, right), exact in {(3, 1): (1 - close) / 3, (4, 2): 1 - close / 2}.items():
        simulated = [votesack.pnk(size, provider)[right] for provider in providers]
        (line,) = checks.plot(diameters, exact, label=f"p({size}, {right}), exact")
        checks.plot(diameters, simulated, "o", color=line.get_color(), fillstyle="none", label="simulated")
        print(f"Spatial p({size}, {right}): simulation is within {abs(exact - simulated).max():.4f} of exact")
    checks.set(xlabel="diameter", ylabel="chance of a right decision")
    tables.legend()
    checks.legend()
    return figure


def compare_laws(budget: float, sizes: tuple[int, ...] = (1, 2, 3, 5, 9, 17, 33, 65)) -> Figure:
    """Eq. 8 and its generalisation: each F, the mean accuracy that it gives, and its best ensemble."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Arcsine laws Beta(1 − α, α), for Beta({A}, {B}) accuracies")
    laws, means = figure.subplots(1, 2)
    shares, pool = np.linspace(0, 1, 201), random_pool(0)
    for alpha in (0.25, 0.5, 0.75, 0.9):
        provider = {"kind": "cdf", "law": "generalized-arcsine", "alpha": alpha}
        label = f"α = {alpha}" + (" (eq. 8)" if alpha == 0.5 else "")
        theories = [votesack.theory(n, provider, a=A, b=B) for n in sizes]
        (line,) = laws.plot(shares, votesack.pnk(len(shares) - 1, provider), label=label)
        means.plot(sizes, [theory.mean for theory in theories], ".-")
        means.axhline(theories[0].limit, color=line.get_color(), linestyle="--", linewidth=0.8)
        best = votesack.select(pool, budget, objective={"kind": "multiclass", "provider": provider})
        print(
            f"{label}: F(μ) = {theories[0].limit:.4f}; at budget {budget:g}, the {best.status} "
            f"ensemble has size {len(best.members)} and accuracy {best.accuracy:.4f}"
        )
    laws.plot([0, 1], [0, 1], "k:", label="F(y) = y")
    laws.set(xlabel="share of right members y", ylabel="F(y)")
    laws.legend()
    means.set(xscale="log", xlabel="members n", ylabel="mean of q, and its limit F(μ)")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out"))
    parser.add_argument("--quick", action="store_true", help="one knapsack and rough plots, as a check")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    pool_count, budgets = (1, (1.0,)) if arguments.quick else (5, (2.0, 4.0, 6.0, 8.0))
    patience, effort = (10, {"trials": 1000}) if arguments.quick else (500, {})
    figures = {
        "knapsack": compare_searches(pool_count, budgets, patience),
        "stopping": show_stopping_rule(),
        "spatial": compare_spatial(effort),
        "arcsine": compare_laws(budgets[-1]),
        "tables": compare_tables(effort),
        "theorem": compare_theorem(),
    }
    for name, drawn in figures.items():
        if arguments.quick:
            drawn.set_layout_engine(None)
        drawn.savefig(arguments.folder / f"{name}.png", dpi=40 if arguments.quick else 100)
    print(f"Plots are in {arguments.folder}")
