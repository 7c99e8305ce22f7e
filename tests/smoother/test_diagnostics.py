"""Tests of the repeated-fit diagnostics on cases with known expected values."""

import runpy
from dataclasses import FrozenInstanceError, asdict
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import (
    BaggingRegressor,
    ExtraTreesRegressor,
    GradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor, ExtraTreeRegressor

from sklearn_smoother import SmootherForestRegressor, SmootherRegressor, UnsupportedModelError
from sklearn_smoother.datasets import make_marsadd, marsadd_signal
from sklearn_smoother.diagnostics import (
    _stages,
    covariance_degrees_of_freedom,
    dissimilarity_curve,
    representation_decomposition,
    variance_decomposition,
)
from sklearn_smoother.diagnostics._estimate import compute_covariance_pseudovalues, estimate_mean

X, y, signal = make_marsadd(60, random_state=0, return_signal=True)
X_test, test_signal = make_marsadd(40, noise=0, random_state=1)


class NoisyMeanRegressor(RegressorMixin, BaseEstimator):
    """Predicts mean(y) plus one standard normal sample, so both variance components are known."""

    def __init__(self, random_state=None):
        self.random_state = random_state

    def fit(self, X, y):
        self.constant_ = np.mean(y) + np.random.default_rng(self.random_state).standard_normal()
        return self

    def predict(self, X):
        return np.full(len(X), self.constant_)


def run_representation_decomposition(estimator, X, y, **options):
    return representation_decomposition(estimator, X, y, X, np.asarray(y)[::-1], **options)


parametrize_diagnostics = pytest.mark.parametrize(
    "diagnostic",
    [
        covariance_degrees_of_freedom,
        variance_decomposition,
        run_representation_decomposition,
        dissimilarity_curve,
    ],
)


def run_diagnostic(diagnostic, estimator, X=X, y=y, **options):
    return asdict(diagnostic(estimator, X, y, **{"n_repeats": 3, "random_state": 0, **options}))


def assert_within_sampling_error(estimate, expected, max_standard_error):
    """Assert that estimate is within 4 standard errors of expected.

    The standard error must be below max_standard_error, or the comparison would be vacuous.
    """
    assert abs(estimate.value - expected) < 4 * estimate.standard_error < 4 * max_standard_error


def test_covariance_standard_error_matches_jackknife():
    a, b = np.random.default_rng(0).standard_normal((2, 7, 1, 1))
    estimate = estimate_mean(compute_covariance_pseudovalues(a, b), is_staged=False)
    leave_one_out_covariances = [np.cov(np.delete(a, k), np.delete(b, k))[0, 1] for k in range(7)]
    assert estimate.value == pytest.approx(np.cov(a.ravel(), b.ravel())[0, 1])
    assert estimate.standard_error == pytest.approx(np.sqrt(6 * np.var(leave_one_out_covariances)))


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [(LinearRegression(), 6), (KNeighborsRegressor(4), 15), (DecisionTreeRegressor(), 60)],
)
def test_degrees_of_freedom_equal_trace(estimator, expected):
    options = {"noise": 2, "n_repeats": 200, "random_state": 0}
    result = covariance_degrees_of_freedom(estimator, X, signal, **options)
    assert_within_sampling_error(result.degrees_of_freedom, expected, expected / 15)


def test_noise_is_estimated_from_observed_labels():
    rng = np.random.default_rng(0)
    X_train = rng.random((1000, 3))
    y_train = X_train @ [5, 10, 20] + 0.5 * rng.standard_normal(1000)
    result = covariance_degrees_of_freedom(LinearRegression(), X_train, y_train, random_state=0)
    assert result.noise == pytest.approx(0.5, rel=0.06)
    assert_within_sampling_error(result.degrees_of_freedom, 4, 0.6)
    assert_within_sampling_error(result.in_sample_error, result.noise**2 * (1 + 4 / 1000), 2e-4)


