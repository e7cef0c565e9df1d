"""What the contract suites share."""

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack.plugin.registry import Component

Case = tuple[votesack.Pool, dict[str, float]]


def close(value: Any) -> Any:
    return pytest.approx(value, rel=1e-9, abs=1e-15)


def subsets(members: range | list[int], most: int | None) -> Iterator[list[int]]:
    sizes = range(1, min(len(members), most or len(members)) + 1)
    return (list(subset) for size in sizes for subset in combinations(members, size))


def least_error(objective: plugin.Objective, pool: votesack.Pool, limits: dict[str, float]) -> float:
    scorer, budget = objective.bind(pool), plugin.Budget(pool, limits)
    return min(
        scorer.error(subset) for subset in subsets(range(len(pool)), scorer.max_size) if budget.fits(subset)
    )


def assert_round_trips(component: Component) -> None:
    options = component.model_dump(mode="json")
    assert options["kind"] == type(component).model_fields["kind"].default, "`kind` needs a default"
    assert type(component).model_validate(options) == component, "its config must rebuild it"


class Contract:
    max_examples = 25
    """Problems drawn for each property. The draws are the same on every run."""

    shrink = True
    """Whether a failing problem is made as small as possible before it is shown, which takes a while."""

    def _for_all(
        self, strategy: st.SearchStrategy[Any], check: Callable[[Any], None], examples: int = 0
    ) -> None:
        options = settings(
            max_examples=examples or self.max_examples,
            derandomize=True,
            phases=[Phase.generate, Phase.shrink] if self.shrink else [Phase.generate],
            deadline=None,
            database=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        options(given(strategy)(lambda drawn: check(drawn)))()


# MERGED Watches for generators that a plugin seeds by itself. A fixed seed repeats, so nothing else shows it.


@contextmanager
def seeds_used(component: object) -> Iterator[list[str]]:
    """The seeds given to the usual generators, from the component's own module."""
    seeds: list[str] = []
    module = sys.modules[type(component).__module__]

    def watched(original: Callable[..., Any]) -> Any:
        def note(*arguments: Any, **keywords: Any) -> Any:
            seed = next(iter((*arguments, *keywords.values())), None)
            if isinstance(seed, int | np.integer) and sys._getframe(1).f_globals is vars(module):
                seeds.append(str(seed))
            return original(*arguments, **keywords)

        return note

    makers = [np.random.default_rng, np.random.seed, np.random.RandomState, random.seed, random.Random]
    with ExitStack() as patches:
        for holder in (np.random, random, module):
            for name, value in list(vars(holder).items()):
                if any(value is maker for maker in makers):
                    patches.enter_context(patch.object(holder, name, _standing_in(value, watched(value))))
        yield seeds


def _standing_in(original: Any, call: Callable[..., Any]) -> Any:
    """A class's stand-in must still answer `isinstance`, which scikit-learn asks of its generators."""
    if not isinstance(original, type):
        return call
    behaviour = {
        "__call__": staticmethod(call),
        "__instancecheck__": lambda _, thing: isinstance(thing, original),
    }
    return type("Watched", (type,), behaviour)(original.__name__, (), {})


# MERGED Checks on an ensemble as it is served.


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
