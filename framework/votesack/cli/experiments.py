"""Commands that run and report experiments."""

import json as json_text
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import votesack
from votesack.cli import options

_Stored = Annotated[Path, Argument(metavar="DIR", help="A folder that `run` wrote.")]
_Baseline = Annotated[
    str | None, Option(metavar="METHOD", help="What to compare with. [default: best single]")
]


def run(
    experiment: Annotated[Path, Argument(metavar="EXPERIMENT", help="A TOML, YAML or JSON file.")],
    out: options.Folder,
    overrides: options.Overrides = None,
    jobs: Annotated[int, Option(metavar="N", help="Processes to run in; -1 for one on each core.")] = 1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    root: Annotated[
        Path | None, Option(metavar="DIR", help="Where the config's paths start. [default: its folder]")
    ] = None,
    json: options.Json = False,
) -> None:
    """Run an experiment's grid, or what is missing of it."""
    runs = votesack.run(experiment, out, overrides=overrides or [], jobs=jobs, scheduler=scheduler, root=root)
    if json:
        print(json_text.dumps([run.flat() for run in runs], indent=2))
    else:
        _show(runs, out)
    if any(run.status == "failed" for run in runs):
        raise Exit(1)


def _show(runs: "list[votesack.Run]", out: Path) -> None:
    from votesack.cli.terminal import say, show_table
    from votesack.experiments.records import BUDGETS, is_scored, limits_text, title, varying

    def cell(value: Any, form: str) -> str:
        return "" if value is None else format(value, form) if isinstance(value, float) else str(value)

    def held_out(run: "votesack.Run") -> str:
        return (
            ""
            if run.result is None or run.heldout_value is None
            else run.result.reported_metric.formatted(run.heldout_value)
        )

    differing = varying(runs, but=(*BUDGETS, "train_size"))
    figure = "agreement" if any(run.heldout_stand_in for run in runs) else "accuracy"
    columns = {
        "pool": [run.pool for run in runs] if len({run.pool for run in runs}) > 1 else [],
        "run": [title(run, differing) for run in runs],
        ">budget": [limits_text(run.config) for run in runs],
        ">train size": [cell(run.config.get("train_size"), "") for run in runs],
        ">seed": [cell(run.config["seed"], "") for run in runs],
        ">cost": [cell(run.cost, ".4g") for run in runs],
        ">mean cost": [cell(run.spending if "mean_budget" in run.config else None, ".4g") for run in runs],
        ">error": ["" if is_scored(run) else cell(run.result and run.result.error, ".4g") for run in runs],
        f">held-out {figure}": ["" if is_scored(run) else cell(run.heldout_accuracy, ".2%") for run in runs],
        ">held-out score": [held_out(run) if is_scored(run) else "" for run in runs],
        ">held-out metric": [
            held_out(run) if "metric" in run.labels and not is_scored(run) else "" for run in runs
        ],
        ">answered": [cell(run.heldout_coverage, ".1%") for run in runs],
        "in place of the truth": [run.heldout_stand_in or "" for run in runs],
        "status": [f"{run.status}: {run.reason}" if run.reason else run.standing for run in runs],
        ">warnings": [cell(len(run.warnings) or None, "") for run in runs],
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    show_table(list(shown), zip(*shown.values(), strict=True))
    say()
    say(f"The table is in {out / 'results.csv'}. For plots: votesack report {out}")


def summary(
    folder: _Stored,
    baseline: _Baseline = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write it as .csv, .md or .tex.")] = None,
    json: options.Json = False,
) -> None:
    """Compare an experiment's methods, with intervals and tests."""
    from votesack.cli.terminal import say, show_table

    compared = votesack.summary(folder, baseline=baseline)
    if out:
        compared.save(out)
    if json:
        options.print_json(compared.model_dump(mode="json"))
        return
    for table in compared._tables():
        say(table.caption, "bold")
        show_table(table.titles, table.rows)
        say()
    for line in compared.notes + ([f"Wrote {out}"] if out else []):
        say(line)


def report(
    folder: _Stored,
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: DIR/report.html]")] = None,
    baseline: _Baseline = None,
    figures: Annotated[
        str | None, Option(metavar="svg|pdf|png", help="Also write each plot, to a folder beside the page.")
    ] = None,
) -> None:
    """Write an experiment's results as one HTML page."""
    from votesack.cli.terminal import say

    page = votesack.report(folder, out, baseline=baseline, figures=figures)
    say(f"Wrote {page}" + (f", and its plots in {page.with_name(f'{page.stem}-figures')}" if figures else ""))


def schema(config: Annotated[str, Argument(metavar="[experiment|pool|models]")] = "experiment") -> None:
    """Print the JSON Schema of config files."""
    print(json_text.dumps(votesack.schema(config), indent=2))  # type: ignore[arg-type]
