"""A saved ensemble that calls its members itself."""

import asyncio
import logging
import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from votesack.errors import VotesackError, listed, quoted
from votesack.io.files import ConfigSource
from votesack.policy.batches import is_forgiving
from votesack.policy.ensemble import Ensemble, OnError, load
from votesack.policy.service import Decision
from votesack.runtime.background import BackgroundLoop
from votesack.runtime.config import read_models
from votesack.runtime.dataset import MESSAGES, checked_prompt, unpacked
from votesack.runtime.exchange import Chunk, Exchange, LiveMember
from votesack.runtime.log import DecisionLog
from votesack.runtime.member import Member
from votesack.runtime.rows import PROMPT, Chat, Row, plain, usual_title

# MERGED A saved ensemble with its members and its log at hand. `connect` and `serve` are drivers of it.

_ROUNDING = 1 + 1e-9

_log = logging.getLogger("votesack")


class LiveEnsemble:
    """All its decisions must run in one event loop. `connect` documents the arguments."""

    def __init__(
        self,
        ensemble: str | os.PathLike[str] | Ensemble,
        config: ConfigSource,
        *,
        log: str | os.PathLike[str] | None,
        log_prompts: bool,
        log_columns: Iterable[str],
        on_error: OnError,
        overrides: Iterable[str],
    ) -> None:
        self._forgiving = is_forgiving(on_error)
        columns = [log_columns] if isinstance(log_columns, str) else list(log_columns)
        if (log_prompts or columns) and log is None:
            raise VotesackError(f"{'log_prompts' if log_prompts else 'log_columns'}: it needs a `log`")
        self.ensemble = _loaded(ensemble)
        members = _members_of(self.ensemble, config, overrides)
        self.members = {
            member.name: LiveMember(member, self.ensemble, quotes=log_prompts) for member in members
        }
        self._service = replace(self.ensemble.service, quotes=log_prompts)
        usual_costs = math.fsum(member.usual_cost for member in self.members.values())
        self._spare_budget = _hard_budget(self.ensemble) * _ROUNDING - usual_costs
        if not self.ensemble.recorded_with:
            _log.info(
                "The ensemble does not say how its members were recorded, so the config is not checked."
            )
        for member in self.members.values():
            for change in member.changes():
                warnings.warn(change, stacklevel=3)
        self._log = (
            None
            if log is None
            else DecisionLog(Path(log), self.ensemble, members, columns, keeps_text=log_prompts)
        )

    def exchange(self, row: Row, chat: Chat | None = None) -> Exchange:
        """Raises if the row lacks something. Nobody is called yet."""
        return Exchange(
            self._service, self.members, row, chat, forgiving=self._forgiving, spare_budget=self._spare_budget
        )

    async def decide(self, exchange: Exchange, forward: Callable[[Chunk], None] | None = None) -> Decision:
        """Calls are paid for however it ends, so they are logged even if it is cancelled."""
        try:
            await exchange.run(forward)
        finally:
            decision = exchange.decision
            if self._log and (decision.asked or not exchange.session.wanted):
                self._log.write(exchange, decision)
        return decision


def _hard_budget(ensemble: Ensemble) -> float:
    """The limit on the members' total cost that it was chosen under; infinite if there was none."""
    total = math.fsum(ensemble.costs)
    if ensemble.forms is None:
        # Such a file does not say, but its members did fit.
        return total
    limits = (ensemble.hard_budget, ensemble.budget)
    # A budget that the members do not fit is a mean budget.
    return next((limit for limit in limits if limit is not None and total <= limit * _ROUNDING), math.inf)


def _loaded(ensemble: str | os.PathLike[str] | Ensemble) -> Ensemble:
    if not isinstance(ensemble, Ensemble | str | os.PathLike):
        raise VotesackError(
            f"ensemble: should be a path or a result's `ensemble`, not {type(ensemble).__name__}"
        )
    loaded = ensemble if isinstance(ensemble, Ensemble) else load(ensemble)
    if loaded.service.takes_points:
        raise VotesackError("ensemble: it decides on points, and connectors give labels or text")
    return loaded


