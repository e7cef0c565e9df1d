"""Where a reply stops being in its member's recorded form: a case on each side of every limit."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import votesack
from pools import assert_drivers_agree, chosen, sure_votes
from votesack import Answer

VOTES = sure_votes(400, (1.5,))


@cache
def recorded_from(low, high, whole=False):
    confidence = low + (high - low) * (VOTES["m0_confidence"].rank() - 1) / 399
    return chosen(VOTES.assign(m0_confidence=confidence.round() if whole else confidence)).ensemble


@pytest.mark.parametrize(
    ("recorded", "admitted", "refused"),
    [
        ((0, 1), [0, 1, -5e-5, 1.00005], [-0.001, 1.001]),
        ((0.4, 0.6), [0, 1], [-0.001, 1.001]),
        ((-3, 0), [-1000, 0, 5e-5], [0.001]),
        ((-0.5, -0.1), [-1000, 0], [0.001]),
        ((-2, 5), [-6, 0.5, 15], [-6.01, 15.01]),
        ((-0.5, 0.5), [-1.5, 1.5], [-1.51, 1.51]),
        ((0.5, 1.5), [0, 0.2, 4.5], [-0.001, 4.51]),
        ((2, 9), [0.5, 1], [27.1]),
        ((0.5, 99), [0.5], [298]),
        ((35, 99), [0, 1.5, 297], [0.5, 1, 298]),
        ((0, 99, True), [0, 1, 2.5], [0.5]),
        ((1, 2, True), [1, 6], [0.99, 6.1]),
        ((2, 5, True), [2], [0.5, 1]),
        ((0, 1, True), [0.5], [2]),
    ],
    ids=str,
)
def test_the_scale_of_confidences(recorded, admitted, refused):
    ensemble = recorded_from(*recorded)
    replies = pd.DataFrame({"m0": 1, "m0_confidence": [*admitted, *refused]})
    in_form = [not decision.problems for decision in ensemble.predict(replies, trace=True)]
    assert in_form == [True] * len(admitted) + [False] * len(refused)
    assert_drivers_agree(ensemble, replies)


def test_a_form_holds_the_shares_that_were_recorded():
    votes = VOTES.astype(float)
    votes.loc[:99, ["m0", "m0_confidence"]] = np.nan
    votes.loc[100:101, "m0_confidence"] = np.nan
    form = chosen(votes).ensemble.forms["m0"]
    assert (form.answered, form.with_confidence, form.with_probabilities, form.malformed) == pytest.approx(
        (0.75, 298 / 300, 0, 2 / 300)
    )


@pytest.mark.parametrize("detail", ["confidence", "probabilities"])
@pytest.mark.parametrize(
    ("bare", "is_reported", "is_deferred"),
    [(3, True, True), (5, False, True), (199, False, True), (200, False, False)],
)
def test_a_bare_label_is_reported_where_it_was_rare_and_deferred_where_it_was_the_exception(
    detail, bare, is_reported, is_deferred
):
    votes = sure_votes(400, (1.5,), seed=2, detail=detail)
    votes.iloc[:bare, 2:] = np.nan
    ensemble = chosen(votes, promise=0.4).ensemble
    decision = ensemble.decide(lambda name: "1", trace=True)
    assert (bool(decision.problems), decision.deferred) == (is_reported, is_deferred)
    assert_drivers_agree(ensemble, votes[bare - 1 : bare + 1])


@pytest.mark.parametrize(("blanks", "is_deferred"), [(3, True), (5, False)])
def test_a_blank_is_deferred_where_under_1_percent_of_the_recorded_rows_had_one(blanks, is_deferred):
    votes = sure_votes(400, (2, 2, 2), detail=None).astype(float)
    votes.loc[: blanks - 1, ["m0", "m1", "m2"]] = np.nan
    ensemble = chosen(votes, promise=0.5, objective="measured", include=["m0", "m1", "m2"]).ensemble
    reply = {name: [None if name == ensemble.order[0] else "1"] for name in ensemble.members}
    assert ensemble.predict(reply) == [None if is_deferred else "1"]


def is_free_text(truth, answers=None):
    votes = {"truth": list(truth), "m0": list(truth if answers is None else answers)}
    return chosen(votes, objective="measured").ensemble.forms["m0"].labels is None


def test_on_fewer_than_20_rows_any_label_is_in_form():
    assert [is_free_text(np.arange(rows) % 2) for rows in (19, 20)] == [True, False]


def test_labels_are_open_while_new_truths_still_turn_up():
    """Of 441 rows, a tenth of the square root may have a truth that no other row has."""
    usual = np.arange(441) % 2
    assert [is_free_text([*range(2, 2 + once), *usual[once:]]) for once in (2, 3)] == [False, True]


@pytest.mark.parametrize(("labels", "strays", "is_free"), [(10, 40, False), (11, 3, False), (11, 5, True)])
def test_over_ten_truths_are_closed_only_if_nine_tenths_of_the_mistakes_are_among_them(
    labels, strays, is_free
):
    truth = np.arange(220) % labels
    answers = [*[99] * strays, *(truth[strays:40] + 1) % labels, *truth[40:]]
    assert is_free_text(truth, answers) == is_free


def test_a_member_s_own_stray_labels_stay_in_form_until_they_are_free_text():
    truth = ["x", "y"] * 20
    ensemble = chosen({"truth": truth, "m0": ["unsure", *truth[1:]]}, objective="measured").ensemble
    assert ensemble.forms["m0"].labels == ["unsure", "x", "y"]
    assert [is_free_text(truth, ["z" * size, *truth[1:]]) for size in (2000, 2001)] == [False, True]


def test_a_reply_that_is_not_trusted_is_paid_for_all_the_same():
    for answer in (Answer("Rabat", 0.9, cost=7), Answer("1", 90, cost=7)):
        singly = recorded_from(0, 1).decide(lambda name, answer=answer: answer, trace=True)
        (batched,) = recorded_from(0, 1).decide_many(
            lambda name, rows, answer=answer: [answer], 1, trace=True
        )
        assert (singly.cost, batched.cost, len(singly.problems), len(batched.problems)) == (7, 7, 1, 1)


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (Answer("1", 0.9, cost=0), None),
        (Answer("1", 0.9, cost=-0.01), "cost is 0 or more"),
        (Answer("1", 0.9, cost=np.inf), "cost is 0 or more"),
        (Answer("1", 0.9, {"1": 1, "2": 0}), None),
        (Answer("1", 0.9, {"1": 1, "2": -0.01}), "not negative"),
        (Answer("1", 0.9, {"0": 0.334, "1": 0.334, "2": 0.334}), None),
        (Answer("1", 0.9, {"1": 0.7, "2": 0.5}), "sum to at most 1, not 1.2"),
        (Answer("1", 0.9, {"1": 0.7, 1: 0.5}), "sum to at most 1, not 1.2"),
        (Answer("1", "0.9"), "are numbers"),
    ],
)
def test_the_limits_of_an_answer_s_figures(answer, complaint):
    ensemble = recorded_from(0, 1)
    assert ensemble.decide(lambda name: answer, on_error="abstain") == (None if complaint else "1")
    if complaint:
        with pytest.raises(votesack.VotesackError, match=complaint):
            ensemble.decide(lambda name: answer)
