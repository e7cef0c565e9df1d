"""Scored pools, from the table to the drift check."""

import json

import numpy as np
import pandas as pd
import pytest

import votesack
from traffic import NAMES, routed, traffic
from votesack import VotesackError

SMALL = "a_score,b_score\n1,0\n0,0\n1,1\n1,0\n"


def as_long(table):
    parts = {"": "label", "_score": "score", "_confidence": "confidence"}
    return pd.concat(
        table[["id", "topic"]]
        .rename(columns={"id": "task"})
        .assign(worker=name, **{title: table[name + end] for end, title in parts.items()})
        for name in NAMES
    )


@pytest.mark.parametrize(
    "text",
    [
        SMALL,
        "A_Score;B score\n1,0;0\n0;0\n\n1;1\n1;0,0\n",
        "a_score,b_score\nTRUE,false\nFalse,fail\npass,yes\n1,0\n",
        "Results of May\n\nid,a,a_score,b,b_score\n1,Yes.,1,No,0\n2,x,0,y,0\n3,x,1,x,1\n4,x,1,z,0\n",
        "task,worker,score\n1,a,1\n1,b,0\n2,a,0\n2,b,0\n3,b,1\n3,a,1\n4,a,1\n4,b,0\n",
    ],
)
def test_tables_as_people_save_them_give_the_same_pool(write, text):
    pool = votesack.read_pool({"name": ["a", "b"]}, write(text))
    assert pool.scores.values.tolist() == [[1, 0, 1, 1], [0, 0, 1, 0]]
    assert pool.accuracy.tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a_score,b_score\n1,good\n", "'b_score'.*'good'"),
        ("a_score,b_score\n1,inf\n", "'b_score'"),
        ("a_score,b,b_score\n1,,1\n", "every answer of 'b' is blank"),
        ("a_score,b\n1,x\n", "there is no 'b_score'"),
        ("id,a_score,b_score\n1,1,0\n2,1,1\nTotal,2,1\n", "totals row"),
    ],
)
def test_bad_scores_are_refused_with_their_place(write, text, message):
    with pytest.raises(VotesackError, match=message):
        votesack.read_pool({"name": ["a", "b"]}, write(text))


def test_a_long_table_gives_the_same_ensemble():
    table = traffic(600, confidences=True)
    wide, long = (routed(own, inputs=["topic"], mean_budget=1.5).ensemble for own in (table, as_long(table)))
    assert wide == long
    assert long.predict(as_long(table)) == wide.predict(table)


def test_a_blank_score_is_unknown_and_is_noted():
    table = traffic(900, kind="grades", lift=0, skills=(1, 0, 0))
    table.loc[::2, "m0_score"] = None
    result = routed(table, estimate=True)
    known = table["m0_score"].mean()
    assert (result.members, result.metric) == (["m0"], "mean_score")
    assert result.value == result.best_single.value == pytest.approx(known)
    assert result.estimate.low < known < result.estimate.high
    assert any("blank" in note and "'m0'" in note for note in result.notes)
    found = result.ensemble.evaluate(table)
    assert (found.checked, found.value) == (450, pytest.approx(known))


def flaky(rows=1000):
    """m0 passes nine in ten of the calls that it answers, but answers only a third."""
    table = traffic(rows, lift=0, skills=(1.5, 0.7, -1))
    table.loc[table.index % 3 > 0, ["m0", "m0_score"]] = None
    return table


def test_a_call_that_failed_has_the_lowest_score_and_a_note():
    table = flaky()
    result = routed(table, budget=1)
    assert result.members == ["m1"]
    assert any("calls that failed" in note and 'missing="unasked"' in note for note in result.notes)
    forced = routed(table, budget=1, include="m0", estimate=True)
    share = table["m0_score"].sum() / len(table)
    assert [forced.value, forced.estimate.value, forced.ensemble.evaluate(table).value] == pytest.approx(
        [share] * 3
    )
    assert forced.ensemble.evaluate(table).drift == []


