"""The interface behind the option `match`: where is the answer in a reply, and when are two the same?"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import PlainValidator

from votesack import defaults
from votesack.data.answer import REFUSED, is_no_answer, is_refusal, label_of
from votesack.data.text import is_digest, reply_text
from votesack.plugin.registry import Component

MatchSpec: TypeAlias = str | dict[str, Any] | None
"""A format as pools and ensembles keep it: its kind, or a table if it has options. None is `exact`."""


class AnswerFormat(Component):
    """Gives each reply a key. Two replies hold the same answer just when their keys are equal."""

    role: ClassVar[str] = "format"
    extracts: ClassVar[bool] = True
    """Whether the answer is only a part of the reply. A member's own reply is then served, and never a key.

    If not, a key is just another spelling of a label, and must be its own key.
    """

    strict: bool = True
    """Whether a reply that holds no such answer is no answer. If not, it is compared as text."""

    @abstractmethod
    def key(self, reply: str) -> str | None:
        """The answer in its one spelling; None if the reply holds none. It must not raise."""

    def truth_key(self, truth: str) -> str | None:
        """The same for a truth, which may be the bare answer."""
        return self.key(truth)

    def answer_in(self, reply: str) -> str | None:
        """The answer as a `check` gets it."""
        return self.key(reply)

    def recognises(self, reply: str) -> bool:
        """Whether the reply is plainly in this format. Where most are, `match` need not be given."""
        return False

    @property
    def spec(self) -> MatchSpec:
        options = self.model_dump(mode="json", exclude_defaults=True, exclude={"kind"})
        return {"kind": self.kind, **options} if options else self.kind


CheckedMatch = Annotated[
    MatchSpec,
    PlainValidator(
        lambda given: None if given is None else AnswerFormat.resolve(given).spec,
        json_schema_input_type=AnswerFormat | None,
    ),
]


class Matching:
    """A format at work on whatever a member returns. Labels that are only respelt are left to `LabelCodes`.

    Attributes:
        respelling: For `LabelCodes`: the key of a format that extracts nothing.
    """

    def __init__(self, spec: MatchSpec | AnswerFormat) -> None:
        self.format = None if spec in (None, defaults.FORMAT) else AnswerFormat.of(spec)
        self.extracts = bool(self.format and self.format.extracts)
        self.respelling: Callable[[str], str | None] | None = None
        if self.format and not self.extracts:
            self.respelling = lambda label: self.label(label) or None

    def label(self, reply: Any, *, is_truth: bool = False) -> str:
        """What the reply counts as; empty for no answer. A log's digest stands for its answer's key."""
        if is_no_answer(reply):
            return ""
        if is_refusal(reply):
            return REFUSED
        # A spreadsheet's guard against formulas is no part of the reply.
        text = reply_text(reply).removeprefix("\u200b")
        if self.format is None or is_digest(text):
            return label_of(text)
        key = self.format.truth_key(text) if is_truth else self.format.key(text)
        return label_of(key or ("" if self.format.strict else text))


def recognised(replies: Sequence[Any]) -> AnswerFormat | None:
    """The first installed format that most of these replies are plainly in."""
    texts = [reply_text(reply) for reply in replies if not is_no_answer(reply)]
    # Plain labels must not wait for every plugin to load.
    if 2 * sum(any(bracket in text for bracket in "{[<") for text in texts) <= len(texts):
        return None
    formats = AnswerFormat.without_options()
    return next((found for found in formats if 2 * sum(map(found.recognises, texts)) > len(texts)), None)
