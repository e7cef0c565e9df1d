"""What the inputs are worth: the same selection without them, on the same folds."""

from dataclasses import replace
from functools import partial

import numpy as np

from votesack._api.result import InputGain
from votesack._api.settings import Settings
from votesack._data.pool import Pool
from votesack._evaluate.estimate import CrossValidation, Validated
from votesack._evaluate.judge import Judge
from votesack._interfaces.objective import bound


def validation_without_inputs(pool: Pool, settings: Settings, judge: Judge) -> CrossValidation:
    bind = partial(bound, settings.objective, goal=settings.goal)
    return CrossValidation(replace(pool, inputs=None), bind, judge, settings.folds, settings.seed)


def gain_over(without: Validated, ours: Validated) -> InputGain | None:
    """None if the time limit left the two with different folds, or hurried the one without inputs."""
    if without.estimate.hurried or not np.array_equal(without.rows, ours.rows):
        return None
    gain, margin = ours.judged.lead_over(without.judged, ours.inflation)
    return InputGain(
        without=without.judged.interval(ours.inflation),
        mean_cost_without=without.estimate.mean_cost,
        gain=gain,
        gain_margin=margin,
    )
