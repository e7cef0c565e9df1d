"""The rule `cascade`: a graph whose states are the sets of members that have been asked.

In a state, their vote gives a decision and its stopping score s. Each branch then predicts what asking its
member would gain, less the price of all further calls:

    gain = curve(s) + by_label[decision] · (1 − s)

With a forecast, whose principal components are z, it goes on:

         + ( by_component + by_component_in_doubt · (1 − s) ) · z − price · the member's predicted cost

The branch with the largest gain is taken if that passes `least_gain`, or if the last answer is missing.
A chain is a graph with one branch in each state.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import zip_longest
from operator import not_
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.forecasts.forecast import Forecast, Loadings, Predicted, Score, WithComponents
from votesack_plugins.voting.tally import (
    TIE,
    Blend,
    Contribution,
    ScoreTable,
    SingleTally,
    Standing,
    SubsetVote,
    Table,
    TallyPolicy,
    check_scoring,
    first_true,
    first_within,
    stopping_score,
)

GAIN_TIE = 1e-10
"""Gains closer than this are equal, so that sums in another order take the same branch."""
LOTTERY_SPAN = 1e-4
"""Far below any gain that matters, so that a lottery only ranks examples that look alike."""

_Share = Annotated[float, Field(ge=0, le=1)]


class Prediction(WithComponents):
    """A member's score, from what is known once some members have answered.

        score = level + by_evidence · evidence + by_agreement · its `agreements` + slope · z
        slope = by_component + by_component_and_evidence · its evidence + by_component_if_backed if any agrees

    A member's evidence is what its confidence alone says about its own score.
    """

    level: Score
    by_evidence: list[Score]
    """For each member that has been asked, in the order of the pick."""
    by_component: list[Score] = Field(default_factory=list)
    by_component_and_evidence: list[Score] = Field(default_factory=list)
    by_agreement: list[Score] = Field(default_factory=list, exclude_if=not_)
    """Empty if answers are not compared."""
    by_component_if_backed: list[Score] = Field(default_factory=list, exclude_if=not_)


def predicted_scores(
    predictions: Collection[Prediction], evidence: Floats, agreement: Floats, components: Floats
) -> Floats:
    """Predictions × examples. They are for the first members of `evidence`, which is members × examples.

    `agreement` is their `agreements`, and `components` is examples × principal components.
    """

    def terms(field: str) -> Floats:
        return np.array([getattr(prediction, field) for prediction in predictions])

    scores = terms("level")[:, np.newaxis] + terms("by_evidence") @ evidence
    if components.size:
        scores += terms("by_component") @ components.T
        scores += terms("by_component_and_evidence") @ components.T * evidence[: len(predictions)]
    for own, prediction, agrees in zip(scores, predictions, agreement, strict=False):
        if prediction.by_agreement:
            own += prediction.by_agreement @ agrees
            own += agrees[0] * (components @ prediction.by_component_if_backed)
    return scores


def same_answers(heard: Sequence[Contribution]) -> NDArray[np.bool_]:
    """Members × members × examples: whether two different members gave the same answer."""
    fingerprints = np.array([np.where(said.codes < 0, -1, said.fingerprints) for said in heard])
    are_others = ~np.eye(len(heard), dtype=bool)[:, :, np.newaxis]
    return np.asarray((fingerprints[:, np.newaxis] == fingerprints) & (fingerprints >= 0) & are_others)


def agreements(heard: Sequence[Contribution]) -> Floats:
    """Members × terms × examples: whether any agrees with it; whether others agree more; and who agrees."""
    same = same_answers(heard)
    support = same.sum(axis=1, keepdims=True)
    return np.concatenate([support > 0, support < support.max(axis=0), same], axis=1, dtype=float)


class Pick(plugin.Config):
    """Where answers cannot be voted on, it serves the one whose predicted score is highest."""

    predictions: Annotated[dict[str, Prediction], Field(min_length=1)]
    """By member. A tie goes to the first."""

    @property
    def compares_answers(self) -> bool:
        return any(terms.by_agreement for terms in self.predictions.values())

    def check(self, components: int) -> None:
        size = len(self.predictions)
        for terms in self.predictions.values():
            shape = len(terms.by_evidence), len(terms.by_component), len(terms.by_component_and_evidence)
            compared = len(terms.by_agreement), len(terms.by_component_if_backed)
            if shape != (size, components, components) or compared not in ((0, 0), (size + 2, components)):
                raise ValueError(
                    "a prediction needs a figure for each member and for each principal component"
                )

    def many(self, heard: Mapping[str, Contribution], components: Floats) -> Standing:
        said = [heard[name] for name in self.predictions]
        codes, evidence = np.array([own.codes for own in said]), np.array([own.scores[0] for own in said])
        agreement = agreements(said) if self.compares_answers else evidence[:0]
        scores = predicted_scores(self.predictions.values(), evidence, agreement, components)
        scores[codes < 0] = -np.inf
        best = scores.max(axis=0)
        decisions = codes[first_true(scores >= best - TIE), np.arange(len(best))]
        return Standing(decisions, np.where(decisions < 0, 0, best))

    def one(
        self, answers: Mapping[str, votesack.Answer], tables: Mapping[str, ScoreTable], components: Floats
    ) -> Standing:
        names, heard = list(self.predictions), {}
        for place, name in enumerate(names):
            answer = answers[name]
            code, scores = (-1, [0.0]) if answer.label is None else (place, tables[name].one(answer, 0, ()))
            fingerprint = -1 if answer.fingerprint is None else answer.fingerprint
            heard[name] = Contribution(*map(np.array, ([code], [scores], [0], [fingerprint])))
        (place,), (score,), _ = self.many(heard, components)
        return Standing(None if place < 0 else names[place], float(score))


class Branch(WithComponents):
    """A member that may be asked next, and what that is predicted to gain."""

    ask: str
    curve: list[Score]
    """Its value at each of the state's knots. It is straight between them, and level beyond."""
    by_label: list[Score] = Field(default_factory=list)
    by_component: list[Score] = Field(default_factory=list)
    by_component_in_doubt: list[Score] = Field(default_factory=list)


