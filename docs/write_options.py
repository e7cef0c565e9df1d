"""Writes options.md from what the objectives and the core declare."""

from pathlib import Path

import votesack
from votesack.plugin.learner import HONOURABLE, Method
from votesack.settings import CLASHES

INTRODUCTION = """\
# Which options go together

<!-- Written by write_options.py. -->

No option is silently ignored. If an option cannot work, you get an error that names it. If it has no effect,
a note says why.

The option `objective` names an [objective or a learner](selecting.md#objectives). The table shows what each
one needs, and which options it supports. An empty cell means that the option is refused, with three
exceptions:

- `groups` is always used to split the examples for the estimate.
- Without support for `samples`, only each member's first sample is used.
- Without support for `require`, the requirement is still tested. No threshold is moved to meet it.

Only a learner takes a `mean_budget`. Options that are not in the table work with any pool of labels.
"""
REMARKS = """\
- With a `mean_budget`, `weighted` hands over to `cascade`. That takes no `quorum`, since a cascade may stop
  at one answer.
- `missing="unasked"` gives each member's accuracy, but no votes side by side. So it goes with the
  objectives that need an accuracy, and there is no estimate, promise or use of confidences. Among scores, it
  only says what a blank means.
- The objectives that need an accuracy meet a `quorum` by choosing enough members. Their prediction takes it
  that those answer.
- A [scored pool](scores.md#the-figures) refuses the options and the metrics that are about labels.
- An objective on points refuses `promise`, and all the options that describe votes on labels.
"""


def page() -> str:
    rows = [
        ["kind", "is", "needs", *(f"`{option}`" for option in HONOURABLE)],
        ["---"] * (3 + len(HONOURABLE)),
    ]
    for entry in votesack.plugins().kinds:
        if entry.role in Method.roles and entry.package == "votesack":
            marks = ["yes" if option in entry.component.honours else "" for option in HONOURABLE]
            rows.append([f"`{entry.kind}`", entry.role, ", ".join(entry.component.needs), *marks])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    clashes = "".join(
        f"- `{first}` does not go with `{second}`: {reason}.\n" for (first, second), reason in CLASHES.items()
    )
    return f"{INTRODUCTION}\n{table}\n{clashes}{REMARKS}"


if __name__ == "__main__":
    (Path(__file__).parent / "reference/options.md").write_text(page(), encoding="utf-8")
