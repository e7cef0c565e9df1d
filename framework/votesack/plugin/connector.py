"""The connector interface: how is this member called, and what did the call cost?"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import Field, model_validator

from votesack.data import limits
from votesack.data.answer import Answer
from votesack.data.call import Reply as Reply
from votesack.data.call import Request as Request
from votesack.data.call import Tokens
from votesack.plugin.registry import Component

Forward: TypeAlias = Callable[[Mapping[str, Any]], None]
"""Takes each chunk of a streamed reply."""

_Price = Annotated[float, Field(ge=0)]
_TOKEN_PRICES = ("input_per_million", "output_per_million", "cached_input_per_million")


class Client(ABC):
    """A connector at work. All its calls run in one event loop.

    Attributes:
        model: The name of what is called. It is saved with an ensemble, and shown if it changes.
        parameters: All else that shapes its answers, apart from the request. Only a digest is saved.
        dependencies: Likewise for code that it relies on, if any. What was recorded without it still stands.
        overlaps: Whether its calls may run side by side, where `concurrency` does not say.
    """

    model: str
    parameters: Any = None
    dependencies: Any = None
    overlaps: bool = True

    @abstractmethod
    def key(self, request: Request) -> Any:
        """All that shapes this call, as data that JSON can hold: no price, limit or credential."""

    @abstractmethod
    async def call(self, request: Request) -> Reply:
        """Make one attempt. The limits, the timeout and the retries are not the client's business."""

    async def stream(self, request: Request, forward: Forward) -> Reply:
        """Make one attempt, and give `forward` each chunk of the completion as it comes, in OpenAI's form.

        After the first chunk no other member can take over, so hold them back until one says something.
        """
        return await self.call(request)

    @abstractmethod
    def answer(self, request: Request, reply: Reply) -> Answer:
        """Read a reply, without I/O. An answer that is none of the declared labels will count as none."""

    def logged_reply(self, completion: Mapping[str, Any]) -> Reply | None:
        """A chat completion from a log, as a reply for `answer`. With None, its text is the answer."""
        return None

    def most_tokens(self, request: Request) -> Tokens | None:
        """A bound for the call, to keep a cap on spending. What has no bound is infinite."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Release whatever the calls opened."""


class Connector(Component):
    """Calls one member. Its price is by the call, by the token or by the second; or else its cost is time."""

    role: ClassVar[str] = "connector"
    chats: ClassVar[bool] = True
    """Whether it sends `Request.messages` to a model. Such calls are never taken to be free of charge."""

    cost: _Price | None = None
    """The price of a call."""
    input_per_million: _Price | None = None
    output_per_million: _Price | None = None
    cached_input_per_million: _Price | None = None
    """By default, as for other input."""
    cost_per_second: _Price | None = None
    """The price of the measured time."""
    concurrency: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The most calls at once."""
    timeout: Annotated[float, Field(gt=0)] = 120
    """Seconds for an attempt. In serving, it is for all attempts and the pauses between them."""
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    """Further attempts after one that failed. By default, 4 in recording and 1 in serving."""
    samples: Annotated[int, Field(ge=1, le=limits.SAMPLES.most)] = 1
    """How often it may be asked about one example."""
    system: str | None = None
    template: str | None = None
    """These two replace the config's own for this member."""

    @abstractmethod
    def bind(self, folder: Path) -> Client:
        """Get ready, or raise if something is missing. Paths start from `folder`, which holds the config."""

    def key_variables(self) -> Sequence[str]:
        """The environment variables that hold its credentials. No member's error shows their values."""
        return ()

    def token_prices(self, reply: Reply | None) -> Tokens:
        """The prices of a million of this reply's tokens; or, without a reply, the highest to expect."""
        read, cached = self.input_per_million or 0, self.cached_input_per_million
        return Tokens(read, self.output_per_million or 0, read if cached is None else cached)

    @model_validator(mode="after")
    def _has_at_most_one_price(self) -> Self:
        by_token = [name for name in _TOKEN_PRICES if getattr(self, name) is not None]
        prompts = [name for name in ("system", "template") if getattr(self, name) is not None]
        if not self.chats and (useless := by_token + prompts):
            raise ValueError(f"`{useless[0]}` does not apply to the kind {self.kind!r}, which sends no chat")
        if by_token and (self.input_per_million is None or self.output_per_million is None):
            raise ValueError("a price by the token needs both `input_per_million` and `output_per_million`")
        if bool(by_token) + (self.cost is not None) + (self.cost_per_second is not None) > 1:
            raise ValueError("give only one of `cost`, `cost_per_second`, and the prices by the token")
        return self
