"""Budgets that are relative to the pool, so that one grid suits pools whose costs have different units."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainValidator, TypeAdapter

from votesack._api.settings import checked_type
from votesack._data.pool import Pool
from votesack._data.types import Floats
from votesack._plugin.config import Config
from votesack._plugin.errors import VotesackError

LIMITS = ("budget", "mean_budget")


class Share(Config):
    """A limit that is worked out from the examples used to select."""

    share: Annotated[float, Field(gt=0, le=1e9)]
    of: Literal["total", "best"]
    """The cost of all the members together, or of the most accurate one."""
    column: str = "cost"
    """The column that a `budget` limits."""

    def limit(self, costs: Floats, pool: Pool) -> float:
        if self.of == "total":
            return self.share * math.fsum(costs)
        if not pool.has_accuracy:
            raise VotesackError("budget: a share of the best member's cost needs accuracies or votes")
        return self.share * float(costs[np.isclose(pool.accuracy, pool.accuracy.max(), 1e-12, 0)].min())


def is_share(limit: object) -> bool:
    """Columns may be called `share` and `of`, but their limits are never text."""
    return isinstance(limit, Share) or (isinstance(limit, Mapping) and isinstance(limit.get("of"), str))


def or_share(name: str) -> Any:
    """The type of one of `LIMITS` in a config. A plain union would report each mistake twice."""
    absolute = TypeAdapter(checked_type(name), config={"allow_inf_nan": False, "defer_build": True})

    def checked(limit: object) -> object:
        is_meant = is_share(limit) or (name == "mean_budget" and isinstance(limit, Mapping))
        return Share.model_validate(limit) if is_meant else absolute.validate_python(limit)

    return Annotated[Any, PlainValidator(checked, json_schema_input_type=checked_type(name) | Share)]


def resolved(shares: Mapping[str, Share], pool: Pool, budget: object) -> dict[str, Any]:
    """The limits as `select` takes them. `pool` must hold no held-out example."""
    limits: dict[str, Any] = {}
    if share := shares.get("budget"):
        limit = share.limit(pool.costs(share.column), pool)
        budget = limits["budget"] = limit if share.column == "cost" else {share.column: limit}
    if share := shares.get("mean_budget"):
        limits["mean_budget"] = share.limit(pool._priced_for(budget).mean_cost, pool)
    return limits
