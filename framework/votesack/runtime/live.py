"""A served ensemble over its life: each request from its policy to its audit, reloads, and its learner.

`connect` and the gateway each hold one `LiveEnsemble`. Its requests run in their event loop. All that is
slow, such as reading files, runs in a thread that watches the account for news.
"""

import asyncio
import logging
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from votesack.data.call import Call
from votesack.errors import VotesackError, listed
from votesack.io.files import ConfigSource
from votesack.io.outputs import write_atomically
from votesack.plugin.connector import Client
from votesack.policy.ensemble import Ensemble
from votesack.runtime.caller import Caller, close_all
from votesack.runtime.exchange import Exchange
from votesack.runtime.folder import ServingFolder, SharedAccount
from votesack.runtime.learner import LearnerProcess
from votesack.runtime.lineup import Lineup, LiveOptions, loaded, reference_alone
from votesack.runtime.member import read_models
from votesack.runtime.overspending import Overspending
from votesack.runtime.roster import Roster
from votesack.runtime.rows import Chat, Row
from votesack.runtime.steering import Assignment, Steering, begin_lesson, set_budget, start_anew

_SECONDS_BETWEEN_LOOKS = 0.02
# Each holds its request. Further requests are not audited, and so under a promise go to the reference.
_MOST_OPEN_AUDITS = 256
# An audit waits for this long, so that its reply is sure to have gone out.
_SECONDS_AFTER_A_REPLY = 0.001
_SECONDS_TO_FINISH_AUDITS = 5
# An empty balance is a sign of overspending already, so fewer decisions must confirm it.
_FEWEST_IN_DEBT = 20
_UNCHECKED = "The ensemble does not say how its members were recorded, so the config is not checked."
_RELOAD_FAILED = "The old ensemble and config go on serving, since the new ones failed: %s"
_TAKEN_OVER = (
    "%s: another program has taken the folder, with another reference or promise. This one now counts and "
    "learns nothing; give each a folder of its own."
)

_log = logging.getLogger("votesack")