def test_an_unjudged_answer_stays_unknown_beside_a_call_that_failed():
    table = flaky()
    table.loc[::2, "m1_score"] = None
    result = routed(table, budget=1)
    assert (result.members, result.value) == (["m1"], pytest.approx(table["m1_score"].mean()))


def test_a_member_that_was_not_asked_is_judged_where_it_was():
    table = flaky().assign(m0_confidence=None, m1_confidence=None, m2_confidence=None)
    for result in (
        routed(table, budget=1, missing="unasked"),
        routed(as_long(table).dropna(subset="score"), budget=1),
    ):
        assert (result.members, result.value) == (["m0"], pytest.approx(table["m0_score"].mean()))


@pytest.mark.parametrize("kind", ["marks", "grades"])
@pytest.mark.parametrize("known", [2, 6, 30])
def test_intervals_hold_with_few_known_scores(kind, known):
    ensemble = routed(traffic(900, kind=kind), inputs=["topic"]).ensemble
    truth, held = ensemble.evaluate(traffic(20_000, 99, kind=kind)).value, 0
    for seed in range(40):
        table = traffic(150, seed, kind=kind)
        table.loc[known:, [f"{name}_score" for name in NAMES]] = None
        found = ensemble.evaluate(table)
        held += found.low <= truth <= found.high
    assert held >= 36


def test_an_outlier_is_noted_and_does_not_widen_the_margin_of_a_match():
    table = traffic(3000, kind="grades", lift=2.5, skills=(0, 0, 1))
    table.loc[3, "m2_score"] = -99
    result = routed(table, (1, 1, 10), inputs=["topic"], mean_budget=5, estimate=True)
    assert any("such as -99, lie far outside the others' range of 1 to 10" in note for note in result.notes)
    assert result.matches.margin == pytest.approx(0.09)


def test_beside_a_truth_a_column_that_ends_in_score_is_what_it_always_was():
    table = traffic(100, kind="closed")[["truth", *NAMES]].rename(columns={"m1": "m0_score"})
    assert votesack.read_pool(votes=table).names == ("m0", "m0_score", "m2")
    assert votesack.read_pool({"name": ["m0"]}, table.assign(**{"m0 score": 1})).examples == 100
    with pytest.raises(VotesackError, match="remove or rename 'truth'"):
        routed(traffic(20).drop(columns=NAMES).assign(truth="x"))


def test_the_answer_is_served_whole_whatever_it_is():
    ensemble = routed(traffic(600), inputs=["topic"]).ensemble
    call = {"tool": "run", "arguments": [1, 2]}
    decision = ensemble.decide(lambda name: call, inputs={"topic": "code"}, trace=True)
    assert (decision.member, decision.asked) == ("m1", ["m1"])
    assert decision.label is call
    assert ensemble.decide(lambda name: "  1.0\n", inputs={"topic": "law"}) == "  1.0\n"


def test_a_failed_call_goes_to_the_next_best():
    ensemble = routed(traffic(600, skills=(0.4, 0, 0)), inputs=["topic"]).ensemble

    def ask(name):
        return 1 / 0 if name == "m1" else f"from {name}"

    decision = ensemble.decide(ask, inputs={"topic": "code"}, trace=True, on_error="abstain")
    assert (decision.label, decision.failed, decision.cost) == ("from m0", ["m1"], 2)


def test_the_frontier_and_its_matches_are_in_the_scores_unit():
    table = traffic(3000, kind="grades", lift=2.5, skills=(0, 0, 1))
    members = {"name": NAMES, "cost": [1, 1, 10]}
    results = votesack.frontier(members, votes=table, inputs=["topic"], cascade=True, time_limit=600)
    assert all(5 < result.estimate.value < 10 for result in results)
    match = results[-1].matches
    assert (match.name, match.margin) == ("m2", pytest.approx(0.09))
    assert match.value == pytest.approx(table["m2_score"].mean())
    (cheapest,) = votesack.frontier(
        members, votes=table, inputs=["topic"], cascade=True, target=7.5, time_limit=600
    )
    assert (cheapest.members, cheapest.expected_cost) == (["m0", "m1"], 1)


