"""Files that may be packed. The limits hold for what they unpack to."""

import gzip
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from votesack._data import limits
from votesack._plugin.errors import VotesackError, printable


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def plain_name(path: Path) -> Path:
    return Path(path.stem if is_gzipped(path) else path.name)


def open_bytes(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if is_gzipped(path) else path.open("rb")


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def unpacked_size(path: Path, name: str) -> int:
    """By unpacking, since the size that gzip states wraps at 4 GB and covers only the last part."""
    size = path.stat().st_size
    limits.FILE_BYTES.check(size, name)
    if is_gzipped(path):
        size = 0
        with open_bytes(path) as stream:
            while chunk := stream.read(2**22):
                size += len(chunk)
                limits.UNPACKED_BYTES.check(size, name)
    return size


def zip_parts(path: Path, name: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    """Names and contents. Of parts that share a name, the last one counts."""
    if sys.version_info >= (3, 14):
        from zipfile import ZipFile
    else:
        from backports.zstd.zipfile import ZipFile

    try:
        with ZipFile(path) as archive:
            parts = {part.filename: part for part in archive.infolist() if wanted(part.filename)}
            limits.FILE_BYTES.check(sum(part.file_size for part in parts.values()), name)
            for title, part in parts.items():
                limits.JSON_BYTES.check(part.file_size, name)
                with archive.open(part) as stream:
                    # In small reads, or a part that understates its size would be unpacked whole.
                    yield title, b"".join(iter(lambda: stream.read(4096), b""))
    except (VotesackError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        # Damage surfaces as whatever the zip parser or a decompressor happens to raise.
        raise VotesackError(f"{name}: it is not a readable zip archive ({printable(str(error))})") from None
