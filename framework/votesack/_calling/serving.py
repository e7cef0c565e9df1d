"""A saved ensemble with its members and its log at hand. `connect` and `serve` are drivers of it."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from votesack._calling.chat import Chat
from votesack._calling.config import read_models
from votesack._calling.decision_log import DecisionLog
from votesack._calling.exchange import Chunk, Exchange
from votesack._calling.live_member import LiveMember
from votesack._calling.member import Member
from votesack._calling.rows import Row
from votesack._formats.documents import ConfigSource
from votesack._plugin.errors import VotesackError, listed
from votesack._serve.ensemble import Ensemble, OnError
from votesack._serve.loading import load
from votesack._serve.replies import is_forgiving
from votesack._serve.service import Decision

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
        on_error: OnError,
        overrides: Iterable[str],
    ) -> None:
        self._forgiving = is_forgiving(on_error)
        if log_prompts and log is None:
            raise VotesackError("log_prompts: it needs a `log`")
        self.ensemble = _loaded(ensemble)
        members = _members_of(self.ensemble, config, overrides)
        self.members = {member.name: LiveMember(member, self.ensemble) for member in members}
        self._log = (
            None if log is None else DecisionLog(Path(log), self.ensemble, members, keeps_text=log_prompts)
        )
        if not self.ensemble.recorded_with:
            _log.info(
                "The ensemble does not say how its members were recorded, so the config is not checked."
            )
        for member in self.members.values():
            for change in member.changes():
                warnings.warn(change, stacklevel=3)

    def exchange(self, row: Row, chat: Chat | None = None) -> Exchange:
        """Raises if the row lacks something. Nobody is called yet."""
        return Exchange(self.ensemble._service, self.members, row, chat, forgiving=self._forgiving)

    async def decide(self, exchange: Exchange, forward: Callable[[Chunk], None] | None = None) -> Decision:
        await exchange.run(forward)
        decision = exchange.decision
        if self._log:
            self._log.write(exchange, decision)
        return decision


def _loaded(ensemble: str | os.PathLike[str] | Ensemble) -> Ensemble:
    if not isinstance(ensemble, Ensemble | str | os.PathLike):
        raise VotesackError(
            f"ensemble: should be a path or a result's `ensemble`, not {type(ensemble).__name__}"
        )
    loaded = ensemble if isinstance(ensemble, Ensemble) else load(ensemble)
    if loaded._service.takes_points:
        raise VotesackError("ensemble: it decides on points, and connectors give labels or text")
    return loaded


def _members_of(ensemble: Ensemble, config: ConfigSource, overrides: Iterable[str]) -> list[Member]:
    models, folder = read_models(config, overrides)
    if absent := [name for name in ensemble.members if name not in models.members]:
        raise VotesackError(
            f"the config lacks the ensemble's {listed(absent)}; it has {listed(models.members)}"
        )
    return [Member.named(name, models, folder) for name in ensemble.members]
