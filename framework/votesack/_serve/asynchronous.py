"""The driver for callbacks that are awaited."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from votesack._plugin.errors import quoted
from votesack._serve.replies import FAILED
from votesack._serve.session import Session


async def drive(
    session: Session, ask: Callable[[str], Any], timeout: float | None, *, forgiving: bool, parallel: bool
) -> None:
    async def call(name: str) -> None:
        limit = asyncio.timeout(timeout)
        try:
            async with limit:
                reply = ask(name)
                reply = await reply if inspect.isawaitable(reply) else reply
        except Exception:
            if forgiving:
                reply = FAILED
            elif limit.expired():
                raise TimeoutError(f"{quoted(name)} gave no answer within {timeout:g} s") from None
            else:
                raise
        session.tell(name, reply)

    while session.wanted:
        if not parallel or len(session.wanted) == 1:
            await call(session.wanted[0])
            continue
        try:
            async with asyncio.TaskGroup() as calls:
                for name in session.wanted:
                    calls.create_task(call(name))
        except ExceptionGroup as errors:
            # The caller expects the client's own error, as without `parallel`.
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
