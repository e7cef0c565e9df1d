"""Is the entropy classifier worth its cost in a pool? Selects with and without it, and scores new rows.

Usage: python examples/entropy_in_a_pool.py [FOLDER] [--seeds N] [--quick]
"""

import argparse
import csv
import time
import timeit
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from sklearn import datasets
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints


def scikit(name: str, **params: object) -> dict[str, object]:
    return {"kind": "sklearn", "name": name, "params": params, "standardize": True}


RIVALS = {
    "logistic": scikit("LogisticRegression"),
    "logistic-0.1": scikit("LogisticRegression", C=0.1),
    "lda": scikit("LinearDiscriminantAnalysis", solver="lsqr", shrinkage="auto"),
    "bayes": scikit("GaussianNB", var_smoothing=0.01),
    "neighbours": scikit("KNeighborsClassifier"),
    "tree": scikit("DecisionTreeClassifier", max_depth=3),
    "forest": scikit("RandomForestClassifier", n_estimators=30),
}
# Its cost grows with the rules drawn, so a cheap version gets its chance beside the default.
CANDIDATES = {f"entropy-{rules}": {"kind": "entropy-soft", "n_rules": rules} for rules in (4095, 255)}
# As shares of the rivals' total cost.
BUDGETS = {"25%": 0.25, "100%": 1.0, "none": None}
MOST_TRAINING_ROWS = 100
TIMED_ROWS = 500


class Design(NamedTuple):
    """How much of the study to run. By default, all of it."""

    seeds: int
    table_count: int | None = None
    flipped_shares: tuple[float, ...] = (0.0, 0.15)
    candidates: tuple[str, ...] = tuple(CANDIDATES)
    budgets: tuple[str, ...] = tuple(BUDGETS)


QUICK = Design(seeds=1, table_count=2, flipped_shares=(0.15,), candidates=("entropy-255",), budgets=("100%",))


class Outcome(NamedTuple):
    """One candidate's effect on one selection. Accuracies are on the test rows, in percent."""

    table: str
    flipped: float
    seed: int
    budget: str
    candidate: str
    without: float
    with_it: float
    affordable: bool
    chosen: bool


class Alone(NamedTuple):
    """One member on its own."""

    table: str
    flipped: float
    seed: int
    member: str
    accuracy: float
    fit_ms: float
    cost_ms: float


def tables() -> Iterator[tuple[str, Floats, Ints]]:
    """Each source once, since two tasks cut from one source would not be independent."""
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    yield "cancer", features, labels
    features, progression = datasets.load_diabetes(return_X_y=True)
    yield "diabetes", features, (progression > np.median(progression)).astype(int)
    features, digits = datasets.load_digits(return_X_y=True)
    kept = np.isin(digits, (3, 8))
    yield "digits", features[kept], (digits[kept] == 8).astype(int)
    features, labels = datasets.load_iris(return_X_y=True)
    yield "iris", features, labels
    features, labels = datasets.load_wine(return_X_y=True)
    yield "wine", features, labels


