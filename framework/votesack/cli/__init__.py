"""The command line. It parses and prints; whatever it can do, one Python call can do.

Commands import the rest of the package when they run, so that `--help` stays instant.
"""

import atexit
import codecs
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from votesack.cli import experiments
from votesack.cli import pools as gathering
from votesack.cli import runtime as recording
from votesack.cli import runtime as serving
from votesack.cli import selection as choosing
from votesack.cli import selection as inspecting
from votesack.cli.messages import (
    Command,
    ConfigCommand,
    RecordingCommand,
    SectionedCommand,
    ToStandardError,
    messages,
)
from votesack.errors import VotesackError, printable

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
_COMMANDS: dict[Callable[..., None], type[Command]] = {
    choosing.select: SectionedCommand,
    choosing.frontier: SectionedCommand,
    choosing.score: Command,
    serving.predict: Command,
    serving.evaluate: Command,
    recording.record: RecordingCommand,
    recording.serve: RecordingCommand,
    gathering.collect: Command,
    gathering.truth: Command,
    serving.pool: ConfigCommand,
    experiments.run: ConfigCommand,
    experiments.summary: ConfigCommand,
    experiments.report: ConfigCommand,
    experiments.schema: ConfigCommand,
    inspecting.pnk: Command,
    inspecting.theory: Command,
    inspecting.plugins: Command,
    inspecting.warm: Command,
}
for _function, _class in _COMMANDS.items():
    app.command(cls=_class)(_function)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"votesack {version('votesack')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the most accurate voting ensemble within a budget."""


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    """For a console that lacks a character: our own signs get a stand-in, and users' letters an escape."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate({ord("±"): "+/-", ord("×"): "x", ord("−"): "-"})
    return text.encode("ascii", "backslashreplace").decode(), error.end


def _run(arguments: list[str] | None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: logging.getLogger("votesack").warning("%s", message)
            app(arguments, prog_name="votesack")
    finally:
        # Short output would otherwise meet a full disk only as Python exits, too late for a message.
        sys.stdout.flush()


def _drop_output() -> None:
    """Python would complain again when it flushes."""
    with suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # A command's life is mostly imports, whose objects the collector would scan again and again.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    codecs.register_error("votesack", _in_ascii)
    messages.warned.clear()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="votesack")
    log = logging.getLogger("votesack")
    handler = ToStandardError()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        _run(arguments)
    except VotesackError as error:
        messages.error(str(error))
        sys.exit(2)
    except MemoryError:
        messages.error("out of memory; use fewer members or examples")
        sys.exit(2)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough.
        _drop_output()
        sys.exit(1)
    except OSError as error:
        _drop_output()
        place = f"{error.filename}: " if error.filename else "cannot write the output: "
        print("error:", printable(f"{place}{error.strerror or error}"), file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
