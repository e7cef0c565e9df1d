"""What is being served: the config's members, bound to their callers, and the policies on their ladder.

A `Lineup` never changes. A reload or a new plan makes another, and open requests keep theirs.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from votesack import defaults
from votesack.config import Config
from votesack.data.call import Call, CallError
from votesack.data.examples import VERSION
from votesack.data.samples import sample_in, titles_of
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.frames import DECISION
from votesack.plugin.answer_format import AnswerFormat, Matching, MatchSpec
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import Ensemble, load
from votesack.policy.service import Service
from votesack.runtime.cache import ROUNDING
from votesack.runtime.caller import SERVING, Caller, SideCaller
from votesack.runtime.check import Check
from votesack.runtime.conversation import Conversations
from votesack.runtime.folder import AUDIT, Auditee, Brief, LearnerPlan, ServingFolder
from votesack.runtime.judge import Grader
from votesack.runtime.log import DecisionLog
from votesack.runtime.member import Member, ModelsConfig, digest_of_document
from votesack.runtime.rows import MESSAGES, Chat, Row
from votesack.runtime.steering import Ladder
from votesack.runtime.tables import refuse_clashes
from votesack.selection.imitation import HIGHEST_COST

# A member that is down, or fails now and then, must not flood the terminal.
_SECONDS_BETWEEN_REPORTS = 60
# In place of a member's name, none of which is empty.
_THE_CHECK = ""
# Each further row teaches less, so ever fewer audits pay for one.
_ROWS_TO_SURVEY_ALL, _LEAST_SURVEYED = 120, 0.2

_log = logging.getLogger("votesack")


class LiveOptions(Config):
    """The options that `connect` and `serve` share. `connect` documents them."""

    log: Path | None = None
    log_prompts: bool = False
    log_columns: list[str] = Field(default=[])
    overrides: list[str] = Field(default=[])
    sticky: bool = True
    is_forgiving: bool = True
    mean_budget: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    on_defer: str | None = None
    reference: str | None = None
    promise: Annotated[float, Field(gt=0, lt=1)] | None = None
    audit: Annotated[float, Field(gt=0, le=1)] | None = None
    out: Path | None = None

    @model_validator(mode="after")
    def _go_together(self) -> Self:
        needs = {
            "log_prompts": (self.log or self.out, "a `log`"),
            "log_columns": (self.log or self.out, "a `log`"),
            "promise": (self.reference and self.out, "a `reference`, and a folder in `out`"),
            "audit": (self.out, "a folder in `out`"),
            "out": (self.audit or self.promise, "an `audit` or a `promise`"),
            "reference": (self.audit or self.promise, "a `promise` or an `audit`"),
        }
        for option, (is_met, what) in needs.items():
            if getattr(self, option) and not is_met:
                raise VotesackError(f"{option}: it needs {what}")
        if self.log and self.out and self.log.resolve() == ServingFolder(self.out).audits.resolve():
            raise VotesackError("log: that file is for the audits; name another")
        return self


def live_options(arguments: Mapping[str, Any]) -> LiveOptions:
    """Those among a function's arguments."""
    given = {name: value for name, value in arguments.items() if name in LiveOptions.model_fields}
    for name in ("log_columns", "overrides"):
        given[name] = [given[name]] if isinstance(given[name], str) else list(given[name])
    return LiveOptions(**given)


