"""Tests of the invariants of every supported model, with and without sample weights."""

import pickle
from functools import cached_property, partial

import cloudpickle
import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn.base import clone, is_classifier
from sklearn.utils.validation import has_fit_parameter

import sklearn_smoother as sm
from sklearn_smoother import Smoother, UnsupportedModelError, get_smoother_matrix

import model_parsers
import oracle
from cases import (
    SUPPORTED_MODELS,
    UNSUPPORTED_MODELS,
    encode_targets,
    get_class_counts,
    get_synthetic_dataset,
    predict_response,
    record_thread_tasks,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*drawn by every tree", "ignore:.*recommended", "ignore:.*valid feature names"
)

# Class name prefixes of the models whose oracles are in other test files.
SEPARATE_ORACLE_PREFIXES = ("Centered", "Median", "Kernel", "Singular", "KNeighbors")


class ContractCase:
    """A fitted model. With per-class matrices, `smoother` and `S` refer to `classes_[1]`."""

    def __init__(self, template, n_classes, is_weighted):
        data = get_synthetic_dataset()
        self.X, self.y, self.X_test = data.X, data.get_labels(template, n_classes), data.X_test
        self.weights = data.weights if is_weighted else None
        self.fit_params = {"sample_weight": data.weights} if is_weighted else {}
        self.model = clone(template).fit(self.X, self.y, **self.fit_params)
        is_wrapper = isinstance(self.model, sm.SmootherRegressor | sm.SmootherClassifier)
        self.base_model = self.model.estimator_ if is_wrapper else self.model
        self.library = model_parsers.get_booster_library(self.base_model)
        self.uses_float32 = self.library not in (None, "gradient_boosting")
        self.full_smoother = Smoother(self.model, self.X, self.y, **self.fit_params)
        self.select_params, self.class_smoothers = {}, [self.full_smoother]
        if self.library and is_classifier(self.model) and n_classes > 2:
            self.select_params = {"class_label": self.model.classes_[1]}
            self.class_smoothers = [
                self.full_smoother.select(class_label=label) for label in self.model.classes_
            ]
        self.smoother = self.select_class(self.full_smoother)
        self.S, self.S_train = (compute_dense_matrix(self.smoother, X) for X in (self.X_test, None))

    def select_class(self, smoother):
        return smoother.select(**self.select_params) if self.select_params else smoother

    def compute_matrices(self, X):
        return np.array(
            [compute_dense_matrix(class_smoother, X) for class_smoother in self.class_smoothers]
        )

    @cached_property
    def oracle_matrices(self):
        """The oracle's S at X_test and X, by round and class; None if the oracle does not apply."""
        if not self.library or hasattr(getattr(self.base_model, "init", None), "fit"):
            return None
        return model_parsers.compute_oracle_stages(
            self.base_model, self.X_test, self.X, self.y, self.weights
        )

    def assert_predictions(self, actual, expected):
        label_scale = np.abs(encode_targets(self.model, self.y)).max()
        assert_allclose(actual, expected, 0, 1e-5 * label_scale if self.uses_float32 else 1e-11)


def compute_dense_matrix(smoother, X):
    return smoother.matrix(X, dense_output=True)


CONTRACT_CASES = [
    pytest.param(
        partial(ContractCase, model, n_classes, is_weighted),
        id=f"{type(model).__name__}-{family_index}.{model_index}-{n_classes}-{is_weighted}",
    )
    for family_index, models in enumerate(SUPPORTED_MODELS.values())
    for model_index, model in enumerate(models)
    for n_classes in get_class_counts(model)
    for is_weighted in (False, True)
    if not is_weighted or has_fit_parameter(model, "sample_weight")
]


@pytest.fixture(scope="module", params=CONTRACT_CASES)
def case(request):
    return request.param()


def test_matrix_reproduces_predictions(case):
    labels = encode_targets(case.model, case.y)
    for X, queries in ((case.X_test, case.X_test), (None, case.X)):
        actual = np.einsum("kqi,ik->qk", case.compute_matrices(X), labels.reshape(len(labels), -1))
        case.assert_predictions(actual.squeeze(), predict_response(case.model, queries))


def test_matrix_matches_oracle(case):
    if type(case.model).__name__.startswith(SEPARATE_ORACLE_PREFIXES):
        pytest.skip("the oracle requires scikit-learn trees")
    # Use the paper's equations where they apply. They have no link function and no hessian.
    if (
        not case.uses_float32
        and getattr(case.base_model, "loss", "squared_error") == "squared_error"
    ):
        expected = oracle.compute_smoother_matrix(
            case.base_model, case.X_test, case.X, case.y, case.weights
        )
        assert_allclose(case.S, expected, rtol=0, atol=1e-13)
    else:
        for X, expected in zip((case.X_test, None), case.oracle_matrices, strict=True):
            assert_allclose(
                case.compute_matrices(X), expected[-1], 0, 1e-6 if case.uses_float32 else 1e-11
            )


