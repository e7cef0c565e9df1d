from edit import *
p=Path("plugins/votesack_plugins/voting/tally.py"); t=p.read_text()
t=sub(t, between(t,"        # [j, a, b]: the least that the j-th","\n    def step("), "        # Made on first use, and shared with the copies for single examples.\n        self._leads = cache(lambda: _Leads.of([rule.says[name] for name in panel.order]))\n",
"class SoftPolicy(", '''class _Leads(NamedTuple):
    """What the members, in the order of asking, can do to one label's lead over another."""

    swings: Floats
    """[j, a, b]: the least that the j-th member can add to a's lead over b."""
    needed: Floats
    """[j, a, b]: the lead that a needs over b after j members."""
    largest: list[float]
    """[j]: the most that the first j members can add to a lead."""
    surpluses: list[float]
    """[j]: by how much the first j + 1 members can at best pass the least lead that would end it."""

    @classmethod
    def of(cls, tables: list[ScoreTable]) -> "_Leads":
        swings = np.array([table.worst_swings() for table in tables])
        others = ~np.eye(swings.shape[1], dtype=bool)
        needed = (_MARGIN - np.cumsum(swings[::-1], axis=0)[::-1]) * others
        largest = np.cumsum(-swings.min(axis=(1, 2)))
        least_needed = np.append(needed[1:, others].min(axis=1), 0)
        return cls(swings, needed, [0.0, *largest.tolist()], (largest - least_needed + _MARGIN).tolist())


class SoftPolicy(''',
"            rivals = scores\n            if not self.labels:", "            _, needed, largest, surpluses = self._leads()\n            rivals = scores\n            if not self.labels:",
"self._needed[asked, leader]","needed[asked, leader]","bisect_left(self._surpluses, self._largest_leads[asked]","bisect_left(surpluses, largest[asked]",
"self._surpluses[asked - 1] + head_start >= 0","self._leads().surpluses[asked - 1] >= -head_start","self._needed[asked]","self._leads().needed[asked]","self._swings.mean","self._leads().swings.mean",
"from itertools","from functools import cache\nfrom itertools")
p.write_text(t)
p=Path("plugins/votesack_plugins/cascades/graph.py"); t=p.read_text()
t=sub(t, '"""Of one answer\'s score: level + by_evidence · evidence + (by_trait + by_trait_and_evidence · its own) · z.', '"""A member\'s score = level + by_evidence · evidence + (by_trait + by_trait_and_evidence · its own) · z.',
"Only from format 2: score tables in place of the graph's. A tie then goes to the most accurate member.", "From format 2: score tables in place of the graph's. A tie then goes to the most accurate member.",
"In the order of asking, each member's `Contribution`; or its answers, if states have their own tables.", "In the order of asking, each member's `Contribution`; or its answers, if states have tables.",
"            assert state.pick and self.predicted\n", "            assert state.pick is not None\n", "self._graph.evidence, self.predicted.traits)", "self._graph.evidence, self._traits)",
"            assert state.pick and predicted\n", "            assert state.pick is not None\n", "pick.many(heard, predicted.traits)", "pick.many(heard, self._traits[rows])",
"        assert self._graph.routing and self.predicted\n        levels = [branch.curve[:1] for branch in self._graph.routing.branches]\n        return best_of(self._routing.predicted_gains(self.predicted, 1) + levels)",
"        assert self.predicted is not None\n        return best_of(self._routing.predicted_gains(self.predicted, 1) + self._first_gains)",
"        self._state_of = ", "        self._first_gains = [way.curve[:1] for way in graph.routing.branches] if graph.routing else []\n        self._state_of = ",
"    def _prepared(", "    @property\n    def _traits(self) -> Floats:\n        assert self.predicted is not None\n        return self.predicted.traits\n\n    def _prepared(",
between(t, "        return (\n            state,\n", "\n    def orders"), "        tally = SingleTally(state.vote, tables, graph.labels, graph.gains) if state.vote else None\n        return state, _Node(state, graph), tally\n",
'        state = {"vote"', '        state: dict[str, Any] = {"vote"')
p.write_text(t)
for f,a,b in [("plugins/votesack_plugins/cascades/rules.py","Asks the member that is predicted to be best for its price, and the next if that one gives no answer.","Asks the member with the best forecast for its price, and the next if that one gives no answer."),
("plugins/votesack_plugins/forecasts/forecast.py","Each example's set of weights. It goes by the hash's last digits, so it is independent of the ticket.","Each example's set of weights, by the hash's last digits, which are independent of the ticket.")]:
    Path(f).write_text(sub(Path(f).read_text(),a,b))