class Fork(plugin.Config):
    knots: list[Score] = Field(default_factory=list)
    """Stopping scores, ascending."""
    branches: list[Branch] = Field(default_factory=list)
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


class State(Fork):
    vote: SubsetVote | None = None
    """Of all who have been asked."""
    pick: Pick | None = None
    """In place of a vote, where answers have scores. Its score is the stopping score."""
    least_gain: Score = 0.0
    lottery: bool = False
    """Whether the gain includes a ticket from the first member's answer."""
    tables: dict[str, ScoreTable] = Field(default_factory=dict, exclude_if=lambda tables: not tables)
    """From format 2: score tables in place of the graph's. A tie then goes to the most accurate member."""

    @property
    def asked(self) -> frozenset[str]:
        return frozenset(self.vote.weights if self.vote else self.pick.predictions if self.pick else ())


class Path(plugin.Config):
    """A way through the graph, as the examples that it was learned from took it."""

    asked: Annotated[list[str], Field(min_length=1)]
    share: _Share
    confidences: list[_Share]
    """The leading answer's median probability after the opening, and after each further member.

    Empty where scores are no chances.
    """


class Graph(plugin.Config):
    labels: list[Annotated[str, Field(min_length=1)]]
    """Any other answer abstains. Empty for an open set of labels."""
    evidence: dict[str, ScoreTable]
    """Each member's score table."""
    gains: Table = Field(default_factory=list)
    """gains[truth][decision]. The highest expected gain decides; without gains, the likeliest label."""
    opening: list[str]
    """The members that are always asked."""
    routing: Fork | None = None
    """In place of an opening: the forecast decides who is asked first. The stopping score is 0 there."""
    states: list[State]
    paths: list[Path] = Field(default_factory=list)
    """The commonest, for people to read. They decide nothing."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.labels)
        if len(set(self.labels)) < size or size == 1:
            raise ValueError("the labels must be distinct, and not just one")
        check_scoring(self.labels, self.evidence.values(), self.gains)
        for state in self.states:
            check_scoring(self.labels, state.tables.values(), [])
            if state.tables.keys() != (state.asked if self.states[0].tables else set()):
                raise ValueError("all states must have tables for their own members, or else none")
            if (state.vote is None) != self.picks or (state.pick is None) == self.picks:
                raise ValueError("all states must have a vote, or else all a pick")
            if state.vote:
                state.vote.check(self.labels)
            elif self.labels:
                raise ValueError("picks do not go with labels")
        for fork in self._forks:
            if fork.knots != sorted(set(fork.knots)) or (fork.branches and not fork.knots):
                raise ValueError("a state with branches needs knots, which must ascend")
            for branch in fork.branches:
                if len(branch.curve) != len(fork.knots) or len(branch.by_label) not in (0, size):
                    raise ValueError("a branch needs a value for each knot, and for each label or for none")
        return self

    @model_validator(mode="after")
    def _states_connect(self) -> Self:
        known = {state.asked for state in self.states}
        if len(known) < len(self.states) or not all(asked <= self.evidence.keys() for asked in known):
            raise ValueError("each state must be another set of the members that have a score table")
        if self.routing:
            firsts = {frozenset([branch.ask]) for branch in self.routing.branches}
            if self.opening or not firsts or not firsts <= known:
                raise ValueError("the routing takes the opening's place, and must lead to states")
        elif frozenset(self.opening) not in known or len(set(self.opening)) < len(self.opening):
            raise ValueError("the opening must name the members of a state")
        for state in self.states:
            if any(way.ask in state.asked or state.asked | {way.ask} not in known for way in state.branches):
                raise ValueError("each branch must ask a new member, and lead to a state")
        return self

    @property
    def picks(self) -> bool:
        return any(state.pick for state in self.states)

    @property
    def has_prices(self) -> bool:
        return self.routing is not None or any(state.price for state in self.states)

    @property
    def _forks(self) -> list[Fork]:
        return [*self.states, *([self.routing] if self.routing else [])]

    def check_components(self, components: int) -> None:
        for branch in (branch for fork in self._forks for branch in fork.branches):
            if not len(branch.by_component) == len(branch.by_component_in_doubt) == components:
                raise ValueError("a branch needs two figures for each principal component of the forecast")
        for state in self.states:
            if state.pick:
                state.pick.check(components)

    def in_words(self) -> list[str]:
        lines = [f"{path.share:6.1%}  {self._calls_on(path)}" for path in self.paths]
        rest = 1 - sum(path.share for path in self.paths)
        if lines and rest >= 0.0005:
            lines.append(f"{rest:6.1%}  other paths")
        if lines:
            sureness = ", and how sure the leading answer typically is" if self.paths[0].confidences else ""
            lines.insert(0, f"The paths that the given examples take{sureness}:")
        if self.routing:
            lines.append("The inputs decide who is asked first.")
        if any(len(state.branches) > 1 for state in self.states):
            lines.append("The answers so far decide who is asked next.")
        if any(state.lottery for state in self.states):
            lines.append("Among examples that look alike, a hash of the first answer draws lots.")
        return lines

    def _calls_on(self, path: Path) -> str:
        at_once = max(len(self.opening), 1)
        calls = [" and ".join(path.asked[:at_once]), *path.asked[at_once:]]
        sureness = [f" ({min(confidence, 0.99):.0%})" for confidence in path.confidences]
        return ", then ".join(call + figure for call, figure in zip_longest(calls, sureness, fillvalue=""))


class CascadeRule(plugin.Rule):
    """By the answers so far, it chooses the next member or stops. It never stops on a missing answer."""

    kind: Literal["cascade"] = "cascade"
    graph: Graph
    """For each set of members that may have been asked: their vote, and whom to ask next."""

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, options: Any) -> Any:
        if not isinstance(options, dict) or "chain" not in options or "graph" in options:
            return options
        others = {name: value for name, value in options.items() if name != "chain"}
        try:
            return others | {"graph": _graph_of_chain(options["chain"])}
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ValueError("each step of a chain needs a member, and a vote needs `stop_at`") from None

    @model_validator(mode="after")
    def _needs_no_forecast(self) -> Self:
        if self.graph.picks or self.graph.has_prices:
            raise ValueError("this graph needs a forecast, which the rules `informed` and `router` have")
        self.graph.check_components(0)
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        return GraphPolicy(self.graph, panel)

    def steps(self) -> list[str]:
        return self.graph.in_words()


class _Node:
    """A state or the routing, in the shape that serving needs."""

    def __init__(self, fork: Fork, graph: Graph, forecast: Forecast | None) -> None:
        self.names = [branch.ask for branch in fork.branches]
        self._fork = fork
        self._gains = np.array(graph.gains) if graph.gains else None
        self._terms = [
            (branch.curve, dict(zip(graph.labels, branch.by_label, strict=False))) for branch in fork.branches
        ]
        if forecast and self.names:
            self._loadings = Loadings.of(forecast.members[name] for name in self.names)
            self._by_component = np.array([branch.by_component for branch in fork.branches])
            self._in_doubt = np.array([branch.by_component_in_doubt for branch in fork.branches])

    def gains(self, standing: Standing, predicted: Predicted | None) -> Floats:
        """What each branch is predicted to gain, as branches × examples."""
        scores = stopping_score(standing.confidence, standing.probabilities, self._gains)
        gains = np.array([np.interp(scores, self._fork.knots, way.curve) for way in self._fork.branches])
        for gain, branch in zip(gains, self._fork.branches, strict=True):
            if branch.by_label:
                gain += np.append(branch.by_label, 0)[standing.decision] * (1 - scores)
        return gains if predicted is None else gains + self.predicted_gains(predicted, 1 - scores)

    def gains_for_one(self, standing: Standing, predicted: Predicted | None) -> list[float]:
        """`gains` in plain Python, which halves the time of `decide`."""
        knots = self._fork.knots
        decision, score, probabilities = standing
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
            for curve, by_label in self._terms
        ]
        if predicted is None:
            return gains
        return list((gains + self.predicted_gains(predicted, doubt)[:, 0]).tolist())

    def predicted_gains(self, predicted: Predicted, doubts: Floats | float) -> Floats:
        """What the forecast adds, as branches × examples."""
        components = predicted.components.T
        gains = self._by_component.dot(components) + self._in_doubt.dot(components) * doubts
        return np.asarray(gains - self._fork.price * predicted.cost(self._loadings))

    def split(self, group: "_Group", chosen: Ints) -> Iterator[tuple[str, "_Group"]]:
        """Each member that is asked next, with the examples that chose its branch. −1 chooses none."""
        for place, name in enumerate(self.names):
            if (places := np.flatnonzero(chosen == place)).size:
                yield name, group.take(places)


class _Group(NamedTuple):
    """Examples that have taken the same path."""

    rows: Ints
    heard: dict[str, Any]
    """In the order of asking, each member's `Contribution`; or its answers, if states have tables."""

    def take(self, places: Ints) -> "_Group":
        return _Group(self.rows[places], {name: said.take(places) for name, said in self.heard.items()})


