"""Reading a pool, for use in many calls."""

from typing import Unpack

from votesack._api.options import DataOptions, taking
from votesack._api.settings import DataSettings
from votesack._data.pool import Pool
from votesack._formats.members import pool_from
from votesack._formats.tables.table import TableSource
from votesack._plugin.config import as_user_error


@taking(DataOptions)
def read_pool(
    members: TableSource | Pool | None,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    **options: Unpack[DataOptions],
) -> Pool:
    """Read the tables once, to use them in many calls. Every `members` argument takes the pool.

    Args:
        {options}
    """
    with as_user_error():
        return pool_from(members, votes, truth, DataSettings.model_validate(options).reading)
