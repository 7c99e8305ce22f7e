"""Tests of forests: verification, out-of-bag rows, staged results and proximities."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.tree import DecisionTreeClassifier

from sklearn_smoother import (
    KernelForestRegressor,
    Smoother,
    SmootherForestRegressor,
    TrainingDataMismatchError,
    UnsupportedModelError,
    get_smoother_matrix,
)
from sklearn_smoother._smoother import get_smoother_state

import oracle
from cases import FOREST, GRADIENT_BOOSTING, TREE, clone_with_params, get_synthetic_dataset
from model_parsers import get_library_version

DATA = get_synthetic_dataset()
X, y, X_test = DATA.X, DATA.y, DATA.X_test
RESAMPLING_MODELS = [
    clone_with_params(FOREST, n_estimators=70, min_samples_leaf=3),
    ens.BaggingRegressor(n_estimators=30, bootstrap=False, max_samples=0.5, random_state=0),
]


def test_X_train_defaults_to_X():
    model = clone(FOREST).fit(X, y)
    assert_allclose(get_smoother_matrix(model, X) @ y, model.predict(X))
    for X_mismatched in (X_test, X[::-1], X + 0.1):
        with pytest.raises(TrainingDataMismatchError, match="X_train="):
            get_smoother_matrix(model, X_mismatched)
    with pytest.raises(TrainingDataMismatchError, match="X_train="):
        Smoother(model)


@pytest.mark.parametrize(
    "model", [TREE, FOREST, clone_with_params(FOREST, bootstrap=False), GRADIENT_BOOSTING]
)
def test_wrong_or_missing_sample_weight_raises(model):
    weighted_model = clone(model).fit(X, y, sample_weight=DATA.weights)
    with pytest.raises(TrainingDataMismatchError, match="sample_weight"):
        Smoother(weighted_model, X, sample_weight=DATA.weights[::-1])
    with pytest.raises(TrainingDataMismatchError, match="sample_weight"):
        Smoother(clone(model).fit(X, y), X, sample_weight=DATA.weights + 1)
    if hasattr(weighted_model, "_sample_weight"):
        assert_allclose(get_smoother_matrix(weighted_model, X) @ y, weighted_model.predict(X))
    else:
        with pytest.raises(TrainingDataMismatchError, match="sample_weight"):
            Smoother(weighted_model, X)


def test_class_weight_requires_y_train():
    model = ens.RandomForestClassifier(3, class_weight="balanced").fit(X, DATA.classes)
    with pytest.raises(TrainingDataMismatchError, match="y_train"):
        Smoother(model, X)
    with pytest.raises(TrainingDataMismatchError, match="'z' in y_train is not one of"):
        Smoother(model, X, np.full(len(X), "z"))


def test_unfitted_model_and_non_model_raise():
    with pytest.raises(NotFittedError):
        Smoother(clone(FOREST), X)
    for non_model in (None, X, ens.RandomForestRegressor):
        with pytest.raises(UnsupportedModelError, match="not an estimator instance"):
            get_smoother_matrix(non_model, X)


def test_unsupported_parameter_is_detected_after_set_params():
    model = clone_with_params(FOREST, monotonic_cst=[1, 0, 0, 0, 0]).fit(X, y)
    with pytest.raises(UnsupportedModelError, match=r"monotonic_cst.*XGBoost"):
        Smoother(model.set_params(monotonic_cst=None), X)


@pytest.mark.skipif(get_library_version("sklearn") < (1, 9), reason="new in 1.9")
def test_sample_weight_is_recovered_from_fitted_forest():
    classifier = ens.RandomForestClassifier(3, class_weight={"a": 3, "b": 1, "c": 0.5})
    for model, labels in ((clone(FOREST), y), (classifier, DATA.classes)):
        model.fit(X, labels, sample_weight=DATA.weights)
        assert_allclose(get_smoother_state(Smoother(model, X, labels)).sample_weight, DATA.weights)


@pytest.mark.parametrize(
    "template", [FOREST, ens.BaggingRegressor(random_state=0), GRADIENT_BOOSTING]
)
def test_warm_start(template):
    model = clone_with_params(template, warm_start=True, n_estimators=3).fit(X, y)
    initial_smoother = Smoother(model, X, y)
    initial_predictions = model.predict(X_test)
    model.set_params(n_estimators=8).fit(X, y)
    single_fit_model = clone_with_params(template, n_estimators=8).fit(X, y)
    expected = oracle.compute_smoother_matrix(single_fit_model, X_test, X, y)
    assert_allclose(Smoother(model, X, y).matrix(X_test).toarray(), expected, atol=1e-13)
    assert_allclose(initial_smoother.matrix(X_test) @ y, initial_predictions)


def test_unseeded_warm_start_bagging_raises():
    model = ens.BaggingRegressor(warm_start=True).fit(X, y).set_params(n_estimators=12).fit(X, y)
    with pytest.raises(UnsupportedModelError, match="random_state"):
        Smoother(model, X, y)


@pytest.mark.skipif(get_library_version("sklearn") < (1, 9), reason="new in 1.9")
def test_max_samples_above_row_count():
    model = clone_with_params(FOREST, max_samples=9.0, random_state=None).fit(X, y)
    assert_allclose(
        get_smoother_matrix(model, X).toarray(), oracle.compute_smoother_matrix(model, X, X, y)
    )


def test_multioutput_forest():
    Y = np.column_stack([y, X[:, 0]])
    model = clone(FOREST).fit(X, Y)
    smoother = Smoother(model, X, Y)
    assert_allclose(smoother.matrix(X_test) @ Y, model.predict(X_test))
    assert_allclose(smoother.explain(X_test, output=1).prediction, model.predict(X_test)[:, 1])
    assert np.isin(smoother.quantiles(X_test, output=1), Y[:, 1]).all()
    with pytest.raises(ValueError, match="output="):
        smoother.explain(X_test)
    with pytest.raises(TrainingDataMismatchError, match="columns"):
        Smoother(model, X, y)

    classes = np.column_stack([DATA.classes, np.where(X[:, 0] > 0.5, "u", "v")])
    model = ens.RandomForestClassifier(5, max_depth=3, class_weight="balanced_subsample")
    S = get_smoother_matrix(model.fit(X, classes), X, y_train=classes)
    for column, output_classes, expected in zip(
        classes.T, model.classes_, model.predict_proba(X), strict=True
    ):
        assert_allclose(S @ (column[:, None] == output_classes), expected, atol=1e-14)


def test_embedding_has_weights_and_proximities():
    model = ens.RandomTreesEmbedding(9, random_state=0).fit(X)
    smoother, leaf_indicators = Smoother(model, X), model.transform(X)
    assert_allclose(smoother.matrix().toarray(), oracle.compute_smoother_matrix(model, X, X, y))
    assert_allclose(
        smoother.proximity().toarray(), (leaf_indicators @ leaf_indicators.T).toarray() / 9
    )


@pytest.mark.filterwarnings("ignore:.*recommended", "ignore:.*drawn by every tree")
@pytest.mark.parametrize("weights", [None, DATA.weights + 0.5])
@pytest.mark.parametrize("template", RESAMPLING_MODELS)
def test_out_of_bag_matches_oracle(template, weights):
    model = clone(template).fit(X, y, sample_weight=weights)
    smoother = Smoother(model, X, y, sample_weight=weights)
    S = oracle.compute_oob_smoother_matrix(model, X, y, weights)
    assert_allclose(smoother.matrix(oob=True).toarray(), S, atol=1e-14)
    assert_allclose(smoother.operator(oob=True) @ y, S @ y)
    assert_allclose(smoother.operator(oob=True).T @ y, S.T @ y)
    assert_allclose(smoother.top_k(k=1, oob=True)[1][:, 0], S.max(axis=1))
    assert_allclose(
        smoother.squared_norms(oob=True)[S.any(axis=1)], np.square(S[S.any(axis=1)]).sum(axis=1)
    )


def test_out_of_bag_equals_scikit_learn():
    model = clone_with_params(FOREST, n_estimators=30, oob_score=True).fit(X, y)
    assert_allclose(Smoother(model, X).matrix(oob=True) @ y, model.oob_prediction_)


def test_always_in_bag_rows_warn_and_give_nan():
    model = clone_with_params(FOREST, n_estimators=2).fit(X, y)
    smoother, S = Smoother(model, X, y), oracle.compute_oob_smoother_matrix(model, X, y)
    always_in_bag_mask = ~S.any(axis=1)
    with pytest.warns(UserWarning, match=f"{always_in_bag_mask.sum()} of 80") as warning_records:
        effective_parameters = smoother.effective_parameters(oob=True)
    assert len(warning_records) == 1
    assert_allclose(effective_parameters, 80 * np.square(S[~always_in_bag_mask]).sum(axis=1).mean())
    with pytest.warns(UserWarning, match="drawn by every tree"):
        assert_allclose(smoother.matrix(oob=True).toarray(), S)
        assert_array_equal(
            np.isnan(smoother.local_effective_neighbors(oob=True)), always_in_bag_mask
        )
        assert_array_equal(np.isnan(smoother.quantiles(q=0.5, oob=True)), always_in_bag_mask)
        assert_array_equal(np.isnan(smoother.label_outlier_scores()), always_in_bag_mask)
        assert_array_equal(smoother.top_k(oob=True)[0][:, 0] < 0, always_in_bag_mask)


def test_out_of_bag_requires_resampling_and_rejects_X():
    for model in (
        TREE,
        clone_with_params(FOREST, bootstrap=False),
        clone_with_params(GRADIENT_BOOSTING, subsample=0.5),
    ):
        with pytest.raises(UnsupportedModelError, match="bootstrap=True"):
            Smoother(clone(model).fit(X, y), X).matrix(oob=True)
    with pytest.raises(ValueError, match="X=None"):
        Smoother(clone(FOREST).fit(X, y), X).matrix(X, oob=True)


@pytest.mark.parametrize("template", [FOREST, *RESAMPLING_MODELS])
def test_staged_effective_parameters_match_oracle(template):
    model = clone(template).fit(X, y)
    tree_matrices = [
        oracle.compute_tree_rows(*tree_data[:3])
        for tree_data in oracle.iter_tree_data(model, X_test, X, y)
    ]
    staged_matrices = (
        np.cumsum(tree_matrices, axis=0) / np.arange(1, len(tree_matrices) + 1)[:, None, None]
    )
    expected = len(X) * np.square(staged_matrices).sum(axis=2).mean(axis=1)
    assert_allclose(Smoother(model, X).staged_effective_parameters(X_test), expected)


@pytest.mark.parametrize("template", RESAMPLING_MODELS)
def test_proximity_matches_oracle(template):
    model = clone(template).fit(X, y)
    smoother, per_tree_data = Smoother(model, X), list(oracle.iter_tree_data(model, X_test, X, y))
    expected = np.mean(
        [query_leaves[:, None] == train_leaves for query_leaves, train_leaves, *_ in per_tree_data],
        axis=0,
    )
    assert_array_equal(smoother.proximity(X_test).toarray(), expected)
    both_oob_mask = np.array(
        [np.outer(in_bag_counts == 0, in_bag_counts == 0) for *_, in_bag_counts in per_tree_data]
    )
    same_leaf_mask = np.array(
        [train_leaves[:, None] == train_leaves for _, train_leaves, *_ in per_tree_data]
    )
    expected = (same_leaf_mask & both_oob_mask).sum(axis=0) / np.maximum(
        both_oob_mask.sum(axis=0), 1
    )
    assert_array_equal(smoother.proximity(oob=True, dense_output=True), expected)


def test_matrix_with_skewed_row_nonzero_counts():
    # Rows with X[:, 0] < 0.1 share one large leaf, so some blocks exceed the capacity that is
    # estimated from a typical row.
    rng = np.random.default_rng(0)
    X_train = rng.random((9000, 2))
    labels = np.where(X_train[:, 0] < 0.1, 0, rng.normal(size=9000))
    queries = np.sort(rng.random((700, 2)) ** 2, axis=0)[::-1]
    model = clone_with_params(FOREST, n_estimators=3, max_features=1.0).fit(X_train, labels)
    S = get_smoother_matrix(model, queries, X_train=X_train)
    assert abs(S - oracle.compute_smoother_matrix(model, queries, X_train, labels)).max() < 1e-15


def test_bagging_under_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        # With sample_weight=False, bagging fits each tree on a resampled copy of the rows.
        regressor_tree, classifier_tree = (
            tree.set_fit_request(sample_weight=False)
            for tree in (clone_with_params(TREE), DecisionTreeClassifier())
        )
        model = ens.BaggingRegressor(regressor_tree, random_state=0).fit(X, y)
        rare_class_labels = np.r_[2, 1 * (y[1:] > y.mean())]
        classifier = ens.BaggingClassifier(classifier_tree, random_state=0).fit(
            X, rare_class_labels
        )
    assert_allclose(get_smoother_matrix(model, X, y_train=y) @ y, model.predict(X))
    with pytest.raises(TrainingDataMismatchError):
        Smoother(model, X[::-1])
    with pytest.raises(UnsupportedModelError, match="metadata routing"):
        Smoother(classifier, X, rare_class_labels)


def test_voting_members_with_different_labels_raise():
    members = [SmootherForestRegressor(2).fit(X[k::2], y[k::2]) for k in (0, 1)]
    voting_model = ens.VotingRegressor(
        [(str(k), FrozenEstimator(member)) for k, member in enumerate(members)]
    )
    with pytest.raises(UnsupportedModelError, match="different labels"):
        Smoother(voting_model.fit(X, y))


def test_kernel_forest_oob_weights_are_zero_for_always_in_bag_rows():
    smoother = KernelForestRegressor(clone_with_params(FOREST, n_estimators=2)).fit(X, y).smoother_
    with pytest.warns(UserWarning, match="drawn by every tree"):
        out_of_bag_mask = ~np.isnan(smoother.squared_norms(oob=True))
        assert_allclose(smoother.matrix(oob=True).sum(axis=1), out_of_bag_mask)
        assert_allclose(smoother.operator(oob=True) @ np.ones(len(y)), out_of_bag_mask)
