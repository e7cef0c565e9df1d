"""How an ensemble decides. `Service.run` takes these steps for a batch, and `Session` for one example.

1. The rule's policy asks members until it has a verdict. Each reply is held against its recorded form, and
   a safety refusal ends the decision. To meet a requirement, everyone may be asked at once, and the label
   may be chosen anew from the rule's probabilities.
2. Quorum: a label stands only once so many members have answered. Their further answers never change it.
3. Last resort: if the rule ended on nothing but blanks, the others are asked, the most accurate first.
4. The decision gets its calibrated confidence or, without a calibration, the rule's own.
5. A promise defers it if that confidence is too low, or if any reply was of a kind that was not tested.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from votesack import defaults
from votesack.data.answer import ABSTAIN, REFUSED, Answer, Answers, LabelCodes, Point
from votesack.data.examples import SUMMARY, Inputs, Votes, drawn, form_of
from votesack.data.pool import Pool, Reading
from votesack.data.text import to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.io.arrays import as_table, in_sorted_order
from votesack.io.inputs import specs_of
from votesack.io.table import TableSource
from votesack.io.votes import Transcript, read_answers, read_points
from votesack.plugin.answer_format import Matching, MatchSpec
from votesack.plugin.rule import Batch, Policy, Rule, Verdict, Verdicts
from votesack.policy.calibration import Calibration, Heard
from votesack.policy.forms import Flaw, Form, Screen

CONFIDENCE_DECIMALS = 9
"""Few enough that a session and a batch, which sum in different orders, give the same figure."""
_EXAMPLES_FOR = {"labels": "votes", "points": "points", "anything": "scores"}

Label: TypeAlias = str | Point | None


@dataclass(frozen=True, slots=True)
class Decision:
    """A decision, and how it came about.

    Attributes:
        label: None if it was deferred, or if the rule gave none. From scores, or under a
            `match` such as `json`: one member's own reply, whole.
        confidence: The calibrated chance that the rule's label is right, given the answers seen. None without
            a label, or if the ensemble was not learned from votes.
        deferred: Whether the promise does not cover it, so that it is left to a person.
        asked: The members, in the order of asking.
        failed: Those of them whose call failed.
        member: Whose answer is served: the most accurate of those who gave the label. None if nobody did.
        problems: A sentence for each reply that was not in the recorded form, and so was not trusted.
    """

    label: Label
    confidence: float | None
    deferred: bool
    asked: list[str]
    failed: list[str]
    cost: float
    member: str | None = None
    problems: list[str] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Metered(Batch):
    """A batch that keeps count of its questions. The answers are `recorded`, unless a subclass gets them.

    Attributes:
        codes: The labels that have codes so far; None for points.
        failed: By row, the members whose call failed.
        problems: By member and row, a sentence for each reply that was out of form.
        untested: By row, whether any reply was of a kind that a promise does not cover.
        unusual: By member, how many of those replies were in form all the same.
        refusals: Where they stand: by row, the code of the safety refusal that ended it, or −1.
        whole: Where members' own replies are served: those, by member and row, where known.
        refused: For such answers, whose codes do not show it: by member and row, which are refusals.
    """

    service: "Service"
    examples: int
    codes: Sequence[str] | LabelCodes | None
    metered: bool
    inputs: Inputs | None = None
    recorded: Mapping[str, Answers] = field(default_factory=dict)
    whole: dict[str, Any] = field(default_factory=dict)
    refused: dict[str, NDArray[np.bool_]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.spent = np.zeros(self.examples)
        self.heard: Heard = []
        self.failed: dict[int, list[str]] = defaultdict(list)
        self.problems: dict[str, dict[int, str]] = defaultdict(dict)
        self.untested = np.zeros(self.examples, dtype=bool)
        self.unusual: Counter[str] = Counter()
        self.refusals: Ints | None = None
        self._in_hand: dict[str, Answers] = {}

    @property
    def coder(self) -> LabelCodes:
        """The codes by label. Made on demand, since an open label set can be huge and is seldom needed."""
        if not isinstance(self.codes, LabelCodes):
            self.codes = LabelCodes(self.codes or ())
        return self.codes

    @property
    def labels(self) -> Sequence[str]:
        return self.codes.labels if isinstance(self.codes, LabelCodes) else self.codes or ()

    def let_refusals_stand(self) -> None:
        """Ask nobody about a row after a refusal. That takes a slower run, which most tables do not need."""
        if not self.recorded or self.refused or REFUSED in self.labels:
            self.refusals = np.full(self.examples, ABSTAIN)
            self.metered = True

    def ask_everyone(self) -> None:
        """Ask all members about all rows. Later questions are answered from that, and cost nothing."""
        rows = np.arange(self.examples)
        self._in_hand = {name: self.ask(name, rows) for name in self.service.policy.panel.order}

    def ask(self, name: str, rows: Ints) -> Answers:
        if name in self._in_hand:
            return self._in_hand[name].take(rows)
        if self.refusals is None or (is_open := self.refusals[rows] < 0).all():
            return self._asked(name, rows)
        if not is_open.any():
            return Answers(np.full(len(rows), ABSTAIN))
        # The policy needs an answer for each row. For those that have ended, any will do.
        return self._asked(name, rows[is_open]).take((is_open.cumsum() - 1).clip(0))

    def _asked(self, name: str, rows: Ints) -> Answers:
        answers = self._answers(name, rows)
        if self.refusals is not None:
            code = self.coder.get(REFUSED, len(self.labels))
            if (refused := self.refused[name][rows] if self.refused else answers.values == code).any():
                self.refusals[rows[refused]] = answers.values[refused]
                self.untested[rows[refused]] = True
                answers = replace(answers, values=np.where(refused, ABSTAIN, answers.values))
        if screen := self.service.screens.get(name):
            answers, flaws, problems = screen.many(answers, self.labels)
            self.untested[rows[flaws > 0]] = True
            self.unusual[name] += int(np.count_nonzero(flaws == Flaw.UNTESTED))
            for place, sentence in problems.items():
                self.problems[name][int(rows[place])] = sentence
        if self.metered:
            self.spent[rows] += self.bills(name, answers)
            # A refusal is heard, although the policy takes it as a blank.
            values = answers.values
            heard = values if self.refusals is None else np.maximum(values, self.refusals[rows])
            self.heard.append((name, rows, heard))
        return answers

    def _answers(self, name: str, rows: Ints) -> Answers:
        return self.recorded[name] if len(rows) == self.examples else self.recorded[name].take(rows)

    def bills(self, name: str, answers: Answers) -> Floats | float:
        """What each of these answers cost."""
        usual = self.service.policy.panel.costs[name]
        return usual if answers.cost is None else np.nan_to_num(answers.cost, nan=usual)

    def answer_counts(self) -> Ints:
        """By row, how many members have given a label."""
        counts = np.zeros(self.examples, dtype=np.intp)
        for _, rows, values in self.heard:
            counts[rows] += values != ABSTAIN
        return counts

    def was_asked(self, name: str) -> NDArray[np.bool_]:
        """By row, whether this member has been asked about it."""
        marks = np.zeros(self.examples, dtype=bool)
        for rows in (rows for asked, rows, _ in self.heard if asked == name):
            marks[rows] = True
        return marks

    def unasked(self, name: str, among: NDArray[np.bool_]) -> Ints:
        """Those of the marked rows that this member has not been asked about."""
        return np.flatnonzero(among & ~self.was_asked(name))

    def each(self, answers: Answers) -> list[Answer]:
        def by_label(row: Floats) -> dict[str, float] | None:
            found: dict[str, float] = defaultdict(float)
            for code, chance in zip(answers.listed, row.tolist(), strict=True):
                if chance == chance:
                    found["" if code < 0 else self.labels[code]] += chance
            return dict(found) or None

        count = len(answers.values)
        chances = [None] * count if answers.probabilities is None else map(by_label, answers.probabilities)
        confidence, cost = _listed(answers.confidence, count), _listed(answers.cost, count)
        hashes = [-1] * count if answers.fingerprints is None else answers.fingerprints.tolist()
        fingerprints = [None if found < 0 else found for found in hashes]
        return list(map(Answer, self.decoded(answers.values), confidence, chances, cost, fingerprints))

    def joined(self, verdicts: Sequence[Verdict]) -> Verdicts:
        confidence = np.array([verdict.confidence for verdict in verdicts], dtype=float)
        values = self.encoded([verdict.label for verdict in verdicts])
        return Verdicts(values, None if np.isnan(confidence).all() else confidence)

    def encoded(self, labels: Sequence[Any]) -> NDArray[Any]:
        if self.codes is None:
            return np.array([point or (np.nan, np.nan) for point in labels], dtype=float).reshape(-1, 2)
        coder = self.coder
        return np.array([coder[to_text(label)] for label in labels], dtype=np.int32)

    def decoded(self, values: NDArray[Any]) -> list[Any]:
        if self.codes is None:
            return [None if math.isnan(x) else (x, y) for x, y in values.tolist()]
        labels = self.labels
        return [None if code < 0 else labels[code] for code in values.tolist()]


@dataclass(frozen=True, eq=False)
class Served:
    """A batch, decided. The verdicts include those that are `deferred`."""

    batch: Metered
    verdicts: Verdicts
    deferred: NDArray[np.bool_]

    @property
    def proposed(self) -> NDArray[Any]:
        """The decisions, deferred or not."""
        return self.verdicts.values

    @cached_property
    def values(self) -> NDArray[Any]:
        """The decisions that are served."""
        return np.where(self.deferred, ABSTAIN, self.proposed) if self.deferred.any() else self.proposed

    @property
    def confidence(self) -> Floats:
        """NaN where there is none."""
        confidence = self.verdicts.confidence
        return np.full(self.batch.examples, np.nan) if confidence is None else confidence

    def labels(self) -> list[Label]:
        """What is served, by row. Where a table lacks the whole answers, their members' names stand in."""
        labels, whole = self.batch.decoded(self.values), self.batch.whole
        if not whole:
            return labels
        members = labels if self.batch.service.serves_whole else self._members()
        return [whole[name][row] if name in whole else labels[row] for row, name in enumerate(members)]

    def decisions(self) -> list[Decision]:
        batch = self.batch
        asked: list[list[str]] = [[] for _ in range(batch.examples)]
        for name, rows, _ in batch.heard:
            for row in rows.tolist():
                asked[row].append(name)
        failed = [batch.failed.get(row, []) for row in range(batch.examples)]
        problems: list[list[str]] = [[] for _ in asked]
        for row in set().union(*batch.problems.values()):
            problems[row] = list(filter(None, (batch.problems.get(name, {}).get(row) for name in asked[row])))
        outcomes = self.labels(), _listed(self.confidence, batch.examples), self.deferred.tolist()
        return list(map(Decision, *outcomes, asked, failed, batch.spent.tolist(), self._members(), problems))

    def _members(self) -> list[str | None]:
        """By row, the most accurate member that gave what is served."""
        priority, served = self.batch.service.policy.panel.priority, self.values
        rank_of = {name: rank for rank, name in enumerate(priority)}
        best = np.full(self.batch.examples, len(priority))
        for name, rows, values in self.batch.heard:
            same = values == served[rows]
            backing = rows[same.all(axis=1) if same.ndim == 2 else same & (values >= 0)]
            best[backing] = np.minimum(best[backing], rank_of[name])
        return list(map([*priority, None].__getitem__, best.tolist()))


