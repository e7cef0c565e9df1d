"""Written files: whole or not at all, and with users' text kept as text.

An output replaces only a file of its own kind, as told by the contents.
"""

import csv
import io
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from votesack.data import limits
from votesack.data.text import ID_TITLE, fold
from votesack.data.types import Floats
from votesack.errors import printable
from votesack.io.files import digest_of_stream, file_mistake, reading

CACHE = "calls.sqlite"
_FORMULA_SIGNS = ("=", "+", "-", "@")
_GUARD = "\u200b"
_PRIVATE = 0o600
# Enough to spread the cost of a frame, without a second copy of a large table.
_CELLS_AT_ONCE = 500_000
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d\s.,e]*\]")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_mistake(path, f"cannot write it: {error.strerror or error}") from None


def rewound(content: str | bytes | IO[bytes]) -> IO[bytes]:
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    if isinstance(content, bytes):
        return io.BytesIO(content)
    content.seek(0)
    return content


def make_private(path: Path) -> None:
    """Create a file that only its owner can read, or restrict an existing one that everybody can."""
    # An existing file is not opened, since closing it would drop this process's locks on it.
    with suppress(FileExistsError):
        path.touch(_PRIVATE, exist_ok=False)
    # Only its owner may, and some disks have no modes.
    with suppress(OSError):
        if stat.S_ISREG(mode := path.stat().st_mode) and mode & stat.S_IROTH:
            path.chmod(_PRIVATE)


def write_atomically(path: Path, content: str | bytes | IO[bytes], *, is_private: bool = False) -> None:
    """A reader, or a crash, sees the old file or the new one, never a part."""
    source = rewound(content)
    with writing(path):
        earlier = path.stat() if path.exists() else None
        if earlier and not stat.S_ISREG(earlier.st_mode):
            # A pipe or a device is written to, never replaced.
            with path.open("wb") as stream:
                shutil.copyfileobj(source, stream)
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.part")
        try:
            if is_private:
                make_private(draft)
            with draft.open("wb") as stream:
                if earlier and not (is_private and earlier.st_mode & stat.S_IROTH):
                    _inherit(draft, earlier)
                shutil.copyfileobj(source, stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()


def _inherit(draft: Path, earlier: os.stat_result) -> None:
    if hasattr(os, "chown"):
        # Only root may give a file away.
        with suppress(OSError):
            os.chown(draft, earlier.st_uid, earlier.st_gid)
    draft.chmod(stat.S_IMODE(earlier.st_mode))


def readable_json(document: object) -> str:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(document, indent=2, ensure_ascii=False)
    return _LIST_OF_NUMBERS.sub(lambda found: f"[{' '.join(found[0][1:-1].split())}]", text) + "\n"


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def storable(text: str) -> str:
    """The text with control characters spelt out, other than tabs and line ends."""
    if text.isprintable() or text.replace("\n", "").isprintable():
        return text
    lines = re.split(r"\r\n?|\n", text.encode(errors="backslashreplace").decode())
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)


def guarded(text: str) -> str:
    """A zero-width space stops a formula, and reading trims it."""
    return _GUARD + text if _is_formula(text) else text


def unguarded(cell: Any) -> Any:
    """The cell without its guard, for one that is read whole, and so is not trimmed."""
    return cell.removeprefix(_GUARD) if isinstance(cell, str) else cell


