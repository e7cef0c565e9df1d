"""Gives each answer its member's forecast skill as a confidence, joined with its own if it has one.

Votes and cascades learn what a confidence is worth, so that is all they need to weigh a vote by the input.
"""

from dataclasses import dataclass, replace

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._confidence import fit_confidence
from votesack_plugins.evidence._records import Records
from votesack_plugins.evidence._soft_outputs import rounded
from votesack_plugins.forecasts._fit import Fitted, fit_forecast
from votesack_plugins.rules._graph import Graph
from votesack_plugins.rules._score_table import ScoreTable
from votesack_plugins.rules._with_forecast import Blend, log_odds
from votesack_plugins.rules.informed import Informed
from votesack_plugins.rules.soft import Soft

# In log odds, for the level and for the two weights, which are both near 1 or below.
_PRIOR_SDS = np.array([5.0, 1.0, 1.0])
# In nats of marginal likelihood: what the forecast must add to a member's own confidence.
_LEAST_GAIN = 1.0


@dataclass(frozen=True, eq=False)
class InformedPool:
    """A forecast for a pool of votes, with the pool as the rules behind it see it."""

    fitted: Fitted
    blends: dict[str, Blend]
    pool: votesack.Pool
    with_soft_outputs: frozenset[str]
    """The members that have their own."""

    def rule(self, inner: Soft | Graph) -> plugin.Rule:
        tables = inner.says if isinstance(inner, Soft) else inner.evidence
        blends = {
            name: self.blends[name] for name, own in tables.items() if own.edges and name in self.blends
        }
        if isinstance(inner, Soft) and not blends:
            return inner
        return Informed(
            forecast=self.fitted.forecast.about(list(tables)),
            blends=blends,
            reads_soft_outputs=any(tables[name].table for name in self.with_soft_outputs & tables.keys()),
            vote=inner if isinstance(inner, Soft) else None,
            graph=inner if isinstance(inner, Graph) else None,
        )


def informed_pool(pool: votesack.Pool, *, with_costs: bool) -> InformedPool:
    votes = pool.votes
    assert votes is not None
    counts = Records(pool).weights

    def hits(rows: Ints) -> Floats:
        return np.asarray(votes.codes.take(rows, axis=1) == votes.truth[rows], dtype=float)

    fitted = fit_forecast(pool, pool.accuracy, hits, counts, with_costs=with_costs)
    blends, detailed = {}, dict(votes.detailed)
    for member, name in enumerate(pool.names if fitted.forecast.inputs else ()):
        answers, skill = votes.answers(member), fitted.foreseen.skill(name)
        if blend := _blend(answers, skill, answers.values == votes.truth, counts):
            blends[name] = blend
            detailed[member] = blend.many(answers, skill)
    own = [
        pool.names[member]
        for member, answers in votes.detailed.items()
        if answers.confidence is not None or answers.probabilities is not None
    ]
    return InformedPool(
        fitted, blends, replace(pool, votes=replace(votes, detailed=detailed)), frozenset(own)
    )


def _blend(answers: plugin.Answers, skill: Floats, right: Floats, counts: Floats | None) -> Blend | None:
    """None if the forecast adds nothing. A confidence often knows the difficulty too, so both are weighed."""
    curve = fit_confidence(answers, np.minimum(answers.values, 0), 1, right, counts)
    trials = np.where(answers.values >= 0, 1.0 if counts is None else counts, 0)
    foretold = log_odds(skill)
    own = curve.by_example if curve else np.zeros(len(skill))
    features = np.array([np.ones(len(skill)), own, foretold - foretold.mean()])
    without, both = (
        plugin.LogisticRegression(features[:terms], _PRIOR_SDS[:terms], np.where(right, trials, 0), trials)
        for terms in (2, 3)
    )
    _, own_weight, weight = fit = both.fit()
    gain = both.log_marginal_likelihood(fit) - without.log_marginal_likelihood(without.fit())
    if gain < _LEAST_GAIN or weight <= 0:
        return None
    if curve is None:
        return Blend(weight=1, own=ScoreTable(bare=[[0]]))
    table = ScoreTable(
        bare=[[0]],
        table=[[0]],
        edges=curve.edges.tolist(),
        sureness=rounded(own_weight * curve.shifts),
        by_probability=curve.by_probability,
    )
    return Blend(weight=round(weight, 4), own=table)
