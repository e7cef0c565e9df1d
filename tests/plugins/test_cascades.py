import gc
import json
import re
import runpy
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import votesack
from pools import accuracy, as_open, assert_drivers_agree, chosen, names_in, sure_votes, with_holes
from votesack import VotesackError, plugin
from votesack_plugins.cascades import examples as _examples
from votesack_plugins.cascades.examples import VotedExamples
from votesack_plugins.cascades.induction import States
from votesack_plugins.voting.vote_models import model_for

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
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


def two_specialists(rows, seed=0):
    """m0 tells which half of the labels it is, and each of the others is right on one half."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(4, size=rows)
    half, guesses = truth // 2, rng.integers(4, size=(2, rows))
    return pd.DataFrame(
        {
            "truth": truth,
            "m0": 2 * half + rng.integers(2, size=rows),
            "m1": np.where(half == 0, truth, guesses[0]),
            "m2": np.where(half == 1, truth, guesses[1]),
        }
    )


def paths_on(ensemble, votes):
    return Counter(tuple(decision.asked) for decision in ensemble.predict(votes, trace=True))


def is_one_order(paths):
    longest = max(paths, key=len)
    return all(path == longest[: len(path)] for path in paths)


def test_the_next_member_depends_on_the_answers():
    result, new = chosen(two_specialists(2000), costs=[1, 10, 10], mean_budget=11), two_specialists(500, 1)
    assert result.config["objective"]["kind"] == "cascade"
    assert set(paths_on(result.ensemble, new)) == {("m0", "m1"), ("m0", "m2")}
    assert accuracy(result.ensemble, new) == 1
    assert_drivers_agree(result.ensemble, with_holes(new.head(80), 0))


def test_a_chain_can_be_demanded():
    objective = {"branching": False}
    result = chosen(two_specialists(2000), costs=[1, 10, 10], mean_budget=11, objective=objective)
    assert is_one_order(paths_on(result.ensemble, with_holes(two_specialists(500, 1), 0)))
    assert result.accuracy < 0.95


def test_branches_that_gain_nothing_beyond_noise_give_way_to_a_chain():
    ensembles = [
        chosen(sure_votes(600, (1.5, 1.5, 1.5), seed=seed), costs=[1, 2, 2], mean_budget=2.5).ensemble
        for seed in range(10)
    ]
    assert sum(is_one_order(paths_on(own, sure_votes(600, seed=99))) for own in ensembles) >= 8


def test_the_objective_weighted_still_learns_cascades():
    votes = KINDS["confidence"](300)
    by_name = chosen(votes, costs=COSTS, mean_budget=4, objective="weighted")
    assert by_name.ensemble == chosen(votes, costs=COSTS, mean_budget=4).ensemble


@pytest.mark.parametrize("seed", [0, 1, 2, 14, 24, 42, 70, 84])
def test_it_comes_near_the_exact_best_policy(seed):
    """In the last five, the group that gains most for its cost does not fit the budget."""
    assert runpy.run_path(str(BENCHMARKS / "exact_cascades.py"))["gaps"](seed, 20_000)[0] < 0.003


@pytest.mark.parametrize("kind", ["labels", "confidence"])
def test_the_truth_does_not_leak_into_the_stopping_rule(kind):
    """Each set of answers is there twice, with two truths. Few rows for each label make a leak large."""
    votes = KINDS[kind](150, labels=8)
    twins = pd.concat([votes, votes.assign(truth=votes["m3"])], ignore_index=True)
    pool = votesack.read_pool({"name": names_in(votes), "cost": COSTS}, twins)
    examples = VotedExamples(pool, model_for(pool, plugin.Goal(), per_label=True), plugin.Goal())
    for screening, asked in product((False, True), ([0], [0, 1], [0, 1, 2])):
        states = States(examples, screening=screening)
        scores = states.of(frozenset(asked)).scores[np.argsort(examples.rows)]
        np.testing.assert_allclose(scores[:150], scores[150:], atol=1e-12)
    # The learner's own figure is then that of the served rule, which cannot see the truth.
    result = chosen(twins, costs=COSTS, mean_budget=6)
    assert len(result.members) > 1
    assert result.accuracy == pytest.approx(accuracy(result.ensemble, twins))


def test_related_members_confusions_are_learned():
    """m0 and m1 slip together, 1 for 0. So their agreeing on 1 says less than their agreeing on 2."""
    rng, rows = np.random.default_rng(0), 12_000
    truth = rng.integers(3, size=rows)
    slips = (truth == 0) & (rng.random(rows) < 0.6)

    def member():
        return np.where(rng.random(rows) < 0.5, truth, rng.integers(3, size=rows))

    votes = pd.DataFrame(
        {"truth": truth, "m0": np.where(slips, 1, member()), "m1": np.where(slips, 1, member())}
    )
    ensemble = chosen(votes, mean_budget=2, metric="log_loss").ensemble
    document = ensemble.model_dump()
    for state in document["rule"]["graph"]["states"]:
        state["vote"]["corrections"] = {}
    assert ensemble.evaluate(votes).value < votesack.Ensemble(**document).evaluate(votes).value - 0.002
    independent = chosen(sure_votes(rows, detail=None), mean_budget=3).ensemble.rule.graph
    assert not any(state.vote.corrections for state in independent.states)


def test_free_text_draws_lots_to_spend_the_budget():
    def votes(seed):
        return as_open(sure_votes(3000, (1, 3), seed=seed, detail=None)).add(100_000 * seed)

    result = chosen(votes(0), costs=[1, 10], mean_budget=4)
    assert result.ensemble.evaluate(votes(1)).mean_cost == pytest.approx(4, abs=0.3)
    assert result.accuracy > accuracy(chosen(votes(0), 4, [1, 10]).ensemble, votes(0)) + 0.05
    assert "draws lots" in result.ensemble.rule.steps()[-1]
    assert_drivers_agree(result.ensemble, with_holes(votes(1).head(100), 0))


@pytest.mark.parametrize(
    ("skills", "mean_budget", "reason"),
    [((1, 3), 3, "Spending comes in steps"), ((3, 0.1), 8, "gained nothing beyond noise")],
)
def test_it_says_why_much_of_the_budget_is_left(skills, mean_budget, reason):
    result = chosen(sure_votes(2000, skills, labels=2, detail=None), costs=[1, 10], mean_budget=mean_budget)
    assert re.search(f"It spends {1 / mean_budget:.0%} of the `mean_budget`.*{reason}", result.notes[-1])
    assert "It spends" not in " ".join(chosen(KINDS["confidence"](500), costs=COSTS, mean_budget=4).notes)


def test_the_reason_for_an_unspent_budget_is_checked():
    votes = sure_votes(1000, (1, 3), labels=2, detail=None).astype(float)
    votes.loc[::3, "m0"] = np.nan
    assert "costs 4.3" in chosen(votes, costs=[1, 10], mean_budget=3).notes[-1]
    assert "costs 1.6" in chosen(votes, costs=[1, 2], mean_budget=1.5).notes[-1]
    assert "It spends" not in " ".join(chosen(votes, costs=[1, 10], mean_budget=8, time_limit=0).notes)


def test_required_members_must_be_within_reach_of_a_missing_answer():
    votes = sure_votes(600, (1.5, 3, 1)).astype(float)
    votes.loc[::3, ["m0", "m0_confidence"]] = np.nan
    options = {"costs": [1, 10, 20], "include": ["m0", "m1"]}
    with pytest.raises(VotesackError, match="too low for any cascade"):
        chosen(votes, mean_budget=2, **options)
    members = {"name": names_in(votes), "cost": options.pop("costs")}
    results = votesack.frontier(members, votes=votes, cascade=True, steps=4, time_limit=600, **options)
    assert 4.3 < results[0].expected_cost < 8


def test_a_lottery_draws_the_same_however_loosely_answers_match():
    votes = as_open(sure_votes(600, (1, 3), detail=None)).astype(str) + "."
    result = chosen(votes, costs=[1, 20], mean_budget=3, match="loose")
    assert result.ensemble.rule.graph.paths[-1].share == pytest.approx(result.usage["m1"].examples, abs=1e-4)
    assert 2.9 < result.expected_cost <= 3 + 1e-8


def test_a_plan_from_a_sample_fits_all_the_examples(monkeypatch):
    monkeypatch.setattr(_examples, "_MOST_ROWS", 500)
    for seed in range(8):
        assert chosen(KINDS["confidence"](3000, seed=seed), costs=COSTS, mean_budget=4).expected_cost <= 4


def test_heavy_tailed_bills_are_not_taken_for_a_pattern():
    def billed(rows, seed):
        bills = np.random.default_rng(seed).lognormal(-1.125, 1.5, (4, rows)) * np.c_[COSTS]
        return KINDS["confidence"](rows, seed=seed).assign(
            **{f"m{place}_cost": own for place, own in enumerate(bills)}
        )

    new = votesack.read_pool(votes=billed(10_000, 99))
    spent = [
        chosen(billed(300, seed), costs=COSTS, mean_budget=4).ensemble.evaluate(new).mean_cost / 4
        for seed in range(30)
    ]
    assert 0.85 < np.median(spent) < 1.05


def test_bills_that_rise_with_the_difficulty_are_predicted():
    votes = KINDS["labels"](2000)
    wrong = sum(votes[name] != votes["truth"] for name in names_in(votes))
    pool = votesack.read_pool({"name": names_in(votes)}, votes.assign(m3_cost=1 + wrong))
    examples = VotedExamples(pool, model_for(pool, plugin.Goal(), per_label=True), plugin.Goal())
    predicted, recorded = examples.costs(3)
    np.testing.assert_allclose(predicted, recorded, rtol=0.02)


@pytest.mark.parametrize("kind", ["confidence", "open labels"])
def test_it_never_stops_on_a_missing_answer(kind):
    votes = KINDS[kind](1000)
    ensemble = chosen(votes, costs=COSTS, mean_budget=5).ensemble
    assert len(ensemble.decide(lambda name: None, trace=True).asked) == len(ensemble.members) > 2
    for decision, row in zip(
        ensemble.predict(holed := with_holes(votes, 0), trace=True), holed.to_dict("records"), strict=True
    ):
        assert len(decision.asked) == len(ensemble.members) or not np.isnan(row[decision.asked[-1]])


@pytest.mark.parametrize("kind", ["confidence", "open"])
def test_a_missing_answer_goes_on_even_where_no_call_is_worth_its_price(kind):
    document = chosen(KINDS[kind](1000), costs=COSTS, mean_budget=5).ensemble.model_dump()
    for state in document["rule"]["graph"]["states"]:
        state["least_gain"] = 1e6
    frugal = votesack.Ensemble(**document)
    assert len(frugal.decide(lambda name: None, trace=True).asked) == len(frugal.members) > 2
    assert_drivers_agree(frugal, with_holes(KINDS[kind](100), 0))


def test_members_that_are_always_asked_are_asked_at_once():
    session = chosen(KINDS["open labels"](2000), costs=COSTS, mean_budget=5).ensemble.session()
    assert sorted(session.wanted) == ["m0", "m1"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph["states"].pop(), "lead to a state"),
        (lambda graph: graph.update(opening=["nobody"]), "the opening must name"),
        (lambda graph: graph["states"][0]["knots"].reverse(), "must ascend"),
        (lambda graph: graph["states"][0]["branches"][0]["curve"].pop(), "a value for each knot"),
        (lambda graph: graph["states"][0]["vote"]["bias"].pop(), "an entry for each label"),
    ],
)
def test_a_damaged_graph_is_refused(damage, message, tmp_path):
    chosen(KINDS["confidence"](300), costs=COSTS, mean_budget=4).ensemble.save(path := tmp_path / "e.json")
    document = json.loads(path.read_text())
    damage(document["rule"]["graph"])
    path.write_text(json.dumps(document))
    with pytest.raises(VotesackError, match=message):
        votesack.load(path)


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


def test_a_required_member_that_is_never_asked_gets_a_note():
    result = chosen(sure_votes(500, (1.5, 1.5, 0.01)), costs=[1, 1, 50], mean_budget=1.5, include="m2")
    assert result.usage["m2"].examples == 0
    assert "'m2' is in the cascade, but was never worth asking" in " ".join(result.notes)


def test_the_paths_and_shares_that_are_shown_are_those_that_are_served(cli, write, tmp_path):
    votes = sure_votes(1200, (2, 2, 2.5)).assign(m2_cost=np.tile([10, 30], 600))
    result = chosen(votes, costs=[1, 2, 20], mean_budget=4)
    paths, decisions = paths_on(result.ensemble, votes), result.ensemble.predict(votes, trace=True)
    shown = {tuple(path.asked): path.share for path in result.ensemble.rule.graph.paths}
    assert shown == pytest.approx(
        {path: count / 1200 for path, count in paths.items() if count >= 6}, abs=1e-4
    )
    asked = np.array(["m2" in decision.asked for decision in decisions])
    assert dict(result.usage["m2"]) == pytest.approx(
        {
            "examples": asked.mean(),
            "calls": asked.sum() / sum(len(decision.asked) for decision in decisions),
            "bill": votes["m2_cost"] @ asked / sum(decision.cost for decision in decisions),
        }
    )
    votes.to_csv(tmp_path / "votes.csv")
    tables = [write("name,cost\nm0,1\nm1,2\nm2,20"), "--votes", tmp_path / "votes.csv", "--time-limit", 600]
    printed = cli("select", *tables, "--mean-budget", 4).out
    assert re.search(r"\d+\.\d%  m0 .*\(\d+%\), then m\d \(\d+%\)", printed)
    assert re.search(f"m2 .* {result.usage['m2'].calls:.1%} +{result.usage['m2'].bill:.1%}", printed)
    assert re.search(r"matches m2 at (1\d|2[0-2])% of its cost", printed)


def test_a_much_cheaper_choice_within_noise_is_mentioned():
    result = chosen(
        sure_votes(1500, (3, 0.9, 0.9, 0.9), detail="probabilities"), costs=[1, 5, 5, 5], estimate=True
    )
    assert len(result.members) > 1
    assert "A much cheaper choice is within noise: 'm0'" in result.notes[-1]


def test_a_selection_leaves_none_of_its_large_arrays_to_the_collector():
    gc.collect()
    gc.disable()
    try:
        chosen(KINDS["labels"](300), costs=COSTS, mean_budget=4, estimate=True)
        assert not [own for own in gc.get_objects() if type(own) in (VotedExamples, States)]
    finally:
        gc.enable()
