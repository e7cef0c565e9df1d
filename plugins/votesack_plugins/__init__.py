"""The built-in components. They reach the core through the same entry point as anyone's."""

import votesack
from votesack_plugins import classifiers, objectives, providers, selectors


@votesack.hookimpl
def votesack_components() -> list[type]:
    return [*objectives.COMPONENTS, *providers.COMPONENTS, *selectors.COMPONENTS, *classifiers.COMPONENTS]
