"""Commands that run and report experiments."""

import json as json_text
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import votesack
from votesack._cli import options


def run(
    experiment: Annotated[Path, Argument(metavar="EXPERIMENT", help="A TOML, YAML or JSON file.")],
    out: options.Folder,
    overrides: options.Overrides = None,
    jobs: Annotated[int, Option(metavar="N", help="Processes to run in; -1 for one on each core.")] = 1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    json: options.Json = False,
) -> None:
    """Run an experiment's grid, or what is missing of it."""
    runs = votesack.run(experiment, out, overrides=overrides or [], jobs=jobs, scheduler=scheduler)
    if json:
        print(json_text.dumps([run.flat() for run in runs], indent=2))
    else:
        _show(runs, out)
    if any(run.status == "failed" for run in runs):
        raise Exit(1)


def _show(runs: "list[votesack.Run]", out: Path) -> None:
    from votesack._cli.terminal import say, show_table

    def cell(value: Any, form: str) -> str:
        return "" if value is None else format(value, form) if isinstance(value, float) else str(value)

    columns = {
        "pool": [run.pool for run in runs] if len({run.pool for run in runs}) > 1 else [],
        "run": [run._title for run in runs],
        ">budget": [cell(run.config.get("budget"), "g") for run in runs],
        ">train size": [cell(run.config.get("train_size"), "") for run in runs],
        ">seed": [cell(run.config["seed"], "") for run in runs],
        ">cost": [cell(run.cost, ".4g") for run in runs],
        ">error": [cell(run.result and run.result.error, ".4g") for run in runs],
        ">held-out accuracy": [cell(run.heldout_accuracy, ".2%") for run in runs],
        "status": [f"{run.status}: {run.reason}" if run.reason else run._standing for run in runs],
        ">warnings": [cell(len(run.warnings) or None, "") for run in runs],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    show_table(list(shown), zip(*shown.values(), strict=True))
    say()
    say(f"The table is in {out / 'results.csv'}. For plots: votesack report {out}")


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder that `run` wrote.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: DIR/report.html]")] = None,
) -> None:
    """Write an experiment's results as one HTML page."""
    from votesack._cli.terminal import say

    say(f"Wrote {votesack.report(folder, out)}")


def schema(config: Annotated[str, Argument(metavar="[experiment|pool]")] = "experiment") -> None:
    """Print the JSON Schema of config files."""
    print(json_text.dumps(votesack.schema(config), indent=2))  # type: ignore[arg-type]