class Roster:
    """The config's members, each bound to its caller when it is first needed.

    Attributes:
        callers: By the config's names.
    """

    def __init__(
        self, models: ModelsConfig, folder: Path, options: LiveOptions, whole: bool, earlier: "Roster | None"
    ) -> None:
        """A member that is as in the `earlier` roster keeps its connections, and whether it is down."""
        self.models = models
        self.check = Check(models, folder, partial(self.report, _THE_CHECK))
        self.callers: dict[str, Caller] = {}
        self.latest_bills: dict[str, float] = earlier.latest_bills if earlier else {}
        self._folder = folder
        self._quotes = options.log_prompts
        self._whole = whole
        self._members: dict[str, Member] = {}
        self._sides: dict[str, SideCaller] = {}
        self._reported_at: dict[str, float] = {}
        self._shared = models.model_copy(update={"members": {}}), models.secrets(), self.check.digest, whole
        self._earlier = dict(earlier.callers) if earlier else {}
        self._has_same_terms = bool(earlier and earlier._shared == self._shared)
        has_judge = models.judge and options.audit
        self.judge = (
            SideCaller(Caller(Grader(models, folder, has_truth=False), SERVING, whole=True))
            if has_judge
            else None
        )

    def origin(self, name: str) -> Member:
        if name not in self.callers:
            caller = Caller(Member(name, self.models, self._folder), SERVING, self._whole, self.check)
            if earlier := self._earlier.pop(name, None):
                if self._has_same_terms and self.auditee(earlier.member) == self.auditee(caller.member):
                    caller = earlier if earlier.member.connector == caller.member.connector else caller
                if earlier.concurrency == caller.concurrency:
                    # Its calls that are under way count towards the limit.
                    caller.slots = earlier.slots
            self.callers[name] = caller
        return self.callers[name].member

    def members(self, titles: Iterable[str]) -> dict[str, Member]:
        titles = list(titles)
        self._members |= members_of(
            [title for title in titles if title not in self._members], self.models, self.origin
        )
        return {title: self._members[title] for title in titles}

    def side_caller(self, name: str) -> SideCaller:
        if name not in self._sides:
            self._sides[name] = SideCaller(self.callers[name])
        return self._sides[name]

    def auditee(self, member: Member) -> Auditee:
        connector, setup = member.connector, member.setup(is_timed=False, check=self.check.digest)
        prices = (
            connector.cost,
            connector.cost_per_second,
            connector.input_per_million and connector.token_prices(None),
        )
        # A pool must not mix answers with their digests.
        is_quoted = self._quotes and not self.models.labels
        key = digest_of_document([setup.model_dump(), prices, connector.samples, is_quoted])[:8]
        return Auditee(key=key, titles=titles_of(member.name, connector.samples), setup=setup)

    def report(self, name: str, error: CallError, purpose: str = "Passing over a member") -> None:
        """Warn of a failed call. The member's own words may hold a user's, and so need `log_prompts`."""
        is_due = time.monotonic() - self._reported_at.get(name, -math.inf) > _SECONDS_BETWEEN_REPORTS
        if error.kind != "down" and is_due:
            self._reported_at[name] = time.monotonic()
            cause = error if self._quotes else printable(error.summary)
            what = f"a call to {quoted(name)}" if name else "the check"
            _log.warning("%s, since %s failed: %s", purpose, what, cause)


@dataclass(frozen=True)
class Rung:
    """One policy on the ladder.

    Attributes:
        members: Its own, and the one that it falls back on.
        spare_budget: What a hard budget leaves for retries, if every member is asked.
    """

    ensemble: Ensemble
    service: Service
    version: str
    members: dict[str, Member]
    spare_budget: float


