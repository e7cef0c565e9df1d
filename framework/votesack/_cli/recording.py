"""The command that asks real members."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from votesack._cli import options

if TYPE_CHECKING:
    from votesack._calling.recording import Recording


def record(
    config: Annotated[Path, Argument(metavar="CONFIG", help="How each member is called. It may run code.")],
    data: Annotated[Path, Argument(metavar="DATA", help="A table with prompt, and perhaps id and truth.")],
    out: options.Folder,
    max_spend: Annotated[
        str | None, Option(metavar="AMOUNT", help="The most that this run may spend, in the prices' unit.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="PATH=VALUE", help="Change the config, like members.small.concurrency=32."),
    ] = None,
) -> None:
    """Ask each member about each row, to make a pool."""
    from votesack._calling.recording import recording
    from votesack._cli.progress import status_line

    cap = None if max_spend is None else options.number_from(max_spend, "--max-spend")
    with (
        status_line() as show,
        recording(config, data, out, cap, overrides or [], lambda now: show(f"Recording: {now}")) as done,
    ):
        pass
    _show(done, out)
    if done.progress.failed_calls:
        raise Exit(1)


def _show(done: "Recording", out: Path) -> None:
    from votesack._cli.terminal import say, show_notes, show_table

    results = done.results
    figure = "accuracy" if not results.is_scored else "pass rate" if results.are_marks else "mean score"
    form = ".2%" if results.are_marks else ".4g"
    rows = [
        (
            member.name,
            f"{tally.cost.value:.4g}",
            "" if (own := results.quality(member)) is None else f"{own:{form}}",
        )
        for member, tally in results.tallies.items()
    ]
    titles = ["member", ">seconds a call" if results.is_timed else ">cost a call", f">{figure}"]
    width = 3 if any(row[2] for row in rows) else 2
    show_table(titles[:width], [row[:width] for row in rows])
    say()
    say(f"Wrote members.csv and votes.csv to {out}: {results.rows.count:,} rows, with {done.progress._bill}.")
    tables = [str(done.folder.members), "--votes", str(done.folder.votes)]
    lacks_truths = results.without_truth and not results.is_scored
    say(f"Next: votesack frontier {shlex.join(tables)} --cascade{' --infer-truth' if lacks_truths else ''}")
    show_notes(done.notes)
