"""A function of the user's. This is the only component whose options name code to run."""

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
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, field_validator

import votesack
from votesack import plugin

# MERGED Finds the user's function, as its file has it now.

# About when the process began: the one portable clock for that counts from the import of `logging`.
_STARTED = time.time() - logging.makeLogRecord({}).relativeCreated / 1000

_loaded: dict[str, tuple[Path, bytes]] = {}
"""By module, for those beside a config: its file, and what that held when it was imported."""


def described(error: BaseException, *, quotes: bool = True) -> str:
    """With the last line that it passed in the user's own file, since no traceback will be shown."""
    frames = traceback.extract_tb(error.__traceback__)
    files = {str(file) for file, _ in _loaded.values()}
    places = [f" ({Path(own.filename).name}, line {own.lineno})" for own in frames if own.filename in files]
    text = f": {error}" if quotes else ""
    return f"{type(error).__name__}{text}{places[-1] if places else ''}"


def load_function(module_name: str, name: str, folder: Path) -> tuple[ModuleType, Callable[..., Any]]:
    try:
        module = _import(module_name, folder.resolve())
        function = attrgetter(name)(module)
    except (Exception, SystemExit) as error:
        raise votesack.VotesackError(f"function: cannot load it: {described(error)}") from None
    if not callable(function):
        raise votesack.VotesackError(f"function: {name} is not a function")
    return module, function


def local_modules(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """The files of those that are in the folder, and of all that they import from it."""
    found: dict[str, Path] = {}
    wanted = list(names)
    while wanted:
        path = folder.joinpath(*(name := wanted.pop()).split("."))
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if name not in found and file.is_file():
                with suppress(SyntaxError):
                    package = ".".join(file.relative_to(folder).parts[:-1])
                    wanted += imports_in([ast.parse(file.read_bytes())], package)
                    found[name] = file
                    wanted += filter(None, [name.rpartition(".")[0]])
    return found


def imports_in(code: Iterable[ast.AST], package: str | None) -> Iterator[str]:
    """The names that may be modules."""
    for node in chain.from_iterable(map(ast.walk, code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                home = resolve_name("." * node.level + (node.module or ""), package)
                yield from (home, *(f"{home}.{alias.name}" for alias in node.names))


def _import(name: str, folder: Path) -> ModuleType:
    """A long-lived process may meet the same name beside another config, or after an edit."""
    current = {own: (file, file.read_bytes()) for own, file in local_modules([name], folder).items()}
    # If the user imported one, we cannot know what its file held then.
    stale = {
        own
        for own, state in current.items()
        if own in sys.modules
        and (_loaded[own] != state if own in _loaded else state[0].stat().st_mtime > _STARTED)
    }
    # Those that import a stale module hold on to its old names.
    for own in current if stale - {name} else stale:
        sys.modules.pop(own, None)
    _loaded.update(current)
    # The folder stays on the path, as a script's does, for whatever the function imports later.
    sys.path[:] = dict.fromkeys([str(folder), *sys.path, str(Path.cwd())])
    importlib.invalidate_caches()
    return importlib.import_module(name)


# MERGED Tells when a function's code has changed, so that its cached answers no longer stand.

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def digests_of(
    module: ModuleType, name: str, function: Callable[..., Any], folder: Path
) -> tuple[str, list[str]]:
    """Of the function with all that it uses from its own module; and of the modules in `folder` behind that.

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
            own = _statements_behind(path.partition(".")[0], tree)
            statements += own
            # Any name may come from an import of *.
            helpers |= local_modules(
                imports_in(own + _statements_behind("*", tree), home.__package__), folder
            )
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
    """With a statement for each name that is imported, and without what only a script runs."""
    for statement in module.body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [own], statement.level) for own in statement.names)
        elif not (isinstance(statement, ast.If) and "__name__" in _names_in(statement.test)):
            yield statement


def _names_shaped(node: ast.AST) -> Iterator[str]:
    """Those that a statement binds, or whose values it may change."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
        yield from (name for own in ast.walk(node) if isinstance(own, ast.Global) for name in own.names)
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        # A call that stands alone, such as WORDS.add("good"), is there for its effect.
        yield from _names_in(node)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_shaped(child)


def _names_in(node: ast.AST) -> list[str]:
    return [own.id for own in ast.walk(node) if isinstance(own, ast.Name)]


# MERGED Threads for functions that block. Unlike an executor's, one that hangs does not keep the process alive.

_Inbox: TypeAlias = SimpleQueue[Callable[[], None] | None]


class Threads:
    """An idle thread is used again, since models keep warm state in theirs."""

    def __init__(self) -> None:
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []

    async def run(self, call: Callable[[], Any]) -> Any:
        inbox = self._idle.pop() if self._idle else self._start()
        outcome: Future[Any] = Future()
        # A thread cannot be stopped, so its future must not be cancelled under it.
        outcome.set_running_or_notify_cancel()
        inbox.put(partial(self._work, call, inbox, outcome))
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)

    def _start(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        self._all.append(inbox)
        threading.Thread(target=_serve, args=[inbox], name="votesack-function", daemon=True).start()
        return inbox

    def _work(self, call: Callable[[], Any], inbox: _Inbox, outcome: Future[Any]) -> None:
        try:
            report = partial(outcome.set_result, call())
        except BaseException as error:
            report = partial(outcome.set_exception, error)
        # Before the caller hears, so that its next call finds this thread.
        self._idle.append(inbox)
        report()


def _serve(inbox: _Inbox) -> None:
    while work := inbox.get():
        work()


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
        module, function = load_function(module_name, name, folder)
        if self.version is not None:
            return _FunctionClient(function, self.function, self.version, [])
        return _FunctionClient(function, self.function, *digests_of(module, name, function, folder))


class _FunctionClient(plugin.Client):
    def __init__(self, function: Callable[..., Any], name: str, code: str, helpers: list[str]) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = Threads()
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
                described(error), kind="error", summary=described(error, quotes=False), maybe_billed=True
            ) from None
        answer = result if isinstance(result, votesack.Answer) else votesack.Answer(result)
        content = [answer.label, answer.confidence, answer.probabilities]
        return plugin.Reply(content, cost=answer.cost, seconds=seconds)

    def answer(self, request: plugin.Request, reply: plugin.Reply) -> votesack.Answer:
        return votesack.Answer(*reply.content)

    async def close(self) -> None:
        self._threads.close()


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """In the function's own thread, since handing over takes longer than a quick function does."""
    started = time.perf_counter()
    try:
        return call(), time.perf_counter() - started
    except StopIteration as error:
        # A future cannot carry this one.
        raise RuntimeError("the function raised StopIteration") from error
