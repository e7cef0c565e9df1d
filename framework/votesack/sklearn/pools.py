"""Makes a pool by training classifiers on a labelled table."""

import logging
import os
import re
import threading
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack.config import Config, as_user_error
from votesack.data import limits
from votesack.data.answer import label_of
from votesack.data.pool import Pool
from votesack.data.sheet import Expected
from votesack.data.text import fold
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted, suggestion
from votesack.io.files import ConfigSource, read_config
from votesack.io.outputs import PoolFolder, csv_text, is_inert
from votesack.io.pool import read_pool
from votesack.io.table import open_table
from votesack.plugin.classifier import Classifier
from votesack.settings import checked_type

_log = logging.getLogger("votesack")
_SAVED_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
_BUNDLED = ("breast_cancer", "digits", "iris", "wine")

if TYPE_CHECKING:
    Folds = int
else:
    Folds = checked_type("folds")
TrainSize = Annotated[int, Field(ge=2)]
BatchSize = Annotated[int, Field(ge=1, le=1_000_000)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

# Catching warnings is global to a process, and a second trial in it would spoil the timings too.
_one_at_a_time = threading.Lock()


@dataclass(frozen=True, eq=False)
class Labelled:
    """A table to train on: numeric features, and a column of class labels."""

    features: Floats
    labels: NDArray[np.str_]

    def contents(self) -> list[Any]:
        """What its digest covers, as for a `Pool`."""
        return [self.features, self.labels.tolist()]


def read_labelled(data: str, target: str, ignore: tuple[str, ...], folder: Path) -> Labelled:
    """`data` is a path from `folder`, or `sklearn:NAME` for a table that ships with scikit-learn."""
    if data.startswith("sklearn:"):
        from sklearn import datasets

        if (name := data.removeprefix("sklearn:")) not in _BUNDLED:
            raise VotesackError(f"data: unknown table {quoted(name)}; {suggestion(name, _BUNDLED)}")
        features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        return Labelled(features, labels.astype(str))

    with open_table(folder / data, Expected("data", {fold(target)}, limits.LABELLED_CELLS)) as table:
        skipped = table.header.places([target, *ignore])
        sheet = table.sheet()
    labels = [label_of(cell) for cell in sheet.text(target)]
    sheet.refuse(target, [not label for label in labels], "is empty; fill it in or remove the row")
    # A saved index must not be learned from: in a table sorted by class, it gives the class away.
    skipped += sheet.columns.index
    titles = [
        title
        for place, title in enumerate(sheet.header)
        if place not in skipped and not _SAVED_INDEX.fullmatch(title)
    ]
    if not titles or len(set(labels)) < 2:
        raise VotesackError(f"{sheet.source}: it needs a column of features, and at least two classes")
    if len(labels) >= 20 and 2 * len(set(labels)) > len(labels) + 1:
        raise VotesackError(
            f"{sheet.source}: the column {quoted(target)} has {len(set(labels)):,} values in {len(labels):,} "
            "rows, so it holds measurements or ids; name a column of classes as `target`"
        )
    try:
        features = np.column_stack([sheet.numbers(title) for title in titles])
    except VotesackError as error:
        raise VotesackError(f"{error} (if the column is no feature, list it under `ignore`)") from None
    for title, steps in zip(titles, np.diff(features, axis=0).T, strict=True):
        if len(labels) >= 20 and ((steps > 0).all() or (steps < 0).all()):
            message = "%s: the column %s follows the rows' order; if it is an id, list it under `ignore`"
            _log.warning(message, sheet.source, quoted(title))
    return Labelled(features, np.array(labels))


class Protocol(Config):
    """How a classifier is judged."""

    train_size: TrainSize | None = None
    """Train on this many random rows, and answer the rest. By default all rows are answered, out of fold."""
    folds: Folds = 5
    """The folds, when there is no `train_size`."""
    batch_size: BatchSize = 500
    """The cost is the milliseconds taken to predict this many rows."""
    seed: Seed = 0

    def require_rows(self, table: Labelled) -> None:
        if (self.train_size or 0) >= len(table.labels):
            raise VotesackError(
                f"train_size: {self.train_size} leaves none of the table's {len(table.labels)} rows to answer"
            )


@dataclass(frozen=True)
class Trial:
    truth: NDArray[Any]
    answers: NDArray[Any]
    cost: float
    seconds: float
    warnings: list[str]
    probabilities: dict[str, Floats]
    """By label; empty if none were asked for, or the classifier has none."""

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.answers == self.truth))