class GraphPolicy(TallyPolicy):
    """Walks a graph: `step` with one example, and `fill` with groups of examples."""

    asks_in_groups = False

    def __init__(
        self,
        graph: Graph,
        panel: plugin.Panel,
        forecast: Forecast | None = None,
        blends: Mapping[str, Blend] | None = None,
    ) -> None:
        super().__init__(panel, graph.labels, graph.evidence, forecast, blends)
        self.reads_details |= any(table.table for state in graph.states for table in state.tables.values())
        self.compares_answers = any(
            state.pick.compares_answers or state.lottery for state in graph.states if state.pick
        )
        self._graph = graph
        self._known = set(graph.labels)
        self._routing = _Node(graph.routing or Fork(), graph, forecast)
        self._levels = np.array([way.curve[:1] for way in graph.routing.branches] if graph.routing else [])
        self._states = {state.asked: state for state in graph.states}
        # Each state is prepared when it is first reached. The copies for single examples share that.
        self._reached = cache(self._prepared)

    @property
    def _components(self) -> Floats:
        assert self.predicted is not None
        return self.predicted.components

    def _prepared(self, asked: frozenset[str]) -> tuple[State, _Node, SingleTally | None]:
        graph, state = self._graph, self._states[asked]
        if state.vote and state.tables:
            weights = {name: state.vote.weights[name] for name in self.panel.priority if name in asked}
            state = state.model_copy(update={"vote": state.vote.model_copy(update={"weights": weights})})
        tables = state.tables or graph.evidence
        tally = SingleTally(state.vote, tables, graph.labels, graph.gains) if state.vote else None
        return state, _Node(state, graph, self.forecast), tally

    def orders(self) -> Iterable[Sequence[str]]:
        """The graph decides the order. This one lists the members as they first come up in it."""
        later = (branch.ask for state in self._graph.states for branch in state.branches)
        return [list(dict.fromkeys([*self._graph.opening, *later, *self.panel.order]))]

    def serves_any_answer(self, answers: Mapping[str, votesack.Answer], name: str) -> bool:
        state = self._states.get(frozenset([*answers, name]))
        is_last = state is not None and state.pick is not None and not state.branches
        return is_last and all(answer.label is None for answer in answers.values())

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        opening = self._graph.opening
        if not answers:
            return plugin.Ask(opening or [self._routing.names[best_for_one(self._first_gains())]])
        state, node, tally = self._reached(frozenset(answers))
        if tally:
            standing = tally.standing(*tally.scores(self.blended(answers)))
        else:
            assert state.pick is not None
            standing = state.pick.one(answers, self._graph.evidence, self._components)
        if node.names:
            # The opening's answers may arrive in any order, but all others come singly.
            latest = answers[opening[-1] if len(answers) == len(opening) else list(answers)[-1]].label
            is_missing = latest not in self._known if self._known else latest is None
            gains = node.gains_for_one(standing, self.predicted)
            first, ticket = answers[next(iter(opening or answers))], 0.0
            if state.lottery:
                ticket = ticket_from(first.fingerprint or 0) if state.pick else lottery_ticket(first.label)
            if is_missing or max(gains) + ticket > state.least_gain:
                return plugin.Ask([node.names[first_within(gains, GAIN_TIE)]])
        return self.verdict(standing.decision, standing.confidence)

    def probabilities(self, heard: Mapping[str, votesack.Answer]) -> Sequence[float] | None:
        tally = self._reached(frozenset(heard))[2]
        return tally.probabilities(self.blended(heard)) if tally else None

    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        groups = [_Group(np.arange(batch.examples), {})]
        for name in self._graph.opening:
            groups = self._asked(batch, name, groups)
        if self._graph.routing:
            routed = self._routing.split(groups[0], best_of(self._first_gains()))
            groups = [group for name, part in routed for group in self._asked(batch, name, [part])]
        while groups:
            waiting = defaultdict(list)
            for group in groups:
                for name, going_on in self._decided(batch, group, verdicts):
                    waiting[name].append(going_on)
            groups = [group for name, parts in waiting.items() for group in self._asked(batch, name, parts)]

    def _first_gains(self) -> Floats:
        """The routing's branches × examples. With no answer yet, the stopping score is 0."""
        assert self.predicted is not None
        return np.asarray(self._routing.predicted_gains(self.predicted, 1) + self._levels)

    def _asked(self, batch: plugin.Batch, name: str, groups: list[_Group]) -> list[_Group]:
        """The groups with this member's answers. It gets one question, since a large batch is cheaper."""
        everyone = np.sort(np.concatenate([group.rows for group in groups]), kind="stable")
        said: Any = self.ask(batch, name, everyone)
        if not self._graph.states[0].tables:
            said = Contribution.of(self._graph.evidence[name], said)
        if len(groups) == 1:
            return [_Group(everyone, groups[0].heard | {name: said})]
        return [
            _Group(rows, heard | {name: said.take(everyone.searchsorted(rows))}) for rows, heard in groups
        ]

    def _decided(
        self, batch: plugin.Batch, group: _Group, verdicts: plugin.Verdicts
    ) -> Iterator[tuple[str, _Group]]:
        """Writes the verdicts of the examples that stop here. Yields the others, with their next member."""
        rows, heard = group
        predicted = self.predicted.take(rows) if self.predicted else None
        state, node, _ = self._reached(frozenset(heard))
        if state.tables:
            heard = {name: Contribution.of(state.tables[name], answers) for name, answers in heard.items()}
        if state.vote:
            standing = state.vote.many(heard, self._graph.gains)
        else:
            assert state.pick is not None
            standing = state.pick.many(heard, self._components[rows])
        if not node.names:
            standing.write(verdicts, rows)
            return
        gains = node.gains(standing, predicted)
        best = gains.max(axis=0)
        first, *_ = in_turn = list(heard.values())
        goes_on = (best > state.least_gain) | (in_turn[-1].codes < 0)
        if state.lottery:
            close = np.flatnonzero(~goes_on & (best > state.least_gain - 2 * LOTTERY_SPAN))
            tickets = (
                ticket_from(first.fingerprints[close]) if state.pick else _tickets(batch, first.codes[close])
            )
            goes_on[close] = best[close] + tickets > state.least_gain
        standing.write(verdicts, rows, ~goes_on)
        yield from node.split(group, np.where(goes_on, first_true(gains >= best - GAIN_TIE), -1))


