"""A rule of its own: the most accurate member decides, unless the next two agree."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import votesack
from votesack import plugin


class Overrule(plugin.Rule):
    """The first member's label, unless the next two agree on one."""

    kind: Literal["overrule"] = "overrule"

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        return OverrulePolicy(panel)


class OverrulePolicy(plugin.Policy):
    reads_details = False

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        first, *pair = self.panel.priority[:3]
        if len(pair) == 2:
            if not answers:
                return plugin.Ask(pair)
            one, other = (answers[name].label for name in pair)
            if one is not None and one == other:
                return plugin.Verdict(one)
        return plugin.Verdict(answers[first].label) if first in answers else plugin.Ask([first])


class Overruled(plugin.Objective):
    """The share of the recorded examples that the rule `overrule` gets wrong."""

    kind: Literal["overruled"] = "overruled"
    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ()

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return OverruledScorer(pool)


class OverruledScorer(plugin.Scorer):
    basis = "measured"
    capabilities = ()

    def rule(self, members: plugin.Members) -> plugin.Rule:
        return Overrule()

    def error(self, members: plugin.Members) -> float:
        # Scoring runs the very rule that will be served.
        ensemble = votesack.Ensemble.of(self.pool, members, self.rule(members))
        return float((~ensemble.right_on(self.pool)).mean())


@plugin.hookimpl
def votesack_components() -> list[type]:
    return [Overrule, Overruled]
