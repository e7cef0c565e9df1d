"""How far a metric's value on some examples may lie from its value on all."""

import math
from dataclasses import replace

import numpy as np
from pydantic import Field

from votesack._data.types import Floats
from votesack._evaluate.evaluate import Judged
from votesack._plugin.config import Record

_Z = 1.959964
_MOST_BLOCKS = 200


class Interval(Record):
    """A figure on new examples. `low` and `high` are the 95% interval of `value`."""

    accuracy: float
    low: float
    high: float
    value: float = Field(default_factory=lambda fields: fields["accuracy"])
    """In the chosen metric, which by default is the accuracy."""


def influences(judged: Judged) -> Floats:
    """What each independent part of the examples adds to the deviation. The squares sum to the variance."""
    outcomes, metric = judged.outcomes, judged.metric
    if (credits := metric.credits(outcomes)) is not None:
        return np.asarray(outcomes.weights * (credits - outcomes.mean(credits)) / outcomes.weights.sum())
    blocks = np.arange(len(outcomes.truth)) % _MOST_BLOCKS
    without = np.array(
        [
            metric.value(replace(outcomes, weights=outcomes.weights * (blocks != block)))
            for block in np.unique(blocks)
        ]
    )
    return np.asarray((without.mean() - without) * math.sqrt(1 - 1 / len(without)))


def interval(judged: Judged, parts: Floats, inflation: float) -> Interval:
    """Wilson's for a share, and otherwise the normal one. `inflation` multiplies the variance."""
    value, variance = judged.value, float(parts @ parts)
    if judged.metric.is_share:
        examples = len(judged.outcomes.truth)
        effective = (
            min(examples, value * (1 - value) / variance) if variance > 1e-20 and 0 < value < 1 else examples
        )
        pull = _Z**2 * inflation / effective
        centre = (value + pull / 2) / (1 + pull)
        radius = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
        low, high = max(0, centre - radius), min(1, centre + radius)
    else:
        low, high = (value + sign * _Z * math.sqrt(variance * inflation) for sign in (-1, 1))
    return Interval(accuracy=judged.accuracy, value=value, low=min(value, low), high=max(value, high))


def margin(differences: Floats, examples: int, inflation: float) -> float:
    """Of a paired difference. One imagined disagreement keeps it above 0 where none was seen."""
    return _Z * math.sqrt((differences @ differences + 1 / examples**2) * inflation)
