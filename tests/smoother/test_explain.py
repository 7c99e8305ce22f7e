"""Tests that per-row, grouped and averaged explanations match the dense smoother matrix."""

import pickle
import re

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as imbalanced_pipeline
from imblearn.under_sampling import RandomUnderSampler
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import sklearn_smoother as sm

from cases import FOREST, GRADIENT_BOOSTING, SMALL_ENSEMBLE_PARAMS, TREE, clone_with_params
from explanation_fixtures import DATA, MODELS, get_fitted_case

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree")
X, y, X_test = DATA.X, DATA.y, DATA.X_test
RANK_BY_OPTIONS = ["weight", "contribution", "influence"]
QUERY_WEIGHTS = np.random.default_rng(0).choice([0, 1, 3.5], len(X_test))


def assert_top_k_and_remainder(explanation, values, rank_by, part_indices):
    """Assert that the explanation lists the largest entries of `values` and sums the others.

    `values` stacks the weights, contributions and if_dropped values of every row or group.
    """
    listed_values = np.take_along_axis(values, explanation.indices[None], axis=2) * (
        explanation.indices >= 0
    )
    assert_allclose(explanation.weights, listed_values[0], atol=1e-12)
    assert_allclose(explanation.contributions, listed_values[1], atol=1e-9)
    if rank_by == "influence" and explanation.group_sizes is None:
        assert_allclose(explanation.if_dropped, listed_values[2], atol=1e-8)
    else:
        assert explanation.if_dropped is None
    ranking_index = RANK_BY_OPTIONS.index(rank_by)
    largest_magnitudes = -np.sort(-np.abs(values[ranking_index]))[:, : explanation.indices.shape[1]]
    assert_allclose(np.abs(listed_values[ranking_index]), largest_magnitudes, atol=1e-8)
    assert_allclose(
        explanation.baseline + explanation.contributions.sum(axis=1) + explanation.remainder,
        explanation.prediction,
    )
    unlisted_mask = ~(explanation.indices[:, :, None] == np.arange(values.shape[2])).any(axis=1)
    for part_index in range(len(explanation.remainder_names)):
        member_mask = unlisted_mask & (part_indices == part_index)
        sums = (values * member_mask).sum(axis=2)
        assert_allclose(explanation.remainder_weights[:, part_index], sums[0], atol=1e-12)
        assert_allclose(explanation.remainder_contributions[:, part_index], sums[1], atol=1e-9)
        assert_array_equal(
            explanation.remainder_counts[:, part_index],
            (member_mask & (values[0] != 0)).sum(axis=1),
        )
    unlisted_weight = (np.abs(values[0]) * unlisted_mask).sum(axis=1)
    assert_allclose(
        (1 - explanation.listed_share) * np.abs(values[0]).sum(axis=1), unlisted_weight, atol=1e-12
    )


@pytest.mark.parametrize("average", [None, QUERY_WEIGHTS], ids=["per query", "averaged"])
@pytest.mark.parametrize("n_groups", [0, 5, 30])
@pytest.mark.parametrize("case_name", MODELS)
def test_explanation_matches_dense_matrix(case_name, n_groups, average):
    fitted_case, query_indices = get_fitted_case(case_name), np.arange(len(X_test))
    groups = np.arange(len(X)) % n_groups if n_groups else None
    averaging_matrix = (
        np.eye(len(query_indices)) if average is None else average[None] / average.sum()
    )
    target_indices = np.full(
        len(query_indices), (averaging_matrix @ fitted_case.predictions)[0].argmax()
    )
    if is_classifier(fitted_case.model) and average is None:
        target_indices = fitted_case.model.classes_.searchsorted(fitted_case.model.predict(X_test))
    S, baselines = (
        fitted_case.S[target_indices, query_indices],
        fitted_case.target_matrix.mean(axis=0)[target_indices],
    )
    deviations = fitted_case.target_matrix.T[target_indices] - baselines[:, None]
    values = averaging_matrix @ np.array(
        [S, S * deviations, -S * fitted_case.compute_residuals()[target_indices, query_indices]]
    )
    part_indices = (
        fitted_case.target_matrix.argmax(axis=1)
        if is_classifier(fitted_case.model)
        else y > y.mean()
    )
    if n_groups:
        values = values @ (groups[:, None] == np.arange(n_groups))
        part_indices = values[1] > 0
    # Influence under a nonlinear link is compared with its reference in test_removal.py.
    for rank_by in RANK_BY_OPTIONS[: 2 if case_name.startswith("boosting of") else 3]:
        explanation = fitted_case.smoother.explain(
            X_test, 3, rank_by=rank_by, groups=groups, average=average
        )
        assert_allclose(
            explanation.prediction,
            averaging_matrix @ fitted_case.predictions[query_indices, target_indices],
            atol=1e-12,
        )
        assert_allclose(explanation.baseline, averaging_matrix @ baselines)
        assert_top_k_and_remainder(explanation, values, rank_by, part_indices)


