"""The decision log, as JSON Lines: a wide votes table, blank wherever a member was not needed.

Unless it is asked to keep them, prompts and free text stay out, and what `evaluate` needs takes their place.
"""

import errno
import json
import logging
import os
import re
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from votesack import defaults
from votesack.data import limits
from votesack.data.answer import ABSTAIN, REFUSED, Answer, is_refusal
from votesack.data.call import Calls
from votesack.data.examples import FALLBACK_COST, STAYED, SUMMARY, VERSION
from votesack.data.text import as_text, digest_of, words
from votesack.errors import VotesackError, quoted
from votesack.io import outputs
from votesack.io.frames import DECISION, SUFFIXES
from votesack.io.outputs import make_private, writing
from votesack.policy.ensemble import Ensemble
from votesack.policy.service import Decision, Service
from votesack.policy.session import Session
from votesack.runtime.folder import AUDIT
from votesack.runtime.rows import ID, PROMPT, TRUTH, Row, Truths, cells_of

if sys.platform != "win32":
    import fcntl

# Each new title widens every row of the table that `evaluate` holds.
_MOST_OTHER_COLUMNS = 64

_log = logging.getLogger("votesack")


class Logged(NamedTuple):
    """What a line is made of: a decision, with the policy that made it."""

    row: Row
    session: Session
    calls: Calls
    decision: Decision
    service: Service
    version: str


