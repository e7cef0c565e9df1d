"""Commands that run and report experiments."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import votesack
from votesack.cli.terminal import Folder, Json, Overrides, flag, print_json, print_result, say, show_table

_Stored = Annotated[Path, Argument(metavar="DIR", help="A folder that `run` wrote.")]
_Baseline = Annotated[
    str | None, Option(metavar="METHOD", help="What to compare with. [default: best single]")
]


def run(
    experiment: Annotated[Path, Argument(metavar="EXPERIMENT", help="A TOML, YAML or JSON file.")],
    out: Folder,
    overrides: Overrides = None,
    jobs: int = flag("N", "Processes to run in; -1 for one on each core.", 1),
    scheduler: str | None = flag("ADDRESS", "Run on this Dask cluster."),
    root: Path | None = flag("DIR", "Where the config's paths start. [default: its folder]"),
    json: Json = False,
) -> None:
    """Run an experiment's grid, or what is missing of it."""
    runs = votesack.run(experiment, out, overrides=overrides or [], jobs=jobs, scheduler=scheduler, root=root)
    if json:
        print_json([run.flat() for run in runs])
    else:
        _show_runs(runs)
        say()
        say(f"The table is in {out / 'results.csv'}. For plots: votesack report {out}")
    if any(run.status == "failed" for run in runs):
        raise Exit(1)


def _show_runs(runs: "list[votesack.Run]") -> None:
    from votesack.experiments.records import BUDGETS, cell, is_scored, limits_text, title, value_cell, varying

    differing = varying(runs, but=(*BUDGETS, "train_size"))
    has_pools = len({run.pool for run in runs}) > 1
    figure = "agreement" if any(run.heldout_stand_in for run in runs) else "accuracy"

    def row(run: "votesack.Run") -> dict[str, str]:
        scored, held_out = is_scored(run), value_cell(run, run.heldout_value)
        return {
            "pool": run.pool if has_pools else "",
            "run": title(run, differing),
            ">budget": limits_text(run.config),
            ">train size": cell(run.config.get("train_size")),
            ">seed": cell(run.config["seed"]),
            ">cost": cell(run.cost, ".4g"),
            ">mean cost": "" if run.config.get("mean_budget") is None else cell(run.spending, ".4g"),
            ">error": "" if scored else cell(run.result and run.result.error, ".4g"),
            f">held-out {figure}": "" if scored else cell(run.heldout_accuracy, ".2%"),
            ">held-out score": held_out if scored else "",
            ">held-out metric": held_out if "metric" in run.labels and not scored else "",
            ">answered": cell(run.heldout_coverage, ".1%"),
            "in place of the truth": cell(run.heldout_stand_in),
            "status": f"{run.status}: {run.reason}" if run.reason else run.standing,
            ">warnings": cell(len(run.warnings) or None),
        }

    show_table(map(row, runs))


def summary(
    folder: _Stored,
    baseline: _Baseline = None,
    out: Path | None = flag("FILE", "Also write it as .csv, .md or .tex."),
    json: Json = False,
) -> None:
    """Compare an experiment's methods, with intervals and tests."""
    compared = votesack.summary(folder, baseline=baseline)
    if out:
        compared.save(out)
    print_result(compared, as_json=json)
    if out and not json:
        say(f"Wrote {out}")


def report(
    folder: _Stored,
    out: Path | None = flag("FILE", "[default: DIR/report.html]"),
    baseline: _Baseline = None,
    figures: str | None = flag("svg|pdf|png", "Also write each plot, to a folder beside the page."),
) -> None:
    """Write an experiment's results as one HTML page."""
    page = votesack.report(folder, out, baseline=baseline, figures=figures)
    say(f"Wrote {page}" + (f", and its plots in {page.with_name(f'{page.stem}-figures')}" if figures else ""))


def schema(config: Annotated[str, Argument(metavar="[experiment|pool|models]")] = "experiment") -> None:
    """Print the JSON Schema of config files."""
    print_json(votesack.schema(config))  # type: ignore[arg-type]
