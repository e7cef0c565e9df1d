"""Which of `fit`'s keywords go to which member, with scikit-learn's metadata routing or without it."""

import warnings
from collections.abc import Mapping
from typing import Any

import sklearn
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from votesack._plugin.errors import listed
from votesack._training.members import weight_keyword

OWN_KEYWORDS = ("sample_weight", "groups")


def router_of(owner: Any, unfitted: Mapping[str, Any]) -> Any:
    """The owner takes `OWN_KEYWORDS` for the selection, and each member what it has requested."""
    router = MetadataRouter(owner=type(owner).__name__).add_self_request(owner)
    fit_to_fit = MethodMapping().add(caller="fit", callee="fit")
    return router.add(
        **{_route(name): member for name, member in unfitted.items()}, method_mapping=fit_to_fit
    )


def metadata_by_member(
    owner: Any, unfitted: Mapping[str, Any], keywords: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    if sklearn.get_config()["enable_metadata_routing"]:
        routed = process_routing(owner, "fit", **keywords)
        metadata = {name: dict(routed[_route(name)]["fit"]) for name in unfitted}
        if keywords.get("sample_weight") is not None and not any(metadata.values()):
            _warn_of_unweighted(unfitted, "takes no weights")
        return metadata
    if others := [keyword for keyword in keywords if keyword not in OWN_KEYWORDS]:
        raise TypeError(
            f"fit() takes sample_weight and groups, not {listed(others)}; other keywords need "
            "sklearn.set_config(enable_metadata_routing=True)"
        )
    if (weights := keywords.get("sample_weight")) is None:
        return {name: {} for name in unfitted}
    _warn_of_unweighted(unfitted, "takes no weights without metadata routing")
    taken_as = {name: weight_keyword(member) for name, member in unfitted.items()}
    return {name: {keyword: weights} if keyword else {} for name, keyword in taken_as.items()}


def _warn_of_unweighted(unfitted: Mapping[str, Any], reason: str) -> None:
    if names := [name for name, member in unfitted.items() if weight_keyword(member) is None]:
        warnings.warn(
            f"sample_weight counts in the selection, but not in training {listed(names)}, whose fit {reason}",
            stacklevel=4,
        )


def _route(name: str) -> str:
    """A member's bare name could clash with an argument of the router."""
    return f"member {name}"
