"""Describes the public surface as plain data. Run it to print the record of a new release."""

import dataclasses
import importlib
import inspect
import json
from collections import defaultdict

import typer.main
from pydantic import BaseModel

import votesack
from votesack.cli import app

MODULES = ["votesack", "votesack.testing"] + [
    f"votesack_plugins.{folder}" for folder in ("classifiers", "objectives", "providers", "selectors")
]


def parameters(function):
    return {
        name: [
            parameter.kind.name,
            "required" if parameter.default is parameter.empty else repr(parameter.default),
        ]
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD and not name.startswith("_")
    }


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("votesack")


def fields(model):
    return {
        name: [
            "KEYWORD_ONLY",
            "required"
            if field.is_required()
            else repr(field.get_default(call_default_factory=True, validated_data=defaultdict(int))),
        ]
        for name, field in model.model_fields.items()
    }


def described(thing):
    if inspect.isfunction(thing) and is_ours(thing):
        return {"": parameters(thing)}
    if not (inspect.isclass(thing) and is_ours(thing)):
        return {}
    names = {name for base in thing.__mro__ if is_ours(base) for name in vars(base)}
    found = {}
    if issubclass(thing, BaseModel):
        found[""] = fields(thing)
    elif inspect.isfunction(thing.__init__) and (is_ours(thing.__init__) or dataclasses.is_dataclass(thing)):
        found[""] = parameters(thing)
    for name in sorted(names - {"model_config"}):
        if not name.startswith("_"):
            member = getattr(thing, name, None)
            found[name] = parameters(member) if inspect.isroutine(member) and is_ours(member) else {}
    return found


def flags(command):
    return {
        flag: [
            "POSITIONAL_ONLY" if option.param_type_name == "argument" else "KEYWORD_ONLY",
            "required" if option.required else repr(option.default),
        ]
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }


def surface():
    """For each public thing, its parameters, each with how it is passed and its default."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = {}
            for member, taken in described(getattr(module, name)).items():
                found[f"{module.__name__}.{name}.{member}".rstrip(".")] = taken
    root = typer.main.get_command(app)
    found |= {f"$ votesack {name}": flags(command) for name, command in {"": root, **root.commands}.items()}
    found |= {f"{entry.role} {entry.kind}": fields(entry.component) for entry in votesack.plugins().kinds}
    for config in ("experiment", "pool"):
        found |= {f"{config} key {key}": {} for key in votesack.schema(config)["properties"]}
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(taken)}" for name, taken in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
