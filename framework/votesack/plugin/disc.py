"""The rule `disc`, for point detectors: points that fit one closed disc vote together."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack.data import limits
from votesack.data.answer import Answer
from votesack.data.types import Floats, Ints
from votesack.plugin.rule import Ask, Batch, Panel, Policy, Rule, Verdict, Verdicts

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


class Disc(Rule):
    """The mean of the largest group of points in one disc. A tie goes to the most accurate member's group."""

    kind: Literal["disc"] = "disc"
    diameter: Annotated[float, Field(ge=1e-50, le=1e50)]

    takes: ClassVar[Literal["labels", "points"]] = "points"

    def bind(self, panel: Panel) -> Policy:
        return _DiscPolicy(panel, self.diameter)


class _DiscPolicy(Policy):
    """The mean of a group depends on every vote, so everyone is asked."""

    def __init__(self, panel: Panel, diameter: float) -> None:
        super().__init__(panel)
        self._diameter = diameter

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        if not answers:
            return Ask(self.panel.order)
        xy = np.array([[answers[name].label or (np.nan, np.nan)] for name in self.panel.priority])
        x, y = self._centres(xy)[0].tolist()
        return Verdict(None if math.isnan(x) else (x, y))

    def run(self, batch: Batch) -> Verdicts:
        points = {name: batch.ask(name, np.arange(batch.examples)).values for name in self.panel.order}
        return Verdicts(self._centres(np.array([points[name] for name in self.panel.priority])))

    def predicted_cost(self, accuracy: Mapping[str, float] | None) -> float:
        return math.fsum(self.panel.costs.values())

    def _centres(self, xy: Floats) -> Floats:
        """For points in the order of `priority`. NaN where nobody voted."""
        limits.DISC_SIZE.check(len(xy), "the ensemble")
        rows, _, means = largest_groups(xy, self._diameter)
        voted, first = np.unique(rows, return_index=True)
        centres = np.full((xy.shape[1], 2), np.nan)
        centres[voted] = means[first]
        return centres
