"""Members plus a decision rule: what a selection leaves behind, and how that is saved and loaded."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, TypedDict, Unpack, cast, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, ValidationError, model_validator

from votesack import defaults
from votesack.config import Config, as_user_error
from votesack.data import limits
from votesack.data.answer import LabelCodes
from votesack.data.examples import VERSION
from votesack.data.pool import Pool
from votesack.data.samples import in_order
from votesack.data.types import Floats, Members
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io import outputs
from votesack.io.files import read_document, refuse_newer
from votesack.io.layout import PARTS
from votesack.io.outputs import readable_json
from votesack.io.pool import read_members, read_pool
from votesack.io.stored_ensemble import NEWEST_ENSEMBLE, abridged, migrated, restored
from votesack.io.suspects import refuse_unseen_tasks, with_repeats_grouped
from votesack.io.table import TableSource, TruthSource
from votesack.io.votes import with_recorded
from votesack.plugin.answer_format import CheckedMatch
from votesack.plugin.metric import Metric, Outcomes, usual_metric
from votesack.plugin.registry import registry
from votesack.plugin.requirement import Requirement
from votesack.plugin.rule import Panel, Policy, Rule
from votesack.policy.calibration import Calibration
from votesack.policy.drift import Baseline
from votesack.policy.evaluate import (
    Evaluation,
    Rerun,
    Subject,
    against_reference,
    check,
    parts_of,
    with_requirements,
    with_truths_matched,
    without_stand_in,
)
from votesack.policy.forms import Form
from votesack.policy.judged import evaluate
from votesack.policy.service import Decision, Label, Service
from votesack.policy.session import Asking, AskMany, AskOne, Session, attempted, drive, is_forgiving

SETUP_COLUMN = "recorded_with"
"""The column of the members table that holds each one's `CallSetup`."""
_DECIDING = {
    "members",
    "priority",
    "order",
    "rule",
    "calibration",
    "valid",
    "match",
    "quorum",
    "promise",
    "forms",
    "gains",
    "at_once",
}

OnError: TypeAlias = Literal["raise", "abstain"]
OneInput: TypeAlias = Mapping[str, Any] | None
ManyInputs: TypeAlias = "TableSource | Sequence[Mapping[str, Any]] | None"
_Share = Annotated[float, Field(ge=0, le=1)]
_No: TypeAlias = Literal[False]
_Yes: TypeAlias = Literal[True]


class _Options(TypedDict, total=False):
    """The keywords that the overloads of `decide` and its kin share."""

    inputs: Any
    on_error: OnError


class _Async(_Options, total=False):
    timeout: float | None
    parallel: bool | None


class Promise(Config):
    """An accuracy that holds, with 90% confidence, on the new examples that are answered."""

    accuracy: _Share
    threshold: float | None
    """The least confidence that is answered. None if no promise could be made, so that all is deferred."""
    coverage: _Share
    """The share of the tested examples that was answered."""
    examples: Annotated[int, Field(ge=0, le=10**12)]
    """Those that it was tested on, which played no part in the selection."""
    curve: list[list[_Share]] = Field(repr=False)
    """Pairs of a share answered and its accuracy, on the tested examples."""
    stand_in: str | None = None
    """What took the truth's place in the test, if anything. It is then agreement with that which holds."""

    def figure(self, *, is_scored: bool) -> str:
        """What is promised, in words."""
        if self.stand_in:
            return f"at least {self.accuracy:.2%} agreement with {self.stand_in} (not accuracy)"
        return f"{'a pass rate' if is_scored else 'an accuracy'} of at least {self.accuracy:.2%}"


class CallSetup(Config):
    """How `record` called a member. All but the model's name are digests, so that no prompt is saved."""

    model: str
    prompt: str
    parameters: str
    labels: str
    is_timed: bool
    """Whether its cost is the measured time."""
    check: str = Field(default="", exclude_if=lambda check: not check)
    """What could reject its answers: the config's `check`, and its `match`."""
    examples: list[str] = Field(default=[], exclude_if=lambda examples: not examples)
    """The few-shot turns in the requests, which say nothing of a conversation's task."""
    goes_by_time: bool = Field(default=False, exclude_if=not_)
    """Whether its cost grows with its time, so that no other call is made beside its own."""

    def differences_from(self, recorded: "CallSetup") -> list[str]:
        phrases = {
            "model": f"its model is {quoted(self.model)}, not {quoted(recorded.model)}",
            "prompt": "its prompt differs",
            "parameters": "its parameters or its code differ",
            "labels": "its labels differ",
            "check": "the `check` or the `match` differs",
        }
        # What was recorded without its dependencies is compared without them.
        parameters = self.parameters if "+" in recorded.parameters else self.parameters.partition("+")[0]
        ours = vars(self) | {"parameters": parameters}
        return [phrase for part, phrase in phrases.items() if ours[part] != getattr(recorded, part)]


