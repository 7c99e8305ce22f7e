"""Tests against closed forms and values from an independent NumPy implementation of the paper."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from sklearn_smoother import Smoother, SmootherForestRegressor, SmootherGradientBoostingRegressor
from sklearn_smoother.datasets import make_interpolation_model, make_marsadd, marsadd_signal

X, y = make_marsadd(120, random_state=0)


def make_forest(**options):
    return SmootherForestRegressor(50, **{"bootstrap": False, **options})


@pytest.mark.parametrize(
    ("model", "expected_means", "tolerances"),
    [
        (make_forest(max_features=1 / 5), (500, 42.8, 1.580), (1e-9, 0.4, 0.013)),
        (make_forest(max_features=2 / 5), (500, 56.3, 1.384), (1e-9, 0.7, 0.024)),
        (make_forest(max_features=1.0), (500, 285.6, 2.374), (1e-9, 2.1, 0.043)),
        (
            make_forest(max_features=1 / 3, max_leaf_nodes=100),
            (32.99, 12.61, 1.609),
            (0.15, 0.11, 0.019),
        ),
        (
            make_forest(max_features=1 / 3, bootstrap=True),
            (208.7, 29.98, 1.618),
            (0.4, 0.17, 0.016),
        ),
        (
            SmootherGradientBoostingRegressor(
                learning_rate=0.05, init="zero", max_depth=None, max_leaf_nodes=8
            ),
            (10.43, 9.79, 1.247),
            (0.05, 0.09, 0.021),
        ),
    ],
)
def test_results_match_paper_figures_2_4_5_and_7(model, expected_means, tolerances):
    results = []
    for seed in range(10):
        features, labels = make_marsadd(1000, random_state=seed)
        smoother = model.set_params(random_state=seed).fit(features[:500], labels[:500]).smoother_
        error = np.square(model.predict(features[500:]) - labels[500:]).mean()
        results.append([*map(smoother.effective_parameters, (None, features[500:])), error])
    assert (np.abs(np.mean(results, axis=0) - expected_means) <= tolerances).all()


def test_results_match_paper_figure_11():
    results = []
    for seed in range(5):
        features, labels = make_marsadd(500, noise=0, random_state=seed)
        smoother = (
            make_forest(max_features=1 / 5, random_state=seed).fit(features, labels).smoother_
        )
        offsets = np.random.default_rng(100 + seed).uniform(-1, 1, features.shape)
        results.append(
            [
                smoother.effective_parameters(features + scale * offsets)
                for scale in (0, 0.01, 0.1, 0.5)
            ]
        )
    assert_allclose(np.mean(results, axis=0), [500, 341, 66, 42], rtol=0.05)


def test_effective_parameters_match_closed_forms():
    assert make_forest(max_features=1).fit(X, y).smoother_.effective_parameters() == len(X)
    tree = DecisionTreeRegressor(max_leaf_nodes=17).fit(X, y)
    assert_allclose(Smoother(tree, X).leverage().sum(), 17)
    assert_allclose(Smoother(KNeighborsRegressor(6).fit(X, y)).effective_parameters(X + 1), 120 / 6)
    booster = SmootherGradientBoostingRegressor(n_estimators=9, init="zero", max_depth=None)
    expected = len(X) * (1 - 0.9 ** np.arange(1, 10)) ** 2
    assert_allclose(booster.fit(X, y).smoother_.staged_effective_parameters(), expected)


def test_marsadd_matches_formula():
    rng = np.random.default_rng(3)
    features, noise = rng.random((50, 5)), rng.standard_normal(50)
    a, b, c, d, e = features.T
    signal = 0.1 * np.exp(4 * a) + 4 / (1 + np.exp(-20 * (b - 0.5))) + 3 * c + 2 * d + e
    actual = make_marsadd(50, noise=2, random_state=3, return_signal=True)
    assert_array_equal(actual[0], features)
    assert_allclose(actual[1:], [signal + 2 * noise, signal])
    with pytest.raises(ValueError, match="5 features"):
        marsadd_signal(features[:, :4])


@pytest.mark.parametrize(
    ("model", "n_features", "noise", "signal_at_ones"),
    [(1, 2, 0, 2 + 1 / np.e), (2, 8, 0.5, 3), (3, 6, 0.5, 2 + 1 / np.e), (4, 5, 0.05, 1)],
)
def test_interpolation_models_have_expected_signal_and_noise(
    model, n_features, noise, signal_at_ones
):
    features, labels, signal = make_interpolation_model(
        model, 4000, domain=(1, 1 + 1e-9), random_state=0, return_signal=True
    )
    assert features.shape == (4000, n_features)
    assert_allclose(signal, signal_at_ones, rtol=1e-6)
    assert_allclose((labels - signal).std(), noise, rtol=0.05)


@pytest.mark.parametrize(
    "options",
    [{"model": 5}, {"n_samples": 0}, {"noise": -1}, {"noise": np.nan}, {"domain": (1, 0)}],
)
def test_invalid_simulation_parameters_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_interpolation_model(**{"model": 1, "n_samples": 5, **options})
