"""One decision by real calls, with a record of each."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from votesack._calling.chat import Chat
from votesack._calling.live_member import LiveMember
from votesack._calling.live_session import LiveSession
from votesack._calling.rows import Row
from votesack._data.answer import Answer
from votesack._formats.writing import storable
from votesack._interfaces.connector import CallError, Reply
from votesack._plugin.errors import VotesackError
from votesack._serve.replies import FAILED
from votesack._serve.service import Decision, Service


@dataclass(frozen=True)
class Call:
    """With neither a reply nor an error, it was cancelled."""

    seconds: float
    cost: float
    answer: Answer = FAILED
    reply: Reply | None = None
    error: VotesackError | None = None


class Chunk(NamedTuple):
    """A piece of a streamed reply, as the member's server sent it."""

    member: str
    content: Mapping[str, Any]


class Exchange:
    """Making one checks the row, so that a missing column is an error and not a member's failure.

    Attributes:
        calls: By member, those that have ended.
        streamer: The member whose reply has begun to go out, if any.
    """

    def __init__(
        self,
        service: Service,
        members: Mapping[str, LiveMember],
        row: Row,
        chat: Chat | None,
        *,
        forgiving: bool,
    ) -> None:
        self.row = row
        self.chat = chat
        self.calls: dict[str, Call] = {}
        self.streamer: str | None = None
        self._members = members
        self._forgiving = forgiving
        self._requests = {
            name: own.member.request(row, chat=chat)
            for name, own in members.items()
            if own.member.connector.chats or not (chat and chat.demand)
        }
        # The rule learned from the inputs as the votes table spells them.
        inputs = {title: storable(value) if isinstance(value, str) else value for title, value in row.items()}
        self.session = LiveSession(service, inputs, forgiving=forgiving)

    async def run(self, forward: Callable[[Chunk], None] | None = None) -> None:
        """`forward` gets the chunks of a member that is sure to be served, as they come."""
        while wanted := self.session.wanted:
            # Calls side by side would slow each other down, and so take longer than was recorded.
            if len(wanted) == 1 or any(self._members[name].member.goes_by_time for name in wanted):
                await self._ask(wanted[0], forward)
                continue
            asking = [asyncio.create_task(self._ask(name, None)) for name in wanted]
            try:
                await asyncio.gather(*asking)
            finally:
                for task in asking:
                    task.cancel()
                await asyncio.wait(asking)

    @property
    def decision(self) -> Decision:
        """With the cost of the real calls, and without the members that could not meet the chat's demand."""
        decision = self.session.decision
        return replace(
            decision,
            asked=[name for name in decision.asked if name in self.calls],
            failed=[name for name in decision.failed if name in self.calls],
            cost=self.spent,
        )

    @property
    def spent(self) -> float:
        return sum((call.cost for call in self.calls.values()), 0.0)

    @property
    def has_failed(self) -> bool:
        """Whether every call failed. A promise defers after one failure, and may leave the others untried."""
        is_left_to_a_person = self.session.decision.deferred and len(self.calls) < len(self._requests)
        return all(call.error for call in self.calls.values()) and not is_left_to_a_person

    async def _ask(self, name: str, forward: Callable[[Chunk], None] | None) -> None:
        if name not in self._requests:
            self.session.fail(name)
            return
        # Under declared labels, only the whole reply shows whether it is an answer.
        streams = forward and not self._members[name].member.labels and self.session.is_sure_to_serve(name)
        call = await self._call(name, forward if streams else None)
        if call.error and not self._forgiving:
            raise CallError(f"a call to {self._members[name].member.title} failed: {call.error}")
        if name == self.streamer and call.answer.label is None:
            self.session.end_with(name, call.answer)
        else:
            self.session.tell(name, call.answer)

    async def _call(self, name: str, forward: Callable[[Chunk], None] | None) -> Call:
        def pass_on(content: Mapping[str, Any]) -> None:
            assert forward is not None
            self.streamer = name
            forward(Chunk(name, content))

        member, request, started = self._members[name], self._requests[name], time.perf_counter()
        reply: Reply | None = None
        error: VotesackError | None = None
        answer = FAILED
        try:
            reply = await member.reply(request, pass_on if forward else None)
            answer = member.answer(request, reply)
        except VotesackError as failure:
            error = failure.with_traceback(None)
            if self._forgiving:
                member.report(error)
        finally:
            # Also for a call that is cancelled, since it may be billed.
            seconds = time.perf_counter() - started
            self.calls[name] = Call(seconds, member.cost(reply, error, seconds), answer, reply, error)
        return self.calls[name]
