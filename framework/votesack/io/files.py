"""Reads users' files, packed or not, as lines, JSON or configs: within the limits, and with clear errors."""

import gzip
import hashlib
import io
import json
import os
import tomllib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, BinaryIO, TextIO, cast

from pydantic_core import from_json

from votesack.config import with_overrides
from votesack.data import limits
from votesack.data.sheet import HEADER_WITHIN, Expected
from votesack.errors import VotesackError, printable, quoted

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def file_mistake(path: str | os.PathLike[str], problem: str) -> VotesackError:
    return VotesackError(f"{printable(str(path))}: {problem}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while a user's file is read into an error that names the file."""
    if "\0" in str(path):
        raise file_mistake(path, "this is not a file name")
    try:
        yield
    except OSError as error:
        raise file_mistake(path, f"cannot read it: {error.strerror or error}") from None
    except (EOFError, zlib.error):
        raise file_mistake(path, "cannot unpack it: it is damaged or cut short") from None
    except UnicodeDecodeError:
        raise file_mistake(path, "it is not UTF-8 text; save it with the encoding UTF-8") from None


class UserFile:
    """A file that may be gzipped, held to the limits. `name` is for messages, and `suffix` has no `.gz`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = printable(str(path))
        self.is_gzipped = path.suffix.lower() == ".gz"
        plain = Path(path.stem) if self.is_gzipped else path
        self.stem, self.suffix = plain.stem, plain.suffix.lower()

    @cached_property
    def size(self) -> int:
        """Counts the bytes in a gzip file, since the size that it states wraps, and covers one part only."""
        size = self.path.stat().st_size
        limits.FILE_BYTES.check(size, self.name)
        for size in accumulate(map(len, self._chunks())) if self.is_gzipped else ():
            limits.UNPACKED_BYTES.check(size, self.name)
        return size

    def open_text(self) -> TextIO:
        """Refuses a file that is too large."""
        _ = self.size
        return io.TextIOWrapper(self._open(), encoding="utf-8-sig")

    def lines(self, stream: TextIO, *, refuses_nul: bool = True) -> Iterator[str]:
        """The lines of its open text, each with its line end."""
        while line := stream.readline(limits.LINE_LENGTH.most + 1):
            limits.LINE_LENGTH.check(len(line), self.name)
            if refuses_nul and "\0" in line:
                problem = "it holds NUL bytes, so it is not UTF-8 text; save it as CSV in UTF-8"
                raise file_mistake(self.path, problem)
            yield line if line[-1] == "\n" else line + "\n"

    def refuse_oversize(self, expected: Expected, width: int) -> None:
        """Refuse a table with too many lines before it is parsed. Only a large file's are counted."""
        if self.size >= (expected.most_rows(width) + HEADER_WITHIN) * width:
            for ends in accumulate(chunk.count(b"\n") for chunk in self._chunks()):
                expected.check(ends - HEADER_WITHIN, width, self.name)

    @contextmanager
    def unzipping(self, kind: str) -> Iterator[None]:
        """Report a damaged archive, for which a parser or a decompressor may raise any kind of error."""
        try:
            yield
        except (VotesackError, MemoryError, FileNotFoundError, PermissionError):
            raise
        except Exception as error:
            raise file_mistake(self.path, f"it is not a readable {kind} ({printable(str(error))})") from None

    def _open(self) -> BinaryIO:
        return cast(BinaryIO, gzip.open(self.path)) if self.is_gzipped else self.path.open("rb")

    def _chunks(self) -> Iterator[bytes]:
        with self._open() as stream:
            yield from iter(lambda: stream.read(2**22), b"")


def digest_of_stream(stream: IO[bytes]) -> str:
    stream.seek(0)
    return hashlib.file_digest(cast(io.BufferedIOBase, stream), "sha256").hexdigest()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} appears twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parsed_json(text: str, where: str, *, unique_keys: bool = False) -> Any:
    """The value of a JSON text. `unique_keys` refuses a repeated key, as a file that people edit may have."""
    if len(text) > limits.JSON_BRACKETS.most:
        # An empty list is three characters of text, and twenty times that in memory.
        limits.JSON_BRACKETS.check(text.count("[") + text.count("{"), where)
    try:
        # Three times as quick as `json`, but blind to repeated keys, and it refuses half a surrogate pair.
        value = from_json(text, cache_strings="keys")
        if not unique_keys or (isinstance(value, dict) and text.count(":") == len(value)):
            return value
    except (ValueError, TypeError):
        pass
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        problem = str(error).partition(";")[0]
    except RecursionError:
        problem = "it is nested too deeply"
    raise VotesackError(f"{where}: it is not valid JSON ({problem})")