class Lineup:
    """An ensemble and its neighbours; or under a promise, the reference and what the learner has found.

    Attributes:
        home: The ensemble itself, or the reference alone.
        fallback: The member that answers what the policy leaves open, if any.
        conversations: None if each turn is decided alone. A vote has no one member, and a promise was tested
            on the rule's own choices.
        brief, audited, audit_log: With a folder: what is served, whom audits may ask, and their log.
        remarks: For the user, as warnings.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        roster: Roster,
        options: LiveOptions,
        folder: ServingFolder | None,
        edition: int,
    ) -> None:
        self.roster = roster
        self.options = options
        self.edition = edition
        self._budget = ensemble.budget if options.mean_budget is None else options.mean_budget
        self.fallback = _title_of(options.on_defer, ensemble, roster.models) if options.on_defer else None
        self.members = roster.members([*ensemble.members, *filter(None, [self.fallback])])
        self.remarks = list(changes_in(self.members.values(), ensemble, roster.check))
        self.brief: Brief | None = None
        self.audited: dict[str, Member] = {}
        self.plan = LearnerPlan()
        others = ensemble.neighbours
        if folder:
            self.brief = self._briefed(ensemble)
            self.audited = roster.members(
                title for own in self.brief.members.values() for title in own.titles
            )
        if folder and self.brief and options.promise:
            self.fallback = options.reference
            others = self._learned(folder, self.brief)
        self._climb(ensemble, [other for other in others if self._can_serve(other, ensemble)])
        setups = (ensemble.recorded_with or {}).values()
        service, origins = self.home.service, {member.origin for member in self.home.members.values()}
        has_choice = service.serves_whole and len(origins) > 1 and service.has_last_resort
        examples = {digest for setup in setups for digest in setup.examples}
        self.conversations = Conversations(service, examples) if options.sticky and has_choice else None
        self._columns = {
            title for member in self.members.values() if member.template for title in member.template.columns
        }
        self._has_functions = not all(member.connector.chats for member in self.members.values())
        self._has_prices = any(member.has_price for member in (self.members | self.audited).values())
        if options.promise and self._has_prices and not self.members[str(options.reference)].has_price:
            raise VotesackError(
                "reference: it has no price, while other members have, so nothing can be said of savings. "
                "Give it a `cost` for each call; a cost that it states itself counts in place of that"
            )
        logged = partial(
            DecisionLog,
            ensemble=ensemble,
            labels=roster.models.labels,
            columns=options.log_columns,
            keeps_text=options.log_prompts,
        )
        self.titles = list(self.members | self.audited)
        self.log = options.log and logged(options.log, members=list(self.members))
        self.audit_log = folder and logged(folder.audits, members=self.titles)

    def suits_all(self, row: Row, chat: Chat | None) -> bool:
        """Whether every member can be asked this. If not, the ensemble itself gets it, with no audit."""
        needs_a_model = chat and (
            chat.demand or any(map(chat.options.get, ("tools", "functions", "logprobs")))
        )
        if needs_a_model and self._has_functions and len(self.rungs) > 1:
            return False
        return all(title in row or (chat and title == MESSAGES) for title in self._columns)

    def caller_of(self, title: str) -> Caller:
        return self.roster.callers[self.members[title].origin.name]

    def usual_cost(self, title: str) -> float:
        """For a call whose cost is not known: the config's, the recorded, or else the latest."""
        return self._usual_costs.get(title) or self.roster.latest_bills.get(title, 0)

    def cost_of(self, call: Call) -> float:
        """What a call that has ended cost, in the ensemble's unit, with the attempts that were lost."""
        if self._is_timed or (self.options.promise and not self._has_prices and call.bill is None):
            return (
                call.reply.seconds if call.reply else self._is_timed and call.lost_attempts and call.seconds
            ) or 0.0
        unbilled = call.lost_attempts + (call.reply is not None and call.bill is None)
        if call.bill:
            self.roster.latest_bills[call.member] = call.bill
        return unbilled * self.usual_cost(call.member) + (call.bill or 0)

    def _climb(self, ensemble: Ensemble, others: list[Ensemble]) -> None:
        """Put the ensemble and the others on the ladder."""
        options, plan = self.options, self.plan
        self._is_timed = any(setup.is_timed for setup in (ensemble.recorded_with or {}).values())
        self._usual_costs = {
            name: cost
            for own in [ensemble, *others]
            for name, cost in zip(own.members, own.costs, strict=True)
        }
        self.members |= self.roster.members(self._usual_costs)
        for name, member in (self.members | self.audited).items():
            if member.connector.cost is not None and not self._is_timed:
                self._usual_costs[name] = member.connector.cost
        # The ensemble was chosen within its budget, whatever a sample of its rows cost.
        own_cost = plan.price if options.promise else min(_mean_cost(ensemble), ensemble.budget or math.inf)
        by_cost = sorted(
            [(own_cost, ensemble), *((_mean_cost(own), own) for own in others)], key=lambda pair: pair[0]
        )
        self.rungs = [self._rung(own) for _, own in by_cost]
        home = next(place for place, rung in enumerate(self.rungs) if rung.ensemble is ensemble)
        self.home = self.rungs[home]
        self.ladder = Ladder(
            costs=[cost for cost, _ in by_cost],
            differences=[
                0 if rung is self.home else plan.differences.get(rung.version, 0) for rung in self.rungs
            ],
            versions=[rung.version.encode() for rung in self.rungs],
            home=home,
            budget=self._budget,
            promise=options.promise,
            audit=options.audit or 0,
            surveyed=1 if options.audit else max(_LEAST_SURVEYED, _ROWS_TO_SURVEY_ALL / (plan.rows or 1)),
            terms=self.brief.terms if self.brief else 0,
            since=plan.since,
            idle_lesson=plan.lesson if len(plan.keys) == 1 else None,
        )

    def _rung(self, ensemble: Ensemble) -> Rung:
        members = self.roster.members([*ensemble.members, *filter(None, [self.fallback])])
        spare = _hard_budget(ensemble) * ROUNDING - math.fsum(
            map(self._usual_costs.__getitem__, ensemble.members)
        )
        service = replace(ensemble.service, quotes=self.options.log_prompts, warns=not self.options.promise)
        return Rung(ensemble, service, ensemble.version, members, math.inf if self.options.promise else spare)

    def _can_serve(self, other: Ensemble, ensemble: Ensemble) -> bool:
        """Whether it can take the ensemble's requests. A learned one must be called as it was audited."""
        try:
            members = self.roster.members(other.members)
        except VotesackError as error:
            if not self.options.promise:
                self.remarks.append(f"A neighbour is left out, so the budget is harder to hold: {error}")
            return False
        check = self.roster.check
        if self.options.promise:
            return not any(_differences(member, other, check) for member in members.values())
        self.remarks += changes_in((members[title] for title in members.keys() - self.members), other, check)
        if more := [name for name in other.inputs if name not in ensemble.inputs]:
            self.remarks.append(
                f"A neighbour is left out, since it needs {listed(more)} and the ensemble does not."
            )
        return not more

    def _learned(self, folder: ServingFolder, brief: Brief) -> list[Ensemble]:
        """The policies in the learner's plan, if that was made for these terms."""
        if (plan := folder.plan()).terms == brief.terms:
            self.plan = plan
        return [load(folder.ensemble(version)) for version in self.plan.differences]

    def _briefed(self, ensemble: Ensemble) -> Brief:
        options, roster, models, service = self.options, self.roster, self.roster.models, ensemble.service
        reference = options.reference or options.on_defer or _usual_reference(ensemble, models)
        refuse_clashes(models, [AUDIT, DECISION, VERSION], "the audits")
        names = [
            name for name in models.members if options.audit or not _is_too_expensive(name, reference, models)
        ]
        members = {name: roster.auditee(roster.origin(name)) for name in names}
        has_labels = not service.serves_replies and (service.labels or service.valid or models.labels)
        match = models.match if options.promise else ensemble.match or models.match
        private = ensemble.match if options.promise else digested(match or defaults.FORMAT)
        terms = digest_of_document([members[reference].setup.model_dump(), reference, match, options.promise])
        return Brief(
            reference=reference,
            promise=options.promise,
            budget=self._budget,
            terms=int(terms[:12], 16),
            members=members,
            labels=models.labels,
            match=match if options.log_prompts or has_labels else private,
            learned_match=ensemble.match,
            compares=not service.serves_whole or service.reads_replies,
        )


