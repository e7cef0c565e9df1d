"""Which policy gets the next request, and whether that is audited. Nothing here makes a call.

The policies stand on a *ladder*, by rising cost. The budget picks one, the promise picks one, and the more
expensive of the two is served.

**The budget.** The balance gains one budget for each request, and loses each bill. In the middle of its range
the ensemble itself is served, and towards either end ever further neighbours. So no price needs a forecast.

**The promise.** As in `label`, a coin with the chance f decides whether the reference is asked, and so
catches each difference with that chance. For a bet λ, let μ = −ln(1 − (1 − e^−λ) / f). With D differences,

    exp(λ·D − Σ μ over the catches)

is a martingale, whatever the members and the learner do, and so is a mix of bets. By Ville's inequality, it
ever passes 1/δ with a chance of at most δ. That bounds D at all times at once; and with λ < 0, from below.

The *slack* is what the promise allows beyond the upper bound. Without slack only the reference is served, and
the more there is, the bolder the policy. An audit counts as a catch until it has shown otherwise, so one that
is late or lost breaks nothing.

**Stepping back.** Page's cumulative sum tests whether the audits differ far more often than was predicted.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from votesack.runtime.folder import BETS, Account, SharedAccount
from votesack.selection.imitation import OPTIMISM, PRIOR_CATCHES

RISK = 0.1
"""That the bound on the differences ever fails."""

# In budgets: the balances for the cheapest policy, for the ensemble itself, and for the most expensive. More
# credit is forfeited, so that a quiet week does not pay for a binge.
_EMPTY, _LOW, _HIGH, _FULL = 25, 110, 190, 260
# Further debt is written off, so that one bad week does not cost months of the cheapest policy.
_MOST_DEBT = 5000
# The balance opens with an advance that puts it in the middle, and repays that over so many requests.
_ADVANCE, _REQUESTS_TO_REPAY = 150, 3000
_PRICE_MEMORY = 0.99

# Each bet is the best one for some length of stream. Long streams can afford the smaller stakes.
_LAMBDAS = [0.08 / 1.6**place for place in range(BETS)]
_STAKES = [min(0.4 + 0.3 * place, 0.6 ** (place - 4), 1) for place in range(BETS)]
_NEWTON_STEPS = 3
# f = this / (the differences allowed so far)^(1/3), which weighs the audits' cost against the bound's width.
_AUDIT_SCALE, _LOWEST_RATE, _HIGHEST_RATE = 0.65, 0.01, 0.12
# The share of the allowed differences to aim at: without slack, and with the most that is kept, in catches.
_LEAST_AIM, _MOST_AIM, _MOST_SLACK = 0.25, 1.6, 9
# A pilot should see so many differences, at the promised rate.
_DIFFERENCES_IN_A_PILOT, _SHORTEST_PILOT, _LONGEST_PILOT = 20, 200, 1000
_SOONEST_LESSON, _RAREST_LESSON = 20_000, 200_000
# The cumulative sum takes this multiple of the predicted rate for normal, and three times that for a change.
_NORMAL, _ALARM = 1.8, 6
# Of the catches that correct the predictions: what is left of each after the next audit.
_MEMORY = 0.999

# The system's, which no seed in the program and no fork can make predictable.
_COINS = random.SystemRandom()


@dataclass(frozen=True)
class Ladder:
    """All that steering knows of the policies.

    Attributes:
        costs, differences, versions: By place. Under a promise, the last is the reference alone.
        home: The place of the ensemble itself, or of the reference.
        audit: The least share of the requests to audit.
        surveyed: The share of the audits that ask more than the reference, outside a pilot.
        terms: What the account must have for these requests to count.
        since: The first lesson that the policies were learned from.
        idle_lesson: The one that found that nothing cheaper works, if the latest did.
    """

    costs: Sequence[float]
    differences: Sequence[float]
    versions: Sequence[bytes]
    home: int
    budget: float | None
    promise: float | None
    audit: float
    surveyed: float
    terms: int
    since: int = 0
    idle_lesson: int | None = None


class Assignment(NamedTuple):
    """A request's policy and coin.

    Attributes:
        rate: f. With 0, only a call to the reference tells whether it agrees.
        is_surveyed: Whether its audit asks the cheaper members too, and so adds a row to the pool.
        is_open: Whether it counts as unverified for now.
        is_lowest: Whether the budget asked for the cheapest policy.
        deposit: What the balance was charged in advance, beyond the request's own budget.
    """

    ladder: Ladder
    place: int
    rate: float = 0.0
    is_audited: bool = False
    is_surveyed: bool = False
    is_open: bool = False
    is_lowest: bool = False
    lesson: int = 0
    deposit: float = 0.0


class Agreement(NamedTuple):
    """The share of the requests so far that got the reference's answer. Each bound has the risk `RISK`."""

    estimate: float | None
    """None until the reference has answered an audit."""
    low: float
    high: float


