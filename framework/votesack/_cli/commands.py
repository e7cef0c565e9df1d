"""What typer's commands lack: flags in their messages, and help in sections."""

from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from votesack._api.options import OPTIONS
from votesack._cli.messages import Spelling, messages

_SECTIONS = {
    "Common options": ("votes", "budget", "mean_budget", "target", "cascade", "out", "json", "help"),
    "What to aim for": ("metric", "promise", "quorum"),
    "Who may be chosen": ("max_members", "include", "exclude", "constraints"),
    "Reading the votes": ("inputs", "labels", "match", "missing", "evidence", "weights"),
    "Where the truth comes from": ("truth", "infer_truth", "reference"),
    "The estimate for new examples": ("estimate", "folds", "groups", "time"),
    "The search": ("objective", "selector", "steps", "time_limit", "seed"),
}


# Contexts and formatters are typed `Any`, since typer took them from click at first, and now has its own.
class Command(TyperCommand):
    advises_on: tuple[str, ...] = tuple(OPTIONS)
    """Options that its messages may name beside its own: `collect`, for one, says what to give `select`."""

    def invoke(self, ctx: Any) -> Any:
        own = {flag[2:].replace("-", "_") for param in self.params for flag in param.opts if flag[:2] == "--"}
        typed, paths = set(), set()
        for param in self.params:
            given = ctx.params.get(param.name)
            values = set(map(str, given if isinstance(given, list | tuple) else [given]))
            typed |= values
            if param.param_type_name == "argument" or param.metavar in ("FILE", "DIR"):
                paths |= {str(Path(value)) for value in values}
        # A message about a file starts with its path, which may be spelt like an option.
        messages.spelling = Spelling(own - paths, own | {*self.advises_on}, typed | paths)
        return super().invoke(ctx)


class ConfigCommand(Command):
    """A command about a config file, where the options of a selection are keys."""

    advises_on = ()


class RecordingCommand(Command):
    """Its config's `labels` is a key, and no flag."""

    advises_on = tuple(option for option in OPTIONS if option != "labels")


class SectionedCommand(Command):
    """A command with so many flags that its help groups them by purpose."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = self.get_params(ctx)
        records = {param.name: record for param in params if (record := param.get_help_record(ctx))}
        arguments = [param.name for param in params if param.param_type_name == "argument"]
        sections = {
            title: [records.pop(name) for name in names if name in records]
            for title, names in {"Arguments": arguments, **_SECTIONS}.items()
        }
        for title, rows in (sections | {"Other options": list(records.values())}).items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=25)
