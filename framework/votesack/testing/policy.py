"""What every rule must do."""

import json
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import pytest
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack.plugin.featurizer import dense_columns
from votesack.plugin.registry import registry
from votesack.testing.checks import Contract, assert_round_trips, assert_serves_alike, close
from votesack.testing.strategies import points, votes


class RuleContract(Contract):
    """Needs the fixture `rule`. Set `members` if its options name any, and `inputs` if it reads any."""

    members: Sequence[str] = ("a", "b", "c")
    inputs: Mapping[str, Sequence[Any]] = MappingProxyType({})
    """For each input, the values that the examples have in turn."""

    def test_config_round_trips(self, rule: plugin.Rule) -> None:
        assert_round_trips(rule)

    def test_every_driver_and_the_saved_file_decide_alike(self, rule: plugin.Rule, tmp_path: Path) -> None:
        pool = votesack.read_pool(
            {"name": self.members, "accuracy": np.linspace(0.6, 0.9, len(self.members))}
        )
        ensemble = votesack.Ensemble.of(pool, range(len(pool)), rule)
        tables = points(self.members) if rule.takes == "points" else votes(self.members)

        def check(table: dict[str, list[Any]]) -> None:
            examples = len(next(iter(table.values())))
            inputs = {name: list(islice(cycle(values), examples)) for name, values in self.inputs.items()}
            assert_serves_alike(ensemble, table | inputs, tmp_path)

        self._for_all(tables, check)


# MERGED What every featurizer must do.

_EXAMPLES = 60


class FeaturizerContract(Contract):
    """Needs the fixture `featurizer`. Set `texts` or `width` if it needs a certain kind of column."""

    texts: Sequence[str] = ("Quokka", "zymurgy for 12 wombats?", "東京の天気は", "Ünïcödé, and <b>signs</b>!")
    """The values that a text column is drawn from."""
    width = 1
    """How many numbers a numeric cell has."""

    def _column(
        self, featurizer: plugin.Featurizer, rng: np.random.Generator, rows: int
    ) -> plugin.InputColumn:
        """A tenth of it is blank."""
        is_blank = rng.random(rows) < 0.1
        if featurizer.takes == "numbers":
            return np.where(is_blank[:, np.newaxis], np.nan, rng.normal(5, 30, (rows, self.width)).round(1))
        return np.where(is_blank, "", rng.choice(np.array(self.texts, dtype=object), rows))

    def test_config_round_trips(self, featurizer: plugin.Featurizer) -> None:
        assert_round_trips(featurizer)

    def test_what_it_learns_is_plain_data_without_the_text(self, featurizer: plugin.Featurizer) -> None:
        column, before = (
            self._column(featurizer, np.random.default_rng(0), _EXAMPLES),
            featurizer.model_dump(),
        )
        fitted = featurizer.fit(column)
        assert featurizer.model_dump() == before, "`fit` must return a copy"
        assert fitted == featurizer.fit(column), "`fit` must give the same each time"
        saved = json.dumps(fitted.model_dump(mode="json"), ensure_ascii=False, allow_nan=False)
        loaded = type(fitted).model_validate(json.loads(saved))
        assert _dense(loaded, column).tolist() == _dense(fitted, column).tolist(), (
            "all that it learns must be in its fields"
        )
        assert loaded == fitted, "two that have been used must still compare equal"
        given = json.dumps(featurizer.model_dump(mode="json"), ensure_ascii=False).casefold()
        words = {word for text in self.texts for word in text.casefold().split() if len(word) > 4}
        kept = [word for word in words if word in saved.casefold() and word not in given]
        assert not kept, "it must keep none of the users' text; keep hashes"

    def test_each_row_stands_alone_and_a_blank_is_the_average(self, featurizer: plugin.Featurizer) -> None:
        def check(drawn: tuple[int, int]) -> None:
            rng = np.random.default_rng(drawn[0])
            fitted = featurizer.fit(self._column(featurizer, rng, drawn[1]))
            column = self._column(featurizer, rng, 20)
            together = _dense(fitted, column)
            assert len(together) == len(column), "it must give a row for each example"
            assert np.isfinite(together).all(), "features must be finite"
            singly = np.vstack([_dense(fitted, column[row : row + 1]) for row in range(len(column))])
            assert singly == pytest.approx(together, abs=1e-9), "a row must not depend on the other rows"
            is_blank = column == "" if column.ndim == 1 else np.isnan(column).all(axis=1)
            assert not together[is_blank].any(), "a blank must give only zeros"

        self._for_all(st.tuples(st.integers(0, 999), st.sampled_from([1, 2, _EXAMPLES])), check)

    def test_a_router_learns_from_it_and_can_be_saved(
        self, featurizer: plugin.Featurizer, tmp_path: Path
    ) -> None:
        column = self._column(featurizer, np.random.default_rng(0), 10 * _EXAMPLES)
        features = _dense(featurizer.fit(column), column)
        assert np.ptp(features, axis=0).any(), "it must tell some examples apart; set `texts` to such ones"
        if registry().entry(featurizer.role, featurizer.kind) is None:
            # Only an installed kind can be named in `inputs`.
            return
        telling = features[:, features.std(axis=0).argmax()]
        is_high = telling > telling.mean()
        cells = (
            column.tolist() if column.ndim == 1 else [None if np.isnan(row).all() else row for row in column]
        )
        table = {"x": cells, "a_score": is_high.astype(int), "b_score": 1 - is_high}
        inputs = [{**featurizer.model_dump(mode="json"), "column": "x"}]
        result = votesack.select(votes=table, inputs=inputs, estimate=False, time_limit=600)
        assert result.members == ["a", "b"], "its features must have about the same scale"
        assert_serves_alike(result.ensemble, {"a": ["A"] * 20, "b": ["B"] * 20, "x": cells[:20]}, tmp_path)


