"""Finds the largest group of wrong votes, for providers that sample. A `tally` starts and ends as zeros."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import allocating_kernel, inner_kernel, kernel

# The squared radius of a closed disc, with an allowance for rounding.
_RIM = (1 + 1e-9) ** 2


@inner_kernel
def _with_vote(tally: Ints, label: int, size: int, count: int) -> tuple[int, int]:
    """Tally one vote, and update the most votes on one label, and how many labels have that many."""
    tally[label] += 1
    return (size + 1, 1) if tally[label] > size else (size, count + (tally[label] == size))


@kernel
def leading_labels(labels: Ints, tally: Ints, sizes: Ints, counts: Ints) -> None:
    """After each vote of each trial, the most votes on one label, and how many labels have that many."""
    for trial in range(labels.shape[1]):
        size = count = 0
        for vote in range(len(labels)):
            size, count = _with_vote(tally, labels[vote, trial], size, count)
            sizes[trial, vote], counts[trial, vote] = size, count
        for vote in range(len(labels)):
            tally[labels[vote, trial]] = 0


@kernel
def count_misses(
    codes: NDArray[Any], truth: NDArray[Any], members: Ints, tally: Ints, seen: Floats, lost: Floats
) -> None:
    """By the number of right members, add up the examples seen and those that plurality loses."""
    for row in range(len(truth)):
        right = size = count = 0
        for member in members:
            label = codes[member, row]
            if label == truth[row]:
                right += 1
            elif label >= 0:
                size, count = _with_vote(tally, label, size, count)
        for member in members:
            tally[codes[member, row]] = 0
        seen[right] += 1
        if right == 0 or right < size:
            lost[right] += 1
        elif right == size:
            lost[right] += count / (count + 1)


@allocating_kernel
def growing_groups(points: Floats, tags: NDArray[np.int64], sizes: Ints, counts: Ints) -> None:
    """After each point, the size of the largest group within a disc of radius 1, and how many such there are.

    Every group lies in a disc with two points on its rim, or with one at its centre. The earliest points of
    a disc are a group too, complete from the moment when its last point arrives. `sizes` and `counts` are
    trials × points, and start as zeros. Groups are told apart by the exclusive or of their points' `tags`.
    """
    votes = points.shape[1]
    near = np.empty(votes, dtype=np.intp)
    for trial in range(len(points)):
        x, y, size, count = points[trial, :, 0], points[trial, :, 1], sizes[trial], counts[trial]
        seen = {0}
        for first in range(votes):
            neighbours = 0
            for other in range(votes):
                if (x[other] - x[first]) ** 2 + (y[other] - y[first]) ** 2 <= 4 * _RIM:
                    near[neighbours] = other
                    neighbours += 1
            for second in near[:neighbours]:
                dx, dy = x[second] - x[first], y[second] - y[first]
                squared = dx * dx + dy * dy
                sideways = math.sqrt(max(0.0, 1 / squared - 0.25)) if squared > 1e-30 else 0.0
                centre_x, centre_y = dx / 2 - sideways * dy, dy / 2 + sideways * dx
                members = tag = 0
                for last in near[:neighbours]:
                    if (x[last] - x[first] - centre_x) ** 2 + (y[last] - y[first] - centre_y) ** 2 > _RIM:
                        continue
                    members += 1
                    tag ^= tags[last]
                    if members < size[last] or tag in seen:
                        continue
                    seen.add(tag)
                    for later in range(last, votes):
                        if members < size[later]:
                            break
                        count[later] = count[later] + 1 if members == size[later] else 1
                        size[later] = members
