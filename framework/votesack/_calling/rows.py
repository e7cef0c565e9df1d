"""One example as members see it, and the template that makes a prompt of it."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum
from string import Formatter
from typing import Any

import numpy as np

from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.text import one_value, to_text, words
from votesack._plugin.errors import VotesackError, listed, quoted

PROMPT, TRUTH, ID = "prompt", "truth", "id"
_ALREADY_PLAIN = frozenset([str, int, bool, type(None)])
_BRACES = "write a column as {name}, and a brace itself as {{ or }}"


class Row(dict[str, Any]):
    """Finds a column by its title in any letter case, as tables do."""

    def __missing__(self, title: str) -> Any:
        if (own := self._title_like(title)) is None:
            raise KeyError(title)
        return self[own]

    def __contains__(self, title: object) -> bool:
        return self._title_like(title) is not None

    def get(self, title: str, default: Any = None) -> Any:
        return self[title] if title in self else default  # noqa: SIM401

    def without(self, title: str) -> "Row":
        return Row({own: value for own, value in self.items() if own != title})

    def _title_like(self, title: object) -> str | None:
        spelt = words(str(title))
        return next((own for own in self if words(own) == spelt), None)


def usual_title(title: str) -> str:
    """The columns that have a meaning are spelt in one way."""
    return folded if (folded := words(title)) in (PROMPT, TRUTH, ID) else title


def plain(value: Any) -> Any:
    """As JSON would give it back, so that a cached value is the same as a fresh one. Raises TypeError."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if isinstance(value, float):
        return None if value != value else float(value)
    if isinstance(value, (list, tuple)):
        return [part if type(part) in _ALREADY_PLAIN else plain(part) for part in value]
    if isinstance(value, (dict, Mapping)):
        return {key if type(key) is str else as_text(plain(key)): plain(part) for key, part in value.items()}
    if isinstance(value, Enum):
        return plain(value.value)
    for method in ("tolist", "to_list", "model_dump"):
        if hasattr(value, method) and not isinstance(value, np.datetime64 | np.timedelta64):
            return plain(getattr(value, method)())
    try:
        return str(to_text(one_value(value))) or None
    except TypeError:
        raise TypeError(f"a value of the type {type(value).__name__} cannot be stored as JSON") from None


def as_text(value: Any) -> str:
    """A plain value in a prompt or a cell."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else to_text(value)


class Truths:
    """Spells a truth as the declared labels do, for the votes and for the log alike."""

    def __init__(self, labels: Sequence[str] | None) -> None:
        self._codes = LabelCodes(labels, serving=True, loose=True, closed=True) if labels else None

    def spelt(self, truth: Any) -> Any:
        """Raises TypeError, unless it is one of the labels or blank."""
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
