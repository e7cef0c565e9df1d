"""A member's limit on concurrent calls, and its retries."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from votesack._interfaces.connector import CallError, Reply

# The waits double from half a second, as those of OpenAI's own client do.
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
# Of its own, so as not to disturb a program that seeds the shared one.
_JITTER = random.Random()


class Throttle:
    def __init__(
        self,
        slots: AbstractAsyncContextManager[None],
        retries: int,
        patience: float,
        longest_pause: float = math.inf,
    ) -> None:
        """`patience` is the longest `Retry-After` to wait for. Under a longer one, calls fail at once."""
        self._slots = slots
        self._retries = retries
        self._patience = patience
        self._longest_pause = longest_pause
        self._paused_until = 0.0

    async def call(self, attempt: Callable[[], Awaitable[Reply]]) -> Reply:
        """A call keeps its slot between attempts, which eases the load on a server in trouble."""
        async with self._slots:
            retry = 0
            while True:
                await self._sit_out_a_pause()
                try:
                    return await attempt()
                except CallError as error:
                    if error.retry_after:
                        # A rate limit is about all the member's calls, not just this one.
                        pause = min(error.retry_after, self._longest_pause)
                        self._paused_until = max(self._paused_until, time.monotonic() + pause)
                    if not error.transient or retry == self._retries:
                        raise
                # The jitter keeps calls that failed together from returning together.
                await asyncio.sleep(min(_FIRST_WAIT * 2**retry, _LONGEST_WAIT) * _JITTER.uniform(0.5, 1))
                retry += 1

    async def _sit_out_a_pause(self) -> None:
        while (wait := self._paused_until - time.monotonic()) > 0:
            if wait > self._patience:
                raise CallError(f"it asks for a pause of {wait:,.0f} s", transient=False, retry_after=wait)
            await asyncio.sleep(wait)
