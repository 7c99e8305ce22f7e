"""Tests of CatBoost's losses, leaf estimation steps, classifiers and target statistics."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.datasets import load_breast_cancer, load_iris

from sklearn_smoother import Smoother, UnsupportedModelError
from sklearn_smoother._smoother import get_smoother_state, make_smoother

import model_parsers
from booster_assertions import (
    WEIGHTS,
    X_QUERY,
    X,
    assert_mismatch,
    assert_unsupported_model,
    make_booster_data,
    make_named_frame,
    y,
)

catboost = pytest.importorskip("catboost")
from sklearn_smoother._adapters.catboost import leaf_estimation  # noqa: E402
from sklearn_smoother._native import catboost_leaf_estimation  # noqa: E402

SMALL_MODEL_PARAMS = {
    "logging_level": "Silent",
    "thread_count": 1,
    "allow_writing_files": False,
    "iterations": 8,
    "depth": 3,
    "learning_rate": 0.25,
}
Y_BINARY, Y_MULTICLASS, Y_COUNTS = (y > 4) * 1, np.digitize(y, [3.3, 4.6]), np.round(y).clip(0)
TEN_STEP_PARAMS = {"leaf_estimation_iterations": 10}
TRAIN_FRAME, QUERY_FRAME = make_named_frame(X, "pqrstuvw"), make_named_frame(X_QUERY, "pqrstuvw")


def fit_model(loss, labels, features=X, weights=None, **options):
    is_classifier = loss.startswith(("Logloss", "CrossEntropy", "MultiClass"))
    model_class = catboost.CatBoostClassifier if is_classifier else catboost.CatBoostRegressor
    return model_class(loss_function=loss, **(SMALL_MODEL_PARAMS | options)).fit(
        features, labels, sample_weight=weights
    )


def assert_matches_predict(model, labels, features=X, query=X_QUERY, weights=None):
    smoother = Smoother(model, features, labels, sample_weight=weights)
    if not len(model.classes_):
        S = smoother.matrix(query, dense_output=True)
        assert_allclose(S @ labels, model.predict(query), 0, 2e-6 * np.abs(labels).max())
        return smoother
    for label, expected in zip(model.classes_, model.predict(query, "Probability").T, strict=True):
        S = smoother.select(class_label=label).matrix(query, dense_output=True)
        assert_allclose(S @ (labels == label), expected, 0, 2e-6)
        assert_allclose(S.sum(axis=1), 1, 0, 1e-9)
    return smoother


def corrupt_one_label(labels):
    corrupted_labels, row_index = labels.copy(), WEIGHTS.argmax()
    corrupted_labels[row_index] = labels.min() if labels[row_index] > labels.min() else labels.max()
    return corrupted_labels


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("n_steps", [1, 10])
@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("RMSE", y),
        ("Logloss", Y_BINARY),
        ("Poisson", Y_COUNTS),
        ("Tweedie:variance_power=1.4", Y_COUNTS),
        ("Huber:delta=4", y),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_matrix_matches_oracle(loss, labels, n_steps, weights):
    # With the Huber loss, CatBoost's backtracking would reject every step on this data.
    options = {"leaf_estimation_backtracking": "No"} if loss.startswith("Huber") else {}
    model = fit_model(loss, labels, weights=weights, leaf_estimation_iterations=n_steps, **options)
    S = assert_matches_predict(model, labels, weights=weights).matrix(X_QUERY, dense_output=True)
    assert_allclose(
        S,
        model_parsers.compute_oracle_stages(model, X_QUERY, X, labels, weights)[0][-1, 0],
        0,
        1e-5,
    )
    assert_mismatch(model, "y_train differs", X, corrupt_one_label(labels), weights)


@pytest.mark.parametrize(
    "options",
    [
        {"leaf_estimation_backtracking": "No", **TEN_STEP_PARAMS},
        {"leaf_estimation_method": "Gradient", "leaf_estimation_iterations": 1},
        {"leaf_estimation_method": "Gradient", "leaf_estimation_iterations": 40},
        {"l2_leaf_reg": 0, **TEN_STEP_PARAMS},
        {"grow_policy": "Lossguide", **TEN_STEP_PARAMS},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("Logloss", Y_BINARY),
        ("MultiClass", Y_BINARY),
        ("MultiClass", Y_MULTICLASS),
        ("MultiClassOneVsAll", Y_MULTICLASS),
    ],
    ids=["log_loss", "multiclass_2", "multiclass_3", "one_vs_all"],
)
def test_leaf_estimation_options(loss, labels, options):
    model = fit_model(loss, labels, weights=WEIGHTS, **options)
    assert_matches_predict(model, labels, weights=WEIGHTS)
    assert_mismatch(model, "y_train differs", X, corrupt_one_label(labels), WEIGHTS)


def test_backtracking_halves_steps():
    # The baseline mean is 1, so the first Newton step overshoots these large counts.
    labels = 10 * Y_COUNTS
    model = fit_model("Poisson", labels, **TEN_STEP_PARAMS)
    assert_matches_predict(model, labels)
    full_step_model = fit_model(
        "Poisson", labels, leaf_estimation_backtracking="No", iterations=1, **TEN_STEP_PARAMS
    )
    assert (
        np.abs(full_step_model.get_leaf_values()).max() > 2 * np.abs(model.get_leaf_values()).max()
    )


def test_large_leaves_use_moment_expansion(monkeypatch):
    calls, add_moments = [], catboost_leaf_estimation.add_moments
    monkeypatch.setattr(
        catboost_leaf_estimation, "add_moments", lambda *args: calls.append(add_moments(*args))
    )
    features, values = make_booster_data(3000, 5)
    labels = (values > 4) * 1
    model = fit_model("Logloss", labels, features, iterations=20, **TEN_STEP_PARAMS)
    assert_matches_predict(model, labels, features)
    assert len(calls) == 20
    assert_mismatch(model, "y_train differs", features, corrupt_one_label(labels))


def test_label_mismatch_stops_backtracking_search(monkeypatch):
    budgets, original_search = [], catboost_leaf_estimation.estimate_leaf_values
    monkeypatch.setattr(leaf_estimation, "MAX_SEARCH_ITERATIONS", 10)
    monkeypatch.setattr(
        catboost_leaf_estimation,
        "estimate_leaf_values",
        lambda *args: budgets.append(args[5]) or original_search(*args),
    )
    model = fit_model("Logloss", Y_BINARY, leaf_estimation_iterations=30)
    assert_mismatch(model, "leaf_estimation_backtracking='No'", X, corrupt_one_label(Y_BINARY))
    assert budgets == [2**11] + [0] * 7


def test_leaf_coefficient_with_zero_residual_sum():
    features, labels = np.repeat([[0.0], [1.0]], 8, axis=0), np.array([0, 1] * 4 + [1] * 8)
    model = fit_model(
        "Logloss",
        labels,
        features,
        iterations=1,
        leaf_estimation_backtracking="No",
        **TEN_STEP_PARAMS,
    )
    assert model.get_leaf_values()[0] == 0
    S = Smoother(model, features, labels).matrix(features[:1], dense_output=True)[0]
    # The leaf has hessian 2 and penalty 3, so each step removes 2/5 of the remaining residual.
    expected_weight = 0.25 * 0.25 * (1 - 0.6**10) / 2
    assert_allclose(S[1] - S[8], expected_weight, 1e-7)


def test_multiclass_matrix_matches_dense_formula():
    model, n_train = fit_model("MultiClass", Y_MULTICLASS, weights=WEIGHTS), len(X)
    leaves = model.calc_leaf_indexes(np.r_[X, X_QUERY]).T
    centered_labels, penalty = np.eye(3)[Y_MULTICLASS].T - 1 / 3, 3 * WEIGHTS.mean()
    # The raw predictions of class k are label_maps[k] @ centered_labels[k].
    label_maps = np.zeros((3, leaves.shape[1], n_train))
    for tree_leaves, leaf_values in zip(
        leaves, model.get_leaf_values().reshape(8, -1, 3), strict=True
    ):
        raw_predictions = np.einsum("kij,kj->ki", label_maps[:, :n_train], centered_labels)
        p, leaf_updates = (
            special.softmax(raw_predictions, axis=0),
            leaf_values[tree_leaves[:n_train]].T / 0.25,
        )
        member_weights = (tree_leaves[:, None] == tree_leaves[:n_train]) * WEIGHTS
        for k in range(3):
            h, cross_terms = p[k] * (1 - p[k]), np.delete(p * leaf_updates, k, axis=0).sum(axis=0)
            residuals = (k == Y_MULTICLASS) - p[k] + p[k] * cross_terms
            residual_map = (
                np.diag((residuals + h * raw_predictions[k]) / centered_labels[k])
                - h[:, None] * label_maps[k, :n_train]
            )
            label_maps[k] += (
                0.25 * member_weights @ residual_map / (member_weights @ h + penalty)[:, None]
            )
    p = model.predict_proba(X_QUERY).T
    log_means = (p - 1 / 3) / np.log(3 * p)
    baseline_weights = WEIGHTS / (3 * np.bincount(Y_MULTICLASS, WEIGHTS)[Y_MULTICLASS])
    smoother = Smoother(model, X, Y_MULTICLASS, sample_weight=WEIGHTS)
    for k in range(3):
        secants = log_means[k] * (np.eye(3)[k][:, None] - log_means / log_means.sum(axis=0))
        m = (
            np.einsum("lq,lqi,li->qi", secants, label_maps[:, n_train:], centered_labels)
            / centered_labels[k]
        )
        expected = m + (1 - m.sum(axis=1, keepdims=True)) * baseline_weights
        S = smoother.select(class_label=k).matrix(X_QUERY, dense_output=True)
        assert_allclose(S, expected, 0, 1e-6)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (Y_BINARY, {"class_weights": [1, 2.7]}),
        (Y_BINARY, {"scale_pos_weight": 3.3, "boost_from_average": True}),
        (Y_BINARY == 1, {"auto_class_weights": "SqrtBalanced"}),
        (np.array(["no", "yes"])[Y_BINARY], {"class_weights": {"yes": 3, "no": 0.4}}),
        (2.5 * Y_BINARY + 1, {}),
        (Y_MULTICLASS, {"auto_class_weights": "Balanced"}),
        (2 * Y_MULTICLASS, {"class_weights": {4: 1, 0: 2, 2: 3}}),
        (2 * Y_MULTICLASS, {"classes_count": 6, "class_weights": [1, 2, 3, 4, 5, 6]}),
        (np.array(list("nyz"))[Y_MULTICLASS], {"class_names": list("zqny")}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("has_categories", [False, True])
def test_class_labels_and_class_weights(labels, options, has_categories):
    loss = "Logloss" if len(set(labels)) == 2 else "MultiClass"
    features, query = (TRAIN_FRAME, QUERY_FRAME) if has_categories else (X, X_QUERY)
    model = fit_model(loss, labels, features, WEIGHTS, cat_features=[3] * has_categories, **options)
    assert_matches_predict(model, labels, features, query, WEIGHTS)


def test_cross_entropy_with_probability_labels():
    probabilities = special.expit(y - 4)
    model = fit_model("CrossEntropy", probabilities, boost_from_average=True, **TEN_STEP_PARAMS)
    S = Smoother(model, X, probabilities).matrix(X_QUERY)
    assert_allclose(S @ probabilities, model.predict_proba(X_QUERY)[:, 1], 0, 2e-6)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    "labels", [100 * y, y / 1000, Y_COUNTS / 10], ids=["large", "small", "tied"]
)
@pytest.mark.parametrize("loss", ["MAE", "Quantile:alpha=0.1", "Quantile:alpha=0.8;delta=0"])
def test_quantile_losses(loss, labels, weights):
    model = fit_model(loss, labels, weights=weights, iterations=30)
    S = assert_matches_predict(model, labels, weights=weights).matrix(X_QUERY, dense_output=True)
    assert_allclose(S.sum(axis=1), 1, 0, 1e-9)
    assert_mismatch(model, "y_train differs", X, labels[::-1], weights)


@pytest.mark.parametrize("labels", [100 * y, Y_COUNTS / 10], ids=["large", "tied"])
@pytest.mark.parametrize("backtracking", ["No", "AnyImprovement"])
def test_repeated_quantile_steps(backtracking, labels):
    options = {"leaf_estimation_iterations": 5, "leaf_estimation_backtracking": backtracking}
    model = fit_model("MAE", labels, iterations=30, learning_rate=0.05, **options)
    assert_matches_predict(model, labels)
    assert_mismatch(model, "y_train differs", X, labels[::-1])


def test_single_tree_median_leaf_weights():
    features, labels = np.repeat([[0.0], [1.0]], 3, axis=0), 100.0 * np.array([1, 2, 3, 7, 8, 9])
    S = Smoother(fit_model("MAE", labels, features, iterations=1), features, labels).matrix(
        features[-1:]
    )
    assert_allclose(S.toarray(), [[0, 0, 0.75, 0, 0.25, 0]], 0, 1e-7)


def test_unrepresentable_quantile_delta_raises():
    model = fit_model("Quantile:delta=0.01", Y_COUNTS - 4, boost_from_average=False)
    assert_unsupported_model(model, "delta=0'", X, Y_COUNTS - 4)


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        ("RMSE", y),
        ("MAE", y),
        ("Poisson", Y_COUNTS),
        ("Logloss", Y_BINARY),
        ("MultiClass", Y_MULTICLASS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_target_statistics(loss, labels):
    model = fit_model(
        loss, labels, TRAIN_FRAME, WEIGHTS, cat_features=[3], max_ctr_complexity=2, iterations=15
    )
    smoother = assert_matches_predict(model, labels, TRAIN_FRAME, QUERY_FRAME, WEIGHTS)
    # Training rows that are used as queries get their prediction-time leaves.
    if len(model.classes_):
        smoother = smoother.select(class_label=1)
    S = smoother.matrix(TRAIN_FRAME, dense_output=True)
    assert_allclose(smoother.matrix(dense_output=True), S, 0, 1e-12)
    assert_allclose(smoother.leverage(), S.diagonal(), 0, 1e-9)
    assert_allclose(smoother.squared_norms(), np.square(S).sum(axis=1), 1e-7)
    worker_smoother = make_smoother(
        pickle.loads(pickle.dumps(get_smoother_state(smoother).make_worker_copy()))
    )
    for restored_smoother in (worker_smoother, pickle.loads(pickle.dumps(smoother))):
        assert_array_equal(restored_smoother.matrix(TRAIN_FRAME, dense_output=True), S)
    assert_mismatch(model, "row order", TRAIN_FRAME[::-1], labels[::-1], WEIGHTS[::-1])


@pytest.mark.parametrize("one_hot_max_size", [2, 8])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, sparse.csr_matrix])
def test_integer_categories(convert, one_hot_max_size):
    features, query = (convert(array.round().astype(int)) for array in (X, X_QUERY))
    model = fit_model(
        "Logloss", Y_BINARY, features, cat_features=[3], one_hot_max_size=one_hot_max_size
    )
    assert_matches_predict(model, Y_BINARY, features, query)


def test_unsupported_version_raises(monkeypatch):
    monkeypatch.setattr(catboost, "__version__", "1.2.7")
    assert_unsupported_model(fit_model("RMSE", y), "minimum supported version is 1.2.9")


def test_target_statistics_matrix_matches_dense_formula():
    categories = X[:, 3:].astype(int)
    options = {"has_time": True, "simple_ctr": "Borders:Prior=0.5", "iterations": 1, "depth": 1}
    model = fit_model("RMSE", y, categories, cat_features=[0], **options)
    is_high, is_earlier = y > np.median(y), np.tril(categories == categories.T, -1)
    ctr_values = ((is_earlier & is_high).sum(axis=1) + 0.5) / (is_earlier.sum(axis=1) + 1)
    # get_leaf_weights()[0] is the training row count of the leaf with the lower ctr_values.
    train_leaves = ctr_values > np.sort(ctr_values)[int(model.get_leaf_weights()[0]) - 1]
    query_leaves = model.calc_leaf_indexes(categories)
    assert (query_leaves[:, 0] != train_leaves).any()
    member_mask = query_leaves == train_leaves
    tree_weights = 0.25 * member_mask / (member_mask.sum(axis=1, keepdims=True) + 3)
    expected = tree_weights + (1 - tree_weights.sum(axis=1, keepdims=True)) / len(y)
    assert_allclose(Smoother(model, categories, y).matrix(dense_output=True), expected, 0, 1e-7)


@pytest.mark.parametrize("file_format", ["cbm", "json"])
@pytest.mark.parametrize(
    ("loss", "labels"), [("Logloss", Y_BINARY), ("MultiClass", Y_MULTICLASS)], ids=["2", "3"]
)
def test_loaded_classifiers(tmp_path, file_format, loss, labels):
    path, labels = str(tmp_path / "model"), np.array(list("cab"))[labels]
    options = {"cat_features": [3], "auto_class_weights": "Balanced", "max_ctr_complexity": 2}
    fit_model(loss, labels, TRAIN_FRAME, **options, **TEN_STEP_PARAMS).save_model(path, file_format)
    model = catboost.CatBoost().load_model(path, file_format)
    explanation = assert_matches_predict(model, labels, TRAIN_FRAME, QUERY_FRAME).explain(
        QUERY_FRAME
    )
    assert_allclose(
        explanation.prediction, model.predict(QUERY_FRAME, "Probability").max(1), 0, 2e-6
    )


def test_best_model_with_target_statistics():
    model = catboost.CatBoostClassifier(
        cat_features=[3], **(SMALL_MODEL_PARAMS | TEN_STEP_PARAMS | {"iterations": 40})
    )
    model.fit(
        TRAIN_FRAME,
        Y_BINARY,
        eval_set=(TRAIN_FRAME, np.where(np.arange(len(y)) % 4, Y_BINARY, 1 - Y_BINARY)),
    )
    assert model.tree_count_ < 40
    assert_matches_predict(model, Y_BINARY, TRAIN_FRAME, QUERY_FRAME)


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_iris])
def test_row_l1_norms_are_bounded(load_dataset):
    features, labels = load_dataset(return_X_y=True)
    options = {"iterations": 200, "depth": 6, "learning_rate": 0.1, "border_count": 8}
    model = fit_model(
        "Logloss" if labels.max() == 1 else "MultiClass", labels, features[:, :4], **options
    )
    smoother = assert_matches_predict(model, labels, features[:, :4], features[::40, :4]).select(
        class_label=1
    )
    assert abs(smoother.matrix(features[::10, :4])).sum(axis=1).mean() < 20


def test_model_with_uncopyable_training_metrics():
    labels = 1e9 * y
    model = catboost.CatBoostRegressor(
        5, loss_function="Huber:delta=1e10", verbose=False, allow_writing_files=False
    ).fit(X, labels)
    with pytest.raises(UnsupportedModelError, match=r"del model.get_metadata\(\)\['training'\]"):
        Smoother(model, X, labels)
    del model.get_metadata()["training"]
    assert_allclose(
        Smoother(model, X, labels).matrix(X) @ labels, model.predict(X), atol=1e-5 * labels.max()
    )
