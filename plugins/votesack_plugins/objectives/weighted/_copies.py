"""Finds the members whose answers are the same. A copy adds nothing to an ensemble."""

import hashlib
from collections import Counter
from functools import cache

import numpy as np

from votesack import plugin
from votesack.plugin import Members


class Copies:
    def __init__(self, votes: plugin.Votes) -> None:
        self._votes = votes
        self._by_labels = cache(lambda member: hashlib.sha256(votes.codes[member].data).digest())
        self._sharing_labels = Counter(map(self._by_labels, votes.detailed))
        self._first: dict[bytes, int] = {}
        self._fingerprint = cache(self._digest)

    def original(self, member: int) -> int:
        """The one member that stands for all with these answers."""
        return self._first.setdefault(self._fingerprint(member), member)

    def distinct(self, members: Members) -> tuple[int, ...]:
        """Ordered by their answers, so that swapping in a copy changes no rounding, and cost decides."""
        return tuple(sorted({self.original(int(member)) for member in members}, key=self._fingerprint))

    def _digest(self, member: int) -> bytes:
        labels, own = self._by_labels(member), self._votes.answers(member)
        if own.confidence is None and own.probabilities is None:
            return labels
        details = hashlib.sha256()
        if self._sharing_labels[labels] > 1:
            # By rank, so that no rising transform of the confidences changes the members' order.
            ranks = None if own.confidence is None else np.argsort(own.confidence, kind="stable")
            for given in (ranks, own.probabilities):
                details.update(b"" if given is None else given.tobytes())
        return labels + details.digest()
