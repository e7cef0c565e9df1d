"""Third parties' rules, and results whose served rule is not the scored one."""

import json

import numpy as np
import pandas as pd
import pytest

import votesack
from votesack.errors import VotesackError

VOTES = {"truth": list("xxxxy") * 4, "a": list("xxxxx") * 4, "b": list("xxyyy") * 4, "c": list("yzxxy") * 4}
POOL = votesack.read_pool({"name": list("abc")}, VOTES)


class Last(votesack.plugin.Rule):
    kind: str = "last"
    suffix: str = ""

    def bind(self, panel):
        policy = LastPolicy(panel)
        policy.suffix = self.suffix
        return policy


class LastPolicy(votesack.plugin.Policy):
    def step(self, answers):
        name = self.panel.priority[-1]
        return (
            votesack.plugin.Verdict(answers[name].label + self.suffix)
            if answers
            else votesack.plugin.Ask([name])
        )


class Serving(votesack.plugin.Objective):
    """Scores the least accurate member alone, and serves the given rule, if any."""

    kind: str = "serving"
    rule: votesack.plugin.Rule | None = None

    def bind(self, pool):
        class Scorer(votesack.plugin.Scorer):
            basis = "measured"

            def error(self, members):
                return 1 - pool.accuracy[list(members)].min() if len(members) == 3 else 1.0

        if self.rule:
            Scorer.rule = lambda _, members: self.rule
        return Scorer(pool)


def test_a_rule_is_stored_as_its_kind_and_options(tmp_path):
    ensemble = votesack.Ensemble.of(POOL, [0, 1], Last(suffix="!"))
    ensemble.save(path := tmp_path / "ensemble.json")
    stored = json.loads(path.read_text())
    assert (stored["format_version"], stored["rule"]) == (4, {"kind": "last", "suffix": "!"})
    with pytest.raises(VotesackError, match="needs the plugin that provides the rule 'last'"):
        votesack.load(path)
    assert votesack.load(path, rules=[Last]).predict({"a": ["p"], "b": ["q"]}) == ["q!"]


def test_a_subclass_of_vote_keeps_its_fields_or_is_refused(tmp_path):
    class Borrowing(votesack.plugin.Vote):
        quorum: int = 2

    class Own(Borrowing):
        kind: str = "own"

    with pytest.raises(VotesackError, match="give it a `kind` of its own"):
        votesack.Ensemble.of(POOL, [0], Borrowing()).save(tmp_path / "ensemble.json")
    votesack.Ensemble.of(POOL, [0], Own(quorum=3)).save(tmp_path / "ensemble.json")
    assert votesack.load(tmp_path / "ensemble.json", rules=[Own]).rule == Own(quorum=3)


def test_a_result_says_when_its_rule_is_not_the_scored_one():
    note = votesack.select(POOL, objective=Serving()).notes[0]
    for fact in ("not what was scored", "plurality", "100.00%", "60.00%", "not the objective's own"):
        assert fact in note
    served = votesack.select(POOL, objective=Serving(rule=Last()))
    assert not any("not what was scored" in note for note in served.notes)
    assert served.estimate.accuracy < served.estimate.best_single.accuracy


def test_a_provider_without_a_rule_is_not_served_in_silence():
    pool = {"name": list("abc"), "accuracy": [0.8] * 3}
    noted = [
        any("not what was scored" in note for note in votesack.select(pool, objective=objective).notes)
        for objective in (
            "binary",
            {"kind": "binary", "ties": "win"},
            {"kind": "multiclass", "provider": "cdf"},
        )
    ]
    assert noted == [False, True, True]


def test_an_experiment_scores_and_stores_a_third_party_s_rule(write, tmp_path, caplog):
    pd.DataFrame(VOTES).to_csv(tmp_path / "votes.csv")
    config = {
        "members": write("name\na\nb\nc"),
        "votes": tmp_path / "votes.csv",
        "objective": Serving(rule=Last()),
    }
    (run,) = votesack.run(config, tmp_path / "out")
    assert run.measured_accuracy == 0.6
    assert votesack.load_runs(tmp_path / "out", rules=[Last]) == [run]
    assert votesack.load_runs(tmp_path / "out") == []
    assert "the rule 'last'" in caplog.text


@pytest.mark.parametrize(
    "step", [votesack.plugin.Ask([]), votesack.plugin.Ask(["z"]), votesack.plugin.Ask(["a"]), "x"]
)
def test_a_policy_that_would_never_end_gets_a_message(step, monkeypatch):
    monkeypatch.setattr(LastPolicy, "step", lambda *_: step)
    with pytest.raises(VotesackError, match="must give a Verdict"):
        votesack.Ensemble.of(POOL, [0], Last()).decide(lambda name: "x")


def test_a_session_can_be_driven_by_hand():
    session = votesack.Ensemble.of(POOL, [0, 1, 2], votesack.plugin.Vote(ties="lose")).session()
    assert session.wanted == ["a", "b"]
    with pytest.raises(VotesackError, match="'c' is not wanted"):
        session.tell("c", "x")
    session.tell("b", "x")
    with pytest.raises(VotesackError, match="no decision yet"):
        _ = session.label
    session.tell("a", "x")
    assert (session.wanted, session.label) == ([], "x")


class Proposing(votesack.plugin.Selector):
    kind: str = "proposing"
    call: str

    def run(self, search):
        eval(self.call, {"search": search, "np": np})
        return votesack.plugin.Stop("done")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("search.consider({0, 1})", "give a list of positions"),
        ("search.consider(np.array([True, False, True]))", "give a list of positions"),
        ("search.consider(['a'])", "give a list of positions"),
        ("search.consider([-1])", "the pool has 3 members"),
        ("search.consider([])", "empty"),
        ("search.consider_each([0], np.array([0, 1]))", "repeats a member"),
        ("search.consider_each([0, 0], np.array([1]))", "repeats a member"),
        ("search.consider_each([0], np.array([-1]))", "not in the pool"),
    ],
)
def test_a_faulty_proposal_gets_a_clear_error(call, message):
    with pytest.raises(VotesackError, match=message):
        votesack.select(POOL, objective="measured", selector=Proposing(call=call))


def test_a_capability_is_not_guessed_from_a_name():
    class Plain(votesack.plugin.Scorer):
        def error(self, members):
            return 0.5

    class Named(Plain):
        bound = 0.9

        def prove(self):
            raise AssertionError

    class Undeclared(Plain):
        def bound(self, chosen, candidates, seats):
            return 0.0

    class Declared(Undeclared):
        capabilities = (votesack.plugin.Bounding,)

    offers = [
        bool(scorer(POOL).offered(votesack.plugin.Bounding)) for scorer in (Named, Undeclared, Declared)
    ]
    assert (offers, Named(POOL).offered(votesack.plugin.Proving)) == ([False, False, True], None)
