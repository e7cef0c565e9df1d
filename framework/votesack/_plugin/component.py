"""What the interfaces share: a `kind` that is looked up in the registry while validating."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema, PydanticSerializationError, core_schema

from votesack._plugin.config import as_user_error, invalid
from votesack._plugin.errors import VotesackError, quoted
from votesack._plugin.registry import Registered, registry


class Component(Registered):
    """One frozen model that holds a plugin's options and its behaviour."""

    survives_fork: ClassVar[bool] = False
    """Whether it may run in a forked process: it has no side effects, and uses no library's threads."""

    @classmethod
    def of(cls, spec: object) -> Self:
        """Build a component from a kind, a mapping of options or an instance."""
        with as_user_error(cls.role):
            return cls._resolve(spec)

    @classmethod
    def _resolve(cls, spec: object) -> Self:
        component = cls._built(spec)
        try:
            component.model_dump(mode="json")
        except PydanticSerializationError as error:
            raise invalid([((), f"its options must be fit for JSON, to be recorded: {error}")]) from None
        return component

    @classmethod
    def _built(cls, spec: object) -> Self:

        if isinstance(spec, cls):
            return spec
        options = {"kind": spec} if isinstance(spec, str) else spec
        if not isinstance(options, Mapping):
            raise invalid([((), f"should be a kind, a table of options or a {cls.role}, not {quoted(spec)}")])
        if not isinstance(kind := options.get("kind"), str):
            raise invalid([(("kind",), f"should name the {cls.role}")])
        try:
            concrete = registry().find(cls.role, kind)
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
            cls._resolve, metadata={"pydantic_js_functions": [lambda *_: dict(marker)]}
        )
