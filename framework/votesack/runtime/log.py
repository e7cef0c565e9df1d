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
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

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

_TOO_LONG = "%s: a decision's text is left out, since `evaluate` reads no line that long"
_APPENDING = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
# Requests share their titles.
_words = lru_cache(maxsize=256)(words)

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
        content = self._line(entry, more, None if self._keeps_text else self._withholding)
        if len(content) >= limits.LINE_LENGTH.most:
            _log.warning(_TOO_LONG, self._path)
            content = self._line(entry, more, self._withholding)
        try:
            self._append(content)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                _log.warning("%s: cannot write the log: %s", self._path, error.strerror)
            self._is_failing = True

    def _line(self, entry: Logged, more: Mapping[str, Any], withholding: "_Withholding | None") -> bytes:
        row, session, calls, decision, service, version = entry
        line = self._columns_of(row, session.numeric_inputs, withholding) | self._blank_summary
        line[VERSION] = version
        needs_summary = withholding and (withholding.inputs or service.policy.draws_lots)
        if needs_summary and (summary := session.summary) is not None:
            line[service.summary_title] = to_json(summary[0].tolist()).decode()
        if session.stayed_with:
            line[STAYED] = session.stayed_with
        if AUDIT not in more and (extra := calls.keys() - session.asked):
            line[FALLBACK_COST] = sum(calls[name].bill or 0 for name in extra)
        # Where the rule was cut short, `evaluate` would charge for the calls that it had yet to make.
        is_cut_short = session.wanted or session.stayed_with or (decision.label is None and calls.streamer)
        for name in self._members:
            line[name] = None
            if call := calls.get(name):
                answer = withholding.answer(name, call.answer, AUDIT in more) if withholding else call.answer
                line |= cells_of(name, answer, call.bill)
            elif is_cut_short:
                line[f"{name}_cost"] = 0.0
        line[DECISION] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            **{part: getattr(decision, part) for part in Decision.__slots__},
            "label": withholding.label_of(decision) if withholding else decision.label,
            "refused": calls.refusers,
            "errors": {name: error.kind for name, error in calls.errors.items()},
            "seconds": {name: round(call.seconds or 0, 6) for name, call in calls.items()},
        }
        try:
            return to_json({**line, **more}, ensure_ascii=True) + b"\n"
        except ValueError:
            # It holds half a character, which only the standard library can write.
            return json.dumps({**line, **more}).encode() + b"\n"

    def _columns_of(
        self, row: Row, numeric_inputs: Mapping[str, Any], withholding: "_Withholding | None"
    ) -> dict[str, Any]:
        """The row's columns to log. Requests choose them, and none may spoil the table for `evaluate`."""
        cells = dict(row)
        if TRUTH in cells:
            # One that is no label stays, and counts against the ensemble.
            with suppress(TypeError):
                cells[TRUTH] = self._truths.spelt(cells[TRUTH])
        cells = withholding.row(cells) if withholding else cells
        numeric = set(map(_words, numeric_inputs))
        titles = [title for title in cells if _words(title) not in numeric and self._admits(title)]
        return {title: cells[title] for title in titles} | dict(numeric_inputs)

    def _admits(self, title: str) -> bool:
        if _words(title) in self._needed_titles:
            return True
        if title not in self._other_titles and not self._own_titles.fullmatch(words(title)):
            if (count := len(self._other_titles)) < _MOST_OTHER_COLUMNS:
                self._other_titles.add(title)
            elif not self._is_full:
                self._is_full = True
                _log.warning("%s: it has %d other columns, and takes no more", self._path, count)
        return title in self._other_titles

    def _append(self, content: bytes) -> None:
        """Append in one write, so processes can share the file. It is opened anew, so it can be rotated."""
        file = os.open(self._path, _APPENDING, 0o600)
        try:
            if sys.platform != "win32":
                # Or a line that another process is writing would look torn. Some disks have no locks.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file)
            if status.st_mode & stat.S_IROTH:
                # Whatever rotates the log may have made this file.
                make_private(self._path)
            if content and status.st_size not in (0, self._size):
                os.lseek(file, -1, os.SEEK_END)
                # A line that was torn must not take this one with it.
                content = content if os.read(file, 1) == b"\n" else b"\n" + content
            if os.write(file, content) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # While the file has this size, it is known to end in a whole line.
            self._size = status.st_size + len(content) if content else 0
        finally:
            os.close(file)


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
        kept = {title: value for title, value in row.items() if _words(title) in self._kept_titles}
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
            return Answer(REFUSED, answer.confidence, answer.probabilities)
        if self._service.serves_whole and not (self._service.reads_replies or is_audited):
            label = answer.label if as_text(answer.label) in self._labels else name
            return Answer(label, answer.confidence, answer.probabilities)
        probabilities = {self._label(label): chance for label, chance in (answer.probabilities or {}).items()}
        return Answer(self._label(answer.label), answer.confidence, probabilities)

    def label_of(self, decision: Decision) -> Any:
        return decision.member if self._service.serves_whole else self._label(decision.label)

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
