"""A log on disk."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from votesack.data import limits
from votesack.data.pool import Reading
from votesack.data.sheet import Sheet
from votesack.data.text import words
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.files import (
    open_text,
    parsed_json,
    plain_name,
    reading,
    records_in,
    unpacked_size,
    zip_parts,
)
from votesack.io.logs.ledger import Ledger
from votesack.io.members import members_in
from votesack.io.tables import open_table
from votesack.io.tables.table import Expected, lines_of, refuse_oversize
from votesack.plugin.reader import LogFile, Reader

_RECORDS = Expected("answers", (), limits.LOGGED_ANSWERS)
# More characters than any file has blanks before its first bracket.
_OPENING = 1024
# Counting a file's lines takes a tenth as long as reading it, so only a long one is counted ahead.
_LINES_BEFORE_COUNTING = 100_000


class DiskFile(LogFile):
    def __init__(self, path: Path) -> None:
        self.path, self.place, self.notes = path, "", []
        self.stem, self.suffix = plain_name(path).stem, plain_name(path).suffix.lower()
        self._name = printable(str(path))
        self.wanted: set[tuple[str, str]] = set()
        self.offered: set[tuple[str, str]] = set()
        """Both hold an option and a name, from `offers`."""

    @cached_property
    def _size(self) -> int:
        return unpacked_size(self.path, self._name)

    @cached_property
    def _document(self) -> Any:
        with reading(self.path), open_text(self.path) as stream:
            limits.JSON_BYTES.check(self._size, self._name)
            return parsed_json(stream.read(), self._name)

    def document(self) -> Any:
        return self._document

    def records(self) -> Iterator[dict[str, Any]]:
        with reading(self.path), open_text(self.path) as stream:
            size, is_array = self._size, stream.read(_OPENING).lstrip().startswith("[")
            stream.seek(0)
            if is_array:
                yield from self._items()
            numbered = () if is_array else records_in(lines_of(stream, self._name), self._name)
            for count, (number, record) in enumerate(numbered):
                if count == _LINES_BEFORE_COUNTING:
                    refuse_oversize(self.path, size, self._name, _RECORDS, 1)
                self.place = f"line {number}"
                yield record
        self.place = ""

    def _items(self) -> Iterator[dict[str, Any]]:
        for number, item in enumerate(self._document, 1):
            self.place = f"item {number}"
            if not isinstance(item, dict):
                raise self.mistake(f"it should be an object, not {quoted(item)}")
            yield item

    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        with reading(self.path):
            for title, content in zip_parts(self.path, self._name, wanted):
                self.place = title
                yield parsed_json(content.decode(), self.where)
        self.place = ""

    def table(self, titles: Iterable[str]) -> Sheet:
        with open_table(self.path, _expecting(titles)) as table:
            return table.sheet()

    def header(self, titles: Iterable[str]) -> list[str]:
        with open_table(self.path, _expecting(titles)) as table:
            return table.header.titles

    def answer_columns(self) -> list[str]:
        return members_in(self.path, Reading(), may_be_scored=True)[0]

    def offers(self, option: str, wanted: Collection[str], names: Collection[str]) -> bool:
        self.wanted.update((option, name) for name in wanted)
        self.offered.update((option, name) for name in names)
        return super().offers(option, wanted, names)

    def beside(self, name: str) -> LogFile | None:
        path = self.path.with_name(name)
        return DiskFile(path) if path.is_file() else None


def _expecting(titles: Iterable[str]) -> Expected:
    known = set(titles)
    return Expected("votes", known, limits.LOGGED_CELLS, whole=set(map(words, known)))


# MERGED Finds the logs under some paths, and a reader for each.


def read_logs(
    paths: Sequence[Path],
    readers: Sequence[Reader],
    names: Mapping[Path, str],
    is_ours: Callable[[Path], bool],
) -> Ledger:
    """`names` are the user's, by file or folder. `is_ours` tells the prices and earlier output."""
    for ids_within_tasks in (False, True):
        ledger = Ledger(ids_within_tasks=ids_within_tasks)
        _read_into(ledger, paths, readers, names, is_ours)
        if not ledger.reuses_ids:
            break
    return ledger


