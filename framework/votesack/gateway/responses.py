"""OpenAI's Responses API without stored state, translated to and from chat completions, which members speak.

What a member needs back in a tool loop, such as its signed thinking, travels in a `reasoning` item's
`encrypted_content`. It is only encoded: a chat client sees the same in the reply's message.
"""

import base64
import dataclasses
import itertools
import json
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, TypeAlias

from votesack.errors import quoted
from votesack.gateway.protocol import ApiError, invalid
from votesack.gateway.responder import Responder, as_json, choice_in, chunks_of
from votesack.runtime.conversation import MARK
from votesack.runtime.live import LiveEnsemble
from votesack.runtime.rows import text_in

Json: TypeAlias = dict[str, Any]

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_NO_STATE = "the gateway stores nothing; send the whole conversation in `input`, with `store` false"
# The first five are translated. The others are about storage, or about tools that run at OpenAI.
_NOT_PASSED_ON = (
    *("input", "instructions", "max_output_tokens", "reasoning", "text"),
    *("include", "max_tool_calls", "store", "stream_options", "truncation", "top_logprobs"),
    *_STATEFUL,
)
_ECHOED: Json = {
    **dict.fromkeys(["instructions", "max_output_tokens", "reasoning", "temperature", "top_p"]),
    "metadata": {},
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
    "text": {"format": {"type": "text"}},
}
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError)
_STATE_PREFIX = "votesack:"
_USUAL_FIELDS = ("role", "content", "refusal", "name", "tool_calls")
_USUAL_FIELDS_OF_A_CALL = ("id", "type", "index", "function", "custom")
_CACHE_COUNTS = ("cached_tokens", "cache_write_tokens")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# By the kind of a tool: the type of a call's item, its field, and the name of that field's events.
_CALLS = {
    "function": ("function_call", "arguments", "function_call_arguments"),
    "custom": ("custom_tool_call", "input", "custom_tool_call_input"),
}
_KIND_OF_CALL = {item: kind for kind, (item, _, _) in _CALLS.items()}


class ResponsesResponder(Responder):
    """POST /v1/responses."""

    their_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, live: LiveEnsemble, document: Json) -> None:
        super().__init__(live, document)
        self._output = _Output(document, streams=self.streams)

    def as_chat(self, document: Json) -> Json:
        return chat_request(document)

    def body_of(self, completion: Mapping[str, Any]) -> bytes:
        for chunk in chunks_of(completion):
            self.events_of(chunk)
        self.closing_events()
        return as_json(self._output.response)

    def events_of(self, chunk: Mapping[str, Any]) -> bytes:
        self._output.add(chunk)
        return self._output.take_events()

    def closing_events(self) -> bytes:
        message = choice_in(self.exchange.calls[speaker])["message"] if (speaker := self.speaker) else {}
        self._output.finish(_state_of(message), self.usage())
        return self._output.take_events()

    def error_events(self, error: ApiError) -> bytes:
        self._output.fail(error)
        return self._output.take_events()


class RouteResponder(Responder):
    """POST /v1/route: which member would be asked first, for a request of either API. It calls nobody."""

    decides = False

    def as_chat(self, document: Json) -> Json:
        return chat_request(document) if "input" in document and "messages" not in document else document

    def whole(self) -> tuple[bytes, dict[str, str]]:
        session = self.exchange.session
        first = next(iter(session.wanted), None)
        route = {
            "object": "route",
            "member": first,
            "model": first and self.exchange.rung.members[first].client.model,
            "members": session.wanted,
            "final": first is not None and session.is_sure_to_serve(first),
        }
        return as_json(route), self.headers(first, 0)


def chat_request(document: Mapping[str, Any]) -> Json:
    """The request for a chat completion that asks the same."""
    given = {name: value for name, value in document.items() if value is not None}
    if stateful := next(filter(given.get, _STATEFUL), None):
        raise invalid(stateful, _NO_STATE, "unsupported_parameter")
    if "input" not in given:
        raise invalid("input", "it is missing", "missing_required_parameter")
    chat = {name: value for name, value in given.items() if name not in _NOT_PASSED_ON}
    chat["messages"] = _messages_of(given["input"])
    for name, value in given.items():
        try:
            chat |= _translated(name, value, chat["messages"])
        except _MALFORMED:
            raise invalid(name, "it does not have the form that OpenAI's API gives it") from None
    # Chat servers refuse these without tools, and an empty list of them.
    unneeded = () if chat.get("tools") else ("tools", "tool_choice", "parallel_tool_calls")
    return {name: value for name, value in chat.items() if value is not None and name not in unneeded}


