"""Causes of a verification mismatch in an XGBoost model, other than wrong arguments."""

from collections.abc import Iterator

import numpy as np
import xgboost
from scipy import sparse

from ..._core.boosting.losses import BaseLoss
from ..._core.predictors.base import LeafPredictor
from ..._native.layout import Float64Array
from ..._utils.diagnosis import Cause, LeafMismatch, Quantity
from ..._utils.input_validators import ValidatedInput
from ..._utils.parallel import ExecutionContext
from ..boosting.model_spec import BoosterTrainingData
from ..causes import (
    GPU_TRAINING_CAUSE,
    depends_on_raw_predictions,
    list_continuation_causes,
    list_offset_causes,
    list_parameter_causes,
    make_leaf_assignment_cause,
)
from ..versions import parse_version
from .params import XGBoostParams

SAMPLING_PARAMS_REMEDY = (
    "restore the booster's subsample, seed and colsample_* parameters with set_param"
)
# Upper bound on n_rows * max(n_features, n_trees) when the diagnosis predicts leaves again.
_MAX_REPREDICTED_ELEMENTS = 10**7


def _list_format_causes(
    leaf_predictor: LeafPredictor,
    leaf_hessian_sums: Float64Array,
    training_data: BoosterTrainingData,
    tree_index: int,
) -> Iterator[Cause]:
    """Yield the cause that fit received the other input format, dense or sparse.

    The cause is marked as likely if converting X halves the error in the distribution of weight
    over the leaves of tree `tree_index`.
    """
    X = training_data.X
    if not (sparse.issparse(X) or isinstance(X, np.ndarray)):
        return
    row_stride = (
        1 + X.shape[0] * max(X.shape[1], leaf_predictor.n_trees) // _MAX_REPREDICTED_ELEMENTS
    )
    X, weights = X[::row_stride], training_data.weights[::row_stride]
    remedy_suffix = (
        "and the queries in that format: XGBoost treats a sparse matrix's zeros as missing"
    )
    if sparse.issparse(X):
        cause = Cause("fit received a dense X", f"pass X_train.toarray(), {remedy_suffix}")
        has_zeros, X_converted = X.nnz < X.shape[0] * X.shape[1], X.toarray().astype(np.float32)
    else:
        cause = Cause(
            "fit received a sparse X", f"pass scipy.sparse.csr_matrix(X_train), {remedy_suffix}"
        )
        has_zeros, X_converted = not X.all(), np.where(X == 0, np.nan, X)
    leaf_start, leaf_stop = leaf_predictor.leaf_starts[tree_index : tree_index + 2]
    stored_sums = leaf_hessian_sums[leaf_start:leaf_stop]

    def compute_distribution_error(X_candidate: ValidatedInput) -> float:
        recomputed_sums = np.bincount(
            leaf_predictor.predict_leaves(X_candidate, ExecutionContext())[tree_index] - leaf_start,
            weights,
            len(stored_sums),
        )
        return float(
            np.abs(recomputed_sums * stored_sums.sum() - stored_sums * recomputed_sums.sum()).sum()
        )

    if has_zeros:
        yield cause.mark_as_likely(
            compute_distribution_error(X_converted) < compute_distribution_error(X) / 2
        )


def _list_leaf_assignment_causes(model: object, params: XGBoostParams) -> Iterator[Cause]:
    if isinstance(model, xgboost.Booster):
        yield Cause(
            "the training DMatrix had a missing= value other than NaN",
            "replace that value with NaN in X_train and in the queries",
        )
        yield make_leaf_assignment_cause("a QuantileDMatrix with ref=", "without ref=")
    if "grow_histmaker" in params.raw_params["updater"]:
        yield make_leaf_assignment_cause("tree_method='approx'", "with tree_method='hist'")


def _may_be_loaded(model: object) -> bool:
    """Return whether `model` may have been loaded from a file.

    From XGBoost 2.1, a wrapper's load_model sets `booster` and `base_score`, and fit does not.
    """
    if not isinstance(model, xgboost.XGBModel) or parse_version(xgboost.__version__) < (2, 1):
        return True
    return model.booster is not None and model.base_score is not None


def _list_dropped_parameter_causes(
    params: XGBoostParams, mismatch: LeafMismatch
) -> Iterator[Cause]:
    """Yield a cause for each training parameter that load_model may have dropped."""
    raw_params, remedy = params.raw_params, "restore that parameter with Booster.set_param"
    if params.may_be_reset and mismatch.quantity is Quantity.VALUE:
        yield Cause(
            "the model had monotone_constraints that load_model did not restore", remedy
        ).mark_as_unlikely()
    if params.may_be_reset and mismatch.tree_sums is not None:
        yield Cause(
            "the model had a subsample that load_model did not restore", SAMPLING_PARAMS_REMEDY
        ).mark_as_unlikely()
    if params.objective == "count:poisson" and "poisson_step" not in raw_params:
        yield Cause(
            "the model had a max_delta_step that load_model did not restore", remedy
        ).mark_as_unlikely()
    is_reweighted = params.objective in ("reg:squarederror", "reg:gamma") and mismatch.tree_sums
    if params.may_be_reset and is_reweighted and "scale_pos_weight" not in raw_params:
        yield Cause(
            "the model had a scale_pos_weight that load_model did not restore",
            "multiply sample_weight by scale_pos_weight where y_train == 1",
        ).mark_as_unlikely()


def list_mismatch_causes(
    model: object,
    params: XGBoostParams,
    loss: BaseLoss,
    training_data: BoosterTrainingData,
    leaf_predictor: LeafPredictor,
    leaf_hessian_sums: Float64Array,
    round_count: int,
    mismatch: LeafMismatch | None,
) -> Iterator[Cause]:
    if mismatch is None:
        return
    if mismatch.may_be_misassigned:
        yield from _list_format_causes(
            leaf_predictor, leaf_hessian_sums, training_data, mismatch.tree
        )
        yield from _list_leaf_assignment_causes(model, params)
    # If the labels reproduce the baseline, a hessian mismatch suggests a base_margin.
    is_likely = mismatch.start_matches and mismatch.quantity is Quantity.HESSIAN
    is_likely &= mismatch.tree_sums is not None and mismatch.sampling_parameter is None
    yield from list_offset_causes("base_margin", loss, mismatch, is_likely=is_likely)
    max_rounds = getattr(model, "n_estimators", None)
    yield from list_continuation_causes("xgb_model", mismatch, round_count, max_rounds)
    yield from list_parameter_causes(mismatch)
    if may_be_loaded := _may_be_loaded(model):
        yield from _list_dropped_parameter_causes(params, mismatch)
    # A wrapper records its objective, unless it was loaded from a file.
    may_have_custom_objective = isinstance(model, xgboost.Booster) or (
        may_be_loaded and params.may_be_reset
    )
    if may_have_custom_objective and (
        depends_on_raw_predictions(mismatch) or mismatch.tree_sums is not None
    ):
        yield Cause(
            "fit used a custom objective", "refit with a built-in objective"
        ).mark_as_unlikely()
    if mismatch.sampling_parameter is not None:
        yield GPU_TRAINING_CAUSE.mark_as_unlikely()
