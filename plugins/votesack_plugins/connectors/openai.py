"""Any server that speaks OpenAI's chat completions: the connector, its client, and the HTTP endpoint.

Every command imports this module, so aiohttp and the rules for finding a label wait until a member is bound,
and patterns are compiled only when they are needed.
"""

import json
import math
import os
import re
import textwrap
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

import votesack
from votesack import plugin
from votesack_plugins.chat import log_probability, text_of, tokens_in, with_tool_calls, without_thinking

if TYPE_CHECKING:
    import aiohttp

_OURS = ("model", "messages", "stream", "stream_options")
# Those that people try beside `model`, as other tools have them.
_USUAL_PARAMS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "logprobs")
# The most that OpenAI gives. One label may take up half a dozen places with its spellings.
_TOP_LOGPROBS = 20
# What a chat template may add to the messages: role marks, and a system prompt of the model's own.
_TEMPLATE_TOKENS = 100
_CUT_OFF, _REFUSED = "cut off by `max_tokens`", "refused"
_LIMITS = ("max_completion_tokens", "max_tokens")
_FILTERED_ENDING = "(?i)content_filter|refusal|safety|prohibited|sensitive|blocklist|spii|guardrail"
_USUAL_ENDINGS = (None, "stop", "eos", "length", "tool_calls")
_BROKEN_ENDINGS = ("error", "abort", "insufficient_system_resource")
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)
# Servers repeat these in each chunk, whereas other text comes in pieces.
_REPEATED = ("role", "id", "type")

_MOST_BYTES = 32 * 2**20
_LONGEST_COMPLAINT = 300
# A shorter key is a placeholder, such as "EMPTY", which a real answer may hold too.
_SHORTEST_SECRET = 8
_HIDDEN = "[key]"
# Providers quote a wrong key with its middle starred out.
_STARRED_KEY = r"[\w-]*\*{4,}[\w-]*"

_TRANSIENT = (408, 409, 425, 429)
# A proxy that gave up on the model behind it does not stop that model.
_MAYBE_BILLED = (408, 502, 504, 524)
_ABOUT_THE_SETUP = (401, 402, 404, 405, 407)
_NO_CREDIT = r"(?i)insufficient.(quota|credit|balance|funds)|credit.balance"
_FILTERED = (
    r"(?i)content.(filter|policy|management|exists.risk)|usage.polic|data.inspection.failed|moderation.blocked"
    r"|(was|been) flagged|safety.(reasons|system|filter)"
)
_TOO_LONG = (
    r"(?i)context.(length|size|window)|(prompt|input|request|message)s?.(is.|are.)?too.(long|large)"
    r"|too.many.(input.)?tokens|token.count.{0,20}exceeds"
)
# Faults of the setup that servers report with a 400.
_ABOUT_KEY_OR_MODEL = (
    r"(?i)api.key.(is.)?(not.valid|invalid)|(invalid|incorrect).api.key"
    r"|(invalid|unknown).model|model.{0,80}(not.found|not.exist)"
)
_ABOUT_A_PARAMETER = r"(?i)logprobs|(unsupported|unknown|unrecognized).(parameter|value|request)"


