"""A decision as a reply or an error, without I/O: whole, or as server-sent events.

No error has a member's own words, which may hold the operator's prompt, keys or hosts.
"""

import json
import math
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic_core import to_json

from votesack.data.answer import REFUSED, is_refusal
from votesack.data.call import Call
from votesack.data.text import as_text
from votesack.errors import VotesackError, listed, quoted
from votesack.gateway.protocol import ApiError, ChatRequest, invalid
from votesack.runtime.conversation import with_mark
from votesack.runtime.lineup import field_for_models
from votesack.runtime.live import LiveEnsemble
from votesack.runtime.member import Member
from votesack.runtime.rows import Chat

MODEL = "votesack"
_CHUNK = "chat.completion.chunk"
_DONE = b"data: [DONE]\n\n"
# A server may put anything in an error's code, so only those that clients act on are passed on.
_SAFE_CODES = re.compile(
    "context_length_exceeded|(string|array)_above_max_length|missing_required_parameter|unknown_parameter|"
    "unsupported_(parameter|value)|invalid_(value|type|image(_format|_url)?|json_schema|function_parameters)"
)
_in_a_header = cache(partial(quote, safe=" !\"#$&'()*+,/:;<=>?@[\\]^`{|}"))


class Responder:
    """POST /v1/chat/completions. Making one checks the request, and raises `ApiError` if that is at fault.

    For another API, a subclass translates the request in `as_chat`, and the reply in the methods after it.

    Attributes:
        exchange: The decision to make.
        streams: Whether the client wants server-sent events.
    """

    decides: ClassVar[bool] = True
    """Whether members are called. If not, `whole` is the reply."""
    their_names: ClassVar[Mapping[str, str]] = {}
    """For errors: the client's name for a field of a chat request, where that differs."""

    def __init__(self, live: LiveEnsemble, document: dict[str, Any]) -> None:
        self._request = request = ChatRequest.checked(self.as_chat(document))
        self._chat = chat = request.chat()
        self.streams = bool(request.stream) and self.decides
        self._most_logprobs = (request.top_logprobs or 0) if request.logprobs else None
        if chat.options:
            _refuse_what_functions_cannot_give(chat, live.lineup.home.members)
        try:
            self.exchange = live.exchange(request.row(chat), chat, is_real=self.decides)
        except VotesackError as error:
            raise invalid("metadata", str(error).removeprefix("inputs: ")) from None
        self._ending: str | None = None
        # For a server that leaves them out, and for replies of our own.
        self._envelope = {
            "id": f"chatcmpl-{secrets.token_hex(16)}",
            "created": int(time.time()),
            "model": MODEL,
        }

    def as_chat(self, document: dict[str, Any]) -> dict[str, Any]:
        """The request as one for a chat completion."""
        return document

    def body_of(self, completion: Mapping[str, Any]) -> bytes:
        return as_json(completion)

    def events_of(self, chunk: Mapping[str, Any]) -> bytes:
        return b"data: %s\n\n" % as_json(chunk)

    def closing_events(self) -> bytes:
        if not ((options := self._request.stream_options) and options.include_usage):
            return _DONE
        return (
            self.events_of({**self._envelope, "object": _CHUNK, "choices": [], "usage": self.usage()}) + _DONE
        )

    def error_events(self, error: ApiError) -> bytes:
        """The events that end a stream which broke."""
        return self.events_of(error.body)

    def whole(self) -> tuple[bytes, dict[str, str]]:
        """The body and the headers, where nothing was streamed. If it `streams`, the body is events."""
        speaker, decision = self.speaker, self.exchange.decision
        reply = None if speaker is None else self.exchange.calls[speaker].reply
        given = reply.completion if reply and reply.completion else {"choices": [self._our_choice(speaker)]}
        choice = given["choices"][0]
        choice = self._as_asked(choice, finish_reason=choice.get("finish_reason") or "stop")
        message = choice["message"] = {"role": "assistant", "content": None, **choice["message"]}
        if is_refusal(decision.label) and not message.get("refusal"):
            # Servers have other words for it, which clients do not know.
            choice["finish_reason"] = "content_filter"
            message["refusal"] = None if message["content"] else "A content filter stopped this request."
        if mark := self.exchange.mark(speaker):
            choice["message"] = with_mark(message, mark)
        parts = {"object": "chat.completion", "choices": [choice], "usage": self.usage()}
        completion = {**self._envelope, **given, **parts}
        if self.streams:
            events = (self._sent(chunk, self._as_asked(*chunk["choices"])) for chunk in chunks_of(completion))
            body = b"".join(events) + self.closing_events()
        else:
            body = self.body_of(completion)
        return body, self.headers(speaker, decision.cost)

    def event(self, chunk: Mapping[str, Any]) -> bytes:
        """The events that pass on a chunk of the member that is streaming."""
        choice = chunk["choices"][0]
        # The ending waits for the decision, which tells whether the member did more than think.
        self._ending = choice.get("finish_reason") or self._ending
        if not (delta := choice.get("delta") or {}) and not choice.get("logprobs"):
            return b""
        if ("role" in delta or "tool_calls" in delta) and (mark := self.exchange.mark(self.speaker)):
            delta = with_mark(delta, mark)
        return self._sent(chunk, self._as_asked(choice, delta=delta, finish_reason=None))

    def last_events(self) -> bytes:
        """The events that end the stream of a member that has finished."""
        decision = self.exchange.decision
        last: dict[str, Any] = {"delta": {}, "finish_reason": self._ending or "stop"}
        if decision.label is None:
            ours = self._our_choice(None)
            last = {"delta": ours["message"], "finish_reason": ours["finish_reason"]}
        elif is_refusal(decision.label) and not self._ending:
            last["finish_reason"] = "content_filter"
        return self._sent({}, self._as_asked(last)) + self.closing_events()

    def headers(self, member: str | None, cost: float) -> dict[str, str]:
        headers = {"x-votesack-cost": f"{cost:.12g}", "x-votesack-version": self.exchange.rung.version}
        if member is not None:
            headers["x-votesack-member"] = _in_a_header(member)
        if failed := self.exchange.calls.errors:
            headers["x-votesack-failed"] = ",".join(map(quote, failed))
        return headers

    def early_headers(self) -> dict[str, str]:
        """The headers of a stream that begins before its member's bill is known."""
        streamer = self.exchange.calls.streamer
        assert streamer is not None
        earlier = sum(call.bill or 0 for call in self.exchange.calls.values() if call is not streamer)
        headers = self.headers(streamer.member, earlier + self.exchange.lineup.usual_cost(streamer.member))
        return headers | {"x-votesack-cost-estimated": "true"}

    def failure(self) -> ApiError:
        """The error where every call has failed."""
        errors, headers = self.exchange.calls.errors, self.headers(None, self.exchange.calls.spent)
        causes = "; ".join(f"{quoted(name)}: {error.kind}" for name, error in errors.items())
        if not (others := [error for error in errors.values() if not error.rejected]):
            # Trying it again would not help. An agent can still act on a prompt that is too long.
            codes = filter(_SAFE_CODES.fullmatch, (error.code or "" for error in errors.values()))
            code = min(codes, key=lambda code: code != "context_length_exceeded", default=None)
            params = (re.split(r"[.\[]", error.param or "")[0] for error in errors.values())
            param = next((name for name in params if name in self._request.model_fields_set), None)
            message = f"Every member rejected the request{f' ({code})' if code else ''}. {causes}."
            return ApiError(400, code or "rejected_by_members", message, param=param, headers=headers)
        is_limited = all(error.kind == "rate limit" for error in others)
        if all(pauses := [error.retry_after or 0 for error in others]) or is_limited:
            headers["retry-after"] = str(math.ceil(min(pauses)) or 1)
        # SDKs repeat a 429 and a 502 twice. That is of use only if no call went out, or after a rate limit
        # that the gateway has not sat out itself.
        attempts = max(call.attempts for call in self.exchange.calls.values() if call.error in others)
        if attempts > (1 if is_limited else 0):
            headers["x-should-retry"] = "false"
        if is_limited:
            message = f"The members are rate limited. {causes}."
            return ApiError(429, "rate_limit_exceeded", message, headers=headers)
        return ApiError(502, "members_failed", f"Every member failed. {causes}.", headers=headers)

    @property
    def speaker(self) -> str | None:
        """Whose reply is served. A tool call or a refusal gives no label, but the application needs it."""
        decision, calls = self.exchange.decision, self.exchange.calls
        if streamer := calls.streamer:
            return streamer.member
        if decision.label is not None:
            return decision.member
        names = [
            name for name in self.exchange.possible_speakers if name in calls and not calls[name].objection
        ]
        for parts in (("tool_calls", "function_call"), ("refusal",)):
            for name in names:
                if any(map(choice_in(calls[name])["message"].get, parts)):
                    return name
        return None

    def usage(self) -> dict[str, Any]:
        """The calls' usage, summed, with their servers' details. The totals are those that were priced."""
        total: dict[str, Any] = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        calls = [call for call in self.exchange.calls.values() if call.reply and not call.is_shared]
        for call in calls:
            stated = _completion_of(call).get("usage")
            usage = dict(stated) if isinstance(stated, dict) else {}
            if call.tokens:
                read, written = round(call.tokens.read), round(call.tokens.written)
                usage |= {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
            _add(total, usage)
        if "cost" in total and not all(call.reply and call.reply.cost is not None for call in calls):
            # The sum of some bills would pass for that of all.
            total = {name: value for name, value in total.items() if not name.startswith("cost")}
        return total

    def _sent(self, chunk: Mapping[str, Any], choice: Mapping[str, Any]) -> bytes:
        """The events of the chunk with this choice. The member's usage is left out: the total comes last."""
        envelope = self._envelope
        for name in envelope:
            envelope[name] = chunk.get(name) or envelope[name]
        return self.events_of({**chunk, **envelope, "object": _CHUNK, "choices": [choice], "usage": None})

    def _our_choice(self, speaker: str | None) -> dict[str, Any]:
        """The choice for a function's answer, for a label that nobody gave, or for no decision."""
        decision, demand = self.exchange.decision, self._chat.demand
        content = refusal = ending = None
        if decision.deferred and decision.label is None:
            failed = listed(decision.failed)
            cause = f"a call to {failed} failed" if failed else "it is not sure enough"
            refusal = f"The ensemble defers this request to keep its promised accuracy: {cause}."
        elif decision.label is None:
            refusal = "The ensemble reached no decision from its members' replies."
            # An application may try again with more tokens.
            endings = [choice_in(call).get("finish_reason") for call in self.exchange.calls.values()]
            ending = "length" if "length" in endings else None
        elif is_refusal(decision.label):
            refusal = str(decision.label).removeprefix(REFUSED).strip() or None
        elif demand and speaker is None:
            refusal = f"No member gave the ensemble's label in the form that `{demand}` asks for."
        else:
            content = as_text(decision.label)
        # No content with "stop" would be a model that said nothing. OpenAI has no other ending for it.
        ending = ending or ("content_filter" if content is None else "stop")
        return {"message": {"content": content, "refusal": refusal}, "finish_reason": ending}

    def _as_asked(self, choice: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
        """The choice with these changes, and no more log probabilities than the application asked for."""
        logprobs = None
        if (most := self._most_logprobs) is not None:
            # Those that are malformed count as none.
            with suppress(LookupError, TypeError, AttributeError):
                given = choice["logprobs"]["content"]
                tokens = [{**own, "top_logprobs": (own.get("top_logprobs") or [])[:most]} for own in given]
                logprobs = {**choice["logprobs"], "content": tokens}
        return {**choice, "index": 0, "logprobs": logprobs, **changes}


def _refuse_what_functions_cannot_give(chat: Chat, members: Mapping[str, Member]) -> None:
    """Raise if a member cannot give what is asked: without it, the ensemble is not the one scored."""
    functions = [name for name, member in members.items() if not member.connector.chats]
    field = field_for_models(chat) if len(functions) == len(members) else chat.demand
    if field and functions:
        problem = f"it needs chat models, and the member {quoted(functions[0])} is a function"
        raise invalid(field, problem, "unsupported_parameter")


def chunks_of(completion: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A whole completion as a stream."""
    (choice,) = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{**call, "index": place} for place, call in enumerate(calls)]
    content = {"delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}
    ending = {"delta": {}, "finish_reason": choice["finish_reason"]}
    return [{**completion, "choices": [piece]} for piece in (content, ending)]


def _completion_of(call: Call) -> Mapping[str, Any]:
    return (call.reply and call.reply.completion) or {"choices": [{"message": {}}]}


def choice_in(call: Call) -> Any:
    return _completion_of(call)["choices"][0]


def _add(total: dict[str, Any], usage: Mapping[str, Any]) -> None:
    for name, value in usage.items():
        if isinstance(value, dict) and isinstance(total.setdefault(name, {}), dict):
            _add(total[name], value)
        elif type(value) in (int, float) and not (name.endswith("_details") or type(total.get(name)) is dict):
            total[name] = total.get(name, 0) + value


def as_json(content: Any) -> bytes:
    """The content as strict JSON, with null for the log probability of −∞ that some servers send."""
    try:
        return to_json(content, inf_nan_mode="null", ensure_ascii=True)
    except ValueError:
        # It holds half a character, which only the standard library can write.
        return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)).encode()