def _members_of(ensemble: Ensemble, config: ConfigSource, overrides: Iterable[str]) -> list[Member]:
    models, folder = read_models(config, overrides)
    if absent := [name for name in ensemble.members if name not in models.members]:
        raise VotesackError(
            f"the config lacks the ensemble's {listed(absent)}; it has {listed(models.members)}"
        )
    return [Member.named(name, models, folder) for name in ensemble.members]


class Connection:
    """An ensemble with its members at hand. Get one from `connect`, and share it among threads and tasks.

    It closes at the end of a `with` block, or when it is no longer used.
    """

    ensemble: Ensemble

    def __init__(self, live: LiveEnsemble) -> None:
        self.ensemble = live.ensemble
        self._live = live
        self._loop = BackgroundLoop(own.member.client for own in live.members.values())
        weakref.finalize(self, self._loop.close)

    def decide(self, prompt: str | Mapping[str, Any], *, inputs: Mapping[str, Any] | None = None) -> Decision:
        """Call the members that are needed for one example.

        Args:
            prompt: The text, or the whole row, which may hold a conversation.
            inputs: Its other columns: for the ensemble's inputs, the template, the functions and the log.
        """
        return self._loop.run(partial(self._live.decide, self._live.exchange(_row_of(prompt, inputs))))

    async def adecide(
        self, prompt: str | Mapping[str, Any], *, inputs: Mapping[str, Any] | None = None
    ) -> Decision:
        """`decide`, to be awaited. Cancelling it cancels the calls that are under way."""
        return await asyncio.wrap_future(
            self._loop.submit(partial(self._live.decide, self._live.exchange(_row_of(prompt, inputs))))
        )

    def close(self) -> None:
        """Cancel what is under way, and close the connections to the servers."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def connect(
    ensemble: str | os.PathLike[str] | Ensemble,
    config: ConfigSource,
    *,
    log: str | os.PathLike[str] | None = None,
    log_prompts: bool = False,
    log_columns: Iterable[str] = (),
    on_error: OnError = "abstain",
    overrides: Iterable[str] = (),
) -> Connection:
    """Serve an ensemble through the config that `record` used.

    It warns if a member is called otherwise now, and under a promise it refuses.

    Args:
        ensemble: A saved one, or a result's.
        config: How each member is called. It may name code to run.
        log: A file of JSON Lines to add each decision to. `evaluate` reads it.
        log_prompts: Let the log and warnings hold users' text: prompts, all other columns, answers in free
            text, and the members' own errors.
        log_columns: Without that, the columns to log beside `id`, `truth` and the ensemble's inputs.
        on_error: By default a member whose call fails is passed over. With "raise", the decision fails.
        overrides: Changes to the config, such as "members.small.timeout=5".
    """
    return Connection(
        LiveEnsemble(
            ensemble,
            config,
            log=log,
            log_prompts=log_prompts,
            log_columns=log_columns,
            on_error=on_error,
            overrides=overrides,
        )
    )


def _row_of(prompt: Any, inputs: Any) -> Row:
    """As `record` makes it of a table's row."""
    given = prompt if hasattr(prompt, "keys") else {PROMPT: prompt}
    if inputs is not None and not hasattr(inputs, "keys"):
        raise VotesackError(f"inputs: should be a mapping from names to values, not {quoted(inputs)}")
    row, title = Row(), PROMPT
    try:
        for source in ({} if inputs is None else inputs, given):
            for title in map(str, source.keys()):
                row[usual_title(title)] = plain(source[title])
        title = MESSAGES
        row = unpacked(row)
        if (title := PROMPT) in row:
            row[PROMPT] = checked_prompt(row)
    except TypeError as error:
        raise VotesackError(f"{quoted(title)}: {error}") from None
    return row
