"""An event loop in a thread of its own, so that members can be called from any thread, loop or notebook."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent import futures
from typing import Any, TypeVar

from votesack.errors import VotesackError
from votesack.plugin.connector import Client

_Value = TypeVar("_Value")
# How often a waiting thread looks up: for Ctrl-C on Windows, and to show progress.
_TICK_SECONDS = 0.2
# A function that blocks the loop must not keep its process from ending.
_SECONDS_TO_CLOSE = 5


class BackgroundLoop:
    """It starts on first use, so that a server may fork its workers before that."""

    def __init__(self, clients: Iterable[Client]) -> None:
        self._clients = list(clients)
        self._lock = threading.Lock()
        self._started: tuple[asyncio.AbstractEventLoop, threading.Thread, int] | None = None
        self._is_closed = False

    def submit(self, work: Callable[[], Coroutine[Any, Any, _Value]]) -> futures.Future[_Value]:
        with self._lock:
            if self._is_closed:
                raise VotesackError("this connection is closed")
            loop, _, process = self._started = self._started or self._start()
            if process != os.getpid():
                raise VotesackError("this connection was in use before the process forked; connect again")
            return asyncio.run_coroutine_threadsafe(work(), loop)

    def run(
        self, work: Callable[[], Coroutine[Any, Any, _Value]], tick: Callable[[], None] = lambda: None
    ) -> _Value:
        """Wait for the work. Ctrl-C cancels it."""
        outcome = self.submit(work)
        try:
            while not futures.wait([outcome], _TICK_SECONDS).done and not outcome.cancelled():
                tick()
            return outcome.result()
        finally:
            outcome.cancel()

    def close(self) -> None:
        """Cancel what is under way, and close the clients."""
        with self._lock:
            started, self._started = self._started, None
            self._is_closed = True
        if started and started[2] == os.getpid():
            loop, thread, _ = started
            loop.call_soon_threadsafe(loop.stop)
            # The garbage collector may call this in the loop's own thread.
            if thread is not threading.current_thread():
                thread.join(_SECONDS_TO_CLOSE)

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread, int]:
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._serve, args=[loop], name="votesack-calls", daemon=True)
        thread.start()
        return loop, thread, os.getpid()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            loop.run_forever()
            loop.run_until_complete(self._wind_down())
        finally:
            loop.close()

    async def _wind_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(client.close() for client in self._clients), return_exceptions=True)
