"""Entropy "2"-soft classification (Popkov and others). docs/entropy.md has the model and the methods."""

from typing import Any, Literal

from votesack import plugin
from votesack_plugins.classifiers.entropy_soft.options import Options


class EntropySoft(Options, plugin.Classifier):
    """Random linear rules, drawn from the density of most entropy that explains the targets."""

    kind: Literal["entropy-soft"] = "entropy-soft"

    def build(self, seed: int) -> Any:
        from votesack_plugins.classifiers.entropy_soft.estimator import EntropySoftClassifier

        return EntropySoftClassifier(**self.model_dump(exclude={"kind"}), random_state=seed)
