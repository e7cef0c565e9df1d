"""One example as members see it: its row, its conversation, and the template that makes a prompt of it.

Data may hold conversations as fine-tuning lines, batch input, ShareGPT or logged requests. Each is unpacked
to a row with `messages` in OpenAI's form, their `prompt`, and any `tools` or `response_format`. The last
assistant turn is the reference answer. It is kept only as the `truth`, which no member sees.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from string import Formatter
from typing import Any, TypeAlias

from votesack.data.answer import ABSTAIN, Answer, LabelCodes
from votesack.data.text import as_text, loose_form, words
from votesack.errors import VotesackError, listed, quoted
from votesack.plugin.answer_format import Matching, MatchSpec

Message: TypeAlias = Mapping[str, Any]

PROMPT, TRUTH, ID, MESSAGES = "prompt", "truth", "id", "messages"
OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format")
"""The columns that are sent as fields of the request."""
SYSTEM_ROLES = ("system", "developer")

_TURNS = (MESSAGES, "conversations", "conversation")
_REQUESTS = ("body", "request", "params", "input")
_REFERENCES = ("response", "completion", "chosen", "preferred_output")
_ENVELOPE = ("method", "url", "custom_id", "system", "rejected", "non_preferred_output")
_OF_HTTP = {"status_code", "request_id", "headers"}
_OF_AN_ERROR = {"error", "id", "object", "type", "choices", *_OF_HTTP}
CONVERSATION_TITLES = (*_TURNS, *_REQUESTS)
_BEYOND_A_PROMPT = frozenset(map(words, (*CONVERSATION_TITLES, *OPTIONS)))
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "tool_response", "function_response"], "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
# Data sets add others, such as a user's country, which no provider should get.
_FIELDS = ("name", "tool_calls", "tool_call_id", "function_call")
_BRACES = "write a column as {name}, and a brace itself as {{ or }}"


class Row(dict[str, Any]):
    """Finds a column by its title in any letter case, as tables do."""

    def __missing__(self, title: str) -> Any:
        if (found := self.spellings.get(_words(title))) is None:
            raise KeyError(title)
        return self[found]

    def __contains__(self, title: object) -> bool:
        return dict.__contains__(self, title) or _words(title) in self.spellings

    def get(self, title: str, default: Any = None) -> Any:
        found = title if dict.__contains__(self, title) else self.spellings.get(_words(title))
        return default if found is None else self[found]

    def without(self, title: str) -> "Row":
        return Row({other: value for other, value in self.items() if other != title})

    @property
    def spellings(self) -> Mapping[str, str]:
        """Its titles, by the form in which they are compared."""
        return _spellings(*self)


# A file's rows share their titles, and comparing those anew would take longer than a quick member's call.
@lru_cache(maxsize=256)
def _words(title: object) -> str:
    return words(str(title))


@lru_cache(maxsize=64)
def _spellings(*titles: str) -> dict[str, str]:
    return {_words(title): title for title in reversed(titles)}


def usual_title(title: str) -> str:
    """The title as it is, except that `prompt`, `truth` and `id` have one spelling."""
    return folded if (folded := words(title)) in (PROMPT, TRUTH, ID) else title


class Truths:
    """Spells a truth as the declared labels do, for the votes and for the log alike."""

    def __init__(self, labels: Sequence[str] | None, match: MatchSpec = None) -> None:
        self._codes = LabelCodes(labels, serving=True, respelling=loose_form, closed=True) if labels else None
        self._matching = Matching(match)

    def spelt(self, truth: Any) -> Any:
        """The truth as its label is spelt. Raises TypeError, unless it is blank or a possible answer."""
        if (
            self._matching.extracts
            and as_text(truth).strip()
            and not self._matching.label(truth, is_truth=True)
        ):
            raise TypeError(f"{quoted(truth)} is not in the format that `match` names")
        if self._codes is None or not as_text(truth).strip():
            return truth
        if (code := self._codes[as_text(truth)]) == ABSTAIN:
            raise TypeError(f"{quoted(truth)} is none of the `labels`, {listed(self._codes.labels, 6)}")
        return self._codes.labels[code]


class Template:
    """Text with columns in braces. Unlike `str.format`, it can reach nothing but the columns' values."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            parts = list(Formatter().parse(text))
        except ValueError:
            raise ValueError(f"a brace is unmatched; {_BRACES}") from None
        for _, name, form, conversion in parts:
            if name is not None and (form or conversion or not name.strip()):
                raise ValueError(f"the braces around {quoted(name)} hold more than a name; {_BRACES}")
        self._parts = [(literal, name and usual_title(name.strip())) for literal, name, *_ in parts]
        self.columns = list(dict.fromkeys(name for _, name in self._parts if name))
        if not self.columns:
            raise ValueError(f"it names no column, so every row would get the same prompt; {_BRACES}")

    def filled(self, row: Row) -> str:
        try:
            return "".join(literal + (as_text(row[name]) if name else "") for literal, name in self._parts)
        except KeyError as error:
            raise VotesackError(f"the template needs {quoted(error.args[0])}, which was not given") from None


