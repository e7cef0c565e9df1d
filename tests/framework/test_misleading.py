"""Tables on which a result would mean something else than its reader thinks."""

import numpy as np
import pytest

import votesack
from pools import chosen, sure_votes

VOTES = sure_votes(600, detail=None)


def notes_on(votes, **options):
    return " ".join(chosen(votes, **options).notes)


@pytest.mark.parametrize("options", [{}, {"mean_budget": 2}], ids=["vote", "cascade"])
def test_marks_are_not_learned_from_as_votes(options):
    marks = VOTES.eq(VOTES["truth"], axis=0).astype(int)
    with pytest.raises(votesack.VotesackError, match="every truth is '1'"):
        chosen(marks, **options)
    assert "every truth is '1'" in notes_on(marks, objective="measured")


def test_a_rule_that_is_no_better_than_a_constant_is_noted():
    assert "Always answering '0'" in notes_on(
        sure_votes(600, (0.2, 0.2), 2, detail=None, shares=[0.97, 0.03])
    )
    assert "Always answering" not in notes_on(VOTES)


def test_a_price_that_the_recorded_calls_contradict_is_noted():
    bills = np.random.default_rng(0).exponential(2, len(VOTES))
    assert "'m2' 20 against 2" in notes_on(VOTES.assign(m2_cost=2), costs=[1, 1, 20], mean_budget=3)
    assert "against" not in notes_on(VOTES.assign(m2_cost=bills), costs=[1, 1, 2], mean_budget=3)


@pytest.mark.parametrize(
    ("blank", "share"),
    [(VOTES.index >= 120, "80%"), (VOTES.index % 5 > 0, "80%"), (VOTES.index < 60, "10%")],
)
def test_a_member_that_was_not_run_on_every_row_is_noted(blank, share):
    assert f"blank on many rows: 'm2' on {share}" in notes_on(VOTES.assign(m2=VOTES["m2"].mask(blank)))


def test_a_few_refusals_are_not_noted():
    assert "blank" not in notes_on(VOTES.assign(m2=VOTES["m2"].mask(VOTES.index % 10 == 0)))


def test_loose_matching_keeps_declared_truths_apart_and_notes_the_others():
    versions = VOTES.replace({0: "3.1", 1: "3.10", 2: "3.2"})
    assert "count as one label" in notes_on(versions, match="loose")
    declared = chosen(versions, match="loose", labels=["3.1", "3.10", "3.2"])
    assert declared.accuracy == chosen(VOTES).accuracy
    assert "would count them right" not in " ".join(declared.notes)


def test_a_partly_run_member_is_named_beside_others_that_have_some_blanks():
    votes = VOTES.astype(float)
    votes.loc[::8, ["m0", "m1", "m2"]] = np.nan
    votes.loc[votes.index % 5 > 0, "m2"] = np.nan
    assert "blank on many rows: 'm2' on 8" in notes_on(votes)


def test_rows_that_alternate_are_calibrated_on_both_labels():
    votes = sure_votes(20_400, labels=2)
    votes = votes.iloc[np.argsort(votes.groupby("truth").cumcount() * 2 + votes["truth"])].head(20_000)
    new = sure_votes(4000, labels=2, seed=1)
    decisions = chosen(votes, mean_budget=1.5).ensemble.predict(new, trace=True)
    for label in (0, 1):
        said = np.array([decision.label == str(label) for decision in decisions])
        confidence = np.array([decision.confidence for decision in decisions])[said].mean()
        assert confidence == pytest.approx(np.mean(new["truth"][said] == label), abs=0.03)


def test_a_quorum_is_paid_for():
    result = votesack.select({"name": list("abcde"), "accuracy": [0.8] * 5}, quorum=5)
    assert result.expected_cost == 5


def test_a_frontier_has_only_ensembles_that_reach_the_quorum():
    results = votesack.frontier({"name": ["m0", "m1", "m2"], "cost": [1, 2, 3]}, votes=VOTES, quorum=2)
    assert min(len(result.members) for result in results) == 2