@pytest.mark.parametrize("options", [{}, {"average": True}, {"average": QUERY_WEIGHTS}])
@pytest.mark.parametrize("case_name", MODELS)
def test_dask_explanation_matches_eager(case_name, options):
    smoother, lazy_queries = (
        get_fitted_case(case_name).smoother,
        da.from_array(X_test, chunks=((10, 0, 27), 2)),
    )
    options = {"k": 2, "rank_by": "influence", **options}
    actual = smoother.explain(lazy_queries, **options).compute(scheduler="synchronous")
    expected = smoother.explain(X_test, **options)
    pd.testing.assert_frame_equal(actual.to_frame(features=True), expected.to_frame(features=True))
    assert_allclose(actual.remainder_weights, expected.remainder_weights, atol=1e-12)


def test_dask_grouped_explanation_matches_eager():
    smoother, groups = get_fitted_case("boosting of classes").smoother, np.arange(len(X)) % 3
    lazy_explanation = smoother.explain(da.from_array(X_test, chunks=(30, 5)), groups=groups)
    expected = smoother.explain(X_test, groups=groups).to_frame()
    pd.testing.assert_frame_equal(
        lazy_explanation.compute(scheduler="synchronous").to_frame(), expected
    )


def test_remainder_merges_other_classes_when_class_count_is_large():
    classes = np.arange(len(X)) % 12
    model = sm.SmootherForestClassifier(min_samples_leaf=6, **SMALL_ENSEMBLE_PARAMS).fit(X, classes)
    explanation, S = model.smoother_.explain(X_test, k=2), model.smoother_.matrix(X_test).toarray()
    explained_class_mask = classes == explanation.explained_class[:, None]
    assert explanation.remainder_names == ("of other classes", "of this class")
    assert_top_k_and_remainder(
        explanation,
        np.array([S, S * (explained_class_mask - explanation.baseline[:, None])]),
        "weight",
        explained_class_mask,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_classification", [False, True])
def test_baseline_is_weighted_label_mean(is_classification, dtype):
    weights = DATA.weights.astype(dtype)
    estimator_class = (
        sm.SmootherForestClassifier if is_classification else sm.SmootherForestRegressor
    )
    labels = DATA.classes if is_classification else np.where(weights > 0, y, -9999)
    smoother = estimator_class(**SMALL_ENSEMBLE_PARAMS).fit(X, labels, weights).smoother_
    explanation = smoother.explain(X_test, class_label="b" if is_classification else None)
    expected = np.average(labels == "b" if is_classification else y, weights=weights.astype(float))
    assert_allclose(explanation.baseline, expected)
    assert_allclose(
        explanation.remainder_contributions.sum(axis=1), explanation.remainder, atol=1e-12
    )


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(100, 180),
        pd.Index([f"row {i}" for i in range(80)]),
        pd.date_range("2020", periods=80, unit="ns"),
        pd.MultiIndex.from_product([range(40), ["a", "b"]]),
    ],
    ids=lambda index: type(index).__name__,
)
@pytest.mark.parametrize("labels", [y, DATA.classes, y > 9], ids=["numbers", "text", "bool"])
def test_padding_entries_have_missing_row_label_and_label(index, labels):
    estimator_class = sm.SmootherForestRegressor if labels is y else sm.SmootherForestClassifier
    frame = pd.DataFrame(X, index=index)
    explanation = (
        estimator_class(2, random_state=0).fit(frame, labels).smoother_.explain(X_test, k=80)
    )
    padding_mask = explanation.indices < 0
    assert padding_mask[:, -1].all()
    assert_array_equal(pd.isna(explanation.row_labels), padding_mask)
    assert_array_equal(pd.isna(explanation.labels), padding_mask)
    table = explanation.to_frame()
    assert table["row_label"].tolist() == index[table["train_index"]].tolist()
    assert table["label"].dtype == pd.Series(labels).dtype