class OpenAI(plugin.Connector):
    """A model behind a chat-completions server. It needs the extra `llm`."""

    kind: Literal["openai"] = "openai"
    base_url: str
    """Up to `/chat/completions`, which mostly means that it ends in `/v1`."""
    model: str = Field(min_length=1)
    api_key_env: str | None = None
    """The environment variable that holds the key. Without it, no key is sent."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Further fields of each request, such as `max_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _has_its_params_in_place(cls, options: Any) -> Any:
        if isinstance(options, dict) and (misplaced := [name for name in _USUAL_PARAMS if name in options]):
            raise ValueError(f"`{misplaced[0]}` goes in `params`, as in params = {{ max_tokens = 4 }}")
        return options

    # These two never repeat their value, since it may be a key that was put in the wrong place.
    @field_validator("base_url")
    @classmethod
    def _is_a_plain_address(cls, base_url: str) -> str:
        try:
            address = urlsplit(base_url.strip())
            is_whole = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            is_whole = False
        if not is_whole:
            raise ValueError("should be an address such as http://127.0.0.1:8080/v1")
        if "@" in address.netloc:
            raise ValueError("should hold no password; name the key's variable in `api_key_env`")
        return address._replace(path=address.path.rstrip("/").removesuffix("/chat/completions")).geturl()

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, variable: str | None) -> str | None:
        if variable is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ValueError(
                "should be the name of an environment variable, without $, and not the key itself"
            )
        return variable

    @field_validator("params")
    @classmethod
    def _leaves_one_whole_reply(cls, params: dict[str, Any]) -> dict[str, Any]:
        for name in _OURS:
            if params.get(name):
                raise ValueError(f"`{name}` cannot be set here")
        if params.get("n", 1) != 1:
            raise ValueError("`n` must be 1; for several samples, list the member under several names")
        return params

    def key_variables(self) -> list[str]:
        return [self.api_key_env] if self.api_key_env else []

    def bind(self, folder: Path) -> plugin.Client:
        if find_spec("aiohttp") is None:
            raise votesack.VotesackError(
                "it needs votesack's extra `llm`; install it again with that, as in: pip install '.[llm]'"
            )
        # Now, or the first call's time would include these imports.
        for module in ("aiohttp", "votesack_plugins.connectors.labels"):
            import_module(module)
        return ChatClient(Endpoint(self.base_url, self.api_key_env), self.model, self.params)


class ChatClient(plugin.Client):
    """From a request to the body of a chat completion, and from its reply to an answer."""

    def __init__(self, endpoint: "Endpoint", model: str, params: Mapping[str, Any]) -> None:
        self._endpoint = endpoint
        self.model = model
        self.parameters = params

    def key(self, request: plugin.Request) -> Any:
        # A local server answers with its one model, whatever name it is asked for.
        return [self._endpoint.url, self._body(request)]

    async def call(self, request: plugin.Request) -> plugin.Reply:
        return await self._reply_to(self._body(request))

    async def stream(self, request: plugin.Request, forward: plugin.Forward) -> plugin.Reply:
        body = self._body(request) | {"stream": True, "stream_options": {"include_usage": True}}
        return await self._reply_to(body, Stream(forward))

    def answer(self, request: plugin.Request, reply: plugin.Reply) -> votesack.Answer:
        from votesack_plugins.connectors.labels import find_label, label_probabilities

        choice = reply.content
        message = choice["message"]
        text = without_thinking(text_of(message))
        if reply.problem == _REFUSED:
            return votesack.Answer(None if request.labels else text_of(message.get("refusal")) or text)
        if not request.labels:
            confidence = None
            with suppress(*_MALFORMED):
                confidence = log_probability(choice)
            return votesack.Answer(with_tool_calls(text, _calls_in(message)), confidence)
        # Words beside a call are mostly a preamble to it.
        text = _label_among_arguments(message, request.labels) or text
        mention = find_label(text, request.labels, is_cut_off=reply.problem == _CUT_OFF)
        if mention is None:
            return votesack.Answer(text)
        probabilities = None
        with suppress(*_MALFORMED):
            probabilities = label_probabilities(choice["logprobs"]["content"], text, mention, request.labels)
        return votesack.Answer(mention.label, probabilities=probabilities)

    def most_tokens(self, request: plugin.Request) -> plugin.Tokens:
        """A bound from the whole body's bytes, since tools and schemas join the prompt.

        No token of text is shorter than a byte, but an image or a file may be any number of them.
        """
        body = self._body(request)
        contents = (message.get("content") for message in request.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        read = len(json.dumps(body, ensure_ascii=False).encode(errors="replace")) + _TEMPLATE_TOKENS
        limits = [limit for limit in map(body.get, _LIMITS) if isinstance(limit, int | float) and limit > 0]
        is_text = all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
        return plugin.Tokens(read if is_text else math.inf, max(limits, default=math.inf))

    async def close(self) -> None:
        await self._endpoint.close()

    def _body(self, request: plugin.Request) -> dict[str, Any]:
        """The request's JSON. The member's parameters win over its own, since it was recorded with them."""
        # Servers know the limit under either name, and some refuse both together.
        replaced = () if self.parameters.keys().isdisjoint(_LIMITS) else _LIMITS
        options = {name: value for name, value in request.options.items() if name not in replaced}
        defaults = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if request.labels else {}
        fields = {**options, **defaults, **self.parameters}
        if fields.get("logprobs") is False:
            # A server that has none may refuse the very fields.
            del fields["logprobs"]
            fields.pop("top_logprobs", None)
        return {**fields, "model": self.model, "messages": request.messages}

    async def _reply_to(self, body: Mapping[str, Any], stream: "Stream | None" = None) -> plugin.Reply:
        try:
            return _reply_in(await self._endpoint.post(body, stream))
        except plugin.CallError as error:
            if error.code != "content_filter":
                raise
        # A filter that stops the prompt is a refusal, as one that stops the reply is.
        choice = {"message": {"content": None}, "finish_reason": "content_filter"}
        return plugin.Reply(choice, plugin.Tokens(0, 0), problem=_REFUSED, completion={"choices": [choice]})


def _reply_in(completion: Any) -> plugin.Reply:
    try:
        choice = completion["choices"][0]
        problem = _problem_of(choice)
    except _MALFORMED:
        raise _broken("its reply is no chat completion") from None
    return plugin.Reply(choice, _usage_of(completion), problem=problem, completion=completion)


def _problem_of(choice: Mapping[str, Any]) -> str | None:
    ending = choice.get("finish_reason")
    if re.search(_FILTERED_ENDING, str(ending)) or choice["message"].get("refusal"):
        return _REFUSED
    if ending in _BROKEN_ENDINGS or (ending not in _USUAL_ENDINGS and not text_of(choice["message"])):
        raise _broken("the server broke off its reply")
    return _CUT_OFF if ending == "length" else None


def _usage_of(completion: Mapping[str, Any]) -> plugin.Tokens | None:
    """The reply's tokens. None if the server does not count, and so leaves out a side or reads 0."""
    with suppress(*_MALFORMED):
        usage = completion["usage"]
        tokens = plugin.Tokens(*map(float, tokens_in(usage)))
        outputs = map(usage.get, ("completion_tokens", "output_tokens", "total_tokens"))
        has_output = any(count is not None for count in outputs)
        if tokens.read and has_output and all(0 <= count < math.inf for count in tokens):
            return tokens
    return None


