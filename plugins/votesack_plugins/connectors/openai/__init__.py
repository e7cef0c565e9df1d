"""Any server that speaks OpenAI's chat completions."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

import votesack
from votesack import plugin

_OURS = ("model", "messages", "stream", "stream_options")
# Those that people try beside `model`, as other tools have them.
_USUAL_PARAMS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "logprobs")


class OpenAI(plugin.Connector):
    """A model behind a chat-completions server. It needs the extra `llm`."""

    kind: Literal["openai"] = "openai"
    base_url: str
    """Up to `/chat/completions`, which mostly means that it ends in `/v1`."""
    model: str = Field(min_length=1)
    api_key_env: str | None = None
    """The environment variable that holds the key. Without it, no key is sent."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Further fields of each request, such as `max_tokens`."""

    @model_validator(mode="before")
    @classmethod
    def _has_its_params_in_place(cls, options: Any) -> Any:
        if isinstance(options, dict) and (misplaced := [name for name in _USUAL_PARAMS if name in options]):
            raise ValueError(f"`{misplaced[0]}` goes in `params`, as in params = {{ max_tokens = 4 }}")
        return options

    # These two never repeat their value, since it may be a key that was put in the wrong place.
    @field_validator("base_url")
    @classmethod
    def _is_a_plain_address(cls, base_url: str) -> str:
        try:
            address = urlsplit(base_url.strip())
            is_whole = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            is_whole = False
        if not is_whole:
            raise ValueError("should be an address such as http://127.0.0.1:8080/v1")
        if "@" in address.netloc:
            raise ValueError("should hold no password; name the key's variable in `api_key_env`")
        return address._replace(path=address.path.rstrip("/").removesuffix("/chat/completions")).geturl()

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, variable: str | None) -> str | None:
        if variable is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ValueError(
                "should be the name of an environment variable, without $, and not the key itself"
            )
        return variable

    @field_validator("params")
    @classmethod
    def _leaves_one_whole_reply(cls, params: dict[str, Any]) -> dict[str, Any]:
        for name in _OURS:
            if params.get(name):
                raise ValueError(f"`{name}` cannot be set here")
        if params.get("n", 1) != 1:
            raise ValueError("`n` must be 1; for several samples, list the member under several names")
        return params

    def key_variables(self) -> list[str]:
        return [self.api_key_env] if self.api_key_env else []

    def bind(self, folder: Path) -> plugin.Client:
        if find_spec("aiohttp") is None:
            raise votesack.VotesackError(
                "it needs votesack's extra `llm`; install it again with that, as in: pip install '.[llm]'"
            )
        from votesack_plugins.connectors.openai.client import ChatClient
        from votesack_plugins.connectors.openai.endpoint import Endpoint

        return ChatClient(Endpoint(self.base_url, self.api_key_env), self.model, self.params)
