"""The command line. It parses and prints; whatever it can do, one Python call can do.

Commands import the rest of the package when they run, so that `--help` stays instant.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import votesack
from votesack.cli import ensembles, experiments, pools, terminal
from votesack.cli.terminal import Command, app, main

__all__ = ["app", "main"]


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


def _add(kind: type[Command], *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(cls=kind)(command)


_add(terminal.SectionedCommand, ensembles.select, ensembles.frontier)
_add(Command, ensembles.score, ensembles.predict, ensembles.evaluate)
_add(terminal.RecordingCommand, pools.record, pools.label, ensembles.serve)
_add(Command, ensembles.status, pools.collect, pools.truth, ensembles.redundancy)
_add(terminal.ConfigCommand, pools.pool, experiments.run, experiments.summary)
_add(terminal.ConfigCommand, experiments.report, experiments.schema)
_add(Command, ensembles.pnk, ensembles.theory, plugins, warm)
