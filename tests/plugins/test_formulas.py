import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack
from votesack import testing


def closed_form(classes):
    return votesack.plugin.Provider.of({"kind": "closed-form", "classes": classes})


@given(st.integers(1, 7), st.integers(2, 4))
def test_closed_form_matches_enumeration(n, classes):
    exact = [twins.pnk_by_enumeration(n, k, classes) for k in range(n + 1)]
    assert closed_form(classes).table(n).tolist() == [float(chance) for chance in exact]
    assert closed_form(classes).miss(n).tolist() == [float(1 - chance) for chance in exact]


@pytest.mark.parametrize(("n", "classes"), [(6, 3), (31, 4), (32, 4), (70, 100), (150, 10)])
def test_guessers_score_one_in_classes(n, classes):
    pool = {"name": range(n), "accuracy": [1 / classes] * n}
    scored = votesack.score(pool, range(n), objective={"kind": "multiclass", "classes": classes})
    assert scored.accuracy == pytest.approx(1 / classes, rel=1e-12)


def test_a_tiny_miss_is_not_lost_to_rounding():
    # 20 right votes of 40 lose only if all the wrong ones agree, and then half the time.
    assert closed_form(100).miss(40)[20] == float(Fraction(1, 2 * 99**19))


@given(testing.pools(), st.sampled_from([("lose", 1), ("split", 0.5), ("win", 0)]))
def test_binary_matches_enumeration(pool, ties):
    n = len(pool["name"])
    miss = [ties[1] if 2 * k == n else float(2 * k < n) for k in range(n + 1)]
    scored = votesack.score(pool, pool["name"], objective={"kind": "binary", "ties": ties[0]})
    assert math.isclose(scored.error, twins.error_by_enumeration(pool["accuracy"], miss), rel_tol=1e-12)
    assert "independent" in scored.notes[0]


def test_an_error_far_below_rounding_keeps_its_digits():
    pool = {"name": range(41), "accuracy": [0.99] * 41}
    exact = sum(math.comb(41, k) * Fraction(99) ** k for k in range(21)) / Fraction(100) ** 41
    assert votesack.score(pool, range(41), objective="binary").error == pytest.approx(
        float(exact), rel=1e-12, abs=0
    )


@given(st.data(), st.sampled_from(["split", "lose"]))
def test_measured_matches_a_plain_count(data, ties):
    names = data.draw(testing.pools(max_size=9))["name"]
    votes = data.draw(testing.votes(names))
    scored = votesack.score({"name": names}, names, votes=votes, objective={"kind": "measured", "ties": ties})
    assert math.isclose(scored.error, twins.plurality_error(votes, names, ties), rel_tol=1e-12)


@pytest.mark.parametrize(("members", "labels"), [(3, 2), (16, 3), (33, 40), (8, 3000)])
def test_measured_matches_a_plain_count_across_blocks(members, labels):
    rng = np.random.default_rng(members)
    names = [f"m{place}" for place in range(members)]
    offsets = rng.integers(labels, size=1300)
    votes = {
        name: [f"c{(offset + rng.integers(4)) % labels}" for offset in offsets] for name in ["truth", *names]
    }
    votes["m0"][::3] = [""] * len(votes["m0"][::3])
    scored = votesack.score({"name": names}, names, votes=votes, objective="measured")
    assert scored.error == pytest.approx(twins.plurality_error(votes, names), rel=1e-12)


class Given(votesack.plugin.Provider):
    kind: str = "given"
    values: list[float]

    def table(self, n):
        return np.array(self.values)


@pytest.mark.parametrize(
    ("values", "message"),
    [([0, 1], "3 entries"), ([0, 1, 0.5], "non-decreasing"), ([0, 1, 2], "probabilities")],
)
def test_a_faulty_table_is_refused(values, message):
    with pytest.raises(votesack.VotesackError, match=message):
        votesack.pnk(2, Given(values=values))
