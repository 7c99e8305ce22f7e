"""Tests of decision trees, forests and bagging with criterion="absolute_error" (median leaves)."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn.base import clone
from sklearn.tree import DecisionTreeRegressor

import sklearn_smoother as sm
from sklearn_smoother import Smoother, TrainingDataMismatchError

import oracle
from cases import SMALL_ENSEMBLE_PARAMS, clone_with_params, get_synthetic_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree", "ignore:.*recommended")

X, y, X_test = get_synthetic_dataset().X, get_synthetic_dataset().y, get_synthetic_dataset().X_test
MEDIAN_PARAMS = {"criterion": "absolute_error", "min_samples_leaf": 4}
TREE = DecisionTreeRegressor(random_state=0, **MEDIAN_PARAMS)
FOREST = ens.RandomForestRegressor(**MEDIAN_PARAMS, **SMALL_ENSEMBLE_PARAMS)
MODELS = [
    TREE,
    clone_with_params(TREE, min_samples_leaf=1, ccp_alpha=0.02),
    FOREST,
    ens.ExtraTreesRegressor(**MEDIAN_PARAMS, **SMALL_ENSEMBLE_PARAMS),
    ens.BaggingRegressor(TREE, max_features=0.6, **SMALL_ENSEMBLE_PARAMS),
]
WEIGHTS = {
    "none": None,
    "integer": np.arange(len(y)) % 4,
    "constant": np.full(len(y), 0.1),
    "mixed": get_synthetic_dataset().weights,
}


def iter_tree_matrices(model, queries, labels, output=0):
    """Yield each tree's median weight matrix, mean weight matrix and out-of-bag mask."""
    trees = getattr(model, "estimators_", [model])
    tree_parts = oracle.iter_tree_data(model, queries, X, labels)
    for tree, (query_leaves, train_leaves, in_bag_weights, in_bag_counts) in zip(
        trees, tree_parts, strict=True
    ):
        leaf_values = tree.tree_.value[:, output, 0]
        median_weights = oracle.compute_median_rows(
            query_leaves, train_leaves, in_bag_weights, labels, leaf_values
        )
        yield (
            median_weights,
            oracle.compute_tree_rows(query_leaves, train_leaves, in_bag_weights),
            in_bag_counts == 0,
        )


@pytest.mark.parametrize("labels", [y, np.round(y)], ids=["distinct", "tied"])
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("template", MODELS)
def test_entries_match_oracle(template, weights, labels):
    model = clone(template).fit(X, labels, sample_weight=weights)
    smoother = Smoother(model, X, labels, sample_weight=weights)
    S = smoother.matrix(X_test, dense_output=True)
    expected = oracle.compute_smoother_matrix(model, X_test, X, labels, weights)
    assert_allclose(S, expected, atol=1e-14)
    assert_allclose(S @ labels, model.predict(X_test), rtol=1e-13)
    assert_allclose(smoother.operator(X_test).T @ np.ones(len(S)), S.sum(axis=0), atol=1e-13)
    assert_allclose(smoother.squared_norms(X_test), np.square(S).sum(axis=1))
    assert_allclose(smoother.leverage(), smoother.matrix().diagonal(), atol=1e-14)


def test_median_weight_is_split_between_middle_and_tied_labels():
    X_train = [[0]] * 3 + [[1]] * 4 + [[2]] * 4
    labels = [1, 2, 9, 20, 21, 23, 29, 40, 41, 41, 45]
    tree = DecisionTreeRegressor(criterion="absolute_error").fit(X_train, labels)
    S = Smoother(tree, X_train, labels).matrix([[0], [1], [2]], dense_output=True)
    assert_array_equal(S.sum(axis=0), [0, 1, 0, 0, 0.5, 0.5, 0, 0, 0.5, 0.5, 0])


