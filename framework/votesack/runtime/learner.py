"""The process beside a gateway that writes its audits as a pool, and under a promise learns from them.

It calls nobody, and runs at a low priority. Whatever it proposes, `runtime/steering.py` keeps the promise.

A *lesson* begins at the start, after a step back, when the config's members change, and now and then.

1. In its *pilot*, every request is audited. The members that are not in use are on trial, and are dropped in
   stages, as in `label`.
2. Cascades are learned from the rest. Newcomers stay only if they lower the bill.
3. As further audits come in, the cascades are learned again.
"""

import logging
import math
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from votesack.data.pool import Pool, Reading
from votesack.errors import VotesackError, listed, quoted
from votesack.io.frames import DECISION
from votesack.io.pool import pool_from
from votesack.policy.ensemble import Ensemble
from votesack.runtime.audits import Audits, Line, answers_of, write_pool
from votesack.runtime.folder import Brief, LearnerPlan, ServingFolder, SharedAccount
from votesack.runtime.steering import pilot_rows
from votesack.selection import imitation

if sys.platform != "win32":
    import fcntl

_ROWS_TO_LEARN_FROM = 4_000
# By the pilot's rows so far: what the members on trial may cost together, in calls to the reference.
_STAGES = {imitation.ROWS_FOR_COSTS: 4, 16: 2, 48: 1.2}
_COST_AFTER_THE_PILOT = 0.8
# It learns again once the rows have grown by this factor, or by this many.
_GROWTH, _NEW_ROWS = 1.5, 1_000
# After so many pilots' rows, a member that no cascade asks is no longer audited.
_PILOTS_TO_BE_UNUSED = 3
# The test's margin leaves about this part of the allowed differences, and it audits about this share.
_USABLE, _AUDITED = 0.75, 0.04
# As a share of the reference's bill: what a newcomer must save.
_LEAST_GAIN = 0.02
# A member that was down gets another pilot after so many requests, or three times all so far.
_REQUESTS_AFTER_AN_OUTAGE = 2_000
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_POOLS = 0.02, 1
_SECONDS_BETWEEN_STARTS, _SECONDS_TO_WAIT = 5, 60
_NICENESS = 10
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"], "1")


class LearnerProcess:
    """Starts the folder's learner, unless another process has. It ends when its standard input is closed."""

    def __init__(self, folder: ServingFolder) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._next_start = 0.0

    def keep_running(self, *, wait: bool = False) -> None:
        """With `wait`, it returns once the learner is ready."""
        if time.monotonic() < self._next_start or (self._process and self._process.poll() is None):
            return
        self._next_start = time.monotonic() + _SECONDS_BETWEEN_STARTS
        with self._folder.learner_lock.open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            self._owner = os.getpid()
            # It inherits the lock. In a session of its own, it gets no Ctrl-C, and so ends in good order.
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._folder.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        if wait and process.stdout:
            select.select([process.stdout], [], [], _SECONDS_TO_WAIT)

    def close(self) -> None:
        self._next_start = math.inf
        if self._process and self._process.returncode is None and self._owner == os.getpid():
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(b"\n", timeout=_SECONDS_TO_WAIT)


class Step(NamedTuple):
    """A learned policy, with its cost in calls to the reference, and how often it should differ from that."""

    ensemble: Ensemble
    cost: float
    differences: float


