"""Built-in objectives."""

from votesack_plugins.cascades.learners import Cascade, Router
from votesack_plugins.objectives.correlated import Correlated, Crowd
from votesack_plugins.objectives.independent import Binary, Multiclass
from votesack_plugins.objectives.measured import Measured
from votesack_plugins.objectives.spatial import MeasuredPoints, Spatial
from votesack_plugins.voting.objectives import Average, Weighted

__all__ = [
    "Average",
    "Binary",
    "Cascade",
    "Correlated",
    "Crowd",
    "Measured",
    "MeasuredPoints",
    "Multiclass",
    "Router",
    "Spatial",
    "Weighted",
]

COMPONENTS: list[type] = [
    Binary,
    Multiclass,
    Spatial,
    Correlated,
    Measured,
    MeasuredPoints,
    Weighted,
    Cascade,
    Router,
    Average,
    Crowd,
]
