"""Finds the logs under some paths, and a reader for each."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from votesack._formats.logs.file import DiskFile
from votesack._formats.logs.ledger import Ledger
from votesack._formats.reading import reading
from votesack._interfaces.reader import LogFile, Reader
from votesack._plugin.errors import VotesackError, listed, printable, quoted


def read_logs(
    paths: Sequence[Path],
    readers: Sequence[Reader],
    names: Mapping[Path, str],
    is_ours: Callable[[Path], bool],
) -> Ledger:
    """`names` are the user's, by file or folder. `is_ours` tells the prices and earlier output."""
    ledger, skipped = Ledger(), []
    wanted, offered, unused_names = set[tuple[str, str]](), set[tuple[str, str]](), dict(names)
    kinds = listed(reader.kind for reader in readers)
    for path in _files(paths, is_ours):
        file = DiskFile(path)
        if reader := _reader_of(file, readers):
            named = _nearest(path, names)
            if _read(file, reader, ledger, names[named] if named else None) and named:
                unused_names.pop(named, None)
            wanted |= file.wanted
            offered |= file.offered
        elif path in paths:
            raise file.mistake(f"no reader knows this file (tried {kinds})")
        else:
            skipped.append(path.name)
    _refuse_unknown(wanted, offered)
    if all(run.model is None for run in ledger.runs):
        hints = "".join(f". {note}" for note in dict.fromkeys(ledger.notes))
        raise VotesackError(f"{listed(map(str, paths))}: no answers were found (tried {kinds}){hints}")
    if unused_names:
        raise VotesackError(f"names: no answers were read from {listed(map(str, unused_names))}")
    if skipped:
        ledger.notes.append(f"Skipped files that no reader knows: {listed(skipped)}.")
    return ledger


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


def _nearest(path: Path, named: Mapping[Path, str]) -> Path | None:
    """The file itself, or the innermost folder around it, among those that the user named."""
    outward = [path, *path.absolute().parents] if named else []
    return next((own for place in outward for own in named if own.resolve() == place.resolve()), None)


def _reader_of(file: LogFile, readers: Sequence[Reader]) -> Reader | None:
    """What one reader cannot parse may be another's, as JSON Lines under the name .json are."""
    faults = []
    for reader in sorted(readers, key=lambda reader: reader.generic):
        try:
            with _faults_worded(file, reader):
                if reader.claims(file):
                    return reader
        except VotesackError as fault:
            faults.append(fault)
        finally:
            file.place = ""
    if faults:
        raise faults[0]
    return None


def _read(file: LogFile, reader: Reader, ledger: Ledger, name: str | None) -> bool:
    """Whether the file held a member's answers."""
    members = set[str]()
    with _faults_worded(file, reader):
        for turn, entries in enumerate(reader.read_columns(file)):
            file.place = ""
            # A file of failed requests may not say whose they are.
            if name and (entries.member is not None or any(entries.failed or ())):
                members.add(entries.member or name)
                if len(members) > 1:
                    raise file.mistake(
                        f"it holds {listed(sorted(members))}, so `names` cannot name its member"
                    )
                entries = replace(entries, member=name, setup=replace(entries.setup, settings={}))
            ledger.add(entries, file.path, partial(_replies, file.path, reader, turn))
    ledger.notes += map(printable, file.notes)
    return bool(members)


def _replies(path: Path, reader: Reader, turn: int) -> Sequence[Any]:
    """Only a scored pool needs the whole replies, and they can run to gigabytes; so they are read again."""
    file = DiskFile(path)
    with _faults_worded(file, reader):
        (entries,) = islice(reader.read_columns(file), turn, turn + 1)
    return entries.replies or entries.labels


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
    by_option = defaultdict(list)
    for option, name in sorted(offered):
        by_option[option].append(name)
    for option, name in sorted(wanted - offered):
        known = listed(by_option[option], 100) or "none"
        raise VotesackError(f"reader.{option}: there is no {option} {quoted(name)}; the logs have {known}")
