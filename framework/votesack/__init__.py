"""Find the most accurate voting ensemble within a budget.

`__init__.pyi` lists the public names. They load on first use, so that `--help` is instant.
What the authors of plugins need is in `votesack.plugin`.
"""

from importlib import import_module

import lazy_loader as _lazy_loader

_load, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# `from votesack import *` must not replace a program's own `plugin`.
__all__.remove("plugin")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    globals()[name] = _load(name)
    return globals()[name]


def __dir__() -> list[str]:
    """Only the user's names, so that completion and `help` stay short."""
    return sorted([*__all__, "plugin"])
