"""Finds the user's function, and tells when its code has changed."""

import ast
import hashlib
import importlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import votesack

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.With, ast.Try)

_loaded: dict[str, tuple[Path, bytes]] = {}
"""By module, for those beside a config: its file, and what that held when it was imported."""


def load_function(module_name: str, name: str, folder: Path) -> tuple[ModuleType, Callable[..., Any]]:
    try:
        module = _import(module_name, folder.resolve())
        function = attrgetter(name)(module)
    except (Exception, SystemExit) as error:
        raise votesack.VotesackError(f"function: cannot load it: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise votesack.VotesackError(f"function: {name} is not a function")
    return module, function


def _import(name: str, folder: Path) -> ModuleType:
    """A long-lived process may meet the same name beside another config, or after an edit."""
    file = folder.joinpath(*name.split(".")).with_suffix(".py")
    if file.is_file():
        current = (file, file.read_bytes())
        if _loaded.get(name, current) != current:
            sys.modules.pop(name, None)
        _loaded[name] = current
    # The folder stays on the path, as a script's does, for whatever the function imports later.
    sys.path[:] = dict.fromkeys([str(folder), *sys.path, str(Path.cwd())])
    importlib.invalidate_caches()
    return importlib.import_module(name)


def code_of(module: ModuleType, name: str, function: Callable[..., Any]) -> str:
    """A digest of the function, and of the helpers and constants that it uses from its own module.

    Comments, layout and the module's other functions play no part, so adding a member changes no other.
    """
    statements = []
    with suppress(OSError, TypeError, SyntaxError):
        statements = _statements_behind(name.partition(".")[0], ast.parse(inspect.getsource(module)))
    if not statements:
        # It was imported from elsewhere, or typed into a notebook.
        with suppress(OSError, TypeError):
            statements = [inspect.getsource(function)]
    return hashlib.sha256("\n".join(statements).encode(errors="replace")).hexdigest()


def _statements_behind(name: str, module: ast.Module) -> list[str]:
    defining: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in module.body:
        for defined in _names_defined(statement):
            defining[defined].append(statement)
    found: list[ast.stmt] = []
    wanted = [name]
    while wanted:
        for statement in defining.pop(wanted.pop(), ()):
            found.append(statement)
            wanted += [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
    return list(map(ast.unparse, found))


def _names_defined(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, _DEFINITIONS):
        yield statement.name
    elif isinstance(statement, _ASSIGNMENTS):
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
