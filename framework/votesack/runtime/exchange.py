"""One decision by real calls, with a record of each."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from votesack.data.answer import Answer
from votesack.data.examples import is_refusal
from votesack.errors import VotesackError, printable
from votesack.io.outputs import storable
from votesack.plugin.connector import CallError, Forward, Reply, Request
from votesack.policy.batches import FAILED
from votesack.policy.ensemble import Ensemble
from votesack.policy.service import Decision, Service
from votesack.policy.session import LiveSession
from votesack.runtime.member import Member, is_refused
from votesack.runtime.rows import Chat, Row
from votesack.runtime.throttle import CircuitBreaker, Throttle

# MERGED A member while somebody is waiting for it: its limits, and what its calls cost.

# The next member can answer: one quick retry, and no long pause.
_USUAL_RETRIES, _PATIENCE_SECONDS = 1, 2
# One request's `Retry-After` of a day must not take the member from everyone for that long.
_LONGEST_PAUSE = 30
# A member that is down, or fails now and then, must not flood the terminal.
_SECONDS_BETWEEN_REPORTS = 60

_log = logging.getLogger("votesack")


class LiveMember:
    """All its calls must run in one event loop."""

    def __init__(self, member: Member, ensemble: Ensemble, *, quotes: bool) -> None:
        """`quotes` says whether a warning may have the member's own words, which may hold a user's."""
        self.member = member
        self.breaker = CircuitBreaker(member.connector.timeout, member.connector.concurrency)
        self._quotes = quotes
        self._is_promised = ensemble.promise is not None
        setups = ensemble.recorded_with or {}
        self._recorded = setups.get(member.name)
        self._is_timed = any(setup.is_timed for setup in setups.values())
        self._recorded_cost = ensemble.costs[ensemble.members.index(member.name)]
        self._serves_whole = ensemble.service.serves_whole
        self._reported_at = -math.inf
        connector = member.connector
        most = connector.concurrency or (None if member.client.overlaps else 1)
        retries = _USUAL_RETRIES if connector.retries is None else connector.retries
        self.throttle = Throttle(
            asyncio.Semaphore(most) if most else nullcontext(), retries, _PATIENCE_SECONDS, _LONGEST_PAUSE
        )

    def answer(self, request: Request, reply: Reply) -> Answer:
        return self.member.answer(request, reply, whole=self._serves_whole)

    def cost(self, reply: Reply | None, lost_attempts: int, seconds: float) -> float:
        """In the ensemble's unit. Where it is not known, the usual cost stands in."""
        if self._is_timed:
            if reply and reply.seconds is not None:
                return reply.seconds
            return seconds if lost_attempts else 0.0
        lost = lost_attempts * self.usual_cost
        if reply is None:
            return lost
        cost = self.member.cost(reply)
        return lost + (self.usual_cost if cost.is_time or cost.amount is None else cost.amount)

    @property
    def usual_cost(self) -> float:
        price = None if self._is_timed else self.member.connector.cost
        return self._recorded_cost if price is None else price

    def report(self, error: CallError) -> None:
        if error.kind != "down" and (now := time.monotonic()) - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            cause = error if self._quotes else printable(error.summary)
            _log.warning("Passing over a member, since a call to %s failed: %s", self.member.title, cause)

    def changes(self) -> Iterator[str]:
        """A sentence for each way in which it is not called as it was recorded. Raises under a promise."""
        member, recorded = self.member, self._recorded
        if recorded is None:
            return
        if differences := member.setup(is_timed=recorded.is_timed).differences_from(recorded):
            change = f"{member.title} is not called as it was recorded: {'; '.join(differences)}."
            if self._is_promised:
                raise VotesackError(
                    f"{change} The promise was not tested so; undo that, or record and select again"
                )
            yield f"{change} The ensemble's figures may not hold, so record and select again."
        if recorded.is_timed and member.has_price:
            yield f"{member.title} has a price, which is not used, since the ensemble's costs are seconds."
        if not recorded.is_timed and member.connector.chats and not member.has_price:
            yield f"{member.title} has no price now, so each of its calls counts at its recorded mean cost."


# MERGED One member's part in a decision: its attempts within one deadline, and what they cost.


