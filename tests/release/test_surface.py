"""A program written against a release keeps working. The record stands for such programs: never edit it."""

import json
from pathlib import Path

import pytest

import votesack
from release.surface import surface

RECORDS = sorted(Path(__file__).parents[1].glob("fixtures/surface-*.json"))
# A parameter, its released default, and the one in its place. CHANGELOG.md has the upgrade step.
NEW_DEFAULTS = {("missing", "'abstain'"): "None", ("--missing", "'abstain'"): "None"}


def breaks(released, current):
    """What a caller of the released parameters would trip over."""
    changed = [
        name
        for name, (passed, default) in released.items()
        if name not in current
        or current[name][0] != passed
        or NEW_DEFAULTS.get((name, default), default) not in ("required", current[name][1])
    ]
    before, now = (
        [name for name, (passed, _) in taken.items() if passed != "KEYWORD_ONLY"]
        for taken in (released, current)
    )
    moved = [name for name, other in zip(before, now, strict=False) if name != other]
    demanded = [
        name for name, (_, default) in current.items() if default == "required" and name not in released
    ]
    return changed + moved + demanded


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: path.stem)
def test_every_released_name_parameter_and_flag_remains(record):
    released, current = json.loads(record.read_text()), surface()
    assert [name for name in released if name not in current] == []
    assert {name: found for name, taken in released.items() if (found := breaks(taken, current[name]))} == {}


@pytest.mark.parametrize(
    "current",
    [
        {},
        {"a": ["KEYWORD_ONLY", "1"]},
        {"a": ["POSITIONAL_OR_KEYWORD", "2"]},
        {"b": ["POSITIONAL_OR_KEYWORD", "0"], "a": ["POSITIONAL_OR_KEYWORD", "1"]},
        {"a": ["POSITIONAL_OR_KEYWORD", "1"], "b": ["KEYWORD_ONLY", "required"]},
    ],
)
def test_each_kind_of_break_is_noticed(current):
    assert breaks({"a": ["POSITIONAL_OR_KEYWORD", "1"]}, current)


def test_the_attributes_that_instances_get_remain():
    seen = {}

    class Looking(votesack.plugin.Selector):
        kind: str = "looking"

        def run(self, search):
            seen.update(search=search, budget=search.budget, scorer=search.scorer)
            return votesack.plugin.Stop("done")

    votesack.select({"name": ["a"], "accuracy": [0.9]}, selector=Looking())
    released = {
        "search": "pool scorer budget rng best best_single bound evaluations",
        "budget": "limits costs ceilings affordable max_size",
        "scorer": "pool details",
    }
    assert [
        name for key, names in released.items() for name in names.split() if not hasattr(seen[key], name)
    ] == []