def recorded_setups(pool: Pool, names: Iterable[str]) -> dict[str, CallSetup] | None:
    """How `record` called these members; None if the pool comes from elsewhere."""
    setups = {}
    if pool.sheet.has(SETUP_COLUMN):
        cells = dict(zip(pool.names, pool.texts(SETUP_COLUMN), strict=True))
        for name in names:
            # A user's own table may have other things in a column of this title.
            with suppress(ValidationError):
                setups[name] = CallSetup.model_validate_json(cells[name])
    return setups or None


class Ensemble(Config):
    """Gives a label for each example, a point for detectors, or a scored member's answer; or else None."""

    # In a slot, the policy is neither copied, compared nor pickled.
    __slots__ = ("_bound",)

    format_version: Annotated[Literal[1, 2, 3, 4], AfterValidator(lambda _: NEWEST_ENSEMBLE)] = 4
    """The format that it is saved in, which is always the newest."""
    members: Annotated[list[str], Field(min_length=1)]
    """Names, in the pool's order."""
    costs: list[Annotated[float, Field(ge=0)]]
    priority: list[str]
    """The members by falling accuracy, which settles ties."""
    order: list[str]
    """The order in which `decide` asks them."""
    rule: Rule
    calibration: Calibration | None = Field(default=None, repr=False)
    """What gives a decision its confidence, if the ensemble was learned from votes."""

    valid: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None = None
    """The declared labels. Any other answer abstains."""
    match: CheckedMatch = None
    """The format that answers are compared by, unless that is `exact`."""
    quorum: Annotated[int, Field(ge=2)] | None = None
    missing: Literal["abstain", "unasked"] | None = None
    """How the blanks in its pool's answers were read. None if that had no answers."""
    promise: Promise | None = None
    require: list[str] = Field(default=[])
    """The requirements that it was chosen under, which `evaluate` checks again."""
    gains: list[list[float]] | None = Field(default=None, repr=False)
    """To meet them, as truths × decisions among `labels`: the highest expected gain decides."""
    at_once: bool = False
    """To meet them: whether all members are asked at the start."""
    expected: Baseline | None = Field(default=None, repr=False)
    forms: dict[str, Form] | None = Field(default=None, repr=False)
    """By member: what its recorded answers were like. A reply in another form is not trusted."""
    recorded_with: dict[str, CallSetup] | None = Field(default=None, repr=False)
    """By member: how `record` called it, for `connect` to compare with."""
    budget: Annotated[float, Field(ge=0)] | None = Field(default=None, repr=False)
    """The limit on cost that it was chosen under, for `serve` to compare the mean cost with."""
    hard_budget: Annotated[float, Field(ge=0)] | None = Field(default=None, repr=False)
    """If `budget` is a mean budget, and there was also a limit on the members' total cost: that limit."""
    neighbours: list["Ensemble"] = Field(default=[], repr=False)
    """By rising cost: the choices for other mean budgets, which `connect` moves among to hold the bill."""

    @model_validator(mode="after")
    def _is_about_one_set_of_members(self) -> Self:
        names = sorted(set(self.members))
        lists = (self.members, self.priority, self.order)
        if any(sorted(given) != names for given in lists) or len(self.costs) != len(names):
            raise ValueError("members, costs, priority and order must cover the same members")
        calibration = self.calibration
        if calibration and not sorted(calibration.agreeing) == sorted(calibration.disagreeing) == names:
            raise ValueError("the calibration must cover the same members")
        if self.expected and not sorted(self.expected.overall) == sorted(self.expected.when_asked) == names:
            raise ValueError("what was expected must cover the same members")
        if self.forms is not None and sorted(self.forms) != names:
            raise ValueError("the forms must cover the same members")
        if self.rule.takes == "points" and (
            self.valid or self.match or self.quorum or self.promise or self.forms
        ):
            raise ValueError("`labels`, `match`, `quorum`, `promise` and `forms` do not apply to points")
        if self.rule.takes == "anything" and (self.valid or self.quorum):
            raise ValueError("`labels` and `quorum` do not apply to answers that are served whole")
        if self.expected and not self.expected.inputs.keys() <= set(self.inputs):
            raise ValueError("what was expected must be about the rule's own inputs")
        if any(neighbour.neighbours or neighbour.match != self.match for neighbour in self.neighbours):
            raise ValueError("a neighbour must have the same `match`, and no neighbours of its own")
        for text in self.require:
            Requirement.of(text)
        policy = self.service.policy
        if self.gains is not None and (
            not policy.labels
            or [len(row) for row in self.gains] != [len(policy.labels)] * len(policy.labels)
            or type(policy).probabilities is Policy.probabilities
        ):
            raise ValueError(
                "the gains need a rule with probabilities, and a row and a column for each label"
            )
        return self

    def __repr__(self) -> str:
        return f"<Ensemble of {listed(self.members, 6)}, by the rule {self.rule.kind!r}>"

    __str__ = __repr__

    @classmethod
    def of(cls, pool: Pool, members: Members, rule: Rule, errors: Sequence[float] | None = None) -> Self:
        """For these positions in a pool. `errors` rank the members for ties; by default, accuracies do."""
        names, costs = [pool.names[member] for member in members], pool.cost[list(members)].tolist()
        ranking = -pool.accuracy[list(members)] if errors is None else errors
        priority = [name for _, name in sorted(zip(ranking, names, strict=True))]
        priority = in_order(priority)
        order = in_order(sorted(priority, key=dict(zip(names, costs, strict=True)).__getitem__))
        reading = pool.reading
        parts: dict[str, Any] = {name: reading.given.get(name) for name in ("match", "quorum")}
        parts["valid"] = reading.labels or None
        if pool.replies or pool.sparse:
            parts["missing"] = "unasked" if pool.sparse else reading.missing or "abstain"
        return cls(members=names, costs=costs, priority=priority, order=order, rule=rule, **parts)

    @property
    def labels(self) -> list[str]:
        """The closed set of labels, in the order of `predict_proba`'s columns; empty if it is open."""
        return list(self.service.labels)

    @property
    def version(self) -> str:
        """A digest of its members' names and its rule. The gateway and the log name it by that."""
        return f"v{hashlib.sha256(self.model_dump_json(include=_DECIDING).encode()).hexdigest()[:8]}"

    @property
    def threshold(self) -> tuple[str, float] | None:
        """If a requirement set one between two labels: the second, and the probability that it needs."""
        if self.gains is None or len(self.gains) != 2:
            return None
        first, second = np.diagonal(self.gains).tolist()
        return self.labels[1], first / (first + second)

    @property
    def needs_parallel_calls(self) -> bool:
        """Whether a requirement on its latency counts on members being called side by side."""
        limits_latency = any(Requirement.of(text).is_latency for text in self.require)
        return limits_latency and not self.service.in_turn

    @property
    def inputs(self) -> list[str]:
        """The inputs that it must be given. Any others are passed over."""
        return list(self.service.policy.input_featurizers)

    @overload
    def predict(self, votes: TableSource, *, trace: _No = False) -> list[Label]: ...
    @overload
    def predict(self, votes: TableSource, *, trace: _Yes) -> list[Decision]: ...
    def predict(self, votes: TableSource, *, trace: bool = False) -> list[Label] | list[Decision]:
        """A label for each row of a votes table, which needs only the members' columns and the inputs.

        With `trace`, the `Decision` that `decide` would give for each.
        """
        service = self.service
        served = service.run(service.from_table(votes)[0](metered=trace))
        return served.decisions() if trace else served.labels()

    def predict_proba(self, votes: TableSource) -> Floats:
        """Calibrated probabilities, as rows × `labels`."""
        return self.service.probabilities(self.service.from_table(votes)[0])

    def session(self, inputs: OneInput = None) -> Session:
        """Start one decision, to drive by hand. `decide` does that for a function."""
        return Session(self.service, inputs)

    @overload
    def decide(self, ask: AskOne, *, trace: _No = False, **rest: Unpack[_Options]) -> Label: ...
    @overload
    def decide(self, ask: AskOne, *, trace: _Yes, **rest: Unpack[_Options]) -> Decision: ...
    def decide(
        self, ask: AskOne, *, inputs: OneInput = None, trace: bool = False, on_error: OnError = "raise"
    ) -> Label | Decision:
        """Call `ask(name)` for one member at a time, and stop once the rule has its decision.

        Args:
            ask: Returns the member's label, an `Answer`, or None to abstain. A detector returns (x, y).
            inputs: This example's value for each of the ensemble's `inputs`.
            trace: Return a `Decision` in place of its label.
            on_error: With "abstain", a call that raises or returns no label counts as no answer.
        """
        if not callable(ask):
            raise VotesackError("decide takes a function from a member's name to its answer")
        session = Session(self.service, inputs, forgiving=(forgiving := is_forgiving(on_error)))
        while session.wanted:
            name = session.wanted[0]
            session.tell(name, attempted(partial(ask, name), forgiving=True) if forgiving else ask(name))
        return session.decision if trace else session.label

    @overload
    def decide_many(
        self, ask: AskMany, examples: int, *, trace: _No = False, **rest: Unpack[_Options]
    ) -> list[Label]: ...
    @overload
    def decide_many(
        self, ask: AskMany, examples: int, *, trace: _Yes, **rest: Unpack[_Options]
    ) -> list[Decision]: ...
    def decide_many(
        self,
        ask: AskMany,
        examples: int,
        *,
        inputs: ManyInputs = None,
        trace: bool = False,
        on_error: OnError = "raise",
    ) -> list[Label] | list[Decision]:
        """`decide` for a batch: `ask(name, rows)` gives the answers on the rows still undecided.

        `inputs` is a table with a row for each example, or a list of what `decide` takes.
        """
        batch = Asking(self.service, ask, examples, inputs, forgiving=is_forgiving(on_error))
        served = self.service.run(batch)
        return served.decisions() if trace else served.labels()

    @overload
    async def adecide(self, ask: AskOne, *, trace: _No = False, **rest: Unpack[_Async]) -> Label: ...
    @overload
    async def adecide(self, ask: AskOne, *, trace: _Yes, **rest: Unpack[_Async]) -> Decision: ...
    async def adecide(
        self,
        ask: AskOne,
        *,
        inputs: OneInput = None,
        timeout: float | None = None,
        on_error: OnError = "raise",
        parallel: bool | None = None,
        trace: bool = False,
    ) -> Label | Decision:
        """`decide` for an async `ask`. Cancelling it cancels the calls that are under way.

        Args:
            timeout: Seconds for each call. One that takes longer fails with a TimeoutError.
            parallel: Ask at once all who are sure to be needed. It cuts the wait, and never raises the cost.
                By default it is on if a requirement limits the latency.
        """
        if not callable(ask) or not (timeout is None or timeout > 0):
            raise VotesackError(
                "adecide takes a function from a member's name to its answer, and a timeout above 0"
            )
        session = Session(self.service, inputs, forgiving=(forgiving := is_forgiving(on_error)))
        parallel = self.needs_parallel_calls if parallel is None else parallel
        await drive(session, ask, timeout, forgiving=forgiving, parallel=parallel)
        return session.decision if trace else session.label

    def evaluate(
        self,
        votes: TableSource | Pool,
        *,
        truth: TruthSource | None = None,
        metric: str | Mapping[str, Any] | Metric | None = None,
        weights: str | None = None,
        groups: str | None = None,
        by: str | None = None,
        reference: str | None = None,
    ) -> Evaluation:
        """Run the rule, unchanged, on new examples, and compare with what was expected. Truths are optional.

        Args:
            metric: By default, the one that the ensemble was chosen for. Points need a `tolerance`.
            truth, weights, groups: As for `read_pool`.
            by: A column. The result's `parts` then has an evaluation for each of its values.
            reference: A member whose answers take the truth's place. It need not be one of the ensemble's.
        """
        service = self.service
        if service.serves_whole and (truth is not None or reference):
            raise VotesackError(f"{'reference' if reference else 'truth'}: this ensemble is judged by scores")
        if reference and (truth is not None or service.takes_points):
            raise VotesackError("reference: it goes neither with `truth` nor with points")
        notes: list[str] = []
        column = by
        if not isinstance(votes, Pool):
            votes, truth_table = service.tabled(votes, truth)
            coder = LabelCodes(self.labels, serving=True, respelling=service.matching.respelling)
            read = partial(
                _examples_in, votes, truth_table, coder, reference, weights=weights, groups=groups, by=by
            )
            pools, notes = _by_version(self, read)
            by = PARTS if by else None
        elif truth is not None or weights or groups:
            raise VotesackError("truth, weights, groups: the pool was read already; pass them to read_pool")
        else:
            votes = (without_stand_in(votes) if votes.reading.stand_in else votes).with_all_inputs()
            if service.matching.extracts:
                votes = read_pool(votes, match=self.match)
            pools = [(service, votes)]
        reruns = [
            Rerun(own, against_reference(own, pool, reference) if reference else pool) for own, pool in pools
        ]
        if isinstance(metric, Mapping):
            metric = {"kind": defaults.METRIC, **metric}
        chosen = Metric.of(
            metric or (self.expected.metric if self.expected else usual_metric(reruns[0].pool))
        )
        found = check(reruns, service, self.expected, chosen, reference)
        if self.require:
            main = Metric.of(self.expected.metric) if self.expected else chosen
            found = with_requirements(found, reruns, self.require, main)
        parts = {} if by is None else parts_of(reruns, chosen, by)
        subject = Subject(
            is_scored=service.serves_whole,
            is_share=chosen.is_share,
            promised=self.promise.figure(is_scored=service.serves_whole) if self.promise else None,
            has_baseline=self.expected is not None,
            by=column,
        )
        return found.model_copy(update={"parts": parts, "notes": [*notes, *found.notes], "subject": subject})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a small JSON file that `votesack.load` reads."""
        outputs.ENSEMBLE.write(Path(path), readable_json(self.document()))

    def right_on(self, pool: Pool) -> NDArray[np.bool_]:
        """Whether the decision is right, for each recorded example of a pool that has these members."""
        pool.require(["votes"], "checking an ensemble")
        judged = evaluate(self.service, pool, Metric.of(defaults.METRIC))
        return np.asarray((judged.outcomes.decisions == judged.outcomes.truth) & ~judged.deferred)

    def outcomes(self, pool: Pool, metric: Metric | None = None) -> Outcomes:
        """The decisions on a pool's examples, with all that the metric needs: `metric.value` takes them."""
        return evaluate(self.service, pool, metric or usual_metric(pool)).outcomes

    @property
    def service(self) -> Service:
        try:
            return cast(Service, object.__getattribute__(self, "_bound"))
        except AttributeError:
            object.__setattr__(self, "_bound", self._new_service())
            return self.service

    def _new_service(self) -> Service:
        panel = Panel(dict(zip(self.members, self.costs, strict=True)), self.priority, self.order)
        threshold = self.promise.threshold if self.promise else None
        return Service(
            self.rule.bind(panel),
            self.rule,
            self.calibration,
            least_confidence=math.inf if self.promise and threshold is None else threshold,
            valid=self.valid,
            match=self.match,
            quorum=self.quorum or 1,
            forms=self.forms or {},
            gains=None if self.gains is None else np.array(self.gains),
            at_once=self.at_once,
            in_turn=any(setup.goes_by_time for setup in (self.recorded_with or {}).values()),
        )

    def replaced(self, **parts: Any) -> Self:
        return self.model_copy(update=parts)

    def document(self) -> dict[str, Any]:
        _refuse_borrowed_kind(self.rule)
        document = self.model_dump(mode="json")
        for neighbour in document["neighbours"]:
            neighbour["rule"] = abridged(neighbour["rule"], document["rule"])
        return document


