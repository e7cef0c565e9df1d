"""Learned cascades beside the exact best policy, on tiny pools whose law is known."""

from functools import cache
from itertools import product

import numpy as np

import votesack

ROWS = 100_000


class Law:
    """Three or four members give two or three labels. They err independently, given a hidden difficulty."""

    def __init__(self, rng: np.random.Generator) -> None:
        members, self.labels = int(rng.integers(3, 5)), int(rng.integers(2, 4))
        self.names = list("abcd"[:members])
        self.costs = np.sort(rng.lognormal(0, 1, members)).round(2) + 0.05
        skills = np.sort(rng.uniform(0.6, 2.8, members))
        # Members × difficulties × truths × answers. Each member has labels that it is better at.
        scores = rng.normal(0, 0.5, (members, 1, self.labels, self.labels))
        scores = scores + np.multiply.outer(np.outer(skills, [1.3, 0.5]), np.eye(self.labels))
        confusions = np.exp(scores) / np.exp(scores).sum(axis=-1, keepdims=True)
        joint = np.outer([0.7, 0.3], rng.dirichlet([8] * self.labels))
        for own in confusions:
            joint = np.einsum("dt...,dta->dt...a", joint, own)
        self.joint = joint.sum(axis=0)
        """The chance of each truth × each member's answer."""
        self.cells = np.array(list(product(range(self.labels), repeat=members + 1)))
        self.front = cache(self._front)

    def table(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(["truth", *self.names], cells.T, strict=True))

    def sample(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        return self.table(rng.choice(self.cells, rows, p=self.joint.ravel()))

    def accuracy_of(self, ensemble: votesack.Ensemble) -> float:
        decisions = np.array(ensemble.predict(self.table(self.cells)))
        return float(self.joint.ravel() @ (decisions == self.cells[:, 0].astype(str)))

    def best_accuracy(self, budget: float) -> float:
        """Of all the policies that give the same answers the same decision."""
        costs, accuracies = self.front((None,) * len(self.names)).T
        return float(accuracies[costs <= budget].max())

    def _front(self, answers: tuple[int | None, ...]) -> np.ndarray:
        """Pairs of further cost and accuracy, times the chance of these answers, that no policy beats."""
        chances = self.joint[(slice(None), *(slice(None) if own is None else own for own in answers))]
        by_truth = chances.reshape(self.labels, -1).sum(axis=1)
        options = [np.array([[0, by_truth.max()]])] if any(own is not None for own in answers) else []
        for member in (member for member, own in enumerate(answers) if own is None):
            combined = np.array([[self.costs[member] * by_truth.sum(), 0]])
            for answer in range(self.labels):
                further = self.front((*answers[:member], answer, *answers[member + 1 :]))
                combined = _unbeaten((combined[:, np.newaxis] + further).reshape(-1, 2))
            options.append(combined)
        return _unbeaten(np.vstack(options))


def _unbeaten(pairs: np.ndarray) -> np.ndarray:
    pairs = pairs[np.lexsort((-pairs[:, 1], pairs[:, 0]))]
    return pairs[pairs[:, 1] > np.append(-1, np.maximum.accumulate(pairs[:-1, 1])) + 1e-12]


def gaps(seed: int, rows: int = ROWS) -> tuple[float, float]:
    """How far the cascade is behind the best policy for a random budget, and for 98% of it.

    No sample can tell whether a policy that costs nearly the whole budget fits.
    """
    rng = np.random.default_rng(seed)
    law = Law(rng)
    budget = float(np.exp(rng.uniform(np.log(1.2 * law.costs[0]), np.log(law.costs.sum()))))
    members = {"name": law.names, "cost": law.costs}
    result = votesack.select(members, votes=law.sample(rng, rows), mean_budget=budget, estimate=False)
    accuracy = law.accuracy_of(result.ensemble)
    return law.best_accuracy(budget) - accuracy, law.best_accuracy(0.98 * budget) - accuracy
