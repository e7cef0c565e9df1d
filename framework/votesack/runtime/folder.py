"""What a served ensemble keeps beyond one request: its account, and with `out` a folder.

    audits.jsonl              every audit, as a line of a log with the further members' answers
    members.csv, votes.csv    the latest audits, as a pool
    ensembles/VERSION.json    each policy that may have been served
    changes.jsonl             each change of policy, and its reason
    state/                    the account, the brief and the plan

The processes that serve write the brief, the learner writes the plan, and all share the account.
"""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, TypeVar, get_type_hints

from pydantic import ValidationError

from votesack.config import Record
from votesack.io.files import file_mistake, reading, refuse_newer
from votesack.io.outputs import PoolFolder, write_atomically, writing
from votesack.plugin.answer_format import MatchSpec
from votesack.policy.ensemble import CallSetup, Ensemble

if sys.platform != "win32":
    import fcntl

BETS = 13
"""How many bets the bound on the agreement is made of."""
AUDIT = "audit"
"""The key under which a line of audits.jsonl says whom it asked."""
_FORMAT = 1

_Document = TypeVar("_Document", bound=Record)


class Account(ctypes.Structure):
    """The running counts. In a file, their order is the format. `runtime/steering.py` has the formulas.

    Those from `requests` on start anew with other `terms`.
    """

    format_version: int
    reloads: int
    edition: int
    """How many plans the learner has written."""
    version: bytes
    """Of the policy that got the latest request."""
    budget: float
    balance: float
    """In budgets: one for each of the `paced` requests, less the bills."""
    paced: int
    recent_bills: float
    recent_costs: float
    """Fading sums of the real bills, and of what their policies were expected to cost."""
    terms: int
    """A digest of the reference and the promise."""
    lesson: int
    fresh_since: int
    """The lesson that the latest step back began."""
    next_lesson_at: int
    pilot_left: int

    requests: int
    spent: float
    audits: int
    audits_spent: float
    reference_spent: float
    without_reference: int
    weighted_price: float
    weight: float
    """Over the audits of those requests: the sums of the reference's bill / f, and of 1 / f."""

    counted: int
    """The requests that the agreement is about."""
    known_differences: int
    unchecked: int
    """Those of them that were decided without the reference."""
    unverified: int
    """Those that are open or unchecked, less those that an audit has shown to agree."""
    estimated_differences: float
    least_rate: float
    bound: float
    """On the differences among the unverified requests, from these sums of each bet's μ."""
    for_upper: list[float]
    for_lower: list[float]
    forfeited: float
    found: float
    predicted: float
    cusum: float
    run_audits: int
    run_differences: int
    """Since the cumulative sum was last 0."""


_IN_C: dict[Any, Any] = {
    int: ctypes.c_int64,
    float: ctypes.c_double,
    bytes: ctypes.c_char * 16,
    list[float]: ctypes.c_double * BETS,
}
Account._fields_ = [(name, _IN_C[kind]) for name, kind in get_type_hints(Account).items()]


class SharedAccount:
    """An account that `with` locks. In a file it is mapped, and so is shared at once and outlives a kill."""

    def __init__(self, path: Path | None) -> None:
        self.unlocked = Account()
        self._path = path
        # A lock on a file keeps out other processes, but not other threads, nor a fork with the same handle.
        self._in_this_process = threading.Lock()
        self._handles: dict[int, IO[bytes]] = {}
        if path is not None:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with self, path.open("r+b", buffering=0) as file:
                    if not file.read(1):
                        file.write(Account(format_version=_FORMAT))
                    self.unlocked = Account.from_buffer(
                        mmap.mmap(file.fileno(), ctypes.sizeof(account_in(path)))
                    )

    def __enter__(self) -> Account:
        if self._path and os.getpid() not in self._handles:
            self._handles[os.getpid()] = handle = self._path.open("ab")
            weakref.finalize(self, handle.close).atexit = False
        self._in_this_process.acquire()
        self._lock_the_file(is_held=True)
        return self.unlocked

    def __exit__(self, *_: object) -> None:
        self._lock_the_file(is_held=False)
        self._in_this_process.release()

    def _lock_the_file(self, *, is_held: bool) -> None:
        if self._path and sys.platform != "win32":
            fcntl.flock(self._handles[os.getpid()], fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)


