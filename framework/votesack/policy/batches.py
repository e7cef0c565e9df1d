"""Batches of examples for a policy to run on: recorded answers, or those that a callback gives."""

import inspect
import math
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import Answer, Answers, Point, is_no_answer, sum_tolerance, unlisted_label
from votesack.data.examples import ABSTAIN, REFUSED, Inputs, LabelCodes, is_refusal
from votesack.data.sheet import Column
from votesack.data.text import one_value, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.io.tables.table import values_of
from votesack.plugin.rule import Batch, Policy, Verdict, Verdicts
from votesack.policy.forms import Flaw, Screen

# MERGED What a callback returns, checked and made into an answer.

FAILED = Answer(None)
"""Stands for a call that failed. It abstains."""


class _NoAnswerError(VotesackError):
    """A reply that holds no answer, which may be the member's fault."""


def is_forgiving(on_error: str) -> bool:
    if on_error not in ("raise", "abstain"):
        raise VotesackError(f"on_error: should be 'raise' or 'abstain', not {quoted(on_error)}")
    return on_error == "abstain"


def attempted(call: Callable[[], Any], *, forgiving: bool) -> Any:
    try:
        return call()
    except Exception:
        if forgiving:
            return FAILED
        raise


def answer_of(name: str, reply: Any, coder: LabelCodes | None, *, forgiving: bool = False) -> Answer:
    """With labels as the coder spells them. Without a coder, the answers are points."""
    if isinstance(reply, Answer) and reply is FAILED:
        return FAILED
    try:
        if not isinstance(reply, Answer):
            return Answer(_point(name, reply) if coder is None else _label(name, reply, coder))
        confidence, cost = _confidence_and_cost(name, reply)
        if coder is None:
            return Answer(_point(name, reply.label), confidence, None, cost)
        label = _label(name, reply.label, coder)
        chances = None if reply.probabilities is None else _probabilities(name, reply, coder)
        if label is None and chances and not to_text(reply.label).strip():
            label = max(chances, key=chances.__getitem__) or None
        return Answer(label, confidence, chances, cost)
    except _NoAnswerError:
        if forgiving:
            return FAILED
        raise


def whole_answer_of(name: str, reply: Any, *, forgiving: bool = False) -> tuple[Answer, Any]:
    """For a rule that takes anything: the answer under its member's name, and the answer itself."""
    if reply is FAILED:
        return FAILED, None
    whole = reply.label if isinstance(reply, Answer) else reply
    if inspect.iscoroutine(whole):
        raise _refusal(name, whole, "the answer itself")
    try:
        confidence, cost = _confidence_and_cost(name, reply) if isinstance(reply, Answer) else (None, None)
    except _NoAnswerError:
        if forgiving:
            return FAILED, None
        raise
    return Answer(None if is_no_answer(whole) else name, confidence, None, cost), whole


def _confidence_and_cost(name: str, reply: Answer) -> tuple[float | None, float | None]:
    confidence, cost = (_number(name, reply, value) for value in (reply.confidence, reply.cost))
    if cost is not None and not 0 <= cost < math.inf:
        raise _refusal(name, reply, "an Answer whose cost is 0 or more")
    return confidence, cost


def _number(name: str, reply: Answer, value: Any) -> float | None:
    try:
        plain = value if type(value) is float else one_value(value)
        if isinstance(plain, str):
            raise TypeError
        is_given = plain == plain if type(plain) is float else to_text(plain)
        return float(plain) if is_given else None
    except (TypeError, ValueError, OverflowError):
        raise _refusal(
            name, reply, "an Answer whose confidence, probabilities and cost are numbers"
        ) from None


def _probabilities(name: str, reply: Answer, coder: LabelCodes) -> dict[str, float] | None:
    given: Any = reply.probabilities
    if not hasattr(given, "items"):
        raise _refusal(name, reply, "an Answer whose probabilities are a mapping from labels")
    chances: dict[str, float] = {}
    for key, value in given.items():
        if (chance := _number(name, reply, value)) is not None:
            if chance < 0:
                raise _refusal(name, reply, "an Answer whose probabilities are not negative")
            label = _label(name, key, coder) or ""
            chances[label] = chances.get(label, 0) + chance
    if (total := sum(chances.values())) > 1 + sum_tolerance(len(chances)):
        raise _refusal(name, reply, f"an Answer whose probabilities sum to at most 1, not {total:.4g}")
    if chances and len(chances) == coder.known - 1:
        rest = unlisted_label(chances, coder.labels[: coder.known])
        if rest and _label(name, reply.label, coder) in (None, rest):
            return chances | {rest: max(0.0, 1 - total)}
    return chances if total else None


