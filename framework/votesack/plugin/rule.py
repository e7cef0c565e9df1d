"""The rule interface, and `vote`, the default rule.

Given the answers so far, a rule decides, or says whom to ask next. It does no I/O.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from operator import add
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack.data.answer import ABSTAIN, Answer, Answers, Point
from votesack.data.examples import Inputs
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.registry import Component

MOST_LABELS = 256
# A vote's weights count to four decimals.
_SCALE = 10**4
_CELLS_AT_ONCE = 1_000_000
_NEVER = -(2**60)

_Label = Annotated[str, Field(min_length=1)]
_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


@dataclass(frozen=True)
class Panel:
    """The members that a rule may ask.

    Attributes:
        costs: By name, in the pool's order.
        priority: The names by falling accuracy.
        order: The names in the order of asking that costs least.
    """

    costs: Mapping[str, float]
    priority: Sequence[str]
    order: Sequence[str]


class Ask(NamedTuple):
    """Members that are all needed, whatever any of them answers. They may be asked at once."""

    names: Sequence[str]


class Verdict(NamedTuple):
    """A label or a point, or None for no decision; and the rule's own idea of the chance that it is right."""

    label: str | Point | None
    confidence: float | None = None


@dataclass(frozen=True)
class Verdicts:
    """A rule's decisions on a batch.

    Attributes:
        values: Label codes or points, like `Answers.values`.
        probabilities: Rows × the policy's `labels`, if it has calibrated ones.
    """

    values: NDArray[Any]
    confidence: Floats | None = None
    probabilities: Floats | None = None


class Batch(ABC):
    """Many examples, whose answers a policy asks for member by member.

    Attributes:
        examples: The number of rows.
        metered: Whether questions count. If not, a policy may ask everyone where that is quicker.
        inputs: For a policy that reads any, its columns.
    """

    examples: int
    metered: bool
    inputs: Inputs | None = None

    @abstractmethod
    def ask(self, name: str, rows: Ints) -> Answers:
        """The member's answers on these rows, which ascend. The policy's `labels` have the first codes."""

    @abstractmethod
    def each(self, answers: Answers) -> list[Answer]:
        """The same answers one by one, as `Policy.step` takes them."""

    @abstractmethod
    def joined(self, verdicts: Sequence[Verdict]) -> Verdicts:
        """A verdict for each row, as arrays."""


