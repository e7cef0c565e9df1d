import csv
import json
import shutil
from pathlib import Path

import jsonschema
import numpy as np
import polars as pl
import pytest
from scipy import stats

import votesack
from votesack import VotesackError

COSTS = {"a": 1, "b": 2, "c": 3, "d": 4}
QUICK = {"members": "members.csv", "votes": "votes.csv", "estimate": False, "objective": "measured"}


def answers(accuracies, rows=120, seed=0):
    random = np.random.default_rng(seed)
    truth = random.integers(8, 10, rows)
    votes = {
        name: np.where(random.random(rows) < accuracy, truth, 17 - truth)
        for name, accuracy in zip(COSTS, accuracies, strict=True)
    }
    return pl.DataFrame({"truth": truth, **votes})


@pytest.fixture
def study(tmp_path):
    pl.DataFrame({"name": list(COSTS), "cost": list(COSTS.values())}).write_csv(tmp_path / "members.csv")
    answers([0.7, 0.75, 0.9, 0.8]).with_columns(batch=pl.int_range(120) // 4).write_csv(
        tmp_path / "votes.csv"
    )

    def run(*overrides, **config):
        config = config if "pool" in config.get("grid", {}) else QUICK | config
        config = {key: value for key, value in config.items() if key not in config.get("grid", {})}
        return votesack.run(config, tmp_path / "out", root=tmp_path, overrides=overrides)

    return run


def made_up(values, singles=None, **config):
    """Runs from values by pool, method and seed."""
    return [
        votesack.Run(
            key=f"{method}{seed}{config}",
            status="feasible",
            pool=pool,
            config={"seed": seed, "holdout": 0.25, **config},
            labels={"objective": method},
            versions={},
            heldout_accuracy=value,
            single_heldout_value=None if singles is None else singles[place][seed],
        )
        for place, (pool, methods) in enumerate(values.items())
        for method, own in methods.items()
        for seed, value in enumerate(own)
    ]


def test_over_seeds_it_is_the_paired_t_test_with_the_correction_for_overlap():
    ours, theirs = np.random.default_rng(1).uniform(0.6, 0.7, (2, 8))
    summary = votesack.summary(made_up({"pool": {"new": ours, "old": theirs}}), baseline="ol")
    new, old = summary.cases
    plain, widening = stats.ttest_rel(ours, theirs), np.sqrt(1 + 8 * 0.25 / 0.75)
    assert new.p == pytest.approx(2 * stats.t.sf(abs(plain.statistic) / widening, 7))
    assert (new.low, new.high) == pytest.approx(
        stats.t.interval(0.95, 7, ours.mean(), stats.sem(ours) * widening)
    )
    assert new.difference_high - new.difference_low == pytest.approx(
        np.ptp(plain.confidence_interval()) * widening
    )
    assert (new.wins, new.ties, new.losses) == (sum(ours > theirs), 0, sum(ours < theirs))
    assert (summary.baseline, old.difference, summary.overall) == ("old", None, [])


def test_over_pools_each_counts_once_however_many_seeds_and_budgets_it_has():
    values = np.random.default_rng(2).uniform(0.5, 0.9, (2, 6, 3, 4))
    runs = [
        run
        for budget, pools in enumerate(values)
        for run in made_up(
            {f"p{place}": dict(zip("xyz", own, strict=True)) for place, own in enumerate(pools)},
            budget=budget,
        )
    ]
    means, overall = values.mean(axis=(0, 3)), votesack.summary(runs, baseline="z").overall
    test = stats.ttest_rel(means[:, 0], means[:, 2])
    assert (overall[0].count, overall[0].p) == (6, pytest.approx(test.pvalue))
    assert (overall[0].difference_low, overall[0].difference_high) == pytest.approx(
        test.confidence_interval()
    )
    assert overall[0].signed_rank_p == pytest.approx(stats.wilcoxon(means[:, 0], means[:, 2]).pvalue)
    assert [row.rank for row in overall] == pytest.approx(stats.rankdata(-means, axis=1).mean(axis=0))


def test_a_method_gains_nothing_by_failing_on_a_hard_pool():
    values = {"easy": {"x": [0.9], "y": [0.9]}, "fair": {"x": [0.8], "y": [0.7]}, "hard": {"x": [0.1]}}
    summary = votesack.summary(made_up(values, singles=[[0.9], [0.75], [0.1]]))
    assert [(row.count, row.rank, row.wins, row.ties, row.losses) for row in summary.overall] == [
        (2, 1.25, 1, 1, 0),
        (2, 1.75, 0, 1, 1),
    ]
    assert "leaves out 1 of 5 runs" in summary.notes[-1]


