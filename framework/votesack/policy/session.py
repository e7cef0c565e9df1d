"""Asking through a callback: a `Session` for one example, `Asking` for a batch, and the checks on replies."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from votesack.data import limits
from votesack.data.answer import (
    ABSTAIN,
    Answer,
    Answers,
    LabelCodes,
    Point,
    is_no_answer,
    is_refusal,
    sum_tolerance,
    unlisted_label,
)
from votesack.data.examples import form_of
from votesack.data.sheet import Column
from votesack.data.text import fingerprint_of, one_value, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.frames import values_of
from votesack.io.inputs import example_inputs, read_inputs, ticket_in, tickets_in
from votesack.plugin.rule import Ask, Verdict, checked_step, rounds_of
from votesack.policy.service import CONFIDENCE_DECIMALS, Decision, Label, Metered, Service

FAILED = Answer(None)
"""Stands for a call that failed. It abstains."""

AskOne: TypeAlias = Callable[[str], Any]
AskMany: TypeAlias = Callable[[str, Ints], Sequence[Any]]


class Session:
    """Says whom to ask, and takes their answers. Get one from `Ensemble.session`.

    Attributes:
        wanted: The members to ask now, in any order or all at once. It is empty once there is a decision.
        problems: By member, a sentence for its reply if that was not in the recorded form.
        stayed_with: The member that `stay_with` named, if any.
    """

    def __init__(self, service: Service, inputs: Any = None, *, forgiving: bool = False) -> None:
        featurizers = service.policy.input_featurizers
        self._service = service
        self._inputs = example_inputs(inputs, featurizers) if featurizers else None
        if service.policy.draws_lots:
            self._inputs = service.with_tickets(self._inputs, np.array([ticket_in(inputs)]), 1)
        self._policy = service.policy.for_example(self._inputs) if self._inputs else service.policy
        self._forgiving = forgiving
        self._coder: LabelCodes | None = None
        self._answers: dict[str, Answer] = {}
        self._whole: dict[str | None, Any] = {}
        self._asked: list[str] = []
        self._spared: list[str] = []
        self._is_untested = False
        self._has_given_up = False
        # The rule's own verdict, and then the one that is served.
        self._proposal: Verdict | None = None
        self._verdict: Verdict | None = None
        self.wanted: list[str] = []
        self.problems: dict[str, str] = {}
        self.stayed_with: str | None = None
        self._advance()

    def tell(self, name: str, answer: Any) -> None:
        """Take a wanted member's answer: a label, a point, an `Answer`, or None to abstain."""
        if name in self._spared:
            # It was asked at the same time as a member that refused.
            self._spared.remove(name)
            self._asked.append(name)
            self._answers[name] = FAILED if answer is FAILED else Answer()
            return
        if name not in self.wanted:
            raise VotesackError(f"{quoted(name)} is not wanted now; these are: {listed(self.wanted)}")
        checked = self._checked(name, answer)
        if self._service.serves_replies and checked.label is not None:
            self._whole[name] = _content_of(answer)
        if self._service.refusals_stand and is_refusal(self._whole.get(name, checked.label)):
            self._end_with_refusal(name, checked)
            return
        self._is_untested |= checked is FAILED
        if screen := self._service.screens.get(name):
            checked, flaw, problem = screen.one(checked)
            if flaw:
                self._is_untested = True
            if problem:
                self.problems[name] = problem
        self._answers[name] = checked
        # A new list, so that a driver may loop over the old one.
        self.wanted = self.wanted.copy()
        self.wanted.remove(name)
        if not self.wanted:
            self._advance()

    def fail(self, name: str) -> None:
        """Note that a wanted member's call failed. It abstains."""
        self.tell(name, FAILED)

    @property
    def label(self) -> Label:
        """The decision's label; None if it is deferred, or if the rule gave none."""
        label = self._decided().label
        return self._whole.get(self._backer(label), label) if self._whole else label

    @property
    def decision(self) -> Decision:
        label, confidence = self._decided()
        deferred = label is None and self._service.least_confidence is not None
        panel = self._policy.panel
        failed = []
        spent = 0.0
        for name in self._asked:
            answer = self._answers[name]
            spent += panel.costs[name] if answer.cost is None else answer.cost
            if answer is FAILED:
                failed.append(name)
        member = self._backer(label)
        problems = [self.problems[name] for name in self._asked if name in self.problems]
        return Decision(self.label, confidence, deferred, self.asked, failed, spent, member, problems)

    @property
    def asked(self) -> list[str]:
        """The members that have been wanted so far."""
        return self._asked.copy()

    @property
    def summary(self) -> Floats | None:
        """All that the rule took from this example's inputs, for a log."""
        return self._policy.summary(self._inputs) if self._inputs else None

    @property
    def numeric_inputs(self) -> dict[str, float | list[float] | None]:
        """The inputs that are numbers, as they were read, for a log."""
        found: dict[str, float | list[float] | None] = {}
        for name, column in self._inputs.columns.items() if self._inputs else ():
            if form_of(column) == "numbers":
                (numbers,) = column.tolist()
                found[name] = None if np.isnan(column).all() else numbers if len(numbers) > 1 else numbers[0]
        return found

    def is_sure_to_serve(self, name: str) -> bool:
        """Whether any answer by this member will be the decision, so that it can be streamed."""
        service, form = self._service, self._service.forms.get(name)
        has_labels = service.labels or service.valid or (form and form.labels is not None)
        is_alone_with_free_text = len(self._policy.panel.order) == 1 and not has_labels
        if self.wanted != [name] or not (service.serves_whole or is_alone_with_free_text):
            return False
        if service.reads_replies and service.serves_replies and not self.is_last_chance:
            return False
        if self._policy.reads_details:
            is_final = self._has_given_up or self._policy.serves_any_answer(self._answers, name)
            return is_final and service.least_confidence is None
        # The policy cannot tell one such answer from another, so one trial speaks for all.
        label = name if service.serves_whole else "any answer"
        trial = copy.copy(self)
        trial._answers = self._answers | {name: Answer(label)}
        step = trial._step()
        return isinstance(step, Verdict) and step.label == label

    @property
    def is_last_chance(self) -> bool:
        """Whether nobody could answer in the wanted member's place."""
        return len(self._answers) + 1 == len(self._policy.panel.order) and not self._answer_count()

    def stay_with(self, name: str) -> None:
        """Before any answer: put the rule aside for a conversation's member. The last resort follows it."""
        self.stayed_with = name
        self._proposal = Verdict(None)
        self._has_given_up = True
        self._asked = []
        self._advance()

    def end_with(self, name: str, answer: Answer) -> None:
        """End with no decision, since this member's reply has gone out in part, and then gave no answer."""
        self._answers[name] = answer
        self.wanted = []
        self._verdict = Verdict(None)

    def _backer(self, label: Label) -> str | None:
        """The most accurate member that gave the label."""
        backers = (
            name for name in self._policy.panel.priority if self._answers.get(name, FAILED).label == label
        )
        return None if label is None else next(backers, None)

    def _advance(self) -> None:
        step = self._step()
        if isinstance(step, Verdict):
            self._verdict = step
        else:
            self.wanted = list(step.names)
            self._asked += self.wanted

    def _step(self) -> Ask | Verdict:
        """The steps of `Service.run`, for one example. The rule sees only the answers that it asked for."""
        if self._proposal is None:
            step = self._by_policy()
            if isinstance(step, Ask):
                return step
            self._proposal = step
            if step.label is None and self._service.has_last_resort:
                self._has_given_up = not self._answer_count()
        if self._has_given_up:
            step = self._last_resort()
        else:
            step = self._with_quorum(self._proposal) if self._service.quorum > 1 else self._proposal
        return step if isinstance(step, Ask) else self._served(step)

    def _by_policy(self) -> Ask | Verdict:
        policy, answers, gains = self._policy, self._answers, self._service.gains
        if not self._service.at_once:
            step = checked_step(policy, answers)
        elif not answers:
            return Ask(policy.panel.order)
        else:
            rounds, step = rounds_of(policy, answers)
            answers = {name: answers[name] for names in rounds for name in names}
        if gains is None or isinstance(step, Ask) or step.label is None:
            return step
        chances = cast(Sequence[float], policy.probabilities(answers))
        best = int((chances @ gains).argmax())
        return Verdict(policy.labels[best], chances[best])

    def _with_quorum(self, verdict: Verdict) -> Ask | Verdict:
        if verdict.label is None or (missing := self._service.quorum - self._answer_count()) <= 0:
            return verdict
        unasked = [name for name in self._policy.panel.order if name not in self._answers]
        return Ask(unasked[:missing]) if unasked else Verdict(None)

    def _last_resort(self) -> Ask | Verdict:
        label = next(reversed(self._answers.values()), FAILED).label
        in_turn = filter(None, [self.stayed_with, *self._policy.panel.priority])
        unasked = [name for name in in_turn if name not in self._answers]
        return Ask(unasked[:1]) if label is None and unasked else Verdict(label)

    def _served(self, verdict: Verdict) -> Verdict:
        """The verdict with its calibrated confidence, and without its label if a promise defers it."""
        if verdict.label is None:
            return Verdict(None)
        calibration, least = self._service.calibration, self._service.least_confidence
        confidence = calibration.one(verdict, self._answers) if calibration else verdict.confidence
        confidence = None if confidence is None else round(confidence, CONFIDENCE_DECIMALS)
        is_deferred = least is not None and (confidence is None or confidence < least or self._is_untested)
        return Verdict(None if is_deferred else verdict.label, confidence)

    def _answer_count(self) -> int:
        return sum(answer.label is not None for answer in self._answers.values())

    def _end_with_refusal(self, name: str, refusal: Answer) -> None:
        """End here, since asking on would be looking for a member that complies. No promise covers it."""
        self._answers[name] = refusal
        self._spared = [other for other in self.wanted if other != name]
        self._asked = [other for other in self._asked if other not in self._spared]
        self.wanted = []
        self._verdict = Verdict(refusal.label if self._service.least_confidence is None else None)

    def _checked(self, name: str, reply: Any) -> Answer:
        """`answer_of` the reply. A known label with at most a plain confidence skips the slower checks."""
        if self._service.serves_whole:
            return _answer_for(self._service, name, reply, None, forgiving=self._forgiving)
        known = self._service.bare_answers
        if type(reply) is str and reply in known:
            return known[reply]
        if type(reply) is Answer and reply.probabilities is None and reply.cost is None:
            is_plain = type(reply.confidence) is float and reply.confidence == reply.confidence
            if is_plain and type(reply.label) is str and reply.label in known:
                return reply
        if self._coder is None and not self._service.takes_points:
            self._coder = self._service.coder()
        return _answer_for(self._service, name, reply, self._coder, forgiving=self._forgiving)

    def _decided(self) -> Verdict:
        if self._verdict is None:
            raise VotesackError(f"there is no decision yet; ask {listed(self.wanted)}")
        return self._verdict


