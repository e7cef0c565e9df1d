"""Examples with scores: what each member's confidence says, and what serving its answer earns.

    reward = TEACHER_SHARE · (the answer's score, as foretold from the best members' confidences and its own)
             + the rest · (its recorded score)

A pick's predictions are ridge regressions of what the forecast left of each score.
"""

from collections.abc import Mapping, Sequence

import numpy as np

import votesack
from votesack.plugin import Floats
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._confidence import fit_confidence
from votesack_plugins.evidence._soft_outputs import rounded
from votesack_plugins.forecasts._scores import StandardScores
from votesack_plugins.objectives.cascade._examples import Examples, with_teacher
from votesack_plugins.rules._batch_accumulators import Standing
from votesack_plugins.rules._forecast import Foreseen
from votesack_plugins.rules._pick import Pick, Prediction
from votesack_plugins.rules._score_table import ScoreTable
from votesack_plugins.rules._subset_vote import Evidence

# More rows no longer move a pick.
_ROWS_TO_FIT = 10_000
# A score's variance over the prior's, for each coefficient: 0.5 either way on evidence, and 0.25 on a trait.
_EVIDENCE_RIDGE, _TRAIT_RIDGE = 0.6, 2.5


class ScoredExamples(Examples):
    def __init__(self, pool: votesack.Pool, scores: StandardScores, foreseen: Foreseen) -> None:
        assert pool.scores is not None
        rows = np.random.default_rng(0).permutation(pool.examples)
        super().__init__(pool, rows, scores.counts, scores.means.clip(0, 1), foreseen)
        self.has_chances = pool.scores.are_marks
        self._scores = scores
        self._tables = memoised(self._table)
        self._recorded = memoised(self._recorded_scores)
        self._worth = memoised(self._worth_of)

    def table(self, member: int) -> ScoreTable:
        return self._tables(member)

    def decided(
        self, members: Sequence[int], heard: Mapping[str, Evidence], *, is_draft: bool
    ) -> tuple[Pick, Standing]:
        evidence = np.array([own.scores[0] for own in heard.values()])
        predictions = [self._prediction(member, evidence, place) for place, member in enumerate(members)]
        pick = Pick(predictions=dict(zip(heard, predictions, strict=True)))
        return pick, pick.many(heard, self.traits[: evidence.shape[1]])

    def rewards(self, standing: Standing) -> Floats:
        decisions = standing.decision
        rewards = np.full(len(decisions), self._scores.lowest)
        for member in np.flatnonzero(np.bincount(decisions + 1)[1:]).tolist():
            np.copyto(rewards, self._worth(member)[: len(rewards)], where=decisions == member)
        return rewards

    def _worth_of(self, member: int) -> Floats:
        teachers = dict.fromkeys([member, *self._teachers])
        evidence = np.array([self.evidence(teacher).scores[0] for teacher in teachers])
        foretold = self._prediction(member, evidence, 0).of(evidence, evidence[0], self.traits)
        return with_teacher(foretold, self._recorded(member))

    def _prediction(self, member: int, evidence: Floats, place: int) -> Prediction:
        """`evidence` is members × the first so many, and has this member's at `place`."""
        assert self.foreseen is not None
        rows = slice(min(evidence.shape[1], _ROWS_TO_FIT))
        name, traits = self.pool.names[member], self.traits[rows].T
        counts = self.counts[rows] * ~self.is_missing(member)[rows]
        features = np.vstack(
            [np.ones(len(counts)), evidence[:, rows], traits, traits * evidence[place, rows]]
        )
        ridges = [1.0, *[_EVIDENCE_RIDGE] * len(evidence), *[_TRAIT_RIDGE] * len(traits)]
        ridges += [_TRAIT_RIDGE * np.var(evidence[place]) + 1e-3] * len(traits)
        left = self._recorded(member)[rows] - self.foreseen.take(rows).skill(name)
        counted = features * counts
        fit = np.linalg.solve(counted @ features.T + np.diag(ridges), counted @ left)
        level, by_evidence, by_trait, by_both = np.split(fit, np.cumsum([1, len(evidence), len(traits)]))
        return Prediction(
            level=rounded(self.foreseen.members[name].skill + level[0]),
            by_evidence=rounded(by_evidence),
            by_trait=rounded(self.loadings(member) + by_trait),
            by_trait_and_evidence=rounded(by_both),
        )

    def _table(self, member: int) -> ScoreTable:
        """By bin of the confidence: the mean score there, less the member's."""
        answers, known = self.pool.answers(member), self._scores.known[member]
        is_judged = (answers.values >= 0) & ~np.isnan(known)
        shares = np.nan_to_num(known).clip(0, 1)
        curve = fit_confidence(answers, np.where(is_judged, 0, -1), 1, shares, self._scores.counts)
        if curve is None:
            return ScoreTable(bare=[[0]])
        usual = shares[is_judged].mean()
        odds = usual * np.exp(curve.shifts)
        return ScoreTable(
            bare=[[0]],
            table=[[0]],
            edges=curve.edges.tolist(),
            sureness=rounded(odds / (odds + 1 - usual) - usual),
        )

    def _evidence(self, member: int) -> Evidence:
        return Evidence.of(self.table(member), self.pool.answers(member).take(self.rows))

    def _recorded_scores(self, member: int) -> Floats:
        return np.asarray(self._scores.on(self.rows, np.array([member]))[0])

    def _shortfall(self, member: int) -> Floats:
        return 1 - self._recorded(member)
