"""The least confidence at which an accuracy can be promised.

It is tested on examples that played no part in the selection. The threshold is lowered while an exact
binomial test shows the accuracy kept. A fixed sequence of tests needs no correction for their number.
"""

import math

import numpy as np

from votesack._data.pool import Pool
from votesack._serve.ensemble import Ensemble
from votesack._serve.parts import Promise

HELD_OUT_FOR_PROMISE = 0.6
_RISK = 0.1
_STEPS = 200


def fewest_examples(accuracy: float) -> int:
    """So many must be answered, all of them right, for the test to pass."""
    return math.ceil(math.log(_RISK) / math.log(accuracy))


def promised(ensemble: Ensemble, examples: Pool, accuracy: float, seed: int) -> Promise:
    from scipy.special import bdtr

    if examples.groups is not None:
        # The test needs independent examples, so each group gives one.
        order = np.random.default_rng(seed).permutation(examples.examples)
        examples = examples.take(order[np.unique(examples.groups[order], return_index=True)[1]])
    new_batch, truth = ensemble._service.from_pool(examples)
    served = ensemble._service.run(new_batch(metered=True))
    decided = np.flatnonzero(~np.isnan(served.confidence))
    surest_first = decided[np.argsort(-served.confidence[decided], kind="stable")]
    confidence, errors = (
        served.confidence[surest_first],
        np.cumsum(served.values[surest_first] != truth[surest_first]),
    )
    # Equal confidences are answered together.
    sizes = np.flatnonzero(np.diff(confidence, append=-1) < -1e-8) + 1
    sizes = sizes[np.diff(sizes * _STEPS // max(1, len(truth)), append=_STEPS + 1) > 0]
    curve = [[round(size / len(truth), 4), round(1 - errors[size - 1] / size, 4)] for size in sizes.tolist()]

    sizes, kept = sizes[sizes >= fewest_examples(accuracy)], 0
    if sizes.size:
        # The sequence starts where the confidences, which know nothing of these truths, expect the clearest
        # pass.
        start = int(((np.cumsum(confidence)[sizes - 1] - accuracy * sizes) / np.sqrt(sizes)).argmax())
        failed = np.append(bdtr(errors[sizes[start:] - 1], sizes[start:], 1 - accuracy) > _RISK, True)
        kept = int(sizes[start + failed.argmax() - 1]) if failed.argmax() else 0
    threshold = float(confidence[kept - 1]) - 5e-9 if kept else None
    return Promise(
        accuracy=accuracy,
        threshold=threshold,
        coverage=kept / max(1, len(truth)),
        examples=len(truth),
        curve=curve,
    )


def promise_note(promise: Promise) -> str:
    if promise.threshold is not None:
        return (
            f"The promise was tested on {promise.examples:,} examples that played no part in the "
            f"selection. It "
            "holds for examples like these; the other figures are about all examples, deferred or not."
        )
    if promise.examples < 3 * (needed := fewest_examples(promise.accuracy)):
        return (
            f"The examples are too few to promise {promise.accuracy:.4g}: {promise.examples:,} were "
            f"left to test it, and "
            f"even with no mistake it takes {needed:,}. Every example will be deferred."
        )
    return (
        f"No share of the examples is sure enough to promise {promise.accuracy:.4g}, or they are too few "
        f"to show it. Every example will be deferred."
    )
