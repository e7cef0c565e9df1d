"""Replies that are not in the form that was recorded."""

import io
import json
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import as_open, assert_drivers_agree, chosen, names_in, sure_votes
from votesack import Answer

SKILLS = (1.0, 1.3, 1.6, 2.0)
VOTES, NEW = sure_votes(3000, SKILLS), sure_votes(1500, SKILLS, seed=1)
CONFIDENCES = [f"{name}_confidence" for name in names_in(VOTES)]
SCALES = {
    "fraction": lambda sure: sure,
    "percent": lambda sure: 100 * sure,
    "log probability": np.log,
}


@cache
def cascade(scale="fraction", **options):
    return chosen(on_scale(VOTES, scale), costs=[1, 2, 4, 8], mean_budget=5, **options).ensemble


def on_scale(votes, scale):
    return votes.assign(**SCALES[scale](votes[CONFIDENCES]))


def test_the_form_is_saved_and_shown(cli, tmp_path):
    VOTES.to_csv(tmp_path / "votes.csv", index=False)
    shown = cli(
        "select", "--votes", tmp_path / "votes.csv", "--no-estimate", "--out", tmp_path / "e.json"
    ).out
    form = json.loads((tmp_path / "e.json").read_text())["forms"]["m3"]
    assert form["labels"] == ["0", "1", "2"]
    assert (form["with_confidence"], form["with_probabilities"]) == (1, 0)
    assert [form["confidences"][end] for end in ("low", "high")] == pytest.approx(
        VOTES["m3_confidence"].agg(["min", "max"]).tolist()
    )
    assert f"a label and a confidence from {form['confidences']['low']:.3g} to 1" in shown
    assert "The labels are '0', '1', '2'" in shown


@pytest.mark.parametrize("served", SCALES)
@pytest.mark.parametrize("recorded", SCALES)
def test_a_confidence_on_another_scale_is_reported_and_never_answered_under_a_promise(recorded, served):
    decisions = cascade(recorded, promise=0.95).predict(on_scale(NEW, served), trace=True)
    answered = np.mean([not decision.deferred for decision in decisions])
    with_problems = np.mean([bool(decision.problems) for decision in decisions])
    if recorded == served:
        assert (answered > 0.3, with_problems) == (True, 0)
    else:
        assert (answered < 0.002, with_problems > 0.998) == (True, True)


def test_an_untrusted_confidence_leaves_a_bare_label():
    in_percent = cascade().predict(on_scale(NEW, "percent"), trace=True)
    bare = cascade().predict(NEW.drop(columns=CONFIDENCES), trace=True)
    assert [(one.label, one.confidence) for one in in_percent] == [
        (one.label, one.confidence) for one in bare
    ]
    assert "gave no confidence" in bare[0].problems[0]
    assert_drivers_agree(cascade(promise=0.95), on_scale(NEW.head(50), "percent"))


def test_a_strange_label_is_no_answer():
    first = cascade().order[0]
    decision = cascade().decide(lambda name: Answer("Rabat" if name == first else "2", 0.99), trace=True)
    assert decision.label == "2"
    assert decision.problems == [
        f"'{first}' answered 'Rabat', which is none of '0', '1', '2'; it counts as no answer."
    ]
    assert cascade().decide(lambda name: "Rabat") is None


def test_free_text_may_be_anything():
    ensemble = chosen(as_open(VOTES.head(300))).ensemble
    decision = ensemble.decide(lambda name: Answer("Rabat", 0.9), trace=True)
    assert (decision.label, decision.problems) == ("Rabat", [])


def test_probabilities_for_other_labels_are_not_trusted():
    ensemble = chosen(sure_votes(1000, SKILLS, detail="probabilities")).ensemble
    decision = ensemble.decide(lambda name: Answer("1", probabilities={"A": 0.1, "B": 0.9}), trace=True)
    assert decision.label == "1"
    assert "no probabilities for its labels" in decision.problems[0]


def test_a_rule_that_ignores_confidences_takes_any():
    ensemble = chosen(VOTES, evidence="labels").ensemble
    assert ensemble.decide(lambda name: Answer("1", 97), trace=True).problems == []


