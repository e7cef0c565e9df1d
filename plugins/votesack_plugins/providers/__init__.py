"""Built-in p(n,k) providers."""

from votesack_plugins.providers.cdf import Cdf, Majority
from votesack_plugins.providers.closed_form import ClosedForm
from votesack_plugins.providers.simulated import Empirical, Simulated, SimulatedSpatial

__all__ = ["Cdf", "ClosedForm", "Empirical", "Majority", "Simulated", "SimulatedSpatial"]

COMPONENTS: list[type] = [Majority, ClosedForm, Simulated, Cdf, SimulatedSpatial, Empirical]
