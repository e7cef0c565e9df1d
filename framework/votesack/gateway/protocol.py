"""OpenAI's protocol, without I/O: a request's body as an exchange, and its decision as a reply or an error.

What cannot be honoured is refused by name. No error has a member's own words, which may hold the operator's
prompt, keys or hosts.
"""

import json
import math
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.responses import JSONResponse, Response

from votesack.data import limits
from votesack.data.answer import REFUSED, is_refusal
from votesack.data.call import Call
from votesack.data.text import words
from votesack.errors import VotesackError, listed, quoted
from votesack.runtime.connect import Exchange, LiveEnsemble
from votesack.runtime.rows import PROMPT, TRUTH, Chat, Row, as_text, is_content, usual_title

MODEL = "votesack"
_CHUNK = "chat.completion.chunk"
_STRICT_JSON = json.JSONEncoder(allow_nan=False)
# Where a member is itself a proxy, such as LiteLLM or OpenRouter, these would choose what is behind it.
_STEERING = re.compile(
    r"(.*_)?(api_base|api_key|api_key_env|base_url|credentials|endpoint|headers|fallbacks)"
    r"|(aws|azure|vertex|watsonx|litellm|mock)_.*"
    r"|custom_llm_provider|deployment_id|extra_body|model_list|organization|user_config"
    r"|models|preset|provider|route"
)
# Every input, with room for an id, a truth and the like.
_MOST_METADATA = limits.INPUTS.most + 28
# A server may put anything in an error's code, so only those that clients act on are passed on.
_SAFE_CODES = re.compile(
    "context_length_exceeded|(string|array)_above_max_length|missing_required_parameter|unknown_parameter|"
    "unsupported_(parameter|value)|invalid_(value|type|image(_format|_url)?|json_schema|function_parameters)"
)
_PLAIN_IN_A_HEADER = " !\"#$&'()*+,/:;<=>?@[\\]^`{|}"


@dataclass(eq=False)
class ApiError(Exception):
    """An error in OpenAI's shape."""

    status: int
    code: str
    message: str
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        # A member's words may hold half a character, which UTF-8 cannot.
        message = self.message.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return JSONResponse(self.body, self.status, self.headers)


def invalid(param: str | None, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param}: {problem}" if param else problem, param=param)


