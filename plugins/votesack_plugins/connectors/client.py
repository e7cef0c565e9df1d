"""The client of the connector `openai`: from a request to a chat completion, and from that to an answer."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import votesack
from votesack import plugin
from votesack_plugins.answers.labels import find_label, label_probabilities
from votesack_plugins.chat import log_probability, text_of, with_tool_calls, without_thinking
from votesack_plugins.connectors import dialects
from votesack_plugins.connectors.completions import (
    CUT_OFF,
    MALFORMED,
    REFUSED,
    Stream,
    reply_in,
    with_samples,
)
from votesack_plugins.connectors.endpoint import Endpoint, ServerError
from votesack_plugins.connectors.repairs import Body, Repairs, renaming

# The most that OpenAI gives. One label may take up half a dozen places with its spellings.
_TOP_LOGPROBS = 20
# What a chat template may add to the messages: role marks, and a system prompt of the model's own.
_TEMPLATE_TOKENS = 100
# OpenAI's rule of thumb, for a prompt that is charged but not counted.
_CHARACTERS_IN_A_TOKEN = 4
# A higher limit is not the one that was reached.
_MOST_OUTPUT = 128_000
# These errors stand for a reply with this ending.
_ENDINGS: dict[str | None, str] = {dialects.FILTERED: "content_filter", dialects.OUTPUT_LIMIT: "length"}


class ChatClient(plugin.Client):
    """Calls one model. `shaping` is whatever else shapes its answers, for the cache's keys."""

    def __init__(self, endpoint: Endpoint, model: str, params: Mapping[str, Any], shaping: list[Any]) -> None:
        self._endpoint = endpoint
        self._shaping = shaping
        self._repairs = Repairs(model, params)
        self.model = model
        self.parameters = params

    def key(self, request: plugin.Request) -> Any:
        # A local server answers with its one model, whatever name it is asked for.
        return [self._endpoint.url, self._body(request), *self._shaping]

    async def call(self, request: plugin.Request) -> plugin.Reply:
        body = self._body(request) | ({"n": request.samples} if request.samples > 1 else {})
        return await self._repairs.send(body, self._post)

    async def stream(self, request: plugin.Request, forward: plugin.Forward) -> plugin.Reply:
        body = self._body(request) | {"stream": True, "stream_options": {"include_usage": True}}
        return await self._repairs.send(body, partial(self._post, forward=forward))

    def answer(self, request: plugin.Request, reply: plugin.Reply) -> votesack.Answer:
        choice = reply.content
        message = choice["message"]
        text = without_thinking(text_of(message))
        if reply.problem == REFUSED:
            return votesack.Answer(None if request.labels else text_of(message.get("refusal")) or text)
        if not request.labels:
            confidence = None
            with suppress(*MALFORMED):
                confidence = log_probability(choice)
            return votesack.Answer(with_tool_calls(text, _calls_in(message)), confidence)
        # Words beside a call are mostly a preamble to it.
        text = _label_among_arguments(message, request.labels) or text
        mention = find_label(text, request.labels, is_cut_off=reply.problem == CUT_OFF)
        if mention is None:
            return votesack.Answer(text)
        probabilities = None
        with suppress(*MALFORMED):
            probabilities = label_probabilities(choice["logprobs"]["content"], text, mention, request.labels)
        return votesack.Answer(mention.label, probabilities=probabilities)

    def logged_reply(self, completion: Mapping[str, Any]) -> plugin.Reply:
        return reply_in(completion)

    def most_tokens(self, request: plugin.Request) -> plugin.Tokens:
        """A bound from the whole body's bytes, since tools and schemas join the prompt.

        No token of text is shorter than a byte, but an image or a file may be any number of them.
        """
        body = self._body(request)
        contents = (message.get("content") for message in request.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        read = len(json.dumps(body, ensure_ascii=False).encode(errors="replace")) + _TEMPLATE_TOKENS
        is_text = all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
        return plugin.Tokens(read if is_text else math.inf, request.samples * _limit_in(body) or math.inf)

    async def close(self) -> None:
        await self._endpoint.close()

    def _body(self, request: plugin.Request) -> Body:
        """The request's JSON. The member's parameters win over its own, since it was recorded with them."""
        options = dict(request.options)
        # Servers know the limit under either name, and some refuse both together.
        has_own_limit = not self.parameters.keys().isdisjoint(dialects.LIMITS)
        if has_own_limit or "max_completion_tokens" in options:
            options.pop("max_tokens", None)
        if has_own_limit:
            options.pop("max_completion_tokens", None)
        defaults = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if request.labels else {}
        fields = {**options, **defaults, **self.parameters}
        if request.sample and type(fields.get("seed")) is int:
            # With one seed, all samples would be the same.
            fields["seed"] += request.sample
        if fields.get("logprobs") is False:
            # A server that has none may refuse the very fields.
            del fields["logprobs"]
            fields.pop("top_logprobs", None)
        return {**fields, "model": self.model, "messages": request.messages}

    async def _post(self, sent: Body, forward: plugin.Forward | None = None) -> plugin.Reply:
        stream = Stream(forward) if forward else None
        try:
            completion = await self._endpoint.post(sent, stream)
        except ServerError as error:
            # What has gone out is paid for, and cannot be asked for again.
            error.maybe_billed |= bool(stream and stream.has_spoken)
            if error.code in _ENDINGS:
                return _reply_for(error, sent)
            raise
        reply = with_samples(completion) if sent.get("n", 1) > 1 else reply_in(completion)
        if "max_completion_tokens" in sent and _has_passed(_limit_in(sent) * sent.get("n", 1), reply):
            self._repairs.remember(sent, renaming("max_completion_tokens"))
        return reply


def _reply_for(error: ServerError, sent: Body) -> plugin.Reply:
    """A filter that stops the prompt is a refusal, as one that stops the reply is; and so on for a limit."""
    ending = _ENDINGS[error.code]
    reply = reply_in({"choices": [{"message": {"content": None}, "finish_reason": ending}]})
    read = len(text_of(sent["messages"])) // _CHARACTERS_IN_A_TOKEN if error.maybe_billed else 0
    written = _limit_in(sent) if ending == "length" else 0
    is_known = ending != "length" or 0 < written <= _MOST_OUTPUT
    return replace(reply, tokens=plugin.Tokens(read, written) if is_known else None)


def _limit_in(body: Body) -> float:
    """The most tokens that the reply may have; 0 if the request does not say."""
    limits = (limit for limit in map(body.get, dialects.LIMITS) if isinstance(limit, int | float))
    return max([0, *limits])


def _has_passed(limit: float, reply: plugin.Reply) -> bool:
    """Whether the server has ignored the limit. Some do not count thinking against it."""
    with suppress(*MALFORMED):
        return bool(reply.completion and 0 < limit < reply.completion["usage"]["completion_tokens"])
    return False


def _calls_in(message: Mapping[str, Any]) -> list[Any]:
    """A message's calls of tools, without their ids, which differ from call to call."""
    if (calls := message.get("tool_calls")) is not None:
        with suppress(*MALFORMED):
            return [call.get("function") or call["custom"] for call in calls]
    return [message["function_call"]] if message.get("function_call") else []


def _label_among_arguments(message: Mapping[str, Any], labels: Sequence[str]) -> str:
    """The one label that is the whole value of an argument to a tool, as a classifier may answer."""
    with suppress(*MALFORMED):
        arguments = (json.loads(call["arguments"]) for call in _calls_in(message))
        values = {plugin.loose_form(str(value)) for given in arguments for value in given.values()}
        (label,) = (label for label in labels if plugin.loose_form(label) in values)
        return label
    return ""
