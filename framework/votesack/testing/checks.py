"""What the contract suites share. A suite for a new interface starts from these checks."""

import inspect
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import FlakyFailure

import votesack
from votesack import plugin
from votesack.plugin.registry import Component

_UNSEEDED = "it is random without a seed; use `search.rng`, or the seed that it is given or has as an option"


class Contract:
    max_examples = 25
    """Problems drawn for each property. The draws are the same on every run."""

    shrink = True
    """Whether a failing problem is made as small as possible before it is shown, which takes a while."""

    def for_all(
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
        try:
            options(given(strategy)(lambda drawn: check(drawn)))()
        except FlakyFailure as failures:
            # A plugin that is random may pass when the problem is tried again. Its first failure says why.
            raise failures.exceptions[0] from None


def close(value: Any) -> Any:
    return pytest.approx(value, rel=1e-9, abs=1e-15)


def assert_round_trips(component: Component) -> None:
    options = component.model_dump(mode="json")
    assert options["kind"] == type(component).model_fields["kind"].default, "`kind` needs a default"
    assert type(component).model_validate(options) == component, "its config must rebuild it"


def call_every_method(thing: object, interface: type, **arguments: Any) -> dict[str, Any]:
    """By name, what each public method and attribute of the interface gives, the optional ones included.

    A method gets the `arguments` that its parameters are named after, and is left out if one is not there.
    """
    results = {}
    for name in dir(interface):
        if name.startswith("_") or hasattr(Component, name):
            continue
        if not inspect.isroutine(declared := getattr(interface, name)):
            results[name] = getattr(thing, name)
            continue
        wanted = [parameter for parameter in inspect.signature(declared).parameters if parameter != "self"]
        if arguments.keys() >= set(wanted):
            result = getattr(thing, name)(*(arguments[parameter] for parameter in wanted))
            results[name] = list(result) if isinstance(result, Iterator) else result
    return results


def assert_repeats(component: object, use: Callable[[], object]) -> None:
    """`use` gives the same twice, going by its `repr`, and draws from no generator without a seed."""
    first = use()
    with seeds_used(component):
        second = use()
    without_addresses = partial(re.sub, r" at 0x\w+", "")
    assert without_addresses(repr(first)) == without_addresses(repr(second)), _UNSEEDED


@contextmanager
def seeds_used(component: object) -> Iterator[list[object]]:
    """The seeds that the component's own module gives to the usual generators. A draw without one fails.

    A fixed seed repeats, and on a small problem so may a random one. So only watching shows them.
    """
    seeds: list[object] = []
    module = sys.modules[type(component).__module__]

    def note(maker: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        seed = next(iter((*arguments, *keywords.values())), None)
        if isinstance(seed, int | np.integer | None) and sys._getframe(1).f_globals is vars(module):
            seeds.append(seed)
        return maker(*arguments, **keywords)

    makers = [np.random.default_rng, np.random.seed, np.random.RandomState, random.seed, random.Random]
    before = _global_generators()
    with ExitStack() as patches:
        for holder in (np.random, random, module):
            for name, value in list(vars(holder).items()):
                if any(value is maker for maker in makers):
                    patches.enter_context(
                        patch.object(holder, name, _standing_in(value, partial(note, value)))
                    )
        yield seeds
    assert None not in seeds, _UNSEEDED
    # A component that has given a seed may have given it to a global generator.
    assert seeds or _global_generators() == before, _UNSEEDED


def _global_generators() -> tuple[object, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002


def _standing_in(original: Any, call: Callable[..., Any]) -> Any:
    """A class's stand-in must still answer `isinstance`, which scikit-learn asks of its generators."""
    if not isinstance(original, type):
        return call
    behaviour = {
        "__call__": staticmethod(call),
        "__instancecheck__": lambda _, thing: isinstance(thing, original),
    }
    return type("Watched", (type,), behaviour)(original.__name__, (), {})


def assert_serves_alike(
    ensemble: votesack.Ensemble, table: Mapping[str, Sequence[Any]], folder: Path
) -> None:
    """`predict`, `decide` and `decide_many` agree, also after saving and loading."""
    examples = len(next(iter(table.values())))

    def answer(name: str, row: int) -> Any:
        if name not in table:
            return table[f"{name}_x"][row], table[f"{name}_y"][row]
        confidences = table.get(f"{name}_confidence")
        return votesack.Answer(table[name][row], confidences[row]) if confidences else table[name][row]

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
    metered = ensemble.decide_many(ask_many, examples, inputs=table)
    assert metered == expected, "`run` must decide the same when it is metered, and is given confidences"
    assert singly == in_batch, "`step` and `run` must ask the same members"
    ensemble.save(folder / "ensemble.json")
    loaded = votesack.load(folder / "ensemble.json", rules=[type(ensemble.rule)])
    assert (loaded, loaded.predict(table)) == (ensemble, expected), "saving must keep all of the rule"
