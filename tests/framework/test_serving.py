import json
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack
from votesack import Ensemble, VotesackError, testing
from votesack.plugin import Vote
from votesack.testing.checks import assert_serves_alike

FIXTURES = Path(__file__).parent.parent / "fixtures"
LABELS = ["c0", "c1", "c2"]
OBJECTIVES = ["binary", {"kind": "multiclass", "classes": 3}, "measured", "weighted"]


@st.composite
def ensembles(draw):
    """Any vote at all. Small whole weights make ties and exact margins common."""
    names = [f"m{place}" for place in range(draw(st.integers(1, 4)))]
    weight = st.integers(-2, 3).map(float)
    labels = LABELS[: draw(st.sampled_from([0, 2, 3]))]
    row = st.lists(weight, min_size=len(labels), max_size=len(labels))
    rule = Vote(
        ties=draw(st.sampled_from(["most-accurate", "lose"])),
        weights=draw(st.none() | st.fixed_dictionaries(dict.fromkeys(names, weight))),
        labels=labels,
        bias=draw(row),
        tables={name: [draw(row) for _ in labels] for name in names if labels},
        closed=bool(labels) and draw(st.booleans()),
    )
    priority, order = (list(draw(st.permutations(names))) for _ in range(2))
    return Ensemble(
        format_version=1, members=names, costs=[1] * len(names), priority=priority, order=order, rule=rule
    )


def plain_decision(ensemble, answers):
    rule = ensemble.rule
    cast = {
        name: answer
        for name, answer in answers.items()
        if answer and (answer in rule.labels or not rule.closed)
    }
    scores = Counter(dict(zip(rule.labels, rule.bias, strict=True)))
    for name, label in cast.items():
        if label in rule.labels:
            scores.update(dict(zip(rule.labels, rule.tables[name][rule.labels.index(label)], strict=True)))
        else:
            scores[label] += rule.weights[name] if rule.weights else 1
    tied = [label for label in scores if scores[label] == max(scores.values())]
    if not cast or (rule.ties == "lose" and len(tied) > 1):
        return None
    return next((cast[name] for name in ensemble.priority if cast.get(name) in tied), tied[0])


@given(ensembles())
def test_predict_and_early_exit_match_the_plain_rule_on_every_row(ensemble):
    rows = list(product([*LABELS, "new", ""], repeat=len(ensemble.members)))
    columns = dict(zip(ensemble.members, zip(*rows, strict=True), strict=True))
    expected = [plain_decision(ensemble, dict(zip(ensemble.members, row, strict=True))) for row in rows]
    assert ensemble.predict(columns) == expected
    assert (
        ensemble.decide_many(lambda name, wanted: [columns[name][row] for row in wanted], len(rows))
        == expected
    )


@given(ensembles())
def test_a_session_asks_and_decides_as_the_batch_does(tmp_path, ensemble):
    rows = list(product([*LABELS, "new", "newer", ""], repeat=len(ensemble.members)))
    assert_serves_alike(ensemble, dict(zip(ensemble.members, zip(*rows, strict=True), strict=True)), tmp_path)


@given(ensembles())
def test_no_tally_is_skipped_that_could_have_been_final(ensemble):
    tally = ensemble.service.policy._tally
    codes = np.array(list(product(range(-1, 4), repeat=len(ensemble.members)))).T
    sway = np.cumsum(tally.sway[:, np.newaxis] * (codes >= 0), axis=0)
    for asked, needed in enumerate(tally.sway_needed):
        assert (sway[asked, tally.outcome(codes[: asked + 1])[1]] >= needed).all()


@given(ensembles(), st.data())
def test_many_distinct_labels_change_nothing(ensemble, data):
    rows = [{name: f"{row}-{data.draw(st.integers(0, 1))}" for name in ensemble.members} for row in range(25)]
    columns = {name: [row[name] for row in rows] for name in ensemble.members}
    assert ensemble.predict(columns) == [plain_decision(ensemble, row) for row in rows]


@given(st.data(), testing.pools(max_size=4), st.sampled_from(OBJECTIVES))
def test_saving_and_loading_changes_nothing(tmp_path, data, pool, objective):
    votes, new = (data.draw(testing.votes(pool["name"])) for _ in range(2))
    ensemble = votesack.select(pool, votes=votes, objective=objective, estimate=False).ensemble
    ensemble.save(tmp_path / "ensemble.json")
    loaded = votesack.load(tmp_path / "ensemble.json")
    assert (loaded.model_dump(), loaded.predict(new)) == (ensemble.model_dump(), ensemble.predict(new))


