"""The body of a chat request, checked. What cannot be honoured is refused by name."""

import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.responses import JSONResponse, Response

from votesack.data import limits
from votesack.data.examples import REFUSED, is_refusal
from votesack.data.text import words
from votesack.errors import listed, quoted
from votesack.policy.service import Decision
from votesack.runtime.exchange import Call, Exchange
from votesack.runtime.rows import PROMPT, TRUTH, Chat, Row, as_text, is_content, usual_title

# MERGED Errors in OpenAI's shape.


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = "server_error" if status >= 500 else "invalid_request_error"
        # A member's words may hold half a character, which UTF-8 cannot.
        message = message.encode(errors="replace").decode()
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> Response:
        return JSONResponse(self.body, self.status, self.headers)


def invalid(param: str | None, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param}: {problem}" if param else problem, param=param)


# Where a member is itself a proxy, such as LiteLLM or OpenRouter, these would choose what is behind it.
_STEERING = re.compile(
    r"(.*_)?(api_base|api_key|api_key_env|base_url|credentials|endpoint|headers|fallbacks)"
    r"|(aws|azure|vertex|watsonx|litellm|mock)_.*"
    r"|custom_llm_provider|deployment_id|extra_body|model_list|organization|user_config"
    r"|models|preset|provider|route"
)
# Every input, with room for an id, a truth and the like.
_MOST_METADATA = limits.INPUTS.most + 28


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

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def chat(self) -> Chat:
        options = {**(self.model_extra or {}), "logprobs": self.logprobs or None}
        if self.logprobs:
            options["top_logprobs"] = self.top_logprobs
        # OpenAI takes metadata only for a completion that it stores.
        if options.get("store"):
            options["metadata"] = self.metadata
        return Chat(self.messages, {name: value for name, value in options.items() if value is not None})

    def row(self, chat: Chat) -> Row:
        """As `record` makes it of a table's row."""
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
    """Only as far as the gateway reads them. The rest is for the members to judge."""
    for place, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise invalid(f"messages.{place}.role", "it should be text, such as 'user'")
        if message["role"] == "user" and not is_content(message.get("content")):
            raise invalid(f"messages.{place}.content", "it should be text, or a list of parts")
    if not any(message["role"] == "user" for message in messages):
        raise invalid("messages", "none has the role 'user', whose last message is the prompt")


def _columns_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """One line that a table cannot hold would spoil the whole log."""
    seen: dict[str, str] = {}
    for title, value in metadata.items():
        if (folded := words(title)) == PROMPT:
            raise invalid("metadata", f"it cannot hold {quoted(title)}, which is the user's last message")
        if folded == TRUTH and isinstance(value, list | dict):
            raise invalid("metadata", f"its {quoted(title)} should be text")
        if seen.setdefault(folded, title) != title:
            raise invalid("metadata", f"{quoted(seen[folded])} and {quoted(title)} are the same column")
    return {usual_title(title): value for title, value in metadata.items()}


# MERGED A decision as a chat completion, whole or in chunks.

MODEL = "votesack"
_CHUNK = "chat.completion.chunk"
_CALLS = ("tool_calls", "function_call")