def test_each_member_is_warned_of_once(tmp_path):
    cascade().save(tmp_path / "e.json")
    ensemble = votesack.load(tmp_path / "e.json")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for confidence in (70, 80, 90):
            asked = ensemble.decide(lambda name, sure=confidence: Answer("1", sure), trace=True).asked
    assert [str(warning.message).split("'")[1] for warning in caught] == asked


@pytest.mark.filterwarnings("always")
def test_predict_and_evaluate_name_the_member(cli, tmp_path):
    first = cascade().order[0]
    cascade().save(saved := tmp_path / "e.json")
    NEW.assign(**{f"{first}_confidence": 97}).to_csv(new := tmp_path / "new.csv", index=False)
    predicted = cli("predict", saved, new, "--trace")
    assert f"warning: '{first}' gave the confidence 97" in predicted.err
    assert pd.read_csv(io.StringIO(predicted.out))["problems"].str.contains(f"'{first}' gave").all()
    evaluated = cli("evaluate", saved, new, "--fail-on-drift")
    assert f"{first}: malformed replies rose from 0.0% to 100.0%" in evaluated.out
    assert evaluated.code == 1


def test_the_member_is_the_best_of_those_who_gave_the_label():
    ensemble = chosen(VOTES, evidence="labels", include=names_in(VOTES), quorum=4).ensemble
    answers = {"m0": "1", "m1": "1", "m2": "1", "m3": "2"}
    assert ensemble.decide(answers.get, trace=True).member == "m2"
    assert ensemble.decide(lambda name: None, trace=True).member is None


@pytest.mark.parametrize("top", [5, 10, 100])
def test_a_fraction_is_no_rating_or_percentage_although_a_1_was_recorded(top):
    votes = VOTES.assign(**(VOTES[CONFIDENCES] * top).round())
    votes.loc[0, CONFIDENCES], votes.loc[1, CONFIDENCES] = 1, 0.9
    ensemble = chosen(votes).ensemble
    assert "gave the confidence 0.8" in ensemble.decide(lambda name: Answer("1", 0.8), trace=True).problems[0]
    assert ensemble.decide(lambda name: Answer("1", 1), trace=True).problems == []


@pytest.mark.parametrize("options", [{"groups": "question"}, {}])
def test_free_text_stays_free_where_questions_are_repeated(options):
    once = as_open(VOTES.head(100))
    ensemble = chosen(pd.concat([once.assign(question=once.index)] * 3), **options).ensemble
    assert ensemble.decide(lambda name: Answer("Rabat", 0.9)) == "Rabat"


def test_a_few_questions_in_many_samples_are_no_set_of_labels():
    once = as_open(VOTES.head(8))
    ensemble = chosen(pd.concat([once.assign(question=once.index)] * 20), groups="question").ensemble
    assert ensemble.decide(lambda name: Answer("Rabat", 0.9)) == "Rabat"


def test_many_classes_are_a_set_of_labels():
    assert chosen(sure_votes(1000, SKILLS, labels=30)).ensemble.decide(lambda name: "Rabat") is None


def test_one_odd_cell_switches_no_check_off():
    votes = VOTES.head(300).astype(float)
    votes.loc[0, "truth"], votes.loc[1, CONFIDENCES] = 7, np.nan
    with warnings.catch_warnings(action="error"):
        ensemble = chosen(votes, promise=0.8).ensemble
    assert "which is none of" in ensemble.decide(lambda name: Answer("Rabat", 0.9), trace=True).problems[0]
    assert "gave no confidence" in ensemble.decide(lambda name: "1", trace=True).problems[0]


@pytest.mark.parametrize(("refusals", "is_reported"), [(1, True), (300, False)])
def test_an_undeclared_label_is_reported_unless_such_answers_were_usual(refusals, is_reported):
    votes = VOTES.astype(dict.fromkeys(names_in(VOTES), str))
    votes.loc[: refusals - 1, names_in(VOTES)] = "I cannot say"
    ensemble = chosen(votes, labels=["0", "1", "2"]).ensemble
    assert bool(ensemble.decide(lambda name: Answer("Rabat", 0.9), trace=True).problems) == is_reported


def test_odd_replies_at_their_recorded_rate_are_no_drift():
    votes = VOTES.copy()
    votes.loc[::120, CONFIDENCES] = np.nan
    found = chosen(votes, quorum=4).ensemble.evaluate(votes)
    assert "On 25 of the examples" in found.notes[0]
    assert found.drift == []
