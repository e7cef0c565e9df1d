"""Built-in rules. `Vote` and `Disc` are in the core, as format 1's rules, but enter like any other."""

from votesack.plugin import Disc, Vote
from votesack_plugins.rules.average import Average
from votesack_plugins.rules.cascade import Cascade
from votesack_plugins.rules.informed import Informed
from votesack_plugins.rules.router import Router
from votesack_plugins.rules.soft import Soft

__all__ = ["Average", "Cascade", "Disc", "Informed", "Router", "Soft", "Vote"]

COMPONENTS: list[type] = [Vote, Disc, Soft, Average, Cascade, Informed, Router]
