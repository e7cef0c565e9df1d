"""Examples with a truth: what each member's answer says, and what a decision earns.

    reward = TEACHER_SHARE · (the decision's worth according to a teacher) + the rest · (its recorded worth)

The teacher is the vote of the pool's best members together. Recorded hits alone are too noisy to regress on,
and the teacher alone has its blind spots. Evidence depends on an example's answers alone, as it does
when served: leaving the example out of its own tables would leak its truth into the stopping rule.
"""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._subset_votes import SubsetVotes, own_table
from votesack_plugins.objectives.cascade._examples import Examples, with_teacher
from votesack_plugins.rules._batch_accumulators import Standing
from votesack_plugins.rules._forecast import Foreseen
from votesack_plugins.rules._graph import lottery_ticket
from votesack_plugins.rules._score_table import ScoreTable
from votesack_plugins.rules._subset_vote import Evidence, SubsetVote

# Rows × labels bound the memory, at 12 MB for a member.
_MOST_CELLS = 1_500_000
# Keeps the logarithm of a probability finite.
_LEAST_CHANCE = 1e-6


class VotedExamples(Examples):
    def __init__(
        self, pool: votesack.Pool, model: Model, goal: plugin.Goal, foreseen: Foreseen | None = None
    ) -> None:
        rows = model.records.rows[: _MOST_CELLS // max(len(model.labels), 1)]
        super().__init__(pool, rows, model.records.weights, pool.accuracy, foreseen)
        self.labels = model.labels
        # Closed labels are too few to draw lots with.
        self.draws_lots = not model.labels
        self.truth = model.truth[self.rows]
        self._votes = SubsetVotes(model, pool.names)
        self._model = model
        self._by_likelihood = goal.metric.needs_probabilities
        self._tables = cache(partial(own_table, model))
        self._drawn = memoised(self._tickets)

        self._candidates, self._chances = self._teachers_view()
        if not goal.is_accuracy:
            gains = goal.metric.gains(self._chances.T, self.counts, model.labels)
            self.gains = [] if gains is None else (gains / (np.ptp(gains) or 1)).round(8).tolist()

    def table(self, member: int) -> ScoreTable:
        return self._tables(member)

    def tickets(self, member: int) -> Floats:
        return self._drawn(member)

    def decided(
        self, members: Sequence[int], heard: Mapping[str, Evidence], *, is_draft: bool
    ) -> tuple[SubsetVote, Standing]:
        votes = self._votes
        vote = votes.guessed(members) if is_draft else votes.corrected(votes.fitted(members), heard)
        return vote, vote.many(heard, self.gains)

    def rewards(self, standing: Standing) -> Floats:
        decisions = standing.decision
        first = np.s_[..., : len(decisions)]
        if self._candidates is not None:
            believed = ((self._candidates[first] == decisions) * self._chances[first]).sum(axis=0)
            return np.asarray(with_teacher(believed, decisions == self.truth[first]))
        worth = self._worth[first]
        if self._by_likelihood:
            return np.asarray(np.einsum("kr,rk->r", worth, np.log(standing.probabilities + _LEAST_CHANCE)))
        return np.asarray(worth[decisions, np.arange(len(decisions))])

    @cached_property
    def _worth(self) -> Floats:
        """Decisions × examples, with a last row for no decision. For a likelihood: each label's chance."""
        belief = with_teacher(self._chances, self.truth == np.arange(len(self.labels))[:, np.newaxis])
        if self._by_likelihood:
            return belief
        if not self.gains:
            return np.vstack([belief, np.zeros(len(self.rows))])
        worth = np.transpose(self.gains) @ belief
        return np.vstack([worth, worth.min(axis=0)])

    def _teachers_view(self) -> tuple[Ints | None, Floats]:
        """The candidate answers, among open labels; and the slots × examples probabilities."""
        vote = self._votes.fitted(self._teachers)
        heard = {self.pool.names[member]: self.evidence(member) for member in self._teachers}
        if self.labels:
            return None, vote.many(heard, []).probabilities.T
        candidates, scores = vote.among_open(heard).candidates()
        return candidates, np.exp(scores - np.logaddexp.reduce(scores, axis=0, initial=vote.bias[0]))

    def _evidence(self, member: int) -> Evidence:
        return Evidence.of(self.table(member), self._model.answers(member).take(self.rows))

    def _tickets(self, member: int) -> Floats:
        codes, places = np.unique(self.evidence(member).codes, return_inverse=True)
        labels = self._model.votes.labels
        return np.array([lottery_ticket(labels[code] if code >= 0 else None) for code in codes])[places]

    def _shortfall(self, member: int) -> Floats:
        return np.asarray(self.evidence(member).codes != self.truth)
