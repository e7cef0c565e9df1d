"""Writes both references from the docstrings: python docs/write_api.py. A test fails if one is stale."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

PAGES = {
    "api.md": ("API reference", ["votesack"]),
    "plugin-api.md": ("Reference for plugin authors", ["votesack.plugin", "votesack.testing"]),
}


def signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def markdown(docstring: str | None) -> str:
    """Google-style sections become lists, and examples become code blocks."""
    blocks = []
    for block in inspect.cleandoc(docstring or "").split("\n\n"):
        title, _, rest = block.partition("\n")
        if title in ("Args:", "Attributes:", "Returns:"):
            items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", textwrap.dedent(rest)))
            block = "\n".join(
                "- " + re.sub(r"^([\w, ]+):", r"`\1`:", item) for item in items if title != "Returns:"
            )
            block = block or f"Returns: {' '.join(rest.split())}"
        elif block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        blocks.append(block)
    return "\n\n".join(blocks)


def attributes(owner: type) -> dict[str, str]:
    """The names that the class's body assigns, each with the string below it."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    body, found = definition.body, {}
    for statement, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign):
            text = (
                getattr(getattr(following, "value", None), "value", None)
                if isinstance(following, ast.Expr)
                else ""
            )
            found[statement.target.id] = text or ""
    return found


def members(thing: type) -> Iterator[str]:
    owners = [base for base in reversed(thing.__mro__) if base.__module__.startswith("votesack")]
    rows = {name: text for owner in owners for name, text in attributes(owner).items()}
    if not issubclass(thing, BaseModel):
        rows = {name: text for name, text in rows.items() if f"{name}:" not in (thing.__doc__ or "")}
    for name, member in [item for owner in owners for item in vars(owner).items()]:
        if name.startswith("_"):
            continue
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            rows[signature(name, function)] = function.__doc__ or ""
        elif getter := getattr(member, "fget", None) or getattr(member, "func", None):
            rows[name] = getter.__doc__ or ""
    for name, text in rows.items():
        if not name.startswith(("_", "role", "model_")):
            summary = textwrap.indent(markdown(text), "  ").strip()
            yield f"- `{name}`{': ' if summary else ''}{summary}"


def page(title: str, modules: list[str]) -> str:
    parts = [f"# {title}", "`python docs/write_api.py` generates this page from the docstrings."]
    for module in map(importlib.import_module, modules):
        parts.append(f"## {module.__name__}")
        for name in sorted({*module.__all__} & {*dir(module)}):
            thing = getattr(module, name)
            parts.append(f"### {name}")
            if inspect.isfunction(thing):
                parts += [f"`{signature(name, thing)}`", markdown(thing.__doc__)]
            elif inspect.isclass(thing) and thing.__module__.startswith("votesack"):
                parts += [markdown(thing.__doc__), "\n".join(members(thing))]
            else:
                parts.append(markdown(OTHERS[name]))
    return "\n\n".join(filter(None, parts)) + "\n"


# Aliases and instances carry no docstring of their own.
OTHERS = {
    "FEW_LABELS": "Up to so many labels, a table of their pairs is quick to fit, and not mostly noise.",
    "Features": "Examples × features: an array of float64, or `SparseFeatures`.",
    "InputColumn": 'An array of strings, with "" for a blank; or examples × width numbers, with NaN.',
    "Floats": "An array of float64.",
    "Forward": "A function that takes one chunk of a streamed chat completion, as a mapping.",
    "Ints": "An array of signed integers.",
    "Members": "Positions in a pool, each at most once.",
    "hookimpl": "Marks a plugin's function `votesack_components`.",
}

if __name__ == "__main__":
    for file, contents in PAGES.items():
        (Path(__file__).parent / "reference" / file).write_text(page(*contents), encoding="utf-8")
