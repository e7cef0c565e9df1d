"""Fits the votes of a cascade, in which many subsets share each member's one score table."""

from collections.abc import Mapping, Sequence

import numpy as np

from votesack.plugin import Floats
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._corrections import corrections_for
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._open import NONE_OF_THESE, OpenModel
from votesack_plugins.evidence._rules import label_shifts, open_table
from votesack_plugins.evidence._soft_outputs import rounded
from votesack_plugins.evidence._softmax import Floats32, fit, start_weights
from votesack_plugins.rules._score_table import ScoreTable
from votesack_plugins.rules._subset_vote import Evidence, SubsetVote

# Rows × labels past which more rows no longer move a vote.
_ENOUGH_CELLS = 60_000
# Among open labels, these are enough: there is nothing to learn but a weight for each member.
_LEAST_ROWS = 2000
# Room for the members of all the cascades on one frontier.
_MEMBERS_CACHED = 32


def own_table(model: Model, member: int) -> ScoreTable:
    """The member's evidence at a weight of 1, at which it is calibrated."""
    if isinstance(model, OpenModel):
        return open_table(model, member, weight=1, bare_weight=1)
    table = model.table(member)
    if soft_outputs := model.soft_outputs(member):
        return soft_outputs.score_table(soft_outputs.mix, table, table)
    return ScoreTable(bare=rounded(table))


class SubsetVotes:
    """A vote lists its members in the order in which they are given."""

    def __init__(self, model: Model, names: Sequence[str]) -> None:
        self._model = model
        self._names = names
        rows = _ENOUGH_CELLS // len(model.labels) if model.labels else 0
        self._sample = model.records.sample(max(rows, _LEAST_ROWS))
        self._left_out = memoised(self._left_out_evidence, _MEMBERS_CACHED)

    def guessed(self, members: Sequence[int]) -> SubsetVote:
        """With the weights that suit a typical pool. It takes no fit."""
        return self._vote(members, start_weights(len(members), bias=1))

    def fitted(self, members: Sequence[int]) -> SubsetVote:
        model = self._model
        if isinstance(model, OpenModel):
            return self._vote(members, fit(model.slotted(members, self._sample)[1]).weights)
        design = model.design_of(map(self._left_out, members), self._sample)
        weights = fit(design).weights
        return self._vote(members, weights, label_shifts(design, weights) if model.per_label else 0)

    def corrected(self, vote: SubsetVote, heard: Mapping[str, Evidence]) -> SubsetVote:
        """With corrections, if they pay. `heard` is on the first so many of the model's rows."""
        model = self._model
        if isinstance(model, OpenModel) or not model.per_label:
            return vote
        sample = model.records.sample(
            min(len(self._sample.rows), *(len(own.codes) for own in heard.values()))
        )
        heard = {name: own.take(slice(len(sample.rows))) for name, own in heard.items()}
        found = corrections_for(vote, heard, model.truth[sample.rows], sample.counts)
        return vote.model_copy(update={"corrections": found}) if found else vote

    def _vote(self, members: Sequence[int], weights: Floats, shifts: Floats | float = 0) -> SubsetVote:
        model = self._model
        unit_bias = np.array([NONE_OF_THESE]) if isinstance(model, OpenModel) else model.bias
        names = [self._names[member] for member in members]
        return SubsetVote(
            weights=dict(zip(names, rounded(weights[1:]), strict=True)),
            bias=rounded(weights[0] * unit_bias + shifts),
        )

    def _left_out_evidence(self, member: int) -> Floats32:
        assert not isinstance(self._model, OpenModel)
        return self._model.evidence([member], self._sample.rows)
