"""`status`: what a gateway's folder says of its policy, its agreement and its bill."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from votesack.config import Record
from votesack.data.pool import Pool
from votesack.display import Block, Displayed, Line
from votesack.errors import VotesackError, quoted
from votesack.io.files import file_mistake
from votesack.policy.ensemble import load
from votesack.policy.replay import Replay
from votesack.runtime.audits import Audits, answers_of
from votesack.runtime.folder import Brief, Change, ServingFolder, account_in
from votesack.runtime.job import amount
from votesack.runtime.steering import RISK, agreement, reference_cost
from votesack.selection.figures import served_in, usage_in
from votesack.selection.frontier import curve_of_imitations
from votesack.selection.page import PageTarget, ReportPage, check_page, per_thousand
from votesack.selection.report import UNIT_OF_COST, differences, who_answers

_CHANGES_SHOWN = 50
_NO_AUDIT = "No audit has compared an answer yet."


class Status(Displayed, Record):
    """How a gateway has done so far. As text, it is what `votesack status` prints."""

    version: str | None
    """Of the policy that got the latest request."""
    reference: str
    promise: float | None
    requests: int
    agreement: float | None
    """The estimated share of them that got the reference's answer. None if that is not known."""
    low: float | None
    high: float | None
    """Its bounds. Each holds at all times at once, in at least 90% of runs."""
    cost: float
    """The whole bill, with the audits."""
    reference_cost: float | None
    """About what the reference alone would have cost."""
    audits: int
    audits_cost: float
    budget: float | None
    debt: float
    """By how much the bill is over the budget, as far as that is to be repaid."""
    changes: list[Change]

    def blocks(self) -> Iterable[Block]:
        name = quoted(self.reference)
        latest = f", the latest by the policy {self.version}" if self.version else ""
        lines = [f"It has served {self.requests:,} requests{latest}."]
        if self.agreement is not None:
            lines.append(
                f"About {self.agreement:.1%} got the answer of {name}: at least {self.low:.1%} and at most "
                f"{self.high:.1%}, each with {1 - RISK:.0%} confidence."
            )
        elif self.low is not None:
            lines.append(
                f"No audit has an answer of {name} yet, so at least {self.low:.1%} are known to agree."
            )
        if self.promise:
            lines[-1] += f" The promise is {100 * self.promise:.10g}%."
        lines.append(
            f"The bill is {amount(self.cost)}, with {amount(self.audits_cost)} for {self.audits:,} audits."
        )
        if alone := self.reference_cost:
            outcome = f"{abs(1 - self.cost / alone):.0%} is {'saved' if self.cost <= alone else 'lost'}"
            lines[-1] += f" {name} alone would have cost about {amount(alone)}, so {outcome}."
        if self.budget is not None and self.requests:
            lines.append(
                f"The mean cost is {amount(self.cost / self.requests)}, and the budget {amount(self.budget)}."
            )
            lines[-1] += f" It has a debt of {amount(self.debt)} to repay." if self.debt else ""
        shown = self.changes[-_CHANGES_SHOWN:]
        lines += [
            "",
            f"The last {len(shown)} of {len(self.changes):,} changes:"
            if shown != self.changes
            else "Changes:",
        ]
        for change in shown:
            when = f"{change.time[:19].replace('T', ' ')} UTC, after {change.requests:,} requests"
            lines += [f"  {when}: {change.version}".removesuffix(": "), f"    {change.reason}"]
        return map(Line, lines)


def status(folder: str | os.PathLike[str], *, report: PageTarget | None = None) -> Status:
    """Read the folder of `serve` or `connect`, which may be running. `report` is as for `select`."""
    check_page(report)
    files = ServingFolder(Path(folder))
    if (brief := files.brief()) is None:
        raise file_mistake(Path(folder), "it is not the `out` of `serve` or `connect`")
    account = account_in(files.account)
    found = agreement(account) if brief.compares else None
    result = Status(
        version=account.version.decode(errors="replace") or None,
        reference=brief.reference,
        promise=brief.promise,
        requests=account.requests,
        agreement=found.estimate if found else None,
        low=found.low if found else None,
        high=found.high if found else None,
        cost=account.spent,
        reference_cost=reference_cost(account),
        audits=account.audits,
        audits_cost=account.audits_spent,
        budget=brief.budget,
        debt=max(0, -account.balance) * account.budget,
        changes=list(files.changes()),
    )
    if report:
        if not result.requests:
            raise VotesackError("report: the gateway has served no request yet")
        _page(result, account.without_reference, files, brief).write(report)
    return result


def _page(found: Status, without_reference: int, files: ServingFolder, brief: Brief) -> ReportPage:
    name, requests = found.reference, found.requests
    risk = f"It is not known how many requests got a different answer from that of {name}."
    risks = [Line("Only a judge could compare these answers." if found.low is None else _NO_AUDIT)]
    if found.agreement is not None and found.low is not None:
        risk = differences(name, found.agreement, found.low, 1, confidence=1 - RISK)
        risks = [Line(f"About {found.agreement:.1%} of the requests so far got the answer of {name}.")]
    if found.promise:
        risks.append(Line(f"The gateway promises at least {100 * found.promise:.10g}%."))
    share = without_reference / requests
    members: list[Block] = [Line(f"{share:.1%} of the requests were answered without asking {name}.")]
    pool = _audited(files, brief)
    # A policy may have been deleted, or ask a member that the latest audits lack.
    with suppress(VotesackError):
        if pool and (version := files.plan().ensemble or found.version):
            replay = Replay(load(files.ensemble(version)), pool)
            caption = f"The latest policy, run on {pool.examples:,} audited requests:"
            members += [Line(caption), *who_answers(usage_in(replay), served_in(replay))]
    return ReportPage(
        subject="This gateway",
        description=f"It has served {requests:,} requests.",
        rival=name,
        cost=found.cost / requests,
        rival_cost=found.reference_cost and found.reference_cost / requests,
        risk=risk,
        savings=[
            Line(
                f"The gateway's cost includes {per_thousand(found.audits_cost / requests)} for audits. An "
                f"audit checks a random request by asking further members. There were {found.audits:,}."
            )
        ],
        risks=risks,
        members=members,
        curve=curve_of_imitations(pool),
        assumptions=[
            f"The answers of {name} are taken as right. The figures measure agreement, not accuracy.",
            "The figures are about the requests so far. Later requests may be harder or easier.",
            f"Where {name} was not asked, its cost is estimated from the audits.",
            UNIT_OF_COST,
        ],
    )


def _audited(files: ServingFolder, brief: Brief) -> Pool | None:
    """The latest audits as a pool, with the reference's answers for truths."""
    audits = Audits(files.audits)
    audits.read_on()
    keys = files.plan().keys if brief.promise else {name: own.key for name, own in brief.members.items()}
    with suppress(VotesackError):
        if brief.compares and len(keys) > 1 and (lines := audits.of(keys)):
            return answers_of(brief, keys, lines)
    return None
