"""One test for each private scikit-learn name that the package uses.

If a new scikit-learn version breaks a name, the test id identifies it. This module does not import
the package, because a missing name would make that import fail.
"""

import ast
import inspect
from importlib import import_module
from numbers import Integral
from pathlib import Path
from traceback import walk_stack

import numpy as np
import pytest
import sklearn
from sklearn import ensemble as ens
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from model_parsers import get_library_version

SKLEARN_VERSION = get_library_version("sklearn")
X = np.random.default_rng(0).random((40, 2))
y, WEIGHTS = X.sum(axis=1), np.arange(40) % 3 + 1.0
COMPAT_MODULE_PATH = Path(__file__).parents[2] / "sklearn_smoother" / "_utils" / "sklearn_compat.py"
IMPORTED_NAME_MODULES = {
    name.name: node.module
    for node in ast.parse(COMPAT_MODULE_PATH.read_text()).body
    if isinstance(node, ast.ImportFrom) and node.module.startswith("sklearn")
    for name in node.names
}


def uses_one_uniform_draw_per_row(draw_mask):
    actual_rng, expected_rng = np.random.RandomState(0), np.random.RandomState(0)
    expected_rng.uniform(size=9)
    return draw_mask(9, 4, actual_rng).sum() == 4 and actual_rng.rand() == expected_rng.rand()


IMPORT_CHECKS = {
    "_random_sample_mask": uses_one_uniform_draw_per_row,
    "ArgKmin": lambda value: value.is_usable_for(X, X, "euclidean"),
    "BaseSearchCV": lambda value: issubclass(GridSearchCV, value),
    "Tree": lambda value: type(DecisionTreeRegressor().fit(X, y).tree_) is value,
    "_safe_indexing": lambda value: value(list("abc"), [2, 0]) == ["c", "a"],
    "_openmp_effective_n_threads": lambda value: value() >= 1,
    "HasMethods": lambda value: value(["fit"]).is_satisfied_by(DecisionTreeRegressor()),
    "Interval": lambda value: value(Integral, 1, None, closed="left").is_satisfied_by(1),
    "RealNotInt": lambda value: isinstance(1.0, value) and not isinstance(1, value),
    "StrOptions": lambda value: value({"a"}).is_satisfied_by("a"),
    "_num_samples": lambda value: value([[0], [1]]) == 2,
}


@pytest.mark.parametrize("name", IMPORTED_NAME_MODULES)
def test_private_import_has_expected_behavior(name):
    assert IMPORT_CHECKS[name](getattr(import_module(IMPORTED_NAME_MODULES[name]), name))


def fit_forest():
    return ens.RandomForestClassifier(2, max_samples=30).fit(X, y > 1, WEIGHTS)


def fit_bagging():
    return ens.BaggingRegressor(n_estimators=2, max_samples=30).fit(X, y)


def fit_boosting():
    return ens.GradientBoostingRegressor(n_estimators=2, loss="huber", alpha=0.8).fit(X, y)


def fit_hist_boosting():
    model = ens.HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=5)
    return model.fit(X, y)


def fit_neighbors():
    return KNeighborsRegressor(algorithm="brute").fit(X, y)


def fit_tree():
    return DecisionTreeRegressor().fit(X, y)


def fit_categorical_tree():
    return DecisionTreeRegressor(categorical_features=[1]).fit(np.c_[[1, 2], [0, 0.5]], [0, 1])


def fit_voting():
    estimators = [("kept", DecisionTreeRegressor()), ("dropped", "drop")]
    return ens.VotingRegressor(estimators, weights=[3, 1]).fit(X, y)


def fit_transformed_target():
    return TransformedTargetRegressor().fit(X, y)


def get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def has_predictor_nodes(predictors):
    fields = "value count feature_idx num_threshold missing_go_to_left left right is_leaf"
    predictor = predictors[1][0]
    has_fields = {*fields.split(), "is_categorical"} <= set(predictor.nodes.dtype.names)
    return has_fields and get_parameter_names(predictor.predict) == [
        "X",
        "known_cat_bitsets",
        "f_idx_map",
        "n_threads",
    ]


