"""Watches for generators that a plugin seeds by itself. A fixed seed repeats, so nothing else shows it."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np


@contextmanager
def seeds_used(component: object) -> Iterator[list[str]]:
    """The seeds given to the usual generators, from the component's own module."""
    seeds: list[str] = []
    module = sys.modules[type(component).__module__]

    def watched(original: Callable[..., Any]) -> Any:
        def note(*arguments: Any, **keywords: Any) -> Any:
            seed = next(iter((*arguments, *keywords.values())), None)
            if isinstance(seed, int | np.integer) and sys._getframe(1).f_globals is vars(module):
                seeds.append(str(seed))
            return original(*arguments, **keywords)

        return note

    makers = [np.random.default_rng, np.random.seed, np.random.RandomState, random.seed, random.Random]
    with ExitStack() as patches:
        for holder in (np.random, random, module):
            for name, value in list(vars(holder).items()):
                if any(value is maker for maker in makers):
                    patches.enter_context(patch.object(holder, name, _standing_in(value, watched(value))))
        yield seeds


def _standing_in(original: Any, call: Callable[..., Any]) -> Any:
    """A class's stand-in must still answer `isinstance`, which scikit-learn asks of its generators."""
    if not isinstance(original, type):
        return call
    behaviour = {
        "__call__": staticmethod(call),
        "__instancecheck__": lambda _, thing: isinstance(thing, original),
    }
    return type("Watched", (type,), behaviour)(original.__name__, (), {})
