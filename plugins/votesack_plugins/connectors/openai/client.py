"""From a request to the body of a chat completion, and from its reply to an answer."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import votesack
from votesack import plugin
from votesack_plugins.chat import log_probability, text_of, tokens_in, with_tool_calls, without_thinking
from votesack_plugins.connectors.openai.endpoint import Endpoint, Stream, broken
from votesack_plugins.connectors.openai.labels import find_label, label_probabilities

# The most that OpenAI gives. One label may take up half a dozen places with its spellings.
_TOP_LOGPROBS = 20
# What a chat template may add to the messages: role marks, and a system prompt of the model's own.
_TEMPLATE_TOKENS = 100
_CUT_OFF, _REFUSED = "cut off by `max_tokens`", "refused"
_LIMITS = ("max_completion_tokens", "max_tokens")
_FILTERED = re.compile("content_filter|refusal|safety|prohibited|sensitive|blocklist|spii|guardrail", re.I)
_USUAL_ENDINGS = (None, "stop", "eos", "length", "tool_calls")
_BROKEN_ENDINGS = ("error", "abort", "insufficient_system_resource")
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError)


class ChatClient(plugin.Client):
    def __init__(self, endpoint: Endpoint, model: str, params: Mapping[str, Any]) -> None:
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
        """No token of text is shorter than a byte, but an image or a file may be any number of them.

        The whole body counts, since tools and schemas join the prompt.
        """
        body = self._body(request)
        contents = (message.get("content") for message in request.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        read = len(json.dumps(body, ensure_ascii=False).encode(errors="replace")) + _TEMPLATE_TOKENS
        limits = [
            body[name] for name in _LIMITS if isinstance(body.get(name), int | float) and body[name] > 0
        ]
        is_text = all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
        return plugin.Tokens(read if is_text else math.inf, max(limits, default=math.inf))

    async def close(self) -> None:
        await self._endpoint.close()

    def _body(self, request: plugin.Request) -> dict[str, Any]:
        """The member's parameters win over the request's, since it was recorded with them."""
        options = dict(request.options)
        if not self.parameters.keys().isdisjoint(_LIMITS):
            # Servers know the limit under either name, and some refuse both together.
            options = {name: own for name, own in options.items() if name not in _LIMITS}
        defaults = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if request.labels else {}
        fields = {**options, **defaults, **self.parameters}
        if fields.get("logprobs") is False:
            # A server that has none may refuse the very fields.
            fields = {name: own for name, own in fields.items() if name not in ("logprobs", "top_logprobs")}
        return {**fields, "model": self.model, "messages": request.messages}

    async def _reply_to(self, body: Mapping[str, Any], stream: Stream | None = None) -> plugin.Reply:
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
        raise broken("its reply is no chat completion") from None
    return plugin.Reply(choice, _usage_of(completion), problem=problem, completion=completion)


def _problem_of(choice: Mapping[str, Any]) -> str | None:
    ending = choice.get("finish_reason")
    if _FILTERED.search(str(ending)) or choice["message"].get("refusal"):
        return _REFUSED
    if ending in _BROKEN_ENDINGS or (ending not in _USUAL_ENDINGS and not text_of(choice["message"])):
        raise broken("the server broke off its reply")
    return _CUT_OFF if ending == "length" else None


def _usage_of(completion: Mapping[str, Any]) -> plugin.Tokens | None:
    """Some servers that do not count leave out a side, or send zeros. Every call reads something."""
    with suppress(*_MALFORMED):
        usage = completion["usage"]
        tokens = plugin.Tokens(*map(float, tokens_in(usage)))
        has_output = any(
            usage.get(name) is not None for name in ("completion_tokens", "output_tokens", "total_tokens")
        )
        if tokens.read and has_output and all(0 <= count < math.inf for count in tokens):
            return tokens
    return None


def _calls_in(message: Mapping[str, Any]) -> list[Any]:
    """Its calls of tools, without their ids, which differ from call to call."""
    with suppress(*_MALFORMED):
        return [call.get("function") or call["custom"] for call in message["tool_calls"]]
    return [message["function_call"]] if message.get("function_call") else []


def _label_among_arguments(message: Mapping[str, Any], labels: Sequence[str]) -> str:
    """A classifier may answer by calling a tool, with one label as an argument's whole value."""
    with suppress(*_MALFORMED, RecursionError):
        arguments = (json.loads(call["arguments"]) for call in _calls_in(message))
        values = {plugin.loose_form(str(value)) for own in arguments for value in own.values()}
        (label,) = (label for label in labels if plugin.loose_form(label) in values)
        return label
    return ""
