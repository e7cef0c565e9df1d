"""Counts how often each claim is false. It exits with an error if one is false more often than it says.

Each run draws a world and a table from it, selects, and holds what the result claims against new rows.
"""

import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import worlds
from joblib import Parallel, delayed
from scipy.stats import binomtest
from worlds import MEMBERS, NAMES, Situation, Table, World

import votesack

RUNS, QUICK_RUNS = 200, 1
# How often each claim may be false, as a share of the selections that could have made it.
LEVELS = {
    "accuracy": 0.05,
    "single": 0.05,
    "cost": 0.05,
    "gain": 0.05,
    "matches": 0.05,
    "promise": 0.1,
    "drift": 0.05,
    "inputs": 0.05,
    "require": 0.1,
    "report": 0.05,
}
MOST_FALSE_AMONG_MATCHES = 0.1
# The table has over a hundred counts, so only a count this unlikely is more than sampling error.
UNLIKELY = 0.002

Verdicts = Iterator[tuple[str, bool | None]]
"""Each claim that could have been made, and whether it was true; None if it was withheld."""


def estimated(world: World, found: Situation) -> Verdicts:
    """A vote or a cascade with its estimate, and the drift check on rows that have not changed."""
    options = {"votes": found.votes, "time_limit": 600, **_budget(world), **found.options}
    result = votesack.select(MEMBERS, **options)
    real, estimate = result.ensemble.evaluate(found.future), result.estimate
    single = _accuracy_of(result.best_single.name, found.future)
    yield "accuracy", estimate and estimate.low <= real.accuracy <= estimate.high
    yield "single", estimate and estimate.best_single.low <= single <= estimate.best_single.high
    yield "gain", estimate and abs(real.accuracy - single - estimate.gain) <= estimate.gain_margin
    if result.is_cascade:
        yield (
            "cost",
            estimate and estimate.mean_cost_low - 1e-9 <= real.mean_cost <= estimate.mean_cost_high + 1e-9,
        )
        yield "matches", _matches(result, real.accuracy, found.future)
    if gained := result.input_gain:
        plain = votesack.select(MEMBERS, **options | {"inputs": None, "estimate": False})
        lead = real.accuracy - plain.ensemble.evaluate(found.future).accuracy
        yield "inputs", abs(lead - gained.gain) <= gained.gain_margin
    if found.later:
        yield "drift", not result.ensemble.evaluate(found.later, **found.later_options).drift


def promised(world: World, found: Situation) -> Verdicts:
    if ensemble := _promising(world, found):
        yield "promise", _kept(ensemble, found.future)
    else:
        yield "promise", None


def both(world: World, found: Situation) -> Verdicts:
    yield from estimated(world, found)
    yield from promised(world, found)


def with_outage(world: World, found: Situation) -> Verdicts:
    """One of the chosen members gives no answer any more, or no confidence."""
    if not (ensemble := _promising(world, found)):
        yield "promise", None
        return
    name = world.rng.choice(ensemble.members)
    lost = f"{name}_confidence" if f"{name}_confidence" in found.future and world.rng.random() < 0.5 else name
    yield "promise", _kept(ensemble, found.future | {lost: np.full(len(found.future["truth"]), np.nan)})


def with_target(world: World, found: Situation) -> Verdicts:
    options = {"target": NAMES[-1], "cascade": True, "time_limit": 600, **found.options}
    (result,) = votesack.frontier(MEMBERS, votes=found.votes, **options)
    yield "matches", _matches(result, result.ensemble.evaluate(found.future).accuracy, found.future)


def with_report(world: World, found: Situation) -> Verdicts:
    """The page of a frontier, which picks its ensemble and its member by looking at the estimates."""
    options = {"cascade": world.rng.random() < 0.7, "time_limit": 600, **found.options}
    with mock.patch("votesack.selection.frontier.page_of") as page_of:
        votesack.frontier(MEMBERS, votes=found.votes, report=io.StringIO(), **options)
    result = page_of.call_args.args[0]
    claimed = result.comparison
    lead = result.ensemble.evaluate(found.future).accuracy - _accuracy_of(claimed.member.name, found.future)
    yield "report", result.estimate and abs(lead - claimed.gain) <= claimed.gain_margin


def with_recall(world: World, found: Situation) -> Verdicts:
    yield from _required(world, found, "recall >= 0.8", metric="precision")


def with_precision(world: World, found: Situation) -> Verdicts:
    yield from _required(world, found, "precision >= 0.85", metric="recall")


def with_accuracy(world: World, found: Situation) -> Verdicts:
    """The limit lies just above what the selection reaches without it, where a false claim is likeliest."""
    budget = _budget(world)
    free = votesack.select(
        MEMBERS, votes=found.votes, estimate=False, time_limit=600, **budget, **found.options
    )
    limit = min(free.ensemble.evaluate(found.future).accuracy + 0.002, 1)
    yield from _required(world, found, f"accuracy >= {limit}", budget)


