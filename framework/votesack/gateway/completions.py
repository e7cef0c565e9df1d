"""POST /v1/chat/completions: one request from its body to its last chunk, unless the client hangs up."""

import asyncio
import json
import logging
import math
import re
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from votesack.errors import VotesackError, quoted
from votesack.gateway.metrics import Metrics
from votesack.gateway.protocol import ApiError, ChatRequest, Replies, invalid
from votesack.gateway.settings import Settings
from votesack.policy.service import Decision
from votesack.runtime.connect import LiveEnsemble
from votesack.runtime.exchange import Chunk, Exchange

# MERGED The limits on a worker's open requests: their number, and their bytes together.

# A body is held several times over: parsed, and again for each member that is sent it.
_MOST_BYTES = 128 * 2**20
# A body that never ends, or a stream that nobody reads, would keep the server from stopping.
_SECONDS_FOR_A_CLIENT = 60


class Admission:
    """At a limit, the request that has waited longest for its client gives way, and so locks nobody out."""

    def __init__(self, most_requests: int, largest_body: int) -> None:
        self._most_requests = most_requests
        self._most_bytes = max(_MOST_BYTES, 2 * largest_body)
        self._bytes = 0
        self._sizes: dict[object, int] = {}
        self._stalled: dict[object, asyncio.Timeout] = {}

    @contextmanager
    def admitting(self, place: object) -> Iterator[None]:
        """`place` is any object that stands for the request."""
        self._sizes[place] = 0
        try:
            self.grow(place, 0)
            yield
        finally:
            self._release(place)

    def grow(self, place: object, size: int) -> None:
        """Raises if there is no room for so many more bytes."""
        if place not in self._sizes:
            raise TimeoutError
        self._sizes[place] += size
        self._bytes += size
        while (is_crowded := len(self._sizes) > self._most_requests) or self._bytes > self._most_bytes:
            others = (own for own in self._stalled if own is not place and (is_crowded or self._sizes[own]))
            if (stalled := next(others, None)) is None:
                limit = f"{self._most_requests:,} open requests" if is_crowded else "bytes in open requests"
                message = f"The gateway is at its limit of {limit}; try again."
                raise ApiError(503, "overloaded", message, headers={"retry-after": "1"})
            if not (deadline := self._stalled[stalled]).expired():
                deadline.reschedule(0)
            self._release(stalled)

    @asynccontextmanager
    async def waiting_for_its_client(self, place: object) -> AsyncIterator[None]:
        """Raises TimeoutError if that takes too long, or if its place is needed."""
        async with asyncio.timeout(_SECONDS_FOR_A_CLIENT) as deadline:
            if place not in self._sizes:
                raise TimeoutError
            self._stalled[place] = deadline
            try:
                yield
            finally:
                self._stalled.pop(place, None)

    def _release(self, place: object) -> None:
        self._bytes -= self._sizes.pop(place, 0)
        self._stalled.pop(place, None)


# MERGED Sends one decision to its client: whole, or as server-sent events.

# Without the last, nginx would hold the chunks back.
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# A server may put anything in an error's code, so only those that clients act on are passed on.
_SAFE_CODES = re.compile(
    "context_length_exceeded|(string|array)_above_max_length|missing_required_parameter|unknown_parameter|"
    "unsupported_(parameter|value)|invalid_(value|type|image(_format|_url)?|json_schema|function_parameters)"
)
_PLAIN_IN_A_HEADER = " !\"#$&'()*+,/:;<=>?@[\\]^`{|}"


class Responder:
    def __init__(
        self,
        live: LiveEnsemble,
        request: ChatRequest,
        exchange: Exchange,
        http: Request,
        send: Send,
        waiting: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        """`waiting` limits a wait for the client to read."""
        self._waiting = waiting
        self._live = live
        self._request = request
        self._exchange = exchange
        self._http = http
        self._send = send
        self._replies = Replies(request, exchange, live.ensemble.priority)
        self._unsent: list[bytes] = []

    async def respond(self, deciding: asyncio.Task[Decision], chunks: asyncio.Queue[Chunk | None]) -> int:
        """`chunks` ends with None once `deciding` is done. Returns the status to count."""
        if chunk := await chunks.get():
            await self._open_stream(self._early_headers(chunk.member))
        while chunk:
            self._add_event(self._replies.chunk(chunk.content))
            # Chunks that came together go out in one write.
            if chunks.empty():
                await self._flush()
            chunk = await chunks.get()
        if deciding.cancelled():
            raise ClientDisconnect
        decision, streamer = deciding.result(), self._exchange.streamer
        if streamer is None:
            await self._respond_whole(decision)
        elif error := self._exchange.calls[streamer].error:
            broken = ApiError(
                502, "member_failed", f"The reply of {quoted(streamer)} broke off: {error.kind}."
            )
            self._add_event(broken.body)
            await self._flush(is_last=True)
            return broken.status
        else:
            await self._close_stream()
        return 200

    async def _respond_whole(self, decision: Decision) -> None:
        if self._exchange.has_failed:
            raise _failure_of(self._exchange, self._request)
        speaker = self._replies.speaker(decision)
        completion, headers = (
            self._replies.completion(decision, speaker),
            _headers(speaker, decision.cost, self._exchange),
        )
        if not self._request.stream:
            response = Response(_json(completion), headers=headers, media_type="application/json")
            await response(self._http.scope, self._http.receive, self._send)
            return
        await self._open_stream(headers)
        for chunk in self._replies.chunks_of(completion):
            self._add_event(chunk)
        await self._close_stream()

    def _early_headers(self, name: str) -> dict[str, str]:
        """They go out before the member's bill is known."""
        earlier = sum(call.cost for other, call in self._exchange.calls.items() if other != name)
        headers = _headers(name, earlier + self._live.members[name].usual_cost, self._exchange)
        return headers | {"x-votesack-cost-estimated": "true"}

    async def _open_stream(self, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in {**headers, **_STREAM_HEADERS}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})

    def _add_event(self, content: Mapping[str, Any]) -> None:
        self._unsent.append(_json(content))

    async def _flush(self, *, is_last: bool = False) -> None:
        body = b"".join(b"data: %s\n\n" % data for data in self._unsent)
        self._unsent.clear()
        try:
            async with self._waiting():
                await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
        except TimeoutError:
            raise ClientDisconnect from None

    async def _close_stream(self) -> None:
        for chunk in self._replies.closing_chunks():
            self._add_event(chunk)
        self._unsent.append(b"[DONE]")
        await self._flush(is_last=True)


