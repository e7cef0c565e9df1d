"""A saved ensemble as a dict: its older formats, and its neighbours. A rule migrates its own options."""

from typing import Any

NEWEST_ENSEMBLE = 4

# Before format 4, these were left out where they were None.
_OPTIONAL = "calibration", "valid", "match", "quorum", "promise", "expected", "recorded_with", "budget"
_UNUSED: dict[str, Any] = {"neighbours": [], "require": [], "gains": None, "at_once": False}
_SAME = {"$same": True}


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """The document in the newest format. One of an unknown format is left as it is."""
    if document.get("format_version") in (1, 2):
        document = {"forms": None} | document | {"format_version": 3}
    if document.get("format_version") == 3:
        # Only answers side by side set what is expected. A crowd's answers set the forms alone.
        missing = "abstain" if document.get("expected") else "unasked" if document.get("forms") else None
        added = dict.fromkeys(_OPTIONAL) | {"hard_budget": None, "missing": missing}
        document = added | document | {"format_version": 4}
    return _UNUSED | document if document.get("format_version") == 4 else document


def abridged(part: Any, own: Any) -> Any:
    """A neighbour's rule without the tables that it shares with the ensemble's, such as a text's weights."""
    if not (isinstance(part, dict) and isinstance(own, dict) and part):
        return part
    return _SAME if part == own else {key: abridged(value, own.get(key)) for key, value in part.items()}


def restored(part: Any, own: Any) -> Any:
    """The inverse of `abridged`."""
    if not (isinstance(part, dict) and isinstance(own, dict)):
        return part
    return own if part == _SAME else {key: restored(value, own.get(key)) for key, value in part.items()}