@pytest.mark.parametrize("config", [{"time": "day"}, {"holdout": None, "test": True}])
def test_seeds_on_the_same_examples_give_no_test(config):
    (row,) = votesack.summary(made_up({"pool": {"x": [0.8, 0.81, 0.82]}}, [[0.5] * 3], **config)).cases
    assert (row.low, row.p, row.wins) == (None, None, 3)


def test_a_lower_loss_wins(study):
    runs = study(holdout=0.5, metric="log_loss", objective="weighted", grid={"seed": [0, 1]})
    runs = [run.model_copy(update={"single_heldout_value": run.heldout_value + 1}) for run in runs]
    summary = votesack.summary(runs)
    assert (summary.cases[0].difference, summary.cases[0].wins) == (pytest.approx(-1), 2)
    assert "lower is better" in summary.to_markdown()


def test_exports_keep_text_as_text(tmp_path):
    summary = votesack.summary(made_up({"=a_b|<i>&50%\\": {"[x]": [0.5, 0.6]}}, [[0.6, 0.8]]))
    for ending in ("csv", "md", "tex"):
        summary.save(tmp_path / f"table.{ending}")
    assert next(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))["pool"].startswith("'=a")
    assert r"| =a\_b\|\<i\>\&50%\\ | \[x\] | 2 | 55.00 |" in (tmp_path / "table.md").read_text()
    latex = (tmp_path / "table.tex").read_text()
    assert r"=a\_b\textbar{}\textless{}i\textgreater{}\&50\%\textbackslash{} & {[}x{]} & 2" in latex
    assert "& $-$15.00 &" in latex
    assert summary.to_frame()["mean"].to_list() == [0.55]
    with pytest.raises(VotesackError, match="must end in"):
        summary.save(tmp_path / "table.txt")


def test_the_commands(cli, study, tmp_path):
    study(holdout=0.5, grid={"selector": ["auto", "greedy"], "seed": [0, 1]})
    out = tmp_path / "out"
    assert "best single" in cli("summary", out, "--out", tmp_path / "table.md").out
    assert (
        json.loads(cli("summary", out, "--baseline", "measured, g", "--json").out)["baseline"]
        == "measured, greedy"
    )
    assert "could be any of" in cli("summary", out, "--baseline", "measured").err
    assert "unknown method" in cli("report", out, "--baseline", "other").err
    assert "name another file" in cli("summary", out, "--out", out / "results.csv").err
    assert "should be svg, pdf or png" in cli("report", out, "--figures", "gif").err
    assert cli("report", out, "--figures", "pdf").code == 0
    assert [path.read_bytes()[:4] for path in (out / "report-figures").iterdir()] == [b"%PDF"] * 3


def test_the_examples_used_to_select_are_never_summarised(study):
    with pytest.raises(VotesackError, match="give the experiment `holdout` or `test`"):
        votesack.summary(study())
    assert votesack.summary(study(estimate=True, folds=2)).cases[0].measure == "accuracy, cross-validated"


def test_a_format_1_folder_becomes_a_frame(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/experiment-format-1", tmp_path / "old")
    assert votesack.runs_frame(folder)["status"].to_list() == ["failed", "failed", "feasible", "declined"]


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("mean_budget", [2, 4]),
        ("promise", [0.6, 0.7]),
        ("metric", ["accuracy", "balanced_accuracy"]),
        ("include", [["a"], ["a", "b"]]),
        ("exclude", [[], ["c"]]),
        ("constraints", [[], [{"kind": "at-most", "column": "cost", "count": 1}]]),
        ("labels", [[8, 9], [8, 9, 10]]),
        ("groups", [None, "batch"]),
        ("time", [None, "batch"]),
        ("weights", [None, "batch"]),
        ("evidence", ["all", "labels"]),
        ("match", ["exact", "loose"]),
        ("quorum", [1, 2]),
        ("infer_truth", [False, True]),
        ("reference", ["c", "d"]),
        ("max_members", [1, 3]),
    ],
)
def test_every_option_is_told_apart(study, tmp_path, key, values):
    runs = study(holdout=0.3, objective="weighted", grid={key: values})
    assert [run.reason for run in runs] == [None, None]
    assert [row.count for row in votesack.summary(runs).cases] == [1, 1]
    assert votesack.runs_frame(runs)[key].n_unique() == 2
    assert pl.read_csv(tmp_path / "out/results.csv")[key].n_unique() == 2


