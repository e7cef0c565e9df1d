"""Regresses the traits on each input in turn, the narrowest first, and each on what the earlier ones left.

Each input gets its own penalty for each trait. One that gains nothing beyond noise is left out.
"""

from typing import NamedTuple

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Ints
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.forecasts._ridge import Ridge
from votesack_plugins.forecasts._sample import Sample
from votesack_plugins.rules._forecast import LARGEST_WEIGHT, Regression, set_of

# Each set of weights loses a tenth of the examples.
_SETS = 10
# With so many examples for each feature, a fit is nearly as good on new ones, and needs no sets.
_EXAMPLES_PER_FEATURE = 30
# In nats: what a trait must gain from an input. Noise passes one time in ten, and is then shrunk hard.
_TRAIT_GAIN = 1.0
# What all traits must gain beyond that: so much, and so much for each. Noise passes about one time in 100.
_INPUT_GAIN, _FOR_EACH_TRAIT = 5.0, 0.45
# For all inputs together, which keeps the saved file under 2 MB. A weight seldom has over three characters.
_MOST_BYTES, _BYTES_PER_WEIGHT = 1_400_000, 5


class Regressed(NamedTuple):
    """One input."""

    regression: Regression
    """Without traits if the input tells nothing."""
    predictions: Floats32
    """Examples × its traits, cross-validated."""
    is_flattered: bool = False
    """Whether it is wide, but could not be cross-fitted."""


def regressed(sample: Sample, traits: Floats32) -> dict[str, Regressed]:
    designs = {name: _design(sample, name) for name in sample.inputs.columns}
    left, room, found = traits.copy(), _MOST_BYTES, {}
    for name in sorted(designs, key=lambda name: (designs[name][1].width, name)):
        featurizer, ridge = designs[name]
        validated = ridge.validated(left, sample.folds)
        excess = np.maximum(validated.gains - _TRAIT_GAIN, 0)
        if excess.sum() < _INPUT_GAIN + _FOR_EACH_TRAIT * len(excess):
            found[name] = Regressed(Regression(featurizer=featurizer), left[:, :0])
            continue
        is_wide = ridge.width * _EXAMPLES_PER_FEATURE > len(sample.rows)
        sets = _SETS if is_wide and sample.tells_apart else 1

        fixed, per_trait = _bytes_of(featurizer), sets * ridge.width * _BYTES_PER_WEIGHT
        if fixed + per_trait > room:
            raise votesack.VotesackError(f"inputs: with {name!r}, they are too many to save; leave some out")
        most = max(1, (room // (len(designs) - len(found)) - fixed) // per_trait)
        kept = np.argsort(-excess)[: min(most, np.count_nonzero(excess))]
        room -= fixed + len(kept) * per_trait

        weights = ridge.weights(left[:, kept], validated.penalties[kept], set_of(sample.tickets, sets), sets)
        predictions = validated.predictions[:, kept]
        found[name] = Regressed(_saved(featurizer, kept, weights), predictions, is_wide and sets == 1)
        left[:, kept] -= predictions
    return {name: found[name] for name in designs}


def _design(sample: Sample, name: str) -> tuple[plugin.Featurizer, Ridge]:
    column = sample.inputs.columns[name]
    featurizer = plugin.Featurizer.of(sample.inputs.featurizers[name]).fit(column[sample.for_featurizers])
    return featurizer, Ridge(featurizer.transform(column), sample.counts)


def _bytes_of(featurizer: plugin.Featurizer) -> int:
    """When it is saved, each string in a list stands indented on a line of its own."""
    text = featurizer.model_dump_json()
    return len(text) + text.count(",") + 14 * text.count('","')


def _saved(featurizer: plugin.Featurizer, traits: Ints, weights: Floats32) -> Regression:
    """From features × sets × traits."""
    scales = [float(f"{largest / LARGEST_WEIGHT:.5g}") or 1.0 for largest in np.abs(weights).max(axis=(0, 1))]
    whole = np.rint(weights / scales).astype(int).transpose(1, 2, 0)
    return Regression(featurizer=featurizer, traits=traits.tolist(), scales=scales, weights=whole.tolist())
