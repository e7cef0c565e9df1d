import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack
from votesack import testing


@pytest.mark.parametrize("classes", [2, 3, 4, 5, 10])
@pytest.mark.parametrize("n", [3, 7, 10, 25])
def test_simulation_agrees_with_the_closed_form(n, classes):
    simulated = votesack.plugin.Provider.of({"kind": "simulated", "classes": classes})
    exact = votesack.pnk(n, {"kind": "closed-form", "classes": classes})
    # An event too rare to have been drawn has an estimated standard error of 0.
    allowed = 4 * simulated.standard_error(n) + 4 / simulated.trials
    assert np.all(np.abs(simulated.table(n) - exact) <= allowed)
    assert simulated.standard_error(n).max() < 0.002


def test_unequal_wrong_classes():
    # Two wrong votes agree with chance 0.75² + 0.25²; otherwise three labels tie.
    table = votesack.pnk(3, {"kind": "simulated", "classes": 3, "wrong_chances": [3, 1]})
    assert table[1] == pytest.approx((1 - 0.625) / 3, abs=0.003)


@pytest.mark.parametrize(
    "options", [{"kind": "simulated", "classes": 4}, {"kind": "spatial", "diameter": 0.2}]
)
def test_a_longer_simulation_starts_as_a_shorter_one(options):
    provider = votesack.plugin.Provider.of({**options, "trials": 1500})
    assert np.array_equal(provider._tallies(32)[:, :17, :17], provider._tallies(16))


def test_spatial_meets_the_analytic_values():
    together = math.pi * 0.2**2 - 8 * 0.2**3 / 3 + 0.2**4 / 2
    spatial = {"kind": "spatial", "diameter": 0.2}
    assert votesack.pnk(3, spatial)[1] == pytest.approx((1 - together) / 3, abs=0.005)
    assert votesack.pnk(4, spatial)[2] == pytest.approx(1 - together / 2, abs=0.005)


def test_cdf_laws():
    assert votesack.pnk(4, "cdf") == pytest.approx([0, 1 / 3, 1 / 2, 2 / 3, 1])
    assert votesack.pnk(4, {"kind": "cdf", "law": "beta", "a": 2, "b": 1}) == pytest.approx(
        np.arange(5) ** 2 / 16
    )
    general = votesack.pnk(4, {"kind": "cdf", "law": "generalized-arcsine", "alpha": 0.2})
    assert general == pytest.approx(votesack.pnk(4, {"kind": "cdf", "law": "beta", "a": 0.8, "b": 0.2}))


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        ({"kind": "cdf", "law": "beta", "a": 1}, "takes a and b"),
        ({"kind": "cdf", "alpha": 0.3}, "takes no parameters"),
        ({"kind": "simulated", "classes": 3, "wrong_chances": [1]}, "needs 2 numbers"),
        ({"kind": "simulated", "classes": 3, "trials": 10**9}, "trials: should be less"),
        ("empirical", "needs a members table and its votes"),
    ],
)
def test_faulty_options(provider, message):
    with pytest.raises(votesack.VotesackError, match=message):
        votesack.pnk(3, provider)


@given(st.data())
def test_empirical_at_the_pool_s_size_is_a_plain_count(data):
    names = list("abcd")
    votes = data.draw(testing.votes(names))
    table = votesack.pnk(4, {"kind": "empirical", "subsets": 2}, members={"name": names}, votes=votes)
    rows = zip(*votes.values(), strict=True)
    counted = [(answers.count(truth), twins.plurality_credit(answers, truth)) for truth, *answers in rows]
    # Isotonic regression moves credit between neighbouring k, but keeps its total.
    assert sum(table[k] for k, _ in counted) == pytest.approx(float(sum(credit for _, credit in counted)))
    assert (table[0], table[3], table[4]) == (0, 1, 1)
