"""What the metrics on labels share."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

import votesack
from votesack import plugin
from votesack.plugin import Floats


def _as_label(value: Any) -> Any:
    """A config may give a label as a number or a boolean."""
    return (
        str(value).removesuffix(".0")
        if isinstance(value, bool | int | float | np.number | np.bool_)
        else value
    )


Label = Annotated[str, BeforeValidator(_as_label)]


def place_of(label: str, labels: Sequence[str]) -> int | None:
    """`--set` reads true as a boolean, whichever way the table spells it."""
    spellings = (
        (label, label.lower(), label.upper(), label.title())
        if label.lower() in ("true", "false")
        else (label,)
    )
    return next((labels.index(spelling) for spelling in spellings if spelling in labels), None)


def require(label: str, labels: Sequence[str], option: str) -> None:
    if labels and place_of(label, labels) is None:
        near = difflib.get_close_matches(label, labels[:1000], n=1)
        hint = (
            f"did you mean {near[0]!r}?" if near else f"the labels include {', '.join(map(repr, labels[:8]))}"
        )
        raise votesack.VotesackError(f"metric.{option}: no example has the label {label!r}; {hint}")


def totals(outcomes: plugin.Outcomes) -> tuple[Floats, Floats, Floats]:
    """By label, the weight of the examples where it is the truth, the decision, and both."""
    truth, decisions, weights, size = (
        outcomes.truth,
        outcomes.decisions,
        outcomes.weights,
        len(outcomes.labels),
    )
    decided = np.bincount(decisions.astype(np.intp) + 1, weights, size + 1)[1:]
    hits = np.bincount(truth, weights * (decisions == truth), size)
    return (
        np.asarray(np.bincount(truth, weights, size), dtype=float),
        decided.astype(float),
        hits.astype(float),
    )