def _calls_in(message: Mapping[str, Any]) -> list[Any]:
    """A message's calls of tools, without their ids, which differ from call to call."""
    with suppress(*_MALFORMED):
        return [call.get("function") or call["custom"] for call in message["tool_calls"]]
    return [message["function_call"]] if message.get("function_call") else []


def _label_among_arguments(message: Mapping[str, Any], labels: Sequence[str]) -> str:
    """The one label that is the whole value of an argument to a tool, as a classifier may answer."""
    with suppress(*_MALFORMED):
        arguments = (json.loads(call["arguments"]) for call in _calls_in(message))
        values = {plugin.loose_form(str(value)) for given in arguments for value in given.values()}
        (label,) = (label for label in labels if plugin.loose_form(label) in values)
        return label
    return ""


class Endpoint:
    """One server over HTTP: its key, and what its statuses mean. The key goes nowhere else."""

    def __init__(self, base_url: str, key_variable: str | None) -> None:
        from urllib.request import getproxies, proxy_bypass

        address = urlsplit(base_url)
        self.url = address._replace(path=f"{address.path}/chat/completions").geturl()
        self._host = address.netloc
        self._key = None if key_variable is None else _key_in(key_variable)
        # Only through a tunnel, in which the proxy cannot read the key.
        is_proxied = address.scheme == "https" and not proxy_bypass(address.netloc)
        self._proxy = getproxies().get("https") if is_proxied else None
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: Mapping[str, Any], stream: "Stream | None" = None) -> Any:
        """The reply's JSON. If the server sends it in chunks, `stream` gets them and puts it together."""
        import aiohttp

        # Made on first use, since it belongs to the running loop. The caller limits calls and time.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
        )
        try:
            # A redirect could lead to another server.
            async with self._session.post(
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
            raise _broken(f"the exchange with {self._host} broke ({type(error).__name__})") from None
        if response.status != 200:
            raise self._error(response.status, text, response.headers)
        return self._document_in(text)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _streamed(self, response: "aiohttp.ClientResponse", stream: "Stream") -> dict[str, Any]:
        is_done = False
        # Reading on to the end keeps the connection for the next call.
        async for data in _events_of(response):
            is_done = is_done or data == b"[DONE]"
            if not is_done:
                stream.add(self._document_in(self._text_of(data)))
        if not (is_done or stream.has_ending):
            raise _broken("the server broke off its reply")
        return stream.completion()

    def _text_of(self, content: bytes) -> str:
        text = content.decode(errors="replace")
        return text.replace(self._key, _HIDDEN) if self._key and len(self._key) >= _SHORTEST_SECRET else text

    def _document_in(self, text: str) -> Any:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError):
            raise _broken("its reply is not valid JSON") from None
        # Also beside choices, where it would be passed on to the application.
        if error := _error_in(document):
            summary = "its reply is an error"
            message = f"{summary}: {self._complaint(json.dumps({'error': error}))}"
            code = "content_filter" if re.search(_FILTERED, str(error)) else None
            raise plugin.CallError(message, summary=summary, maybe_billed=True, code=code)
        return document

    def _error(self, status: int, text: str, headers: Mapping[str, str]) -> plugin.CallError:
        def error(*, is_advised: bool = False, **meaning: Any) -> plugin.CallError:
            answered = f"{self._host} answered {status}"
            advice = f"; {self._advice(status, text)}" if is_advised else ""
            message = f"{answered}: {self._complaint(text)}{advice}"
            return plugin.CallError(message, summary=answered + advice, **meaning)

        is_unpaid = status < 500 and re.search(_NO_CREDIT, text)
        if status < 400 or is_unpaid or status in _ABOUT_THE_SETUP:
            return error(is_advised=True, kind="misconfigured", transient=False, fatal=True)
        if status >= 500 or status in _TRANSIENT:
            kind = "rate limit" if status == 429 else "unavailable"
            return error(kind=kind, retry_after=_retry_after(headers), maybe_billed=status in _MAYBE_BILLED)
        rejection: dict[str, Any] = {"transient": False, "rejected": True, **_code_and_param(text)}
        # A firewall may forbid a single prompt, and a complaint may quote one.
        is_too_long = status == 413 or re.search(_TOO_LONG, text)
        is_about_the_setup = re.search(_ABOUT_KEY_OR_MODEL, text) or re.search(_ABOUT_A_PARAMETER, text)
        if is_too_long or (re.search(_FILTERED, text) and not is_about_the_setup):
            rejection["code"] = "context_length_exceeded" if is_too_long else "content_filter"
            return error(**rejection)
        if status == 403 or re.search(_ABOUT_KEY_OR_MODEL, text):
            return error(is_advised=True, kind="misconfigured", transient=False, maybe_fatal=True)
        # In `serve`, it may be the application's parameter.
        is_about_a_parameter = bool(re.search(_ABOUT_A_PARAMETER, text))
        return error(is_advised=is_about_a_parameter, maybe_fatal=is_about_a_parameter, **rejection)

    def _advice(self, status: int, text: str) -> str:
        if "logprobs" in text:
            return "in `params`, lower `top_logprobs`, or set `logprobs = false`"
        if status in (401, 403):
            return "check the key" if self._key else "name a key's variable in `api_key_env`"
        is_unpaid = status == 402 or re.search(_NO_CREDIT, text)
        return "check the account's credit" if is_unpaid else "check `base_url`, `model` and `params`"

    def _complaint(self, text: str) -> str:
        """The server's own words, short and without the key."""
        with suppress(*_MALFORMED):
            error = json.loads(text)["error"]
            text = text_of(error["message"] if isinstance(error, dict) else error)
        if self._key:
            text = re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", _HIDDEN, text)
        # Between words, so that no part of a secret is left for the core to miss.
        short = textwrap.shorten(
            text[: 10 * _LONGEST_COMPLAINT], _LONGEST_COMPLAINT, placeholder=" ...", break_on_hyphens=False
        )
        return re.sub(_STARRED_KEY, _HIDDEN, short).removesuffix(".") or "no reason is given"


