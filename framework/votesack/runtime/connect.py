"""`connect`: a saved ensemble that calls its members itself.

A `LiveEnsemble` holds the members' callers and the log, and each of its decisions is an `Exchange`. A
`Connection` runs those in a loop of its own, and the gateway runs them in the server's.
"""

import asyncio
import logging
import math
import os
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from votesack.data.call import Call, CallError, Calls
from votesack.data.samples import sample_in
from votesack.data.text import plain
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.files import ConfigSource
from votesack.io.outputs import storable
from votesack.plugin.connector import Forward
from votesack.policy.ensemble import Ensemble, OnError, load
from votesack.policy.service import Decision, Service
from votesack.policy.session import FAILED, Session, is_forgiving
from votesack.runtime.cache import ROUNDING
from votesack.runtime.caller import SERVING, BackgroundLoop, Caller, all_of
from votesack.runtime.check import Check
from votesack.runtime.conversation import Conversations, mark_of, without_marks
from votesack.runtime.log import DecisionLog
from votesack.runtime.member import Member, ModelsConfig, read_models
from votesack.runtime.rows import MESSAGES, PROMPT, Chat, Row, chat_in, checked_prompt, unpacked, usual_title

# A member that is down, or fails now and then, must not flood the terminal.
_SECONDS_BETWEEN_REPORTS = 60
# In place of a member's name, none of which is empty.
_THE_CHECK = ""

_log = logging.getLogger("votesack")


def connect(
    ensemble: str | os.PathLike[str] | Ensemble,
    config: ConfigSource,
    *,
    log: str | os.PathLike[str] | None = None,
    log_prompts: bool = False,
    log_columns: Iterable[str] = (),
    on_error: OnError = "abstain",
    sticky: bool = True,
    overrides: Iterable[str] = (),
) -> "Connection":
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
        sticky: Keep a conversation with its member. Turn it off for examples that were not recorded.
        overrides: Changes to the config, such as "members.small.timeout=5".
    """
    live = LiveEnsemble(ensemble, config, log, log_prompts, log_columns, overrides, sticky, on_error)
    return Connection(live)


class Connection:
    """An ensemble with its members at hand. Get one from `connect`, and share it among threads and tasks.

    It closes at the end of a `with` block, or when it is no longer used.
    """

    ensemble: Ensemble

    def __init__(self, live: "LiveEnsemble") -> None:
        self.ensemble = live.ensemble
        self._live = live
        self._loop = BackgroundLoop(live.callers.values())
        weakref.finalize(self, self._loop.close)

    def decide(self, prompt: str | Mapping[str, Any], *, inputs: Mapping[str, Any] | None = None) -> Decision:
        """Call the members that are needed for one example.

        Args:
            prompt: The text, or the whole row, which may hold a conversation.
            inputs: Its other columns: for the ensemble's inputs, the template, the functions and the log.
        """
        return self._loop.run(Exchange(self._live, _row_of(prompt, inputs)).decide)

    async def adecide(
        self, prompt: str | Mapping[str, Any], *, inputs: Mapping[str, Any] | None = None
    ) -> Decision:
        """`decide`, to be awaited. Cancelling it cancels the calls that are under way."""
        exchange = Exchange(self._live, _row_of(prompt, inputs))
        return await asyncio.wrap_future(self._loop.submit(exchange.decide))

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


class LiveEnsemble:
    """An ensemble with its members' callers and its log. `connect` documents the arguments.

    Attributes:
        usual_costs: By member, what stands in for a call whose cost is not known.
        spare_budget: What a hard budget leaves for retries, if every member is asked.
        conversations: None if each turn is decided alone. A vote has no one member, and a promise was tested
            on the rule's own choices.
    """

    def __init__(
        self,
        ensemble: str | os.PathLike[str] | Ensemble,
        config: ConfigSource,
        log: str | os.PathLike[str] | None,
        log_prompts: bool,
        log_columns: Iterable[str],
        overrides: Iterable[str],
        sticky: bool = True,
        on_error: OnError = "abstain",
    ) -> None:
        self.is_forgiving = is_forgiving(on_error)
        columns = [log_columns] if isinstance(log_columns, str) else list(log_columns)
        if (log_prompts or columns) and log is None:
            raise VotesackError(f"{'log_prompts' if log_prompts else 'log_columns'}: it needs a `log`")
        self.ensemble = ensemble = loaded(ensemble)
        self.service = replace(ensemble.service, quotes=log_prompts)
        models, folder = read_models(config, overrides)
        self.members = members_of(ensemble, models, folder)
        self.check = Check(models, folder, partial(self.report, _THE_CHECK))
        origins = {member.origin for member in self.members.values()}
        callers = {
            origin: Caller(origin, SERVING, self.service.serves_replies, self.check) for origin in origins
        }
        self.callers = {name: callers[member.origin] for name, member in self.members.items()}
        has_choice = self.service.serves_whole and len(origins) > 1 and self.service.has_last_resort
        setups = (ensemble.recorded_with or {}).values()
        examples = {digest for setup in setups for digest in setup.examples}
        self.conversations = Conversations(self.service, examples) if sticky and has_choice else None
        self._is_timed = any(setup.is_timed for setup in setups)
        self.usual_costs = dict(zip(ensemble.members, ensemble.costs, strict=True))
        for name, member in self.members.items():
            if member.connector.cost is not None and not self._is_timed:
                self.usual_costs[name] = member.connector.cost
        self.spare_budget = _hard_budget(ensemble) * ROUNDING - math.fsum(self.usual_costs.values())
        self._reported_at = dict.fromkeys([*self.members, _THE_CHECK], -math.inf)
        if not ensemble.recorded_with:
            _log.info(
                "The ensemble does not say how its members were recorded, so the config is not checked."
            )
        for change in changes_in(self.members.values(), ensemble, self.check):
            warnings.warn(change, stacklevel=3)
        labels = self.members[ensemble.members[0]].labels
        self.log = None if log is None else DecisionLog(Path(log), ensemble, labels, columns, log_prompts)

    def cost_of(self, call: Call) -> float:
        """What a call that has ended cost, in the ensemble's unit, with the attempts that were lost."""
        if self._is_timed:
            return (call.reply.seconds if call.reply else call.lost_attempts and call.seconds) or 0.0
        unbilled = call.lost_attempts + (call.reply is not None and call.bill is None)
        return unbilled * self.usual_costs[call.member] + (call.bill or 0)

    def report(self, name: str, error: CallError) -> None:
        """Warn of a failed call. The member's own words may hold a user's, and so need `log_prompts`."""
        if error.kind != "down" and time.monotonic() - self._reported_at[name] > _SECONDS_BETWEEN_REPORTS:
            self._reported_at[name] = time.monotonic()
            cause = error if self.service.quotes else printable(error.summary)
            what = f"a call to {quoted(name)}" if name else "the check"
            _log.warning("Passing over a member, since %s failed: %s", what, cause)


