"""What a client may send: a request for a chat completion, checked; and errors in OpenAI's shape.

What cannot be honoured is refused by name.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json
from starlette.responses import JSONResponse, Response

from votesack.data import limits
from votesack.data.text import words
from votesack.errors import quoted
from votesack.runtime.rows import PROMPT, SYSTEM_ROLES, TRUTH, Chat, Row, is_content, usual_title

# Where a member is itself a proxy, such as LiteLLM or OpenRouter, these would choose what is behind it.
_STEERING = re.compile(
    r"(.*_)?(api_base|api_key|api_key_env|base_url|credentials|endpoint|headers|fallbacks)"
    r"|(aws|azure|vertex|watsonx|litellm|mock)_.*"
    r"|custom_llm_provider|deployment_id|extra_body|model_list|organization|user_config"
    r"|models|preset|provider|route"
)
_KINDS = {429: "rate_limit_error"}
# Every input, with room for an id, a truth and the like.
_MOST_METADATA = limits.INPUTS.most + 28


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
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        # A member's words may hold half a character, which UTF-8 cannot.
        message = self.message.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def in_words_of(self, names: Mapping[str, str]) -> "ApiError":
        """The error for another API, which has these names for the fields of a chat request."""
        if self.param is None or (name := names.get(self.param.partition(".")[0])) is None:
            return self
        return replace(self, param=name, message=self.message.replace(f"{self.param}:", f"{name}:", 1))

    def response(self) -> Response:
        return JSONResponse(self.body, self.status, self.headers)


def invalid(param: str | None, problem: str, code: str = "invalid_value") -> ApiError:
    return ApiError(400, code, f"{param}: {problem}" if param else problem, param=param)


def document_in(body: bytes) -> dict[str, Any]:
    try:
        document = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise invalid(None, f"The body is not valid JSON: {error}", "invalid_json") from None
    if not isinstance(document, dict):
        raise invalid(None, "The body should be a JSON object", "invalid_json")
    # 1e400 is valid JSON, and is read as infinity, which is not.
    if b"Infinity" in to_json(document):
        for name, value in document.items():
            if to_json(value) != to_json(value, inf_nan_mode="null"):
                raise invalid(name, "it holds a number that is too large")
    return document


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
    def checked(cls, document: Mapping[str, Any]) -> "ChatRequest":
        try:
            request = cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            raise invalid(".".join(map(str, first["loc"])), first["msg"]) from None
        if request.n not in (None, 1):
            raise invalid("n", "an ensemble gives one answer, so it must be 1", "unsupported_value")
        if request.top_logprobs and not request.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs` to be true")
        _check_messages(request.messages)
        return request

    def chat(self) -> Chat:
        """The messages, and the options to pass on. Raises for an option that cannot be honoured."""
        options = {**(self.model_extra or {}), "logprobs": self.logprobs or None}
        if self.logprobs:
            options["top_logprobs"] = self.top_logprobs
        # OpenAI takes metadata only for a completion that it stores.
        if options.get("store"):
            options["metadata"] = self.metadata
        options = {name: value for name, value in options.items() if value is not None}
        if "audio" in options or options.get("modalities", ["text"]) != ["text"]:
            name = "audio" if "audio" in options else "modalities"
            raise invalid(name, "an ensemble decides on text and tool calls", "unsupported_parameter")
        if steering := next(filter(_STEERING.fullmatch, options), None):
            raise invalid(steering, "a request cannot choose a server or a key", "unsupported_parameter")
        return Chat(self.messages, options)

    def row(self, chat: Chat) -> Row:
        """The request's row, as `record` would make it of a table's."""
        if not (chat.prompt.strip() or chat.has_attachments):
            raise invalid("messages", "the user's last message is empty")
        return Row({**_columns_in(self.metadata or {}), PROMPT: chat.prompt.replace("\r\n", "\n")})


def _check_messages(messages: list[dict[str, Any]]) -> None:
    """Check messages as far as the gateway reads them. The rest is for the members to judge."""
    for place, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise invalid(f"messages.{place}.role", "it should be text, such as 'user'")
        if message["role"] in ("user", *SYSTEM_ROLES) and not is_content(message.get("content")):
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
