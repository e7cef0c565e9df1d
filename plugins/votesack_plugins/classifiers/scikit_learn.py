"""Any of scikit-learn's own classifiers, from a config."""

import difflib
import re
from functools import cache
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from votesack import plugin


@cache
def _classifiers() -> dict[str, Any]:
    """A closed list, so that a config can never name code to import."""
    from sklearn.utils import all_estimators

    return dict(all_estimators(type_filter="classifier"))


def _unknown(what: str, word: str, choices: Any) -> ValueError:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return ValueError(f"unknown {what} {word!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ""))


class Sklearn(plugin.Classifier):
    """A scikit-learn classifier, by its class name and parameters."""

    kind: Literal["sklearn"] = "sklearn"
    name: str
    """The class, such as LogisticRegression."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Its constructor's arguments."""
    standardize: bool = False
    """Put a StandardScaler before it."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        short = name.rpartition(".")[2] if name.startswith("sklearn.") else name
        if short not in _classifiers():
            raise _unknown("scikit-learn classifier", name, _classifiers())
        return short

    @field_validator("params", mode="before")
    @classmethod
    def _keys_are_text(cls, params: Any) -> Any:
        """YAML and Python give whole numbers as keys, where TOML and JSON give text."""
        if isinstance(params, dict) and isinstance(weights := params.get("class_weight"), dict):
            return params | {"class_weight": {str(label): weight for label, weight in weights.items()}}
        return params

    @model_validator(mode="after")
    def _takes_these_parameters(self) -> Self:
        known = _classifiers()[self.name]._get_param_names()
        for parameter in self.params:
            if parameter not in known:
                raise _unknown(f"parameter of {self.name}", parameter, known)
        try:
            _classifiers()[self.name](**self.params)
        except TypeError as error:
            raise ValueError(str(error)) from None
        return self

    def build(self, seed: int) -> Any:
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        params: dict[str, Any] = dict(self.params)
        if isinstance(weights := params.get("class_weight"), dict):
            params["class_weight"] = {
                int(label) if re.fullmatch(r"-?\d+", label) else label: weight
                for label, weight in weights.items()
            }
        estimator = _classifiers()[self.name](**params)
        if "random_state" in estimator.get_params(deep=False) and "random_state" not in self.params:
            estimator.set_params(random_state=seed)
        return make_pipeline(StandardScaler(), estimator) if self.standardize else estimator
