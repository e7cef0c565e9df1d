"""Runs the entropy paper's three experiments, and draws its kinds of figure.

Usage: python examples/entropy_paper.py [FOLDER] [--seeds N]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from votesack_plugins.classifiers import EntropySoftClassifier, InfeasibleError

TABLE_1 = np.array([[0.11, 0.75, 0.08, 0.21], [0.91, 0.65, 0.11, 0.81], [0.57, 0.17, 0.31, 0.91]])
TARGETS = [0.18, 0.81, 0.43]
DELTAS = np.linspace(0.01, 0.99, 99)


def paper_model(**options: object) -> EntropySoftClassifier:
    return EntropySoftClassifier(standardize=False, probability="share", random_state=0, **options)


def section_3(features: np.ndarray, noise: float, title: str) -> Figure:
    model = paper_model(bounds=(-10, 10), threshold=0, noise=noise).fit_soft(features, TARGETS)
    print(f"{title}: multipliers {model.multipliers_.round(3)}, entropy {model.entropy_:.3f}")
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    section, shares = figure.subplots(1, 2)
    first, second = np.meshgrid(*[np.linspace(-10, 10, 200)] * 2)
    outputs = expit(np.stack([first, second], axis=-1) @ features[:, :2].T)
    # ln P = −θ·s − ln Z, and the entropy is ln Z + θ·E[s].
    log_z = model.entropy_ - model.multipliers_ @ (TARGETS - model.noise_densities_.mean)
    figure.colorbar(section.contourf(first, second, np.exp(-outputs @ model.multipliers_ - log_z), 20))
    section.set(xlabel="a₁", ylabel="a₂", title="density, with any further weights at 0")
    chances = model.predict_proba(np.random.default_rng(0).random((500, features.shape[1])))
    shares.plot(chances[np.argsort(chances[:, 1]), ::-1], label=["first class", "second class"])
    shares.set(xlabel="test objects, sorted", ylabel="probability", title="class probabilities")
    shares.legend()
    return figure


def section_4_trial(seed: int) -> tuple[np.ndarray, list[float], bool]:
    """Accuracy at each δ, that of least squares on real and hard targets, and whether it converged."""
    rng = np.random.default_rng(seed)
    objects = rng.random((510, 4))

    def output(weights: np.ndarray, rows: slice) -> np.ndarray:
        return expit(3 * (objects[rows] @ weights - 0.5))

    targets = output(np.array([0.1, 0.2, 0.3, 0.4]), slice(None)) + rng.uniform(-0.1, 0.1, 510)
    learn, test = slice(10), slice(10, None)
    first_class = targets[test] >= 0.5
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = paper_model(bounds=(-1, 1), slope=3, threshold=0.5, noise=0.1)
        model.fit_soft(objects[learn], targets[learn])
    shares = model.predict_proba(objects[test])[:, 1]
    baselines = []
    for wanted in (targets[learn], targets[learn] >= 0.5):
        weights = least_squares(lambda guess, wanted=wanted: output(guess, learn) - wanted, np.zeros(4)).x
        baselines.append(np.mean((output(weights, test) >= 0.5) == first_class))
    return (
        ((shares >= DELTAS[:, np.newaxis]) == first_class).mean(axis=1),
        baselines,
        model.diagnostics_.converged,
    )


def section_4(seeds: int) -> Figure:
    curves, baselines, converged = map(np.array, zip(*map(section_4_trial, range(seeds)), strict=True))
    real, hard = baselines.mean(axis=0)
    print(
        f"Section 4, {seeds} seeds ({converged.sum()} converged): {curves[:, 49].mean():.1%} at δ = 0.5; "
        f"least squares {real:.1%} on real targets and {hard:.1%} on hard labels"
    )
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(DELTAS, curves.mean(axis=0), label="entropy soft, mean and middle half")
    axes.fill_between(DELTAS, *np.quantile(curves, [0.25, 0.75], axis=0), alpha=0.2)
    axes.axhline(real, color="black", linestyle="--", label="least squares, real targets")
    axes.axhline(hard, color="grey", linestyle=":", label="least squares, hard labels")
    axes.set(xlabel="threshold δ", ylabel="accuracy", title=f"Section 4, over {seeds} generated data sets")
    axes.legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out"))
    parser.add_argument("--seeds", type=int, default=100)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    section_3(TABLE_1, 0, "Section 3.1").savefig(arguments.folder / "section-3-1.png")
    try:
        section_3(TABLE_1[:, :2], 0, "Section 3.2")
    except InfeasibleError as error:
        print(f"Section 3.2 as printed: {error}")
    section_3(TABLE_1[:, :2], 0.2, "Section 3.2 with noise 0.2").savefig(arguments.folder / "section-3-2.png")
    section_4(arguments.seeds).savefig(arguments.folder / "section-4.png")
    print(f"Plots are in {arguments.folder}")