class Consulted(NamedTuple):
    """What the reference's reply to a request showed."""

    differs: bool
    bill: float


class Steering:
    """Keeps the account. Each request is `assigned`, then `settled`, and then perhaps `audited`."""

    def __init__(self, shared: SharedAccount) -> None:
        self.shared = shared

    def assigned(self, ladder: Ladder, pinned: int | None, *, may_audit: bool) -> Assignment:
        """`pinned` is the place for a request that not every policy can take."""
        with self.shared as account:
            if ladder.promise and account.requests >= account.next_lesson_at:
                begin_lesson(account, ladder.promise)
            rate = _audit_rate(account, ladder) if may_audit and account.terms == ladder.terms else 0.0
            paced = _paced(account, ladder)
            place = max(paced, _promised(account, ladder, rate)) if pinned is None else pinned
            is_audited = rate > 0 and _COINS.random() < rate
            is_surveyed = is_audited and (account.pilot_left > 0 or _COINS.random() < ladder.surveyed)
            account.pilot_left -= is_audited and account.pilot_left > 0
            if is_open := rate > 0 and not (ladder.promise and place == ladder.home):
                account.unverified += 1
                _count_catches(account, rate, is_audited)
            # Until its bill is known, so that many open requests do not all spend the same credit.
            level = account.recent_bills / account.recent_costs if account.recent_costs else 1
            _charge(account, ladder, deposit := ladder.costs[place] * level - (ladder.budget or 0))
            account.version = ladder.versions[place]
            return Assignment(
                ladder, place, rate, is_audited, is_surveyed, is_open, paced == 0, account.lesson, deposit
            )

    @property
    def is_in_debt(self) -> bool:
        return _balance(self.shared.unlocked) <= _EMPTY

    def foreseen(self, ladder: Ladder) -> int:
        """The place that a request would get now."""
        with self.shared as account:
            return max(_paced(account, ladder), _promised(account, ladder, _audit_rate(account, ladder)))

    def settled(
        self,
        given: Assignment,
        cost: float,
        consulted: Consulted | None,
        *,
        is_answered: bool,
        is_deferred: bool = False,
    ) -> None:
        """Count a request that has ended. `consulted` is there if its decision asked the reference."""
        ladder = given.ladder
        with self.shared as account:
            # An outage that is free must earn no credit.
            is_paced = bool(ladder.budget and (is_answered or cost))
            account.paced += is_paced
            account.balance += is_paced
            _charge(account, ladder, cost - given.deposit)
            account.recent_bills = account.recent_bills * _PRICE_MEMORY + cost
            account.recent_costs = account.recent_costs * _PRICE_MEMORY + ladder.costs[given.place] * is_paced
            account.balance = max(account.balance - max(0, _balance(account) - _FULL), -_MOST_DEBT)
            if account.terms != ladder.terms:
                return
            account.spent += cost
            if given.is_open and (consulted or is_deferred or not is_answered):
                account.unverified -= 1
                _count_catches(account, given.rate, -given.is_audited)
            if not is_answered:
                # The reference alone would have lost such requests too, so they are neither saving nor loss.
                account.reference_spent += cost
                return
            account.requests += 1
            if not is_deferred and (given.is_open or (consulted and ladder.promise)):
                account.counted += 1
                account.unchecked += consulted is None
                account.known_differences += bool(consulted and consulted.differs)
            if consulted:
                account.reference_spent += consulted.bill
            else:
                account.without_reference += 1

    def audited(
        self, given: Assignment, cost: float, consulted: Consulted | None, *, was_open: bool
    ) -> str | None:
        """Count an audit. Returns the reason if it makes the gateway step back."""
        ladder = given.ladder
        with self.shared as account:
            _charge(account, ladder, cost)
            if account.terms != ladder.terms:
                return None
            account.audits += was_open or given.is_surveyed
            account.audits_spent += cost
            account.spent += cost
            if consulted is None:
                return None
            if was_open:
                account.weighted_price += consulted.bill / given.rate
                account.weight += 1 / given.rate
                account.estimated_differences += consulted.differs / given.rate
                account.unverified -= not consulted.differs
                _count_catches(account, given.rate, consulted.differs - 1)
                _add(account.for_lower, given.rate, consulted.differs, sign=-1)
            if ladder.promise and given.is_open and ladder.since >= account.fresh_since:
                return _watched(account, ladder.promise, ladder.differences[given.place], consulted.differs)
            return None


