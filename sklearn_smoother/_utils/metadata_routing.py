"""Metadata routing: copy requests, and present a wrapped estimator's requests as the wrapper's."""

from copy import deepcopy
from typing import Any

from sklearn import get_config
from sklearn.ensemble import BaggingClassifier, BaggingRegressor
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
)

from .dataframes import copy_input


def copy_request(request: MetadataRequest, owner_class: type) -> MetadataRequest:
    """Copy `request`, replacing its owner with the name of `owner_class`.

    The owner is used only in error messages. Even in a clone, it is the estimator on which the
    request was first set, so a reference to it would retain that estimator's training data.
    """
    return deepcopy(request, {id(request.owner): owner_class.__name__})


def merge_fit_requests(request: MetadataRequest, estimator: object) -> Any:
    """Add the `fit` requests of `estimator` to `request`, which is that of its wrapper.

    An explicit request for `sample_weight` on the wrapper overrides the estimator's.
    """
    if not hasattr(estimator, "get_metadata_routing"):
        return request
    inner_routing = get_routing_for_object(estimator)
    alias = request.fit.requests.get("sample_weight")
    # From scikit-learn 1.10, an explicit None differs from the default.
    explicit_names = getattr(request.fit, "_explicit_requests", ())
    is_explicit = alias is not None or "sample_weight" in explicit_names
    if isinstance(inner_routing, MetadataRequest):
        request.fit = inner_routing.fit
        if is_explicit:
            request.fit.add_request(param="sample_weight", alias=alias)
        return request
    if is_explicit:
        return request
    request.fit = MetadataRequest(owner=request.owner).fit
    mapping = MethodMapping().add(caller="fit", callee="fit")
    router = MetadataRouter(owner=request.owner).add_self_request(request)
    return router.add(estimator=inner_routing, method_mapping=mapping)


def resolve_fit_params(
    estimator: object, sample_weight: object, fit_params: dict[str, Any]
) -> tuple[dict[str, Any], Any]:
    """Return the keyword arguments for `estimator.fit`, and the sample weights its model receives.

    Both contain a copy of the weights, because a fitted forest stores a reference to them.
    """
    params = ({} if sample_weight is None else {"sample_weight": sample_weight}) | fit_params
    weight_key = "sample_weight"
    if params and get_config()["enable_metadata_routing"]:
        routing = get_routing_for_object(estimator)
        if isinstance(routing, MetadataRequest):
            names = {alias: name for name, alias in routing.fit.requests.items()}
            params = {names.get(key, key): value for key, value in params.items()}
        # Bagging consumes sample_weight itself, regardless of its trees' requests.
        elif not isinstance(estimator, BaggingRegressor | BaggingClassifier):
            weight_key = _find_weight_key(routing)
    if params.get(weight_key) is not None:
        params[weight_key] = copy_input(params[weight_key])
    return params, params.get(weight_key)


def _find_weight_key(routing: Any) -> Any:
    """Return the key under which the final estimator requests sample_weight, or False if disabled.

    The final estimator is the last one that the meta-estimator fits.
    """
    while isinstance(routing, MetadataRouter):
        fit_routers = [route.router for _, route in routing if ("fit", "fit") in route.mapping]
        routing = fit_routers[-1] if fit_routers else MetadataRequest(owner=None)
    alias = routing.fit.requests.get("sample_weight")
    return "sample_weight" if alias in (True, None) else alias
