"""Dense smoother matrices computed directly from the equations of Curth, Jeffares and van der
Schaar. This oracle shares no code with the package.
"""

import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn.ensemble import GradientBoostingRegressor, VotingRegressor
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_sample_weight


def compute_tree_rows(query_leaves, train_leaves, weights, penalty=0.0):
    """Eq. 3 with row weights: the weights in each query's leaf, divided by the leaf total."""
    same_leaf_weights = (query_leaves[:, None] == train_leaves[None, :]) * weights
    leaf_totals = same_leaf_weights.sum(axis=1, keepdims=True)
    return np.divide(
        same_leaf_weights,
        leaf_totals + penalty,
        out=np.zeros(same_leaf_weights.shape),
        where=leaf_totals > 0,
    )


def compute_median_rows(query_leaves, train_leaves, weights, y, leaf_values):
    """Put weight 1/2 on each endpoint of a leaf's median interval.

    `leaf_values` resolves the ties that depend on rounding.
    """
    rows = []
    for leaf in query_leaves:
        leaf_weights = weights * (train_leaves == leaf)
        half_weight = leaf_weights.sum() * (0.5 + 1e-12)
        medians = [
            value
            for value in np.unique(y[leaf_weights > 0])
            if max(leaf_weights @ (y < value), leaf_weights @ (y > value)) <= half_weight
        ]
        endpoints = (
            [leaf_values[leaf]] * 2 if leaf_values[leaf] in medians else [medians[0], medians[-1]]
        )
        tie_masks = [(y == endpoint) & (leaf_weights > 0) for endpoint in endpoints]
        rows.append(sum(tie_mask / tie_mask.sum() for tie_mask in tie_masks) / 2)
    return np.array(rows)


def compute_boosting_rows(baseline_query, baseline_train, rounds):
    """Return S after each round (Eqs. 12-14).

    A round is a list of (query_leaves, train_leaves, weights, learning_rate, penalty).
    """
    S_query, S_train = baseline_query, baseline_train
    stage_matrices = []
    for trees in rounds:
        residual_map = np.eye(len(S_train)) - S_train
        for query_leaves, train_leaves, weights, learning_rate, penalty in trees:
            S_query = (
                S_query
                + learning_rate
                * compute_tree_rows(query_leaves, train_leaves, weights, penalty)
                @ residual_map
            )
            S_train = (
                S_train
                + learning_rate
                * compute_tree_rows(train_leaves, train_leaves, weights, penalty)
                @ residual_map
            )
        stage_matrices.append(S_query)
    return stage_matrices


def compute_mean_rows(n_queries, weights):
    return np.tile(weights / weights.sum(), (n_queries, 1))


def _cast_to_float32(X):
    return X.astype(np.float32) if sparse.issparse(X) else np.asarray(X, dtype=np.float32)


def _compute_class_weights(model, y, sample_weight):
    class_weight = getattr(model, "class_weight", None)
    if class_weight is None or (class_weight == "balanced_subsample" and model.bootstrap):
        return 1.0
    if isinstance(class_weight, str) and hasattr(model, "_sample_weight"):
        class_totals = {label: sample_weight[y == label].sum() for label in set(y)}
        return np.array(
            [sample_weight.sum() / (len(class_totals) * class_totals[label]) for label in y]
        )
    return compute_sample_weight("balanced" if isinstance(class_weight, str) else class_weight, y)


def _apply_tree(model, tree_index, X):
    tree = getattr(model, "estimators_", [model])[tree_index]
    is_bagging = hasattr(model, "estimators_features_")
    columns = model.estimators_features_[tree_index] if is_bagging else slice(None)
    if getattr(tree, "is_categorical_", None) is None:
        return tree.apply(_cast_to_float32(X)[:, columns])
    if is_bagging:
        return tree.apply(np.asarray(X)[:, columns])
    return model.apply(X).reshape(len(X), -1)[:, tree_index]


def iter_tree_data(model, X, X_train, y, sample_weight=None):
    """Yield each tree's query leaves, training leaves, row weights and bootstrap counts."""
    n_train = len(y)
    input_weights = np.ones(n_train) if sample_weight is None else np.asarray(sample_weight)
    is_bagging = hasattr(model, "estimators_features_")
    trees = getattr(model, "estimators_", [model])
    sample_indices_by_tree = (
        model.estimators_samples_ if trees[0] is not model else [np.arange(n_train)]
    )
    uses_weighted_bootstrap = hasattr(model, "_sample_weight") and (is_bagging or model.bootstrap)
    class_weights = _compute_class_weights(model, y, input_weights.astype(float))
    base_weights = (
        np.ones(n_train)
        if uses_weighted_bootstrap
        else input_weights
        if np.isscalar(class_weights)
        else input_weights * class_weights
    )
    for tree_index, (tree, sample_indices) in enumerate(
        zip(trees, sample_indices_by_tree, strict=True)
    ):
        bootstrap_counts = np.bincount(sample_indices, minlength=n_train)
        weights = (bootstrap_counts * base_weights).astype(np.result_type(base_weights, np.float32))
        if getattr(model, "class_weight", None) == "balanced_subsample" and model.bootstrap:
            weights *= compute_sample_weight("balanced", y, indices=sample_indices)
        if is_bagging and getattr(tree, "class_weight", None):
            weights = weights * compute_sample_weight(tree.class_weight, y)
        leaves = (_apply_tree(model, tree_index, rows) for rows in (X, X_train))
        yield *leaves, weights.astype(float), bootstrap_counts


