"""A function of the user's. This is the only component whose options name code to run.

It is loaded as its file has it now, and a digest of its code tells when its cached answers no longer stand.
"""

import ast
import asyncio
import hashlib
import importlib
import inspect
import logging
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from itertools import chain
from operator import attrgetter
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

import votesack
from votesack import plugin

# About when the process began: the one portable clock for that counts from the import of `logging`.
_STARTED = time.time() - logging.makeLogRecord({}).relativeCreated / 1000

_loaded: dict[str, tuple[Path, bytes]] = {}
"""By module, for those beside a config: its file, and what that held when it was imported."""
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Python(plugin.Connector):
    """A function, plain or async, that takes the row and returns a label or an `Answer`."""

    kind: Literal["python"] = "python"
    chats: ClassVar[bool] = False

    function: str
    """As `module:name`. The module is looked for beside the config, and then as Python would."""
    version: str | None = None
    """With it, cached answers stand until it changes. Without it, until the function's code does."""
    # Most exceptions are bugs, which another attempt would only repeat.
    retries: Annotated[int, Field(ge=0, le=100)] | None = 0
    """Further attempts after an exception or a timeout."""

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        module, _, name = function.strip().partition(":")
        module = module.removesuffix(".py")
        if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
            raise ValueError('should be a module and a name in it, such as "my_models:lexicon"')
        return f"{module}:{name}"

    @field_validator("version", mode="before")
    @classmethod
    def _may_be_a_number(cls, version: Any) -> Any:
        return str(version) if isinstance(version, int | float) else version

    def bind(self, folder: Path) -> plugin.Client:
        module_name, _, name = self.function.partition(":")
        try:
            module = _import(module_name, folder.resolve())
            function = attrgetter(name)(module)
        except (Exception, SystemExit) as error:
            raise votesack.VotesackError(f"function: cannot load it: {_described(error)}") from None
        if not callable(function):
            raise votesack.VotesackError(f"function: {name} is not a function")
        if self.version is not None:
            return _FunctionClient(function, self.function, self.version, [])
        return _FunctionClient(function, self.function, *_digests_of(module, name, function, folder))


class _FunctionClient(plugin.Client):
    def __init__(self, function: Callable[..., Any], name: str, code: str, helpers: list[str]) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = _Threads()
        self.model = name
        self.parameters = code
        self.dependencies = helpers
        # A plain function need not be safe in several threads.
        self.overlaps = self._is_async

    def key(self, request: plugin.Request) -> Any:
        row = {title.casefold(): value for title, value in request.row.items()}
        return [self.model, self.parameters, row, request.judged]

    async def call(self, request: plugin.Request) -> plugin.Reply:
        arguments = [request.row] if request.judged is None else [request.row, request.judged]
        timed = partial(_timed, partial(self._function, *arguments))
        try:
            result, seconds = timed() if self._is_async else await self._threads.run(timed)
            if inspect.isawaitable(result):
                started = time.perf_counter()
                result = await result
                seconds += time.perf_counter() - started
        except plugin.CallError:
            raise
        except (Exception, SystemExit) as error:
            raise plugin.CallError(
                _described(error), kind="error", summary=_described(error, quotes=False), maybe_billed=True
            ) from None
        answer = result if isinstance(result, votesack.Answer) else votesack.Answer(result)
        content = [answer.label, answer.confidence, answer.probabilities]
        return plugin.Reply(content, cost=answer.cost, seconds=seconds)

    def answer(self, request: plugin.Request, reply: plugin.Reply) -> votesack.Answer:
        return votesack.Answer(*reply.content)

    async def close(self) -> None:
        self._threads.close()


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result and its seconds, timed in the function's thread, since handing over may take longer."""
    started = time.perf_counter()
    try:
        return call(), time.perf_counter() - started
    except StopIteration as error:
        # A future cannot carry this one.
        raise RuntimeError("the function raised StopIteration") from error


class _Threads:
    """Threads for a function that blocks. Unlike an executor's, one that hangs lets the process end.

    An idle thread is used again, since models keep warm state in theirs.
    """

    def __init__(self) -> None:
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    async def run(self, call: Callable[[], Any]) -> Any:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="votesack-function", daemon=True).start()
        outcome: Future[Any] = Future()
        # A thread cannot be stopped, so its future must not be cancelled under it.
        outcome.set_running_or_notify_cancel()
        self._inbox.put((call, outcome))
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        self._inbox.put(None)

    def _serve(self) -> None:
        for call, outcome in iter(self._inbox.get, None):
            try:
                report = partial(outcome.set_result, call())
            except BaseException as error:
                report = partial(outcome.set_exception, error)
            # Before the caller hears, so that its next call finds this thread.
            self._idle.release()
            report()
        # For the next thread.
        self.close()


