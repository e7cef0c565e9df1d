"""Writes options.md from what the objectives and the core declare."""

from pathlib import Path

import votesack
from votesack.plugin.learner import HONOURABLE, Method
from votesack.settings import CLASHES

INTRODUCTION = """\
# Which options go together

<!-- Written by write_options.py. -->

No option is ignored in silence: it has its effect, or it is refused by name, or a note says why it has none.

The option `objective` names an [objective or a learner](selecting.md#objectives). Each declares what it
needs, and which of these options it honours. It refuses the others, except `groups`, which the estimate
follows in any case; `samples`, of which it gets the first; and `require`, which is then tested with no
threshold moved for it. Only a learner takes a `mean_budget`. All other options hold for any pool of labels.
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
