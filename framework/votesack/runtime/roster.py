"""A config's members as they are served: bound to their callers, and held against how they were recorded."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from votesack.data.call import CallError
from votesack.data.samples import sample_in, titles_of
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.policy.ensemble import Ensemble
from votesack.runtime.caller import SERVING, Caller, SideCaller
from votesack.runtime.check import Check
from votesack.runtime.folder import Auditee
from votesack.runtime.judge import Grader
from votesack.runtime.member import Member, ModelsConfig, digest_of_document

# A member that is down, or fails now and then, must not flood the terminal.
_SECONDS_BETWEEN_REPORTS = 60
# In place of a member's name, none of which is empty.
_THE_CHECK = ""

_log = logging.getLogger("votesack")


class Roster:
    """The config's members, each bound to its caller when it is first needed.

    Attributes:
        callers: By the config's names.
    """

    def __init__(
        self, models: ModelsConfig, folder: Path, earlier: "Roster | None", *, whole: bool, quotes: bool
    ) -> None:
        """A member that is as in the `earlier` roster keeps its connections, and whether it is down."""
        self.models = models
        self.check = Check(models, folder, partial(self.report, _THE_CHECK))
        self.callers: dict[str, Caller] = {}
        self.latest_bills: dict[str, float] = earlier.latest_bills if earlier else {}
        self._folder = folder
        self._quotes = quotes
        self._whole = whole
        self._members: dict[str, Member] = {}
        self._sides: dict[str, SideCaller] = {}
        self._reported_at: dict[str, float] = {}
        self._shared = models.model_copy(update={"members": {}}), models.secrets(), self.check.digest, whole
        self._earlier = dict(earlier.callers) if earlier else {}
        self._is_alike = bool(earlier and earlier._shared == self._shared)
        self.judge: SideCaller | None = None

    def bind_the_judge(self) -> None:
        """Only audits ask it, so without them it need not load."""
        if self.models.judge and not self.judge:
            grader = Grader(self.models, self._folder, has_truth=False)
            self.judge = SideCaller(Caller(grader, SERVING, whole=True))

    def origin(self, name: str) -> Member:
        if name not in self.callers:
            caller = Caller(Member(name, self.models, self._folder), SERVING, self._whole, self.check)
            if earlier := self._earlier.pop(name, None):
                before, now = ((own.member.connector, self.auditee(own.member)) for own in (earlier, caller))
                caller = earlier if self._is_alike and before == now else caller
                if earlier.concurrency == caller.concurrency:
                    # Its calls that are under way count towards the limit.
                    caller.slots = earlier.slots
            self.callers[name] = caller
        return self.callers[name].member

    def members(self, titles: Iterable[str]) -> dict[str, Member]:
        titles = list(titles)
        new = [title for title in titles if title not in self._members]
        self._members |= members_of(new, self.models, self.origin)
        return {title: self._members[title] for title in titles}

    def side_caller(self, name: str) -> SideCaller:
        if name not in self._sides:
            self._sides[name] = SideCaller(self.callers[name])
        return self._sides[name]

    def auditee(self, member: Member) -> Auditee:
        connector, setup = member.connector, member.setup(is_timed=False, check=self.check.digest)
        by_token = connector.input_per_million and connector.token_prices(None)
        prices = (connector.cost, connector.cost_per_second, by_token)
        # A pool must not mix answers with their digests.
        is_quoted = self._quotes and not self.models.labels
        key = digest_of_document([setup.model_dump(), prices, connector.samples, is_quoted])[:8]
        return Auditee(key=key, titles=titles_of(member.name, connector.samples), setup=setup)

    def report(self, name: str, error: CallError, purpose: str = "Passing over a member") -> None:
        """Warn of a failed call. The member's own words may hold a user's, and so need `log_prompts`."""
        is_due = time.monotonic() - self._reported_at.get(name, -math.inf) > _SECONDS_BETWEEN_REPORTS
        if error.kind != "down" and is_due:
            self._reported_at[name] = time.monotonic()
            cause = error if self._quotes else printable(error.summary)
            what = f"a call to {quoted(name)}" if name else "the check"
            _log.warning("%s, since %s failed: %s", purpose, what, cause)


def members_of(
    titles: Iterable[str], models: ModelsConfig, origin: Callable[[str], Member]
) -> dict[str, Member]:
    """The members by an ensemble's titles. Those, and not the config, say how many samples are asked."""
    named = {title: (title, 0) if title in models.members else sample_in(title) for title in titles}
    if absent := [title for title, (name, _) in named.items() if name not in models.members]:
        raise VotesackError(
            f"the config lacks the ensemble's {listed(absent)}; it has {listed(models.members)}"
        )
    origins = {name: origin(name) for name in dict(named.values())}
    return {
        title: origins[name].at_sample(title, max(number - 1, 0)) for title, (name, number) in named.items()
    }


def changes_in(members: Iterable[Member], ensemble: Ensemble, check: Check) -> Iterator[str]:
    """A sentence for each way in which a member is not called as it was recorded. Raises under a promise."""
    for member in members:
        if member.sample or (recorded := (ensemble.recorded_with or {}).get(member.name)) is None:
            continue
        if differences := differences_in(member, ensemble, check):
            change = f"{member.title} is not called as it was recorded: {'; '.join(differences)}."
            if ensemble.promise is not None:
                raise VotesackError(
                    f"{change} The promise was not tested so; undo that, or record and select again"
                )
            yield f"{change} The ensemble's figures may not hold, so record and select again."
        if recorded.is_timed and member.has_price:
            yield f"{member.title} has a price, which is not used, since the ensemble's costs are seconds."
        if not recorded.is_timed and member.connector.chats and not member.has_price:
            yield f"{member.title} has no price now, so each of its calls counts at its recorded mean cost."


def differences_in(member: Member, ensemble: Ensemble, check: Check) -> list[str]:
    if (recorded := (ensemble.recorded_with or {}).get(member.name)) is None:
        return []
    return member.setup(is_timed=recorded.is_timed, check=check.digest).differences_from(recorded)
