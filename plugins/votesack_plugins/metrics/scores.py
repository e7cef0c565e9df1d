"""The mean of the served answers' scores.

An unknown score is taken to be missing at random among the answers of its member. So each member's known
scores stand for all that it served (stratified, with the influence of an inverse-probability weight):

    credit = μ_m + known · (score − μ_m) / p_m,      μ_m = its mean known score, p_m = its share that is known
"""

from typing import ClassVar, Literal

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats


class MeanScore(plugin.Metric):
    """The mean score of the answers that are served, in the scores' own unit."""

    kind: Literal["mean_score"] = "mean_score"

    is_share: ClassVar[bool] = False
    needs_scores: ClassVar[bool] = True
    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        scores = outcomes.scores
        if scores is None:
            raise votesack.VotesackError(f"metric: {self.kind!r} needs a table with scores")
        if (is_known := ~np.isnan(scores)).all():
            return scores
        counts, known, members = outcomes.weights * is_known, np.nan_to_num(scores), outcomes.decisions + 1
        if not counts.any():
            raise votesack.VotesackError("the scores are too few: no answer that is served here has one")
        served, judged, totals = (
            np.bincount(members, own) for own in (outcomes.weights, counts, counts * known)
        )
        means = np.divide(
            totals, judged, out=np.full(len(judged), totals.sum() / judged.sum()), where=judged > 0
        )
        stands_for = served / np.where(judged > 0, judged, 1)
        return np.asarray(means[members] + is_known * (known - means[members]) * stands_for[members])


class PassRate(MeanScore):
    """The share of the served answers that pass, where each score is 1 or 0."""

    kind: Literal["pass_rate"] = "pass_rate"  # type: ignore[assignment]

    is_share: ClassVar[bool] = True

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        scores = outcomes.scores
        if scores is not None and not np.isin(np.nan_to_num(scores), (0, 1)).all():
            raise votesack.VotesackError(
                'metric: a pass rate needs scores of only 1 and 0; for these, use `metric="mean_score"`'
            )
        return super().credits(outcomes)
