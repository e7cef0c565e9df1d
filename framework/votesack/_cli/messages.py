"""Errors, warnings and notes on the command line, with options spelt as flags.

A message is written once, for Python. It names an option at its start, as in "promise: it needs votes", or in
backticks: `mean_budget`, `missing="unasked"`, `objective.classes=10`.
"""

import logging
import re
import shlex
import sys
from collections.abc import Collection
from dataclasses import dataclass, field

from votesack._plugin.errors import printable

# What `quoted` makes of a user's text, cut short or whole. A mark after a letter is only an apostrophe.
_QUOTED = r"""(?<!\w)(?P<quote>['"])(?:(?:(?!(?P=quote)).){76}\.\.\.|(?:\\.|[^\\\n])*?(?P=quote))"""
# An unknown option is a key of a config file, however like a flag it looks.
_SUBJECT = r"^(?P<subject>\w+)(?=: (?!unknown option))"
_INNER_SUBJECT = r"^(?P<component>objective|selector|metric|reader)\.[\w.]+(?=: )"
_MENTION = r"(?<![^\s(])`(?P<name>\w+)(?P<path>\.[\w.]+)?(?:=(?P<value>[^`\n]+))?`"


@dataclass(frozen=True)
class Spelling:
    """How one command spells options. They go by their names in Python."""

    subjects: Collection[str] = ()
    """The options that a message may start with."""
    mentions: Collection[str] = ()
    """The options that it may name in backticks."""
    typed: Collection[str] = ()
    """The user's arguments, which a message may repeat without quotes."""

    def __call__(self, message: str) -> str:
        verbatim = [re.escape(text) for text in self.typed if "`" in text]
        pattern = "|".join([*verbatim, _QUOTED, _SUBJECT, _INNER_SUBJECT, _MENTION])
        return re.sub(pattern, self._respelt, message, flags=re.MULTILINE)

    def _respelt(self, found: re.Match[str]) -> str:
        if found["subject"] in self.subjects:
            return _flag(found["subject"])
        if found["component"] in self.subjects and found[0] not in self.typed:
            return f"--set {found[0]}"
        if found["name"] not in self.mentions:
            return found[0]
        name, value = found["name"], (found["value"] or "").strip("\"'")
        if found["path"]:
            return f"--set {name}{found['path']}" + (f"={shlex.quote(value)}" if value else "")
        if value == "False":
            return _flag(f"no_{name}")
        return _flag(name) if value in ("", "True") else f"{_flag(name)} {shlex.quote(value)}"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass
class Messages:
    """What the running command tells its user."""

    spelling: Spelling = field(default_factory=Spelling)
    warned: set[str] = field(default_factory=set)
    """What has been said on standard error, and need not be repeated among a result's notes."""

    def error(self, message: str) -> None:
        lines = self.spelling(message).split("\n")
        print("error:", "\n       ".join(map(printable, lines)), file=sys.stderr)

    def unsaid(self, notes: Collection[str]) -> list[str]:
        return [note for note in dict.fromkeys(notes) if note not in self.warned]


messages = Messages()


class ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        messages.warned.add(message)
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + printable(messages.spelling(message)), file=sys.stderr, flush=True)
