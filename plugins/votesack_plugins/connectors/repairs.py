"""Fits a request to a server that has rejected it, and remembers what helped.

A rejection is free and quick, and it is the only sure way to learn what a model takes today. One client's odd
request must not change another's, so each repair has a scope, which says for which requests it is remembered.
"""

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from votesack import plugin
from votesack_plugins.chat import THINKING_PARTS, text_of
from votesack_plugins.connectors import dialects
from votesack_plugins.connectors.endpoint import ServerError

Body: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]

_MOST_TRIES = 12
# Clients choose the fields' names and values, so the oldest repairs give way.
_MOST_REMEMBERED = 256
_LONGEST_NAME = 40

_log = logging.getLogger("votesack")


class Scope(IntEnum):
    """Repairs are made in this order, since a lasting one may have to stand in for what another took out."""

    THIS_REQUEST = 0
    ALL_REQUESTS = 1
    SAME_EFFORT = 2
    """With another effort of reasoning, a model takes other fields."""
    SAME_FIELDS = 3
    """All but the messages, since the complaint may be about any value or combination."""

    def of(self, body: Body) -> int:
        """What the requests in one such scope have in common."""
        if self is Scope.SAME_FIELDS:
            return hash(repr({**body, "messages": None}))
        return hash(repr(body.get("reasoning_effort"))) if self is Scope.SAME_EFFORT else 0


class Repair(NamedTuple):
    """A change to a request. `what` is for the terminal, and quotes no value."""

    what: str
    change: Callable[[Body], Body]
    scope: Scope = Scope.ALL_REQUESTS