class Responder(ABC):
    """Words the reply to one request. Making one checks the body, and raises `ApiError` if that is at fault.

    Attributes:
        exchange: The decision to make.
        streams: Whether the client wants server-sent events.
        fields: Those that the request has, which an error may name.
    """

    exchange: Exchange
    streams: bool
    fields: Collection[str]

    def __init__(self, live: LiveEnsemble, body: bytes) -> None:
        self._live = live

    @abstractmethod
    def whole(self) -> tuple[bytes, dict[str, str]]:
        """The body and the headers, where nothing was streamed. If it `streams`, the body is events."""

    @abstractmethod
    def event(self, chunk: Mapping[str, Any]) -> bytes:
        """The event that passes on a chunk of a member's chat completion."""

    @abstractmethod
    def last_events(self) -> bytes:
        """The events that end a stream."""

    def headers(self, member: str | None, cost: float) -> dict[str, str]:
        headers = {"x-votesack-cost": f"{cost:.12g}"}
        if member is not None:
            headers["x-votesack-member"] = quote(member, safe=_PLAIN_IN_A_HEADER)
        if failed := self.exchange.calls.errors:
            headers["x-votesack-failed"] = ",".join(map(quote, failed))
        return headers

    def early_headers(self) -> dict[str, str]:
        """The headers of a stream that begins before its member's bill is known."""
        streamer = self.exchange.calls.streamer
        assert streamer is not None
        earlier = sum(call.bill or 0 for call in self.exchange.calls.values() if call is not streamer)
        headers = self.headers(streamer.member, earlier + self._live.usual_costs[streamer.member])
        return headers | {"x-votesack-cost-estimated": "true"}

    def failure(self) -> ApiError:
        """The error where every call has failed."""
        errors, headers = self.exchange.calls.errors, self.headers(None, self.exchange.calls.spent)
        causes = "; ".join(f"{quoted(name)}: {error.kind}" for name, error in errors.items())
        if all(error.rejected for error in errors.values()):
            # Trying it again would not help.
            code = next(filter(_SAFE_CODES.fullmatch, (error.code or "" for error in errors.values())), None)
            params = (re.split(r"[.\[]", error.param or "")[0] for error in errors.values())
            param = next((name for name in params if name in self.fields), None)
            message = f"Every member rejected the request{f' ({code})' if code else ''}. {causes}."
            return ApiError(400, code or "rejected_by_members", message, param=param, headers=headers)
        if all(pauses := [error.retry_after or 0 for error in errors.values()]):
            headers["retry-after"] = str(math.ceil(min(pauses)))
        return ApiError(502, "members_failed", f"Every member failed. {causes}.", headers=headers)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class ChatRequest(_Strict):
    """The fields that the gateway reads. Any others are passed on."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    model: str | None = None
    """Any name will do, so that an application changes only its URL."""
    metadata: Annotated[dict[str, Any], Field(max_length=_MOST_METADATA)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0)] | None = None

    @classmethod
    def parsed(cls, body: bytes) -> "ChatRequest":
        try:
            document = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise invalid(None, f"The body is not valid JSON: {error}", "invalid_json") from None
        if not isinstance(document, dict):
            raise invalid(None, "The body should be a JSON object with `messages`", "invalid_json")
        try:
            request = cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            raise invalid(".".join(map(str, first["loc"])), first["msg"]) from None
        request._refuse_what_cannot_be_honoured()
        _check_messages(request.messages)
        return request

    def chat(self) -> Chat:
        options = {**(self.model_extra or {}), "logprobs": self.logprobs or None}
        if self.logprobs:
            options["top_logprobs"] = self.top_logprobs
        # OpenAI takes metadata only for a completion that it stores.
        if options.get("store"):
            options["metadata"] = self.metadata
        return Chat(self.messages, {name: value for name, value in options.items() if value is not None})

    def row(self, chat: Chat) -> Row:
        """The request's row, as `record` would make it of a table's."""
        if not (chat.prompt.strip() or chat.has_attachments):
            raise invalid("messages", "the user's last message is empty")
        return Row({**_columns_in(self.metadata or {}), PROMPT: chat.prompt.replace("\r\n", "\n")})

    def _refuse_what_cannot_be_honoured(self) -> None:
        options = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        if self.n not in (None, 1):
            raise invalid("n", "an ensemble gives one answer, so it must be 1", "unsupported_value")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true")
        if "audio" in options or options.get("modalities", ["text"]) != ["text"]:
            name = "audio" if "audio" in options else "modalities"
            raise invalid(name, "an ensemble decides on text and tool calls", "unsupported_parameter")
        if steering := next(filter(_STEERING.fullmatch, options), None):
            raise invalid(steering, "a request cannot choose a server or a key", "unsupported_parameter")


def _check_messages(messages: list[dict[str, Any]]) -> None:
    """Check messages as far as the gateway reads them. The rest is for the members to judge."""
    for place, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise invalid(f"messages.{place}.role", "it should be text, such as 'user'")
        if message["role"] == "user" and not is_content(message.get("content")):
            raise invalid(f"messages.{place}.content", "it should be text, or a list of parts")
    if not any(message["role"] == "user" for message in messages):
        raise invalid("messages", "none has the role 'user', whose last message is the prompt")


def _columns_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata as a row's columns. One line that a table cannot hold would spoil the whole log."""
    seen: dict[str, str] = {}
    for title, value in metadata.items():
        if (folded := words(title)) == PROMPT:
            raise invalid("metadata", f"it cannot hold {quoted(title)}, which is the user's last message")
        if folded == TRUTH and isinstance(value, list | dict):
            raise invalid("metadata", f"its {quoted(title)} should be text")
        if seen.setdefault(folded, title) != title:
            raise invalid("metadata", f"{quoted(seen[folded])} and {quoted(title)} are the same column")
    return {usual_title(title): value for title, value in metadata.items()}


