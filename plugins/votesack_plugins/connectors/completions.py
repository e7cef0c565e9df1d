"""A server's completion, whole or streamed, put into OpenAI's own shape; and what it says of its bill."""

import json
import math
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from votesack import plugin
from votesack_plugins.chat import THINKING_PARTS, cache_writes_in, text_of, tokens_in
from votesack_plugins.connectors import dialects

CUT_OFF, REFUSED = "cut off by `max_tokens`", "refused"
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)
MOST_BYTES = 32 * 2**20
"""Of a whole reply, or of what a stream's chunks say. Their envelopes, which are far larger, do not count."""

_PROBLEMS = {"length": CUT_OFF, "content_filter": REFUSED}
_FILTERED_ENDING = re.compile(dialects.FILTERED_ENDING, re.I)


def broken(cause: str, *, transient: bool = True) -> plugin.CallError:
    """The error for a reply that came but is of no use. `cause` quotes nobody."""
    return plugin.CallError(cause, summary=cause, transient=transient, maybe_billed=True)


def too_large() -> plugin.CallError:
    return broken(f"its reply is over the limit of {MOST_BYTES:,} bytes", transient=False)


def reply_in(completion: Any) -> plugin.Reply:
    try:
        given = completion["choices"][0]
        # Gemini's filter leaves the message out.
        message = _in_shape(given["message"] if "message" in given or not _is_filtered(given) else {})
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_begun(_with_text_for_arguments(call, "{}")) for call in calls]
        ending = _ending_of(given, has_text=bool(message.get("content") or calls), has_calls=bool(calls))
    except MALFORMED:
        raise broken("its reply is no chat completion") from None
    choice = {**given, "message": message, "finish_reason": ending}
    usage = _usage_in(completion)
    return plugin.Reply(
        choice,
        _tokens_in(usage),
        _cost_in(usage),
        problem=REFUSED if message.get("refusal") else _PROBLEMS.get(ending or ""),
        completion={**completion, "choices": [choice], "usage": usage},
        billing=_billing_in(completion, usage) or None,
    )


def with_samples(completion: Any) -> plugin.Reply:
    """The reply to a request for `n` choices. Each counts the whole prompt, and its share of the output."""
    choices = completion.get("choices") if isinstance(completion, dict) else None
    samples = []
    for choice in choices if isinstance(choices, list) else ():
        # The others are paid for, and this one's sample is asked for again.
        with suppress(plugin.CallError):
            samples.append(reply_in({**completion, "choices": [choice]}))
    whole = samples[0] if samples else reply_in(completion)
    lengths = [len(str(sample.content["message"])) for sample in samples]

    def alone(sample: plugin.Reply, length: int) -> plugin.Reply:
        tokens = whole.tokens and whole.tokens._replace(written=whole.tokens.written * length / sum(lengths))
        return replace(sample, tokens=tokens, cost=whole.cost and whole.cost / len(samples))

    return replace(whole, samples=list(map(alone, samples, lengths))) if len(samples) > 1 else whole


def _in_shape(message: Mapping[str, Any]) -> dict[str, Any]:
    """A message or a delta with text for its content, and its thinking in `reasoning_content`."""
    if not isinstance(parts := message.get("content"), list):
        return dict(message)
    thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") in THINKING_PARTS]
    shaped = {**message, "content": "".join(map(text_of, parts))}
    if thinking := "".join(text_of(part.get("thinking") or part.get("text")) for part in thoughts):
        shaped["reasoning_content"] = thinking
    return shaped


def _begun(call: Mapping[str, Any]) -> dict[str, Any]:
    """A call of a tool, or its first piece, with an id and a type."""
    has_id = call.get("id") not in dialects.NO_ID
    identity = {"id": str(call["id"]) if has_id else f"call_{secrets.token_hex(8)}"}
    return {**call, **identity, "type": call.get("type") or "function"}