def cells_of(name: str, answer: Answer, cost: float | None) -> dict[str, Any]:
    """The member's columns of a wide table, without those that would be blank."""
    cells: dict[str, Any] = {} if answer.label is None else {name: as_text(answer.label)}
    if answer.confidence is not None:
        cells[f"{name}_confidence"] = answer.confidence
    if answer.probabilities:
        cells |= {f"{name}_p_{label}": chance for label, chance in answer.probabilities.items()}
    if cost is not None:
        cells[f"{name}_cost"] = cost
    return cells


@dataclass(frozen=True)
class Chat:
    """A conversation, from the data or from an application's request."""

    messages: Sequence[Message]
    """At least one is the user's. Its content is text, or a list of parts."""
    options: Mapping[str, Any]
    """The request's other fields, to be passed on."""

    @cached_property
    def prompt(self) -> str:
        """The text of the user's last message."""
        return text_in(self.messages[self._place])

    @property
    def has_attachments(self) -> bool:
        return bool(attachments_in(self.messages[self._place]))

    @cached_property
    def demand(self) -> str | None:
        """The field, if any, that asks for a reply which no bare label can be."""
        form = self.options.get("response_format")
        if isinstance(form, dict) and form.get("type") != "text":
            return "response_format"
        for name in ("tool_choice", "function_call"):
            if (choice := self.options.get(name)) == "required" or isinstance(choice, dict):
                return name
        return None

    @cached_property
    def has_history(self) -> bool:
        return any(message["role"] == "assistant" for message in self.messages)

    def messages_with(self, system: Sequence[Message], prompt: str) -> list[Message]:
        """What a member is sent: with its own system message, and its filled template as the prompt."""
        messages = list(self.messages)
        if prompt != self.prompt:
            asked = messages[self._place]
            messages[self._place] = {**asked, "content": _with_text(asked["content"], prompt)}
        given = [message for message in messages if message["role"] in SYSTEM_ROLES]
        # An application that called this model directly may still send the same one.
        own = [message for message in system if text_in(message) not in map(text_in, given)]
        turns = [message for message in messages if message["role"] not in SYSTEM_ROLES]
        return [_as_one([*own, *given]), *turns] if own or given else turns

    @cached_property
    def _place(self) -> int:
        """Of the user's last message, unless that has no text and only brings the image of a tool."""
        messages = self.messages
        first, *later = (place for place, message in enumerate(messages) if message["role"] == "user")
        asking = (
            place
            for place in later[::-1]
            if messages[place - 1]["role"] != "tool" or text_in(messages[place])
        )
        return next(asking, first)


def _as_one(instructions: Sequence[Message]) -> Message:
    """One system message. Many chat templates refuse or drop a second, a later one, or a `developer`'s."""
    contents = [message["content"] for message in instructions]
    if len(contents) == 1:
        return {**instructions[0], "role": "system"}
    parts = [part for content in contents if isinstance(content, list) for part in content]
    if all(part.keys() == {"type", "text"} for part in parts):
        return {"role": "system", "content": "\n\n".join(map(text_in, instructions))}
    # Parts with more than text, such as a breakpoint for the provider's cache, stay parts.
    listed = ([{"type": "text", "text": own}] if isinstance(own, str) else own for own in contents)
    return {"role": "system", "content": [part for own in listed for part in own]}


def text_in(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if _is_text(part))


def attachments_in(message: Message) -> list[Mapping[str, Any]]:
    content = message.get("content")
    return [part for part in content if not _is_text(part)] if isinstance(content, list) else []


def is_content(content: Any) -> bool:
    if not isinstance(content, list):
        return isinstance(content, str)
    return all(
        isinstance(part, dict) and (not _is_text(part) or isinstance(part.get("text"), str))
        for part in content
    )


