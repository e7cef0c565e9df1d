"""Writes a plan down as the graph that is saved and served."""

from collections.abc import Collection

import numpy as np

from votesack_plugins.objectives.cascade._plans import Plan, Visit
from votesack_plugins.objectives.cascade._stages import Asked
from votesack_plugins.rules._graph import Branch, Fork, Graph, Path, State
from votesack_plugins.rules._pick import Pick

# What a person takes in at a glance.
_MOST_PATHS, _LEAST_SHARE = 6, 0.005
# The rows are in random order, and the median is shown to the nearest percent.
_ROWS_FOR_A_MEDIAN = 500


def graph_of(plan: Plan, members: Collection[int]) -> Graph:
    """`members` hold all that the plan asks. Its branches to others were never taken, and are left out."""
    examples = plan.stages.examples
    names = examples.pool.names
    taken_by_all = (visit.path for visit in plan.visits if len(visit.rows) == plan.stages.rows)
    opening = max(taken_by_all, key=len, default=())
    kept = [asked for asked in plan.layout if asked and set(opening) <= asked <= set(members)]
    return Graph(
        labels=list(examples.labels),
        evidence={names[member]: examples.table(member) for member in sorted(members)},
        gains=examples.gains,
        opening=[names[member] for member in opening],
        routing=None if opening else _fork(plan, frozenset(), members),
        states=[_state(plan, asked, members) for asked in reversed(kept)],
        paths=_paths(plan, max(len(opening), 1)),
    )


def _state(plan: Plan, asked: Asked, members: Collection[int]) -> State:
    decider = plan.stages.of(asked).decider
    state = State(pick=decider) if isinstance(decider, Pick) else State(vote=decider)
    if set(plan.layout[asked]).isdisjoint(members):
        return state
    stopping = {"least_gain": plan.least_gains.get(asked, 0.0), "lottery": plan.has_lottery(asked)}
    return state.model_copy(update={**dict(_fork(plan, asked, members)), **stopping})


def _fork(plan: Plan, asked: Asked, members: Collection[int]) -> Fork:
    choice, names = plan.choices[asked], plan.stages.examples.pool.names
    # An exact plan has knots of its own, and nothing but curves.
    has_only_curves = choice.coefficients.shape[1] == len(choice.knots)
    branches = []
    for member, own in zip(plan.layout[asked], choice.coefficients, strict=True):
        if member in members:
            parts = [own] if has_only_curves else plan.stages.of(asked).parts(own)
            fields = zip(("curve", "by_label", "by_trait", "by_trait_in_doubt"), parts, strict=False)
            branches.append(Branch(ask=names[member], **{name: part.tolist() for name, part in fields}))
    return Fork(knots=choice.knots.tolist(), branches=branches, price=choice.price)


def _paths(plan: Plan, opening: int) -> list[Path]:
    counts = plan.stages.examples.counts
    shares = [(float(counts[visit.rows] @ visit.stops / counts.sum()), visit) for visit in plan.visits]
    commonest = sorted(shares, key=lambda pair: -pair[0])[:_MOST_PATHS]
    return [_path(plan, visit, share, opening) for share, visit in commonest if share >= _LEAST_SHARE]


def _path(plan: Plan, visit: Visit, share: float, opening: int) -> Path:
    rows = visit.rows[visit.stops][:_ROWS_FOR_A_MEDIAN]
    stages = [plan.stages.of(frozenset(visit.path[:end])) for end in range(opening, len(visit.path) + 1)]
    examples, medians = plan.stages.examples, [float(np.median(stage.confidence[rows])) for stage in stages]
    return Path(
        asked=[examples.pool.names[member] for member in visit.path],
        share=min(round(share, 4), 1),
        confidences=[round(min(max(median, 0), 1), 4) for median in medians if examples.has_chances],
    )
