"""What users stored with a release opens whole. The fixtures stand for their files: never regenerate them."""

import json
import pickle
from dataclasses import astuple
from pathlib import Path

import pandas as pd
import pytest

import votesack
from pools import answer_in, assert_drivers_agree

FIXTURES = Path(__file__).parents[1] / "fixtures"


def each_of_format(version):
    paths = sorted(FIXTURES.glob(f"ensembles-format-{version}/*"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def recorded_in(version):
    return json.loads((FIXTURES / f"decisions-format-{version}.json").read_text())


@pytest.fixture(params=["as stored", "saved again", "pickled"])
def ensemble(request, path, tmp_path):
    loaded = votesack.load(path)
    if request.param == "as stored":
        return loaded
    loaded.save(again := tmp_path / "again.json")
    stored = json.loads(again.read_text())
    assert (stored["format_version"], list(stored)) == (4, list(votesack.Ensemble.model_fields))
    copy = votesack.load(again) if request.param == "saved again" else pickle.loads(pickle.dumps(loaded))
    assert copy == loaded
    return copy


def assert_as_recorded(decisions, recorded):
    for decision, expected in zip(decisions, recorded, strict=True):
        label, confidence, *rest = astuple(decision)[: len(expected)]
        assert [label, pytest.approx(confidence), *rest] == expected


@each_of_format(1)
def test_each_kind_of_format_1_ensemble_decides_as_it_did(ensemble, path):
    votes, recorded = recorded_in(1)["votes"], recorded_in(1)[path.stem]
    assert json.loads(json.dumps(ensemble.predict(votes))) == recorded["decisions"]
    for row, expected in enumerate(recorded["asked"]):
        asked = []
        decision = ensemble.decide(lambda name, row=row, asked=asked: asked.append(name) or votes[name][row])
        assert (decision, "".join(asked)) == (recorded["decisions"][row], expected)


@each_of_format(2)
def test_each_kind_of_format_2_ensemble_decides_as_it_did(ensemble, path):
    recorded = recorded_in(2)
    assert_drivers_agree(ensemble, pd.DataFrame(recorded["votes"]))
    assert_as_recorded(ensemble.predict(recorded["votes"], trace=True), recorded[path.stem])


@pytest.mark.filterwarnings("ignore::UserWarning")
@each_of_format(3)
def test_each_kind_of_format_3_ensemble_decides_as_it_did(ensemble, path):
    recorded = recorded_in(3)["ensembles"][path.stem]
    votes = recorded_in(3)["votes"][recorded["votes"]]
    assert_as_recorded(ensemble.predict(votes, trace=True), recorded["decisions"])
    rows = [dict(zip(votes, cells, strict=True)) for cells in zip(*votes.values(), strict=True)]
    singly = [
        ensemble.decide(lambda name, row=row: answer_in(row, name), inputs=row, trace=True) for row in rows
    ]
    assert_as_recorded(singly, recorded["decisions"])
    assert (ensemble.budget, ensemble.missing) == (json.loads(path.read_text()).get("budget"), "abstain")
    if ensemble.inputs:
        # That release's logs hold the inputs' summaries under this title.
        assert ensemble.service.summary_title == recorded["summary_title"]


@pytest.mark.parametrize(("lost", "missing"), [(["expected"], "unasked"), (["expected", "forms"], None)])
def test_an_old_file_s_parts_tell_how_its_blanks_were_read(lost, missing, write):
    document = json.loads((FIXTURES / "ensembles-format-3" / "vote.json").read_text())
    document = {name: part for name, part in document.items() if name not in lost}
    document["format_version"] = 2 if "forms" in lost else 3
    assert votesack.load(write(json.dumps(document), "ensemble.json")).missing == missing


@pytest.mark.parametrize(
    ("path", "damage", "message"),
    [
        ("3/soft", lambda document: document.pop("forms"), "forms: is required"),
        ("3/soft", lambda document: document.update(rule=None), "rule.kind"),
        ("3/soft", lambda document: document.update(format_version=0), "format_version"),
        ("3/soft", lambda document: document["costs"].__setitem__(0, "1"), r"costs\[0\]"),
        ("3/soft", lambda document: document["expected"].update(examples="9"), "expected.examples"),
        ("2/cascade", lambda document: document["rule"]["chain"][0].pop("stop_at"), "each step of a chain"),
        ("2/cascade", lambda document: document["rule"]["chain"].pop(0), "cover the same members|must"),
    ],
)
def test_a_damaged_old_file_is_refused(path, damage, message, write):
    document = json.loads((FIXTURES / f"ensembles-format-{path}.json").read_text())
    damage(document)
    with pytest.raises(votesack.VotesackError, match=f"(?s)damaged: .*({message})"):
        votesack.load(write(json.dumps(document), "ensemble.json"))


def test_an_ensemble_from_accuracies_alone_keeps_its_budget(tmp_path):
    members = {"name": list("abc"), "cost": [1, 2, 3], "accuracy": [0.8] * 3}
    votesack.select(members, 6).ensemble.save(tmp_path / "ensemble.json")
    assert votesack.load(tmp_path / "ensemble.json").budget == 6
