"""Parse each library's model dump and leaf indices into the data classes of loss_oracle.py."""

import json
import re
from copy import copy
from importlib import import_module
from itertools import count, islice

import numpy as np
from scipy.special import logit
from sklearn.base import is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_sample_weight

import loss_oracle as lo

LINK_FUNCTIONS = {"identity": np.array, "log": np.log, "logit": logit, "softmax": np.log}
# Hessian formulas by objective. The first is that of XGBoost 3.5; earlier versions use "legacy".
XGBOOST_FORMULAS = {
    "multi:softprob": ["absolute_residual", "legacy"],
    "multi:softmax": ["absolute_residual", "legacy"],
    "count:poisson": ["bounded_step", "halley", "legacy"],
    "reg:tweedie": ["bounded_step", "legacy"],
    "reg:gamma": ["bounded_step", "legacy"],
    "reg:pseudohubererror": ["majorized", "legacy"],
}


def get_library_version(library):
    return tuple(map(int, import_module(library).__version__.split(".")[:2]))


def make_linear_quantile(level):
    return lo.make_interpolated_quantile(lambda n: level * (n - 1))


def make_label_matrix(model, y, n_outputs):
    """Return one column per output. A wrapper encodes y; a native booster takes integer codes."""
    codes = np.searchsorted(model.classes_, y) if is_wrapped_classifier(model) else np.asarray(y)
    return 1.0 * (codes[:, None] if n_outputs == 1 else codes[:, None] == np.arange(n_outputs))


def is_wrapped_classifier(model):
    return type(model).__name__.endswith("Classifier")


def compute_class_weights(model, y):
    class_weight = getattr(model, "class_weight", None)
    return 1.0 if class_weight is None else compute_sample_weight(class_weight, y)


def compute_mean_baseline(loss, y, weights):
    return (
        LINK_FUNCTIONS[loss.link](
            np.average(y, weights=weights, axis=0).clip(*get_mean_bounds(loss))
        )
        / loss.scale
    )


def get_mean_bounds(loss):
    return {"logit": (1e-15, 1 - 1e-15), "softmax": (1e-15, 1)}.get(loss.link, (-np.inf, np.inf))


def group_by_round(trees, trees_per_round):
    return [
        trees[start_index : start_index + trees_per_round]
        for start_index in range(0, len(trees), trees_per_round)
    ]


def get_train_indices(model, y, seed):
    strata = y if is_classifier(model) else None
    options = {"test_size": model.validation_fraction, "random_state": seed, "stratify": strata}
    return train_test_split(np.arange(len(y)), **options)[0]


def parse_gradient_boosting(model, X, y, weights, is_weighted):
    n_outputs, train_indices = model.estimators_.shape[1], np.arange(len(y))
    if model.n_iter_no_change is not None:
        train_indices = get_train_indices(model, y, model.random_state)
    weights = weights * np.isin(np.arange(len(y)), train_indices)
    level = model.alpha if model.loss == "quantile" else 0.5
    loss = {
        "squared_error": lo.Loss,
        "log_loss": lambda: (
            lo.make_softmax_loss(1 + 1 / (n_outputs - 1)) if n_outputs > 1 else lo.make_log_loss()
        ),
        "exponential": lo.make_exponential_loss,
        "huber": lambda: lo.make_renewed_huber_loss(100 * model.alpha / 100),
    }.get(model.loss, lambda: lo.make_quantile_loss(lo.make_step_quantile(100 * level / 100)))()
    rng, rounds = np.random.RandomState(model.random_state), []
    for trees in model.estimators_:
        in_bag_mask = np.ones(len(y), dtype=bool)
        if model.subsample < 1:
            in_bag_mask[:] = False
            n_in_bag = max(1, int(model.subsample * len(train_indices)))
            for row_index, uniform_value in enumerate(rng.uniform(size=len(train_indices))):
                in_bag_mask[train_indices[row_index]] = (
                    uniform_value * (len(train_indices) - row_index) < n_in_bag - in_bag_mask.sum()
                )
            rng.randint(0, 2**31 - 1, size=n_outputs)
        leaves_by_tree = (tree.apply(np.asarray(X, dtype=np.float32)) for tree in trees)
        rounds.append(
            [
                lo.Tree(leaf_indices, model.learning_rate, k, sample_masks=[in_bag_mask])
                for k, leaf_indices in enumerate(leaves_by_tree)
            ]
        )
    baseline = model._raw_predict_init(np.asarray(X[:1], dtype=np.float32))[0]
    booster = lo.Booster(loss, make_label_matrix(model, y, n_outputs), weights, baseline, rounds)
    if loss.renewal and model.init is None:
        booster.baseline_estimator = exclude_zero_weights(
            lo.make_step_quantile(100 * level / 100) if is_weighted else make_linear_quantile(level)
        )
    return booster


