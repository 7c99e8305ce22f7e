"""Fuzz tests: each random model matches the oracle or raises a documented error."""

import os
import warnings
from collections import Counter
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble as ens
from sklearn.base import is_classifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor

import sklearn_smoother as sm

import oracle
from cases import encode_targets, predict_response
from model_parsers import get_library_version

MAX_EXAMPLES = int(os.environ.get("FUZZ_DRAWS", "200"))
FUZZ_SETTINGS = settings(
    max_examples=MAX_EXAMPLES, deadline=None, database=None, suppress_health_check=HealthCheck
)
sample_from = st.sampled_from
SEEDS = st.integers(0, 2**31 - 1)

TREE_PARAMS = {
    "max_depth": sample_from([None, 1, 3]),
    "min_samples_leaf": sample_from([1, 1, 3]),
    "max_leaf_nodes": sample_from([None, None, 5]),
    "max_features": sample_from([1.0, 1, 0.5]),
    "ccp_alpha": sample_from([0.0, 0.0, 0.02]),
    "random_state": SEEDS,
}
CRITERION = sample_from(["squared_error"] * 6 + ["poisson", "absolute_error"])
N_ESTIMATORS = st.integers(1, 5)
CLASS_WEIGHT = sample_from([None, "balanced"])
REGRESSOR_TREES = st.builds(DecisionTreeRegressor, criterion=CRITERION, **TREE_PARAMS) | st.builds(
    ExtraTreeRegressor, **TREE_PARAMS
)
CLASSIFIER_TREES = st.builds(DecisionTreeClassifier, class_weight=CLASS_WEIGHT, **TREE_PARAMS)


@st.composite
def draw_forest(draw, estimator_classes, **options):
    bootstrap = draw(st.booleans())
    max_samples = draw(sample_from([None, 0.5, 2])) if bootstrap else None
    sampling_params = {"bootstrap": st.just(bootstrap), "max_samples": st.just(max_samples)}
    return draw(
        st.builds(
            draw(sample_from(estimator_classes)),
            N_ESTIMATORS,
            **sampling_params,
            **options,
            **TREE_PARAMS,
        )
    )


FORESTS = draw_forest(
    [ens.RandomForestRegressor, ens.ExtraTreesRegressor, sm.SmootherForestRegressor],
    criterion=CRITERION,
)
BAGGING_PARAMS = {
    "n_estimators": N_ESTIMATORS,
    "max_samples": sample_from([1.0, 0.6]),
    "max_features": sample_from([1.0, 0.6]),
    "bootstrap": st.booleans(),
    "bootstrap_features": st.booleans(),
    "random_state": SEEDS,
}
BOOSTERS = st.builds(
    ens.GradientBoostingRegressor,
    n_estimators=N_ESTIMATORS,
    learning_rate=sample_from([0.1, 1.0, 0.0, 1.7]),
    subsample=sample_from([1.0, 0.6]),
    n_iter_no_change=sample_from([None, None, 2]),
    init=sample_from([None, None, "zero"]) | REGRESSOR_TREES,
    **TREE_PARAMS,
)
MODELS = st.one_of(
    REGRESSOR_TREES,
    CLASSIFIER_TREES,
    FORESTS,
    draw_forest(
        [ens.RandomForestClassifier, ens.ExtraTreesClassifier, sm.SmootherForestClassifier],
        class_weight=CLASS_WEIGHT | st.just("balanced_subsample"),
    ),
    st.builds(ens.BaggingRegressor, REGRESSOR_TREES, **BAGGING_PARAMS),
    st.builds(ens.BaggingClassifier, CLASSIFIER_TREES, **BAGGING_PARAMS),
    BOOSTERS,
    st.builds(
        lambda a, b: ens.VotingRegressor([("a", a), ("b", b)], weights=[1, 3]), FORESTS, BOOSTERS
    ),
)
INPUT_CONVERTERS = {
    "array": np.asarray,
    "float32": lambda X: X.astype(np.float32),
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "list": lambda X: X.tolist(),
    "frame": lambda X: pd.DataFrame(X).add_prefix("x"),
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
}


