"""Type aliases shared by the core and the plugins."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Members: TypeAlias = Sequence[int] | Ints
"""Positions in a pool, each at most once."""
