"""What is known about the examples before anyone is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from votesack._data.types import Ints

Takes: TypeAlias = Literal["text", "numbers"]
InputColumn: TypeAlias = NDArray[Any]
"""Text is an array of strings, with "" for a blank. Numbers are examples × width, with NaN."""


@dataclass(frozen=True, eq=False)
class Inputs:
    """Input columns, by the names that `inputs` gave them."""

    columns: Mapping[str, InputColumn]
    featurizers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """In a pool: the config of each column's featurizer, for `Featurizer.of`."""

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
