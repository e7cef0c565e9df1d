"""Experiment folders that a release wrote open whole. The fixtures are users' files: never regenerate them.

experiments-as-released.json holds what the last release made of each folder.
"""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

import votesack
from votesack.experiments.store import Store
from votesack.options import OPTIONS
from votesack.policy.ensemble import ensemble_from

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = json.loads((FIXTURES / "experiments-as-released.json").read_text("utf-8"))


@pytest.fixture(autouse=True)
def _without_images(monkeypatch):
    """The plots are built, but only the pages' text is compared, and drawing is slow."""
    monkeypatch.setattr("votesack.selection.plots.rendered", lambda *_, **__: b"")


def folder_of(version):
    return FIXTURES / f"experiment-format-{version}"


def holds(loaded, stored):
    if isinstance(stored, dict):
        return all(holds(loaded[key], value) for key, value in stored.items())
    return loaded == stored


def is_within(released, ours):
    """Whether all the released parts are there in their order, perhaps among new ones."""
    remaining = iter(ours)
    return all(part in remaining for part in released)


def figures(text):
    return [word.rstrip(",") for word in re.findall(r"\S*\d\S*", html.unescape(text))]


def report_text(folder, tmp_path):
    body = votesack.report(folder, tmp_path / "page.html").read_text("utf-8").partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]*>", " ", body).split())


@pytest.mark.parametrize(("version", "count"), [(1, 4), (2, 2), (3, 8)])
def test_every_field_of_a_stored_run_is_read(version, count):
    runs = votesack.load_runs(folder_of(version))
    assert len(runs) == count
    for run in runs:
        stored = json.loads((folder_of(version) / "runs" / f"{run.key}.json").read_text("utf-8"))
        if run.result:
            assert run.result.ensemble == ensemble_from(stored["result"].pop("ensemble"))
        assert holds(run.model_dump(mode="json") | {"format_version": version}, stored)


def test_format_1_figures_are_in_accuracy():
    run = votesack.load_runs(folder_of(1))[2]
    result, estimate = run.result, run.result.estimate
    assert (result.metric, estimate.metric, run.heldout_value) == ("accuracy", "accuracy", 0.86)
    assert all(
        part.value == part.accuracy for part in (result, result.best_single, estimate, estimate.best_single)
    )


@pytest.mark.parametrize("version", RELEASED)
def test_the_summary_and_the_report_are_what_the_release_gave(version, tmp_path):
    summary, released = votesack.summary(folder_of(version)), RELEASED[version]
    for rows in ("cases", "overall"):
        ours = [row.model_dump(exclude={"standing"}) for row in getattr(summary, rows)]
        assert ours == list(map(pytest.approx, released["summary"][rows]))
    assert is_within(released["markdown"].splitlines(), summary.to_markdown().splitlines())
    assert is_within(figures(released["report"]), figures(report_text(folder_of(version), tmp_path)))
    assert votesack.runs_frame(folder_of(version)).columns == released["columns"]


def test_it_makes_no_difference_whether_defaults_are_spelt_out(tmp_path):
    folder = shutil.copytree(folder_of(3), tmp_path / folder_of(3).name)
    defaults = {name: option.default for name, option in OPTIONS.items()} | {"metric": {"kind": "accuracy"}}
    for path in sorted(folder.glob("runs/*"))[::2]:
        run = json.loads(path.read_text("utf-8"))
        path.write_text(json.dumps(run | {"config": defaults | run["config"]}))
    assert votesack.summary(folder) == votesack.summary(folder_of(3))
    assert votesack.runs_frame(folder).equals(votesack.runs_frame(folder_of(3)))
    assert report_text(folder, tmp_path) == report_text(folder_of(3), tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        {"format_version": 9},
        {"result": [1]},
        {"result": {"ensemble": 3}},
        {"result": {"cost": 1}},
        {"key": "x"},
    ],
)
@pytest.mark.parametrize("version", [1, 3])
def test_a_damaged_run_counts_as_missing(version, damage, tmp_path, caplog):
    folder = shutil.copytree(folder_of(version), tmp_path / "runs")
    first, *others = votesack.load_runs(folder)
    path = folder / "runs" / f"{first.key}.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | damage))
    assert votesack.load_runs(folder) == others
    assert "is damaged" in caplog.text


def test_every_field_of_a_run_is_written_in_the_newest_format(tmp_path):
    store = Store(tmp_path)
    for run in votesack.load_runs(folder_of(1)) + votesack.load_runs(folder_of(3)):
        store.put(run)
        assert json.loads((tmp_path / "runs" / f"{run.key}.json").read_text("utf-8"))["format_version"] == 3
        assert store.get(run.key, run.pool) == run
