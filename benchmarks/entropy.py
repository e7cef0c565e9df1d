"""The entropy classifier beside logistic regression, and its speed."""

import resource
import time
import warnings
from collections.abc import Iterator

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from votesack_plugins.classifiers import EntropySoftClassifier

MODELS = {
    "entropy-soft": lambda: EntropySoftClassifier(random_state=0),
    "logistic": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
    "logistic, CV": lambda: make_pipeline(
        StandardScaler(), LogisticRegressionCV(cv=2, scoring="neg_log_loss")
    ),
    "logistic, C = 0.1": lambda: make_pipeline(StandardScaler(), LogisticRegression(C=0.1)),
}


def tables() -> Iterator[tuple[str, np.ndarray, np.ndarray, tuple[int, ...]]]:
    yield "breast cancer", *datasets.load_breast_cancer(return_X_y=True), (10, 30, 100, 400)
    X, y = datasets.load_wine(return_X_y=True)
    yield "wine", X, y == 1, (10, 30, 100)
    X, y = datasets.load_digits(return_X_y=True)
    yield "digits", X[np.isin(y, (3, 8))], y[np.isin(y, (3, 8))] == 8, (10, 30, 100, 250)


def scores(X: np.ndarray, y: np.ndarray, rows: int, flipped: float, seed: int) -> list[float]:
    X_train, X_test, y_train, y_test = train_test_split(
        X, y > 0, train_size=rows, stratify=y, random_state=seed
    )
    y_train[np.random.default_rng(seed).permutation(rows)[: round(flipped * rows)]] ^= True
    return [
        100 * np.mean(build().fit(X_train, y_train).predict(X_test) == y_test) for build in MODELS.values()
    ]


def accuracy(seeds: int, most_rows: int) -> None:
    for flipped in (0, 0.15):
        print(f"\n| {flipped:.0%} flipped | {' | '.join(MODELS)} |")
        cells = []
        for name, X, y, sizes in tables():
            for rows in (size for size in sizes if size <= most_rows):
                cells.append(np.mean([scores(X, y, rows, flipped, seed) for seed in range(seeds)], axis=0))
                print(f"| {name}, {rows} rows | {' | '.join(f'{cell:.1f}' for cell in cells[-1])} |")
        print(f"| mean | {' | '.join(f'{cell:.2f}' for cell in np.mean(cells, axis=0))} |")


def speed(largest: int) -> None:
    cancer = datasets.load_breast_cancer(return_X_y=True)
    problems = [train_test_split(*cancer, train_size=rows, random_state=0)[::2] for rows in (100, 400)]
    for X, y in [*problems, datasets.make_classification(largest, 100, n_informative=20, random_state=0)]:
        started = time.perf_counter()
        diagnostics = EntropySoftClassifier(random_state=0).fit(X, y).diagnostics_
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{X.shape}: {time.perf_counter() - started:.2f} s, {peak:.2f} GB, R-hat {diagnostics.r_hat:.3f}"
        )


def main(*, quick: bool) -> None:
    speed(200 if quick else 10_000)
    with warnings.catch_warnings(action="ignore"):
        accuracy(*(1, 10) if quick else (10, 400))
