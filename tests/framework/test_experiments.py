import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import votesack
from browser import in_a_browser, needs_chromium
from votesack import VotesackError
from votesack.experiments.plan import plan

FIXTURE = Path(__file__).parent.parent / "fixtures" / "experiment-format-1"
CONFIG = """
members = "members.csv"
votes = "votes.csv"
holdout = 0.5
time_limit = 600

[grid]
budget = [2, 4]
objective = ["weighted", "measured", { kind = "multiclass", provider = "empirical" }]
selector = [{ kind = "stochastic", patience = 25 }, "branch-and-bound"]
"""
POOL = {"members": "members.csv", "votes": "votes.csv", "name": "one"}
SCRIPT = """
import votesack

class Flat(votesack.plugin.Scorer):
    def error(self, members):
        return 0.25

class Own(votesack.plugin.Objective):
    kind: str = "own"
    tags: frozenset[str] = frozenset("abcdef")

    def bind(self, pool):
        return Flat(pool)

[run] = votesack.run({"members": "members.csv", "objective": Own()}, "out")
print(run.key, run.result.error)
"""
NAMES = ["=cmd()", "<script>document.title='run'</script>", "$\\frac$", "plain"]


@pytest.fixture
def config(write, tmp_path):
    rng = np.random.default_rng(0)
    with (tmp_path / "members.csv").open("w") as members, (tmp_path / "votes.csv").open("w") as votes:
        csv.writer(members).writerows([["name"], *([name] for name in NAMES)])
        truth = rng.integers(3, size=(120, 1))
        answers = np.where(rng.random((120, 4)) < 0.75, truth, rng.integers(3, size=(120, 4)))
        csv.writer(votes).writerows([["truth", *NAMES], *np.hstack([truth, answers]).tolist()])
    return write(CONFIG, "experiment.toml")


def untimed(runs):
    return [{name: value for name, value in run.flat().items() if name != "seconds"} for run in runs]


def stored(folder):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in folder.glob("runs/*.json")}


def command(*arguments):
    return [sys.executable, "-m", "votesack", *map(str, arguments)]


@pytest.mark.slow
def test_json_is_in_grid_order_and_a_declined_run_is_no_failure(cli, config, tmp_path):
    ran = cli("run", config, "--out", tmp_path / "out", "--json")
    runs = json.loads(ran.out)
    assert ran.code == 0
    assert [run["config"]["budget"] for run in runs] == [2] * 6 + [4] * 6
    assert [run["status"] for run in runs[:6]] == ["feasible", "declined", *["feasible", "optimal"] * 2]
    assert "no bound" in runs[1]["reason"]

    pool = votesack.read_pool(tmp_path / "members.csv", tmp_path / "votes.csv")
    seen, rest = np.split(np.random.default_rng(0).permutation(120), 2)
    by_hand = votesack.select(pool.take(seen), 4, objective="measured")
    assert runs[9]["members"] == by_hand.members
    assert runs[9]["heldout_accuracy"] == by_hand.ensemble.right_on(pool.take(rest)).mean()


@pytest.mark.slow
def test_serial_processes_and_a_cluster_agree(config, tmp_path, monkeypatch):
    from distributed import LocalCluster

    serial = votesack.run(config, tmp_path / "serial")
    assert untimed(votesack.run(config, tmp_path / "jobs", jobs=2)) == untimed(serial)
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster:
        # The workers started elsewhere, so these relative paths mean nothing to them.
        monkeypatch.chdir(tmp_path)
        remote = votesack.run(config.name, "cluster", scheduler=cluster.scheduler_address)
    assert untimed(remote) == untimed(serial)


