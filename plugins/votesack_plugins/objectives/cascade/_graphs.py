"""Writes a plan down as the graph that is saved and served."""

from collections.abc import Collection

import numpy as np

from votesack_plugins.objectives.cascade._plans import Plan, Visit
from votesack_plugins.objectives.cascade._stages import Asked
from votesack_plugins.rules._graph import Branch, Graph, Path, State

# What a person takes in at a glance.
_MOST_PATHS, _LEAST_SHARE = 6, 0.005
# The rows are in random order, and the median is shown to the nearest percent.
_ROWS_FOR_A_MEDIAN = 500


def graph_of(plan: Plan, members: Collection[int]) -> Graph:
    """`members` hold all that the plan asks. Its branches to others were never taken, and are left out."""
    examples = plan.stages.examples
    names = examples.pool.names
    opening = max((visit.path for visit in plan.visits if len(visit.rows) == plan.stages.rows), key=len)
    kept = [asked for asked in plan.layout if set(opening) <= asked <= set(members)]
    return Graph(
        labels=list(examples.labels),
        evidence={names[member]: examples.table(member) for member in sorted(members)},
        gains=examples.gains,
        opening=[names[member] for member in opening],
        states=[_state(plan, asked, members) for asked in reversed(kept)],
        paths=_paths(plan, len(opening)),
    )


def _state(plan: Plan, asked: Asked, members: Collection[int]) -> State:
    stage = plan.stages.of(asked)
    successors = plan.layout[asked]
    if set(successors).isdisjoint(members):
        return State(vote=stage.vote)
    choice = plan.choices[asked]
    knots = len(choice.knots)
    return State(
        vote=stage.vote,
        knots=choice.knots.tolist(),
        branches=[
            Branch(ask=plan.stages.examples.pool.names[member], curve=own[:knots], by_label=own[knots:])
            for member, own in zip(successors, choice.coefficients.tolist(), strict=True)
            if member in members
        ],
        least_gain=plan.least_gains.get(asked, 0.0),
        lottery=plan.has_lottery(asked),
    )


def _paths(plan: Plan, opening: int) -> list[Path]:
    counts = plan.stages.examples.counts
    shares = [(float(counts[visit.rows] @ visit.stops / counts.sum()), visit) for visit in plan.visits]
    commonest = sorted(shares, key=lambda pair: -pair[0])[:_MOST_PATHS]
    return [_path(plan, visit, share, opening) for share, visit in commonest if share >= _LEAST_SHARE]


def _path(plan: Plan, visit: Visit, share: float, opening: int) -> Path:
    rows = visit.rows[visit.stops][:_ROWS_FOR_A_MEDIAN]
    stages = [plan.stages.of(frozenset(visit.path[:end])) for end in range(opening, len(visit.path) + 1)]
    return Path(
        asked=[plan.stages.examples.pool.names[member] for member in visit.path],
        share=min(round(share, 4), 1),
        confidences=[round(float(np.median(stage.confidence[rows])), 4) for stage in stages],
    )
