"""Named methods, the plain baselines, the table of methods by pools, and error bars."""

import jsonschema
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import votesack
from pools import chosen, sure_votes
from votesack import VotesackError
from votesack.experiments.report import _pool_plots

POOL = {"name": [*"abcd"], "cost": [3, 2, 1, 1], "accuracy": [0.95, 0.7, 0.65, 0.6]}
METHODS = {
    "ours": {"objective": "weighted"},
    "one_weight": {"objective": {"kind": "weighted", "per_label": False}},
    "random": {"objective": "measured", "selector": {"kind": "random", "k": 1}},
    "everyone": {"objective": "measured", "selector": "all", "budget": 99},
}


def test_a_baseline_is_served_even_if_one_member_is_better():
    def members(selector, budget=None, **options):
        return "".join(votesack.select(POOL, budget, selector=selector, **options).members)

    assert members("auto") == "a"
    assert (members("top-k", 4), members({"kind": "top-k", "k": 3})) == ("ac", "abc")
    assert (members("all"), members("all", exclude="b"), members("all", include="d")) == (
        "abcd",
        "acd",
        "abcd",
    )
    assert {members("random", 2, seed=seed) for seed in range(12)} == {"b", "cd"}
    with pytest.raises(votesack.plugin.DeclinedError, match="do not allow all the members"):
        members("all", 2)
    assert len(chosen(sure_votes(100, (0, 0, 3)), selector="all").members) == 3


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    pd.DataFrame({"name": ["m0", "m1", "m2", "m3"]}).to_csv(folder / "members.csv", index=False)
    pools = []
    for seed, name in enumerate(["first", "second"]):
        sure_votes(800, (0.3, 1, 1.1, 1.2), seed=seed).to_csv(folder / f"{name}.csv", index=False)
        pools.append({"name": name, "members": "members.csv", "votes": f"{name}.csv"})
    config = {"budget": 3, "holdout": 0.5, "estimate": False, "time_limit": 600, "methods": METHODS}
    config["grid"] = {"pool": pools, "seed": [0, 1, 2, 3]}
    return folder, config, votesack.run(config, folder / "runs", root=folder)


def test_a_methods_options_replace_those_at_the_top(study):
    folder, config, runs = study
    assert [run.method for run in runs[::8]] == list(METHODS)
    assert [run.cost for run in runs[::8]] == [3, 3, 1, 4]
    assert votesack.load_runs(folder / "runs") == runs
    assert votesack.runs_frame(runs)["method"].n_unique() == 4
    jsonschema.validate(config, votesack.schema())


def test_the_table_marks_the_best_and_those_that_the_test_cannot_tell_from_it(study):
    summary = votesack.summary(study[2], baseline="ours")
    for pool in ("first", "second"):
        values = {name: [] for name in METHODS}
        for run in (run for run in study[2] if run.pool == pool):
            values[run.method].append(run.heldout_value)
        best = max(values, key=lambda name: np.mean(values[name]))
        for row in (row for row in summary.cases if row.pool == pool):
            gaps = np.subtract(values[best], values[row.method])
            is_tied = gaps.mean() < stats.t.ppf(0.975, 3) * gaps.std(ddof=1) * (1 / 4 + 1) ** 0.5
            assert row.standing == ("best" if row.method == best else "tied" if is_tied else None)
    assert {row.standing for row in summary.cases} == {"best", "tied", None}
    marked = sum(bool(row.standing) for row in summary.cases)
    assert summary.to_latex().count(r"\textbf") == summary._repr_html_().count("<b>") == marked
    assert summary.to_markdown().count("**") == 2 * marked
    assert "| method | first | second |" in summary.to_markdown()
    assert r"one\_weight" in summary.to_latex()


