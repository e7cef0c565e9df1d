"""Built-in readers."""

from votesack_plugins.readers.inspect_ai import Inspect
from votesack_plugins.readers.lm_eval import LmEval
from votesack_plugins.readers.promptfoo import Promptfoo
from votesack_plugins.readers.table import Table

__all__ = ["Inspect", "LmEval", "Promptfoo", "Table"]

COMPONENTS: list[type] = [Table, LmEval, Inspect, Promptfoo]
