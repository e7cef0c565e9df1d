"""Progress on standard error: a live line on a terminal, and otherwise a line every few seconds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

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
def shown() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("Searching", spinner="line") as status:
            yield lambda progress: status.update(_worded(progress))
        return
    due = _SECONDS_BETWEEN_LINES

    def print_line(progress: Progress) -> None:
        nonlocal due
        if progress.seconds >= due:
            due = progress.seconds + _SECONDS_BETWEEN_LINES
            print(_worded(progress), file=sys.stderr, flush=True)

    yield print_line
