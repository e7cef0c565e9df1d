"""Drives a proof: an iterator that searches in slices and yields a bound on what it has not ruled out."""

import math
from collections.abc import Iterator

from votesack import plugin


def advance(search: plugin.Search, proof: Iterator[float], seconds: float = math.inf) -> plugin.Stop | None:
    """Run the proof until it ends, or for about `seconds`, after which it can be resumed."""
    pause_at = search.seconds_left - seconds
    for unexplored in proof:
        if unexplored == math.inf:
            return plugin.Stop("proved", optimal=True)
        if unexplored > -math.inf:
            search.bound = unexplored if search.bound is None else max(search.bound, unexplored)
        plugin.checkpoint()
        if search.seconds_left < pause_at:
            return None
    return plugin.Stop("unprovable")


def follow(search: plugin.Search, proof: Iterator[float]) -> plugin.Stop:
    stop = advance(search, proof)
    assert stop is not None
    return stop