def reference_alone(models: ModelsConfig, name: str) -> Ensemble:
    """What a learning gateway starts as. Any answer but a label may be a user's text, and is digested."""
    return Ensemble(
        members=[name],
        costs=[0],
        priority=[name],
        order=[name],
        rule=Rule.of(defaults.RULE),
        valid=models.labels,
        match=models.match if models.labels else digested(models.match),
    )


def digested(match: MatchSpec) -> MatchSpec:
    is_already = (found := Matching(match).format) and found.kind == defaults.FORMAT_FOR_PRIVACY
    return (
        match if is_already else AnswerFormat.of({"kind": defaults.FORMAT_FOR_PRIVACY, "match": match}).spec
    )


def _usual_reference(ensemble: Ensemble, models: ModelsConfig) -> str:
    """The best member that any policy asks; but if they ask just one, the most expensive other."""
    policies = sorted([ensemble, *ensemble.neighbours], key=_mean_cost, reverse=True)
    titles = (title for policy in policies for title in policy.priority)
    names = (title if title in models.members else sample_in(title)[0] for title in titles)
    asked = [name for name in dict.fromkeys(names) if name in models.members]
    others = {
        name: own.input_per_million or own.cost or 0
        for name, own in models.members.items()
        if name not in asked
    }
    return max(others, key=others.__getitem__) if others and len(asked) == 1 else asked[0]