class Repairs:
    """One member's repairs. `fixed` are the fields that its config sets, which are never left out."""

    def __init__(self, model: str, fixed: Collection[str]) -> None:
        self._model = model
        self._fixed = {*fixed, *(dialects.OTHER_NAMES.get(name, name) for name in fixed)}
        self._known: dict[tuple[str, int], Repair] = {}
        self._told: set[str] = set()

    async def send(self, body: Body, post: Callable[[Body], Awaitable[plugin.Reply]]) -> plugin.Reply:
        """What `post` gives for the body, once it is repaired. Raises the complaint if nothing helps."""
        shared = {scope: scope.of(body) for scope in {repair.scope for repair in self._known.values()}}
        known = [repair for (_, common), repair in self._known.items() if shared[repair.scope] == common]
        sent = _repaired(body, known)
        if isinstance(outcome := await _reply_or_complaint(post(sent)), plugin.Reply):
            return outcome
        complaint = outcome
        helpful: list[Repair] = []
        tried = [sent]
        repairs = self._repairs_for(sent, complaint)
        while len(tried) < _MOST_TRIES and (repair := next(repairs, None)):
            if (sent := _repaired(body, [*known, *helpful, repair])) in tried:
                continue
            tried.append(sent)
            if isinstance(outcome := await _reply_or_complaint(post(sent)), plugin.Reply):
                self.remember(body, *helpful, repair)
                return outcome
            # The same complaint again shows that this repair was not needed.
            if outcome.words != complaint.words:
                complaint = outcome
                helpful.append(repair)
                repairs = self._repairs_for(sent, complaint)
        raise complaint

    def remember(self, body: Body, *repairs: Repair) -> None:
        for repair in repairs:
            if repair.scope is not Scope.THIS_REQUEST:
                # They are made in order, so the latest has the last word.
                self._known.pop(key := (repair.what, repair.scope.of(body)), None)
                self._known[key] = repair
            if len(self._known) > _MOST_REMEMBERED:
                del self._known[next(iter(self._known))]
            if repair.what not in self._told and len(self._told) < _MOST_REMEMBERED:
                self._told.add(repair.what)
                _log.warning("To suit the model %r, %s.", self._model, repair.what)

    def _repairs_for(self, body: Body, complaint: ServerError) -> Iterator[Repair]:
        """What may help, the likeliest first."""
        words = complaint.words
        if complaint.code != dialects.TOO_LONG:
            yield from (repair for sign, repair in _FOR_CONVERSATIONS.items() if re.search(sign, words, re.I))
        if re.search(dialects.NO_TOOLS_WHILE_REASONING, words) and "reasoning_effort" not in self._fixed:
            yield _setting("reasoning_effort", "none")
        # A complaint about a tool's schema, say, may hold any word.
        param = re.split(r"[.\[]", complaint.param or "")[0]
        for name in [param] if param in body else _named(body, words):
            yield from self._for_a_field(name, body, complaint)
        if complaint.code == dialects.TOO_LONG:
            return
        if re.search(dialects.UNKNOWN_FIELD, words, re.I):
            fields = {name for message in body["messages"] for name in message} - {*dialects.MESSAGE_FIELDS}
            for name in _named(fields, words):
                yield _for_messages(f"messages go without `{name}`", partial(map, partial(_without, [name])))
        if param not in body or param == "messages":
            yield from _FOR_ANY_COMPLAINT

    def _for_a_field(self, name: str, body: Body, complaint: ServerError) -> Iterator[Repair]:
        value, words = body[name], complaint.words
        is_too_long = complaint.code == dialects.TOO_LONG
        is_unknown = re.search(dialects.UNKNOWN_FIELD, words, re.I)
        if (other := dialects.OTHER_NAMES.get(name)) and not is_too_long and (is_unknown or other in words):
            yield renaming(name)
        if name in dialects.LIMITS:
            # The model's own limit, or the room in its context, is then the lower one.
            if (is_too_long or re.search(dialects.LIMIT_TOO_HIGH, words, re.I)) and name not in self._fixed:
                scope = Scope.THIS_REQUEST if is_too_long else Scope.SAME_FIELDS
                yield Repair("a limit over its own is left out", partial(_without, dialects.LIMITS), scope)
        elif not is_too_long and self._may_be_left_out(name, value):
            if "logprobs" in name and not is_unknown and body.get("top_logprobs", 0) > dialects.FEW_LOGPROBS:
                yield _setting("top_logprobs", dialects.FEW_LOGPROBS)
            # What is unknown may be a part of the application's own object.
            has_parts = isinstance(value, dict) and name != "stream_options"
            is_about_the_name = is_unknown and not has_parts and name not in dialects.NEEDED
            change = partial(_without, [name, *dialects.DEPENDENTS.get(name, ())])
            scope = Scope.SAME_EFFORT if is_about_the_name else Scope.SAME_FIELDS
            yield Repair(f"`{name}` is left out", change, scope)

    def _may_be_left_out(self, name: str, value: Any) -> bool:
        if name in dialects.NEEDED:
            return name in dialects.DEFAULTS and value == dialects.DEFAULTS[name]
        if bounds := dialects.RANGES.get(name):
            is_in_range = isinstance(value, int | float) and bounds[0] <= value <= bounds[1]
            return is_in_range and name not in self._fixed
        return self._fixed.isdisjoint([name, *dialects.DEPENDENTS.get(name, ())])


def renaming(name: str) -> Repair:
    other = dialects.OTHER_NAMES[name]

    def renamed(body: Body) -> Body:
        return {other if field == name else field: value for field, value in body.items()}

    return Repair(f"`{name}` is sent as `{other}`", renamed)


async def _reply_or_complaint(posting: Awaitable[plugin.Reply]) -> plugin.Reply | ServerError:
    """A complaint is an error that was the request's fault, and free. Any other is raised."""
    try:
        return await posting
    except ServerError as error:
        if not error.rejected or error.maybe_billed or error.fatal:
            raise
        return error


def _repaired(body: Body, repairs: Iterable[Repair]) -> Body:
    for repair in sorted(repairs, key=lambda repair: repair.scope):
        body = repair.change(body)
    return body


def _named(names: Iterable[str], words: str) -> list[str]:
    """Those of the names that the words hold, in their order there."""
    plain = {name for name in names if len(name) <= _LONGEST_NAME}
    return [word for word in dict.fromkeys(re.findall(r"\w+", words, re.ASCII)) if word in plain]