def _typed(labels: NDArray[np.str_]) -> NDArray[Any]:
    """Whole numbers as numbers, which is how a parameter such as `class_weight` names them."""
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in set(labels.tolist()))
    return labels.astype(np.int64) if whole else labels


def trial(
    classifier: Classifier, table: Labelled, protocol: Protocol, *, probabilities: bool = False
) -> Trial:
    """Answers on rows that the classifier was not trained on. They are the same rows for any classifier."""
    from votesack.sklearn.members import answers_of, folds_of, milliseconds_per_batch, out_of_fold

    protocol.require_rows(table)
    features, labels = table.features, _typed(table.labels)
    classes = np.unique(labels)
    estimator = classifier.build(protocol.seed)
    soft = probabilities and hasattr(estimator, "predict_proba")
    with _one_at_a_time, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        started = time.perf_counter()
        if protocol.train_size is None:
            folds = folds_of(labels, protocol.folds, protocol.seed)
            truth = labels
            answers = out_of_fold(estimator, features, labels, classes, folds, probabilities=soft)
            estimator.fit(features, labels)
        else:
            order = np.random.default_rng(protocol.seed).permutation(len(labels))
            train, test = order[: protocol.train_size], np.sort(order[protocol.train_size :])
            estimator.fit(features[train], labels[train])
            truth = labels[test]
            answers = answers_of(estimator, features[test], classes, probabilities=soft)
        seconds = time.perf_counter() - started
        cost = milliseconds_per_batch(estimator, features, len(labels), protocol.batch_size)
    messages = dict.fromkeys(str(warning.message).partition("\n")[0] for warning in caught)
    by_label = dict(zip(map(str, classes.tolist()), answers[:, 1:].T, strict=False))
    return Trial(truth, classes[answers[:, 0].astype(int)], cost, seconds, list(messages), by_label)


class PoolConfig(Protocol):
    data: str
    """A labelled table, relative to this file; or sklearn:digits, :wine, :iris or :breast_cancer."""
    target: str = "truth"
    """Its column of class labels."""
    ignore: tuple[str, ...] = ()
    """Columns that are no features, such as an id."""
    members: Annotated[dict[str, Classifier], Field(min_length=1)]
    """Classifiers, by the names that they get in the pool."""
    probabilities: bool = True
    """Whether to record the probabilities of the classifiers that have them."""


def make_pool(config: ConfigSource, out: str | os.PathLike[str], *, overrides: Iterable[str] = ()) -> Pool:
    """Train and time the classifiers of a config, and write members.csv and votes.csv into `out`."""
    document, folder = read_config(config, overrides)
    with as_user_error():
        options = PoolConfig.model_validate(document)
    table = read_labelled(options.data, options.target, options.ignore, folder)
    options.require_rows(table)
    target = PoolFolder(Path(out))
    if target.holds(folder / options.data):
        raise VotesackError(f"out: the pool would overwrite its own data, {quoted(options.data)}")
    target.check()
    # Escaping would change a name or a label, and these files are read back.
    for text in (*options.members, *dict.fromkeys(table.labels.tolist())):
        if not is_inert(text):
            raise VotesackError(f"a spreadsheet or a terminal would act on {quoted(text)}; rename it")
    read_pool({"name": list(options.members)}, dict.fromkeys(["truth", *options.members], (1,)))

    trials = {}
    for name, classifier in options.members.items():
        try:
            trials[name] = done = trial(classifier, table, options, probabilities=options.probabilities)
        except Exception as error:
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            raise VotesackError(f"members.{name}: {kind}{error}") from error
        for message in done.warnings:
            _log.warning("%s: %s", name, message)
        message = "%s: %.2f%% right, %g ms for %d rows"
        _log.info(message, name, 100 * done.accuracy, done.cost, options.batch_size)
    columns: dict[str, Any] = {"truth": done.truth} | {name: done.answers for name, done in trials.items()}
    for name, done in trials.items():
        decimals = 3 if len(done.probabilities) <= 20 else 5
        for label, chances in done.probabilities.items():
            if (title := f"{name}_p_{label}") in columns:
                raise VotesackError(f"members.{title}: that is also the title of a probability; rename it")
            columns[title] = [f"{chance:g}" for chance in chances.round(decimals).tolist()]
    members = [(name, done.cost, round(done.accuracy, 6)) for name, done in trials.items()]
    target.write(
        csv_text([("name", "cost", "accuracy"), *members]).encode(errors="backslashreplace"),
        csv_text([list(columns), *zip(*columns.values(), strict=True)]).encode(errors="backslashreplace"),
    )
    return read_pool(target.members, target.votes)
