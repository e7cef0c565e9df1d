"""Writes names beside the points of a plot, wherever there is room."""

import warnings
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from votesack._data.types import Floats
from votesack._plugin.errors import printable

# More would bury the curves.
_MOST_NAMES = 20
_LONGEST = 30
# In the order of preference: the direction from the point, and the text's alignment.
_SIDES = [
    ((1, 0), "left", "center"),
    ((0, -1), "center", "top"),
    ((-1, 0), "right", "center"),
    ((0, 1), "center", "bottom"),
    ((1, -1), "left", "top"),
    ((-1, -1), "right", "top"),
    ((-1, 1), "right", "bottom"),
    ((1, 1), "left", "bottom"),
]
# In points, and in pixels.
_DISTANCE, _CLEARANCE = 5, 2
_DOTS_IN_A_SEGMENT = 30


def shortened(name: str) -> str:
    """In the middle, since models' names often differ only at the end."""
    name = printable(name)
    return name if len(name) <= _LONGEST else f"{name[: _LONGEST // 2 - 1]}…{name[-_LONGEST // 2 :]}"


def name_points(axes: Axes, points: Sequence[tuple[str, float, float]]) -> None:
    """The first choose first. A name may cross a curve if it must, but never a name or a point."""
    # A name may hold letters that the plot's font lacks.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        axes.figure.draw_without_rendering()  # type: ignore[union-attr]
        dots = axes.transData.transform(np.reshape([(x, y) for _, x, y in points], (-1, 2)))
        curves = _curve_dots(axes)
        taken: list[Bbox] = []
        for name, x, y in points[:_MOST_NAMES]:
            text = axes.annotate(
                shortened(name), (x, y), (0, 0), textcoords="offset points", parse_math=False
            )
            text.set(fontsize=8, color="0.3", in_layout=False)
            free = []
            for side, (direction, across, up) in enumerate(_SIDES):
                text.set(position=np.multiply(direction, _DISTANCE), ha=across, va=up)
                box = text.get_window_extent().padded(_CLEARANCE)
                is_inside = axes.bbox.count_contains(box.corners()) == 4
                if is_inside and not box.count_overlaps(taken) and not box.count_contains(dots):
                    free.append((bool(box.count_contains(curves)), side, box))
            if not free:
                text.remove()
                continue
            _, side, box = min(free, key=lambda place: place[:2])
            direction, across, up = _SIDES[side]
            text.set(position=np.multiply(direction, _DISTANCE), ha=across, va=up)
            taken.append(box)


def _curve_dots(axes: Axes) -> Floats:
    """In pixels, closely along each line."""
    lines = [axes.transData.transform(line.get_path().vertices) for line in axes.lines]
    segments = [
        np.linspace(start, end, _DOTS_IN_A_SEGMENT) for line in lines for start, end in pairwise(line)
    ]
    return np.vstack([np.empty((0, 2)), *lines, *segments])
