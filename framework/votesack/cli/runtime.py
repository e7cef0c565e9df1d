"""Commands that use a saved ensemble, or make a pool."""

import gc
import json as json_text
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import votesack
from votesack import defaults
from votesack.cli import options
from votesack.defaults import METRIC_FOR_MARKS
from votesack.options import OPTIONS

if TYPE_CHECKING:
    from votesack.runtime.record import Recording


def predict(
    ensemble: options.SavedEnsemble,
    answers: Annotated[
        Path | None, Argument(metavar="VOTES", help="The members' answers on new rows.")
    ] = None,
    votes: Annotated[Path | None, Option(metavar="FILE", help="The same as VOTES.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the CSV here instead.")] = None,
    proba: Annotated[
        bool, Option("--proba", help="Add a column p_LABEL with each label's probability.")
    ] = False,
    trace: Annotated[
        bool, Option("--trace", help="Add the rows' ids, and each decision's confidence and cost.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Apply a saved ensemble to new votes, and print CSV."""
    from votesack.io.outputs import POINTS, PREDICTIONS, csv_text

    source = answers or votes
    if source is None or (answers and votes):
        raise votesack.VotesackError("name one votes table: votesack predict ENSEMBLE VOTES")
    service = votesack.load(ensemble).service
    output = POINTS if service.takes_points else PREDICTIONS
    if out:
        output.check(out, source)
    new_batch, transcript = service.from_table(source)
    served = service.run(new_batch(metered=trace))
    labels, is_long = served.labels(), bool(transcript and transcript.is_long)
    columns: dict[str, Any] = dict(transcript.ids) if transcript and (is_long or trace or proba) else {}
    if service.takes_points:
        columns |= {axis: [point and point[place] for point in labels] for place, axis in enumerate("xy")}
    else:
        columns["prediction"] = labels
    if trace:
        decisions = served.decisions()
        for part in ("confidence", "deferred", "asked", "cost"):
            columns[part] = [getattr(decision, part) for decision in decisions]
    if proba:
        chances = service.probabilities(new_batch).T.tolist()
        columns |= {f"p_{label}": column for label, column in zip(service.labels, chances, strict=True)}
    if service.serves_whole and not trace:
        columns["member"] = served.batch.decoded(served.values)
    if trace:
        # These come last, so that the columns before them keep their places.
        columns["member"] = [decision.member for decision in decisions]
        columns["problems"] = [decision.problems for decision in decisions]
    rows = list(zip(*columns.values(), strict=True))
    text = csv_text([list(columns), *rows])
    if out:
        output.write(out, text)
    if json and (trace or proba):
        options.print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif json:
        print(json_text.dumps(dict(zip(columns["task"], labels, strict=True)) if is_long else labels))
    elif not out:
        options.print_csv(text)


def evaluate(
    ensemble: options.SavedEnsemble,
    votes: Annotated[
        Path, Argument(metavar="VOTES", help="The members' answers on new rows, with or without truths.")
    ],
    truth: options.Truth = None,
    metric: Annotated[
        str | None, Option(metavar="KIND", help="[default: the one that it was chosen for]")
    ] = None,
    weights: Annotated[str | None, Option(metavar="COLUMN", help=OPTIONS["weights"].meaning)] = None,
    groups: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that marks related examples.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Also give the results for each value of this column.")
    ] = None,
    overrides: options.Overrides = None,
    fail_under: Annotated[
        str | None, Option(metavar="ACCURACY", help="Exit with 1 if the accuracy, or mean score, is lower.")
    ] = None,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help="Exit with 1 if anything has moved.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Run a saved ensemble, unchanged, on new rows, and say what has moved."""
    from votesack.cli import results as evaluations

    least = None if fail_under is None else options.fraction_from(fail_under, "--fail-under")
    loaded = votesack.load(ensemble)
    is_scored = loaded.service.serves_whole
    is_share = not is_scored or bool(loaded.expected and loaded.expected.metric["kind"] == METRIC_FOR_MARKS)
    if least is not None and is_share and not 0 <= least <= 1:
        raise votesack.VotesackError("--fail-under: should be from 0 to 1, or a percentage like 90%")
    if not is_share and "%" in (fail_under or ""):
        raise votesack.VotesackError(
            "--fail-under: these scores are no pass rates, so give it in their own unit"
        )
    found = loaded.evaluate(
        votes,
        truth=truth,
        by=by,
        **options.keywords(overrides, metric=metric, weights=weights, groups=groups),
    )
    if json:
        options.print_json(found.model_dump(mode="json"))
    else:
        evaluations.show_evaluation(found, loaded, by)
    if least is not None and not found.checked:
        raise votesack.VotesackError(
            f"--fail-under: it needs {'scores' if is_scored else 'truths'}, and the votes have none"
        )
    if (least is not None and (found.accuracy or 0) < least) or (fail_on_drift and found.drift):
        raise Exit(1)


def pool(
    config: Annotated[Path, Argument(metavar="CONFIG", help="Names the data and the classifiers.")],
    out: options.Folder,
    overrides: options.Overrides = None,
) -> None:
    """Train and time classifiers, to make a pool."""
    from votesack.cli.terminal import say

    made = votesack.make_pool(config, out, overrides=overrides or [])
    say(f"Wrote members.csv and votes.csv to {out}: {len(made)} members, {made.examples:,} examples.")


# MERGED The commands that ask real members.

_Config = Annotated[Path, Argument(metavar="CONFIG", help="How each member is called. It may run code.")]
_Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Change the config, like members.small.concurrency=32."),
]


def record(
    config: _Config,
    data: Annotated[Path, Argument(metavar="DATA", help="Prompts or conversations, perhaps with truths.")],
    out: options.Folder,
    max_spend: Annotated[
        str | None, Option(metavar="AMOUNT", help="The most that this run may spend, in the prices' unit.")
    ] = None,
    overrides: _Overrides = None,
) -> None:
    """Ask each member about each row, to make a pool."""
    from votesack.cli.terminal import status_line
    from votesack.runtime.record import recording

    cap = None if max_spend is None else options.number_from(max_spend, "--max-spend")
    with (
        status_line() as show,
        recording(config, data, out, cap, overrides or [], lambda now: show(f"Recording: {now}")) as done,
    ):
        pass
    _show(done, out)
    if done.progress.failed_calls:
        raise Exit(1)


def serve(
    ensemble: options.SavedEnsemble,
    config: _Config,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but a loopback address needs --api-key-env.")
    ] = defaults.HOST,
    port: Annotated[int, Option(metavar="N", help="With 0, any that is free.")] = defaults.PORT,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds the key which clients must send.")
    ] = None,
    log: Annotated[
        Path | None, Option(metavar="FILE", help="Add each decision to this .jsonl file, for `evaluate`.")
    ] = None,
    log_prompts: Annotated[
        bool, Option("--log-prompts", help="Let the log and the terminal hold users' text.")
    ] = False,
    log_columns: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Without that, the keys of `metadata` to log.")
    ] = None,
    workers: Annotated[int, Option(metavar="N", help="Processes.")] = 1,
    mean_budget: Annotated[
        str | None, Option(metavar="COST", help="Warn above this mean cost. [default: the ensemble's budget]")
    ] = None,
    max_body: Annotated[int, Option(metavar="BYTES", help="Refuse larger requests.")] = defaults.MAX_BODY,
    max_open: Annotated[
        int, Option(metavar="N", help="Refuse requests beyond so many open ones in a worker.")
    ] = defaults.MAX_OPEN,
    overrides: _Overrides = None,
) -> None:
    """Serve an ensemble behind OpenAI's chat-completions API."""
    # Other commands end soon, and so collect garbage rarely. This is Python's own threshold, as of 3.13.
    gc.set_threshold(2_000)
    votesack.serve(
        ensemble,
        config,
        host=host,
        port=port,
        api_key_env=api_key_env,
        log=log,
        log_prompts=log_prompts,
        log_columns=[name for names in log_columns or () for name in names.split(",")],
        workers=workers,
        mean_budget=None if mean_budget is None else options.number_from(mean_budget, "--mean-budget"),
        max_body=max_body,
        max_open=max_open,
        overrides=overrides or [],
    )


def _show(done: "Recording", out: Path) -> None:
    from votesack.cli.terminal import say, show_notes, show_table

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