class DecisionLog:
    """Adds a line to a file for each decision of a live ensemble."""

    def __init__(
        self,
        path: Path,
        ensemble: Ensemble,
        members: Sequence[str],
        labels: Sequence[str] | None,
        columns: Sequence[str],
        keeps_text: bool,
    ) -> None:
        """`members` are all who may be asked, `labels` the config's. `columns` are logged in any case."""
        if path.suffix.lower() not in SUFFIXES:
            raise VotesackError("log: the name must end in .jsonl, for `evaluate` to read it")
        if DECISION in map(words, members):
            raise VotesackError(f"log: a member is named {quoted(DECISION)}, as one of its keys is")
        self._path = path.absolute()
        self._members = members
        self._keeps_text = keeps_text
        self._withholding = _Withholding(ensemble, labels, columns)
        service = ensemble.service
        needs_summary = not keeps_text and (self._withholding.inputs or service.policy.draws_lots)
        # The column must be there for `evaluate`, even if only neighbours have decided so far.
        self._blank_summary = {service.summary_title: None} if needs_summary else {}
        names = "|".join(re.escape(words(name)) for name in members)
        others = "|".join(
            [DECISION, AUDIT, *map(words, (STAYED, VERSION, FALLBACK_COST)), f"{words(SUMMARY)}.*"]
        )
        self._own_titles = re.compile(rf"({names})( confidence| cost| seconds| score| p .*)?|{others}")
        self._needed_titles = {PROMPT, TRUTH, ID, *map(words, ensemble.inputs)}
        self._other_titles: set[str] = set()
        self._is_full = False
        self._truths = Truths(labels)
        self._is_failing = False
        self._size = 0
        outputs.LOG.check(path)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._append(b"")

    def write(self, entry: Logged, **more: Any) -> None:
        """Add a line. A failure only warns, since it must not cost the caller a decision that is paid for."""
        content = self._line(entry, more, keeps_text=self._keeps_text)
        if len(content) >= limits.LINE_LENGTH.most:
            _log.warning(
                "%s: a decision's text is left out, since `evaluate` reads no line that long", self._path
            )
            content = self._line(entry, more, keeps_text=False)
        try:
            self._append(content)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                _log.warning("%s: cannot write the log: %s", self._path, error.strerror)
            self._is_failing = True

    def _line(self, entry: Logged, more: Mapping[str, Any], *, keeps_text: bool) -> bytes:
        row, session, calls, decision = dict(entry.row), entry.session, entry.calls, entry.decision
        if TRUTH in row:
            # One that is no label stays, and counts against the ensemble.
            with suppress(TypeError):
                row[TRUTH] = self._truths.spelt(row[TRUTH])
        row = row if keeps_text else self._withholding.row(row)
        line = self._columns_of(row, session.numeric_inputs) | self._blank_summary | {VERSION: entry.version}
        answers = {name: replace(call.answer, cost=call.bill) for name, call in calls.items()}
        if not keeps_text:
            decision = self._withholding.decision(decision)
            answers = {
                name: self._withholding.answer(name, own, AUDIT in more) for name, own in answers.items()
            }
            needs_summary = self._withholding.inputs or entry.service.policy.draws_lots
            if needs_summary and (summary := session.summary) is not None:
                line[entry.service.summary_title] = json.dumps(summary[0].tolist())
        if session.stayed_with:
            line[STAYED] = session.stayed_with
        if AUDIT not in more and (extra := calls.keys() - session.asked):
            line[FALLBACK_COST] = sum(calls[name].bill or 0 for name in extra)
        # Where the rule was cut short, `evaluate` would charge for the calls that it had yet to make.
        is_cut_short = session.wanted or session.stayed_with or (calls.streamer and decision.label is None)
        unasked = Answer(cost=0.0 if is_cut_short else None)
        for name in self._members:
            answer = answers.get(name, unasked)
            line |= {name: None, **cells_of(name, answer, answer.cost)}
        line[DECISION] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **{part: getattr(decision, part) for part in Decision.__slots__},
            "refused": calls.refusers,
            "errors": {name: error.kind for name, error in calls.errors.items()},
            "seconds": {name: round(call.seconds or 0, 6) for name, call in calls.items()},
        }
        return json.dumps({**line, **more}).encode() + b"\n"

    def _columns_of(self, row: Mapping[str, Any], numeric_inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The row's columns to log. Requests choose them, and none may spoil the table for `evaluate`."""
        numeric = set(map(words, numeric_inputs))
        columns = {
            title: cell for title, cell in row.items() if words(title) not in numeric and self._admits(title)
        }
        return {**columns, **numeric_inputs}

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
        """Append in one write, so processes can share the file. It is opened anew, so it can be rotated."""
        with open(self._path, "ab+", buffering=0, opener=partial(os.open, mode=0o600)) as file:
            if sys.platform != "win32":
                # Or a line that another process is writing would look torn. Some disks have no locks.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if status.st_mode & stat.S_IROTH:
                # Whatever rotates the log may have made this file.
                make_private(self._path)
            if content and status.st_size not in (0, self._size):
                file.seek(status.st_size - 1)
                # A line that was torn must not take this one with it.
                content = content if file.read(1) == b"\n" else b"\n" + content
            if file.write(content) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # While the file has this size, it is known to end in a whole line.
            self._size = status.st_size + len(content) if content else 0


class _Withholding:
    """Takes users' text out of a line. `inputs` are those of the ensemble's inputs that it leaves out."""

    def __init__(self, ensemble: Ensemble, labels: Sequence[str] | None, columns: Sequence[str]) -> None:
        """`columns` are kept beside the id, the truth and the inputs. Any other may hold a user's text."""
        service = ensemble.service
        self._service = service
        self.inputs = [
            name
            for name, featurizer in service.policy.input_featurizers.items()
            if words(name) == PROMPT
            or (featurizer.takes == "text" and featurizer.kind != defaults.FEATURIZER_FOR_CATEGORIES)
        ]
        plain_inputs = (name for name in ensemble.inputs if name not in self.inputs)
        self._kept_titles = set(map(words, [ID, TRUTH, *plain_inputs, *columns]))
        recorded = (label for form in service.forms.values() for label in form.labels or ())
        self._labels = {REFUSED, *service.labels, *(service.valid or ()), *(labels or ()), *recorded}

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        kept = {title: value for title, value in row.items() if words(title) in self._kept_titles}
        if TRUTH in kept and self._service.serves_whole:
            del kept[TRUTH]
        elif TRUTH in kept:
            kept[TRUTH] = self._label(kept[TRUTH], is_truth=True)
        return kept

    def answer(self, name: str, answer: Answer, is_audited: bool) -> Answer:
        """The answer without free text. One that is never compared is logged as its member's name."""
        if answer.label is None:
            return answer
        if is_refusal(answer.label):
            return replace(answer, label=REFUSED)
        if self._service.serves_whole and not (self._service.reads_replies or is_audited):
            return replace(answer, label=answer.label if as_text(answer.label) in self._labels else name)
        probabilities = {self._label(label): chance for label, chance in (answer.probabilities or {}).items()}
        return replace(answer, label=self._label(answer.label), probabilities=probabilities or None)

    def decision(self, decision: Decision) -> Decision:
        label = decision.member if self._service.serves_whole else self._label(decision.label)
        return replace(decision, label=label)

    def _label(self, given: Any, *, is_truth: bool = False) -> Any:
        """A known label, which is no free text; or else the digest of the text as the rule sees it."""
        if self._service.serves_replies:
            key = self._service.matching.label(given, is_truth=is_truth)
            return key if key == REFUSED else digest_of(key) if key else None
        if as_text(given) in self._labels:
            return given
        coder = self._service.coder()
        if (code := coder[as_text(given)]) == ABSTAIN:
            return None
        label = coder.labels[code]
        return label if label in self._labels else digest_of(label)
