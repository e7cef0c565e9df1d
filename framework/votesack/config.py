"""Configs: frozen models whose errors give their path, and overrides like `objective.classes=10`."""

import ast
import copy
import inspect
import json
import re
import textwrap
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, time
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, InitErrorDetails, PydanticCustomError

from votesack.errors import VotesackError, printable, quoted, suggestion

# As in TOML, a key with a dot in it is quoted: members."gpt-4.1".timeout
_UNQUOTED_DOT = re.compile(r'\.(?![^"]*"\s*(?:\.|$))')


class Spelt:
    """A number that keeps its spelling, since only the option that gets it knows whether it wants text."""

    text: str


class _SpeltInteger(Spelt, int): ...


class _SpeltFloat(Spelt, float): ...


def with_overrides(config: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        path, equals, text = override.partition("=")
        steps = steps_of(path)
        if not equals or not all(steps) or len(steps) > 20:
            raise VotesackError(
                f"--set {quoted(override)}: write it as path=value, like objective.classes=10"
            )
        config = _replaced(config, steps, _setting(text.strip()), "", override)
    return config


def steps_of(path: str) -> list[str]:
    return [step.strip().strip('"') for step in _UNQUOTED_DOT.split(path)]


def _setting(text: str) -> Any:
    value = parsed_value(text)
    if type(value) not in (int, float):
        return text if isinstance(value, date | time) else value
    number = _SpeltInteger(value) if isinstance(value, int) else _SpeltFloat(value)
    number.text = text
    return number


def _replaced(old: Any, steps: list[str], value: Any, key: str, override: str) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(old, list):
        if not (step.isdecimal() and int(step) < len(old)):
            raise VotesackError(
                f"--set {quoted(override)}: {key} is a list; name a place, 0 to {len(old) - 1}"
            )
        old[int(step)] = _replaced(old[int(step)], rest, value, key, override)
        return old
    if old is not None and not isinstance(old, dict):
        # A bare value is short for a table with one key.
        old = {"cost" if key == "budget" else "kind": old}
    table = old or {}
    return {**table, step: _replaced(table.get(step), rest, value, step, override)}


def parsed_value(text: str) -> Any:
    """JSON or TOML, and otherwise the text itself, so that a kind needs no quotes."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    return text


Location = tuple[str | int, ...]


def invalid(mistakes: list[tuple[Location, str]]) -> ValidationError:
    """An error to raise inside a validator. Pydantic puts the enclosing path before each location."""
    details = [
        InitErrorDetails(type=PydanticCustomError("worded", "{text}", {"text": text}), loc=place, input=None)
        for place, text in mistakes
    ]
    return ValidationError.from_exception_data("config", details)


def _worded(mistake: ErrorDetails) -> str:
    if mistake["type"] == "missing":
        return "is required"
    if mistake["type"] in ("worded", "value_error"):
        return mistake["msg"].removeprefix("Value error, ")
    text = mistake["msg"].removeprefix("Input ")
    text = f"{text[0].lower()}{text[1:]}, not {quoted(mistake['input'])}"
    if mistake["type"] == "literal_error" and isinstance(mistake["input"], str):
        hint = suggestion(mistake["input"], mistake["ctx"]["expected"].split("'")[1::2])
        return f"{text}; {hint}" if hint.endswith("?") else text
    return text


def _path_of(place: Location) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{printable(step)}" for step in place)
    return "".join(steps).removeprefix(".")


@contextmanager
def as_user_error(*root: str) -> Iterator[None]:
    """Turn pydantic's error into ours, with a line for each mistake."""
    try:
        yield
    except ValidationError as error:
        paths = ((_path_of((*root, *mistake["loc"])), _worded(mistake)) for mistake in error.errors())
        lines = dict.fromkeys(f"{path}: {text}" if path else text for path, text in paths)
        raise VotesackError("\n".join(lines)) from None


def _meant_as_text(error: ValidationError, data: Any) -> dict[str | int, str]:
    """The options that want text, but got what `--set` took for a number, or a bare true or false."""
    return {
        mistake["loc"][0]: given.text if isinstance(given, Spelt) else str(given).lower()
        for mistake in error.errors()
        if mistake["type"] == "string_type" and mistake["loc"] and isinstance(data, dict)
        if isinstance(given := data.get(mistake["loc"][0]), Spelt | bool)
    }


class Record(BaseModel):
    """A frozen pydantic model, such as a result. Its validator is built on first use."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core: CoreSchema, handler: GetJsonSchemaHandler, /
    ) -> dict[str, Any]:
        # With `use_attribute_docstrings`, pydantic would parse the source of every model as it is imported.
        schema = handler(core)
        fields = handler.resolve_ref_schema(schema).get("properties", {})
        for owner in cls.__mro__[: cls.__mro__.index(Record)]:
            for name, text in _field_docstrings(owner).items():
                fields.get(name, {}).setdefault("description", text)
        return schema


@cache
def _field_docstrings(owner: type) -> dict[str, str]:
    """The string below each of the class's own fields. There are none if its source cannot be found."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
    except (OSError, TypeError, SyntaxError):
        return {}
    docstrings = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


class Config(Record):
    """A frozen pydantic model that refuses unknown options, and raises `VotesackError`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    if not TYPE_CHECKING:

        def __init__(self, /, **options: Any) -> None:
            with as_user_error():
                super().__init__(**options)

        # Without this mark pydantic would route nested validation through __init__ and lose the paths.
        __init__.__pydantic_base_init__ = True

    @model_validator(mode="wrap")
    @classmethod
    def _suggest_options(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return handler(data)
        except ValidationError as error:
            if texts := _meant_as_text(error, data):
                return cls.model_validate(data | texts)
            options = [name for name in cls.model_fields if name != "kind"]
            mistakes = [
                (mistake["loc"], f"unknown option; {suggestion(str(mistake['loc'][-1]), options)}")
                if mistake["type"] == "extra_forbidden"
                else (mistake["loc"], _worded(mistake))
                for mistake in error.errors()
            ]
            raise invalid(mistakes) from None
