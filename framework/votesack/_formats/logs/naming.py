"""Which runs are one member. A model that was run on the same examples in several ways is several."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from votesack._formats.logs.ledger import Ledger, Run
from votesack._plugin.errors import listed, quoted

# Credentials, and settings that leave the answers as they are.
_IGNORED = re.compile(
    r"(?i).*token|.*(key|secret|password|credential|auth|header).*"
    r"|.*(batch|device|parallel|concurren|connections|retries|timeout|cache|memory|trust_remote).*"
)
# Anything longer, or with an address in it, is named by a hash.
_SHORT = re.compile(r"[\w .+/-]{1,40}")
# A member may run each task with its own prompt and limits, but hardly with its own value of these.
_LASTING = ("revision", "reasoning_effort", "temperature")


def runs_by_member(ledger: Ledger, notes: list[str]) -> dict[str, list[Run]]:
    by_model: dict[str, list[Run]] = defaultdict(list)
    for run in ledger.runs:
        if run.model is not None:
            by_model[run.model].append(run)
    members: dict[str, list[Run]] = defaultdict(list)
    for model, runs in by_model.items():
        settings = [dict(_spelt(run.setup.settings)) for run in runs]
        keys = _telling_keys(runs, settings, len(ledger.examples.texts))
        first_files: dict[str, str] = {}
        for run, own in zip(runs, settings, strict=True):
            variant = " ".join(f"{key}={own[key]}" for key in keys if key in own)
            name = f"{model} ({variant})" if variant else model
            members[name].append(run)
            first_files.setdefault(name, str(run.path))
        if keys:
            origins = ", ".join(f"{quoted(name)} from {path!r}" for name, path in first_files.items())
            notes.append(
                f"The runs of {quoted(model)} differ in {listed(keys)}, so they are separate members: "
                f"{origins}. `names` gives them other names."
            )
    notes += [note for name, runs in members.items() for note in _mixed(name, runs)]
    return members


def _spelt(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each that matters, as a name would show it. One that is off is as one that an older log lacks."""
    for key, value in settings.items():
        if _IGNORED.fullmatch(key) or value is None or value is False or value in ("", [], {}):
            continue
        if isinstance(value, float):
            value = f"{value:.12g}"
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
        yield key, text if _SHORT.fullmatch(text) else f"#{digest}"


def _telling_keys(runs: Sequence[Run], settings: Sequence[dict[str, str]], examples: int) -> list[str]:
    """A few keys that tell apart any two runs which answered one example under different settings."""
    differences: list[list[str]] = []
    for place, (run, ours) in enumerate(zip(runs, settings, strict=True)):
        rivals = [(other, own) for other, own in zip(runs[:place], settings, strict=False) if own != ours]
        if not rivals:
            continue
        is_answered = np.zeros(examples, dtype=bool)
        is_answered[run.examples[~run.failed]] = True
        differences += (
            [key for key in theirs | ours if theirs.get(key) != ours.get(key)]
            for other, theirs in rivals
            if (is_answered[other.examples] & ~other.failed).any()
        )

    def obscurity(key: str) -> tuple[bool, bool, bool]:
        values = [own.get(key, "") for own in settings]
        return any(value.startswith("#") for value in values), key not in _LASTING, "true" in values

    keys: list[str] = []
    for differing in sorted(differences, key=len):
        if set(keys).isdisjoint(differing):
            keys.append(min(differing, key=obscurity))
    return keys


def _mixed(name: str, runs: Sequence[Run]) -> Iterator[str]:
    settings = [dict(_spelt(run.setup.settings)) for run in runs]
    for key in _LASTING:
        if len(values := sorted({own[key] for own in settings if key in own})) > 1:
            yield f"{quoted(name)} joins runs on different examples with the {key} {listed(values)}."
