"""What one member says about one example, or about many."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from votesack._data.types import Ints

Point: TypeAlias = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Answer:
    """A member's answer. A callback returns one, or a bare label.

    Attributes:
        label: None abstains. A detector's label is a point, (x, y). A rule sees labels as text.
    """

    label: Any


@dataclass(frozen=True)
class Answers:
    """One member's answers on some rows of a batch.

    Attributes:
        values: Label codes, with −1 for an abstention; or rows × 2 points, with NaN.
    """

    values: NDArray[Any]

    def take(self, rows: Ints) -> "Answers":
        return Answers(self.values[rows])
