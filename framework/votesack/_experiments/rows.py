"""Runs as the rows of a table, for results.csv and for data frames."""

from collections.abc import Sequence

from votesack._api.options import ALWAYS_RECORDED, OPTIONS
from votesack._experiments.naming import value_text
from votesack._experiments.records import Run
from votesack._experiments.shares import LIMITS, is_share
from votesack._plugin.registry import ROLES

_BESIDE_THE_HELD_OUT = ("heldout_cost", "heldout_coverage", "single_heldout_value", "heldout_stand_in")


def columns_of(runs: Sequence[Run], *, every_value: bool = False) -> dict[str, list[object]]:
    """Without the empty ones. Values that repeat the accuracies are left out, unless `every_value`."""
    every_value = every_value or any("metric" in run.labels for run in runs)
    rows = [_row(run, every_value) for run in runs]
    columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
    return {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}


def _row(run: Run, every_value: bool) -> dict[str, object]:
    flat = run.flat()
    estimate = flat.get("estimate") or {}
    options = [
        *(name for name in dict.fromkeys([*ALWAYS_RECORDED, *OPTIONS]) if name not in ROLES),
        "holdout",
        "train_size",
        "batch_size",
    ]
    # These two have always come last, and a program may count on their places.
    options.sort(key=lambda name: name in ("folds", "seed"))
    provider = run.config.get("objective", {}).get("provider")
    labels = {"provider": provider.get("kind") if isinstance(provider, dict) else None} | run.labels
    shares = {name: value_text(run.config[name]) for name in LIMITS if is_share(run.config.get(name))}
    figures = ("cost", "expected_cost", "basis", "accuracy", "error", "error_bound")
    row: dict[str, object] = {
        "pool": run.pool,
        **{role: labels.get(role) for role in ("objective", "provider", "selector", "classifier", "metric")},
        **{name: shares.get(name, run.config.get(name)) for name in options},
        "status": run.status,
        "reason": run.reason,
        "warnings": " ".join(run.warnings) or None,
        **{name: flat.get(name) for name in ("members", *figures)},
        **{f"estimate_{name}": estimate.get(name) for name in ("accuracy", "low", "high")},
        **{
            name: flat.get(name)
            for name in ("measured_accuracy", "heldout_accuracy", "evaluations", "seconds")
        },
        **{
            name: flat.get(name) if every_value else None
            for name in ("value", "measured_value", "heldout_value")
        },
        "estimate_value": estimate.get("value") if every_value else None,
        "stop_reason": flat.get("stop_reason"),
        "cut_short": (run.result and run.result.cut_short) or None,
        "key": run.key,
        **{name: flat.get(name) for name in _BESIDE_THE_HELD_OUT},
        **{
            f"resolved_{name}": run.result.config[name] if run.result and name in shares else None
            for name in LIMITS
        },
    }
    return row
