"""Built-in p(n,k) providers."""

from votesack_plugins.providers.cdf import Cdf, Majority
from votesack_plugins.providers.closed_form import ClosedForm
from votesack_plugins.providers.empirical import Empirical
from votesack_plugins.providers.simulated import Simulated, Spatial

__all__ = ["Cdf", "ClosedForm", "Empirical", "Majority", "Simulated", "Spatial"]

COMPONENTS: list[type] = [Majority, ClosedForm, Simulated, Cdf, Spatial, Empirical]
