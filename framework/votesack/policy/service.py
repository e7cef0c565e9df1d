"""An ensemble's policy, with all that surrounds it when it runs."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from votesack.data.answer import Answer, Answers, Point
from votesack.data.examples import ABSTAIN, SUMMARY, Inputs, LabelCodes, Votes, form_of
from votesack.data.pool import Pool, Reading
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted
from votesack.io.inputs import specs_of
from votesack.io.members import read_answers, read_points
from votesack.io.tables.table import TableSource
from votesack.io.votes import Transcript
from votesack.plugin.rule import Ask, Batch, Policy, Rule, Verdict, Verdicts, checked_step
from votesack.policy.batches import Metered, Recorded, has_decision
from votesack.policy.calibration import Calibration
from votesack.policy.forms import Form, Screen

# MERGED Policies that wrap a rule's own. From the inside out: Quorum or LastResort, Calibrated, and Deferral.
#
# As in any policy, `run` is the vectorised twin of `step`.

# Few enough that `step` and `run`, which sum in different orders, give the same figure.
_CONFIDENCE_DECIMALS = 9


class Heard(dict[str, Answer]):
    """One example's answers, by member."""

    untested = False
    """Whether any reply was of a kind that a promise does not cover, as in `Metered`."""


class _Wrapper(Policy):
    def __init__(self, inner: Policy) -> None:
        super().__init__(inner.panel)
        self._inner = inner
        self.labels = inner.labels
        self.reads_details = inner.reads_details
        self.input_featurizers = inner.input_featurizers

    def for_example(self, inputs: Inputs) -> Policy:
        wrapper = copy.copy(self)
        wrapper._inner = self._inner.for_example(inputs)
        return wrapper


class Quorum(_Wrapper):
    """A label stands only once `size` members have answered. Further answers never change it."""

    def __init__(self, inner: Policy, size: int) -> None:
        super().__init__(inner)
        self._size = size

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        missing = self._size - sum(answer.label is not None for answer in answers.values())
        # The quorum never asks for more than it needs, so with a surplus all questions were the policy's own.
        step = checked_step(self._inner, answers) if missing < 0 else _replayed(self._inner, answers)
        if missing <= 0 or isinstance(step, Ask) or step.label is None:
            return step
        unasked = [name for name in self.panel.order if name not in answers]
        return Ask(unasked[:missing]) if unasked else Verdict(None)

    def run(self, batch: Batch) -> Verdicts:
        batch.metered = True
        verdicts = self._inner.run(batch)
        missing = np.full(batch.examples, self._size)
        unasked = _unasked(cast(Metered, batch))
        for _, rows, values in cast(Metered, batch).heard:
            missing[rows] -= values != ABSTAIN
        for name in self.panel.order:
            if (rows := np.flatnonzero(unasked[name] & (missing > 0) & (verdicts.values != ABSTAIN))).size:
                missing[rows] -= batch.ask(name, rows).values != ABSTAIN
        return replace(verdicts, values=np.where(missing > 0, ABSTAIN, verdicts.values))


class LastResort(_Wrapper):
    """If the rule ends with nothing but blanks, the others are asked in turn, the most accurate first.

    A rule may have no way on from a member that always answered when it was recorded.
    """

    def serves_any_answer(self, answers: Mapping[str, Answer], name: str) -> bool:
        return self._has_given_up(answers) or self._inner.serves_any_answer(answers, name)

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        if not self._has_given_up(answers):
            return checked_step(self._inner, answers)
        if (label := list(answers.values())[-1].label) is not None:
            return Verdict(label)
        unasked = [name for name in self.panel.priority if name not in answers]
        return Ask(unasked[:1]) if unasked else Verdict(None)

    def _has_given_up(self, answers: Mapping[str, Answer]) -> bool:
        """Whether the rule ended without a decision, on the blanks that these answers start with."""
        blanks = dict(takewhile(lambda heard: heard[1].label is None, answers.items()))
        if not blanks:
            return False
        step = _replayed(self._inner, blanks)
        return isinstance(step, Verdict) and step.label is None

    def run(self, batch: Batch) -> Verdicts:
        batch = cast(Metered, batch)
        verdicts = self._inner.run(batch)
        if not (rows := np.flatnonzero(verdicts.values == ABSTAIN)).size:
            return verdicts
        if not batch.metered:
            if all((batch.ask(name, rows).values == ABSTAIN).all() for name in self.panel.order):
                return verdicts
            # Only a metered run tells who was asked.
            batch.metered = True
            verdicts = self._inner.run(batch)
        is_open, unasked = verdicts.values == ABSTAIN, _unasked(batch)
        for _, rows, given in batch.heard:
            is_open[rows[given != ABSTAIN]] = False
        values = verdicts.values.astype(np.int32)
        confidence = None if verdicts.confidence is None else np.where(is_open, np.nan, verdicts.confidence)
        for name in self.panel.priority:
            if (rows := np.flatnonzero(is_open & unasked[name])).size:
                values[rows] = batch.ask(name, rows).values
                is_open[rows] = values[rows] == ABSTAIN
        return replace(verdicts, values=values, confidence=confidence)