def _examples_in(
    votes: TableSource,
    truth: TableSource | None,
    coder: LabelCodes,
    reference: str | None,
    ensemble: Ensemble,
    **options: Any,
) -> Pool:
    """The table as this ensemble reads it."""
    service, costs = ensemble.service, dict(zip(ensemble.members, ensemble.costs, strict=True))
    if reference and f"{reference}#1" not in costs:
        costs.setdefault(reference, 0)
    members = read_members({"name": list(costs), "cost": list(costs.values())})
    pool, transcript = with_recorded(
        members, votes, truth, service.reading(**options), "optional", None if service.serves_whole else coder
    )
    if transcript and ensemble.missing != "abstain":
        refuse_unseen_tasks(pool, transcript, ensemble.quorum or 1)
    return with_repeats_grouped(with_truths_matched(pool, set(ensemble.labels)))


def _by_version(
    ensemble: Ensemble, read: Callable[[Ensemble], Pool]
) -> tuple[list[tuple[Service, Pool]], list[str]]:
    """A log's lines, each with the ensemble or the neighbour that decided it; and a note on any others.

    Any other table, and another ensemble's log, is all the ensemble's own to decide.
    """
    pool = read(ensemble)
    versions = pool.inputs.columns.get(VERSION, ()) if pool.inputs else ()
    found = []
    for own in [ensemble, *ensemble.neighbours] if len(versions) else ():
        # An earlier release's lines have no version.
        if (rows := np.flatnonzero(np.isin(versions, [own.version, *[""] * (own is ensemble)]))).size:
            found.append((own.service, (pool if own is ensemble else read(own)).take(rows)))
    if not found:
        return [(ensemble.service, pool)], []
    others = pool.examples - sum(part.examples for _, part in found)
    return found, [f"{others:,} of the log's lines are another ensemble's, and are left out."] * bool(others)


