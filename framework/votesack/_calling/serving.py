"""One decision by real calls: an ensemble asks its members, as they were asked when they were recorded."""

import asyncio
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from votesack._calling.decision_log import DecisionLog
from votesack._calling.member import Member
from votesack._calling.rows import Row
from votesack._calling.throttle import Throttle
from votesack._data.answer import Answer
from votesack._formats.writing import storable
from votesack._interfaces.connector import CallError, Reply, Request
from votesack._plugin.errors import VotesackError
from votesack._serve.call_setup import CallSetup
from votesack._serve.ensemble import Ensemble, OnError
from votesack._serve.service import Decision

# Somebody is waiting, and the next member can answer: one quick retry, and no long pause.
_USUAL_RETRIES, _PATIENCE_SECONDS = 1, 2

_log = logging.getLogger("votesack")


class LiveEnsemble:
    """All its decisions must run in one event loop."""

    def __init__(
        self, ensemble: Ensemble, members: Sequence[Member], on_error: OnError, log: DecisionLog | None
    ) -> None:
        self._ensemble = ensemble
        self._members = {member.name: member for member in members}
        self._throttles = {member.name: _throttle_for(member) for member in members}
        self._on_error = on_error
        self._log = log
        self._failing: set[str] = set()
        setups = ensemble.recorded_with or {}
        self._is_timed = any(setup.is_timed for setup in setups.values())
        # Calls side by side would slow each other down, and so take longer than was recorded.
        self._is_parallel = not any(member.goes_by_time for member in members)
        for member in members:
            if member.name in setups:
                for change in _changes(member, setups[member.name]):
                    warnings.warn(change, stacklevel=3)

    async def decide(self, row: Row) -> Decision:
        # All at the start, so that a missing column is an error and not a member's failure.
        requests = {name: member.request(row) for name, member in self._members.items()}
        answers: dict[str, Answer] = {}

        async def ask(name: str) -> Answer:
            try:
                answers[name] = await self._answer(self._members[name], requests[name])
            except VotesackError as error:
                raise self._noted(name, error) from None
            self._failing.discard(name)
            return answers[name]

        # The rule learned from the inputs as the votes table spells them.
        inputs = {title: storable(value) if isinstance(value, str) else value for title, value in row.items()}
        decision = await self._ensemble.adecide(
            ask, inputs=inputs, on_error=self._on_error, parallel=self._is_parallel, trace=True
        )
        if self._log:
            self._log.write(row, answers, decision)
        return decision

    async def _answer(self, member: Member, request: Request) -> Answer:
        try:
            async with asyncio.timeout(member.connector.timeout):
                reply = await self._throttles[member.name].call(partial(member.attempt, request))
        except TimeoutError:
            raise member.timeout_error() from None
        answer = member.answer(request, reply, whole=self._ensemble._service.serves_whole)
        return replace(answer, cost=self._cost(member, reply))

    def _cost(self, member: Member, reply: Reply) -> float | None:
        """In the ensemble's unit. None leaves it to the member's recorded mean."""
        if self._is_timed:
            return reply.seconds
        cost = member.cost(reply)
        return None if cost.is_time else cost.amount

    def _noted(self, name: str, error: VotesackError) -> CallError:
        """A member that is down is reported once, until it has answered again."""
        failure = CallError(f"a call to {self._members[name].title} failed: {error}")
        if self._on_error == "abstain" and name not in self._failing:
            _log.warning("Passing over a member, since %s", failure)
        self._failing.add(name)
        return failure


def _throttle_for(member: Member) -> Throttle:
    connector = member.connector
    most = connector.concurrency or (None if member.client.overlaps else 1)
    retries = _USUAL_RETRIES if connector.retries is None else connector.retries
    return Throttle(asyncio.Semaphore(most) if most else nullcontext(), retries, _PATIENCE_SECONDS)


def _changes(member: Member, recorded: CallSetup) -> Iterator[str]:
    if differences := member.setup(is_timed=recorded.is_timed).differences_from(recorded):
        yield (
            f"{member.title} is not called as it was recorded: {'; '.join(differences)}. The ensemble's "
            "figures may not hold, so record and select again."
        )
    if recorded.is_timed and member.has_price:
        yield f"{member.title} has a price, which is not used, since the ensemble's costs are seconds."
    if not recorded.is_timed and member.connector.chats and not member.has_price:
        yield f"{member.title} has no price now, so each of its calls counts at its recorded mean cost."