def _with_text_for_arguments(call: Mapping[str, Any], blank: str = "") -> dict[str, Any]:
    if not (function := call.get("function")):
        return dict(call)
    arguments = function.get("arguments")
    text = arguments if isinstance(arguments, str | None) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**function, "arguments": text or blank}}


def _is_filtered(choice: Mapping[str, Any]) -> bool:
    return bool(_FILTERED_ENDING.search(str(choice.get("finish_reason"))))


def _ending_of(choice: Mapping[str, Any], *, has_text: bool, has_calls: bool) -> str | None:
    """The `finish_reason` in OpenAI's words. Raises if it says that the reply is broken."""
    if not (given := choice.get("finish_reason")):
        return "tool_calls" if has_calls else None
    if _is_filtered(choice):
        return "content_filter"
    ending = dialects.ENDINGS.get(given.lower())
    if given in dialects.BROKEN_ENDINGS or not (ending or has_text):
        raise broken("the server broke off its reply")
    # Agents run the tools only after this ending.
    return "tool_calls" if has_calls and ending in ("stop", None) else ending or "stop"


def _usage_in(completion: Mapping[str, Any]) -> dict[str, Any]:
    with suppress(*MALFORMED):
        return dict(completion.get("usage") or completion["x_groq"]["usage"])
    return {}


def _tokens_in(usage: Mapping[str, Any]) -> plugin.Tokens | None:
    """The reply's tokens. None if the server does not count, and so leaves out a side or reads 0."""
    with suppress(*MALFORMED):
        tokens = plugin.Tokens(*map(float, tokens_in(usage)))
        outputs = map(usage.get, ("completion_tokens", "output_tokens", "total_tokens"))
        has_output = any(count is not None for count in outputs)
        if tokens.read and has_output and all(0 <= count < math.inf for count in tokens):
            return tokens
    return None


def _cost_in(usage: Mapping[str, Any]) -> float | None:
    """The bill that the server states, as OpenRouter does. With the user's own key, it is only its fee."""
    if "cost" not in usage:
        return None
    amounts = [usage["cost"]]
    with suppress(*MALFORMED):
        if usage.get("is_byok"):
            amounts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
        if all(isinstance(amount, int | float) and 0 <= amount < math.inf for amount in amounts):
            return float(sum(filter(None, amounts)))
    return None


def _billing_in(completion: Mapping[str, Any], usage: Mapping[str, Any]) -> dict[str, Any]:
    """What else the price of the tokens depends on, for `OpenAI.token_prices`."""
    billing: dict[str, Any] = {}
    tier = completion.get("service_tier") or usage.get("service_tier")
    if isinstance(tier, str) and dialects.ONE_PRICE_FOR_ALL_TIERS not in completion:
        billing["tier"] = dialects.TIER_NAMES.get(tier, tier)
    with suppress(*MALFORMED):
        writes, long_writes = cache_writes_in(usage)
        if 0 <= long_writes <= writes < math.inf and writes:
            billing |= {"cache_writes": writes, "long_cache_writes": long_writes}
    return billing


