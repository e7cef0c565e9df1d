"""Spatial voting, where votes are points and those that fit one disc vote together."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Ints
from votesack_plugins.providers._simulation import Simulation, Trials

_Length = Annotated[float, Field(ge=1e-50, le=1e50)]


class Spatial(Simulation):
    """The k right votes form one group, and the others fall uniformly in a rectangle, apart from it.

    Wrong votes that fit one closed disc, placed anywhere, vote together. The largest group wins, and ties
    among distinct groups are split.
    """

    kind: Literal["spatial"] = "spatial"
    diameter: _Length
    width: _Length = 1.0
    height: _Length = 1.0
    trials: Trials = 20_000

    # A trial can take n³ steps.
    max_size: ClassVar[int] = 256

    def rule(self) -> plugin.Rule:
        return plugin.Disc(diameter=self.diameter)

    def _groups(self, rng: np.random.Generator, votes: int, trials: int) -> Iterator[tuple[Ints, Ints]]:
        from votesack_plugins.providers._disc_kernel import growing_groups

        in_radii = np.array([self.width, self.height]) / (self.diameter / 2)
        points = (rng.random((votes, trials, 2)) * in_radii).transpose(1, 0, 2).copy()
        step = max(1, 100_000_000 // votes**3)
        for start in range(0, trials, step):
            batch = points[start : start + step]
            sizes, counts = np.zeros((2, len(batch), votes), dtype=np.intp)
            growing_groups(batch, sizes, counts)
            yield sizes, counts