def _dense(featurizer: plugin.Featurizer, column: plugin.InputColumn) -> plugin.Floats:
    features = featurizer.transform(column)
    if isinstance(features, plugin.SparseFeatures):
        assert (np.diff(features.rows) >= 0).all(), "sparse entries must come by rising row"
    return dense_columns(features, np.arange(features.shape[1]))


# MERGED What every metric must do.


def _outcomes(seed: int, rows: plugin.Ints, weights: plugin.Floats, noise: float = 0.4) -> plugin.Outcomes:
    rng = np.random.default_rng(seed)
    truth = np.arange(30) % 3
    decisions = np.where(rng.random(30) < noise, rng.integers(-1, 3, 30), truth)
    chances = 0.1 + 0.7 * np.eye(3)[decisions]
    scores = (decisions == truth)[rows].astype(float)
    return plugin.Outcomes(
        truth[rows], decisions[rows], ("c0", "c1", "c2"), weights, chances[rows], range(3), scores=scores
    )


class MetricContract(Contract):
    """Needs the fixture `metric`. The labels that it is tried on are c0, c1 and c2."""

    def test_config_round_trips(self, metric: plugin.Metric) -> None:
        assert_round_trips(metric)

    def test_a_weight_counts_like_repeats_and_credits_add_up(self, metric: plugin.Metric) -> None:
        def check(seed: int) -> None:
            repeats = np.append(np.ones(3, dtype=int), np.random.default_rng(seed).integers(0, 3, 27))
            weighted = _outcomes(seed, np.arange(30), repeats.astype(float))
            repeated = _outcomes(seed, np.repeat(np.arange(30), repeats), np.ones(repeats.sum()))
            value = metric.value(weighted)
            assert value == close(metric.value(repeated)), "it must honour the weights"
            assert not metric.is_share or 0 <= value <= 1, "set `is_share` to False"
            if (credits := metric.credits(weighted)) is not None:
                assert weighted.mean(credits) == close(value), "the credits' mean must be the value"

        self._for_all(st.integers(0, 999), check)

    def test_right_decisions_are_better(self, metric: plugin.Metric) -> None:
        perfect, poor = (metric.value(_outcomes(0, np.arange(30), np.ones(30), noise)) for noise in (0, 1))
        assert (perfect > poor) == metric.higher_is_better, "`higher_is_better` is the wrong way round"
