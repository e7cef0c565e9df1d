"""What every objective must do."""

from typing import Any

import numpy as np
import pytest
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack._evaluate.judge import Judge
from votesack._serve.building import scored_ensemble
from votesack.testing._contract import Case, Contract, assert_round_trips, close, least_error, subsets
from votesack.testing._served import assert_serves_alike, served_range
from votesack.testing._strategies import problems, roomy_problems

_NOT_SERVED = "the served rule is not the scored one; return it from `rule`, or explain in `mismatch`"


def any_problems(objective: plugin.Objective) -> st.SearchStrategy[Case]:
    return problems(objective.needs) | roomy_problems(objective.needs)


class ObjectiveContract(Contract):
    """Needs the fixture `objective`."""

    def test_config_round_trips(self, objective: plugin.Objective) -> None:
        assert_round_trips(objective)

    def test_scores_are_finite_repeatable_and_ignore_order(self, objective: plugin.Objective) -> None:
        def check(problem: Case) -> None:
            scorer, again = objective.bind(problem[0]), objective.bind(problem[0])
            scores = []
            for members in subsets(range(len(problem[0])), scorer.max_size):
                error, accuracy = scorer.error(members), scorer.accuracy(members)
                assert np.isfinite(error)
                assert again.error(members[::-1]) == close(error)
                is_share = accuracy is None or 0 <= accuracy <= 1
                assert is_share or problem[0].scores, "return None where accuracy has no meaning"
                scores += [] if accuracy is None or scorer.surrogate else [(error, -accuracy)]
            rising = np.diff([figure for _, figure in sorted(scores)])
            assert np.all(rising >= -1e-9), "accuracy must fall as the error rises, or name a `surrogate`"

        self._for_all(problems(objective.needs, max_size=4), check)

    def test_batches_and_bounds_agree_with_single_scores(self, objective: plugin.Objective) -> None:
        def agree(scorer: plugin.Scorer, base: list[int], others: list[int], seats: int) -> None:
            for capability in scorer.capabilities or ():
                assert isinstance(scorer, capability), (
                    f"it declares {capability.__name__}, but lacks its methods"
                )
            if batching := scorer.offered(plugin.BatchScoring):
                singly = [scorer.error([*base, other]) for other in others]
                assert batching.errors_with(base, np.array(others)).tolist() == close(singly)
            if screening := scorer.offered(plugin.Screening):
                guesses = screening.guesses_with(base, np.array(others))
                assert np.isfinite(guesses).tolist() == [True] * len(others), "each needs a finite guess"
            if bounding := scorer.offered(plugin.Bounding):
                least = min(scorer.error(base + subset) for subset in subsets(others, seats))
                assert bounding.bound(base, np.array(others), seats) <= least + 1e-12 * abs(least)

        def check(drawn: tuple[Case, int]) -> None:
            (pool, _), seed = drawn
            scorer, rng = objective.bind(pool), np.random.default_rng(seed)
            most = min(len(pool), scorer.max_size or len(pool))
            for size in range(most):
                members = rng.permutation(len(pool)).tolist()
                others = members[size : rng.integers(size, len(pool)) + 1]
                agree(scorer, members[:size], others, int(rng.integers(most - size)) + 1)

        self._for_all(st.tuples(any_problems(objective), st.integers(0, 99)), check)

    def test_the_default_search_finds_the_optimum_and_it_can_be_saved(
        self, objective: plugin.Objective, tmp_path: Any
    ) -> None:
        def check(problem: Case) -> None:
            result = votesack.select(*problem, objective=objective, estimate=False, time_limit=600)
            if result.surrogate is None or result.surrogate.optimal:
                assert result._minimised == close(least_error(objective, *problem))
            assert_serves_alike(result.ensemble, _table(problem[0], result.ensemble), tmp_path)

        self._for_all(any_problems(objective), check)

    def test_the_served_rule_is_the_scored_one(self, objective: plugin.Objective) -> None:
        """A scorer that knowingly differs says how, in `mismatch`."""

        def on_examples(problem: Case) -> None:
            scorer = objective.bind(problem[0])
            if scorer.mismatch or not (scorer.basis == "measured" or "votes" in objective.needs):
                return
            judge = Judge(objective, scorer)
            for members in subsets(range(len(problem[0])), scorer.max_size):
                if (scored := scorer.accuracy(members)) is not None:
                    served = judge(scored_ensemble(scorer, members), problem[0]).value
                    assert served == pytest.approx(scored, abs=1e-9), _NOT_SERVED

        self._for_all(any_problems(objective), on_examples)
        # A prediction can be checked where members are always right or always wrong. Odd sizes have no ties.
        for size, right in ((n, k) for n in (1, 3, 5, 7) for k in range(n + 1)):
            names = [f"m{place}" for place in range(size)]
            table = {name: [int(place < right)] for place, name in enumerate(names)}
            pool = votesack.read_pool({"name": names}, {"truth": [1], **table})
            if objective.needs != ("accuracy",) or (scorer := objective.bind(pool)).mismatch:
                return
            if size <= (scorer.max_size or size) and (rule := scorer.rule(range(size))).takes == "labels":
                low, high = served_range(pool, rule, names[:right])
                scored = scorer.accuracy(range(size))
                assert scored is None or low - 1e-9 <= scored <= high + 1e-9, _NOT_SERVED


def _table(pool: votesack.Pool, ensemble: votesack.Ensemble) -> dict[str, list[Any]]:
    """New answers from the ensemble's members, among the pool's labels and one more."""
    rng = np.random.default_rng(0)
    if ensemble.rule.takes == "points":
        return {
            f"{name}_{axis}": rng.integers(5, size=8).tolist() for name in ensemble.members for axis in "xy"
        }
    labels = [*(pool.votes.labels if pool.votes else ()), "another", ""]
    return {name: rng.choice(labels, 20).tolist() for name in ensemble.members}
