"""Reads TOML, YAML and JSON files as plain data, within limits on size and nesting."""

import json
import os
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from votesack._data import limits
from votesack._formats.reading import reading
from votesack._plugin.errors import VotesackError, printable, quoted
from votesack._plugin.overrides import with_overrides

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def read_config(source: ConfigSource, overrides: Iterable[str]) -> tuple[dict[str, Any], Path]:
    """A config with its overrides applied, and the folder that its paths start from."""
    if isinstance(source, Mapping):
        check_shape(source, limits.CONFIG_BYTES, "the config")
        document, folder = dict(source), Path()
    else:
        document, folder = read_document(Path(source), limits.CONFIG_BYTES), Path(source).parent
    # Editors read this key to find the schema.
    document.pop("$schema", None)
    return with_overrides(document, overrides), folder


def read_document(path: Path, limit: limits.Limit, syntax: str | None = None) -> dict[str, Any]:
    name = printable(str(path))
    parse = _PARSERS.get(syntax or path.suffix.lower())
    if parse is None:
        raise VotesackError(f"{name}: the name must end in .toml, .yaml, .yml or .json")
    with reading(path), path.open("rb") as stream:
        content = stream.read(limit.most + 1)
        limit.check(len(content), name)
        text = content.decode("utf-8-sig")
    try:
        document = parse(text)
    except RecursionError:
        limits.NESTING.check(limits.NESTING.most + 1, name)
    except ValueError as error:
        kind = (syntax or path.suffix)[1:].upper()
        raise VotesackError(
            f"{name}: it is not valid {kind}: {printable(' '.join(str(error).split()))}"
        ) from None
    if not isinstance(document, dict):
        raise VotesackError(f"{name}: it should hold a table of keys and values")
    check_shape(document, limit, name)
    return document


def refuse_newer(document: Mapping[str, Any], newest: int, path: str | os.PathLike[str]) -> None:
    if isinstance(version := document.get("format_version"), int) and version > newest:
        raise VotesackError(
            f"{printable(str(path))}: it has format {version}, newer than this votesack's {newest}; "
            "upgrade votesack"
        )


def check_shape(document: object, limit: limits.Limit, name: str) -> None:
    """Counts values as bytes, since YAML's aliases can make a small file unfold into a huge one."""
    level, values = [document], 0
    for depth in range(limits.NESTING.most + 2):
        containers = [
            node.values() if isinstance(node, Mapping) else node
            for node in level
            if isinstance(node, Mapping | list)
        ]
        if not containers:
            return
        values += sum(map(len, containers))
        limits.NESTING.check(depth + 1, name)
        limit.check(values, f"{name}, with its aliases unfolded")
        level = [value for container in containers for value in container]


def _refuse_repeats(keys: list[str]) -> None:
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {quoted(Counter(keys).most_common(1)[0][0])} appears twice")


def _json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats([key for key, _ in pairs])
        return dict(pairs)

    return json.loads(text, object_pairs_hook=table)


def _yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        # YAML 1.2, where `no` is text and 1e-3 is a number. The safe loader builds no objects.
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        # Its own text quotes the line, and a repeated key's values, which may be secrets.
        problem = (error.problem or error.context or "").partition(" with value")[0]
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        raise ValueError(f"{problem} (at line {lines})") from None
    except (YAMLError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(str(error)) from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": _json,
    ".yaml": _yaml,
    ".yml": _yaml,
}
