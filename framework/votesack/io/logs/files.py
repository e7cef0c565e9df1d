"""The logs on disk: which files there are, and which reader reads each into the ledger."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from votesack.data import limits
from votesack.data.pool import Reading
from votesack.data.sheet import Expected, Sheet
from votesack.data.text import words
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.files import UserFile, parsed_json, reading, record_in
from votesack.io.layout import members_in
from votesack.io.logs.ledger import Ledger
from votesack.io.table import open_table
from votesack.plugin.reader import Entries, LogFile, Reader

_RECORDS = Expected("answers", (), limits.LOGGED_ANSWERS)
# More characters than any file has blanks before its first bracket.
_OPENING = 1024
# Counting a file's lines takes a tenth as long as reading it, so only a long one is counted ahead.
_LINES_BEFORE_COUNTING = 100_000


class DiskFile(UserFile, LogFile):
    """A log for a reader. `wanted` and `offered` gather the (option, name) pairs that `offers` has seen."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.place = ""
        self.notes = []
        self.wanted: set[tuple[str, str]] = set()
        self.offered: set[tuple[str, str]] = set()

    @cached_property
    def _document(self) -> Any:
        with reading(self.path), self.open_text() as stream:
            limits.JSON_BYTES.check(self.size, self.name)
            return parsed_json(stream.read(), self.name)

    def document(self) -> Any:
        return self._document

    def records(self) -> Iterator[dict[str, Any]]:
        with reading(self.path), self.open_text() as stream:
            if stream.read(_OPENING).lstrip().startswith("["):
                for number, item in enumerate(self._document, 1):
                    self.place = f"item {number}"
                    if not isinstance(item, dict):
                        raise self.mistake(f"it should be an object, not {quoted(item)}")
                    yield item
            else:
                stream.seek(0)
                for number, line in enumerate(self.lines(stream), 1):
                    if number == _LINES_BEFORE_COUNTING:
                        self.refuse_oversize(_RECORDS, 1)
                    if (record := record_in(line, f"{self.name}, line {number}")) is not None:
                        self.place = f"line {number}"
                        yield record
        self.place = ""

    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        with reading(self.path):
            for title, content in self.zip_parts(wanted):
                self.place = title
                yield parsed_json(content.decode(), self.where)
        self.place = ""

    def table(self, titles: Iterable[str]) -> Sheet:
        with open_table(self.path, _expecting(set(titles))) as table:
            return table.sheet()

    def header(self, titles: Iterable[str]) -> list[str]:
        with open_table(self.path, _expecting(set(titles))) as table:
            return table.header.titles

    def answer_columns(self) -> list[str]:
        return members_in(self.path, Reading(), may_be_scored=True)[0]

    def beside(self, name: str) -> LogFile | None:
        path = self.path.with_name(name)
        return DiskFile(path) if path.is_file() else None

    def offers(self, option: str, wanted: Collection[str] | str | None, names: Collection[str]) -> bool:
        asked = (
            set(map(str.strip, wanted.split(","))) - {""} if isinstance(wanted, str) else set(wanted or ())
        )
        self.wanted.update((option, name) for name in asked)
        self.offered.update((option, name) for name in names)
        return not asked or not asked.isdisjoint(names)


def _expecting(titles: set[str]) -> Expected:
    return Expected("votes", titles, limits.LOGGED_CELLS, whole=set(map(words, titles)))


