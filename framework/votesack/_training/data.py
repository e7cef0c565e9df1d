"""The options that say what to train on, and one classifier's trial on that data."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack._classifier import Classifier
from votesack._config import Config
from votesack._errors import VotesackError
from votesack._io.labelled import Labelled, read_labelled


class Protocol(Config):
    """How a classifier is judged."""

    train_size: Annotated[int, Field(ge=2)] | None = None
    """Train on this many random rows, and answer the rest. By default all rows are answered, out of fold."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """The folds, when there is no `train_size`."""
    batch_size: Annotated[int, Field(ge=1, le=1_000_000)] = 500
    """The cost is the milliseconds taken to predict this many rows."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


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

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.answers == self.truth))


def trial(classifier: Classifier, table: Labelled, protocol: Protocol) -> Trial:
    """Answers on rows that the classifier was not trained on. They are the same rows for any classifier."""
    from votesack._training.members import folds_of, milliseconds_per_batch, out_of_fold

    features, labels = table.features, table.labels
    estimator, started = classifier.build(protocol.seed), time.perf_counter()
    if protocol.train_size is None:
        truth, answers = (
            labels,
            out_of_fold(estimator, features, labels, folds_of(labels, protocol.folds, protocol.seed)),
        )
        estimator.fit(features, labels)
    elif protocol.train_size < len(labels):
        train, test = np.split(
            np.random.default_rng(protocol.seed).permutation(len(labels)), [protocol.train_size]
        )
        test = np.sort(test)
        truth, answers = labels[test], estimator.fit(features[train], labels[train]).predict(features[test])
    else:
        raise VotesackError(f"train_size: it must be below the table's {len(labels)} rows")
    seconds = time.perf_counter() - started
    return Trial(
        truth, answers, milliseconds_per_batch(estimator, features, len(labels), protocol.batch_size), seconds
    )
