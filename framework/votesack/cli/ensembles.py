"""Commands that choose, score and use ensembles."""

import gc
import logging
from collections.abc import Callable
from io import StringIO
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import votesack
from votesack import defaults
from votesack.cli import terminal
from votesack.cli.terminal import Json, flag, keywords, print_json, say, show_table, switch, with_flags
from votesack.errors import VotesackError
from votesack.options import DATA_OPTIONS, OPTIONS

_Members = Annotated[
    Path | None,
    Argument(metavar="[MEMBERS]", help="A table with name, cost and accuracy. With votes it is optional."),
]
_Ensemble = Annotated[Path, Argument(metavar="ENSEMBLE", help="A file from `select --out`.")]
_Against = Annotated[
    str | None, Option(metavar="NAME", help="The member that --report compares with. [default: the best]")
]
_Size = Annotated[int, Argument(metavar="N", help="The ensemble's size.")]
_Provider = Annotated[str, Option(metavar="KIND", help="Where p(n,k) comes from.")]


@with_flags(*OPTIONS)
def select(
    members: _Members = None,
    votes: terminal.Votes = None,
    truth: terminal.Truth = None,
    *,
    overrides: terminal.Overrides = None,
    out: Path | None = flag("FILE", "Save the ensemble, for `predict`."),
    plot: Path | None = flag("FILE", "Draw a promise's accuracy against coverage."),
    report: terminal.Report = None,
    against: _Against = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Find the most accurate ensemble within a budget."""
    given = keywords(overrides, **flags)
    files = _Outputs(out, plot, report)
    if plot and given["promise"] is None:
        raise VotesackError("--plot: it draws a --promise; for accuracy against cost, use `frontier`")
    pool = _pool(members, votes, truth, given)
    with terminal.search_progress() as progress:
        result = votesack.select(pool, **given, report=files.page, against=against, progress=progress)
    files.finish(result, lambda: votesack.plot_promise(result), as_json=json)


@with_flags(*OPTIONS)
def frontier(
    members: _Members = None,
    votes: terminal.Votes = None,
    truth: terminal.Truth = None,
    target: str | None = flag("VALUE|NAME", "Find the cheapest ensemble that reaches this value or member."),
    cascade: bool = switch("--cascade", "Find cascades, by their mean cost."),
    steps: int | None = flag("N", "The most budgets to try."),
    *,
    overrides: terminal.Overrides = None,
    plot: Path | None = flag("FILE", "Draw it, as .png, .svg or .pdf."),
    out: Path | None = flag("FILE", "Save the --target's ensemble, or else the most expensive."),
    report: terminal.Report = None,
    against: _Against = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Find the best ensemble at every budget."""
    from votesack.data.text import parse_number

    given = keywords(overrides, **flags)
    files = _Outputs(out, plot, report)
    pool = _pool(members, votes, truth, given, cascade=cascade)
    figure = parse_number(target.strip()) if target is not None and target not in pool.names else None
    if figure and figure.unit == "%" and pool.scores and not pool.scores.are_marks:
        raise VotesackError("--target: these scores are no pass rates, so give it in their own unit")
    goal = terminal.fraction_from(target or "", "--target") if figure else target
    given |= {"target": goal, "cascade": cascade, "steps": steps}
    with terminal.search_progress() as progress:
        found = votesack.frontier(pool, **given, report=files.page, against=against, progress=progress)
    files.finish(found, lambda: votesack.plot_frontier(found, pool), as_json=json)
    if report and out and target is None:
        logging.getLogger("votesack").warning(
            "`out` has the most expensive ensemble, which the page may not be about. Give a `target` to both."
        )


@with_flags("objective", "metric", *DATA_OPTIONS)
def score(
    members: Annotated[Path, Argument(metavar="MEMBERS", help="A table with name, cost and accuracy.")],
    names: Annotated[list[str], Argument(metavar="NAME...", help="The ensemble's members.")],
    votes: terminal.Votes = None,
    truth: terminal.Truth = None,
    *,
    overrides: terminal.Overrides = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Fit a rule for the named members, and score it on the same rows."""
    given = keywords(overrides, **flags)
    pool = _pool(members, votes, truth, given)
    scored = votesack.score(pool, _names(names, pool), **given)
    terminal.print_result(scored, as_json=json)


def _pool(
    members: Path | None, votes: Path | None, truth: Path | None, given: dict[str, Any], cascade: bool = False
) -> "votesack.Pool":
    """Read the pool, and split the lists of its members' names in `given`."""
    from votesack.io.pool import pool_and_settings

    pool, settings = pool_and_settings(members, votes, truth, cascade=cascade, **given)
    pool = pool.priced_for(settings.budget)
    given |= {key: _names(names, pool) for key in ("include", "exclude") if (names := getattr(settings, key))}
    return pool


def _names(given: list[str], pool: "votesack.Pool") -> list[str]:
    """Members' names, split at commas. A name of the pool stays whole, since it may hold a comma itself."""
    return [part for name in given for part in ([name] if name in pool.names else name.split(","))]


class _Outputs:
    """A command's files. One that cannot be written is refused before the work, so that none is lost."""

    def __init__(self, ensemble: Path | None, plot: Path | None, report: Path | None = None) -> None:
        from votesack.io import outputs
        from votesack.selection.page import check_page

        self._ensemble, self._plot, self._report = ensemble, plot, report
        # The page waits here, since a failure to write it must not cost the ensemble.
        self.page = report and StringIO()
        check_page(report)
        if ensemble:
            outputs.ENSEMBLE.check(ensemble)
        if plot:
            outputs.PLOT.check(plot)
            if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
                raise VotesackError("--plot: the name must end in .png, .svg or .pdf")

    def finish(self, result: Any, draw: Callable[[], Any], *, as_json: bool) -> None:
        """Write and print. Neither a failed write nor a closed pipe keeps the other from happening."""
        from votesack.io import outputs

        try:
            if self._ensemble:
                (result[-1] if isinstance(result, list) else result).ensemble.save(self._ensemble)
            if self._plot:
                from votesack.selection.plots import save_figure

                save_figure(draw(), self._plot)
            if self._report and self.page:
                outputs.REPORT.write(self._report, self.page.getvalue())
        finally:
            terminal.print_result(result, as_json=as_json)
        for name, path in (("plot", self._plot), ("report", self._report)):
            if path and not as_json:
                say(f"The {name} is in {path}")


def predict(
    ensemble: _Ensemble,
    answers: Path | None = Argument(None, metavar="VOTES", help="The members' answers on new rows."),
    votes: Path | None = flag("FILE", "The same as VOTES."),
    out: Path | None = flag("FILE", "Write the CSV here instead."),
    proba: bool = switch("--proba", "Add a column p_LABEL with each label's probability."),
    trace: bool = switch("--trace", "Add the rows' ids, and each decision's confidence and cost."),
    json: Json = False,
) -> None:
    """Apply a saved ensemble to new votes, and print CSV."""
    from votesack.io.outputs import POINTS, PREDICTIONS, csv_text

    source = answers or votes
    if source is None or (answers and votes):
        raise VotesackError("name one votes table: votesack predict ENSEMBLE VOTES")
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
        print_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif json:
        print(dumps(dict(zip(columns["task"], labels, strict=True)) if is_long else labels))
    elif not out:
        terminal.print_csv(text)


def evaluate(
    ensemble: _Ensemble,
    votes: Path = Argument(metavar="VOTES", help="The members' answers on new rows, with or without truths."),
    truth: terminal.Truth = None,
    metric: str | None = flag("KIND", "[default: the one that it was chosen for]"),
    weights: str | None = flag("COLUMN", OPTIONS["weights"].meaning),
    groups: str | None = flag("COLUMN", "The column that marks related examples."),
    by: str | None = flag("COLUMN", "Also give the results for each value of this column."),
    reference: str | None = flag("NAME", "Measure agreement with this member, in place of the truth."),
    overrides: terminal.Overrides = None,
    fail_under: str | None = flag("ACCURACY", "Exit with 1 if the accuracy, or mean score, is lower."),
    fail_on_drift: bool = switch(
        "--fail-on-drift", "Exit with 1 if anything has moved, or a requirement is broken."
    ),
    json: Json = False,
) -> None:
    """Run a saved ensemble, unchanged, on new rows, and say what has moved."""
    least = None if fail_under is None else terminal.fraction_from(fail_under, "--fail-under")
    loaded = votesack.load(ensemble)
    is_scored = loaded.service.serves_whole
    metric_kind = loaded.expected and loaded.expected.metric["kind"]
    is_share = not is_scored or metric_kind == defaults.METRIC_FOR_MARKS
    if least is not None and is_share and not 0 <= least <= 1:
        raise VotesackError("--fail-under: should be from 0 to 1, or a percentage like 90%")
    if not is_share and "%" in (fail_under or ""):
        raise VotesackError("--fail-under: these scores are no pass rates, so give it in their own unit")
    given = keywords(overrides, metric=metric, weights=weights, groups=groups)
    found = loaded.evaluate(votes, truth=truth, by=by, reference=reference, **given)
    terminal.print_result(found, as_json=json)
    if least is not None and not found.checked:
        needed = "scores" if is_scored else "truths"
        raise VotesackError(f"--fail-under: it needs {needed}, and the votes have none")
    if (least is not None and (found.accuracy or 0) < least) or (fail_on_drift and found.drift):
        raise Exit(1)


def serve(
    context: Context,
    ensemble: Path = Argument(metavar="[ENSEMBLE]", help="A file from `select --out`; none with --promise."),
    config: Path | None = Argument(
        None, metavar="CONFIG", help="How each member is called. It may run code."
    ),
    reference: str | None = flag("NAME", "The member that you trust. Audits compare with it."),
    promise: str | None = flag(
        "SHARE", "Start as --reference, and learn to give this share of its answers for less."
    ),
    audit: str | None = flag("SHARE", "Put this share of the requests to all members, after the reply."),
    out: Path | None = flag("DIR", "The folder for the audits, what is learned, and the state."),
    on_defer: str | None = flag("NAME", "The member that answers what the ensemble's promise defers."),
    host: str = flag("ADDRESS", "Any but a loopback address needs --api-key-env.", defaults.HOST),
    port: int = flag("N", "With 0, any that is free.", defaults.PORT),
    api_key_env: str | None = flag("NAME", "The variable that holds the key which clients must send."),
    log: Path | None = flag("FILE", "Add each decision to this .jsonl file, for `evaluate`."),
    log_prompts: bool = switch("--log-prompts", "Let the log, the audits and the terminal hold users' text."),
    log_columns: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Without that, the keys of `metadata` to log.")
    ] = None,
    workers: int = flag("N", "Processes.", 1),
    mean_budget: str | None = flag("COST", "The mean cost to hold. [default: the ensemble's budget]"),
    max_body: int = flag("BYTES", "Refuse larger requests.", defaults.MAX_BODY),
    max_open: int = flag("N", "Refuse requests beyond so many open ones in a worker.", defaults.MAX_OPEN),
    sticky: Annotated[bool, Option(help="Keep a conversation with its member.")] = True,
    overrides: terminal.ModelsOverrides = None,
) -> None:
    """Serve an ensemble behind OpenAI's API; or start as one member, and learn to be cheaper."""
    # Other commands end soon, and so collect garbage rarely. This is Python's own threshold, as of 3.13.
    gc.set_threshold(2_000)
    # Each flag is the keyword of the same name.
    given: dict[str, Any] = context.params | {
        "log_columns": [name for names in log_columns or () for name in names.split(",")],
        "mean_budget": None if mean_budget is None else terminal.number_from(mean_budget, "--mean-budget"),
        "overrides": overrides or [],
    }
    for name, share in (("promise", promise), ("audit", audit)):
        given[name] = None if share is None else terminal.fraction_from(share, f"--{name}")
    if config is None:
        given |= {"ensemble": None, "config": ensemble}
    votesack.serve(**given)


def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of `serve --out`.")],
    report: terminal.Report = None,
    json: Json = False,
) -> None:
    """Say what a gateway serves, how well it agrees, what it has saved, and why it changed."""
    found = votesack.status(folder, report=report)
    terminal.print_result(found, as_json=json)
    if report and not json:
        say(f"The report is in {report}")


