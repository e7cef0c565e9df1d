"""The page of `--report`: its figures, its words, and that users' text stays text."""

import html
import io
import json
import re
import signal

import numpy as np
import pytest

import votesack
from browser import in_a_browser, needs_chromium
from live_members import Members
from traffic import traffic
from votesack import VotesackError
from votesack.selection.page import Curve, per_thousand

MEMBERS = {"name": ["small", "medium", "large"], "cost": [1, 3, 20]}
HOSTILE = "<script>alert(1)</script> & $x^$ \x1b[2J"


def table(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=rows)
    votes = {"truth": truth}
    for name, sharpness in zip(MEMBERS["name"], (2, 3, 6), strict=True):
        sure = rng.beta(sharpness, 1, rows)
        votes[name] = np.where(rng.random(rows) < sure, truth, (truth + rng.integers(1, 3, rows)) % 3)
        votes[f"{name}_confidence"] = sure
    return votes


def words(page):
    body = re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", page)
    return " ".join(html.unescape(body).split())


@pytest.fixture
def reported(monkeypatch):
    """Gives a call's result and the words of its page. Plots are slow, and other tests look at them."""
    monkeypatch.setattr("votesack.selection.select.curve_around", lambda *_: [])
    monkeypatch.setattr(Curve, "figure", lambda *_: None)
    monkeypatch.setattr("votesack.selection.plots.rendered", lambda *_, **__: b"")

    def call(function, *arguments, **options):
        result = function(*arguments, report=(page := io.StringIO()), **options)
        return result, words(page.getvalue())

    return call


def signed(count, direction):
    return int(count) * (1 if direction == "more" else -1)


def test_the_saving_and_the_risk_are_those_of_the_result(reported):
    votes = table()
    result, said = reported(votesack.select, MEMBERS, votes=votes, mean_budget=4)
    cost = max(result.expected_cost, result.estimate.mean_cost)
    assert f"This cascade costs {1 - cost / 20:.0%} less than “large”" in said
    assert f"large alone 20,000 This cascade {1000 * cost:,.0f} Saved {20_000 - 1000 * cost:,.0f}" in said
    large = np.mean(votes["large"] == votes["truth"])
    assert f"large alone {large:.2%} (" in said
    lead = 1000 * (result.estimate.accuracy - large)
    found = re.search(r"about (\d+) (\w+) right than.*?between (\d+) (\w*) ?and (\d+) (\w+)", said).groups()
    middle = signed(*found[:2])
    low, high = sorted([signed(found[2], found[3] or found[5]), signed(*found[4:])])
    margin = 1000 * result.comparison.gain_margin
    assert middle == round(lead) < 0
    assert (low, high) == (np.floor(lead - margin), np.ceil(lead + margin))
    for name, usage in result.usage.items():
        assert f"{name} {usage.examples:.1%}" in said
    assert sum(result.comparison.served.values()) == pytest.approx(1, abs=0.03)
    assert "like the 600 recorded examples" in said


def test_against_the_best_member_within_the_budget_it_is_the_printed_gain(reported):
    result, said = reported(votesack.select, MEMBERS, votes=table(), budget=4, against="medium")
    assert result.best_single.name == "medium"
    gain = result.estimate.gain, result.estimate.gain_margin
    assert (result.comparison.gain, result.comparison.gain_margin) == pytest.approx(gain)
    assert re.search(r"This vote costs \d+% more than “medium”.* Extra cost", said)


def test_a_report_changes_no_result(reported):
    result, _ = reported(votesack.select, MEMBERS, votes=table(), mean_budget=4)
    plain = votesack.select(MEMBERS, votes=table(), mean_budget=4)
    assert result.model_dump(exclude={"seconds"}) == plain.model_dump(exclude={"seconds"})


def test_recorded_bills_are_the_members_cost(reported):
    votes = table() | {"large_cost": np.full(600, 40.0)}
    assert "large alone 40,000" in reported(votesack.select, MEMBERS, votes=votes, budget=4)[1]