def split(labels: Ints, seed: int) -> tuple[Ints, Ints, Ints]:
    """The rows that train the members, those that choose among them, and those that test the choice."""
    size = min(MOST_TRAINING_ROWS, len(labels) // 3)
    train, rest = train_test_split(
        np.arange(len(labels)), train_size=size, stratify=labels, random_state=seed
    )
    choose, test = train_test_split(rest, train_size=0.5, stratify=labels[rest], random_state=seed)
    return train, choose, test


def with_flips(labels: Ints, parts: Iterable[Ints], share: float, seed: int) -> Ints:
    """That share of each part gets another label, drawn evenly."""
    rng, classes, flipped = np.random.default_rng(seed), labels.max() + 1, labels.copy()
    for part in parts:
        rows = rng.choice(part, round(share * len(part)), replace=False)
        flipped[rows] = (labels[rows] + rng.integers(1, classes, len(rows))) % classes
    return flipped


def cost_ms(model: Any, features: Floats) -> float:
    batch = np.resize(features, (TIMED_ROWS, features.shape[1]))
    seconds = timeit.repeat(lambda: model.predict_proba(batch), timer=time.process_time, repeat=3, number=1)
    return 1000 * min(seconds)


def votes_on(rows: Ints, chances: dict[str, Floats], labels: Ints) -> dict[str, Any]:
    votes: dict[str, Any] = {"truth": labels[rows]}
    for member, own in chances.items():
        votes[member] = own[rows].argmax(axis=1)
        votes |= {f"{member}_p_{label}": column for label, column in enumerate(own[rows].T)}
    return votes


def trial(
    design: Design, table: str, features: Floats, truth: Ints, flipped: float, seed: int
) -> tuple[list[Outcome], list[Alone]]:
    train, choose, test = split(truth, seed)
    labels = with_flips(truth, (train, choose), flipped, seed)
    chances, costs, alone = {}, {}, []
    for member in (*RIVALS, *design.candidates):
        model = plugin.Classifier.of((RIVALS | CANDIDATES)[member]).build(seed)
        started = time.process_time()
        model.fit(features[train], labels[train])
        fit_ms = 1000 * (time.process_time() - started)
        chances[member], costs[member] = model.predict_proba(features), cost_ms(model, features)
        accuracy = 100 * np.mean(chances[member][test].argmax(axis=1) == truth[test])
        alone.append(Alone(table, flipped, seed, member, accuracy, fit_ms, costs[member]))
    members = {"name": list(costs), "cost": list(costs.values())}
    pool = votesack.read_pool(members, votes_on(choose, chances, labels))
    new_votes = votesack.read_pool(members, votes_on(test, chances, truth))

    def held_out(budget: float, candidate: str | None) -> tuple[float, bool]:
        others = [name for name in design.candidates if name != candidate]
        result = votesack.select(pool, budget, exclude=others, estimate=False, time_limit=600)
        accuracy = result.ensemble.evaluate(new_votes).accuracy
        assert accuracy is not None
        return 100 * accuracy, candidate in result.members

    outcomes = []
    for budget_name in design.budgets:
        share = BUDGETS[budget_name]
        budget = share * sum(costs[rival] for rival in RIVALS) if share else 2 * sum(costs.values())
        without, _ = held_out(budget, None)
        for candidate in design.candidates:
            affordable = costs[candidate] <= budget
            with_it, chosen = held_out(budget, candidate) if affordable else (without, False)
            outcomes.append(
                Outcome(table, flipped, seed, budget_name, candidate, without, with_it, affordable, chosen)
            )
    return outcomes, alone


def gain_over_tables(outcomes: list[Outcome]) -> str:
    """Student's 95% interval over the tables' means: a table's seeds share its rows, so they count once."""
    gains = defaultdict(list)
    for outcome in outcomes:
        gains[outcome.table].append(outcome.with_it - outcome.without)
    means = np.array([np.mean(own) for own in gains.values()])
    margin = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    return f"{means.mean():+.2f} ± {margin:.2f} | {means.min():+.2f} to {means.max():+.2f}"


def print_outcomes(outcomes: list[Outcome], design: Design) -> None:
    print("| member | flipped | budget | affordable | chosen | without, % | gain, points | by table |")
    print("| --- " * 8 + "|")
    for candidate, flipped, budget in product(design.candidates, design.flipped_shares, design.budgets):
        cell = [
            outcome
            for outcome in outcomes
            if (outcome.candidate, outcome.flipped, outcome.budget) == (candidate, flipped, budget)
        ]
        affordable, chosen, without = np.mean([(run.affordable, run.chosen, run.without) for run in cell], 0)
        print(
            f"| {candidate} | {flipped:.0%} | {budget} | {affordable:.0%} | {chosen:.0%} | {without:.1f} "
            f"| {gain_over_tables(cell)} |"
        )


def print_members(alone: list[Alone], design: Design) -> None:
    shares = design.flipped_shares
    print("| member |", *(f"{share:.0%} flipped |" for share in shares), "cost, ms | fit, ms |")
    print("| --- " * (3 + len(shares)) + "|")
    for member in (*RIVALS, *design.candidates):
        runs = [run for run in alone if run.member == member]
        means = [np.mean([run.accuracy for run in runs if run.flipped == share]) for share in shares]
        cost, fit = np.median([(run.cost_ms, run.fit_ms) for run in runs], axis=0)
        print(f"| {member} |", *(f"{mean:.1f} |" for mean in means), f"{cost:.1f} | {fit:.0f} |")


def write_csv(path: Path, records: list[Outcome] | list[Alone]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([records[0]._fields, *records])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only two trials, to see that it runs")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    design = QUICK if arguments.quick else Design(seeds=arguments.seeds)
    outcomes: list[Outcome] = []
    alone: list[Alone] = []
    # Idle threads spin, and that would count as CPU time.
    with threadpool_limits(1):
        sources = islice(tables(), design.table_count)
        for source, flipped, seed in product(sources, design.flipped_shares, range(design.seeds)):
            new_outcomes, new_alone = trial(design, *source, flipped, seed)
            outcomes += new_outcomes
            alone += new_alone
    write_csv(arguments.folder / "pool-selections.csv", outcomes)
    write_csv(arguments.folder / "pool-members.csv", alone)
    print_outcomes(outcomes, design)
    print()
    print_members(alone, design)
    print(f"\nEvery run is in {arguments.folder}. The study took {time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()