def test_rows_sum_to_one(case):
    """The exceptions are a regressor with a fixed baseline, and a query in an empty leaf."""
    params = case.base_model.get_params()
    has_fixed_baseline = params.get("init") == "zero" or params.get("base_score") is not None
    if has_fixed_baseline or params.get("aggregation") == "mean":
        assert np.abs(case.S.sum(axis=1) - 1).max() > 1e-6
    else:
        assert_allclose(case.compute_matrices(case.X_test).sum(axis=2), 1, 0, 1e-6)


def test_matrix_is_canonical_csr(case):
    S = get_smoother_matrix(
        case.model,
        case.X_test,
        X_train=case.X,
        y_train=case.y,
        **case.fit_params,
        **case.select_params,
    )
    assert type(S) is sparse.csr_array
    assert (S.dtype, S.indices.dtype) == (np.float64, np.int32)
    assert sparse.csr_array((S.data, S.indices, S.indptr), S.shape).has_canonical_format
    assert S.data.all()
    assert_array_equal(S.toarray(), case.S)


def test_per_class_matrices_require_select(case):
    if case.select_params:
        for method in ("matrix", "operator", "top_k", "leverage"):
            with pytest.raises(ValueError, match=rf"select\(class_label=.*\)\.{method}"):
                getattr(case.full_smoother, method)()
    elif is_classifier(case.model):
        for label in case.model.classes_:
            assert_array_equal(
                compute_dense_matrix(case.full_smoother.select(class_label=label), case.X_test),
                case.S,
            )
    with pytest.raises(ValueError, match="class"):
        case.full_smoother.select(class_label="none of them")


def test_statistics_match_dense_matrix(case):
    for X, S in ((case.X_test, case.S), (None, case.S_train)):
        assert_allclose(case.smoother.squared_norms(X), np.square(S).sum(axis=1), atol=1e-13)
        norms = np.square(case.compute_matrices(X)).sum(axis=2).mean(axis=0)
        assert_allclose(case.full_smoother.squared_norms(X), norms, atol=1e-13)
        assert_allclose(case.full_smoother.effective_parameters(X), len(case.X) * norms.mean())
        assert_allclose(case.full_smoother.effective_neighbors(X), 1 / norms.mean())
        assert_allclose(1 / case.full_smoother.local_effective_neighbors(X), norms, atol=1e-13)
    assert_allclose(case.smoother.leverage(), np.diag(case.S_train), atol=1e-13)


def test_operator_matches_dense_matrix(case):
    rng, operator = np.random.default_rng(0), case.smoother.operator(case.X_test)
    for shape in [(), (1,), (3,), (17,), (35,)]:
        V, U = rng.normal(size=(len(case.X), *shape)), rng.normal(size=(len(case.X_test), *shape))
        assert_allclose(operator @ V, case.S @ V, atol=1e-12)
        assert_allclose(operator.T @ U, case.S.T @ U, atol=1e-12)
    initial_vector = np.linspace(1, 2, len(case.X_test))
    largest_singular_value = svds(operator, k=1, v0=initial_vector, return_singular_vectors=False)
    assert_allclose(largest_singular_value, np.linalg.norm(case.S, 2))


def test_top_k_matches_dense_matrix(case):
    for k in (1, 5, 40, 100):
        indices, weights = case.smoother.top_k(case.X_test, k)
        S_padded = np.pad(case.S, ((0, 0), (0, k)))
        order = np.argsort(-np.abs(S_padded), axis=1, kind="stable")[:, :k]
        assert_array_equal(weights, np.take_along_axis(S_padded, order, axis=1))
        assert_array_equal(indices, np.where(weights == 0, -1, order))


@pytest.mark.parametrize("rank_by", ["weight", "contribution"])
def test_explanation_terms_sum_to_prediction(case, rank_by):
    explanation = case.full_smoother.explain(case.X_test, k=4, rank_by=rank_by)
    S, expected = case.S, predict_response(case.model, case.X_test)
    labels = np.tile(case.y, (len(S), 1))
    if is_classifier(case.model):
        assert_array_equal(explanation.explained_class, case.model.predict(case.X_test))
        if case.select_params:
            S = case.compute_matrices(case.X_test)[expected.argmax(axis=1), np.arange(len(S))]
        labels, expected = labels == explanation.explained_class[:, None], expected.max(axis=1)
    baseline = np.average(labels, axis=1, weights=case.weights)
    contributions = S * (labels - baseline[:, None])
    top_contributions = np.take_along_axis(contributions, explanation.indices, axis=1) * (
        explanation.indices >= 0
    )
    assert_allclose(explanation.contributions, top_contributions, atol=1e-13)
    assert_allclose(explanation.baseline, baseline)
    case.assert_predictions(explanation.prediction, expected)
    assert_allclose(
        baseline + top_contributions.sum(axis=1) + explanation.remainder,
        explanation.prediction,
        atol=1e-11,
    )
    magnitudes = np.abs(S if rank_by == "weight" else contributions)
    top_magnitudes = np.abs(
        explanation.weights if rank_by == "weight" else explanation.contributions
    )
    assert_allclose(top_magnitudes, -np.sort(-magnitudes, axis=1)[:, :4], atol=1e-13)


