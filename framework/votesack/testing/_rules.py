"""What every rule must do."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

import votesack
from votesack import plugin
from votesack.testing._contract import Contract, assert_round_trips
from votesack.testing._served import assert_serves_alike
from votesack.testing._strategies import points, votes


class RuleContract(Contract):
    """Needs the fixture `rule`. Set `members` if its options name any, and `inputs` if it reads any."""

    members: Sequence[str] = ("a", "b", "c")
    inputs: Mapping[str, Sequence[Any]] = MappingProxyType({})
    """For each input, the values that the examples have in turn."""

    def test_config_round_trips(self, rule: plugin.Rule) -> None:
        assert_round_trips(rule)

    def test_every_driver_and_the_saved_file_decide_alike(self, rule: plugin.Rule, tmp_path: Path) -> None:
        pool = votesack.read_pool(
            {"name": self.members, "accuracy": np.linspace(0.6, 0.9, len(self.members))}
        )
        ensemble = votesack.Ensemble.of(pool, range(len(pool)), rule)
        tables = points(self.members) if rule.takes == "points" else votes(self.members)

        def check(table: dict[str, list[Any]]) -> None:
            examples = len(next(iter(table.values())))
            inputs = {name: list(islice(cycle(values), examples)) for name, values in self.inputs.items()}
            assert_serves_alike(ensemble, table | inputs, tmp_path)

        self._for_all(tables, check)