def _title_of(name: str, ensemble: Ensemble, models: ModelsConfig) -> str:
    """The member as the ensemble names it, so that it is not asked twice."""
    return f"{name}#1" if f"{name}#1" in ensemble.members and f"{name}#1" not in models.members else name


def _mean_cost(ensemble: Ensemble) -> float:
    return ensemble.expected.mean_cost if ensemble.expected else math.fsum(ensemble.costs)


def _is_too_expensive(name: str, reference: str, models: ModelsConfig) -> bool:
    """Whether the config's prices alone show that the member cannot save anything."""
    own, theirs = models.members[name], models.members[reference]
    if own.input_per_million is not None and theirs.input_per_million is not None:
        pairs = list(zip(own.token_prices(None)[:2], theirs.token_prices(None)[:2], strict=True))
    elif (
        own.input_per_million is None
        and theirs.input_per_million is None
        and own.cost
        and theirs.cost is not None
    ):
        pairs = [(own.cost, theirs.cost)]
    else:
        return False
    return name != reference and all(price > HIGHEST_COST * limit for price, limit in pairs)


def _hard_budget(ensemble: Ensemble) -> float:
    """The limit on the members' total cost that it was chosen under; infinite if there was none."""
    total = math.fsum(ensemble.costs)
    if ensemble.forms is None:
        # Such a file does not say, but its members did fit.
        return total
    limits = (ensemble.hard_budget, ensemble.budget)
    # A budget that the members do not fit is a mean budget.
    return next((limit for limit in limits if limit is not None and total <= limit * ROUNDING), math.inf)


def members_of(
    titles: Iterable[str], models: ModelsConfig, origin: Callable[[str], Member]
) -> dict[str, Member]:
    """By an ensemble's titles, which say how many samples are asked, whatever the config does."""
    named = {title: (title, 0) if title in models.members else sample_in(title) for title in titles}
    if absent := [title for title, (name, _) in named.items() if name not in models.members]:
        raise VotesackError(
            f"the config lacks the ensemble's {listed(absent)}; it has {listed(models.members)}"
        )
    origins = {name: origin(name) for name in dict(named.values())}
    return {
        title: origins[name].at_sample(title, max(number - 1, 0)) for title, (name, number) in named.items()
    }


def loaded(ensemble: str | os.PathLike[str] | Ensemble) -> Ensemble:
    if not isinstance(ensemble, Ensemble | str | os.PathLike):
        raise VotesackError(
            f"ensemble: should be a path or a result's `ensemble`, not {type(ensemble).__name__}"
        )
    found = ensemble if isinstance(ensemble, Ensemble) else load(ensemble)
    if found.service.takes_points:
        raise VotesackError("ensemble: it decides on points, and connectors give labels or text")
    return found


def changes_in(members: Iterable[Member], ensemble: Ensemble, check: Check) -> Iterator[str]:
    """A sentence for each way in which a member is not called as it was recorded. Raises under a promise."""
    for member in members:
        if member.sample or (recorded := (ensemble.recorded_with or {}).get(member.name)) is None:
            continue
        if differences := _differences(member, ensemble, check):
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


def _differences(member: Member, ensemble: Ensemble, check: Check) -> list[str]:
    if (recorded := (ensemble.recorded_with or {}).get(member.name)) is None:
        return []
    return member.setup(is_timed=recorded.is_timed, check=check.digest).differences_from(recorded)