def _translated(name: str, value: Any, messages: list[Json]) -> Json:
    """The fields of a chat request that stand for this one."""
    match name:
        case "instructions" if value.strip():
            return {"messages": [{"role": "system", "content": value}, *messages]}
        case "max_output_tokens":
            # A server that does not know this name says so, whereas Ollama ignores the other.
            return {"max_tokens": value}
        case "reasoning":
            return {"reasoning_effort": value.get("effort")}
        case "text":
            form = value.get("format") or {"type": "text"}
            form = _nested(form) if form["type"] == "json_schema" else form
            form = None if form["type"] == "text" else form
            return {"response_format": form, "verbosity": value.get("verbosity")}
        case "tools":
            return {"tools": [_tool(tool, f"tools.{place}") for place, tool in enumerate(value)]}
        case "tool_choice" if not isinstance(value, str):
            if value["type"] != "allowed_tools":
                return {"tool_choice": _tool(value, name)}
            tools = [_tool(tool, name) for tool in value["tools"]]
            return {"tool_choice": _nested({**value, "tools": tools})}
        case "include" if "message.output_text.logprobs" in value:
            return {"logprobs": True}
        case "top_logprobs" if value:
            return {"logprobs": True, "top_logprobs": value}
    return {}


def _nested(flat: Json) -> Json:
    """A chat request has the fields of a tool or a format under its type's name."""
    fields = {name: value for name, value in flat.items() if name != "type" and value is not None}
    return {"type": flat["type"], flat["type"]: fields}


def _tool(tool: Json, param: str) -> Json:
    if tool["type"] not in _CALLS:
        problem = f"members run no tools of their own, such as {quoted(tool['type'])}; give functions"
        raise invalid(param, problem, "unsupported_value")
    if (tool.get("format") or {}).get("type") == "grammar":
        tool = {**tool, "format": _nested(tool["format"])}
    return _nested({**tool, "name": tool["name"]})


def _messages_of(items: Any) -> list[Json]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise invalid("input", "it should be text, or a list of items")
    history = _History()
    for place, item in enumerate(items):
        try:
            history.add(item, f"input.{place}")
        except _MALFORMED:
            raise invalid(f"input.{place}", "it is no message, call of a tool, or tool's output") from None
    return history.messages()


