import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import twins
import votesack
from votesack_plugins.providers.kernels import growing_groups

# A small grid makes coincident, collinear and exactly-on-the-rim points common.
POINT = st.tuples(st.integers(0, 4), st.integers(0, 4)) | st.tuples(
    *[st.integers(0, 400).map(lambda i: i / 97)] * 2
)
DIAMETER = st.sampled_from([0.5, 1, 2, 2.5, 4, 5])


@given(st.lists(POINT | st.just((math.nan, math.nan)), min_size=1, max_size=7), DIAMETER)
def test_the_disc_search_matches_brute_force(points, diameter):
    _, masks, means = votesack.plugin.largest_groups(np.array(points, dtype=float)[:, np.newaxis], diameter)
    expected = twins.largest_groups(points, diameter)
    assert [tuple(np.flatnonzero(mask)) for mask in masks] == expected
    assert np.allclose(
        means.ravel(), np.ravel([np.mean([points[i] for i in group], axis=0) for group in expected])
    )


@given(st.lists(POINT, min_size=1, max_size=7), DIAMETER)
def test_the_simulation_s_kernel_matches_brute_force_on_every_prefix(points, diameter):
    sizes, counts = np.zeros((2, 1, len(points)), dtype=np.intp)
    tags = np.random.default_rng(0).integers(2**63, size=len(points))
    growing_groups(np.array([points], dtype=float) / (diameter / 2), tags, sizes, counts)
    expected = [twins.largest_groups(points[: last + 1], diameter) for last in range(len(points))]
    assert (sizes[0].tolist(), counts[0].tolist()) == (
        [len(group[0]) for group in expected],
        list(map(len, expected)),
    )


POINTS = """truth_x,truth_y,a_x,a_y,b_x,b_y,c_x,c_y
0,0,1,0,0,1,9,9
0,0,0,0,20,0,40,0
0,0,,,,,,
0,0,3,0,3,0,0,0
"""


@pytest.mark.parametrize(("tolerance", "accuracy"), [(None, (1 + 1 / 3) / 4), (3, (2 + 1 / 3) / 4)])
def test_measured_points(write, tolerance, accuracy):
    objective = {"kind": "measured-points", "diameter": 2, "tolerance": tolerance}
    scored = votesack.score({"name": list("abc")}, list("abc"), votes=write(POINTS), objective=objective)
    assert scored.accuracy == pytest.approx(accuracy)


def test_half_a_point_is_refused(write):
    with pytest.raises(
        votesack.VotesackError, match="row 2, column 'a_y': the cell is empty, but its x is not"
    ):
        votesack.read_pool({"name": ["a"]}, write("truth_x,truth_y,a_x,a_y\n1,1,1,\n"))


def test_scattered_errors_let_weak_detectors_win():
    pool = {"name": range(7), "accuracy": [0.45] * 7}
    result = votesack.select(
        pool, 7, objective={"kind": "spatial", "diameter": 10, "width": 400, "height": 300}
    )
    assert (len(result.members), result.status) == (7, "optimal")
    assert result.accuracy > 0.9
