"""One member, or the judge, ready to be called. Recording and serving both go through it."""

import asyncio
import hashlib
import json
import math
import time
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from votesack.data.answer import Answer
from votesack.data.call import Tokens, bill
from votesack.errors import VotesackError, printable, quoted
from votesack.plugin.connector import CallError, Connector, Forward, Reply, Request
from votesack.policy.parts import CallSetup
from votesack.runtime.config import ModelsConfig, redacted
from votesack.runtime.dataset import MESSAGES, chat_in
from votesack.runtime.rows import TRUTH, Chat, Row, Template, as_refusal, plain, vote_of, whole_of

_REFUSED = "refused"


class Cost(NamedTuple):
    amount: float | None
    """None if it is not known."""
    is_time: bool = False


class Member:
    def __init__(
        self,
        name: str,
        connector: Connector,
        folder: Path,
        *,
        system: str | None,
        template: str,
        secrets: Collection[str],
        labels: list[str] | None = None,
        is_judge: bool = False,
    ) -> None:
        """`system` and `template` count unless the connector has its own. `secrets` are everyone's."""
        self.name = name
        self.connector = connector
        self.labels = labels
        self.is_judge = is_judge
        self.title = "the judge" if is_judge else quoted(name)
        self._secrets = secrets
        self._system = (system if connector.chats else None) if connector.system is None else connector.system
        self.template = Template(connector.template or template) if connector.chats else None
        try:
            self.client = connector.bind(folder)
        except VotesackError as error:
            place = "judge" if is_judge else f"members.{printable(name)}"
            raise VotesackError(f"{place}: {redacted(error, secrets)}") from None

    @classmethod
    def named(cls, name: str, config: ModelsConfig, folder: Path) -> "Member":
        return cls(
            name,
            config.members[name],
            folder,
            system=config.system,
            template=config.template,
            secrets=config.secrets(),
            labels=config.labels,
        )

    def request(self, row: Row, chat: Chat | None = None) -> Request:
        """Each gets a row of its own, which it may change."""
        own, chat = Row(plain(row.without(TRUTH))), chat or chat_in(row)
        if self.template is None:
            if chat:
                own[MESSAGES] = plain(chat.messages)
            return Request(own, (), self.labels)
        return self.chat_request(own, self.template, chat)

    def chat_request(self, row: Row, template: Template, chat: Chat | None) -> Request:
        if chat and MESSAGES in template.columns:
            row = Row({**row, MESSAGES: list(chat.messages)})
        prompt = template.filled(row)
        system = [{"role": "system", "content": self._system}] if self._system else []
        if chat is None:
            return Request(row, [*system, {"role": "user", "content": prompt}], self.labels)
        options = {name: own for name, own in chat.options.items() if name not in template.columns}
        return Request(row, chat.messages_with(system, prompt), self.labels, options=options)

    def key(self, request: Request) -> str:
        """Without the client's `dependencies`, which a `Call` adds."""
        return _digest([self.connector.kind, self.client.key(request)])

    @cached_property
    def dependencies(self) -> str:
        """An ending for its keys and for the digest of its parameters; empty if it has none."""
        return f"+{_digest(self.client.dependencies)[:8]}" if self.client.dependencies else ""

    def setup(self, *, is_timed: bool) -> CallSetup:
        prompt = [self._system or None, self.template.text] if self.template else None
        return CallSetup(
            model=self.client.model,
            prompt=_digest(prompt)[:8],
            parameters=_digest([self.connector.kind, self.client.parameters])[:8] + self.dependencies,
            labels=_digest(sorted(self.labels or ()))[:8],
            is_timed=is_timed,
        )

    async def attempt(self, request: Request, forward: Forward | None = None) -> Reply:
        """One call within the timeout. Whatever goes wrong becomes a `CallError`, without any key.

        A long stream is no slow one, so whoever takes its chunks keeps the time.
        """
        started, limit = time.perf_counter(), asyncio.timeout(None if forward else self.connector.timeout)
        try:
            async with limit:
                reply = await (self.client.stream(request, forward) if forward else self.client.call(request))
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise asyncio.CancelledError from None
            raise (self.timeout_error() if limit.expired() else self._as_ours(error)) from None
        seconds = time.perf_counter() - started if reply.seconds is None else reply.seconds
        try:
            cost = _stated_cost(reply.cost)
            return replace(reply, content=plain(reply.content), cost=cost, seconds=seconds)
        except (TypeError, RecursionError) as error:
            summary = "its answer cannot be kept"
            raise CallError(
                f"{summary}: {redacted(error, self._secrets)}",
                summary=summary,
                transient=False,
                maybe_billed=True,
            ) from None

    def timeout_error(self) -> CallError:
        cause = f"no reply within {self.connector.timeout:g} s"
        return CallError(cause, kind="timeout", summary=cause, maybe_billed=True)

    def answer(self, request: Request, reply: Reply, *, whole: bool) -> Answer:
        """`whole` is for a judge to score, or for an ensemble that was learned from scores."""
        try:
            answer = self.client.answer(request, reply)
            if is_refused(reply):
                answer = Answer() if self.labels else as_refusal(answer)
            return (whole_of if whole else vote_of)(self.name, answer, self.labels)
        except VotesackError as error:
            cause = redacted(error, self._secrets)
            raise CallError(cause, summary="its reply is no answer", transient=False) from None

    @property
    def has_price(self) -> bool:
        prices = (self.connector.cost, self.connector.cost_per_second, self.connector.input_per_million)
        return any(price is not None for price in prices)

    @property
    def goes_by_time(self) -> bool:
        """Whether other calls that slow it down would raise its cost."""
        return self.connector.cost_per_second is not None or not (self.has_price or self.is_judge)

    def cost(self, reply: Reply) -> Cost:
        connector = self.connector
        if reply.cost is not None:
            return Cost(reply.cost)
        if connector.input_per_million is not None:
            return Cost(reply.tokens and self._bill(reply.tokens))
        if connector.cost_per_second is not None:
            return Cost(connector.cost_per_second * (reply.seconds or 0))
        return Cost(reply.seconds, is_time=True) if connector.cost is None else Cost(connector.cost)

    def cost_bound(self, request: Request) -> float:
        """The most that an attempt can cost; infinite if that is not known. Without a price, it is free."""
        connector = self.connector
        if connector.input_per_million is None:
            return connector.cost or (connector.cost_per_second or 0) * connector.timeout
        read, written, _ = self.client.most_tokens(request) or Tokens(math.inf, math.inf)
        reading = max(connector.input_per_million, connector.cached_input_per_million or 0)
        sides = ((read, reading), (written, connector.output_per_million))
        return sum(count * price for count, price in sides if price) / 1e6

    def _as_ours(self, error: BaseException) -> CallError:
        if isinstance(error, CallError):
            ours = error
        elif isinstance(error, VotesackError):
            ours = CallError(str(error), kind="misconfigured", transient=False, fatal=True)
        else:
            ours = CallError(
                f"{type(error).__name__}: {error}", summary=type(error).__name__, maybe_billed=True
            )
        ours.args = (redacted(ours, self._secrets),)
        return ours

    def _bill(self, tokens: Tokens) -> float:
        own = self.connector
        reading, writing = own.input_per_million or 0, own.output_per_million or 0
        rereading = reading if own.cached_input_per_million is None else own.cached_input_per_million
        cached = min(tokens.cached, tokens.read)
        return bill(tokens.read, tokens.written, cached, Tokens(reading, writing, rereading)) / 1e6


def is_refused(reply: Reply | None) -> bool:
    return reply is not None and reply.problem == _REFUSED


def _stated_cost(given: Any) -> float | None:
    if given is not None and not (isinstance(given, Real | Decimal) and 0 <= float(given) < math.inf):
        raise TypeError(f"its cost should be 0 or more, not {quoted(given)}")
    return None if given is None else float(given)


def _digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:32]
