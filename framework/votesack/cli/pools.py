"""Commands that make a pool's tables, or fill in its truths."""

import logging
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import votesack
from votesack.cli import terminal
from votesack.cli.terminal import Folder, flag, keywords, say, show_notes, show_table
from votesack.errors import VotesackError, quoted


def record(
    config: terminal.ModelsFile,
    data: Annotated[Path, Argument(metavar="DATA", help="Prompts or conversations, perhaps with truths.")],
    out: Folder,
    max_spend: str | None = flag("AMOUNT", "The most that this run may spend, in the prices' unit."),
    answered_by: str | None = flag("NAME", "The member that gave the data's logged responses."),
    overrides: terminal.ModelsOverrides = None,
) -> None:
    """Ask each member about each row, to make a pool."""
    from votesack.runtime.record import recording

    cap = None if max_spend is None else terminal.number_from(max_spend, "--max-spend")
    with (
        terminal.status_line() as show,
        recording(
            config, data, out, cap, answered_by, overrides or [], lambda now: show(f"Recording: {now}")
        ) as done,
    ):
        pass
    results = done.results
    figure = "accuracy" if not results.is_scored else "pass rate" if results.are_marks else "mean score"
    form = ".2%" if results.are_marks else ".4g"
    show_table(
        {
            "member": member.name,
            ">seconds a call" if results.is_timed else ">cost a call": f"{tally.mean_cost:.4g}",
            f">{figure}": "" if (quality := results.quality(member)) is None else f"{quality:{form}}",
        }
        for member, tally in results.tallies.items()
    )
    say()
    say(f"Wrote members.csv and votes.csv to {out}: {results.rows.count:,} rows, with {done.progress.bill}.")
    tables = [str(done.folder.members), "--votes", str(done.folder.votes)]
    stand_in = ["--reference", answered_by] if answered_by else ["--infer-truth"]
    say(f"Next: votesack frontier {shlex.join([*tables, '--cascade', *(stand_in if done.stand_in else [])])}")
    show_notes(done.notes)
    if done.progress.failed_calls:
        raise Exit(1)


def label(
    config: terminal.ModelsFile,
    data: Annotated[Path, Argument(metavar="DATA", help="Prompts or conversations. It needs no truths.")],
    out: Folder,
    ensemble: Path | None = flag("FILE", "Label by this saved ensemble."),
    reference: str | None = flag("NAME", "Or learn to agree with this trusted member, for less."),
    promise: str | None = flag(
        "SHARE", "The share of the labels that must be the reference's, such as 0.95."
    ),
    max_spend: str | None = flag("AMOUNT", "The most that this run may spend, in the prices' unit."),
    seed: int = flag("N", "For the rows that are learned from and tested.", 0),
    dry_run: bool = terminal.switch("--dry-run", "Say what it will cost, and call nobody."),
    report: terminal.Report = None,
    overrides: terminal.ModelsOverrides = None,
) -> None:
    """Label every row of a file, by an ensemble or under a promise."""
    cap = None if max_spend is None else terminal.number_from(max_spend, "--max-spend")
    share = None if promise is None else terminal.fraction_from(promise, "--promise")
    with terminal.status_line() as show:
        done = votesack.label(
            config,
            data,
            out,
            ensemble,
            reference,
            share,
            cap,
            seed,
            dry_run=dry_run,
            keep_labels=False,
            report=report,
            overrides=overrides or [],
            progress=lambda now: show(f"Labelling: {now}"),
        )
    if done.progress:
        show_table(
            {"member": name or "(a vote)", ">labels": f"{count:,}"} for name, count in done.members.items()
        )
        say()
        say(f"Wrote {out / 'labels.csv'}. This run made {done.progress.bill}.")
        show_notes(done.notes)
        say()
    say(terminal.messages.spelling(done.statement))
    if report:
        say(f"The report is in {report}")
    if done.progress and done.progress.failed_calls:
        raise Exit(1)


