"""Tests that `predict` and `smoother_` reflect every mutation of a fitted estimator."""

import json

import numpy as np
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble as ens
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import sklearn_smoother as sm
from sklearn_smoother._native.checksum import compute_checksum
from sklearn_smoother.ensemble import _forest_predict

from optional_catboost import catboost, requires_catboost

X, y = sm.datasets.make_marsadd(200, random_state=0)
X_test, _ = sm.datasets.make_marsadd(300, random_state=1)


def get_split_indices(tree):
    return np.flatnonzero(tree.children_left != -1)


def shift_values(tree, rng):
    tree.value[rng.choice(tree.node_count, 40)] += 0.25


def randomize_splits(tree, rng):
    tree.threshold[rng.choice(get_split_indices(tree), 9)] = [
        *rng.random(6),
        np.inf,
        -1e-300,
        1e300,
    ]
    tree.feature[rng.choice(get_split_indices(tree), 5)] = rng.integers(5, size=5)
    tree.missing_go_to_left[:] = rng.integers(2, size=tree.node_count)


def prune_random_nodes(tree, rng):
    pruned_nodes = rng.choice(get_split_indices(tree)[1:], 4)
    tree.children_left[pruned_nodes] = -1
    tree.children_right[pruned_nodes[:2]] = -1


def prune_to_root(tree, rng):
    tree.children_left[0] = tree.children_right[0] = -1


def duplicate_child_index(tree, rng):
    tree.children_left[0] = tree.children_right[0]


def link_to_earlier_node(tree, rng):
    tree.children_left[get_split_indices(tree)[-1]] = np.argmax(tree.children_left == -1)


def set_nan_threshold(tree, rng):
    tree.threshold[0] = np.nan


UNPACKABLE_EDITS = (duplicate_child_index, link_to_earlier_node, set_nan_threshold)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("n_rows", [200, 1500], ids=["small trees", "large trees"])
@pytest.mark.parametrize(
    "edit_tree",
    [shift_values, randomize_splits, prune_random_nodes, prune_to_root, *UNPACKABLE_EDITS],
)
def test_predict_matches_parent_after_tree_edit(edit_tree, n_rows, is_packed, monkeypatch):
    in_place_calls, sum_in_place = [], _forest_predict._sum_unpacked_trees
    monkeypatch.setattr(
        _forest_predict,
        "_sum_unpacked_trees",
        lambda *args: in_place_calls.append(1) or sum_in_place(*args),
    )
    monkeypatch.setattr(_forest_predict, "PACK_TREE_COST_NS", -1e12 if is_packed else 1e12)
    rng, (features, labels) = (
        np.random.default_rng(0),
        sm.datasets.make_marsadd(n_rows, random_state=0),
    )
    regressor = sm.SmootherForestRegressor(3, random_state=0).fit(features, labels)
    classifier = sm.SmootherForestClassifier(3, random_state=0).fit(
        features, labels.astype(int) % 3
    )
    queries = X_test * (rng.random(X_test.shape) > 0.2)
    query_variants = queries[:1], np.asfortranarray(queries), sparse.csr_array(queries)
    for forest, method_name in ((regressor, "predict"), (classifier, "predict_proba")):
        getattr(forest, method_name)(X_test)
        for member in forest.estimators_[1:]:
            edit_tree(member.tree_, rng)
        for query_variant in (
            *query_variants,
            np.where(queries, queries, np.nan),
            np.tile(queries, (60, 1)),
        ):
            assert_array_equal(
                *(
                    getattr(model, method_name)(query_variant)
                    for model in (forest, forest.to_sklearn())
                )
            )
    assert bool(in_place_calls) == (not is_packed or edit_tree in UNPACKABLE_EDITS)


@pytest.mark.parametrize("n_queries", [1, 300, 30_000])
@pytest.mark.parametrize(
    ("field", "value"),
    [("children_left", 10**9), ("children_right", -7), ("children_left", 0), ("feature", 5)],
)
def test_corrupted_tree_error_reports_tree_index(field, value, n_queries):
    forest = sm.SmootherForestRegressor(3, random_state=0).fit(X, y)
    tree = forest.estimators_[1].tree_
    getattr(tree, field)[get_split_indices(tree)] = value
    with pytest.raises(sm.UnsupportedModelError, match="Tree 1 is corrupted"):
        forest.predict(np.resize(X_test, (n_queries, 5)))


def test_root_only_trees_predict_label_mean():
    forest = sm.SmootherForestRegressor(3, bootstrap=False).fit(X, y)
    for member in forest.estimators_:
        prune_to_root(member.tree_, None)
    assert_allclose(forest.predict(np.tile(X, (200, 1))), y.mean())


