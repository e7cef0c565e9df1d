"""The gateway's routes, who may use them, and how a decision goes out over HTTP.

To add a route that decides, subclass `Responder` for its API, and list it in `_DECIDING_ROUTES`. It then
has the key, the limits, streaming, the log and the metrics. Any other route is a function in `gateway`.
"""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from starlette.applications import Starlette
from starlette.datastructures import URL, Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from votesack.errors import quoted
from votesack.gateway.metrics import Metrics
from votesack.gateway.protocol import ApiError, document_in
from votesack.gateway.responder import MODEL, Responder
from votesack.gateway.responses import ResponsesResponder, RouteResponder
from votesack.gateway.settings import GatewaySettings, is_loopback
from votesack.runtime.live import LiveEnsemble

_Chunks: TypeAlias = asyncio.Queue[Mapping[str, Any] | None]

_HEALTH = "/health"
_DECIDING_ROUTES: dict[str, type[Responder]] = {
    "/v1/chat/completions": Responder,
    "/v1/responses": ResponsesResponder,
    "/v1/route": RouteResponder,
}

# A page can read only the headers that are listed for it.
_OWN_HEADERS = [
    *(f"x-votesack-{name}" for name in ("member", "cost", "cost-estimated", "failed", "version")),
    "retry-after",
    "x-should-retry",
]

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
# Without the last, nginx would hold the chunks back.
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_NO_RETRY = {"x-should-retry": "false"}
# A body is held several times over: parsed, and again for each member that is sent it.
_MOST_BYTES = 128 * 2**20
# A body that never ends, or a stream that nobody reads, would keep the server from stopping.
_SECONDS_FOR_A_CLIENT = 60
# What nginx logs for a client that has left. It is never sent.
_HUNG_UP = 499

_log = logging.getLogger("votesack")


def gateway(live: LiveEnsemble, settings: GatewaySettings, shared_folder: Path | None = None) -> Starlette:
    """The ASGI app. `shared_folder` is where several workers keep their metrics."""
    metrics = Metrics(live, shared_folder)
    live.watch()
    admission = _Admission(settings)
    model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": MODEL}

    async def models(request: Request) -> Response:
        """Any name is served, so any is found."""
        name = request.path_params.get("name")
        return JSONResponse({"object": "list", "data": [model]} if name is None else model | {"id": name})

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "version": live.version})

    async def scrape(_: Request) -> Response:
        return Response(metrics.text(), media_type=_PROMETHEUS_TEXT)

    @asynccontextmanager
    async def closing_clients(_: Starlette) -> AsyncIterator[None]:
        yield
        await live.finish_audits()
        await live.close_clients()
        await asyncio.to_thread(live.close)

    deciding = [
        Route(path, _DecidingRoute(responder, live, admission, metrics), methods=["POST"])
        for path, responder in _DECIDING_ROUTES.items()
    ]
    return Starlette(
        routes=[
            *deciding,
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", models),
            Route(_HEALTH, health),
            Route("/metrics", scrape),
        ],
        middleware=[Middleware(_Guard, key=settings.key(), metrics=metrics)],
        exception_handlers={HTTPException: _no_such_route},
        lifespan=closing_clients,
    )


