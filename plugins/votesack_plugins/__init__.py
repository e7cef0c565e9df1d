"""The built-in components. They reach the core through the same entry point as anyone's."""

from collections.abc import Collection, Iterator
from importlib import import_module
from types import ModuleType

import numpy as np

import votesack
from votesack import plugin

# Each folder, with the roles of its components. The registry stops at the kind that it is looking for.
_FOLDERS = {
    "voting": {"objective", "rule"},
    "objectives": {"objective"},
    "cascades": {"learner", "rule"},
    "selectors": {"selector"},
    "providers": {"provider"},
    "metrics": {"metric"},
    "featurizers": {"featurizer"},
    "answers": {"format"},
    "connectors": {"connector"},
    "constraints": {"constraint"},
    "classifiers": {"classifier"},
    "readers": {"reader"},
}


@plugin.hookimpl
def votesack_components(roles: Collection[str]) -> Iterator[type]:
    for folder, own_roles in _FOLDERS.items():
        if own_roles.intersection(roles):
            yield from import_module(f"{__name__}.{folder}").COMPONENTS


@plugin.hookimpl
def votesack_warm() -> None:
    """Run a tiny problem through each compiled kernel, so that numba's cache holds them all."""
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


def __getattr__(name: str) -> ModuleType:
    if name not in _FOLDERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