def with_latency(name: str) -> Callable[[World, Situation], Verdicts]:
    """The limit is a half to all of what the selection takes without it."""

    def claims(world: World, found: Situation) -> Verdicts:
        budget = _budget(world)
        options = {"votes": found.votes, "estimate": False, "time_limit": 600, **budget, **found.options}
        free = getattr(votesack.select(MEMBERS, **options), name)
        yield from _required(world, found, f"{name} <= {free * world.rng.uniform(0.5, 1.1):.3g}", budget)

    return claims


def _required(
    world: World, found: Situation, require: str, budget: dict[str, float] | None = None, **goal: str
) -> Verdicts:
    options = {"votes": found.votes, "time_limit": 600, **(budget or _budget(world)), **found.options, **goal}
    try:
        result = votesack.select(MEMBERS, require=require, **options)
    except votesack.plugin.DeclinedError:
        yield "require", None
        return
    real, estimate = result.ensemble.evaluate(found.future), result.estimate
    _, sign, limit = require.split()
    (value,) = (finding.value for finding in real.requirements)
    yield "require", value >= float(limit) if sign == ">=" else value <= float(limit)
    if goal:
        yield "accuracy", estimate.low <= real.value <= estimate.high
    if found.later:
        yield "drift", not result.ensemble.evaluate(found.later, **found.later_options).drift


@dataclass(frozen=True)
class Case:
    title: str
    situation: Callable[[World, int], Situation]
    rows: tuple[int, ...]
    """The runs take these in turn."""
    claims: Callable[[World, Situation], Verdicts] = both
    assumptions_hold: bool = True


SIZES = (300, 1000, 3000)
CASES = [
    Case("100 rows", worlds.independent, (100,)),
    Case("1,000 rows", worlds.independent, (1000,)),
    Case("10,000 rows", worlds.independent, (10_000,)),
    Case("unequal groups", worlds.unequal_groups, SIZES),
    Case("repeated rows", worlds.repeated_rows, SIZES),
    Case("good and bad days", worlds.good_and_bad_days, SIZES),
    Case("steady decline", worlds.steady_decline, SIZES),
    Case("truths at random", worlds.labelled(worlds.at_random), (1000, 3000)),
    Case("truths by `label_next`", worlds.labelled(worlds.as_advised), (1000, 3000)),
    Case("truths on doubtful rows", worlds.labelled(worlds.most_doubtful), (1000, 3000)),
    Case("a member fails", worlds.independent, (1000, 3000, 10_000), with_outage),
    Case("a member as `target`", worlds.independent, SIZES, with_target),
    Case("groups not declared", worlds.undeclared(worlds.unequal_groups), SIZES, assumptions_hold=False),
    Case("decline not declared", worlds.undeclared(worlds.steady_decline), SIZES, assumptions_hold=False),
    Case("truths on complaint", worlds.labelled(worlds.on_complaint), (1000, 3000), assumptions_hold=False),
    Case("votes with inputs", worlds.mixed_traffic, SIZES),
    Case("inputs that tell nothing", worlds.idle_inputs, SIZES),
    Case("marks with inputs", worlds.scored(worlds.mixed_traffic), SIZES),
    Case("grades with inputs", worlds.scored(worlds.mixed_traffic, grades=True), SIZES, estimated),
    Case("a third of the marks blank", worlds.scored(worlds.mixed_traffic, blank=1 / 3), SIZES),
    Case("marks in unequal groups", worlds.scored(worlds.unequal_groups), SIZES),
    Case("rare classes", worlds.rare_classes, (3000, 10_000), estimated),
    Case("repeats not declared", worlds.undeclared(worlds.repeated_rows), SIZES),
    Case("samples", worlds.with_samples, (100, *SIZES)),
    Case("marks with agreement", worlds.scored(worlds.independent, as_json=True), (100, *SIZES)),
    Case("marks with samples", worlds.scored(worlds.with_samples, as_json=True), SIZES),
    Case("required recall", worlds.independent, SIZES, with_recall),
    Case("required recall, rare classes", worlds.rare_classes, (3000, 10_000), with_recall),
    Case("required recall, unequal groups", worlds.unequal_groups, SIZES, with_recall),
    Case("required recall, steady decline", worlds.steady_decline, SIZES, with_recall),
    Case("required precision", worlds.independent, SIZES, with_precision),
    Case("required accuracy, just out of reach", worlds.independent, SIZES, with_accuracy),
    Case("required p95", worlds.with_seconds(worlds.independent), SIZES, with_latency("p95_seconds")),
    Case(
        "required p95, routers",
        worlds.with_seconds(worlds.scored(worlds.mixed_traffic), pareto=True),
        SIZES,
        with_latency("p95_seconds"),
    ),
    Case(
        "required mean latency, Pareto tails",
        worlds.with_seconds(worlds.independent, pareto=True),
        SIZES,
        with_latency("mean_seconds"),
    ),
    Case(
        "required recall, decline not declared",
        worlds.undeclared(worlds.steady_decline),
        SIZES,
        with_recall,
        assumptions_hold=False,
    ),
    Case("a frontier's report", worlds.independent, (100, *SIZES), with_report),
    Case("a frontier's report, unequal groups", worlds.unequal_groups, SIZES, with_report),
    Case(
        "a frontier's report, groups not declared",
        worlds.undeclared(worlds.unequal_groups),
        SIZES,
        with_report,
        assumptions_hold=False,
    ),
]


