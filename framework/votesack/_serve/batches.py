"""Batches of examples for a policy to run on: recorded answers, or those that a callback gives."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.answer import Answer, Answers
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.pool import Pool
from votesack._data.text import to_text
from votesack._data.types import Ints
from votesack._interfaces.rule import Batch, Policy, Verdict, Verdicts
from votesack._serve.replies import code_of, point_of, replies_for


class Metered(Batch):
    """Keeps count of the questions. Subclasses say where the answers come from."""

    def __init__(self, policy: Policy, examples: int, labels: Sequence[str] | None, *, metered: bool) -> None:
        """`labels` are those that have codes so far; None for points."""
        self.examples, self.metered = examples, metered
        self.spent = np.zeros(examples)
        self._policy, self._labels = policy, labels

    @cached_property
    def coder(self) -> LabelCodes:
        """Made on demand, since an open label set can be huge and most policies need only the codes."""
        coder = LabelCodes(self._labels or (), serving=True)
        self._labels = coder.labels
        return coder

    @property
    def labels(self) -> Sequence[str]:
        return self._labels or ()

    @abstractmethod
    def _answers(self, name: str, rows: Ints) -> Answers: ...

    def ask(self, name: str, rows: Ints) -> Answers:
        self.spent[rows] += self._policy.panel.costs[name]
        return self._answers(name, rows)

    def each(self, answers: Answers) -> list[Answer]:
        return list(map(Answer, self.decoded(answers.values)))

    def joined(self, verdicts: Sequence[Verdict]) -> Verdicts:
        return Verdicts(self.encoded([verdict.label for verdict in verdicts]))

    def encoded(self, labels: Sequence[Any]) -> NDArray[Any]:
        if self._labels is None:
            return np.array([point or (np.nan, np.nan) for point in labels], dtype=float).reshape(-1, 2)
        return np.array([self.coder[to_text(label)] for label in labels], dtype=np.int32)

    def decoded(self, values: NDArray[Any]) -> list[Any]:
        if self._labels is None:
            return [None if math.isnan(x) else (x, y) for x, y in values.tolist()]
        return [None if code < 0 else self._labels[code] for code in values.tolist()]


class Recorded(Metered):
    def __init__(
        self, policy: Policy, answers: Mapping[str, Answers], labels: Sequence[str] | None, *, metered: bool
    ) -> None:
        super().__init__(policy, len(next(iter(answers.values())).values), labels, metered=metered)
        self._recorded = answers

    def _answers(self, name: str, rows: Ints) -> Answers:
        return self._recorded[name] if len(rows) == self.examples else self._recorded[name].take(rows)


class Asking(Metered):
    def __init__(
        self, policy: Policy, ask: Callable[[str, Ints], Sequence[Any]], examples: int, *, points: bool
    ) -> None:
        super().__init__(policy, examples, None if points else policy.labels, metered=True)
        self._ask, self._points = ask, points

    def _answers(self, name: str, rows: Ints) -> Answers:
        replies = replies_for(name, self._ask(name, rows), len(rows))
        if self._points:
            return Answers(self.encoded([point_of(name, reply) for reply in replies]))
        return Answers(np.array([code_of(name, reply, self.coder) for reply in replies], dtype=np.int32))


def recorded_in(pool: Pool, policy: Policy, *, points: bool, metered: bool) -> tuple[Recorded, NDArray[Any]]:
    """The answers of the policy's members in a pool, and the truth in the same codes."""
    pool.require(["points" if points else "votes"], "checking an ensemble")
    places = {name: pool.positions(name)[0] for name in policy.panel.order}
    if pool.points:
        xy = {name: Answers(pool.points.xy[place]) for name, place in places.items()}
        return Recorded(policy, xy, None, metered=metered), pool.points.truth
    assert pool.votes is not None
    votes = pool.votes
    if not policy.labels:
        answers = {name: Answers(votes.codes[place]) for name, place in places.items()}
        return Recorded(policy, answers, votes.labels, metered=metered), votes.truth
    coder = LabelCodes(policy.labels, serving=True)
    ours = np.array([*map(coder.__getitem__, votes.labels), ABSTAIN], dtype=np.int32)
    answers = {name: Answers(ours[votes.codes[place]]) for name, place in places.items()}
    return Recorded(policy, answers, coder.labels, metered=metered), ours[votes.truth]