def exclude_zero_weights(quantile_estimator):
    """Restrict `quantile_estimator` to rows of nonzero weight, so held-out rows are not ranked."""

    def compute_quantile_weights(weights):
        nonzero_indices = np.flatnonzero(weights)
        return {
            nonzero_indices[k]: coefficient
            for k, coefficient in quantile_estimator(weights[nonzero_indices]).items()
            if coefficient
        }

    return compute_quantile_weights


def parse_hist_gradient_boosting(model, X, y, weights, is_weighted):
    n_outputs = model.n_trees_per_iteration_
    weights = weights * compute_class_weights(model, np.unique(y, return_inverse=True)[1])
    if model._predictors[0][0].nodes["count"][0] < len(y):
        weights = weights * np.isin(
            np.arange(len(y)), get_train_indices(model, y, model._random_seed)
        )
    level = model.quantile if model.loss == "quantile" else 0.5
    quantile_estimator = exclude_zero_weights(
        lo.make_step_quantile(100 * level / 100) if is_weighted else make_linear_quantile(level)
    )
    loss = {
        "squared_error": lo.Loss(),
        "log_loss": lo.make_softmax_loss(1) if n_outputs > 1 else lo.make_log_loss(),
        "poisson": lo.make_poisson_loss(),
        "gamma": lo.make_tweedie_loss(2),
    }.get(model.loss, lo.make_quantile_loss(quantile_estimator))
    constraints = model.monotonic_cst
    if isinstance(constraints, dict):
        constraints = [constraints.get(name, 0) for name in model.feature_names_in_]
    constraints = np.zeros(model.n_features_in_) if constraints is None else np.array(constraints)
    if model.is_categorical_ is not None:
        constraints = constraints[np.argsort(~model.is_categorical_, kind="stable")]
    X = model._preprocess_X(X, reset=False)
    category_bitsets = model._bin_mapper.make_known_categories_bitsets()

    def parse_tree(predictor, output_index):
        index_predictor, nodes = copy(predictor), predictor.nodes
        index_predictor.nodes = nodes.copy()
        index_predictor.nodes["value"] = np.arange(len(nodes))
        splits = {
            k: (constraints[node["feature_idx"]], node["left"], node["right"])
            for k, node in enumerate(nodes)
            if not node["is_leaf"]
        }
        learning_rate = model.learning_rate * bool(splits or loss.renewal)
        return lo.Tree(
            index_predictor.predict(X, *category_bitsets, 1).astype(int),
            learning_rate,
            output_index,
            splits,
        )

    return lo.Booster(
        loss,
        make_label_matrix(model, y, n_outputs),
        weights,
        model._baseline_prediction[0],
        [[parse_tree(tree, k) for k, tree in enumerate(trees)] for trees in model._predictors],
        baseline_estimator=quantile_estimator if loss.renewal else None,
        l2=model.l2_regularization,
    )


