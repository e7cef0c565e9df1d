"""Ridge regression without an intercept, for many targets and folds at once.

    ( XᵀW_f X + penalty · I ) b = XᵀW_f y,       W_f = the examples' counts, and 0 in the fold f

Conjugate gradients need only products with X, so the time is linear in its entries. Penalties are tried from
the largest down, each starting from the last one's solution.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._softmax import Floats32

# The loss is flat around its least, so finer steps gain nothing.
_PENALTY_RATIO = 4.0
# In mean squares of an example's features. Below this, nothing is shrunk any more.
_LEAST_PENALTY = 0.05
# In nats: a target is given up once it is so far below its best.
_PATIENCE = 1.5
# A feature with so many examples is not rare, whatever the featurizer.
_SURELY_KEPT = 5
# Of the residual, as a part of the right-hand side. Stopping early is only a little more shrinkage.
_TOLERANCE, _MOST_STEPS = 0.02, 40


class Validated(NamedTuple):
    """By target, at its best penalty."""

    penalties: Floats
    gains: Floats
    """In nats, over predicting 0."""
    predictions: Floats32
    """Examples × targets, each from the folds that do not hold it."""


class Ridge:
    def __init__(self, features: plugin.Features, counts: Floats) -> None:
        self.width = features.shape[1]
        self._counts = counts.astype(np.float32)
        if isinstance(features, plugin.SparseFeatures):
            entries = features.values.astype(np.float32), (features.rows, features.columns)
            self._matrix = sparse.csr_array(entries, shape=features.shape)
        else:
            self._matrix = np.asarray(features, dtype=np.float32)
        self._squares: Floats32 = (self._matrix**2).T @ self._counts

    def validated(self, targets: Floats32, folds: Ints) -> Validated:
        """`targets` are examples × targets, and `folds` number the examples' folds from 0."""
        count, total = targets.shape[1], float(self._squares.sum())
        best = Validated(np.full(count, np.inf), np.zeros(count), np.zeros_like(targets))
        if not total:
            return best
        spreads = self._counts @ targets**2 / self._counts.sum()
        active = np.flatnonzero(spreads > 1e-12)
        seen = self._seen(folds, int(folds.max()) + 1)
        sides = self._right_sides(targets[:, active], seen)
        weights = np.zeros_like(sides)
        # At the sum of all the eigenvalues, each direction would be shrunk by more than half.
        penalty = total / _PENALTY_RATIO**2
        while active.size and penalty > _LEAST_PENALTY * total / self._counts.sum() / self.width**0.5:
            weights = self._solved(sides, seen, np.full(len(active), penalty, dtype=np.float32), weights)
            predictions = self._times(weights)[np.arange(len(folds)), folds]
            saved = self._counts @ (predictions * (2 * targets[:, active] - predictions))
            gains = saved / (2 * spreads[active])
            is_better = gains > best.gains[active]
            better = active[is_better]
            best.penalties[better] = penalty
            best.gains[better] = gains[is_better]
            best.predictions[:, better] = predictions[:, is_better]
            goes_on = gains > best.gains[active] - _PATIENCE
            active, sides, weights = active[goes_on], sides[..., goes_on], weights[..., goes_on]
            penalty /= _PENALTY_RATIO
        return best

    def weights(self, targets: Floats32, penalties: Floats, folds: Ints, count: int) -> Floats32:
        """Features × folds × targets, each fitted without that fold. A single fold leaves nothing out."""
        seen = self._seen(folds, count) if count > 1 else self._counts[:, np.newaxis]
        sides = self._right_sides(targets, seen)
        weights = self._solved(sides, seen, penalties.astype(np.float32), np.zeros_like(sides))
        if sparse.issparse(self._matrix) and count > 1:
            # A featurizer drops rare features. It would have dropped one that only this fold makes common.
            is_present = (self._matrix != 0).T.astype(np.float32)
            overall, without_fold = is_present.sum(axis=1), is_present @ (seen > 0)
            fewest = min(overall[overall > 0].min(), _SURELY_KEPT)
            weights *= (without_fold >= fewest)[:, :, np.newaxis]
        return weights

    def _seen(self, folds: Ints, count: int) -> Floats32:
        """Examples × folds."""
        return np.asarray(self._counts[:, np.newaxis] * (folds[:, np.newaxis] != np.arange(count)))

    def _right_sides(self, targets: Floats32, seen: Floats32) -> Floats32:
        return self._back(seen[:, :, np.newaxis] * targets[:, np.newaxis])

    def _times(self, weights: Floats32) -> Floats32:
        """From features × folds × targets to examples × folds × targets."""
        return _product(self._matrix, weights)

    def _back(self, figures: Floats32) -> Floats32:
        return _product(self._matrix.T, figures)

    def _solved(self, sides: Floats32, seen: Floats32, penalties: Floats32, start: Floats32) -> Floats32:
        """Preconditioned by the diagonal, which solves a one-hot design in a step."""

        def applied(weights: Floats32) -> Floats32:
            fitted = self._times(weights)
            fitted *= seen[:, :, np.newaxis]
            return np.asarray(self._back(fitted) + penalties * weights)

        scaling = 1 / (self._squares[:, np.newaxis, np.newaxis] + penalties)
        weights = start.copy()
        residuals = sides - applied(start) if start.any() else sides.copy()
        direction = residuals * scaling
        size, enough = _dot(residuals, direction), _TOLERANCE**2 * _dot(sides, sides * scaling)
        for _ in range(_MOST_STEPS):
            if (size <= enough).all():
                break
            image = applied(direction)
            step = size / (_dot(direction, image) + 1e-30)
            weights += step * direction
            residuals -= step * image
            scaled = residuals * scaling
            size, size_before = _dot(residuals, scaled), size
            direction = scaled + size / (size_before + 1e-30) * direction
        return weights


def _product(matrix: "Floats32 | sparse.sparray", stack: Floats32) -> Floats32:
    rows, folds, targets = stack.shape
    product = matrix @ stack.reshape(rows, folds * targets)
    return np.asarray(product).reshape(matrix.shape[0], folds, targets)


def _dot(first: NDArray[Any], second: NDArray[Any]) -> Floats32:
    return np.asarray(np.einsum("pft,pft->ft", first, second))
