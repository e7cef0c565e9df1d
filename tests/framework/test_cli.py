import json
import re
import subprocess
import sys

import pytest

import votesack
from pools import sure_votes
from votesack.cli.terminal import Spelling
from votesack.errors import quoted

POOL = "name,cost,accuracy,memory\na,1,0.8,1\nb,1,0.8,1\nc,1,0.8,9\nd,3,0.85,1\n"


def test_select_tells_a_person_what_matters(cli, write):
    ran = cli("select", write(POOL), "--budget", "3,5", "--objective", "binary")
    assert ran.code == 0
    for fact in (
        "3 of 4 members",
        "3, of a budget of 3.5",
        "89.60%",
        "85.00% (error 0.15): d",
        "optimal: proved",
        "independent",
    ):
        assert fact in ran.out


def test_the_output_leads_with_new_examples_their_cost_and_the_best_member(cli, write):
    votes = write(sure_votes(300, [1.2, 1.3, 1.4, 2.5], detail=None).to_csv(index=False), "votes.csv")
    tables = [write("name,cost\nm0,1\nm1,1\nm2,1\nm3,9"), "--votes", votes]
    found = json.loads(cli("select", *tables, "--budget", 3, "--json").out)
    estimate = found["estimate"]

    def facts(*flags):
        top = cli("select", *tables, *flags).out.partition("\n\n")[0]
        return dict(re.findall(r"(?m)^(\S.*?)  +(\S+?)[,:]?(?: |$)", top))

    assert list(facts("--budget", 3).items()) == [
        ("Accuracy on new examples", f"{estimate['value']:.2%}"),
        ("Cost", "3"),
        ("Best member within the budget", f"{estimate['best_single']['value']:.2%}"),
        ("Gain over that member", f"{100 * estimate['gain']:+.2f}"),
        ("Best member of all", f"{votesack.read_pool(tables[0], votes).accuracy[3]:.2%}"),
    ]
    assert list(facts("--no-estimate")) == ["Accuracy on the given examples", "Cost", "Best member"]
    assert "Best member allowed" in facts("--exclude", "m3")


def test_the_output_gives_no_advice_that_the_options_rule_out(cli, write):
    votes = write(sure_votes(300, [0.3, 0.3, 2.5], detail=None).to_csv(index=False), "votes.csv")
    tables = [write("name,cost\nm0,1\nm1,1\nm2,9"), "--votes", votes]
    assert "none: the result is that member" in cli("select", *tables).out
    for flags in (["--quorum", 2], ["--include", "m0"]):
        assert f"the member alone would not meet {flags[0]}" in cli("select", *tables, *flags).out
    shown = cli("frontier", *tables, "--target", "m2").out
    assert ("budget" in shown, "allowed" in shown, "not proved the cheapest" in shown) == (False, False, True)


