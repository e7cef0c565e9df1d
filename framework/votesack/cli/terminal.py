"""What every command shares: flags come in, and messages, tables and an exit code go out.

A message is written once, for Python. It names an option at its start, as in "promise: it needs votes", or in
backticks: `mean_budget`, `missing="unasked"`, `objective.classes=10`. Here those names are respelt as flags.
All that is printed for people goes through `printable`, so that users' text cannot steer the terminal.
"""

import atexit
import codecs
import gc
import io
import json
import logging
import os
import re
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer
from typer.core import TyperCommand

import votesack
from votesack.display import Block, Line, Notes, Tabulation, lines_of
from votesack.errors import VotesackError, printable, quoted, suggestion
from votesack.options import OPTIONS

_SECONDS_BETWEEN_LINES = 2.0
_SECTIONS = {
    "Common options": ("votes", "budget", "mean_budget", "target", "cascade", "out", "json", "help"),
    "A page for someone who decides": ("report", "against"),
    "What to aim for": ("metric", "require", "promise", "quorum"),
    "Who may be chosen": ("max_members", "include", "exclude", "constraints"),
    "Reading the votes": ("inputs", "labels", "match", "missing", "evidence", "weights"),
    "Where the truth comes from": ("truth", "infer_truth", "reference"),
    "The estimate for new examples": ("estimate", "folds", "groups", "time"),
    "The search": ("objective", "selector", "steps", "time_limit", "seed"),
}
# What `quoted` makes of a user's text, cut short or whole. A mark after a letter is only an apostrophe.
_QUOTED = r"""(?<!\w)(?P<quote>['"])(?:(?:(?!(?P=quote)).){76}\.\.\.|(?:\\.|[^\\\n])*?(?P=quote))"""
# An unknown option is a key of a config file, however like a flag it looks.
_SUBJECT = r"^(?P<subject>\w+)(?=: (?!unknown option))"
_INNER_SUBJECT = r"^(?P<component>objective|selector|metric|reader|match)\.[\w.]+(?=: )"
_MENTION = r"(?<![^\s(])`(?P<name>\w+)(?P<path>\.[\w.]+)?(?:=(?P<value>[^`\n]+))?`"

app = Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"votesack {votesack.__version__}")  # type: ignore[attr-defined]
        raise Exit


