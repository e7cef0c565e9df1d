"""Finds components through the `votesack` entry points. A plugin that fails is recorded and left out."""

import inspect
import sys
import threading
from abc import ABC
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points, version
from itertools import chain
from typing import Any, ClassVar, Self, cast

import pluggy
from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema, PydanticSerializationError, core_schema

from votesack.config import Config, as_user_error, invalid
from votesack.errors import VotesackError, printable, quoted, suggestion

ROLES = (
    "learner",
    "objective",
    "provider",
    "selector",
    "classifier",
    "rule",
    "metric",
    "constraint",
    "reader",
    "featurizer",
    "connector",
    "format",
)

hookimpl = pluggy.HookimplMarker("votesack")
_hookspec = pluggy.HookspecMarker("votesack")
_fit_for_json: set[type] = set()


class Component(Config, ABC):
    """A frozen model of a plugin's options and its behaviour. Its `kind` finds it in the registry."""

    role: ClassVar[str]
    """The interface's name. Only the interfaces set it."""

    roles: ClassVar[tuple[str, ...]] = ()
    """If it stands for several interfaces, their names."""

    survives_fork: ClassVar[bool] = False
    """Whether it may run in a forked process: it has no side effects, and uses no library's threads."""

    kind: str

    @classmethod
    def of(cls, spec: object) -> Self:
        """Build a component from a kind, a mapping of options or an instance."""
        with as_user_error(cls.role):
            return cls.resolve(spec)

    @classmethod
    def without_options(cls) -> list[Self]:
        """Each installed kind of this interface that requires no option, in the order of loading."""
        components = []
        for kind in registry().kinds(cls.role):
            with suppress(VotesackError):
                components.append(cls.of(kind))
        return components

    @classmethod
    def resolve(cls, spec: object) -> Self:
        component = cls._built(spec)
        # Learners make many large rules, so the first of each class stands for the rest.
        if cls.role == "rule" and type(component) in _fit_for_json:
            return component
        try:
            component.model_dump(mode="json")
        except PydanticSerializationError as error:
            raise invalid([((), f"its options must be fit for JSON, to be recorded: {error}")]) from None
        _fit_for_json.add(type(component))
        return component

    @classmethod
    def _built(cls, spec: object) -> Self:
        if isinstance(spec, cls):
            return spec
        options = {"kind": spec} if isinstance(spec, str) else spec
        if not isinstance(options, Mapping):
            raise invalid([((), f"should be a kind, a table of options or an instance, not {quoted(spec)}")])
        if not isinstance(kind := options.get("kind"), str):
            raise invalid([(("kind",), f"should name the {cls.role}")])
        try:
            concrete = registry().find(cls.role, kind, among=cls.roles)
        except VotesackError as error:
            raise invalid([(() if isinstance(spec, str) else ("kind",), str(error))]) from None
        return cast(Self, concrete.model_validate(dict(options)))

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        if "role" not in cls.__dict__:
            return handler(source)
        # A plain validator dumps the instance's own class, so a subclass's options are kept.
        marker: dict[str, Any] = {"x-interface": cls.role}
        return core_schema.no_info_plain_validator_function(
            cls.resolve, metadata={"pydantic_js_functions": [lambda *_: dict(marker)]}
        )


class _Hooks:
    @_hookspec
    def votesack_components(self, roles: Collection[str]) -> Iterable[type[Component]]:
        """Return the classes that this plugin adds. A hook that takes `roles` may leave out the others."""
        raise NotImplementedError

    @_hookspec
    def votesack_warm(self) -> None:
        """Optional: compile and cache whatever would otherwise delay a first call."""


@dataclass(frozen=True)
class Installed:
    """A kind that can be used, and the distribution that it came from."""

    role: str
    kind: str
    package: str
    version: str
    component: type[Component]


@dataclass(frozen=True)
class Failure:
    """A plugin, or one class of it, that could not be used."""

    plugin: str
    package: str
    cause: str


@dataclass(frozen=True)
class Plugins:
    kinds: list[Installed]
    failures: list[Failure]


class _PluginSource:
    """An entry point, and the distribution that declares it."""

    def __init__(self, entry: EntryPoint) -> None:
        self.entry = entry
        self.package = entry.dist.name if entry.dist else entry.module
        self.version = entry.dist.version if entry.dist else ""
        self.is_ours = self.package == "votesack"


