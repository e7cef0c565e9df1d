"""Newton's method for a convex function, with a backtracking line search.

    step = Hessian⁻¹ · gradient,     predicted gain = gradient · step / 2

It is numpy alone, since scipy's optimisers take longer to import than a small selection does to run.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# Convex fits settle in a handful of steps. These only end one that rounding keeps from settling.
_MOST_STEPS = 80
_STEP_LENGTHS = 0.4 ** np.arange(16)


class Expansion(NamedTuple):
    """A function at one point. The derivatives are dear, so they are computed only when they are called."""

    value: float
    gradient: Callable[[], Floats]
    hessian: Callable[[], Floats]


def minimise(
    function: Callable[[Floats], Expansion], start: Floats, tolerance: float
) -> tuple[Floats, float]:
    """The point at which a convex function is least, and its value there, by Newton's method.

    The first step that would gain at most `tolerance` is the last. Its gain is predicted, and not checked.
    """
    point = start
    here = function(point)
    hessian = None
    for _ in range(_MOST_STEPS):
        gradient = here.gradient()
        # For the last step, the Hessian of the one before is good enough.
        if hessian is None or gradient @ (step := np.linalg.solve(hessian, gradient)) / 2 > tolerance:
            hessian = here.hessian()
            step = np.linalg.solve(hessian, gradient)
        if (gain := float(gradient @ step) / 2) <= tolerance:
            return point - step, here.value - gain
        for length in _STEP_LENGTHS:
            if (trial := function(point - length * step)).value < here.value:
                break
        else:
            break
        point = point - length * step
        here = trial
    return point, here.value
