"""The rule interface: given the answers so far, decide, or say whom to ask next. It does no I/O."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack.data.answer import Answer, Answers, Point
from votesack.data.examples import Inputs
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.registry import Component


@dataclass(frozen=True)
class Panel:
    """The members that a rule may ask.

    Attributes:
        costs: By name, in the pool's order.
        priority: The names by falling accuracy.
        order: The names in the order of asking that costs least.
    """

    costs: Mapping[str, float]
    priority: Sequence[str]
    order: Sequence[str]


class Ask(NamedTuple):
    """Members that are all needed, whatever any of them answers. They may be asked at once."""

    names: Sequence[str]


class Verdict(NamedTuple):
    """A label or a point, or None for no decision; and the rule's own idea of the chance that it is right."""

    label: str | Point | None
    confidence: float | None = None


@dataclass(frozen=True)
class Verdicts:
    """A rule's decisions on a batch.

    Attributes:
        values: Label codes or points, like `Answers.values`.
        probabilities: Rows × the policy's `labels`, if it has calibrated ones.
    """

    values: NDArray[Any]
    confidence: Floats | None = None
    probabilities: Floats | None = None


class Batch(ABC):
    """Many examples, whose answers a policy asks for member by member.

    Attributes:
        examples: The number of rows.
        metered: Whether questions count. If not, a policy may ask everyone where that is quicker.
        inputs: For a policy that reads any, its columns.
    """

    examples: int
    metered: bool
    inputs: Inputs | None = None

    @abstractmethod
    def ask(self, name: str, rows: Ints) -> Answers:
        """The member's answers on these rows, which ascend. The policy's `labels` have the first codes."""

    @abstractmethod
    def each(self, answers: Answers) -> list[Answer]:
        """The same answers one by one, as `Policy.step` takes them."""

    @abstractmethod
    def joined(self, verdicts: Sequence[Verdict]) -> Verdicts:
        """A verdict for each row, as arrays."""


class Policy(ABC):
    """A rule bound to its members. It keeps no state between calls, so threads can share it."""

    labels: Sequence[str] = ()
    """The labels that it knows, if it knows any."""

    reads_details: bool = True
    """Whether it looks at confidences or probabilities. If not, their columns are left unread."""

    input_featurizers: Mapping[str, Featurizer] = MappingProxyType({})
    """The input columns that it reads, each with its fitted featurizer."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel

    def for_example(self, inputs: Inputs) -> "Policy":
        """If it reads inputs: the policy whose `step` is for the one example in these columns."""
        return self

    @abstractmethod
    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        """Given the answers of all who were asked so far: whom to ask next, or the decision."""

    def run(self, batch: Batch) -> Verdicts:
        """`step` for a whole batch. Override it only to be faster: it must ask and decide the same."""
        heard: list[dict[str, Answer]] = [{} for _ in range(batch.examples)]
        verdicts, rows = [Verdict(None)] * batch.examples, list(range(batch.examples))
        inputs = batch.inputs if self.input_featurizers else None
        policies = [self.for_example(inputs.take(np.array([row]))) if inputs else self for row in rows]
        while rows:
            questions = defaultdict(list)
            for row in rows:
                step = checked_step(policies[row], heard[row])
                if isinstance(step, Verdict):
                    verdicts[row] = step
                else:
                    for turn, name in enumerate(step.names):
                        questions[turn, name].append(row)
            for (_, name), asked in sorted(questions.items()):
                for row, answer in zip(asked, batch.each(batch.ask(name, np.array(asked))), strict=True):
                    heard[row][name] = answer
            rows = sorted(set().union(*questions.values()))
        return batch.joined(verdicts)

    def summary(self, inputs: Inputs) -> Floats | None:
        """All that it takes from the inputs, as examples × a few numbers, which a log keeps in their place.

        A policy that gives one must decide the same when `inputs.summary` brings it back.
        """
        return None

    def serves_any_answer(self, answers: Mapping[str, Answer], name: str) -> bool:
        """Whether, after these answers, any answer by this member is the decision, whatever its confidence.

        Its tokens can then be streamed. A policy that does not read details need not say.
        """
        return False

    def orders(self) -> Iterable[Sequence[str]]:
        """Orders of asking that are worth a try. The cheapest on the recorded votes becomes `panel.order`."""
        return [self.panel.order]

    def predicted_cost(self, accuracy: Mapping[str, float] | None) -> float | None:
        """The mean cost of a decision, where no votes show it. None if that is not known."""
        return None


class Rule(Component):
    """How an ensemble decides. Its options are saved with the ensemble."""

    role: ClassVar[str] = "rule"

    takes: ClassVar[Literal["labels", "points", "anything"]] = "labels"
    """What the members answer with.

    A rule that takes "anything" never sees the answers themselves. Each comes to it with its member's name
    for a label, and the verdict names the member whose answer is served whole.
    """

    @abstractmethod
    def bind(self, panel: Panel) -> Policy:
        """The policy for these members. Raise a ValueError if the options are about other members."""

    def steps(self) -> list[str]:
        """How it decides, in a few plain sentences for the command line; none if that needs no telling."""
        return []


def checked_step(policy: Policy, answers: Mapping[str, Answer]) -> Ask | Verdict:
    """A policy that asked twice would never end, and one that asked a stranger would pass the budget."""
    step = policy.step(answers)
    if isinstance(step, Verdict):
        return step
    if (
        type(step) is Ask
        and len(step.names) == 1
        and (name := step.names[0]) in policy.panel.costs
        and name not in answers
    ):
        return step
    names = step.names if isinstance(step, Ask) else ()
    if (
        not names
        or len(policy.panel.costs.keys() & names) < len(names)
        or not answers.keys().isdisjoint(names)
    ):
        raise VotesackError(
            f"{type(policy).__name__}.step gave {quoted(step)}; it must give a Verdict, or Ask for a list of "
            "members of the ensemble that have not answered yet"
        )
    return step
