"""An estimate's folds on other cores: the same result, whatever happens to the helpers."""

import multiprocessing
import os
import subprocess
import sys
import threading
from typing import ClassVar

import numpy as np
import pytest

import votesack
from pools import chosen, sure_votes
from traffic import routed, traffic
from votesack.selection import estimate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="folds are forked only on Linux")
VOTES = sure_votes(1100, np.linspace(0.8, 1.6, 8), shared=0.3)


@pytest.fixture
def spare(monkeypatch):
    return lambda cores: monkeypatch.setattr(estimate, "spare_cores", lambda: cores)


def selector_that(act, *, may_fork=True):
    class Acting(votesack.plugin.Selector):
        kind: str = "acting"
        survives_fork: ClassVar[bool] = may_fork

        def run(self, search):
            act()
            search.consider([5, 6, 7])
            return votesack.plugin.Stop("done")

    return Acting()


@pytest.mark.parametrize("options", [{"budget": 3}, {"mean_budget": 1.5, "metric": "f1_macro", "folds": 3}])
def test_the_number_of_cores_changes_nothing(spare, options):
    results = []
    for cores in (0, 1, 7):
        spare(cores)
        result = chosen(VOTES, estimate=True, **options)
        results.append((result.ensemble, result.estimate, result.notes))
    assert results[0] == results[1] == results[2]


def test_the_number_of_cores_changes_no_frontier_and_no_router(spare):
    found = []
    for cores in (0, 1):
        spare(cores)
        results = votesack.frontier(votes=sure_votes(600), cascade=True, steps=5, folds=3)
        results.append(
            routed(traffic(600), (1, 2, 3), inputs=["topic"], mean_budget=1.5, estimate=True, folds=2)
        )
        assert results[-1].input_gain.gain > 0
        found.append([(result.ensemble, result.estimate, result.input_gain) for result in results])
    assert found[0] == found[1]


@pytest.mark.parametrize("may_fork", [True, False])
def test_only_what_survives_a_fork_is_run_in_one(spare, may_fork):
    spare(1)
    searches = []
    selector = selector_that(lambda: searches.append(1), may_fork=may_fork)
    assert chosen(VOTES, estimate=True, selector=selector).estimate.folds == 5
    assert (len(searches) < 6) == may_fork


def test_terms_that_cannot_be_sent_to_a_fork_are_validated_all_the_same(spare):
    spare(2)
    results = votesack.frontier(votes=VOTES, steps=2, selector=selector_that(lambda: None), time_limit=600)
    assert {result.estimate.folds for result in results} == {5}


@pytest.mark.parametrize("mishap", [lambda: os._exit(1), lambda: 1 / 0], ids=["death", "error"])
def test_a_failed_helper_s_folds_are_run_all_the_same(spare, mishap, capfd):
    caller, estimates = os.getpid(), []
    for cores in (0, 1):
        spare(cores)
        selector = selector_that(lambda: os.getpid() == caller or mishap())
        estimates.append(chosen(VOTES, estimate=True, selector=selector).estimate)
    assert estimates[0] == estimates[1]
    assert not capfd.readouterr().err


def test_a_helper_that_hangs_is_left_at_the_time_limit(spare, monkeypatch):
    spare(1)
    monkeypatch.setattr(estimate, "_SECONDS_OF_GRACE", 0)
    caller, before = os.getpid(), multiprocessing.active_children()
    selector = selector_that(lambda: os.getpid() == caller or threading.Event().wait())
    result = chosen(VOTES, estimate=True, selector=selector, time_limit=0.5)
    assert (result.estimate.hurried, result.cut_short) == (True, True)
    assert set(multiprocessing.active_children()) <= set(before)


def test_an_error_in_the_search_leaves_no_helper_behind(spare):
    spare(2)
    before = multiprocessing.active_children()
    with pytest.raises(votesack.VotesackError, match="no member is affordable"):
        chosen(VOTES, 0.5, estimate=True)
    assert set(multiprocessing.active_children()) <= set(before)


def test_no_core_is_spare_beside_another_thread(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    for threads, cores in ((1, 2), (2, 0)):
        monkeypatch.setattr(threading, "active_count", lambda threads=threads: threads)
        assert estimate.spare_cores() == cores


def test_a_helper_ends_with_its_caller():
    program = (
        "import os, threading; from votesack.forks import SharedTasks; "
        "SharedTasks(1, 1, lambda *_: threading.Event().wait(), print, []); os._exit(0)"
    )
    # The helper holds the pipe open, so this returns only once it has ended too.
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120).returncode == 0


def test_only_the_caller_reports_progress(spare, monkeypatch, tmp_path):
    spare(1)
    monkeypatch.setattr("votesack.plugin.clock._SECONDS_BETWEEN_REPORTS", 0)
    selector = selector_that(lambda: None)
    chosen(VOTES, estimate=True, selector=selector, progress=lambda _: (tmp_path / str(os.getpid())).touch())
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
