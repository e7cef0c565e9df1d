"""One request's calls: those for its decision, and after the reply those for its audit."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from votesack.data.call import Call, CallError, Calls
from votesack.errors import VotesackError, quoted
from votesack.io.outputs import storable
from votesack.plugin.connector import Forward
from votesack.policy.service import Decision, Service
from votesack.policy.session import FAILED, Session
from votesack.runtime.caller import Caller, SideCaller, all_of
from votesack.runtime.conversation import mark_of, without_marks
from votesack.runtime.folder import AUDIT
from votesack.runtime.judge import Grader
from votesack.runtime.lineup import Lineup
from votesack.runtime.log import Logged
from votesack.runtime.member import Member
from votesack.runtime.rows import Chat, Row
from votesack.runtime.steering import Assignment, Consulted

# An audit without the reference's answer counts as a difference for good, so that is worth more attempts.
_PAUSES_FOR_THE_REFERENCE = (2, 10, 60)
_LACKING = "An audit lacks an answer"
_UNDECIDED = Decision(None, None, False, [], [], 0.0)


class Exchange:
    """One decision by real calls.

    Attributes:
        calls: By member, those that have begun. Once one has ended, its bill is in the ensemble's unit.
        decision: Until it is reached, or if it is given up as after a hang-up, it has no label.
    """

    def __init__(self, lineup: Lineup, assignment: Assignment, row: Row, chat: Chat | None) -> None:
        marks: list[str] = []
        if chat and chat.has_history:
            messages, marks = without_marks(chat.messages)
            chat = Chat(messages, chat.options)
        self.row = row
        self.calls = Calls()
        self.decision = _UNDECIDED
        self.is_cut_short = True
        self._has_fallen_back = False
        self.lineup = lineup
        self.assignment = assignment
        self.rung = rung = lineup.rungs[assignment.place]
        self._chat = chat
        self._spare_budget = rung.spare_budget
        inputs = inputs_in(row, rung.service)
        self.session = Session(rung.service, inputs, forgiving=lineup.options.is_forgiving)
        # The members that the next turn may be routed to without a mark. After a neighbour, it may be any.
        self._routed = self.session.wanted
        if (conversations := lineup.conversations) and rung is not lineup.home:
            self._routed = list(conversations.rank)
        elif conversations and chat and chat.has_history:
            self._routed = [conversations.routed(chat, Row(inputs))]
            member = max([*self._routed, *conversations.marked(marks)], key=conversations.rank.__getitem__)
            if member not in self.session.wanted:
                self.session.stay_with(member)

    def mark(self, speaker: str | None) -> str | None:
        """The mark, if one is needed, by which the conversation's next turn will find this member."""
        if (conversations := self.lineup.conversations) is None or speaker not in conversations.rank:
            return None
        rank = conversations.rank
        return mark_of(speaker) if rank[speaker] > min(map(rank.__getitem__, self._routed)) else None

    async def decide(self, forward: Forward | None = None) -> Decision:
        """Ask whom the policy wants. `forward` gets the chunks of a member that is sure to be served."""
        decision = None
        try:
            while wanted := self.session.wanted:
                # Calls side by side would slow each other down, and so take longer than was recorded.
                if len(wanted) == 1 or (
                    any(self.rung.members[name].goes_by_time for name in wanted)
                    and not self.rung.ensemble.needs_parallel_calls
                ):
                    await self._ask(self._call_to(wanted[0]), forward)
                else:
                    await self._ask_together(wanted)
            decision = await self._with_fallback(self.session.decision)
        finally:
            # Calls are paid for however it ends, so they are logged even if it is cancelled.
            self.is_cut_short = decision is None
            if decision is None:
                asked = [name for name, call in self.calls.items() if call.attempts or call.error]
                self.decision = Decision(None, None, False, asked, list(self.calls.errors), self.calls.spent)
            else:
                self.decision = replace(decision, cost=self.calls.spent)
            if self.lineup.log and (self.decision.asked or decision):
                self.lineup.log.write(self._logged(self.calls))
        return self.decision

    @property
    def has_failed(self) -> bool:
        """Whether every call failed. A promise defers after one failure, and may leave the others untried."""
        is_left_to_a_person = self.decision.deferred and len(self.calls) < len(self.rung.members)
        return 0 < len(self.calls.errors) == len(self.calls) and not is_left_to_a_person

    @property
    def possible_speakers(self) -> list[str]:
        """Whose reply may be served, the best first, if there is no label but a tool call or a refusal."""
        if self._has_fallen_back:
            return [str(self.lineup.fallback)]
        return [] if self.decision.deferred else self.rung.ensemble.priority

    @property
    def consulted(self) -> Consulted | None:
        """How the decision compares with the reference's reply, if it asked the reference."""
        if not (brief := self.lineup.brief):
            return None
        return self._compared(self._made_already(self.lineup.audited[brief.reference_title]))

    async def audit(self) -> tuple[Calls, Consulted | None]:
        """Put the request to those who were not asked. Returns the calls that this took, too."""
        lineup, brief, assignment = self.lineup, self.lineup.brief, self.assignment
        assert brief
        assert lineup.audit_log
        paid = Calls()
        if not assignment.is_surveyed:
            return paid, self._compared(await self._answer_of(lineup.audited[brief.reference_title], paid))
        is_planned = not lineup.options.audit and lineup.plan.lesson == assignment.lesson
        keys = {
            name: own.key for name, own in brief.members.items() if name in lineup.plan.keys or not is_planned
        }
        members = [lineup.audited[title] for name in keys for title in brief.members[name].titles]
        calls, scores = Calls(), dict[str, float]()

        async def survey(member: Member) -> None:
            calls[member.name] = call = await self._answer_of(member, paid)
            if (score := await self._score(member, call, paid)) is not None:
                scores[f"{member.name}_score"] = score

        await all_of(map(survey, members))
        timed = [own.name for own in members if (reply := calls[own.name].reply) and own.is_timed(reply)]
        asked = {"lesson": assignment.lesson, "keys": keys, "logged": lineup.titles, "timed": timed}
        lineup.audit_log.write(self._logged(calls), **scores, **{AUDIT: asked})
        return paid, self._compared(calls[brief.reference_title])

    async def _answer_of(self, member: Member, paid: Calls) -> Call:
        """The decision's call to the member, or else a new one. The reference is asked until it answers."""
        assert self.lineup.brief
        call = self._made_already(member)
        for pause in (0, *_PAUSES_FOR_THE_REFERENCE):
            if call and (member.name != self.lineup.brief.reference_title or self._compared(call)):
                break
            await asyncio.sleep(pause)
            try:
                call = Call(member.name, member.request(self.row, self._chat))
            except VotesackError as error:
                return self._unaskable(member, error)
            paid[f"{member.name} {pause}"] = call
            await self._make_aside(self.lineup.roster.side_caller(member.origin.name), call)
        assert call
        return call

    def _made_already(self, member: Member) -> Call | None:
        """The decision's call to this sample of the member, under whichever title."""
        for name, call in self.calls.items():
            own = self.rung.members[name]
            if (own.origin.name, own.sample) == (member.origin.name, member.sample):
                return call
        return None

    def _compared(self, call: Call | None) -> Consulted | None:
        """How the decision compares with this call to the reference. A rejection counts as a blank answer."""
        if call is None or call.outcome in ("failed", "cancelled"):
            return None
        served, key_of = self.decision.label, self.lineup.home.service.matching.label
        if call.member == (self.lineup.fallback if self._has_fallen_back else self.decision.member):
            return Consulted(False, call.bill or 0)
        # Two replies without a label may be two different calls of tools.
        return Consulted(served is None or key_of(served) != key_of(call.answer.label), call.bill or 0)

    async def _score(self, member: Member, call: Call, paid: Calls) -> float | None:
        """The judge's score for the answer, if there is a judge and its verdict is clear."""
        if (caller := self.lineup.roster.judge) is None:
            return None
        judge, answer = caller.member, call.answer.label
        assert isinstance(judge, Grader)
        verdicts: list[Any] = []
        try:
            while judging := judge.next_call(self.row, member, answer, verdicts):
                paid[f"{member.name} judged {len(verdicts)}"] = judging
                await self._make_aside(caller, judging)
                verdicts.append(judging.answer.label)
        except VotesackError as error:
            self._unaskable(judge, error)
        return judge.score(verdicts[-1], answer) if verdicts else None

    def _unaskable(self, member: Member, error: VotesackError) -> Call:
        """A failed call in place of one whose template needs a column that the request lacks."""
        failure = CallError(str(error), rejected=True, summary=str(error))
        self.lineup.roster.report(member.name, failure, _LACKING)
        return Call(member.name, error=failure, bill=0)

    async def _make_aside(self, caller: SideCaller, call: Call) -> None:
        await caller.make_aside(call)
        call.bill = self.lineup.cost_of(call)
        if call.error:
            self.lineup.roster.report(call.member, call.error, _LACKING)

    def _logged(self, calls: Calls) -> Logged:
        return Logged(self.row, self.session, calls, self.decision, self.rung.service, self.rung.version)

    async def _with_fallback(self, decision: Decision) -> Decision:
        """The fallback's answer to what a promise defers. A reference's is served wherever it is known."""
        name = self.lineup.fallback
        if name is None or self.calls.streamer or (self.rung.service.refusals_stand and self.calls.refusers):
            return decision
        is_learning = self.lineup.options.promise is not None
        if not (decision.deferred or (is_learning and (name in self.calls or not decision.member))):
            return decision
        if name not in self.calls:
            await self._make(self._call_to(name))
            decision = replace(decision, asked=[*decision.asked, name], failed=list(self.calls.errors))
        if self.calls[name].error:
            # A vote may give a label that no member did, and of such a one there may be only a digest.
            return decision if decision.member else replace(decision, label=None, confidence=None)
        self._has_fallen_back = True
        label = self.calls[name].answer.label
        confidence = decision.confidence if label is not None and label == decision.label else None
        return replace(decision, label=label, member=None if label is None else name, confidence=confidence)

    def _call_to(self, name: str) -> Call:
        if name not in self.calls:
            self.calls[name] = Call(name, self.rung.members[name].request(self.row, self._chat))
        return self.calls[name]

    async def _ask_together(self, names: Iterable[str]) -> None:
        by_caller: dict[Caller, list[Call]] = {}
        for name in names:
            by_caller.setdefault(self.lineup.caller_of(name), []).append(self._call_to(name))
        await all_of(caller.together(calls, self._ask) for caller, calls in by_caller.items())

    async def _ask(self, call: Call, forward: Forward | None = None) -> None:
        name = call.member
        # Only the whole reply shows whether it is one of the labels, or passes the check.
        if forward and (
            self.rung.members[name].labels
            or self.lineup.roster.check.may_reject(call.request)
            or not self.session.is_sure_to_serve(name)
        ):
            forward = None
        await self._make(call, forward)
        answer = FAILED if call.error else call.answer
        if call.has_streamed and answer.label is None:
            self.session.end_with(name, answer)
        else:
            self.session.tell(name, answer)
        if call.objection:
            self.session.problems[name] = f"The answer of {quoted(name)} {call.objection}."

    async def _make(self, call: Call, forward: Forward | None = None) -> None:
        name = call.member
        try:
            await self.lineup.caller_of(name).make(call, forward, partial(self._may_pay_again, name))
        finally:
            call.bill = self.lineup.cost_of(call)
        if call.error and not self.lineup.options.is_forgiving:
            raise CallError(f"a call to {quoted(name)} failed: {call.error}")
        if call.error:
            self.lineup.roster.report(name, call.error)

    def _may_pay_again(self, name: str) -> bool:
        if fits := (cost := self.lineup.usual_cost(name)) <= self._spare_budget:
            self._spare_budget -= cost
        return fits


def inputs_in(row: Row, service: Service) -> Mapping[str, Any]:
    """The row as the votes table spells it, which is what a rule that reads any of it has learned from."""
    if not (service.policy.input_featurizers or service.policy.draws_lots):
        return row
    return {title: storable(value) if isinstance(value, str) else value for title, value in row.items()}
