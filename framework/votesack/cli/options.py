"""Options that several commands share, and how they become keyword arguments."""

import inspect
import io
import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from votesack.config import parsed_value, with_overrides
from votesack.data.text import parse_number, settled
from votesack.errors import VotesackError, printable, quoted, suggestion
from votesack.options import OPTIONS

Members = Annotated[Path, Argument(metavar="MEMBERS", help="A table with name, cost and accuracy.")]
OptionalMembers = Annotated[
    Path | None,
    Argument(metavar="[MEMBERS]", help="A table with name, cost and accuracy. With votes it is optional."),
]
SavedEnsemble = Annotated[Path, Argument(metavar="ENSEMBLE", help="A file from `select --out`.")]
MembersOption = Annotated[Path | None, Option("--members", metavar="FILE", help="A members table.")]
Votes = Annotated[Path | None, Option(metavar="FILE", help="A table with truth and each member's answers.")]
Truth = Annotated[Path | None, Option(metavar="FILE", help="Each task's truth, for votes in long form.")]
Folder = Annotated[Path, Option("--out", metavar="DIR", help="The folder to write to.")]
Provider = Annotated[str, Option(metavar="KIND", help="Where p(n,k) comes from.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="PATH=VALUE", help="Set an option, like objective.classes=10.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


def with_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each of these options of a selection. They arrive in its `**flags`."""

    def flag(name: str) -> inspect.Parameter:
        option, spelt = OPTIONS[name], name.replace("_", "-")
        spelling = f"--{spelt}/--no-{spelt}" if option.flag is bool else f"--{spelt}"
        its_type = option.flag | None if option.default is None else option.flag
        annotation = Annotated[its_type, Option(spelling, metavar=option.metavar, help=option.meaning)]  # type: ignore[valid-type]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation
        )

    def extended(command: Callable[..., None]) -> Callable[..., None]:
        own = list(inspect.signature(command).parameters.values())[:-1]
        place = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in own)
        command.__signature__ = inspect.Signature([*own[:place], *map(flag, names), *own[place:]])  # type: ignore[attr-defined]
        return command

    return extended


def keywords(overrides: list[str] | None, **given: Any) -> dict[str, Any]:
    """The command's flags with `--set` applied."""
    if "budget" in given:
        given["budget"] = budget_from(given["budget"])
    if len(given.get("labels") or ()) == 1:
        given["labels"] = given["labels"][0].split(",")
    if given.get("inputs"):
        given["inputs"] = [spec for flag in given["inputs"] for spec in _inputs_from(flag)]
    if given.get("constraints"):
        specs = map(parsed_value, given["constraints"])
        given["constraints"] = [one for spec in specs for one in (spec if isinstance(spec, list) else [spec])]
    options = with_overrides(given, overrides or [])
    _refuse_unknown(options, given)
    return options


def _inputs_from(flag: str) -> list[Any]:
    """Titles with commas between them, or JSON."""
    if not flag.lstrip().startswith(("{", "[")):
        return flag.split(",")
    if isinstance(specs := parsed_value(flag), str):
        raise VotesackError(f"--inputs: {quoted(flag)} is not JSON; give each such input a flag of its own")
    return specs if isinstance(specs, list) else [specs]


def _refuse_unknown(options: Collection[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise VotesackError(f"--set {printable(name)}: unknown option; {suggestion(name, known)}")


def budget_from(flags: list[str] | None) -> float | dict[str, float] | None:
    limits: dict[str, float] = {}
    for flag in flags or []:
        column, _, text = flag.rpartition("=")
        column = column.strip() or "cost"
        if column in limits:
            raise VotesackError(f"--budget: the column {quoted(column)} has two limits")
        limits[column] = number_from(text, "--budget")
    return limits["cost"] if list(limits) == ["cost"] else limits or None


def number_from(text: str, flag: str) -> float:
    if text.strip().lower() in ("inf", "infinity"):
        return float("inf")
    number = parse_number(text.strip())
    if number is None or number.unit == "%" or (value := settled(number, set())) is None:
        raise VotesackError(f"{flag}: {quoted(text)} is not a plain number, like 60 or 0.5")
    return value


def fraction_from(text: str, flag: str) -> float:
    return number_from(text.strip().removesuffix("%"), flag) / (100 if text.strip().endswith("%") else 1)


def print_json(document: object) -> None:
    """In ASCII, which is valid on any console."""
    print(json.dumps(document, indent=2))


def print_csv(text: str) -> None:
    """A file or a pipe gets UTF-8, like every table that we write, whatever the console's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text, end="")


def check_ensemble_and_plot(out: Path | None, plot: Path | None) -> None:
    """Before the work starts, so that a refusal loses none."""
    from votesack.io import outputs

    if out:
        outputs.ENSEMBLE.check(out)
    if plot:
        outputs.PLOT.check(plot)
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise VotesackError("--plot: the name must end in .png, .svg or .pdf")
