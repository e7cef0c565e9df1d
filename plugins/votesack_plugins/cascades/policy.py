"""Serves a `Graph`: `step` for one example in plain Python, and `run` for many with arrays."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import (
    GAIN_TIE,
    LOTTERY_SPAN,
    ClosedTally,
    Evidence,
    Fork,
    Graph,
    OpenTally,
    State,
    lottery_ticket,
)
from votesack_plugins.forecasts.forecast import ForecastPolicy, Foreseen
from votesack_plugins.voting.soft import Soft
from votesack_plugins.voting.tally import (
    ClosedAccumulator,
    OpenAccumulator,
    Standing,
    empty_verdicts,
    first_true,
    record,
    stopping_score,
)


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


class _Steps(dict[frozenset[str], tuple[State, ClosedTally | OpenTally | None, list[_Branch]]]):
    """Each state as `step` needs it, made when it is first reached. A pick has no tally."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __missing__(
        self, asked: frozenset[str]
    ) -> tuple[State, ClosedTally | OpenTally | None, list[_Branch]]:
        graph = self._graph
        state = next(state for state in graph.states if state.asked == asked)
        tally: ClosedTally | OpenTally | None = None
        if state.vote and graph.labels:
            tally = ClosedTally(state.vote, graph.evidence, graph.labels, graph.gains)
        elif state.vote:
            tally = OpenTally(state.vote, graph.evidence)
        branches = [
            _Branch(plugin.Ask((own.ask,)), own.curve, dict(zip(graph.labels, own.by_label, strict=False)))
            for own in state.branches
        ]
        return self.setdefault(asked, (state, tally, branches))


class GraphPolicy(ForecastPolicy):
    def __init__(self, graph: Graph, panel: plugin.Panel) -> None:
        super().__init__(panel)
        if graph.evidence.keys() != set(panel.order):
            raise ValueError("the ensemble and its steps must cover the same members")
        self._graph = graph
        self._states = {state.asked: state for state in graph.states}
        self._gains = np.array(graph.gains) if graph.gains else None
        self._codes = {label: code for code, label in enumerate(graph.labels)}
        self.labels = graph.labels
        self.reads_details = any(table.table for table in graph.evidence.values())
        # Shared with the copies that are made for single examples.
        self._for_step = _Steps(graph)

    def orders(self) -> Iterable[Sequence[str]]:
        """The graph decides the order. This one lists the members as they first come up in it."""
        later = (branch.ask for state in self._graph.states for branch in state.branches)
        return [list(dict.fromkeys([*self._graph.opening, *later, *self.panel.order]))]

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        opening = self._graph.opening
        if not answers:
            return plugin.Ask(opening or [next(self._routed(np.arange(1)))[0]])
        state, tally, branches = self._for_step[frozenset(answers)]
        standing = tally.one(answers) if tally else self._picked(state, answers)
        if branches:
            gains = self._gains_for_one(state, branches, standing)
            best = max(gains)
            ticket = lottery_ticket(answers[next(iter(opening or answers))].label) if state.lottery else 0
            if best + ticket > state.least_gain or self._is_latest_missing(answers):
                chosen = 0
                while gains[chosen] < best - GAIN_TIE:
                    chosen += 1
                return branches[chosen].ask
        return plugin.Verdict(standing.decision, standing.confidence)

    def serves_any_answer(self, answers: Mapping[str, votesack.Answer], name: str) -> bool:
        state = self._states.get(frozenset([*answers, name]))
        has_rivals = any(answer.label is not None for answer in answers.values())
        return bool(state and state.pick and not state.branches and not has_rivals)

    def _picked(self, state: State, answers: Mapping[str, votesack.Answer]) -> Standing:
        assert state.pick is not None
        return state.pick.one(answers, self._graph.evidence, self._given.traits)

    @property
    def _given(self) -> Foreseen:
        assert self.foreseen is not None
        return self.foreseen

    def _is_latest_missing(self, answers: Mapping[str, votesack.Answer]) -> bool:
        """The opening's answers may arrive in any order, but all others come singly."""
        opening = self._graph.opening
        label = answers[opening[-1] if len(answers) == len(opening) else list(answers)[-1]].label
        return label not in self._codes if self._codes else label is None

    def _gains_for_one(self, state: State, branches: list[_Branch], standing: Standing) -> list[float]:
        knots = state.knots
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
        gains = [
            curve[below] + part * (curve[above] - curve[below]) + by_label.get(decision, 0) * doubt
            for _, curve, by_label in branches
        ]
        if self.foreseen is None:
            return gains
        return list((gains + self._foreseen_gains(state, np.arange(1), np.array([doubt]))[:, 0]).tolist())

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        verdicts = empty_verdicts(batch.examples, self.labels)
        groups = [_Group(np.arange(batch.examples), {})] if batch.examples else []
        for name in self._graph.opening:
            groups = self._asked(batch, name, groups) if groups else []
        if self._graph.routing:
            routed = self._routed(np.arange(batch.examples))
            groups = [own for name, rows in routed for own in self._asked(batch, name, [_Group(rows, {})])]
        while groups:
            waiting = defaultdict(list)
            for group in groups:
                for name, going_on in self._decided(batch, group, verdicts):
                    waiting[name].append(going_on)
            groups = [group for name, own in waiting.items() for group in self._asked(batch, name, own)]
        return verdicts

    def _routed(self, rows: Ints) -> Iterator[tuple[str, Ints]]:
        """Each member that is asked first, with its rows."""
        routing = self._graph.routing
        assert routing is not None
        gains = self._foreseen_gains(routing, rows, np.ones(len(rows)))
        gains += [branch.curve[:1] for branch in routing.branches]
        chosen = first_true(gains >= gains.max(axis=0) - GAIN_TIE)
        for place in np.flatnonzero(np.bincount(chosen)):
            yield routing.branches[place].ask, rows[chosen == place]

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
        if state.vote:
            standing = state.vote.many(group.heard, self._graph.gains)
        else:
            assert state.pick is not None
            standing = state.pick.many(group.heard, self._given.traits[group.rows])
        if not state.branches:
            record(verdicts, group.rows, standing)
            return
        gains = self._gains_for_many(state, standing, group.rows)
        best = gains.max(axis=0)
        first, *_ = heard = list(group.heard.values())
        goes_on = (best > state.least_gain) | (heard[-1].codes < 0)
        if state.lottery:
            close = np.flatnonzero(~goes_on & (best > state.least_gain - 2 * LOTTERY_SPAN))
            goes_on[close] = best[close] + _tickets(batch, first.codes[close]) > state.least_gain
        record(verdicts, group.rows, standing, ~goes_on)
        chosen = first_true(gains >= best - GAIN_TIE)
        for place, branch in enumerate(state.branches):
            if (places := np.flatnonzero(goes_on & (chosen == place))).size:
                yield branch.ask, group.take(places)

    def _gains_for_many(self, state: State, standing: Standing, rows: Ints) -> Floats:
        """Branches × examples."""
        scores = stopping_score(standing.confidence, standing.probabilities, self._gains)
        gains = np.array([np.interp(scores, state.knots, branch.curve) for branch in state.branches])
        for own, branch in zip(gains, state.branches, strict=True):
            if branch.by_label:
                own += np.append(branch.by_label, 0)[standing.decision] * (1 - scores)
        return gains if self.foreseen is None else gains + self._foreseen_gains(state, rows, 1 - scores)

    def _foreseen_gains(self, fork: Fork, rows: Ints, doubts: Floats) -> Floats:
        """Branches × examples: what the forecast adds."""
        foreseen = self._given.take(rows)
        return np.array(
            [
                foreseen.traits @ branch.by_trait
                + foreseen.traits @ branch.by_trait_in_doubt * doubts
                - fork.price * foreseen.cost(branch.ask)
                for branch in fork.branches
            ]
        )