def start_anew(account: Account, terms: int) -> None:
    """For another reference or promise: forget all that was counted, and all that was learned."""
    names, blank = list(Account.__annotations__), Account()
    for name in names[names.index("requests") :]:
        setattr(account, name, getattr(blank, name))
    account.terms = terms
    account.fresh_since = account.lesson + 1


def set_budget(account: Account, budget: float | None) -> None:
    """Another budget begins with a new balance, or it would have to pay the debts of the old one."""
    if account.budget != (budget or 0):
        account.budget = budget or 0
        account.balance = account.paced = 0


def begin_lesson(account: Account, promise: float | None) -> None:
    """Have the next requests put to all the members, for the learner to look at them afresh."""
    account.lesson += 1
    account.pilot_left = pilot_rows(promise) if promise else 0
    account.next_lesson_at = account.requests + min(max(_SOONEST_LESSON, account.requests), _RAREST_LESSON)


def pilot_rows(promise: float) -> int:
    wanted = _DIFFERENCES_IN_A_PILOT / max(1 - promise, 1e-9)
    return round(min(max(wanted, _SHORTEST_PILOT), _LONGEST_PILOT))


def agreement(account: Account) -> Agreement | None:
    """None before the first request."""
    if not (count := account.counted):
        return None
    least = _bound(account.for_lower, sign=-1)
    low = max(0, 1 - _most_differences(account) / count)
    high = max(low, 1 - (account.known_differences + max(0, least)) / count)
    if account.unchecked and not account.weight:
        return Agreement(None, low, high)
    # The audits that were answered stand for all, since the reference may have failed on others.
    unknown = account.unchecked * account.estimated_differences / (account.weight or 1)
    return Agreement(min(max(1 - (account.known_differences + unknown) / count, low), high), low, high)


def reference_cost(account: Account) -> float | None:
    """About what the reference alone would have cost. None until an audit has shown its price."""
    if not account.weight:
        return None if account.without_reference else account.reference_spent
    return account.reference_spent + account.without_reference * account.weighted_price / account.weight


def _charge(account: Account, ladder: Ladder, cost: float) -> None:
    if ladder.budget:
        account.balance -= cost / ladder.budget


def _balance(account: Account) -> float:
    return account.balance + _ADVANCE * max(0, 1 - account.paced / _REQUESTS_TO_REPAY)


def _paced(account: Account, ladder: Ladder) -> int:
    """The most expensive place that the balance pays for."""
    if ladder.budget is None:
        return 0 if ladder.promise else ladder.home
    balance, affordable = _balance(account), ladder.budget
    if balance < _LOW:
        affordable *= (balance - _EMPTY) / (_LOW - _EMPTY)
    elif balance > _HIGH and ladder.costs[-1] > ladder.budget > 0:
        # In even ratios, up to a little over the most expensive.
        affordable *= (1.1 * ladder.costs[-1] / ladder.budget) ** ((balance - _HIGH) / (_FULL - _HIGH))
    return max(0, bisect_right(ladder.costs, affordable) - 1)


