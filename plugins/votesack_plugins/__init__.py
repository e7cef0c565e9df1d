"""The built-in components. They reach the core through the same entry point as anyone's."""

import votesack
from votesack_plugins import (
    classifiers,
    constraints,
    metrics,
    objectives,
    providers,
    readers,
    rules,
    selectors,
)


@votesack.hookimpl
def votesack_components() -> list[type]:
    folders = (objectives, providers, selectors, classifiers, rules, metrics, constraints, readers)
    return [component for folder in folders for component in folder.COMPONENTS]


@votesack.hookimpl
def votesack_warm() -> None:
    from votesack_plugins._warm import warm

    warm()