def make_xgboost_loss(objective, is_weighted, formula, max_delta_step):
    """Return the loss and its quantile estimator, which is None for other losses."""
    name = objective["name"]
    options = {
        key: value
        for section in objective.values()
        if isinstance(section, dict)
        for key, value in section.items()
    }
    if formula is None and get_library_version("xgboost") >= (3, 5) and name in XGBOOST_FORMULAS:
        formula = XGBOOST_FORMULAS[name][0]
    if formula not in (None, "legacy"):
        power = float(options.get("tweedie_variance_power", 1 if name == "count:poisson" else 2))
        return {
            "absolute_residual": lo.make_absolute_residual_softmax_loss,
            "bounded_step": lambda: lo.make_bounded_step_tweedie_loss(power),
            "halley": lo.make_halley_poisson_loss,
            "majorized": lambda: lo.make_pseudo_huber_loss(float(options["huber_slope"]), -1),
        }[formula](), None
    if name == "reg:absoluteerror" and get_library_version("xgboost") >= (3, 4):
        return lo.make_smoothed_absolute_loss(), None
    if name in ("reg:absoluteerror", "reg:quantileerror"):
        level = float(np.float32(options.get("quantile_alpha", "0.5").strip("[]()")))
        quantile_estimator = lo.make_interpolated_quantile(lambda n: level * (n + 1) - 1)
        quantile_estimator = (
            lo.make_step_quantile(level, np.float32) if is_weighted else quantile_estimator
        )
        return lo.make_quantile_loss(quantile_estimator), quantile_estimator
    return {
        "reg:squarederror": lo.Loss,
        "binary:logistic": lo.make_log_loss,
        "reg:logistic": lo.make_log_loss,
        "multi:softprob": lambda: lo.make_softmax_loss(2),
        "multi:softmax": lambda: lo.make_softmax_loss(2),
        "count:poisson": lambda: lo.make_poisson_loss(max_delta_step),
        "reg:gamma": lambda: lo.make_tweedie_loss(2),
        "reg:tweedie": lambda: lo.make_tweedie_loss(float(options["tweedie_variance_power"])),
        "reg:pseudohubererror": lambda: lo.make_pseudo_huber_loss(float(options["huber_slope"])),
    }[name](), None


def iter_xgboost_sample_masks(n_rows, fraction, seed):
    """Yield the sample mask for each successive 32-bit word of the seeded Mersenne Twister."""
    rng, multipliers = (
        np.random.RandomState(seed),
        np.cumprod(np.full(n_rows, 16807, dtype=np.uint64)),
    )
    while True:
        word = np.uint64(rng.randint(2**32, dtype=np.uint32))
        yield word * multipliers % np.uint64(2**63) < fraction * 2.0**63