def _point(name: str, reply: Any) -> Point | None:
    try:
        if isinstance(reply, str | bytes | Mapping | set):
            raise TypeError
        x, y = (math.nan, math.nan) if reply is None else map(float, reply)
    except (TypeError, ValueError):
        raise _refusal(name, reply, "(x, y) or None") from None
    if math.isinf(x) or math.isinf(y) or math.isnan(x) != math.isnan(y):
        raise _refusal(name, reply, "two finite numbers, or None")
    return None if math.isnan(x) else (x, y)


def _label(name: str, reply: Any, coder: LabelCodes) -> str | None:
    try:
        code = coder[reply] if type(reply) is str else coder.of_value(one_value(reply))
    except TypeError:
        raise _refusal(name, reply, "one label, a votesack.Answer, or None") from None
    return None if code == ABSTAIN else coder.labels[code]


def replies_for(name: str, given: Any, rows: int, *, whole: bool = False) -> Sequence[Any]:
    """What `decide_many`'s callback returned, as a sequence with a reply for each row."""
    if (
        isinstance(given, str | bytes | Mapping | set)
        or not isinstance(given, Sized)
        or getattr(given, "ndim", 1) == 0
    ):
        raise _refusal(name, given, "a sequence, with an answer for each row")
    if len(given) != rows:
        raise VotesackError(f"{quoted(name)} gave {len(given)} answers for {rows} rows")
    if whole:
        return list(values_of(given))
    if hasattr(given, "dtype") and len(getattr(given, "shape", ())) == 1:
        # Through its column, so that it is read as it is in a frame.
        with suppress(TypeError):
            values, _, places = Column.of(given).factorized()
            return list(map([*values, None].__getitem__, places.tolist()))
    # Iterating over a data frame would give its columns.
    return cast(Sequence[Any], np.asarray(given) if hasattr(given, "columns") else given)


def _refusal(name: str, reply: Any, wanted: str) -> VotesackError:
    if inspect.iscoroutine(reply):
        reply.close()
        return VotesackError(f"{quoted(name)} answered with a coroutine; await it, or use `adecide`")
    return _NoAnswerError(f"{quoted(name)} answered {quoted(reply)}; it should be {wanted}")


def has_decision(values: NDArray[Any]) -> NDArray[np.bool_]:
    """By row: whether there is a label, or a point."""
    return np.asarray(~np.isnan(values[:, 0]) if values.ndim == 2 else values >= 0)


