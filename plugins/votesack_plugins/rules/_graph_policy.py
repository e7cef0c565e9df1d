"""Serves a `Graph`: `step` for one example in plain Python, and `run` for many with arrays."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._batch_accumulators import (
    Standing,
    empty_verdicts,
    first_true,
    record,
    stopping_score,
)
from votesack_plugins.rules._graph import LOTTERY_SPAN, TIE, Graph, State, lottery_ticket
from votesack_plugins.rules._subset_vote import ClosedTally, Evidence, OpenTally


class _Branch(NamedTuple):
    """As `step` needs it."""

    ask: plugin.Ask
    curve: list[float]
    by_label: dict[str, float]


class _Group(NamedTuple):
    """Examples that have taken the same path."""

    rows: Ints
    heard: dict[str, Evidence]
    """In the order of asking."""

    def take(self, places: Ints) -> "_Group":
        return _Group(self.rows[places], {name: own.take(places) for name, own in self.heard.items()})


class GraphPolicy(plugin.Policy):
    def __init__(self, graph: Graph, panel: plugin.Panel) -> None:
        super().__init__(panel)
        self._graph = graph
        self._states = {state.asked: state for state in graph.states}
        self._gains = np.array(graph.gains) if graph.gains else None
        self._codes = {label: code for code, label in enumerate(graph.labels)}
        self.labels = graph.labels
        self.reads_details = any(table.table for table in graph.evidence.values())

    def orders(self) -> Iterable[Sequence[str]]:
        """The graph decides the order. This one lists the members as they first come up in it."""
        later = (branch.ask for state in self._graph.states for branch in state.branches)
        return [list(dict.fromkeys([*self._graph.opening, *later, *self.panel.order]))]

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        opening = self._graph.opening
        if not answers:
            return plugin.Ask(opening)
        state, tally, branches = self._for_step[frozenset(answers)]
        standing = tally.one(answers)
        if branches:
            gains = self._gains_for_one(state.knots, branches, standing)
            best = max(gains)
            ticket = lottery_ticket(answers[opening[0]].label) if state.lottery else 0
            if best + ticket > state.least_gain or self._is_latest_missing(answers):
                chosen = 0
                while gains[chosen] < best - TIE:
                    chosen += 1
                return branches[chosen].ask
        return plugin.Verdict(standing.decision, standing.confidence)

    def _is_latest_missing(self, answers: Mapping[str, votesack.Answer]) -> bool:
        """The opening's answers may arrive in any order, but all others come singly."""
        opening = self._graph.opening
        label = answers[opening[-1] if len(answers) == len(opening) else list(answers)[-1]].label
        return label not in self._codes if self._codes else label is None

    @cached_property
    def _for_step(self) -> dict[frozenset[str], tuple[State, ClosedTally | OpenTally, list[_Branch]]]:
        graph = self._graph
        return {
            asked: (
                state,
                ClosedTally(state.vote, graph.evidence, graph.labels, graph.gains)
                if graph.labels
                else OpenTally(state.vote, graph.evidence),
                [
                    _Branch(
                        plugin.Ask((own.ask,)), own.curve, dict(zip(graph.labels, own.by_label, strict=False))
                    )
                    for own in state.branches
                ],
            )
            for asked, state in self._states.items()
        }

    def _gains_for_one(self, knots: list[float], branches: list[_Branch], standing: Standing) -> list[float]:
        decision, score, _, probabilities = standing
        if self._gains is not None:
            score = float(stopping_score(score, np.array(probabilities), self._gains))
        above = bisect_right(knots, score)
        below = above - 1
        if 0 < above < len(knots):
            part = (score - knots[below]) / (knots[above] - knots[below])
        else:
            # Beyond the knots, a curve is level.
            below = above = max(below, 0)
            part = 0
        doubt = 1 - score
        return [
            curve[below] + part * (curve[above] - curve[below]) + by_label.get(decision, 0) * doubt
            for _, curve, by_label in branches
        ]

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        verdicts = empty_verdicts(batch.examples, self.labels)
        groups = [_Group(np.arange(batch.examples), {})] if batch.examples else []
        for name in self._graph.opening:
            groups = self._asked(batch, name, groups) if groups else []
        while groups:
            waiting = defaultdict(list)
            for group in groups:
                for name, going_on in self._decided(batch, group, verdicts):
                    waiting[name].append(going_on)
            groups = [group for name, own in waiting.items() for group in self._asked(batch, name, own)]
        return verdicts

    def _asked(self, batch: plugin.Batch, name: str, groups: list[_Group]) -> list[_Group]:
        """One question for all the groups, since a model answers a large batch more cheaply."""
        if len(groups) == 1:
            ((rows, heard),) = groups
            return [_Group(rows, {**heard, name: self._evidence(batch, name, rows)})]
        everyone = np.sort(np.concatenate([group.rows for group in groups]))
        evidence = self._evidence(batch, name, everyone)
        return [
            _Group(rows, {**heard, name: evidence.take(np.searchsorted(everyone, rows))})
            for rows, heard in groups
        ]

    def _evidence(self, batch: plugin.Batch, name: str, rows: Ints) -> Evidence:
        return Evidence.of(self._graph.evidence[name], batch.ask(name, rows))

    def _decided(
        self, batch: plugin.Batch, group: _Group, verdicts: plugin.Verdicts
    ) -> Iterator[tuple[str, _Group]]:
        """Records the examples that stop here. Yields the others, with the member that they go on to."""
        state = self._states[frozenset(group.heard)]
        standing = state.vote.many(group.heard, self._graph.gains)
        if not state.branches:
            record(verdicts, group.rows, standing)
            return
        gains = self._gains_for_many(state, standing)
        best = gains.max(axis=0)
        first, *_ = heard = list(group.heard.values())
        goes_on = (best > state.least_gain) | (heard[-1].codes < 0)
        if state.lottery:
            close = np.flatnonzero(~goes_on & (best > state.least_gain - 2 * LOTTERY_SPAN))
            goes_on[close] = best[close] + _tickets(batch, first.codes[close]) > state.least_gain
        record(verdicts, group.rows, standing, ~goes_on)
        chosen = first_true(gains >= best - TIE)
        for place, branch in enumerate(state.branches):
            if (places := np.flatnonzero(goes_on & (chosen == place))).size:
                yield branch.ask, group.take(places)

    def _gains_for_many(self, state: State, standing: Standing) -> Floats:
        """Branches × examples."""
        scores = stopping_score(standing.confidence, standing.probabilities, self._gains)
        gains = np.array([np.interp(scores, state.knots, branch.curve) for branch in state.branches])
        for own, branch in zip(gains, state.branches, strict=True):
            if branch.by_label:
                own += np.append(branch.by_label, 0)[standing.decision] * (1 - scores)
        return gains


def _tickets(batch: plugin.Batch, codes: Ints) -> Floats:
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([lottery_ticket(answer.label) for answer in batch.each(plugin.Answers(distinct))])[places]
