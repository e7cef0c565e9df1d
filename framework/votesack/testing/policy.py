"""The contracts for what an ensemble serves and is judged by: rules, featurizers and metrics."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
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
from votesack.testing.checks import (
    Contract,
    assert_repeats,
    assert_round_trips,
    assert_serves_alike,
    call_every_method,
    close,
)
from votesack.testing.strategies import points, votes

_EXAMPLES = 60
_LABELS = ("c0", "c1", "c2")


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
            rng = np.random.default_rng(examples)
            for name in self.members if rule.takes != "points" else ():
                table[f"{name}_confidence"] = rng.random(examples).round(2).tolist()
            assert_serves_alike(ensemble, table | inputs, tmp_path)
            batch = ensemble.service.from_table(table | inputs)[0](metered=False)
            if (counts := ensemble.service.policy.asked_in([ensemble.order], batch)) is not None:
                asked = [len(decision.asked) for decision in ensemble.predict(table | inputs, trace=True)]
                assert counts[0].tolist() == asked, "`asked_in` must count the members that `run` asks"

        self.for_all(tables, check)

    def test_every_method_works_and_repeats(self, rule: plugin.Rule) -> None:
        def use(seed: int) -> object:
            policy, inputs = self._bound(rule)
            accuracy = dict.fromkeys(self.members, 0.8)
            for_one, answers = policy.for_example(inputs), self._answers(rule, seed)
            steps = _steps(for_one, answers)
            return (
                call_every_method(rule, plugin.Rule),
                call_every_method(policy, plugin.Policy, inputs=inputs, accuracy=accuracy),
                call_every_method(for_one, plugin.Policy, answers={}, name=self.members[0]),
                call_every_method(
                    for_one, plugin.Policy, heard={str(name): answers[str(name)] for name in steps[:-1]}
                ),
                steps,
            )

        self.for_all(st.integers(0, 999), lambda seed: assert_repeats(rule, partial(use, seed)))

    def test_it_reads_no_details_that_it_does_not_declare(self, rule: plugin.Rule) -> None:
        policy, inputs = self._bound(rule)
        for seed in () if policy.reads_details else range(200):
            detailed = self._answers(rule, seed)
            bare = {name: votesack.Answer(answer.label) for name, answer in detailed.items()}
            with_details, without = (_steps(policy.for_example(inputs), given) for given in (detailed, bare))
            assert with_details == without, "it reads confidences or probabilities; set `reads_details`"

    def _bound(self, rule: plugin.Rule) -> tuple[plugin.Policy, plugin.Inputs]:
        """The policy, and the inputs of one example."""
        names = list(self.members)
        policy = rule.bind(plugin.Panel(dict.fromkeys(names, 1.0), names, names))
        columns = {}
        for name, featurizer in policy.input_featurizers.items():
            cells = self.inputs[name][:1]
            is_text = featurizer.takes == "text"
            columns[name] = np.array(cells, object) if is_text else np.array(cells, float).reshape(1, -1)
        return policy, plugin.Inputs(columns)

    def _answers(self, rule: plugin.Rule, seed: int) -> dict[str, votesack.Answer]:
        """Every member's answer to one example, as a policy gets it."""
        rng, answers = np.random.default_rng(seed), {}
        for name in self.members:
            chances = dict(zip(_LABELS, rng.dirichlet([0.5] * 3).tolist(), strict=True))
            label = max(chances, key=chances.__getitem__)
            forms = {"labels": label, "points": tuple(rng.random(2).tolist()), "anything": name}
            answer = votesack.Answer(forms[rule.takes], rng.random())
            answers[name] = replace(answer, probabilities=chances) if rule.takes == "labels" else answer
        return answers


def _steps(policy: plugin.Policy, answers: Mapping[str, votesack.Answer]) -> list[object]:
    """Whom the policy asks in turn, and then its verdict."""
    heard: dict[str, votesack.Answer] = {}
    while isinstance(step := policy.step(heard), plugin.Ask):
        assert step.names, "it must ask someone, or decide"
        assert heard.keys().isdisjoint(step.names), "it must ask nobody twice"
        heard = heard | {name: answers[name] for name in step.names}
    return [*heard, step]