async def drive(
    session: Session, ask: AskOne, timeout: float | None, *, forgiving: bool, parallel: bool
) -> None:
    """Bring a session to its decision with a callback that is awaited. Each call runs in a task of its own.

    Clients may swallow a cancellation, wrap it in an error of theirs, or leak one that nobody asked for, so
    only the wait here says whether the decision was cancelled.
    """
    # Importing it would slow the start of every program that does not await.
    import asyncio

    async def call(name: str) -> Any:
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                reply = ask(name)
                return await reply if inspect.isawaitable(reply) else reply
        except Exception:
            if limit.expired():
                raise TimeoutError(f"{quoted(name)} gave no answer within {timeout:g} s") from None
            raise

    def reply_of(task: asyncio.Task[Any], name: str) -> Any:
        try:
            return task.result()
        except asyncio.CancelledError as error:
            raise VotesackError(f"the call to {quoted(name)} was cancelled inside its client") from error

    while session.wanted:
        names = session.wanted if parallel else session.wanted[:1]
        tasks = {asyncio.create_task(call(name)): name for name in names}
        try:
            while tasks:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    name = tasks.pop(task)
                    session.tell(name, attempted(partial(reply_of, task, name), forgiving=forgiving))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class Asking(Metered):
    """A batch whose answers come from the callback of `decide_many`."""

    def __init__(
        self, service: Service, ask: AskMany, examples: int, inputs: Any, *, forgiving: bool
    ) -> None:
        policy = service.policy
        read = read_inputs(inputs, policy.input_featurizers, examples) if policy.input_featurizers else None
        if policy.draws_lots:
            read = service.with_tickets(read, tickets_in(inputs, examples), examples)
        coder = None if service.takes_points else service.coder()
        super().__init__(service, examples, coder, metered=True, inputs=read)
        self._ask = ask
        self._forgiving = forgiving
        if service.serves_replies:
            self.whole = {name: {} for name in policy.panel.order}
            self.refused = {name: np.zeros(examples, dtype=bool) for name in policy.panel.order}

    def _answers(self, name: str, rows: Ints) -> Answers:
        # A copy, so that a callback cannot change the rows that the policy goes on with.
        given = attempted(partial(self._ask, name, rows.copy()), forgiving=self._forgiving)
        count, whole = len(rows), self.service.serves_replies
        replies = [FAILED] * count if given is FAILED else _replies_for(name, given, count, whole=whole)
        coder = self.coder if self.service.rule.takes == "labels" else None
        if coder is not None and not whole and set(map(type, replies)) <= {str}:
            return Answers(np.fromiter(map(coder.__getitem__, replies), dtype=np.int32, count=count))
        checked = [
            _answer_for(self.service, name, reply, coder, forgiving=self._forgiving) for reply in replies
        ]
        has_failed = np.array([answer is FAILED for answer in checked], dtype=bool)
        if whole:
            contents = list(map(_content_of, replies))
            self.whole[name].update(zip(rows.tolist(), contents, strict=True))
            self.refused[name][rows] = ~has_failed & np.fromiter(map(is_refusal, contents), dtype=bool)
        for row in rows[has_failed].tolist():
            self.failed[row].append(name)
        self.untested[rows[has_failed]] = True
        return self._as_arrays(name, checked)

    def _as_arrays(self, name: str, checked: list[Answer]) -> Answers:
        confidence = np.array([answer.confidence for answer in checked], dtype=float)
        cost = np.array([answer.cost for answer in checked], dtype=float)
        labels = list(dict.fromkeys(label for answer in checked for label in answer.probabilities or ()))
        what = f"the probabilities of {quoted(name)}; ask for fewer rows at once"
        limits.PROBABILITY_CELLS.check(len(checked) * len(labels), what)
        columns = {label: place for place, label in enumerate(labels)}
        chances = np.full((len(checked), len(labels)), np.nan)
        for row, answer in enumerate(checked if labels else ()):
            for label, chance in (answer.probabilities or {}).items():
                chances[row, columns[label]] = chance
        codes = self.encoded(labels).tolist()
        values = self.encoded([answer.label for answer in checked])
        fingerprints = np.array(
            [-1 if answer.fingerprint is None else answer.fingerprint for answer in checked]
        )
        return Answers(values, confidence, chances if labels else None, codes, cost, fingerprints)