def _replayed(policy: Policy, answers: Mapping[str, Answer]) -> Ask | Verdict:
    """Its step. A policy may count its answers, so it sees only those that it asked for."""
    own: dict[str, Answer] = {}
    while isinstance(step := checked_step(policy, own), Ask):
        if unasked := [name for name in step.names if name not in answers]:
            return Ask(unasked)
        own |= {name: answers[name] for name in step.names}
    return step


def _unasked(batch: Metered) -> dict[str, NDArray[np.bool_]]:
    """By member and row."""
    unasked = {name: np.ones(batch.examples, dtype=bool) for name in batch.policy.panel.order}
    for name, rows, _ in batch.heard:
        unasked[name][rows] = False
    return unasked


class Calibrated(_Wrapper):
    """Gives each decision its calibrated confidence or, without a calibration, the rule's own."""

    def __init__(self, inner: Policy, calibration: Calibration | None) -> None:
        super().__init__(inner)
        self._calibration = calibration

    def serves_any_answer(self, answers: Mapping[str, Answer], name: str) -> bool:
        return self._inner.serves_any_answer(answers, name)

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        step = checked_step(self._inner, answers)
        if isinstance(step, Ask):
            return step
        confidence = self._calibration.one(step, answers) if self._calibration else step.confidence
        if confidence is None or step.label is None:
            return Verdict(step.label)
        return Verdict(step.label, round(confidence, _CONFIDENCE_DECIMALS))

    def run(self, batch: Batch) -> Verdicts:
        verdicts = self._inner.run(batch)
        if not batch.metered:
            # The confidence depends on who was asked, which only a metered batch tells.
            return replace(verdicts, confidence=None)
        calibration = self._calibration
        confidence = calibration.many(verdicts, cast(Metered, batch)) if calibration else verdicts.confidence
        if confidence is not None:
            confidence = np.where(
                has_decision(verdicts.values), confidence.round(_CONFIDENCE_DECIMALS), np.nan
            )
        return replace(verdicts, confidence=confidence)


class Deferral(_Wrapper):
    """Withholds a label whose confidence is below `threshold`, or that rests on an untested reply."""

    def __init__(self, inner: Calibrated, threshold: float) -> None:
        super().__init__(inner)
        self._threshold = threshold

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        step = self._inner.step(answers)
        if isinstance(step, Ask):
            return step
        is_sure = step.confidence is not None and step.confidence >= self._threshold
        return step if is_sure and not cast(Heard, answers).untested else Verdict(None, step.confidence)

    def run(self, batch: Batch) -> Verdicts:
        batch = cast(Metered, batch)
        batch.metered = True
        verdicts = self._inner.run(batch)
        batch.before_deferral = verdicts.values
        is_sure = verdicts.confidence is not None and verdicts.confidence >= self._threshold
        return replace(verdicts, values=np.where(is_sure & ~batch.untested, verdicts.values, ABSTAIN))


Label: TypeAlias = str | Point | None

_EXAMPLES_FOR = {"labels": "votes", "points": "points", "anything": "scores"}


