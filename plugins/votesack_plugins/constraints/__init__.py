"""Built-in constraints."""

from votesack_plugins.constraints.by_column import AtMost, Each
from votesack_plugins.constraints.by_name import Exclude, Include

__all__ = ["AtMost", "Each", "Exclude", "Include"]

COMPONENTS: list[type] = [Include, Exclude, AtMost, Each]
