"""How often the gateway's warning on cost is false, and how soon a true one comes."""

import logging
from collections.abc import Callable

import numpy as np

from votesack.runtime.overspending import Overspending

Draw = Callable[[np.random.Generator, int], np.ndarray]


def cascade(share_dear: float) -> Draw:
    return lambda rng, count: np.where(rng.random(count) < share_dear, 20, 1) / (1 + 19 * share_dear)


def in_bursts(length: int) -> Draw:
    return lambda rng, count: cascade(0.3)(rng, count // length).repeat(length)


# Each has the mean 1, which is the budget.
COSTS: dict[str, Draw] = {
    "2% of the requests are 20 times as expensive": cascade(0.02),
    "30% are": cascade(0.3),
    "98% are": cascade(0.98),
    "lognormal, σ = 1.5": lambda rng, count: rng.lognormal(-(1.5**2) / 2, 1.5, count),
    "30% are, in bursts of 20 alike": in_bursts(20),
    "30% are, in bursts of 200 alike": in_bursts(200),
}


def first_warning(watch: Overspending, costs: np.ndarray) -> float:
    for place, cost in enumerate(costs.tolist(), 1):
        watch.add(cost)
        if watch.is_over:
            return place
    return np.inf


def main(*, quick: bool) -> None:
    runs, decisions = (5, 2_000) if quick else (500, 20_000)
    print(f"| costs | runs of {decisions:,} falsely warned | decisions to tell a rise of 25% | of 100% |")
    logging.disable(logging.WARNING)
    for place, (title, draw) in enumerate(COSTS.items()):
        false, delays = 0, {1.25: [], 2: []}
        for seed in range(runs):
            rng = np.random.default_rng([place, seed])
            spread = draw(rng, 1_000).std()
            false += first_warning(Overspending(1, spread), draw(rng, decisions)) < np.inf
            for factor, found in delays.items() if seed < 50 else ():
                watch = Overspending(1, spread)
                if first_warning(watch, draw(rng, decisions)) == np.inf:
                    found.append(first_warning(watch, factor * draw(rng, decisions)))
        medians = " | ".join(f"{np.median(found):,.0f}" if found else "" for found in delays.values())
        print(f"| {title} | {false}/{runs} | {medians} |", flush=True)
    logging.disable(logging.NOTSET)
