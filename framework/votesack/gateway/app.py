"""The gateway's routes, and who may use them."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import URL, Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from votesack.errors import quoted
from votesack.gateway.completions import Completions
from votesack.gateway.metrics import Metrics
from votesack.gateway.protocol import MODEL, ApiError
from votesack.gateway.settings import Settings, is_loopback
from votesack.runtime.connect import LiveEnsemble

_CHAT, _HEALTH = "/v1/chat/completions", "/health"
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def gateway(live: LiveEnsemble, settings: Settings, shared_folder: Path | None = None) -> Starlette:
    """`shared_folder` is where several workers keep their metrics."""
    budget = live.ensemble.budget if settings.mean_budget is None else settings.mean_budget
    metrics = Metrics(live, budget, shared_folder)
    model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": MODEL}

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    async def one_model(request: Request) -> Response:
        """Any name is served, so any is found."""
        return JSONResponse(model | {"id": request.path_params["name"]})

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def scrape(_: Request) -> Response:
        return Response(metrics.text(), media_type=_PROMETHEUS_TEXT)

    @asynccontextmanager
    async def closing_clients(_: Starlette) -> AsyncIterator[None]:
        yield
        await asyncio.gather(*(own.member.client.close() for own in live.members.values()))

    return Starlette(
        routes=[
            Route(_CHAT, Completions(live, metrics, settings), methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", one_model),
            Route(_HEALTH, health),
            Route("/metrics", scrape),
        ],
        middleware=[Middleware(_Guard, key=settings.key(), metrics=metrics)],
        exception_handlers={HTTPException: _no_such_route},
        lifespan=closing_clients,
    )


class _Guard:
    """Lets through those who have the key, and a balancer's check of health."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self._app = app
        self._key = key
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] != _HEALTH
        if is_guarded and (refusal := self._refusal(Headers(scope=scope))):
            if scope["path"] == _CHAT:
                self._metrics.count_request(refusal.status, 0)
            await refusal.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._key is None:
            # Any page that is open in a browser on this machine can post to 127.0.0.1.
            if "origin" in headers and not _is_local_page(headers["origin"]):
                return ApiError(
                    403, "foreign_origin", "A gateway without a key takes no requests from web pages."
                )
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._key.encode()):
            return None
        message = "The key is wrong or missing. Send it as `Authorization: Bearer KEY`."
        return ApiError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def _is_local_page(origin: str) -> bool:
    try:
        return is_loopback(URL(origin).hostname or "")
    except ValueError:
        return False


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{request.method} {quoted(request.scope['path'])}"
    message = f"There is no {asked}. For chats, there is only POST {_CHAT}."
    return ApiError(error.status_code, "unknown_url", message, headers=error.headers).response()
