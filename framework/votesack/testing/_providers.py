"""What every provider must do."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack.testing._contract import Case, Contract, assert_round_trips, close, least_error
from votesack.testing._served import served_range
from votesack.testing._strategies import problems


class ProviderContract(Contract):
    """Needs the fixture `provider`."""

    def test_config_round_trips(self, provider: plugin.Provider) -> None:
        assert_round_trips(provider)

    def test_tables_are_valid_and_repeatable(self, provider: plugin.Provider) -> None:
        def check(drawn: tuple[Case, int]) -> None:
            (pool, _), n = drawn
            # Binding checks the length, the range, that it never falls, and that `miss` agrees.
            assert np.array_equal(provider.bind(pool).table(n), provider.bind(pool).table(n))

        self._for_all(st.tuples(problems(), st.integers(1, min(16, provider.max_size))), check)

    def test_its_limit_and_standard_errors_make_sense(self, provider: plugin.Provider) -> None:
        limits = [limit for share in range(21) if (limit := provider.limit(share / 20)) is not None]
        assert len(limits) in (0, 21), "`limit` must be defined everywhere or nowhere"
        assert np.all(np.diff([0, *limits, 1]) >= -1e-12), "`limit` must be a distribution function"
        for n in range(1, min(5, provider.max_size) + 1):
            if limits:
                shares = [provider.limit(k / n) for k in range(n + 1)]
                assert shares == pytest.approx(provider.table(n), abs=1e-9), "`limit` at k/n must be p(n,k)"
            if (errors := provider.standard_error(n)) is not None:
                assert np.shape(errors) == (n + 1,), "`standard_error` needs an entry for each k"
                assert np.all(np.greater_equal(errors, 0)), "`standard_error` cannot be negative"

    def test_its_rule_is_the_one_that_its_table_describes(self, provider: plugin.Provider) -> None:
        rule = provider.rule()
        if rule is None or rule.takes != "labels":
            return
        for n in range(1, min(7, provider.max_size) + 1):
            names = [f"m{place}" for place in range(n)]
            pool = votesack.read_pool({"name": names}, dict.fromkeys(["truth", *names], ("right",)))
            for k, chance in enumerate(provider.bind(pool).table(n)):
                ends = np.array([served_range(pool, rule, right) for right in combinations(names, k)])
                assert ends.min() - 1e-9 <= chance <= ends.max() + 1e-9, (
                    f"its rule cannot give p({n},{k}) = {chance}"
                )

    def test_the_exact_search_works_with_it(self, provider: plugin.Provider) -> None:
        objective = plugin.Objective.of({"kind": "multiclass", "provider": provider})

        def check(problem: Case) -> None:
            result = votesack.select(
                *problem, objective=objective, selector="branch-and-bound", estimate=False
            )
            assert result.error == close(least_error(objective, *problem))

        self._for_all(problems(), check)
