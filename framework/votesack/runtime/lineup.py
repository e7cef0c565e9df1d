"""What is being served: the policies on their ladder, with their members, their logs and the learner's brief.

A `Lineup` never changes. A reload or a new plan makes another, and open requests keep theirs.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from votesack import defaults
from votesack.config import Config
from votesack.data.call import Call
from votesack.data.examples import VERSION
from votesack.data.samples import sample_in
from votesack.errors import VotesackError, listed
from votesack.io.frames import DECISION
from votesack.plugin.answer_format import AnswerFormat, Matching, MatchSpec
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import Ensemble, load
from votesack.policy.service import Service
from votesack.runtime.cache import ROUNDING
from votesack.runtime.caller import Caller
from votesack.runtime.conversation import Conversations
from votesack.runtime.folder import AUDIT, Brief, LearnerPlan, ServingFolder
from votesack.runtime.log import DecisionLog
from votesack.runtime.member import Member, ModelsConfig, digest_of_document
from votesack.runtime.roster import Roster, changes_in, differences_in
from votesack.runtime.rows import MESSAGES, Chat, Row
from votesack.runtime.steering import Ladder
from votesack.runtime.tables import refuse_clashes
from votesack.selection.imitation import HIGHEST_COST

# Each further row teaches less, so ever fewer audits pay for one.
_ROWS_TO_SURVEY_ALL, _LEAST_SURVEYED = 120, 0.2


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
        budget = ensemble.budget if options.mean_budget is None else options.mean_budget
        self.brief = brief = _brief_of(ensemble, roster, options, budget) if folder else None
        auditees = brief.members.values() if brief else ()
        self.audited = roster.members(title for auditee in auditees for title in auditee.titles)
        self.plan = LearnerPlan()
        self.fallback = options.on_defer and _title_of(options.on_defer, ensemble, roster.models)
        others = ensemble.neighbours
        if folder and brief and options.promise:
            self.plan = plan if (plan := folder.plan()).terms == brief.terms else self.plan
            self.fallback = options.reference
            others = [load(path) for path in map(folder.ensemble, self.plan.differences) if path.exists()]
        self.members = self._members_for(ensemble)
        self.remarks = list(changes_in(self.members.values(), ensemble, roster.check))
        self._climb(ensemble, [other for other in others if self._can_serve(other, ensemble)], budget)
        setups = (ensemble.recorded_with or {}).values()
        service, origins = self.home.service, {member.origin for member in self.home.members.values()}
        has_choice = service.serves_whole and len(origins) > 1 and service.has_last_resort
        examples = {digest for setup in setups for digest in setup.examples}
        self.conversations = Conversations(service, examples) if options.sticky and has_choice else None
        templates = [member.template for member in self.members.values() if member.template]
        self._columns = {title for template in templates for title in template.columns}
        self._has_functions = not all(member.connector.chats for member in self.members.values())
        self._has_prices = any(member.has_price for member in (self.members | self.audited).values())
        if options.promise and self._has_prices and not self.members[str(options.reference)].has_price:
            raise VotesackError(
                "reference: it has no price, while other members have, so nothing can be said of savings. "
                "Give it a `cost` for each call; a cost that it states itself counts in place of that"
            )
        self.titles = list(self.members | self.audited)
        logging = (roster.models.labels, options.log_columns, options.log_prompts)
        self.log = options.log and DecisionLog(options.log, ensemble, list(self.members), *logging)
        self.audit_log = folder and DecisionLog(folder.audits, ensemble, self.titles, *logging)

    def suits_all(self, row: Row, chat: Chat | None) -> bool:
        """Whether every member can be asked this. If not, the ensemble itself gets it, with no audit."""
        if self._has_functions and len(self.rungs) > 1 and chat and field_for_models(chat):
            return False
        return all(title in row or (chat and title == MESSAGES) for title in self._columns)

    def caller_of(self, title: str) -> Caller:
        return self.roster.callers[self.members[title].origin.name]

    def usual_cost(self, title: str) -> float:
        """The cost to assume for a call: the config's, the recorded mean, or else the latest bill."""
        return self._usual_costs.get(title) or self.roster.latest_bills.get(title, 0)

    def cost_of(self, call: Call) -> float:
        """What a call that has ended cost, in the ensemble's unit, with the attempts that were lost."""
        if self._is_timed or (self.options.promise and not self._has_prices and call.bill is None):
            lost_seconds = call.seconds if self._is_timed and call.lost_attempts else 0.0
            return (call.reply.seconds if call.reply else lost_seconds) or 0.0
        unbilled = call.lost_attempts + (call.reply is not None and call.bill is None)
        if call.bill:
            self.roster.latest_bills[call.member] = call.bill
        return unbilled * self.usual_cost(call.member) + (call.bill or 0)

    def _climb(self, ensemble: Ensemble, others: list[Ensemble], budget: float | None) -> None:
        """Put the ensemble and the others on the ladder."""
        options, plan = self.options, self.plan
        self._is_timed = any(setup.is_timed for setup in (ensemble.recorded_with or {}).values())
        self._usual_costs: dict[str, float] = {}
        for policy in [ensemble, *others]:
            self._usual_costs.update(zip(policy.members, policy.costs, strict=True))
        self.members |= self.roster.members(self._usual_costs)
        for name, member in (self.members | self.audited).items():
            if member.connector.cost is not None and not self._is_timed:
                self._usual_costs[name] = member.connector.cost
        # The ensemble was chosen within its budget, whatever a sample of its rows cost.
        own_cost = min(recorded_mean_cost(ensemble), ensemble.budget or math.inf)
        by_cost = [(plan.price if options.promise else own_cost, ensemble)]
        by_cost += [(recorded_mean_cost(other), other) for other in others]
        by_cost.sort(key=lambda pair: pair[0])
        self.rungs = [self._rung(own) for _, own in by_cost]
        home = next(place for place, rung in enumerate(self.rungs) if rung.ensemble is ensemble)
        self.home = self.rungs[home]
        differences = {**plan.differences, self.home.version: 0}
        self.ladder = Ladder(
            costs=[cost for cost, _ in by_cost],
            differences=[differences.get(rung.version, 0) for rung in self.rungs],
            versions=[rung.version.encode() for rung in self.rungs],
            home=home,
            budget=budget,
            promise=options.promise,
            audit=options.audit or 0,
            surveyed=1 if options.audit else max(_LEAST_SURVEYED, _ROWS_TO_SURVEY_ALL / (plan.rows or 1)),
            terms=self.brief.terms if self.brief else 0,
            since=plan.since,
            idle_lesson=plan.lesson if len(plan.keys) == 1 else None,
        )

    def _members_for(self, ensemble: Ensemble) -> dict[str, Member]:
        return self.roster.members([*ensemble.members, *filter(None, [self.fallback])])

    def _rung(self, ensemble: Ensemble) -> Rung:
        cost = math.fsum(self._usual_costs[name] for name in ensemble.members)
        spare = math.inf if self.options.promise else _hard_budget(ensemble) * ROUNDING - cost
        service = replace(ensemble.service, quotes=self.options.log_prompts, warns=not self.options.promise)
        return Rung(ensemble, service, ensemble.version, self._members_for(ensemble), spare)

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
            return not any(differences_in(member, other, check) for member in members.values())
        self.remarks += changes_in((members[title] for title in members.keys() - self.members), other, check)
        if more := [name for name in other.inputs if name not in ensemble.inputs]:
            cause = f"it needs {listed(more)} and the ensemble does not"
            self.remarks.append(f"A neighbour is left out, since {cause}.")
        return not more


