"""Members plus a decision rule: what a selection leaves behind to be used."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, cast, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_serializer, model_validator

from votesack import defaults
from votesack.config import Config, as_user_error
from votesack.data import limits
from votesack.data.examples import LabelCodes
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints, Members
from votesack.errors import VotesackError, printable, quoted
from votesack.io import outputs
from votesack.io.files import read_document, refuse_newer
from votesack.io.inputs import PARTS, read_inputs
from votesack.io.members import read_members, with_recorded
from votesack.io.outputs import readable_json
from votesack.io.sampling import with_repeats_grouped
from votesack.io.stored_ensemble import NEWEST_ENSEMBLE, checked_ensemble, oldest_format
from votesack.io.suspects import refuse_unseen_tasks
from votesack.io.tables.table import TableSource
from votesack.plugin.metric import Metric, Outcomes, usual_metric
from votesack.plugin.registry import registry
from votesack.plugin.rule import Panel, Rule
from votesack.policy.batches import Asking, attempted, is_forgiving
from votesack.policy.calibration import Calibration
from votesack.policy.evaluate import (
    Evaluation,
    check,
    evaluate,
    parts_of,
    with_truths_matched,
    without_stand_in,
)
from votesack.policy.forms import Form
from votesack.policy.parts import Baseline, CallSetup, Promise
from votesack.policy.service import Decision, Label, Service
from votesack.policy.session import Session

AskMany: TypeAlias = Callable[[str, Ints], Sequence[Any]]
OnError: TypeAlias = Literal["raise", "abstain"]
OneInput: TypeAlias = Mapping[str, Any] | None
ManyInputs: TypeAlias = "TableSource | Sequence[Mapping[str, Any]] | None"


class Ensemble(Config):
    """Gives a label for each example, a point for detectors, or a scored member's answer; or else None."""

    # In a slot, the policy is neither copied, compared nor pickled.
    __slots__ = ("_bound",)

    format_version: Literal[1, 2, 3, 4]
    """The oldest stored format that can hold it."""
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
    match: Literal["loose"] | None = None
    quorum: Annotated[int, Field(ge=2)] | None = None
    promise: Promise | None = None
    expected: Baseline | None = Field(default=None, repr=False)
    forms: dict[str, Form] | None = Field(default=None, repr=False)
    """By member: what its recorded answers were like. A reply in another form is not trusted."""
    recorded_with: dict[str, CallSetup] | None = Field(default=None, repr=False)
    """By member: how `record` called it, for `connect` to compare with."""
    budget: Annotated[float, Field(ge=0)] | None = Field(default=None, repr=False)
    """The limit on cost that it was chosen under, for `serve` to compare the mean cost with."""
    hard_budget: Annotated[float, Field(ge=0)] | None = Field(default=None, repr=False)
    """If `budget` is a mean budget, and there was also a limit on the members' total cost: that limit."""

    @model_serializer(mode="wrap")
    def _without_unused_parts(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}

    @model_validator(mode="after")
    def _is_about_one_set_of_members(self) -> Self:
        names = sorted(set(self.members))
        lists = (self.members, self.priority, self.order)
        if any(sorted(given) != names for given in lists) or len(self.costs) != len(names):
            raise ValueError("members, costs, priority and order must cover the same members")
        if (
            self.calibration
            and not sorted(self.calibration.agreeing) == sorted(self.calibration.disagreeing) == names
        ):
            raise ValueError("the calibration must cover the same members")
        if self.expected and not sorted(self.expected.overall) == sorted(self.expected.when_asked) == names:
            raise ValueError("what was expected must cover the same members")
        if self.forms is not None and sorted(self.forms) != names:
            raise ValueError("the forms must cover the same members")
        if self.rule.takes == "points" and (
            self.valid or self.match or self.quorum or self.promise or self.forms
        ):
            raise ValueError("`labels`, `match`, `quorum`, `promise` and `forms` do not apply to points")
        if self.rule.takes == "anything" and (self.valid or self.match or self.quorum):
            raise ValueError("`labels`, `match` and `quorum` do not apply to answers that are served whole")
        if self.expected and not self.expected.inputs.keys() <= set(self.inputs):
            raise ValueError("what was expected must be about the rule's own inputs")
        _ = self.service
        return self

    @classmethod
    def of(cls, pool: Pool, members: Members, rule: Rule, errors: Sequence[float] | None = None) -> Self:
        """For these positions in a pool. `errors` rank the members for ties; by default, accuracies do."""
        names, costs = [pool.names[member] for member in members], pool.cost[list(members)].tolist()
        ranking = -pool.accuracy[list(members)] if errors is None else errors
        priority = [name for _, name in sorted(zip(ranking, names, strict=True))]
        order = sorted(priority, key=dict(zip(names, costs, strict=True)).__getitem__)
        rule = Rule.of(rule)
        reading = pool.reading
        given = {
            "valid": reading.labels,
            "match": reading.given.get("match"),
            "quorum": reading.given.get("quorum"),
        }
        parts: dict[str, Any] = {name: value for name, value in given.items() if value}
        version = oldest_format(rule.kind, parts)
        return cls(
            format_version=version,
            members=names,
            costs=costs,
            priority=priority,
            order=order,
            rule=rule,
            **parts,
        )

    @property
    def labels(self) -> list[str]:
        """The closed set of labels, in the order of `predict_proba`'s columns; empty if it is open."""
        return list(self.service.labels)

    @property
    def inputs(self) -> list[str]:
        """The inputs that it must be given. Any others are passed over."""
        return list(self.service.policy.input_featurizers)

    @overload
    def predict(self, votes: TableSource, *, trace: Literal[False] = False) -> list[Label]: ...
    @overload
    def predict(self, votes: TableSource, *, trace: Literal[True]) -> list[Decision]: ...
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
    def decide(
        self,
        ask: Callable[[str], Any],
        *,
        inputs: OneInput = None,
        trace: Literal[False] = False,
        on_error: OnError = "raise",
    ) -> Label: ...
    @overload
    def decide(
        self,
        ask: Callable[[str], Any],
        *,
        inputs: OneInput = None,
        trace: Literal[True],
        on_error: OnError = "raise",
    ) -> Decision: ...
    def decide(
        self,
        ask: Callable[[str], Any],
        *,
        inputs: OneInput = None,
        trace: bool = False,
        on_error: OnError = "raise",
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
        self,
        ask: AskMany,
        examples: int,
        *,
        inputs: ManyInputs = None,
        trace: Literal[False] = False,
        on_error: OnError = "raise",
    ) -> list[Label]: ...
    @overload
    def decide_many(
        self,
        ask: AskMany,
        examples: int,
        *,
        inputs: ManyInputs = None,
        trace: Literal[True],
        on_error: OnError = "raise",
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
        service = self.service
        batch = Asking(
            service.policy,
            service.screens,
            ask,
            examples,
            None if service.takes_points else service.coder(),
            forgiving=is_forgiving(on_error),
            inputs=read_inputs(inputs, service.policy.input_featurizers, examples)
            if service.policy.input_featurizers
            else None,
            keeps_whole=service.serves_whole,
        )
        served = service.run(batch)
        return served.decisions() if trace else served.labels()

    @overload
    async def adecide(
        self,
        ask: Callable[[str], Any],
        *,
        inputs: OneInput = None,
        timeout: float | None = None,
        on_error: OnError = "raise",
        parallel: bool = False,
        trace: Literal[False] = False,
    ) -> Label: ...
    @overload
    async def adecide(
        self,
        ask: Callable[[str], Any],
        *,
        inputs: OneInput = None,
        timeout: float | None = None,
        on_error: OnError = "raise",
        parallel: bool = False,
        trace: Literal[True],
    ) -> Decision: ...
    async def adecide(
        self,
        ask: Callable[[str], Any],
        *,
        inputs: OneInput = None,
        timeout: float | None = None,
        on_error: OnError = "raise",
        parallel: bool = False,
        trace: bool = False,
    ) -> Label | Decision:
        """`decide` for an async `ask`. Cancelling it cancels the calls that are under way.

        Args:
            timeout: Seconds for each call. One that takes longer fails with a TimeoutError.
            parallel: Ask at once all who are sure to be needed. It cuts the wait, and never raises the cost.
        """
        from votesack.policy.session import drive

        if not callable(ask) or not (timeout is None or timeout > 0):
            raise VotesackError(
                "adecide takes a function from a member's name to its answer, and a timeout above 0"
            )
        session = Session(self.service, inputs, forgiving=(forgiving := is_forgiving(on_error)))
        await drive(session, ask, timeout, forgiving=forgiving, parallel=parallel)
        return session.decision if trace else session.label

    def evaluate(
        self,
        votes: TableSource | Pool,
        *,
        truth: TableSource | None = None,
        metric: str | Mapping[str, Any] | Metric | None = None,
        weights: str | None = None,
        groups: str | None = None,
        by: str | None = None,
    ) -> Evaluation:
        """Run the rule, unchanged, on new examples, and compare with what was expected. Truths are optional.

        Args:
            metric: By default, the one that the ensemble was chosen for. Points need a `tolerance`.
            truth, weights, groups: As for `read_pool`.
            by: A column. The result's `parts` then has an evaluation for each of its values.
        """
        service = self.service
        if truth is not None and service.serves_whole:
            raise VotesackError("truth: this ensemble is judged by scores")
        if not isinstance(votes, Pool):
            members = read_members({"name": self.members, "cost": self.costs})
            reading = service.reading(weights=weights, groups=groups, by=by)
            coder = LabelCodes(self.labels, serving=True, loose=self.match == "loose")
            votes, transcript = with_recorded(
                members, votes, truth, reading, "optional", None if service.serves_whole else coder
            )
            # Only answers side by side set what is expected, and there blanks are members' failures.
            if transcript and self.expected is None:
                refuse_unseen_tasks(votes, transcript, self.quorum or 1)
            votes = with_repeats_grouped(with_truths_matched(votes, set(self.labels)))
            by = PARTS if by else None
        elif truth is not None or weights or groups:
            raise VotesackError("truth, weights, groups: the pool was read already; pass them to read_pool")
        else:
            votes = (without_stand_in(votes) if votes.reading.stand_in else votes).with_all_inputs()
        if isinstance(metric, Mapping):
            metric = {"kind": defaults.METRIC, **metric}
        chosen = Metric.of(metric or (self.expected.metric if self.expected else usual_metric(votes)))
        found = check(service, self.expected, votes, chosen)
        return (
            found if by is None else found.model_copy(update={"parts": parts_of(service, votes, chosen, by)})
        )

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
            panel = Panel(dict(zip(self.members, self.costs, strict=True)), self.priority, self.order)
            least = None if self.promise is None else _or_never(self.promise.threshold)
            service = Service(
                self.rule.bind(panel),
                self.rule,
                self.calibration,
                least,
                self.valid,
                self.match == "loose",
                self.quorum or 1,
                self.forms or {},
            )
            object.__setattr__(self, "_bound", service)
            return service

    def replaced(self, **parts: Any) -> Self:
        changed = self.model_copy(update=parts)
        used = [name for name, value in changed if value is not None]
        return changed.model_copy(update={"format_version": oldest_format(self.rule.kind, used)})

    def document(self) -> dict[str, Any]:
        _refuse_borrowed_kind(self.rule)
        document = self.model_dump(mode="json")
        return checked_ensemble(document | {"format_version": oldest_format(self.rule.kind, document)})


def _or_never(threshold: float | None) -> float:
    return math.inf if threshold is None else threshold


def _refuse_borrowed_kind(rule: Rule) -> None:
    """A subclass that keeps its parent's kind would be loaded as the parent, and decide otherwise."""
    owner, its_class = registry().entry(Rule.role, rule.kind), type(rule)
    if owner is None or its_class is owner.component:
        return
    same_options = its_class.model_fields.keys() == owner.component.model_fields.keys()
    # A plugin's module may be imported twice, such as once as a script.
    twin = its_class.__qualname__ == owner.component.__qualname__
    if not same_options or not (twin or its_class.bind is getattr(owner.component, "bind", None)):
        raise VotesackError(
            f"the rule {its_class.__name__} cannot be saved under the kind {rule.kind!r}, which belongs to "
            f"{owner.component.__name__}; give it a `kind` of its own"
        )


# MERGED From a stored document back to an ensemble.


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
    options = checked_ensemble(document)["rule"]
    given = {rule.model_fields["kind"].default: rule for rule in rules}
    try:
        its_class = given.get(options["kind"]) or registry().find(Rule.role, options["kind"])
    except VotesackError as error:
        raise MissingPluginError(
            f"it needs the plugin that provides the rule {quoted(options['kind'])}; install that ({error})"
        ) from None
    with as_user_error("rule"):
        rule = its_class.model_validate(options)
    with as_user_error():
        return Ensemble.model_validate({**document, "rule": rule})