@app.callback()
def _root(
    version: bool = Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    """Find the most accurate voting ensemble within a budget."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # A command's life is mostly imports, whose objects the collector would scan again and again.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        # Idle threads of the linear algebra would spin for 0.1 s after numpy is imported.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    codecs.register_error("votesack", _in_ascii)
    messages.warned.clear()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="votesack")
    log = logging.getLogger("votesack")
    log.setLevel(logging.INFO)
    log.addHandler(messages)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log.warning("%s", message)
            try:
                app(arguments, prog_name="votesack")
            finally:
                # Short output would otherwise meet a full disk only as Python exits, too late for a message.
                sys.stdout.flush()
    except (VotesackError, MemoryError) as error:
        is_ours = isinstance(error, VotesackError)
        messages.error(str(error) if is_ours else "out of memory; use fewer members or examples")
        sys.exit(2)
    except OSError as error:
        # The output is dropped, or Python would complain again when it flushes.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            # The reader, such as `head`, has had enough.
            sys.exit(1)
        place = f"{error.filename}: " if error.filename else "cannot write the output: "
        print("error:", printable(f"{place}{error.strerror or error}"), file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(messages)


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    """For a console that lacks a character: our own signs get a stand-in, and users' letters an escape."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate({ord("±"): "+/-", ord("×"): "x", ord("−"): "-"})
    return text.encode("ascii", "backslashreplace").decode(), error.end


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
            return _as_flag(found["subject"])
        if found["component"] in self.subjects and found[0] not in self.typed:
            return f"--set {found[0]}"
        if found["name"] not in self.mentions:
            return found[0]
        name, value = found["name"], (found["value"] or "").strip("\"'")
        if found["path"]:
            return f"--set {name}{found['path']}" + (f"={shlex.quote(value)}" if value else "")
        if value == "False":
            return _as_flag(f"no_{name}")
        return _as_flag(name) if value in ("", "True") else f"{_as_flag(name)} {shlex.quote(value)}"


def _as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Messages(logging.Handler):
    """What the running command tells its user on standard error."""

    def __init__(self) -> None:
        super().__init__()
        self.spelling = Spelling()
        self.warned: set[str] = set()
        """What has been said there, and need not be repeated among a result's notes."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self.warned.add(message)
        label = "warning: " if record.levelno >= logging.WARNING else ""
        print(label + printable(self.spelling(message)), file=sys.stderr, flush=True)

    def error(self, message: str) -> None:
        lines = self.spelling(message).split("\n")
        print("error:", "\n       ".join(map(printable, lines)), file=sys.stderr)

    def unsaid(self, notes: Collection[str]) -> list[str]:
        return [note for note in dict.fromkeys(notes) if note not in self.warned]


messages = _Messages()


# Contexts and formatters are typed `Any`, since typer took them from click at first, and now has its own.
class Command(TyperCommand):
    advises_on: tuple[str, ...] = tuple(OPTIONS)
    """Options that its messages may name beside its own: `collect`, for one, says what to give `select`."""

    def invoke(self, ctx: Any) -> Any:
        flags = {
            flag[2:].replace("-", "_") for param in self.params for flag in param.opts if flag[:2] == "--"
        }
        typed, paths = set(), set()
        for param in self.params:
            given = ctx.params.get(param.name)
            values = set(map(str, given if isinstance(given, list | tuple) else [given]))
            typed |= values
            if param.param_type_name == "argument" or param.metavar in ("FILE", "DIR"):
                paths |= {str(Path(value)) for value in values}
        # A message about a file starts with its path, which may be spelt like an option.
        messages.spelling = Spelling(flags - paths, flags | {*self.advises_on}, typed | paths)
        return super().invoke(ctx)


class ConfigCommand(Command):
    """A command about a config file, where the options of a selection are keys."""

    advises_on = ()


class RecordingCommand(Command):
    """A command about a models config, where `labels` is a key and no flag."""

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


def flag(metavar: str, meaning: str, default: Any = None) -> Any:
    """A parameter's default, which makes it a flag that takes a value."""
    return Option(default, metavar=metavar, help=meaning)


def switch(spelling: str, meaning: str) -> Any:
    """A parameter's default, which makes it a flag without a value."""
    return Option(False, spelling, help=meaning)


MembersOption = Annotated[Path | None, Option("--members", metavar="FILE", help="A members table.")]
Votes = Annotated[Path | None, Option(metavar="FILE", help="A table with truth and each member's answers.")]
Truth = Annotated[Path | None, Option(metavar="FILE", help="Each task's truth, for votes in long form.")]
Folder = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write to.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="PATH=VALUE", help="Set an option, like objective.classes=10.")
]
Report = Annotated[
    Path | None, Option(metavar="FILE", help="Write an HTML page of what is saved and what is risked.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
ModelsFile = Annotated[Path, Argument(metavar="CONFIG", help="How each member is called. It may run code.")]
ModelsOverrides = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Change the config, like members.small.concurrency=32."),
]


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these options of a selection. They arrive in its `**flags`."""

    def parameter(name: str) -> Parameter:
        option, spelt = OPTIONS[name], _as_flag(name)
        spelling = f"{spelt}/{_as_flag(f'no_{name}')}" if option.flag is bool else spelt
        declared = Option(option.default, spelling, metavar=option.metavar, help=option.meaning)
        return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=option.flag | None)

    def extended(command: Callable[..., None]) -> Callable[..., None]:
        given = list(signature(command).parameters.values())[:-1]
        place = sum(one.kind is one.POSITIONAL_OR_KEYWORD for one in given)
        command.__signature__ = Signature([*given[:place], *map(parameter, names), *given[place:]])  # type: ignore[attr-defined]
        return command

    return extended


def keywords(overrides: list[str] | None, **given: Any) -> dict[str, Any]:
    """The command's flags as Python's keywords, with `--set` applied."""
    from votesack.config import parsed_value, with_overrides

    if "budget" in given:
        given["budget"] = _budget_from(given["budget"] or [])
    if len(given.get("labels") or ()) == 1:
        given["labels"] = given["labels"][0].split(",")
    if (given.get("match") or "").lstrip().startswith("{"):
        given["match"] = parsed_value(given["match"])
    for name, parse in (("inputs", _inputs_from), ("constraints", parsed_value)):
        if given.get(name):
            parsed = map(parse, given[name])
            given[name] = [spec for one in parsed for spec in (one if isinstance(one, list) else [one])]
    options = with_overrides(given, overrides or [])
    for name in options:
        if name not in given:
            raise VotesackError(f"--set {printable(name)}: unknown option; {suggestion(name, given)}")
    return options


def _inputs_from(text: str) -> Any:
    """The value of one --inputs flag, which holds titles with commas between them, or JSON."""
    from votesack.config import parsed_value

    if not text.lstrip().startswith(("{", "[")):
        return text.split(",")
    if isinstance(specs := parsed_value(text), str):
        raise VotesackError(f"--inputs: {quoted(text)} is not JSON; give each such input a flag of its own")
    return specs


def _budget_from(assignments: list[str]) -> float | dict[str, float] | None:
    limits: dict[str, float] = {}
    for assignment in assignments:
        column, _, text = assignment.rpartition("=")
        column = column.strip() or "cost"
        if column in limits:
            raise VotesackError(f"--budget: the column {quoted(column)} has two limits")
        limits[column] = number_from(text, "--budget")
    return limits["cost"] if list(limits) == ["cost"] else limits or None


def number_from(text: str, flag: str) -> float:
    from votesack.data.text import parse_number, settled

    if text.strip().lower() in ("inf", "infinity"):
        return float("inf")
    number = parse_number(text.strip())
    if number is None or number.unit == "%" or (value := settled(number, set())) is None:
        raise VotesackError(f"{flag}: {quoted(text)} is not a plain number, like 60 or 0.5")
    return value


def fraction_from(text: str, flag: str) -> float:
    return number_from(text.strip().removesuffix("%"), flag) / (100 if text.strip().endswith("%") else 1)


def print_json(document: object) -> None:
    """Print it as JSON in ASCII, which is valid on any console."""
    print(json.dumps(document, indent=2))


def print_result(result: Any, *, as_json: bool) -> None:
    """Print a record that is `Displayed`, or a frontier of them."""
    if not as_json:
        show(result.blocks())
    elif isinstance(result, list):
        print_json([own.model_dump(mode="json") for own in result])
    else:
        print_json(result.model_dump(mode="json"))


def print_csv(text: str) -> None:
    """A file or a pipe gets UTF-8, like every table that we write, whatever the console's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text, end="")


def show(blocks: Iterable[Block]) -> None:
    """Print them. Notes get this command's spelling, and those that were given as warnings are left out."""
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False)
    for block in blocks:
        if isinstance(block, Notes):
            block = Notes(list(map(messages.spelling, messages.unsaid(block.texts))))
        # Wrap for a person, but never break a table, or a line that a script may search.
        wraps = console.is_terminal and not isinstance(block, Tabulation)
        if lines := [Text(text, style=style) for text, style in lines_of(block)]:
            console.print(Text("\n").join(lines), soft_wrap=not wraps)


