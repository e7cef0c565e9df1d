"""The options that several readers have: which tasks, and which of a log's ways to score an answer."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from votesack import plugin


def pick(file: plugin.LogFile, option: str, wanted: str | None, offered: Sequence[str]) -> str:
    """The one that the reader's option names, or else the first."""
    names = ", ".join(map(repr, offered)) or "none"
    if not offered or (wanted is not None and wanted not in offered):
        raise file.mistake(f"there is no {option}{f' {wanted!r}' if wanted else ''}; the log has {names}")
    if wanted is None and len(offered) > 1:
        note = f"Took the {option} {offered[0]!r} of {names}; `reader.{option}` picks another."
        if note not in file.notes:
            file.notes.append(note)
    return offered[0] if wanted is None else wanted


def pick_for_task(
    file: plugin.LogFile, option: str, wanted: str | None, offered: Sequence[str], task: str
) -> str:
    """As `pick`, where tasks differ in what they offer: it is enough that some task has the one wanted."""
    if file.offers(option, [wanted] if wanted else [], offered):
        return pick(file, option, wanted, offered)
    file.notes.append(f"The task {task!r} has no {option} {wanted!r}, so {offered[0]!r} is taken.")
    return offered[0]


def names_in(option: str | None) -> list[str]:
    """Of an option that takes several, with commas between them."""
    return [name.strip() for name in (option or "").split(",") if name.strip()]


def as_variant(entries: plugin.Entries, task: str, ids: Sequence[Any]) -> plugin.Entries:
    """For `tasks_are_prompts`: the task tells members apart, and not examples."""
    return replace(
        entries,
        examples=ids,
        inputs={name: column for name, column in entries.inputs.items() if name != "task"},
        setup=replace(entries.setup, settings={"task": task, **entries.setup.settings}, invocation=""),
    )


# MERGED The base of readers that work column by column.


class ColumnarReader(plugin.Reader):
    @abstractmethod
    def _columns(self, file: plugin.LogFile) -> Iterator[plugin.Entries]: ...

    def _columns_for_entries(self, file: plugin.LogFile) -> Iterator[plugin.Entries]:
        """A reader may put more into entries than `collect` needs."""
        return self._columns(file)

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        for entries in self._columns_for_entries(file):
            for entry, place in zip(entries, entries.places, strict=True):
                file.place = place if isinstance(place, str) else f"row {place}"
                yield entry

    def read_columns(self, file: plugin.LogFile) -> Iterable[plugin.Entries]:
        # A user's subclass may edit the entries in `read`, and must not be bypassed.
        is_edited = type(self).read is not ColumnarReader.read
        return super().read_columns(file) if is_edited else self._columns(file)