class ChatResponder(Responder):
    """POST /v1/chat/completions."""

    def __init__(self, live: LiveEnsemble, body: bytes) -> None:
        super().__init__(live, body)
        self._request = request = ChatRequest.parsed(body)
        self._chat = chat = request.chat()
        self.streams = bool(request.stream)
        self.fields = request.model_fields_set
        self._refuse_what_functions_cannot_give()
        try:
            self.exchange = Exchange(live, request.row(chat), chat)
        except VotesackError as error:
            raise invalid("metadata", str(error).removeprefix("inputs: ")) from None
        self._has_ended = False
        # For a server that leaves them out, and for replies of our own.
        self._envelope = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": MODEL}

    def whole(self) -> tuple[bytes, dict[str, str]]:
        speaker, decision = self._speaker(), self.exchange.decision
        reply = None if speaker is None else self.exchange.calls[speaker].reply
        given = reply.completion if reply and reply.completion else self._of_our_own(speaker)
        choice = self._as_asked(given["choices"][0])
        choice["finish_reason"] = choice.get("finish_reason") or "stop"
        choice["message"] = {"role": "assistant", "content": None, **choice["message"]}
        if is_refusal(decision.label) and not choice["message"].get("refusal"):
            # Servers have other words for it, which clients do not know.
            choice["finish_reason"] = "content_filter"
        parts = {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        completion = {**self._envelope, **given, **parts}
        body = self._as_events(completion) if self.streams else _json(completion)
        return body, self.headers(speaker, decision.cost)

    def event(self, chunk: Mapping[str, Any]) -> bytes:
        """The chunk as an event, without the member's own usage, since the total comes last."""
        self._envelope |= {name: chunk[name] for name in self._envelope if chunk.get(name)}
        choice = self._as_asked(chunk["choices"][0])
        choice |= {"delta": choice.get("delta") or {}, "finish_reason": choice.get("finish_reason") or None}
        self._has_ended = self._has_ended or bool(choice["finish_reason"])
        return as_event({**chunk, **self._envelope, "object": _CHUNK, "choices": [choice], "usage": None})

    def last_events(self) -> bytes:
        events = b"" if self._has_ended else self.event({"choices": [{"finish_reason": "stop"}]})
        if (options := self._request.stream_options) and options.include_usage:
            events += as_event({**self._envelope, "object": _CHUNK, "choices": [], "usage": self._usage()})
        return events + b"data: [DONE]\n\n"

    def _refuse_what_functions_cannot_give(self) -> None:
        """Raise if a member cannot give what is asked: without it, the ensemble is not the one scored."""
        functions = [name for name, member in self._live.members.items() if not member.connector.chats]
        field = self._chat.demand
        if len(functions) == len(self._live.members):
            field = field or next(filter(self._chat.options.get, ("tools", "functions", "logprobs")), None)
        if field and functions:
            problem = f"it needs chat models, and the member {quoted(functions[0])} is a function"
            raise invalid(field, problem, "unsupported_parameter")

    def _speaker(self) -> str | None:
        """Whose reply is served. A tool call or a refusal gives no label, but the application needs it."""
        decision, calls = self.exchange.decision, self.exchange.calls
        if decision.label is not None or decision.deferred:
            return decision.member
        for parts in (("tool_calls", "function_call"), ("refusal",)):
            for name in self._live.ensemble.priority:
                if name in calls and any(map(_choice_in(calls[name])["message"].get, parts)):
                    return name
        return None

    def _as_events(self, completion: Mapping[str, Any]) -> bytes:
        (choice,) = completion["choices"]
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{**call, "index": place} for place, call in enumerate(calls)]
        content = {"delta": delta, "logprobs": choice["logprobs"]}
        ending = {"finish_reason": choice["finish_reason"]}
        return b"".join(self.event({**completion, "choices": [piece]}) for piece in (content, ending))

    def _of_our_own(self, speaker: str | None) -> dict[str, Any]:
        """The completion for a function's answer, for a label that nobody gave, or for no decision."""
        decision, demand = self.exchange.decision, self._chat.demand
        content = refusal = ending = None
        if decision.deferred:
            failed = listed(decision.failed)
            cause = f"a call to {failed} failed" if failed else "it is not sure enough"
            refusal = f"The ensemble defers this request to keep its promised accuracy: {cause}."
        elif decision.label is None:
            refusal = "The ensemble reached no decision from its members' replies."
            # An application may try again with more tokens.
            endings = [_choice_in(call).get("finish_reason") for call in self.exchange.calls.values()]
            ending = next((reason for reason in ("length", "content_filter") if reason in endings), None)
        elif is_refusal(decision.label):
            refusal = str(decision.label).removeprefix(REFUSED).strip() or None
            ending = "content_filter"
        elif demand and speaker is None:
            refusal = f"No member gave the ensemble's label in the form that `{demand}` asks for."
        else:
            content = as_text(decision.label)
        return {"choices": [{"message": {"content": content, "refusal": refusal}, "finish_reason": ending}]}

    def _as_asked(self, choice: Mapping[str, Any]) -> dict[str, Any]:
        """The choice with no more log probabilities than the application asked for."""
        logprobs = choice.get("logprobs") if self._request.logprobs else None
        if isinstance(logprobs, Mapping) and logprobs.get("content"):
            most = self._request.top_logprobs or 0
            tokens = [
                {**token, "top_logprobs": (token.get("top_logprobs") or [])[:most]}
                for token in logprobs["content"]
                if isinstance(token, Mapping)
            ]
            logprobs = {**logprobs, "content": tokens}
        return {**choice, "index": 0, "logprobs": logprobs}

    def _usage(self) -> dict[str, Any]:
        """The calls' usage, summed, with their servers' details. The totals are those that were priced."""
        total: dict[str, Any] = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        for call in self.exchange.calls.values():
            stated = _completion_of(call).get("usage")
            usage = dict(stated) if isinstance(stated, dict) else {}
            if call.tokens:
                read, written = round(call.tokens.read), round(call.tokens.written)
                usage |= {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
            _add(total, usage)
        return total


def _completion_of(call: Call) -> Mapping[str, Any]:
    return (call.reply and call.reply.completion) or {"choices": [{"message": {}}]}


def _choice_in(call: Call) -> Any:
    return _completion_of(call)["choices"][0]


def _add(total: dict[str, Any], usage: Mapping[str, Any]) -> None:
    for name, value in usage.items():
        if isinstance(value, dict) and isinstance(total.setdefault(name, {}), dict):
            _add(total[name], value)
        elif type(value) in (int, float) and not isinstance(total.setdefault(name, 0), dict):
            total[name] += value


def as_event(content: Mapping[str, Any]) -> bytes:
    return b"data: %s\n\n" % _json(content)


def _json(content: Mapping[str, Any]) -> bytes:
    """The content as strict JSON, with null for the log probability of −∞ that some servers send."""
    try:
        return _STRICT_JSON.encode(content).encode()
    except ValueError:
        return _json(json.loads(json.dumps(content), parse_constant=lambda _: None))