def _refuse_borrowed_kind(rule: Rule) -> None:
    """Raise for a subclass with its parent's kind, which would load as the parent and decide otherwise."""
    owner, rule_class = registry().entry(rule.kind, Rule.role), type(rule)
    if owner is None or rule_class is owner.component:
        return
    same_options = rule_class.model_fields.keys() == owner.component.model_fields.keys()
    # A plugin's module may be imported twice, such as once as a script.
    twin = rule_class.__qualname__ == owner.component.__qualname__
    if not same_options or not (twin or rule_class.bind is getattr(owner.component, "bind", None)):
        raise VotesackError(
            f"the rule {rule_class.__name__} cannot be saved under the kind {rule.kind!r}, which belongs to "
            f"{owner.component.__name__}; give it a `kind` of its own"
        )


class MissingPluginError(VotesackError):
    """The file is whole, but its rule is not installed."""


def load(path: str | os.PathLike[str], *, rules: Iterable[type[Rule]] = ()) -> Ensemble:
    """Read an ensemble that `Ensemble.save` or `votesack select --out` wrote.

    Args:
        rules: Rule classes that are not installed as plugins, such as one from a notebook.
    """
    name = printable(str(path))
    document = read_document(Path(path), limits.ENSEMBLE_BYTES, syntax=".json")
    if type(document.get("format_version")) is not int:
        raise VotesackError(f"{name}: it is not a saved ensemble, since it has no format_version")
    refuse_newer(document, NEWEST_ENSEMBLE, path)
    try:
        return ensemble_from(document, rules)
    except MissingPluginError as error:
        raise VotesackError(f"{name}: {error}") from None
    except VotesackError as error:
        raise VotesackError(f"{name}: the ensemble is damaged: {error}") from None


