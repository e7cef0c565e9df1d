"""A rule of its own: the most accurate member decides, unless the next two agree."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import votesack


class Overrule(votesack.Rule):
    """The first member's label, unless the next two agree on one."""

    kind: Literal["overrule"] = "overrule"

    def bind(self, panel: votesack.Panel) -> votesack.Policy:
        return OverrulePolicy(panel)


class OverrulePolicy(votesack.Policy):
    def step(self, answers: Mapping[str, votesack.Answer]) -> votesack.Ask | votesack.Verdict:
        first, *pair = self.panel.priority[:3]
        if len(pair) == 2:
            if not answers:
                return votesack.Ask(pair)
            one, other = (answers[name].label for name in pair)
            if one is not None and one == other:
                return votesack.Verdict(one)
        return votesack.Verdict(answers[first].label) if first in answers else votesack.Ask([first])


class Overruled(votesack.Objective):
    """The share of the recorded examples that the rule `overrule` gets wrong."""

    kind: Literal["overruled"] = "overruled"
    needs: ClassVar[tuple[str, ...]] = ("votes",)

    def bind(self, pool: votesack.Pool) -> votesack.Scorer:
        return OverruledScorer(pool)


class OverruledScorer(votesack.Scorer):
    basis = "measured"
    capabilities = ()

    def rule(self, members: votesack.Members) -> votesack.Rule:
        return Overrule()

    def error(self, members: votesack.Members) -> float:
        # Scoring runs the very rule that will be served.
        ensemble = votesack.Ensemble.of(self.pool, members, self.rule(members))
        return float((~ensemble.right_on(self.pool)).mean())


@votesack.hookimpl
def votesack_components() -> list[type]:
    return [Overrule, Overruled]
