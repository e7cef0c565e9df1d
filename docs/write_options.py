"""Writes options.md from what the objectives and the core declare."""

from pathlib import Path

from votesack.plugin.objective import HONOURABLE
from votesack.settings import CLASHES
from votesack_plugins import objectives

INTRODUCTION = """\
# Which options go together

<!-- Written by write_options.py. -->

No option is ignored in silence: it has its effect, or it is refused by name, or a note says why it has none.

An [objective](selecting.md#objectives) declares what it needs, and which of six options its scores honour.
It refuses the others, except `groups`, which the estimate follows in any case. All other options hold for
every objective on labels.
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
        ["objective", "needs", *(f"`{option}`" for option in HONOURABLE)],
        ["---"] * (2 + len(HONOURABLE)),
    ]
    for objective in (getattr(objectives, name) for name in objectives.__all__):
        kind = objective.model_fields["kind"].default
        marks = ["yes" if option in objective.honours else "" for option in HONOURABLE]
        rows.append([f"`{kind}`", ", ".join(objective.needs), *marks])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    clashes = "".join(
        f"- `{first}` does not go with `{second}`: {reason}.\n" for (first, second), reason in CLASHES.items()
    )
    return f"{INTRODUCTION}\n{table}\n{clashes}{REMARKS}"


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), encoding="utf-8")