def test_a_search_that_counts_no_evaluations_shows_only_its_time(cli, write):
    votes = sure_votes(300, [1.2, 1.3, 2.5], detail=None)
    scores = (votes[["m0", "m1", "m2"]].eq(votes["truth"], axis=0) * 1).add_suffix("_score")

    def search_line(table, *flags):
        tables = [write("name,cost\nm0,1\nm1,1\nm2,9"), "--votes", write(table.to_csv(index=False), "v.csv")]
        return re.search(r"(?m)^Search +(.*)", cli("select", *tables, "--no-estimate", *flags).out)[1]

    assert re.fullmatch(r"[1-9][\d,]* evaluations in \d+\.\d\d s", search_line(votes))
    assert re.fullmatch(r"\d+\.\d\d s", search_line(votes, "--mean-budget", 3))
    assert re.fullmatch(r"\d+\.\d\d s", search_line(scores, "--mean-budget", 3))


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
    scored = cli("score", write(POOL), "a,b", "c", "--objective", "binary", "--json")
    assert json.loads(scored.out)["accuracy"] == pytest.approx(0.896)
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
        (["--time-limit", "-1"], "error: --time-limit: should be"),
        (["--objective", "multiclass"], "--set objective.classes=10"),
        (["--objective", "measured-points"], "error: --set objective.diameter: is required"),
        (["--votes", "metric.csv"], "error: metric.csv: cannot read it"),
        (["--votes", "seed"], "error: seed: cannot read it"),
        (["--votes", "./my `seed` rows"], "error: my `seed` rows: cannot read it"),
        (["--votes", "missing.csv"], "missing.csv: cannot read it"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(cli, write, flags, message):
    ran = cli("select", write(POOL), *flags)
    assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert message in ran.err


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("mean_budget: it is low\nestimate: it is off", "--mean-budget: it is low\n--estimate: it is off"),
        ("give `mean_budget` (or `mean_budget=0.5`).", "give --mean-budget (or --mean-budget 0.5)."),
        ('use `missing="unasked"` or `missing="a b"`', "use --missing unasked or --missing 'a b'"),
        ("`estimate=False`, not `estimate=True`", "--no-estimate, not --estimate"),
        ("the member's `missing`, the members' `missing`", "the member's --missing, the members' --missing"),
        ("'a' and `missing` and 'b'", "'a' and --missing and 'b'"),
    ],
)
def test_options_are_spelt_as_flags(written, shown):
    options = {"mean_budget", "estimate", "missing"}
    assert Spelling(options, options)(written) == shown


@pytest.mark.parametrize(
    "message",
    [
        "the column `cost` is missing: give it",
        "missing.csv: there is no logs/`missing`.json",
        "missing: unknown option; did you mean 'match'?",
        *(
            f"the label {quoted(label)} is odd"
            for label in ("a `missing` b", "it's `missing`", """'a' "b" `missing`""", "a `missing` b" * 9)
        ),
    ],
)
def test_the_users_text_and_other_words_stay(message):
    assert Spelling({"missing"}, {"missing"})(message) == message


def test_notes_and_warnings_name_flags_but_json_and_python_name_keywords(cli, write):
    rows = [f"{label},{label.upper()}.,{label},0.9" for label in ("yes", "no") * 20]
    votes = write("\n".join(["truth,a,b,b_confidence", *rows]))
    ran = cli("select", "--votes", votes, "--no-estimate")
    assert "as by --match loose" in ran.out + ran.err
    assert not re.search("`(match|labels|evidence)", ran.out + ran.err)
    notes = json.loads(cli("select", "--votes", votes, "--no-estimate", "--json").out)["notes"]
    assert notes == votesack.select(votes=votes, estimate=False).notes
    assert '`match="loose"`' in " ".join(notes)


def test_an_experiments_keys_are_not_flags(cli, write, tmp_path):
    config = write(f"members = '{write(POOL)}'\ntime_limit = -1", "grid.toml")
    assert "time_limit: should be" in cli("run", config, "--out", tmp_path / "out").err
    assert "--jobs: should be" in cli("run", config, "--out", tmp_path / "out", "--jobs", 0).err


@pytest.mark.parametrize("command", ["select", "frontier"])
def test_help_groups_the_flags_and_starts_with_the_common_ones(cli, command):
    parts = re.split(r"(?m)^(\w.*):\n", cli(command, "--help").out)[1:]
    flags = {
        title: re.findall(r"(?m)^  (--[\w-]+)", text)
        for title, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert list(flags)[:2] == ["Arguments", "Common options"]
    assert flags["Common options"][:3] == ["--votes", "--budget", "--mean-budget"]
    assert flags["Other options"] == ["--set", "--plot"], "give a new flag a section"


def test_a_name_cannot_steer_the_terminal(cli, write):
    shown = cli("select", write("name,accuracy\n[red]\x1b[2J:smile:,0.9\n"), "--budget", 1).out
    assert "[red]\\x1b[2J:smile:" in shown
    assert "\x1b" not in shown


def test_help_imports_nothing_heavy():
    probe = "import sys, votesack.cli; print({'numpy', 'pydantic', 'numba', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"
