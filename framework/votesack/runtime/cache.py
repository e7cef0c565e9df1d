"""What keeps a recording's bill down: the cache of every reply that was paid for, and the cap on spending."""

import asyncio
import json
import logging
import math
import random
import sqlite3
import stat
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

from pydantic_core import to_json

from votesack.data.call import Call, CallError, Reply, Request, Tokens
from votesack.errors import VotesackError, printable
from votesack.io.files import refuse_newer
from votesack.io.outputs import CACHE, make_private, writing
from votesack.runtime.member import Member

ROUNDING = 1 + 1e-9
"""Ten calls at 0.01 fit a limit of 0.1, although their floats add up to a little more."""

_FORMAT = 1
_JOURNAL = "calls.journal"
_LONGEST_JOURNAL, _FILTER_BYTES, _SHORTEST_PACKED = 2**21, 2**24, 200
_FAILED, _FAILED_ONCE = "failed", "failed once"
# If so many replies count no tokens before any does, the server never will.
_MOST_UNCOUNTED = 5

_log = logging.getLogger("votesack")


class Cache:
    """Replies and failures, by a digest of all that shaped their calls. Get one from `open_cache`.

    A new reply is appended to a journal, which takes a tenth of a transaction's time. The journal moves into
    the database when it is long, when the run ends, and when the next run finds it after a kill.
    """

    def __init__(self, database: sqlite3.Connection, path: Path, journal: IO[bytes]) -> None:
        self._database = database
        self._path = path
        self._journal = journal
        journal.seek(0)
        # A kill may have cut the last line short.
        lines = (line.partition(b"\t") for line in journal.read().split(b"\n")[:-1])
        self._newest = {key.decode(errors="replace"): text for key, _, text in lines}
        self._journal_bytes = 0
        # A Bloom filter with one hash. Most calls are new, and this tells so without a query.
        self._may_hold = bytearray(_FILTER_BYTES)
        for (key,) in chain(database.execute("SELECT key FROM replies"), zip(self._newest)):
            self._may_hold[hash(key) % _FILTER_BYTES] = True
        # The calls that are being made, each with an event once another row waits for it.
        self._claims: dict[str, asyncio.Event | None] = {}

    def claim(self, call: Call) -> bool:
        """Take the right to make this call, unless another row has it, and will share the reply."""
        if is_free := call.keys[0] not in self._claims:
            self._claims[call.keys[0]] = None
        return is_free

    async def wait_to_claim(self, call: Call) -> None:
        while not self.claim(call):
            self._claims[call.keys[0]] = released = self._claims[call.keys[0]] or asyncio.Event()
            await released.wait()

    def release(self, call: Call) -> None:
        if released := self._claims.pop(call.keys[0]):
            released.set()

    def reply_to(self, call: Call) -> Reply | None:
        for key in call.keys:
            if reply := self.get(key):
                return reply
        return None

    def put(self, key: str, reply: Reply) -> None:
        """Store a reply. When this returns, it outlives the process."""
        billing = [reply.billing] if reply.billing else []
        fields = [reply.content, reply.tokens, reply.cost, reply.seconds, reply.problem, *billing]
        try:
            text = to_json(fields)
        except ValueError:
            # Half a surrogate pair, as in a reply that was cut off, takes the slower encoder.
            text = json.dumps(fields).encode()
        self._newest[key] = text
        self._may_hold[hash(key) % _FILTER_BYTES] = True
        try:
            self._journal_bytes += self._journal.write(b"%b\t%b\n" % (key.encode(), text))
        except OSError as error:
            raise _unusable(self._path, error) from None
        if self._journal_bytes > _LONGEST_JOURNAL:
            self.empty_the_journal()

    def empty_the_journal(self) -> None:
        entries = ((key, _packed(text)) for key, text in sorted(self._newest.items()))
        with _as_user_error(self._path):
            with self._database:
                self._database.execute("BEGIN")
                self._database.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", entries)
            self._journal.truncate(0)
        self._journal_bytes = 0
        self._newest.clear()

    def put_share(self, call: Call, bill: float | None, samples: int) -> None:
        """Store a sample's share of the call that brought it. Its reply is priced as if it had come alone."""
        self.put(f"{call.keys[0]}-share", Reply(None, cost=bill and bill / samples))

    def paid_for(self, call: Call) -> float | None:
        share = self.get(f"{call.keys[0]}-share")
        return share.cost if share else call.bill

    def put_failure(self, call: Call, *, is_lasting: bool) -> None:
        problem = _FAILED if is_lasting else _FAILED_ONCE
        self.put(f"{call.keys[0]}-failed", Reply(str(call.error), seconds=call.seconds, problem=problem))

    def has_failed(self, call: Call) -> bool:
        return self.get(f"{call.keys[0]}-failed") is not None

    def recall_failure(self, call: Call) -> bool:
        """Fill in the call's error, if that is known to last."""
        failure = self.get(f"{call.keys[0]}-failed")
        if failure and failure.problem == _FAILED:
            call.error = CallError(failure.content, transient=False)
            call.seconds = failure.seconds
        return call.error is not None

    def get(self, key: str) -> Reply | None:
        """The reply under this key. A damaged entry counts as none."""
        if not self._may_hold[hash(key) % _FILTER_BYTES]:
            return None
        try:
            if (text := self._newest.get(key) or self._stored(key)) is None:
                return None
            content, tokens, cost, seconds, problem, *billing = json.loads(text)
            return Reply(content, tokens and Tokens(*tokens), cost, seconds, problem, None, *billing)
        except (zlib.error, ValueError, TypeError):
            return None
        except sqlite3.Error as error:
            raise _unusable(self._path, error) from None

    def _stored(self, key: str) -> bytes | None:
        found = self._database.execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone()
        return zlib.decompress(found[0]) if found else None