def test_a_frontier_is_about_the_cheapest_that_matches(reported):
    results, said = reported(votesack.frontier, MEMBERS, votes=table(2000), cascade=True, steps=8)
    matching = next(result for result in results if result.matches and result.matches.name == "large")
    assert f"This cascade {matching.estimate.accuracy:.2%} (" in said
    assert f"costs {1 - matching.matches.cost_share:.0%} less than “large”" in said


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reference": "large"}, r"about \d+ get a different answer from that of large.*not accuracy"),
        ({"infer_truth": True}, r"it agrees with .* than large does.*No true answers were known"),
        ({"metric": "log_loss"}, r"Its log_loss is about [\d.]+ worse than that of large"),
        ({"metric": "f1_macro"}, r"Its f1_macro is about [\d.]+ points worse than that of large"),
        ({"estimate": False}, r"The risk is not known.*accuracy on the given examples"),
        (
            {"promise": 0.85},
            r"than “large”, but defers \d+% of the requests.*an accuracy of at least 85.00%",
        ),
        ({"require": "accuracy >= 0.5"}, r"The requirement accuracy >= 0.5 is met"),
        (
            {"exclude": ["small", "medium"], "budget": 20},
            r"Keep using “large” The answers are those of large itself",
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_kind_of_figure_is_called_what_it_is(reported, options, expected):
    votes = table()
    if {"reference", "infer_truth"} & options.keys():
        del votes["truth"]
    assert re.search(expected, reported(votesack.select, MEMBERS, votes=votes, **{"budget": 4} | options)[1])


def test_a_member_that_its_rule_overrules_is_not_called_unchanged(reported):
    rng = np.random.default_rng(0)
    truth, sure = rng.integers(2, size=1000), rng.random(1000)
    votes = {"truth": truth, "only": np.where(sure > 0.2, truth, 1 - truth), "only_confidence": sure}
    result, said = reported(votesack.select, votes=votes)
    assert "the same member, but the rule overrules some" in str(result)
    assert re.search(r"about \d+ more right than only", said)


def test_a_frontier_is_tested_against_the_named_member(reported):
    options = {"votes": table(3000), "cascade": True, "steps": 12}
    _, said = reported(votesack.frontier, MEMBERS, against="medium", **options)
    (matching,) = votesack.frontier(MEMBERS, target="medium", **options)
    assert f"This cascade costs {1 - matching.matches.cost_share:.0%} less than “medium”" in said


def test_the_member_keeps_its_own_threshold_under_a_requirement(reported):
    rng = np.random.default_rng(0)
    votes = {"truth": (rng.random(2000) < 0.2).astype(int)}
    for name, skill in zip(MEMBERS["name"], (1, 1.5, 2), strict=True):
        odds = np.exp(skill * (votes["truth"] - 1 + rng.normal(0, 0.5, 2000)))
        votes |= {f"{name}_p_1": odds / (1 + odds), f"{name}_p_0": 1 / (1 + odds)}
    options = {"votes": votes, "budget": 20, "require": "recall >= 0.9", "include": ["large"]}
    _, said = reported(votesack.select, MEMBERS, against="large", **options)
    shown = float(re.search(r"large alone ([\d.]+)%", said)[1])
    assert shown == pytest.approx(100 * np.mean((votes["large_p_1"] > 0.5) == votes["truth"]), abs=0.1)
    assert "large alone was not shown to meet the requirements" in said
    assert not re.search("nothing is risked|Keep using", said)


@pytest.mark.parametrize(
    ("costs", "budget", "unit"),
    [({}, 2, "a cost is a number of calls"), ({"watts": [1, 2, 3]}, {"watts": 3}, "column 'watts'")],
)
def test_it_says_what_a_cost_is(reported, costs, budget, unit):
    assert unit in reported(votesack.select, {"name": MEMBERS["name"]} | costs, budget, votes=table())[1]


def test_a_member_that_meets_the_requirement_as_it_is_is_not_faulted(reported):
    votes = table()
    votes["large"] = np.where(np.arange(600) % 10, votes["large"], None)
    options = {"votes": votes, "budget": 20, "exclude": ["small", "medium"]}
    assert "not shown" not in reported(votesack.select, MEMBERS, require="recall(1) >= 0.5", **options)[1]
    _, said = reported(votesack.select, MEMBERS, evidence="labels", **options)
    assert "Keep using “large”" in said
    assert not re.search(r"Using only large [\d.]+%", said)


def test_repeated_prompts_are_not_shown_as_categories(reported):
    votes = traffic(600)
    votes["prompt"] = [f"My secret about {topic}" for topic in votes["topic"]]
    result, said = reported(votesack.select, votes=votes, inputs=["prompt"], estimate=False)
    assert "prompt" in result.routes
    assert "secret" not in said


def test_a_first_ctrl_c_while_the_page_is_drawn_loses_no_result(reported, monkeypatch):
    monkeypatch.setattr(Curve, "figure", lambda _, inches: inches < 5 and signal.raise_signal(signal.SIGINT))
    try:
        result, _ = reported(votesack.select, MEMBERS, votes=table(), budget=4)
    except KeyboardInterrupt:
        pytest.fail("the result was lost")
    assert result.members


def test_accuracies_alone_claim_no_interval(reported):
    _, said = reported(votesack.frontier, MEMBERS | {"accuracy": [0.8, 0.85, 0.9]})
    assert "predicted from each member's own accuracy" in said
    assert "confidence" not in said


def test_a_router_says_who_gets_each_category(reported):
    options = {"votes": traffic(600), "inputs": ["topic"], "estimate": False}
    _, said = reported(votesack.select, {"name": ["m0", "m1", "m2"], "cost": [1, 1, 1]}, **options)
    assert re.search(r"This router.*asked first.*maths", said)


def test_a_gateways_page_has_its_account(reported, tmp_path):
    members = Members()
    ensemble = votesack.select({"name": ["small"], "accuracy": [0.8]}).ensemble
    config = members.config("small", "large")
    with votesack.connect(ensemble, config, audit=0.5, reference="large", out=tmp_path) as live:
        with pytest.raises(VotesackError, match="no request yet"):
            votesack.status(tmp_path, report=io.StringIO())
        members.send(live, 200)
    found, said = reported(votesack.status, tmp_path)
    assert f"large alone 20,000 This gateway {per_thousand(found.cost / 200)}" in said
    assert f"about {1000 * (1 - found.agreement):.0f} get a different answer from that of large" in said
    assert f"With 90% confidence, the true figure is at most {np.ceil(1000 * (1 - found.low)):.0f}." in said
    assert "100.0% of the requests were answered without asking large" in said
    assert "How often cascades agree with large" in said


@pytest.mark.parametrize(("cost", "shown"), [(1e-10, "0.0000001"), (0.012345, "12.3"), (1234.5, "1,234,500")])
def test_a_cost_has_no_exponent(cost, shown):
    assert per_thousand(cost) == shown


def test_what_cannot_be_reported_is_refused_before_the_work(cli, write, tmp_path):
    members, mine = write("name,accuracy\na,0.8\n"), write("<p>Mine</p>", "mine.html")
    for flags, message in [
        (["--against", "a"], "--against: .* needs --report"),
        (["--report", tmp_path / "page.pdf"], "must end in .html"),
        (["--report", mine], "is not a report"),
        (["--report", tmp_path / "page.html", "--against", "b"], "unknown member 'b'"),
    ]:
        ran = cli("select", members, *flags)
        assert (ran.code, ran.out) == (2, "")
        assert re.search(message, ran.err)
    assert mine.read_text() == "<p>Mine</p>"


@pytest.fixture
def hostile_page(cli, write, tmp_path):
    names = [HOSTILE, "b" * 80, "c"]
    lines = [f'"{name}",{cost},{0.7 + cost / 100}' for name, cost in zip(names, (20, 2, 1), strict=True)]
    page, saved = tmp_path / "page.html", tmp_path / "ensemble.json"
    members = write("\n".join(["name,cost,accuracy", *lines]))
    ran = cli("select", members, "--budget", 2, "--report", page, "--out", saved, "--json")
    assert json.loads(ran.out)["members"] == votesack.load(saved).members
    return page


def test_users_text_stays_text_and_nothing_is_fetched(hostile_page):
    page = hostile_page.read_text()
    assert "<script>alert(1)</script> & $x^$" in words(page)
    assert not re.search(r"<script|\x1b|(src|srcset|href)=\"(?!data:)", page)
    assert page.count("data:image/svg+xml;base64,") == 2


@needs_chromium
@pytest.mark.slow
def test_it_fits_a_narrow_window(hostile_page):
    # A second page holds the report in a frame and measures it, since the report itself may run no script.
    probe = hostile_page.with_name("probe.html")
    probe.write_text(
        '<iframe src="page.html" width="320" onload="const d = this.contentDocument; '
        "document.body.innerText = JSON.stringify([d.documentElement.scrollWidth <= 320, "
        'd.images[0].naturalWidth < 500, d.scripts.length])"></iframe>'
    )
    assert in_a_browser(probe) == [True, True, 0]