def ensemble_from(document: dict[str, Any], rules: Iterable[type[Rule]] = ()) -> Ensemble:
    """The ensemble in a stored document of any format."""
    document = migrated(document)
    if document.get("format_version") != NEWEST_ENSEMBLE:
        raise VotesackError(f"format_version: there is no format {quoted(document.get('format_version'))}")
    _require_all(Ensemble, document)
    rules, neighbours = list(rules), document["neighbours"]
    options = document["rule"]
    if not isinstance(kind := options.get("kind") if isinstance(options, dict) else None, str):
        raise VotesackError("rule.kind: should name the rule")
    given = {rule.model_fields["kind"].default: rule for rule in rules}
    try:
        rule_class = given.get(kind) or registry().find(Rule.role, kind)
    except VotesackError as error:
        raise MissingPluginError(
            f"it needs the plugin that provides the rule {quoted(kind)}; install that ({error})"
        ) from None
    # A plugin's rule may have gained an option since the file was written.
    if is_ours := rule_class.__module__.startswith("votesack."):
        _require_all(rule_class, options, "rule.")
    with as_user_error("rule"):
        rule = rule_class.model_validate(options, strict=is_ours or None)
    if isinstance(neighbours, list) and all(isinstance(own, dict) for own in neighbours):
        whole = (own | {"rule": restored(own.get("rule"), options)} for own in neighbours)
        neighbours = [ensemble_from(own, rules) for own in whole]
    with as_user_error():
        return Ensemble.model_validate({**document, "rule": rule, "neighbours": neighbours}, strict=True)


def _require_all(model: type[Config], stored: dict[str, Any], path: str = "") -> None:
    """Raise if a field is not stored, since its default would decide otherwise."""
    if lost := [name for name in model.model_fields if name not in stored]:
        raise VotesackError("\n".join(f"{path}{name}: is required" for name in lost))