class FeaturizerContract(Contract):
    """Needs the fixture `featurizer`. Set `texts` or `width` if it needs a certain kind of column."""

    texts: Sequence[str] = ("Quokka", "zymurgy for 12 wombats?", "東京の天気は", "Ünïcödé, and <b>signs</b>!")
    """The values that a text column is drawn from."""
    width = 1
    """How many numbers a numeric cell has."""

    def _column(self, featurizer: plugin.Featurizer, seed: int, rows: int) -> plugin.InputColumn:
        """A random column of the kind that the featurizer takes. A tenth of it is blank."""
        rng = np.random.default_rng(seed)
        is_blank = rng.random(rows) < 0.1
        if featurizer.takes == "numbers":
            return np.where(is_blank[:, np.newaxis], np.nan, rng.normal(5, 30, (rows, self.width)).round(1))
        return np.where(is_blank, "", rng.choice(np.array(self.texts, dtype=object), rows))

    def test_config_round_trips(self, featurizer: plugin.Featurizer) -> None:
        assert_round_trips(featurizer)

    def test_what_it_learns_is_plain_data_without_the_text(self, featurizer: plugin.Featurizer) -> None:
        column = self._column(featurizer, 0, _EXAMPLES)
        before = featurizer.model_dump()
        fitted = featurizer.fit(column)
        assert featurizer.model_dump() == before, "`fit` must return a copy"
        assert fitted == featurizer.fit(column), "`fit` must give the same each time"
        assert_repeats(featurizer, lambda: featurizer.fit(column).transform(column))
        saved = json.dumps(fitted.model_dump(mode="json"), ensure_ascii=False, allow_nan=False)
        loaded = type(fitted).model_validate(json.loads(saved))
        is_same = np.array_equal(_dense(loaded, column), _dense(fitted, column))
        assert is_same, "all that it learns must be in its fields"
        assert loaded == fitted, "two that have been used must still compare equal"
        given = json.dumps(featurizer.model_dump(mode="json"), ensure_ascii=False).casefold()
        words = {word for text in self.texts for word in text.casefold().split() if len(word) > 4}
        kept = [word for word in words if word in saved.casefold() and word not in given]
        assert not kept, "it must keep none of the users' text; keep hashes"

    def test_each_row_stands_alone_and_a_blank_is_the_average(self, featurizer: plugin.Featurizer) -> None:
        def check(drawn: tuple[int, int]) -> None:
            fitted = featurizer.fit(self._column(featurizer, *drawn))
            column = self._column(featurizer, drawn[0] + 1, 20)
            together = _dense(fitted, column)
            assert len(together) == len(column), "it must give a row for each example"
            assert np.isfinite(together).all(), "features must be finite"
            singly = np.vstack([_dense(fitted, column[row : row + 1]) for row in range(len(column))])
            assert singly == pytest.approx(together, abs=1e-9), "a row must not depend on the other rows"
            is_blank = column == "" if column.ndim == 1 else np.isnan(column).all(axis=1)
            assert not together[is_blank].any(), "a blank must give only zeros"

        self.for_all(st.tuples(st.integers(0, 999), st.sampled_from([1, 2, _EXAMPLES])), check)

    def test_a_router_learns_from_it_and_can_be_saved(
        self, featurizer: plugin.Featurizer, tmp_path: Path
    ) -> None:
        column = self._column(featurizer, 0, 10 * _EXAMPLES)
        features = _dense(featurizer.fit(column), column)
        assert np.ptp(features, axis=0).any(), "it must tell some examples apart; set `texts` to such ones"
        if registry().entry(featurizer.kind, featurizer.role) is None:
            # Only an installed kind can be named in `inputs`.
            return
        telling = features[:, features.std(axis=0).argmax()]
        is_high = telling > telling.mean()
        cells = [None if column.ndim == 2 and np.isnan(cell).all() else cell for cell in column]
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


class MetricContract(Contract):
    """Needs the fixture `metric`. The labels that it is tried on are c0, c1 and c2."""

    def test_config_round_trips(self, metric: plugin.Metric) -> None:
        assert_round_trips(metric)

    def test_a_weight_counts_like_repeats_and_credits_add_up(self, metric: plugin.Metric) -> None:
        def check(seed: int) -> None:
            repeats = np.append(np.ones(3, dtype=int), np.random.default_rng(seed).integers(0, 3, 27))
            weighted = _outcomes(metric, seed, np.arange(30), repeats.astype(float))
            repeated = _outcomes(metric, seed, np.repeat(np.arange(30), repeats), np.ones(repeats.sum()))
            value = metric.value(weighted)
            assert value == close(metric.value(repeated)), "it must honour the weights"
            assert not metric.is_share or 0 <= value <= 1, "set `is_share` to False"
            if (credits := metric.credits(weighted)) is not None:
                assert weighted.mean(credits) == close(value), "the credits' mean must be the value"

        self.for_all(st.integers(0, 999), check)

    def test_right_decisions_are_better(self, metric: plugin.Metric) -> None:
        rows, weights = np.arange(30), np.ones(30)
        perfect, poor = (metric.value(_outcomes(metric, 0, rows, weights, noise)) for noise in (0, 1))
        assert (perfect > poor) == metric.higher_is_better, "`higher_is_better` is the wrong way round"

    def test_every_method_works_and_repeats(self, metric: plugin.Metric) -> None:
        outcomes = _outcomes(metric, 0, np.arange(30), np.ones(30))
        given: dict[str, Any] = {"outcomes": outcomes, "value": metric.value(outcomes), "labels": _LABELS}
        if not metric.needs_scores:
            given |= {"probabilities": 0.1 + 0.7 * np.eye(3)[outcomes.truth], "weights": outcomes.weights}
        assert_repeats(metric, lambda: call_every_method(metric, plugin.Metric, **given))


def _outcomes(
    metric: plugin.Metric, seed: int, rows: plugin.Ints, weights: plugin.Floats, noise: float = 0.4
) -> plugin.Outcomes:
    """These rows of 30 examples. They have probabilities and scores only if the metric says it needs them."""
    rng = np.random.default_rng(seed)
    truth = np.arange(30) % 3
    decisions = np.where(rng.random(30) < noise, rng.integers(-1, 3, 30), truth)[rows]
    chances = 0.1 + 0.7 * np.eye(3)[decisions] if metric.needs_probabilities else None
    scores = (decisions == truth[rows]).astype(float) if metric.needs_scores else None
    return plugin.Outcomes(truth[rows], decisions, _LABELS, weights, chances, range(3), scores=scores)
