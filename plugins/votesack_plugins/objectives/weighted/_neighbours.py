"""The loss near a fitted ensemble, to second order. One pass over a candidate then prices every exchange."""

from collections.abc import Callable, Sequence

import numpy as np

from votesack.plugin import Floats
from votesack_plugins.objectives.weighted._softmax import Design, Singles, gradient, prior_precision

# As many as stay in the processor's cache.
_LEARNED_AT_ONCE = 16


class Neighbours:
    """`features_of` gives a member's slots × examples evidence."""

    def __init__(
        self, members: Sequence[int], weights: Floats, design: Design, features_of: Callable[[int], Singles]
    ) -> None:
        self._places = {member: place for place, member in enumerate(members, 1)}
        self._features_of = features_of
        loss, chances = design.loss(weights)
        self._residuals = design.residuals(chances).ravel()
        self._doubts = design.in_doubt(chances)
        self._whitened = self._doubts.whitened(design.features.take(self._doubts.rows, axis=2))
        self._curvature = (self._whitened @ self._whitened.T).astype(float)
        slope = gradient(design.features, self._residuals)
        self._weights, self._pulls = weights, self._curvature @ weights - slope
        self._at_zero = loss - design.constant - slope @ weights + weights @ self._curvature @ weights / 2
        # For each member seen so far: its pull, its own curvature, and that shared with each feature.
        self._known = {
            member: np.array([self._pulls[place], self._curvature[place, place], *self._curvature[place]])
            for member, place in self._places.items()
        }

    def covers(self, base: Sequence[int]) -> bool:
        return len(self._places) - 2 <= len(base) and all(member in self._places for member in base)

    def values(self, base: Sequence[int], candidates: Sequence[int]) -> Floats:
        """The least penalised loss of some of the members plus each candidate."""
        unknown = [candidate for candidate in candidates if candidate not in self._known]
        for start in range(0, len(unknown), _LEARNED_AT_ONCE):
            self._learn(unknown[start : start + _LEARNED_AT_ONCE])
        kept, theirs = (
            [0, *map(self._places.__getitem__, base)],
            np.array([self._known[own] for own in candidates]),
        )
        precision = prior_precision(len(kept))
        inverse = np.linalg.inv(self._curvature[kept][:, kept] + precision[:-1, :-1])
        coupling, ours = theirs[:, 2:][:, kept] + precision[-1, :-1], inverse @ self._pulls[kept]
        curvature = np.maximum(
            theirs[:, 1] + precision[-1, -1] - ((coupling @ inverse) * coupling).sum(axis=1), 1e-6
        )
        return np.asarray(
            self._at_zero - (self._pulls[kept] @ ours + (theirs[:, 0] - coupling @ ours) ** 2 / curvature) / 2
        )

    def _learn(self, candidates: list[int]) -> None:
        features = list(map(self._features_of, candidates))
        slopes = np.array([own.ravel() @ self._residuals for own in features])
        sample = np.array([own.take(self._doubts.rows, axis=1) for own in features])
        whitened = self._doubts.whitened(sample)
        shared, own = whitened @ self._whitened.T, np.einsum("jc,jc->j", whitened, whitened)
        self._known.update(
            zip(candidates, np.column_stack([shared @ self._weights - slopes, own, shared]), strict=True)
        )