class LessonPlanner:
    """Takes the steps at the top of this module, for one brief. Its methods return the next plan."""

    def __init__(self, folder: ServingFolder, brief: Brief, audits: Audits) -> None:
        assert brief.promise
        self._folder = folder
        self._brief = brief
        self._audits = audits
        self._promise = brief.promise
        self._reference = brief.reference
        self._allowed = _USABLE * (1 - brief.promise) / imitation.OPTIMISM
        self.has_met_an_outage = False

    def begun(self, plan: LearnerPlan, lesson: int, fresh_since: int) -> LearnerPlan:
        """The plan for a new lesson. What was learned stands meanwhile, except after a step back."""
        keys = {name: member.key for name, member in self._brief.members.items()}
        stands = plan.ensemble and plan.terms == self._brief.terms and plan.since >= fresh_since
        plan = plan if stands else LearnerPlan(terms=self._brief.terms)
        unchanged = {name for name, _ in keys.items() & plan.keys.items()} - {*(plan.newcomers or ())}
        in_use = unchanged if self._reference in unchanged else set()
        newcomers = [name for name in keys if name not in in_use and name != self._reference]
        since = plan.since if len(in_use) > 1 else lesson
        update = {"lesson": lesson, "since": since, "keys": keys, "newcomers": newcomers}
        return plan.model_copy(update=update | {"rows": 0, "reason": ""})

    def continued(self, plan: LearnerPlan) -> LearnerPlan | None:
        """The next plan in the lesson; None until enough new audits have come in."""
        if plan.newcomers is None:
            lines = self._audits.of(plan.keys, plan.since)
            has_grown = len(lines) >= _GROWTH * plan.rows or self._audits.seen >= plan.seen + _NEW_ROWS
            return self._learned(plan, list(plan.keys), "") if plan.ensemble and has_grown else None
        lines = self._audits.of(plan.keys, plan.lesson)
        if len(plan.keys) == 1:
            return self._idle(plan, "No other member is clearly cheaper.")
        if len(lines) >= pilot_rows(self._promise):
            return self._concluded(plan, plan.newcomers, lines)
        if (stage := max((rows for rows in _STAGES if plan.rows < rows <= len(lines)), default=None)) is None:
            return None
        kept = self._most_promising(answers_of(self._brief, plan.keys, lines), plan.newcomers, _STAGES[stage])
        keys = {name: key for name, key in plan.keys.items() if name in kept or name not in plan.newcomers}
        return plan.model_copy(update={"keys": keys, "newcomers": kept, "rows": stage, "reason": ""})

    def _most_promising(self, pool: Pool | None, names: list[str], money: float) -> list[str]:
        costs = imitation.ranked(pool, self._reference, names) if pool else dict.fromkeys(names)
        kept: list[str] = []
        for name, cost in costs.items():
            if (cost := (cost or 0) * len(self._brief.members[name].titles)) <= money or not kept:
                money -= cost
                kept.append(name)
        return kept

    def _concluded(self, plan: LearnerPlan, newcomers: list[str], lines: list[Line]) -> LearnerPlan:
        """End the pilot. Its newcomers are held against the members in use, on the same rows."""
        in_use = [name for name in plan.keys if name not in newcomers]
        for name in newcomers:
            failures = sum(self._brief.members[name].titles[0] in line[DECISION]["errors"] for line in lines)
            self.has_met_an_outage |= 4 * failures > len(lines)
        if (pool := answers_of(self._brief, plan.keys, lines)) is None:
            return self._idle(plan, "The reference gave no answers to learn from.")
        titles = {name: self._brief.members[name].titles[0] for name in newcomers}
        unknown = [name for name in newcomers if titles[name] not in pool.names]
        remark = _remark("Left out, with no answer or no price like the reference's:", unknown)
        useful = [name for name in newcomers if imitation.is_of_use(pool, name, self._promise)]
        adopted = self._most_promising(pool, useful, _COST_AFTER_THE_PILOT)
        if len(in_use) == 1:
            return self._learned(plan, [*in_use, *adopted], remark)
        if adopted:
            steps = self._steps(pool, [*in_use, *adopted])
            gain = self._bill(self._steps(pool, in_use)) - self._bill(steps)
            adopted = [name for name in adopted if gain > _LEAST_GAIN and self._asks(steps, name)]
        useless = [name for name in newcomers if name not in adopted + unknown]
        remark += _remark("Adopted", adopted) + _remark("Tried, and of no gain:", useless)
        return self._learned(plan, [*in_use, *adopted], remark)

    def _learned(self, plan: LearnerPlan, names: list[str], remark: str) -> LearnerPlan:
        keys = {name: plan.keys[name] for name in names}
        lines = self._audits.of(keys, plan.since)
        pool = answers_of(self._brief, keys, lines[-_ROWS_TO_LEARN_FROM:])
        if not (pool and (steps := self._steps(pool, names))) or self._bill(steps) > imitation.HIGHEST_BILL:
            cause = f"On {len(lines):,} audits, no cheaper member agreed often enough to save money."
            return self._idle(plan, cause + remark)
        if len(lines) >= _PILOTS_TO_BE_UNUSED * pilot_rows(self._promise):
            keys = {name: keys[name] for name in keys if name == self._reference or self._asks(steps, name)}
        ensemble = min(steps, key=lambda step: abs(step.differences - self._allowed)).ensemble
        for step in steps:
            self._folder.keep(step.ensemble)
        reason = (
            f"Learned from {pool.examples:,} audits to ask {listed(ensemble.order)}, for about "
            f"{self._bill(steps):.0%} of the reference's bill.{remark}"
        )
        return LearnerPlan(
            terms=plan.terms,
            lesson=plan.lesson,
            since=plan.since,
            keys=keys,
            ensemble=ensemble.version,
            differences={step.ensemble.version: step.differences for step in steps},
            price=imitation.mean_cost(pool, self._reference),
            rows=len(lines),
            seen=self._audits.seen,
            reason=reason,
        )

    def _idle(self, plan: LearnerPlan, cause: str) -> LearnerPlan:
        name = quoted(self._reference)
        reason = f"Nothing cheaper works, so {name} answers everything, and learning pauses. {cause}"
        keys = {self._reference: plan.keys[self._reference]}
        return LearnerPlan(terms=plan.terms, lesson=plan.lesson, since=plan.lesson, keys=keys, reason=reason)

    def _steps(self, pool: Pool, names: Sequence[str]) -> list[Step]:
        """The learned cascades on the lower convex hull of cost against differences, the cheapest first."""
        price = imitation.mean_cost(pool, self._reference)
        ranked = imitation.ranked(pool, self._reference, [name for name in names if name != self._reference])
        cheaper = [name for name in ranked if imitation.is_of_use(pool, name, self._promise)]
        if not cheaper:
            return []
        replays = imitation.cascades(pool, self._reference, names) or [imitation.on_its_own(pool, cheaper[0])]
        left = [Step(own.ensemble, own.mean_cost / price, imitation.difference_rate(own)) for own in replays]
        # Down from the reference, each time to the one that saves the most for each further difference.
        steps: list[Step] = []
        cost, differences = 1.0, 0.0
        while left := [step for step in left if step.cost < cost]:
            best = min(
                left, key=lambda step: ((step.differences - differences) / (cost - step.cost), step.cost)
            )
            _, cost, differences = best
            steps.insert(0, best)
        return steps

    def _bill(self, steps: Sequence[Step]) -> float:
        """A request's mean cost under the promise, with its audits."""
        differences = [0, *(step.differences for step in reversed(steps))]
        costs = [1, *(step.cost for step in reversed(steps))]
        return float(np.interp(self._allowed, differences, costs)) + _AUDITED

    def _asks(self, steps: Sequence[Step], name: str) -> bool:
        return any(self._brief.members[name].titles[0] in step.ensemble.members for step in steps)


