"""The quorum, the last resort and the deferral, around a third party's policy that has only `step`."""

import asyncio
from functools import partial
from itertools import product

import pytest

import votesack
from pools import answer_in
from votesack import Answer, plugin

NAMES = list("abcd")


class Escalating(plugin.Rule):
    """b decides with its own confidence. If b is blank, d does; if b says "pass", nobody does."""

    kind: str = "escalating"

    def bind(self, panel):
        return EscalatingPolicy(panel)


class EscalatingPolicy(plugin.Policy):
    def step(self, answers):
        assert list(answers) in ([], ["b"], ["b", "d"]), "it was shown an answer that it did not ask for"
        if not answers:
            return plugin.Ask(["b"])
        *_, last = answers.values()
        if last.label is None and len(answers) == 1:
            return plugin.Ask(["d"])
        return plugin.Verdict(None if last.label == "pass" else last.label, last.confidence)


def ensemble_with(threshold=False, rule=None, **parts):
    if threshold is not False:
        parts["promise"] = votesack.Promise(
            accuracy=0.9, threshold=threshold, coverage=1, examples=9, curve=[]
        )
    return votesack.Ensemble(
        format_version=2,
        members=NAMES,
        costs=[1, 2, 4, 8],
        priority=NAMES,
        order=NAMES,
        rule=rule or Escalating(),
        **parts,
    )


def decided(ensemble, labels, confidence=None):
    """The decision on one row, once every driver has given the same. A dash is a blank."""
    row = {name: None if label == "-" else label for name, label in zip(NAMES, labels, strict=True)}
    row |= {f"{name}_confidence": confidence for name in NAMES if confidence and row[name]}
    ask = partial(answer_in, row)
    table = {"id": [1]} | {title: [value] for title, value in row.items()}
    decision = ensemble.decide(ask, trace=True)
    assert ensemble.predict(table, trace=True) == [decision]
    assert ensemble.decide_many(lambda name, _: [ask(name)], 1, trace=True) == [decision]
    assert asyncio.run(ensemble.adecide(ask, parallel=True, trace=True)) == decision
    assert ensemble.predict(table) == [ensemble.decide(ask)] == [decision.label]
    found = ensemble.evaluate(table)
    assert (found.coverage, found.mean_cost) == (decision.label is not None, decision.cost)
    return decision


@pytest.mark.parametrize(
    ("quorum", "labels", "label", "asked"),
    [
        (None, "yxyy", "x", "b"),
        (2, "yxyy", "x", "ba"),
        (3, "yxyy", "x", "bac"),
        (3, "-xyy", "x", "bacd"),
        (3, "-x-y", None, "bacd"),
        (2, "y-yx", "x", "bda"),
        (2, "y-y-", None, "bd"),
        (3, ["y", "pass", "y", "y"], None, "b"),
    ],
)
def test_a_quorum_asks_just_enough_members_and_keeps_the_rule_s_label(quorum, labels, label, asked):
    decision = decided(ensemble_with(quorum=quorum), labels, 0.8)
    assert (decision.label, "".join(decision.asked), decision.deferred) == (label, asked, False)
    assert decision.confidence == (0.8 if label else None)


@pytest.mark.parametrize(
    ("labels", "label", "asked"), [("y-x-", "y", "bda"), ("--x-", "x", "bdac"), ("----", None, "bdac")]
)
def test_every_driver_and_evaluate_run_the_last_resort(labels, label, asked):
    decision = decided(ensemble_with(), labels)
    assert (decision.label, "".join(decision.asked)) == (label, asked)


def test_a_session_wants_at_once_all_who_are_missing_from_the_quorum():
    session = ensemble_with(quorum=3).session()
    session.tell("b", "x")
    assert session.wanted == ["a", "c"]
    session.tell("c", None)
    session.tell("a", "y")
    assert session.wanted == ["d"]


@pytest.mark.parametrize("quorum", [2, 3, 4])
def test_a_quorum_changes_a_vote_only_where_too_few_answer(quorum):
    plain, quorate = (ensemble_with(rule=votesack.plugin.Vote(), quorum=size) for size in (None, quorum))
    for labels in product("xy-", repeat=4):
        expected = plain.decide(dict(zip(NAMES, (label.strip("-") for label in labels), strict=True)).get)
        assert decided(quorate, labels).label == (expected if 4 - labels.count("-") >= quorum else None)


@pytest.mark.parametrize(
    ("threshold", "confidence", "label"),
    [(0.8, 0.81, "x"), (0.8, 0.8, "x"), (0.8, 0.79, None), (0.0, None, None), (None, 1.0, None)],
)
def test_a_promise_defers_below_its_threshold_and_still_tells_the_confidence(threshold, confidence, label):
    decision = decided(ensemble_with(threshold), "yxyy", confidence)
    assert (decision.label, decision.deferred, decision.confidence) == (label, label is None, confidence)
    assert decision.member == (label and "b")


def test_the_answers_that_fill_a_quorum_count_toward_the_promised_confidence():
    calibration = {
        "intercept": 0,
        "slope": 0,
        "agreeing": dict.fromkeys(NAMES, 1),
        "disagreeing": dict.fromkeys(NAMES, -1),
        "by_label": {},
        "mistakes": [],
    }
    ensemble = ensemble_with(0.8, quorum=2, calibration=calibration)
    agreed, disputed, alone = (decided(ensemble, labels) for labels in ("xxyy", "yxxx", "-x--"))
    assert (agreed.label, agreed.confidence) == ("x", pytest.approx(0.880797))
    assert (disputed.deferred, disputed.confidence) == (True, 0.5)
    assert (alone.deferred, alone.confidence) == (True, None)


def test_a_call_that_fails_while_the_quorum_is_filled_defers():
    ensemble = ensemble_with(0.5, quorum=2)

    def ask(name):
        if name == "a":
            raise ConnectionError
        return Answer("x", 0.9)

    options = {"on_error": "abstain", "trace": True}
    decision = ensemble.decide(ask, **options)
    assert (decision.label, decision.deferred, decision.asked) == (None, True, ["b", "a", "c"])
    assert ensemble.decide_many(lambda name, _: [ask(name)], 1, **options) == [decision]


def test_outcomes_keep_a_deferred_decision_but_it_is_not_counted_right():
    votes = {"truth": ["x", "x"], "b_confidence": [0.9, 0.6]} | {name: ["x", "x"] for name in NAMES}
    ensemble, pool = ensemble_with(0.8), votesack.read_pool({"name": NAMES}, votes)
    outcomes = ensemble.outcomes(pool)
    assert (outcomes.decisions == outcomes.truth).tolist() == [True, True]
    assert ensemble.right_on(pool).tolist() == [True, False]
