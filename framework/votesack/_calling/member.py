"""One member, or the judge, ready to be called. Recording and serving both go through it."""

import asyncio
import hashlib
import json
import math
import time
from collections.abc import Collection
from dataclasses import replace
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from votesack._calling.answers import vote_of, whole_of
from votesack._calling.chat import Chat
from votesack._calling.config import JUDGED, ModelsConfig
from votesack._calling.redaction import redacted
from votesack._calling.rows import TRUTH, Row, Template, plain
from votesack._data.answer import Answer
from votesack._data.tokens import Tokens, bill
from votesack._interfaces.connector import CallError, Connector, Forward, Reply, Request
from votesack._plugin.errors import VotesackError, printable, quoted
from votesack._serve.call_setup import CallSetup

_RUBRIC = "Rate the answer from 0, useless, to 10, perfect. Reply with the number alone."
_JUDGE = f"Question:\n{{prompt}}\n\nAnswer:\n{{{JUDGED}}}\n\n{_RUBRIC}"
_JUDGE_WITH_TRUTH = f"Question:\n{{prompt}}\n\nReference:\n{{truth}}\n\nAnswer:\n{{{JUDGED}}}\n\n{_RUBRIC}"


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
        key_variables: Collection[str],
        labels: list[str] | None = None,
        is_judge: bool = False,
    ) -> None:
        """`system` and `template` count unless the connector has its own. `key_variables` are everyone's."""
        self.name = name
        self.connector = connector
        self.labels = labels
        self.is_judge = is_judge
        self.title = "the judge" if is_judge else quoted(name)
        self._key_variables = key_variables
        self._system = system if connector.system is None else connector.system
        self.template = Template(connector.template or template) if connector.chats else None
        try:
            self.client = connector.bind(folder)
        except VotesackError as error:
            place = "judge" if is_judge else f"members.{printable(name)}"
            raise VotesackError(f"{place}: {redacted(error, key_variables)}") from None

    @classmethod
    def named(cls, name: str, config: ModelsConfig, folder: Path) -> "Member":
        return cls(
            name,
            config.members[name],
            folder,
            system=config.system,
            template=config.template,
            key_variables=config.key_variables(),
            labels=config.labels,
        )

    @classmethod
    def judging(cls, config: ModelsConfig, folder: Path, *, has_truth: bool) -> "Member | None":
        if config.judge is None:
            return None
        return cls(
            "judge",
            config.judge,
            folder,
            system=None,
            template=_JUDGE_WITH_TRUTH if has_truth else _JUDGE,
            key_variables=config.key_variables(),
            is_judge=True,
        )

    def request(self, row: Row, judged: Any = None, chat: Chat | None = None) -> Request:
        """Each gets a row of its own, which it may change."""
        own = Row(plain(row if self.is_judge else row.without(TRUTH)))
        if self.template is None:
            return Request(own, (), self.labels, judged)
        prompt = self.template.filled(Row({**own, JUDGED: judged}) if self.is_judge else own)
        system = [{"role": "system", "content": self._system}] if self._system else []
        if chat:
            return Request(own, chat.messages_with(system, prompt), self.labels, options=chat.options)
        return Request(own, [*system, {"role": "user", "content": prompt}], self.labels, judged)

    def key(self, request: Request) -> str:
        return _digest([self.connector.kind, self.client.key(request)])

    def setup(self, *, is_timed: bool) -> CallSetup:
        prompt = [self._system or None, self.template.text] if self.template else None
        return CallSetup(
            model=self.client.model,
            prompt=_digest(prompt)[:8],
            parameters=_digest([self.connector.kind, self.client.parameters])[:8],
            labels=_digest(sorted(self.labels or ()))[:8],
            is_timed=is_timed,
        )

    async def attempt(self, request: Request, forward: Forward | None = None) -> Reply:
        """One call within the timeout. Whatever goes wrong becomes an error of ours, without any key.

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
            raise CallError(
                f"its answer cannot be kept: {error}", transient=False, maybe_billed=True
            ) from None

    def timeout_error(self) -> CallError:
        return CallError(f"no reply within {self.connector.timeout:g} s", maybe_billed=True)

    def answer(self, request: Request, reply: Reply, *, whole: bool) -> Answer:
        """`whole` is for a judge to score, or for an ensemble that was learned from scores."""
        try:
            return (whole_of if whole else vote_of)(
                self.name, self.client.answer(request, reply), self.labels
            )
        except VotesackError as error:
            raise CallError(redacted(error, self._key_variables), transient=False) from None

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

    def cost_bound(self, request: Request) -> tuple[float, bool]:
        """The most that the call can cost, as far as that is known; and whether that is all of it."""
        if self.connector.cost is not None:
            return self.connector.cost, True
        if self.connector.input_per_million is None or (tokens := self.client.most_tokens(request)) is None:
            return 0, False
        is_endless = math.isinf(tokens.written)
        written = 0 if is_endless else tokens.written
        bills = (self._bill(Tokens(tokens.read, written, cached)) for cached in (0, tokens.read))
        return max(bills), not is_endless or self.connector.output_per_million == 0

    def _as_ours(self, error: BaseException) -> VotesackError:
        ours = error
        if not isinstance(ours, VotesackError):
            ours = CallError(f"{type(error).__name__}: {error}", maybe_billed=True)
        ours.args = (redacted(ours, self._key_variables),)
        return ours

    def _bill(self, tokens: Tokens) -> float:
        own = self.connector
        reading, writing = own.input_per_million or 0, own.output_per_million or 0
        rereading = reading if own.cached_input_per_million is None else own.cached_input_per_million
        cached = min(tokens.cached, tokens.read)
        return bill(tokens.read, tokens.written, cached, Tokens(reading, writing, rereading)) / 1e6


def _stated_cost(given: Any) -> float | None:
    if given is not None and not (isinstance(given, Real | Decimal) and 0 <= float(given) < math.inf):
        raise TypeError(f"its cost should be 0 or more, not {quoted(given)}")
    return None if given is None else float(given)


def _digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:32]