def _is_text(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "text"


def _with_text(content: str | Sequence[Mapping[str, Any]], text: str) -> str | list[Mapping[str, Any]]:
    """The content with this text for all its own, at the place of the first. Images and files stay."""
    if isinstance(content, str):
        return text
    parts = [part for part in content if not _is_text(part)]
    first = next((place for place, part in enumerate(content) if _is_text(part)), 0)
    parts.insert(first, {"type": "text", "text": text})
    return parts


def checked_prompt(row: Row) -> str:
    """The row's prompt as text. Raises TypeError if it is empty, or no text."""
    if isinstance(value := row[PROMPT], list | dict):
        raise TypeError(f"it should be text, not {quoted(value)}")
    # A turn may be nothing but an image.
    if not (prompt := as_text(value)).strip() and not ((chat := chat_in(row)) and chat.has_attachments):
        raise TypeError("it is empty")
    # As reading a text file does.
    return prompt.replace("\r\n", "\n")


def unpacked(row: Row, *, with_reference: bool = True) -> Row:
    """The row with its conversation, if it holds one, in OpenAI's form. Raises TypeError.

    Without `with_reference`, a reference answer is dropped, and does not become the truth.
    """
    fields, turns, holder = _conversation_in(row)
    if not with_reference:
        row = Row(
            {title: value for title, value in row.items() if words(title) not in map(words, _REFERENCES)}
        )
    if turns is None:
        return row
    given_prompt = "" if holder == PROMPT else as_text(row.get(PROMPT)).strip()
    if given_prompt and not any(given_prompt == _said_in(turn) for turn in turns):
        # The turns are a mere column, such as a transcript that the prompt asks about.
        return row
    messages = _messages_of(turns)
    if not any(message["role"] == "user" for message in messages):
        raise TypeError("the conversation has no turn of the user's")
    end = 1 + max(
        place for place, turn in enumerate(messages) if turn["role"] in ("user", "tool", "function")
    )
    references = [message for message in messages[end:] if message["role"] == "assistant"]
    messages = messages[: messages.index(references[0], end)] if references else messages
    if is_content(system := fields.get("system")) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_in({"content": system})})
    consumed = set(map(words, (*_TURNS, *_REFERENCES, *_ENVELOPE, *OPTIONS, holder)))
    found = Row({title: value for title, value in row.items() if words(title) not in consumed})
    if "custom_id" in row and ID not in row:
        found = Row({ID: row["custom_id"], **found})
    truth = "\n".join(map(_turn_as_answer, references)) or answer_in(_response_beside(row))
    if truth and with_reference and not as_text(found.get(TRUTH)).strip():
        found[TRUTH] = truth
    return Row({**found, PROMPT: Chat(messages, {}).prompt, MESSAGES: messages, **_options_in(fields)})


def chat_in(row: Row) -> Chat | None:
    """The conversation in an `unpacked` row; None if that is a bare prompt."""
    if _BEYOND_A_PROMPT.isdisjoint(row.spellings):
        return None
    if isinstance(messages := row.get(MESSAGES), list) and _has_turns(messages):
        with suppress(KeyError, ValueError, TypeError):
            if (chat := Chat(messages, _options_in(row))).prompt.replace("\r\n", "\n") == row.get(PROMPT):
                return chat
    if PROMPT in row and (options := _options_in(row)):
        return Chat([{"role": "user", "content": row[PROMPT]}], options)
    return None


def _conversation_in(row: Row) -> tuple[Row, list[dict[str, Any]] | None, str]:
    """The request's fields, its turns, and the column that holds them."""
    if _BEYOND_A_PROMPT.isdisjoint(row.spellings) and not isinstance(row.get(PROMPT), list):
        return row, None, ""
    for title in _TURNS:
        if _has_turns(turns := _parsed(row.get(title))):
            return row, turns, title
    # A prompt that is text stays text, or its author could write a system message.
    if _has_turns(turns := row.get(PROMPT)):
        return row, turns, PROMPT
    for title in _REQUESTS:
        request = _parsed(row.get(title))
        if isinstance(request, dict) and isinstance(request.get("body"), dict):
            request = request["body"]
        if isinstance(request, dict) and _has_turns(turns := request.get(MESSAGES)):
            return Row(request), turns, title
        if _has_turns(request):
            return row, request, title
    return row, None, ""


def _has_turns(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and (turn.get("role") or turn.get("from")) for turn in value)
    )


