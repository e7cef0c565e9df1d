"""The loss near a fitted ensemble, to second order. One pass over a candidate then prices every exchange.

With the gradient g and the Hessian H at the fitted weights v, where an outsider's weight is 0:

    loss(w) ≈ loss(v) + g·(w − v) + (w − v)·H·(w − v) / 2  =  at_zero − b·w + w·H·w / 2,     b = H·v − g

For any subset, the least of this plus the weights' prior is  at_zero − b·(H + precision)⁻¹·b / 2,  taken over
the subset's rows of b and H. A candidate adds one row, so its gain follows from the Schur complement.

It is close while the weights move little. It overrates a candidate that is far better than all the members.
"""

from collections.abc import Callable, Sequence

import numpy as np

from votesack.plugin import Floats
from votesack_plugins.evidence._softmax import Design, Floats32, prior_precision

MOST_DROPPED = 2
"""An exchange asks about the members without any two, so one expansion serves those."""
# As many candidates as stay in the processor's cache.
_CANDIDATES_AT_ONCE = 16
# Rounding must not make a Schur complement negative.
_TINY = 1e-6


class Neighbours:
    """Around `members`, whose `design` has the fitted `weights`. `evidence_of` gives any member's feature."""

    def __init__(
        self, members: Sequence[int], weights: Floats, design: Design, evidence_of: Callable[[int], Floats32]
    ) -> None:
        self._place = {member: place for place, member in enumerate(members, 1)}
        self._weights = weights
        self._evidence_of = evidence_of
        loss, chances = design.loss(weights)
        gradient = design.gradient(chances)
        self._residuals = design.residuals(chances).ravel()
        self._subsample = design.hessian_subsample(chances)
        self._whitened = self._subsample.whitened(design.features.take(self._subsample.rows, axis=2))
        self._hessian = (self._whitened @ self._whitened.T).astype(float)
        self._b = self._hessian @ weights - gradient
        self._at_zero = loss - gradient @ weights + weights @ self._hessian @ weights / 2
        self._rows = {
            member: np.array([self._b[place], self._hessian[place, place], *self._hessian[place]])
            for member, place in self._place.items()
        }
        """For each member seen so far: its b, its own entry of H, and its entries with each feature."""

    def covers(self, base: Sequence[int]) -> bool:
        return len(self._place) - MOST_DROPPED <= len(base) and all(member in self._place for member in base)

    def losses(self, base: Sequence[int], candidates: Sequence[int]) -> Floats:
        """The least loss of `base` plus each candidate."""
        unseen = [candidate for candidate in candidates if candidate not in self._rows]
        for start in range(0, len(unseen), _CANDIDATES_AT_ONCE):
            self._add_rows(unseen[start : start + _CANDIDATES_AT_ONCE])
        rows = np.array([self._rows[candidate] for candidate in candidates])
        own_b, with_itself, with_features = rows[:, 0], rows[:, 1], rows[:, 2:]
        kept = [0, *(self._place[member] for member in base)]
        # The candidate comes last.
        precision = prior_precision(len(base) + 1)
        inverse = np.linalg.inv(self._hessian[kept][:, kept] + precision[:-1, :-1])
        base_weights = inverse @ self._b[kept]
        base_loss = self._at_zero - self._b[kept] @ base_weights / 2

        coupling = with_features[:, kept] + precision[-1, :-1]
        unexplained = own_b - coupling @ base_weights
        complement = with_itself + precision[-1, -1] - ((coupling @ inverse) * coupling).sum(axis=1)
        return np.asarray(base_loss - unexplained**2 / np.maximum(complement, _TINY) / 2)

    def _add_rows(self, candidates: list[int]) -> None:
        evidence = [self._evidence_of(candidate) for candidate in candidates]
        gradients = np.array([own.ravel() @ self._residuals for own in evidence])
        whitened = self._subsample.whitened(
            np.array([own.take(self._subsample.rows, axis=1) for own in evidence])
        )
        with_features = whitened @ self._whitened.T
        with_itself = np.einsum("jc,jc->j", whitened, whitened)
        rows = np.column_stack([with_features @ self._weights - gradients, with_itself, with_features])
        self._rows.update(zip(candidates, rows, strict=True))