def test_knn_bias_and_variance_match_closed_form():
    model = KNeighborsRegressor(5)
    options = {"noise": 2, "n_repeats": 100, "random_state": 0}
    result = variance_decomposition(model, X, signal, X_test, test_signal, **options)
    model.fit(X, signal)
    assert_within_sampling_error(
        result.squared_bias, np.mean((model.predict(X_test) - test_signal) ** 2), 0.15
    )
    assert_within_sampling_error(
        result.in_sample.squared_bias, np.mean((model.predict(X) - signal) ** 2), 0.15
    )
    assert_within_sampling_error(result.sampling_variance, 4 / 5, 0.05)
    assert result.within_sample_variance.value == 0
    assert result.smoother_variance.value == pytest.approx(4 / 5)


def test_estimates_are_unbiased_with_few_repeats_and_seeds():
    options = {"noise": 2, "n_repeats": 3, "n_seeds": 2}
    results = [
        variance_decomposition(
            NoisyMeanRegressor(), X[:8], np.zeros(8), random_state=seed, **options
        )
        for seed in range(600)
    ]
    # Without the finite-sample correction, these estimates would be 1/3, 1 and 1/2.
    expected = {"squared_bias": 0, "sampling_variance": 4 / 8, "within_sample_variance": 1}
    for name, expected_value in expected.items():
        assert_within_sampling_error(
            estimate_mean([[getattr(result, name).value] for result in results], False),
            expected_value,
            0.05,
        )


def test_variance_components_sum_to_total():
    result = variance_decomposition(ExtraTreesRegressor(2), X, y, n_repeats=4, random_state=0)
    component_sum = result.sampling_variance.value + result.within_sample_variance.value
    assert result.variance.value == pytest.approx(component_sum)
    assert result.error.value == pytest.approx(result.squared_bias.value + component_sum)


@pytest.mark.parametrize(
    ("estimator", "stages"),
    [
        (make_pipeline(StandardScaler(), RandomForestRegressor(6, max_depth=4)), [1, 6]),
        (SmootherForestRegressor(6), [1, 3]),
        (GradientBoostingRegressor(n_estimators=10), None),
    ],
)
def test_fixed_structure_variance_equals_smoother_variance(estimator, stages):
    options = {"noise": 2, "n_repeats": 4000, "stages": stages, "random_state": 0}
    result = variance_decomposition(estimator, X, signal, X_test, structure="fixed", **options)
    for decomposition in (result, result.in_sample):
        assert_allclose(
            decomposition.variance.value, decomposition.smoother_variance.value, rtol=0.05
        )
        assert_equal(decomposition.within_sample_variance.value, 0)
    assert result.squared_bias is None


def test_shuffled_structure_applies_weights_to_unshuffled_labels():
    options = {"noise": 0, "structure": "shuffled", "random_state": 0}
    result = variance_decomposition(DecisionTreeRegressor(), X, y, X_test, **options)
    assert result.in_sample.error.value == pytest.approx(0)
    assert result.within_sample_variance.value > 1


@pytest.mark.parametrize("structure", ["adaptive", "shuffled", "fixed"])
def test_smoother_variance_is_none_for_zero_noise(structure):
    result = run_diagnostic(
        variance_decomposition, ExtraTreeRegressor(), noise=0, structure=structure
    )
    assert result["smoother_variance"] is None


def test_smoother_variance_is_none_for_nonlinear_target_transform():
    nonlinear_model = TransformedTargetRegressor(
        ExtraTreeRegressor(), func=np.arcsinh, inverse_func=np.sinh
    )
    assert (
        run_diagnostic(variance_decomposition, nonlinear_model, noise=1)["smoother_variance"]
        is None
    )
    assert run_diagnostic(dissimilarity_curve, nonlinear_model)["effective_parameters"] is not None