@st.composite
def draw_dataset(draw, missing_fractions=(0, 0, 0, 0.2)):
    """Return X_train, X_test, y and rng, with ties, duplicate rows, offsets and extreme scales."""
    rng = np.random.default_rng(draw(SEEDS))
    n_rows, n_features = draw(st.integers(1, 70)), draw(st.integers(1, 5))
    X = rng.normal(size=(n_rows + 9, n_features))
    y = np.abs(X[:n_rows].sum(axis=1) + rng.normal(size=n_rows))
    if draw(st.booleans()):
        X, y = X.round(), y.round()
        X[n_rows:] += rng.choice([0, 0.5], size=(9, n_features))
    X = X * draw(sample_from([1, 1, 1e-6, 1e30])) + draw(sample_from([0, 0, 1e7]))
    X[rng.random(X.shape) < draw(sample_from(missing_fractions))] = np.nan
    y = y * draw(sample_from([1, 1, 1e-9, 1e-6, 1e5, 1e9])) + draw(sample_from([0, 0, 1e9]))
    row_indices = np.arange(n_rows) % max(1, n_rows // draw(sample_from([1, 1, 1, 3])))
    return X[row_indices], X[n_rows:], y[row_indices], rng


def assert_methods_match_matrix(smoother, X, S, y):
    assert_array_equal(smoother.matrix(X).toarray(), S)
    assert_allclose(smoother.squared_norms(X), np.square(S).sum(axis=1), atol=1e-11)
    assert_allclose(smoother.operator(X).T @ np.eye(len(S)), S.T, atol=1e-11)
    assert_allclose(smoother.leverage(), smoother.matrix().diagonal(), atol=1e-11)
    assert_array_equal(np.abs(smoother.explain(X, k=2).weights[:, 0]), np.abs(S).max(axis=1))
    has_medians = "absolute_error" in str(smoother._state.model.get_params())
    if (
        y.dtype == float
        and not smoother._state.operator.has_signed_weights
        and S[0].any()
        and not has_medians
    ):
        median = np.quantile(y, 0.5 - 1e-12, weights=S[0], method="inverted_cdf")
        assert smoother.quantiles(X, 0.5)[0] == median


def collect_trees(model):
    if hasattr(model, "tree_"):
        return [model]
    members = np.ravel(model.estimators_) if hasattr(model, "init_") else model.estimators_
    submodels = [*members, getattr(model, "init_", None)]
    submodels = [
        submodel
        for submodel in submodels
        if hasattr(submodel, "tree_") or hasattr(submodel, "estimators_")
    ]
    return [tree for submodel in submodels for tree in collect_trees(submodel)]


def get_expected_error_pattern(model, X):
    if any(tree.tree_.n_node_samples[0] == 0 for tree in collect_trees(model)):
        return "zero weight"
    return "NaN" if np.isnan(X).any() and get_library_version("sklearn") < (1, 8) else None


@seed(0)
@FUZZ_SETTINGS
@given(
    MODELS,
    draw_dataset(),
    sample_from(list(INPUT_CONVERTERS)),
    sample_from([None, None, np.float64, np.float32, int]),
)
def test_sklearn_models_match_oracle(model, dataset, input_format, weight_dtype):
    X, X_test, y, rng = dataset
    if is_classifier(model):
        # Three balanced classes, or 20 whose frequencies decrease geometrically.
        frequencies = np.ones(3) if rng.random() < 0.5 else 0.75 ** np.arange(20)
        class_names = list(ascii_lowercase[: len(frequencies)])
        y = rng.choice(class_names, len(y), p=frequencies / frequencies.sum())
    weights = weight_dtype and rng.choice([0, 0.7, 1, 3.1], len(y)).astype(weight_dtype)
    X_train, X_query = INPUT_CONVERTERS[input_format](X), INPUT_CONVERTERS[input_format](X_test)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = predict_response(model.fit(X_train, y, sample_weight=weights), X_query)
            predict_response(model, X_train)
        except ValueError, ZeroDivisionError:
            assume(False)
        # Non-finite predictions mean that a tree was fitted on rows with zero total weight.
        assume(np.isfinite(expected).all() and (weights is None or weights.any()))
        if error_pattern := get_expected_error_pattern(model, X):
            with pytest.raises(sm.UnsupportedModelError, match=f"{error_pattern}|NaN"):
                sm.Smoother(model, X_train, y, sample_weight=weights)
            return
        smoother = sm.Smoother(model, X_train, y, sample_weight=weights)
        S_expected = oracle.compute_smoother_matrix(model, X_test, X, y, weights)
    S = smoother.matrix(X_query, dense_output=True)
    labels = encode_targets(model, y)
    assert_allclose(S, S_expected, rtol=0, atol=1e-11)
    assert_allclose(S @ labels, expected, rtol=0, atol=1e-10 * np.abs(labels).max())
    assert_methods_match_matrix(smoother, X_query, S, y)


AGGREGATION = sample_from(["mean", "void_free", "kernel"])
PACKAGE_MODELS = st.one_of(
    st.builds(
        sm.CenteredForestRegressor,
        N_ESTIMATORS,
        depth=sample_from([None, 0, 3, 52]),
        aggregation=AGGREGATION,
        random_state=SEEDS,
    ),
    st.builds(
        sm.CenteredForestRegressor, st.none(), depth=st.integers(0, 4), aggregation=AGGREGATION
    ),
    st.builds(
        sm.MedianForestRegressor,
        N_ESTIMATORS,
        max_samples=sample_from([None, 0.5, 1]),
        min_samples_leaf=sample_from([1, 2, 100]),
        random_state=SEEDS,
    ),
    st.builds(
        sm.SingularKernelRegressor, sample_from([None, 0.1, 50]), sample_from([None, 0.5, np.inf])
    ),
)


@seed(0)
@settings(FUZZ_SETTINGS, max_examples=MAX_EXAMPLES // 2)
@given(PACKAGE_MODELS, draw_dataset(missing_fractions=[0]))
def test_package_models_are_exact(model, dataset):
    X, X_test, y, _ = dataset
    smoother = model.fit(X, y).smoother_
    S = smoother.matrix(X_test, dense_output=True)
    assert_allclose(S @ y, model.predict(X_test), rtol=0, atol=1e-12 * y.max())
    if isinstance(model, sm.SingularKernelRegressor):
        # predict computes S @ y, so only comparison with the kernel formula can detect an error.
        assert_allclose(S, oracle.compute_singular_kernel(model, X_test, X), rtol=0, atol=1e-11)
    assert_methods_match_matrix(smoother, X_test, S, y)


def test_corrupted_tree_is_rejected_or_exact():
    outcome_counts = Counter()
    check_corrupted_tree(outcome_counts)
    assert (
        min(outcome_counts["exact"], outcome_counts["rejected"]) >= 0.1 * outcome_counts.total()
    ), outcome_counts


@seed(0)
@settings(FUZZ_SETTINGS, max_examples=MAX_EXAMPLES // 2)
@given(
    sample_from(["left_child", "right_child", "feature", "n_node_samples", "threshold"]),
    st.integers(0, 14),
    st.integers(-3, 20) | sample_from([2**31, 2**62, -(2**63)]),
)
def check_corrupted_tree(outcome_counts, field, node_index, value):
    X, y = sm.datasets.make_marsadd(40, random_state=0)
    model = DecisionTreeRegressor(max_leaf_nodes=8, random_state=0).fit(X, y)
    model.tree_.__getstate__()["nodes"][field][node_index] = value
    try:
        S = sm.get_smoother_matrix(model, X, y_train=y)
    except sm.UnsupportedModelError, sm.TrainingDataMismatchError:
        outcome_counts["rejected"] += 1
        return
    assert_allclose(S @ y, model.predict(X))
    outcome_counts["exact"] += 1
