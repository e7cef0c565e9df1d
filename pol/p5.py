from edit import *
def ed(f,*p): Path(f).write_text(sub(Path(f).read_text(),*p))
def bt(f,a,b=None): return between(Path(f).read_text(),a,b)
C="framework/votesack/policy/"; P="plugins/votesack_plugins/"
ed(C+"evaluate.py","The two-sided quantile. It is Student's, where a few groups may be all that the variance rests on.","The two-sided quantile: Student's, where the variance may rest on a few groups.")
ed(C+"forms.py","Without a form, as from an old file, it checks only the declared labels.","Without a form, as from an old file, only declared labels are checked.")
ed(C+"ensemble.py","    _require_all(Ensemble, document)\n", "    if document.get(\"format_version\") != NEWEST_ENSEMBLE:\n        raise VotesackError(f\"format_version: there is no format {quoted(document.get('format_version'))}\")\n    _require_all(Ensemble, document)\n")
ed("framework/votesack/io/stored_ensemble.py","One of an unknown format is left for validation to refuse.","One of an unknown format is left as it is.")
f=P+"cascades/rules.py"
ed(f, bt(f,"        if self.graph:\n            return GraphPolicy(self.graph, panel, self.forecast, has","\n    def steps"), '''        if self.graph:
            return GraphPolicy(self.graph, panel, self.forecast, has_confidence=self.chances)
        return _RankingPolicy(self, panel)
''', bt(f,"def _ranking_state","Cascade = CascadeRule"), '''class _RankingPolicy(TallyPolicy):
    """Asks by falling merit, which is predicted skill − price · predicted cost, until one member answers.

    It is a graph that goes on only after a missing answer, but walked as one it took twice as long.
    """

    def __init__(self, rule: RouterRule, panel: plugin.Panel) -> None:
        super().__init__(panel, (), dict.fromkeys(panel.order, ScoreTable(bare=[[0]])), rule.forecast, None)
        self.has_confidence = rule.chances and rule.forecast is not None
        self._names = list(rule.forecast.members if rule.forecast else panel.priority)
        self._price = rule.price

    def orders(self) -> list[Sequence[str]]:
        return [self._names]

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        for name, answer in answers.items():
            if answer.label is not None:
                return self.verdict(name, float(self.predicted.skill(name)[0]) if self.predicted else 0)
        unasked = [name for name in self._names if name not in answers]
        return plugin.Ask([unasked[best_of(self._merits(unasked, 1))[0]]]) if unasked else plugin.Verdict(None)

    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        def ask(rows: Ints, chosen: Ints) -> NDArray[np.bool_]:
            for place in np.flatnonzero(np.bincount(chosen)).tolist():
                name, asked = self._names[place], rows[chosen == place]
                verdicts.values[asked] = batch.ask(name, asked).values
                if self.predicted and verdicts.confidence is not None:
                    verdicts.confidence[asked] = self.predicted.skill(name)[asked]
            return np.asarray(verdicts.values[rows] >= 0)

        ask_in_turn(self._merits(self._names, batch.examples), ask)

    def _merits(self, names: Sequence[str], examples: int) -> Floats:
        if (predicted := self.predicted) is None:
            return np.zeros((len(names), examples))
        return np.array([predicted.skill(name) - self._price * predicted.cost(name) for name in names])


'''+bt(P+"cascades/policy.py","def ask_in_turn")+"\n\n",
bt(f,"import math","from typing"),"from collections.abc import Callable, Mapping, Sequence\n","from pydantic","import numpy as np\nfrom numpy.typing import NDArray\nfrom pydantic",
bt(f,"from votesack import plugin","\n\nclass Informed"),'''import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import CascadeRule, Graph, GraphPolicy, best_of
from votesack_plugins.forecasts.forecast import Forecast
from votesack_plugins.voting.tally import Blend, ScoreTable, Soft, SoftPolicy, TallyPolicy
''',"            return GraphPolicy(self.graph, panel, self.forecast, has_confidence=self.chances)\n        return _RankingPolicy(self, panel)\n",
"XX", "        if self.graph:\nXX", "        policy = GraphPolicy(self.graph, panel, self.forecast) if self.graph else _RankingPolicy(self, panel)\n        policy.has_confidence = self.chances and self.forecast is not None\n        return policy\n",
"        self.has_confidence = rule.chances and rule.forecast is not None\n","")
Path(P+"cascades/policy.py").write_text("from votesack_plugins.cascades.graph import best_of as best_of  # MOVED\nfrom votesack_plugins.cascades.rules import ask_in_turn as ask_in_turn  # MOVED\n")
f=P+"voting/tally.py"
ed(f,"What soft votes and cascades share:","What soft votes, cascades and routers share:", '''or for the batch of `fill`.
    """
''','''or for the batch of `fill`.
        has_confidence: False for a router whose scores are no chances.
    """

    has_confidence = True
''', "        return verdicts\n\n    @abstractmethod", '''        return replace(verdicts, confidence=confidence.clip(0, 1) if self.has_confidence else None)

    def verdict(self, label: str | None, confidence: float) -> plugin.Verdict:
        return plugin.Verdict(label, min(max(confidence, 0), 1) if self.has_confidence else None)

    @abstractmethod''', "        verdicts = plugin.Verdicts(np.full(batch.examples, -1), np.zeros(batch.examples), probabilities)","        confidence = np.zeros(batch.examples)\n        verdicts = plugin.Verdicts(np.full(batch.examples, -1), confidence, probabilities)")
f=P+"cascades/graph.py"
ed(f, bt(f,"# A router's graph has a state","\n_Share"),"", "        *,\n"+bt(f,"        state_of: Callable","    ) -> None"),"", bt(f,'        """`state_of` makes',"        super()"),"",
"        self._has_confidence = has_confidence\n","", bt(f,"        self._state_of = ","\n    @property\n    def _traits"),'''        self._states = {state.asked: state for state in graph.states}
        # Each state is prepared when it is first reached. The copies for single examples share that.
        self._reached = cache(self._prepared)
''',"self._state_of(asked)","self._states[asked]","lru_cache","cache",
bt(f,"        asked = {*answers, name}","        return is_last"),"        state = self._states.get(frozenset([*answers, name]))\n        is_last = state is not None and state.pick is not None and not state.branches\n",
bt(f,"            if is_missing or state.least_gain","    def fill"),'''            gains = node.gains_for_one(standing, self.predicted)
            ticket = lottery_ticket(answers[next(iter(opening or answers))].label) if state.lottery else 0
            if is_missing or max(gains) + ticket > state.least_gain:
                return plugin.Ask([node.names[first_within(gains, GAIN_TIE)]])
        return self.verdict(standing.decision, standing.confidence)

''', bt(f,"        first, *_ = in_turn","            standing.write(verdicts, rows)"),"        if not node.names:\n",
"        goes_on |= best > state.least_gain\n","        first, *_ = in_turn = list(heard.values())\n        goes_on = (best > state.least_gain) | (in_turn[-1].codes < 0)\n")