def record_in(line: str, where: str, *, unique_keys: bool = False) -> dict[str, Any] | None:
    """The object on one of JSON Lines; None if the line is empty."""
    # Files that were joined have a byte order mark in the middle.
    if not (text := line.lstrip("\ufeff").strip()):
        return None
    if not isinstance(record := parsed_json(text, where, unique_keys=unique_keys), dict):
        raise VotesackError(f"{where}: it should be an object, not {quoted(record)}")
    return record


def read_config(source: ConfigSource, overrides: Iterable[str]) -> tuple[dict[str, Any], Path]:
    """A config with its overrides applied, and the folder that its paths start from."""
    if isinstance(source, Mapping):
        _check_shape(source, limits.CONFIG_BYTES, "the config")
        document, folder = dict(source), Path()
    else:
        document, folder = read_document(Path(source), limits.CONFIG_BYTES), Path(source).parent
    # Editors read this key to find the schema.
    document.pop("$schema", None)
    return with_overrides(document, overrides), folder


def read_document(path: Path, limit: limits.Limit, syntax: str | None = None) -> dict[str, Any]:
    name = printable(str(path))
    parsers = {".toml": tomllib.loads, ".json": _DECODER.decode, ".yaml": _yaml, ".yml": _yaml}
    parse: Any = parsers.get(syntax := syntax or path.suffix.lower())
    if parse is None:
        raise VotesackError(f"{name}: the name must end in .toml, .yaml, .yml or .json")
    with reading(path), path.open("rb") as stream:
        content = stream.read(limit.most + 1)
        limit.check(len(content), name)
        text = content.decode("utf-8-sig")
    try:
        document = parse(text)
    except RecursionError:
        limits.NESTING.check(limits.NESTING.most + 1, name)
    except ValueError as error:
        problem = printable(" ".join(str(error).split()))
        raise VotesackError(f"{name}: it is not valid {syntax[1:].upper()}: {problem}") from None
    if not isinstance(document, dict):
        raise VotesackError(f"{name}: it should hold a table of keys and values")
    _check_shape(document, limit, name)
    return document


def refuse_newer(document: Mapping[str, Any], newest: int, path: str | os.PathLike[str]) -> None:
    if isinstance(version := document.get("format_version"), int) and version > newest:
        problem = f"it has format {version}, newer than this votesack's {newest}; upgrade votesack"
        raise file_mistake(path, problem)


def _check_shape(document: object, limit: limits.Limit, name: str) -> None:
    """Counts values as bytes, since YAML's aliases can make a small file unfold into a huge one."""
    level = [document]
    values = 0
    for depth in range(limits.NESTING.most + 2):
        containers = [
            node.values() if isinstance(node, Mapping) else node
            for node in level
            if isinstance(node, Mapping | list)
        ]
        if not containers:
            return
        values += sum(map(len, containers))
        limits.NESTING.check(depth + 1, name)
        limit.check(values, f"{name}, with its aliases unfolded")
        level = [value for container in containers for value in container]


def _yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        # YAML 1.2, where `no` is text and 1e-3 is a number. The safe loader builds no objects.
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        # Its own text quotes the line, and a repeated key's values, which may be secrets.
        problem = (error.problem or error.context or "").partition(" with value")[0]
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks))
        raise ValueError(f"{problem} (at line {lines})") from None
    except (YAMLError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(str(error)) from None