class _NoAnswerError(VotesackError):
    """A reply that holds no answer, which may be the member's fault."""


def is_forgiving(on_error: str) -> bool:
    if on_error not in ("raise", "abstain"):
        raise VotesackError(f"on_error: should be 'raise' or 'abstain', not {quoted(on_error)}")
    return on_error == "abstain"


def attempted(call: Callable[[], Any], *, forgiving: bool) -> Any:
    try:
        return call()
    except Exception:
        if forgiving:
            return FAILED
        raise


def _answer_for(
    service: Service, name: str, reply: Any, coder: LabelCodes | None, *, forgiving: bool
) -> Answer:
    """A callback's reply as the ensemble's policy gets it, once its format has found the answer."""
    answer = answer_of(
        name,
        reply,
        None if service.serves_replies else coder,
        whole=service.serves_replies,
        forgiving=forgiving,
    )
    if answer.label is None or not (service.serves_replies and (service.reads_replies or coder is not None)):
        return answer
    if not (label := service.matching.label(_content_of(reply))):
        return Answer(cost=answer.cost)
    return Answer(
        name if service.serves_whole else label, answer.confidence, None, answer.cost, fingerprint_of(label)
    )


def answer_of(
    name: str, reply: Any, coder: LabelCodes | None, *, whole: bool = False, forgiving: bool = False
) -> Answer:
    """A callback's reply, checked, with labels as the coder spells them.

    Without a coder it is a point or, with `whole`, anything at all. The member's name then stands for it.
    """
    if (is_answer := isinstance(reply, Answer)) and reply is FAILED:
        return FAILED
    content = reply.label if is_answer else reply
    try:
        if coder is not None:
            label: Label = _label(name, content, coder)
        else:
            label = _stand_in(name, content) if whole else _point(name, content)
        if not is_answer:
            return Answer(label)
        confidence, cost = _number(name, reply, reply.confidence), _number(name, reply, reply.cost)
        if cost is not None and not 0 <= cost < math.inf:
            raise _bad_reply(name, reply, "an Answer whose cost is 0 or more")
        chances = None if coder is None or reply.probabilities is None else _probabilities(name, reply, coder)
        if label is None and chances and not to_text(content).strip():
            label = max(chances, key=chances.__getitem__) or None
        return Answer(label, confidence, chances, cost)
    except _NoAnswerError:
        if forgiving:
            return FAILED
        raise