def test_overridden_tree_predict_is_called():
    class DoublingTreeRegressor(DecisionTreeRegressor):
        def predict(self, X, check_input=True):
            return 2 * super().predict(X, check_input)

    forest = sm.SmootherForestRegressor(3).fit(X, y)
    forest.estimators_[1] = DoublingTreeRegressor().fit(X, y)
    assert_array_equal(forest.predict(X_test), ens.RandomForestRegressor.predict(forest, X_test))


def test_missing_values_raise_as_in_parent():
    forest = sm.SmootherForestRegressor(2).fit(X, y)
    forest.estimators_[0]._support_missing_values = lambda X: False
    with pytest.raises(ValueError, match="NaN"):
        forest.predict([[np.nan] * 5])


def make_booster_factory(library, class_name, **options):
    return lambda: getattr(pytest.importorskip(library), class_name)(n_estimators=3, **options)


def add_boosting_round(model):
    import xgboost

    model.get_booster().update(xgboost.DMatrix(X, y), 3)


def add_warm_start_trees(model):
    model.set_params(warm_start=True, n_estimators=5).fit(X, y)


def refit_first_estimator(model):
    model.estimators_[0].set_params(max_depth=2).fit(X, y)


def replace_first_estimator(model):
    model.estimators_[0] = DecisionTreeRegressor(max_depth=2).fit(X, y)


def make_voting_regressor():
    members = [("tree", DecisionTreeRegressor()), ("knn", KNeighborsRegressor())]
    return ens.VotingRegressor(members, weights=[1, 1])


def make_nested_pipeline():
    return make_pipeline(StandardScaler(), make_pipeline(StandardScaler(), KNeighborsRegressor()))


XGBOOST_FACTORY = make_booster_factory("xgboost", "XGBRegressor", n_jobs=1)
LIGHTGBM_FACTORY = make_booster_factory("lightgbm", "LGBMRegressor", n_jobs=1, verbose=-1)
CATBOOST_FACTORY = make_booster_factory(
    "catboost", "CatBoostRegressor", verbose=0, allow_writing_files=False, thread_count=1
)
MUTATION_CASES = {
    "xgboost, fit": (XGBOOST_FACTORY, lambda model: model.fit(X, y, xgb_model=model.get_booster())),
    "xgboost, update": (XGBOOST_FACTORY, add_boosting_round),
    "xgboost, best round": (
        XGBOOST_FACTORY,
        lambda model: model.get_booster().set_attr(best_iteration="1"),
    ),
    "lightgbm, fit": (LIGHTGBM_FACTORY, lambda model: model.fit(X, y, init_model=model.booster_)),
    "lightgbm, best round": (
        LIGHTGBM_FACTORY,
        lambda model: setattr(model.booster_, "best_iteration", 2),
    ),
    "catboost, fit": (CATBOOST_FACTORY, lambda model: model.fit(X, y, init_model=model.copy())),
    "catboost, shrink": (CATBOOST_FACTORY, lambda model: model.shrink(2)),
    "hist gradient boosting": (
        lambda: ens.HistGradientBoostingRegressor(max_iter=3),
        lambda model: model.set_params(warm_start=True, max_iter=5).fit(X, y),
    ),
    "boosting": (lambda: ens.GradientBoostingRegressor(n_estimators=3), add_warm_start_trees),
    "forest": (lambda: ens.RandomForestRegressor(3), add_warm_start_trees),
    "drop-in": (lambda: sm.SmootherForestRegressor(3), add_warm_start_trees),
    "refitted tree": (lambda: ens.ExtraTreesRegressor(3), refit_first_estimator),
    "last of many trees": (
        lambda: ens.ExtraTreesRegressor(260, max_depth=1),
        lambda model: model.estimators_[-1].set_params(max_depth=2).fit(X, y),
    ),
    "neighbors": (KNeighborsRegressor, lambda model: model.set_params(n_neighbors=50)),
    "voting weights": (make_voting_regressor, lambda model: model.weights.__setitem__(0, 3)),
    "refitted voting member": (make_voting_regressor, refit_first_estimator),
    "replaced voting member": (make_voting_regressor, replace_first_estimator),
    "nested parameter": (
        make_nested_pipeline,
        lambda model: model[-1][-1].set_params(weights="distance"),
    ),
    "nested step": (
        make_nested_pipeline,
        lambda model: model[-1].steps.__setitem__(
            -1,
            ("tree", DecisionTreeRegressor().fit(model[-1][0].transform(model[0].transform(X)), y)),
        ),
    ),
}


@pytest.mark.parametrize(
    ("make_model", "mutate_model"), MUTATION_CASES.values(), ids=MUTATION_CASES
)
def test_wrapper_smoother_is_rebuilt_after_mutation(make_model, mutate_model):
    wrapper = sm.SmootherRegressor(make_model()).fit(X, y)
    initial_smoother, previous_predictions = wrapper.smoother_, wrapper.predict(X_test)
    assert wrapper.smoother_ is initial_smoother
    mutate_model(wrapper.estimator_)
    assert not np.allclose(wrapper.predict(X_test), previous_predictions)
    assert_allclose(wrapper.smoother_.operator(X_test) @ y, wrapper.predict(X_test), atol=1e-4)
    assert wrapper.smoother_ is wrapper.smoother_


