"""Plurality by simulation, the voting paper's first way to get p(n,k)."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from votesack import plugin
from votesack.plugin import Ints
from votesack_plugins.providers._simulation import Simulation, Trials
from votesack_plugins.providers.closed_form import Classes


class Simulated(Simulation):
    """Plurality with ties split, simulated. Unlike the closed form, wrong classes may be unequally likely."""

    kind: Literal["simulated"] = "simulated"
    classes: Classes
    """All classes, the right one included."""
    trials: Trials = 100_000
    wrong_chances: tuple[Annotated[float, Field(ge=0, le=1e100)], ...] | None = None
    """How likely a wrong vote picks each of the classes − 1 wrong classes, in any scale. Equal by default."""

    @model_validator(mode="after")
    def _has_a_chance_for_each_wrong_class(self) -> Self:
        chances = self.wrong_chances
        if chances is not None and (len(chances) != self.classes - 1 or not any(chances)):
            raise ValueError(
                f"wrong_chances needs {self.classes - 1} numbers, one per wrong class, not all 0"
            )
        return self

    def rule(self) -> plugin.Rule:
        return plugin.Vote()

    def _groups(self, rng: np.random.Generator, votes: int, trials: int) -> Iterator[tuple[Ints, Ints]]:
        from votesack_plugins.providers._label_kernels import leading_labels

        chances = (
            None if self.wrong_chances is None else np.divide(self.wrong_chances, sum(self.wrong_chances))
        )
        if chances is None:
            labels = (rng.random((votes, trials)) * (self.classes - 1)).astype(np.intp)
        else:
            labels = rng.choice(self.classes - 1, (votes, trials), p=chances)
        sizes, counts = np.empty((2, trials, votes), dtype=np.intp)
        leading_labels(labels, np.zeros(self.classes, dtype=np.intp), sizes, counts)
        yield sizes, counts
