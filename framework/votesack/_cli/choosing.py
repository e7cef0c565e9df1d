"""Commands that choose or score ensembles."""

from typing import Annotated

from typer import Argument

import votesack
from votesack._cli import options


def select(
    members: options.Members,
    budget: options.Budget = None,
    votes: options.Votes = None,
    max_members: options.MaxMembers = None,
    objective: options.Objective = None,
    selector: options.Selector = "auto",
    overrides: options.Overrides = None,
    time_limit: options.TimeLimit = 10.0,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Find the most accurate ensemble within a budget."""
    from votesack._cli import progress, results

    given = options.keywords(
        overrides,
        budget=options.budget_from(budget),
        max_members=max_members,
        objective=objective,
        selector=selector,
        time_limit=time_limit,
        seed=seed,
    )
    pool = _pool(members, votes, given)
    with progress.shown() as report:
        result = votesack.select(pool, **given, progress=report)
    print(result.model_dump_json(indent=2)) if json else results.show_result(result, pool)


def score(
    members: options.Members,
    names: Annotated[list[str], Argument(metavar="NAME...", help="The ensemble's members.")],
    votes: options.Votes = None,
    objective: options.Objective = None,
    overrides: options.Overrides = None,
    json: options.Json = False,
) -> None:
    """Score the ensemble of the named members."""
    from votesack._cli import results

    given = options.keywords(overrides, objective=objective)
    pool = _pool(members, votes, given)
    # A name may hold a comma itself, so only the others are taken for lists.
    listed = [part for name in names for part in ([name] if name in pool.names else name.split(","))]
    scored = votesack.score(pool, listed, **given)
    print(scored.model_dump_json(indent=2)) if json else results.show_score(scored, pool)


def _pool(members: options.Members, votes: options.Votes, given: dict[str, object]) -> "votesack.Pool":
    """Check the options first, so that a typing mistake does not wait for a large file."""
    from votesack._select import settings_for

    settings_for(members, votes, **given)
    return votesack.read_pool(members, votes)