def account_in(path: Path) -> Account:
    """A copy of the stored account."""
    with reading(path):
        content = path.read_bytes()
    version = int.from_bytes(content[:8], sys.byteorder)
    if len(content) == ctypes.sizeof(Account) and version == _FORMAT:
        return Account.from_buffer_copy(content)
    if version < 256:
        refuse_newer({"format_version": version}, _FORMAT, path)
    raise file_mistake(path, "it is damaged; remove it, and the counts start anew")


class Auditee(Record):
    """A member that audits ask.

    Attributes:
        key: A digest of how it is called and priced. Audits under another key are another member's.
        titles: Those of its samples.
    """

    key: str
    titles: list[str]
    setup: CallSetup


class Brief(Record):
    """What is being served, for the learner and for `status`.

    Attributes:
        terms: As in the account.
        match: How the pool's answers are compared; and `learned_match`, those of a learned ensemble.
        compares: Whether agreement means anything. It does not among answers that only a judge can score.
    """

    reference: str
    promise: float | None
    budget: float | None
    terms: int
    members: dict[str, Auditee]
    labels: list[str] | None
    match: MatchSpec
    learned_match: MatchSpec
    compares: bool

    @property
    def reference_title(self) -> str:
        return self.members[self.reference].titles[0]


class LearnerPlan(Record):
    """The learner's plan: whom to audit, and what to serve.

    Attributes:
        since: The first lesson whose audits it learns from.
        keys: Of the members to audit, by name. With only the reference, nothing cheaper works.
        newcomers: Those of them that are on trial, until the lesson's pilot is over.
        ensemble: The version of the policy that should about keep the promise, if any was learned.
        differences: By version, for all the policies: how often each should differ from the reference.
        price: The mean cost of a call to the reference.
        rows: How many audits it was made from; and `seen`, how many there had ever been.
        reason: Why the policy changed with this plan, if it did.
    """

    terms: int = 0
    lesson: int = 0
    since: int = 0
    keys: dict[str, str] = {}  # noqa: RUF012
    newcomers: list[str] | None = None
    ensemble: str | None = None
    differences: dict[str, float] = {}  # noqa: RUF012
    price: float = 0.0
    rows: int = 0
    seen: int = 0
    reason: str = ""


class Change(Record):
    """A change of policy, with its time and the number of requests before it."""

    time: str
    requests: int
    version: str
    reason: str


class ServingFolder:
    """The paths of the files above, and how the small ones are read and written."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.pool = PoolFolder(self.path)
        self.audits = self.path / "audits.jsonl"
        self.account = self.path / "state/account"
        self.learner_lock = self.path / "state/learner.lock"
        self._brief = self.path / "state/brief.json"
        self._plan = self.path / "state/plan.json"
        self._changes = self.path / "changes.jsonl"

    def ensemble(self, version: str) -> Path:
        return self.path / "ensembles" / f"{version}.json"

    def keep(self, ensemble: Ensemble) -> None:
        if not self.ensemble(ensemble.version).exists():
            ensemble.save(self.ensemble(ensemble.version))

    def brief(self) -> Brief | None:
        return _read(Brief, self._brief)

    def plan(self) -> LearnerPlan:
        return _read(LearnerPlan, self._plan) or LearnerPlan()

    def write(self, document: Brief | LearnerPlan) -> None:
        write_atomically(
            self._brief if isinstance(document, Brief) else self._plan, document.model_dump_json()
        )

    def add_change(self, account: Account, version: str, reason: str) -> None:
        """Note a change. A full disk is ignored here, since the audits' log reports it."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        change = Change(time=time, requests=account.requests, version=version, reason=reason)
        with suppress(OSError), self._changes.open("a", encoding="utf-8") as stream:
            stream.write(change.model_dump_json() + "\n")

    def changes(self) -> Iterator[Change]:
        with reading(self._changes), suppress(FileNotFoundError):
            for line in self._changes.read_bytes().splitlines():
                # A crash may have cut the line short.
                with suppress(ValidationError):
                    yield Change.model_validate_json(line)


def _read(kind: type[_Document], path: Path) -> _Document | None:
    """None if it is missing or damaged, since either is written anew."""
    with reading(path), suppress(FileNotFoundError, NotADirectoryError, ValidationError):
        return kind.model_validate_json(path.read_bytes())
    return None
