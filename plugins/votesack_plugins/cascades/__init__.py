"""Built-in rules. `Vote` and `Disc` are in the core, as format 1's rules, but enter like any other."""

from votesack.plugin import Disc, Vote
from votesack_plugins.cascades.rules import Cascade, Informed, Router
from votesack_plugins.voting.average_rule import Average
from votesack_plugins.voting.soft import Soft

__all__ = ["Average", "Cascade", "Disc", "Informed", "Router", "Soft", "Vote"]

COMPONENTS: list[type] = [Vote, Disc, Soft, Average, Cascade, Informed, Router]