@dataclass(frozen=True, slots=True)
class Decision:
    """A decision, and how it came about.

    Attributes:
        label: None if it was deferred, or if the rule gave none. From scores: one member's answer, whole.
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

    def __setstate__(self, state: list[Any]) -> None:
        """A pickle from an earlier release lacks the last fields."""
        Decision.__init__(self, *state)


@dataclass(frozen=True, eq=False)
class Served:
    """A batch, decided."""

    batch: Metered
    verdicts: Verdicts

    @property
    def values(self) -> NDArray[Any]:
        return self.verdicts.values

    @property
    def proposed(self) -> NDArray[Any]:
        """The decisions, deferred or not."""
        return self.values if self.batch.before_deferral is None else self.batch.before_deferral

    @property
    def deferred(self) -> NDArray[np.bool_]:
        if self.batch.before_deferral is None:
            return np.zeros(self.batch.examples, dtype=bool)
        return np.asarray(self.values == ABSTAIN)

    @property
    def confidence(self) -> Floats:
        """NaN where there is none."""
        confidence = self.verdicts.confidence
        return np.full(self.batch.examples, np.nan) if confidence is None else confidence

    def labels(self) -> list[Label]:
        """Where a table does not have the answers that are served whole, their members' names stand in."""
        labels, whole = self.batch.decoded(self.values), self.batch.whole
        if not whole:
            return labels
        return [whole[name][row] if name in whole else name for row, name in enumerate(labels)]

    def decisions(self) -> list[Decision]:
        def by_row(questions: Iterable[Any]) -> list[list[str]]:
            names: list[list[str]] = [[] for _ in range(self.batch.examples)]
            for name, rows, *_ in questions:
                for row in rows.tolist():
                    names[row].append(name)
            return names

        confidence = [None if figure != figure else figure for figure in self.confidence.tolist()]
        asked, failed = by_row(self.batch.heard), by_row(self.batch.failures)
        sentences = self.batch.problems
        problems = [
            [sentences[name][row] for name in names if row in sentences.get(name, ())] if sentences else []
            for row, names in enumerate(asked)
        ]
        return list(
            map(
                Decision,
                self.labels(),
                confidence,
                self.deferred.tolist(),
                asked,
                failed,
                self.batch.spent.tolist(),
                self._members(),
                problems,
            )
        )

    def _members(self) -> list[str | None]:
        priority, served = self.batch.policy.panel.priority, self.values
        rank_of = {name: rank for rank, name in enumerate(priority)}
        best = np.full(self.batch.examples, len(priority))
        for name, rows, values in self.batch.heard:
            same = values == served[rows]
            backing = rows[same.all(axis=1) if same.ndim == 2 else same & (values >= 0)]
            best[backing] = np.minimum(best[backing], rank_of[name])
        return list(map([*priority, None].__getitem__, best.tolist()))