def test_out_of_bag_matrix_matches_oracle():
    model = clone_with_params(FOREST, n_estimators=25, oob_score=True).fit(X, y)
    median_weights, _, oob_mask = map(np.array, zip(*iter_tree_matrices(model, X, y), strict=True))
    expected = (median_weights * oob_mask[:, :, None]).sum(axis=0) / oob_mask.sum(axis=0)[:, None]
    S = Smoother(model, X, y).matrix(oob=True, dense_output=True)
    assert_allclose(S, expected, atol=1e-14)
    assert_allclose(S @ y, model.oob_prediction_)


def test_quantiles_use_all_leaf_samples():
    voting = ens.VotingRegressor([("only", FOREST)]).fit(X, y)
    model = voting.estimators_[0]
    leaf_weights = np.mean(
        [mean_weights for _, mean_weights, _ in iter_tree_matrices(model, X_test, y)], axis=0
    )
    levels = [0.0137, 0.437, 0.9871]
    expected = [np.quantile(y, levels, weights=row, method="inverted_cdf") for row in leaf_weights]
    for estimator in (model, voting):
        assert_array_equal(Smoother(estimator, X, y).quantiles(X_test, levels), expected)


def test_kernel_forest_uses_all_leaf_samples():
    kernel_forest = sm.KernelForestRegressor(FOREST).fit(X, y)
    tree_parts = oracle.iter_tree_data(kernel_forest.estimator_, X_test, X, y)
    kernel_weights = sum(
        (query_leaves[:, None] == train_leaves) * in_bag_weights
        for query_leaves, train_leaves, in_bag_weights, _ in tree_parts
    )
    assert_allclose(kernel_forest.predict(X_test), kernel_weights @ y / kernel_weights.sum(axis=1))


def test_medians_are_computed_per_output():
    Y = np.column_stack([y, X[:, 4]])
    model = clone(FOREST).fit(X, Y)
    smoother, norms = pickle.loads(pickle.dumps(Smoother(model, X, Y))), []
    for output, labels in enumerate(Y.T):
        S = np.mean(
            [
                median_weights
                for median_weights, *_ in iter_tree_matrices(model, X_test, labels, output)
            ],
            0,
        )
        assert_allclose(smoother.select(output=output).matrix(X_test).toarray(), S, atol=1e-14)
        norms.append(np.square(S).sum(axis=1))
    assert_allclose(smoother.squared_norms(X_test), np.mean(norms, axis=0))
    with pytest.raises(ValueError, match="output=0"):
        smoother.matrix(X_test)


def test_missing_or_mismatched_y_train_raises():
    model = clone(TREE).fit(X, y)
    with pytest.raises(TrainingDataMismatchError, match=r"absolute_error.*y_train"):
        Smoother(model, X)
    with pytest.raises(TrainingDataMismatchError, match=r"stores median .* but y_train gives"):
        Smoother(model, X, y[::-1])
    for row in range(0, len(y), 7):
        with pytest.raises(TrainingDataMismatchError, match="y_train differs"):
            Smoother(model, X, y + 1e-3 * (np.arange(len(y)) == row))


def test_forest_with_mixed_criteria_raises():
    model = clone_with_params(FOREST, warm_start=True).fit(X, y)
    model.set_params(criterion="squared_error", n_estimators=9).fit(X, y)
    with pytest.raises(sm.UnsupportedModelError, match="7 of 9 trees"):
        Smoother(model, X, y)


@pytest.mark.parametrize("seed", range(20))
def test_predictions_match_with_random_weights_and_tied_labels(seed):
    rng = np.random.default_rng(seed)
    labels = np.round(y * 10.0 ** rng.integers(-1, 3)) + rng.choice([0, 1e6])
    weights = rng.choice([0, 0.1, 0.2, 0.3, 1 / 3, 7], len(y)).astype(rng.choice(["f4", "f8"]))
    model = clone_with_params(FOREST, bootstrap=bool(seed % 2), max_features=0.5, random_state=seed)
    smoother = Smoother(model.fit(X, labels, weights), X, labels, sample_weight=weights)
    assert_allclose(smoother.matrix(X_test) @ labels, model.predict(X_test), rtol=1e-13)
