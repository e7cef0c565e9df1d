"""Threads for functions that block. Unlike an executor's, one that hangs does not keep the process alive."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

_Inbox: TypeAlias = SimpleQueue[Callable[[], None] | None]


class Threads:
    """An idle thread is used again, since models keep warm state in theirs."""

    def __init__(self) -> None:
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []

    async def run(self, call: Callable[[], Any]) -> Any:
        inbox = self._idle.pop() if self._idle else self._start()
        outcome: Future[Any] = Future()
        # A thread cannot be stopped, so its future must not be cancelled under it.
        outcome.set_running_or_notify_cancel()
        inbox.put(partial(self._work, call, inbox, outcome))
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)

    def _start(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        self._all.append(inbox)
        threading.Thread(target=_serve, args=[inbox], name="votesack-function", daemon=True).start()
        return inbox

    def _work(self, call: Callable[[], Any], inbox: _Inbox, outcome: Future[Any]) -> None:
        try:
            report = partial(outcome.set_result, call())
        except BaseException as error:
            report = partial(outcome.set_exception, error)
        # Before the caller hears, so that its next call finds this thread.
        self._idle.append(inbox)
        report()


def _serve(inbox: _Inbox) -> None:
    while work := inbox.get():
        work()
