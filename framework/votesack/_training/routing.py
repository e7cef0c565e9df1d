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
        return {name: dict(routed[_route(name)]["fit"]) for name in unfitted}
    if others := [keyword for keyword in keywords if keyword not in OWN_KEYWORDS]:
        raise TypeError(
            f"fit() takes sample_weight and groups, not {listed(others)}; other keywords need "
            "sklearn.set_config(enable_metadata_routing=True)"
        )
    if (weights := keywords.get("sample_weight")) is None:
        return {name: {} for name in unfitted}
    taken_as = {name: weight_keyword(member) for name, member in unfitted.items()}
    if unweighted := [name for name, keyword in taken_as.items() if keyword is None]:
        warnings.warn(
            f"sample_weight counts in the selection, but not in training {listed(unweighted)}, whose fit "
            "takes no weights without metadata routing",
            stacklevel=3,
        )
    return {name: {keyword: weights} if keyword else {} for name, keyword in taken_as.items()}


def _route(name: str) -> str:
    """A member's bare name could clash with an argument of the router."""
    return f"member {name}"