@pytest.mark.parametrize(
    ("diagnostic", "field_name", "options"),
    [
        (dissimilarity_curve, "effective_parameters", {"offsets": [0]}),
        (variance_decomposition, "smoother_variance", {"noise": 1}),
        (variance_decomposition, "smoother_variance", {"noise": 1, "structure": "fixed"}),
    ],
)
def test_randomized_estimate_is_unbiased_with_larger_standard_error(
    diagnostic, field_name, options, monkeypatch
):
    model = GradientBoostingRegressor(n_estimators=5)
    exact_result = run_diagnostic(diagnostic, model, n_repeats=20, **options)
    monkeypatch.setattr(_stages, "_MAX_EXACT_ROW_ENTRIES", 10)
    randomized_result = run_diagnostic(diagnostic, model, n_repeats=20, **options)
    estimate, exact_estimate = randomized_result.pop(field_name), exact_result.pop(field_name)
    assert 0 < abs(estimate["value"] - exact_estimate["value"]) < 4 * estimate["standard_error"]
    assert (
        exact_estimate["standard_error"]
        < estimate["standard_error"]
        < 0.2 * exact_estimate["value"]
    )
    for other_field in set(exact_result) - {"effective_neighbors"}:
        assert_equal(randomized_result[other_field], exact_result[other_field])


def test_train_size_samples_without_replacement():
    options = {"noise": 0, "train_size": 10, "n_repeats": 400, "n_seeds": 1, "random_state": 0}
    result = variance_decomposition(DummyRegressor(), X, y, X_test, **options)
    assert_within_sampling_error(result.variance, y.var(ddof=1) / 10 * (1 - 10 / 60), 0.05)
    assert result.sampling_variance is result.within_sample_variance is result.in_sample is None


def test_representation_bias_uses_lowest_error_fit():
    # The best of 1000 fits predicts mean(y_test) = 0.5, whereas the mean prediction is 0.
    options = {"n_repeats": 1000, "random_state": 0}
    result = representation_decomposition(
        NoisyMeanRegressor(), X, 0 * y, X[:2], [-0.5, 1.5], **options
    )
    assert result.representation_bias.value == pytest.approx(1, abs=1e-3)
    assert result.model_variability.value == pytest.approx(1.25, rel=0.15)
    assert result.error.value == pytest.approx(2.25, rel=0.1)


def test_interpolating_forest_effective_parameters_decrease_with_offset():
    options = {"signal": marsadd_signal, "noise": 2, "stages": [1, 10], "random_state": 0}
    curve = dissimilarity_curve(ExtraTreesRegressor(10), X, signal, [0, 0.1, 0.5], **options)
    tree_parameters, forest_parameters = curve.effective_parameters.value.T
    assert_allclose([*tree_parameters, forest_parameters[0]], 60)
    assert (np.diff(forest_parameters) < 0).all()
    assert_allclose(curve.error.value[0], 4)


@pytest.mark.parametrize(
    ("scale", "expected_scale"), [(1, 1), ([3, 1, 1, 1, 1], 3), ("std", X[:, 0].std())]
)
def test_offsets_are_uniform(scale, expected_scale):
    options = {"scale": scale, "signal": lambda rows: rows[:, 0], "random_state": 0}
    curve = dissimilarity_curve(LinearRegression(), X, X[:, 0], [0.3], **options)
    assert_allclose(curve.label_error.value, (0.3 * expected_scale) ** 2 / 3, rtol=0.12)
    assert_allclose(curve.error.value, 0, atol=1e-20)


def test_string_columns_and_missing_values_are_not_perturbed():
    frame = pd.DataFrame({"size": [np.nan, *X[1:, 0]], "kind": ["a", "b"] * 30, "age": range(60)})
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    model, original_frame = make_pipeline(encoder, RandomForestRegressor(3)), frame.copy()
    signal_spy = mock.Mock(return_value=y)
    curve = dissimilarity_curve(
        model, frame, y, [1], signal=signal_spy, n_repeats=1, random_state=0
    )
    (perturbed_frame,) = signal_spy.call_args.args
    assert perturbed_frame["kind"].equals(frame["kind"]) and np.isnan(perturbed_frame["size"][0])
    assert (perturbed_frame["age"] != frame["age"]).all() and frame.equals(original_frame)
    assert curve.effective_parameters.value < 60 and np.isnan(curve.error.standard_error)


