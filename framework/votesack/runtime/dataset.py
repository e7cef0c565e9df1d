"""The rows to ask about. All are read and checked before the first call is paid for."""

import json
import zlib
from array import array
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import IO, Any

import numpy as np

from votesack.data import limits
from votesack.data.sheet import Header
from votesack.data.text import words
from votesack.data.types import Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.outputs import unguarded
from votesack.io.tables import open_table
from votesack.io.tables.table import Expected, TableSource
from votesack.runtime.rows import (
    ID,
    PROMPT,
    TRUTH,
    Chat,
    Row,
    Truths,
    as_text,
    is_content,
    plain,
    text_in,
    usual_title,
)

# MERGED Conversations as data: fine-tuning lines, batch input, ShareGPT and logged requests.
#
# Each becomes a row with `messages` in OpenAI's form, their `prompt`, and any `tools` or `response_format`. The
# last assistant turn is the reference answer. It is kept only as the `truth`, which no member sees.

MESSAGES = "messages"
OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format")
"""The columns that are sent as fields of the request."""

_TURNS = (MESSAGES, "conversations", "conversation")
_REQUESTS = ("body", "request", "params", "input")
_REFERENCES = ("response", "completion", "chosen", "preferred_output")
_ENVELOPE = ("method", "url", "custom_id", "system", "rejected", "non_preferred_output")
TITLES = (*_TURNS, *_REQUESTS)
"""Of the columns that may hold a conversation."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "tool_response", "function_response"], "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
# Data sets add others, such as a user's country, which no provider should get.
_FIELDS = ("name", "tool_calls", "tool_call_id", "function_call")


def unpacked(row: Row) -> Row:
    """With its conversation in the one form, if it holds any. Raises TypeError."""
    fields, turns, holder = _conversation_in(row)
    if turns is None:
        return row
    own_prompt = "" if holder == PROMPT else as_text(row.get(PROMPT)).strip()
    if own_prompt and not any(own_prompt == _said_in(turn) for turn in turns):
        # The turns are a mere column, such as a transcript that the prompt asks about.
        return row
    messages = _messages_of(turns)
    if not any(message["role"] == "user" for message in messages):
        raise TypeError("the conversation has no turn of the user's")
    end = 1 + max(place for place, own in enumerate(messages) if own["role"] in ("user", "tool", "function"))
    references = [message for message in messages[end:] if message["role"] == "assistant"]
    messages = messages[: messages.index(references[0], end)] if references else messages
    if is_content(system := fields.get("system")) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_in({"content": system})})
    consumed = set(map(words, (*_TURNS, *_REFERENCES, *_ENVELOPE, *OPTIONS, holder)))
    found = Row({title: value for title, value in row.items() if words(title) not in consumed})
    if "custom_id" in row and ID not in row:
        found = Row({ID: row["custom_id"], **found})
    truth = "\n".join(map(_answer_in, references)) or _reference_beside(row)
    if truth and not as_text(found.get(TRUTH)).strip():
        found[TRUTH] = truth
    return Row({**found, PROMPT: Chat(messages, {}).prompt, MESSAGES: messages, **_options_in(fields)})


def chat_in(row: Row) -> Chat | None:
    """Of an `unpacked` row. None if it is a bare prompt."""
    if isinstance(messages := row.get(MESSAGES), list) and _has_turns(messages):
        with suppress(KeyError, ValueError, TypeError):
            if (chat := Chat(messages, _options_in(row))).prompt.replace("\r\n", "\n") == row.get(PROMPT):
                return chat
    if PROMPT in row and (options := _options_in(row)):
        return Chat([{"role": "user", "content": row[PROMPT]}], options)
    return None


def _conversation_in(row: Row) -> tuple[Row, list[dict[str, Any]] | None, str]:
    """The request's fields, its turns, and the column that holds them."""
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
    """In CSV, and in some data sets, a list or an object is JSON text."""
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
    """A column that only has such a title, as a list of a workshop's tools does, is left alone."""
    options = {name: _parsed(fields.get(name)) for name in OPTIONS if fields.get(name) not in (None, "")}
    for name in ("tools", "functions"):
        listed = options.pop(name, None)
        if isinstance(listed, list) and listed and all(_is_a_tool(own) for own in listed):
            options[name] = listed
    if "tools" in options:
        options["tools"] = [own if "type" in own else _as_a_tool(own) for own in options["tools"]]
    if isinstance(options.get("parallel_tool_calls"), str):
        options["parallel_tool_calls"] = options["parallel_tool_calls"].lower() == "true"
    has_format = isinstance(form := options.get("response_format"), dict) and "type" in form
    has_tools = "tools" in options or "functions" in options
    return {
        name: own for name, own in options.items() if (has_format if name == "response_format" else has_tools)
    }


def _as_a_tool(function: dict[str, Any]) -> dict[str, Any]:
    """Anthropic calls its parameters `input_schema`."""
    fields = {"parameters" if name == "input_schema" else name: own for name, own in function.items()}
    return {"type": "function", "function": fields}


def _is_a_tool(value: Any) -> bool:
    return isinstance(value, dict) and bool(
        value.keys() & {"function", "custom", "parameters", "input_schema", "description"}
    )


