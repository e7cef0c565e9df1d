"""Cascades and routers. All the built-in rules are registered here, those of the core too."""

from votesack.plugin import Disc, Vote
from votesack_plugins.cascades.graph import CascadeRule
from votesack_plugins.cascades.rules import Informed, RouterRule
from votesack_plugins.voting.average_rule import AverageRule
from votesack_plugins.voting.tally import Soft

__all__ = ["AverageRule", "CascadeRule", "Disc", "Informed", "RouterRule", "Soft", "Vote"]

COMPONENTS: list[type] = [Vote, Disc, Soft, AverageRule, CascadeRule, Informed, RouterRule]
