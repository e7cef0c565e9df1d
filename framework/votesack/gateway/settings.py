"""The gateway's own options. They need none of the extra `llm`, so a mistake is told before that loads."""

import os
import re
from ipaddress import ip_address
from typing import Annotated

from pydantic import Field

from votesack.config import Config
from votesack.errors import VotesackError, quoted


class GatewaySettings(Config):
    """The options of `serve` that are about the server itself. `serve` documents them."""

    host: Annotated[str, Field(min_length=1)]
    port: Annotated[int, Field(ge=0, le=65_535)]
    api_key_env: str | None
    workers: Annotated[int, Field(ge=1, le=256)]
    max_body: Annotated[int, Field(ge=1)]
    max_open: Annotated[int, Field(ge=1)]

    def key(self) -> str | None:
        """What clients must send. Raises if one is needed and missing."""
        if self.api_key_env is None:
            if not is_loopback(self.host):
                raise VotesackError(
                    f"host: whoever reaches {quoted(self.host)} could spend your money, so it needs "
                    "`api_key_env`, the name of a variable that holds a key for clients"
                )
            return None
        # This never repeats the name, which may be the key itself.
        key = os.environ.get(self.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            fault = "its key should be ASCII without spaces" if key else "that variable is not set, or empty"
            raise VotesackError(f"api_key_env: {fault}; give the name of an environment variable, without $")
        return key


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
