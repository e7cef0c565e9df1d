"""POST /v1/chat/completions: one request from its body to its last chunk, unless the client hangs up."""

import asyncio
import time

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from votesack._calling.exchange import Chunk, Exchange
from votesack._calling.serving import LiveEnsemble
from votesack._gateway.errors import ApiError, invalid
from votesack._gateway.metrics import Metrics
from votesack._gateway.request import ChatRequest
from votesack._gateway.responder import Responder
from votesack._gateway.settings import Settings
from votesack._plugin.errors import VotesackError

# What nginx logs for a client that has left. It is never sent.
_HUNG_UP = 499
# A body that never ends would hold its place among the open requests, and keep the server from stopping.
_SECONDS_FOR_A_BODY = 60


class Completions:
    """An ASGI app."""

    def __init__(self, live: LiveEnsemble, metrics: Metrics, settings: Settings) -> None:
        self._live = live
        self._metrics = metrics
        self._settings = settings
        self._open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500
        self._open += 1
        try:
            status = await self._status_of_answering(Request(scope, receive, send), send)
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            status = _HUNG_UP
        finally:
            self._open -= 1
            self._metrics.count_request(status, time.perf_counter() - started)

    async def _status_of_answering(self, http: Request, send: Send) -> int:
        if self._open > self._settings.max_open:
            message = f"The gateway is at its limit of {self._settings.max_open:,} open requests; try again."
            raise ApiError(503, "overloaded", message, headers={"retry-after": "1"})
        request = ChatRequest.parsed(await self._body_of(http))
        exchange = self._exchange_for(request)
        chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()
        deciding = asyncio.create_task(
            self._live.decide(exchange, chunks.put_nowait if request.stream else None)
        )
        deciding.add_done_callback(lambda _: chunks.put_nowait(None))
        # With the body read, the only message left to receive is that the client has gone.
        leaving = asyncio.ensure_future(http.receive())
        leaving.add_done_callback(lambda _: deciding.cancel())
        try:
            return await Responder(self._live, request, exchange, http, send).respond(deciding, chunks)
        finally:
            leaving.cancel()
            deciding.cancel()
            await asyncio.wait([deciding])
            is_decided = not (deciding.cancelled() or deciding.exception())
            self._metrics.count_exchange(exchange, deciding.result() if is_decided else None)

    async def _body_of(self, http: Request) -> bytes:
        most, body = self._settings.max_body, bytearray()
        too_large = ApiError(413, "request_too_large", f"The body is over the limit of {most:,} bytes.")
        if int(http.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                async for block in http.stream():
                    body += block
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            message = f"The body did not arrive within {_SECONDS_FOR_A_BODY} s."
            raise ApiError(408, "request_timeout", message, headers={"connection": "close"}) from None
        return bytes(body)

    def _exchange_for(self, request: ChatRequest) -> Exchange:
        chat = request.chat()
        for_models = chat.demand or next(filter(chat.options.get, ("tools", "functions", "logprobs")), None)
        if for_models and not any(own.member.connector.chats for own in self._live.members.values()):
            problem = "it needs a chat model, and all members are functions"
            raise invalid(for_models, problem, "unsupported_parameter")
        try:
            return self._live.exchange(request.row(chat), chat)
        except VotesackError as error:
            raise invalid("metadata", str(error).removeprefix("inputs: ")) from None