class Policy(ABC):
    """A rule bound to its members. It keeps no state between calls, so threads can share it."""

    labels: Sequence[str] = ()
    """The labels that it knows, if it knows any."""

    reads_details: bool = True
    """Whether it looks at confidences or probabilities. If not, their columns are left unread."""

    compares_answers: bool = False
    """For a rule that takes anything: whether it reads `Answer.fingerprint`, to see who agrees."""

    draws_lots: bool = False
    """Whether it reads `Inputs.tickets`. It must keep to its budget without them too."""

    asks_in_groups: bool = True
    """Whether an `Ask` after the first may name several members. If not, its latency is quicker to count."""

    input_featurizers: Mapping[str, Featurizer] = MappingProxyType({})
    """The input columns that it reads, each with its fitted featurizer."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel

    def for_example(self, inputs: Inputs) -> "Policy":
        """If it reads inputs: the policy whose `step` is for the one example in these columns."""
        return self

    @abstractmethod
    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        """Given the answers of all who were asked so far: whom to ask next, or the decision."""

    def run(self, batch: Batch) -> Verdicts:
        """`step` for a whole batch. Override it only to be faster: it must ask and decide the same."""
        heard: list[dict[str, Answer]] = [{} for _ in range(batch.examples)]
        verdicts, rows = [Verdict(None)] * batch.examples, list(range(batch.examples))
        inputs = batch.inputs if self.input_featurizers or self.draws_lots else None
        policies = [self.for_example(inputs.take(np.array([row]))) if inputs else self for row in rows]
        while rows:
            questions = defaultdict(list)
            for row in rows:
                step = checked_step(policies[row], heard[row])
                if isinstance(step, Verdict):
                    verdicts[row] = step
                else:
                    for turn, name in enumerate(step.names):
                        questions[turn, name].append(row)
            for (_, name), asked in sorted(questions.items()):
                for row, answer in zip(asked, batch.each(batch.ask(name, np.array(asked))), strict=True):
                    heard[row][name] = answer
            rows = sorted(set().union(*questions.values()))
        return batch.joined(verdicts)

    def probabilities(self, heard: Mapping[str, Answer]) -> Sequence[float] | None:
        """After the answers that led to its verdict: the chance of each of its `labels`, as `run` gives it.

        The rules of a learner that honours `require` need it, since the threshold goes by these.
        """
        return None

    def summary(self, inputs: Inputs) -> Floats | None:
        """All that it takes from the inputs, as examples × a few numbers, which a log keeps in their place.

        A policy that gives one must decide the same when `inputs.summary` brings it back.
        """
        return None

    def serves_any_answer(self, answers: Mapping[str, Answer], name: str) -> bool:
        """Whether, after these answers, any answer by this member is the decision, whatever its confidence.

        Its tokens can then be streamed. A policy that does not read details need not say.
        """
        return False

    def orders(self) -> Iterable[Sequence[str]]:
        """Orders of asking that are worth a try. The cheapest on the recorded votes becomes `panel.order`."""
        return [self.panel.order]

    def asked_in(self, orders: Sequence[Sequence[str]], batch: Batch) -> Ints | None:
        """Orders × examples: how many members it would ask. With None, it is run in each order."""
        return None

    def predicted_cost(self, accuracy: Mapping[str, float] | None) -> float | None:
        """The mean cost of a decision, where no votes show it. None if that is not known."""
        return None


class Rule(Component):
    """How an ensemble decides. Its options are saved with the ensemble."""

    role: ClassVar[str] = "rule"

    takes: ClassVar[Literal["labels", "points", "anything"]] = "labels"
    """What the members answer with.

    A rule that takes "anything" never sees the answers themselves. Each comes to it with its member's name
    for a label, and the verdict names the member whose answer is served whole.
    """

    @abstractmethod
    def bind(self, panel: Panel) -> Policy:
        """The policy for these members. Raise a ValueError if the options are about other members."""

    def steps(self) -> list[str]:
        """How it decides, in a few plain sentences for the command line; none if that needs no telling."""
        return []


def checked_step(policy: Policy, answers: Mapping[str, Answer]) -> Ask | Verdict:
    """The policy's step. One that asked twice would never end, and one that asked a stranger overspend."""
    step = policy.step(answers)
    if isinstance(step, Verdict):
        return step
    names = step.names if isinstance(step, Ask) else ()
    if not (0 < len(names) == len(policy.panel.costs.keys() & names) and answers.keys().isdisjoint(names)):
        raise VotesackError(
            f"{type(policy).__name__}.step gave {quoted(step)}; it must give a Verdict, or Ask for a list of "
            "members of the ensemble that have not answered yet"
        )
    return step


def rounds_of(policy: Policy, answers: Mapping[str, Answer]) -> tuple[list[Sequence[str]], Verdict]:
    """Given everyone's answers: whom the policy would ask at each step, and its verdict on just theirs."""
    rounds: list[Sequence[str]] = []
    heard: dict[str, Answer] = {}
    while isinstance(step := checked_step(policy, heard), Ask):
        rounds.append(step.names)
        heard |= {name: answers[name] for name in step.names}
    return rounds, step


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
    labels: Annotated[list[_Label], Field(max_length=MOST_LABELS)] = Field(default=[])
    bias: list[_Weight] = Field(default=[])
    tables: dict[str, list[list[_Weight]]] = Field(default={})
    """By member: tables[member][voted][scored]."""
    closed: bool = False
    """Whether a vote outside `labels` counts as an abstention."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        tables = self.tables.values()
        rows: list[Sized] = [self.bias, *tables, *(row for table in tables for row in table)]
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
        self._rule = rule
        self.labels = rule.labels

    @cached_property
    def _tally(self) -> "_Count":
        return _Count(self._rule, self.panel)

    @cached_property
    def _single(self) -> "_SingleCount":
        return _SingleCount(self._tally, self.labels)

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
        """The decisions, with known labels' scores as log probabilities. A new label gets no confidence."""
        if not (known := len(self.labels)):
            return Verdicts(decisions)
        scores = self._tally.scores(codes)
        chances = np.exp((scores - scores.max(axis=0)) / _SCALE)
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
            price = {name: costs[name] ** power / strength[name] for name in costs}
            yield sorted(self.panel.priority, key=price.__getitem__)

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


