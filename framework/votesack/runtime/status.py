"""`status`: what a gateway's folder says of its policy, its agreement and its bill."""

import os
from pathlib import Path

from votesack.config import Record
from votesack.errors import printable, quoted
from votesack.io.files import file_mistake
from votesack.runtime.folder import Change, ServingFolder, account_in
from votesack.runtime.job import amount
from votesack.runtime.steering import RISK, agreement, reference_cost

_CHANGES_SHOWN = 50


class Status(Record):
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

    def __str__(self) -> str:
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
        return "\n".join(map(printable, lines))


def status(folder: str | os.PathLike[str]) -> Status:
    """Read the folder of `serve` or `connect`, which may be running."""
    files = ServingFolder(Path(folder))
    if (brief := files.brief()) is None:
        raise file_mistake(Path(folder), "it is not the `out` of `serve` or `connect`")
    account = account_in(files.account)
    found = agreement(account) if brief.compares else None
    return Status(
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
