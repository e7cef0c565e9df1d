"""Built-in readers."""

from votesack_plugins.readers.inspect_ai import Inspect
from votesack_plugins.readers.label_studio import LabelStudio
from votesack_plugins.readers.lm_eval import LmEval
from votesack_plugins.readers.openai_batch import OpenAIBatch
from votesack_plugins.readers.promptfoo import Promptfoo
from votesack_plugins.readers.table import TableReader

__all__ = ["Inspect", "LabelStudio", "LmEval", "OpenAIBatch", "Promptfoo", "TableReader"]

# Inspect's logs are claimed by their first section, before another reader parses them whole.
COMPONENTS: list[type] = [TableReader, Inspect, LmEval, Promptfoo, OpenAIBatch, LabelStudio]
