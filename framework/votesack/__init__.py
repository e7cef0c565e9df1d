"""Find the most accurate voting ensemble within a budget.

`__init__.pyi` lists the public names. They load on first use, so that `--help` is instant.
"""

from importlib import import_module

import lazy_loader as _lazy_loader

_load, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    globals()[name] = _load(name)
    return globals()[name]