def main(*, quick: bool) -> None:
    runs, too_often = QUICK_RUNS if quick else RUNS, []
    pooled: dict[str, list[bool | None]] = defaultdict(list)
    print(f"False claims / claims made, in {runs} runs of each case")
    print(f"| case | {' | '.join(LEVELS)} |")
    for place, case in enumerate(CASES):
        if quick and not case.assumptions_hold:
            continue
        verdicts = counted(place, runs, jobs=1 if quick else -1)
        print(_row(case.title, verdicts), flush=True)
        if case.assumptions_hold:
            too_often += [f"{case.title}: {claim}" for claim in over_their_level(verdicts)]
            for claim, found in verdicts.items():
                pooled[claim] += found
    print(_row("all where the assumptions hold", pooled))
    too_often += over_their_level(pooled)
    if _exceeds([verdict for verdict in pooled["matches"] if verdict is not None], MOST_FALSE_AMONG_MATCHES):
        too_often.append("the matches that were made")
    _print_drift_power(runs)
    if too_often:
        raise SystemExit(f"false too often: {'; '.join(too_often)}")


def counted(place: int, runs: int, jobs: int) -> dict[str, list[bool | None]]:
    verdicts = defaultdict(list)
    for run in Parallel(jobs)(delayed(_run)(place, seed) for seed in range(runs)):
        for claim, verdict in run:
            verdicts[claim].append(verdict)
    return verdicts


def over_their_level(verdicts: dict[str, list[bool | None]]) -> list[str]:
    return [claim for claim, found in verdicts.items() if _exceeds(found, LEVELS[claim])]


def _run(place: int, seed: int) -> list[tuple[str, bool | None]]:
    case, world = CASES[place], World(np.random.default_rng([place, seed]))
    logging.getLogger("votesack").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        found = case.situation(world, case.rows[seed % len(case.rows)])
        return [
            (claim, None if verdict is None else bool(verdict))
            for claim, verdict in case.claims(world, found)
        ]


def _print_drift_power(runs: int) -> None:
    """A check that never raised an alarm would never be false."""
    caught = 0
    for seed in range(runs):
        world = World(np.random.default_rng([len(CASES), seed]))
        votes, later = world.table(np.ones(1000)), world.table(np.ones(worlds.CHECKED_ROWS))
        ensemble = votesack.select(MEMBERS, votes=votes, estimate=False).ensemble
        name = world.rng.choice(ensemble.members)
        right = later[name] == later["truth"]
        spoilt = right & (world.rng.random(len(right)) < 0.1 / right.mean())
        later[name] = np.where(spoilt, later[name] == 0, later[name])
        caught += any(drift.member == name for drift in ensemble.evaluate(later).drift)
    print(f"Chosen on 1,000 rows, checked on 500: a loss of 10 points was named in {caught} of {runs} runs")


def _budget(world: World) -> dict[str, float]:
    """Mostly cascades, at budgets around those at which they begin to match the best member."""
    if world.rng.random() < 0.3:
        return {"budget": world.rng.choice([6, 12, 32])}
    return {"mean_budget": world.rng.uniform(2, 12)}


def _promising(world: World, found: Situation) -> votesack.Ensemble | None:
    """It promises half the error of the best member, which is within reach for a part of the rows."""
    accuracy = round((1 + _accuracy_of(NAMES[-1], found.future)) / 2, 3)
    options = {"promise": accuracy, "estimate": False, "time_limit": 600, **_budget(world), **found.options}
    try:
        result = votesack.select(MEMBERS, votes=found.votes, **options)
    except votesack.VotesackError as error:
        if "promise: it cannot be tested" not in str(error):
            raise
        return None
    return result.ensemble if result.coverage else None


def _kept(ensemble: votesack.Ensemble, future: Table) -> bool | None:
    accuracy = ensemble.evaluate(future).accuracy
    return None if accuracy is None else accuracy >= ensemble.promise.accuracy


def _matches(result: votesack.Result, accuracy: float, future: Table) -> bool | None:
    match = result.matches
    return match and accuracy >= _accuracy_of(match.name, future) - match.margin


def _accuracy_of(name: str, table: Table) -> float:
    """Or its mean score."""
    return float(np.mean(table[name] == table["truth"] if "truth" in table else table[f"{name}_score"]))


def _exceeds(verdicts: list[Any], level: float) -> bool:
    false = verdicts.count(False)
    return bool(false) and binomtest(false, len(verdicts), level, alternative="greater").pvalue < UNLIKELY


def _row(title: str, verdicts: dict[str, list[bool | None]]) -> str:
    cells = [
        f"{found.count(False)}/{len(found) - found.count(None)}" if (found := verdicts.get(claim)) else ""
        for claim in LEVELS
    ]
    return f"| {title} | {' | '.join(cells)} |"