def test_a_relative_budget_does_not_peek(study, tmp_path):
    seen = np.isin(np.arange(120), np.random.default_rng(0).permutation(120)[:60])
    votes = answers([0.5, 0.5, 0.5, 0.9]).with_columns(b=pl.when(pl.Series(seen)).then("truth").otherwise(0))
    votes.write_csv(tmp_path / "votes.csv")
    budgets = [{"share": 1.5, "of": "best"}, {"share": 0.5, "of": "total"}, 4]
    runs = study(holdout=0.5, grid={"budget": budgets})
    assert [run.result.config["budget"] for run in runs] == [3, 5, 4]
    frame = votesack.runs_frame(tmp_path / "out")
    assert frame["budget"].to_list() == ["1.5 of best", "0.5 of total", "4.0"]
    assert frame["resolved_budget"].to_list() == [3, 5, None]
    (cascade,) = study(holdout=0.5, objective="weighted", mean_budget=budgets[0])
    assert cascade.result.config["mean_budget"] == 3
    assert "mean cost" in votesack.report(tmp_path / "out").read_text()


def test_a_pool_may_have_its_own_budgets_and_seeds(study):
    files = {"members": "members.csv", "votes": "votes.csv"}
    pools = [
        files | {"name": "own", "budget": [1, {"share": 1, "of": "total"}], "seed": 7},
        files | {"name": "usual"},
    ]
    config = {"estimate": False, "grid": {"pool": pools, "budget": [2, 3]}}
    jsonschema.validate(config, votesack.schema())
    found = [(run.pool, run.result.config["budget"], run.config["seed"]) for run in study(**config)]
    assert found == [("own", 1, 7), ("own", 10, 7), ("usual", 2, 0), ("usual", 3, 0)]
    with pytest.raises(VotesackError, match="budget: it would go unused"):
        study(budget=2, grid={"pool": pools[:1]})


def test_a_fixed_test_table(study, tmp_path):
    keys = set()
    for seed in (1, 2):
        (test := answers([0.5] * 4, 50, seed)).write_csv(tmp_path / "test.csv")
        (run,) = study(test="test.csv", max_members=1, groups="batch")
        assert run.heldout_accuracy == run.single_heldout_value == (test["c"] == test["truth"]).mean()
        keys.add(run.key)
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"test": "votes.csv"}, "votes table itself"),
        ({"test": "votes.csv", "holdout": 0.5}, "takes the place of `holdout`"),
        ({"test_truth": "votes.csv"}, "goes with `test`"),
        ({"budget": {"share": 0, "of": "total"}}, "budget.share: should be greater than 0"),
        ({"budget": {"share": 1, "of": "totl"}}, "did you mean 'total'"),
        ({"budget": {"share": 1, "of": "total", "column": "ms"}}, "budget: .*'ms'"),
        ({"mean_budget": {"share": 1, "of": "best", "column": "ms"}}, "always about the cost"),
        ({"mean_budget": -1}, "mean_budget: should be greater"),
    ],
)
def test_mistakes_in_a_design(study, config, message):
    with pytest.raises(VotesackError, match=message):
        study(**config)


def test_the_report_on_zero_error_and_on_the_time_limit(study, tmp_path):
    votes = answers([1] * 4).with_columns(
        pl.when(pl.int_range(120) % 3 == place).then(17 - pl.col("truth")).otherwise("truth").alias(name)
        for place, name in zip([0, 1, 2, 2], COSTS, strict=True)
    )
    votes.write_csv(tmp_path / "votes.csv")
    hurried, whole = study(grid={"time_limit": [0, 10]})
    page = votesack.report(tmp_path / "out").read_text()
    assert hurried.result.error > whole.result.error == 0
    assert "above zero" in page
    assert "inf%" not in page
    assert "The time limit cut short 1 of them" in page


@pytest.mark.parametrize("text", ["8", "1.50", "true", "2025-01-31"])
def test_set_gives_text_to_an_option_that_is_text(cli, write, text):
    votes = write(f"truth,a,{text}\nx,x,x\ny,y,x\n", "few.csv")
    ran = cli("select", "--votes", votes, "--no-estimate", "--json", "--set", f"reference={text}")
    assert json.loads(ran.out)["config"]["reference"] == text


def test_set_gives_text_to_a_component_and_leaves_numbers_alone(study, tmp_path):
    pl.read_csv(tmp_path / "members.csv").with_columns(pl.lit("x").alias("8")).write_csv(
        tmp_path / "members.csv"
    )
    (run,) = study("constraints.0.column=8", "seed=8", constraints=[{"kind": "at-most", "count": 1}])
    assert (run.config["constraints"][0]["column"], run.config["seed"]) == ("8", 8)
    assert len(run.result.members) == 1
