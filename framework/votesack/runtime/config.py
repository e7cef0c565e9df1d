"""The file that says how each member is called. It is the only config that may name code to run."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from votesack.config import Config, Location, as_user_error, invalid
from votesack.data import limits
from votesack.data.examples import label_of
from votesack.data.text import clean, is_summary, loose_form, words
from votesack.errors import listed, printable, quoted
from votesack.io.files import ConfigSource, read_config
from votesack.plugin.connector import Connector
from votesack.runtime.rows import PROMPT, TRUTH, Template, as_text

# MERGED Keeps keys out of errors. A server may quote its request, and a user's function anything.

_HOLDS_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTHORIZ", re.I)
_IN_AN_ADDRESS = re.compile(r"[?&][\w-]+=([^&#\s]+)")
# Shorter values under such names are switches and counts.
_SHORTEST_SECRET = 8
_LONGEST_CAUSE = 500


def secrets_of(connectors: Iterable[Connector]) -> set[str]:
    """The values of their keys' variables, and of their options that are named like a secret."""
    secrets = set()
    for connector in connectors:
        variables = connector.key_variables()
        secrets |= {os.environ.get(name, "") for name in variables}
        secrets |= set(_secrets_in(connector.model_dump(), is_secret=False)) - set(variables)
    return secrets


def _secrets_in(value: Any, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _secrets_in(part, is_secret=is_secret or bool(_HOLDS_A_SECRET.search(str(name))))
    elif isinstance(value, list):
        for part in value:
            yield from _secrets_in(part, is_secret=is_secret)
    elif isinstance(value, str) and is_secret:
        yield value.removeprefix("Bearer ")
    elif isinstance(value, str) and value.startswith("http"):
        yield from _IN_AN_ADDRESS.findall(value)


def redacted(cause: object, secrets: Collection[str]) -> str:
    """On one short line, without these, or the value of any variable that is named like a secret."""
    text = str(cause)
    by_name = (value for variable, value in os.environ.items() if _HOLDS_A_SECRET.search(variable))
    for secret in sorted(map(str.strip, {*secrets, *by_name}), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[key]")
    return printable(" ".join(text.split())[:_LONGEST_CAUSE])


JUDGED = "answer"
"""In a judge's template, the name of the answer to score."""


class ModelsConfig(Config):
    """How each member is called, for recording and for serving alike."""

    labels: Annotated[list[str], Field(min_length=2, max_length=limits.CLOSED_LABELS.most)] | None = None
    """The valid answers. Without them, answers are free text."""
    system: str | None = None
    """The system message, as it stands."""
    template: str = "{prompt}"
    """The user's message, with columns in braces."""
    members: Annotated[dict[str, Connector], Field(min_length=1)]
    judge: Connector | None = None
    """Scores each answer. It has a `system` and a `template` of its own, or none."""

    @field_validator("labels", mode="before")
    @classmethod
    def _may_be_typed(cls, labels: Any) -> Any:
        if not isinstance(labels, list | tuple):
            return labels
        return [label_of(as_text(own)) if isinstance(own, str | int | float) else own for own in labels]

    @field_validator("labels")
    @classmethod
    def _can_be_told_apart(cls, labels: list[str] | None) -> list[str] | None:
        seen: dict[str, str] = {}
        for label in labels or ():
            if not (label and label.isprintable()):
                raise ValueError(f"{quoted(label)} should be text on one line")
            if (form := words(loose_form(label))) in seen:
                raise ValueError(f"{listed([seen[form], label])} cannot be told apart in a reply")
            seen[form] = label
        return labels

    @field_validator("members", mode="before")
    @classmethod
    def _are_not_misplaced_keys(cls, members: Any) -> Any:
        """Slips that TOML and `--set` invite, and that would otherwise be reported as something else."""
        for name, options in members.items() if isinstance(members, dict) else ():
            if isinstance(options, dict) and "labels" in options:
                raise invalid([((name, "labels"), "they are for all members; move them to the top")])
            if isinstance(options, dict) and "kind" not in options:
                advice = 'check the name, and put one with a dot in double quotes, as in members."gpt-4.1"'
                raise invalid([((name,), f"it has no `kind`; give it one, or {advice}")])
        return members

    @model_validator(mode="after")
    def _has_sound_names_and_prompts(self) -> Self:
        if mistakes := [
            *self._mistakes_in_names(),
            *self._mistakes_in_templates(),
            *self._mistakes_in_systems(),
        ]:
            raise invalid(mistakes)
        return self

    def secrets(self) -> set[str]:
        return secrets_of(self._connectors().values())

    def _connectors(self) -> dict[Location, Connector]:
        members: dict[Location, Connector] = {("members", name): own for name, own in self.members.items()}
        return members | ({("judge",): self.judge} if self.judge else {})

    def _mistakes_in_systems(self) -> Iterator[tuple[Location, str]]:
        systems = {(): self.system, **{place: own.system for place, own in self._connectors().items()}}
        for place, text in systems.items():
            if text and f"{{{PROMPT}}}" in text:
                yield (*place, "system"), f"it is sent as it stands; {{{PROMPT}}} belongs in `template`"

    def _mistakes_in_names(self) -> Iterator[tuple[Location, str]]:
        for name in self.members:
            if not name or name != clean(name) or not name.isprintable() or is_summary(name):
                yield ("members",), f"{quoted(name)} cannot be a name in a table; rename it"

    def _mistakes_in_templates(self) -> Iterator[tuple[Location, str]]:
        templates: dict[Location, str | None] = {("template",): self.template}
        templates |= {(*place, "template"): own.template for place, own in self._connectors().items()}
        for place, text in templates.items():
            try:
                columns = [] if text is None else Template(text).columns
            except ValueError as error:
                yield place, str(error)
                continue
            if place[0] != "judge" and TRUTH in columns:
                yield place, "a member must not see the truth, which is not known in serving"
            if place[0] == "judge" and columns and JUDGED not in columns:
                yield place, f"it must hold {{{JUDGED}}}, the answer to score"


def read_models(source: ConfigSource, overrides: Iterable[str]) -> tuple[ModelsConfig, Path]:
    """And the folder that its paths start from."""
    document, folder = read_config(source, overrides)
    with as_user_error():
        return ModelsConfig.model_validate(document), folder
