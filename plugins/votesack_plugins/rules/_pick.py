"""Which of the answers so far to serve, where they cannot be compared: the one whose score is foretold best.

    score_m = level + by_evidence · evidence + ( by_trait + by_trait_and_evidence · evidence_m ) · traits

A member's evidence is what its confidence alone says about its own score.
"""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.rules._batch_accumulators import TIE, Standing, first_true
from votesack_plugins.rules._score_table import Score, ScoreTable
from votesack_plugins.rules._subset_vote import Evidence


class Prediction(plugin.Config):
    level: Score
    by_evidence: list[Score]
    """For each member that has been asked, in the order of the pick."""
    by_trait: list[Score] = Field(default=[])
    by_trait_and_evidence: list[Score] = Field(default=[])

    def of(self, evidence: Floats, own: Floats, traits: Floats) -> Floats:
        """`evidence` is members × examples, and `traits` examples × traits."""
        by_input = traits @ self.by_trait + own * (traits @ self.by_trait_and_evidence)
        return np.asarray(self.level + self.by_evidence @ evidence + by_input)


class Pick(plugin.Config):
    predictions: Annotated[dict[str, Prediction], Field(min_length=1)]
    """By member. A tie goes to the first."""

    def check(self, traits: int) -> None:
        for own in self.predictions.values():
            shape = len(own.by_evidence), len(own.by_trait), len(own.by_trait_and_evidence)
            if shape != (len(self.predictions), traits, traits):
                raise ValueError("a prediction needs a figure for each member asked, and for each trait")

    def many(self, heard: Mapping[str, Evidence], traits: Floats) -> Standing:
        codes = np.array([heard[name].codes for name in self.predictions])
        evidence = np.array([heard[name].scores[0] for name in self.predictions])
        scores = np.array(
            [
                prediction.of(evidence, own, traits)
                for prediction, own in zip(self.predictions.values(), evidence, strict=True)
            ]
        )
        scores[codes < 0] = -np.inf
        best = scores.max(axis=0)
        decisions = codes[first_true(scores >= best - TIE), np.arange(len(best))]
        return Standing(decisions, np.where(decisions < 0, 0, best), None)

    def one(
        self, answers: Mapping[str, votesack.Answer], tables: Mapping[str, ScoreTable], traits: Floats
    ) -> Standing:
        names = list(self.predictions)
        heard = {}
        for place, name in enumerate(names):
            is_missing = answers[name].label is None
            evidence = [0.0] if is_missing else tables[name].one(answers[name], 0, ())
            heard[name] = Evidence(np.array([-1 if is_missing else place]), np.array([evidence]), np.zeros(1))
        (place,), (score,), *_ = self.many(heard, traits)
        return Standing(None if place < 0 else names[place], float(score), None)
