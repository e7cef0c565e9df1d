"""A cascade of its own: ask a cheap member, and pass its least confident examples to a second one."""

from itertools import permutations
from typing import Literal

import numpy as np

import votesack
from votesack import plugin


class Escalate(plugin.Rule):
    """The first member's label if its confidence reaches `least`, and otherwise the second's."""

    kind: Literal["escalate"] = "escalate"
    first: str
    second: str
    least: float

    def bind(self, panel):
        return EscalatePolicy(panel, self)


class EscalatePolicy(plugin.Policy):
    def __init__(self, panel, rule):
        super().__init__(panel)
        self.rule = rule

    def step(self, answers):
        first = answers.get(self.rule.first)
        if first is None:
            return plugin.Ask([self.rule.first])
        is_sure = first.label is not None and (first.confidence or 0) >= self.rule.least
        name = self.rule.first if is_sure else self.rule.second
        return plugin.Verdict(answers[name].label) if name in answers else plugin.Ask([name])


class Thresholds(plugin.Learner):
    """Tries each member alone, and each pair at a few thresholds."""

    kind: Literal["thresholds"] = "thresholds"

    def fit(self, pool, goal):
        return ThresholdsFit(pool, goal)


class ThresholdsFit(plugin.Fit):
    def __init__(self, pool, goal):
        super().__init__(pool, goal)
        self.choices = [self.tried([member], plugin.Vote()) for member in range(len(pool))]
        for first, second in permutations(range(len(pool)), 2):
            for least in np.linspace(0.5, 0.95, 10):
                rule = Escalate(first=pool.names[first], second=pool.names[second], least=least)
                self.choices.append(self.tried(sorted([first, second]), rule))

    def tried(self, members, rule):
        found = votesack.Ensemble.of(self.pool, members, rule).evaluate(self.pool)
        return plugin.Learned(members, rule, value=found.accuracy, mean_cost=found.mean_cost)

    def policy(self, budget):
        allowed = [choice for choice in self.choices if budget.allows(choice.members)]
        within = [choice for choice in allowed if choice.mean_cost <= budget.mean]
        return max(within, key=lambda choice: (choice.value, -choice.mean_cost), default=None)


@plugin.hookimpl
def votesack_components():
    return [Escalate, Thresholds]
