"""From a stored document back to an ensemble."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from votesack._data import limits
from votesack._formats.documents import read_document, refuse_newer
from votesack._formats.stored.ensemble import NEWEST_ENSEMBLE, checked_ensemble
from votesack._interfaces.rule import Rule
from votesack._plugin.config import as_user_error
from votesack._plugin.errors import VotesackError, printable, quoted
from votesack._plugin.registry import registry
from votesack._serve.ensemble import Ensemble


class MissingPluginError(VotesackError):
    """The file is whole, but its rule is not installed."""


def load(path: str | os.PathLike[str], *, rules: Iterable[type[Rule]] = ()) -> Ensemble:
    """Read an ensemble that `Ensemble.save` or `votesack select --out` wrote.

    Args:
        rules: Rule classes that are not installed as plugins, such as one from a notebook.
    """
    name = printable(str(path))
    document = read_document(Path(path), limits.ENSEMBLE_BYTES, syntax=".json")
    if type(document.get("format_version")) is not int:
        raise VotesackError(f"{name}: it is not a saved ensemble, since it has no format_version")
    refuse_newer(document, NEWEST_ENSEMBLE, path)
    try:
        return ensemble_from(document, rules)
    except MissingPluginError as error:
        raise VotesackError(f"{name}: {error}") from None
    except VotesackError as error:
        raise VotesackError(f"{name}: the ensemble is damaged: {error}") from None


def ensemble_from(document: dict[str, Any], rules: Iterable[type[Rule]] = ()) -> Ensemble:
    options = checked_ensemble(document)["rule"]
    given = {rule.model_fields["kind"].default: rule for rule in rules}
    try:
        its_class = given.get(options["kind"]) or registry().find(Rule.role, options["kind"])
    except VotesackError as error:
        raise MissingPluginError(
            f"it needs the plugin that provides the rule {quoted(options['kind'])}; install that ({error})"
        ) from None
    with as_user_error("rule"):
        rule = its_class.model_validate(options)
    with as_user_error():
        return Ensemble.model_validate({**document, "rule": rule})
