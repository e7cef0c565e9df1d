"""Built-in metrics."""

from votesack_plugins.metrics.accuracy import Accuracy

__all__ = ["Accuracy"]

COMPONENTS: list[type] = [Accuracy]