@dataclass(frozen=True, eq=False)
class Service:
    """An ensemble's policy, with all that surrounds it when it runs."""

    policy: Policy
    rule: Rule
    calibration: Calibration | None
    least_confidence: float | None
    """Below this, a decision is deferred."""
    valid: Sequence[str] | None = None
    match: MatchSpec = None
    quorum: int = 1
    forms: Mapping[str, Form] = field(default_factory=dict)
    gains: Floats | None = None
    """Truths × decisions, for the policy's labels. If given, the highest expected gain decides."""
    at_once: bool = False
    """Whether all members are asked at the start, whomever the policy turns out to need."""
    in_turn: bool = False
    """Whether calls are made one after another, even those that the policy asks for together."""
    warns: bool = True
    """Whether a reply that is out of form gives a warning."""
    quotes: bool = True
    """Whether what is said of such a reply may quote it."""

    @cached_property
    def takes_points(self) -> bool:
        return self.rule.takes == "points"

    @cached_property
    def serves_whole(self) -> bool:
        return self.rule.takes == "anything"

    @cached_property
    def matching(self) -> Matching:
        return Matching(self.match)

    @cached_property
    def serves_replies(self) -> bool:
        """Whether what is served is a member's own reply, and no label."""
        return self.serves_whole or self.matching.extracts

    @cached_property
    def reads_replies(self) -> bool:
        """Whether replies that are served whole are looked into, so that one may not do for another."""
        return self.policy.compares_answers or bool(self.matching.format and self.matching.format.strict)

    @cached_property
    def refusals_stand(self) -> bool:
        """Whether a safety refusal ends the decision. Among declared labels it is only a blank."""
        return not (self.valid or self.takes_points)

    @cached_property
    def quiet(self) -> "Service":
        """The same without warnings, for runs that serve nobody."""
        return replace(self, warns=False)

    @cached_property
    def screens(self) -> dict[str, Screen]:
        """By member; none where there is nothing to check."""
        names = self.policy.panel.order if self.forms or self.valid else ()
        options = {"reads_details": self.policy.reads_details, "warns": self.warns, "quotes": self.quotes}
        return {name: Screen(name, self.forms.get(name), self.valid, **options) for name in names}

    @cached_property
    def has_last_resort(self) -> bool:
        """Whether others are asked after only blanks, which a rule may never have met in the votes."""
        return self.quorum == 1 and self.least_confidence is None and not self.takes_points

    @cached_property
    def labels(self) -> list[str]:
        return list(self.policy.labels or (self.calibration.by_label if self.calibration else ()))

    @cached_property
    def summary_title(self) -> str:
        """The title of a log's column. It has the rule's digest, since a summary suits only that rule.

        So a field that a rule gains must be left out of its dump while unused, or stored logs would not open.
        """
        return SUMMARY + hashlib.sha256(self.rule.model_dump_json().encode()).hexdigest()[:8]

    def reading(self, **options: Any) -> Reading:
        """How to read a table for this ensemble: these options, and the policy's inputs."""
        inputs = specs_of(self.policy.input_featurizers)
        summary = self.summary_title if inputs or self.policy.draws_lots else None
        return Reading(
            inputs=inputs, summary=summary, match=self.match or defaults.FORMAT, is_served=True, **options
        )

    def with_tickets(
        self, inputs: Inputs | None, tickets: Floats | None, examples: int, seed: int | None = None
    ) -> Inputs | None:
        """The inputs with each example's ticket, if the policy draws lots."""
        if not self.policy.draws_lots or (inputs and inputs.summary is not None):
            return inputs
        return replace(inputs or Inputs({}), tickets=drawn(tickets, examples, seed))

    def coder(self) -> LabelCodes:
        if self.serves_whole:
            return LabelCodes(self.policy.panel.order)
        return LabelCodes(self.bare_answers, serving=True, respelling=self.matching.respelling)

    @cached_property
    def bare_answers(self) -> dict[str, Answer]:
        """An answer for each known label, in the order of their codes."""
        return {label: Answer(label) for label in (*self.labels, *(self.valid or ()))}

    def run(self, batch: Metered) -> Served:
        """Decide a batch, by the steps at the top of this module."""
        if self.refusals_stand:
            batch.let_refusals_stand()
        # Only a metered run tells whose own reply is served.
        is_votes_reply = bool(batch.whole) and not self.serves_whole
        batch.metered |= self.quorum > 1 or self.least_confidence is not None or is_votes_reply
        if self.at_once:
            batch.metered = True
            batch.ask_everyone()
        verdicts = self._by_policy(batch)
        if self.quorum > 1:
            verdicts = self._with_quorum(batch, verdicts)
        elif self.has_last_resort:
            verdicts = self._with_last_resort(batch, verdicts)
        verdicts = replace(verdicts, confidence=self._confidence(batch, verdicts))
        if batch.refusals is not None:
            verdicts = replace(verdicts, values=np.where(batch.refusals < 0, verdicts.values, batch.refusals))
        if self.least_confidence is None:
            return Served(batch, verdicts, np.zeros(batch.examples, dtype=bool))
        is_sure = verdicts.confidence is not None and verdicts.confidence >= self.least_confidence
        return Served(batch, verdicts, ~(is_sure & ~batch.untested))

    def _by_policy(self, batch: Metered) -> Verdicts:
        verdicts = self.policy.run(batch)
        if self.gains is None:
            return verdicts
        chances = cast(Floats, verdicts.probabilities)
        best = (chances @ self.gains).argmax(axis=1)
        values = np.where(verdicts.values == ABSTAIN, ABSTAIN, best)
        return Verdicts(values, chances[np.arange(len(best)), best].clip(0, 1), chances)

    def _with_quorum(self, batch: Metered, verdicts: Verdicts) -> Verdicts:
        missing = self.quorum - batch.answer_counts()
        for name in self.policy.panel.order:
            if (rows := batch.unasked(name, (missing > 0) & (verdicts.values != ABSTAIN))).size:
                missing[rows] -= batch.ask(name, rows).values != ABSTAIN
        return replace(verdicts, values=np.where(missing > 0, ABSTAIN, verdicts.values))

    def _with_last_resort(self, batch: Metered, verdicts: Verdicts) -> Verdicts:
        panel = self.policy.panel
        if not (rows := np.flatnonzero(verdicts.values == ABSTAIN)).size:
            return verdicts
        if not batch.metered:
            if all((batch.ask(name, rows).values == ABSTAIN).all() for name in panel.order):
                return verdicts
            # Only a metered run tells who was asked.
            batch.metered = True
            verdicts = self._by_policy(batch)
        is_open = (verdicts.values == ABSTAIN) & (batch.answer_counts() == 0)
        values = verdicts.values.astype(np.int32)
        confidence = None if verdicts.confidence is None else np.where(is_open, np.nan, verdicts.confidence)
        for name in panel.priority:
            if (rows := batch.unasked(name, is_open)).size:
                values[rows] = batch.ask(name, rows).values
                is_open[rows] = values[rows] == ABSTAIN
        return replace(verdicts, values=values, confidence=confidence)

    def _confidence(self, batch: Metered, verdicts: Verdicts) -> Floats | None:
        """Each row's confidence. It needs a metered batch, which tells who was asked. A refusal has none."""
        confidence = verdicts.confidence if batch.metered else None
        if batch.metered and self.calibration:
            confidence = self.calibration.many(verdicts, batch.heard, batch.labels)
        if confidence is None:
            return None
        is_decided = has_decision(verdicts.values) & (batch.refusals is None or batch.refusals < 0)
        return np.where(is_decided, confidence.round(CONFIDENCE_DECIMALS), np.nan)

    def probabilities(self, batch: Callable[..., Metered], served: Served | None = None) -> Floats:
        """The rule's probabilities from all answers, or else the calibration's. `batch` takes `metered`.

        `served` is a run of that batch, which may spare another.
        """
        by_calibration = self.calibration if self.calibration and self.calibration.mistakes else None
        if served is None or served.batch.metered != bool(by_calibration):
            served = self.run(batch(metered=by_calibration is not None))
        if by_calibration:
            return by_calibration.probabilities(served.proposed, served.confidence)
        if served.verdicts.probabilities is None:
            raise VotesackError(
                "this ensemble has no probabilities: it must be learned from votes with a closed set "
                "of labels"
            )
        return served.verdicts.probabilities

    def from_table(self, votes: TableSource) -> tuple[Callable[..., Metered], Transcript | None]:
        """What makes a batch of the table's rows, and the table as it was read."""
        names = self.policy.panel.order
        if self.takes_points:
            points = dict(zip(names, map(Answers, read_points(votes, names)), strict=True))
            return self._batches(points, codes=None), None
        votes, _ = self.tabled(votes)
        coder = self.coder()
        reading = self.reading(evidence="all" if self.policy.reads_details else "labels")
        table = read_answers(votes, names, None if self.serves_whole else coder, reading)
        answers = {name: table.votes.answers(place) for place, name in enumerate(names)}
        refused = {} if table.refused is None else dict(zip(names, table.refused, strict=True))
        inputs = self.with_tickets(table.inputs, table.sampling.tickets, len(table.votes.truth), seed=0)
        return self._batches(answers, codes=coder, inputs=inputs, whole=table.whole, refused=refused), table

    def tabled(self, votes: TableSource, truth: Any = None) -> tuple[TableSource, TableSource | None]:
        """The votes and the truths as tables, if they came as arrays."""
        labels = self.valid or in_sorted_order(self.labels)
        names = self.policy.panel.order if self.rule.takes == "labels" else ()
        soft = [name for name, form in self.forms.items() if self.valid and form.with_probabilities == 1]
        reading = self.reading(labels=labels or None)
        return as_table(votes, truth, replace(reading, match=self.match), names, soft)[:2]

    def from_pool(self, pool: Pool) -> tuple[Callable[..., Metered], NDArray[Any]]:
        """What makes a batch of the pool's examples, and their truth in the batch's codes."""
        pool.require([_EXAMPLES_FOR[self.rule.takes]], "checking an ensemble")
        places = {name: pool.positions(name)[0] for name in self.policy.panel.order}
        if pool.points:
            xy = {name: Answers(pool.points.xy[place]) for name, place in places.items()}
            return self._batches(xy, codes=None), pool.points.truth
        replies = cast(Votes, pool.replies)
        answers = {name: replies.answers(place) for name, place in places.items()}
        inputs = self.with_tickets(self._inputs_in(pool), pool.sampling.tickets, pool.examples, seed=0)
        recorded = partial(self._batches, inputs=inputs)
        if pool.scores and (refused := pool.scores.refused) is not None:
            recorded = partial(recorded, refused={name: refused[place] for name, place in places.items()})
        if not (self.bare_answers or self.matching.respelling) or pool.scores:
            return recorded(answers, codes=replies.labels), replies.truth
        coder = self.coder()
        ours = coder.codes_of(replies.labels)

        def new_batch(*, metered: bool) -> Metered:
            recoded = {name: given.recoded(ours) for name, given in answers.items()}
            return recorded(recoded, codes=coder)(metered=metered)

        return new_batch, ours.take(replies.truth)

    def _batches(self, answers: Mapping[str, Answers], **parts: Any) -> Callable[..., Metered]:
        for name, given in answers.items() if self.policy.compares_answers else ():
            if given.fingerprints is None:
                raise VotesackError(f"this ensemble compares answers, and there are none of {quoted(name)}")
        examples = len(next(iter(answers.values())).values)
        return partial(Metered, self, examples, recorded=answers, **parts)

    def _inputs_in(self, pool: Pool) -> Inputs | None:
        inputs = pool.inputs or pool.carried_inputs
        if inputs and inputs.summary is not None:
            return inputs
        columns = inputs.columns if inputs else {}
        for name, featurizer in self.policy.input_featurizers.items():
            if name not in columns or form_of(columns[name]) != featurizer.takes:
                raise VotesackError(
                    f"inputs: this ensemble reads {quoted(name)} as {featurizer.kind}; pass that to read_pool"
                )
        return inputs


def has_decision(values: NDArray[Any]) -> NDArray[np.bool_]:
    """By row: whether there is a label, or a point."""
    return np.asarray(~np.isnan(values[:, 0]) if values.ndim == 2 else values >= 0)


def _listed(figures: Floats | None, count: int) -> list[float | None]:
    """As a list, with None for a figure that is not given."""
    if figures is None:
        return [None] * count
    return [None if value != value else value for value in figures.tolist()]
