"""Built-in connectors. The HTTP client loads only when one is bound."""

from votesack_plugins.connectors.openai import OpenAI
from votesack_plugins.connectors.python import Python

__all__ = ["OpenAI", "Python"]

COMPONENTS: list[type] = [OpenAI, Python]