def test_a_promise_holds_on_marks_and_is_refused_for_grades():
    later = traffic(8000, 99, confidences=True, lift=0)
    tables = (traffic(4000, seed, confidences=True, lift=0) for seed in range(5))
    found = [routed(table, mean_budget=2, promise=0.85).ensemble.evaluate(later) for table in tables]
    # One promise in ten may break.
    assert sum(own.high < 0.85 for own in found) <= 1
    assert all(0.2 < own.coverage < 0.8 for own in found)
    with pytest.raises(VotesackError, match="promise: it needs scores that are pass or fail"):
        routed(traffic(100, kind="grades"), promise=0.85)


def test_drift_names_the_member_whose_scores_fell():
    ensemble = routed(traffic(2000, kind="grades"), inputs=["topic"], estimate=True).ensemble
    later = traffic(800, 1, kind="grades")
    assert ensemble.evaluate(later).drift == []
    fallen = ensemble.evaluate(later.assign(m1_score=later["m1_score"] - 1))
    assert {drift.member for drift in fallen.drift} - {None} == {"m1"}


@pytest.mark.parametrize(
    "option",
    [
        {"quorum": 2},
        {"labels": ["a"]},
        {"metric": "f1_macro"},
        {"objective": "weighted"},
        {"objective": "binary"},
    ],
    ids=str,
)
def test_options_about_labels_are_refused_by_name(option):
    with pytest.raises(VotesackError, match=next(iter(option))):
        routed(traffic(50), **option)


@pytest.mark.parametrize("selector", ["exhaustive", "greedy", "local-search", "stepwise", "stochastic"])
def test_other_selectors_find_the_router_too(selector):
    table = traffic(600, kind="grades")
    assert routed(table, inputs=["topic"], selector=selector).members == NAMES


def test_weights_decide_whose_mean_is_best():
    table = traffic(900)
    for topic, name in zip(["maths", "code"], NAMES, strict=False):
        assert routed(table.assign(w=np.where(table["topic"] == topic, 9, 1)), weights="w").members == [name]


def test_the_commands_speak_of_scores(cli, tmp_path):
    traffic(900, kind="grades").to_csv(votes := tmp_path / "votes.csv", index=False)
    saved = tmp_path / "ensemble.json"
    shown = cli("select", "--votes", votes, "--inputs", "topic", "--out", saved).out
    assert shown.startswith("Mean score on new examples")
    assert "ccuracy" not in shown
    assert "Mean score  7." in cli("evaluate", saved, votes).out
    assert [cli("evaluate", saved, votes, "--fail-under", least).code for least in (7, 9)] == [0, 1]
    assert cli("predict", saved, votes).out.splitlines()[:2] == [
        "prediction,member",
        "What m2 wrote on 0.,m2",
    ]


def test_an_experiment_compares_mean_scores_with_and_without_inputs(cli, tmp_path):
    traffic(900, kind="grades").to_csv(tmp_path / "votes.csv", index=False)
    pd.DataFrame({"name": NAMES, "cost": 1}).to_csv(tmp_path / "members.csv", index=False)
    config = {"members": "members.csv", "votes": "votes.csv", "holdout": 0.5, "mean_budget": 1}
    (path := tmp_path / "study.json").write_text(json.dumps(config | {"grid": {"inputs": [[], ["topic"]]}}))
    plain, informed = votesack.run(path, tmp_path / "out")
    assert 5.5 < plain.heldout_value < 6.5 < 7.5 < informed.heldout_value < 8.5
    assert informed.result.routes["topic"]["law"].first == {"m2": 1}
    shown = cli("run", path, "--out", tmp_path / "out").out
    assert f"{informed.heldout_value:.4g}" in shown
    assert "%" not in shown
    summary = cli("summary", tmp_path / "out").out
    assert f"{informed.heldout_value:.4g}" in summary
    assert "mean score, held out" in summary.lower()
    assert cli("report", tmp_path / "out").code == 0
