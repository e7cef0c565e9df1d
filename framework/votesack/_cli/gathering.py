"""Commands that make a pool's tables from what people have."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import votesack
from votesack._cli import options
from votesack._cli.messages import messages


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
    from votesack._cli.terminal import say, show_notes, show_table
    from votesack._formats.writing import csv_text, write_atomically

    options.check_output(out, votes, members, truth)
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
        write_atomically(out, text)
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
    overrides: options.Overrides = None,
) -> None:
    """Join evaluation logs or tables into members.csv and votes.csv."""
    from votesack._cli.terminal import say, show_notes, show_table

    pool = votesack.collect(paths, costs, out=out, **options.keywords(overrides, reader=reader))
    columns = {"member": list(pool.names), ">cost": [f"{cost:.6g}" for cost in pool.cost]}
    if pool.votes and not pool._reading.stand_in:
        columns[">accuracy"] = [f"{accuracy:.2%}" for accuracy in pool.accuracy]
    show_table(list(columns), zip(*columns.values(), strict=True))
    say()
    say(f"Wrote members.csv and votes.csv to {out}: {len(pool)} members, {pool.examples:,} examples.")
    show_notes(pool.notes)