def _broken(cause: str, *, transient: bool = True) -> plugin.CallError:
    """The error for a reply that came but is of no use. `cause` quotes nobody."""
    return plugin.CallError(cause, summary=cause, transient=transient, maybe_billed=True)


def _error_in(document: Any) -> Any:
    """The error, if any, in a whole reply or a chunk, or in its choice."""
    with suppress(*_MALFORMED):
        return document.get("error") or document["choices"][0].get("error")
    return None


def _code_and_param(text: str) -> dict[str, Any]:
    with suppress(*_MALFORMED):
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


async def _blocks_of(response: "aiohttp.ClientResponse") -> AsyncIterator[bytes]:
    size = 0
    async for block in response.content.iter_any():
        if (size := size + len(block)) > _MOST_BYTES:
            raise _broken(f"its reply is over the limit of {_MOST_BYTES:,} bytes", transient=False)
        yield block


async def _events_of(response: "aiohttp.ClientResponse") -> AsyncIterator[bytes]:
    """The data of each server-sent event. Chat servers write it on one line."""
    rest = b""
    async for block in _blocks_of(response):
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                yield data


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, from a header of seconds or a date. OpenAI and Azure also send milliseconds."""
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(OverflowError, ValueError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0, mktime_tz(date) - time.time())
    return None


class Stream:
    """Passes a streamed completion on, chunk by chunk, and puts it together.

    Chunks are held back until one says something, so that another member can still take over.
    """

    def __init__(self, forward: plugin.Forward) -> None:
        self._forward = forward
        self._held: list[Mapping[str, Any]] = []
        self._has_spoken = False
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
        self._held.append(chunk)
        self._has_spoken = self._has_spoken or _says_something(delta)
        while self._has_spoken and self._held:
            self._forward(self._held.pop(0))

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
    """Whether a chunk has content. Thinking counts, since a reader should see it; a refusal does not."""
    parts = (value for name, value in delta.items() if name not in ("role", "refusal"))
    return any(value.strip() if isinstance(value, str) else value for value in parts)


def _gather(pieces: dict[Any, Any], delta: Mapping[str, Any]) -> None:
    """Add a chunk's delta to the pieces: text as a list, and tool calls by their index."""
    for name, value in delta.items():
        if name == "tool_calls" and value:
            calls = pieces.setdefault(name, {})
            for call in value:
                _gather(calls.setdefault(call.get("index", len(calls)), {}), call)
        elif isinstance(value, dict):
            _gather(pieces.setdefault(name, {}), value)
        elif isinstance(value, str) and name in _REPEATED:
            pieces.setdefault(name, [value])
        elif isinstance(value, str):
            pieces.setdefault(name, []).append(value)


def _joined(pieces: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _joined(part) if isinstance(part, dict) else "".join(part) for name, part in pieces.items()}
