"""Commands that show the maths and what is installed."""

import json as json_text
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument

import votesack
from votesack._cli import options

Size = Annotated[int, Argument(metavar="N", help="The ensemble's size.")]


def pnk(
    n: Size,
    provider: options.Provider = "majority",
    members: options.MembersOption = None,
    votes: options.Votes = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Show p(n,k): the chance of a right decision when k of n members are right."""
    from votesack._cli.terminal import show_table

    table = votesack.pnk(n, members=members, votes=votes, **options.keywords(overrides, provider=provider))
    if json:
        print(json_text.dumps(table.tolist()))
    else:
        show_table([">k", f"p({n},k)"], [(str(k), f"{chance:.10g}") for k, chance in enumerate(table)])


def plugins(json: options.Json = False) -> None:
    """List every installed kind with its options, and every plugin that failed."""
    from votesack._cli.terminal import say, show_table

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
