"""Decisions as JSON Lines: a wide votes table, blank wherever a member was not needed."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from votesack._calling.answers import cells_of
from votesack._calling.member import Member
from votesack._calling.rows import ID, PROMPT, TRUTH, Row, Truths
from votesack._data.answer import Answer
from votesack._data.text import words
from votesack._formats.tables.json_lines import SUFFIXES
from votesack._formats.writing import writing
from votesack._plugin.errors import VotesackError, quoted
from votesack._serve.ensemble import Ensemble
from votesack._serve.service import Decision

_DECISION = "decision"

_log = logging.getLogger("votesack")


class DecisionLog:
    def __init__(
        self, path: Path, ensemble: Ensemble, members: Sequence[Member], *, keeps_prompts: bool
    ) -> None:
        if path.suffix.lower() not in SUFFIXES:
            raise VotesackError("log: the name must end in .jsonl, for `evaluate` to read it")
        if _DECISION in map(words, ensemble.members):
            raise VotesackError(f"log: a member is named {quoted(_DECISION)}, as one of its keys is")
        self._path = path.absolute()
        self._members = ensemble.members
        self._left_out = set() if keeps_prompts else _prompt_columns(members) - {*map(words, ensemble.inputs)}
        self._truths = Truths(members[0].labels)
        self._is_failing = False
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")

    def write(self, row: Row, answers: Mapping[str, Answer], decision: Decision) -> None:
        """A log that cannot be written must not cost the caller a decision that is paid for."""
        line = {title: value for title, value in row.items() if words(title) not in self._left_out}
        if TRUTH in line:
            # One that is no label stays, and counts against the ensemble.
            with suppress(TypeError):
                line[TRUTH] = self._truths.spelt(line[TRUTH])
        for name in self._members:
            line |= {name: None, **cells_of(name, answers.get(name, Answer()))}
        line[_DECISION] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **{part: getattr(decision, part) for part in Decision.__slots__},
        }
        try:
            self._append(json.dumps(line).encode() + b"\n")
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                _log.warning("%s: cannot write the log: %s", self._path, error.strerror)
            self._is_failing = True

    def _append(self, content: bytes) -> None:
        """In one write, so that processes can share the file; opened each time, so that it can be rotated."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, content)
        finally:
            os.close(descriptor)


def _prompt_columns(members: Sequence[Member]) -> set[str]:
    named = {words(title) for member in members if member.template for title in member.template.columns}
    return {PROMPT, *named} - {ID}
