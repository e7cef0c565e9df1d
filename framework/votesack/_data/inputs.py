"""What is known about the examples before anyone is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack._data.types import Floats, Ints
from votesack._plugin.errors import VotesackError

Takes: TypeAlias = Literal["text", "numbers"]
InputColumn: TypeAlias = NDArray[Any]
"""Text is an array of strings, with "" for a blank. Numbers are examples × width, with NaN."""

SUMMARY = "summary_of_inputs_"
"""The start of the title under which a log holds `Policy.summary`."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """Input columns, by the names that `inputs` gave them."""

    columns: Mapping[str, InputColumn]
    featurizers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """In a pool: the config of each column's featurizer, for `Featurizer.of`."""

    @property
    def summary(self) -> Floats | None:
        """What `Policy.summary` gave, if these are a log's rows. The other columns may then be missing."""
        summary = next((own for name, own in self.columns.items() if name.startswith(SUMMARY)), None)
        if summary is not None and (lacking := np.isnan(summary).any(axis=1).sum()):
            raise VotesackError(
                f"{lacking:,} of the log's lines were written for another ensemble, or with their prompts; "
                "evaluate those apart"
            )
        return None if summary is None else summary.astype(float)

    def take(self, rows: Ints) -> "Inputs":
        return Inputs({name: column[rows] for name, column in self.columns.items()}, self.featurizers)


def form_of(column: InputColumn) -> Takes:
    return "text" if column.ndim == 1 else "numbers"


def column_name(spec: str | Mapping[str, Any]) -> str:
    """Of one entry of the option `inputs`."""
    return spec if isinstance(spec, str) else str(spec["column"])


def as_first_spelt(column: InputColumn) -> list[str]:
    """A category's values. Those that differ only in letter case are one."""
    spellings: dict[str, str] = {}
    return [spellings.setdefault(value.casefold(), value) for value in column.tolist()]
