"""The options that say what to train on, and one classifier's trial on that data."""

import re
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack._api.settings import checked_type
from votesack._data.types import Floats
from votesack._formats.labelled import Labelled, read_labelled
from votesack._interfaces.classifier import Classifier
from votesack._plugin.config import Config
from votesack._plugin.errors import VotesackError

if TYPE_CHECKING:
    Folds = int
else:
    Folds = checked_type("folds")
TrainSize = Annotated[int, Field(ge=2)]
BatchSize = Annotated[int, Field(ge=1, le=1_000_000)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

# Catching warnings is global to a process, and a second trial in it would spoil the timings too.
_one_at_a_time = threading.Lock()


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


class Data(Config):
    data: str
    """A labelled table, relative to this file; or sklearn:digits, :wine, :iris or :breast_cancer."""
    target: str = "truth"
    """Its column of class labels."""
    ignore: tuple[str, ...] = ()
    """Columns that are no features, such as an id."""

    def read(self, folder: Path) -> Labelled:
        return read_labelled(self.data, self.target, self.ignore, folder)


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
    from votesack._training.members import answers_of, folds_of, milliseconds_per_batch, out_of_fold

    protocol.require_rows(table)
    features, labels, estimator = table.features, _typed(table.labels), classifier.build(protocol.seed)
    classes, probabilities = np.unique(labels), probabilities and hasattr(estimator, "predict_proba")
    with _one_at_a_time, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        started = time.perf_counter()
        if protocol.train_size is None:
            folds = folds_of(labels, protocol.folds, protocol.seed)
            truth, answers = (
                labels,
                out_of_fold(estimator, features, labels, classes, folds, probabilities=probabilities),
            )
            estimator.fit(features, labels)
        else:
            order = np.random.default_rng(protocol.seed).permutation(len(labels))
            train, test = order[: protocol.train_size], np.sort(order[protocol.train_size :])
            estimator.fit(features[train], labels[train])
            truth, answers = (
                labels[test],
                answers_of(estimator, features[test], classes, probabilities=probabilities),
            )
        seconds = time.perf_counter() - started
        cost = milliseconds_per_batch(estimator, features, len(labels), protocol.batch_size)
    messages = dict.fromkeys(str(warning.message).partition("\n")[0] for warning in caught)
    by_label = dict(zip(map(str, classes.tolist()), answers[:, 1:].T, strict=False))
    return Trial(truth, classes[answers[:, 0].astype(int)], cost, seconds, list(messages), by_label)
