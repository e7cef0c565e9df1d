"""Progress on standard error: a live line on a terminal, and otherwise a line every few seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner

from votesack._search.search import Progress

_SECONDS_BETWEEN_LINES = 2.0


def _worded(progress: Progress) -> str:
    facts = [f"{progress.seconds:.0f} s", f"{progress.evaluations:,} evaluations"]
    if progress.error is not None:
        facts.append(f"best error {progress.error:.4g}")
    if progress.bound:
        facts.append(f"none below {progress.bound:.4g}")
    return f"Searching: {', '.join(facts)}. Ctrl-C keeps the best so far."


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True)
    if console.is_terminal:
        spinner = Spinner("line")
        # Refreshed by hand, since a thread for that would keep the estimate from using other cores.
        with Live(spinner, console=console, auto_refresh=False, transient=True) as line:

            def show(status: str) -> None:
                spinner.update(text=status)
                line.refresh()

            yield show
        return
    due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def print_line(status: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            print(status, file=sys.stderr, flush=True)

    yield print_line


@contextmanager
def shown() -> Iterator[Callable[[Progress], None]]:
    with status_line() as show:
        yield lambda progress: show(_worded(progress))
