"""The formats `json` and `tool-calls`. A key is the value as JSON with sorted keys and plain numbers."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from votesack import plugin
from votesack_plugins.chat import without_thinking

MOST_CHARACTERS = 1_000_000
"""Of a reply. The parser sets the limit on depth, which is 200."""
# Each try that fails may take time in the reply's length.
_MOST_FAILURES = 20

_FENCED = re.compile(r"\s*```\w*\s(.*)```\s*", re.S)
_BLOCK = re.compile(r"```\w*\n\s*([{\[].*(?:\n(?!```).*)*)")
# An object in looser syntax counts too, as a broken one. A list of numbers must end its line.
_START = re.compile(
    r"""\{\s*(?:["'}]|\w+\s*:)|\[\s*[\[{"]|(?<![\w\]])\[[-+\d\s,.eE]{0,9999}\]\.?[ \t]*$""", re.M
)
_BREAK = re.compile(r"\n[ \t]*\n|```|</\w+>|\n(?=\[\{\")")
_DECODER = json.JSONDecoder()
# A line's end cannot stand in a string, so it tells the numbers from text that looks like them.
_ENCODER = json.JSONEncoder(sort_keys=True, separators=("\n", ":"), allow_nan=False, check_circular=False)
_ENDS_A_VALUE = r"(?=[\]}]*(?:\n|\Z))"
_WHOLE = re.compile(rf"\.0{_ENDS_A_VALUE}")
_ODD_WHOLE = re.compile(rf"(?:-0\.0|[\d.]+e\+\d+){_ENDS_A_VALUE}")

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_HOLDERS = ("tool_calls", "function_call", "functionCall", "function")
# With any other field, an object with a `name` is a record, and no call.
_CALL_FIELDS = {*_ARGUMENTS, "name", "id", "call_id", "type", "index", "status", "caller"}
_BEGUN_CALL = re.compile(
    rf"<tool_call>|<function=|\[TOOL_CALLS]|[\"'](?:{'|'.join([*_ARGUMENTS, *_HOLDERS])})[\"']\s*:"
)
_PYTHON_CALLS = re.compile(r"\A\s*\[\s*[\w.]+\(|\A\s*[\w.]+\((?=\w+=|\))|\[[\w.]+\(\w+=")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)

_Values = list[tuple[str, Any]]


class Json(plugin.AnswerFormat):
    """Key order, spacing, fences, prose around it and the spelling of numbers do not count."""

    kind: Literal["json"] = "json"
    fields: Annotated[list[str], Field(min_length=1)] | None = None
    """Those that count, such as "total" or "items.price". By default, all do."""

    def key(self, reply: str) -> str | None:
        with suppress(*_UNREADABLE):
            _, value = _last_value_in(reply)
            if self.fields and not (value := _only(self.fields, value)):
                return None
            return _canonical(value)
        return None

    def answer_in(self, reply: str) -> str | None:
        with suppress(*_UNREADABLE):
            return _last_value_in(reply)[0] if self.key(reply) else None
        return None

    def recognises(self, reply: str) -> bool:
        answer = self.answer_in(reply) or " "
        return answer[0] in "{[" and ("```json" in reply or 2 * len(answer) > len(without_thinking(reply)))


class ToolCalls(plugin.AnswerFormat):
    """The order and ids of the calls, and any prose, do not count. So all replies without a call agree."""

    kind: Literal["tool-calls"] = "tool-calls"

    def key(self, reply: str) -> str | None:
        with suppress(*_UNREADABLE):
            values = _values_in(reply)
            calls = _calls_in(reply, values) or _other_json_in(reply, values)
            # Among other kinds of task, the prose is the answer.
            return f"[{','.join(sorted(map(_canonical, calls)))}]" if calls or self.strict else None
        return None

    def recognises(self, reply: str) -> bool:
        with suppress(*_UNREADABLE):
            return bool(_calls_in(reply, _values_in(reply)))
        return False


def _values_in(reply: str) -> _Values:
    """The reply's outermost JSON values, each after its text. Those before a broken one are left out."""
    if len(reply) > MOST_CHARACTERS:
        raise ValueError
    fenced = _FENCED.fullmatch(reply)
    with suppress(ValueError):
        return [(text := (fenced[1] if fenced else reply).strip(), from_json(text, allow_inf_nan=False))]
    text, place, failures = without_thinking(reply), 0, 0
    values: _Values = []
    while found := _START.search(text, place):
        start = found.start()
        try:
            _, place = _DECODER.raw_decode(text, start)
            values.append((text[start:place], from_json(text[start:place], allow_inf_nan=False)))
        except ValueError:
            # What is whole inside a broken value is no answer, so the search goes on after a clear break.
            values, failures = [], failures + 1
            if failures > _MOST_FAILURES or not (after := _BREAK.search(text, start)):
                break
            place = after.end()
    return values


def _last_value_in(reply: str) -> tuple[str, Any]:
    """One in a code fence counts before any in the prose."""
    has_blocks = len(reply) <= MOST_CHARACTERS and reply.find("```", 1, -3) > 0
    *_, value = _values_in([reply, *(_BLOCK.findall(without_thinking(reply)) if has_blocks else ())][-1])
    return value


def _canonical(value: Any) -> str:
    text = _ENCODER.encode(value)
    if "e+" in text or "-0.0" in text:
        text = _ODD_WHOLE.sub(lambda found: str(int(Decimal(found[0]))), text)
    return _WHOLE.sub("", text).replace("\n", ",")


def _only(paths: Sequence[str], value: Any) -> Any:
    """The value with only these fields. A path goes through each item of a list."""
    if isinstance(value, list):
        return [_only(paths, item) for item in value]
    kept = {}
    for name, part in value.items() if isinstance(value, dict) else ():
        if name in paths:
            kept[name] = part
        elif inner := [path[len(name) + 1 :] for path in paths if path.startswith(f"{name}.")]:
            kept[name] = _only(inner, part)
    return kept


def _calls_in(reply: str, values: _Values) -> list[dict[str, Any]]:
    """Each call's `name` and `arguments`. Raises if a call is begun, but cannot be read."""
    text = fenced[1] if (fenced := _FENCED.fullmatch(text := without_thinking(reply))) else text
    calls = [call for _, value in values for call in _calls_among(value)]
    if (begun := _PYTHON_CALLS.search(text)) and not (calls and begun.start()):
        return list(_python_calls(text[begun.start() :].strip()))
    is_begun = len(_BEGUN_CALL.findall(text)) > sum(len(_BEGUN_CALL.findall(spelt)) for spelt, _ in values)
    if len(calls) < text.count("<tool_call>") or (is_begun and not calls):
        raise ValueError
    return calls


def _other_json_in(reply: str, values: _Values) -> list[Any]:
    """A reply that is all JSON, and no message, may be calls in a shape that is not known here."""
    for spelt, value in values:
        if len(spelt) + len("```json\n\n```") >= len(reply.strip()) and isinstance(value, dict | list):
            return value if isinstance(value, list) else [] if "content" in value else [value]
    return []


def _calls_among(value: Any) -> Iterator[dict[str, Any]]:
    """From a list, a message or a call, in the shapes of the usual providers and chat templates."""
    if isinstance(value, list):
        yield from (call for item in value for call in _calls_among(item))
    elif isinstance(value, dict):
        given = next((name for name in _ARGUMENTS if name in value), None)
        if isinstance(value.get("name"), str) and given and value.keys() <= _CALL_FIELDS:
            arguments = value[given]
            # A custom tool's `input` is free text.
            if isinstance(arguments, str) and given != "input":
                arguments = from_json(arguments.strip() or "{}", allow_inf_nan=False)
            yield {"name": value["name"], "arguments": {} if arguments is None else arguments}
        elif len(value) == 1 and isinstance(text := next(iter(value.values())), str) and text[:1] == "{":
            # As BFCL logs a call: its name, and its arguments as text.
            yield from _calls_among({"name": next(iter(value)), "arguments": text})
        else:
            yield from _calls_among([value.get(name) for name in (*_HOLDERS, "custom", "content")])


def _python_calls(text: str) -> Iterator[dict[str, Any]]:
    """From `[add(a=1), f()]`, as Llama writes calls. The text is only parsed, and never run."""
    with warnings.catch_warnings(action="ignore"):
        tree = _JsonWords().visit(ast.parse(text, mode="eval").body)
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call):
            raise ValueError
        named = [*enumerate(call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        arguments = {str(name): ast.literal_eval(node) for name, node in named}
        yield {"name": ast.unparse(call.func), "arguments": arguments}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
