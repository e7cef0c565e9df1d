"""From a request to the body of a chat completion, and from its reply to an answer."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any

import votesack
from votesack import plugin
from votesack_plugins._chat import log_probability, text_of, tokens_in
from votesack_plugins.connectors.openai._endpoint import Endpoint
from votesack_plugins.connectors.openai._labels import find_label
from votesack_plugins.connectors.openai._logprobs import label_probabilities
from votesack_plugins.connectors.openai._streaming import Stream

# The most that OpenAI gives. One label may take up half a dozen places with its spellings.
_TOP_LOGPROBS = 20
# What a chat template may add to the messages: role marks, and a system prompt of the model's own.
_TEMPLATE_TOKENS = 100
# Some templates open the thinking themselves, so that the reply has only its end.
_THINKING = re.compile(r"\A(?:.*?</think(?:ing)?>\s*|\s*<think(?:ing)?>.*)", re.DOTALL)
_CUT_OFF, _REFUSED = "cut off by `max_tokens`", "refused"
_USUAL_ENDINGS = (None, "stop", "eos", "length", "content_filter", "tool_calls")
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
        return _reply_in(await self._endpoint.post(self._body(request)))

    async def stream(self, request: plugin.Request, forward: plugin.Forward) -> plugin.Reply:
        body = self._body(request) | {"stream": True, "stream_options": {"include_usage": True}}
        return _reply_in(await self._endpoint.post(body, Stream(forward)))

    def answer(self, request: plugin.Request, reply: plugin.Reply) -> votesack.Answer:
        if reply.problem == _REFUSED:
            return votesack.Answer()
        choice = reply.content
        text = _THINKING.sub("", text_of(choice["message"]))
        if not request.labels:
            confidence = None
            with suppress(*_MALFORMED):
                confidence = log_probability(choice)
            return votesack.Answer(text if text.strip() else _tool_calls(choice["message"]), confidence)
        text = text if text.strip() else _label_among_arguments(choice["message"], request.labels)
        mention = find_label(text, request.labels, is_cut_off=reply.problem == _CUT_OFF)
        if mention is None:
            return votesack.Answer(text)
        probabilities = None
        with suppress(*_MALFORMED):
            probabilities = label_probabilities(choice["logprobs"]["content"], text, mention, request.labels)
        return votesack.Answer(mention.label, probabilities=probabilities)

    def most_tokens(self, request: plugin.Request) -> plugin.Tokens:
        """No token is shorter than a byte. Parameters count too, since tools and schemas join the prompt."""
        sent = json.dumps([request.messages, self.parameters], ensure_ascii=False)
        limit = self.parameters.get("max_completion_tokens") or self.parameters.get("max_tokens")
        written = limit if isinstance(limit, int | float) and limit > 0 else math.inf
        return plugin.Tokens(len(sent.encode(errors="replace")) + _TEMPLATE_TOKENS, written)

    async def close(self) -> None:
        await self._endpoint.close()

    def _body(self, request: plugin.Request) -> dict[str, Any]:
        defaults = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS} if request.labels else {}
        fields = {**defaults, **self.parameters}
        if fields.get("logprobs") is False:
            # A server that has none may refuse the very fields.
            fields = {name: own for name, own in fields.items() if name not in ("logprobs", "top_logprobs")}
        return {**_with_options(fields, request.options), "model": self.model, "messages": request.messages}


def _with_options(fields: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The application's options win, but the ensemble still gets its log probabilities."""
    merged = {**fields, **options}
    for ours, theirs in permutations(("max_tokens", "max_completion_tokens")):
        if ours in fields and theirs in options and ours not in options:
            # The config has the name that this server knows, and some refuse both together.
            merged[ours] = merged.pop(theirs)
    if fields.get("logprobs"):
        merged["logprobs"] = fields["logprobs"]
        if fields.get("top_logprobs") and "top_logprobs" in options:
            merged["top_logprobs"] = max(fields["top_logprobs"], options["top_logprobs"])
    return merged


def _reply_in(completion: Any) -> plugin.Reply:
    try:
        choice = completion["choices"][0]
        problem = _problem_of(choice)
    except _MALFORMED:
        raise plugin.CallError("its reply is no chat completion", maybe_billed=True) from None
    return plugin.Reply(choice, _usage_of(completion), problem=problem, completion=completion)


def _problem_of(choice: Mapping[str, Any]) -> str | None:
    ending = choice.get("finish_reason")
    is_unexplained = ending not in _USUAL_ENDINGS and not text_of(choice["message"])
    if ending in _BROKEN_ENDINGS or choice.get("error") or is_unexplained:
        raise plugin.CallError("the server broke off its reply", maybe_billed=True)
    if ending == "content_filter" or choice["message"].get("refusal"):
        return _REFUSED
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


def _tool_calls(message: Mapping[str, Any]) -> str | None:
    return json.dumps(calls, ensure_ascii=False) if (calls := _calls_in(message)) else None


def _label_among_arguments(message: Mapping[str, Any], labels: Sequence[str]) -> str:
    """A classifier may answer by calling a tool, with one label as an argument's whole value."""
    with suppress(*_MALFORMED, RecursionError):
        arguments = (json.loads(call["arguments"]) for call in _calls_in(message))
        values = {plugin.loose_form(str(value)) for own in arguments for value in own.values()}
        (label,) = (label for label in labels if plugin.loose_form(label) in values)
        return label
    return ""