def test_each_point_has_the_summarys_interval(study):
    runs = [run for run in study[2] if run.pool == "first"]
    against_cost, claimed = (plot.figure.axes[0] for plot in _pool_plots(runs, None))
    bars = {bars.get_label(): bars[2][0].get_segments()[0][:, 1] for bars in against_cost.containers}
    for row in votesack.summary(runs).cases:
        assert bars[row.method] == pytest.approx([row.low, row.high])
    ends = [bar[:, 1] for bars in claimed.containers for bar in bars[2][0].get_segments()]
    assert np.ravel(sorted(map(tuple, ends))) == pytest.approx(
        np.ravel(sorted(run.heldout_interval for run in runs))
    )


def test_renaming_repeats_no_run(study, tmp_path, caplog):
    folder, config, _ = study
    config = config | {"grid": {"pool": config["grid"]["pool"][0]}}
    votesack.run(config | {"methods": {"old": METHODS["ours"]}}, tmp_path, root=folder)
    caplog.set_level("INFO", "votesack")
    votesack.run(
        config | {"methods": {"<b>new": METHODS["ours"], "twin": METHODS["ours"]}}, tmp_path, root=folder
    )
    assert "1 stored, 0 to do" in caplog.text
    assert [row.method for row in votesack.summary(tmp_path).cases] == ["<b>new", "twin"]
    assert "<b>new" not in votesack.report(tmp_path).read_text()


def test_a_requirement_is_checked_on_the_held_out_rows_or_declined(study, tmp_path):
    folder, config, _ = study
    methods = {"met": {"require": "recall >= 0.8"}, "too much": {"require": "accuracy >= 0.99"}}
    met, refused = votesack.run(
        config | {"methods": methods, "grid": {"pool": config["grid"]["pool"][0]}}, tmp_path, root=folder
    )
    assert (met.heldout_requirements_kept, refused.status) == (True, "declined")
    assert str(votesack.load_runs(tmp_path)[0].result) == str(met.result)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"seed": 1}, "methods.x.seed: is also in the grid"),
        ({"objectiv": "measured"}, "methods.x.objectiv: unknown option; did you mean 'objective'"),
        ({"selector": "top"}, "methods.x.selector"),
    ],
)
def test_a_mistake_in_a_method_is_named(study, tmp_path, options, said):
    with pytest.raises(VotesackError, match=said):
        votesack.run(study[1] | {"methods": {"x": options}}, tmp_path, root=study[0])


def test_classifiers_may_be_named_too(tmp_path):
    kinds = {"tree": "DecisionTreeClassifier", "bayes": "GaussianNB"}
    methods = {name: {"classifier": {"kind": "sklearn", "name": own}} for name, own in kinds.items()}
    runs = votesack.run({"data": "sklearn:iris", "methods": methods}, tmp_path)
    assert [row.method for row in votesack.summary(runs).cases] == ["tree", "bayes"]
    assert runs[0].heldout_interval[0] < runs[0].heldout_value < runs[0].heldout_interval[1]


def test_a_method_with_its_own_budget_runs_once_and_stands_at_each_of_the_others(study, tmp_path):
    folder, config, _ = study
    config = {key: value for key, value in config.items() if key != "budget"}
    config["methods"] = {name: METHODS[name] for name in ("ours", "everyone")}
    config["grid"] = {"pool": config["grid"]["pool"][:1], "budget": [1, 3], "seed": [0, 1]}
    runs = votesack.run(config, tmp_path, root=folder)
    assert [run.method for run in runs] == ["ours"] * 4 + ["everyone"] * 2
    cases = [(row.case, row.method, row.count) for row in votesack.summary(runs).cases]
    assert cases == [(budget, method, 2) for budget in "13" for method in ("ours", "everyone")]

    config["grid"] |= {"budget": 3, "require": ["recall >= 0.3", "recall >= 0.5"]}
    rows = votesack.summary(votesack.run(config, tmp_path / "required", root=folder)).cases
    assert len({row.case for row in rows}) == 2
    assert {row.method for row in rows} == {"ours", "everyone"}