class Call:
    """
    Attributes:
        has_started: Whether an attempt went out. A member that is down is skipped, and a caller may leave
            while its call is in the queue.
        has_streamed: Whether a chunk has gone out. There is then no retry, and the deadline is for the next.
        seconds: Without the wait in our own queue, which does not count toward the deadline either.
    """

    def __init__(
        self,
        live: LiveMember,
        request: Request,
        forward: Forward | None,
        may_pay_again: Callable[[float], bool],
    ) -> None:
        """`may_pay_again` takes the cost of a further attempt, after one that may have been billed."""
        self.answer: Answer = FAILED
        self.reply: Reply | None = None
        self.error: CallError | None = None
        self.seconds = 0.0
        self.cost = 0.0
        self.has_started = False
        self.has_streamed = False
        self._live = live
        self._member = live.member
        self._request = request
        self._forward = forward
        self._may_pay_again = may_pay_again
        self._deadline = asyncio.timeout(None)
        self._is_probe = False
        self._began: float | None = None
        # Attempts that went out and brought no reply, but may be billed.
        self._lost_attempts = 0

    async def run(self) -> None:
        try:
            self._skip_if_down()
            self.reply = await (self._in_turn() if self._member.client.overlaps else self._keeping_its_slot())
            self.answer = self._live.answer(self._request, self.reply)
        except CallError as error:
            self.error = error.with_traceback(None)
        except asyncio.CancelledError:
            if self.has_started:
                self.error = CallError("its caller left", kind="cancelled")
            raise
        finally:
            self.seconds = 0.0 if self._began is None else time.perf_counter() - self._began
            self.cost = self._live.cost(self.reply, self._lost_attempts, self.seconds)

    def _skip_if_down(self) -> None:
        breaker = self._live.breaker
        if breaker.is_down and not self._is_probe:
            self._is_probe = breaker.takes_a_probe()
            if not self._is_probe:
                raise CallError("it is down", kind="down", retry_after=breaker.seconds_to_probe)

    async def _in_turn(self) -> Reply:
        throttle, breaker = self._live.throttle, self._live.breaker
        async with throttle.slots:
            self._skip_if_down()
            self._began = time.perf_counter()
            breaker.begin(self)
            try:
                async with self._deadline:
                    self._extend_the_deadline()
                    reply = await throttle.retrying(self._attempt, self._may_retry)
            except TimeoutError:
                breaker.fail(self, "timeout")
                raise self._member.timeout_error() from None
            except BaseException as error:
                breaker.fail(self, error.kind if isinstance(error, CallError) else "cancelled")
                raise
            breaker.hear(self)
            return reply

    async def _attempt(self) -> Reply:
        self.has_started = True
        self._lost_attempts += 1
        streams = self._forward is not None and self._member.client.overlaps
        try:
            reply = await self._member.attempt(self._request, self._pass_on if streams else None)
        except CallError as error:
            self._lost_attempts -= not (error.maybe_billed or self.has_streamed)
            raise
        self._lost_attempts -= 1
        return reply

    def _may_retry(self, error: CallError) -> bool:
        if self.has_streamed or self._is_probe:
            return False
        return not error.maybe_billed or self._may_pay_again(self._live.usual_cost)

    def _pass_on(self, chunk: Mapping[str, Any]) -> None:
        if self._forward and not self._deadline.expired():
            self.has_streamed = True
            self._live.breaker.hear(self)
            self._extend_the_deadline()
            self._forward(chunk)

    def _extend_the_deadline(self) -> None:
        self._deadline.reschedule(asyncio.get_running_loop().time() + self._member.connector.timeout)

    async def _keeping_its_slot(self) -> Reply:
        """A function that is not safe in several threads runs on when its caller leaves; others must wait."""
        calling = asyncio.create_task(self._in_turn())
        # Nobody may be left to hear of its error.
        calling.add_done_callback(lambda _: calling.cancelled() or calling.exception())
        try:
            await asyncio.wait([calling])
            return calling.result()
        finally:
            if not self.has_started:
                calling.cancel()


class Chunk(NamedTuple):
    """A piece of a streamed reply, as the member's server sent it."""

    member: str
    content: Mapping[str, Any]


class Exchange:
    """Making one checks the row, so that a missing column is an error and not a member's failure.

    Attributes:
        calls: By member, those that have begun.
    """

    def __init__(
        self,
        service: Service,
        members: Mapping[str, LiveMember],
        row: Row,
        chat: Chat | None,
        *,
        forgiving: bool,
        spare_budget: float,
    ) -> None:
        """`spare_budget` is what a hard budget leaves for retries, if every member is asked."""
        self.row = row
        self.chat = chat
        self.calls: dict[str, Call] = {}
        self._members = members
        self._forgiving = forgiving
        self._spare_budget = spare_budget
        self._requests = {name: own.member.request(row, chat) for name, own in members.items()}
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
        """With the cost of the real calls. One that was given up, as after a hang-up, has no label."""
        if not self.session.wanted:
            return replace(self.session.decision, cost=self.spent)
        asked = {name: call for name, call in self.calls.items() if call.has_started or call.error}
        failed = [name for name, call in asked.items() if call.error]
        return Decision(None, None, False, list(asked), failed, self.spent)

    @property
    def refusers(self) -> list[str]:
        """The members that gave a safety refusal."""
        return [
            name
            for name, call in self.calls.items()
            if is_refused(call.reply) or is_refusal(call.answer.label)
        ]

    @property
    def streamer(self) -> str | None:
        """The member whose reply has begun to go out, if any."""
        return next((name for name, call in self.calls.items() if call.has_streamed), None)

    @property
    def spent(self) -> float:
        return sum((call.cost for call in self.calls.values()), 0.0)

    @property
    def has_failed(self) -> bool:
        """Whether every call failed. A promise defers after one failure, and may leave the others untried."""
        is_left_to_a_person = self.decision.deferred and len(self.calls) < len(self._requests)
        errors = [call.error for call in self.calls.values()]
        return bool(errors) and all(errors) and not is_left_to_a_person

    async def _ask(self, name: str, forward: Callable[[Chunk], None] | None) -> None:
        live = self._members[name]
        call = self.calls[name] = Call(
            live, self._requests[name], self._passing_on(name, forward), self._may_pay_again
        )
        await call.run()
        if call.error and not self._forgiving:
            raise CallError(f"a call to {live.member.title} failed: {call.error}")
        if call.error:
            live.report(call.error)
        if call.has_streamed and call.answer.label is None:
            self.session.end_with(name, call.answer)
        else:
            self.session.tell(name, call.answer)

    def _may_pay_again(self, cost: float) -> bool:
        if fits := cost <= self._spare_budget:
            self._spare_budget -= cost
        return fits

    def _passing_on(self, name: str, forward: Callable[[Chunk], None] | None) -> Forward | None:
        """Under declared labels, only the whole reply shows whether it is an answer."""
        if forward is None or self._members[name].member.labels or not self.session.is_sure_to_serve(name):
            return None
        return lambda content: forward(Chunk(name, content))
