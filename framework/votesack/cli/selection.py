"""Commands that choose or score ensembles."""

import json as json_text
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import votesack
from votesack import defaults
from votesack.cli import options
from votesack.data.text import parse_number
from votesack.options import DATA_OPTIONS, OPTIONS


@options.with_flags(*OPTIONS)
def select(
    members: options.OptionalMembers = None,
    votes: options.Votes = None,
    truth: options.Truth = None,
    *,
    overrides: options.Overrides = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Save the ensemble, for `predict`.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw a promise's accuracy against coverage.")
    ] = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Find the most accurate ensemble within a budget."""
    from votesack.cli import results
    from votesack.cli import terminal as progress

    given = options.keywords(overrides, **flags)
    options.check_ensemble_and_plot(out, plot)
    if plot and given["promise"] is None:
        raise votesack.VotesackError(
            "--plot: it draws a --promise; for accuracy against cost, use `frontier`"
        )
    pool = _pool(members, votes, truth, given)
    with progress.shown() as report:
        result = votesack.select(pool, **given, progress=report)
    # Neither a closed pipe nor a failed write may lose the answer.
    try:
        if out:
            result.ensemble.save(out)
        if plot:
            from votesack.selection.plots import save_figure

            save_figure(votesack.plot_promise(result), plot)
    finally:
        options.print_json(result.model_dump(mode="json")) if json else results.show_result(result, pool)


@options.with_flags(*OPTIONS)
def frontier(
    members: options.OptionalMembers = None,
    votes: options.Votes = None,
    truth: options.Truth = None,
    target: Annotated[
        str | None,
        Option(metavar="VALUE|NAME", help="Find the cheapest ensemble that reaches this value or member."),
    ] = None,
    cascade: Annotated[bool, Option("--cascade", help="Find cascades, by their mean cost.")] = False,
    steps: Annotated[int | None, Option(metavar="N", help="The most budgets to try.")] = None,
    *,
    overrides: options.Overrides = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it, as .png, .svg or .pdf.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Save the --target's ensemble, or else the dearest.")
    ] = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Find the best ensemble at every budget."""
    from votesack.cli import results, terminal
    from votesack.cli import results as frontiers
    from votesack.cli import terminal as progress

    given = options.keywords(overrides, **flags)
    options.check_ensemble_and_plot(out, plot)
    pool = _pool(members, votes, truth, given, cascade=cascade)
    is_figure = parse_number(target.strip()) if target is not None and target not in pool.names else None
    if is_figure and is_figure.unit == "%" and pool.scores and not pool.scores.are_marks:
        raise votesack.VotesackError("--target: these scores are no pass rates, so give it in their own unit")
    goal = options.fraction_from(target or "", "--target") if is_figure else target
    with progress.shown() as report:
        found = votesack.frontier(pool, **given, target=goal, cascade=cascade, steps=steps, progress=report)
    try:
        if out:
            found[-1].ensemble.save(out)
        if plot:
            from votesack.selection.plots import save_figure

            save_figure(votesack.plot_frontier(found, pool), plot)
    finally:
        if json:
            options.print_json([result.model_dump(mode="json") for result in found])
        elif target is None:
            frontiers.show_frontier(found)
        else:
            results.show_result(found[0], pool, for_target=True)
    if plot and not json:
        terminal.say(f"The plot is in {plot}")


