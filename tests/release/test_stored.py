"""What users stored with a release opens whole. The fixtures stand for their files: never regenerate them."""

import json
import pickle
from dataclasses import astuple
from pathlib import Path

import pandas as pd
import pytest

import votesack
from pools import assert_drivers_agree

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED = json.loads((FIXTURES / "decisions-format-1.json").read_text())


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("ensembles-format-1/*")), ids=lambda path: path.stem)
def test_each_kind_of_format_1_ensemble_decides_and_saves_as_it_did(path, tmp_path):
    ensemble, votes, recorded = votesack.load(path), RECORDED["votes"], RECORDED[path.stem]
    assert json.loads(json.dumps(ensemble.predict(votes))) == recorded["decisions"]
    for row, expected in enumerate(recorded["asked"]):
        asked = []
        decision = ensemble.decide(lambda name, row=row, asked=asked: asked.append(name) or votes[name][row])
        assert (decision, "".join(asked)) == (recorded["decisions"][row], expected)
    ensemble.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("ensembles-format-2/*")), ids=lambda path: path.stem)
def test_each_kind_of_format_2_ensemble_decides_and_saves_as_it_did(path, tmp_path):
    ensemble, recorded = votesack.load(path), json.loads((FIXTURES / "decisions-format-2.json").read_text())
    assert_drivers_agree(ensemble, pd.DataFrame(recorded["votes"]))
    decisions = ensemble.predict(recorded["votes"], trace=True)
    for decision, expected in zip(decisions, recorded[path.stem], strict=True):
        label, confidence, *rest = astuple(decision)[: len(expected)]
        assert [label, pytest.approx(confidence), *rest] == expected
    ensemble.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()


def holds(loaded, stored):
    if isinstance(stored, dict):
        return all(holds(loaded[key], value) for key, value in stored.items())
    return loaded == stored


@pytest.mark.parametrize(("version", "count"), [(1, 4), (2, 2)])
def test_every_field_of_a_stored_run_is_read(version, count):
    folder = FIXTURES / f"experiment-format-{version}"
    runs = votesack.load_runs(folder)
    assert len(runs) == count
    for run in runs:
        loaded = run.model_dump(mode="json") | {"format_version": version}
        if run.result:
            loaded["result"]["ensemble"] = run.result.ensemble.model_dump(mode="json")
        assert holds(loaded, json.loads((folder / "runs" / f"{run.key}.json").read_text()))


def test_a_pickle_from_before_a_field_was_added_takes_its_default():
    """Pickling is how scikit-learn's estimators are saved, and they hold an ensemble."""
    ensemble = votesack.load(FIXTURES / "ensembles-format-2" / "promise.json")
    del vars(ensemble)["forms"], vars(ensemble.promise)["stand_in"]
    loaded = pickle.loads(pickle.dumps(ensemble))
    assert loaded == votesack.load(FIXTURES / "ensembles-format-2" / "promise.json")
    decision = votesack.Decision.__new__(votesack.Decision)
    decision.__setstate__(["cat", 0.9, False, ["a"], [], 1.0])
    assert (decision.label, decision.member, decision.problems) == ("cat", None, [])
