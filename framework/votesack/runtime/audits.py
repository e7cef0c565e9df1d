"""A gateway's audits as pools: one in its folder for the user, and those that its learner learns from."""

import io
import json
import math
import os
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from votesack import defaults
from votesack.data.examples import SUMMARY, VERSION
from votesack.data.pool import Pool, Reading
from votesack.data.text import as_text
from votesack.io.frames import DECISION, with_seconds
from votesack.io.pool import MATCH_COLUMN, pool_from
from votesack.policy.ensemble import SETUP_COLUMN
from votesack.runtime.folder import AUDIT, Brief, ServingFolder
from votesack.runtime.rows import TRUTH
from votesack.runtime.tables import EXPECTED_ANSWER, write_rows

Line: TypeAlias = dict[str, Any]

_ROWS_IN_THE_POOL = 10_000


class Audits:
    """The latest lines of audits.jsonl, which other processes add to."""

    def __init__(self, path: Path) -> None:
        self.lines: deque[Line] = deque(maxlen=_ROWS_IN_THE_POOL)
        self.seen = 0
        self._path = path
        self._end = 0

    def read_on(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as stream:
            # It may have been rotated.
            self._end = stream.seek(self._end if os.fstat(stream.fileno()).st_size >= self._end else 0)
            for text in stream:
                if not text.endswith(b"\n"):
                    break
                self._end += len(text)
                # A crash may have torn it.
                with suppress(ValueError, TypeError, KeyError):
                    if (line := json.loads(text))[AUDIT]["keys"]:
                        self.lines.append(line)
                        self.seen += 1

    def of(self, keys: Mapping[str, str], since: int = 0) -> list[Line]:
        """The audits from this lesson on that asked all these members, as they are called now."""
        recent = (line for line in self.lines if line[AUDIT]["lesson"] >= since)
        return [line for line in recent if keys.items() <= line[AUDIT]["keys"].items()]


def _members_table(brief: Brief, names: Iterable[str], lines: Sequence[Line]) -> dict[str, list[Any]]:
    """The members table, without those whose cost is unknown, or in another unit than the reference's."""

    def is_timed(name: str) -> bool:
        return any(brief.members[name].titles[0] in line[AUDIT]["timed"] for line in lines)

    table: dict[str, list[Any]] = {"name": [], "cost": [], SETUP_COLUMN: []}
    for name in names:
        member = brief.members[name]
        costs = [
            line[f"{title}_cost"]
            for line in lines
            for title in member.titles
            if title not in line[DECISION]["errors"]
        ]
        if costs and is_timed(name) == is_timed(brief.reference):
            setup = member.setup.model_copy(update={"is_timed": is_timed(name)}).model_dump_json()
            table["name"].append(name)
            table["cost"].append(math.fsum(costs) / len(costs))
            table[SETUP_COLUMN].append(setup)
    return table


def _titles_in(lines: Iterable[Line]) -> list[str]:
    return list({title: None for line in lines for title in line if title not in (DECISION, AUDIT)})


def _owns(titles: Collection[str], column: str) -> bool:
    """Whether the column is one of these members'."""
    return column.partition("_p_")[0] in titles or column.rpartition("_")[0] in titles


def write_pool(folder: ServingFolder, brief: Brief, audits: Audits) -> None:
    """Write the pool of the latest audit's members, with all the recent rows that have them."""
    current = {name: member.key for name, member in brief.members.items()}
    keys = {name: key for name, key in audits.lines[-1][AUDIT]["keys"].items() if current.get(name) == key}
    members = _members_table(brief, keys, lines := list(map(with_seconds, audits.of(keys))))
    if not members["name"]:
        return
    if brief.match:
        match = brief.match if isinstance(brief.match, str) else json.dumps(brief.match)
        members[MATCH_COLUMN] = [match] * len(members["name"])
    kept = {title for name in members["name"] for title in brief.members[name].titles}
    others = {title for line in lines for title in line[AUDIT]["logged"]} - kept
    titles = [title for title in _titles_in(lines) if title in kept or not _owns(others, title)]
    if not any(title.startswith(SUMMARY) for title in titles):
        # Every member has answered, so any ensemble can be evaluated on every row.
        titles.remove(VERSION)
    is_scored = any(f"{title}_score" in titles for title in kept)
    header = [EXPECTED_ANSWER if title == TRUTH and is_scored else title for title in titles]
    rows = ([as_text(line.get(title)) for title in titles] for line in lines)
    write_rows(votes := io.BytesIO(), [header, *rows])
    write_rows(table := io.BytesIO(), [list(members), *zip(*members.values(), strict=True)])
    folder.pool.write(table.getvalue(), votes)


def answers_of(brief: Brief, names: Iterable[str], lines: Sequence[Line]) -> Pool | None:
    """These members' pool, with the reference's answers as its truths; None if it has given none."""
    if all(line[brief.reference] is None for line in lines):
        return None
    members = _members_table(brief, names, lines)
    own = {title for name in members["name"] for title in brief.members[name].titles}
    titles = [
        title
        for title in _titles_in(lines)
        if title in own or (_owns(own, title) and not title.endswith("_score"))
    ]
    votes = {title: [line.get(title) for line in lines] for title in titles}
    match = brief.learned_match or defaults.FORMAT
    reading = Reading(reference=brief.reference, labels=brief.labels, match=match, missing="abstain")
    return pool_from(members, votes, None, reading, warns=False)