def collect(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Logs or tables, or folders of them.")],
    out: Folder,
    costs: Path | None = flag("FILE", "A table of prices: by call, or by token."),
    reader: str | None = flag("KIND", "[default: whichever knows the file]"),
    scores: bool | None = Option(
        None,
        "--scores/--no-scores",
        help="A scored pool, or one of votes. [default: votes, if they give the tool's verdicts]",
        show_default=False,
    ),
    names: Annotated[
        list[str] | None,
        Option(metavar="PATH=NAME", help="Name the member of a file or a folder. May be repeated."),
    ] = None,
    overrides: terminal.Overrides = None,
) -> None:
    """Join evaluation logs or tables into members.csv and votes.csv."""
    given = keywords(overrides, reader=reader, scores=scores, names=_by_path(names or ()) or None)
    made = votesack.collect(paths, costs, out=out, **given)
    title, form = ">pass rate" if made.scores else ">accuracy", ".2%"
    if made.scores and not made.scores.are_marks:
        title, form = ">mean score", ".4g"
    show_table(
        {
            "member": name.removesuffix("#1") if made.first_sample else name,
            ">cost": f"{made.cost[place]:.6g}",
            title: "" if made.reading.stand_in else f"{made.accuracy[place]:{form}}",
        }
        for place, name in enumerate(made.names)
        if not made.is_repeat[place]
    )
    say()
    _say_wrote(made, out)
    show_notes(made.notes)


def _by_path(assignments: Iterable[str]) -> dict[str, str]:
    """Names by path, from PATH=NAME. Both may hold `=`, so the path is the longest start that exists."""
    names = {}
    for assignment in assignments:
        cuts = [place for place, sign in enumerate(assignment) if sign == "=" and place]
        if not cuts:
            raise VotesackError(f"names: {quoted(assignment)} should be PATH=NAME")
        cut = next((cut for cut in reversed(cuts) if os.path.lexists(assignment[:cut])), cuts[0])
        names[assignment[:cut]] = assignment[cut + 1 :]
    return names


def pool(
    config: Annotated[Path, Argument(metavar="CONFIG", help="Names the data and the classifiers.")],
    out: Folder,
    overrides: terminal.Overrides = None,
) -> None:
    """Train and time classifiers, to make a pool."""
    _say_wrote(votesack.make_pool(config, out, overrides=overrides or []), out)


def _say_wrote(made: "votesack.Pool", out: Path) -> None:
    members = (~made.is_repeat).sum()
    say(f"Wrote members.csv and votes.csv to {out}: {members} members, {made.examples:,} examples.")


@terminal.with_flags("missing", "labels", "match")
def truth(
    votes: Annotated[Path, Argument(metavar="VOTES", help="The members' answers, with some truths or none.")],
    members: terminal.MembersOption = None,
    truth: terminal.Truth = None,
    *,
    out: Path | None = flag("FILE", "Write the CSV here, and show a summary."),
    json: terminal.Json = False,
    **flags: Any,
) -> None:
    """Infer each row's label and each member's accuracy, and rank the rows to label next."""
    from votesack.io.outputs import TRUTHS, csv_text

    if out:
        TRUTHS.check(out, votes, members, truth)
    found = votesack.infer_truth(votes, members=members, truth=truth, **keywords(None, **flags))
    rank = {row: place for place, row in enumerate(found.label_next, 1)}
    ids = found.ids or {"row": list(map(str, range(1, len(found.labels) + 1)))}
    columns: dict[str, Any] = {
        **ids,
        "label": found.labels,
        "confidence": [round(confidence, 6) for confidence in found.confidences],
        "known": found.known,
        "label_next": [rank.get(row) for row in range(len(found.labels))],
    }
    text = csv_text([list(columns), *zip(*columns.values(), strict=True)])
    if out:
        TRUTHS.write(out, text)
    if json:
        fields = {name: value for name, value in vars(found).items() if not name.startswith("_")}
        terminal.print_json({**fields, "label_next": list(rank)})
    elif out:
        best_first = sorted(found.accuracies.items(), key=lambda member: -member[1])
        show_table({"member": name, ">inferred accuracy": f"{accuracy:.2%}"} for name, accuracy in best_first)
        say()
        title, names = next(iter(ids.items()))
        say(
            f"Wrote {len(found.labels):,} labels to {out}. Label next, by {title}: "
            f"{', '.join(names[row] for row in list(rank)[:10])}"
        )
        show_notes(["These accuracies rest on inferred labels, not on the truth.", *found.notes])
    else:
        terminal.print_csv(text)
        for note in terminal.messages.unsaid(found.notes):
            logging.getLogger("votesack").warning("%s", note)