def parse_xgboost(model, X, y, weights, is_weighted):
    xgb = import_module("xgboost")
    booster = model if isinstance(model, xgb.Booster) else model.get_booster()
    config = json.loads(booster.save_config())["learner"]
    model_dump = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    model_dump = model_dump.get("gbtree", model_dump)["model"]
    booster_config = config["gradient_booster"].get("gbtree", config["gradient_booster"])
    tree_params, model_params = booster_config["tree_train_param"], config["learner_model_param"]
    loss, quantile_estimator = make_xgboost_loss(
        config["objective"],
        is_weighted,
        booster.attr("emulated_formula"),
        float(tree_params["max_delta_step"]),
    )
    n_outputs, n_parallel_trees = (
        max(1, int(model_params["num_class"])),
        int(model_dump["gbtree_model_param"]["num_parallel_tree"]),
    )
    labels = make_label_matrix(model, y, n_outputs)
    positive_weight = config["objective"].get("reg_loss_param", {}).get("scale_pos_weight", 1)
    weights = weights * np.where(labels[:, 0] == 1, float(positive_weight), 1)
    baseline = np.zeros(n_outputs) + np.float32(model_params["base_score"].strip("[]").split(","))
    baseline = baseline.clip(1e-6, 1 - 1e-6) if loss.link == "logit" else baseline
    constraints = [
        *map(int, re.findall(r"-?\d", tree_params["monotone_constraints"])),
        *[0] * X.shape[1],
    ]
    # Only the scikit-learn wrapper truncates predictions at best_iteration.
    iteration_range = (
        (0, 0) if booster is model else (0, int(booster.attr("best_iteration") or -1) + 1)
    )
    dmatrix = xgb.DMatrix(X, missing=getattr(model, "missing", None), enable_categorical=True)
    leaf_indices = booster.predict(dmatrix, pred_leaf=True, iteration_range=iteration_range)
    subsample = float(np.float32(tree_params["subsample"]))
    sample_masks = iter_xgboost_sample_masks(
        len(y), subsample, int(config["generic_param"]["seed"])
    )
    trees, previous_masks = [], []

    is_approx = "grow_histmaker" in json.dumps(booster_config)

    def iter_candidate_masks(reuses_sample):
        if reuses_sample:
            yield previous_masks[-1]
            return
        # Other random draws also consume words, so try the next 200 masks.
        for sample_mask in islice(sample_masks, 200):
            previous_masks.append(sample_mask)
            yield sample_mask

    for leaves, tree_dump, output_index in zip(
        leaf_indices.reshape(X.shape[0], -1).T,
        model_dump["trees"],
        model_dump["tree_info"],
        strict=False,
    ):
        nodes = zip(
            tree_dump["split_indices"],
            tree_dump["left_children"],
            tree_dump["right_children"],
            strict=True,
        )
        splits = {
            k: (constraints[feature], *children)
            for k, (feature, *children) in enumerate(nodes)
            if children[0] > 0
        }
        tree = lo.Tree(
            leaves.astype(int), float(tree_params["eta"]) / n_parallel_trees, output_index, splits
        )
        if subsample < 1:
            # tree_method="approx" samples once for a class's parallel trees.
            tree.sample_masks = iter_candidate_masks(
                is_approx and len(trees) % n_parallel_trees > 0
            )
            tree.stored_leaves = dict(
                enumerate(zip(tree_dump["split_conditions"], tree_dump["sum_hessian"], strict=True))
            )
        trees.append(tree)
    return lo.Booster(
        loss,
        labels,
        weights,
        baseline if loss.link == "softmax" else LINK_FUNCTIONS[loss.link](baseline),
        group_by_round(trees, n_outputs * n_parallel_trees),
        is_classifier=config["objective"]["name"].startswith(("binary", "multi")),
        baseline_estimator=quantile_estimator
        if model_params["boost_from_average"] == "1"
        else None,
        l2=float(tree_params["lambda"]),
        l1=float(tree_params["alpha"]),
        max_step=float(tree_params["max_delta_step"]),
        min_hessian=float(tree_params["min_child_weight"])
        * (1 - 1e-6)
        * (get_library_version("xgboost") < (3, 4)),
    )


def make_lightgbm_quantile(level, is_weighted):
    if not is_weighted:
        if get_library_version("lightgbm") < (4, 1):
            return lo.make_interpolated_quantile(lambda n: level * n)
        return make_linear_quantile(level)

    def compute_quantile_weights(weights):
        cumulative_weights = np.cumsum(weights)
        threshold = level * cumulative_weights[-1]
        j = min(np.searchsorted(cumulative_weights, threshold, side="right"), len(weights) - 1)
        if j in (0, len(weights) - 1):
            return {j: 1.0}
        if get_library_version("lightgbm") < (4, 7):
            fraction = (
                (threshold - cumulative_weights[j]) / weights[j + 1] if weights[j + 1] >= 1 else 1
            )
        else:
            fraction = (
                (threshold - cumulative_weights[j - 1]) / weights[j] if weights[j] >= 1 else 0
            )
        return {j - 1: 1 - fraction, j: fraction}

    return compute_quantile_weights


