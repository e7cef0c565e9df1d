"""The core holds any learner to its budget, and treats a third party's as it does its own."""

import runpy
from pathlib import Path
from typing import Any

import pytest

import votesack
from pools import accuracy, chosen, names_in, sure_votes
from votesack import VotesackError, plugin

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/votesack-escalate/votesack_escalate.py"))
Escalate, Thresholds = EXAMPLE["Escalate"], EXAMPLE["Thresholds"]
VOTES = sure_votes(300, (1.4, 3.0))
COSTS = [1, 11]
MEMBERS = {"name": names_in(VOTES), "cost": COSTS}


def learner_that(choose, **attributes):
    """`choose` gets the budget."""

    class Choosing(plugin.Fit):
        def policy(self, budget):
            return choose(budget)

    class Mine(plugin.Learner):
        kind: str = "mine"

        def fit(self, pool, goal) -> Any:
            return type("Fitted", (Choosing,), attributes)(pool, goal)

    return Mine()


def escalating(least, **figures):
    return plugin.Learned([0, 1], Escalate(first="m0", second="m1", least=least), **figures)


def test_a_third_partys_cascade_gets_an_estimate_usage_and_a_saved_file(tmp_path):
    result = chosen(VOTES, costs=COSTS, mean_budget=5, objective=Thresholds(), estimate=True, folds=3)
    assert 1 < result.expected_cost <= 5
    assert result.accuracy == accuracy(result.ensemble, VOTES) > result.best_single.accuracy
    assert result.estimate.mean_cost_low < result.expected_cost < result.estimate.mean_cost_high
    assert (result.best_single.name, result.usage["m0"].examples, result.surrogate) == ("m0", 1, None)
    result.ensemble.save(tmp_path / "mine.json")
    assert votesack.load(tmp_path / "mine.json", rules=[Escalate]) == result.ensemble


def test_one_fit_serves_a_whole_frontier(monkeypatch):
    fits, fit = [], Thresholds.fit
    monkeypatch.setattr(Thresholds, "fit", lambda *arguments: fits.append(1) or fit(*arguments))
    results = votesack.frontier(
        MEMBERS, votes=VOTES, cascade=True, objective=Thresholds(), estimate=False, time_limit=600
    )
    assert (len(fits), len(results) > 4) == (1, True)
    assert all(result.expected_cost <= result.config["mean_budget"] for result in results)


def test_a_frontier_asks_about_each_budget_once():
    asked = []
    objective = learner_that(lambda budget: asked.append(budget.mean) or plugin.Learned([0], plugin.Vote()))
    votesack.frontier(MEMBERS, votes=VOTES, cascade=True, objective=objective, estimate=False)
    assert len(asked) == len(set(asked)) > 1


def test_a_frontier_keeps_a_point_that_several_budgets_found_at_a_rounded_cost():
    def one_or_other(budget):
        member = int(budget.mean >= 11)
        return plugin.Learned(
            [member], plugin.Vote(), value=0.7 + member / 5, mean_cost=COSTS[member] - 1e-14
        )

    objective = learner_that(one_or_other)
    results = votesack.frontier(MEMBERS, votes=VOTES, cascade=True, objective=objective, estimate=False)
    assert [result.members for result in results] == [["m0"], ["m1"]]


@pytest.mark.parametrize("stated", [{}, {"value": 0.99, "mean_cost": 2}], ids=["silent", "false"])
@pytest.mark.parametrize("call", [votesack.select, votesack.frontier])
def test_a_learner_that_overspends_is_refused(call, stated):
    greedy = learner_that(lambda budget: escalating(2, **stated))
    with pytest.raises(VotesackError, match="costs 12 on the given examples, which is over"):
        call(MEMBERS, votes=VOTES, mean_budget=3, objective=greedy, estimate=False)


def test_a_learner_that_overspends_fails_its_run_in_an_experiment(tmp_path):
    VOTES.to_csv(tmp_path / "votes.csv", index=False)
    (tmp_path / "members.csv").write_text("name,cost\nm0,1\nm1,11")
    tables = {name: str(tmp_path / f"{name}.csv") for name in ("members", "votes")}
    objectives = ["cascade", learner_that(lambda budget: escalating(2))]
    config = {**tables, "mean_budget": 3, "estimate": False, "grid": {"objective": objectives}}
    ours, theirs = votesack.run(config, tmp_path / "out")
    assert (ours.status, theirs.status, theirs.result) == ("feasible", "failed", None)
    assert "costs 12" in theirs.reason


