"""Brings a saved ensemble of an older format up to date, as a dict. A rule migrates its own options."""

from typing import Any

NEWEST_ENSEMBLE = 4

# Before format 4, these were left out where they were None.
_OPTIONAL = "calibration", "valid", "match", "quorum", "promise", "expected", "recorded_with", "budget"


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """The document in the newest format. One of an unknown format is left as it is."""
    if document.get("format_version") in (1, 2):
        document = {"forms": None} | document | {"format_version": 3}
    if document.get("format_version") == 3:
        # Only answers side by side set what is expected. A crowd's answers set the forms alone.
        missing = "abstain" if document.get("expected") else "unasked" if document.get("forms") else None
        added = dict.fromkeys(_OPTIONAL) | {"hard_budget": None, "missing": missing}
        document = added | document | {"format_version": 4}
    return document
