"""Checks on an ensemble as it is served."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import votesack
from votesack import plugin


def assert_serves_alike(
    ensemble: votesack.Ensemble, table: Mapping[str, Sequence[Any]], folder: Path
) -> None:
    """`predict`, `decide` and `decide_many` agree, also after saving and loading."""
    examples = len(next(iter(table.values())))

    def answer(name: str, row: int) -> Any:
        return table[name][row] if name in table else (table[f"{name}_x"][row], table[f"{name}_y"][row])

    singly, in_batch = set[tuple[str, int]](), set[tuple[str, int]]()

    def ask(row: int, name: str) -> Any:
        singly.add((name, row))
        return answer(name, row)

    def ask_many(name: str, rows: plugin.Ints) -> list[Any]:
        in_batch.update((name, row) for row in rows.tolist())
        return [answer(name, row) for row in rows]

    def decided(row: int) -> Any:
        return ensemble.decide(partial(ask, row), inputs={name: table[name][row] for name in ensemble.inputs})

    expected = ensemble.predict(table)
    assert list(map(decided, range(examples))) == expected, "`step` and `run` must agree"
    assert ensemble.decide_many(ask_many, examples, inputs=table) == expected, (
        "`run` must decide the same when it is metered"
    )
    assert singly == in_batch, "`step` and `run` must ask the same members"
    ensemble.save(folder / "ensemble.json")
    loaded = votesack.load(folder / "ensemble.json", rules=[type(ensemble.rule)])
    assert (loaded, loaded.predict(table)) == (ensemble, expected), "saving must keep all of the rule"


def served_range(pool: votesack.Pool, rule: plugin.Rule, right: Collection[str]) -> tuple[bool, bool]:
    """Whether the members named are enough to win: if the others all agree, and if those are silent."""
    ensemble = votesack.Ensemble.of(pool, range(len(pool)), rule)
    table = {name: ["right"] * 2 if name in right else ["wrong", ""] for name in pool.names}
    at_worst, at_best = (decision == "right" for decision in ensemble.predict(table))
    return at_worst and at_best, at_worst or at_best