@pytest.mark.slow
def test_only_what_is_missing_or_changed_runs_again(config, tmp_path):
    out = tmp_path / "out"
    votesack.run(config, out, overrides=["budget=2"])
    before = stored(out)
    first = votesack.run(config, out)
    assert (len(before), len(stored(out))) == (6, 12)
    assert before.items() <= stored(out).items()

    (out / "runs" / f"{first[0].key}.json").write_text("{")
    assert untimed(votesack.run(config, out)) == untimed(first)
    with (tmp_path / "votes.csv").open("a") as votes:
        votes.write("0,0,0,0,1\n")
    assert {run.key for run in votesack.run(config, out)}.isdisjoint(run.key for run in first)


def test_a_failed_write_loses_no_finished_run(config, tmp_path, monkeypatch):
    out, synced = tmp_path / "out", []
    quick = ["selector=greedy", "estimate=false"]

    def full_disk(descriptor):
        synced.append(descriptor)
        if len(synced) > 4:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        with pytest.raises(VotesackError, match="cannot write it: No space left"):
            votesack.run(config, out, overrides=quick)
    before = stored(out)
    assert len(before) == len(list(out.glob("runs/*"))) == 3
    assert len(votesack.run(config, out, overrides=quick)) == 6
    assert before.items() <= stored(out).items()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_killed_grid_is_completed_by_two_processes_at_once(config, tmp_path, ending):
    out = tmp_path / "out"
    arguments = command(
        "run", config, "--out", out, "--set", "grid.seed=[0,1,2]", "--set", "estimate=false", "--json"
    )
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while len(stored(out)) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(ending)
    before = stored(out)
    assert 3 <= len(before) < 36

    both = [subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(2)]
    first, second = (json.loads(process.communicate()[0]) for process in both)
    assert [run.get("members") for run in first] == [run.get("members") for run in second]
    assert before.items() <= stored(out).items()
    assert len(votesack.load_runs(out)) == 36
    assert all(run.get("stop_reason") != "interrupted" for run in first)


def test_a_failure_is_recorded_and_the_rest_go_on(cli, config, tmp_path):
    flags = ["--set", "grid.budget=[0.5, 1]", "--set", "objective=measured", "--set", "selector=auto"]
    assert cli("run", config, "--out", tmp_path / "out", *flags).code == 1
    failed, fine = csv.DictReader((tmp_path / "out/results.csv").read_text("utf-8-sig").splitlines())
    assert (failed["status"], fine["status"]) == ("failed", "optimal")
    assert "no member is affordable" in failed["reason"]


@pytest.mark.slow
def test_a_dying_worker_fails_only_its_own_run(config, tmp_path):
    class Dying(votesack.plugin.Selector):
        kind: str = "dying"

        def run(self, search):
            os._exit(1)

    experiment = {"members": tmp_path / "members.csv", "votes": tmp_path / "votes.csv"}
    runs = votesack.run({**experiment, "grid": {"selector": [Dying(), "greedy"]}}, tmp_path / "out", jobs=2)
    assert [(run.status, run.reason) for run in runs] == [
        ("failed", "its worker process died"),
        ("feasible", None),
    ]


def test_users_text_stays_text_in_the_table(config, tmp_path):
    pool = {"name": "=HYPERLINK(1)", "members": tmp_path / "members.csv", "votes": tmp_path / "votes.csv"}
    votesack.run({"pool": pool}, tmp_path / "out")
    _, row = csv.reader((tmp_path / "out/results.csv").read_text("utf-8-sig").splitlines())
    assert row[0] == "'=HYPERLINK(1)"
    assert not any(cell.startswith("=") for cell in row)


