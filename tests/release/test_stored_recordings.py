"""Recordings and decision logs that a release (942bd5d) wrote open whole. Never regenerate the fixtures."""

import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import votesack

STORED = Path(__file__).parents[1] / "fixtures/recordings-format-1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield shutil.copytree(STORED, tmp_path / "stored")
    sys.modules.pop("stored_members", None)


@pytest.mark.parametrize("name", ["labelled", "judged", "tested"])
def test_a_stored_cache_gives_the_same_tables_without_a_call(folder, name):
    """With `max_spend=0` nobody is called, so a reply that is not found leaves its row out."""
    tables = [Path(name, "members.csv"), Path(name, "votes.csv")]
    for table in tables:
        (folder / table).unlink()
    seen = []
    pool = votesack.record(
        folder / f"{name}.json", folder / "reviews.csv", folder / name, max_spend=0, progress=seen.append
    )
    assert (pool.examples, seen[-1].calls, seen[-1].spent) == (24, 0, 0)
    for table in tables:
        ours, theirs = (
            pd.read_csv(root / table, dtype=str, keep_default_na=False) for root in (folder, STORED)
        )
        # The release cached each call's seconds, but did not write them.
        added = [f"{name}_seconds" for name in pool.names] * (table.name == "votes.csv")
        assert list(ours) == [*theirs, *added]
        assert ours[list(theirs)].replace(',"goes_by_time":true', "", regex=True).equals(theirs)
    assert (pool.seconds > 0).all()


def test_a_stored_folder_may_be_recorded_into_again(folder):
    pool = votesack.record(folder / "labelled.json", folder / "reviews.csv", folder / "labelled", max_spend=0)
    assert pool.examples == 24


@pytest.mark.parametrize("log", ["connect.jsonl", "serve.jsonl"])
def test_a_stored_log_gives_the_same_figures(log):
    stored = json.loads((STORED / "evaluations.json").read_text())[log]
    found = votesack.load(STORED / "ensemble.json").evaluate(STORED / log).model_dump(mode="json")
    for figure in ("examples", "checked", "accuracy", "value", "low", "high", "coverage", "mean_cost"):
        assert found[figure] == pytest.approx(stored[figure]), figure
    assert found["drift"] == stored["drift"]
