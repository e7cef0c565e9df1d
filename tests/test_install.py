"""The built wheel, unpacked outside the checkout, does the main job."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from pages import assert_shows, blocks

ROOT = Path(__file__).parent.parent


@pytest.fixture
def site(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.slow
def test_the_wheel_runs_the_readmes_first_example(site, tmp_path):
    (_, script), (_, shown), *_ = blocks((ROOT / "README.md").read_text())
    (tmp_path / "examples/digits").mkdir(parents=True)
    for name in ("members.csv", "votes.csv"):
        shutil.copy(ROOT / "examples/digits" / name, tmp_path / "examples/digits")
    command = [sys.executable, "-m", *script.splitlines()[-1].split()]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    printed = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    assert "of its cost" in shown
    assert_shows(shown, printed)


@pytest.mark.slow
def test_the_wheel_runs_where_no_cache_can_be_written(site, tmp_path, write):
    assert (site / "votesack/py.typed").exists()
    assert (site / "votesack_plugins/py.typed").exists()
    # Permissions do not stop root, but a file where a folder is wanted stops everyone.
    for package in site.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    home = str(write("", "home"))
    environment = {**os.environ, "PYTHONPATH": str(site), "HOME": home, "XDG_CACHE_HOME": home}
    environment.pop("NUMBA_CACHE_DIR", None)
    members = write("name,accuracy\na,0.8\nb,0.8\nc,0.8\n")
    command = [sys.executable, "-m", "votesack", "select", members, "--budget", "3", "--json"]
    command += ["--objective", "multiclass", "--set", 'objective.provider={kind = "simulated", classes = 3}']
    ran = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(ran.stdout)["members"] == ["a", "b", "c"]
    assert "set NUMBA_CACHE_DIR" in ran.stderr
