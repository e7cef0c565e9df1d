"""Plurality on the recorded votes, with no assumption about how members err."""

from typing import ClassVar, Literal

import votesack
from votesack import plugin


class Measured(plugin.Objective):
    """The share of recorded examples that a plurality vote gets wrong."""

    kind: Literal["measured"] = "measured"
    ties: Literal["split", "lose"] = "split"
    """A tie that includes the truth earns a fair draw's share, or nothing."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ()
    estimate_by_default: ClassVar[bool] = False

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        from votesack_plugins.objectives.measured._scorer import PluralityScorer

        return PluralityScorer(pool, split_ties=self.ties == "split")
