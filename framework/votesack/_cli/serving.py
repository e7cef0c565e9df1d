"""Commands that use a saved ensemble, or make a pool."""

import json as json_text
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import votesack
from votesack._cli import options


def predict(
    ensemble: Annotated[Path, Argument(metavar="ENSEMBLE", help="A file from `select --out`.")],
    answers: Annotated[
        Path | None, Argument(metavar="VOTES", help="The members' answers on new rows.")
    ] = None,
    votes: Annotated[Path | None, Option(metavar="FILE", help="The same as VOTES.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here instead.")] = None,
    json: options.Json = False,
) -> None:
    """Apply a saved ensemble to new votes, and print CSV."""
    from votesack._formats.writing import csv_text, write_atomically

    source = answers or votes
    if source is None or (answers and votes):
        raise votesack.VotesackError("name one votes table: votesack predict ENSEMBLE VOTES")
    options.check_output(out, ensemble, source)
    loaded = votesack.load(ensemble)
    tasks, decisions = loaded._predict(source)
    if loaded.rule.takes == "points":
        text = csv_text([("x", "y"), *(point or ("", "") for point in decisions)])
    elif tasks is None:
        text = csv_text([label] for label in ["prediction", *decisions])
    else:
        text = csv_text([("task", "prediction"), *zip(tasks, decisions, strict=True)])
    if out:
        write_atomically(out, text)
    if json:
        print(json_text.dumps(decisions if tasks is None else dict(zip(tasks, decisions, strict=True))))
    elif not out:
        options.print_csv(text)


def pool(
    config: Annotated[Path, Argument(metavar="CONFIG", help="Names the data and the classifiers.")],
    out: options.Folder,
    overrides: options.Overrides = None,
) -> None:
    """Train and time classifiers, to make a pool."""
    from votesack._cli.terminal import say

    made = votesack.make_pool(config, out, overrides=overrides or [])
    say(f"Wrote members.csv and votes.csv to {out}: {len(made)} members, {made.examples:,} examples.")