def test_unsupported_model_omits_smoother_statistics():
    model = LinearRegression()
    assert run_diagnostic(variance_decomposition, model)["smoother_variance"] is None
    curve = run_diagnostic(dissimilarity_curve, model)
    assert curve["effective_parameters"] is curve["effective_neighbors"] is curve["error"] is None
    for options in ({"structure": "fixed"}, {"structure": "shuffled"}, {"stages": [1]}):
        with pytest.raises(UnsupportedModelError, match="LinearRegression"):
            variance_decomposition(model, X, y, **options)


@parametrize_diagnostics
@pytest.mark.parametrize(
    "estimator_class", [RandomForestRegressor, GradientBoostingRegressor, BaggingRegressor]
)
def test_staged_result_equals_smaller_ensemble(diagnostic, estimator_class):
    options = {} if diagnostic is run_representation_decomposition else {"noise": 1}
    large_model, small_model = (
        make_pipeline(
            StandardScaler(), SmootherRegressor(estimator_class(n_estimators=n_estimators))
        )
        for n_estimators in (4, 2)
    )
    staged_result = run_diagnostic(diagnostic, large_model, stages=[2, 4], **options)
    for name, estimate in run_diagnostic(diagnostic, small_model, **options).items():
        if isinstance(estimate, dict):
            assert_allclose(staged_result[name]["value"][..., 0], estimate["value"], atol=1e-12)


@parametrize_diagnostics
def test_result_depends_only_on_random_state(diagnostic):
    model = make_pipeline(StandardScaler(), ExtraTreesRegressor(2, max_depth=4))
    expected = run_diagnostic(diagnostic, model)
    assert_equal(run_diagnostic(diagnostic, model, n_jobs=2), expected)
    assert_equal(
        run_diagnostic(diagnostic, clone(model).set_params(extratreesregressor__random_state=1)),
        expected,
    )
    assert str(run_diagnostic(diagnostic, model, random_state=np.random.RandomState(1))) != str(
        expected
    )
    assert model[-1].random_state is None and not hasattr(model[-1], "estimators_")


def test_nested_splitter_is_reseeded():
    splitter = ShuffleSplit(1, test_size=5)
    search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 3, 9]}, cv=splitter)
    first_result, second_result = (
        run_diagnostic(run_representation_decomposition, search, n_repeats=10) for _ in range(2)
    )
    assert first_result == second_result and first_result["model_variability"]["value"] > 0
    assert splitter.random_state is None


def test_catboost_is_reseeded():
    catboost = pytest.importorskip("catboost")
    model = catboost.CatBoostRegressor(3, verbose=0, allow_writing_files=False, thread_count=1)
    assert run_diagnostic(run_representation_decomposition, model)["model_variability"]["value"] > 0


@pytest.fixture(scope="module")
def dask_client():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        yield client


@parametrize_diagnostics
def test_dask_backend_and_progress_bar(diagnostic, dask_client, capsys):
    expected = run_diagnostic(diagnostic, ExtraTreeRegressor())
    assert not capsys.readouterr().err
    with joblib.parallel_config(backend="dask"):
        assert_equal(
            run_diagnostic(diagnostic, ExtraTreeRegressor(), n_jobs=2, progress=True), expected
        )
    assert "3/3" in capsys.readouterr().err