def best_of(gains: Floats) -> Ints:
    """The row with the largest gain in each column. A tie goes to the first."""
    return first_true(gains >= gains.max(axis=0) - GAIN_TIE)


def best_for_one(gains: Floats) -> int:
    """`best_of` a single column."""
    return first_within(gains.ravel().tolist(), GAIN_TIE)


def lottery_ticket(label: str | None) -> float:
    """What a lottery adds to the gain. It is drawn from the answer, whichever way `match` spells that."""
    return float(ticket_from(plugin.checksum_of(label or "")))


# For batches, where each budget and each fold draws from the same answers.
cached_ticket = lru_cache(2**13)(lottery_ticket)


def ticket_from(hashes: Any) -> Any:
    """The same from one or many hashes of 32 bits, with −1 for none."""
    return hashes * (hashes > 0) / 2**32 * LOTTERY_SPAN


def _tickets(batch: plugin.Batch, codes: Ints) -> Floats:
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([cached_ticket(answer.label) for answer in batch.each(plugin.Answers(distinct))])[places]


def _graph_of_chain(chain: list[dict[str, Any]]) -> dict[str, Any]:
    """Format 2 held a cascade as steps, each with a member, perhaps a vote of all so far, and a threshold."""
    names = [step["ask"] for step in chain]
    voting = [place for place, step in enumerate(chain) if step.get("vote")]
    states = []
    for place in range(voting[0], len(chain)):
        # A step without a vote always goes on, so the next vote can stand in.
        vote = chain[min(later for later in voting if later >= place)]["vote"]
        tables = {name: vote["says"][name] for name in names[: place + 1]}
        state: dict[str, Any] = {"tables": tables}
        state["vote"] = {"weights": dict.fromkeys(tables, 1), "bias": vote["bias"]}
        if place + 1 < len(chain):
            # No stopping score passes 1. The gain is above 0 just where the score is below the threshold.
            threshold = min(max(chain[place]["stop_at"], -1e5), 2) if place in voting else 2
            state["knots"] = [threshold - 1, threshold]
            state["branches"] = [{"ask": names[place + 1], "curve": [1, 0]}]
        states.append(state)
    scoring = {"labels": vote["labels"], "gains": vote.get("gains", []), "evidence": tables}
    return scoring | {"opening": names[: voting[0] + 1], "states": states}
