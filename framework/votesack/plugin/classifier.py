"""The classifier interface: a recipe for a scikit-learn estimator that can be trained as a member."""

from abc import abstractmethod
from typing import Any, ClassVar

from votesack.plugin.registry import Component


class Classifier(Component):
    """Builds a scikit-learn classifier."""

    role: ClassVar[str] = "classifier"

    @abstractmethod
    def build(self, seed: int) -> Any:
        """A new, unfitted estimator. `seed` fixes whatever randomness the options leave open."""
