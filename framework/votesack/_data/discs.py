"""Spatial voting: points that fit one closed disc vote together."""

import numpy as np
from numpy.typing import NDArray

from votesack._data.types import Floats, Ints

_ROUNDING = 1e-9
_CELLS_AT_ONCE = 2_000_000


def largest_groups(xy: Floats, diameter: float) -> tuple[Ints, NDArray[np.bool_], Floats]:
    """Every distinct largest group of votes that fits one disc, for each example.

    Args:
        xy: A members × examples × 2 array; NaN where a member abstains.

    Returns:
        For each group: its example, its members as a mask, and its mean. An example with no vote has no
        group. Within an example, groups with earlier members come first.
    """
    members, examples, _ = xy.shape
    step = max(1, _CELLS_AT_ONCE // members**3)
    found_rows, found_masks = [np.empty(0, dtype=np.intp)], [np.empty((0, members), dtype=bool)]
    for start in range(0, examples, step):
        inside = _discs(xy[:, start : start + step], diameter / 2)
        sizes = inside.sum(axis=1, dtype=np.int16)
        discs, rows = np.nonzero((sizes == sizes.max(axis=0)) & (sizes > 0))
        masks = inside[discs, :, rows]
        keys = np.column_stack([rows, np.packbits(~masks, axis=1)])
        order = np.lexsort(keys.T[::-1])
        distinct = order[np.diff(keys[order], axis=0, prepend=-1).any(axis=1)]
        found_rows.append(rows[distinct] + start)
        found_masks.append(masks[distinct])
    rows, masks = np.concatenate(found_rows), np.concatenate(found_masks)
    totals = np.where(masks.T[..., np.newaxis], xy[:, rows], 0).sum(axis=0)
    return rows, masks, totals / masks.sum(axis=1, keepdims=True)


def _discs(xy: Floats, radius: float) -> NDArray[np.bool_]:
    """A discs × members × examples mask of who is inside each candidate disc.

    A disc that holds a group can be slid until two votes lie on its rim, unless they all coincide. So it is
    enough to try, for each ordered pair, the disc through both whose centre is on the left.
    """
    discs = []
    x, y = np.ascontiguousarray(xy.transpose(2, 0, 1))
    with np.errstate(all="ignore"):
        for first in range(len(xy)):
            dx, dy = (x - x[first]) / radius, (y - y[first]) / radius
            squared = dx**2 + dy**2
            sideways = np.sqrt(np.where(squared > 1e-30, np.maximum(0, 1 / squared - 0.25), 0))
            centre_x, centre_y = dx / 2 - sideways * dy, dy / 2 + sideways * dx
            distances = (dx - centre_x[:, np.newaxis]) ** 2 + (dy - centre_y[:, np.newaxis]) ** 2
            discs.append(distances <= (1 + _ROUNDING) ** 2)
    return np.concatenate(discs)