def lossless_csv(columns: Mapping[str, list[str] | Floats]) -> bytes:
    """CSV that reads back exactly, for numbers and for trimmed `storable` text."""
    import polars as pl

    def inert(cells: Collection[str]) -> list[str | None]:
        odd = {cell: guarded(cell) or None for cell in set(cells) if not cell or cell[0] in _FORMULA_SIGNS}
        return list(map(odd.get, cells, cells))

    def series(title: str | None, cells: list[str] | Floats) -> pl.Series:
        if isinstance(cells, list):
            return pl.Series(title, inert(cells), pl.String)
        return pl.Series(title, cells, nan_to_null=True)

    content, titles = io.BytesIO(), inert(columns)
    step = max(1, _CELLS_AT_ONCE // len(columns))
    for start in range(0, len(next(iter(columns.values()))), step):
        parts = (cells[start : start + step] for cells in columns.values())
        pl.DataFrame(list(map(series, titles, parts))).write_csv(content, include_header=not start)
    return content.getvalue()


def is_inert(text: str) -> bool:
    return _inert(text) == text


def _inert(cell: object) -> object:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    if isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if _is_formula(text) else text


def _is_formula(text: str) -> bool:
    # A sign alone, or a plain number, is no formula.
    return text.lstrip().startswith(_FORMULA_SIGNS) and len(text) > 1 and not _NUMBER.fullmatch(text)


class Output(NamedTuple):
    """A kind of file that we write."""

    name: str
    recognises: Callable[[bytes], object]
    is_private: bool = False
    """Whether it may hold users' text."""

    def check(self, path: Path, *inputs: Path | None) -> None:
        """Refuse a path that holds anything else. Call it before the work too, so that none is wasted."""
        with reading(path):
            if path.is_dir():
                raise file_mistake(path, "it is a folder; name a file")
            if not path.is_file():
                return
            if any(given and given.exists() and path.samefile(given) for given in inputs):
                raise file_mistake(path, "it is also an input, and would be overwritten")
            with path.open("rb") as stream:
                content = stream.read(limits.ENSEMBLE_BYTES.most)
        with suppress(ValueError, RecursionError, csv.Error):
            if not content.strip() or self.recognises(content):
                return
        raise file_mistake(path, f"it exists, and is not {self.name}; move it, or name another file")

    def write(self, path: Path, content: str | bytes | IO[bytes]) -> None:
        self.check(path)
        write_atomically(path, content, is_private=self.is_private)


def _is_ensemble(content: bytes) -> bool:
    return isinstance(document := json.loads(content), dict) and {"members", "rule"} <= document.keys()


def _has_header(content: bytes, pattern: str) -> bool:
    """Whether a table's titles are some ids, and then those of the pattern."""
    titles = next(csv.reader([content.partition(b"\n")[0].decode("utf-8-sig")]))
    while titles and (ID_TITLE.fullmatch(fold(titles[0])) or not titles[0]):
        del titles[0]
    return bool(re.fullmatch(pattern, ",".join(title.replace(",", " ") for title in titles)))


def _is_summary(content: bytes) -> bool:
    """Whether it is a summary in CSV, Markdown or LaTeX, with no other text before or after it."""
    caption = "(?:Over seeds|Over pools|Methods by pools): .*\n"
    markdown = rf"(?:{caption}\n(?:\|.*\n)+\n)+(?:- .*\n)*"
    latex = rf"(?:%.*\n)*(?:\\begin.table.\n\\centering\n\\caption.{caption}(?:.*\n)*?\\end.table.\n+)+"
    table = r".*,higher_is_better,(?:standing,)?baseline\n(?s:.*)"
    return bool(re.fullmatch(rf"(?>{markdown}|{latex}|{table})\s*", content.decode()))


_TRACED = r"(,confidence,deferred,asked,cost)?(,p_[^,]*)*(,member)?(,problems)?"
ENSEMBLE = Output("a saved ensemble", _is_ensemble)
PREDICTIONS = Output(
    "a table of predictions", lambda content: _has_header(content, f"prediction{_TRACED}"), is_private=True
)
POINTS = PREDICTIONS._replace(recognises=lambda content: _has_header(content, f"x,y{_TRACED}"))
TRUTHS = Output(
    "a table of inferred truths",
    lambda content: _has_header(content, "label,confidence,known,label_next"),
    is_private=True,
)
LABELS = Output(
    "a table of labels",
    lambda content: _has_header(content, "label,member,confidence,cost,problem"),
    is_private=True,
)
SUMMARY = Output("an experiment's summary", _is_summary)
REPORT = Output("a report", lambda content: " · votesack</title>".encode() in content)
# Matplotlib signs each of its formats. A paper that only includes such a plot has another producer.
PLOT = Output(
    "a plot",
    re.compile(rb"Software\0Matplotlib|<dc:title>Matplotlib|\A%PDF-1.4(?s:.*)/Producer\s\(Matplotlib").search,
)
# A full disk may have left less than one line.
LOG = Output(
    "a log of decisions",
    lambda content: b'"decision":' in content or (content[:1] == b"{" and b"}\n" not in content),
)


class PoolFolder:
    """Where members.csv and votes.csv go. Votes can be expensive, so a receipt holds their digests.

    Call `check` before the work, so that none is wasted.
    """

    def __init__(self, folder: Path, *, is_recording: bool = False) -> None:
        self._foreign_cache = None if is_recording else folder / CACHE
        self.members, self.votes = folder / "members.csv", folder / "votes.csv"
        self._receipt = folder / ".votesack-pool"

    def holds(self, path: Path) -> bool:
        return path.resolve() in (self.members.resolve(), self.votes.resolve())

    def check(self) -> list[str]:
        """The digests of the files that exist. Each must be one that we wrote, unedited."""
        with reading(self._receipt):
            if self._foreign_cache and self._foreign_cache.exists():
                raise file_mistake(self.votes.parent, "it holds a recording; name another folder")
            ours = self._receipt.read_text("utf-8").split() if self._receipt.exists() else []
        digests: list[str] = []
        for path in (self.members, self.votes):
            digests += digests_of([path])
            if not set(digests) <= set(ours):
                problem = "votesack did not write it, or it was edited since; move it, or name another folder"
                raise file_mistake(path, problem)
        return digests

    def write(self, members: bytes, votes: bytes | IO[bytes]) -> None:
        files = {self.votes: rewound(votes), self.members: rewound(members)}
        # The old digests stay, so that a crash between these writes leaves both files replaceable.
        digests = [*self.check(), *map(digest_of_stream, files.values())]
        write_atomically(self._receipt, "\n".join([*digests, ""]))
        for path, content in files.items():
            write_atomically(path, content, is_private=path == self.votes)


def digests_of(paths: Iterable[Path]) -> list[str]:
    """The SHA-256 digests of those of the files that exist."""
    digests = []
    for path in paths:
        with reading(path), suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as stream:
            digests.append(digest_of_stream(stream))
    return digests