class Exchange:
    """One decision by real calls. Making one checks the row, so that a missing column is no member's failure.

    Attributes:
        calls: By member, those that have begun. Once one has ended, its bill is in the ensemble's unit.
        decision: Until it is reached, or if it is given up as after a hang-up, it has no label.
    """

    def __init__(self, live: LiveEnsemble, row: Row, chat: Chat | None = None) -> None:
        chat = chat or chat_in(row)
        marks: list[str] = []
        if chat and chat.has_history:
            messages, marks = without_marks(chat.messages)
            chat = Chat(messages, chat.options)
        self.row = row
        self.calls = Calls()
        self.decision = Decision(None, None, False, [], [], 0.0)
        self._live = live
        self._spare_budget = live.spare_budget
        self._requests = {name: member.request(row, chat) for name, member in live.members.items()}
        inputs = inputs_in(row, live.service)
        self.session = Session(live.service, inputs, forgiving=live.is_forgiving)
        # Whom the next turn will find without a mark.
        self._routed = self.session.wanted
        if (conversations := live.conversations) and chat and chat.has_history:
            self._routed = [conversations.routed(chat, Row(inputs))]
            member = max([*self._routed, *conversations.marked(marks)], key=conversations.rank.__getitem__)
            if member not in self.session.wanted:
                self.session.stay_with(member)

    def mark(self, speaker: str | None) -> str | None:
        """What this member's reply must carry, if anything, for the next turn to find it."""
        if speaker is None or (conversations := self._live.conversations) is None:
            return None
        rank = conversations.rank
        return mark_of(speaker) if rank[speaker] > min(map(rank.__getitem__, self._routed)) else None

    async def decide(self, forward: Forward | None = None) -> Decision:
        """Ask whom the policy wants. `forward` gets the chunks of a member that is sure to be served."""
        try:
            while wanted := self.session.wanted:
                # Calls side by side would slow each other down, and so take longer than was recorded.
                if len(wanted) == 1 or any(self._live.members[name].goes_by_time for name in wanted):
                    await self._ask(self._call_to(wanted[0]), forward)
                else:
                    await self._ask_together(wanted)
        finally:
            # Calls are paid for however it ends, so they are logged even if it is cancelled.
            if self.session.wanted:
                asked = [name for name, call in self.calls.items() if call.attempts or call.error]
                self.decision = Decision(None, None, False, asked, list(self.calls.errors), self.calls.spent)
            else:
                self.decision = replace(self.session.decision, cost=self.calls.spent)
            if self._live.log and (self.decision.asked or not self.session.wanted):
                self._live.log.write(self.row, self.session, self.calls, self.decision)
        return self.decision

    @property
    def has_failed(self) -> bool:
        """Whether every call failed. A promise defers after one failure, and may leave the others untried."""
        is_left_to_a_person = self.decision.deferred and len(self.calls) < len(self._requests)
        return 0 < len(self.calls.errors) == len(self.calls) and not is_left_to_a_person

    def _call_to(self, name: str) -> Call:
        return self.calls.setdefault(name, Call(name, self._requests[name]))

    async def _ask_together(self, names: Iterable[str]) -> None:
        by_caller: dict[Caller, list[Call]] = {}
        for name in names:
            by_caller.setdefault(self._live.callers[name], []).append(self._call_to(name))
        await all_of(caller.together(calls, self._ask) for caller, calls in by_caller.items())

    async def _ask(self, call: Call, forward: Forward | None = None) -> None:
        live, name = self._live, call.member
        # Only the whole reply shows whether it is one of the labels, or passes the check.
        if forward and (
            live.members[name].labels
            or live.check.may_reject(call.request)
            or not self.session.is_sure_to_serve(name)
        ):
            forward = None
        try:
            await live.callers[name].make(call, forward, partial(self._may_pay_again, name))
        finally:
            call.bill = live.cost_of(call)
        if call.error and not live.is_forgiving:
            raise CallError(f"a call to {quoted(name)} failed: {call.error}")
        if call.error:
            live.report(name, call.error)
        answer = FAILED if call.error else call.answer
        if call.has_streamed and answer.label is None:
            self.session.end_with(name, answer)
        else:
            self.session.tell(name, answer)
        if call.objection:
            self.session.problems[name] = f"The answer of {quoted(name)} {call.objection}."

    def _may_pay_again(self, name: str) -> bool:
        if fits := self._live.usual_costs[name] <= self._spare_budget:
            self._spare_budget -= self._live.usual_costs[name]
        return fits


