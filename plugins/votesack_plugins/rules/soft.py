"""The rule `soft`: a vote that weighs each answer by its confidence or its probabilities."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import add
from typing import Annotated, Literal, Self, cast

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.rules._boards import ClosedBoard, OpenBoard
from votesack_plugins.rules._counts import empty_verdicts, record
from votesack_plugins.rules._say import Say, Score, Table

_MARGIN = 1e-5


class Soft(plugin.Rule):
    """Each answer adds to the labels' scores, whose softmax gives their probabilities."""

    kind: Literal["soft"] = "soft"
    labels: list[Annotated[str, Field(min_length=1)]]
    """Any other answer abstains. Empty for an open set of labels."""
    bias: list[Score]
    """By label; for an open set, the one score of "none of the answers"."""
    says: dict[str, Say]
    """By member."""
    gains: Table = Field(default=[])
    """gains[truth][decision]. The highest expected gain decides; without gains, the likeliest label."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.labels) or 1
        if len(set(self.labels)) < len(self.labels) or len(self.bias) != size or len(self.labels) == 1:
            raise ValueError("the labels must be distinct and not just one, with an entry each in the bias")
        if self.gains and [len(row) for row in self.gains] != [size] * len(self.labels):
            raise ValueError("the gains need a row and a column for each label")
        for say in self.says.values():
            say.check(size)
            if say.reads_probabilities and not self.labels:
                raise ValueError("weights on probabilities need a closed set of labels")
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        if self.says.keys() != set(panel.order):
            raise ValueError("the ensemble and its says must cover the same members")
        return _SoftPolicy(self, panel)

    def _board(self, priority: Sequence[str]) -> ClosedBoard | OpenBoard:
        if self.labels:
            return ClosedBoard(self.labels, self.bias, self.says, self.gains)
        return OpenBoard(self.bias[0], self.says, priority)


class _SoftPolicy(plugin.Policy):
    """Stops once no answers of the rest could change the likeliest label. With gains, it asks everyone."""

    def __init__(self, rule: Soft, panel: plugin.Panel) -> None:
        super().__init__(panel)
        self._rule, self.labels, self._board = rule, rule.labels, rule._board(panel.priority)
        self.reads_details = any(say.table for say in rule.says.values())

    @cached_property
    def _swings(self) -> Floats:
        return np.array([self._rule.says[name].worst_swings() for name in self.panel.order])

    @cached_property
    def _needed(self) -> list[list[list[float]]]:
        """[j][a][b]: the lead that a needs over b after j members."""
        needed = _MARGIN - np.cumsum(self._swings[::-1], axis=0)[::-1]
        return cast(list[list[list[float]]], (needed * ~np.eye(needed.shape[1], dtype=bool)).tolist())

    @cached_property
    def _reach(self) -> tuple[list[float], list[float]]:
        """The most that the first j members can add to a lead; and that less the least lead that ends it."""
        sway = np.cumsum(-self._swings.min(axis=(1, 2)))
        others = ~np.eye(self._swings.shape[1], dtype=bool)
        least = np.append(np.array(self._needed)[1:, others].min(axis=1), 0)
        return [0.0, *sway.tolist()], (sway - least + _MARGIN).tolist()

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        order, asked = self.panel.order, len(answers)
        if not asked:
            return self._opening
        if asked < len(order):
            heard = self._board.scores(answers)
            scores = heard or self._board.one({}).scores
            *_, second, top = sorted(scores)
            leader = scores.index(top) if self.labels else 0
            if heard is None or scores[leader] < max(map(add, scores, self._needed[asked][leader])):
                return self._next(asked, top - second)
        return plugin.Verdict(*self._board.one(answers)[:2])

    def _next(self, asked: int, lead: float) -> plugin.Ask:
        sway, reach = self._reach
        return plugin.Ask(self.panel.order[asked : bisect_left(reach, sway[asked] - lead, asked) + 1])

    @cached_property
    def _opening(self) -> plugin.Ask:
        *_, second, first = sorted(self._board.one({}).scores)
        return plugin.Ask(self.panel.order) if self._rule.gains else self._next(0, first - second)

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        order, rows = self.panel.order, np.arange(batch.examples)
        verdicts, count = empty_verdicts(batch.examples, self.labels), self._board.count(batch.examples)
        may_stop, spread = batch.metered and not self._rule.gains, np.ptp(self._rule.bias)
        for asked, name in enumerate(order, 1):
            if not rows.size:
                break
            count.add(name, batch.ask(name, rows))
            if asked == len(order):
                record(verdicts, rows, count.standing())
            elif may_stop and self._reach[1][asked - 1] + spread >= 0:
                settled = count.settled(np.array(self._needed[asked]))
                if (done := np.flatnonzero(settled)).size:
                    record(verdicts, rows[done], count.on(done).standing())
                    rows, count = rows[~settled], count.on(np.flatnonzero(~settled))
        return verdicts

    def orders(self) -> Iterable[Sequence[str]]:
        """By cost, to some power, for each unit of say in the vote."""
        say = dict(zip(self.panel.order, 1e-9 - self._swings.mean(axis=(1, 2)), strict=True))
        for power in (1, 0.5, 0) if len(say) <= 30 and not self._rule.gains else (1,):
            yield sorted(
                self.panel.priority,
                key={name: self.panel.costs[name] ** power / say[name] for name in say}.__getitem__,
            )
