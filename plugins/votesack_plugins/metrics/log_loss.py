"""The negative log likelihood."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats


class LogLoss(plugin.Metric):
    """The mean of −log(the probability given to the truth)."""

    kind: Literal["log_loss"] = "log_loss"
    clip: Annotated[float, Field(gt=0, lt=0.5)] = float(np.finfo(float).eps)
    """A probability counts as at least this. The default is scikit-learn's."""

    higher_is_better: ClassVar[bool] = False
    is_share: ClassVar[bool] = False
    needs_probabilities: ClassVar[bool] = True
    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        assert outcomes.probabilities is not None
        is_truth = outcomes.truth[:, np.newaxis] == np.array(outcomes.classes)
        return np.asarray(
            -np.log((outcomes.probabilities * is_truth).sum(axis=1).clip(self.clip, 1 - self.clip))
        )
