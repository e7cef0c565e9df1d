"""Built-in classifiers. scikit-learn is slow to import, so it loads only when one is built."""

from typing import TYPE_CHECKING

from votesack_plugins.classifiers.entropy_soft import EntropySoft
from votesack_plugins.classifiers.scikit_learn import Sklearn

if TYPE_CHECKING:
    from votesack_plugins.classifiers.entropy_soft.estimator import EntropySoftClassifier
    from votesack_plugins.classifiers.entropy_soft.model import InfeasibleError

__all__ = ["EntropySoft", "EntropySoftClassifier", "InfeasibleError", "Sklearn"]

COMPONENTS: list[type] = [EntropySoft, Sklearn]


def __getattr__(name: str) -> type:
    if name not in ("EntropySoftClassifier", "InfeasibleError"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from votesack_plugins.classifiers.entropy_soft.estimator import EntropySoftClassifier
    from votesack_plugins.classifiers.entropy_soft.model import InfeasibleError

    return InfeasibleError if name == "InfeasibleError" else EntropySoftClassifier
