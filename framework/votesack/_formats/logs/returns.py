"""What each member must return when it is served, for its replies to be like its answers in the pool."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from votesack._formats.logs.joining import Joined, Member
from votesack._formats.logs.ledger import Run
from votesack._plugin.errors import listed

# About three lines of a terminal.
_LONGEST_NOTE = 300


def returns_of(joined: Joined, *, is_scored: bool) -> dict[str, str]:
    """By member."""
    tasks = np.array(joined.tasks, dtype=object)
    return {name: _by_task(member, tasks, is_scored) for name, member in joined.members.items()}


def _by_task(member: Member, tasks: np.ndarray, is_scored: bool) -> str:
    run_of = np.searchsorted(np.cumsum([len(run.examples) for run in member.runs]), member.rows, side="right")
    forms: dict[str, set[str]] = defaultdict(set)
    for place in np.unique(run_of[member.rows >= 0]).tolist():
        forms[_form(member.runs[place], is_scored)].update(tasks[run_of == place])
    if len(forms) == 1:
        return next(iter(forms))
    return "; or ".join(
        f"{form} on {listed(sorted(own), len(own))}" if any(own) else form for form, own in forms.items()
    )


def _form(run: Run, is_scored: bool) -> str:
    setup = run.setup
    label = "its whole reply" if is_scored and run.replies else setup.returns or "its answer as logged"
    extras = []
    if "confidence" in run.figures:
        extras.append(f"{setup.confidence} as the confidence" if setup.confidence else "its confidence")
    if run.probabilities and not setup.returns:
        if not is_scored:
            extras.append("its probabilities")
        elif not extras:
            extras.append("its highest probability as the confidence")
    return f"{label}, in a votesack.Answer with {' and '.join(extras)}" if extras else label


def returns_notes(returns: Mapping[str, str]) -> Iterator[str]:
    members = defaultdict(list)
    for name, form in returns.items():
        members[form].append(name)
    for form, names in members.items():
        shown = (
            form if len(form) <= _LONGEST_NOTE else "what the members' column 'returns' says for each task"
        )
        yield f"When served, {'each member' if len(members) == 1 else listed(names, 6)} must return {shown}."
