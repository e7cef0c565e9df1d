"""How a votes table is to be understood."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reading:
    """The options of `read_pool`, which documents them."""

    evidence: str = "all"
    weights: str | None = None
    groups: str | None = None
    time: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name, value in vars(self).items() if value != getattr(Reading, name)}