def _content_of(reply: Any) -> Any:
    return reply.label if isinstance(reply, Answer) else reply


def _stand_in(name: str, content: Any) -> str | None:
    if inspect.iscoroutine(content):
        raise _bad_reply(name, content, "the answer itself")
    return None if is_no_answer(content) else name


def _number(name: str, reply: Answer, value: Any) -> float | None:
    try:
        plain = value if type(value) is float else one_value(value)
        if isinstance(plain, str):
            raise TypeError
        is_given = plain == plain if type(plain) is float else to_text(plain)
        return float(plain) if is_given else None
    except (TypeError, ValueError, OverflowError):
        wanted = "an Answer whose confidence, probabilities and cost are numbers"
        raise _bad_reply(name, reply, wanted) from None


def _probabilities(name: str, reply: Answer, coder: LabelCodes) -> dict[str, float] | None:
    given: Any = reply.probabilities
    if not hasattr(given, "items"):
        raise _bad_reply(name, reply, "an Answer whose probabilities are a mapping from labels")
    chances: dict[str, float] = {}
    for key, value in given.items():
        if (chance := _number(name, reply, value)) is not None:
            if chance < 0:
                raise _bad_reply(name, reply, "an Answer whose probabilities are not negative")
            label = _label(name, key, coder) or ""
            chances[label] = chances.get(label, 0) + chance
    if (total := sum(chances.values())) > 1 + sum_tolerance(len(chances)):
        raise _bad_reply(name, reply, f"an Answer whose probabilities sum to at most 1, not {total:.4g}")
    if chances and len(chances) == coder.known - 1:
        rest = unlisted_label(chances, coder.labels[: coder.known])
        if rest and _label(name, reply.label, coder) in (None, rest):
            return chances | {rest: max(0.0, 1 - total)}
    return chances if total else None


