"""What a recording has spent, and its cap.

Before a row starts, the most that its calls can cost is set aside, so that a row that is begun can be
completed. Before each attempt, the cap is checked again, since retries and a judge's long input add to that.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable

from votesack._calling.member import Cost, Member
from votesack._interfaces.connector import CallError, Reply, Request
from votesack._plugin.errors import VotesackError

# A call without a bound is taken to cost at most this many times its member's dearest so far.
_MARGIN = 2
# Ten calls at 0.01 fit a cap of 0.1, although their floats add up to a little more.
_ROUNDING = 1 + 1e-9


class OverCapError(Exception):
    """The attempt was not made."""


class Purse:
    """
    Attributes:
        in_money: Whether anybody has a price. The measured time then counts for nothing here.
        doubtful: What calls may have cost whose cost is unknown, such as those that timed out.
        unbounded: The members for whose calls the cap rests on a guess.
    """

    def __init__(self, cap: float | None, members: Iterable[Member]) -> None:
        self.cap = cap
        self.in_money = any(member.has_price for member in members)
        self.doubtful = 0.0
        self.unbounded: set[Member] = set()
        self._money = 0.0
        self._seconds = 0.0
        self._set_aside = 0.0
        self._in_flight = 0.0
        self._dearest: dict[Member, float] = defaultdict(float)

    @property
    def spent(self) -> float:
        return self._money if self.in_money else self._seconds

    def most(self, member: Member, request: Request) -> float:
        bound, is_whole = member.cost_bound(request)
        if not is_whole and (member.has_price or self._dearest[member]):
            self.unbounded.add(member)
        return max(bound, self._dearest[member] * (1 if is_whole else _MARGIN))

    def can_set_aside(self, amount: float) -> bool:
        return self._fits(self._set_aside + amount)

    def set_aside(self, amount: float) -> None:
        """A negative amount gives it back."""
        self._set_aside += amount

    def learn(self, member: Member, cost: Cost) -> None:
        """From any reply, fresh or cached."""
        self.in_money |= not cost.is_time
        if cost.amount is not None and cost.is_time != self.in_money:
            self._dearest[member] = max(self._dearest[member], cost.amount)

    async def paying(
        self, member: Member, request: Request, attempt: Callable[[], Awaitable[Reply]]
    ) -> Reply:
        most = self.most(member, request)
        if not self._fits(self._in_flight + most):
            raise OverCapError
        self._in_flight += most
        try:
            reply = await attempt()
        except CallError as error:
            self.doubtful += most * error.maybe_billed
            raise
        finally:
            self._in_flight -= most
        self._charge(member, member.cost(reply), most)
        return reply

    def _charge(self, member: Member, cost: Cost, most: float) -> None:
        self.learn(member, cost)
        if cost.amount is None:
            self.doubtful += most
            if self.cap is not None and member in self.unbounded and not self._dearest[member]:
                raise VotesackError(
                    "its reply counts no tokens, so `max_spend` cannot be kept; give it a `cost` for each "
                    "call, or limit its reply's tokens"
                )
        elif cost.is_time:
            self._seconds += cost.amount
        else:
            self._money += cost.amount

    def _fits(self, amount: float) -> bool:
        return self.cap is None or (
            self.cap > 0 and self.spent + self.doubtful + amount <= self.cap * _ROUNDING
        )
