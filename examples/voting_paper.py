"""Reproduces the voting paper: simulation against the closed form, and Theorem 4.1 against Monte Carlo.

Usage: python examples/voting_paper.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import votesack

A, B = 17, 5


def compare_tables(n: int = 15) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for classes in (3, 4, 5):
        exact = votesack.pnk(n, {"kind": "closed-form", "classes": classes})
        simulated = votesack.pnk(n, {"kind": "simulated", "classes": classes})
        (line,) = axes.plot(exact, label=f"{classes} classes, closed form")
        axes.plot(simulated, "o", color=line.get_color(), fillstyle="none", label="simulated")
        print(f"{classes} classes: the two differ by at most {abs(exact - simulated).max():.4f}")
    axes.set(xlabel="right members k", ylabel=f"p({n}, k)", title="Plurality with ties split")
    axes.legend()
    return figure


def sampled_accuracies(n: int, draws: int = 4000) -> np.ndarray:
    """The exact accuracy q of each of many random ensembles."""
    counts = np.ones((draws, 1))
    for accuracy in np.random.default_rng(n).beta(A, B, (n, draws, 1)):
        counts = np.pad(counts * (1 - accuracy), ((0, 0), (0, 1))) + np.pad(
            counts * accuracy, ((0, 0), (1, 0))
        )
    return counts @ votesack.pnk(n, "cdf")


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


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
    folder.mkdir(parents=True, exist_ok=True)
    compare_tables().savefig(folder / "tables.png")
    compare_theorem().savefig(folder / "theorem.png")
    print(f"Plots are in {folder}")
