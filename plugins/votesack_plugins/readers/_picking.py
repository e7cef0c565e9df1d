"""A log may score each answer in several ways, of which one must be picked."""

from collections.abc import Sequence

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


def names_in(option: str | None) -> list[str]:
    """Of an option that takes several, with commas between them."""
    return [name.strip() for name in (option or "").split(",") if name.strip()]
