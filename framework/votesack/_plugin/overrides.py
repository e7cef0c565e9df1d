"""Applies settings of the form `objective.classes=10` to a config."""

import copy
import json
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, time
from typing import Any

from votesack._plugin.errors import VotesackError, quoted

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
