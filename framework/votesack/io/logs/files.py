"""The logs on disk: which files there are, and which reader reads each into the ledger."""

import os
import re
import signal
import struct
import sys
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import takewhile
from multiprocessing import get_context
from pathlib import Path
from typing import IO, Any, cast

if sys.version_info >= (3, 14):
    import zipfile

    from compression import zstd
else:
    from backports import zstd
    from backports.zstd import zipfile

from votesack.data import limits
from votesack.data.pool import Reading
from votesack.data.sheet import Expected, Sheet
from votesack.data.text import words
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.forks import end_with, spare_cores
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
# The objects that are parsed from so many characters stay in the processor's cache, which halves the time.
_SECTION = 2**16
# A later section opens with this key, so that a repeat of the real one shows.
_CONTINUED = "(continued)"
# Forks pay off from this many bytes of logs. More of them would only wait for the ledger.
_BYTES_WORTH_FORKS = 2**23
_MOST_FORKS = 4
_DECOMPRESSORS: dict[int, Callable[[], Any]] = {
    zipfile.ZIP_DEFLATED: partial(zlib.decompressobj, -zlib.MAX_WBITS),
    zipfile.ZIP_ZSTANDARD: zstd.ZstdDecompressor,
}
# The header before a part's data. It ends with the lengths of the name and the extra field that follow it.
_PART_HEADER = struct.Struct("<26xHH")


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

    @cached_property
    def _archive(self) -> zipfile.ZipFile:
        """It closes when it is let go."""
        return zipfile.ZipFile(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_document", "_archive")}

    def document(self) -> Any:
        return self._document

    def sections(self, key: str, item_start: str) -> Iterator[Any]:
        """A section that ends inside a text or a nested value is not valid JSON, so a wrong cut shows."""
        between_items = re.compile(rf"\}},\s*(?={item_start})")
        opening = ""
        pending: list[str] = []
        taken = 0
        is_repeated = False

        def section_to(end: str) -> Any:
            nonlocal is_repeated
            section = parsed_json("".join([opening, *pending, end]), self.name)
            if not opening:
                return section
            is_repeated |= key in section
            return {key: section.pop(_CONTINUED), **section}

        with reading(self.path), self.open_text() as stream, suppress(VotesackError):
            limits.JSON_BYTES.check(self.size, self.name)
            while text := stream.read(_SECTION):
                if cut := between_items.search(text):
                    section = section_to(text[: cut.start()] + "}]}")
                    if is_repeated or list(section)[-1] != key:
                        break
                    taken += len(section[key])
                    yield section
                    opening, pending, text = f'{{"{_CONTINUED}": [', [], text[cut.end() :]
                pending.append(text)
            if taken and not text and (section := section_to("")) and not is_repeated:
                yield section
                return
        if is_repeated:
            raise self.mistake(f"the key {quoted(key)} appears twice")
        # The rest comes from the whole document, which also reports any fault at its true place.
        yield self._document | {key: self._document[key][taken:]} if taken else self._document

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
        with reading(self.path), self.unzipping("zip archive"):
            # Of parts that share a name, the last one counts.
            parts = {part.filename: part for part in self._archive.infolist() if wanted(part.filename)}
            limits.FILE_BYTES.check(sum(part.file_size for part in parts.values()), self.name)
            for self.place, part in parts.items():
                limits.JSON_BYTES.check(part.file_size, self.name)
                yield parsed_json(_unzipped(self._archive, part).decode(), self.where)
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


def _unzipped(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> bytes:
    """A part's content. Opening a small part takes far longer than unpacking it, so that is tried first."""
    stream = cast(IO[bytes], archive.fp)
    with suppress(KeyError, struct.error, zlib.error, zstd.ZstdError):
        decompressor = _DECOMPRESSORS[part.compress_type]()
        stream.seek(part.header_offset)
        stream.read(sum(_PART_HEADER.unpack(stream.read(_PART_HEADER.size))))
        packed = stream.read(min(part.compress_size, limits.JSON_BYTES.most))
        content: bytes = decompressor.decompress(packed, part.file_size + 1)
        if zlib.crc32(content) == part.CRC:
            return content
    with archive.open(part) as stream:
        # In small reads, or a part that understates its size would be unpacked whole.
        return b"".join(iter(lambda: stream.read(4096), b""))


@dataclass
class _Log:
    """A file, the reader that claims it, and its runs. Each comes with whether it has whole replies."""

    file: DiskFile
    reader: Reader | None
    runs: Iterable[tuple[Entries, bool]]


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
    with closing(_logs(_files(paths, is_ours), sorted(readers, key=lambda reader: reader.generic))) as logs:
        for log in logs:
            path = log.file.path
            if log.reader:
                # The file's own name counts first, and then that of the innermost folder around it.
                outward = map(Path.resolve, [path, *path.absolute().parents] if names else [])
                named = next(filter(None, map(named_paths.get, outward)), None)
                if _add(log, log.reader, ledger, names[named] if named else None) and named:
                    unused_names.pop(named, None)
                wanted |= log.file.wanted
                offered |= log.file.offered
            elif path in paths:
                raise log.file.mistake(f"no reader knows this file (tried {kinds})")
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


def _logs(paths: Sequence[Path], readers: Sequence[Reader]) -> Generator[_Log, None, None]:
    """Each file's log, in order. Forks read ahead, and whatever they fail on is read again here."""
    forks = min(spare_cores() + 1, _MOST_FORKS, len(paths))
    in_forks = list(takewhile(lambda reader: reader.survives_fork, readers))
    # Members' logs tend to have the same ids and prompts.
    split = lru_cache(maxsize=8)(lambda text: text.split("\0"))
    ahead = deque[Future[_Log]]()
    with ExitStack() as stack:
        if forks > 1 and sum(path.stat().st_size for path in paths) >= _BYTES_WORTH_FORKS:
            # Python warns of the idle threads of native libraries too, which the readers do not use.
            with suppress(OSError, RuntimeError), warnings.catch_warnings(action="ignore"):
                workers = ProcessPoolExecutor(forks, get_context("fork"), _start_fork, (os.getpid(),))
                stack.callback(workers.shutdown, cancel_futures=True)
                ahead += (workers.submit(_read_whole, path, in_forks) for path in paths)
        for path in paths:
            future = ahead.popleft() if ahead else None
            if future and not future.exception() and future.result().reader:
                yield _with_texts(future.result(), lambda own: split(own) if isinstance(own, str) else own)
            else:
                yield _opened(path, readers)


def _start_fork(parent: int) -> None:
    # Ctrl-C ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    end_with(parent)


def _opened(path: Path, readers: Sequence[Reader]) -> _Log:
    """The log, with runs that are read as they are asked for."""
    file = DiskFile(path)
    reader = _reader_of(file, readers)
    return _Log(file, reader, _runs(file, reader) if reader else ())


def _read_whole(path: Path, readers: Sequence[Reader]) -> _Log:
    return _with_texts(_opened(path, readers), _joined)


def _with_texts(log: _Log, converted: Callable[[Any], Any]) -> _Log:
    """The log with its ids, places, questions and inputs converted, column by column."""

    def of_run(run: Entries) -> Entries:
        columns = {name: converted(getattr(run, name)) for name in ("examples", "places", "questions")}
        return replace(run, **columns, inputs={name: converted(cells) for name, cells in run.inputs.items()})

    return replace(log, runs=[(of_run(run), has_replies) for run, has_replies in log.runs])


def _joined(cells: Any) -> Any:
    """Texts as one, which passes between processes five times as quickly. Other cells stay as they are."""
    with suppress(TypeError):
        if (text := "\0".join(cells)).count("\0") == len(cells) - 1:
            return text
    return cells


def _runs(file: LogFile, reader: Reader) -> Iterator[tuple[Entries, bool]]:
    """The runs without their whole replies, which can run to gigabytes. A scored pool reads those again."""
    for entries in _columns(file, reader):
        file.place = ""
        yield replace(entries, replies=None), bool(entries.replies and entries.replies != entries.labels)


def _reader_of(file: LogFile, readers: Sequence[Reader]) -> Reader | None:
    """The first to claim the file. What one cannot parse may be another's, such as JSON Lines named .json."""
    faults = []
    for reader in readers:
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


def _add(log: _Log, reader: Reader, ledger: Ledger, name: str | None) -> bool:
    """Adds a file's runs to the ledger. Returns whether the user's `name` went to a member."""
    file = log.file
    path = file.path

    @cache
    def replies_by_run() -> list[Sequence[Any]]:
        with _faults_worded(again := DiskFile(path), reader):
            return [entries.replies or () for entries in _columns(again, reader)]

    models = set[str | None]()
    with _faults_worded(file, reader):
        for turn, (entries, has_replies) in enumerate(log.runs):
            # A file of failed requests may not say whose they are.
            if is_named := name and (entries.member is not None or any(entries.failed or ())):
                models.add(entries.member)
            if len(models) > 1:
                held = listed(sorted(map(str, models)))
                raise file.mistake(f"it holds {held}, so `names` cannot name its member")
            replies = partial(lambda turn: replies_by_run()[turn], turn) if has_replies else None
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
