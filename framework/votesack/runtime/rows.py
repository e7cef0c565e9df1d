"""One example as members see it, and the template that makes a prompt of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from string import Formatter
from typing import Any, TypeAlias

import numpy as np

from votesack.data.answer import Answer, is_no_answer
from votesack.data.examples import ABSTAIN, REFUSED, LabelCodes
from votesack.data.text import one_value, to_text, words
from votesack.errors import VotesackError, listed, quoted
from votesack.io.outputs import storable
from votesack.policy.batches import answer_of, whole_answer_of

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


# MERGED A conversation, and what a member is sent of it.

Message: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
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
        if isinstance(form, Mapping) and form.get("type") != "text":
            return "response_format"
        for name in ("tool_choice", "function_call"):
            if (choice := self.options.get(name)) == "required" or isinstance(choice, Mapping):
                return name
        return None

    def messages_with(self, system: Sequence[Message], prompt: str) -> list[Message]:
        """After the member's own system message, and with its filled template for the prompt."""
        messages = list(self.messages)
        if prompt != self.prompt:
            asked = messages[self._place]
            messages[self._place] = {**asked, "content": _with_text(asked["content"], prompt)}
        # An application that called this model directly may still send the same one.
        return [*(own for own in system if own not in messages), *messages]

    @cached_property
    def _place(self) -> int:
        return max(place for place, message in enumerate(self.messages) if message["role"] == "user")


def text_in(message: Message) -> str:
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "\n".join(part["text"] for part in content if _is_text(part))
    )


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
    """All its text is replaced at the place of the first, and images and files stay."""
    if isinstance(content, str):
        return text
    parts = [part for part in content if not _is_text(part)]
    first = next((place for place, part in enumerate(content) if _is_text(part)), 0)
    parts.insert(first, {"type": "text", "text": text})
    return parts


# MERGED An answer in the one form in which it is recorded, served and logged.


def vote_of(name: str, answer: Answer, labels: Sequence[str] | None) -> Answer:
    """With its label as a table will give it back. An answer that is none of the `labels` is none at all."""
    declared = bool(labels)
    checked = answer_of(name, answer, LabelCodes(labels or (), serving=True, loose=declared, closed=declared))
    if checked.label is None:
        return Answer()
    probabilities = {
        storable(label): probability for label, probability in (checked.probabilities or {}).items() if label
    }
    if labels and len(probabilities) == len(labels) and (total := sum(probabilities.values())):
        # What is left could belong to no other label.
        probabilities = {label: probability / total for label, probability in probabilities.items()}
    return Answer(storable(checked.label), checked.confidence, probabilities or None)


def whole_of(name: str, answer: Answer, labels: Sequence[str] | None) -> Answer:
    """For a judge to score. Scores go with confidences, so the highest probability stands in for one."""
    if labels or answer.probabilities:
        answer = vote_of(name, answer, labels)
    if is_no_answer(answer.label):
        return Answer()
    confidence = whole_answer_of(name, answer)[0].confidence
    if confidence is None and answer.probabilities:
        confidence = max(answer.probabilities.values())
    return Answer(answer.label, confidence)


def as_refusal(answer: Answer) -> Answer:
    """A safety refusal of free text is the member's answer, marked so that no other is asked after it."""
    return Answer(f"{REFUSED} {as_text(answer.label)}".strip())


def cells_of(name: str, answer: Answer) -> dict[str, Any]:
    """The member's columns of a wide table, without those that would be blank."""
    cells = {
        name: None if answer.label is None else as_text(answer.label),
        f"{name}_confidence": answer.confidence,
        **{f"{name}_p_{label}": probability for label, probability in (answer.probabilities or {}).items()},
        f"{name}_cost": answer.cost,
    }
    return {title: cell for title, cell in cells.items() if cell is not None}
