"""Built-in metrics."""

from votesack_plugins.metrics.accuracy import Accuracy, BalancedAccuracy
from votesack_plugins.metrics.cost_matrix import CostMatrix
from votesack_plugins.metrics.f1 import F1, F1Macro
from votesack_plugins.metrics.log_loss import LogLoss
from votesack_plugins.metrics.scores import MeanScore, PassRate

__all__ = ["F1", "Accuracy", "BalancedAccuracy", "CostMatrix", "F1Macro", "LogLoss", "MeanScore", "PassRate"]

COMPONENTS: list[type] = [Accuracy, BalancedAccuracy, F1Macro, F1, LogLoss, CostMatrix, MeanScore, PassRate]