def test_every_mistake_is_listed_before_any_work(write, tmp_path):
    text = 'members = "gone.csv"\nseed = 1\ntime_limt = 3\n[grid]\nseed = [2]\nbudget = [1, -1]\n'
    text += 'objective = ["binry", { kind = "multiclass", clases = 3 }]'
    with pytest.raises(VotesackError) as refusal:
        votesack.run(write(text, "experiment.toml"), tmp_path / "out")
    paths = {line.partition(":")[0] for line in str(refusal.value).splitlines()}
    assert paths == {
        "members",
        "grid.seed",
        "time_limt",
        "grid.budget[1]",
        "grid.objective[0]",
        "grid.objective[1].clases",
    }
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"members": "members.csv", "objective": "measured"}, "objective: .* needs a votes table"),
        ({"pool": POOL, "grid": {"budget": [1, {"memroy": 2}]}}, "budget: .*memroy"),
        (
            {"seed": -1, "grid": {"pool": [{"members": "gone.csv"}]}},
            r"grid.pool\[0\].members: there is no file",
        ),
        (
            {"grid": {"pool": [POOL, {"members": "members.csv", "name": "one"}]}},
            "different pools have the name",
        ),
        (
            {"data": "sklearn:iris", "classifier": "entropy-soft", "train_size": 150},
            "train_size: 150 leaves none",
        ),
    ],
)
def test_what_does_not_suit_the_data_is_a_mistake_too(config, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(VotesackError, match=message):
        votesack.run(keys, "out")
    assert not (tmp_path / "out").exists()


def test_an_option_is_set_on_each_value_of_the_grid_that_has_it(config, tmp_path):
    overrides = ["objective.ties=lose", "selector=greedy", "selector.order=gain", "budget.cost=3"]
    runs = votesack.run(config, tmp_path / "out", overrides=overrides)
    assert [run.labels["objective"] for run in runs[:2]] == ["weighted", "measured(ties=lose)"]
    assert {run.labels["selector"] for run in runs} == {"greedy(order=gain)"}
    assert all(run.config["budget"] == {"cost": 3} for run in runs)
    with pytest.raises(VotesackError, match=r"grid.objective\[1\].tise: unknown option; did you mean 'ties'"):
        votesack.run(config, tmp_path / "out", overrides=["objective.tise=lose"])
    with pytest.raises(VotesackError, match=r"grid.objective\[1\].tise: unknown option"):
        votesack.run(config, tmp_path / "out", overrides=['"objective".tise=lose'])


@pytest.mark.slow
def test_a_script_s_own_plugin_is_stored_until_it_is_edited(write, tmp_path):
    write("name,accuracy\na,0.8\n", "members.csv")

    def run(source, hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        arguments = [sys.executable, write(source, "script.py")]
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True).split()

    first = run(SCRIPT, "1")
    assert run(SCRIPT, "2") == first
    assert (first[1], run(SCRIPT.replace("0.25", "0.5"), "1")[1]) == ("0.25", "0.5")


def test_no_other_file_is_overwritten(config, write, tmp_path):
    mine = write("my own results", "results.csv")
    (tmp_path / "runs").mkdir()
    with pytest.raises(VotesackError, match="no experiment wrote it"):
        votesack.run(config, tmp_path)
    assert mine.read_text() == "my own results"
    folder = shutil.copytree(FIXTURE, tmp_path / "stored")
    for path in (*folder.rglob("*.*"), tmp_path / "members.csv"):
        with pytest.raises(VotesackError, match="must end in"):
            votesack.report(folder, path)


def test_an_unfinished_grid_leaves_no_table_of_the_one_before(config, tmp_path):
    class Interrupted(votesack.plugin.Classifier):
        kind: str = "interrupted"

        def build(self, seed):
            raise KeyboardInterrupt

    folder = shutil.copytree(FIXTURE, tmp_path / "stored")
    page = votesack.report(folder)
    with pytest.raises(KeyboardInterrupt):
        votesack.run({"data": "sklearn:iris", "classifier": Interrupted()}, folder)
    assert not (folder / "results.csv").exists()
    assert not page.exists()


def test_warnings_are_kept_and_conditions_are_told_apart(tmp_path):
    hasty = {"kind": "sklearn", "name": "LogisticRegression", "params": {"max_iter": 1}}
    votesack.run({"data": "sklearn:iris", "classifier": hasty, "grid": {"batch_size": [1, 9]}}, tmp_path)
    assert all("failed to converge" in run.warnings[0] for run in votesack.load_runs(tmp_path))
    rows = csv.DictReader((tmp_path / "results.csv").read_text("utf-8-sig").splitlines())
    assert [(run["batch_size"], "converge" in run["warnings"]) for run in rows] == [("1", True), ("9", True)]
    page = votesack.report(tmp_path).read_text()
    assert all(text in page for text in ("batch_size=1", "batch_size=9", "failed to converge"))


def test_a_provider_goes_to_the_objectives_that_take_one(config, tmp_path):
    overrides = ['grid.objective=["multiclass", "binary"]', "provider=cdf", "budget=2", "selector=auto"]
    takes, refuses = votesack.run(config, tmp_path / "out", overrides=overrides)
    assert takes.result.config["objective"]["provider"]["kind"] == "cdf"
    assert (refuses.status, refuses.reason) == (
        "declined",
        "the objective 'binary' has no place for a provider",
    )


def test_a_format_1_folder_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "stored")
    runs = votesack.load_runs(folder)
    assert [run.status for run in runs] == ["failed", "failed", "feasible", "declined"]
    assert runs[2].result.ensemble.predict({name: ["cat"] for name in "abc"}) == ["cat"]
    assert "no member is affordable" in votesack.report(folder).read_text()

    (folder / "votesack-store.json").write_text('{"format_version": 4}')
    for use in (
        votesack.report,
        lambda out: votesack.run({"data": "sklearn:iris", "classifier": "entropy-soft"}, out),
    ):
        with pytest.raises(VotesackError, match="format 4, newer"):
            use(folder)


