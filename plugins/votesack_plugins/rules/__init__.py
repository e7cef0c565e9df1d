"""Built-in rules. `Vote` and `Disc` are in the core, as format 1's rules, but enter like any other."""

from votesack import Disc, Vote

__all__ = ["Disc", "Vote"]

COMPONENTS: list[type] = [Vote, Disc]
