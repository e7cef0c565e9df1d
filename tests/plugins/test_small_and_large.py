"""Small problems skip the kernels, and large ones take short cuts. Neither changes the answer."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from votesack import testing
from votesack_plugins import shortcuts
from votesack_plugins.selectors import Exhaustive


@given(
    testing.problems(),
    st.sampled_from(
        [
            "binary",
            "measured",
            {"kind": "measured", "ties": "lose"},
            {"kind": "correlated", "correlation": 0.5},
        ]
    ),
)
def test_numpy_and_the_compiled_walk_agree(monkeypatch, problem, objective):
    results = []
    for most in (20, 0):
        monkeypatch.setattr(shortcuts, "_MOST_MEMBERS", most)
        results.append(votesack.select(*problem, objective=objective, selector=Exhaustive(), estimate=False))
    plain, compiled = results
    assert (compiled.members, compiled.error, compiled.status) == (
        plain.members,
        pytest.approx(plain.error),
        "optimal",
    )
    assert compiled.evaluations >= plain.evaluations


def test_a_small_proof_loads_no_compiler():
    tables = "{'name': list('abc')}, votes=dict.fromkeys(['truth', *'abc'], [1, 2])"
    calls = "; ".join(
        f"votesack.select({tables}, objective={kind!r})" for kind in ("binary", "measured", "weighted")
    )
    probe = f"import sys, votesack; {calls}; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "False"
