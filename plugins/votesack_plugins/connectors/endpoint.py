"""One chat-completions server over HTTP: its headers, the way to it, and what its errors mean.

The key goes nowhere else, and is taken out of whatever the server says.
"""

import json
import math
import os
import re
import ssl
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from pydantic_core import from_json, to_json

import votesack
from votesack import plugin
from votesack_plugins.chat import text_of
from votesack_plugins.connectors import dialects
from votesack_plugins.connectors.completions import MALFORMED, MOST_BYTES, Stream, broken, too_large

_LONGEST_COMPLAINT = 300
# Patterns are searched for in so much of an error.
_MOST_WORDS = 10_000
# A shorter key is a placeholder, such as "EMPTY", which a real answer may hold too.
_SHORTEST_SECRET = 8
_HIDDEN = "[key]"
# Providers quote a wrong key with its middle starred out.
_STARRED_KEY = r"[\w-]*\*{4,}[\w-]*"
_THIS_MACHINE = r"(.*\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|::1"
_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
# NaN would not come back from the cache as it went in.
_JSON = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class ServerError(plugin.CallError):
    """An error that the server reported. `words` are all that it said, without what it quoted."""

    words: str


class Endpoint:
    """Posts to one address, with the same headers each time. `secrets` are the keys among their values."""

    def __init__(self, base_url: str, headers: Mapping[str, str], secrets: Sequence[str]) -> None:
        address = urlsplit(base_url)
        self.url = address._replace(path=f"{address.path}/chat/completions").geturl()
        self._host = address.netloc
        self._headers = {**headers, "Content-Type": "application/json"}
        self._secrets = secrets
        self._hidden = [secret.encode() for secret in secrets if len(secret) >= _SHORTEST_SECRET]
        self._proxy = _proxy_for(address)
        bundles = tuple(filter(None, map(os.environ.get, _BUNDLES)))
        self._trusted = _trusting(bundles) if address.scheme == "https" else True
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: Mapping[str, Any], stream: Stream | None = None) -> Any:
        """The reply's JSON. If the server sends it in chunks, `stream` gets them and puts it together."""
        # Made on first use, since it belongs to the running loop. The caller limits calls and time.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._trusted),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            # A redirect could lead to another server. A session's own headers would also go to a proxy.
            async with self._session.post(
                self.url, data=_as_json(body), headers=self._headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                if stream and response.status == 200 and response.content_type == "text/event-stream":
                    return await self._streamed(response.content, stream)
                content = bytearray()
                while not response.content.at_eof():
                    await _read_on(response.content, content)
        except aiohttp.ClientError as error:
            raise self._lost(error) from None
        return self._document_in(content, response.status, response.headers)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _streamed(self, source: aiohttp.StreamReader, stream: Stream) -> dict[str, Any]:
        """Give `stream` the data of each server-sent event. Chat servers write that on one line."""
        is_done, rest = False, bytearray()
        # Reading on to the end keeps the connection for the next call.
        while not source.at_eof():
            if b"\n" not in await _read_on(source, rest):
                continue
            *lines, rest = rest.split(b"\n")
            for line in filter(None, lines):
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    is_done = is_done or data == b"[DONE]"
                    if not is_done:
                        stream.add(self._document_in(data, 200, {}))
                elif line.startswith(b"error:") and not is_done:
                    # As older builds of llama.cpp send one.
                    stream.add(self._document_in(b'{"error": %s}' % line[6:], 200, {}))
        if not (is_done or stream.has_ending):
            raise broken("the server broke off its reply")
        return stream.completion()

    def _document_in(self, content: bytes | bytearray, status: int, headers: Mapping[str, str]) -> Any:
        """The JSON without any key. Raises if it is an error, even one beside choices."""
        for secret in self._hidden:
            content = content.replace(secret, _HIDDEN.encode())
        if status != 200 or _error_in(document := _parsed(content)):
            raise self._error(status, content.decode(errors="replace"), headers)
        return document

    def _lost(self, error: aiohttp.ClientError) -> plugin.CallError:
        """The error for an exchange that brought no reply. aiohttp's text may hold addresses and headers."""
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            cause = f"the certificate of {self._host} is not trusted; name its issuer's in SSL_CERT_FILE"
            return plugin.CallError(
                cause, summary=cause, kind="unreachable", transient=False, maybe_fatal=True
            )
        if isinstance(error, aiohttp.ClientHttpProxyError):
            cause = f"the proxy answered {error.status}"
        elif isinstance(error, aiohttp.ClientConnectorError):
            cause = error.os_error.strerror or type(error).__name__
        else:
            return broken(f"the exchange with {self._host} broke ({type(error).__name__})")
        cause = f"cannot reach {self._host}{' through the proxy' if self._proxy else ''}: {cause}"
        return plugin.CallError(cause, summary=cause, kind="unreachable")

    def _error(self, status: int, text: str, headers: Mapping[str, str]) -> ServerError:
        error: Any = text
        with suppress(*MALFORMED):
            document = json.loads(text)
            error = _error_in(document) or document
        fields = error if isinstance(error, dict) else {"message": error}
        answered = "its reply is an error" if status == 200 else f"{self._host} answered {status}"
        status = _status_in(fields) if status == 200 else status
        words = "\n".join(_words_in(fields))[:_MOST_WORDS]
        wait = _wait_in(headers, text[:_MOST_WORDS])
        said = re.sub(dialects.QUOTATION, r"\1", words) + ("" if wait is None else "\nretry-after")
        signs = (sign for sign in dialects.SIGNS if status in sign.statuses)
        meaning = next((sign.meaning for sign in signs if re.search(sign.words, said, re.I)), dialects.RETRY)
        stated = {name: fields[name] for name in ("code", "param") if isinstance(fields.get(name), str)}
        meaning = stated | meaning
        advice = f"; {meaning.pop('advice')}" if "advice" in meaning else ""
        if meaning.get("transient", True):
            meaning |= {"retry_after": wait, "transient": headers.get("x-should-retry") != "false"}
        # A proxy may have the reason beside its own message, as OpenRouter does.
        is_plain = isinstance(fields.get("message"), str) and "metadata" not in fields
        complaint = self._shortened(text_of(fields["message"]) if is_plain else words)
        failure = ServerError(f"{answered}: {complaint}{advice}", summary=answered + advice, **meaning)
        failure.words = words
        return failure

    def _shortened(self, text: str) -> str:
        """The server's own words, short and without the key."""
        for secret in self._secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _HIDDEN, text)
        # Between words, so that no part of a secret is left for the core to miss.
        short = textwrap.shorten(
            text[: 10 * _LONGEST_COMPLAINT], _LONGEST_COMPLAINT, placeholder=" ...", break_on_hyphens=False
        )
        return re.sub(_STARRED_KEY, _HIDDEN, short).removesuffix(".") or "no reason is given"