@options.with_flags("objective", "metric", *DATA_OPTIONS)
def score(
    members: options.Members,
    names: Annotated[list[str], Argument(metavar="NAME...", help="The ensemble's members.")],
    votes: options.Votes = None,
    truth: options.Truth = None,
    *,
    overrides: options.Overrides = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Fit a rule for the named members, and score it on the same rows."""
    from votesack.cli import results

    given = options.keywords(overrides, **flags)
    pool = _pool(members, votes, truth, given)
    scored = votesack.score(pool, _names(names, pool), **given)
    options.print_json(scored.model_dump(mode="json")) if json else results.show_score(scored, pool)


def _pool(
    members: Path | None,
    votes: Path | None,
    truth: Path | None,
    given: dict[str, Any],
    *,
    cascade: bool = False,
) -> "votesack.Pool":
    from votesack.io.pool import pool_and_settings

    pool, settings = pool_and_settings(members, votes, truth, cascade=cascade, **given)
    pool = pool.priced_for(settings.budget)
    given |= {key: _names(names, pool) for key in ("include", "exclude") if (names := getattr(settings, key))}
    return pool


def _names(given: list[str], pool: "votesack.Pool") -> list[str]:
    """A name may hold a comma itself, so only the others are taken for lists."""
    return [part for name in given for part in ([name] if name in pool.names else name.split(","))]


# MERGED Commands that show the maths and what is installed.

Size = Annotated[int, Argument(metavar="N", help="The ensemble's size.")]


@options.with_flags("missing")
def pnk(
    n: Size,
    provider: options.Provider = defaults.PROVIDER,
    members: options.MembersOption = None,
    votes: options.Votes = None,
    truth: options.Truth = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Show p(n,k): the chance of a right decision when k of n members are right."""
    from votesack.cli.terminal import show_table

    chosen = votesack.plugin.Provider.of(options.keywords(overrides, provider=provider)["provider"])
    table = votesack.pnk(n, chosen, members=members, votes=votes, truth=truth, **flags)
    if json:
        print(json_text.dumps(table.tolist()))
        return
    columns = {">k": list(map(str, range(n + 1))), f"p({n},k)": [f"{chance:.10g}" for chance in table]}
    if (errors := chosen.standard_error(n)) is not None:
        columns["standard error"] = [f"{error:.2g}" for error in errors]
    show_table(list(columns), zip(*columns.values(), strict=True))


@options.with_flags("missing")
def theory(
    n: Size,
    provider: options.Provider = defaults.PROVIDER_IN_THEORY,
    a: Annotated[float | None, Option("--a", help="Accuracies follow Beta(a, b).")] = None,
    b: Annotated[float | None, Option("--b", help="Without a and b, the law is fitted to --members.")] = None,
    members: options.MembersOption = None,
    votes: options.Votes = None,
    truth: options.Truth = None,
    accuracy: Annotated[float | None, Option(help="Show the chance of beating this accuracy.")] = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Show the mean and variance of a random ensemble's accuracy."""
    from votesack.cli.terminal import show_table

    given = options.keywords(overrides, provider=provider, a=a, b=b, accuracy=accuracy, **flags)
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
    rows = [(label, f"{figure:.10g}") for label, figure in figures.items() if figure is not None]
    show_table([f"accuracy of {n} members from Beta({found.a:.4g}, {found.b:.4g})", ""], rows)


def plugins(json: options.Json = False) -> None:
    """List every installed kind with its options, and every plugin that failed."""
    from votesack.cli.terminal import say, show_table

    found = votesack.plugins()
    kinds: list[dict[str, Any]] = [
        {
            "role": entry.role,
            "kind": entry.kind,
            "package": entry.package,
            "version": entry.version,
            "summary": (entry.component.__doc__ or "").strip().partition("\n")[0],
            "options": [name for name in entry.component.model_fields if name != "kind"],
        }
        for entry in found.kinds
    ]
    if json:
        print(json_text.dumps({"kinds": kinds, "failures": list(map(asdict, found.failures))}, indent=2))
        return
    rows = [(kind["role"], kind["kind"], kind["package"], ", ".join(kind["options"])) for kind in kinds]
    show_table(["interface", "kind", "package", "options"], rows)
    for failure in found.failures:
        say(f"failed: {failure.plugin} (package {failure.package}): {failure.cause}", "red")


def warm() -> None:
    """Compile and cache every kernel now, such as while an image is built."""
    votesack.warm()
    print("The kernels are compiled.")