def _read_into(
    ledger: Ledger,
    paths: Sequence[Path],
    readers: Sequence[Reader],
    names: Mapping[Path, str],
    is_ours: Callable[[Path], bool],
) -> None:
    wanted, offered = set[tuple[str, str]](), set[tuple[str, str]]()
    named_paths, unused_names, skipped = {path.resolve(): path for path in names}, dict(names), []
    kinds = listed(reader.kind for reader in readers)
    for path in _files(paths, is_ours):
        file = DiskFile(path)
        if reader := _reader_of(file, readers):
            named = _nearest(path, named_paths)
            if _read(file, reader, ledger, names[named] if named else None) and named:
                unused_names.pop(named, None)
            wanted |= file.wanted
            offered |= file.offered
        elif path in paths:
            raise file.mistake(f"no reader knows this file (tried {kinds})")
        else:
            skipped.append(path.name)
    _refuse_unknown(wanted, offered)
    if all(run.model is None and run.name is None for run in ledger.runs):
        hints = "".join(f". {note}" for note in dict.fromkeys(ledger.notes))
        raise VotesackError(f"{listed(map(str, paths))}: no answers were found (tried {kinds}){hints}")
    if unused_names:
        raise VotesackError(f"names: no answers were read from {listed(map(str, unused_names))}")
    if skipped:
        ledger.notes.append(f"Skipped files that no reader knows: {listed(skipped)}.")


def _files(paths: Sequence[Path], is_ours: Callable[[Path], bool]) -> list[Path]:
    """Each once, however many of the paths lead to it."""
    found: dict[Path, Path] = {}
    for given in paths:
        with reading(given):
            given.stat()
            for path in _files_under(given) if given.is_dir() else [given]:
                if path == given or not is_ours(path):
                    found.setdefault(path.resolve(), path)
    return list(found.values())


def _files_under(folder: Path) -> Iterator[Path]:
    """Without hidden files, and the lock files of spreadsheets."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$")))
        yield from filter(Path.is_file, paths)


def _nearest(path: Path, named_paths: Mapping[Path, Path]) -> Path | None:
    """The file itself, or the innermost folder around it, among those that the user named."""
    outward = map(Path.resolve, [path, *path.absolute().parents] if named_paths else [])
    return next(filter(None, map(named_paths.get, outward)), None)


def _reader_of(file: LogFile, readers: Sequence[Reader]) -> Reader | None:
    """What one reader cannot parse may be another's, as JSON Lines under the name .json are."""
    faults = []
    for reader in sorted(readers, key=lambda reader: reader.generic):
        try:
            with _faults_worded(file, reader):
                if reader.claims(file):
                    return reader
        except VotesackError as fault:
            faults.append(str(fault))
        finally:
            file.place = ""
    if faults:
        raise VotesackError(faults[0])
    return None


def _read(file: LogFile, reader: Reader, ledger: Ledger, name: str | None) -> bool:
    """Whether the name was used."""
    models, replies = set[str | None](), _Replies(file.path, reader)
    with _faults_worded(file, reader):
        for turn, entries in enumerate(reader.read_columns(file)):
            file.place = ""
            # A file of failed requests may not say whose they are.
            is_named = name and (entries.member is not None or any(entries.failed or ()))
            if is_named:
                models.add(entries.member)
            if len(models) > 1:
                held = listed(sorted(map(str, models)))
                raise file.mistake(f"it holds {held}, so `names` cannot name its member")
            ledger.add(entries, file.path, name if is_named else None, partial(replies.of_run, turn))
    ledger.notes += map(printable, file.notes)
    return bool(models)


@dataclass
class _Replies:
    """Only a scored pool needs the whole replies, and they can run to gigabytes; so they are read again."""

    path: Path
    reader: Reader

    def of_run(self, turn: int) -> Sequence[Any]:
        return self._by_run[turn]

    @cached_property
    def _by_run(self) -> list[Sequence[Any]]:
        file = DiskFile(self.path)
        with _faults_worded(file, self.reader):
            return [entries.replies or () for entries in self.reader.read_columns(file)]


@contextmanager
def _faults_worded(file: LogFile, reader: Reader) -> Iterator[None]:
    try:
        yield
    except VotesackError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"{quoted(error.args[0])} is missing" if isinstance(error, KeyError) else str(error)
        raise file.mistake(f"it is not as the reader {reader.kind!r} expects: {problem}") from error


def _refuse_unknown(wanted: set[tuple[str, str]], offered: set[tuple[str, str]]) -> None:
    if unknown := wanted - offered:
        option, name = min(unknown)
        known = listed(sorted(own for its_option, own in offered if its_option == option), 100) or "none"
        raise VotesackError(f"reader.{option}: there is no {option} {quoted(name)}; the logs have {known}")
