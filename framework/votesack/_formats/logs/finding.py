"""Finds the logs under some paths, and a reader for each."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from votesack._formats.logs.file import DiskFile
from votesack._formats.logs.joining import Ledger
from votesack._formats.reading import reading
from votesack._interfaces.reader import LogFile, Reader
from votesack._plugin.errors import VotesackError, listed, printable, quoted


def read_logs(paths: Sequence[Path], readers: Sequence[Reader], is_ours: Callable[[Path], bool]) -> Ledger:
    """`is_ours` tells the prices and earlier output, which may lie among the logs."""
    ledger, seen, skipped = Ledger(), set[Path](), []
    kinds = listed(reader.kind for reader in readers)
    for given in paths:
        with reading(given):
            given.stat()
            found = [path for path in _files_under(given) if not is_ours(path)] if given.is_dir() else [given]
        for path in found:
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            file = DiskFile(path)
            if _read(file, readers, ledger):
                continue
            if path == given:
                raise file.mistake(f"no reader knows this file (tried {kinds})")
            skipped.append(path.name)
    if not ledger.answers:
        hints = "".join(f". {note}" for note in ledger.notes)
        raise VotesackError(f"{listed(map(str, paths))}: no answers were found (tried {kinds}){hints}")
    if skipped:
        ledger.notes.append(f"Skipped files that no reader knows: {listed(skipped)}.")
    return ledger


def _files_under(folder: Path) -> Iterator[Path]:
    """Without hidden files, and the lock files of spreadsheets."""

    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith((".", "~$")))
        yield from filter(Path.is_file, paths)


def _read(file: LogFile, readers: Sequence[Reader], ledger: Ledger) -> bool:
    """Whether a reader claimed the file."""
    for reader in sorted(readers, key=lambda reader: reader.generic):
        try:
            claimed = reader.claims(file)
            file.place = ""
            if claimed:
                for entry in reader.read(file):
                    ledger.add(entry, file)
                ledger.notes += map(printable, file.notes)
                return True
        except VotesackError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            problem = f"{quoted(error.args[0])} is missing" if isinstance(error, KeyError) else str(error)
            raise file.mistake(f"it is not as the reader {reader.kind!r} expects: {problem}") from error
    return False
