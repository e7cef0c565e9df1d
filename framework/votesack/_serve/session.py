"""One decision in progress. It does no I/O, so any driver can do the asking."""

from typing import Any

from votesack._data.answer import Answer, Point
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._interfaces.rule import Policy, Verdict, checked_step
from votesack._plugin.errors import VotesackError, listed, quoted
from votesack._serve.replies import code_of, point_of


class Session:
    """Says whom to ask, and takes their answers. Get one from `Ensemble.session`.

    Attributes:
        wanted: The members to ask now, in any order or all at once. It is empty once there is a decision.
    """

    def __init__(self, policy: Policy, *, points: bool) -> None:
        self._policy, self._points = policy, points
        self._coder = LabelCodes(policy.labels, serving=True)
        self._answers: dict[str, Answer] = {}
        self._verdict: Verdict | None = None
        self.wanted: tuple[str, ...] = ()
        self._advance()

    def tell(self, name: str, answer: Any) -> None:
        """Take a wanted member's answer: a label, a point, an `Answer`, or None to abstain."""
        if name not in self.wanted:
            raise VotesackError(f"{quoted(name)} is not wanted now; these are: {listed(self.wanted)}")
        self._answers[name] = Answer(point_of(name, answer) if self._points else self._label(name, answer))
        self.wanted = tuple(other for other in self.wanted if other != name)
        if not self.wanted:
            self._advance()

    @property
    def label(self) -> str | Point | None:
        """The decision; None if the rule gave none."""
        if self._verdict is None:
            raise VotesackError(f"there is no decision yet; ask {listed(self.wanted)}")
        return self._verdict.label

    def _label(self, name: str, answer: Any) -> str | None:
        code = code_of(name, answer, self._coder)
        return None if code == ABSTAIN else self._coder.labels[code]

    def _advance(self) -> None:
        step = checked_step(self._policy, self._answers)
        if isinstance(step, Verdict):
            self._verdict = step
        else:
            self.wanted = tuple(step.names)
