"""Built-in objectives."""

from votesack_plugins.objectives.independent import Binary, Multiclass
from votesack_plugins.objectives.measured import Measured

__all__ = ["Binary", "Measured", "Multiclass"]

COMPONENTS: list[type] = [Binary, Multiclass, Measured]
