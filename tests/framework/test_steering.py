"""The balance and the slack, on made-up policies and with no calls."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from votesack.errors import VotesackError
from votesack.runtime import steering
from votesack.runtime.folder import SharedAccount, account_in
from votesack.runtime.steering import Consulted, Ladder, Steering, agreement, reference_cost


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(steering, "_COINS", random.Random(0))


def ladder_of(costs, differences, home, **options):
    usual = {"budget": None, "promise": None, "audit": 0, "surveyed": 1, "terms": 0, "since": 10**9}
    return Ladder(costs, differences, [b""] * len(costs), home, **usual | options)


PROMISING = ladder_of([0.05, 0.3, 0.6, 1], [0.2, 0.08, 0.02, 0], 3, promise=0.9)


def run(ladder, chances, rng, *, loses_audits=False, shared=None):
    """`chances` has each request's real chance of a difference, by place. Gives what was true after each."""
    own, differences = Steering(shared or SharedAccount(None)), 0
    for chance in chances:
        given = own.assigned(ladder, None, may_audit=True)
        is_exact, differs = given.place == ladder.home, rng.random() < chance[given.place]
        differences += differs
        own.settled(
            given, ladder.costs[given.place], Consulted(False, 1) if is_exact else None, is_answered=True
        )
        reason = None
        if given.is_audited and not loses_audits:
            reason = own.audited(given, 1 - is_exact, Consulted(differs, 1), was_open=not is_exact)
        yield own.shared.unlocked, differences, reason


@pytest.mark.parametrize("loses_audits", [False, True])
def test_the_promise_and_the_bounds_hold_although_every_prediction_is_false(loses_audits):
    broken = 0
    for seed in range(20):
        stream = run(PROMISING, [[0.6, 0.3, 0.15, 0]] * 2500, random.Random(seed), loses_audits=loses_audits)
        broken += any(differences > 0.1 * account.requests for account, differences, _ in stream)
    assert broken <= 2


def test_it_uses_most_of_what_the_promise_allows_and_reports_that():
    *_, (account, differences, _) = run(PROMISING, [PROMISING.differences] * 30_000, random.Random(0))
    found = agreement(account)
    assert 0.065 < differences / 30_000 < 0.1
    assert 0.9 <= found.low < 1 - differences / 30_000 < found.high < 0.96
    assert found.estimate == pytest.approx(1 - differences / 30_000, abs=0.015)
    assert reference_cost(account) == pytest.approx(30_000)
    assert account.spent < 0.5 * 30_000


@given(st.sampled_from([0.01, 0.05, 0.12, 1.0]), st.integers(0, 3000), st.sampled_from([1, -1]))
def test_each_bet_is_fair_and_the_bound_is_where_they_reach_the_risk(rate, catches, sign):
    weights = steering._weights(rate, sign)
    bets = [
        own for own in zip(steering._LAMBDAS, weights, steering._STAKES, strict=True) if sign * own[0] < rate
    ]
    for bet, weight, _ in bets:
        assert math.exp(sign * bet) * (1 - rate + rate * math.exp(-weight)) == pytest.approx(1)
    bound = steering._bound([catches * weight for weight in weights], sign, rate)
    wealth = sum(stake * math.exp(sign * bet * bound - catches * weight) for bet, weight, stake in bets)
    assert 1 - 1e-9 <= wealth / sum(steering._STAKES) * steering.RISK < 1.01


def test_a_change_makes_it_step_back_soon_and_a_good_past_pays_for_little():
    chances = [[0.01, 0, 0, 0]] * 20_000 + [[0.4, 0.35, 0.3, 0]] * 3000
    ladder = ladder_of(PROMISING.costs, [0.02, 0.01, 0.005, 0], 3, promise=0.9, since=1)
    steps = [(differences, reason) for _, differences, reason in run(ladder, chances, random.Random(0))]
    (back,) = [place for place, (_, reason) in enumerate(steps) if reason]
    assert 20_000 < back < 21_000
    assert steps[-1][0] == steps[back][0]


def test_credit_for_agreement_is_capped():
    *_, (account, _, _) = run(PROMISING, [[0, 0, 0, 0]] * 20_000, random.Random(0))
    assert account.forfeited > 1000


@pytest.mark.parametrize(("factor", "start"), [(1, 0), (2, 0), (2, 4500), (0.5, 0), (3, 2000)])
@pytest.mark.parametrize("open_requests", [1, 200])
def test_the_bill_is_held_whatever_becomes_of_the_prices(factor, start, open_requests):
    ladder, rng = ladder_of([0.1, 0.5, 1, 1.5, 2, 2.8, 4, 8], [0] * 8, 4, budget=2), random.Random(0)
    own, waiting, paid = Steering(SharedAccount(None)), [], 0
    for number in range(5000):
        given = own.assigned(ladder, None, may_audit=False)
        cost = ladder.costs[given.place] * rng.expovariate(1) * (factor if number >= start else 1)
        paid += cost
        waiting.append((given, cost))
        if len(waiting) >= open_requests:
            own.settled(*waiting.pop(0), None, is_answered=True)
    assert 0.93 <= paid / 5000 / 2 <= 1.005


def test_an_outage_earns_no_credit_and_a_quiet_time_little():
    ladder, own = ladder_of([1, 2, 4], [0] * 3, 1, budget=2), Steering(SharedAccount(None))
    for is_answered, place in ((False, 1), (True, 2)):
        for _ in range(5000):
            own.settled(own.assigned(ladder, None, may_audit=False), 0, None, is_answered=is_answered)
        assert own.foreseen(ladder) == place
    assert own.shared.unlocked.balance == pytest.approx(260)


def test_the_promise_comes_before_the_budget_and_money_that_is_left_buys_agreement():
    bills = {}
    for budget in (0.01, None, 0.8):
        ladder = ladder_of(PROMISING.costs, PROMISING.differences, 3, promise=0.9, budget=budget)
        *_, (account, differences, _) = run(ladder, [ladder.differences] * 8000, random.Random(0))
        assert differences < 800
        bills[budget] = account.spent / 8000
    assert bills[0.01] == pytest.approx(bills[None], abs=0.1)
    assert 0.93 < bills[0.8] / 0.8 <= 1


def test_an_account_is_shared_at_once_and_a_damaged_one_is_refused(tmp_path):
    first, second = SharedAccount(tmp_path / "account"), SharedAccount(tmp_path / "account")
    with first as account:
        account.requests = 7
    assert second.unlocked.requests == account_in(tmp_path / "account").requests == 7
    for content, message in ((b"\2" + bytes(500), "newer|upgrade"), (b"cut short", "it is damaged")):
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(VotesackError, match=message):
            SharedAccount(tmp_path / "other")


def test_a_paid_request_without_an_answer_is_no_loss_against_the_reference():
    own = Steering(SharedAccount(None))
    own.settled(own.assigned(PROMISING, None, may_audit=False), 1, None, is_answered=False)
    assert reference_cost(own.shared.unlocked) == own.shared.unlocked.spent == 1
