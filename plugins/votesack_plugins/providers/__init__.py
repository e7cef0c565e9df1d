"""Built-in p(n,k) providers."""

from votesack_plugins.providers.closed_form import ClosedForm
from votesack_plugins.providers.majority import Majority

__all__ = ["ClosedForm", "Majority"]

COMPONENTS: list[type] = [Majority, ClosedForm]
