"""An ensemble's neighbours, the bill that they hold, and their lines in the log."""

import json

import pytest

import votesack
from gateways import router, topics
from live_members import Members, truth_of

NAMES = ("small", "medium", "large")


@pytest.fixture(scope="module")
def ensemble():
    return Members().selected(*NAMES, mean_budget=3)


def test_neighbours_lie_on_both_sides_and_are_saved(ensemble, tmp_path):
    costs = [own.expected.mean_cost for own in ensemble.neighbours]
    assert costs == sorted(costs)
    assert (costs[0], costs[-1] > 6) == (1, True)
    ensemble.save(tmp_path / "e.json")
    assert votesack.load(tmp_path / "e.json") == ensemble
    assert votesack.load(tmp_path / "e.json").version == ensemble.version
    assert len({own.version for own in [ensemble, *ensemble.neighbours]}) == len(costs) + 1


@pytest.mark.parametrize("options", [{"budget": 25}, {"mean_budget": 3, "promise": 0.9}])
def test_a_hard_budget_and_a_promise_have_none(options):
    assert Members().selected(*NAMES, **options).neighbours == []


def test_neighbours_keep_the_constraints():
    found = Members().selected(*NAMES, mean_budget=2, exclude=["large"])
    assert {name for own in found.neighbours for name in own.members} == {"small", "medium"}


@pytest.mark.parametrize("factor", [0.5, 2])
def test_the_bill_is_held_and_the_log_is_evaluated_as_it_was_served(ensemble, tmp_path, factor):
    members, log = Members(), tmp_path / "log.jsonl"
    members.prices = {name: factor * price for name, price in members.prices.items()}
    rows = [{"prompt": own, "truth": truth_of(own), "part": own[-1]} for own in members.prompts(4000)]
    with votesack.connect(ensemble, members.config(*NAMES), log=log, log_columns=["part"]) as live:
        right = [live.decide(row).label == row["truth"] for row in rows]
    assert 0.93 <= members.paid / 4000 / 3 <= 1.005
    assert json.loads(log.read_text().partition("\n")[0])["policy_version"] == ensemble.version
    found = ensemble.evaluate(log, by="part")
    assert (found.examples, found.accuracy, found.mean_cost) == pytest.approx(
        (4000, sum(right) / 4000, members.paid / 4000)
    )
    assert found.parts["7"].accuracy == pytest.approx(sum(right[7::10]) / 400)
    assert "decided by a neighbour" in " ".join(found.notes)


def test_a_routers_log_without_prompts_is_evaluated_by_each_neighbour(server, tmp_path):
    ensemble, config = router(server, inputs=["prompt"])
    ensemble.save(tmp_path / "e.json")
    assert votesack.load(tmp_path / "e.json") == ensemble
    assert (tmp_path / "e.json").read_text().count('"featurizer"') == 1
    with votesack.connect(ensemble, config, log=tmp_path / "log.jsonl", mean_budget=2) as live:
        decisions = [live.decide(prompt) for prompt in topics(270)["prompt"][120:]]
    assert "theorem" not in (tmp_path / "log.jsonl").read_text()
    found = ensemble.evaluate(tmp_path / "log.jsonl")
    assert found.mean_cost == pytest.approx(sum(own.cost for own in decisions) / 150)
    assert found.mean_cost < 3


def test_another_ensembles_lines_are_left_out(ensemble, tmp_path):
    members, log = Members(), tmp_path / "log.jsonl"
    for own, count in ((members.selected("medium", budget=4), 30), (ensemble, 10)):
        with votesack.connect(own, members.config(*NAMES), log=log) as live:
            members.send(live, count)
    found = ensemble.evaluate(log)
    assert (found.examples, found.notes[0]) == (
        10,
        "30 of the log's lines are another ensemble's, and are left out.",
    )


def test_it_says_so_when_even_the_cheapest_is_too_expensive_and_not_before(ensemble, caplog):
    members = Members()
    with votesack.connect(ensemble, members.config(*NAMES)) as live:
        for factor, warnings in ((2, 0), (2, 1)):
            members.prices = {name: factor * price for name, price in members.prices.items()}
            members.send(live, 1000)
            assert caplog.text.count("Even the cheapest policy cannot hold it.") == warnings


def test_a_neighbour_that_the_config_lacks_is_left_out():
    members = Members()
    ensemble = members.selected(*NAMES, mean_budget=1)
    with (
        pytest.warns(UserWarning, match="A neighbour is left out.*the config lacks"),
        votesack.connect(ensemble, members.config("small"), mean_budget=9) as live,
    ):
        assert members.send(live, 300)[1] == 1


def test_on_defer_answers_what_the_promise_leaves(serve):
    members = Members()
    ensemble, config = members.selected("small", budget=1, promise=0.88), members.config("small", "large")
    prompts = members.prompts(40)
    with (
        votesack.connect(ensemble, config) as plain,
        votesack.connect(ensemble, config, on_defer="large") as live,
    ):
        pairs = {prompt: (plain.decide(prompt), live.decide(prompt)) for prompt in prompts}
    deferred = [prompt for prompt, (before, _) in pairs.items() if before.deferred]
    assert 0 < len(deferred) < 40
    for prompt, (before, after) in pairs.items():
        answered = votesack.Decision(truth_of(prompt), None, True, ["small", "large"], [], 21, "large")
        assert after == (answered if before.deferred else before)
    reply, headers = serve(ensemble, config, on_defer="large").ask(deferred[0])
    assert (reply.choices[0].message.content, headers["x-votesack-member"]) == (
        truth_of(deferred[0]),
        "large",
    )


def test_the_log_has_what_the_fallback_cost(tmp_path):
    members = Members()
    ensemble = members.selected("small", budget=1, promise=0.88)
    with votesack.connect(
        ensemble, members.config("small", "large"), on_defer="large", log=tmp_path / "log.jsonl"
    ) as live:
        _, cost = members.send(live, 60)
    assert ensemble.evaluate(tmp_path / "log.jsonl").mean_cost == pytest.approx(cost)
    assert cost > 2


def test_another_budget_inherits_no_debt(ensemble, tmp_path):
    members = Members()
    ensemble.replaced(budget=0.003).save(path := tmp_path / "e.json")
    with votesack.connect(path, members.config(*NAMES)) as live:
        members.send(live, 100)
        ensemble.save(path)
        live.reload()
        assert members.send(live, 500)[1] > 2
