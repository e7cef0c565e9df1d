"""Files, consoles, caches and workers that are not as they are on a developer's machine."""

import csv
import gzip
import importlib.util
import json
import os
import shutil
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import joblib
import pandas as pd
import polars as pl
import pytest

import votesack

ENSEMBLE = votesack.select({"name": ["a"], "accuracy": [0.9]}).ensemble


def test_replacing_a_file_keeps_its_mode_and_its_link(write, tmp_path):
    real, link = write('{"members": [], "rule": {}}', "real.json"), tmp_path / "link.json"
    real.chmod(0o640)
    link.symlink_to(real)
    ENSEMBLE.save(link)
    assert (link.is_symlink(), stat.S_IMODE(real.stat().st_mode), votesack.load(real)) == (
        True,
        0o640,
        ENSEMBLE,
    )


def test_a_pipe_is_written_to_and_stays(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    ENSEMBLE.save(pipe)
    assert (pipe.is_fifo(), json.loads(os.read(reader, 9999))["members"]) == (True, ["a"])
    os.close(reader)


@pytest.mark.slow
def test_a_console_that_is_not_utf_8(write, tmp_path):
    members, votes = write("name\né模\n", "m.csv"), write("truth,é模\n" + "猫,猫\nx,x\n" * 5)

    def output(*arguments):
        command = [sys.executable, "-m", "votesack", *arguments]
        return subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})

    assert b"+/-" in output("select", members, "--votes", votes, "--out", tmp_path / "e.json")
    assert json.loads(output("select", members, "--votes", votes, "--json"))["members"] == ["é模"]
    assert output("predict", tmp_path / "e.json", votes).decode().split()[1] == "猫"


def test_results_open_with_the_right_headers(write, tmp_path):
    votesack.run({"members": write("name,accuracy\na,0.8")}, tmp_path / "out")
    path = tmp_path / "out/results.csv"
    titles = next(csv.reader(path.read_text("utf-8").splitlines()))
    assert (titles[0], list(pd.read_csv(path)), pl.read_csv(path).columns) == ("pool", titles, titles)


@pytest.mark.slow
def test_jobs_are_processes_whatever_the_caller_s_backend(write, tmp_path):
    class Telling(votesack.plugin.Selector):
        kind: str = "telling"

        def run(self, search):
            return votesack.plugin.Stop(str(os.getpid()))

    config = {"members": write("name,accuracy\na,0.8"), "selector": Telling()}
    with joblib.parallel_config(backend="threading", require="sharedmem"):
        (run,) = votesack.run(config, tmp_path / "out", jobs=2)
    assert int(run.result.stop_reason) != os.getpid()


@pytest.mark.slow
def test_a_lost_dask_worker_costs_no_run(write, tmp_path):
    from distributed import LocalCluster

    class DyingOnce(votesack.plugin.Selector):
        kind: str = "dying-once"

        def run(self, search):
            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return votesack.plugin.Stop("done")

    config = {"members": write("name,accuracy\na,0.8"), "selector": DyingOnce(), "grid": {"seed": range(6)}}
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        runs = votesack.run(config, tmp_path / "out", scheduler=cluster.scheduler_address)
    assert [run.status for run in runs] == ["feasible"] * 6


@pytest.mark.slow
def test_a_damaged_or_stale_kernel_cache_is_made_anew(tmp_path):
    plugins = Path(importlib.util.find_spec("votesack_plugins").origin).parent
    copy = shutil.copytree(plugins, tmp_path / plugins.name, ignore=shutil.ignore_patterns("__pycache__"))
    kernel = "from votesack_plugins.kernels import kernel\n{}\n@kernel\ndef {}():\n    return {}\n"
    (copy / "outer.py").write_text(
        kernel.format("from votesack_plugins.inner import inner", "outer", "inner()")
    )

    def answer(value):
        (copy / "inner.py").write_text(kernel.format("", "inner", value))
        command = [sys.executable, "-B", "-c", "from votesack_plugins.outer import outer; print(outer())"]
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert (answer(1), answer(2)) == (1, 2)
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    assert answer(2) == 2


def test_an_objective_on_points_declines_votes_on_labels():
    with pytest.raises(votesack.plugin.DeclinedError, match="'spatial' declines"):
        votesack.select(
            {"name": ["a"]},
            votes={"truth": [1, 2], "a": [1, 2]},
            objective={"kind": "spatial", "diameter": 1},
        )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize(
    "arguments",
    [
        ["pnk", "3"],
        *(pytest.param(own, marks=pytest.mark.slow) for own in (["pnk", "3", "--json"], ["schema"])),
    ],
    ids=" ".join,
)
def test_a_full_disk_gets_a_message(arguments):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "votesack", *arguments]
        ran = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr) == (2, "error: cannot write the output: No space left on device\n")


@pytest.mark.slow
def test_nested_json_that_nobody_reads_is_not_kept(write):
    line = '{"truth": "A", "a": ["A"], "meta": [' + "[]," * 5000 + "0]}\n"
    path = write(line * 100, "votes.jsonl")
    votesack.read_pool({"name": ["a"]}, write(line, "first.jsonl"))
    tracemalloc.start()
    accuracy, peak = votesack.read_pool({"name": ["a"]}, path).accuracy, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (accuracy.tolist(), peak < 10_000_000) == ([1], True)
    assert "no answer of 'meta' occurs" in " ".join(votesack.read_pool({"name": ["meta"]}, path).notes)


def test_a_json_log_of_empty_lists_is_refused_unparsed(write):
    log = write(gzip.compress(b'{"results": [' + b"[]," * 10_000_000 + b"0]}"), "log.json.gz")
    with pytest.raises(votesack.VotesackError, match="over the limit of 10,000,000 opening brackets"):
        votesack.collect([log])
