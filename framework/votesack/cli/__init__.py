"""The command line. It parses and prints; whatever it can do, one Python call can do.

Commands import the rest of the package when they run, so that `--help` stays instant.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

from typer import Exit, Option

import votesack
from votesack.cli import ensembles, experiments, pools, terminal
from votesack.cli.terminal import Command, app, main

__all__ = ["app", "main"]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"votesack {version('votesack')}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the most accurate voting ensemble within a budget."""


def plugins(json: terminal.Json = False) -> None:
    """List every installed kind with its options, and every plugin that failed."""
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
        terminal.print_json({"kinds": kinds, "failures": list(map(asdict, found.failures))})
        return
    terminal.show_table(
        {
            "interface": kind["role"],
            "kind": kind["kind"],
            "package": kind["package"],
            "options": ", ".join(kind["options"]),
        }
        for kind in kinds
    )
    for failure in found.failures:
        terminal.say(f"failed: {failure.plugin} (package {failure.package}): {failure.cause}", "red")


def warm() -> None:
    """Compile and cache every kernel now, such as while an image is built."""
    votesack.warm()
    print("The kernels are compiled.")


_COMMANDS: dict[Callable[..., None], type[Command]] = {
    ensembles.select: terminal.SectionedCommand,
    ensembles.frontier: terminal.SectionedCommand,
    ensembles.score: Command,
    ensembles.predict: Command,
    ensembles.evaluate: Command,
    pools.record: terminal.RecordingCommand,
    ensembles.serve: terminal.RecordingCommand,
    pools.collect: Command,
    pools.truth: Command,
    pools.pool: terminal.ConfigCommand,
    experiments.run: terminal.ConfigCommand,
    experiments.summary: terminal.ConfigCommand,
    experiments.report: terminal.ConfigCommand,
    experiments.schema: terminal.ConfigCommand,
    ensembles.pnk: Command,
    ensembles.theory: Command,
    plugins: Command,
    warm: Command,
}
for _function, _class in _COMMANDS.items():
    app.command(cls=_class)(_function)
