"""The papers' objectives: a majority's error, predicted from accuracies or counted on examples."""

from votesack_plugins.objectives.correlated import Correlated, Crowd
from votesack_plugins.objectives.independent import Binary, Multiclass, Spatial
from votesack_plugins.objectives.measured import Measured, MeasuredPoints

__all__ = ["Binary", "Correlated", "Crowd", "Measured", "MeasuredPoints", "Multiclass", "Spatial"]

COMPONENTS: list[type] = [Binary, Multiclass, Spatial, Correlated, Measured, MeasuredPoints, Crowd]
