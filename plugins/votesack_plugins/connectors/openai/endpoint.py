"""One server over HTTP: its key, and what its statuses mean. The key goes nowhere else."""

import json
import math
import os
import re
import textwrap
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

import votesack
from votesack import plugin
from votesack_plugins.chat import text_of

# MERGED Passes a streamed completion on, chunk by chunk, and puts it together.

# Servers repeat these in each chunk, whereas other text comes in pieces.
_REPEATED = ("role", "id", "type")


class Stream:
    """Chunks are held back until one says something, so that another member can still take over."""

    def __init__(self, forward: plugin.Forward) -> None:
        self._forward = forward
        self._held: list[Mapping[str, Any]] | None = []
        self._completion: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._pieces: dict[str, Any] = {}
        self._tokens: list[Any] = []

    def add(self, chunk: Mapping[str, Any]) -> None:
        self._completion |= {name: value for name, value in chunk.items() if value}
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        self._choice |= {name: value for name, value in choice.items() if name != "delta" and value}
        self._tokens += (choice.get("logprobs") or {}).get("content") or ()
        _gather(self._pieces, delta)
        if self._held is None:
            self._forward(chunk)
            return
        self._held.append(chunk)
        if _says_something(delta):
            held, self._held = self._held, None
            for own in held:
                self._forward(own)

    @property
    def has_ending(self) -> bool:
        return "finish_reason" in self._choice

    def completion(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": None, **_joined(self._pieces)}
        if "tool_calls" in message:
            message["tool_calls"] = list(message["tool_calls"].values())
        logprobs = {"content": self._tokens} if self._tokens else None
        return self._completion | {"choices": [self._choice | {"message": message, "logprobs": logprobs}]}


def _says_something(delta: Mapping[str, Any]) -> bool:
    """Thinking counts, since a reader should see it as it comes. A refusal does not."""
    parts = (value for name, value in delta.items() if name not in ("role", "refusal"))
    return any(value.strip() if isinstance(value, str) else value for value in parts)


def _gather(pieces: dict[Any, Any], delta: Mapping[str, Any]) -> None:
    """Text is kept as a list of its pieces, and tool calls by their index."""
    for name, value in delta.items():
        if name == "tool_calls" and value:
            calls = pieces.setdefault(name, {})
            for call in value:
                _gather(calls.setdefault(call.get("index", len(calls)), {}), call)
        elif isinstance(value, Mapping):
            _gather(pieces.setdefault(name, {}), value)
        elif isinstance(value, str) and name in _REPEATED:
            pieces.setdefault(name, [value])
        elif isinstance(value, str):
            pieces.setdefault(name, []).append(value)


def _joined(pieces: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _joined(own) if isinstance(own, dict) else "".join(own) for name, own in pieces.items()}


_MOST_BYTES = 32 * 2**20
_LONGEST_COMPLAINT = 300
# A shorter key is a placeholder, such as "EMPTY", which a real answer may hold too.
_SHORTEST_SECRET = 8
_HIDDEN = "[key]"
# Providers quote a wrong key with its middle starred out.
_STARRED_KEY = re.compile(r"[\w-]*\*{4,}[\w-]*")

_TRANSIENT = (408, 409, 425, 429)
# A proxy that gave up on the model behind it does not stop that model.
_MAYBE_BILLED = (408, 502, 504, 524)
_ABOUT_THE_SETUP = (401, 402, 404, 405, 407)
_NO_CREDIT = re.compile(r"insufficient.(quota|credit|balance|funds)|credit.balance", re.I)
_FILTERED = re.compile(
    r"content.(filter|policy|management|exists.risk)|usage.polic|data.inspection.failed|moderation.blocked"
    r"|(was|been) flagged|safety.(reasons|system|filter)",
    re.I,
)
_TOO_LONG = re.compile(
    r"context.(length|size|window)|(prompt|input|request|message)s?.(is.|are.)?too.(long|large)"
    r"|too.many.(input.)?tokens|token.count.{0,20}exceeds",
    re.I,
)
# Faults of the setup that servers report with a 400.
_ABOUT_KEY_OR_MODEL = re.compile(
    r"api.key.(is.)?(not.valid|invalid)|(invalid|incorrect).api.key"
    r"|(invalid|unknown).model|model.{0,80}(not.found|not.exist)",
    re.I,
)
_ABOUT_A_PARAMETER = re.compile(
    r"logprobs|(unsupported|unknown|unrecognized).(parameter|value|request)", re.I
)


class Endpoint:
    def __init__(self, base_url: str, key_variable: str | None) -> None:
        address = urlsplit(base_url)
        self.url = address._replace(path=f"{address.path}/chat/completions").geturl()
        self._host = address.netloc
        self._key = None if key_variable is None else _key_in(key_variable)
        # Only through a tunnel, in which the proxy cannot read the key.
        is_proxied = address.scheme == "https" and not proxy_bypass(address.netloc)
        self._proxy = getproxies().get("https") if is_proxied else None
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: Mapping[str, Any], stream: Stream | None = None) -> Any:
        """The reply's JSON. If the server sends it in chunks, `stream` gets them and puts it together."""
        try:
            # A redirect could lead to another server.
            async with self._open().post(
                self.url, json=body, proxy=self._proxy, allow_redirects=False
            ) as response:
                if stream and response.status == 200 and response.content_type == "text/event-stream":
                    return await self._streamed(response, stream)
                text = self._text_of(b"".join([block async for block in _blocks_of(response)]))
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error.strerror or type(error).__name__
            summary = f"cannot reach {self._host}: {cause}"
            raise plugin.CallError(summary, kind="unreachable", summary=summary) from None
        except aiohttp.ClientError as error:
            # Its text may hold the request's address and headers.
            raise broken(f"the exchange with {self._host} broke ({type(error).__name__})") from None
        if response.status != 200:
            raise self._error(response.status, text, response.headers)
        return self._document_in(text)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        """On first use, since a session belongs to the running loop. The caller limits calls and time."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            )
        return self._session

    async def _streamed(self, response: aiohttp.ClientResponse, stream: Stream) -> dict[str, Any]:
        is_done = False
        # Reading on to the end keeps the connection for the next call.
        async for data in _events_of(response):
            is_done = is_done or data == b"[DONE]"
            if not is_done:
                stream.add(self._document_in(self._text_of(data)))
        if not (is_done or stream.has_ending):
            raise broken("the server broke off its reply")
        return stream.completion()

    def _text_of(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        return text.replace(self._key, _HIDDEN) if self._key and len(self._key) >= _SHORTEST_SECRET else text

    def _document_in(self, text: str) -> Any:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            raise broken("its reply is not valid JSON") from None
        # Also beside choices, where it would be passed on to the application.
        if error := _error_in(document):
            summary = "its reply is an error"
            message = f"{summary}: {self._complaint(json.dumps({'error': error}))}"
            code = "content_filter" if _FILTERED.search(str(error)) else None
            raise plugin.CallError(message, summary=summary, maybe_billed=True, code=code)
        return document

    def _error(self, status: int, text: str, headers: Mapping[str, str]) -> plugin.CallError:
        def error(*, is_advised: bool = False, **meaning: Any) -> plugin.CallError:
            answered = f"{self._host} answered {status}"
            advice = f"; {self._advice(status, text)}" if is_advised else ""
            message = f"{answered}: {self._complaint(text)}{advice}"
            return plugin.CallError(message, summary=answered + advice, **meaning)

        is_unpaid = status < 500 and _NO_CREDIT.search(text)
        if status < 400 or is_unpaid or status in _ABOUT_THE_SETUP:
            return error(is_advised=True, kind="misconfigured", transient=False, fatal=True)
        if status >= 500 or status in _TRANSIENT:
            kind = "rate limit" if status == 429 else "unavailable"
            return error(kind=kind, retry_after=_retry_after(headers), maybe_billed=status in _MAYBE_BILLED)
        rejection: dict[str, Any] = {"transient": False, "rejected": True, **_code_and_param(text)}
        # A firewall may forbid a single prompt, and a complaint may quote one.
        is_too_long = status == 413 or _TOO_LONG.search(text)
        is_about_the_setup = _ABOUT_KEY_OR_MODEL.search(text) or _ABOUT_A_PARAMETER.search(text)
        if is_too_long or (_FILTERED.search(text) and not is_about_the_setup):
            rejection["code"] = "context_length_exceeded" if is_too_long else "content_filter"
            return error(**rejection)
        if status == 403 or _ABOUT_KEY_OR_MODEL.search(text):
            return error(is_advised=True, kind="misconfigured", transient=False, maybe_fatal=True)
        # In `serve`, it may be the application's parameter.
        is_about_a_parameter = bool(_ABOUT_A_PARAMETER.search(text))
        return error(is_advised=is_about_a_parameter, maybe_fatal=is_about_a_parameter, **rejection)

    def _advice(self, status: int, text: str) -> str:
        if "logprobs" in text:
            return "in `params`, lower `top_logprobs`, or set `logprobs = false`"
        if status in (401, 403):
            return "check the key" if self._key else "name a key's variable in `api_key_env`"
        is_unpaid = status == 402 or _NO_CREDIT.search(text)
        return "check the account's credit" if is_unpaid else "check `base_url`, `model` and `params`"

    def _complaint(self, text: str) -> str:
        """The server's own words, short and without the key."""
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            error = json.loads(text)["error"]
            text = text_of(error["message"] if isinstance(error, dict) else error)
        if self._key:
            text = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", _HIDDEN, text)
        # Between words, so that no part of a secret is left for the core to miss.
        short = textwrap.shorten(
            text[: 10 * _LONGEST_COMPLAINT], _LONGEST_COMPLAINT, placeholder=" ...", break_on_hyphens=False
        )
        return _STARRED_KEY.sub(_HIDDEN, short).removesuffix(".") or "no reason is given"


