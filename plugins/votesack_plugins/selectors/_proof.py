"""Drives a proof: an iterator that searches in slices and yields a bound on what it has not ruled out."""

import math
from collections.abc import Iterator

import votesack


def advance(
    search: votesack.Search, proof: Iterator[float], seconds: float = math.inf
) -> votesack.Stop | None:
    """Run the proof until it ends, or for about `seconds`, after which it can be resumed."""
    pause_at = search.seconds_left - seconds
    for unexplored in proof:
        if unexplored == math.inf:
            return votesack.Stop("proved", optimal=True)
        if unexplored > -math.inf:
            search.bound = unexplored if search.bound is None else max(search.bound, unexplored)
        votesack.checkpoint()
        if search.seconds_left < pause_at:
            return None
    return votesack.Stop("unprovable")


def follow(search: votesack.Search, proof: Iterator[float]) -> votesack.Stop:
    stop = advance(search, proof)
    assert stop is not None
    return stop
