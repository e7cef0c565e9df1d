"""What the default loses to the best single member, held out, where the rows are few."""

import numpy as np
from scipy.special import ndtri

import votesack


def lead(accuracy: np.ndarray, rows: int, labels: int, shared: float, seed: int) -> float:
    """Members share a difficulty, and to the same degree their wrong answer."""
    rng, examples = np.random.default_rng(seed), rows + 3000
    truth, ease, lure = (
        rng.integers(labels, size=examples),
        rng.normal(size=examples),
        rng.integers(1, labels, examples),
    )
    votes = {"truth": truth}
    for place, score in enumerate(ndtri(accuracy)):
        right = shared**0.5 * ease + (1 - shared) ** 0.5 * rng.normal(size=examples) < score
        slip = np.where(rng.random(examples) < shared, lure, rng.integers(1, labels, examples))
        votes[f"m{place}"] = np.where(right, truth, (truth + slip) % labels)
    pool = votesack.read_pool({"name": list(votes)[1:]}, votes)
    result, new = (
        votesack.select(pool.take(np.arange(rows)), 5, estimate=False),
        pool.take(np.arange(rows, examples)),
    )
    return 100 * (
        result.ensemble.right_on(new).mean() - new.accuracy[pool.positions(result.best_single.name)[0]]
    )


def main(*, quick: bool, first_seed: int = 0) -> None:
    wide = np.linspace(0.3, 0.7, 98)
    for name, accuracy, rows, labels, shared, runs in (
        ("one at 85% and nine at 55%, 50 rows, 2 labels", [0.85, *[0.55] * 9], 50, 2, 0, 400),
        ("ten independent members at 60%, 50 rows, 2 labels", [0.6] * 10, 50, 2, 0, 100),
        (
            "two ahead of 98 related members, 140 rows, 2 labels",
            [0.88, 0.8, *(0.3 + wide * 0.6)],
            140,
            2,
            0.5,
            20,
        ),
        ("two ahead of 98 related members, 140 rows, 4 labels", [0.85, 0.78, *wide], 140, 4, 0.5, 20),
    ):
        leads = [
            lead(np.array(accuracy), rows, labels, shared, first_seed + seed)
            for seed in range(1 if quick else runs)
        ]
        print(f"{name}: {np.mean(leads):+.2f} points on average, {min(leads):+.1f} at worst", flush=True)
