"""A pass-through proxy on the gateway's own libraries, to one server. It prints its port on 127.0.0.1.

It checks nothing, parses no JSON, and keeps no log. Its argument is the server's address.
"""

import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

PATH = "/v1/chat/completions"
HEADERS = {"content-type": "application/json"}


@asynccontextmanager
async def with_a_client(app: Starlette) -> AsyncIterator[None]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as app.state.client:
        yield


async def blocks_of(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async with reply:
        async for block in reply.content.iter_any():
            yield block


async def complete(request: Request) -> Response:
    reply = await request.app.state.client.post(upstream, data=await request.body(), headers=HEADERS)
    if reply.content_type == "text/event-stream":
        return StreamingResponse(blocks_of(reply), reply.status, media_type=reply.content_type)
    return Response(await reply.read(), reply.status, media_type=reply.content_type)


if __name__ == "__main__":
    upstream = sys.argv[1] + PATH
    listening = socket.create_server(("127.0.0.1", 0), backlog=2048)
    # uvicorn's own sockets have this too.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listening.getsockname()[1], flush=True)
    config = uvicorn.Config(
        Starlette(routes=[Route(PATH, complete, methods=["POST"])], lifespan=with_a_client),
        loop="uvloop",
        http="httptools",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    uvicorn.Server(config).run([listening])