@dataclass(repr=False)
class _Guard:
    """Lets through those who have the key, and a balancer's check of health."""

    app: ASGIApp
    key: str | None
    metrics: Metrics

    def __post_init__(self) -> None:
        # Browsers send no key with a preflight, so that is answered before the check.
        self._for_pages = _Cors(
            self._checked,
            allow_origins=["*"] if self.key else [],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=_OWN_HEADERS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # Many clients would not follow a redirect, and behind a TLS proxy it would lead to plain HTTP.
        scope["path"] = scope["path"].rstrip("/") or "/"
        is_from_a_page = b"origin" in dict(scope["headers"])
        return await (self._for_pages if is_from_a_page else self._checked)(scope, receive, send)

    async def _checked(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != _HEALTH and (refusal := self._refusal(Headers(scope=scope))):
            if scope["path"] in _DECIDING_ROUTES:
                self.metrics.count_request(refusal.status, 0)
            await refusal.response()(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self.key is None:
            # Any page that is open in a browser on this machine can post to 127.0.0.1.
            if "origin" in headers and not _is_local_page(headers["origin"]):
                message = "A gateway without a key takes no requests from web pages."
                return ApiError(403, "foreign_origin", message)
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.key.encode()):
            return None
        message = "The key is wrong or missing. Send it as `Authorization: Bearer KEY`."
        return ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


class _Cors(CORSMiddleware):
    def is_allowed_origin(self, origin: str) -> bool:
        return self.allow_all_origins or _is_local_page(origin)


def _is_local_page(origin: str) -> bool:
    try:
        return is_loopback(URL(origin).hostname or "")
    except ValueError:
        return False


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{request.method} {quoted(request.scope['path'])}"
    message = (
        f"There is no {asked}. The gateway stores nothing, and has POST on {', '.join(_DECIDING_ROUTES)}."
    )
    return ApiError(error.status_code, "unknown_url", message, headers=error.headers).response()


class _Admission:
    """The limits on a worker's open requests: their number, and their bytes together.

    At a limit, the request that has waited longest for its client gives way, and so locks nobody out.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self.max_body = settings.max_body
        self._most_requests = settings.max_open
        self._most_bytes = max(_MOST_BYTES, 2 * settings.max_body)
        self._bytes = 0
        self._sizes: dict[_Visit, int] = {}
        self._stalled: dict[_Visit, asyncio.Timeout] = {}

    def admit(self, visit: "_Visit") -> None:
        self._sizes[visit] = 0
        self.grow(visit, 0)

    def release(self, visit: "_Visit") -> None:
        self._bytes -= self._sizes.pop(visit, 0)
        self._stalled.pop(visit, None)

    def grow(self, visit: "_Visit", size: int) -> None:
        """Raises if there is no room for so many more bytes."""
        if visit not in self._sizes:
            raise TimeoutError
        self._sizes[visit] += size
        self._bytes += size
        while (is_crowded := len(self._sizes) > self._most_requests) or self._bytes > self._most_bytes:
            others = (
                other for other in self._stalled if other is not visit and (is_crowded or self._sizes[other])
            )
            if (stalled := next(others, None)) is None:
                limit = f"{self._most_requests:,} open requests" if is_crowded else "bytes in open requests"
                message = f"The gateway is at its limit of {limit}; try again."
                raise ApiError(503, "overloaded", message, headers={"retry-after": "1"})
            if not (deadline := self._stalled[stalled]).expired():
                deadline.reschedule(0)
            self.release(stalled)

    @asynccontextmanager
    async def waiting_for_its_client(self, visit: "_Visit") -> AsyncIterator[None]:
        """Raises TimeoutError if that takes too long, or if its place is needed."""
        async with asyncio.timeout(_SECONDS_FOR_A_CLIENT) as deadline:
            if visit not in self._sizes:
                raise TimeoutError
            self._stalled[visit] = deadline
            try:
                yield
            finally:
                self._stalled.pop(visit, None)


class _Visit:
    """One open request's connection to its client."""

    def __init__(self, http: Request, send: Send, admission: _Admission) -> None:
        self.http = http
        self._send = send
        self._admission = admission

    async def body(self) -> bytes:
        most, body = self._admission.max_body, bytearray()
        too_large = ApiError(413, "request_too_large", f"The body is over the limit of {most:,} bytes.")
        if int(self.http.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with self._admission.waiting_for_its_client(self):
                async for block in self.http.stream():
                    body += block
                    if len(body) > most:
                        raise too_large
                    self._admission.grow(self, len(block))
        except TimeoutError:
            message = "The body did not arrive in time."
            raise ApiError(408, "request_timeout", message, headers={"connection": "close"}) from None
        return bytes(body)

    async def open_stream(self, headers: Mapping[str, str]) -> None:
        pairs = [(name.encode(), value.encode()) for name, value in {**headers, **_STREAM_HEADERS}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})

    async def write(self, events: bytes, *, is_last: bool = False) -> None:
        try:
            async with self._admission.waiting_for_its_client(self):
                await self._send({"type": "http.response.body", "body": events, "more_body": not is_last})
        except TimeoutError:
            raise ClientDisconnect from None

    async def send(self, response: Response) -> None:
        await response(self.http.scope, self.http.receive, self._send)


@dataclass(eq=False)
class _DecidingRoute:
    """An ASGI app that takes one request from its body to its last chunk, unless the client hangs up."""

    responder: type[Responder]
    live: LiveEnsemble
    admission: _Admission
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500
        visit = _Visit(Request(scope, receive, send), send, self.admission)
        try:
            self.admission.admit(visit)
            responder = self.responder(self.live, document_in(await visit.body()))
            status = await (self._decide(visit, responder) if responder.decides else _reply(responder, visit))
        except ApiError as error:
            status = error.status
            await visit.send(error.in_words_of(self.responder.their_names).response())
        except ClientDisconnect:
            status = _HUNG_UP
        except Exception as error:
            # Its own text may quote the request, which the server would print.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("The gateway met a %s at:\n%s", type(error).__name__, frames)
            with suppress(RuntimeError):
                message = "The gateway has a fault; its terminal has the details."
                await visit.send(ApiError(500, "internal_error", message, headers=_NO_RETRY).response())
        finally:
            self.admission.release(visit)
            if self.responder.decides:
                self.metrics.count_request(status, time.perf_counter() - started)

    async def _decide(self, visit: _Visit, responder: Responder) -> int:
        """Make the decision and send it. Returns the status to count."""
        exchange = responder.exchange
        chunks: _Chunks = asyncio.Queue()
        deciding = asyncio.create_task(exchange.decide(chunks.put_nowait if responder.streams else None))
        deciding.add_done_callback(lambda _: chunks.put_nowait(None))
        # With the body read, the only message left to receive is that the client has gone.
        leaving = asyncio.ensure_future(visit.http.receive())
        leaving.add_done_callback(lambda _: deciding.cancel())
        try:
            unsent = await _pass_on(chunks, responder, visit)
            if deciding.cancelled():
                raise ClientDisconnect
            # Raises if the fault is ours.
            deciding.result()
            return await _finish(unsent, responder, visit)
        finally:
            leaving.cancel()
            if deciding.cancel():
                await asyncio.wait([deciding])
            self.live.settle(exchange)
            self.metrics.count_exchange(exchange)


async def _pass_on(chunks: _Chunks, responder: Responder, visit: _Visit) -> bytes:
    """Stream a member's chunks, if any come, until a None. Returns the events that are still to be sent."""
    unsent = bytearray()
    if (chunk := await chunks.get()) is not None:
        await visit.open_stream(responder.early_headers())
    while chunk is not None:
        unsent += responder.event(chunk)
        # Chunks that came together go out in one write.
        if chunks.empty():
            await visit.write(bytes(unsent))
            unsent.clear()
        chunk = await chunks.get()
    return bytes(unsent)


async def _reply(responder: Responder, visit: _Visit) -> int:
    body, headers = responder.whole()
    await visit.send(Response(body, headers=headers, media_type="application/json"))
    return 200


async def _finish(unsent: bytes, responder: Responder, visit: _Visit) -> int:
    """Send the reply, or the rest of its stream, once the decision is made. Returns the status to count."""
    if (streamer := responder.exchange.calls.streamer) is None:
        if responder.exchange.has_failed:
            raise responder.failure()
        if not responder.streams:
            return await _reply(responder, visit)
        body, headers = responder.whole()
        await visit.open_stream(headers)
        unsent = body
    elif streamer.error:
        message = f"The reply of {quoted(streamer.member)} broke off: {streamer.error.kind}."
        await visit.write(
            unsent + responder.error_events(ApiError(502, "member_failed", message)), is_last=True
        )
        return 502
    await visit.write(unsent + responder.last_events(), is_last=True)
    return 200
