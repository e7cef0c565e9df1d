"""Decisions as JSON Lines: a wide votes table, blank wherever a member was not needed."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from votesack._calling.answers import cells_of
from votesack._calling.exchange import Exchange
from votesack._calling.member import Member
from votesack._calling.rows import ID, PROMPT, TRUTH, Row, Truths
from votesack._calling.withholding import Withholding
from votesack._data import limits
from votesack._data.answer import Answer
from votesack._data.inputs import SUMMARY
from votesack._data.text import words
from votesack._formats.tables.json_lines import SUFFIXES
from votesack._formats.writing import writing
from votesack._plugin.errors import VotesackError, quoted
from votesack._serve.ensemble import Ensemble
from votesack._serve.service import Decision

_DECISION = "decision"
# Each new title widens every row of the table that `evaluate` holds.
_MOST_OTHER_COLUMNS = 64

_log = logging.getLogger("votesack")


class DecisionLog:
    def __init__(
        self, path: Path, ensemble: Ensemble, members: Sequence[Member], *, keeps_text: bool
    ) -> None:
        if path.suffix.lower() not in SUFFIXES:
            raise VotesackError("log: the name must end in .jsonl, for `evaluate` to read it")
        if _DECISION in map(words, ensemble.members):
            raise VotesackError(f"log: a member is named {quoted(_DECISION)}, as one of its keys is")
        self._path = path.absolute()
        self._members = ensemble.members
        self._withholding = None if keeps_text else Withholding(ensemble, members)
        needs_summaries = self._withholding and self._withholding.inputs
        self._summary_title = ensemble._service.summary_title if needs_summaries else None
        names = "|".join(re.escape(words(name)) for name in ensemble.members)
        self._own_titles = re.compile(
            rf"({names})( confidence| cost| score| p .*)?|{_DECISION}|{words(SUMMARY)}.*"
        )
        self._needed_titles = {PROMPT, TRUTH, ID, *map(words, ensemble.inputs)}
        self._other_titles: set[str] = set()
        self._is_full = False
        self._truths = Truths(members[0].labels)
        self._is_failing = False
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")

    def write(self, exchange: Exchange, decision: Decision) -> None:
        """A log that cannot be written must not cost the caller a decision that is paid for."""
        content = json.dumps(self._line(exchange, decision)).encode() + b"\n"
        if len(content) > limits.LINE_LENGTH.most:
            _log.warning("%s: a decision is left out, since `evaluate` reads no line that long", self._path)
            return
        try:
            self._append(content)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                _log.warning("%s: cannot write the log: %s", self._path, error.strerror)
            self._is_failing = True

    def _line(self, exchange: Exchange, decision: Decision) -> dict[str, Any]:
        line: dict[str, Any] = self._columns_of(exchange.row, exchange.session.numeric_inputs)
        answers = {name: replace(call.answer, cost=call.cost) for name, call in exchange.calls.items()}
        if withholding := self._withholding:
            line = withholding.row(Row(line))
            decision = withholding.decision(decision, list(answers.values()))
            answers = {name: withholding.answer(name, answer) for name, answer in answers.items()}
        if self._summary_title and (summary := exchange.session.summary) is not None:
            line[self._summary_title] = json.dumps(summary[0].tolist())
        for name in self._members:
            line |= {name: None, **cells_of(name, answers.get(name, Answer()))}
        line[_DECISION] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **{part: getattr(decision, part) for part in Decision.__slots__},
        }
        return line

    def _columns_of(self, row: Row, numeric_inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Requests choose these, and none may spoil the table for `evaluate`."""
        numeric = set(map(words, numeric_inputs))
        columns = {
            title: cell for title, cell in row.items() if words(title) not in numeric and self._admits(title)
        }
        columns |= numeric_inputs
        if TRUTH in columns:
            # One that is no label stays, and counts against the ensemble.
            with suppress(TypeError):
                columns[TRUTH] = self._truths.spelt(columns[TRUTH])
        return columns

    def _admits(self, title: str) -> bool:
        if words(title) in self._needed_titles:
            return True
        if title not in self._other_titles and not self._own_titles.fullmatch(words(title)):
            if len(self._other_titles) < _MOST_OTHER_COLUMNS:
                self._other_titles.add(title)
            elif not self._is_full:
                self._is_full = True
                _log.warning(
                    "%s: it has %d other columns, and takes no more", self._path, _MOST_OTHER_COLUMNS
                )
        return title in self._other_titles

    def _append(self, content: bytes) -> None:
        """In one write, so that processes can share the file; opened each time, so that it can be rotated."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            os.write(descriptor, content)
        finally:
            os.close(descriptor)
