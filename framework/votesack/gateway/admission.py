"""An open request's connection to its client, and the limits on all such connections together."""

import asyncio
import time
from collections.abc import Mapping

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send

from votesack.gateway.protocol import ApiError
from votesack.gateway.settings import GatewaySettings

# A body is held several times over: parsed, and again for each member that is sent it.
_MOST_BYTES = 128 * 2**20
# A body that never ends, or a stream that nobody reads, would keep the server from stopping.
_SECONDS_FOR_A_CLIENT = 60
_SECONDS_BETWEEN_CHECKS = 0.05


class OpenRequest:
    """One request's connection.

    Attributes:
        deadline: The request is handled within it. It expires if the client hangs up or stalls.
        waiting_since: Since when it has waited for its client to send or to read, if it does.
        head: The reply's status and headers, until they go out with the first write.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self.deadline = asyncio.timeout(None)
        self.has_body = False
        self.waiting_since: float | None = None
        self.head: tuple[int, Mapping[str, str]] | None = None
        self._receive = receive
        self._send = send
        self._listener: asyncio.Future[Message] | None = None
        self._is_open = True

    async def body(self, admission: "Admission") -> bytes:
        blocks = []
        self.waiting_since = time.monotonic()
        while not self.has_body:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            blocks.append(message["body"])
            admission.grow(self, len(message["body"]))
            self.has_body = not message.get("more_body")
        self.waiting_since = None
        return b"".join(blocks)

    async def write(self, content: bytes, *, is_last: bool = False) -> None:
        self.waiting_since = time.monotonic()
        if self.head:
            (status, headers), self.head = self.head, None
            pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": status, "headers": pairs})
        await self._send({"type": "http.response.body", "body": content, "more_body": not is_last})
        self.waiting_since = None

    def check(self) -> None:
        """Abort if the client has stalled for too long, and from now on if it hangs up."""
        if self.waiting_since and time.monotonic() - self.waiting_since > _SECONDS_FOR_A_CLIENT:
            self.abort()
        elif self.has_body and not self._listener:
            # With the body read, the only message left to receive is that the client has gone.
            self._listener = asyncio.ensure_future(self._receive())
            self._listener.add_done_callback(lambda _: self.abort())

    def abort(self) -> None:
        if self._is_open:
            self.deadline.reschedule(0)
            self.close()

    def close(self) -> None:
        self._is_open = False
        if self._listener:
            self._listener.cancel()


class Admission:
    """The limits on a worker's open requests: their number, and their bytes, each and together.

    At a limit, the request that has waited longest for its client gives way, and so locks nobody out.
    One timer checks all the clients, so that a quick request needs no timer or task of its own.
    """

    def __init__(self, settings: GatewaySettings) -> None:
        self._most_body = settings.max_body
        self._most_requests = settings.max_open
        self._most_bytes = max(_MOST_BYTES, 2 * settings.max_body)
        self._bytes = 0
        self._sizes: dict[OpenRequest, int] = {}
        self._is_checking = False

    def admit(self, request: OpenRequest, stated_size: int) -> None:
        self._sizes[request] = 0
        self.grow(request, 0)
        self._refuse_if_too_large(stated_size)
        if not self._is_checking:
            self._check_clients()

    def release(self, request: OpenRequest) -> None:
        self._bytes -= self._sizes.pop(request, 0)
        request.close()

    def grow(self, request: OpenRequest, size: int) -> None:
        """Raises if there is no room for so many more bytes."""
        if request not in self._sizes:
            raise TimeoutError
        self._refuse_if_too_large(self._sizes[request] + size)
        self._sizes[request] += size
        self._bytes += size
        while (is_crowded := len(self._sizes) > self._most_requests) or self._bytes > self._most_bytes:
            others = (
                other for other, held in self._sizes.items() if other is not request and (is_crowded or held)
            )
            if not (stalled := [other for other in others if other.waiting_since]):
                limit = f"{self._most_requests:,} open requests" if is_crowded else "bytes in open requests"
                message = f"The gateway is at its limit of {limit}; try again."
                raise ApiError(503, "overloaded", message, headers={"retry-after": "1"})
            slowest = min(stalled, key=lambda other: other.waiting_since or 0)
            slowest.abort()
            self.release(slowest)

    def _refuse_if_too_large(self, size: int) -> None:
        if size > self._most_body:
            raise ApiError(
                413, "request_too_large", f"The body is over the limit of {self._most_body:,} bytes."
            )

    def _check_clients(self) -> None:
        for request in self._sizes:
            request.check()
        self._is_checking = bool(self._sizes)
        if self._is_checking:
            asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_CHECKS, self._check_clients)