@given(
    st.data(), testing.pools(max_size=5), st.sampled_from(["weighted", {"kind": "measured", "ties": "lose"}])
)
def test_the_served_rule_is_the_scored_one(data, pool, objective):
    votes = data.draw(testing.votes(pool["name"]))
    result = votesack.select(pool, votes=votes, objective=objective, estimate=False)
    right = [
        twins.plurality_credit([answer], truth)
        for answer, truth in zip(result.ensemble.predict(votes), votes["truth"], strict=True)
    ]
    assert sum(right) / len(right) == pytest.approx(result.accuracy)
    assert result.accuracy >= result.best_single.accuracy - 1e-12

    spent, cost_of = [], dict(zip(pool["name"], pool["cost"], strict=True))
    for row in range(len(right)):
        result.ensemble.decide(lambda name, row=row: spent.append(cost_of[name]) or votes[name][row])
    assert sum(spent) / len(right) == pytest.approx(result.expected_cost)


def test_decide_asks_the_cheap_first_and_stops():
    result = votesack.select({"name": list("abc"), "cost": [9, 1, 2], "accuracy": [0.8] * 3})
    asked = []
    assert result.ensemble.decide(lambda name: asked.append(name) or 1.0) == "1"
    assert asked == ["b", "c"]
    assert result.expected_cost == pytest.approx(3 + 9 * 2 * 0.8 * 0.2)
    assert result.ensemble.decide(lambda name: None) is None


def test_points_are_served_by_their_disc(write):
    pool = {"name": list("abc"), "accuracy": [0.6, 0.7, 0.8]}
    ensemble = votesack.score(
        pool, list("abc"), objective={"kind": "spatial", "diameter": 2, "width": 50}
    ).ensemble
    votes = write("a_x,a_y,b_x,b_y,c_x,c_y\n0,0,1,1,9,9\n0,0,5,5,9,9\n,,,,,\n")
    assert ensemble.predict(votes) == [(0.5, 0.5), (9, 9), None]
    assert ensemble.decide({"a": (0, 0), "b": (4, 4), "c": None}.get) == (4, 4)


def test_a_format_1_file_still_loads():
    ensemble = votesack.load(FIXTURES / "ensemble-format-1.json")
    votes = {"a": ["cat", "dog", "eel", ""], "b": ["cat", "cat", "eel", ""], "c": ["dog", "dog", "", ""]}
    assert ensemble.predict(votes) == ["cat", "dog", "eel", None]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda document: document.update(format_version=99, novelty=1), "format 99, newer than"),
        (lambda document: document.pop("format_version"), "not a saved ensemble"),
        (lambda document: document["order"].pop(), "damaged: .*same members"),
        (lambda document: document["rule"].pop("ties"), "damaged: rule.ties: is required"),
        (lambda document: document["rule"]["tables"]["a"][0].pop(), "damaged: .*an entry each"),
        (lambda document: document["rule"]["weights"].update(a=float("nan")), "damaged: .*weights.a"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(write, damage, message):
    document = json.loads((FIXTURES / "ensemble-format-1.json").read_text())
    damage(document)
    with pytest.raises(VotesackError, match=message):
        votesack.load(write(json.dumps(document), "ensemble.json"))


def test_select_then_predict_on_the_command_line(cli, write, tmp_path):
    members, saved = write("name,accuracy\na,0.8\nb,0.8\nc,0.8\n"), tmp_path / "ensemble.json"
    assert cli("select", members, "--out", saved).code == 0
    votes = write("id,C,B,A\n1,x,y,x\n,,,\n3,=1+1,=1+1,\n4,-1,-1,\n", "new.csv")
    assert cli("predict", saved, votes).out == 'prediction\nx\n""\n\'=1+1\n-1\n'
    assert json.loads(cli("predict", saved, votes, "--json").out) == ["x", None, "=1+1", "-1"]
    padded = cli("predict", saved, write("a,b,c\nx,x,y\n,,\n", "padded.csv"), "--json")
    assert (json.loads(padded.out), "its last row has no answer" in padded.err) == (["x", None], True)
    long = write("task,worker,label\nt2,a,x\nt1,c,y\nt2,b,x\nt3,z,x\n", "long.csv")
    assert cli("predict", saved, long).out == "task,prediction\nt2,x\nt1,y\nt3,\n"
    assert "no row for" in cli("predict", saved, write("task,worker,label\nt,A,x\n", "long.csv")).err
    assert "is not a saved ensemble" in cli("select", members, "--out", members).err


def test_an_answer_with_probabilities_alone_gives_its_likeliest_label():
    ensemble = votesack.select({"name": ["a"], "accuracy": [0.8]}).ensemble
    chances = {"x": 0.2, "y": 0.8}
    assert ensemble.decide(lambda name: votesack.Answer(None, probabilities=chances)) == "y"
    assert ensemble.decide(lambda name: votesack.Answer("x", probabilities=chances)) == "x"


@pytest.mark.parametrize("part", [{"valid": ["x"]}, {"match": "loose"}, {"quorum": 2}])
def test_an_ensemble_on_points_takes_nothing_that_is_about_labels(part):
    objective = {"kind": "spatial", "diameter": 2, "width": 50}
    ensemble = votesack.score({"name": ["a"], "accuracy": [0.8]}, ["a"], objective=objective).ensemble
    with pytest.raises((ValueError, votesack.VotesackError), match="do not apply to points"):
        votesack.Ensemble(**ensemble.model_dump() | part)