def _tickets(batch: plugin.Batch, codes: Ints) -> Floats:
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([lottery_ticket(answer.label) for answer in batch.each(plugin.Answers(distinct))])[places]


# MERGED A router: it ranks the members for each example, and asks down that list until one answers.
#
# merit = forecast skill − price · forecast cost


def best_of(merits: Floats) -> Ints:
    """From members × examples. A tie goes to the first."""
    return first_true(merits >= merits.max(axis=0) - GAIN_TIE)


def ask_in_turn(merits: Floats, ask: Callable[[Ints, Ints], NDArray[np.bool_]]) -> None:
    """In each round, `ask` gets the open rows and each one's member, and says which of them answered."""
    rows = np.arange(merits.shape[1])
    for _ in range(len(merits)):
        chosen = best_of(merits)
        if not (still_open := np.flatnonzero(~ask(rows, chosen))).size:
            return
        rows, merits = rows[still_open], merits[:, still_open]
        merits[chosen[still_open], np.arange(len(rows))] = -np.inf


class RankingPolicy(ForecastPolicy):
    """Without a forecast it keeps to the order of `names`, which otherwise settles ties."""

    reads_details = False

    def __init__(self, panel: plugin.Panel, names: Sequence[str], price: float) -> None:
        super().__init__(panel)
        self._names = names
        self._price = price

    def orders(self) -> list[Sequence[str]]:
        return [self._names]

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        for name, answer in answers.items():
            if answer.label is not None:
                skill = None if self.foreseen is None else float(self.foreseen.skill(name)[0])
                return plugin.Verdict(name, skill)
        unasked = [name for name in self._names if name not in answers]
        if not unasked:
            return plugin.Verdict(None)
        return plugin.Ask([unasked[best_of(self._merits(unasked, 1))[0]]])

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        served, skill = np.full(batch.examples, -1), np.zeros(batch.examples)

        def ask(rows: Ints, chosen: Ints) -> NDArray[np.bool_]:
            for place in np.flatnonzero(np.bincount(chosen)).tolist():
                name, its_rows = self._names[place], rows[chosen == place]
                served[its_rows] = batch.ask(name, its_rows).values
                if self.foreseen:
                    skill[its_rows] = self.foreseen.skill(name)[its_rows]
            return served[rows] >= 0

        ask_in_turn(self._merits(self._names, batch.examples), ask)
        return plugin.Verdicts(served, skill if self.foreseen else None)

    def _merits(self, names: Sequence[str], examples: int) -> Floats:
        if (foreseen := self.foreseen) is None:
            return np.zeros((len(names), examples))
        return np.array([foreseen.skill(name) - self._price * foreseen.cost(name) for name in names])


