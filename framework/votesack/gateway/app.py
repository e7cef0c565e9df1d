"""The gateway's routes, who may use them, and how a decision goes out over HTTP.

To add a route that decides, subclass `Responder` for its API, and list it in `_DECIDING_ROUTES`. It then
has the key, the limits, streaming, the log and the metrics. Any other route is a function in `gateway`.
"""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import URL
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from votesack.data.call import Call
from votesack.errors import quoted
from votesack.gateway.admission import Admission, OpenRequest
from votesack.gateway.metrics import Metrics
from votesack.gateway.protocol import ApiError, document_in
from votesack.gateway.responder import MODEL, Responder
from votesack.gateway.responses import ResponsesResponder, RouteResponder
from votesack.gateway.settings import GatewaySettings, is_loopback
from votesack.runtime.live import LiveEnsemble

_HEALTH = "/health"
# Where a scope has its headers as a mapping.
_HEADERS = "votesack.headers"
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
_TOO_SLOW = ApiError(
    408, "request_timeout", "The body did not arrive in time.", headers={"connection": "close"}
)
_OUR_FAULT = ApiError(
    500,
    "internal_error",
    "The gateway has a fault; its terminal has the details.",
    headers={"x-should-retry": "false"},
)
# What nginx logs for a client that has left. It is never sent.
_HUNG_UP = 499

_log = logging.getLogger("votesack")


def gateway(live: LiveEnsemble, settings: GatewaySettings, shared_folder: Path | None = None) -> ASGIApp:
    """The ASGI app. `shared_folder` is where several workers keep their metrics."""
    metrics = Metrics(live, shared_folder)
    live.watch()
    admission = Admission(settings)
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

    deciding = {
        path: _DecidingRoute(responder, live, admission, metrics)
        for path, responder in _DECIDING_ROUTES.items()
    }
    routes = [
        *(Route(path, route, methods=["POST"]) for path, route in deciding.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route(_HEALTH, health),
        Route("/metrics", scrape),
    ]
    app = Starlette(
        routes=routes, exception_handlers={HTTPException: _no_such_route}, lifespan=closing_clients
    )
    return _Guard(app, deciding, settings.key(), metrics)


@dataclass(repr=False)
class _Guard:
    """Lets through those who have the key, and a balancer's check of health.

    A request for a decision goes straight to its route, which needs none of the app's middleware.
    """

    app: ASGIApp
    deciding: Mapping[str, ASGIApp]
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
        scope[_HEADERS] = headers = dict(scope["headers"])
        return await (self._for_pages if b"origin" in headers else self._checked)(scope, receive, send)

    def _checked(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        route = self.deciding.get(scope["path"])
        if scope["path"] != _HEALTH and (refusal := self._refusal(scope[_HEADERS])):
            if route:
                self.metrics.count_request(refusal.status, 0)
            return refusal.response()(scope, receive, send)
        return (route if route and scope["method"] == "POST" else self.app)(scope, receive, send)

    def _refusal(self, headers: Mapping[bytes, bytes]) -> ApiError | None:
        if self.key is None:
            # Any page that is open in a browser on this machine can post to 127.0.0.1.
            if b"origin" in headers and not _is_local_page(headers[b"origin"].decode("latin-1")):
                message = "A gateway without a key takes no requests from web pages."
                return ApiError(403, "foreign_origin", message)
            return None
        scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self.key.encode()):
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


@dataclass(eq=False)
class _DecidingRoute:
    """An ASGI app that takes one request from its body to its last chunk, unless the client hangs up."""

    responder: type[Responder]
    live: LiveEnsemble
    admission: Admission
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, failure = time.perf_counter(), _HUNG_UP, None
        request = OpenRequest(receive, send)
        try:
            async with request.deadline:
                self.admission.admit(request, int(scope[_HEADERS].get(b"content-length", 0)))
                responder = self.responder(self.live, document_in(await request.body(self.admission)))
                answer = self._decide if responder.decides else _reply
                status = await answer(responder, request)
        except ApiError as error:
            failure = error.in_words_of(self.responder.their_names)
        except (ClientDisconnect, TimeoutError) as error:
            failure = _TOO_SLOW if isinstance(error, TimeoutError) and not request.has_body else None
        except Exception as error:
            # Its own text may quote the request, which the server would print.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("The gateway met a %s at:\n%s", type(error).__name__, frames)
            failure = _OUR_FAULT
        finally:
            self.admission.release(request)
        if failure:
            status = failure.status
            # A stream may have begun.
            with suppress(RuntimeError):
                await failure.response()(scope, receive, send)
        if self.responder.decides:
            self.metrics.count_request(status, time.perf_counter() - started)

    async def _decide(self, responder: Responder, request: OpenRequest) -> int:
        """Make the decision and send it. Returns the status to count."""
        exchange = responder.exchange
        relay = _Relay(responder, request) if responder.streams else None
        try:
            await _next_stage()
            await exchange.decide(relay.add if relay else None)
            if relay and (streamer := exchange.calls.streamer):
                return await relay.finish(streamer)
            if exchange.has_failed:
                raise responder.failure()
            await _next_stage()
            return await _reply(responder, request)
        finally:
            if relay and relay.writer:
                relay.writer.cancel()
            self.live.settle(exchange)
            self.metrics.count_exchange(exchange)


def _next_stage() -> Awaitable[None]:
    """Let other requests do the same step first, while its code is in the CPU's cache. That saves a tenth."""
    return asyncio.sleep(0)


async def _reply(responder: Responder, request: OpenRequest) -> int:
    """Send a reply of which nothing was streamed."""
    body, headers = responder.whole()
    of_json = {"content-type": "application/json", "content-length": str(len(body))}
    request.head = (200, headers | (_STREAM_HEADERS if responder.streams else of_json))
    await request.write(body, is_last=True)
    return 200


class _Relay:
    """Streams a member's chunks to the client. Those that came together go out in one write."""

    def __init__(self, responder: Responder, request: OpenRequest) -> None:
        self.writer: asyncio.Task[None] | None = None
        self._responder = responder
        self._request = request
        self._has_begun = False
        self._chunks: list[Mapping[str, Any]] = []

    def add(self, chunk: Mapping[str, Any]) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._request.head = (200, self._responder.early_headers() | _STREAM_HEADERS)
        self._chunks.append(chunk)
        self.writer = self.writer or asyncio.create_task(self._write())

    async def finish(self, streamer: Call) -> int:
        """Send the rest, once the decision is made. Returns the status to count."""
        events = self._take_events()
        if self.writer:
            await self.writer
        if streamer.error:
            message = f"The reply of {quoted(streamer.member)} broke off: {streamer.error.kind}."
            events += self._responder.error_events(ApiError(502, "member_failed", message))
        else:
            events += self._responder.last_events()
        await self._request.write(events, is_last=True)
        return 502 if streamer.error else 200

    async def _write(self) -> None:
        while self._chunks:
            await self._request.write(self._take_events())
        self.writer = None

    def _take_events(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(map(self._responder.event, chunks))