def _without(names: Collection[str], fields: Body) -> Body:
    return {name: value for name, value in fields.items() if name not in names}


def _setting(name: str, value: Any) -> Repair:
    return Repair(f"`{name}` is set to {value}", lambda body: body | {name: value}, Scope.SAME_FIELDS)


def _for_messages(
    what: str, change: Callable[[list[Message]], Iterable[Message]], scope: Scope = Scope.ALL_REQUESTS
) -> Repair:
    return Repair(what, lambda body: {**body, "messages": list(change(body["messages"]))}, scope)


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    calls = message.get("tool_calls")
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        return message
    return {**message, "tool_calls": list(map(change, calls))}


def _without_empty_fields(messages: list[Message]) -> Iterator[Message]:
    """Clients send a reply back whole, with `refusal: null` and the like."""
    for message in messages:
        yield {name: value for name, value in message.items() if value not in (None, []) or name == "content"}


def _without_thinking(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if message["role"] == "assistant":
            message = {name: message[name] for name in dialects.MESSAGE_FIELDS if name in message}
            message = _with_calls(
                message, lambda call: {n: call[n] for n in dialects.CALL_FIELDS if n in call}
            )
            parts = message["content"] if isinstance(message.get("content"), list) else ()
            if any(isinstance(part, dict) and part.get("type") in THINKING_PARTS for part in parts):
                message["content"] = text_of(parts)
        yield message


def _without_earlier_thinking(messages: list[Message]) -> list[Message]:
    """The thinking since the user's last turn stays, since a model may need its own to go on."""
    last = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [*_without_thinking(messages[:last]), *messages[last:]]


def _with_portable_ids(messages: list[Message]) -> Iterator[Message]:
    def portable(field: str, part: Message) -> Message:
        if field not in part or re.fullmatch(dialects.PORTABLE_ID, given := str(part[field])):
            return part
        return {**part, field: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    return (_with_calls(portable("tool_call_id", message), partial(portable, "id")) for message in messages)


def _with_signatures(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        # Of calls that a model made together, only the first is signed.
        is_signed = "thought_signature" in str(message.get("tool_calls"))
        yield message if is_signed else _with_calls(message, lambda call: call | dialects.STAND_IN_SIGNATURE)


def _with_a_reply_after_tools(messages: list[Message]) -> Iterator[Message]:
    for before, message in zip([{"role": None}, *messages], messages, strict=False):
        if (before["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": "OK."}
        yield message


def _with_the_system_as_user(messages: list[Message]) -> list[Message]:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, content = text_of(messages[0]), messages[1]["content"]
    joined = (
        f"{system}\n\n{content}" if isinstance(content, str) else [{"type": "text", "text": system}, *content]
    )
    return [{**messages[1], "content": joined}, *messages[2:]]


_FOR_CONVERSATIONS = {
    dialects.BAD_CALL_ID: _for_messages("the ids of tool calls are respelt", _with_portable_ids),
    dialects.NO_SIGNATURE: _for_messages("unsigned tool calls get a stand-in signature", _with_signatures),
    dialects.USER_AFTER_TOOL: _for_messages("a reply follows each tool's result", _with_a_reply_after_tools),
    dialects.NO_SYSTEM_ROLE: _for_messages("the system message joins the user's", _with_the_system_as_user),
}
# Nothing tells whose thinking a conversation holds, and the next may hold this member's own.
_FOR_ANY_COMPLAINT = [
    _for_messages("messages go without their empty fields", _without_empty_fields),
    _for_messages(
        "a conversation lost the thinking of its earlier turns", _without_earlier_thinking, Scope.THIS_REQUEST
    ),
    _for_messages("a conversation lost its thinking", _without_thinking, Scope.THIS_REQUEST),
    _for_messages(
        "a conversation lost its thinking, and its calls' ids were respelt",
        lambda messages: _with_portable_ids(list(_without_thinking(messages))),
        Scope.THIS_REQUEST,
    ),
]
