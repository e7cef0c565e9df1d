"""What every rule must do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import votesack
from votesack import plugin
from votesack.testing._contract import Contract, assert_round_trips
from votesack.testing._served import assert_serves_alike
from votesack.testing._strategies import points, votes


class RuleContract(Contract):
    """Needs the fixture `rule`. Set `members` if its options name any."""

    members: Sequence[str] = ("a", "b", "c")

    def test_config_round_trips(self, rule: plugin.Rule) -> None:
        assert_round_trips(rule)

    def test_every_driver_and_the_saved_file_decide_alike(self, rule: plugin.Rule, tmp_path: Path) -> None:
        pool = votesack.read_pool(
            {"name": self.members, "accuracy": np.linspace(0.6, 0.9, len(self.members))}
        )
        ensemble = votesack.Ensemble.of(pool, range(len(pool)), rule)
        tables = points(self.members) if rule.takes == "points" else votes(self.members)
        self._for_all(tables, lambda table: assert_serves_alike(ensemble, table, tmp_path))
