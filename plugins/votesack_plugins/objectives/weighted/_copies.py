"""Finds the members whose answers are the same. A copy adds nothing to an ensemble."""

import zlib
from collections import defaultdict

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Ints


def originals(pool: votesack.Pool) -> Ints:
    """For each member, the one that stands for all with its answers: the first of them by name."""
    votes = pool.votes
    assert votes is not None
    original = np.arange(len(pool))
    by_checksum: dict[int, list[int]] = defaultdict(list)
    for member in np.argsort(pool.name_rank).tolist():
        answers = votes.answers(member)
        alike = by_checksum[zlib.crc32(answers.values.tobytes())]
        original[member] = next(
            (other for other in alike if _are_same(answers, votes.answers(other))), member
        )
        if original[member] == member:
            alike.append(member)
    return original


def _are_same(first: plugin.Answers, second: plugin.Answers) -> bool:
    pairs = [
        (getattr(first, part), getattr(second, part)) for part in ("values", "confidence", "probabilities")
    ]
    return list(first.listed) == list(second.listed) and all(
        ours is theirs if ours is None or theirs is None else np.array_equal(ours, theirs, equal_nan=True)
        for ours, theirs in pairs
    )
