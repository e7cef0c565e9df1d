import json

import numpy as np
import pytest

import votesack


@pytest.mark.parametrize(
    ("n", "mean", "variance"), [(9, 0.7045303202, 6.877544513e-4), (101, 0.6846934601, 4.426317136e-5)]
)
def test_reference_values(n, mean, variance):
    found = votesack.theory(n, {"kind": "cdf", "law": "arcsine"}, a=17, b=5)
    assert (found.mean, found.variance, found.limit) == pytest.approx(
        (mean, variance, 0.6836429508), rel=1e-9, abs=0
    )
    assert found.variance_bound == pytest.approx(0.2163, abs=1e-4)


def test_the_chance_to_beat_is_near_monte_carlo():
    x, y, z = np.random.default_rng(0).beta(17, 5, (3, 100_000))
    sampled = x * y + x * z + y * z - 2 * x * y * z
    found = votesack.theory(3, "majority", a=17, b=5, accuracy=0.9)
    assert found.chance == pytest.approx(np.mean(sampled > 0.9), abs=0.01)
    assert found.variance == pytest.approx(sampled.var(), rel=0.02)
    assert (found.limit, found.variance_bound) == (None, None)


def test_the_law_is_fitted_to_a_members_table(cli, write):
    found = json.loads(cli("theory", 1, "--members", write("name,accuracy\na,0.6\nb,0.8\n"), "--json").out)
    assert (found["mean"], found["variance"]) == pytest.approx((0.7, 0.01))
    assert "0.7045303202" in cli("theory", 9, "--a", 17, "--b", 5).out


def test_equal_members_leave_no_variance():
    found = votesack.theory(3, "majority", members={"name": list("ab"), "accuracy": [0.8, 0.8]})
    assert (found.mean, found.variance) == pytest.approx((0.896, 0), abs=1e-9)
    assert (found.chance_to_beat(0.89), found.chance_to_beat(0.9)) == (1, 0)


@pytest.mark.parametrize(("options", "message"), [({}, "give the Beta law"), ({"a": 1}, "both a and b")])
def test_the_law_must_be_complete(options, message):
    with pytest.raises(votesack.VotesackError, match=message):
        votesack.theory(3, **options)