# MERGED A cascade in one order, with a threshold at each step. Saved ensembles of format 2 hold this form.


class Step(plugin.Config):
    ask: str
    vote: Soft | None = None
    """How all who were asked so far decide. Without it, the next step follows in any case."""
    stop_at: float | None = None
    """The stopping score from which that decision stands. The last step needs none."""
    share: Annotated[float, Field(ge=0, le=1)]
    """Of the examples that it was learned from, those that came this far."""


def check_chain(chain: Sequence[Step]) -> None:
    last = chain[-1].vote
    for place, step in enumerate(chain, 1):
        asked = {earlier.ask for earlier in chain[:place]}
        if (
            last is None
            or len(asked) < place
            or (step.vote and (step.vote.says.keys() != asked or step.vote.labels != last.labels))
        ):
            raise ValueError("each step asks a new member, and its vote is of all so far, on the same labels")
        if place < len(chain) and (step.vote is None) != (step.stop_at is None):
            raise ValueError("before the last step, a vote and `stop_at` go together")


def chain_in_words(chain: Sequence[Step]) -> list[str]:
    lines, waiting = [], []
    for step in chain:
        waiting.append(step.ask)
        if step.vote is None:
            continue
        if step is chain[-1] or step.stop_at is None:
            outcome = "Decide."
        elif step.stop_at < -1:
            outcome = "Stop if it answers."
        elif step.vote.gains:
            outcome = f"Stop if the leading answer's expected regret is under {1 - step.stop_at:.3g}."
        else:
            outcome = f"Stop if the evidence so far makes one answer {step.stop_at:.1%} likely."
        lines.append(f"{step.share:6.1%} of the examples: ask {' and '.join(waiting)}. {outcome}")
        waiting = []
    return lines


class _Stage(NamedTuple):
    """The steps up to one with a vote."""

    ask: list[str]
    accumulator: ClosedAccumulator | OpenAccumulator
    stop_at: float | None
    gains: Floats | None


class ChainPolicy(plugin.Policy):
    def __init__(self, chain: Sequence[Step], panel: plugin.Panel) -> None:
        super().__init__(panel)
        self._order = [step.ask for step in chain]
        self._stages: dict[int, _Stage] = {}
        """By how many members have been asked before."""
        start = 0
        for end, step in enumerate(chain, 1):
            if vote := step.vote:
                self._stages[start] = _Stage(
                    ask=self._order[start:end],
                    accumulator=vote._accumulator(panel.priority),
                    stop_at=step.stop_at if end < len(chain) else None,
                    gains=np.array(vote.gains) if vote.gains else None,
                )
                self.labels = vote.labels
                start = end
        self._just_done = {start + len(stage.ask): stage for start, stage in self._stages.items()}
        self._known = set(self.labels)
        self.reads_details = any(step.vote._reads_soft_outputs for step in chain if step.vote)

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        if stage := self._just_done.get(len(answers)):
            label, confidence, _, chances = stage.accumulator.one(answers)
            latest = answers[stage.ask[-1]].label
            has_answered = latest in self._known if self._known else latest is not None
            score = confidence
            if stage.gains is not None:
                score = stopping_score(confidence, np.array(chances), stage.gains)
            if stage.stop_at is None or (score >= stage.stop_at and has_answered):
                return plugin.Verdict(label, confidence)
        return plugin.Ask(self._stages[len(answers)].ask)

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        rows = np.arange(batch.examples)
        heard: dict[str, plugin.Answers] = {}
        verdicts = empty_verdicts(batch.examples, self.labels)
        for stage in self._stages.values():
            if not rows.size:
                break
            heard |= {name: batch.ask(name, rows) for name in stage.ask}
            standing = stage.accumulator.batch(len(rows)).of(heard)
            final = np.ones(len(rows), dtype=bool)
            if stage.stop_at is not None:
                latest = heard[stage.ask[-1]].values
                scores = stopping_score(standing.confidence, standing.probabilities, stage.gains)
                has_answered = (latest >= 0) & (latest < np.intp(len(self.labels) or 2**31))
                final = (scores >= stage.stop_at) & has_answered
            record(verdicts, rows, standing, final)
            going_on = np.flatnonzero(~final)
            rows = rows[going_on]
            heard = {name: answers.take(going_on) for name, answers in heard.items()}
        return verdicts

    def orders(self) -> Iterable[Sequence[str]]:
        return [self._order]
