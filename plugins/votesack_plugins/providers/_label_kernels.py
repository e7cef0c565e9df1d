"""Plurality counts for the providers that sample labels. `tally` is all zeros before and after."""

from typing import Any

from numpy.typing import NDArray

from votesack.plugin import Floats, Ints
from votesack_plugins._jit import kernel


@kernel
def leading_labels(labels: Ints, tally: Ints, sizes: Ints, counts: Ints) -> None:
    """After each vote of each trial, the most votes on one label, and how many labels have that many."""
    for trial in range(labels.shape[1]):
        size = count = 0
        for vote in range(len(labels)):
            label = labels[vote, trial]
            tally[label] += 1
            if tally[label] > size:
                size, count = size + 1, 1
            elif tally[label] == size:
                count += 1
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
                tally[label] += 1
                if tally[label] > size:
                    size, count = size + 1, 1
                elif tally[label] == size:
                    count += 1
        for member in members:
            tally[codes[member, row]] = 0
        seen[right] += 1
        if right == 0 or right < size:
            lost[right] += 1
        elif right == size:
            lost[right] += count / (count + 1)