def field_for_models(chat: Chat) -> str | None:
    """The request's field, if any, that asks for more than a function can give."""
    return chat.demand or next(filter(chat.options.get, ("tools", "functions", "logprobs")), None)


def _brief_of(ensemble: Ensemble, roster: Roster, options: LiveOptions, budget: float | None) -> Brief:
    models, service = roster.models, ensemble.service
    reference = options.reference or options.on_defer or _usual_reference(ensemble, models)
    refuse_clashes(models, [AUDIT, DECISION, VERSION], "the audits")
    if options.audit:
        roster.bind_the_judge()
    names = [
        name for name in models.members if options.audit or not _is_too_expensive(name, reference, models)
    ]
    members = {name: roster.auditee(roster.origin(name)) for name in names}
    # Answers that may be a user's text are stored as digests, and must be compared so.
    has_labels = not service.serves_replies and (service.labels or service.valid or models.labels)
    match = models.match if options.promise else ensemble.match or models.match
    private = ensemble.match if options.promise else digested(match or defaults.FORMAT)
    terms = digest_of_document([members[reference].setup.model_dump(), reference, match, options.promise])
    return Brief(
        reference=reference,
        promise=options.promise,
        budget=budget,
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
    if (found := Matching(match).format) and found.kind == defaults.FORMAT_FOR_PRIVACY:
        return match
    return AnswerFormat.of({"kind": defaults.FORMAT_FOR_PRIVACY, "match": match}).spec


def _usual_reference(ensemble: Ensemble, models: ModelsConfig) -> str:
    """The best member that any policy asks; but if they ask just one, the most expensive other."""
    policies = sorted([ensemble, *ensemble.neighbours], key=recorded_mean_cost, reverse=True)
    titles = (title for policy in policies for title in policy.priority)
    names = (title if title in models.members else sample_in(title)[0] for title in titles)
    asked = [name for name in dict.fromkeys(names) if name in models.members]
    prices = {name: own.input_per_million or own.cost or 0 for name, own in models.members.items()}
    others = [name for name in prices if name not in asked]
    return max(others, key=prices.__getitem__) if others and len(asked) == 1 else asked[0]


def _title_of(name: str, ensemble: Ensemble, models: ModelsConfig) -> str:
    """The member as the ensemble names it, so that it is not asked twice."""
    return f"{name}#1" if f"{name}#1" in ensemble.members and f"{name}#1" not in models.members else name


def recorded_mean_cost(ensemble: Ensemble) -> float:
    """The recorded mean cost of a decision; or if there is none, the most that a decision can cost."""
    return ensemble.expected.mean_cost if ensemble.expected else math.fsum(ensemble.costs)


def _is_too_expensive(name: str, reference: str, models: ModelsConfig) -> bool:
    """Whether the config's prices alone show that the member cannot save anything."""
    own, theirs = models.members[name], models.members[reference]
    if own.input_per_million is not None and theirs.input_per_million is not None:
        pairs = list(zip(own.token_prices(None)[:2], theirs.token_prices(None)[:2], strict=True))
    elif own.cost and theirs.cost is not None:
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


def loaded(ensemble: str | os.PathLike[str] | Ensemble) -> Ensemble:
    if not isinstance(ensemble, Ensemble | str | os.PathLike):
        kind = type(ensemble).__name__
        raise VotesackError(f"ensemble: should be a path or a result's `ensemble`, not {kind}")
    found = ensemble if isinstance(ensemble, Ensemble) else load(ensemble)
    if found.service.takes_points:
        raise VotesackError("ensemble: it decides on points, and connectors give labels or text")
    return found
