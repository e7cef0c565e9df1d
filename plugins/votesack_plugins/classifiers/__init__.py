"""Built-in classifiers."""

COMPONENTS: list[type] = []