class Metered(Batch):
    """Keeps count of the questions. Subclasses say where the answers come from.

    Attributes:
        heard: Each question in turn: the member, the rows, and the values that it answered.
        failures: Likewise, the rows on which a member's call failed.
        problems: By member and row, a sentence for each reply that was out of form.
        untested: By row, whether any reply was of a kind that a promise does not cover.
        unusual: By member, how many of those replies were in form all the same.
        before_deferral: Under a promise, the rule's decisions, with those that were then deferred.
        refusals: Where they stand: by row, the code of the safety refusal that ended it, or −1.
        whole: For a rule that takes anything: the answers themselves, by member and row, where known.
    """

    def __init__(
        self,
        policy: Policy,
        screens: Mapping[str, Screen],
        examples: int,
        labels: Sequence[str] | LabelCodes | None,
        *,
        metered: bool,
        inputs: Inputs | None = None,
        whole: Mapping[str, Any] | None = None,
    ) -> None:
        """`labels` are those that have codes so far; None for points."""
        self.examples, self.metered = examples, metered
        self.inputs = inputs
        self.whole = whole
        self.spent = np.zeros(examples)
        self.heard: list[tuple[str, Ints, NDArray[Any]]] = []
        self.failures: list[tuple[str, Ints]] = []
        self.problems: dict[str, dict[int, str]] = defaultdict(dict)
        self.untested = np.zeros(examples, dtype=bool)
        self.unusual: Counter[str] = Counter()
        self.before_deferral: Ints | None = None
        self.refusals: Ints | None = None
        self.policy = policy
        self._screens = screens
        self._labels = labels

    @property
    def coder(self) -> LabelCodes:
        """Made on demand, since an open label set can be huge and most policies need only the codes."""
        if not isinstance(self._labels, LabelCodes):
            self._labels = LabelCodes(self._labels or ())
        return self._labels

    @property
    def labels(self) -> Sequence[str]:
        return self._labels.labels if isinstance(self._labels, LabelCodes) else self._labels or ()

    @abstractmethod
    def _answers(self, name: str, rows: Ints) -> Answers: ...

    def _are_refusals(self, name: str, rows: Ints, values: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray(values == self.coder.get(REFUSED, len(self.labels)))

    def let_refusals_stand(self) -> None:
        """Nobody is then asked about a row after a refusal, whatever the policy wants."""
        self.refusals = np.full(self.examples, ABSTAIN)
        self.metered = True

    def ask(self, name: str, rows: Ints) -> Answers:
        if self.refusals is None or (is_open := self.refusals[rows] < 0).all():
            return self._asked(name, rows)
        if not is_open.any():
            return Answers(np.full(len(rows), ABSTAIN))
        # The policy needs an answer for each row. For those that have ended, any will do.
        return self._asked(name, rows[is_open]).take((is_open.cumsum() - 1).clip(0))

    def _asked(self, name: str, rows: Ints) -> Answers:
        answers, usual = self._answers(name, rows), self.policy.panel.costs[name]
        if self.refusals is not None and (refused := self._are_refusals(name, rows, answers.values)).any():
            self.refusals[rows[refused]] = answers.values[refused]
            self.untested[rows[refused]] = True
            answers = replace(answers, values=np.where(refused, ABSTAIN, answers.values))
        if screen := self._screens.get(name):
            answers, flaws, problems = screen.many(answers, self.labels)
            self.untested[rows[flaws > 0]] = True
            self.unusual[name] += int(np.count_nonzero(flaws == Flaw.UNTESTED))
            for place, sentence in problems.items():
                self.problems[name][int(rows[place])] = sentence
        if self.metered:
            self.spent[rows] += usual if answers.cost is None else np.nan_to_num(answers.cost, nan=usual)
            values = (
                answers.values if self.refusals is None else np.maximum(answers.values, self.refusals[rows])
            )
            self.heard.append((name, rows, values))
        return answers

    def each(self, answers: Answers) -> list[Answer]:
        def given(values: Floats | None) -> list[float | None]:
            return (
                [None] * len(answers.values)
                if values is None
                else [None if value != value else value for value in values.tolist()]
            )

        def by_label(row: Floats) -> dict[str, float] | None:
            found: dict[str, float] = defaultdict(float)
            for code, chance in zip(answers.listed, row.tolist(), strict=True):
                if chance == chance:
                    found["" if code < 0 else self.labels[code]] += chance
            return dict(found) or None

        chances = (
            [None] * len(answers.values)
            if answers.probabilities is None
            else map(by_label, answers.probabilities)
        )
        return list(
            map(Answer, self.decoded(answers.values), given(answers.confidence), chances, given(answers.cost))
        )

    def joined(self, verdicts: Sequence[Verdict]) -> Verdicts:
        confidence = [verdict.confidence for verdict in verdicts]
        known = any(figure is not None for figure in confidence)
        return Verdicts(
            self.encoded([verdict.label for verdict in verdicts]),
            np.array(confidence, dtype=float) if known else None,
        )

    def encoded(self, labels: Sequence[Any]) -> NDArray[Any]:
        if self._labels is None:
            return np.array([point or (np.nan, np.nan) for point in labels], dtype=float).reshape(-1, 2)
        coder = self.coder
        return np.array([coder[to_text(label)] for label in labels], dtype=np.int32)

    def decoded(self, values: NDArray[Any]) -> list[Any]:
        if self._labels is None:
            return [None if math.isnan(x) else (x, y) for x, y in values.tolist()]
        labels = self.labels
        return [None if code < 0 else labels[code] for code in values.tolist()]


class Recorded(Metered):
    def __init__(
        self,
        policy: Policy,
        screens: Mapping[str, Screen],
        answers: Mapping[str, Answers],
        labels: Sequence[str] | LabelCodes | None,
        *,
        metered: bool,
        inputs: Inputs | None = None,
        whole: Mapping[str, Any] | None = None,
        refused: Mapping[str, NDArray[np.bool_]] | None = None,
    ) -> None:
        """`refused` is for answers that are served whole, whose codes do not show a refusal."""
        examples = len(next(iter(answers.values())).values)
        super().__init__(policy, screens, examples, labels, metered=metered, inputs=inputs, whole=whole)
        self._recorded = answers
        self._refused = refused

    def let_refusals_stand(self) -> None:
        """A metered run is slower, and most tables hold no refusal."""
        if self._refused or REFUSED in self.labels:
            super().let_refusals_stand()

    def _are_refusals(self, name: str, rows: Ints, values: NDArray[Any]) -> NDArray[np.bool_]:
        return self._refused[name][rows] if self._refused else super()._are_refusals(name, rows, values)

    def _answers(self, name: str, rows: Ints) -> Answers:
        return self._recorded[name] if len(rows) == self.examples else self._recorded[name].take(rows)


class Asking(Metered):
    def __init__(
        self,
        policy: Policy,
        screens: Mapping[str, Screen],
        ask: Callable[[str, Ints], Sequence[Any]],
        examples: int,
        coder: LabelCodes | None,
        *,
        forgiving: bool,
        inputs: Inputs | None,
        keeps_whole: bool,
    ) -> None:
        self._whole: dict[str, dict[int, Any]] | None = defaultdict(dict) if keeps_whole else None
        super().__init__(policy, screens, examples, coder, metered=True, inputs=inputs, whole=self._whole)
        self._ask, self._coder, self._forgiving = ask, coder, forgiving

    def _answers(self, name: str, rows: Ints) -> Answers:
        # A copy, so that a callback cannot change the rows that the policy goes on with.
        given = attempted(partial(self._ask, name, rows.copy()), forgiving=self._forgiving)
        keeps_whole = self._whole is not None
        replies = (
            [FAILED] * len(rows)
            if given is FAILED
            else replies_for(name, given, len(rows), whole=keeps_whole)
        )
        if self._whole is not None:
            pairs = [whole_answer_of(name, reply, forgiving=self._forgiving) for reply in replies]
            self._whole[name].update(zip(rows.tolist(), (whole for _, whole in pairs), strict=True))
            return self._as_arrays(name, rows, [answer for answer, _ in pairs])
        if self._coder is not None and set(map(type, replies)) <= {str}:
            return Answers(
                np.fromiter(map(self._coder.__getitem__, replies), dtype=np.int32, count=len(rows))
            )
        checked = [answer_of(name, reply, self._coder, forgiving=self._forgiving) for reply in replies]
        return self._as_arrays(name, rows, checked)

    def _are_refusals(self, name: str, rows: Ints, values: NDArray[Any]) -> NDArray[np.bool_]:
        if self._whole is None:
            return super()._are_refusals(name, rows, values)
        return np.array([is_refusal(self._whole[name][row]) for row in rows.tolist()], dtype=bool)

    def _as_arrays(self, name: str, rows: Ints, checked: list[Answer]) -> Answers:
        if failed := [answer is FAILED for answer in checked]:
            self.failures.append((name, rows[failed]))
            self.untested[rows[failed]] = True
        confidence, cost = (
            np.array([getattr(answer, part) for answer in checked], dtype=float)
            for part in ("confidence", "cost")
        )
        columns = {
            label: place
            for place, label in enumerate(
                dict.fromkeys(label for answer in checked for label in answer.probabilities or ())
            )
        }
        limits.PROBABILITY_CELLS.check(
            len(rows) * len(columns), f"the probabilities of {quoted(name)}; ask for fewer rows at once"
        )
        chances = np.full((len(rows), len(columns)), np.nan)
        for row, answer in enumerate(checked if columns else ()):
            for label, chance in (answer.probabilities or {}).items():
                chances[row, columns[label]] = chance
        listed = self.encoded(list(columns)).tolist() if columns else ()
        return Answers(
            self.encoded([answer.label for answer in checked]),
            confidence,
            chances if columns else None,
            listed,
            cost,
        )