def _answer_in(message: dict[str, Any]) -> str:
    """As a member's reply is recorded: its text, and its calls without their ids."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls += [message["function_call"]] if message.get("function_call") else []
    return "\n".join(filter(None, [text_in(message).strip(), as_text(calls) if calls else ""]))


def _reference_beside(row: Row) -> str:
    """From a logged response, or a column that completes the conversation."""
    reference = next(filter(None, (_parsed(row.get(title)) for title in _REFERENCES)), None)
    if isinstance(reference, dict) and isinstance(reference.get("body"), dict):
        reference = reference["body"]
    if isinstance(reference, dict) and ("choices" in reference or "error" in reference):
        reference = [choice.get("message") for choice in reference.get("choices") or ()][:1] or None
    if _has_turns(_as_list(reference)):
        return _answer_in(_messages_of(_as_list(reference))[-1])
    return as_text(reference)


# MERGED Numbered records that wait on disk, so that memory does not grow with their length.

_ABSENT = -1


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q")
        self._end = 0
        self.count = 0

    def put(self, number: int, record: dict[str, Any]) -> None:
        self._offsets.extend([_ABSENT] * (number + 1 - len(self._offsets)))
        self._offsets[number] = self._file.seek(self._end)
        self._end += self._file.write(json.dumps(record).encode() + b"\n")
        self.count += 1

    def get(self, number: int) -> dict[str, Any]:
        self._file.seek(self._offsets[number])
        record: dict[str, Any] = json.loads(self._file.readline())
        return record

    def numbers(self) -> Iterator[int]:
        return (number for number, offset in enumerate(self._offsets) if offset != _ABSENT)


class _EveryColumn(Container[str]):
    def __contains__(self, title: object) -> bool:
        return True


class Dataset:
    """
    Attributes:
        titles: As the table spells them, except for `prompt`, `truth` and `id`. Conversations are unpacked.
    """

    def __init__(
        self, source: TableSource, spool: Spool, needed: Sequence[str], labels: Sequence[str] | None
    ) -> None:
        """`needed` are the columns that it must have. Each truth must be one of the `labels`, or blank."""
        self._spool = spool
        self._truths = Truths(labels)
        self._hashes = array("L")
        self._quotes_messages = MESSAGES in map(words, needed)
        known = {*map(words, needed), PROMPT, TRUTH, ID, *TITLES}
        with open_table(source, Expected("data", known, limits.VOTE_CELLS, whole=_EveryColumn())) as table:
            header = table.header
            self.source = header.source
            places = {usual_title(title): header.place(title) for title in header.titles if title}
            if len(set(map(words, places))) < sum(map(bool, header.titles)):
                raise VotesackError(f"{self.source}: two columns differ only in their spelling; rename one")
            titles: dict[str, None] = {}
            for block in table.blocks():
                columns = [block.values(place) for place in places.values()]
                for row_number, *values in zip(block.row_numbers, *columns, strict=True):
                    row = self._row_of(row_number, dict(zip(places, values, strict=True)))
                    titles |= dict.fromkeys(row)
                    if not len(self):
                        self._require(needed, Header(self.source, list(row)))
                    self._add(row_number, row, needed)
        if not len(self):
            raise VotesackError(f"{self.source}: there are no rows below the header")
        self.titles = list(titles)

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, number: int) -> Row:
        return Row(self._spool.get(number))

    def shuffled(self) -> Ints:
        """The rows' numbers. Data is often sorted, and a run that stops early should leave a fair sample.

        The order goes by the rows' content, so that it stays as more rows are added.
        """
        return np.argsort(self._hashes, kind="stable")

    def _row_of(self, row_number: int, cells: Mapping[str, Any]) -> Row:
        row, title = Row(), None
        try:
            for title, value in cells.items():
                row[title] = unguarded(plain(value))
            title = None
            if self._quotes_messages and (truth := as_text(row.get(TRUTH)).strip()):
                _refuse_two_truths(truth, unpacked(row.without(TRUTH)).get(TRUTH))
            row = unpacked(row)
            if (title := PROMPT) in row:
                row[PROMPT] = checked_prompt(row)
            if (title := TRUTH) in row:
                row[TRUTH] = self._truths.spelt(row[TRUTH])
        except (TypeError, RecursionError) as error:
            column = f", column {quoted(title)}" if title else ""
            raise VotesackError(f"{self.source}, row {row_number}{column}: {error}") from None
        return row

    def _require(self, needed: Sequence[str], header: Header) -> None:
        try:
            header.places(needed)
        except VotesackError as error:
            raise VotesackError(f"{error}. The config's templates need {listed(needed)}") from None

    def _add(self, row_number: int, row: Row, needed: Sequence[str]) -> None:
        if missing := [title for title in needed if title not in row]:
            raise VotesackError(f"{self.source}, row {row_number}: it has no {listed(missing)}, and no turns")
        self._spool.put(len(self), row)
        content = row.get(PROMPT) or as_text([value for title, value in row.items() if title != TRUTH])
        self._hashes.append(zlib.crc32(content.encode(errors="replace")))


def _refuse_two_truths(truth: str, last_turn: str | None) -> None:
    if last_turn not in (None, truth):
        raise TypeError(
            "its `truth` is not its last turn, which {messages} leaves out as the reference answer. To ask "
            "about a whole chat, give its column another title, such as `transcript`"
        )


def checked_prompt(row: Row) -> str:
    """Raises TypeError."""
    if isinstance(value := row[PROMPT], list | dict):
        raise TypeError(f"it should be text, not {quoted(value)}")
    # A turn may be nothing but an image.
    if not (prompt := as_text(value)).strip() and not ((chat := chat_in(row)) and chat.has_attachments):
        raise TypeError("it is empty")
    # As reading a text file does.
    return prompt.replace("\r\n", "\n")