@pytest.mark.parametrize("edit_tree", [shift_values, randomize_splits])
@pytest.mark.parametrize(
    "model_class", [sm.SmootherForestRegressor, sm.SmootherGradientBoostingRegressor]
)
def test_tree_edit_invalidates_smoother(model_class, edit_tree):
    model = model_class(n_estimators=3, random_state=0).fit(X, y)
    assert model.smoother_ is model.smoother_
    edit_tree(np.ravel(model.estimators_)[1].tree_, np.random.default_rng(0))
    with pytest.raises((sm.TrainingDataMismatchError, sm.UnsupportedModelError)):
        _ = model.smoother_


def test_unsupported_replacement_invalidates_smoother():
    wrapper = sm.SmootherRegressor(KNeighborsRegressor()).fit(X, y)
    assert wrapper.smoother_ is wrapper.smoother_
    wrapper.estimator_ = LinearRegression().fit(X, y)
    with pytest.raises(sm.UnsupportedModelError):
        _ = wrapper.smoother_


def test_leaf_edit_in_large_forest_invalidates_smoother():
    X_large, y_large = sm.datasets.make_marsadd(5000, random_state=0)
    model = sm.SmootherForestRegressor(20, max_features=1, random_state=0).fit(X_large, y_large)
    assert sum(tree.tree_.node_count for tree in model.estimators_) > 100_000
    rng = np.random.default_rng(0)
    for tree_index in rng.choice(20, 8):
        assert model.smoother_ is model.smoother_
        tree = model.estimators_[tree_index].tree_
        leaf = rng.choice(np.flatnonzero(tree.children_left == -1))
        original_value = tree.value[leaf].copy()
        tree.value[leaf] += 1
        with pytest.raises(sm.TrainingDataMismatchError):
            _ = model.smoother_
        tree.value[leaf] = original_value


def edit_histogram_leaf(model):
    nodes = model._predictors[-1][0].nodes
    nodes["value"][np.argmax(nodes["is_leaf"])] += 0.5


def edit_lightgbm_leaf(model):
    # A value between the tree's extremes leaves the booster's bounds unchanged.
    values = [model.booster_.get_leaf_output(2, leaf) for leaf in range(3)]
    model.booster_.set_leaf_output(2, int(np.argsort(values)[1]), np.mean(values))


def edit_xgboost_leaf(model):
    booster = model.get_booster()
    config, document = booster.save_config(), json.loads(booster.save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["trees"][2]["split_conditions"][-1] += 0.5
    booster.load_model(bytearray(json.dumps(document).encode()))
    booster.load_config(config)


def edit_catboost_leaf(model):
    values = model.get_leaf_values()
    model.set_leaf_values(values + 0.5 * (np.arange(len(values)) == np.abs(values).argmax()))


@pytest.mark.parametrize(
    ("make_model", "edit_leaf"),
    [
        (lambda: ens.HistGradientBoostingRegressor(max_iter=300, max_depth=1), edit_histogram_leaf),
        (lambda: LGBMRegressor(n_estimators=4, num_leaves=3, verbose=-1), edit_lightgbm_leaf),
        (lambda: XGBRegressor(n_estimators=4), edit_xgboost_leaf),
        pytest.param(
            lambda: catboost.CatBoostRegressor(4, verbose=False, allow_writing_files=False),
            edit_catboost_leaf,
            marks=requires_catboost,
        ),
    ],
)
def test_booster_leaf_edit_invalidates_smoother(make_model, edit_leaf):
    model = sm.SmootherRegressor(make_model()).fit(X, y)
    smoother = model.smoother_
    model.predict(X)
    assert model.smoother_ is smoother
    edit_leaf(model.estimator_)
    with pytest.raises((sm.TrainingDataMismatchError, sm.UnsupportedModelError)):
        _ = model.smoother_


def test_checksum_depends_on_every_byte_and_on_order():
    data = np.random.default_rng(0).permutation(256).astype(np.uint8)[:203]
    variants = [
        data ^ (np.arange(len(data)) == index).astype(np.uint8) << 7 for index in range(203)
    ]
    swapped_words = np.r_[data[8:16], data[:8], data[16:]]
    checksums = [compute_checksum([buffer]) for buffer in (data, swapped_words, *variants)]
    assert len(set(checksums)) == len(checksums)
    assert compute_checksum([data.tobytes()]) == checksums[0]


def test_changed_tree_seed_invalidates_smoother():
    model = sm.SmootherForestRegressor(3, random_state=0).fit(X, y)
    _ = model.smoother_
    model.estimators_[0].random_state = 3
    with pytest.raises(sm.TrainingDataMismatchError):
        _ = model.smoother_
