import json
import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from votesack_plugins.objectives.weighted._stopping import Chain, Stage

import votesack
from pools import accuracy, as_open, assert_drivers_agree, chosen, sure_votes, with_holes
from votesack import VotesackError

SKILLS, COSTS = (1.6, 1.7, 2.2, 3.2), [1, 1.5, 5, 20]
KINDS = {
    "confidence": partial(sure_votes, skills=SKILLS),
    "probabilities": partial(sure_votes, skills=SKILLS, detail="probabilities"),
    "labels": partial(sure_votes, skills=SKILLS, detail=None),
    "open": lambda *arguments, **options: as_open(sure_votes(*arguments, skills=SKILLS, **options)),
    "open labels": lambda *arguments, **options: as_open(
        sure_votes(*arguments, skills=SKILLS, detail=None, **options)
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_cascade_beats_any_fixed_ensemble_and_keeps_its_budget(kind, tmp_path):
    seen, new = KINDS[kind](2000), KINDS[kind](6000, seed=1)
    result = chosen(seen, costs=COSTS, mean_budget=7)
    found = result.ensemble.evaluate(new)
    assert (result.ensemble.rule.kind, result.status) == ("cascade", "feasible")
    assert result.expected_cost <= 7 * (1 + 1e-9) < result.cost
    assert found.mean_cost < 7.4
    assert (
        found.accuracy
        == accuracy(result.ensemble, new)
        > accuracy(chosen(seen, 7, COSTS).ensemble, new) + 0.005
    )
    result.ensemble.save(tmp_path / "cascade.json")
    assert votesack.load(tmp_path / "cascade.json") == result.ensemble


@settings(max_examples=20)
@given(
    st.sampled_from(list(KINDS)),
    st.floats(1, 25),
    st.sampled_from([None, 8, 22]),
    st.sampled_from(["accuracy", "f1_macro", "log_loss"]),
    st.integers(0, 9),
)
def test_all_drivers_agree_and_no_budget_is_passed(kind, mean_budget, budget, metric, seed):
    metric = "accuracy" if "open" in kind else metric
    result = chosen(KINDS[kind](200, seed=seed), budget, COSTS, mean_budget=mean_budget, metric=metric)
    assert (result.expected_cost <= mean_budget * (1 + 1e-8), result.cost <= (budget or 99)) == (True, True)
    assert_drivers_agree(result.ensemble, with_holes(KINDS[kind](60, seed=99), seed))


@given(st.integers(0, 999), st.floats(1, 4))
def test_one_threshold_is_the_best_that_the_budget_buys(seed, budget):
    rng = np.random.default_rng(seed)
    sure, (first, second) = rng.integers(5, size=12) / 5, rng.random((2, 12)) / 12
    chain = Chain(
        [Stage(sure, first), Stage(sure, second)], [np.full(12, 1 / 12), np.full(12, 3 / 12)], [sure >= 0] * 2
    )
    plain = [
        np.where(sure < cut, second, first).sum()
        for cut in (*sure, 2)
        if 1 + 3 * np.mean(sure < cut) <= budget - 1e-9
    ]
    if plain:
        assert chain.within(budget).reward >= max(plain) - 1e-12
        assert chain.within(budget).cost <= budget


def test_blanks_are_fine_where_nobody_would_ask():
    votes = KINDS["confidence"](500)
    ensemble = chosen(votes, costs=COSTS, mean_budget=4).ensemble
    decisions, log = ensemble.predict(votes, trace=True), votes.astype(float)
    for name in ensemble.members:
        log.loc[[name not in decision.asked for decision in decisions], [name, f"{name}_confidence"]] = np.nan
    assert ensemble.predict(log, trace=True) == decisions
    assert ensemble.evaluate(log).drift == []


def test_calls_may_have_their_own_costs_and_the_estimate_gives_the_mean():
    votes = KINDS["confidence"](1000).assign(m3_cost=np.tile([2, 10], 500))
    result = chosen(votes, costs=COSTS, mean_budget=2.5, estimate=True)
    spent = [decision.cost for decision in result.ensemble.predict(votes, trace=True)]
    assert np.mean(spent) == pytest.approx(result.expected_cost) == pytest.approx(2.5, abs=0.15)
    assert result.estimate.mean_cost_low < 2.5 < result.estimate.mean_cost_high


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean_budget": 0.5}, "less than the cheapest member costs: 'm0' at 1"),
        ({"mean_budget": 3, "objective": "measured"}, "cannot learn a cascade"),
        ({"mean_budget": 3, "quorum": 2}, "does not go with `quorum`"),
    ],
)
def test_what_cannot_be_a_cascade_is_refused(options, message):
    with pytest.raises(VotesackError, match=message):
        chosen(KINDS["labels"](50), costs=COSTS, **options)


@pytest.mark.parametrize("selector", ["auto", "greedy", "local-search"])
def test_constraints_hold_for_a_cascade(selector):
    votes = sure_votes(300, [1.5] * 8)
    result = chosen(
        votes, costs=list(range(1, 9)), mean_budget=4, include="m6", exclude=["m0"], selector=selector
    )
    assert ("m6" in result.members, "m0" in result.members, result.expected_cost <= 4) == (True, False, True)


def test_people_can_read_it_and_its_frontier(cli, write, tmp_path):
    sure_votes(1200, (2, 2, 2.5)).to_csv(tmp_path / "votes.csv")
    tables = [write("name,cost\nm0,1\nm1,2\nm2,20"), "--votes", tmp_path / "votes.csv", "--time-limit", 600]
    shown = cli("select", *tables, "--mean-budget", 4).out
    assert re.search(r"1\. 100\.0% of the examples: ask m0\. Stop if .* \d+\.\d% likely", shown)
    assert re.search(r"matches m2 at (1\d|2[0-2])% of its cost", shown)
    shown = cli("frontier", *tables, "--cascade", "--steps", 4, "--plot", tmp_path / "plot.svg").out
    assert ("mean cost" in shown, "* The cheapest" in shown) == (True, True)
    (cheapest,) = json.loads(cli("frontier", *tables, "--mean-budget", 8, "--target", "m2", "--json").out)
    assert cheapest["expected_cost"] < 4


def test_a_much_cheaper_choice_within_noise_is_mentioned():
    result = chosen(
        sure_votes(1500, (3, 0.9, 0.9, 0.9), detail="probabilities"), costs=[1, 5, 5, 5], estimate=True
    )
    assert len(result.members) > 1
    assert "A much cheaper choice is within noise: 'm0'" in result.notes[-1]