def read_logs(
    ledger: Ledger,
    paths: Sequence[Path],
    readers: Sequence[Reader],
    names: Mapping[Path, str],
    is_ours: Callable[[Path], bool],
) -> None:
    """Fills the ledger. `names` are the user's, by path; `is_ours` tells the prices and earlier output."""
    wanted, offered = set[tuple[str, str]](), set[tuple[str, str]]()
    named_paths = {path.resolve(): path for path in names}
    unused_names = dict(names)
    skipped = []
    kinds = listed(reader.kind for reader in readers)
    for path in _files(paths, is_ours):
        file = DiskFile(path)
        if reader := _reader_of(file, readers):
            # The file's own name counts first, and then that of the innermost folder around it.
            outward = map(Path.resolve, [path, *path.absolute().parents] if names else [])
            named = next(filter(None, map(named_paths.get, outward)), None)
            if _read(file, reader, ledger, names[named] if named else None) and named:
                unused_names.pop(named, None)
            wanted |= file.wanted
            offered |= file.offered
        elif path in paths:
            raise file.mistake(f"no reader knows this file (tried {kinds})")
        else:
            skipped.append(path.name)

    if unknown := wanted - offered:
        option, name = min(unknown)
        known = listed(sorted(offer for of, offer in offered if of == option), 100) or "none"
        raise VotesackError(f"reader.{option}: there is no {option} {quoted(name)}; the logs have {known}")
    if all(run.model is None and run.name is None for run in ledger.runs):
        hints = "".join(f". {note}" for note in dict.fromkeys(ledger.notes))
        raise VotesackError(f"{listed(map(str, paths))}: no answers were found (tried {kinds}){hints}")
    if unused_names:
        raise VotesackError(f"names: no answers were read from {listed(map(str, unused_names))}")
    if skipped:
        ledger.notes.append(f"Skipped files that no reader knows: {listed(skipped)}.")


def _files(paths: Sequence[Path], is_ours: Callable[[Path], bool]) -> list[Path]:
    """Each file once, however many of the paths lead to it."""
    found: dict[Path, Path] = {}
    for given in paths:
        with reading(given):
            given.stat()
            for path in _files_under(given) if given.is_dir() else [given]:
                if path == given or not is_ours(path):
                    found.setdefault(path.resolve(), path)
    return list(found.values())


def _files_under(folder: Path) -> Iterator[Path]:
    """A folder's files and then its subfolders', without hidden ones and the lock files of spreadsheets."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    yield from (path for path in paths if path.is_file() and not path.name.startswith("~$"))
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            yield from _files_under(path)


def _reader_of(file: LogFile, readers: Sequence[Reader]) -> Reader | None:
    """The first to claim the file. What one cannot parse may be another's, such as JSON Lines named .json."""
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
    """Adds a file's runs to the ledger. Returns whether the user's `name` went to a member."""
    path = file.path

    @cache
    def replies_by_run() -> list[Sequence[Any]]:
        # Only a scored pool needs the whole replies, and they can run to gigabytes; so they are read again.
        with _faults_worded(again := DiskFile(path), reader):
            return [entries.replies or () for entries in _columns(again, reader)]

    models = set[str | None]()
    with _faults_worded(file, reader):
        for turn, entries in enumerate(_columns(file, reader)):
            file.place = ""
            # A file of failed requests may not say whose they are.
            if is_named := name and (entries.member is not None or any(entries.failed or ())):
                models.add(entries.member)
            if len(models) > 1:
                held = listed(sorted(map(str, models)))
                raise file.mistake(f"it holds {held}, so `names` cannot name its member")
            replies = partial(lambda turn: replies_by_run()[turn], turn)
            ledger.add(entries, path, name if is_named else None, replies)
    ledger.notes += map(printable, file.notes)
    return bool(models)


def _columns(file: LogFile, reader: Reader) -> Iterable[Entries]:
    """The reader's columns. A subclass that edits the entries in `read` is not bypassed by its base's."""
    nearest = next(vars(cls) for cls in type(reader).__mro__ if vars(cls).keys() & {"read", "read_columns"})
    return reader.read_columns(file) if "read_columns" in nearest else Reader.read_columns(reader, file)


@contextmanager
def _faults_worded(file: LogFile, reader: Reader) -> Iterator[None]:
    """Turns what a reader raises on an unexpected record into an error that gives the file and the place."""
    try:
        yield
    except VotesackError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"{quoted(error.args[0])} is missing" if isinstance(error, KeyError) else str(error)
        raise file.mistake(f"it is not as the reader {reader.kind!r} expects: {problem}") from error
