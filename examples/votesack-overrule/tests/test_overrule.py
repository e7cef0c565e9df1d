import pytest
from votesack_overrule import Overrule, Overruled

import votesack
import votesack.testing


class TestOverrule(votesack.testing.RuleContract):
    @pytest.fixture
    def rule(self):
        return Overrule()


class TestOverruled(votesack.testing.ObjectiveContract):
    max_examples = 10

    @pytest.fixture
    def objective(self):
        return Overruled()


def test_the_installed_rule_is_scored_served_saved_and_loaded(tmp_path):
    votes = {"truth": list("xxxxx"), "a": list("xxxxy"), "b": list("xxyyx"), "c": list("yzzxx")}
    result = votesack.select({"name": list("abc")}, votes=votes, objective="overruled", estimate=False)
    assert (result.members, result.accuracy) == (list("abc"), 1)
    result.ensemble.save(tmp_path / "ensemble.json")
    loaded = votesack.load(tmp_path / "ensemble.json")
    assert loaded.predict({"a": ["p", "p"], "b": ["q", "q"], "c": ["q", "r"]}) == ["q", "p"]