def _failure_of(exchange: Exchange, request: ChatRequest) -> ApiError:
    """It has none of a member's own words, which may hold the operator's prompt, keys or hosts."""
    errors = {name: call.error for name, call in exchange.calls.items() if call.error}
    causes = "; ".join(f"{quoted(name)}: {error.kind}" for name, error in errors.items())
    headers = _headers(None, exchange.spent, exchange)
    if all(error.rejected for error in errors.values()):
        # Trying it again would not help.
        code = next((own.code for own in errors.values() if _SAFE_CODES.fullmatch(own.code or "")), None)
        params = (re.split(r"[.\[]", own.param or "")[0] for own in errors.values())
        param = next((name for name in params if name in request.model_fields_set), None)
        message = f"Every member rejected the request{f' ({code})' if code else ''}. {causes}."
        return ApiError(400, code or "rejected_by_members", message, param=param, headers=headers)
    if all(pauses := [error.retry_after or 0 for error in errors.values()]):
        headers["retry-after"] = str(math.ceil(min(pauses)))
    return ApiError(502, "members_failed", f"Every member failed. {causes}.", headers=headers)


def _headers(member: str | None, cost: float, exchange: Exchange) -> dict[str, str]:
    headers = {"x-votesack-cost": f"{cost:.12g}"}
    if member is not None:
        headers["x-votesack-member"] = quote(member, safe=_PLAIN_IN_A_HEADER)
    if failed := [name for name, call in exchange.calls.items() if call.error]:
        headers["x-votesack-failed"] = ",".join(map(quote, failed))
    return headers


def _json(content: Mapping[str, Any]) -> bytes:
    """Some servers send a log probability of minus infinity, which is no JSON. It becomes null."""
    try:
        return json.dumps(content, allow_nan=False).encode()
    except ValueError:
        return _json(json.loads(json.dumps(content), parse_constant=lambda _: None))


# What nginx logs for a client that has left. It is never sent.
_HUNG_UP = 499

_log = logging.getLogger("votesack")


class Completions:
    """An ASGI app."""

    def __init__(self, live: LiveEnsemble, metrics: Metrics, settings: Settings) -> None:
        self._live = live
        self._metrics = metrics
        self._settings = settings
        self._admission = Admission(settings.max_open, settings.max_body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500
        # Starlette's requests compare by their contents.
        place = object()
        try:
            with self._admission.admitting(place):
                status = await self._status_of_answering(Request(scope, receive, send), send, place)
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            # Its own text may quote the request, which the server would print.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("The gateway met a %s at:\n%s", type(error).__name__, frames)
            with suppress(RuntimeError):
                message = "The gateway has a fault; its terminal has the details."
                await ApiError(500, "internal_error", message).response()(scope, receive, send)
        finally:
            self._metrics.count_request(status, time.perf_counter() - started)

    async def _status_of_answering(self, http: Request, send: Send, place: object) -> int:
        request = ChatRequest.parsed(await self._body_of(http, place))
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
            waiting = partial(self._admission.waiting_for_its_client, place)
            return await Responder(self._live, request, exchange, http, send, waiting).respond(
                deciding, chunks
            )
        finally:
            leaving.cancel()
            deciding.cancel()
            await asyncio.wait([deciding])
            self._metrics.count_exchange(exchange)

    async def _body_of(self, http: Request, place: object) -> bytes:
        most, body = self._settings.max_body, bytearray()
        too_large = ApiError(413, "request_too_large", f"The body is over the limit of {most:,} bytes.")
        if int(http.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with self._admission.waiting_for_its_client(place):
                async for block in http.stream():
                    body += block
                    if len(body) > most:
                        raise too_large
                    self._admission.grow(place, len(block))
        except TimeoutError:
            message = "The body did not arrive in time."
            raise ApiError(408, "request_timeout", message, headers={"connection": "close"}) from None
        return bytes(body)

    def _exchange_for(self, request: ChatRequest) -> Exchange:
        chat = request.chat()
        functions = [name for name, own in self._live.members.items() if not own.member.connector.chats]
        # Without one of its members, the ensemble would not be the one that was scored.
        field = chat.demand
        if len(functions) == len(self._live.members):
            field = field or next(filter(chat.options.get, ("tools", "functions", "logprobs")), None)
        if field and functions:
            problem = f"it needs chat models, and the member {quoted(functions[0])} is a function"
            raise invalid(field, problem, "unsupported_parameter")
        try:
            return self._live.exchange(request.row(chat), chat)
        except VotesackError as error:
            raise invalid("metadata", str(error).removeprefix("inputs: ")) from None