def _remark(verdict: str, names: Sequence[str]) -> str:
    return f" {verdict} {listed(names)}." if names else ""


def run(folder: ServingFolder) -> None:
    """Follow the folder until the standard input says to end, or is closed."""
    shared, audits, plan = SharedAccount(folder.account), Audits(folder.audits), folder.plan()
    account, brief = shared.unlocked, folder.brief()
    news, written, next_pool, is_ending = None, 0, 0.0, False
    while not is_ending:
        is_ending = bool(select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0])
        audits.read_on()
        if news != (news := (audits.seen, account.lesson, account.reloads)):
            lesson, brief = account.lesson, folder.brief()
            if brief and brief.promise and brief.terms == account.terms and not is_ending:
                planner = LessonPlanner(folder, brief, audits)
                current = {name: member.key for name, member in brief.members.items()}
                if plan.lesson != lesson or not plan.keys.items() <= current.items():
                    plan = planner.begun(plan, lesson, account.fresh_since)
                while later := planner.continued(plan):
                    _publish(folder, shared, plan := later, retries_soon=planner.has_met_an_outage)
        if brief and audits.seen > written and (is_ending or time.monotonic() > next_pool):
            written, started = audits.seen, time.monotonic()
            try:
                write_pool(folder, brief, audits)
                # So that it takes a twentieth of the time at most.
                next_pool = time.monotonic() + max(_SECONDS_BETWEEN_POOLS, 20 * (time.monotonic() - started))
            except VotesackError as error:
                print(f"warning: the audits are only in {folder.audits.name}: {error}", file=sys.stderr)
                next_pool = math.inf


def _publish(folder: ServingFolder, shared: SharedAccount, plan: LearnerPlan, *, retries_soon: bool) -> None:
    folder.write(plan)
    with shared as account:
        account.edition += 1
        if retries_soon:
            soon = account.requests + max(_REQUESTS_AFTER_AN_OUTAGE, 3 * account.requests)
            account.next_lesson_at = min(account.next_lesson_at, soon)
    if plan.reason:
        folder.add_change(account, plan.ensemble or "", plan.reason)


def _warm_up() -> None:
    """Load all that learning needs, before there is anything to learn."""
    votes = {"a": ["x", "y", "x"] * 10, "a_confidence": [0.9, 0.8, 0.6] * 10, "b": ["x", "y", "y"] * 10}
    pool = pool_from({"name": ["a", "b"], "cost": [1, 10]}, votes, None, Reading(reference="b"), warns=False)
    imitation.cascades(pool, "b", ["a", "b"])


if __name__ == "__main__":
    logging.disable()
    served = ServingFolder(Path(sys.argv[1]))
    if (first := served.brief()) and first.promise:
        _warm_up()
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"ready\n")
    os.nice(_NICENESS)
    run(served)