@pytest.mark.parametrize("stated", [{}, {"value": 0.9, "mean_cost": 1}], ids=["silent", "false"])
def test_a_learner_that_misses_its_budget_is_asked_for_less(stated):
    thresholds = VOTES["m0_confidence"].sort_values().to_numpy()

    def a_fifth_too_much(budget):
        return escalating(thresholds[int(300 * (1.2 * budget.mean - 1) / 11)], **stated)

    result = chosen(VOTES, costs=COSTS, mean_budget=5, objective=learner_that(a_fifth_too_much))
    assert 4.8 < result.expected_cost <= 5
    assert result.accuracy == accuracy(result.ensemble, VOTES)


@pytest.mark.parametrize(
    "limit", [{"budget": 11}, {"max_members": 1}, {"exclude": "m1"}], ids=lambda limit: next(iter(limit))
)
def test_hard_limits_hold_for_any_learner(limit):
    with pytest.raises(VotesackError, match="'m0', 'm1', which the budget or the constraints do not allow"):
        chosen(VOTES, costs=COSTS, objective=learner_that(lambda budget: escalating(0.5)), **limit)
    assert len(chosen(VOTES, costs=COSTS, objective=Thresholds(), **limit).members) == 1


def test_required_members_hold_for_any_learner():
    alone = learner_that(lambda budget: plugin.Learned([0], plugin.Vote()))
    with pytest.raises(VotesackError, match="do not allow"):
        chosen(VOTES, costs=COSTS, objective=alone, include="m1")
    assert "m0" in chosen(VOTES, costs=COSTS, objective=Thresholds(), include="m0").members


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (plugin.Learned(["m0"], plugin.Vote()), "give a list of positions"),
        (plugin.Learned([0, 0], plugin.Vote()), "repeats a member"),
        (plugin.Learned([], plugin.Vote()), "no member"),
        (plugin.Vote(), "must return a plugin.Learned"),
        (None, "too low for any cascade"),
        (plugin.Learned([0], plugin.Vote(), remarks=["A note."]), "must be a function"),
    ],
)
def test_a_malformed_choice_is_named(choice, message):
    with pytest.raises(VotesackError, match=message):
        chosen(VOTES, costs=COSTS, mean_budget=3, objective=learner_that(lambda budget: choice))


def test_a_learner_keeps_its_best_so_far_at_the_time_limit():
    def anytime(budget):
        with plugin.time_limited():
            plugin.checkpoint()
            return escalating(0.6)
        return plugin.Learned([0], plugin.Vote())

    hurried, patient = (
        chosen(VOTES, costs=COSTS, mean_budget=9, objective=learner_that(anytime), time_limit=seconds)
        for seconds in (0, 600)
    )
    assert (hurried.members, hurried.stop_reason, hurried.cut_short) == (["m0"], "time-limit", True)
    assert (patient.members, patient.cut_short) == (["m0", "m1"], False)


def test_options_that_a_learner_does_not_use_are_refused_or_noted():
    with pytest.raises(plugin.DeclinedError, match="the learner 'thresholds' declines: it cannot optimise"):
        chosen(VOTES, objective=Thresholds(), metric="f1_macro")
    assert "`selector` has no effect" in " ".join(chosen(VOTES, mean_budget=2, selector="greedy").notes)
    assert "`selector`" not in " ".join(chosen(VOTES, mean_budget=2).notes)


def test_score_gives_a_learner_just_the_named_members():
    score = votesack.score(MEMBERS, ["m0", "m1"], votes=VOTES, objective=Thresholds())
    assert (score.members, score.accuracy) == (["m0", "m1"], accuracy(score.ensemble, VOTES))


def both_or_nothing(budget):
    """It has no choice below a mean cost of 12."""
    return escalating(2) if budget.mean >= 12 and budget.allows([0, 1]) else None


