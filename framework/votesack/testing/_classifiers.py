"""What every classifier must do."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.testing._contract import Contract, assert_round_trips
from votesack.testing._seeds import seeds_used


def _table() -> tuple[plugin.Floats, NDArray[np.str_]]:
    codes = np.arange(300) % 3
    return np.random.default_rng(0).random((300, 4)) + 0.3 * np.eye(3, 4)[codes], np.array(["a", "b", "c"])[
        codes
    ]


class ClassifierContract(Contract):
    """Needs the fixture `classifier`."""

    def test_config_round_trips(self, classifier: plugin.Classifier) -> None:
        assert_round_trips(classifier)

    def test_it_builds_a_fresh_scikit_learn_classifier(self, classifier: plugin.Classifier) -> None:
        from sklearn.base import clone, is_classifier

        assert is_classifier(clone(classifier.build(0)))
        assert classifier.build(0) is not classifier.build(0), "each call must build a new estimator"

    def test_it_predicts_text_labels_repeatably(self, classifier: plugin.Classifier) -> None:
        features, labels = _table()
        first, second = (
            classifier.build(7).fit(features[:60], labels[:60]).predict(features[60:]) for _ in range(2)
        )
        assert len(first) == 240
        assert set(first) <= set(labels)
        assert np.array_equal(first, second), "the same seed must give the same predictions"

    def test_its_seed_reaches_whatever_is_random(self, classifier: plugin.Classifier) -> None:
        features, labels = _table()
        if "random_state" in classifier.model_dump_json():
            return

        def fitted(estimator: Any) -> list[Any]:
            estimator.fit(features[:60], labels[:60])
            methods = (estimator.predict, getattr(estimator, "predict_proba", estimator.predict))
            return [method(features[60:]).tolist() for method in methods]

        with seeds_used(classifier) as first:
            one = fitted(classifier.build(1))
        with seeds_used(classifier) as second:
            other = fitted(classifier.build(2))
        assert not set(first) & set(second), "it ignores its seed: a generator has a hard-coded one"
        assert one == fitted(classifier.build(1)), "it ignores its seed: the same seed gave another model"
        reseeded = classifier.build(1)
        reseeded.set_params(
            **{name: 12345 for name in reseeded.get_params() if name.endswith("random_state")}
        )
        assert one != other or one == fitted(reseeded), "it ignores its seed: pass it on as `random_state`"