def test_k_is_clipped_to_training_row_count():
    smoother = get_fitted_case("boosting").smoother
    assert smoother.top_k(X_test, k=10**8)[0].shape == (len(X_test), len(X))
    explanation = smoother.explain(X_test, k=10**30)
    assert explanation.weights.shape == (len(X_test), len(X))
    assert_array_equal(explanation.listed_share, 1)
    assert_array_equal(explanation.remainder_contributions, 0)


GROUPS = ["b", "a", None, "b"] * 20


@pytest.mark.parametrize(
    "groups",
    [
        GROUPS,
        [np.nan if name is None else name for name in GROUPS],
        pd.Series(GROUPS, index=range(80, 0, -1)),
        pd.Series(GROUPS, dtype="string"),
        pd.DataFrame({"batch": pd.Categorical(GROUPS)}),
        pl.Series(GROUPS),
    ],
)
def test_groups_accepts_common_containers(groups):
    smoother = get_fitted_case("forest").smoother
    explanation, expected = (
        smoother.explain(X_test, groups=group_labels)
        for group_labels in (groups, [1, 0, 2, 1] * 20)
    )
    assert_array_equal(explanation.contributions, expected.contributions)
    assert_array_equal(
        explanation.row_labels, np.array(["a", "b", None, None])[explanation.indices]
    )
    assert_array_equal(explanation.group_sizes, np.array([20, 40, 20, 0])[explanation.indices])
    listed_mask = explanation.indices >= 0
    assert_allclose(
        (explanation.weights * (explanation.labels - y.mean()))[listed_mask],
        explanation.contributions[listed_mask],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": "region"}, "one value for each of the 80 training rows"),
        ({"groups": range(37)}, "one value for each of the 80 training rows"),
        ({"groups": [[1, 2]] * 80}, "hashable values"),
        ({"average": [1, 2]}, "X has 37 rows, and average has 2"),
        ({"average": "mean"}, "one weight for each row"),
        ({"average": np.zeros(37)}, "not all zero"),
        ({"average": QUERY_WEIGHTS - 1}, "nonnegative"),
        ({"average": QUERY_WEIGHTS * np.nan}, "average contains NaN"),
        ({"output": [0]}, "output= as an integer"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        get_fitted_case("forest").smoother.explain(X_test, **options)


HOUSE_FRAME = pd.DataFrame(
    {"weight": np.arange(80), "town": pd.Categorical(["<b>x</b>", "$y$"] * 40), "area": X[:, 0]},
    index=[f"<i>{row}</i>" for row in range(80)],
)


def fit_house_pipeline():
    preprocessor = make_column_transformer(
        (OrdinalEncoder(), ["town"]), (StandardScaler(), ["area"])
    )
    return make_pipeline(
        preprocessor, sm.SmootherForestRegressor(min_samples_leaf=3, **SMALL_ENSEMBLE_PARAMS)
    ).fit(HOUSE_FRAME, y)


def test_to_frame_includes_raw_query_and_training_features():
    queries = HOUSE_FRAME.iloc[[5, 8], ::-1].copy()
    explanation = sm.Smoother(fit_house_pipeline(), HOUSE_FRAME).explain(queries, k=3)
    queries["area"] = -1.0
    for explanation_variant in (explanation, pickle.loads(pickle.dumps(explanation))):
        table = explanation_variant.to_frame(features=True)
        assert table["rank"].tolist() == [0, 1, 2, 3] * 2
        assert_array_equal(table["weight"].dropna(), explanation.weights.ravel())
        expected = HOUSE_FRAME.iloc[np.c_[[5, 8], explanation.indices].ravel()].reset_index(
            drop=True
        )
        expected = expected.rename(columns={"weight": "weight_feature"})
        pd.testing.assert_frame_equal(table.iloc[:, -3:], expected)
        assert explanation_variant[1].to_frame(features=True)["weight_feature"][0] == 8
    with pytest.raises(ValueError, match="pass X_train"):
        sm.Smoother(fit_house_pipeline()).explain(HOUSE_FRAME).to_frame(features=True)


@pytest.mark.parametrize(
    "convert_input", [np.asfortranarray, np.ndarray.tolist, sparse.coo_array, pl.DataFrame]
)
def test_to_frame_features_support_every_container(convert_input):
    model = clone(FOREST).fit(convert_input(X), y)
    explanation = sm.Smoother(model, convert_input(X), y).explain(convert_input(X_test), k=1)[3]
    assert_array_equal(
        explanation.to_frame(features=True).iloc[:, -5:], [X_test[3], X[explanation.indices[0, 0]]]
    )
    assert f"{X_test[3, 0]:.4g}" in explanation._repr_html_()


def test_pickle_contains_only_listed_rows():
    explanation = get_fitted_case("forest").smoother.explain(X_test, k=2)[0]
    pickle_bytes = pickle.dumps(explanation)
    assert {row for row in range(80) if X[row].tobytes() in pickle_bytes} == set(
        explanation.indices[0]
    )
    assert [row for row in range(37) if X_test[row].tobytes() in pickle_bytes] == [0]


def test_legacy_pickle_state_loads():
    explanation, legacy_explanation = (
        get_fitted_case("forest").smoother.explain(X_test),
        object.__new__(sm.Explanation),
    )
    legacy_explanation.__setstate__(dict(list(vars(explanation).items())[:10]))
    assert legacy_explanation.listed_share is None
    assert_array_equal(legacy_explanation[2].weights, explanation.weights[[2]])
    pd.testing.assert_frame_equal(legacy_explanation.to_frame(), explanation.to_frame())
    assert (
        "remainder" in repr(legacy_explanation) and "remainder" in legacy_explanation._repr_html_()
    )


def test_html_escapes_user_strings():
    smoother = sm.Smoother(fit_house_pipeline(), HOUSE_FRAME)
    influence = smoother.influence(HOUSE_FRAME, y[::-1])
    results = [
        smoother.explain(HOUSE_FRAME),
        smoother.explain(HOUSE_FRAME, groups=HOUSE_FRAME["town"]),
        influence,
    ]
    for result in [*results, influence.by_group(HOUSE_FRAME["town"])]:
        markup = result._repr_html_()
        assert "&lt;b&gt;x&lt;/b&gt;" in markup
        assert not {"b", "i"} & set(re.findall(r"<(\w+)", markup))


def test_repr_distinguishes_nearly_equal_labels():
    labels = 14 + np.arange(4) * 1e-5
    stump = DecisionTreeRegressor(min_samples_split=9).fit(X[:4], labels)
    text = repr(sm.Smoother(stump, X[:4], labels).explain(X[:1]))
    assert "14.00001" in text and "14.00003" in text


def test_repr_remainder_parts_sum_to_remainder_for_unnormalized_weights():
    explanation = get_fitted_case("boosting from zero").smoother.explain(X_test[:1], k=2)
    parts = re.findall(r"^    \S.* (\S+)$", repr(explanation), re.MULTILINE)
    assert len(parts) == 3
    assert_allclose(sum(map(float, parts)), explanation.remainder, atol=2e-3)


@pytest.mark.parametrize("sampler", [SMOTE(random_state=0), RandomUnderSampler(random_state=0)])
def test_groups_of_original_rows_are_mapped_through_sampler(sampler):
    model = imbalanced_pipeline(sampler, sm.SmootherForestClassifier(**SMALL_ENSEMBLE_PARAMS)).fit(
        X, DATA.classes
    )
    smoother, groups = sm.Smoother(model, X, DATA.classes), np.where(X[:, 0] > 0.5, "high", "low")
    X_resampled = clone(sampler).fit_resample(X, DATA.classes)[0]
    resampled_groups = np.where(
        np.isin(X_resampled[:, 0], X[:, 0]),
        np.where(X_resampled[:, 0] > 0.5, "high", "low"),
        "synthetic",
    )
    actual, expected = (
        smoother.explain(X_test, groups=group_labels).to_frame()
        for group_labels in (groups, resampled_groups)
    )
    pd.testing.assert_frame_equal(actual, expected)
    influence = smoother.influence(X_test, DATA.classes[:37])
    assert_array_equal(
        influence.by_group(groups).values, influence.by_group(resampled_groups).values
    )


@pytest.mark.parametrize("rank_by", RANK_BY_OPTIONS)
@pytest.mark.parametrize("transform_pair", [(np.log, np.exp), (np.reciprocal, np.reciprocal)])
@pytest.mark.parametrize(
    "regressor", [FOREST, TREE, GRADIENT_BOOSTING], ids=["forest", "tree", "boosting"]
)
def test_transformed_target_is_explained_in_original_units(regressor, transform_pair, rank_by):
    func, inverse_func = transform_pair
    model = TransformedTargetRegressor(regressor, func=func, inverse_func=inverse_func).fit(X, y)
    smoother, inner_smoother = sm.Smoother(model, X, y), sm.Smoother(model.regressor_, X, func(y))
    explanation, inner_explanation = (
        source.explain(X_test, len(X), rank_by=rank_by) for source in (smoother, inner_smoother)
    )

    def get_aligned_field(reference, source, field):
        """Return `field` of `source` in the row order of `reference`.

        The inverse transform can change the order of the rows by influence.
        """
        table = np.zeros((len(source), len(X) + 1))
        np.put_along_axis(table, source.indices, getattr(source, field), axis=1)
        return np.take_along_axis(table, reference.indices, axis=1)

    assert_allclose(explanation.prediction, model.predict(X_test))
    assert_allclose(explanation.baseline, inverse_func(func(y).mean()))
    assert_array_equal(
        explanation.weights, get_aligned_field(explanation, inner_explanation, "weights")
    )
    assert_array_equal(explanation.labels[:, 0], y[explanation.indices[:, 0]])
    secant_slopes = (explanation.prediction - explanation.baseline) / (
        inner_explanation.prediction - inner_explanation.baseline
    )
    assert_allclose(
        explanation.contributions,
        get_aligned_field(explanation, inner_explanation, "contributions") * secant_slopes[:, None],
    )
    top_1_explanation = smoother.explain(X_test, k=1, rank_by=rank_by)
    assert_allclose(
        top_1_explanation.remainder_contributions.sum(axis=1),
        top_1_explanation.remainder,
        atol=1e-12,
    )
    if not isinstance(regressor, type(GRADIENT_BOOSTING)):
        assert (
            top_1_explanation.remainder_contributions[
                :, top_1_explanation.remainder_names.index("with lower labels")
            ]
            <= 0
        ).all()

    mean_explanation = smoother.explain(X_test, len(X), rank_by=rank_by, average=QUERY_WEIGHTS)
    assert_allclose(
        mean_explanation.prediction, np.average(explanation.prediction, weights=QUERY_WEIGHTS)
    )
    for field in ["weights", "contributions"]:
        weighted_values = getattr(explanation, field) * QUERY_WEIGHTS[:, None] / QUERY_WEIGHTS.sum()
        sums = np.bincount(explanation.indices.ravel() + 1, weighted_values.ravel(), len(X) + 1)
        assert_allclose(
            getattr(mean_explanation, field), sums[mean_explanation.indices + 1], atol=1e-12
        )
    if rank_by == "influence":
        dropped_predictions = inner_explanation.prediction[:, None] + get_aligned_field(
            explanation, inner_explanation, "if_dropped"
        )
        assert_allclose(
            explanation.if_dropped,
            inverse_func(dropped_predictions) - explanation.prediction[:, None],
            atol=1e-9,
        )
        single_explanation, averaged_explanation = (
            smoother.explain(X_test[:1], 3, rank_by=rank_by, average=flag) for flag in (False, True)
        )
        assert_allclose(averaged_explanation.if_dropped, single_explanation.if_dropped, rtol=1e-6)


def test_multioutput_explanation_matches_per_output_estimator():
    Y = np.c_[y, y[::-1]]
    model = MultiOutputRegressor(clone_with_params(FOREST, min_samples_leaf=3)).fit(X, Y)
    smoother, output_smoother = (
        sm.Smoother(model, X, Y),
        sm.Smoother(model.estimators_[1], X, Y[:, 1]),
    )
    for options in ({}, {"average": True}, {"groups": GROUPS, "rank_by": "influence"}):
        actual = smoother.explain(X_test, output=1, **options)
        pd.testing.assert_frame_equal(
            actual.to_frame(), output_smoother.explain(X_test, **options).to_frame()
        )
