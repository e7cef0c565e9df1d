"""Commands that make a pool's tables from what people have."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import votesack
from votesack.cli import options
from votesack.cli.messages import messages
from votesack.errors import quoted


@options.with_flags("missing", "labels", "match")
def truth(
    votes: Annotated[Path, Argument(metavar="VOTES", help="The members' answers, with some truths or none.")],
    members: options.MembersOption = None,
    truth: options.Truth = None,
    *,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the CSV here, and show a summary.")
    ] = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Infer each row's label and each member's accuracy, and rank the rows to label next."""
    from votesack.cli.terminal import say, show_notes, show_table
    from votesack.io.outputs import TRUTHS, csv_text

    if out:
        TRUTHS.check(out, votes, members, truth)
    found = votesack.infer_truth(votes, members=members, truth=truth, **options.keywords(None, **flags))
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
        options.print_json({**fields, "label_next": list(rank)})
    elif out:
        best_first = sorted(found.accuracies.items(), key=lambda member: -member[1])
        show_table(
            ["member", ">inferred accuracy"], [(name, f"{accuracy:.2%}") for name, accuracy in best_first]
        )
        say()
        title, names = next(iter(ids.items()))
        say(
            f"Wrote {len(found.labels):,} labels to {out}. Label next, by {title}: "
            f"{', '.join(names[row] for row in list(rank)[:10])}"
        )
        show_notes(["These accuracies rest on inferred labels, not on the truth.", *found.notes])
    else:
        options.print_csv(text)
        for note in messages.unsaid(found.notes):
            logging.getLogger("votesack").warning("%s", note)


def collect(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Logs or tables, or folders of them.")],
    out: options.Folder,
    costs: Annotated[
        Path | None, Option(metavar="FILE", help="A table of prices: by call, or by token.")
    ] = None,
    reader: Annotated[str | None, Option(metavar="KIND", help="[default: whichever knows the file]")] = None,
    scores: Annotated[
        bool | None,
        Option(
            "--scores/--no-scores",
            help="A scored pool, or one of votes. [default: votes, if they give the tool's verdicts]",
            show_default=False,
        ),
    ] = None,
    names: Annotated[
        list[str] | None,
        Option(metavar="PATH=NAME", help="Name the member of a file or a folder. May be repeated."),
    ] = None,
    overrides: options.Overrides = None,
) -> None:
    """Join evaluation logs or tables into members.csv and votes.csv."""
    from votesack.cli.terminal import say, show_notes, show_table

    keywords = options.keywords(overrides, reader=reader, scores=scores, names=_by_path(names or ()) or None)
    pool = votesack.collect(paths, costs, out=out, **keywords)
    columns = {"member": list(pool.names), ">cost": [f"{cost:.6g}" for cost in pool.cost]}
    if pool.scores and not pool.scores.are_marks:
        columns[">mean score"] = [f"{mean:.4g}" for mean in pool.accuracy]
    elif not pool.reading.stand_in:
        columns[">pass rate" if pool.scores else ">accuracy"] = [f"{share:.2%}" for share in pool.accuracy]
    show_table(list(columns), zip(*columns.values(), strict=True))
    say()
    say(f"Wrote members.csv and votes.csv to {out}: {len(pool)} members, {pool.examples:,} examples.")
    show_notes(pool.notes)


def _by_path(assignments: Iterable[str]) -> dict[str, str]:
    """A path and a name may both hold `=`, so the path is the longest start that exists."""
    names = {}
    for assignment in assignments:
        cuts = [place for place, sign in enumerate(assignment) if sign == "=" and place]
        if not cuts:
            raise votesack.VotesackError(f"names: {quoted(assignment)} should be PATH=NAME")
        cut = next((cut for cut in reversed(cuts) if os.path.lexists(assignment[:cut])), cuts[0])
        names[assignment[:cut]] = assignment[cut + 1 :]
    return names
