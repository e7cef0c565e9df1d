import json
import subprocess
import sys

import pytest

POOL = "name,cost,accuracy,memory\na,1,0.8,1\nb,1,0.8,1\nc,1,0.8,9\nd,3,0.85,1\n"


def test_select_tells_a_person_what_matters(cli, write):
    ran = cli("select", write(POOL), "--budget", "3,5")
    assert ran.code == 0
    for fact in (
        "3 of 4 members",
        "3 of 3.5",
        "89.60%",
        "85.00% (error 0.15): d",
        "optimal: proved",
        "independent",
    ):
        assert fact in ran.out


def test_json_holds_the_result_and_nothing_else(cli, write):
    flags = [
        "--objective",
        "multiclass",
        "--set",
        "objective.classes=10",
        "--budget",
        "3",
        "--budget",
        "memory=5",
    ]
    result = json.loads(cli("select", write(POOL), *flags, "--json").out)
    assert (result["members"], result["costs"]) == (["d"], {"cost": 3, "memory": 1})
    assert result["config"]["objective"]["classes"] == 10


def test_score_pnk_and_plugins(cli, write):
    assert json.loads(cli("score", write(POOL), "a,b", "c", "--json").out)["accuracy"] == pytest.approx(0.896)
    table = cli("pnk", 7, "--provider", "closed-form", "--set", "provider.classes=4", "--json").out
    assert json.loads(table) == [0, 0, 10 / 81, 22 / 27, 1, 1, 1, 1]
    assert ["selector", "greedy", "votesack", "order"] in [
        line.split() for line in cli("plugins").out.split("\n")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget", "0.5"], "the cheapest in 'cost' is 'a' at 1"),
        (["--budget", "lots"], "--budget: 'lots' is not a plain number"),
        (["--budget", "1,000"], "not a plain number"),
        (["--set", "sed=1"], "did you mean 'seed'"),
        (["--set", "seed"], "path=value"),
        (["--set", "objective.tie=win"], "objective.tie: unknown option"),
        (["--votes", "missing.csv"], "missing.csv: cannot read it"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(cli, write, flags, message):
    ran = cli("select", write(POOL), *flags)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert message in ran.err


def test_a_name_cannot_steer_the_terminal(cli, write):
    shown = cli("select", write("name,accuracy\n[red]\x1b[2J:smile:,0.9\n"), "--budget", 1).out
    assert "[red]\\x1b[2J:smile:" in shown
    assert "\x1b" not in shown


def test_help_imports_nothing_heavy():
    probe = "import sys, votesack._cli; print({'numpy', 'pydantic', 'numba', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"