class Replies:
    """Words the reply to one request."""

    def __init__(self, request: ChatRequest, exchange: Exchange, priority: Iterable[str]) -> None:
        self._request = request
        self._exchange = exchange
        self._priority = priority
        self._has_ended = False
        # For a server that leaves them out, and for replies of our own.
        self._envelope = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": MODEL}

    def speaker(self, decision: Decision) -> str | None:
        """Whose reply is served. A tool call or a refusal gives no label, but the application needs it."""
        if decision.label is not None or decision.deferred:
            return decision.member
        calls = self._exchange.calls
        for parts in (_CALLS, ("refusal",)):
            for name in self._priority:
                if name in calls and any(map(_choice_in(calls[name])["message"].get, parts)):
                    return name
        return None

    def completion(self, decision: Decision, speaker: str | None) -> dict[str, Any]:
        reply = None if speaker is None else self._exchange.calls[speaker].reply
        own = reply.completion if reply and reply.completion else self._of_our_own(decision, speaker)
        choice = self._as_asked(own["choices"][0])
        choice["finish_reason"] = choice.get("finish_reason") or "stop"
        choice["message"] = {"role": "assistant", "content": None, **choice["message"]}
        if is_refusal(decision.label) and not choice["message"].get("refusal"):
            # Servers have other words for it, which clients do not know.
            choice["finish_reason"] = "content_filter"
        parts = {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        return {**self._envelope, **own, **parts}

    def chunks_of(self, completion: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """For a reply that is known whole."""
        (choice,) = completion["choices"]
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{**call, "index": place} for place, call in enumerate(calls)]
        yield self.chunk({**completion, "choices": [{"delta": delta, "logprobs": choice["logprobs"]}]})
        yield self.chunk({**completion, "choices": [{"finish_reason": choice["finish_reason"]}]})

    def chunk(self, chunk: Mapping[str, Any]) -> dict[str, Any]:
        """A member's own usage is left out, since the total comes last."""
        self._envelope |= {name: chunk[name] for name in self._envelope if chunk.get(name)}
        choice = self._as_asked(chunk["choices"][0])
        choice |= {"delta": choice.get("delta") or {}, "finish_reason": choice.get("finish_reason") or None}
        self._has_ended = self._has_ended or bool(choice["finish_reason"])
        return {**chunk, **self._envelope, "object": _CHUNK, "choices": [choice], "usage": None}

    def closing_chunks(self) -> Iterator[dict[str, Any]]:
        if not self._has_ended:
            yield self.chunk({"choices": [{"finish_reason": "stop"}]})
        if self._request.wants_usage:
            yield {**self._envelope, "object": _CHUNK, "choices": [], "usage": self._usage()}

    def _of_our_own(self, decision: Decision, speaker: str | None) -> dict[str, Any]:
        """For a function's answer, a label that nobody gave, or no decision."""
        demand = self._exchange.chat.demand if self._exchange.chat else None
        message: dict[str, Any]
        ending = None
        if decision.deferred:
            cause = (
                f"a call to {listed(decision.failed)} failed" if decision.failed else "it is not sure enough"
            )
            message = {"refusal": f"The ensemble defers this request to keep its promised accuracy: {cause}."}
        elif decision.label is None:
            message = {"refusal": "The ensemble reached no decision from its members' replies."}
            # An application may try again with more tokens.
            endings = [_choice_in(call).get("finish_reason") for call in self._exchange.calls.values()]
            ending = next((own for own in ("length", "content_filter") if own in endings), None)
        elif is_refusal(decision.label):
            message, ending = (
                {"refusal": str(decision.label).removeprefix(REFUSED).strip() or None},
                "content_filter",
            )
        elif demand and speaker is None:
            message = {
                "refusal": f"No member gave the ensemble's label in the form that `{demand}` asks for."
            }
        else:
            message = {"content": as_text(decision.label), "refusal": None}
        return {"choices": [{"message": message, "finish_reason": ending}]}

    def _as_asked(self, choice: Mapping[str, Any]) -> dict[str, Any]:
        """The ensemble may have asked for more log probabilities than the application did."""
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
        total: dict[str, Any] = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        for call in self._exchange.calls.values():
            _add(total, _usage_of(call))
        return total


def _choice_in(call: Call) -> Mapping[str, Any]:
    completion = call.reply and call.reply.completion
    return completion["choices"][0] if completion else {"message": {}}


def _usage_of(call: Call) -> Mapping[str, Any]:
    """With the server's own details. The three totals are those that were priced."""
    if call.reply is None:
        return {}
    usage = (call.reply.completion or {}).get("usage")
    own = dict(usage) if isinstance(usage, Mapping) else {}
    if tokens := call.reply.tokens:
        read, written = round(tokens.read), round(tokens.written)
        own |= {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return own


def _add(total: dict[str, Any], usage: Mapping[str, Any]) -> None:
    for name, value in usage.items():
        if isinstance(value, Mapping) and isinstance(total.setdefault(name, {}), dict):
            _add(total[name], value)
        elif type(value) in (int, float) and not isinstance(total.setdefault(name, 0), dict):
            total[name] += value