def say(line: str = "", style: str = "") -> None:
    show([Line(line, style)])


def show_notes(notes: Collection[str]) -> None:
    show([Notes(notes)])


def show_table(rows: Iterable[Mapping[str, str]]) -> None:
    show([Tabulation(rows)])


@contextmanager
def search_progress() -> Iterator[Callable[["votesack.Progress"], None]]:
    with status_line() as update:
        yield lambda progress: update(_progress_text(progress))


def _progress_text(progress: "votesack.Progress") -> str:
    facts = [f"{progress.seconds:.0f} s"]
    if progress.evaluations:
        facts.append(f"{progress.evaluations:,} evaluations")
    if progress.error is not None:
        facts.append(f"best error {progress.error:.4g}")
    if progress.bound:
        facts.append(f"none below {progress.bound:.4g}")
    return f"Searching: {', '.join(facts)}. Ctrl-C keeps the best so far."


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """Shows progress on standard error: a live line on a terminal, and otherwise a line every few seconds."""
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    console = Console(stderr=True)
    if console.is_terminal:
        spinner = Spinner("line")
        # Refreshed by hand, since a thread for that would keep the estimate from using other cores.
        with Live(spinner, console=console, auto_refresh=False, transient=True) as line:

            def update(status: str) -> None:
                spinner.update(text=status)
                line.refresh()

            yield update
        return
    due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def print_line(status: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(status, file=sys.stderr, flush=True)

    yield print_line
