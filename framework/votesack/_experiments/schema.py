"""JSON Schema for config files, with every installed kind, so that editors can complete them."""

import math
from typing import Any, Literal

from pydantic import PydanticUserError

from votesack._calling.config import ModelsConfig
from votesack._experiments.config import Experiment
from votesack._plugin.errors import VotesackError, quoted, suggestion
from votesack._plugin.registry import ROLES, Installed, plugins
from votesack._training.pools import PoolConfig


def schema(config: Literal["experiment", "pool", "models"] = "experiment") -> dict[str, Any]:
    """The schema of a config for `votesack run`, `votesack pool` or `votesack record`."""
    models = {"experiment": Experiment, "pool": PoolConfig, "models": ModelsConfig}
    if config not in models:
        raise VotesackError(f"unknown config {quoted(config)}; {suggestion(config, models)}")
    root = models[config].model_json_schema()  # type: ignore[attr-defined]
    root["properties"]["$schema"] = {"type": "string"}
    definitions = root.setdefault("$defs", {})
    for axis in definitions.get("Grid", {}).get("properties", {}).values():
        lists = {key: axis.pop(key) for key in ("type", "items", "minItems")}
        axis["anyOf"] = [lists, lists["items"]]
    installed = plugins().kinds
    for role in ROLES:
        entries = [entry for entry in installed if entry.role == role]
        for entry in entries:
            definitions |= _definitions_of(entry)
        tables = [{"$ref": f"#/$defs/{role}.{entry.kind}"} for entry in entries]
        bare = [
            entry.kind for entry in entries if definitions[f"{role}.{entry.kind}"]["required"] == ["kind"]
        ]
        definitions[role] = {"anyOf": [{"enum": bare}, *tables]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_linked(root)}


def _definitions_of(entry: Installed) -> dict[str, Any]:
    name = f"{entry.role}.{entry.kind}"
    try:
        own = entry.component.model_json_schema(ref_template=f"#/$defs/{name}.{{model}}")
    except PydanticUserError:
        # Its options are types that JSON Schema cannot describe, so only the kind can be completed.
        own = {"type": "object"}
    own.setdefault("properties", {})["kind"] = {"const": entry.kind}
    own["required"] = ["kind", *own.get("required", [])]
    return {f"{name}.{model}": value for model, value in own.pop("$defs", {}).items()} | {name: own}


def _linked(node: Any) -> Any:
    """An interface marks its place in a schema, since only the registry knows its kinds."""
    if isinstance(node, list):
        return list(map(_linked, node))
    if not isinstance(node, dict):
        return node
    link = {"$ref": f"#/$defs/{node['x-interface']}"} if "x-interface" in node else {}
    return {
        key: _linked(value) for key, value in node.items() if key != "x-interface" and _is_json(value)
    } | link


def _is_json(value: Any) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
