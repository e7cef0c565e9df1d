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
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from votesack.errors import printable
from votesack.options import OPTIONS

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


# MERGED What typer's commands lack: flags in their messages, and help in sections.

_SECTIONS = {
    "Common options": ("votes", "budget", "mean_budget", "target", "cascade", "out", "json", "help"),
    "What to aim for": ("metric", "promise", "quorum"),
    "Who may be chosen": ("max_members", "include", "exclude", "constraints"),
    "Reading the votes": ("inputs", "labels", "match", "missing", "evidence", "weights"),
    "Where the truth comes from": ("truth", "infer_truth", "reference"),
    "The estimate for new examples": ("estimate", "folds", "groups", "time"),
    "The search": ("objective", "selector", "steps", "time_limit", "seed"),
}


# Contexts and formatters are typed `Any`, since typer took them from click at first, and now has its own.
class Command(TyperCommand):
    advises_on: tuple[str, ...] = tuple(OPTIONS)
    """Options that its messages may name beside its own: `collect`, for one, says what to give `select`."""

    def invoke(self, ctx: Any) -> Any:
        own = {flag[2:].replace("-", "_") for param in self.params for flag in param.opts if flag[:2] == "--"}
        typed, paths = set(), set()
        for param in self.params:
            given = ctx.params.get(param.name)
            values = set(map(str, given if isinstance(given, list | tuple) else [given]))
            typed |= values
            if param.param_type_name == "argument" or param.metavar in ("FILE", "DIR"):
                paths |= {str(Path(value)) for value in values}
        # A message about a file starts with its path, which may be spelt like an option.
        messages.spelling = Spelling(own - paths, own | {*self.advises_on}, typed | paths)
        return super().invoke(ctx)


class ConfigCommand(Command):
    """A command about a config file, where the options of a selection are keys."""

    advises_on = ()


class RecordingCommand(Command):
    """Its config's `labels` is a key, and no flag."""

    advises_on = tuple(option for option in OPTIONS if option != "labels")


class SectionedCommand(Command):
    """A command with so many flags that its help groups them by purpose."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = self.get_params(ctx)
        records = {param.name: record for param in params if (record := param.get_help_record(ctx))}
        arguments = [param.name for param in params if param.param_type_name == "argument"]
        sections = {
            title: [records.pop(name) for name in names if name in records]
            for title, names in {"Arguments": arguments, **_SECTIONS}.items()
        }
        for title, rows in (sections | {"Other options": list(records.values())}).items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=25)