class _Count:
    """Counts a `Vote` on the first members' answers, and says whether the rest could change it.

        score[k] = bias[k] + Σ_m table_m[member m's answer, k]

    The leader is certain once its lead over each rival is more than the unasked members can take from it.
    Scores are whole numbers, so that ties are exact. Members stand in the order of asking. Answers are
    codes, of which the rule's own labels have the first.
    """

    def __init__(self, rule: Vote, panel: Panel) -> None:
        rank_of = {name: rank for rank, name in enumerate(panel.priority)}
        self.closed = rule.closed
        self.ties_lose = rule.ties == "lose"
        self.ranks = np.array([rank_of[name] for name in panel.order])
        self.weights = _whole([rule.weights[name] if rule.weights else 1 for name in panel.order])
        self.bias = _whole(rule.bias)
        known = self._known = len(rule.labels)
        # The last row is for an abstention or an unknown label, and adds nothing.
        self.tables = np.zeros((len(panel.order), known + 1, known), dtype=np.int64)
        if known:
            self.tables[:, :known] = _whole([rule.tables[name] for name in panel.order])

    def scores(self, codes: Ints) -> Ints:
        """Known labels × examples, from the first members' answers."""
        scores = np.tile(self.bias, (codes.shape[1], 1))
        for table, votes in zip(self.tables, np.minimum(codes, self._known, dtype=np.intp), strict=False):
            scores += table.take(votes, axis=0)
        return np.ascontiguousarray(scores.T)

    def outcome(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """From the first members' answers, by example: the leading code or −1, and whether it is final."""
        step = max(1, _CELLS_AT_ONCE // (len(codes) + self._known))
        parts = (codes[:, start : start + step] for start in range(0, codes.shape[1] or 1, step))
        decisions, final = zip(*map(self._outcome, parts), strict=True)
        return np.concatenate(decisions), np.concatenate(final)

    def _outcome(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """`outcome` from the known labels' scores, at over twice the speed of the full count.

        That is left for the examples with ties, new labels or silence.
        """
        if not (known := self._known):
            is_complete = len(codes) == len(self.ranks)
            return self._by_majority(codes) if is_complete else self._in_full(codes)
        scores, highest = self.scores(codes), codes.max(axis=0).astype(np.intp)
        top = scores.max(axis=0)
        leads = top - scores
        decision, final = leads.argmin(axis=0), np.ones(len(top), dtype=bool)
        odd = (highest < 0) | (highest >= known) | ((leads == 0).sum(axis=0, dtype=np.int16) > 1)
        if len(codes) < len(self.ranks):
            swings = self.worst_swings[len(codes)].T.take(decision, axis=1)
            leads += swings[:known]
            leads[decision, np.arange(len(top))] = 1 if self.closed else top + swings[known]
            margin = leads.min(axis=0)
            final, odd = margin > 0, odd | (margin == 0)
        if odd.any():
            decision[odd], final[odd] = self._in_full(codes[:, odd])
        return decision, final

    def _by_majority(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """`outcome`, three times faster where the heaviest member has over half the weight behind it."""
        decision = codes[self.weights.argmax()].astype(np.int64)
        support = sum((votes == decision) * weight for votes, weight in zip(codes, self.weights, strict=True))
        if (odd := (2 * support <= np.abs(self.weights).sum()) | (decision < 0)).any():
            decision[odd] = self._in_full(codes[:, odd])[0]
        return decision, np.ones(len(decision), dtype=bool)

    def _in_full(self, codes: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Counts in slots × examples, with each slot's label and the best rank among its backers."""
        asked, rows, known = len(codes), np.arange(codes.shape[1]), self._known
        nobody = len(self.ranks)
        if self.closed:
            codes = np.where(codes < known, codes, ABSTAIN)
        slots = _slots(codes.astype(np.int64), known)
        # Two slots are spare: one for a label that nobody has given yet, and the last for abstentions.
        width = int(slots.max(initial=known - 1)) + 3
        scores = np.zeros((width, len(rows)), dtype=np.int64)
        backer = np.full(scores.shape, nobody)
        label = np.full(scores.shape, ABSTAIN)
        label[:known] = np.arange(known)[:, np.newaxis]
        scores[:known] = self.bias[:, np.newaxis]
        for member in np.argsort(-self.ranks[:asked]):
            slot = slots[member]
            if known:
                scores[:known] += self.tables[member, np.minimum(slot, known)].T
            scores[slot, rows] += self.weights[member] * (slot >= known)
            backer[slot, rows], label[slot, rows] = self.ranks[member], codes[member]
        scores, backer, label = scores[:-1], backer[:-1], label[:-1]

        standing = np.where(label >= 0, scores, _NEVER)
        tied = standing == standing.max(axis=0)
        leader = np.where(tied, backer, nobody + 1).argmin(axis=0)
        undecided = (codes < 0).all(axis=0) | (self.ties_lose & (tied.sum(axis=0) > 1))
        decision = np.where(undecided, ABSTAIN, label[leader, rows])
        if asked == nobody:
            return decision, np.ones(len(rows), dtype=bool)

        rivals = np.arange(len(scores))[:, np.newaxis]
        swing = self.worst_swings[asked][np.minimum(leader, known), np.minimum(rivals, known)]
        margin = scores[leader, rows] - scores + swing
        wins_tie = backer[leader, rows] < np.minimum(backer, self.ranks[asked:].min())
        safe = (margin > 0) | ((margin == 0) & wins_tie & (not self.ties_lose)) | (rivals == leader)
        return decision, safe[: known if self.closed else None].all(axis=0) & ~undecided

    @cached_property
    def sway(self) -> Ints:
        """The most that each member's answer can add to any lead."""
        return np.asarray(-self._swings.min(axis=(1, 2)))

    @cached_property
    def sway_needed(self) -> Ints:
        """After j + 1 members, no decision is final unless the sways of those who answered add up to this."""
        rivals = slice(self._known if self.closed else None)
        lead = (-self.worst_swings[1:, rivals, rivals]).max(axis=2).min(axis=1)
        return np.append(lead - np.ptp(np.append(self.bias, 0)), 0)

    @cached_property
    def _swings(self) -> Ints:
        """[j, a, b]: the least that member j adds to a's lead over b. The last label is any other."""
        swings = []
        for table, weight in zip(self.tables, self.weights * (not self.closed), strict=True):
            added = np.pad(table, ((0, 0), (0, 1)))
            swing = (added[:, :, np.newaxis] - added[:, np.newaxis]).min(axis=0)
            swing[-1], swing[:, -1] = np.minimum(swing[-1], weight), np.minimum(swing[:, -1], -weight)
            swing[-1, -1] = -abs(weight)
            swings.append(swing)
        return np.array(swings)

    @cached_property
    def worst_swings(self) -> Ints:
        """[j, a, b]: the least that all members from j on add to a's lead over b."""
        return np.cumsum(self._swings[::-1], axis=0)[::-1]


def _slots(codes: Ints, known: int) -> Ints:
    """The codes, with unknown labels numbered anew for each example, so an open label set stays small."""
    if codes.max(initial=0) < known + max(len(codes), 16):
        return codes
    order = np.argsort(codes, axis=0)
    ordered = np.take_along_axis(codes, order, axis=0)
    fresh = (np.diff(ordered, axis=0, prepend=ABSTAIN) != 0) & (ordered >= known)
    slots = np.empty_like(codes)
    np.put_along_axis(slots, order, np.where(ordered >= known, known - 1 + fresh.cumsum(axis=0), ordered), 0)
    return slots


class _SingleCount:
    """`_Count` for one example. In plain Python, `decide` takes a tenth of the time of a batch of one."""

    def __init__(self, tally: _Count, labels: Sequence[str]) -> None:
        self._labels = labels
        self._codes = {label: code for code, label in enumerate(labels)}
        self._closed = tally.closed
        self._ties_lose = tally.ties_lose
        self._ranks = tally.ranks.tolist()
        self._weights = tally.weights.tolist()
        self._bias = tally.bias.tolist()
        self._tables = tally.tables.tolist()
        self._swings = tally.worst_swings.tolist()
        self._best_rank_from = np.minimum.accumulate(tally.ranks[::-1])[::-1].tolist()
        # After j members, a decision is final only if the leader is this far ahead of the second.
        others = ~np.eye(len(labels) + 1, dtype=bool)
        others[-1, -1] = True
        least_lead = np.append(-tally.worst_swings[1:, others].max(axis=1), 0)
        self._sway_before = [0, *np.cumsum(tally.sway).tolist()]
        self._reach = (np.cumsum(tally.sway) - least_lead).tolist()

    def outcome(self, votes: Sequence[str | None]) -> tuple[str | None, float | None, int]:
        """From the first votes: the decision, its probability, and how many more votes it needs for sure."""
        known, nobody, asked = len(self._labels), len(self._ranks), len(votes)
        scores, backers, strangers = self._bias, dict[int, int](), dict[str, int]()
        extra: list[int] = []
        for member, vote in enumerate(votes):
            if vote is None:
                continue
            if (slot := self._codes.get(vote)) is not None:
                scores = list(map(add, scores, self._tables[member][slot]))
            elif self._closed:
                continue
            else:
                slot = strangers.setdefault(vote, known + len(strangers))
                extra += [0] * (slot - known == len(extra))
                extra[slot - known] += self._weights[member]
            if self._ranks[member] < backers.get(slot, nobody):
                backers[slot] = self._ranks[member]
        scores = scores + extra
        rivals = scores if self._closed else [*scores, 0]
        if backers:
            top = max(scores)
            leader, tie = scores.index(top), scores.count(top) > 1
            if tie:
                tied = (slot for slot, score in enumerate(scores) if score == top)
                leader = min(tied, key=lambda slot: backers.get(slot, nobody))
            if not (tie and self._ties_lose) and (
                asked == nobody or self._is_safe(leader, rivals, backers, asked)
            ):
                if leader >= known:
                    return list(strangers)[leader - known], None, 0
                odds = [math.exp((score - top) / _SCALE) for score in scores[:known]]
                return self._labels[leader], 1 / sum(odds), 0
        if asked == nobody:
            return None, None, 0
        *_, second, first = sorted(rivals) if len(rivals) > 1 else (-math.inf if self._closed else 0, *rivals)
        last = bisect_left(self._reach, self._sway_before[asked] - (first - second), asked)
        return None, None, min(last + 1, nobody) - asked

    def _is_safe(self, leader: int, rivals: list[int], backers: dict[int, int], asked: int) -> bool:
        known, nobody, top = len(self._labels), len(self._ranks), rivals[leader]
        swings = self._swings[asked][min(leader, known)]
        for slot, score in enumerate(rivals):
            margin = top - score + swings[slot if slot < known else known]
            if margin <= 0 and slot != leader:
                best_rival = min(backers.get(slot, nobody), self._best_rank_from[asked])
                if margin < 0 or self._ties_lose or backers.get(leader, nobody) >= best_rival:
                    return False
        return True


def _whole(weights: object) -> Ints:
    return np.asarray(np.rint(np.asarray(weights, dtype=float) * _SCALE), dtype=np.int64)