ATTRIBUTE_CHECKS = [
    (fit_forest, "_n_samples", lambda value: value == 40),
    (fit_forest, "_n_samples_bootstrap", lambda value: value == 30),
    (fit_forest, "_sample_weight", lambda value: np.array_equal(value, WEIGHTS)),
    (fit_forest, "_validate_X_predict", lambda value: value(X).dtype == np.float32),
    (
        fit_forest,
        "_validate_y_class_weight",
        lambda value: get_parameter_names(value) in (["y"], ["y", "sample_weight"]),
    ),
    (fit_bagging, "_n_samples", lambda value: value == 40),
    (fit_bagging, "_max_samples", lambda value: value == 30),
    (fit_bagging, "_seeds", lambda value: len(value) == 2),
    (fit_bagging, "_sample_weight", lambda value: value is None),
    (
        fit_boosting,
        "_loss",
        lambda value: (type(value).__name__, value.quantile) == ("HuberLoss", 0.8),
    ),
    (fit_boosting, "_raw_predict", lambda value: value(X.astype(np.float32)).shape == (40, 1)),
    (fit_boosting, "_raw_predict_init", lambda value: value(X.astype(np.float32)).shape == (40, 1)),
    (fit_boosting, "_rng", lambda value: value is sklearn.utils.check_random_state(None)),
    (
        fit_boosting,
        "_fit_stages",
        lambda value: get_parameter_names(value)[-2:] == ["begin_at_stage", "monitor"],
    ),
    (
        fit_hist_boosting,
        "_baseline_prediction",
        lambda value: value[0] == pytest.approx([y.mean()]),
    ),
    (
        fit_hist_boosting,
        "_bin_mapper",
        lambda value: len(value.make_known_categories_bitsets()) == 2,
    ),
    (fit_hist_boosting, "_predictors", has_predictor_nodes),
    (fit_hist_boosting, "_preprocessor", lambda value: value is None),
    (fit_hist_boosting, "_preprocess_X", lambda value: np.array_equal(value(X, reset=False), X)),
    (fit_hist_boosting, "_random_seed", lambda value: 0 <= value < 2**32),
    (fit_neighbors, "_fit_X", lambda value: np.array_equal(value, X)),
    (fit_neighbors, "_fit_method", lambda value: value == "brute"),
    (fit_neighbors, "_y", lambda value: np.array_equal(value, y)),
    (fit_tree, "_support_missing_values", lambda value: value(X)),
    (
        fit_categorical_tree,
        "_preprocessor",
        lambda value: value.transform([[7, 0.5]]).tolist() == [[1, 7]],
    ),
    (
        fit_categorical_tree,
        "_preprocess_X",
        lambda value: value([[7, 0.5]], reset=False).tolist() == [[7, 1]],
    ),
    (fit_categorical_tree, "_categorical_counts", lambda value: value.tolist() == [-1, 2]),
    (
        fit_categorical_tree,
        "_categorical_encoder",
        lambda value: value.categories_[0].tolist() == [0, 0.5],
    ),
    (fit_voting, "_weights_not_none", lambda value: value == [3]),
    (fit_transformed_target, "_training_dim", lambda value: value == 1),
]
# First scikit-learn version with each attribute. The package checks that they exist before use.
MIN_VERSIONS = {
    (fit_forest, "_sample_weight"): (1, 9),
    (fit_bagging, "_sample_weight"): (1, 8),
    **{
        (fit_model, name): (1, 10)
        for fit_model, name, _ in ATTRIBUTE_CHECKS
        if fit_model is fit_categorical_tree
    },
}


@pytest.mark.parametrize(
    ("fit_model", "name", "is_valid"),
    ATTRIBUTE_CHECKS,
    ids=[
        f"{fit_model.__name__.removeprefix('fit_')}.{name}"
        for fit_model, name, _ in ATTRIBUTE_CHECKS
    ],
)
def test_private_attribute_has_expected_value(fit_model, name, is_valid):
    if MIN_VERSIONS.get((fit_model, name), SKLEARN_VERSION) > SKLEARN_VERSION:
        pytest.skip(f"scikit-learn {sklearn.__version__} has no attribute {name}")
    assert is_valid(getattr(fit_model(), name))


@pytest.mark.parametrize(
    ("field", "expected_dtype"),
    [
        *((field, np.intp) for field in ("left_child", "right_child", "feature", "n_node_samples")),
        *((field, np.float64) for field in ("threshold", "weighted_n_node_samples")),
        ("missing_go_to_left", np.uint8),
    ],
)
def test_node_field_has_expected_dtype(field, expected_dtype):
    assert fit_tree().tree_.__getstate__()["nodes"].dtype[field] == expected_dtype


@pytest.mark.parametrize(("key", "attribute_name"), [("nodes", "threshold"), ("values", "value")])
def test_tree_state_shares_memory_with_tree(key, attribute_name):
    tree_structure = fit_tree().tree_
    state = tree_structure.__getstate__()
    assert np.shares_memory(state[key], getattr(tree_structure, attribute_name))
    assert len(state[key]) == state["node_count"] <= tree_structure.capacity


def test__fit_and_score_is_on_scorer_call_stack():
    error_scores = []

    def record_error_score(*_):
        caller_frames = {frame.f_code.co_name: frame for frame, _ in walk_stack(None)}
        error_scores.append(caller_frames["_fit_and_score"].f_locals["error_score"])
        return 0

    GridSearchCV(DecisionTreeRegressor(), {}, scoring=record_error_score, cv=2, error_score=-7).fit(
        X, y
    )
    assert error_scores == [-7, -7]


def test__validate_params_reads__parameter_constraints():
    class Model(BaseEstimator):
        def __init__(self, seed):
            self.seed, self._parameter_constraints = seed, {"seed": ["random_state"]}

    with pytest.raises(ValueError, match="'seed' parameter"):
        Model("a")._validate_params()