class LiveEnsemble:
    """An ensemble that is being served. `connect` documents the arguments.

    Attributes:
        lineup: What new requests get.
        on_audit: Hears of each call that an audit has made.
    """

    def __init__(
        self,
        ensemble: str | os.PathLike[str] | Ensemble | None,
        config: ConfigSource | None,
        options: LiveOptions,
        for_workers: Path | None = None,
        *,
        is_worker: bool = False,
    ) -> None:
        """In `for_workers`, the first process leaves the account and the files that it has found sound."""
        if config is None or (ensemble is None) == (options.promise is None):
            raise VotesackError("give a config, and either an ensemble or a `reference` and a `promise`")
        if options.out and sys.platform == "win32":
            raise VotesackError("out: it needs the file locks of Linux or macOS")
        self.on_audit: Callable[[Call], None] = lambda _: None
        self._source = ensemble
        self._config = config
        self._options = options
        self._for_workers = for_workers
        self._is_worker = is_worker
        self._folder = folder = ServingFolder(options.out) if options.out else None
        self._audits: set[asyncio.Task[None]] = set()
        self._overspending: Overspending | None = None
        self._unpaced_cost = 0.0
        # The callers that any open request may use, and the clients of those that are gone.
        self._callers = weakref.WeakSet[Caller]()
        self._retired: deque[Client] = deque()
        self._changing = threading.Lock()
        self._closing = threading.Event()
        self._wants_reload = False
        self._watcher: threading.Thread | None = None
        if folder and not folder.account.exists():
            folder.pool.check()
        account = folder.account if folder else for_workers and for_workers / "account"
        self.steering = Steering(SharedAccount(account))
        self._reloads = self.steering.shared.unlocked.reloads
        self._install(self._read(None), "Started")
        self._learner = LearnerProcess(folder) if folder and not is_worker else None
        if self._learner:
            # Or the first thousands of requests of a busy gateway would pass while it starts.
            self._learner.keep_running(wait=options.promise is not None)
        if folder:
            self.watch()

    @property
    def version(self) -> str:
        """The version of the policy that a request would get now."""
        lineup = self.lineup
        return lineup.rungs[self.steering.foreseen(lineup.ladder)].version

    @property
    def is_over_budget(self) -> bool:
        return bool(self._overspending and self._overspending.is_over)

    def exchange(self, row: Row, chat: Chat | None, *, is_real: bool = True) -> Exchange:
        """The decision to make. Give it to `settle` once it has ended; without `is_real`, nothing counts."""
        lineup, ladder = self.lineup, self.lineup.ladder
        if self._watcher and not self._watcher.is_alive():
            # The process has forked.
            self.watch()
        if not (is_usual := lineup.suits_all(row, chat)):
            # This raises for a missing column, which must not count as a member's failure.
            for member in lineup.home.members.values():
                member.request(row, chat)
        # A conversation keeps its member, unless the budget cannot be held otherwise.
        stays = lineup.conversations and chat and chat.has_history and not self.steering.is_in_debt
        pinned = ladder.home if stays or not is_usual else None
        if not is_real:
            place = self.steering.foreseen(ladder) if pinned is None else pinned
            return Exchange(lineup, Assignment(ladder, place), row, chat)
        may_audit = is_usual and len(self._audits) < _MOST_OPEN_AUDITS
        assignment = self.steering.assigned(ladder, pinned, may_audit=may_audit)
        try:
            return Exchange(lineup, assignment, row, chat)
        except VotesackError:
            self.steering.settled(assignment, 0, None, is_answered=False)
            raise

    def settle(self, exchange: Exchange) -> None:
        """Count the request, and begin its audit. Call it in the event loop, once the reply has gone out."""
        decision, consulted = exchange.decision, exchange.consulted
        is_answered = not (exchange.is_cut_short or exchange.has_failed)
        is_deferred = decision.deferred and decision.label is None
        self.steering.settled(
            exchange.assignment, decision.cost, consulted, is_answered=is_answered, is_deferred=is_deferred
        )
        if is_answered or decision.cost:
            self._watch_the_bill(exchange)
        if is_answered and exchange.assignment.is_audited:
            self._in_the_background(self._audit(exchange, was_open=not (consulted or is_deferred)))
        while self._retired:
            self._in_the_background(self._retired.pop().close())

    def reload(self) -> None:
        """Read the ensemble and the config again, and then have the other workers do so."""
        with self._changing:
            self._install(self._read(self.lineup.roster), "Reloaded")
            with self.steering.shared as account:
                self._reloads = account.reloads = account.reloads + 1

    def reload_soon(self) -> None:
        """`reload` in the watching thread. It takes no lock, so a signal's handler may call it."""
        self._wants_reload = True

    def watch(self) -> None:
        """Start the thread that takes up reloads and the learner's plans."""
        if not (self._watcher and self._watcher.is_alive()) and not self._closing.is_set():
            self._watcher = threading.Thread(target=self._watch, name="votesack-watch", daemon=True)
            self._watcher.start()

    async def finish_audits(self) -> None:
        if self._audits:
            await asyncio.wait(self._audits, timeout=_SECONDS_TO_FINISH_AUDITS)

    async def close_clients(self) -> None:
        await close_all([*self._callers, *self.lineup.roster.callers.values()])

    def close(self) -> None:
        """Stop watching, and wait for the learner to write the pool."""
        self._closing.set()
        if self._learner:
            self._learner.close()

    def _read(self, earlier: Roster | None) -> Lineup:
        options = self._options
        source, config = self._copies() if self._is_worker else (self._source, self._config)
        ensemble = None if source is None else loaded(source)
        models, folder = read_models(config, options.overrides)
        folder = Path(str(self._config)).parent if self._is_worker else folder
        models.refuse_unknown("reference", options.reference)
        models.refuse_unknown("on_defer", options.on_defer)
        if options.on_defer and not (ensemble and ensemble.promise):
            raise VotesackError(
                "on_defer: only an ensemble that was selected with a `promise` defers requests"
            )
        if ensemble is None:
            models = models.with_one_sample(str(options.reference))
            ensemble = reference_alone(models, str(options.reference))
        whole = ensemble.service.serves_replies
        roster = Roster(models, folder, earlier, whole=whole, quotes=options.log_prompts)
        return self._lined_up(ensemble, roster)

    def _copies(self) -> list[Any]:
        """Where workers, if there are any, read the ensemble and the config. Only sound files get there."""
        if not self._for_workers:
            return []
        sources = {"ensemble": self._source, "config": self._config}
        return [own and self._for_workers / f"{name}{Path(str(own)).suffix}" for name, own in sources.items()]

    def _lined_up(self, ensemble: Ensemble, roster: Roster) -> Lineup:
        return Lineup(ensemble, roster, self._options, self._folder, self.steering.shared.unlocked.edition)

    def _install(self, lineup: Lineup, event: str) -> None:
        """Serve it from now on. Only the first process tells the user, the learner and the workers."""
        if not self._is_worker:
            if not (lineup.home.ensemble.recorded_with or self._options.promise):
                _log.info(_UNCHECKED)
            for remark in dict.fromkeys(lineup.remarks):
                warnings.warn(remark, stacklevel=4)
            for source, copy in zip((self._source, self._config), self._copies(), strict=False):
                if copy:
                    write_atomically(copy, Path(str(source)).read_bytes())
            with self.steering.shared as account:
                set_budget(account, lineup.ladder.budget)
            news = self._brief_the_learner(lineup)
            rung = lineup.rungs[self.steering.foreseen(lineup.ladder)]
            reason = f"{event}, with {listed(rung.ensemble.members)}.{news}"
            self._add_change(rung.version, reason)
            if event != "Started":
                _log.info("%s Its version is %s.", reason, rung.version)
        self._overspending = None
        self._serve(lineup)

    def _serve(self, lineup: Lineup) -> None:
        callers = {*lineup.roster.callers.values(), *filter(None, [lineup.roster.judge])}
        for caller in callers.difference(self._callers):
            self._callers.add(caller)
            weakref.finalize(caller, self._retired.append, caller.member.client).atexit = False
        self.lineup = lineup

    def _brief_the_learner(self, lineup: Lineup) -> str:
        """Write the brief, and begin a lesson if the members have changed. Returns what to tell the user."""
        if not (self._folder and (brief := lineup.brief)):
            return ""
        for rung in lineup.rungs:
            self._folder.keep(rung.ensemble)
        earlier = self._folder.brief()
        self._folder.write(brief)
        with self.steering.shared as account:
            is_new, had_requests = account.terms != brief.terms, account.requests
            if is_new:
                start_anew(account, brief.terms)
            if is_new or earlier is None or earlier.members != brief.members:
                begin_lesson(account, brief.promise)
        if is_new or earlier is None:
            return " The reference or the promise is another, so the counts start anew." * bool(had_requests)
        changed = [name for name, own in brief.members.items() if own != earlier.members.get(name)]
        return (
            f" New or changed, and so tried afresh: {listed(changed)}." if changed and brief.promise else ""
        )

    def _add_change(self, version: str, reason: str) -> None:
        if self._folder:
            self._folder.add_change(self.steering.shared.unlocked, version, reason)

    def _watch(self) -> None:
        account = self.steering.shared.unlocked
        failed_edition = foreign_terms = None
        while not self._closing.wait(_SECONDS_BETWEEN_LOOKS):
            edition = account.edition
            try:
                if self._wants_reload:
                    self._wants_reload = False
                    self.reload()
                elif account.reloads != self._reloads:
                    self._reloads = account.reloads
                    with self._changing:
                        self._install(self._read(self.lineup.roster), "Reloaded")
                elif edition not in (self.lineup.edition, failed_edition):
                    failed_edition = edition
                    self._take_up_the_plan()
                elif (
                    self._learner
                    and not self._changing.locked()
                    and account.terms not in (self.lineup.ladder.terms, foreign_terms)
                ):
                    foreign_terms = account.terms
                    _log.warning(_TAKEN_OVER, self._options.out)
                if self._learner:
                    self._learner.keep_running()
            except Exception as error:
                # A config may run code, which can raise anything.
                cause = error if isinstance(error, VotesackError) else f"{type(error).__name__}: {error}"
                _log.warning(_RELOAD_FAILED, cause)

    def _take_up_the_plan(self) -> None:
        with self._changing:
            self._serve(lineup := self._lined_up(self.lineup.home.ensemble, self.lineup.roster))
        if lineup.plan.reason and not self._is_worker:
            _log.log(logging.INFO if lineup.plan.ensemble else logging.WARNING, "%s", lineup.plan.reason)

    def _in_the_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._audits.add(task := asyncio.create_task(work))
        task.add_done_callback(self._audits.discard)

    async def _audit(self, exchange: Exchange, *, was_open: bool) -> None:
        await asyncio.sleep(_SECONDS_AFTER_A_REPLY)
        calls, consulted = await exchange.audit()
        for call in calls.values():
            self.on_audit(call)
        self._unpaced_cost += calls.spent
        if reason := self.steering.audited(exchange.assignment, calls.spent, consulted, was_open=was_open):
            self._add_change(exchange.lineup.home.version, reason)
            _log.warning("%s", reason)

    def _watch_the_bill(self, exchange: Exchange) -> None:
        """Warn if the mean cost stays over the budget, for as long as nothing cheaper may be served."""
        lineup, cost = exchange.lineup, exchange.decision.cost + self._unpaced_cost
        self._unpaced_cost = 0.0
        if lineup.ladder.budget is None or not (exchange.assignment.is_lowest or len(lineup.rungs) == 1):
            self._overspending = None
            return
        if self._overspending is None:
            ensemble = exchange.rung.ensemble
            cause = " Even the cheapest policy cannot hold it."
            if self._options.promise or ensemble.promise:
                cause = " The promise comes first, so the budget gives way."
            elif len(lineup.rungs) == 1:
                cause = " The ensemble has no cheaper neighbour."
            spread = ensemble.expected.cost_spread if ensemble.expected else 0
            options = {"fewest": _FEWEST_IN_DEBT} if len(lineup.rungs) > 1 else {}
            self._overspending = Overspending(lineup.ladder.budget, spread, cause, **options)
        self._overspending.add(cost)
