"""Joins members' answers by example id, into one row for each example."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from votesack._data import limits
from votesack._data.answer import Answer
from votesack._data.labels import label_of
from votesack._data.loose import loose_form
from votesack._data.text import clean, to_text
from votesack._formats.writing import storable
from votesack._interfaces.reader import Entry, LogFile
from votesack._plugin.errors import VotesackError, listed, quoted


@dataclass
class Joined:
    examples: list[str]
    truths: list[str]
    """Empty where there is none."""
    entries: dict[str, list[Entry]]
    """By member, with one for each example."""
    notes: list[str]


class Ledger:
    """All that the logs hold. It refuses an entry that contradicts an earlier one."""

    def __init__(self) -> None:
        self.answers: dict[str, dict[str, dict[int, tuple[Entry, str]]]] = {}
        """By member, example and repeat: the entry, and where it was found."""
        self.notes: list[str] = []
        self._truths: dict[str, tuple[str, str]] = {}
        self._questions: dict[str, tuple[bytes, str]] = {}
        self._count = self._copies = 0

    def add(self, entry: Entry, file: LogFile) -> None:
        self._count += 1
        where, example, truth = file.where, _label(entry.example), _label(entry.truth)
        limits.LOGGED_ANSWERS.check(self._count, where)
        if not example:
            raise file.mistake("the example's id is empty")
        if entry.question is not None:
            digest = hashlib.sha256(json.dumps(entry.question, sort_keys=True).encode()).digest()
            first_digest, origin = self._questions.setdefault(example, (digest, where))
            if digest != first_digest:
                raise file.mistake(f"the id {quoted(example)} stands for a different question in {origin}")
        if truth:
            first_truth, origin = self._truths.setdefault(example, (truth, where))
            if truth != first_truth:
                raise file.mistake(
                    f"the id {quoted(example)} has the truth {quoted(truth)}, but {quoted(first_truth)} in "
                    f"{origin}; is it a different question?"
                )
        if entry.member is None:
            return
        if not (member := clean(storable(entry.member))):
            raise file.mistake("the member's name is empty")
        entry = _tidied(entry, file)
        runs = self.answers.setdefault(member, {}).setdefault(example, {})
        self._copies += entry.repeat in runs
        earlier, origin = runs.setdefault(entry.repeat, (entry, where))
        if earlier.failed:
            runs[entry.repeat] = entry, where
        elif not entry.failed and (earlier.answer.label, earlier.correct) != (
            entry.answer.label,
            entry.correct,
        ):
            raise file.mistake(
                f"{quoted(member)} answers {quoted(example)} twice, and differently in {origin}; keep one run"
            )

    def joined(self) -> Joined:
        notes = list(dict.fromkeys(self.notes))
        if self._copies:
            notes.append(f"Dropped {self._copies:,} duplicates of an answer, as from a repeated run.")
        examples = self._with_truth(self._shared(notes), notes)
        truths = [self._truths.get(example, ("", ""))[0] for example in examples]
        entries, repeats, reworded = {}, 0, Counter[str]()
        for member, by_example in self.answers.items():
            runs = [[entry for entry, _ in by_example[example].values()] for example in examples]
            repeats += sum(map(len, runs)) - len(runs)
            taken = [min(own, key=lambda entry: (entry.failed, entry.repeat)) for own in runs]
            entries[member] = judged = list(map(_as_judged, taken, truths))
            reworded[member] = sum(
                loose_form(before.answer.label) != loose_form(after.answer.label)
                for before, after in zip(taken, judged, strict=True)
                if before is not after
            )
            if failed := sum(entry.failed for entry in taken):
                notes.append(f"{quoted(member)} failed on {failed:,} examples, which count as no answer.")
            notes += self._score_note(member, judged)
        if repeats:
            notes.append(
                f"Dropped {repeats:,} repeats, such as epochs, since they are not independent examples: "
                "each member's first answer is taken."
            )
        if reworded.total():
            notes.append(
                f"The tool's verdict overruled the text of {reworded.total():,} answers of "
                f"{listed(+reworded)}; those that it accepted are written as the truth. Extract answers as "
                "the tool did when serving, or the vote will do worse than estimated."
            )
        return Joined(examples, truths, entries, notes)

    def _shared(self, notes: list[str]) -> list[str]:
        """An example that a member never saw is no mistake of that member, so it cannot stay."""
        asked = Counter(example for own in self.answers.values() for example in own)
        shared = [example for example, members in asked.items() if members == len(self.answers)]
        if not shared:
            firsts = [f"{member}: {next(iter(own))}" for member, own in self.answers.items()]
            raise VotesackError(
                f"no example id is common to all members (their first ids are {listed(firsts, 4)}); collect "
                'only logs of the same task or, for a crowd, select from its table with `missing="unasked"`'
            )
        if len(shared) < len(asked):
            short = [member for member, own in self.answers.items() if len(own) < len(asked)]
            counts = ", ".join(f"{quoted(member)} has {len(self.answers[member]):,}" for member in short[:12])
            notes.append(
                f"Dropped {len(asked) - len(shared):,} of {len(asked):,} examples that not every member "
                f"was asked: {counts}."
            )
        return shared

    def _with_truth(self, examples: list[str], notes: list[str]) -> list[str]:
        """Without those that the tool judged by other means than a truth, such as a rubric."""
        unfit = {
            example
            for own in self.answers.values()
            for example in examples
            if example not in self._truths
            and any(entry.correct is not None for entry, _ in own[example].values())
        }
        if not 0 < len(unfit) < len(examples):
            return examples
        notes.append(f"Dropped {len(unfit):,} examples that name no expected answer.")
        return [example for example in examples if example not in unfit]

    def _score_note(self, member: str, taken: list[Entry]) -> list[str]:
        verdicts = Counter(
            entry.correct for runs in self.answers[member].values() for entry, _ in runs.values()
        )
        if not (judged := verdicts[True] + verdicts[False]):
            return []
        logged, kept = verdicts[True] / judged, sum(bool(entry.correct) for entry in taken) / len(taken)
        note = (
            f"{quoted(member)} scores {logged:.2%} on the {judged:,} answers in its log, and {kept:.2%} here."
        )
        return [] if math.isclose(logged, kept) else [note]


def _label(value: Any) -> str:
    """As it will be read back from votes.csv."""
    is_nested = isinstance(value, list | dict)
    text = json.dumps(value, ensure_ascii=False, sort_keys=True) if is_nested else to_text(value)
    return label_of(storable(clean(text)))


def _tidied(entry: Entry, file: LogFile) -> Entry:
    given = entry.answer
    confidence, cost = (
        None if figure is None else float(figure) for figure in (given.confidence, given.cost)
    )
    tokens = entry.tokens and (float(entry.tokens[0]), float(entry.tokens[1]))
    chances: dict[str, float] = defaultdict(float)
    for label, chance in (given.probabilities or {}).items():
        chances[_label(label)] += float(chance)
    for amount in (cost or 0, *(tokens or ()), *chances.values()):
        if not 0 <= amount < math.inf:
            raise file.mistake(f"{amount:g} is not possible as a cost, a count of tokens or a probability")
    answer = Answer(_label(given.label), confidence, chances or None, cost)
    return replace(entry, answer=answer, question=None, truth=None, tokens=tokens, repeat=int(entry.repeat))


def _as_judged(entry: Entry, truth: str) -> Entry:
    """Tools forgive case, wording and aliases, each in its own way, so their verdict decides."""
    if not truth or entry.correct is None or entry.correct == (entry.answer.label == truth):
        return entry
    return replace(entry, answer=replace(entry.answer, label=truth if entry.correct else ""))