def _described(error: BaseException, *, quotes: bool = True) -> str:
    """The error, with the last line that it passed in the user's file, since no traceback will be shown."""
    frames = traceback.extract_tb(error.__traceback__)
    files = {str(file) for file, _ in _loaded.values()}
    places = [
        f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames if frame.filename in files
    ]
    text = f": {error}" if quotes else ""
    return f"{type(error).__name__}{text}{places[-1] if places else ''}"


def _local_modules(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """The files of those modules that are in the folder, and of all that they import from it."""
    found: dict[str, Path] = {}
    wanted = list(names)
    while wanted:
        path = folder.joinpath(*(name := wanted.pop()).split("."))
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if name not in found and file.is_file():
                with suppress(SyntaxError):
                    package = ".".join(file.relative_to(folder).parts[:-1])
                    wanted += _imports_in([ast.parse(file.read_bytes())], package)
                    found[name] = file
                    wanted += filter(None, [name.rpartition(".")[0]])
    return found


def _imports_in(code: Iterable[ast.AST], package: str | None) -> Iterator[str]:
    """The imported names that may be modules."""
    for node in chain.from_iterable(map(ast.walk, code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                home = resolve_name("." * node.level + (node.module or ""), package)
                yield from (home, *(f"{home}.{alias.name}" for alias in node.names))


def _import(name: str, folder: Path) -> ModuleType:
    """Import the module as its file is now: a process may meet it beside another config, or edited."""
    current = {module: (file, file.read_bytes()) for module, file in _local_modules([name], folder).items()}
    # If the user imported one, we cannot know what its file held then.
    stale = {
        module
        for module, state in current.items()
        if module in sys.modules
        and (_loaded[module] != state if module in _loaded else state[0].stat().st_mtime > _STARTED)
    }
    # Those that import a stale module hold on to its old names.
    for module in current if stale - {name} else stale:
        sys.modules.pop(module, None)
    _loaded.update(current)
    # The folder stays on the path, as a script's does, for whatever the function imports later.
    sys.path[:] = dict.fromkeys([str(folder), *sys.path, str(Path.cwd())])
    importlib.invalidate_caches()
    return importlib.import_module(name)


def _digests_of(
    module: ModuleType, name: str, function: Callable[..., Any], folder: Path
) -> tuple[str, list[str]]:
    """Digests of the function with all that it uses from its module, and of the local modules behind that.

    Comments, layout and the module's other functions play no part, so adding a member changes no other.
    """
    homes = {module: name}
    if inspect.isfunction(function) and (home := inspect.getmodule(function)):
        # The config may name a module that only imports it.
        homes.setdefault(home, function.__qualname__)
    statements: list[ast.stmt] = []
    helpers: dict[str, Path] = {}
    for home, path in homes.items():
        with suppress(OSError, TypeError, SyntaxError):
            tree = ast.parse(inspect.getsource(home))
            used = _statements_behind(path.partition(".")[0], tree)
            statements += used
            # Any name may come from an import of *.
            imported = _imports_in(used + _statements_behind("*", tree), home.__package__)
            helpers |= _local_modules(imported, folder)
    if not statements:
        raise votesack.VotesackError(
            "function: it is not defined at the top level of a file, so an edit would go unseen, and old "
            "answers be used. Give it a `version`, and change that when the function changes"
        )
    others = sorted(helpers.keys() - {home.__name__ for home in homes})
    return _digest(statements), [_digest([ast.parse(helpers[other].read_bytes())]) for other in others]


def _digest(code: Sequence[ast.AST]) -> str:
    return hashlib.sha256("\n".join(map(ast.unparse, code)).encode(errors="replace")).hexdigest()


def _statements_behind(name: str, module: ast.Module) -> list[ast.stmt]:
    shaping: dict[str, list[ast.stmt]] = defaultdict(list)
    for statement in _top_level(module):
        for shaped in set(_names_shaped(statement)):
            shaping[shaped].append(statement)
    found: list[ast.stmt] = []
    wanted = [name]
    while wanted:
        for statement in shaping.pop(wanted.pop(), ()):
            found.append(statement)
            wanted += _names_in(statement)
    return found


def _top_level(module: ast.Module) -> Iterator[ast.stmt]:
    """A module's statements, with one for each imported name, and without what only a script runs."""
    for statement in module.body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [name], statement.level) for name in statement.names)
        elif not (isinstance(statement, ast.If) and "__name__" in _names_in(statement.test)):
            yield statement


def _names_shaped(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds, or whose values it may change."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
        yield from (name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names)
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        # A call that stands alone, such as WORDS.add("good"), is there for its effect.
        yield from _names_in(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_shaped(child)


def _names_in(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