def compute_gradient_boosting_stages(model, X, X_train, y, sample_weight=None):
    X, X_train, n_train = _cast_to_float32(X), _cast_to_float32(X_train), len(y)
    train_indices = np.arange(n_train)
    if model.n_iter_no_change is not None:
        train_indices, _ = train_test_split(
            train_indices, test_size=model.validation_fraction, random_state=model.random_state
        )
    weights = np.zeros(n_train)
    weights[train_indices] = (
        1 if sample_weight is None else np.asarray(sample_weight)[train_indices]
    )
    baselines = [np.zeros((rows.shape[0], n_train)) for rows in (X, X_train)]
    for baseline, rows in zip(baselines, (X, X_train), strict=True):
        if model.init is None:
            baseline += compute_mean_rows(len(baseline), weights)
        elif model.init != "zero":
            init_weights = None if sample_weight is None else weights[train_indices]
            baseline[:, train_indices] = compute_smoother_matrix(
                model.init_, rows, X_train[train_indices], y[train_indices], init_weights
            )
    rng, rounds = np.random.RandomState(model.random_state), []
    for (tree,) in model.estimators_:
        in_bag_mask = np.ones(n_train)
        if model.subsample < 1:
            in_bag_mask[:] = 0
            n_in_bag = max(1, int(model.subsample * len(train_indices)))
            for row_index, uniform_value in enumerate(rng.uniform(size=len(train_indices))):
                in_bag_mask[train_indices[row_index]] = (
                    uniform_value * (len(train_indices) - row_index) < n_in_bag - in_bag_mask.sum()
                )
            rng.randint(0, 2**31 - 1)
        rounds.append(
            [(tree.apply(X), tree.apply(X_train), weights * in_bag_mask, model.learning_rate, 0)]
        )
    return compute_boosting_rows(*baselines, rounds)


def compute_smoother_matrix(model, X, X_train, y, sample_weight=None):
    """Return S for a scikit-learn tree, forest, bagging, gradient boosting or voting model."""
    if isinstance(model, VotingRegressor):
        member_matrices = [
            compute_smoother_matrix(member, X, X_train, y, sample_weight)
            for member in model.estimators_
        ]
        member_weights = model.weights or [1] * len(model.estimators)
        member_weights = [
            weight
            for weight, (_, member) in zip(member_weights, model.estimators, strict=True)
            if member != "drop"
        ]
        return np.average(member_matrices, axis=0, weights=member_weights)
    if isinstance(model, GradientBoostingRegressor):
        return compute_gradient_boosting_stages(model, X, X_train, y, sample_weight)[-1]
    tree_data = iter_tree_data(model, X, X_train, y, sample_weight)
    tree_matrices = [
        compute_median_rows(*arrays[:3], y, tree.tree_.value[:, 0, 0])
        if tree.criterion == "absolute_error"
        else compute_tree_rows(*arrays[:3])
        for tree, arrays in zip(getattr(model, "estimators_", [model]), tree_data, strict=True)
    ]
    return np.mean(tree_matrices, axis=0)


def compute_oob_smoother_matrix(model, X_train, y, sample_weight=None):
    tree_data = list(iter_tree_data(model, X_train, X_train, y, sample_weight))
    matrix_sum = sum(
        compute_tree_rows(*arrays[:3]) * (arrays[3] == 0)[:, None] for arrays in tree_data
    )
    return matrix_sum / np.maximum(sum(arrays[3] == 0 for arrays in tree_data), 1)[:, None]


def compute_singular_kernel(model, X, X_train):
    """Return weights proportional to distance ** -exponent, and zero beyond the bandwidth."""
    n_train, n_features = X_train.shape
    exponent = model.exponent or 0.49 * n_features
    bandwidth = model.bandwidth or (np.ptp(X_train, axis=0).max() or 1) * n_train ** (
        -1 / (2 + n_features)
    )
    rows = []
    for distances in np.linalg.norm(X[:, None] - X_train, axis=2):
        if not distances.all():
            rows.append((distances == 0) / np.sum(distances == 0))
        elif distances.min() > bandwidth:
            rows.append(np.full(n_train, 1 / n_train))
        else:
            rows.append(
                softmax(np.where(distances > bandwidth, -np.inf, -exponent * np.log(distances)))
            )
    return np.array(rows)