@parametrize_diagnostics
def test_result_is_independent_of_container_type(diagnostic):
    polars = pytest.importorskip("polars")
    model, index = ExtraTreesRegressor(2), np.arange(60)[::-1]
    expected = run_diagnostic(diagnostic, model)
    for rows, labels in [
        (X.tolist(), y.tolist()),
        (pd.DataFrame(X, index, list("abcde")), pd.Series(y, index)),
        (pd.DataFrame(X, index, dtype="Float64"), y),
        (polars.DataFrame(X, schema=list("abcde")), polars.Series(y)),
    ]:
        assert_equal(run_diagnostic(diagnostic, model, rows, labels), expected)


def test_results_are_frozen():
    curve = dissimilarity_curve(KNeighborsRegressor(), X, y, [0, 1], n_repeats=2)
    with pytest.raises(FrozenInstanceError):
        curve.error = None
    with pytest.raises(ValueError, match="read-only"):
        curve.label_error.value[0] = 0


@parametrize_diagnostics
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": LogisticRegression()}, "must be a regressor"),
        ({"estimator": LinearRegression}, "instance"),
        ({"estimator": StandardScaler()}, "predict"),
        ({"y": y[:-1]}, "each of the 60 rows"),
        ({"y": np.c_[y, y]}, "one number"),
        ({"y": y * np.nan}, "NaN"),
        ({"n_repeats": 0}, "n_repeats"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"random_state": "a"}, "random_state"),
        ({"stages": [2, 1]}, "strictly increasing"),
        ({"stages": [1, 3]}, "2 members"),
    ],
)
def test_invalid_common_arguments_raise(diagnostic, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_diagnostic(diagnostic, **{"estimator": ExtraTreesRegressor(2), **options})


@pytest.mark.parametrize(
    ("diagnostic", "options", "message"),
    [
        (covariance_degrees_of_freedom, {"noise": 0}, "noise must exceed"),
        (covariance_degrees_of_freedom, {"y": X[:, 0]}, "noise must exceed"),
        (covariance_degrees_of_freedom, {"X": X[:3], "y": y[:3]}, "at least 5 rows"),
        (variance_decomposition, {"noise": np.nan}, "finite"),
        (variance_decomposition, {"structure": "other"}, "structure"),
        (variance_decomposition, {"n_seeds": 0}, "n_seeds"),
        (variance_decomposition, {"y_test": y}, "require X_test"),
        (variance_decomposition, {"X_test": X, "train_size": 61}, "train_size"),
        (
            variance_decomposition,
            {"X_test": X, "train_size": 9, "structure": "fixed"},
            "train_size=9 is invalid",
        ),
        (dissimilarity_curve, {"offsets": [-1]}, "offsets"),
        (dissimilarity_curve, {"scale": [1, 2]}, "5 columns"),
        (dissimilarity_curve, {"scale": 0}, "No column"),
        (dissimilarity_curve, {"signal": signal}, "function"),
        (dissimilarity_curve, {"X": sparse.csr_array(X)}, "toarray"),
    ],
)
def test_invalid_diagnostic_specific_arguments_raise(diagnostic, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_diagnostic(diagnostic, LinearRegression(), **options)


def test_gallery_fetches_openml_data_when_enabled(monkeypatch):
    pytest.importorskip("matplotlib")
    gallery_namespace = runpy.run_path(
        str(Path(__file__).parents[2] / "docs/examples/paper/_paper.py")
    )
    fetch_mock = mock.Mock(
        return_value=(pd.DataFrame(X), pd.Series(["a", "b"] * 30, dtype="category"))
    )
    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch_mock)
    monkeypatch.setenv("SMOOTHER_OPENML", "1")
    for _, rows, labels in gallery_namespace["iter_real_datasets"]("classification"):
        assert_equal((rows, labels), (X, [0, 1] * 30))
    fetch_mock.return_value = pd.DataFrame(X), pd.Series(y)
    for _, rows, labels in gallery_namespace["iter_real_datasets"]("regression"):
        assert_equal((rows, labels), (X, y))
    assert [call.kwargs["data_id"] for call in fetch_mock.call_args_list] == [
        45028,
        45019,
        44147,
        44148,
    ]