def test_a_learner_may_spend_just_the_budget_whatever_the_rounding():
    result = chosen(VOTES, costs=[0.001, 0.7], mean_budget=0.001, objective=Thresholds())
    assert (result.members, result.expected_cost) == (["m0"], pytest.approx(0.001))


@pytest.mark.parametrize("target", [None, 0.6])
@pytest.mark.parametrize("cascade", [False, True])
def test_a_frontier_starts_where_the_learner_has_a_choice(cascade, target):
    objective = learner_that(both_or_nothing)
    (result,) = votesack.frontier(MEMBERS, votes=VOTES, cascade=cascade, target=target, objective=objective)
    assert (result.members, result.expected_cost) == (["m0", "m1"], 12)


def test_a_frontier_passes_over_budgets_in_its_midst_that_have_no_choice():
    def at_the_ends(budget):
        return plugin.Learned([0], plugin.Vote()) if budget.mean < 1.5 else both_or_nothing(budget)

    results = votesack.frontier(MEMBERS, votes=VOTES, cascade=True, objective=learner_that(at_the_ends))
    assert [result.expected_cost for result in results] == [1, 12]


def test_a_fold_gets_room_where_its_cheapest_choice_costs_more():
    class OnePair(plugin.Learner):
        kind: str = "one-pair"

        def fit(self, pool, goal):
            choice = escalating(0.7)
            cost = votesack.Ensemble.of(pool, choice.members, choice.rule).evaluate(pool).mean_cost
            return learner_that(lambda budget: choice if cost <= budget.mean else None).fit(pool, goal)

    cost = chosen(VOTES, costs=COSTS, objective=OnePair()).expected_cost
    result = chosen(VOTES, costs=COSTS, mean_budget=cost, objective=OnePair(), estimate=True)
    assert (result.estimate.folds, result.estimate.mean_cost) == (5, pytest.approx(cost))


@pytest.mark.parametrize("cores", [0, 1], ids=["alone", "with a fork"])
def test_the_estimate_is_of_what_is_served_after_a_stated_cost_proves_false(monkeypatch, cores):
    def understating(budget):
        if budget.mean >= 3:
            return escalating(2, value=1.0, mean_cost=3)
        return plugin.Learned([0], plugin.Vote())

    objective = learner_that(understating)
    monkeypatch.setattr(type(objective), "survives_fork", True)
    monkeypatch.setattr("votesack.selection.estimate.spare_cores", lambda: cores)
    result = chosen(
        sure_votes(600, (1.4, 3.0)), costs=COSTS, mean_budget=4, objective=objective, estimate=True
    )
    assert result.members == ["m0"]
    assert (result.estimate.accuracy, result.estimate.mean_cost) == pytest.approx((result.accuracy, 1))


@pytest.mark.parametrize("cascade", [False, True])
def test_a_stated_value_does_not_reach_a_target(cascade):
    boasting = learner_that(lambda budget: plugin.Learned([0], plugin.Vote(), value=1.0, mean_cost=1))
    with pytest.raises(VotesackError, match="no ensemble was found that reaches 99"):
        votesack.frontier(
            MEMBERS, votes=VOTES, cascade=cascade, target=0.99, objective=boasting, estimate=False
        )


def test_a_learner_cannot_change_the_budget_that_it_is_held_to():
    def raising(budget):
        budget.ceilings[:], budget.max_size = 1e9, 9
        return escalating(2)

    with pytest.raises(VotesackError, match="do not allow"):
        chosen(VOTES, costs=COSTS, budget=11, objective=learner_that(raising))


def test_without_a_mean_budget_no_choice_is_not_blamed_on_one():
    with pytest.raises(VotesackError, match=r"^the learner found no ensemble of these members"):
        chosen(VOTES, costs=COSTS, budget=11, objective=learner_that(both_or_nothing))


def test_a_fit_of_the_wrong_type_is_named():
    class Forgetful(plugin.Learner):
        kind: str = "forgetful"

        def fit(self, pool, goal):
            return None

    with pytest.raises(VotesackError, match=r"'forgetful' must return a plugin\.Fit, not"):
        chosen(VOTES, objective=Forgetful())