class _History:
    """Makes messages of input items. A reply's items, such as its text and its calls, are one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        # By the place of a reply.
        self._texts: dict[int, list[str]] = {}
        self._states: dict[int, str] = {}
        # A tool's message holds only text, so its images follow the results as the user's.
        self._attachments: list[Json] = []

    def add(self, item: Json, param: str) -> None:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind in ("function_call_output", "custom_tool_call_output"):
            parts = _parts_of(item["output"], param)
            text = text_in({"content": parts})
            self._messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text})
            self._attachments += [part for part in parts if part["type"] != "text"]
            return
        self._add_attachments()
        if kind == "message" and item["role"] != "assistant":
            parts = _parts_of(item["content"], param)
            is_plain = all(part["type"] == "text" for part in parts)
            content = text_in({"content": parts}) if is_plain else parts
            self._messages.append({"role": item["role"], "content": content})
        elif kind in ("message", "reasoning", *_KIND_OF_CALL):
            self._add_to_the_reply(kind, item, param)
        else:
            problem = f"members take no items of the type {quoted(kind)}"
            raise invalid(param, _NO_STATE if kind == "item_reference" else problem, "unsupported_value")

    def messages(self) -> list[Json]:
        self._add_attachments()
        for place, texts in self._texts.items():
            self._messages[place]["content"] = "\n".join(texts)
        for place, state in self._states.items():
            reply = self._messages[place]
            # Another server's state is of no use to a member.
            with suppress(*_MALFORMED, RecursionError):
                own, *of_calls = json.loads(base64.b64decode(state.removeprefix(_STATE_PREFIX)))
                for part, fields in zip([reply, *reply["tool_calls"]], [own, *of_calls], strict=False):
                    part |= _unusual(fields)
        return [turn for turn in self._messages if turn["content"] is not None or "tool_calls" in turn]

    def _add_to_the_reply(self, kind: str, item: Json, param: str) -> None:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": None})
        reply, place = self._messages[-1], len(self._messages) - 1
        if kind == "message":
            parts = _parts_of(item["content"], param)
            self._texts.setdefault(place, []).append(text_in({"content": parts}))
            if mark := MARK.search(item.get("id") or ""):
                reply["name"] = mark[0]
        elif kind in _KIND_OF_CALL:
            field = _CALLS[tool := _KIND_OF_CALL[kind]][1]
            call = _nested({"type": tool, "name": item["name"], field: item[field]})
            reply.setdefault("tool_calls", []).append({"id": item["call_id"], **call})
        elif (state := item.get("encrypted_content") or "").startswith(_STATE_PREFIX):
            self._states[place] = state

    def _add_attachments(self) -> None:
        if self._attachments:
            self._messages.append({"role": "user", "content": self._attachments})
            self._attachments = []


def _parts_of(content: Any, param: str) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [_part(part, param) for part in content]


def _part(part: Json, param: str) -> Json:
    if part["type"] in ("input_text", "output_text", "text", "refusal"):
        return {"type": "text", "text": part["refusal" if part["type"] == "refusal" else "text"]}
    if part["type"] == "input_image" and part.get("image_url"):
        detail = {"detail": part["detail"]} if part.get("detail") else {}
        return {"type": "image_url", "image_url": {"url": part["image_url"], **detail}}
    if part["type"] == "input_file" and part.get("file_data"):
        return _nested({"type": "file", "file_data": part["file_data"], "filename": part.get("filename")})
    if stored := next(filter(part.get, ("file_id", "file_url")), None):
        problem = f"the gateway has no files, so it takes no `{stored}`; send the data"
        raise invalid(param, problem, "unsupported_value")
    raise invalid(param, f"members take no part of the type {quoted(part['type'])}", "unsupported_value")


def _unusual(fields: Mapping[str, Any]) -> Json:
    usual = _USUAL_FIELDS + _USUAL_FIELDS_OF_A_CALL
    return {name: value for name, value in fields.items() if value and name not in usual}


def _state_of(message: Mapping[str, Any]) -> str | None:
    """The fields of a message with tool calls that no item can hold, such as signatures, encoded."""
    calls = message.get("tool_calls") or ()
    state = list(map(_unusual, [message, *calls]))
    return _STATE_PREFIX + base64.b64encode(as_json(state)).decode() if calls and any(state) else None


class _Output:
    """Builds a response from a completion's chunks, and with `streams` the events that tell of each step."""

    def __init__(self, request: Mapping[str, Any], *, streams: bool) -> None:
        self._items: list[Json] = []
        self.response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": None,
            "output": self._items,
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "truncation": "disabled",
            **_ECHOED,
            **{name: request[name] for name in _ECHOED if request.get(name) is not None},
        }
        self._streams = streams
        self._events: list[bytes] = []
        self._numbers = itertools.count()
        self._ending: str | None = None
        self._mark = ""
        # The items that are still growing: by a call's index, or else by the kind of their text.
        self._open: dict[int | str, _Growing] = {}

    def add(self, chunk: Mapping[str, Any]) -> None:
        if self.response["model"] is None:
            self.response["model"] = chunk["model"]
            for step in ("created", "in_progress"):
                self._tell(step, response=self.response)
        (choice,) = chunk["choices"]
        delta = choice.get("delta") or {}
        self._ending = choice.get("finish_reason") or self._ending
        self._mark = self._mark or "".join(MARK.findall(str(delta.get("name"))))
        tokens = (choice.get("logprobs") or {}).get("content") or []
        thinking = delta.get("reasoning_content") or delta.get("reasoning")
        content, refusal = delta.get("content"), delta.get("refusal")
        for kind, text in {"summary_text": thinking, "output_text": content, "refusal": refusal}.items():
            if text and isinstance(text, str):
                self._grow(self._open.get(kind) or self._begin_text(kind), text, tokens)
        for call in delta.get("tool_calls") or ():
            growing = self._open.get(call["index"]) or self._begin_call(call)
            given = call.get("function") or call.get("custom") or {}
            growing.holder["name"] = growing.holder["name"] or given.get("name") or ""
            if text := given.get(growing.field):
                self._grow(growing, text, [])

    def finish(self, state: str | None, usage: Mapping[str, Any]) -> None:
        reason = _INCOMPLETE.get(self._ending or "")
        status = "incomplete" if reason else "completed"
        self._close(list(self._open), status)
        if state:
            place = self._begin("rs", {"type": "reasoning", "summary": [], "encrypted_content": state})
            self._items[-1]["status"] = "completed"
            self._tell("output_item.done", output_index=place["output_index"], item=self._items[-1])
        read, written = (usage.get(f"{side}_tokens_details") or {} for side in ("prompt", "completion"))
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {name: read.get(name, 0) for name in _CACHE_COUNTS},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": written.get("reasoning_tokens", 0)},
            "total_tokens": usage["total_tokens"],
        }
        self.response.update(status=status, incomplete_details=reason and {"reason": reason}, usage=counts)
        self._tell(status, response=self.response)

    def fail(self, error: ApiError) -> None:
        self._close(list(self._open), "incomplete")
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        # OpenAI's SDK raises only on the nested form, and its schema has only the flat one.
        self._tell(None, type="error", code=error.code, message=error.message, param=None, **error.body)
        self._tell("failed", response=self.response)

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _begin(self, prefix: str, item: Json) -> Json:
        """Add the item, and return its place as events give it."""
        mark = self._mark if item["type"] == "message" else ""
        self._items.append({"id": f"{prefix}_{uuid.uuid4().hex}{mark}", "status": "in_progress", **item})
        self._tell("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _begin_text(self, kind: str) -> "_Growing":
        self._close_texts()
        field = "refusal" if kind == "refusal" else "text"
        part: Json = {"type": kind, field: ""}
        if kind == "output_text":
            part.update(annotations=[], logprobs=[])
        if kind == "summary_text":
            place = self._begin("rs", {"type": "reasoning", "summary": []}) | {"summary_index": 0}
            growing = _Growing(part, field, "reasoning_summary_text", place, "reasoning_summary_part")
        else:
            message = {"type": "message", "role": "assistant", "content": []}
            place = self._begin("msg", message) | {"content_index": 0}
            growing = _Growing(part, field, kind, place, "content_part")
        self._items[-1]["summary" if kind == "summary_text" else "content"].append(part)
        self._tell(f"{growing.part_event}.added", **place, part=part)
        self._open[kind] = growing
        return growing

    def _begin_call(self, call: Mapping[str, Any]) -> "_Growing":
        # Other calls stay open, since a server may send their pieces in turns.
        self._close_texts()
        tool = "custom" if call.get("custom") else "function"
        kind, field, event = _CALLS[tool]
        name = (call.get(tool) or {}).get("name") or ""
        place = self._begin("fc", {"type": kind, "call_id": call.get("id"), "name": name, field: ""})
        growing = self._open[call["index"]] = _Growing(self._items[-1], field, event, place, None)
        return growing

    def _grow(self, growing: "_Growing", text: str, tokens: list[Any]) -> None:
        growing.pieces.append(text)
        logprobs = {"logprobs": tokens} if "logprobs" in growing.holder else {}
        if logprobs:
            growing.holder["logprobs"] += tokens
        self._tell(f"{growing.event}.delta", **growing.place, delta=text, **logprobs)

    def _close_texts(self) -> None:
        self._close([key for key in self._open if isinstance(key, str)], "completed")

    def _close(self, keys: list[int | str], status: str) -> None:
        for growing in map(self._open.pop, keys):
            holder, place = growing.holder, growing.place
            holder[growing.field] = "".join(growing.pieces)
            whole = {name: holder[name] for name in (growing.field, "logprobs", "name") if name in holder}
            self._tell(f"{growing.event}.done", **place, **whole)
            if growing.part_event:
                self._tell(f"{growing.part_event}.done", **place, part=holder)
            item = self._items[place["output_index"]]
            item["status"] = status
            self._tell("output_item.done", output_index=place["output_index"], item=item)

    def _tell(self, step: str | None, **fields: Any) -> None:
        if self._streams:
            event = {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}
            self._events.append(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), as_json(event)))


@dataclasses.dataclass
class _Growing:
    """The text of a part or a call, which comes in pieces. Its events have this name and place."""

    holder: Json
    field: str
    event: str
    place: Json
    part_event: str | None
    pieces: list[str] = dataclasses.field(default_factory=list)
