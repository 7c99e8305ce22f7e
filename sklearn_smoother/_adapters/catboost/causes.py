"""Causes of a verification mismatch in a CatBoost model, other than wrong arguments."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._utils.diagnosis import Cause, LeafMismatch
from ..causes import (
    GPU_TRAINING_CAUSE,
    depends_on_baseline,
    depends_on_raw_predictions,
    list_continuation_causes,
    list_offset_causes,
    list_parameter_causes,
)
from .leaf_estimation import MAX_SEARCH_ITERATIONS
from .params import CatBoostParams


def _is_fold_model(model: Any) -> bool:
    """Return whether catboost.cv returned `model`, in which case train_dir ends in /fold-<n>."""
    output_options = json.loads(dict(model.get_metadata()).get("output_options", "{}"))
    return re.search(r"/fold-\d+$", output_options.get("train_dir", "")) is not None


def _list_ctr_causes(params: CatBoostParams, is_continued: bool) -> Iterator[Cause]:
    """Yield a cause for each option that prevents recomputing the target statistics (CTRs)."""
    counter_uses_eval_set = params.flat_params.get("counter_calc_method") == "Full"
    has_leaf_count_limit = params.flat_params.get("ctr_leaf_count_limit", 2**63) < 2**63
    option_flags = {
        "init_model, even on the same data": is_continued,
        "counter_calc_method='Full' and an eval_set": counter_uses_eval_set,
        "a ctr_leaf_count_limit below the number of categories": has_leaf_count_limit,
    }
    for option in filter(option_flags.__getitem__, option_flags):
        yield Cause(f"fit encoded categories with {option}", "refit without that option")
    yield Cause(
        "the training Pool had a group_id or timestamp", "refit without group_id and timestamp"
    ).mark_as_unlikely()


def list_mismatch_causes(
    model: Any, params: CatBoostParams, has_ctr_features: bool, mismatch: LeafMismatch | None
) -> Iterator[Cause]:
    flat_params, has_bias = params.flat_params, bool(np.any(model.get_scale_and_bias()[1]))
    if is_fold_model := _is_fold_model(model):
        remedy = "pass only the training rows of its fold"
        if has_ctr_features:
            remedy += ", and if cv's target statistics still differ, fit a new model on those rows"
        yield Cause("catboost.cv returned the model", remedy).mark_as_likely()
    elif not has_bias:
        # These losses enable boost_from_average by default, unless fit receives baseline=.
        is_likely = params.loss_name in ("RMSE", "MAE", "Quantile")
        is_likely &= "boost_from_average" not in params.nested_params.get("flat_params", ())
        loss = params.losses_by_name[params.loss_name]
        yield from list_offset_causes("baseline", loss, mismatch, is_likely=is_likely)
    round_count, max_rounds = model.tree_count_, flat_params["iterations"]
    if not is_fold_model:
        yield from list_continuation_causes("init_model", mismatch, round_count, max_rounds)
    if has_ctr_features:
        yield from _list_ctr_causes(params, round_count > max_rounds)
    if (
        depends_on_raw_predictions(mismatch)
        and params.uses_backtracking
        and params.n_leaf_iterations > MAX_SEARCH_ITERATIONS
    ):
        yield Cause(
            f"backtracking with leaf_estimation_iterations={params.n_leaf_iterations} could not be "
            "reproduced",
            "refit with leaf_estimation_backtracking='No'",
        )
    if depends_on_baseline(mismatch):
        cause = Cause("set_scale_and_bias changed the model's bias", "restore the fitted bias")
        yield cause.mark_as_unlikely()
    yield from list_parameter_causes(mismatch)
    if flat_params.get("task_type") == "GPU":
        yield GPU_TRAINING_CAUSE
