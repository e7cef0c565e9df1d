"""A call: one member's reply to one request. Recordings, decision logs and metrics are all made of these."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from votesack.data.answer import Answer, is_refusal
from votesack.data.types import Floats
from votesack.errors import VotesackError

Outcome: TypeAlias = Literal["answered", "refused", "rejected", "failed", "cancelled"]
Failure: TypeAlias = Literal[
    "unavailable",
    "unreachable",
    "timeout",
    "rate limit",
    "rejected",
    "misconfigured",
    "error",
    "down",
    "cancelled",
]

_Count = TypeVar("_Count", float, Floats)


class Tokens(NamedTuple):
    """What one call read and wrote."""

    read: float
    """With the cached ones."""
    written: float
    """With those of thinking."""
    cached: float = 0


# Not frozen, and nor is a reply, since that would add a tenth to the time of a quick member's call.
@dataclass(slots=True)
class Request:
    """What one member is asked about one example.

    Attributes:
        row: The example's columns. Only a judge's row has the truth.
        messages: The system message, any history of a conversation, and the filled template.
        labels: The valid answers, if they were declared.
        judged: For a judge: the answer to score.
        options: The other fields of the application's request or of a conversation, such as `tools`.
        sample: Which of the member's samples it is for, from 0. Only a fixed seed should depend on that.
        samples: How many are wanted now. A client may give just one, and is then asked for the others apart.
    """

    row: Mapping[str, Any]
    messages: Sequence[Mapping[str, Any]] = ()
    labels: Sequence[str] | None = None
    judged: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)
    sample: int = 0
    samples: int = 1


@dataclass(slots=True)
class Reply:
    """What a call gave. It is cached as it is, so that reading or pricing it anew pays for nothing.

    Attributes:
        content: Whatever `Client.answer` needs, as data that JSON can hold.
        tokens: None if they are not known.
        cost: What the call cost, if the member itself says so.
        seconds: The call's time. By default, it is measured around `Client.call`.
        problem: Why it may hold no whole answer, in a word or two, such as "cut off". With "refused", it
            is a safety refusal.
        completion: The whole reply as an OpenAI chat completion, for `serve` to hand on. It is not cached.
        billing: Whatever else `Connector.token_prices` needs, as data that JSON can hold.
        samples: If it holds several: each as if it had been asked for alone. The rest is of the whole call.
    """

    content: Any
    tokens: Tokens | None = None
    cost: float | None = None
    seconds: float | None = None
    problem: str | None = None
    completion: Mapping[str, Any] | None = None
    billing: Mapping[str, Any] | None = None
    samples: Sequence["Reply"] = ()


class CallError(VotesackError):
    """One call failed. Its message may quote a server or a prompt, so it never reaches a client.

    Attributes:
        transient: Whether another attempt may succeed.
        retry_after: The seconds for which the member asks to be left alone.
        maybe_billed: Whether the attempt may be charged for all the same.
        maybe_fatal: Whether every call may fail so. If the member has never answered, a recording stops.
        fatal: Whether every call will, as for a wrong key. Any other `VotesackError` counts as fatal.
        rejected: Whether the member found fault with this very request, such as one that is too long.
        kind: What a client is told. By default it is "rejected", "unavailable" if transient, or "error".
        summary: The cause in words that quote nobody, for a gateway's terminal. By default, its kind.
        code, param: Of a rejection, as in OpenAI's errors. A client gets only those known to be safe.
    """

    def __init__(
        self,
        message: str,
        *,
        transient: bool = True,
        retry_after: float | None = None,
        maybe_billed: bool = False,
        maybe_fatal: bool = False,
        fatal: bool = False,
        rejected: bool = False,
        kind: Failure | None = None,
        summary: str | None = None,
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.transient = transient
        self.retry_after = retry_after
        self.maybe_billed = maybe_billed
        self.maybe_fatal = maybe_fatal
        self.fatal = fatal
        self.rejected = rejected
        self.kind: Failure = kind or ("rejected" if rejected else "unavailable" if transient else "error")
        self.summary = summary or self.kind
        self.code = code
        self.param = param


@dataclass(slots=True, eq=False)
class Call:
    """One member's reply to one request. It starts as the request alone, and is filled in as it is made.

    Attributes:
        request: Empty for a call that is known only from a log.
        answer: What was read from the reply. Without one, the member abstains.
        error: Why it failed. It has a reply too, if that could not be read.
        bill: What it cost. None if the member has no price, or the reply counts no tokens.
        seconds: The time that `timeout` limits: in serving, of all attempts and the pauses between them;
            in recording, of the attempt that replied. A wait in our own queue does not count.
        keys: Where a cache may hold its reply. A new one goes under the first.
        began: When it left the queue, by `time.perf_counter`.
        attempts: Those that went out.
        lost_attempts: Those that brought no reply, but may be billed.
        has_streamed: Whether a chunk of its reply has been passed on, so that nobody can take over.
        objection: Why its answer does not count, such as a failed check. It quotes nobody.
        companions: The calls for the member's next samples, which its reply may answer too.
        is_shared: In serving: whether it came with another call, which has the tokens and the bill of both.
    """

    member: str
    request: Request = field(default_factory=lambda: Request({}))
    reply: Reply | None = None
    answer: Answer = field(default=Answer())
    error: CallError | None = None
    bill: float | None = None
    seconds: float | None = None
    keys: Sequence[str] = ()
    began: float | None = None
    attempts: int = 0
    lost_attempts: int = 0
    has_streamed: bool = False
    objection: str | None = None
    companions: Sequence["Call"] = ()
    is_shared: bool = False

    @property
    def tokens(self) -> Tokens | None:
        return self.reply.tokens if self.reply else None

    @property
    def outcome(self) -> Outcome:
        """How it ended. "refused" is a safety refusal, and a call that was never made is "cancelled"."""
        if self.error and self.error.kind != "cancelled":
            return "rejected" if self.error.rejected else "failed"
        if self.reply is None:
            return "cancelled"
        return "refused" if self.reply.problem == "refused" else "answered"


class Calls(dict[str, Call]):
    """One decision's calls, by member."""

    @property
    def spent(self) -> float:
        return sum([call.bill or 0 for call in self.values()], 0.0)

    @property
    def errors(self) -> dict[str, CallError]:
        return {name: call.error for name, call in self.items() if call.error}

    @property
    def refusers(self) -> list[str]:
        """The members that gave a safety refusal."""
        calls = self.values()
        return [call.member for call in calls if call.outcome == "refused" or is_refusal(call.answer.label)]

    @property
    def streamer(self) -> Call | None:
        """The call whose reply has begun to go out, if any."""
        for call in self.values():
            if call.has_streamed:
                return call
        return None


def bill(read: _Count, written: _Count, cached: _Count, prices: Tokens) -> _Count:
    """The price of one call's tokens, or of many calls'. `cached` is part of `read`."""
    return (read - cached) * prices.read + cached * prices.cached + written * prices.written
