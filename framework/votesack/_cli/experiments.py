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
        print(json_text.dumps([it.flat() for it in runs], indent=2))
    else:
        _show(runs, out)
    if any(it.status == "failed" for it in runs):
        raise Exit(1)


def _show(runs: "list[votesack.Run]", out: Path) -> None:
    from votesack._cli.terminal import say, show_table

    def cell(value: Any, form: str) -> str:
        return "" if value is None else format(value, form) if isinstance(value, float) else str(value)

    columns = {
        "pool": [it.pool for it in runs] if len({it.pool for it in runs}) > 1 else [],
        "run": [it._title for it in runs],
        ">budget": [cell(it.config.get("budget"), "g") for it in runs],
        ">train size": [cell(it.config.get("train_size"), "") for it in runs],
        ">seed": [cell(it.config["seed"], "") for it in runs],
        ">cost": [cell(it.cost, ".4g") for it in runs],
        ">error": [cell(it.result and it.result.error, ".4g") for it in runs],
        ">held-out accuracy": [cell(it.heldout_accuracy, ".2%") for it in runs],
        "status": [f"{it.status}: {it.reason}" if it.reason else it.status for it in runs],
        ">warnings": [cell(len(it.warnings) or None, "") for it in runs],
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
