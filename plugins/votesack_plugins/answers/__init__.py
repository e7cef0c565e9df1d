"""The answer formats, which the option `match` names. docs/reference/answers.md has what each reads."""

import re
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from votesack import plugin
from votesack_plugins.answers.numbers import FinalNumber
from votesack_plugins.answers.structured import Json, ToolCalls
from votesack_plugins.chat import without_thinking


class Exact(plugin.AnswerFormat):
    """Answers are the same if their texts are."""

    kind: Literal["exact"] = "exact"
    extracts: ClassVar[bool] = False

    def key(self, reply: str) -> str:
        return reply


class Loose(plugin.AnswerFormat):
    """Letter case, quotes, a final full stop and the spelling of numbers do not count."""

    kind: Literal["loose"] = "loose"
    extracts: ClassVar[bool] = False

    def key(self, reply: str) -> str:
        return plugin.loose_form(reply)


class Labels(plugin.AnswerFormat):
    """The answer is the one label that a reply gives beyond doubt, as in "So it is B"."""

    kind: Literal["labels"] = "labels"
    extracts: ClassVar[bool] = False
    labels: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=2)]

    def key(self, reply: str) -> str | None:
        from votesack_plugins.answers.labels import find_label

        if reply in self.labels:
            return reply
        mention = find_label(without_thinking(reply), self.labels)
        return mention.label if mention else None


class Regex(plugin.AnswerFormat):
    """The answer is the last match of a pattern: its groups, if it has any."""

    kind: Literal["regex"] = "regex"
    pattern: Annotated[str, Field(min_length=1)]
    """In Python's syntax. A truth that it does not match is taken for the bare answer."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern

    def key(self, reply: str) -> str | None:
        *_, last = None, *(found for found in re.finditer(self.pattern, without_thinking(reply)) if found[0])
        if last is None:
            return None
        return " | ".join(part.strip() for part in last.groups() or [last[0]] if part is not None) or None

    def truth_key(self, truth: str) -> str:
        return self.key(truth) or truth


class Digest(plugin.AnswerFormat):
    """Answers are compared by a digest, so that an ensemble can be learned from a table without them."""

    kind: Literal["digest"] = "digest"
    match: str | dict[str, Any] | None = None
    """The format whose keys are digested. Without it, tool calls and JSON count as such, all else as text."""

    @field_validator("match")
    @classmethod
    def _names_a_format(cls, match: Any) -> Any:
        return match and plugin.AnswerFormat.resolve(match).spec

    @cached_property
    def _matching(self) -> plugin.Matching:
        return plugin.Matching(self.match)

    def key(self, reply: str) -> str | None:
        matching = self._matching
        if self.match is None and any(bracket in reply for bracket in "{[<"):
            matching = next((plugin.Matching(own) for own in _RECOGNISED if own.recognises(reply)), matching)
        return plugin.digest_of(label) if (label := matching.label(reply)) else None


# Calls of tools are JSON too, so they must be recognised first.
_RECOGNISED = ToolCalls(), Json()
COMPONENTS: list[type] = [Exact, Loose, Labels, ToolCalls, Json, FinalNumber, Regex, Digest]
