"""The main job: choose an ensemble within a budget, or score a given one."""

from collections.abc import Callable, Iterable, Mapping
from typing import Unpack

from votesack import defaults
from votesack.data.pool import Pool
from votesack.io.pool import pool_and_settings
from votesack.io.table import TableSource, TruthSource
from votesack.options import DataOptions, MetricSpec, ObjectiveSpec, Options, taking
from votesack.plugin.clock import Progress, running_clock
from votesack.selection.frontier import curve_around
from votesack.selection.page import PageTarget
from votesack.selection.report import check_report, page_of
from votesack.selection.result import Result, Score
from votesack.selection.selection import Selection


@taking(Options)
def select(
    members: TableSource | Pool | None = None,
    budget: float | Mapping[str, float] | None = None,
    *,
    votes: TableSource | None = None,
    truth: TruthSource | None = None,
    report: PageTarget | None = None,
    against: str | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Find the most accurate ensemble within a budget.

    Args:
        members: A table with `name`, `cost` and `accuracy`: a path, a data frame or a mapping of columns.
            With votes it may be left out.
        votes: A table with `truth` and each member's answers, or with their scores; or in long form. Or
            a mapping from each member to its predictions, or to its `predict_proba`.
        truth: The truths, one for each row; or for votes in long form, a table with `task` and `truth`.
        {options}
        report: A path or a text stream, for an HTML page that tells a manager what is saved and risked.
        against: The member that the page compares with. By default the `reference`, or else the best.
        progress: Called a few times a second during a long search.

    >>> pool = {"name": list("abcd"), "cost": [1, 1, 1, 3], "accuracy": [0.8, 0.8, 0.8, 0.85]}
    >>> select(pool, budget=3).members
    ['d']
    >>> result = select(pool, budget=3, objective="binary")  # If they erred independently.
    >>> result.members, round(result.accuracy, 3), result.status
    (['a', 'b', 'c'], 0.896, 'optimal')
    """
    check_report(report, against)
    pool, settings = pool_and_settings(members, votes, truth, budget=budget, **options)
    with running_clock(progress):
        selection = Selection(pool, settings)
        if report:
            selection.compare_with(against)
        result = selection.chosen(with_neighbours=True)
    if report:
        page_of(result, curve_around(result, selection), selection.recorded).write(report)
    return result


@taking(DataOptions)
def score(
    members: TableSource | Pool,
    names: Iterable[str],
    *,
    votes: TableSource | None = None,
    truth: TruthSource | None = None,
    objective: "ObjectiveSpec | None" = None,
    metric: "MetricSpec" = defaults.METRIC,
    **options: Unpack[DataOptions],
) -> Score:
    """Fit a rule for the named members on these tables, and score it on them. Arguments are as for `select`.

    To check a saved ensemble on new examples, without fitting anything, use `Ensemble.evaluate`.

    >>> pool = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8]}
    >>> round(score(pool, ["a", "b", "c"], objective="binary").error, 3)
    0.104
    """
    pool, settings = pool_and_settings(members, votes, truth, objective=objective, metric=metric, **options)
    selection = Selection(pool, settings.model_copy(update={"estimate": False}))
    return selection.scored(selection.pool.with_earlier_samples(selection.pool.positions(names)))
