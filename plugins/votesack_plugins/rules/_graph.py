"""A cascade that may branch, as it is saved. A state is the set of members that have been asked.

In a state, the vote gives a decision and its stopping score s. Each branch then predicts what asking its
member would gain, less the price of all further calls:

    gain = curve(s) + by_label[decision] · (1 − s)

With a forecast from the inputs, it goes on:

         + ( by_trait + by_trait_in_doubt · (1 − s) ) · traits − price · the member's forecast cost

The branch with the largest gain is taken if that passes `least_gain`, or if the last answer is missing.
"""

from itertools import zip_longest
from typing import Annotated, Self

from pydantic import Field, model_validator

from votesack import plugin
from votesack_plugins.rules._pick import Pick
from votesack_plugins.rules._score_table import Score, ScoreTable, Table, check_scoring
from votesack_plugins.rules._subset_vote import SubsetVote

TIE = 1e-10
"""Gains closer than this are equal, so that sums in another order take the same branch."""
LOTTERY_SPAN = 1e-4
"""Far below any gain that matters, so that a lottery only ranks examples that look alike."""

_Share = Annotated[float, Field(ge=0, le=1)]


def lottery_ticket(label: str | None) -> float:
    """What a lottery adds to the gain. It is drawn from the answer, whichever way `match` spells that."""
    return plugin.checksum_of(label or "") / 2**32 * LOTTERY_SPAN


class Branch(plugin.Config):
    ask: str
    curve: list[Score]
    """Its value at each of the state's knots. It is straight between them, and level beyond."""
    by_label: list[Score] = Field(default=[])
    by_trait: list[Score] = Field(default=[])
    by_trait_in_doubt: list[Score] = Field(default=[])


class Fork(plugin.Config):
    knots: list[Score] = Field(default=[])
    """Stopping scores, ascending."""
    branches: list[Branch] = Field(default=[])
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0


class State(Fork):
    vote: SubsetVote | None = None
    """Of all who have been asked."""
    pick: Pick | None = None
    """In place of a vote, where answers cannot be compared. Its score is the stopping score."""
    least_gain: Score = 0.0
    lottery: bool = False
    """Whether the gain includes a ticket from the first member's answer."""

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
    gains: Table = Field(default=[])
    """gains[truth][decision]. The highest expected gain decides; without gains, the likeliest label."""
    opening: list[str]
    """The members that are always asked."""
    routing: Fork | None = None
    """In place of an opening: the forecast decides who is asked first. The stopping score is 0 there."""
    states: list[State]
    paths: list[Path] = Field(default=[])
    """The commonest, for people to read. They decide nothing."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        size = len(self.labels)
        if len(set(self.labels)) < size or size == 1:
            raise ValueError("the labels must be distinct, and not just one")
        check_scoring(self.labels, self.evidence.values(), self.gains)
        for state in self.states:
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
            if any(own.ask in state.asked or state.asked | {own.ask} not in known for own in state.branches):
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

    def check_traits(self, traits: int) -> None:
        for branch in (branch for fork in self._forks for branch in fork.branches):
            if not len(branch.by_trait) == len(branch.by_trait_in_doubt) == traits:
                raise ValueError("a branch needs two figures for each trait of the forecast")
        for state in self.states:
            if state.pick:
                state.pick.check(traits)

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
        return ", then ".join(call + own for call, own in zip_longest(calls, sureness, fillvalue=""))
