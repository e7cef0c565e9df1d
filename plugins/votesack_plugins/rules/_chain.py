"""A cascade in one order, with a threshold at each step. Saved ensembles of format 2 hold this form."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.rules._accumulators import ClosedAccumulator, OpenAccumulator
from votesack_plugins.rules._batch_accumulators import empty_verdicts, record, stopping_score
from votesack_plugins.rules.soft import Soft


class Step(plugin.Config):
    ask: str
    vote: Soft | None = None
    """How all who were asked so far decide. Without it, the next step follows in any case."""
    stop_at: float | None = None
    """The stopping score from which that decision stands. The last step needs none."""
    share: Annotated[float, Field(ge=0, le=1)]
    """Of the examples that it was learned from, those that came this far."""


def check_chain(chain: Sequence[Step]) -> None:
    last = chain[-1].vote
    for place, step in enumerate(chain, 1):
        asked = {earlier.ask for earlier in chain[:place]}
        if (
            last is None
            or len(asked) < place
            or (step.vote and (step.vote.says.keys() != asked or step.vote.labels != last.labels))
        ):
            raise ValueError("each step asks a new member, and its vote is of all so far, on the same labels")
        if place < len(chain) and (step.vote is None) != (step.stop_at is None):
            raise ValueError("before the last step, a vote and `stop_at` go together")


def chain_in_words(chain: Sequence[Step]) -> list[str]:
    lines, waiting = [], []
    for step in chain:
        waiting.append(step.ask)
        if step.vote is None:
            continue
        if step is chain[-1] or step.stop_at is None:
            outcome = "Decide."
        elif step.stop_at < -1:
            outcome = "Stop if it answers."
        elif step.vote.gains:
            outcome = f"Stop if the leading answer's expected regret is under {1 - step.stop_at:.3g}."
        else:
            outcome = f"Stop if the evidence so far makes one answer {step.stop_at:.1%} likely."
        lines.append(f"{step.share:6.1%} of the examples: ask {' and '.join(waiting)}. {outcome}")
        waiting = []
    return lines


class _Stage(NamedTuple):
    """The steps up to one with a vote."""

    ask: list[str]
    accumulator: ClosedAccumulator | OpenAccumulator
    stop_at: float | None
    gains: Floats | None


class ChainPolicy(plugin.Policy):
    def __init__(self, chain: Sequence[Step], panel: plugin.Panel) -> None:
        super().__init__(panel)
        self._order = [step.ask for step in chain]
        self._stages: dict[int, _Stage] = {}
        """By how many members have been asked before."""
        start = 0
        for end, step in enumerate(chain, 1):
            if vote := step.vote:
                self._stages[start] = _Stage(
                    ask=self._order[start:end],
                    accumulator=vote._accumulator(panel.priority),
                    stop_at=step.stop_at if end < len(chain) else None,
                    gains=np.array(vote.gains) if vote.gains else None,
                )
                self.labels = vote.labels
                start = end
        self._just_done = {start + len(stage.ask): stage for start, stage in self._stages.items()}
        self._known = set(self.labels)
        self.reads_details = any(step.vote._reads_soft_outputs for step in chain if step.vote)

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        if stage := self._just_done.get(len(answers)):
            label, confidence, _, chances = stage.accumulator.one(answers)
            latest = answers[stage.ask[-1]].label
            has_answered = latest in self._known if self._known else latest is not None
            score = confidence
            if stage.gains is not None:
                score = stopping_score(confidence, np.array(chances), stage.gains)
            if stage.stop_at is None or (score >= stage.stop_at and has_answered):
                return plugin.Verdict(label, confidence)
        return plugin.Ask(self._stages[len(answers)].ask)

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        rows = np.arange(batch.examples)
        heard: dict[str, plugin.Answers] = {}
        verdicts = empty_verdicts(batch.examples, self.labels)
        for stage in self._stages.values():
            if not rows.size:
                break
            heard |= {name: batch.ask(name, rows) for name in stage.ask}
            standing = stage.accumulator.batch(len(rows)).of(heard)
            final = np.ones(len(rows), dtype=bool)
            if stage.stop_at is not None:
                latest = heard[stage.ask[-1]].values
                scores = stopping_score(standing.confidence, standing.probabilities, stage.gains)
                has_answered = (latest >= 0) & (latest < np.intp(len(self.labels) or 2**31))
                final = (scores >= stage.stop_at) & has_answered
            record(verdicts, rows, standing, final)
            going_on = np.flatnonzero(~final)
            rows = rows[going_on]
            heard = {name: answers.take(going_on) for name, answers in heard.items()}
        return verdicts

    def orders(self) -> Iterable[Sequence[str]]:
        return [self._order]
