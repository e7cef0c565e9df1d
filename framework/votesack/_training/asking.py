"""Fitted classifiers as the members that a policy asks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.answer import Answers
from votesack._data.inputs import Inputs
from votesack._data.types import Ints
from votesack._serve.batches import Metered
from votesack._serve.service import Service
from votesack._training.members import answers_of, rows_of


class Classifiers(Metered):
    """Runs each member only on the rows that the policy asks it about."""

    def __init__(
        self,
        service: Service,
        members: Mapping[str, Any],
        classes: NDArray[Any],
        texts: Sequence[str],
        features: Any,
        examples: int,
        inputs: Inputs | None,
        *,
        metered: bool,
    ) -> None:
        super().__init__(
            service.policy, service.screens, examples, service.coder(), metered=metered, inputs=inputs
        )
        self._members, self._classes, self._features = members, classes, features
        self._codes = np.array([self.coder[text] for text in texts])

    def _answers(self, name: str, rows: Ints) -> Answers:
        member = self._members[name]
        wanted = self.policy.reads_details and hasattr(member, "predict_proba")
        features = self._features if len(rows) == self.examples else rows_of(self._features, rows)
        table = answers_of(member, features, self._classes, probabilities=wanted)
        return Answers(
            self._codes[table[:, 0].astype(int)], None, table[:, 1:] if wanted else None, self._codes.tolist()
        )
