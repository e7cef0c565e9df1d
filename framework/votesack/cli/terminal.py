"""All that commands print for people goes through here, so that users' text stays text."""

import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from votesack.cli.messages import messages
from votesack.errors import printable
from votesack.plugin.metric import Metric
from votesack.plugin.objective import Goal
from votesack.plugin.selector import Progress
from votesack.policy.intervals import Interval
from votesack.policy.parts import Promise
from votesack.selection.estimate import Estimate
from votesack.selection.result import Match, Score, Single


def say(line: str = "", style: str = "") -> None:
    console = Console(highlight=False)
    # Wrap for a person, but never break a line that a script may search.
    console.print(Text(printable(line), style=style), soft_wrap=not console.is_terminal)


def show_notes(notes: Collection[str]) -> None:
    """After a blank line, those that were not given as warnings already."""
    if unsaid := messages.unsaid(notes):
        say()
    for note in unsaid:
        say(messages.spelling(note), "yellow")


def show_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped. A title that starts with > aligns its column right."""
    lines = [
        [printable(cell) for cell in row] for row in ([title.removeprefix(">") for title in titles], *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = Text()
    for number, cells in enumerate(lines):
        padded = [
            (gap + cell if title.startswith(">") else cell + gap)
            for title, cell, width in zip(titles, cells, widths, strict=True)
            for gap in [" " * (width - cell_len(cell))]
        ]
        text.append(("  " + "  ".join(padded)).rstrip() + "\n", style="" if number else "dim")
    Console(highlight=False).print(text, soft_wrap=True, end="")


def show_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for label, fact in facts.items():
        say(f"{label:<{width}}  {fact}")


# MERGED How figures are put into words, for a result and for a frontier alike.


def quality(scored: Score | Single, score: Score) -> str:
    """As `score`'s objective computes it. An error is shown where it has more digits than the accuracy."""
    metric = score.reported_metric
    if scored.accuracy is None or scored.value is None:
        return f"error {scored.error:.10g}"
    if metric.needs_scores:
        return metric.formatted(scored.value)
    if not Goal(metric).is_accuracy:
        name = "agreement" if score.stand_in else "accuracy"
        return f"{metric.formatted(scored.value)} ({name} {scored.accuracy:.2%})"
    shown = f"{scored.accuracy:.2%}"
    return (
        f"{shown} (error {scored.error:.4g})" if score.basis == "predicted" or shown == "100.00%" else shown
    )


def figure_name(metric: Metric, stand_in: str | None) -> str:
    if not Goal(metric).is_accuracy:
        return metric.heading.capitalize() if metric.needs_scores else metric.kind
    return "Agreement" if stand_in else "Accuracy"


def quality_label(score: Score) -> str:
    if score.accuracy is None:
        return "Score"
    name = figure_name(score.reported_metric, score.stand_in)
    return f"{name} on the given examples" if score.basis == "measured" else f"Predicted {name.lower()}"


def with_interval(interval: Interval, metric: Metric) -> str:
    return "{} ({} to {})".format(*map(metric.formatted, (interval.value, interval.low, interval.high)))


def lead(gain: float, margin: float, metric: Metric) -> str:
    return (
        f"{100 * gain:+.2f} ± {100 * margin:.2f} points" if metric.is_share else f"{gain:+.3g} ± {margin:.2g}"
    )


def matching(match: Match, estimate: Estimate | None, metric: Metric) -> str:
    points = f"{100 * (match.margin or 0):.2g}"
    margin = f"{points} point{'s' * (points != '1')}" if metric.is_share else f"{match.margin:.2g}"
    figure = f"{metric.formatted(match.value)}{' agreement' if estimate and estimate.stand_in else ''}"
    return (
        f"matches {match.name} at {max(match.cost_share, 0.01):.0%} of its cost: it is at most {margin} "
        f"worse than that member's {figure}, at 95% confidence"
    )


def promised_figure(promise: Promise, *, is_scored: bool) -> str:
    if promise.stand_in:
        return f"at least {promise.accuracy:.2%} agreement with {promise.stand_in} (not accuracy)"
    return f"{'a pass rate' if is_scored else 'an accuracy'} of at least {promise.accuracy:.2%}"


# MERGED Progress on standard error: a live line on a terminal, and otherwise a line every few seconds.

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