def iter_lightgbm_bagging_masks(fractions, frequency, seed):
    """Yield each round's in-bag mask. `fractions` holds each row's sampling probability."""
    rng_states = [seed + block_index for block_index in range(len(fractions) // 1024 + 1)]
    in_bag_mask = np.zeros(len(fractions), dtype=bool)
    for round_index in count():
        if round_index % frequency == 0 and not in_bag_mask.all():
            in_bag_mask = in_bag_mask.copy()
            for row_index, fraction in enumerate(fractions):
                rng_states[row_index // 1024] = state = (
                    214013 * rng_states[row_index // 1024] + 2531011
                ) % 2**32
                in_bag_mask[row_index] = state // 2**16 % 2**15 < fraction * 2**15
        yield in_bag_mask


def parse_lightgbm(model, X, y, weights, is_weighted):
    booster = getattr(model, "booster_", model)
    params = dict(re.findall(r"^\[(\w+): (.*)\]$", booster.model_to_string(), re.MULTILINE))
    dump = booster.dump_model()

    def get_float_param(name):
        return float(params[name])

    name, n_outputs = dump["objective"].split()[0], dump["num_tree_per_iteration"]
    is_weighted = is_weighted or name == "mape" or getattr(model, "class_weight", None) is not None
    level = float(np.float32(params["alpha"])) if name == "quantile" else 0.5
    quantile_estimator = make_lightgbm_quantile(level, is_weighted)
    loss = {
        "regression": lo.Loss(),
        "binary": lo.make_log_loss(get_float_param("sigmoid")),
        "cross_entropy": lo.make_log_loss(),
        "multiclass": lo.make_softmax_loss(n_outputs / max(n_outputs - 1, 1)),
        "poisson": lo.make_poisson_loss(get_float_param("poisson_max_delta_step")),
        "gamma": lo.make_tweedie_loss(2),
        "tweedie": lo.make_tweedie_loss(get_float_param("tweedie_variance_power")),
        "huber": lo.make_clipped_loss(get_float_param("alpha"), 1),
        "multiclassova": lo.make_log_loss(get_float_param("sigmoid")),
        "fair": lo.make_fair_loss(get_float_param("fair_c")),
        "mape": lo.make_quantile_loss(quantile_estimator),
        "regression_l1": lo.make_quantile_loss(quantile_estimator),
        "quantile": lo.make_quantile_loss(quantile_estimator),
    }[name]
    labels = make_label_matrix(model, y, n_outputs)
    unscaled_weights = weights * compute_class_weights(model, y)
    weights = unscaled_weights.astype(np.float32)
    weights = (
        1 / np.maximum(np.abs(np.float32(y)), 1) * weights if name == "mape" else weights
    ).astype(float)
    baseline = np.zeros(n_outputs)
    # If the first round has no split, the baseline comes from y even with boost_from_average=False.
    is_first_round_unsplit = all(tree["num_leaves"] == 1 for tree in dump["tree_info"][:n_outputs])
    has_label_baseline = get_float_param("boost_from_average") or is_first_round_unsplit
    if has_label_baseline:
        baseline = compute_mean_baseline(loss, labels, weights)
        if loss.renewal:
            baseline = (
                lo.compute_quantile_row_weights(quantile_estimator, labels[:, 0], weights) @ labels
            )
    fractions, positive_mask = (
        np.full(len(y), get_float_param("bagging_fraction")),
        labels[:, 0] > 0,
    )
    if name == "binary":
        class_sizes = np.where(positive_mask, positive_mask.sum(), (~positive_mask).sum())
        weights = weights * np.where(positive_mask, get_float_param("scale_pos_weight"), 1)
        weights = weights * (
            class_sizes.max() / class_sizes if get_float_param("is_unbalance") else 1
        )
        class_fractions = np.where(
            positive_mask,
            get_float_param("pos_bagging_fraction"),
            get_float_param("neg_bagging_fraction"),
        )
        fractions = class_fractions if class_fractions.min() < 1 else fractions
    frequency = int(params["bagging_freq"])
    bagging_masks = iter_lightgbm_bagging_masks(
        fractions if frequency else np.ones(len(y)), frequency or 1, int(params["bagging_seed"])
    )
    constraints = dump["monotone_constraints"] or [0] * X.shape[1]
    feature_infos = [dump["feature_infos"].get(feature) for feature in dump["feature_names"]]

    def parse_node(node, tree):
        """Return the node ID: leaf_index for a leaf, and the negative ~split_index for a split."""
        if "split_index" not in node:
            return node.get("leaf_index", 0)
        node_id, feature = ~node["split_index"], node["split_feature"]
        tree.splits[node_id] = None
        children = [parse_node(node[f"{side}_child"], tree) for side in ("left", "right")]
        tree.splits[node_id] = (constraints[feature], *children)
        if len(feature_infos[feature]["values"]) > get_float_param("max_cat_to_onehot"):
            tree.extra_penalties |= dict.fromkeys(children, get_float_param("cat_l2"))
        return node_id

    leaf_indices, trees = booster.predict(X, pred_leaf=True).reshape(X.shape[0], -1).T, []
    learning_rate = (
        n_outputs / len(leaf_indices)
        if dump["average_output"]
        else get_float_param("learning_rate")
    )
    for tree_index, (leaves, tree_info) in enumerate(
        zip(leaf_indices, dump["tree_info"], strict=True)
    ):
        if tree_index % n_outputs == 0:
            in_bag_mask = next(bagging_masks)
        trees.append(
            lo.Tree(
                leaves,
                learning_rate * (tree_info["num_leaves"] > 1),
                tree_index % n_outputs,
                sample_masks=[in_bag_mask],
            )
        )
        parse_node(tree_info["tree_structure"], trees[-1])
    return lo.Booster(
        loss,
        labels,
        weights,
        baseline,
        [trees] if dump["average_output"] else group_by_round(trees, n_outputs),
        is_classifier=name in ("binary", "multiclass", "multiclassova"),
        baseline_estimator=quantile_estimator if loss.renewal and has_label_baseline else None,
        unscaled_weights=unscaled_weights,
        l2=get_float_param("lambda_l2"),
        l1=get_float_param("lambda_l1"),
        max_step=get_float_param("max_delta_step"),
        renews_zero_weight_rows=True,
    )


def parse_catboost(model, X, y, weights, is_weighted):
    params = model.get_all_params()
    name, _, argument = params["loss_function"].partition(":")
    loss_parameter = float(argument.partition("=")[2] or 0)
    loss = {
        "RMSE": lo.Loss(),
        "Logloss": lo.make_log_loss(),
        "Poisson": lo.make_poisson_loss(),
        "Tweedie": lo.make_tweedie_loss(loss_parameter),
        "Huber": lo.make_clipped_loss(loss_parameter, 0),
    }[name]
    labels = make_label_matrix(model, y, 1)
    if "class_weights" in params:
        weights = weights * np.take(params["class_weights"], labels[:, 0].astype(int))
    values_by_tree = np.split(model.get_leaf_values(), np.cumsum(model.get_tree_leaf_counts())[:-1])
    trees = [lo.Tree(leaves, params["learning_rate"]) for leaves in model.calc_leaf_indexes(X).T]
    for tree, leaf_values in zip(trees, values_by_tree, strict=True):
        if params["leaf_estimation_iterations"] > 1:
            tree.uses_multiple_steps, tree.stored_leaves = (
                True,
                dict(enumerate(leaf_values[:, None])),
            )
    baseline, l2 = np.array([model.get_scale_and_bias()[1]]), params["l2_leaf_reg"] * weights.mean()
    return lo.Booster(loss, labels, weights, baseline, group_by_round(trees, 1), l2=l2)


def get_booster_library(model):
    """Return the suffix of the model's parse_* function, or None if the model is not a booster."""
    for model_class in type(model).__mro__:
        if (package := model_class.__module__.partition(".")[0]) in (
            "xgboost",
            "lightgbm",
            "catboost",
        ):
            return package
        if model_class.__name__ in ("BaseGradientBoosting", "BaseHistGradientBoosting"):
            return "hist_" * ("Hist" in model_class.__name__) + "gradient_boosting"
    return None


def concatenate_rows(X_train, X):
    if hasattr(X_train, "iloc"):
        return import_module("pandas").concat([X_train, X], ignore_index=True)
    return X_train + X if isinstance(X, list) else np.vstack([X_train, X])


def compute_oracle_stages(model, X, X_train, y, sample_weight=None):
    """Return S at X and at X_train, each of shape (n_rounds, n_outputs, n_rows, n_train)."""
    weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, dtype=float)
    booster = globals()[f"parse_{get_booster_library(model)}"](
        model, concatenate_rows(X_train, X), y, weights, sample_weight is not None
    )
    booster.is_classifier |= is_wrapped_classifier(model)
    matrices = lo.compute_staged_matrices(booster, len(X))
    return matrices[:, :, len(y) :], matrices[:, :, : len(y)]
