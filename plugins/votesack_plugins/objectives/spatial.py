from votesack_plugins.objectives.independent import Spatial as Spatial  # MOVED
from votesack_plugins.objectives.measured import MeasuredPoints as MeasuredPoints  # MOVED
