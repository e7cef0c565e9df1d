"""Built-in featurizers. They need numpy alone, since they run when an ensemble is served."""

from votesack_plugins.featurizers.category import Category
from votesack_plugins.featurizers.numbers import Number, Vector
from votesack_plugins.featurizers.text import Text

__all__ = ["Category", "Number", "Text", "Vector"]

COMPONENTS: list[type] = [Category, Number, Vector, Text]