def _promised(account: Account, ladder: Ladder, rate: float) -> int:
    """The cheapest place that the slack allows. Between two, lots are drawn."""
    if ladder.promise is None:
        return 0
    allowed = 1 - ladder.promise
    # This request may be a difference too.
    slack = allowed * account.counted - _most_differences(account) - 1 - account.forfeited
    if not rate or slack < 0 or ladder.since < account.fresh_since:
        return ladder.home
    usual_rate = _usual_rate(account, ladder)
    catches = slack * usual_rate
    account.forfeited += max(0, slack - _MOST_SLACK / usual_rate)
    aim = allowed * (_LEAST_AIM + (_MOST_AIM - _LEAST_AIM) * min(1, catches / _MOST_SLACK))
    aim *= (account.predicted + PRIOR_CATCHES) / (account.found + OPTIMISM * PRIOR_CATCHES)
    place = next(place for place, differences in enumerate(ladder.differences) if differences <= aim)
    if place == 0:
        return 0
    bolder, safer = ladder.differences[place - 1 : place + 1]
    return place - (_COINS.random() * (bolder - safer) < aim - safer)


def _audit_rate(account: Account, ladder: Ladder) -> float:
    if ladder.promise is None or ladder.idle_lesson == account.lesson:
        return ladder.audit
    return 1.0 if account.pilot_left else _usual_rate(account, ladder)


def _usual_rate(account: Account, ladder: Ladder) -> float:
    rate = _AUDIT_SCALE / math.cbrt(1 + (1 - (ladder.promise or 0)) * account.counted)
    # In few steps, so that the bets' weights can be cached.
    return max(min(max(round(rate, 3), _LOWEST_RATE), _HIGHEST_RATE), ladder.audit)


def _most_differences(account: Account) -> float:
    return account.known_differences + min(account.unverified, account.bound)


def _bound(evidence: Sequence[float], sign: int, least_rate: float = 1.0) -> float:
    """The D at which the bets together reach 1/δ. One is out for good once a chance was too low for its μ."""
    goal = math.log(sum(_STAKES) / RISK)
    bets = [
        (sign * bet, math.log(stake) - own - goal)
        for bet, stake, own in zip(_LAMBDAS, _STAKES, evidence, strict=True)
        if sign * bet < least_rate
    ]
    # Newton's method, from where the first bet gets there alone. Each step stays on the safe side.
    bound = sign * min((-level / abs(bet) for bet, level in bets), default=math.inf)
    for _ in range(_NEWTON_STEPS if bets else 0):
        gains = [math.exp(bet * bound + level) for bet, level in bets]
        slope = sum(bet * gain for (bet, _), gain in zip(bets, gains, strict=True))
        bound -= math.log(sum(gains)) * sum(gains) / slope
    return bound


def _count_catches(account: Account, rate: float, catches: int) -> None:
    """Add so many to the upper bound; −1 takes back an audit that was counted as one."""
    if catches or rate < (account.least_rate or math.inf):
        account.least_rate = min(rate, account.least_rate or 1)
        _add(account.for_upper, rate, catches, sign=1)
        account.bound = _bound(account.for_upper, 1, account.least_rate)


def _add(evidence: list[float], rate: float, catches: int, sign: int) -> None:
    for place, weight in enumerate(_weights(rate, sign)):
        evidence[place] += catches * weight


@lru_cache(maxsize=64)
def _weights(rate: float, sign: int) -> list[float]:
    """μ for each bet; 0 for one that is out."""
    return [-math.log1p(math.expm1(-sign * bet) / rate) if sign * bet < rate else 0 for bet in _LAMBDAS]


def _watched(account: Account, promise: float, predicted: float, differs: bool) -> str | None:
    """Hold an audit against its policy's prediction, and step back if the cumulative sum says so."""
    account.found = account.found * _MEMORY + differs
    account.predicted = account.predicted * _MEMORY + predicted
    normal = min(max(_NORMAL * predicted, (1 - promise) / 2), 0.6)
    changed = 1 - (1 - normal) ** 3
    account.cusum += math.log(changed / normal if differs else (1 - changed) / (1 - normal))
    account.run_audits += 1
    account.run_differences += differs
    reason = None
    if account.cusum > _ALARM:
        reason = (
            f"Stepped back to the reference, to learn again: {account.run_differences:,} of the last "
            f"{account.run_audits:,} audits differed from it, far more than was predicted."
        )
        begin_lesson(account, promise)
        account.fresh_since = account.lesson
        account.found = account.predicted = 0
    if reason or account.cusum < 0:
        account.cusum = account.run_audits = account.run_differences = 0
    return reason
