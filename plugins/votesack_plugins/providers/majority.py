"""The classic majority vote (eq. 1 of the voting paper)."""

from typing import Literal

import numpy as np

from votesack import plugin

Ties = Literal["lose", "split", "win"]


class Majority(plugin.Provider):
    """Right when more than half of the members are right."""

    kind: Literal["majority"] = "majority"
    ties: Ties = "lose"
    """What exactly half earns: nothing, a fair draw, or a win (eq. 1 as printed)."""

    def table(self, n: int) -> plugin.Floats:
        lead = 2 * np.arange(n + 1) - n
        return np.where(lead == 0, {"lose": 0.0, "split": 0.5, "win": 1.0}[self.ties], lead > 0)

    def rule(self) -> plugin.Rule | None:
        """No rule can win every tie."""
        return (
            None
            if self.ties == "win"
            else plugin.Vote(ties="lose" if self.ties == "lose" else "most-accurate")
        )
