"""The built-in components. They reach the core through the same entry point as anyone's."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from votesack import plugin

# What serving needs comes first: the registry reads on only until it has the kind that it was asked for.
_FOLDERS = (
    "rules",
    "metrics",
    "featurizers",
    "connectors",
    "objectives",
    "selectors",
    "providers",
    "constraints",
    "classifiers",
    "readers",
)


@plugin.hookimpl
def votesack_components() -> Iterator[type]:
    for folder in _FOLDERS:
        yield from import_module(f"{__name__}.{folder}").COMPONENTS


@plugin.hookimpl
def votesack_warm() -> None:
    import_module(f"{__name__}._warm").warm()


def __getattr__(name: str) -> ModuleType:
    if name not in _FOLDERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
