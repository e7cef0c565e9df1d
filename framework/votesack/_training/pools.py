"""Makes a pool by training classifiers on a labelled table."""

import logging
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import Field

from votesack._classifier import Classifier
from votesack._config import as_user_error
from votesack._errors import VotesackError, quoted
from votesack._io.documents import ConfigSource, read_config
from votesack._io.members import read_pool
from votesack._io.writing import csv_text, is_inert, write_atomically
from votesack._pool import Pool
from votesack._training.data import Data, Protocol, trial

_log = logging.getLogger("votesack")


class PoolConfig(Data, Protocol):
    members: Annotated[dict[str, Classifier], Field(min_length=1)]
    """Classifiers, by the names that they get in the pool."""


def make_pool(config: ConfigSource, out: str | os.PathLike[str], *, overrides: Iterable[str] = ()) -> Pool:
    """Train and time the classifiers of a config, and write members.csv and votes.csv into `out`."""
    document, folder = read_config(config, overrides)
    with as_user_error():
        options = PoolConfig.model_validate(document)
    table = options.read(folder)
    members_path, votes_path = Path(out, "members.csv"), Path(out, "votes.csv")
    if (folder / options.data).resolve() in (members_path.resolve(), votes_path.resolve()):
        raise VotesackError(f"out: the pool would overwrite its own data, {quoted(options.data)}")
    # Escaping would change a name or a label, and these files are read back.
    for text in (*options.members, *dict.fromkeys(table.labels.tolist())):
        if not is_inert(text):
            raise VotesackError(f"a spreadsheet or a terminal would act on {quoted(text)}; rename it")
    read_pool({"name": list(options.members)}, dict.fromkeys(["truth", *options.members], (1,)))

    trials = {}
    for name, classifier in options.members.items():
        try:
            with warnings.catch_warnings(record=True) as caught:
                trials[name] = done = trial(classifier, table, options)
        except (ValueError, TypeError) as error:
            raise VotesackError(f"members.{name}: {error}") from None
        for message in dict.fromkeys(str(warning.message).partition("\n")[0] for warning in caught):
            _log.warning("%s: %s", name, message)
        _log.info(
            "%s: %.2f%% right, %g ms for %d rows", name, 100 * done.accuracy, done.cost, options.batch_size
        )
    votes = zip(done.truth, *(it.answers for it in trials.values()), strict=True)
    members = ((name, it.cost, round(it.accuracy, 6)) for name, it in trials.items())
    write_atomically(votes_path, csv_text([("truth", *trials), *votes]))
    write_atomically(members_path, csv_text([("name", "cost", "accuracy"), *members]))
    return read_pool(members_path, votes_path)
