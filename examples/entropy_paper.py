"""Runs the entropy paper's three experiments, and draws its eight figures.

Usage: python examples/entropy_paper.py [FOLDER] [--seeds N] [--quick]
"""

import argparse
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

from votesack.plugin import Floats
from votesack_plugins.classifiers import EntropySoftClassifier, InfeasibleError

TABLE_1 = np.array([[0.11, 0.75, 0.08, 0.21], [0.91, 0.65, 0.11, 0.81], [0.57, 0.17, 0.31, 0.91]])
TARGETS = [0.18, 0.81, 0.43]
DELTAS = np.linspace(0.01, 0.99, 99)
TRUE_WEIGHTS, SLOPE, THRESHOLD = np.array([0.1, 0.2, 0.3, 0.4]), 3, 0.5
LEARN, TEST = slice(10), slice(10, None)


def paper_model(**options: Any) -> EntropySoftClassifier:
    return EntropySoftClassifier(standardize=False, probability="share", random_state=0, **options)


def figure_1() -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    inputs = np.linspace(-5, 5, 400)
    for slope, threshold in ((1, 0), (SLOPE, THRESHOLD)):
        label = f"slope α = {slope}, threshold Δ = {threshold}"
        (line,) = axes.plot(inputs, expit(slope * (inputs - threshold)), label=label)
        axes.plot(threshold, 0.5, "o", color=line.get_color())
    axes.axhline(0.5, color="grey", linestyle=":", label="first class from here up")
    axes.set(xlabel="x", ylabel="sigm(x)", title="Fig. 1: the sigmoids of sections 3 and 4")
    axes.legend()
    return figure


def density_section(model: EntropySoftClassifier, through: Floats, title: str) -> Figure:
    """The density over the first two weights, with the other parameters as in the rule `through`."""
    low, high = model.get_params()["bounds"]
    first, second = np.meshgrid(*[np.linspace(low, high, 200)] * 2)
    rules = np.tile(through, (first.size, 1))
    rules[:, 0], rules[:, 1] = first.ravel(), second.ravel()
    figure = Figure(figsize=(6.5, 4.5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.contourf(first, second, model.density(rules).reshape(first.shape), 20), label="P(a)")
    held = "".join(f", a{digit} = {value:.2g}" for digit, value in zip("₃₄", through[2:-2], strict=False))
    axes.set(xlabel="a₁", ylabel="a₂", title=title + held)
    return figure


def class_probabilities(model: EntropySoftClassifier, objects: Floats, title: str) -> Figure:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    chances = model.predict_proba(objects)
    axes.plot(chances[np.argsort(chances[:, 1]), ::-1], label=["first class", "second class"])
    axes.set(xlabel="test objects, sorted", ylabel="probability", title=title)
    axes.legend(loc="center right")
    return figure


def section_3(features: Floats, noise: float, name: str, number: int) -> dict[int, Figure]:
    """The figure of that number, which is the density, and the next one."""
    model = paper_model(bounds=(-10, 10), threshold=0, noise=noise).fit_soft(features, TARGETS)
    print(f"Section {name}: multipliers {model.multipliers_.round(3)}, entropy {model.entropy_:.3f}")
    width = features.shape[1]
    objects = np.random.default_rng(0).random((500, width))
    return {
        number: density_section(model, np.r_[np.zeros(width), 1, 0], f"Fig. {number}: section {name}"),
        number + 1: class_probabilities(model, objects, f"Fig. {number + 1}: section {name}"),
    }


def output(objects: Floats, weights: Floats) -> Floats:
    return np.asarray(expit(SLOPE * (objects @ weights - THRESHOLD)))


@lru_cache(maxsize=1)
def section_4_fit(seed: int) -> tuple[EntropySoftClassifier, Floats, Floats]:
    """The trained model, and the objects and targets of eqs 14 to 16."""
    rng = np.random.default_rng(seed)
    objects = rng.random((510, 4))
    targets = output(objects, TRUE_WEIGHTS) + rng.uniform(-0.1, 0.1, 510)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = paper_model(bounds=(-1, 1), slope=SLOPE, threshold=THRESHOLD, noise=0.1)
        return model.fit_soft(objects[LEARN], targets[LEARN]), objects, targets


def figures_6_and_7() -> dict[int, Figure]:
    model, objects, _ = section_4_fit(0)
    print(
        f"Section 4, first data set: multipliers {model.multipliers_.round(1)}, entropy {model.entropy_:.3f}"
    )
    return {
        6: density_section(model, np.r_[TRUE_WEIGHTS, SLOPE, THRESHOLD], "Fig. 6: section 4"),
        7: class_probabilities(model, objects[TEST], "Fig. 7: section 4"),
    }


def section_4_trial(seed: int) -> tuple[Floats, list[float], bool]:
    """Accuracy at each δ, that of least squares on real and hard targets, and whether it converged."""
    model, objects, targets = section_4_fit(seed)
    first_class = targets[TEST] >= 0.5
    shares = model.predict_proba(objects[TEST])[:, 1]
    baselines = []
    for wanted in (targets[LEARN], targets[LEARN] >= 0.5):
        fitted = least_squares(lambda guess, aims=wanted: output(objects[LEARN], guess) - aims, np.zeros(4))
        baselines.append(np.mean((output(objects[TEST], fitted.x) >= 0.5) == first_class))
    return (
        ((shares >= DELTAS[:, np.newaxis]) == first_class).mean(axis=1),
        baselines,
        model.diagnostics_.converged,
    )


def figure_8(seeds: int) -> Figure:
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
    axes.set(xlabel="threshold δ", ylabel="accuracy", title=f"Fig. 8: section 4, over {seeds} data sets")
    axes.legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out"))
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--quick", action="store_true", help="one seed and rough plots, to see that it runs")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    figures = {1: figure_1()} | section_3(TABLE_1, 0, "3.1", 2)
    try:
        section_3(TABLE_1[:, :2], 0, "3.2", 4)
    except InfeasibleError as error:
        print(f"Section 3.2 as printed: {error}")
    figures |= section_3(TABLE_1[:, :2], 0.2, "3.2 with noise 0.2", 4) | figures_6_and_7()
    figures[8] = figure_8(1 if arguments.quick else arguments.seeds)
    for number, drawn in figures.items():
        if arguments.quick:
            drawn.set_layout_engine(None)
        drawn.savefig(arguments.folder / f"figure-{number}.png", dpi=40 if arguments.quick else 100)
    print(f"Plots are in {arguments.folder}")