def _parsed(cell: Any) -> Any:
    """The cell, or the list or object that it holds as JSON text, as in CSV and in some data sets."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _content_of(turn: dict[str, Any]) -> Any:
    return next((turn[name] for name in ("content", "value", "text") if turn.get(name) is not None), None)


def _said_in(turn: dict[str, Any]) -> str:
    return text_in({"content": content}).strip() if is_content(content := _content_of(turn)) else ""


def _messages_of(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    unanswered: list[str] = []
    # Mistral takes only ids of nine letters and digits.
    ids = (f"call{number:05}" for number in count())
    for turn in turns:
        speaker, content = str(turn.get("role") or turn["from"]).strip().lower(), _content_of(turn)
        if speaker not in _ROLES:
            raise TypeError(f"a turn is by {quoted(speaker)}, which is no role such as 'user' or 'assistant'")
        message = {"role": _ROLES[speaker], "content": content}
        message |= {name: turn[name] for name in _FIELDS if turn.get(name)}
        if speaker in _CALLING_ROLES:
            message |= {"content": None, "tool_calls": _parsed(content)}
        elif not is_content(content) and (content is not None or message["role"] != "assistant"):
            raise TypeError(f"a turn's content should be text, or a list of parts, not {quoted(content)}")
        if "tool_calls" in message:
            message["tool_calls"] = [_tool_call(call, next(ids)) for call in _as_list(message["tool_calls"])]
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and "tool_call_id" not in message:
            # Without a call to answer, a server would refuse it.
            message |= {"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}
        messages.append(message)
    return messages


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tool_call(call: Any, spare_id: str) -> dict[str, Any]:
    if isinstance(call, dict) and call.get("custom"):
        return {"id": spare_id, **call}
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "name" in function):
        raise TypeError(f"a call of a tool should have a name and arguments, unlike {quoted(call)}")
    function = {"name": function["name"], "arguments": as_text(function.get("arguments", {}))}
    return {"id": call.get("id") or spare_id, "type": "function", "function": function}


def _options_in(fields: Row) -> dict[str, Any]:
    """The request's `OPTIONS`. A column with just such a title, as for a workshop's tools, is none."""
    options = {name: _parsed(fields.get(name)) for name in OPTIONS if fields.get(name) not in (None, "")}
    for name in ("tools", "functions"):
        tools = options.pop(name, None)
        if isinstance(tools, list) and tools and all(map(_is_a_tool, tools)):
            options[name] = tools
    if "tools" in options:
        options["tools"] = [tool if "type" in tool else _as_a_tool(tool) for tool in options["tools"]]
    if isinstance(options.get("parallel_tool_calls"), str):
        options["parallel_tool_calls"] = options["parallel_tool_calls"].lower() == "true"
    has_format = isinstance(form := options.get("response_format"), dict) and "type" in form
    has_tools = "tools" in options or "functions" in options
    return {
        name: options[name] for name in options if (has_format if name == "response_format" else has_tools)
    }


def _as_a_tool(function: dict[str, Any]) -> dict[str, Any]:
    """A bare function as a tool in OpenAI's form. Anthropic calls its parameters `input_schema`."""
    fields = {"parameters" if name == "input_schema" else name: value for name, value in function.items()}
    return {"type": "function", "function": fields}


def _is_a_tool(value: Any) -> bool:
    return isinstance(value, dict) and bool(
        value.keys() & {"function", "custom", "parameters", "input_schema", "description"}
    )


def _turn_as_answer(message: dict[str, Any]) -> str:
    """A turn as a member's reply would be recorded: its text, and its tool calls without their ids."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls += [message["function_call"]] if message.get("function_call") else []
    return "\n".join(filter(None, [text_in(message).strip(), as_text(calls) if calls else ""]))


def logged_response(row: Row) -> dict[str, Any] | None:
    """The last turn of a row that is not yet unpacked, or the response beside it, as a chat completion."""
    turns = _conversation_in(row)[1]
    if turns and (last := _messages_of(turns)[-1])["role"] == "assistant":
        return {"choices": [{"message": last}]}
    return _response_beside(row)


def answer_in(response: Mapping[str, Any] | None) -> str:
    return _turn_as_answer(response["choices"][0]["message"]) if response else ""


def _response_beside(row: Row) -> dict[str, Any] | None:
    """A logged response, or a column that completes the conversation, as a chat completion.

    JSON is the answer itself, unless it plainly is a turn or an API's reply. A failed call gives None.
    """
    cell = next((row[title] for title in _REFERENCES if as_text(row.get(title)).strip()), None)
    given = _parsed(cell)
    whole = given if isinstance(given, dict) else {}
    if "body" in whole and (whole.keys() & _OF_HTTP or _choice_in(whole["body"])):
        whole = given = whole["body"] if isinstance(whole["body"], dict) else {"error": True}
    if choice := _choice_in(whole):
        given = choice["message"]
    if _has_turns(_as_list(given)):
        message = _messages_of(_as_list(given))[-1] | {"refusal": _as_list(given)[-1].get("refusal")}
        return {**whole, "choices": [{**choice, "message": message}]}
    if cell is None or (whole.get("error") and whole.keys() <= _OF_AN_ERROR):
        return None
    return {"choices": [{"message": {"role": "assistant", "content": as_text(cell)}}]}


def _choice_in(completion: Any) -> dict[str, Any]:
    """The first, with a role for its message. Empty if this is no chat completion."""
    with suppress(LookupError, TypeError):
        choice = completion["choices"][0]
        return {**choice, "message": {"role": "assistant", **choice["message"]}}
    return {}
