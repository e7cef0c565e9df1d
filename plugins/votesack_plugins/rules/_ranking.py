"""A router: it ranks the members for each example, and asks down that list until one answers.

merit = forecast skill − price · forecast cost
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._batch_accumulators import first_true
from votesack_plugins.rules._graph import TIE
from votesack_plugins.rules._with_forecast import ForecastPolicy


def best_of(merits: Floats) -> Ints:
    """From members × examples. A tie goes to the first."""
    return first_true(merits >= merits.max(axis=0) - TIE)


def ask_in_turn(merits: Floats, ask: Callable[[Ints, Ints], NDArray[np.bool_]]) -> None:
    """In each round, `ask` gets the open rows and each one's member, and says which of them answered."""
    rows = np.arange(merits.shape[1])
    for _ in range(len(merits)):
        chosen = best_of(merits)
        if not (still_open := np.flatnonzero(~ask(rows, chosen))).size:
            return
        rows, merits = rows[still_open], merits[:, still_open]
        merits[chosen[still_open], np.arange(len(rows))] = -np.inf


class RankingPolicy(ForecastPolicy):
    """Without a forecast it keeps to the order of `names`, which otherwise settles ties."""

    reads_details = False

    def __init__(self, panel: plugin.Panel, names: Sequence[str], price: float) -> None:
        super().__init__(panel)
        self._names = names
        self._price = price

    def orders(self) -> list[Sequence[str]]:
        return [self._names]

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        for name, answer in answers.items():
            if answer.label is not None:
                skill = None if self.foreseen is None else float(self.foreseen.skill(name)[0])
                return plugin.Verdict(name, skill)
        unasked = [name for name in self._names if name not in answers]
        if not unasked:
            return plugin.Verdict(None)
        return plugin.Ask([unasked[best_of(self._merits(unasked, 1))[0]]])

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        served, skill = np.full(batch.examples, -1), np.zeros(batch.examples)

        def ask(rows: Ints, chosen: Ints) -> NDArray[np.bool_]:
            for place in np.flatnonzero(np.bincount(chosen)).tolist():
                name, its_rows = self._names[place], rows[chosen == place]
                served[its_rows] = batch.ask(name, its_rows).values
                if self.foreseen:
                    skill[its_rows] = self.foreseen.skill(name)[its_rows]
            return served[rows] >= 0

        ask_in_turn(self._merits(self._names, batch.examples), ask)
        return plugin.Verdicts(served, skill if self.foreseen else None)

    def _merits(self, names: Sequence[str], examples: int) -> Floats:
        if (foreseen := self.foreseen) is None:
            return np.zeros((len(names), examples))
        return np.array([foreseen.skill(name) - self._price * foreseen.cost(name) for name in names])
