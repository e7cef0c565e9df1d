"""One member's part in a decision: its attempts within one deadline, and what they cost."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from votesack._calling.live_member import LiveMember
from votesack._data.answer import Answer
from votesack._interfaces.connector import CallError, Forward, Reply, Request
from votesack._plugin.errors import VotesackError
from votesack._serve.replies import FAILED


class Call:
    """If it ends with neither a reply nor an error, it was cancelled.

    Attributes:
        has_streamed: Whether a chunk has gone out. There is then no retry, and the deadline is for the next.
    """

    def __init__(self, live: LiveMember, request: Request, forward: Forward | None) -> None:
        self.answer: Answer = FAILED
        self.reply: Reply | None = None
        self.error: VotesackError | None = None
        self.seconds = 0.0
        self.cost = 0.0
        self.has_streamed = False
        self._live = live
        self._member = live.member
        self._request = request
        self._forward = forward
        self._deadline = asyncio.timeout(live.member.connector.timeout)
        self._has_started = False
        # Attempts that went out and brought no reply, but may be billed.
        self._lost_attempts = 0

    async def run(self) -> None:
        started = time.perf_counter()
        try:
            async with self._deadline:
                if self._member.client.overlaps:
                    self.reply = await self._live.throttle.call(self._attempt)
                else:
                    self.reply = await self._keeping_its_slot()
            self.answer = self._live.answer(self._request, self.reply)
        except TimeoutError:
            self.error = self._member.timeout_error()
        except VotesackError as error:
            self.error = error.with_traceback(None)
        finally:
            self.seconds = time.perf_counter() - started
            self.cost = self._live.cost(self.reply, self._lost_attempts, self.seconds)

    async def _attempt(self) -> Reply:
        self._has_started = True
        self._lost_attempts += 1
        streams = self._forward is not None and self._member.client.overlaps
        try:
            reply = await self._member.attempt(self._request, self._pass_on if streams else None)
        except VotesackError as error:
            if self.has_streamed:
                raise CallError(str(error), transient=False) from None
            if not (isinstance(error, CallError) and error.maybe_billed):
                self._lost_attempts -= 1
            raise
        self._lost_attempts -= 1
        return reply

    def _pass_on(self, chunk: Mapping[str, Any]) -> None:
        if self._forward and not self._deadline.expired():
            self.has_streamed = True
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._member.connector.timeout)
            self._forward(chunk)

    async def _keeping_its_slot(self) -> Reply:
        """A function that is not safe in several threads runs on when its caller leaves; others must wait."""
        calling = asyncio.create_task(self._live.throttle.call(self._attempt))
        # Nobody may be left to hear of its error.
        calling.add_done_callback(lambda _: calling.cancelled() or calling.exception())
        try:
            await asyncio.wait([calling])
            return calling.result()
        finally:
            if not self._has_started:
                calling.cancel()
