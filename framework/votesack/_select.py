"""The main job: choose an ensemble, or score a given one."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from votesack._clock import Clock, running_clock
from votesack._config import as_user_error
from votesack._io.members import read_pool
from votesack._io.table import TableSource
from votesack._limits import Limit
from votesack._objective import Objective, bound
from votesack._pool import Pool
from votesack._result import Result, Score
from votesack._search import Progress
from votesack._selection import Selection, score_fields
from votesack._selector import Selector
from votesack._settings import Settings, default_objective

ObjectiveSpec = str | Mapping[str, Any] | Objective
SelectorSpec = str | Mapping[str, Any] | Selector


def select(
    members: TableSource | Pool,
    budget: float | Mapping[str, float] | None = None,
    *,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    max_members: int | None = None,
    objective: ObjectiveSpec | None = None,
    selector: SelectorSpec = "auto",
    estimate: bool | None = None,
    folds: int = 5,
    time_limit: float = 10.0,
    seed: int = 0,
    progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Find the most accurate ensemble within a budget.

    Args:
        members: A table with `name`, `cost` and `accuracy`: a path, a data frame or a mapping of columns.
        budget: A limit on the column `cost`, or a mapping from columns to limits.
        votes: A table with `truth` and each member's answers, or in long form.
        truth: A table with `task` and `truth`, for votes in long form.
        max_members: The most members that the ensemble may have.
        objective: A kind, a mapping of options or an instance. The default depends on `votes`.
        selector: Likewise. `auto` proves its answer where it can.
        estimate: Whether to cross-validate the selection. By default, yes with votes, except for `measured`.
        folds: The folds of that cross-validation.
        time_limit: Seconds for searching. At the limit, or on Ctrl-C, the best so far is returned.
        seed: Fixes every random choice.
        progress: Called a few times a second during a long search.

    >>> pool = {"name": list("abcd"), "cost": [1, 1, 1, 3], "accuracy": [0.8, 0.8, 0.8, 0.85]}
    >>> result = select(pool, budget=3)
    >>> result.members, round(result.accuracy, 3), result.status
    (['a', 'b', 'c'], 0.896, 'optimal')
    """
    settings = settings_for(
        members,
        votes,
        budget=budget,
        max_members=max_members,
        objective=objective,
        selector=selector,
        estimate=estimate,
        folds=folds,
        time_limit=time_limit,
        seed=seed,
    )
    pool = read_pool(members, votes, truth)
    with running_clock() as clock:
        return select_on(clock, pool, settings, progress)


def score(
    members: TableSource | Pool,
    names: Iterable[str],
    *,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    objective: ObjectiveSpec | None = None,
) -> Score:
    """Score the ensemble of the named members. The arguments are those of `select`.

    >>> pool = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8]}
    >>> round(score(pool, ["a", "b", "c"]).error, 3)
    0.104
    """
    settings = settings_for(members, votes, objective=objective)
    pool = read_pool(members, votes, truth)
    chosen = pool.positions(names)
    scorer = bound(settings.objective, pool)
    if scorer.max_size:
        Limit(scorer.max_size, "members in an ensemble").check(
            len(chosen), f"the objective {settings.objective.kind!r}"
        )
    fields = score_fields(scorer, chosen)
    return Score(**fields, config=settings.model_dump(mode="json", include={"objective"}))


def settings_for(members: object, votes: object, **options: Any) -> Settings:
    has_votes = votes is not None or (isinstance(members, Pool) and members.examples > 0)
    default = default_objective(has_votes)
    if options.get("objective") is None:
        options["objective"] = default
    for role, kind in (("objective", default), ("selector", "auto")):
        if isinstance(options.get(role), Mapping):
            options[role] = {"kind": kind, **options[role]}
    with as_user_error():
        return Settings.model_validate(options)


def select_on(
    clock: Clock, pool: Pool, settings: Settings, progress: Callable[[Progress], None] | None
) -> Result:
    selection = Selection(pool, settings, clock, progress)
    solution = selection.solve(settings, settings.time_limit * (0.3 if selection.validation else 1))
    return selection.result(settings, solution, selection.estimate(settings, settings.time_limit))
