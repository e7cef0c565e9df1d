"""The driver for callbacks that are awaited.

Each call runs in a task of its own. Clients may swallow a cancellation, wrap it in an error of theirs, or
leak one that nobody asked for, so only the driver's own wait says whether the decision was cancelled.
"""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from votesack._plugin.errors import VotesackError, quoted
from votesack._serve.replies import attempted
from votesack._serve.session import Session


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