def _proxy_for(address: SplitResult) -> str | None:
    """The proxy that the usual variables name. It could read plain HTTP, so that stays on this machine."""
    is_local = address.scheme == "http" and re.fullmatch(_THIS_MACHINE, address.hostname or "")
    proxies = getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or is_local or proxy_bypass(address.netloc):
        return None
    if "://" in proxy and not proxy.lower().startswith(("http://", "https://")):
        variable = f"{address.scheme.upper()}_PROXY"
        raise votesack.VotesackError(
            f"only an HTTP proxy can be used; name one in {variable}, or set NO_PROXY"
        )
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _trusting(bundles: tuple[str, ...]) -> ssl.SSLContext:
    """Trusts the system's certificates, and those in the files."""
    if sys.platform == "darwin":
        # Only there does Python not read the system's store by itself.
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    else:
        context = ssl.create_default_context()
    for bundle in bundles:
        try:
            context.load_verify_locations(*((None, bundle) if os.path.isdir(bundle) else (bundle,)))  # noqa: PTH112
        except OSError:
            variables = ", ".join(name for name in _BUNDLES if os.environ.get(name) == bundle)
            raise votesack.VotesackError(f"{variables}: it names no file of certificates") from None
    return context


async def _read_on(source: aiohttp.StreamReader, content: bytearray) -> bytes:
    """Add the next block to the content, and return that block."""
    content += (block := await source.readany())
    if len(content) > MOST_BYTES:
        raise too_large()
    return block


def _as_json(body: Mapping[str, Any]) -> bytes:
    try:
        return to_json(body)
    except ValueError:
        # It holds half a character, which only the standard library can write.
        return json.dumps(body).encode()


def _parsed(content: bytes | bytearray) -> Any:
    """Pydantic's parser is the faster, but only the standard library's takes half a character."""
    try:
        return from_json(content, allow_inf_nan=False)
    except ValueError:
        with suppress(ValueError, RecursionError):
            return _JSON.decode(content.decode(errors="replace"))
    raise broken("its reply is not valid JSON")


def _error_in(document: Any) -> Any:
    """The error, if any, in a whole reply or a chunk: in a list, wrapped or bare, or in its choice."""
    try:
        document = document[0] if isinstance(document, list) else document
        bare = document if document.get("object") == "error" else None
        beside = document.get("error") or bare or (document.get("x_groq") or {}).get("error")
        return beside or document["choices"][0].get("error")
    except MALFORMED:
        return None


def _status_in(error: Mapping[str, Any]) -> int:
    """The status that an error inside a 200 stands for; 200 if it does not say."""
    for stated in map(str, map(error.get, dialects.STATUS_FIELDS)):
        if re.fullmatch("[45][0-9][0-9]", stated):
            return int(stated)
    kinds = (str(error.get(name)) for name in ("code", "type"))
    return next(filter(None, map(dialects.STATUS_OF_KIND.get, kinds)), 200)


def _words_in(part: Any, depth: int = 8) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif depth and isinstance(part, dict | list):
        for name, inner in part.items() if isinstance(part, dict) else enumerate(part):
            if name not in dialects.QUOTING:
                yield from _words_in(inner, depth - 1)


def _wait_in(headers: Mapping[str, str], text: str) -> float | None:
    """The seconds to wait, from a header of milliseconds, seconds or a date; or else from the body."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(OverflowError, ValueError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0, mktime_tz(date) - time.time())
    with suppress(ValueError):
        if found := re.search(dialects.RETRY_DELAY, text) or re.search(dialects.STATED_WAIT, text, re.I):
            amounts = re.findall(r"([\d.]{1,20}) ?(ms|h|m|s)", found[1].lower())
            return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in amounts)
    return None
