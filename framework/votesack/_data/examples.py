"""What the members answered on recorded examples."""

from dataclasses import dataclass

from votesack._data.types import Floats, Ints


@dataclass(frozen=True, eq=False)
class Votes:
    """Recorded answers, as positions in `labels`."""

    codes: Ints
    """A members × examples array; −1 where the member abstained."""
    truth: Ints
    labels: tuple[str, ...]

    def take(self, rows: Ints) -> "Votes":
        return Votes(self.codes.take(rows, axis=1), self.truth[rows], self.labels)


@dataclass(frozen=True, eq=False)
class Points:
    """Recorded answers that are points in the plane."""

    xy: Floats
    """A members × examples × 2 array; NaN where the member abstained."""
    truth: Floats

    def take(self, rows: Ints) -> "Points":
        return Points(self.xy.take(rows, axis=1), self.truth[rows])
