"""The rule `vote`: plurality, or a vote with weights by member and by label."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from votesack._data.answer import Answer
from votesack._data.labels import ABSTAIN
from votesack._data.types import Ints
from votesack._interfaces.rule import Ask, Batch, Panel, Policy, Rule, Verdict, Verdicts
from votesack._serve.single_tally import SingleTally
from votesack._serve.tally import WEIGHT_DECIMALS, Tally

MOST_LABELS = 256

_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


class Vote(Rule):
    """The label with the highest score wins. With no options, this is plurality.

    A vote for one of `labels` adds its row of the member's table to those labels' scores, which start at
    `bias`. A vote for any other label adds the member's weight to that label. Weights count to four
    decimals, so that sums are exact in any order.
    """

    kind: Literal["vote"] = "vote"
    ties: Literal["most-accurate", "lose"] = "most-accurate"
    """A tie goes to the label of the most accurate member among those tied, or gives no decision."""
    weights: dict[str, _Weight] | None = None
    """By member. Without them, each vote counts 1."""
    labels: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MOST_LABELS)] = Field(
        default=[]
    )
    bias: list[_Weight] = Field(default=[])
    tables: dict[str, list[list[_Weight]]] = Field(default={})
    """By member: tables[member][voted][scored]."""
    closed: bool = False
    """Whether a vote outside `labels` counts as an abstention."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        rows: list[Sized] = [
            self.bias,
            *self.tables.values(),
            *(row for table in self.tables.values() for row in table),
        ]
        if len(set(self.labels)) < len(self.labels) or any(len(row) != len(self.labels) for row in rows):
            raise ValueError("the labels must be distinct, with an entry each in the bias and the tables")
        if self.closed and not self.labels:
            raise ValueError("a closed vote needs labels")
        return self

    def bind(self, panel: Panel) -> Policy:
        covered: list[Collection[str]] = [] if self.weights is None else [self.weights]
        covered += [self.tables] if self.labels or self.tables else []
        if any(set(names) != set(panel.order) for names in covered):
            raise ValueError("the ensemble, its weights and its tables must cover the same members")
        return _VotePolicy(self, panel)


class _VotePolicy(Policy):
    """Asks in the panel's order, and stops once the rest cannot change the answer."""

    reads_details = False

    def __init__(self, rule: Vote, panel: Panel) -> None:
        super().__init__(panel)
        self._rule, self.labels = rule, rule.labels

    @cached_property
    def _tally(self) -> Tally:
        rule, order = self._rule, self.panel.order
        ranks = {name: rank for rank, name in enumerate(self.panel.priority)}
        return Tally(
            ranks=[ranks[name] for name in order],
            weights=[rule.weights[name] if rule.weights else 1 for name in order],
            bias=rule.bias,
            tables=[rule.tables[name] for name in order] if rule.labels else [],
            closed=rule.closed,
            ties_lose=rule.ties == "lose",
        )

    @cached_property
    def _single(self) -> SingleTally:
        return SingleTally(self._tally, self.labels)

    @cached_property
    def _opening(self) -> Ask:
        return Ask(self.panel.order[: self._single.outcome([])[2]])

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        order, asked = self.panel.order, len(answers)
        if not asked:
            return self._opening
        label, confidence, needed = self._single.outcome([answers[name].label for name in order[:asked]])
        return Ask(order[asked : asked + needed]) if needed else Verdict(label, confidence)

    def run(self, batch: Batch) -> Verdicts:
        tally, rows = self._tally, np.arange(batch.examples)
        if not batch.metered:
            codes = np.array([batch.ask(name, rows).values for name in self.panel.order])
            return self._verdicts(tally.outcome(codes)[0], codes)
        codes = np.full((len(self.panel.order), batch.examples), ABSTAIN, dtype=np.int32)
        decisions, sway = np.full(batch.examples, ABSTAIN), np.zeros(batch.examples, dtype=np.int64)
        for place, name in enumerate(self.panel.order):
            if not rows.size:
                break
            codes[place, rows] = answers = batch.ask(name, rows).values
            sway += tally.sway[place] * (answers != ABSTAIN)
            # A tally goes over all answers so far, so a large ensemble cannot afford one after each member.
            if (ripe := np.flatnonzero(sway >= tally.sway_needed[place])).size:
                decisions[rows[ripe]], final = tally.outcome(codes[: place + 1].take(rows[ripe], axis=1))
                rows, sway = np.delete(rows, ripe[final]), np.delete(sway, ripe[final])
        return self._verdicts(decisions, codes)

    def _verdicts(self, decisions: Ints, codes: Ints) -> Verdicts:
        """The scores of known labels are log probabilities. A label that is new gets no confidence."""
        if not (known := len(self.labels)):
            return Verdicts(decisions)
        scores = self._tally.scores(codes)
        chances = np.exp((scores - scores.max(axis=0)) / 10**WEIGHT_DECIMALS)
        chances /= chances.sum(axis=0)
        is_known = (decisions >= 0) & (decisions < known)
        confidence = np.where(is_known, chances.max(axis=0), np.nan)
        # The label that won a tie must be the likeliest.
        chances[decisions[is_known], is_known] *= 1 + 1e-12
        return Verdicts(decisions, confidence, chances.T)

    def orders(self) -> Iterable[Sequence[str]]:
        """By cost, to some power, for each unit of strength in the vote."""
        weights, costs = self._rule.weights, self.panel.costs
        strength = {name: abs(weights[name]) + 1e-9 if weights else 1 for name in costs}
        for power in (1, 0.5, 0.25, 0) if len(costs) <= 100 else (1,):
            yield sorted(
                self.panel.priority,
                key={name: costs[name] ** power / strength[name] for name in costs}.__getitem__,
            )

    def predicted_cost(self, accuracy: Mapping[str, float] | None) -> float | None:
        """For independent members and two labels, where asking ends once the lead passes those left."""
        if accuracy is None or self._rule.weights:
            return None
        undecided, spent = np.ones(1), 0.0
        for asked, name in enumerate(self.panel.order, start=1):
            spent += self.panel.costs[name] * undecided.sum()
            undecided = np.convolve(undecided, [1 - accuracy[name], accuracy[name]])
            undecided[np.abs(2 * np.arange(asked + 1) - asked) > len(self.panel.order) - asked] = 0
        return float(spent)