def broken(cause: str, *, transient: bool = True) -> plugin.CallError:
    """For a reply that came but is of no use. `cause` quotes nobody."""
    return plugin.CallError(cause, summary=cause, transient=transient, maybe_billed=True)


def _error_in(document: Any) -> Any:
    """Of a whole reply or a chunk, or of its choice."""
    with suppress(LookupError, TypeError, AttributeError):
        return document.get("error") or document["choices"][0].get("error")
    return None


def _code_and_param(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        error = json.loads(text)["error"]
        return {name: error[name] for name in ("code", "param") if isinstance(error.get(name), str)}
    return {}


def _key_in(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    # Some keys look like a variable's name, but none is all in capitals.
    shown = f"the variable {variable}" if variable.isupper() else "the variable that it names"
    if not key:
        raise votesack.VotesackError(f"api_key_env: {shown} is not set")
    if not (key.isascii() and key.isprintable()):
        raise votesack.VotesackError(f"api_key_env: {shown} holds characters that no key has")
    return key


async def _blocks_of(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for block in response.content.iter_any():
        if (size := size + len(block)) > _MOST_BYTES:
            raise broken(f"its reply is over the limit of {_MOST_BYTES:,} bytes", transient=False)
        yield block


async def _events_of(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event. Chat servers write it on one line."""
    rest = b""
    async for block in _blocks_of(response):
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                yield data


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The header holds seconds or a date. OpenAI and Azure also send milliseconds."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(OverflowError, ValueError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0, mktime_tz(date) - time.time())
    return None