@with_flags("labels", "match", "weights", "groups")
def redundancy(
    votes: Annotated[Path, Argument(metavar="VOTES", help="A crowd's labels. A blank was not asked for.")],
    truth: terminal.Truth = None,
    most: int | None = flag("N", "The most labels to look at. [default: what nine items in ten have]"),
    *,
    plot: Path | None = flag("FILE", "Draw it, as .png, .svg or .pdf."),
    json: Json = False,
    **flags: Any,
) -> None:
    """Show a crowd's accuracy against the number of labels for each item."""
    files = _Outputs(None, plot)
    found = votesack.redundancy(votes, truth, most=most, **keywords(None, **flags))
    files.finish(found, lambda: votesack.plot_redundancy(found), as_json=json)


@with_flags("missing")
def pnk(
    n: _Size,
    provider: _Provider = defaults.PROVIDER,
    members: terminal.MembersOption = None,
    votes: terminal.Votes = None,
    truth: terminal.Truth = None,
    overrides: terminal.Overrides = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Show p(n,k): the chance of a right decision when k of n members are right."""
    chosen = votesack.plugin.Provider.of(keywords(overrides, provider=provider)["provider"])
    table = votesack.pnk(n, chosen, members=members, votes=votes, truth=truth, **flags)
    if json:
        print(dumps(table.tolist()))
        return
    errors = chosen.standard_error(n)
    show_table(
        {
            ">k": str(k),
            f"p({n},k)": f"{chance:.10g}",
            "standard error": "" if errors is None else f"{errors[k]:.2g}",
        }
        for k, chance in enumerate(table)
    )


@with_flags("missing")
def theory(
    n: _Size,
    provider: _Provider = defaults.PROVIDER_IN_THEORY,
    a: Annotated[float | None, Option("--a", help="Accuracies follow Beta(a, b).")] = None,
    b: Annotated[float | None, Option("--b", help="Without a and b, the law is fitted to --members.")] = None,
    members: terminal.MembersOption = None,
    votes: terminal.Votes = None,
    truth: terminal.Truth = None,
    accuracy: Annotated[float | None, Option(help="Show the chance of beating this accuracy.")] = None,
    overrides: terminal.Overrides = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Show the mean and variance of a random ensemble's accuracy."""
    given = keywords(overrides, provider=provider, a=a, b=b, accuracy=accuracy, **flags)
    found = votesack.theory(n, members=members, votes=votes, truth=truth, **given)
    if json:
        print(found.model_dump_json(indent=2))
        return
    figures = {
        "mean": found.mean,
        "variance": found.variance,
        "limit F(mu)": found.limit,
        "the paper's variance bound": found.variance_bound,
        f"chance to beat {found.accuracy}": found.chance,
    }
    title = f"accuracy of {n} members from Beta({found.a:.4g}, {found.b:.4g})"
    show_table({title: label, "": f"{value:.10g}"} for label, value in figures.items() if value is not None)