@needs_chromium
@pytest.mark.slow
def test_the_report_in_a_browser(cli, config, tmp_path):
    votesack.run(config, tmp_path / "out")
    assert cli("report", tmp_path / "out").code == 0
    page = tmp_path / "out/report.html"
    assert not re.search(r"(src|href)=\"(?!data:)", page.read_text())
    # A second page holds the report in a frame and measures it, since the report itself may run no script.
    probe = tmp_path / "out/probe.html"
    probe.write_text(
        '<iframe src="report.html" width="1200" onload="const d = this.contentDocument; '
        "document.body.innerText = "
        "JSON.stringify([d.title, [...d.images].map(it => it.naturalWidth > 0), d.scripts.length, "
        "d.body.innerText.includes('<script>document')])\"></iframe>"
    )
    assert in_a_browser(probe) == ["out · votesack", [True] * 3, 0, True]


def test_the_schema_knows_every_kind(cli):
    schema = json.loads(cli("schema").out)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for grid, valid in [
        ({"objective": ["binary", {"kind": "correlated", "provider": {"kind": "cdf", "law": "beta"}}]}, True),
        ({"budget": [1, {"memory": 2}], "seed": [0]}, True),
        ({"budget": 1, "selector": "greedy"}, True),
        ({"budget": [-1]}, False),
        ({"objective": ["binry"]}, False),
        ({"objective": [{"kind": "multiclass", "provider": {"kind": "cdf", "lwa": "beta"}}]}, False),
        ({"selector": [{"kind": "greedy", "order": "random"}]}, False),
        ({"provider": ["closed-form"]}, False),
    ]:
        assert validator.is_valid({"members": "m.csv", "grid": grid}) == valid, grid


def test_a_key_depends_only_on_the_options_that_differ_from_their_defaults(config):
    def task(*overrides):
        return plan(config, overrides).tasks[0]

    plain = task()
    assert task("folds=5", "quorum=1", "metric=accuracy", "infer_truth=false").key == plain.key
    assert len({plain.key, task("folds=4").key, task("holdout=0.4").key, task("quorum=2").key}) == 4
    later = task()
    later.config["an_option_added_later"] = "its default"
    assert later.key == plain.key


@pytest.mark.slow
def test_polars_loads_only_for_a_frame():
    probe = "import sys, votesack; votesack.summary(sys.argv[1]); print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe, FIXTURE], text=True).strip() == "False"