def _packed(text: bytes) -> bytes:
    """Compress a long reply, as with log probabilities. Small buffers are far quicker to set up."""
    packer = zlib.compressobj(level=int(len(text) > _SHORTEST_PACKED), wbits=11, memLevel=3)
    return packer.compress(text) + packer.flush()


@contextmanager
def open_cache(folder: Path) -> Iterator[Cache]:
    """Open the cache, which also locks the folder. It waits for any other run, so nothing is paid twice."""
    path = folder / CACHE
    with writing(path):
        # SQLite gives its write-ahead log the same mode.
        make_private(path)
    with _as_user_error(path):
        if (database := _locked(path)) is None:
            _log.info("Another run is recording into %s; waiting for it to end.", folder)
        while database is None:
            # Two runs that start together may block each other, until one is quicker.
            time.sleep(random.Random().uniform(0.05, 0.25))
            database = _locked(path)
    with closing(database):
        with _as_user_error(path):
            (version,) = database.execute("PRAGMA user_version").fetchone()
            refuse_newer({"format_version": version}, _FORMAT, path)
            database.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply BLOB NOT NULL)")
            database.execute(f"PRAGMA user_version = {_FORMAT}")
            # In kilobytes: room for the keys of a million calls.
            database.execute("PRAGMA cache_size = -48000")
            (journal_path := folder / _JOURNAL).touch(stat.S_IMODE(path.stat().st_mode))
            journal = journal_path.open("a+b", buffering=0)
        with journal:
            with _as_user_error(path):
                cache = Cache(database, path, journal)
            cache.empty_the_journal()
            try:
                yield cache
            finally:
                cache.empty_the_journal()
                journal.close()
                journal_path.unlink(missing_ok=True)


def _locked(path: Path) -> sqlite3.Connection | None:
    """The database, locked; or None if another run has it.

    The lock ends with the process, however that ends. Under it, the write-ahead log works on any disk.
    """
    database = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "BEGIN EXCLUSIVE; COMMIT;"
        )
    except sqlite3.Error as error:
        database.close()
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            return None
        raise
    return database


@contextmanager
def _as_user_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise _unusable(path, error) from None


def _unusable(path: Path, error: Exception) -> VotesackError:
    return VotesackError(f"{printable(str(path))}: cannot use the cache of calls: {error}")


