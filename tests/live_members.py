"""Functions as members, for a gateway that learns or holds a budget. A test may change how they behave."""

import random
from collections import Counter
from functools import cache, partial
from types import SimpleNamespace

import votesack

SKILLS = {"small": 1.0, "medium": 1.6, "twin": None, "large": None, "noise": 0}
PRICES = {"small": 1, "medium": 4, "twin": 0.5, "large": 20, "noise": 1}
bound = SimpleNamespace()


@cache
def truth_of(prompt):
    return random.Random(prompt).choice(["secret yes", "secret no"])


class Members:
    """`large` and `twin` always give the truth, and the others see it through noise."""

    def __init__(self):
        self.prices = dict(PRICES)
        self.calls = Counter()
        self.paid = 0
        self.misled = 0
        self.down = set()
        self.sent = 0
        for name in SKILLS:
            setattr(bound, name, partial(self._answer, name))

    def config(self, *names, **options):
        member = {"kind": "python", "version": 1}
        return {
            "members": {
                name: member | {"function": f"live_members:bound.{name}", "cost": PRICES[name]}
                for name in names
            },
            **options,
        }

    def answer(self, name, prompt):
        truth, rng = truth_of(prompt), random.Random(name + prompt)
        other = "secret no" if truth == "secret yes" else "secret yes"
        if SKILLS[name] is None:
            return truth, None
        if self.misled and random.Random("topic" + prompt).random() < self.misled:
            return other, 0.99
        seen = rng.gauss(SKILLS[name])
        return truth if seen > 0 else other, round(1 - 0.5 / (1 + 4 * seen**2), 4)

    async def _answer(self, name, row):
        if name in self.down:
            raise votesack.plugin.CallError("down", transient=False)
        self.calls[name] += 1
        self.paid += self.prices[name]
        return votesack.Answer(*self.answer(name, row["prompt"]), cost=self.prices[name])

    def prompts(self, count):
        self.sent += count
        return [f"secret prompt {number}" for number in range(self.sent - count, self.sent)]

    def send(self, live, count):
        """The share that got the truth, and the mean cost with audits."""
        before = self.paid
        right = sum(live.decide(prompt).label == truth_of(prompt) for prompt in self.prompts(count))
        return right / count, (self.paid - before) / count

    def selected(self, *names, **options):
        votes = {"prompt": (prompts := self.prompts(1500)), "truth": list(map(truth_of, prompts))}
        for name in names:
            votes[name], confidences = zip(*(self.answer(name, prompt) for prompt in prompts), strict=True)
            votes |= {f"{name}_confidence": confidences} if SKILLS[name] is not None else {}
        members = {"name": names, "cost": [PRICES[name] for name in names]}
        return votesack.select(members, votes=votes, estimate=False, time_limit=600, **options).ensemble
