import pytest
from votesack_escalate import Escalate, Thresholds

import votesack.testing


class TestEscalate(votesack.testing.RuleContract):
    members = ("small", "large")

    @pytest.fixture
    def rule(self):
        return Escalate(first="small", second="large", least=0.8)


class TestThresholds(votesack.testing.LearnerContract):
    max_examples = 2

    @pytest.fixture
    def learner(self):
        return Thresholds()
