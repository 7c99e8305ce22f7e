"""Tests of Smoother with TransformedTargetRegressor and the multi-output meta-estimators."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble as ens
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline

import sklearn_smoother as sm
from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError
from sklearn_smoother._smoother import get_smoother_state

import oracle
from cases import (
    FOREST,
    GRADIENT_BOOSTING,
    SMALL_ENSEMBLE_PARAMS,
    TREE,
    clone_with_params,
    get_synthetic_dataset,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*drawn by every tree")

X, y, X_test = get_synthetic_dataset().X, get_synthetic_dataset().y, get_synthetic_dataset().X_test
Y = np.column_stack([y, 1 + X[:, 0] ** 2])
ZERO_INIT_BOOSTER = clone_with_params(GRADIENT_BOOSTING, init="zero")
EMPTY_LEAF_FOREST = sm.CenteredForestRegressor(depth=8, aggregation="mean", **SMALL_ENSEMBLE_PARAMS)
DROP_IN_FOREST = sm.SmootherForestRegressor(**SMALL_ENSEMBLE_PARAMS)


def compute_negative_log(values):
    return -np.log(values)


def compute_negative_exp(values):
    return np.exp(-values)


def transform_target(transformer, regressor=FOREST):
    return TransformedTargetRegressor(regressor, transformer=transformer, check_inverse=False)


def make_transformer(forward, inverse):
    return pre.FunctionTransformer(forward, inverse, check_inverse=False)


LOG_TRANSFORMER = make_transformer(np.log, np.exp)
AFFINE_TRANSFORMERS = {
    "identity": None,
    "standard": pre.StandardScaler(),
    "in place": pre.StandardScaler(copy=False),
    "pandas output": pre.RobustScaler().set_output(transform="pandas"),
    "clipping": pre.MinMaxScaler(clip=True),
    "decreasing": make_transformer(lambda values: 3 - values / 7, lambda values: (3 - values) * 7),
}
NONLINEAR_TRANSFORMERS = {
    "log": LOG_TRANSFORMER,
    "decreasing": make_transformer(compute_negative_log, compute_negative_exp),
    "sqrt": make_transformer(np.sqrt, np.square),
    "quantile": pre.QuantileTransformer(n_quantiles=20),
    "normal": pre.QuantileTransformer(n_quantiles=80, output_distribution="normal"),
    "box-cox": pre.PowerTransformer("box-cox"),
    "pipeline": make_pipeline(LOG_TRANSFORMER, pre.StandardScaler()),
}


def compute_inner_matrix(model, labels=y):
    y_transformed = np.asarray(model.transformer_.transform(labels[:, None].copy()))[:, 0]
    return oracle.compute_smoother_matrix(model.regressor_, X_test, X, y_transformed)


@pytest.mark.parametrize("transformer", AFFINE_TRANSFORMERS.values(), ids=AFFINE_TRANSFORMERS)
@pytest.mark.parametrize("regressor", [FOREST, GRADIENT_BOOSTING])
def test_affine_transform_is_exact(regressor, transformer):
    model, labels = transform_target(transformer, regressor).fit(X, y.copy()), y.copy()
    S = sm.get_smoother_matrix(model, X_test, X_train=X, y_train=labels, dense_output=True)
    assert_array_equal(labels, y)
    assert_allclose(S, compute_inner_matrix(model), atol=1e-14)
    assert_allclose(S @ y, model.predict(X_test), rtol=1e-13)
    assert_allclose(Smoother(model, X, y).explain(X_test).prediction, model.predict(X_test))


@pytest.mark.parametrize(
    "transformer", [AFFINE_TRANSFORMERS["standard"], AFFINE_TRANSFORMERS["decreasing"]]
)
@pytest.mark.parametrize(
    "regressor",
    [
        ZERO_INIT_BOOSTER,
        clone_with_params(GRADIENT_BOOSTING, init=ZERO_INIT_BOOSTER),
        ens.VotingRegressor([("a", ZERO_INIT_BOOSTER), ("b", TREE)]),
        EMPTY_LEAF_FOREST,
    ],
)
def test_affine_offset_is_exact_when_row_sums_differ_from_one(regressor, transformer):
    model = transform_target(transformer, regressor).fit(X, y)
    smoother = Smoother(model, X, y)
    S = smoother.matrix(X_test, dense_output=True)
    assert_allclose(S @ y, model.predict(X_test), rtol=1e-13)
    if isinstance(transformer, pre.StandardScaler):
        S_inner = Smoother(model.regressor_, X, model.transformer_.transform(y[:, None]))
        S_inner = S_inner.matrix(X_test, dense_output=True)
        assert S_inner.sum(axis=1).min() < 0.9
        assert_allclose(S, S_inner + (1 - S_inner.sum(axis=1, keepdims=True)) / len(y), atol=1e-14)
    assert_allclose(smoother.operator(X_test) @ Y, S @ Y)
    assert_allclose(smoother.operator(X_test).T @ X_test, S.T @ X_test, atol=1e-13)
    assert_allclose(smoother.squared_norms(X_test), np.square(S).sum(axis=1))
    assert_allclose(smoother.leverage(), smoother.matrix().diagonal())


def test_quantiles_include_row_sum_correction_for_empty_leaves():
    smoother = Smoother(transform_target(pre.StandardScaler(), EMPTY_LEAF_FOREST).fit(X, y), X, y)
    S = smoother.matrix(X_test, dense_output=True)
    expected = [np.quantile(y, 0.437, weights=row, method="inverted_cdf") for row in S]
    assert_array_equal(smoother.quantiles(X_test, 0.437), expected)


@pytest.mark.parametrize("transformer", NONLINEAR_TRANSFORMERS.values(), ids=NONLINEAR_TRANSFORMERS)
def test_monotone_transform_preserves_inner_weights(transformer):
    model = transform_target(transformer).fit(X, y)
    smoother, S = pickle.loads(pickle.dumps(Smoother(model, X, y))), compute_inner_matrix(model)
    for method in (smoother.matrix, smoother.operator):
        with pytest.raises(UnsupportedModelError, match="regressor_"):
            method(X_test)
    assert_allclose(smoother.squared_norms(X_test), np.square(S).sum(axis=1))
    expected_quantiles = [np.quantile(y, 0.437, weights=row, method="inverted_cdf") for row in S]
    assert_array_equal(smoother.quantiles(X_test, 0.437), expected_quantiles)
    labels = get_smoother_state(smoother).labels
    assert_allclose(
        labels.transforms[0].to_original_units(S @ labels.values), model.predict(X_test)[:, None]
    )
    assert np.isnan(labels.transforms[0].to_original_units(np.array([[np.nan]]))).all()


@pytest.mark.parametrize("regressor", [FOREST, GRADIENT_BOOSTING])
@pytest.mark.parametrize(
    "transformer",
    [*AFFINE_TRANSFORMERS.values(), *NONLINEAR_TRANSFORMERS.values()],
    ids=[*AFFINE_TRANSFORMERS, *NONLINEAR_TRANSFORMERS],
)
def test_explanations_are_in_original_units(transformer, regressor):
    model = transform_target(transformer, regressor).fit(X, y.copy())
    explanation = Smoother(model, X, y).explain(X_test, k=3)
    assert_allclose(explanation.prediction, model.predict(X_test))
    assert_allclose(
        explanation.baseline + explanation.contributions.sum(axis=1) + explanation.remainder,
        explanation.prediction,
    )
    assert_array_equal(explanation.labels[:, 0], y[explanation.indices[:, 0]])
    inner_mean = np.mean(np.asarray(model.transformer_.transform(y[:, None].copy())), keepdims=True)
    assert_allclose(
        explanation.baseline, np.ravel(model.transformer_.inverse_transform(inner_mean))[0]
    )


@pytest.mark.parametrize(
    ("transformer", "labels"),
    [
        (LOG_TRANSFORMER, 1 + (y > y.mean())),
        (make_transformer(lambda values: values.clip(None, np.median(y)), None), y),
        (make_transformer(None, lambda values: 1.05 * values), y),
        (make_transformer(None, lambda values: values.clip(0)), y),
    ],
    ids=["two labels", "clipped labels", "corrected inverse", "clipped predictions"],
)
def test_matrix_raises_for_transforms_affine_only_on_part_of_domain(transformer, labels):
    model = transform_target(transformer).fit(X, labels)
    for y_train in (labels, None):
        with pytest.raises(UnsupportedModelError, match="regressor_"):
            Smoother(model, X, y_train).matrix(X_test)


def test_affine_transform_does_not_require_y_train():
    model = transform_target(pre.StandardScaler()).fit(X, y)
    assert_allclose(sm.get_smoother_matrix(model, X) @ y, model.predict(X))


@pytest.mark.parametrize("convert_labels", [np.float32, np.int64, list, pd.Series, pd.DataFrame])
def test_label_dtypes_and_containers_are_accepted(convert_labels):
    labels = convert_labels(np.round(100 * y))
    model = transform_target(pre.StandardScaler()).fit(X, labels)
    S = Smoother(model, X, labels).matrix(X_test)
    assert_allclose(S @ np.asarray(labels), model.predict(X_test), rtol=1e-6)


def test_non_monotone_or_output_mixing_transform_raises():
    y_centered = y - y.mean()
    for transformer in (
        make_transformer(np.square, np.sqrt),
        make_transformer(np.reciprocal, np.reciprocal),
    ):
        with pytest.raises(UnsupportedModelError, match=r"not monotone.*regressor_"):
            Smoother(transform_target(transformer).fit(X, y_centered), X, y_centered)
    for transformer in (PCA(), PCA(1)):
        for y_train in (Y, None):
            with pytest.raises(UnsupportedModelError, match=r"mixes the outputs.*regressor_"):
                Smoother(transform_target(transformer).fit(X, Y), X, y_train)


@pytest.mark.parametrize("transformer", [LOG_TRANSFORMER, NONLINEAR_TRANSFORMERS["box-cox"]])
def test_mismatched_y_train_raises(transformer):
    model = transform_target(transformer).fit(X, y)
    for wrong_labels in (np.log(y), -y, Y, y[::-1]):
        with pytest.raises(TrainingDataMismatchError, match="y_train"):
            Smoother(model, X, wrong_labels)


@pytest.mark.parametrize(
    "transformer", [*AFFINE_TRANSFORMERS.values(), *NONLINEAR_TRANSFORMERS.values()]
)
def test_stored_labels_are_restored_to_original_units(transformer):
    model = transform_target(transformer, DROP_IN_FOREST).fit(X, y.copy())
    assert_allclose(get_smoother_state(Smoother(model)).labels.y_original[:, 0], y)


def test_clipping_transform_requires_y_train_for_quantiles():
    model = transform_target(
        make_transformer(lambda values: np.log(values.clip(None, np.median(y))), np.exp),
        DROP_IN_FOREST,
    ).fit(X, y)
    with pytest.raises(ValueError, match="Pass y_train"):
        Smoother(model).quantiles(X_test)
    assert Smoother(model, y_train=y).quantiles(None, 1).max() == y.max()


@pytest.mark.parametrize(
    "make_model",
    [
        lambda wrap_target: wrap_target(make_pipeline(pre.StandardScaler(), DROP_IN_FOREST)),
        lambda wrap_target: make_pipeline(pre.StandardScaler(), wrap_target(DROP_IN_FOREST)),
        lambda wrap_target: wrap_target(GridSearchCV(DROP_IN_FOREST, {"max_depth": [3]}, cv=2)),
        lambda wrap_target: GridSearchCV(
            wrap_target(DROP_IN_FOREST), {"regressor__max_depth": [3]}, cv=2
        ),
        lambda wrap_target: sm.SmootherRegressor(wrap_target(FOREST)),
        lambda wrap_target: wrap_target(sm.SmootherRegressor(FOREST)),
        lambda wrap_target: wrap_target(
            ens.VotingRegressor([("a", DROP_IN_FOREST), ("b", DROP_IN_FOREST)])
        ),
        lambda wrap_target: wrap_target(transform_target(pre.MinMaxScaler(), DROP_IN_FOREST)),
        lambda wrap_target: transform_target(pre.MaxAbsScaler(), wrap_target(DROP_IN_FOREST)),
    ],
)
def test_transformed_target_nests_with_other_meta_estimators(make_model):
    affine_model = clone(
        make_model(
            lambda regressor: transform_target(pre.StandardScaler(with_mean=False), regressor)
        )
    ).fit(X, y)
    for smoother in (Smoother(affine_model), Smoother(affine_model, X, y)):
        assert_allclose(smoother.matrix(X_test) @ y, affine_model.predict(X_test))
    nonlinear_model = clone(
        make_model(lambda regressor: transform_target(LOG_TRANSFORMER, regressor))
    ).fit(X, y)
    state = get_smoother_state(Smoother(nonlinear_model))
    train_indices, weights = Smoother(nonlinear_model).top_k(X_test, len(y))
    means = (state.labels.values[train_indices, 0] * weights).sum(axis=1)
    assert_allclose(
        state.labels.transforms[0].to_original_units(means), nonlinear_model.predict(X_test)
    )
    scores = sm.smoother_scores(nonlinear_model, X_test, y[: len(X_test)])
    assert_allclose(scores["effective_neighbors"], 1 / np.square(weights).sum(axis=1).mean())


def test_voting_member_and_init_require_affine_transform():
    def fit_ensembles(member):
        voting = ens.VotingRegressor(
            [("a", member), ("b", transform_target(pre.MinMaxScaler(), GRADIENT_BOOSTING))]
        )
        return voting.fit(X, y), clone_with_params(GRADIENT_BOOSTING, init=member).fit(X, y)

    for model in fit_ensembles(transform_target(pre.StandardScaler(), TREE)):
        assert_allclose(Smoother(model, X, y).matrix(X_test) @ y, model.predict(X_test))
    for model in fit_ensembles(transform_target(LOG_TRANSFORMER, TREE)):
        for y_train in (y, None):
            with pytest.raises(UnsupportedModelError, match="around the whole"):
                Smoother(model, X, y_train)


@pytest.mark.parametrize(
    "template",
    [
        MultiOutputRegressor(FOREST),
        make_pipeline(pre.StandardScaler(), MultiOutputRegressor(GRADIENT_BOOSTING)),
        MultiOutputRegressor(make_pipeline(pre.StandardScaler(), DROP_IN_FOREST)),
        transform_target(pre.StandardScaler(), make_pipeline(PCA(3), MultiOutputRegressor(FOREST))),
        transform_target(pre.StandardScaler(), MultiOutputRegressor(ZERO_INIT_BOOSTER)),
        MultiOutputRegressor(transform_target(pre.StandardScaler())),
        sm.SmootherRegressor(MultiOutputRegressor(FOREST)),
    ],
)
def test_each_output_has_separate_matrix(template):
    model = clone(template).fit(X, Y)
    smoother = pickle.loads(pickle.dumps(Smoother(model, X, pd.DataFrame(Y))))
    matrices = [
        smoother.select(output=output).matrix(X_test, dense_output=True) for output in (0, 1)
    ]
    for output, S in enumerate(matrices):
        assert_allclose(S @ Y[:, output], model.predict(X_test)[:, output])
        assert_allclose(smoother.explain(X_test, output=output).prediction, S @ Y[:, output])
    norms = np.square(matrices).sum(axis=2).mean(axis=0)
    assert_allclose(smoother.squared_norms(X_test), norms)
    dask_norms = smoother.squared_norms(da.from_array(X_test, chunks=(20, -1)))
    assert_allclose(dask_norms.compute(scheduler="synchronous"), norms)
    estimate, standard_error = smoother.estimate_effective_parameters(X_test, random_state=0)
    assert abs(estimate - len(X) * norms.mean()) < 4 * standard_error
    for method in (smoother.matrix, smoother.operator, smoother.top_k, smoother.leverage):
        with pytest.raises(ValueError, match=r"select\(output=0\)"):
            method()


def test_output_matrices_and_out_of_bag_norms_match_oracle():
    model = MultiOutputRegressor(clone_with_params(DROP_IN_FOREST, n_estimators=30)).fit(X, Y)
    smoother, members = Smoother(model), list(zip(model.estimators_, Y.T, strict=True))
    for output, (member, labels) in enumerate(members):
        S = sm.get_smoother_matrix(model, X_test, output=output, dense_output=True)
        assert_allclose(S, oracle.compute_smoother_matrix(member, X_test, X, labels), atol=1e-14)
    oob_matrices = [
        oracle.compute_oob_smoother_matrix(member, X, labels) for member, labels in members
    ]
    assert_allclose(
        smoother.squared_norms(oob=True), np.square(oob_matrices).sum(axis=2).mean(axis=0)
    )
    scores = sm.smoother_scores(model, X_test, Y[: len(X_test)])
    assert_allclose(-scores["neg_effective_parameters"], smoother.effective_parameters(X_test))
    for wrong_labels in (y, Y[:, ::-1]):
        with pytest.raises(TrainingDataMismatchError, match="y_train differs"):
            Smoother(model, X, wrong_labels)


def test_staged_curve_averages_outputs_with_different_round_counts():
    labels = np.column_stack([y, np.random.default_rng(0).normal(size=len(y))])
    model = MultiOutputRegressor(
        clone_with_params(GRADIENT_BOOSTING, n_estimators=30, n_iter_no_change=2)
    ).fit(X, labels)
    smoother = Smoother(model, X, labels)
    long_curve, short_curve = (
        smoother.select(output=output).staged_effective_parameters(X_test) for output in (0, 1)
    )
    curve = smoother.staged_effective_parameters(X_test)
    assert len(short_curve) < len(long_curve) == len(curve)
    assert_allclose(curve[[0, -1]], (long_curve[[0, -1]] + short_curve[[0, -1]]) / 2)


def test_transformed_outputs_of_one_forest_share_weights():
    model = transform_target(pre.PowerTransformer()).fit(X, Y)
    smoother = Smoother(model, X, Y)
    train_indices, weights = smoother.top_k(X_test, len(Y))
    for output in (0, 1):
        labels = get_smoother_state(smoother.select(output=output)).labels
        means = (labels.values[train_indices, 0] * weights).sum(axis=1)
        assert_allclose(
            labels.transforms[0].to_original_units(means), model.predict(X_test)[:, output]
        )


def test_multioutput_classifier_matches_predict_proba():
    classes = np.column_stack([get_synthetic_dataset().classes, np.where(X[:, 0] > 0.5, "u", "v")])
    model = MultiOutputClassifier(ens.RandomForestClassifier(4, random_state=0)).fit(X, classes)
    smoother = Smoother(model, X, classes)
    for output, expected in enumerate(model.predict_proba(X_test)):
        S = smoother.select(output=output).matrix(X_test)
        assert_allclose(S @ (classes[:, [output]] == model.classes_[output]), expected, atol=1e-14)
        explanation = smoother.explain(X_test, output=output)
        assert_array_equal(explanation.explained_class, model.predict(X_test)[:, output])
