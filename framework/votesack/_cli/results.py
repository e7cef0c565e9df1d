"""Results as a person wants to read them."""

from votesack._cli.terminal import say, show_table
from votesack._pool import Pool
from votesack._result import Result, Score, Single

_WHY_UNPROVED = {
    "time-limit": "the time limit ended the search",
    "interrupted": "the search was interrupted",
    "unprovable": "the errors are too small, or the ensembles too large, for a proof",
    "size-limit": "larger ensembles are affordable than the objective can score",
}


def quality(scored: Score | Single) -> str:
    if scored.accuracy is None:
        return f"error {scored.error:.10g}"
    return f"{scored.accuracy:.2%} (error {scored.error:.4g})"


def show_score(score: Score, pool: Pool) -> None:
    _show_members(score, pool)
    _show_facts({"Cost": f"{score.cost:.6g}", "Accuracy": quality(score)}, score)


def show_result(result: Result, pool: Pool) -> None:
    _show_members(result, pool)
    single = result.best_single
    facts = {
        "Cost": _spending(result),
        "Score" if result.accuracy is None else "Accuracy": quality(result),
        "Best single": f"{quality(single)}: {single.name}, at cost {single.cost:.6g}",
        "Status": _status(result),
        "Search": f"{result.evaluations:,} evaluations in {result.seconds:.2f} s",
    }
    _show_facts(facts, result)


def _show_members(score: Score, pool: Pool) -> None:
    objective = score.config["objective"]["kind"]
    say(f"{len(score.members)} of {len(pool):,} members, by the objective {objective}", "bold")
    say()
    places = pool.positions(score.members)
    columns = {"member": score.members, ">cost": [f"{cost:.6g}" for cost in pool.cost[places]]}
    if pool.has_accuracy:
        columns[">accuracy"] = [f"{accuracy:.2%}" for accuracy in pool.accuracy[places]]
    show_table(list(columns), zip(*columns.values(), strict=True))
    say()


def _show_facts(facts: dict[str, str], score: Score) -> None:
    width = max(map(len, facts))
    for label, fact in facts.items():
        say(f"{label:<{width}}  {fact}")
    if score.notes:
        say()
    for note in score.notes:
        say(note, "yellow")


def _spending(result: Result) -> str:
    budget = result.config["budget"]
    limits = budget if isinstance(budget, dict) else {} if budget is None else {"cost": budget}
    parts = [f"{result.cost:.6g} of {limits['cost']:.6g}" if "cost" in limits else f"{result.cost:.6g}"]
    parts += [f"{name} {result.costs[name]:.6g} of {it:.6g}" for name, it in limits.items() if name != "cost"]
    if most := result.config["max_members"]:
        parts.append(f"{len(result.members)} of at most {most} members")
    return "; ".join(parts)


def _status(result: Result) -> str:
    if result.status == "optimal":
        return "optimal: proved, no affordable ensemble is better"
    why = _WHY_UNPROVED.get(result.stop_reason, f"the search ended with '{result.stop_reason}'")
    floor = f"; no affordable error is below {result.error_bound:.4g}" if result.error_bound else ""
    return f"feasible, not proved: {why}{floor}"
