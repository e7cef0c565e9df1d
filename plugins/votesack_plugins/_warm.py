"""Runs a tiny problem through each compiled kernel, so that numba's cache holds them all."""

import numpy as np

import votesack


def warm() -> None:
    from votesack_plugins.classifiers import EntropySoftClassifier

    rng, names = np.random.default_rng(0), [f"m{place}" for place in range(24)]
    # Label codes come in two widths, and each has kernels of its own.
    for labels in (3, 1000):
        truth = rng.integers(labels, size=300)
        votes = {name: np.where(rng.random(300) < 0.7, truth, rng.permutation(truth)) for name in names}
        pool = votesack.read_pool({"name": names}, {"truth": truth, **votes})
        for objective in (
            "binary",
            "measured",
            {"kind": "multiclass", "provider": {"kind": "empirical", "subsets": 1}},
        ):
            for selector in ("auto", "exhaustive"):
                votesack.select(pool, 3, objective=objective, selector=selector, estimate=False)
    for provider in ({"kind": "simulated", "classes": 3}, {"kind": "spatial", "diameter": 0.1}):
        votesack.pnk(3, {**provider, "trials": 1})
    EntropySoftClassifier(solver="mcmc", n_rules=15, random_state=0).fit(rng.random((8, 2)), [0, 1] * 4)