class Stream:
    """Passes a streamed completion on, chunk by chunk, and puts it together.

    Chunks are held back until one says something, so that another member can still take over.
    """

    def __init__(self, forward: plugin.Forward) -> None:
        self.has_spoken = False
        self._forward = forward
        self._held: list[Mapping[str, Any]] = []
        self._size = 0
        self._completion: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._pieces: dict[str, Any] = {}
        self._calls: list[dict[str, Any]] = []
        # A call's place among those, by the server's index and by its id.
        self._places: dict[Any, int] = {}
        self._tokens: list[Any] = []

    def add(self, chunk: dict[str, Any]) -> None:
        """Take a chunk, which is put into OpenAI's shape in place."""
        for name, value in chunk.items():
            if value:
                self._completion[name] = value
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        chunk["choices"] = [choice]
        choice["delta"] = delta = _in_shape(choice.get("delta") or {})
        self._size += len(str(delta))
        if logprobs := choice.get("logprobs"):
            self._size += len(str(logprobs))
            self._tokens += logprobs.get("content") or ()
        if self._size > MOST_BYTES:
            raise too_large()
        # Clients join whatever text is repeated, and so need the role just once.
        delta.pop("role", None)
        calls = list(map(self._numbered, delta.pop("tool_calls") or ())) if "tool_calls" in delta else []
        _gather(self._pieces, delta)
        if choice.get("finish_reason"):
            calls += self._empty_arguments()
            has_text = bool(self._calls or "".join(self._pieces.get("content", ())))
            choice["finish_reason"] = _ending_of(choice, has_text=has_text, has_calls=bool(self._calls))
            self._choice = {name: value for name, value in choice.items() if name != "delta"}
        if calls:
            delta["tool_calls"] = calls
        if self.has_spoken:
            self._forward(chunk)
            return
        self._held.append(chunk)
        if _says_something(delta):
            self.has_spoken = True
            self._held[0]["choices"][0]["delta"]["role"] = "assistant"
            for held in self._held:
                self._forward(held)

    @property
    def has_ending(self) -> bool:
        return "finish_reason" in self._choice

    def completion(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": None, **_joined(self._pieces)}
        if self._calls:
            message["tool_calls"] = list(map(_joined, self._calls))
        logprobs = {"content": self._tokens} if self._tokens else None
        return self._completion | {"choices": [self._choice | {"message": message, "logprobs": logprobs}]}

    def _numbered(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A piece of a call with the index by which clients join it. Servers give none, or 0 for all."""
        piece = _with_text_for_arguments(given)
        index, own_id = piece.get("index"), None if piece.get("id") in dialects.NO_ID else str(piece["id"])
        name = (piece.get("function") or piece.get("custom") or {}).get("name")
        place = self._places.get(own_id if index is None else index, self._places.get(index))
        so_far = {} if place is None else self._calls[place].get("function", {})
        is_repeated = so_far.get("name") == [name]
        if own_id or not name:
            is_another = own_id not in self._places
        else:
            is_another = _is_json(so_far.get("arguments")) or (index is None and not is_repeated)
        if place is None or (name and is_another):
            place = len(self._calls)
            piece = _begun(piece | {"id": None} if own_id in self._places else piece)
            self._calls.append({})
        else:
            # Clients would join an id or a name that is repeated.
            piece = {field: part for field, part in piece.items() if field not in ("id", "type")}
            if is_repeated:
                piece["function"] = {"arguments": piece["function"]["arguments"]}
        self._places |= dict.fromkeys([None, index, own_id], place)
        _gather(self._calls[place], piece)
        return piece | {"index": place}

    def _empty_arguments(self) -> Iterator[dict[str, Any]]:
        """The last pieces of the calls that got no arguments. Agents parse them all the same."""
        for place, call in enumerate(self._calls):
            if call.get("function") and not any(call["function"]["arguments"]):
                call["function"]["arguments"].append("{}")
                yield {"index": place, "function": {"arguments": "{}"}}


def _is_json(pieces: list[str] | None) -> bool:
    with suppress(*MALFORMED):
        return pieces is not None and "}" in pieces[-1] and json.loads("".join(pieces)) is not None
    return False


def _says_something(delta: Mapping[str, Any]) -> bool:
    """Whether a chunk has content. Thinking counts, since a reader should see it; a refusal does not."""
    parts = (value for name, value in delta.items() if name != "refusal")
    return any(value.strip() if isinstance(value, str) else value for value in parts)


class _Text(list[str]):
    """Text that comes in pieces."""


def _gather(pieces: dict[str, Any], delta: Mapping[str, Any]) -> None:
    for name, value in delta.items():
        if isinstance(value, str):
            pieces.setdefault(name, _Text()).append(value)
        elif isinstance(value, dict):
            _gather(pieces.setdefault(name, {}), value)
        elif isinstance(value, list):
            pieces.setdefault(name, []).extend(value)


def _joined(part: Any) -> Any:
    if isinstance(part, dict):
        return {name: _joined(inner) for name, inner in part.items()}
    return "".join(part) if isinstance(part, _Text) else part
