"""Tests of centered, median, kernel and singular-kernel estimators, and the interpolation zone."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

import sklearn_smoother as sm
from sklearn_smoother import CenteredForestRegressor, MedianForestRegressor, Smoother
from sklearn_smoother.datasets import make_interpolation_model
from sklearn_smoother.diagnostics import in_interpolation_zone, interpolation_zone_volume
from sklearn_smoother.ensemble import _centered

import oracle
from cases import FOREST, GRADIENT_BOOSTING, clone_with_params, get_synthetic_dataset

FOUR_POINT_DATA = (
    np.array([[0.1, 0.1], [0.2, 0.4], [0.4, 0.2], [0.9, 0.8]]),
    np.array([1.0, 2, 4, 8]),
)
DATA = get_synthetic_dataset()
AGGREGATIONS = ["mean", "void_free", "kernel"]


def compute_infinite_centered_matrix(queries, X_train, depth, aggregation):
    """Return S by enumerating all equally likely sequences of `depth` split features."""
    weight_sums, normalizers = 0, 0
    for features in product(range(X_train.shape[1]), repeat=depth):
        cells_per_feature = 2 ** np.bincount(features, minlength=X_train.shape[1])
        cell_indices = [
            np.maximum(np.ceil(rows * cells_per_feature), 1) for rows in (queries, X_train)
        ]
        same_cell_mask = (cell_indices[0][:, None] == cell_indices[1]).all(axis=2)
        cell_sizes = same_cell_mask.sum(axis=1, keepdims=True)
        weight_sums += (
            same_cell_mask
            if aggregation == "kernel"
            else same_cell_mask / np.maximum(cell_sizes, 1)
        )
        normalizers += {"mean": cell_sizes >= 0, "void_free": cell_sizes > 0, "kernel": cell_sizes}[
            aggregation
        ]
    return np.where(normalizers > 0, weight_sums / np.maximum(normalizers, 1), 1 / len(X_train))


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [("mean", [49 / 24, 0.625]), ("void_free", [49 / 24, 2.5]), ("kernel", [19 / 9, 2.5])],
)
def test_infinite_forest_matches_reference_values(aggregation, expected):
    model = CenteredForestRegressor(None, aggregation=aggregation, bounds=(0, 1)).fit(
        *FOUR_POINT_DATA
    )
    queries = [[0.15, 0.3], [0.6, 0.1]]
    assert_allclose(model.predict(queries), expected)
    model.set_params(n_estimators=20_000, random_state=0).fit(*FOUR_POINT_DATA)
    assert_allclose(model.predict(queries), expected, atol=0.04)


@pytest.mark.parametrize("max_terms", [0, 1000], ids=["pairwise", "trees"])
@pytest.mark.parametrize(
    ("x", "z", "depth", "expected_kernel"),
    [((0.1, 0.1), (0.2, 0.4), 3, 3 / 8), ((0.1, 0.3, 0.7), (0.2, 0.35, 0.9), 4, 38 / 81)],
)
def test_infinite_kernel_matches_reference_values(
    monkeypatch, max_terms, x, z, depth, expected_kernel
):
    monkeypatch.setattr(_centered, "_MAX_TERMS", max_terms)
    model = CenteredForestRegressor(None, depth=depth, aggregation="kernel", bounds=(0, 1))
    self_weight, neighbor_weight = model.fit([x, z], [0, 1]).smoother_.matrix(
        [x], dense_output=True
    )[0]
    assert_allclose(neighbor_weight / self_weight, expected_kernel)


@pytest.mark.parametrize(
    ("aggregation", "max_terms"), [*product(AGGREGATIONS, [1000]), ("kernel", 0)]
)
def test_infinite_forest_matches_definition(monkeypatch, aggregation, max_terms):
    monkeypatch.setattr(_centered, "_MAX_TERMS", max_terms)
    rng = np.random.default_rng(0)
    X_train, queries = rng.integers(0, 9, (12, 3)) / 16, rng.integers(0, 17, (90, 3)) / 16
    model = CenteredForestRegressor(None, depth=5, aggregation=aggregation, bounds=(0, 1))
    S = model.fit(X_train, X_train[:, 0]).smoother_.matrix(queries, dense_output=True)
    assert_allclose(
        S, compute_infinite_centered_matrix(queries, X_train, 5, aggregation), atol=1e-14
    )


def test_term_limit_error_suggests_finite_forest():
    rows = np.random.default_rng(0).random((5000, 30))
    with pytest.raises(ValueError, match=r"terms.*n_estimators=1000"):
        CenteredForestRegressor(None).fit(rows, rows[:, 0])


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_centered_forests_ignore_scale_and_constant_features(aggregation):
    model = CenteredForestRegressor(20, aggregation=aggregation, random_state=0)
    queries = 3 * DATA.X_test - 1
    expected = model.fit(DATA.X, DATA.y).predict(np.clip(queries, DATA.X.min(0), DATA.X.max(0)))

    def rescale_and_add_constant(rows, constant):
        return np.column_stack(
            [np.full(len(rows), constant), rows * [1e300, 1e-300, 1, 7, 2] + [0, 0, 1e6, 0, 0]]
        )

    assert_allclose(
        model.fit(rescale_and_add_constant(DATA.X, 4), DATA.y).predict(
            rescale_and_add_constant(queries, 9)
        ),
        expected,
    )


@pytest.mark.parametrize("bounds", [(1, 0), (0, np.inf), ([0, 0], [1, 1]), (0, 1, 2)])
def test_invalid_bounds_raise(bounds):
    with pytest.raises(ValueError, match="bounds"):
        CenteredForestRegressor(bounds=bounds).fit(DATA.X, DATA.y)


def test_node_count_scales_with_occupied_cells():
    model = CenteredForestRegressor(3, depth=50, random_state=0).fit(DATA.X, DATA.y)
    assert len(model._forest["nodes"]) < 3 * 50 * len(DATA.X)
    assert_allclose(model.predict(DATA.X), DATA.y)


def test_centered_forest_risk_decreases_except_with_mean_aggregation():
    queries, y_true = make_interpolation_model(1, 2000, random_state=99)
    for aggregation, n_rows, expected in [
        *[("mean", n_rows, 0.55) for n_rows in (64, 512)],
        *[
            (name, n_rows, risk)
            for name in AGGREGATIONS[1:]
            for n_rows, risk in ((64, 0.055), (512, 0.015))
        ],
    ]:
        model = CenteredForestRegressor(None, aggregation=aggregation, bounds=(0, 1))
        fitted_models = (
            model.fit(*make_interpolation_model(1, n_rows, random_state=seed)) for seed in range(20)
        )
        assert_allclose(
            np.mean(
                [(fitted_model.predict(queries) - y_true) ** 2 for fitted_model in fitted_models]
            ),
            expected,
            0.15,
        )


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_staged_results_equal_smaller_forests(aggregation):
    model = CenteredForestRegressor(aggregation=aggregation, random_state=0)
    smoothers = [
        model.set_params(n_estimators=n_estimators).fit(DATA.X, DATA.y).smoother_
        for n_estimators in range(1, 6)
    ]
    expected = [smoother.effective_parameters(DATA.X_test) for smoother in smoothers]
    assert_allclose(smoothers[-1].staged_effective_parameters(DATA.X_test), expected)


@pytest.mark.parametrize("n_rows", [1, 2, 3, 9, 37, 1000])
@pytest.mark.parametrize("min_samples_leaf", [1, 3])
def test_median_splits_in_one_dimension(n_rows, min_samples_leaf):
    rng = np.random.default_rng(n_rows)
    x_train, queries = 1e9 + rng.random(n_rows), 1e9 + rng.random(300)

    def compute_thresholds(values):
        middle_index = len(values) // 2
        if middle_index < min_samples_leaf:
            return []
        return [
            *compute_thresholds(values[:middle_index]),
            values[middle_index - 1 : middle_index + 1].mean(),
            *compute_thresholds(values[middle_index:]),
        ]

    leaves = [
        np.searchsorted(compute_thresholds(np.sort(x_train)), rows) for rows in (queries, x_train)
    ]
    model = MedianForestRegressor(1, min_samples_leaf=min_samples_leaf).fit(
        x_train[:, None], x_train
    )
    assert_allclose(
        model.smoother_.matrix(queries[:, None]).toarray(), oracle.compute_tree_rows(*leaves, 1)
    )


@pytest.mark.parametrize(
    "X_train",
    [
        np.random.default_rng(0).integers(0, 3, (200, 3)),
        np.eye(300),
        np.ones((9, 2)),
        1 + 2.0**-52 * np.arange(9)[:, None],
    ],
    ids=["ties", "one-hot", "constant", "adjacent floats"],
)
def test_median_leaf_contains_only_identical_rows(X_train):
    model = MedianForestRegressor(3, random_state=0).fit(X_train, np.arange(len(X_train)))
    groups = np.unique(X_train, axis=0, return_inverse=True)[1].ravel()
    assert_allclose(model.smoother_.matrix().toarray(), oracle.compute_tree_rows(groups, groups, 1))


@pytest.mark.parametrize(("n_features", "expected"), [(2, 80.0), (5, 24.5)])
def test_median_forest_effective_parameters(n_features, expected):
    effective_parameters = []
    for seed in range(60):
        rows = np.random.default_rng(seed).random((756, n_features))
        smoother = (
            MedianForestRegressor(50, random_state=seed).fit(rows[:256], rows[:256, 0]).smoother_
        )
        assert smoother.effective_parameters() == 256
        effective_parameters.append(smoother.effective_parameters(rows[256:]))
    assert_allclose(np.mean(effective_parameters), expected, rtol=0.04)


def test_median_subsamples_without_replacement():
    smoother = (
        MedianForestRegressor(40, max_samples=20, random_state=0).fit(DATA.X, DATA.y).smoother_
    )
    assert_allclose(smoother.leverage().sum(), 20)
    assert not smoother.matrix(oob=True).diagonal().any()
    with pytest.raises(ValueError, match="max_samples=81"):
        MedianForestRegressor(max_samples=81).fit(DATA.X, DATA.y)


@pytest.mark.parametrize(
    "model", [CenteredForestRegressor(30), MedianForestRegressor(30, max_samples=0.9)]
)
def test_fitted_forest_is_independent_of_n_jobs(model):
    rows, labels = sm.datasets.make_marsadd(3000, random_state=0)
    fitted_models = [
        clone_with_params(model, random_state=0, n_jobs=n_jobs).fit(rows, labels)
        for n_jobs in (1, 3)
    ]
    assert_array_equal(*(fitted_model.predict(rows + 0.01) for fitted_model in fitted_models))


@pytest.mark.parametrize("weights", [None, DATA.weights])
def test_kernel_forest_normalizes_summed_leaf_weights(weights):
    model = sm.KernelForestRegressor(clone_with_params(FOREST, max_depth=4)).fit(
        DATA.X, DATA.y, weights
    )
    per_tree_data = oracle.iter_tree_data(model.estimator_, DATA.X_test, DATA.X, DATA.y, weights)
    summed_weights = sum(
        (query_leaves[:, None] == train_leaves) * tree_weights
        for query_leaves, train_leaves, tree_weights, _ in per_tree_data
    )
    expected = summed_weights / summed_weights.sum(axis=1, keepdims=True)
    assert_allclose(model.smoother_.matrix(DATA.X_test).toarray(), expected)


@pytest.mark.parametrize("n_estimators", [9, None])
def test_kernel_forest_of_centered_forest_equals_kernel_aggregation(n_estimators):
    centered_forest = CenteredForestRegressor(n_estimators, depth=4, random_state=0)
    models = (
        sm.KernelForestRegressor(centered_forest),
        clone_with_params(centered_forest, aggregation="kernel"),
    )
    assert_allclose(*(model.fit(DATA.X, DATA.y).predict(DATA.X_test) for model in models))


def test_kernel_forest_rejects_boosting():
    model = sm.KernelForestRegressor(GRADIENT_BOOSTING)
    with pytest.raises(sm.UnsupportedModelError, match="not a regression forest"):
        model.fit(DATA.X, DATA.y)
    assert not hasattr(model, "estimator_")


def test_singular_kernel_matches_formula():
    model = sm.SingularKernelRegressor(1.3, 0.3).fit(DATA.X, DATA.y)
    distances = cdist(DATA.X_test, DATA.X)
    kernel = distances**-1.3 * (distances <= 0.3)
    empty_mask = ~kernel.any(axis=1)
    assert 0 < empty_mask.sum() < len(empty_mask)
    kernel[empty_mask] = 1
    expected = kernel / kernel.sum(axis=1, keepdims=True)
    assert_allclose(model.smoother_.matrix(DATA.X_test).toarray(), expected)
    assert_array_equal(model.predict(DATA.X), DATA.y)
    assert_array_equal(model.fit([[0], [0], [0.1]], [1, 3, 9]).predict([[0]]), [2])


def test_knn_matrix_equals_normalized_kneighbors_graph():
    model = KNeighborsRegressor(3).fit(DATA.X, DATA.y)
    expected = model.kneighbors_graph(DATA.X_test).toarray() / 3
    assert_array_equal(Smoother(model).matrix(DATA.X_test).toarray(), expected)


def test_zone_volume_decreases_toward_product_of_voronoi_cells():
    volumes = [
        interpolation_zone_volume(
            RandomForestRegressor(
                n_estimators, max_features=1, bootstrap=False, random_state=0
            ).fit(*FOUR_POINT_DATA),
            FOUR_POINT_DATA[0],
            bounds=(0, 1),
        )
        for n_estimators in (1, 3, 300)
    ]
    assert volumes[0] == pytest.approx(1, abs=1e-14)
    assert volumes[0] > volumes[1] > volumes[2] >= 0.26 - 1e-7


@pytest.mark.parametrize(
    "template",
    [
        clone_with_params(FOREST, bootstrap=False),
        clone_with_params(FOREST, n_estimators=2),
        sm.SmootherRegressor(clone_with_params(FOREST, bootstrap=False, max_depth=7)),
        MedianForestRegressor(5, random_state=0),
    ],
)
def test_zone_volume_matches_monte_carlo_fraction(template):
    rng = np.random.default_rng(0)
    X_train, points = rng.random((25, 2)) * [1, 9], rng.random((200_000, 2)) * [1, 9]
    model = clone(template).fit(X_train, rng.normal(size=25))
    volume = interpolation_zone_volume(model, X_train, bounds=(0, [1, 9]))
    assert volume > 0.01
    assert_allclose(volume, in_interpolation_zone(model, points, X_train).mean(), atol=0.004)


def test_zone_volume_rejects_boosting():
    with pytest.raises(sm.UnsupportedModelError, match="in_interpolation_zone"):
        interpolation_zone_volume(
            clone(GRADIENT_BOOSTING).fit(*FOUR_POINT_DATA), FOUR_POINT_DATA[0]
        )


def test_zone_volume_supports_scaled_target():
    X, y = np.random.default_rng(0).random((2, 30, 2))
    scaled_model = TransformedTargetRegressor(ExtraTreesRegressor(3), transformer=StandardScaler())
    scaled_model.fit(X, y[:, 0])
    volume = interpolation_zone_volume(scaled_model.regressor_, X)
    assert interpolation_zone_volume(scaled_model, X, y_train=y[:, 0]) == volume > 0


@pytest.mark.parametrize("depth", [0, 2, 5, 9])
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_large_query_batch_matches_definition_in_empty_cells(aggregation, depth):
    rng = np.random.default_rng(depth)
    X, y, queries = rng.random((12, 2)) ** 3, rng.normal(size=12), rng.random((20_000, 2))
    model = CenteredForestRegressor(None, depth=depth, aggregation=aggregation, bounds=(0, 1))
    expected = compute_infinite_centered_matrix(queries[:40], X, depth, aggregation) @ y
    assert_allclose(model.fit(X, y).predict(queries)[:40], expected, atol=1e-12)
    assert_allclose((model.smoother_.operator(queries) @ y)[:40], expected, atol=1e-12)