def test_quantiles_match_numpy(case):
    is_one_round = case.oracle_matrices is not None and len(case.oracle_matrices[0]) == 1
    is_signed = (case.library or "GradientBoosting" in repr(case.model)) and not is_one_round
    if is_signed or is_classifier(case.model):
        with pytest.raises(UnsupportedModelError, match=r"signed|classifier"):
            case.smoother.quantiles(case.X_test)
        return
    levels = np.r_[np.arange(8) / 7, 0.05, 0.25, 0.5]
    # A cumulative weight within 1e-12 (relative) of a level counts as equal to that level.
    adjusted_levels = np.where(levels < 1, levels * (1 - 1e-12), 1)
    for row_weights, actual in zip(
        case.S.clip(0), case.smoother.quantiles(case.X_test, levels), strict=True
    ):
        expected = np.nan
        if row_weights.any():
            adjusted_levels = np.where(levels < 1, levels * (1 - 1e-12), 1)
            expected = np.quantile(
                case.y, adjusted_levels, weights=row_weights, method="inverted_cdf"
            )
        assert_array_equal(actual, expected)


def test_lazy_matrix_cloudpickle_round_trip(case):
    lazy_matrix = compute_dense_matrix(case.smoother, da.from_array(case.X_test, chunks=-1))
    restored_matrix = pickle.loads(cloudpickle.dumps(lazy_matrix))
    assert_array_equal(restored_matrix.compute(scheduler="synchronous"), case.S)


def test_pickle_round_trip_is_bitwise_identical(case):
    assert_array_equal(
        compute_dense_matrix(pickle.loads(pickle.dumps(case.smoother)), case.X_test), case.S
    )


def test_threaded_results_are_bitwise_identical(case, monkeypatch):
    monkeypatch.setattr("sklearn_smoother._core.base.NNZ_PER_BLOCK", 1)

    def compute_results(smoother):
        operator = smoother.operator(case.X_test)
        return (
            compute_dense_matrix(smoother, case.X_test),
            smoother.squared_norms(),
            smoother.leverage(),
            operator @ case.S.T,
            operator.T @ case.S,
        )

    expected, submitted_tasks = compute_results(case.smoother), record_thread_tasks(monkeypatch)
    threaded_smoother = case.select_class(
        Smoother(case.model, case.X, case.y, **case.fit_params, n_jobs=2)
    )
    submitted_tasks.clear()
    for actual, serial_result in zip(compute_results(threaded_smoother), expected, strict=True):
        assert_array_equal(actual, serial_result)
    assert submitted_tasks


def test_smoother_is_isolated_from_input_mutation(case):
    X, y, queries = case.X.copy(), case.y.copy(), case.X_test.copy()
    fit_params = {name: values.copy() for name, values in case.fit_params.items()}
    model = clone(case.model).fit(X, y, **fit_params)
    smoother = case.select_class(Smoother(model, X, y, **fit_params))
    operator = smoother.operator(queries)
    for array in (X, y, queries, *fit_params.values()):
        array[:] = array[::-1].copy()
    model.fit(X[:50], y[:50])
    for tested_smoother in (smoother, pickle.loads(pickle.dumps(smoother))):
        assert_array_equal(compute_dense_matrix(tested_smoother, None), case.S_train)
        assert_array_equal(
            tested_smoother.explain(case.X_test).labels, case.smoother.explain(case.X_test).labels
        )
    assert_allclose(operator @ np.eye(len(X)), case.S, atol=1e-13)


def test_mismatched_training_data_raises(case):
    corrupted_labels = case.y.copy()
    row_index = np.abs(case.S_train).sum(axis=0).argmax()
    if is_classifier(case.model):
        corrupted_labels[row_index] = case.y[case.y != case.y[row_index]][0]
    else:
        corrupted_labels[row_index] += 1e-3
    mismatched_datasets = [(case.X, corrupted_labels), (case.X[:-1], case.y[:-1])]
    if case.S.std(axis=0).max() > 1e-9:
        mismatched_datasets.append((case.X[:, ::-1], case.y))
    for X, y in mismatched_datasets:
        weights = None if case.weights is None else case.weights[: len(y)]
        if len(y) < len(case.y) and not case.S_train[:, -1].any():
            continue
        with pytest.raises(sm.TrainingDataMismatchError):
            Smoother(case.model, X, y, sample_weight=weights)


@pytest.mark.parametrize(
    ("model", "pattern"), [pair for pairs in UNSUPPORTED_MODELS.values() for pair in pairs]
)
def test_unsupported_model_error_reports_cause(model, pattern):
    data = get_synthetic_dataset()
    y = data.get_labels(model)
    with pytest.raises(UnsupportedModelError, match=pattern):
        Smoother(clone(model).fit(data.X, y), data.X, y)