class Registry:
    """Looks for a kind among the built-ins of its role, and loads every plugin only if it is not there."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self._known: dict[tuple[str, str], Installed] = {}
        self._manager = pluggy.PluginManager("votesack")
        self._manager.add_hookspecs(_Hooks)
        self._lock = threading.RLock()
        self._is_loading = False
        found = map(_PluginSource, entry_points(group="votesack"))
        # Our own distribution goes first, so that nobody takes over a kind.
        self._unloaded = sorted(found, key=lambda source: (not source.is_ours, source.entry.value))

    @cached_property
    def version(self) -> str:
        return version("votesack")

    @property
    def installed(self) -> dict[tuple[str, str], Installed]:
        self._load()
        return self._known

    def kinds(self, *roles: str) -> list[str]:
        return [kind for role, kind in self.installed if role in roles]

    def entry(self, kind: str, *roles: str) -> Installed | None:
        """The installed component of this kind, in the first of the roles that has one."""
        wanted = [(role, kind) for role in roles]
        if self._known.keys().isdisjoint(wanted):
            self._load(wanted)
        return next(filter(None, map(self._known.get, wanted)), None)

    def find(self, role: str, kind: str, among: Collection[str] = ()) -> type[Component]:
        """`among` names the roles to look in, if there are several."""
        roles = among or [role]
        if entry := self.entry(kind, *roles):
            return entry.component
        broken = " (a plugin failed to load: see `votesack plugins`)" if self.failures else ""
        raise VotesackError(f"unknown {role} {quoted(kind)}; {suggestion(kind, self.kinds(*roles))}{broken}")

    def warm(self) -> None:
        self._load()
        self._manager.hook.votesack_warm()

    def _load(self, wanted: Collection[tuple[str, str]] = ()) -> None:
        with self._lock:
            # A plugin may build a component while it is being imported.
            if self._is_loading:
                return
            self._is_loading = True
            try:
                if wanted and self._found_built_in(wanted):
                    return
                while self._unloaded:
                    self.failures += self._add_all(self._unloaded[0])
                    del self._unloaded[0]
            finally:
                self._is_loading = False

    def _found_built_in(self, wanted: Collection[tuple[str, str]]) -> bool:
        """Add the built-ins of these roles, as far as one that is wanted. A full load reports any failure."""
        with suppress(Exception):
            for source in (source for source in self._unloaded if source.is_ours):
                for component in self._components_of(source.entry, {role for role, _ in wanted}):
                    self._add(component, source)
                    if not self._known.keys().isdisjoint(wanted):
                        return True
        return False

    def _add_all(self, source: _PluginSource) -> list[Failure]:
        """Add every component of the plugin, and return what failed."""
        causes = []
        try:
            # A plugin that prints while loading must not spoil --json.
            with redirect_stdout(sys.stderr):
                for component in self._components_of(source.entry, ROLES):
                    try:
                        self._add(component, source)
                    except Exception as error:
                        causes.append(f"{getattr(component, '__name__', quoted(component))}: {error}")
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            causes.append(f"{type(error).__name__}: {error}")
        return [Failure(source.entry.value, source.package, printable(cause)) for cause in causes]

    def _components_of(self, entry: EntryPoint, roles: Collection[str]) -> Iterator[object]:
        plugin = entry.load()
        try:
            if not self._manager.is_registered(plugin):
                self._manager.register(plugin, name=entry.value)
            self._manager.check_pending()
            hook = self._manager.subset_hook_caller(
                "votesack_components", self._manager.get_plugins() - {plugin}
            )
            if not hook.get_hookimpls():
                raise LookupError("no function `votesack_components` is marked with @plugin.hookimpl")
            if not (answers := hook(roles=roles)):
                raise TypeError("`votesack_components` returned nothing; return a list of classes")
            return chain.from_iterable(answers)
        except BaseException:
            self._manager.unregister(name=entry.value)
            raise

    def _add(self, component: object, source: _PluginSource) -> None:
        if not (isinstance(component, type) and issubclass(component, Component)):
            raise TypeError(f"is not a subclass of one of {', '.join(map(str.title, ROLES))}")
        if inspect.isabstract(component):
            raise TypeError(f"does not define {', '.join(sorted(component.__abstractmethods__))}")
        # Models are built on first use, which is too late to find a fault in a stranger's annotations.
        if not source.is_ours:
            component.model_rebuild()
        kind = component.model_fields["kind"].default
        if not isinstance(kind, str):
            raise TypeError('needs a field such as kind: Literal["my-kind"] = "my-kind"')
        # One option names both objectives and learners.
        for role in ROLES[:2] if component.role in ROLES[:2] else [component.role]:
            if (taken := self._known.get((role, kind))) and taken.component is not component:
                raise TypeError(f"duplicate kind: the {role} {kind!r} belongs to {taken.package}")
        installed = Installed(component.role, kind, source.package, source.version, component)
        self._known.setdefault((component.role, kind), installed)


@cache
def registry() -> Registry:
    return Registry()


def plugins() -> Plugins:
    """Every installed kind, and every plugin that failed with its cause."""
    loaded = registry()
    kinds = sorted(loaded.installed.values(), key=lambda entry: (ROLES.index(entry.role), entry.kind))
    return Plugins(kinds, list(loaded.failures))


def warm() -> None:
    """Compile and cache every plugin's kernels now, such as while an image is built."""
    registry().warm()