def _point(name: str, reply: Any) -> Point | None:
    try:
        if isinstance(reply, str | bytes | Mapping | set):
            raise TypeError
        x, y = (math.nan, math.nan) if reply is None else map(float, reply)
    except (TypeError, ValueError):
        raise _bad_reply(name, reply, "(x, y) or None") from None
    if math.isinf(x) or math.isinf(y) or math.isnan(x) != math.isnan(y):
        raise _bad_reply(name, reply, "two finite numbers, or None")
    return None if math.isnan(x) else (x, y)


def _label(name: str, reply: Any, coder: LabelCodes) -> str | None:
    try:
        code = coder[reply] if type(reply) is str else coder.of_value(one_value(reply))
    except TypeError:
        raise _bad_reply(name, reply, "one label, a votesack.Answer, or None") from None
    return None if code == ABSTAIN else coder.labels[code]


def _replies_for(name: str, given: Any, rows: int, *, whole: bool) -> Sequence[Any]:
    """What `decide_many`'s callback returned, as a sequence with a reply for each row."""
    is_single = isinstance(given, str | bytes | Mapping | set) or getattr(given, "ndim", 1) == 0
    if is_single or not isinstance(given, Sized):
        raise _bad_reply(name, given, "a sequence, with an answer for each row")
    if len(given) != rows:
        raise VotesackError(f"{quoted(name)} gave {len(given)} answers for {rows} rows")
    if whole:
        return list(values_of(given))
    if hasattr(given, "dtype") and len(getattr(given, "shape", ())) == 1:
        # Through its column, so that it is read as it is in a frame.
        with suppress(TypeError):
            values, _, places = Column.of(given).factorized()
            return list(map([*values, None].__getitem__, places.tolist()))
    # Iterating over a data frame would give its columns.
    return cast(Sequence[Any], np.asarray(given) if hasattr(given, "columns") else given)


def _bad_reply(name: str, reply: Any, wanted: str) -> VotesackError:
    if inspect.iscoroutine(reply):
        reply.close()
        return VotesackError(f"{quoted(name)} answered with a coroutine; await it, or use `adecide`")
    return _NoAnswerError(f"{quoted(name)} answered {quoted(reply)}; it should be {wanted}")
