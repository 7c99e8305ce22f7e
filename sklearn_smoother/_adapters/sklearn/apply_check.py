"""Compare this package's leaf predictor with scikit-learn's `apply` on a few probe rows."""

from typing import Any

import numpy as np
from scipy import sparse

from ..._native.layout import Array
from ..._utils.parallel import ExecutionContext
from ..._utils.types import Matrix
from ..base import copy_model, get_package_name
from ..versions import raise_unknown_structure
from .categorical_input import CategoricalValidator
from .trees import SklearnTrees

_PROBE_ROW_COUNT = 8


def _apply_first_tree(model: Any, X: Matrix) -> Array:
    """Call `apply` on a shallow copy of `model` with one tree, to avoid the per-tree overhead."""
    # `X` has no feature names, and its categories are already encoded.
    single_tree_model = copy_model(
        model, {"feature_names_in_"}, n_jobs=1, verbose=0, is_categorical_=None
    )
    if hasattr(model, "estimators_"):
        single_tree_model.estimators_ = model.estimators_[:1]
    # Bypass a subclass's `apply`, which may change the output format and is not used by `predict`.
    library_class = next(
        cls
        for cls in type(model).__mro__
        if get_package_name(cls) == "sklearn" and hasattr(cls, "apply")
    )
    return np.reshape(library_class.apply(single_tree_model, X), (X.shape[0], -1))[:, 0]


def _make_probe_rows(X_train: Matrix, allow_nan: bool) -> Matrix:
    X_probe = X_train[np.arange(_PROBE_ROW_COUNT) * X_train.shape[0] // _PROBE_ROW_COUNT]
    if not isinstance(X_probe, np.ndarray):
        # scikit-learn's trees reject 64-bit indices.
        csr_components = (
            X_probe.data,
            X_probe.indices.astype(np.int32),
            X_probe.indptr.astype(np.int32),
        )
        return sparse.csr_array(csr_components, shape=X_probe.shape)
    if not allow_nan:
        return X_probe
    # Add rows with NaN, because verification covers missing values only if X_train has some.
    is_missing = np.indices(X_probe.shape).sum(axis=0) % 3 == 0
    return np.concatenate([X_probe, np.where(is_missing, np.nan, X_probe)])


def check_leaves_match_apply(
    model: Any,
    first_tree: Any,
    X_train: Matrix,
    *,
    allow_nan: bool = False,
    encoder: CategoricalValidator | None = None,
) -> None:
    """Check that the leaf predictor and `apply` agree on the leaves of `first_tree`.

    `X_train` must be validated, and encoded by `encoder` if that is not None.
    """
    X_probe = _make_probe_rows(X_train, allow_nan)
    sklearn_trees = SklearnTrees(model, [first_tree], encoder)
    # Build the leaf predictor first, which rejects corrupted nodes that could crash `apply`.
    leaf_predictor = sklearn_trees.allocate_leaf_predictor()
    leaf_nodes = sklearn_trees.pack_trees(leaf_predictor, slice(0, 1))["node"]
    actual_nodes = leaf_nodes[leaf_predictor.predict_leaves(X_probe, ExecutionContext())[0]]
    if hasattr(model, "estimators_features_"):
        expected_nodes = _apply_first_tree(first_tree, X_probe[:, sklearn_trees.tree_columns[0]])
    else:
        expected_nodes = _apply_first_tree(model, X_probe)
    if len(mismatch_indices := np.flatnonzero(actual_nodes != expected_nodes)):
        row_index = mismatch_indices[0]
        raise_unknown_structure(
            model,
            "a different tree traversal (in tree 0, apply gives node "
            f"{expected_nodes[row_index]:.0f}, but the stored splits give node "
            f"{actual_nodes[row_index]})",
        )
