"""The connector for any server that speaks OpenAI's chat completions: its options, and its prices.

A call goes through `client.py`, `repairs.py` and `endpoint.py`, and its reply through `completions.py`. What
differs among providers is in `dialects.py`. Every command imports this module, so those wait for `bind`.
"""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

import votesack
from votesack import plugin

_OURS = ("model", "messages", "stream", "stream_options")
# Those that people try beside `model`, as other tools have them.
_USUAL_PARAMS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "seed", "stop", "logprobs")
_HEADER = r"[\w!#$%&'*+.^`|~-]+"
_OUR_HEADERS = ("content-length", "content-type", "transfer-encoding")
# As a word, unlike in `x-portkey-provider`.
_NAMED_LIKE_A_SECRET = r"(?i)(?<![a-z])((api)?key|token|secret|password|credentials?|auth\w*|cookie)(?![a-z])"
_VARIABLE = r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}"


class OpenAI(plugin.Connector):
    """A model behind a chat-completions server. It needs the extra `llm`."""

    kind: Literal["openai"] = "openai"
    base_url: str
    """Up to `/chat/completions`, which mostly means that it ends in `/v1`."""
    model: str = Field(min_length=1)
    api_key_env: str | None = None
    """The environment variable that holds the key. Without it, no key is sent."""
    api_key_header: str = "Authorization"
    """The header for the key. Only in this one does it follow `Bearer`."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    """Further headers of each request. `${NAME}` in a value stands for that environment variable."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Further fields of each request, such as `max_tokens`."""
    cache_write_per_million: Annotated[float, Field(ge=0)] | None = None
    """For input that is written to the provider's cache. By default, 1.25 times the price of input."""
    service_tiers: dict[str, Annotated[float, Field(gt=0)]] = Field(default_factory=dict)
    """By service tier, a factor on the prices of tokens. By default `flex` has 0.5, and `priority` 2."""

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
            raise ValueError("`n` must be 1; for several, give the member `samples`")
        return params

    @model_validator(mode="after")
    def _has_sound_headers_and_prices(self) -> Self:
        # These never repeat a name or a value, either of which may be a key.
        names = [*self.headers, self.api_key_header]
        if any(name.lower() in _OUR_HEADERS or not re.fullmatch(_HEADER, name, re.ASCII) for name in names):
            raise ValueError("a header should have a name such as `api-key`, and not be about the body")
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            raise ValueError("`headers`: each value should be ASCII on one line")
        if self.api_key_env and self.api_key_header.lower() in map(str.lower, self.headers):
            raise ValueError("`headers` and `api_key_env` both set the key's header; give just one")
        if self.api_key_header != "Authorization" and not self.api_key_env:
            raise ValueError("`api_key_header` needs `api_key_env`")
        has_factors = self.service_tiers or self.cache_write_per_million is not None
        if has_factors and self.input_per_million is None:
            raise ValueError("`service_tiers` and `cache_write_per_million` need prices by the token")
        return self

    def key_variables(self) -> list[str]:
        in_headers = re.findall(_VARIABLE, " ".join(self.headers.values()))
        return [*filter(None, [self.api_key_env]), *in_headers]

    def token_prices(self, reply: plugin.Reply | None) -> plugin.Tokens:
        """The given prices are those of the tier that `params` ask for. A reply says which tier it got."""
        from votesack_plugins.connectors import dialects

        read, written, cached = super().token_prices(reply)
        write, long_write = (
            read * factor if self.cache_write_per_million is None else self.cache_write_per_million
            for factor in (dialects.CACHE_WRITE, dialects.LONG_CACHE_WRITE)
        )
        if reply is None:
            return plugin.Tokens(max(read, write), written, cached)
        billing, tiers = reply.billing or {}, dialects.TIERS | self.service_tiers
        if reply.tokens and (uncached := reply.tokens.read - reply.tokens.cached) > 0:
            writes, long_writes = billing.get("cache_writes", 0), billing.get("long_cache_writes", 0)
            read += (writes * (write - read) + long_writes * (long_write - write)) / max(uncached, writes)
        asked = dialects.TIER_NAMES.get(asked := str(self.params.get("service_tier")), asked)
        factor = tiers.get(billing.get("tier", asked), 1) / tiers.get(asked, 1)
        return plugin.Tokens(read * factor, written * factor, cached * factor)

    def bind(self, folder: Path) -> plugin.Client:
        if find_spec("aiohttp") is None:
            raise votesack.VotesackError(
                "it needs votesack's extra `llm`; install it again with that, as in: pip install '.[llm]'"
            )
        from votesack_plugins.connectors.client import ChatClient
        from votesack_plugins.connectors.endpoint import Endpoint

        keys = {
            variable: _key_in(variable, "api_key_env" if variable == self.api_key_env else "headers")
            for variable in self.key_variables()
        }
        headers = {
            name: re.sub(_VARIABLE, lambda found: keys[found[1]], value)
            for name, value in self.headers.items()
        }
        secrets = [key for variable, key in keys.items() if re.search(_NAMED_LIKE_A_SECRET, variable)]
        # A header may choose the model behind a proxy, but a new key must not cost a recording again.
        shaping = []
        for name, value in sorted(headers.items()):
            if re.search(_NAMED_LIKE_A_SECRET, name):
                secrets.append(value.rpartition(" ")[2])
            elif not re.search(_NAMED_LIKE_A_SECRET, " ".join(re.findall(_VARIABLE, self.headers[name]))):
                shaping.append([name.lower(), value])
        if self.api_key_env:
            scheme = "Bearer " if self.api_key_header.lower() == "authorization" else ""
            headers[self.api_key_header] = scheme + keys[self.api_key_env]
            secrets.append(keys[self.api_key_env])
        endpoint = Endpoint(self.base_url, headers, list(filter(None, secrets)))
        return ChatClient(endpoint, self.model, self.params, shaping)


def _key_in(variable: str, option: str) -> str:
    key = os.environ.get(variable, "").strip()
    # Some keys look like a variable's name, but none is all in capitals.
    shown = f"the variable {variable}" if variable.isupper() else "the variable that it names"
    if not key:
        raise votesack.VotesackError(f"{option}: {shown} is not set")
    if not (key.isascii() and key.isprintable()):
        raise votesack.VotesackError(f"{option}: {shown} holds characters that no key has")
    return key
