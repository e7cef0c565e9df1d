"""Which runs are one member. A model that was run on the same examples in several ways is several."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from votesack._formats.logs.ledger import Ledger, Run
from votesack._plugin.errors import listed, quoted

_Settings: TypeAlias = dict[str, str]
"""Those that matter, as a name would show them."""

_CREDENTIAL = re.compile(r"(?i)token$|key|secret|password|credential|auth|header")
_OF_NO_EFFECT = re.compile(
    r"(?i)batch|device|parallel|concurren|connections|retries|timeout|cache(?!_dtype)|memory|trust_remote"
)
# Anything longer, or with an address in it, is named by a hash.
_SHORT = re.compile(r"[\w .+/-]{1,40}")
# A member may run each task with its own prompt and limits, but hardly with its own value of these.
_LASTING = ("revision", "reasoning_effort", "temperature")


def runs_by_member(ledger: Ledger, notes: list[str]) -> dict[str, list[Run]]:
    by_model: dict[str, list[Run]] = defaultdict(list)
    for run in ledger.runs:
        if run.model is not None and run.name is None:
            by_model[run.model].append(run)
    names = {run: run.name for run in ledger.runs if run.name}
    for model, runs in by_model.items():
        names |= _variant_names(model, runs, len(ledger.examples.texts), notes)
    members: dict[str, list[Run]] = defaultdict(list)
    for run in filter(names.__contains__, ledger.runs):
        members[names[run]].append(run)
    notes += [note for name, runs in members.items() for note in _mixed(name, runs)]
    for run in ledger.runs:
        if run not in names and run.failed.any():
            notes.append(_adopted(run, members))
    return members


def _variant_names(model: str, runs: list[Run], examples: int, notes: list[str]) -> dict[Run, str]:
    settings = {run: _spelt(run.setup.settings) for run in runs}
    keys: list[str] = []
    for rivals in (
        _rivals(runs, examples) if any(own != settings[runs[0]] for own in settings.values()) else ()
    ):
        while key := _telling_key([settings[run] for run in rivals], keys):
            keys.append(key)
    # The tasks of one invocation stay together, though each may have its own prompt.
    invocations: dict[object, list[Run]] = defaultdict(list)
    for run in runs:
        invocations[run.setup.invocation or run].append(run)
    names: dict[Run, str] = {}
    first_files: dict[str, str] = {}
    for together in invocations.values():
        values = {
            key: sorted({settings[run][key] for run in together if key in settings[run]}) for key in keys
        }
        variant = " ".join(f"{key}={_short('+'.join(own))}" for key, own in values.items() if own)
        name = f"{model} ({variant})" if variant else model
        names |= dict.fromkeys(together, name)
        first_files.setdefault(name, str(together[0].path))
    if keys:
        origins = ", ".join(f"{quoted(name)} from {path!r}" for name, path in first_files.items())
        are_apart = len(set(first_files.values())) > 1
        notes.append(
            f"The runs of {quoted(model)} differ in {listed(keys)}, so they are separate members"
            + (f": {origins}. `names` gives them other names." if are_apart else ".")
        )
    return names


def _spelt(settings: Mapping[str, Any]) -> _Settings:
    """One that is off is as one that an older log lacks."""
    spelt = {}
    for key, value in settings.items():
        is_credential = _CREDENTIAL.search(key) and not isinstance(value, bool)
        if is_credential or _OF_NO_EFFECT.search(key) or value is False or value in (None, "", [], {}):
            continue
        if isinstance(value, float):
            value = f"{value:.12g}"
        spelt[key] = _hashed_if_long(
            value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        )
    return spelt


def _hashed_if_long(text: str) -> str:
    return (
        text
        if _SHORT.fullmatch(text)
        else "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    )


def _short(values: str) -> str:
    """A hash is not hashed again."""
    return values if re.fullmatch("#[0-9a-f]+", values) else _hashed_if_long(values)


def _rivals(runs: Sequence[Run], examples: int) -> list[list[Run]]:
    """Each set of runs that answered some example together."""
    answered = [np.unique(run.examples[~run.failed]) for run in runs]
    # Examples with the same runs get the same sum of the runs' random marks.
    sums = np.zeros(examples, dtype=np.uint64)
    for own, mark in zip(
        answered, np.random.default_rng(0).integers(2**63, size=len(runs), dtype=np.uint64), strict=True
    ):
        sums[own] += mark
    by_sum = defaultdict(list)
    for run, own in zip(runs, answered, strict=True):
        for total in np.unique(sums[own]).tolist():
            by_sum[total].append(run)
    return list(by_sum.values())


def _telling_key(rivals: Sequence[_Settings], keys: Sequence[str]) -> str | None:
    """The plainest further key that tells apart rivals which agree in `keys`; None if none differ."""
    alike = defaultdict(list)
    for own in rivals:
        alike[tuple(map(own.get, keys))].append(own)
    values: dict[str, set[str]] = {}
    for group in alike.values():
        for key in dict.fromkeys(key for own in group for key in own):
            if len(found := {own.get(key, "") for own in group}) > 1:
                values.setdefault(key, set()).update(found)

    def obscurity(key: str) -> tuple[bool, bool, bool]:
        return any(value.startswith("#") for value in values[key]), key not in _LASTING, "true" in values[key]

    return min(values, key=obscurity, default=None)


def _mixed(name: str, runs: Sequence[Run]) -> Iterator[str]:
    settings = [_spelt(run.setup.settings) for run in runs]
    for key in _LASTING:
        if len(values := sorted({own[key] for own in settings if key in own})) > 1:
            yield f"{quoted(name)} joins runs with the {key} {listed(values)}."


def _adopted(failures: Run, members: Mapping[str, list[Run]]) -> str:
    """Gives failed requests that name no model to the one member that lacks them all, and says so."""
    lacking = [
        name
        for name, runs in members.items()
        if not any(np.isin(failures.examples, run.examples).any() for run in runs)
    ]
    path = str(failures.path)
    if len(lacking) != 1:
        return f"Left out {path!r}, which has only failed requests; `names` says whose they are."
    members[lacking[0]].append(failures)
    return f"Took the failed requests in {path!r} for those of {quoted(lacking[0])}, which lacks them."