class NotAllowedError(Exception):
    """The attempt was not made, since it does not fit under the cap, or the run has stopped."""


class Spending:
    """What a run has spent, and its cap.

    Before a row starts, the most that its calls can cost is reserved, so that it can be completed. Before
    each attempt, the cap is checked again, since retries and a judge's long input add to that.

    Attributes:
        replies: How many it has paid for.
        in_money: Whether anybody has a price. The measured time then counts for nothing here.
        maybe_spent: The most that calls of unknown cost may have cost, such as those that timed out.
        unbounded: The members with a call that no cap has room for, since it could cost any amount.
        met_cap: Whether a call was left out to keep the cap.
        stopped: Set it to a sentence that says why, and no further attempt is made.
    """

    def __init__(self, cap: float | None, members: Iterable[Member]) -> None:
        self.cap = cap
        self.replies = 0
        self.in_money = any(member.has_price for member in members)
        self.maybe_spent = 0.0
        self.unbounded: set[Member] = set()
        self.met_cap = False
        self.stopped = ""
        self._money = 0.0
        self._seconds = 0.0
        self._reserved = 0.0
        self._in_flight = 0.0
        self._highest_cost: dict[Member, float] = defaultdict(float)
        self._uncounted: Counter[Member] = Counter()

    @property
    def spent(self) -> float:
        return self._money if self.in_money else self._seconds

    def max_cost(self, member: Member, request: Request) -> float:
        """The most that a call can cost. Without a cap or a bound, it is the member's highest so far."""
        if math.isinf(bound := member.cost_bound(request)):
            if not self.cap:
                return self._highest_cost[member]
            self.unbounded.add(member)
        return max(bound, self._highest_cost[member])

    def reserve(self, amount: float) -> bool:
        """Set the amount aside, and say whether it fits under the cap."""
        if fits := self._fits(self._reserved + amount):
            self._reserved += amount
        return fits

    def release(self, amount: float) -> None:
        self._reserved -= amount

    def learn(self, member: Member, reply: Reply, bill: float | None) -> None:
        """Note what the member's calls may cost, from any reply, fresh or cached."""
        self.in_money = self.in_money or not member.is_timed(reply)
        if (cost := bill if self.in_money else reply.seconds) and cost > self._highest_cost[member]:
            self._highest_cost[member] = cost

    def admit(self, member: Member, request: Request) -> float:
        """Allow an attempt, or raise. Returns what is held for it until `settle`."""
        if self.stopped:
            raise NotAllowedError
        if self.cap is None:
            return 0.0
        if not self._fits(self._in_flight + (max_cost := self.max_cost(member, request))):
            self.met_cap = True
            raise NotAllowedError
        self._in_flight += max_cost
        return max_cost

    def settle(
        self, member: Member, request: Request, max_cost: float, outcome: Reply | BaseException
    ) -> None:
        """Charge for an attempt that has ended."""
        self._in_flight -= max_cost
        if isinstance(outcome, Reply):
            self._charge(member, request, outcome, max_cost)
        elif isinstance(outcome, CallError) and outcome.maybe_billed:
            self.maybe_spent += self.max_cost(member, request)

    def _charge(self, member: Member, request: Request, reply: Reply, max_cost: float) -> None:
        self.replies += 1
        if member.is_timed(reply):
            self._seconds += reply.seconds or 0
        elif (bill := member.bill(reply)) is None:
            self.maybe_spent += self.max_cost(member, request)
            self._uncounted[member] += 1
            if self._uncounted[member] >= _MOST_UNCOUNTED and not self._highest_cost[member]:
                raise VotesackError("it is priced by the token, but its replies count none; give it a `cost`")
        else:
            self._money += bill
            if self.cap is not None and bill > max_cost * ROUNDING:
                raise VotesackError(
                    f"it cost {bill:.4g}, where its price allows for {max_cost:.4g} at most, so "
                    "`max_spend` cannot be kept; give it a `cost` that none of its calls passes"
                )

    def _fits(self, amount: float) -> bool:
        if self.cap is None:
            return True
        return self.cap > 0 and self.spent + self.maybe_spent + amount <= self.cap * ROUNDING
