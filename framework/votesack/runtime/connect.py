"""`connect`: an ensemble that calls its members itself, in an event loop of its own."""

import asyncio
import os
import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

from votesack.data.text import plain
from votesack.errors import VotesackError, quoted
from votesack.io.files import ConfigSource
from votesack.policy.ensemble import Ensemble, OnError
from votesack.policy.service import Decision
from votesack.policy.session import is_forgiving
from votesack.runtime.caller import BackgroundLoop
from votesack.runtime.lineup import live_options
from votesack.runtime.live import LiveEnsemble
from votesack.runtime.rows import MESSAGES, PROMPT, Row, chat_in, checked_prompt, unpacked, usual_title


def connect(
    ensemble: str | os.PathLike[str] | Ensemble | None = None,
    config: ConfigSource | None = None,
    *,
    reference: str | None = None,
    promise: float | None = None,
    audit: float | None = None,
    out: str | os.PathLike[str] | None = None,
    mean_budget: float | None = None,
    on_defer: str | None = None,
    log: str | os.PathLike[str] | None = None,
    log_prompts: bool = False,
    log_columns: Iterable[str] = (),
    on_error: OnError = "abstain",
    sticky: bool = True,
    overrides: Iterable[str] = (),
) -> "Connection":
    """Serve an ensemble by the config that `record` used; or start as one member, and learn to be cheaper.

    It warns if a member is called otherwise now, and under a promise it refuses.

    Args:
        ensemble: A saved one, or a result's.
        config: How each member is called. It may name code to run.
        reference, promise: In place of an ensemble: a trusted member, and the share of all requests so far
            that must get its answer. That holds at all times, in at least 90% of runs.
        audit: The share of the requests to put to all the config's members, and its judge, after the reply.
            They are compared with the `reference`, or else with the best member. A promise needs none.
        out: A folder for the audits, what is learned, and the state for a restart. `status` reads it.
        mean_budget: The mean cost to hold; by default, the budget that the ensemble was chosen under.
        on_defer: The member that answers what the ensemble's promise would defer.
        log: A file of JSON Lines to add each decision to. `evaluate` reads it.
        log_prompts: Let the log, the audits and warnings hold users' text: prompts, all other columns,
            answers in free text, and the members' own errors.
        log_columns: Without that, the columns to log beside `id`, `truth` and the ensemble's inputs.
        on_error: By default a member whose call fails is passed over. With "raise", the decision fails.
        sticky: Keep a conversation with its member. Turn it off for examples that were not recorded.
        overrides: Changes to the config, such as "members.small.timeout=5".
    """
    options = live_options(locals() | {"is_forgiving": is_forgiving(on_error)})
    return Connection(LiveEnsemble(ensemble, config, options))


class Connection:
    """An ensemble with its members at hand. Get one from `connect`, and share it among threads and tasks.

    It closes at the end of a `with` block, or when it is no longer used.
    """

    def __init__(self, live: LiveEnsemble) -> None:
        self._live = live
        self._loop = BackgroundLoop(live.close_clients, live.finish_audits)
        self._close = weakref.finalize(self, _close, self._loop, live)

    @property
    def ensemble(self) -> Ensemble:
        """The one that was given, or else the reference alone."""
        return self._live.lineup.home.ensemble

    def decide(self, prompt: str | Mapping[str, Any], *, inputs: Mapping[str, Any] | None = None) -> Decision:
        """Call the members that are needed for one example.

        Args:
            prompt: The text, or the whole row, which may hold a conversation.
            inputs: Its other columns: for the ensemble's inputs, the template, the functions and the log.
        """
        return self._loop.run(partial(self._decide, _row_of(prompt, inputs)))

    async def adecide(
        self, prompt: str | Mapping[str, Any], *, inputs: Mapping[str, Any] | None = None
    ) -> Decision:
        """`decide`, to be awaited. Cancelling it cancels the calls that are under way."""
        return await asyncio.wrap_future(self._loop.submit(partial(self._decide, _row_of(prompt, inputs))))

    def reload(self) -> None:
        """Read the ensemble and the config again. If that raises, the old ones go on serving."""
        self._live.reload()

    def close(self) -> None:
        """Give open audits a few seconds, cancel what is under way, and close the connections."""
        self._close()

    async def _decide(self, row: Row) -> Decision:
        exchange = self._live.exchange(row, chat_in(row))
        try:
            return await exchange.decide()
        finally:
            self._live.settle(exchange)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _close(loop: BackgroundLoop, live: LiveEnsemble) -> None:
    loop.close()
    live.close()


def _row_of(prompt: Any, inputs: Any) -> Row:
    """The row of `decide`'s arguments, as `record` would make it of a table's."""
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
