"""One decision in progress. It does no I/O, so any driver can do the asking."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from votesack.data.answer import Answer
from votesack.data.examples import LabelCodes, form_of, is_refusal
from votesack.data.types import Floats
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import example_inputs
from votesack.plugin.rule import Verdict
from votesack.policy.batches import FAILED, answer_of, attempted, whole_answer_of
from votesack.policy.service import Decision, Heard, Label, Service


class Session:
    """Says whom to ask, and takes their answers. Get one from `Ensemble.session`.

    Attributes:
        wanted: The members to ask now, in any order or all at once. It is empty once there is a decision.
    """

    def __init__(self, service: Service, inputs: Any = None, *, forgiving: bool = False) -> None:
        self._service = service
        self._policy = service.wrapped
        featurizers = service.policy.input_featurizers
        self._inputs = example_inputs(inputs, featurizers) if featurizers else None
        if self._inputs:
            self._policy = self._policy.for_example(self._inputs)
        self._whole: dict[Label, Any] = {}
        self._forgiving = forgiving
        self._coder: LabelCodes | None = None
        self._answers = Heard()
        self._asked: list[str] = []
        self._problems: dict[str, str] = {}
        self._spared: list[str] = []
        self._verdict: Verdict | None = None
        self.wanted: list[str] = []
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
        if self._service.serves_whole:
            checked, self._whole[name] = whole_answer_of(name, answer, forgiving=self._forgiving)
        else:
            checked = self._service.as_it_is(answer) or self._checked(name, answer)
        if self._service.refusals_stand and is_refusal(self._whole.get(name, checked.label)):
            self._end_with_refusal(name, checked)
            return
        self._answers[name] = self._screened(name, checked)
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
        return self._whole.get(label, label)

    @property
    def decision(self) -> Decision:
        label, confidence = self._decided()
        deferred = label is None and self._service.least_confidence is not None
        panel = self._service.policy.panel
        failed = []
        spent = 0.0
        for name in self._asked:
            answer = self._answers[name]
            spent += panel.costs[name] if answer.cost is None else answer.cost
            if answer is FAILED:
                failed.append(name)
        backers = (name for name in panel.priority if self._answers.get(name, FAILED).label == label)
        member = None if label is None else next(backers, None)
        problems = [self._problems[name] for name in self._asked if name in self._problems]
        return Decision(self.label, confidence, deferred, self._asked.copy(), failed, spent, member, problems)

    def _end_with_refusal(self, name: str, refusal: Answer) -> None:
        """Asking on would be looking for a member that complies. No promise covers a refusal."""
        self._answers[name] = refusal
        self._spared = [other for other in self.wanted if other != name]
        self._asked = [other for other in self._asked if other not in self._spared]
        self.wanted = []
        self._verdict = Verdict(refusal.label if self._service.least_confidence is None else None)

    def _screened(self, name: str, answer: Answer) -> Answer:
        if answer is FAILED:
            self._answers.untested = True
        if screen := self._service.screens.get(name):
            answer, flaw, problem = screen.one(answer)
            if flaw:
                self._answers.untested = True
            if problem:
                self._problems[name] = problem
        return answer

    def _checked(self, name: str, reply: Any) -> Answer:
        if self._coder is None and not self._service.takes_points:
            self._coder = self._service.coder()
        return answer_of(name, reply, self._coder, forgiving=self._forgiving)

    def _decided(self) -> Verdict:
        if self._verdict is None:
            raise VotesackError(f"there is no decision yet; ask {listed(self.wanted)}")
        return self._verdict

    def _advance(self) -> None:
        step = self._policy.step(self._answers)
        if isinstance(step, Verdict):
            self._verdict = step
        else:
            self.wanted = list(step.names)
            self._asked += self.wanted


# MERGED The driver for callbacks that are awaited.
#
# Each call runs in a task of its own. Clients may swallow a cancellation, wrap it in an error of theirs, or
# leak one that nobody asked for, so only the driver's own wait says whether the decision was cancelled.


async def drive(
    session: Session, ask: Callable[[str], Any], timeout: float | None, *, forgiving: bool, parallel: bool
) -> None:
    while session.wanted:
        names = session.wanted if parallel else session.wanted[:1]
        calls = {asyncio.create_task(_call(ask, name, timeout)): name for name in names}
        try:
            while calls:
                done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
                for call in done:
                    name = calls.pop(call)
                    session.tell(name, attempted(partial(_reply_of, call, name), forgiving=forgiving))
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)


async def _call(ask: Callable[[str], Any], name: str, timeout: float | None) -> Any:
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            reply = ask(name)
            return await reply if inspect.isawaitable(reply) else reply
    except Exception:
        if limit.expired():
            raise TimeoutError(f"{quoted(name)} gave no answer within {timeout:g} s") from None
        raise


def _reply_of(call: asyncio.Task[Any], name: str) -> Any:
    try:
        return call.result()
    except asyncio.CancelledError as error:
        raise VotesackError(f"the call to {quoted(name)} was cancelled inside its client") from error


# MERGED A session whose members are really called, so that they may fail, or stream their replies.

_ANY_LABEL = "any answer"


class LiveSession(Session):
    @property
    def summary(self) -> Floats | None:
        """Of this example's inputs, for the log."""
        return self._service.policy.summary(self._inputs) if self._inputs else None

    @property
    def numeric_inputs(self) -> dict[str, float | list[float] | None]:
        """As they were read, whichever way they were written."""
        found: dict[str, float | list[float] | None] = {}
        for name, column in self._inputs.columns.items() if self._inputs else ():
            if form_of(column) == "numbers":
                (numbers,) = column.tolist()
                found[name] = None if np.isnan(column).all() else numbers if len(numbers) > 1 else numbers[0]
        return found

    @property
    def problems(self) -> Mapping[str, str]:
        """By member."""
        return self._problems

    def is_sure_to_serve(self, name: str) -> bool:
        """Whether any answer by this member will be the decision, with nobody asked after it."""
        service = self._service
        if self.wanted != [name] or not (service.serves_whole or self._is_alone_with_free_text(name)):
            return False
        if service.policy.reads_details:
            return self._policy.serves_any_answer(self._answers, name)
        # The policy cannot tell one such answer from another, so one trial speaks for all.
        label = name if service.serves_whole else _ANY_LABEL
        answers = copy.copy(self._answers)
        answers[name] = Answer(label)
        step = self._policy.step(answers)
        return isinstance(step, Verdict) and step.label == label

    def end_with(self, name: str, answer: Answer) -> None:
        """For a member whose reply has gone out in part, and gave no answer. Nobody can take over."""
        self._answers[name] = answer
        self.wanted = []
        self._verdict = Verdict(None)

    def _is_alone_with_free_text(self, name: str) -> bool:
        service, form = self._service, self._service.forms.get(name)
        has_labels = service.labels or service.valid or (form and form.labels is not None)
        return len(service.policy.panel.order) == 1 and not has_labels