@dataclass(frozen=True, eq=False)
class Service:
    policy: Policy
    """The rule's own. Drivers run `wrapped`."""
    rule: Rule
    calibration: Calibration | None
    least_confidence: float | None
    """Below this, a decision is deferred."""
    valid: Sequence[str] | None = None
    loose: bool = False
    quorum: int = 1
    forms: Mapping[str, Form] = field(default_factory=dict)
    warns: bool = True
    """Of replies that are out of form."""
    quotes: bool = True
    """Whether what is said of such a reply may quote it."""

    @cached_property
    def takes_points(self) -> bool:
        return self.rule.takes == "points"

    @cached_property
    def serves_whole(self) -> bool:
        return self.rule.takes == "anything"

    @cached_property
    def refusals_stand(self) -> bool:
        """Whether a safety refusal ends the decision. Among declared labels it is only a blank."""
        return not (self.valid or self.takes_points)

    @cached_property
    def quiet(self) -> "Service":
        """For runs of our own, which serve nobody."""
        return replace(self, warns=False)

    @cached_property
    def screens(self) -> dict[str, Screen]:
        """By member; none where there is nothing to check."""
        names = self.policy.panel.order if self.forms or self.valid else ()
        reads_details = self.policy.reads_details
        return {
            name: Screen(
                name,
                self.forms.get(name),
                self.valid,
                reads_details=reads_details,
                warns=self.warns,
                quotes=self.quotes,
            )
            for name in names
        }

    @cached_property
    def wrapped(self) -> Policy:
        policy = self.policy
        if self.quorum > 1:
            policy = Quorum(policy, self.quorum)
        elif len(policy.panel.order) > 1 and self.least_confidence is None and not self.takes_points:
            policy = LastResort(policy)
        calibrated = Calibrated(policy, self.calibration)
        return calibrated if self.least_confidence is None else Deferral(calibrated, self.least_confidence)

    @cached_property
    def labels(self) -> list[str]:
        return list(self.policy.labels or (self.calibration.by_label if self.calibration else ()))

    @cached_property
    def summary_title(self) -> str:
        """Of a log's column. It has a digest of the rule, whose summaries mean nothing to another."""
        return SUMMARY + hashlib.sha256(self.rule.model_dump_json().encode()).hexdigest()[:8]

    def reading(self, **options: Any) -> Reading:
        """With the policy's inputs."""
        inputs = specs_of(self.policy.input_featurizers)
        return Reading(inputs=inputs, summary=self.summary_title if inputs else None, **options)

    def coder(self) -> LabelCodes:
        if self.serves_whole:
            return LabelCodes(self.policy.panel.order)
        return LabelCodes(self._known, serving=True, loose=self.loose)

    def as_it_is(self, reply: Any) -> Answer | None:
        """The usual replies, which need no checking: a known label, perhaps with a plain confidence."""
        if type(reply) is str:
            return self._bare.get(reply)
        if type(reply) is not Answer or reply.probabilities is not None or reply.cost is not None:
            return None
        is_plain = (
            type(reply.label) is str
            and type(reply.confidence) is float
            and reply.confidence == reply.confidence
        )
        return reply if is_plain and reply.label in self._bare else None

    @cached_property
    def _bare(self) -> dict[str, Answer]:
        return {label: Answer(label) for label in self._known}

    @cached_property
    def _known(self) -> list[str]:
        return list(dict.fromkeys([*self.labels, *(self.valid or ())]))

    def run(self, batch: Metered) -> Served:
        if self.refusals_stand:
            batch.let_refusals_stand()
        verdicts = self.wrapped.run(batch)
        if batch.refusals is None or not (refused := batch.refusals >= 0).any():
            return Served(batch, verdicts)
        if batch.before_deferral is None:
            verdicts = replace(verdicts, values=np.where(refused, batch.refusals, verdicts.values))
        else:
            batch.before_deferral = np.where(refused, batch.refusals, batch.before_deferral)
        confidence = None if verdicts.confidence is None else np.where(refused, np.nan, verdicts.confidence)
        return Served(batch, replace(verdicts, confidence=confidence))

    def probabilities(self, batch: Callable[..., Metered]) -> Floats:
        """The rule's own, from all the answers; or else the calibration's. `batch` takes `metered`."""
        by_calibration = self.calibration if self.calibration and self.calibration.mistakes else None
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
            return partial(Recorded, self.policy, self.screens, points, None), None
        coder = self.coder()
        evidence = "all" if self.policy.reads_details else "labels"
        reading = self.reading(evidence=evidence)
        transcript = read_answers(votes, names, None if self.serves_whole else coder, reading)
        answers = {
            name: transcript.detailed.get(place) or Answers(transcript.codes[place])
            for place, name in enumerate(names)
        }
        recorded = partial(Recorded, self.policy, self.screens, answers, coder)
        refused = None if transcript.refused is None else dict(zip(names, transcript.refused, strict=True))
        return partial(
            recorded, inputs=transcript.inputs, whole=transcript.whole, refused=refused
        ), transcript

    def from_pool(self, pool: Pool) -> tuple[Callable[..., Metered], NDArray[Any]]:
        """Likewise for a pool's examples, with the truth in the batch's codes."""
        pool.require([_EXAMPLES_FOR[self.rule.takes]], "checking an ensemble")
        places = {name: pool.positions(name)[0] for name in self.policy.panel.order}
        if pool.points:
            xy = {name: Answers(pool.points.xy[place]) for name, place in places.items()}
            return partial(Recorded, self.policy, self.screens, xy, None), pool.points.truth
        replies = cast(Votes, pool.replies)
        answers = {name: replies.answers(place) for name, place in places.items()}
        recorded = partial(Recorded, self.policy, self.screens, inputs=self._inputs_in(pool))
        if pool.scores and (refused := pool.scores.refused) is not None:
            recorded = partial(recorded, refused={name: refused[place] for name, place in places.items()})
        if not (self._known or self.loose):
            return partial(recorded, answers, replies.labels), replies.truth
        coder = self.coder()
        ours = coder.codes_of(replies.labels)
        answers = {name: given.recoded(ours) for name, given in answers.items()}
        return partial(recorded, answers, coder), ours[replies.truth]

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