def inputs_in(row: Row, service: Service) -> Mapping[str, Any]:
    """The row as the votes table spells it, which is what a rule that reads any of it has learned from."""
    if not (service.policy.input_featurizers or service.policy.draws_lots):
        return row
    return {title: storable(value) if isinstance(value, str) else value for title, value in row.items()}


def _hard_budget(ensemble: Ensemble) -> float:
    """The limit on the members' total cost that it was chosen under; infinite if there was none."""
    total = math.fsum(ensemble.costs)
    if ensemble.forms is None:
        # Such a file does not say, but its members did fit.
        return total
    limits = (ensemble.hard_budget, ensemble.budget)
    # A budget that the members do not fit is a mean budget.
    return next((limit for limit in limits if limit is not None and total <= limit * ROUNDING), math.inf)


def loaded(ensemble: str | os.PathLike[str] | Ensemble) -> Ensemble:
    if not isinstance(ensemble, Ensemble | str | os.PathLike):
        raise VotesackError(
            f"ensemble: should be a path or a result's `ensemble`, not {type(ensemble).__name__}"
        )
    found = ensemble if isinstance(ensemble, Ensemble) else load(ensemble)
    if found.service.takes_points:
        raise VotesackError("ensemble: it decides on points, and connectors give labels or text")
    return found


def members_of(ensemble: Ensemble, models: ModelsConfig, folder: Path) -> dict[str, Member]:
    """By the ensemble's titles. It says how many samples are asked, whatever the config does."""
    named = {title: (title, 0) if title in models.members else sample_in(title) for title in ensemble.members}
    if absent := [title for title, (name, _) in named.items() if name not in models.members]:
        raise VotesackError(
            f"the config lacks the ensemble's {listed(absent)}; it has {listed(models.members)}"
        )
    origins = {name: Member(name, models, folder) for name in dict(named.values())}
    return {
        title: origins[name].at_sample(title, max(number - 1, 0)) for title, (name, number) in named.items()
    }


def changes_in(members: Iterable[Member], ensemble: Ensemble, check: Check) -> Iterator[str]:
    """A sentence for each way in which a member is not called as it was recorded. Raises under a promise."""
    for member in members:
        if member.sample or (recorded := (ensemble.recorded_with or {}).get(member.name)) is None:
            continue
        if differences := member.setup(is_timed=recorded.is_timed, check=check.digest).differences_from(
            recorded
        ):
            change = f"{member.title} is not called as it was recorded: {'; '.join(differences)}."
            if ensemble.promise is not None:
                raise VotesackError(
                    f"{change} The promise was not tested so; undo that, or record and select again"
                )
            yield f"{change} The ensemble's figures may not hold, so record and select again."
        if recorded.is_timed and member.has_price:
            yield f"{member.title} has a price, which is not used, since the ensemble's costs are seconds."
        if not recorded.is_timed and member.connector.chats and not member.has_price:
            yield f"{member.title} has no price now, so each of its calls counts at its recorded mean cost."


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
