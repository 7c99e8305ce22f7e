"""The supported models of the contract tests, and the models that raise UnsupportedModelError.

docs/models.md has one table row for each key of SUPPORTED_MODELS and UNSUPPORTED_MODELS.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble as ens
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import sklearn_smoother as sm

from model_parsers import get_booster_library
from optional_catboost import catboost

SMALL_ENSEMBLE_PARAMS = {"n_estimators": 7, "random_state": 0}
TREE = DecisionTreeRegressor(max_depth=3, random_state=0)
FOREST = ens.RandomForestRegressor(max_features=0.5, **SMALL_ENSEMBLE_PARAMS)
GRADIENT_BOOSTING = ens.GradientBoostingRegressor(**SMALL_ENSEMBLE_PARAMS)
HIST_PARAMS = {"max_iter": 5, "learning_rate": 0.3, "min_samples_leaf": 4, "l2_regularization": 2.0}
XGB_PARAMS = {"n_estimators": 5, "max_depth": 3, "reg_lambda": 2.0, "n_jobs": 1, "random_state": 0}
XGB_FOREST_PARAMS = {
    "n_estimators": 1,
    "num_parallel_tree": 5,
    "learning_rate": 1,
    "subsample": 0.8,
}
XGB_FOREST_PARAMS |= {"colsample_bynode": 0.8}
LGBM_PARAMS = XGB_PARAMS | {"learning_rate": 0.3, "min_child_samples": 4, "verbose": -1}
CATBOOST_PARAMS = {
    "iterations": 5,
    "depth": 3,
    "learning_rate": 0.3,
    "thread_count": 1,
    "verbose": False,
}
CATBOOST_PARAMS |= {"allow_writing_files": False}
LGBM_BAGGING_PARAMS = {"subsample": 0.6, "subsample_freq": 1}
# Some signs oppose the trend of the data, so that the constraints are active.
MONOTONIC_CONSTRAINTS = (1, -1, -1, 1, 0)


def clone_with_params(model, **params):
    return clone(model).set_params(**params)


SUPPORTED_MODELS = {
    "Decision trees": [
        DecisionTreeRegressor(random_state=0),
        ExtraTreeRegressor(min_samples_leaf=3, random_state=0),
        clone_with_params(TREE, max_depth=None, ccp_alpha=0.05),
        clone_with_params(TREE, criterion="poisson"),
        clone_with_params(TREE, min_samples_split=1000),
        clone_with_params(TREE, monotonic_cst=[0] * 5),
        DecisionTreeClassifier(max_depth=3, class_weight="balanced", random_state=0),
    ],
    "Random forests and extra trees": [
        FOREST,
        clone_with_params(FOREST, min_samples_leaf=5, max_samples=0.5),
        clone_with_params(FOREST, bootstrap=False, max_leaf_nodes=9),
        ens.ExtraTreesRegressor(**SMALL_ENSEMBLE_PARAMS),
        ens.RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS),
        ens.RandomForestClassifier(max_depth=3, class_weight="balanced", **SMALL_ENSEMBLE_PARAMS),
        ens.RandomForestClassifier(
            max_depth=3, class_weight="balanced_subsample", **SMALL_ENSEMBLE_PARAMS
        ),
        ens.ExtraTreesClassifier(
            max_depth=3, class_weight={"a": 3, "b": 1, "c": 0.5}, **SMALL_ENSEMBLE_PARAMS
        ),
    ],
    "Bagged trees": [
        ens.BaggingRegressor(max_features=0.6, bootstrap_features=True, **SMALL_ENSEMBLE_PARAMS),
        ens.BaggingRegressor(TREE, max_samples=0.6, **SMALL_ENSEMBLE_PARAMS),
        ens.BaggingClassifier(
            DecisionTreeClassifier(max_depth=2, class_weight="balanced"), **SMALL_ENSEMBLE_PARAMS
        ),
    ],
    "Gradient boosting": [
        GRADIENT_BOOSTING,
        clone_with_params(GRADIENT_BOOSTING, init="zero", learning_rate=0.7),
        clone_with_params(GRADIENT_BOOSTING, subsample=0.6),
        clone_with_params(
            GRADIENT_BOOSTING, subsample=0.7, n_iter_no_change=2, validation_fraction=0.2
        ),
        clone_with_params(
            GRADIENT_BOOSTING, init=clone_with_params(FOREST, max_depth=2), n_iter_no_change=3
        ),
        clone_with_params(GRADIENT_BOOSTING, loss="huber", subsample=0.7),
        clone_with_params(GRADIENT_BOOSTING, loss="quantile", alpha=0.3),
        ens.GradientBoostingClassifier(subsample=0.7, n_iter_no_change=3, **SMALL_ENSEMBLE_PARAMS),
        ens.GradientBoostingClassifier(loss="exponential", **SMALL_ENSEMBLE_PARAMS),
    ],
    "Histogram gradient boosting": [
        ens.HistGradientBoostingRegressor(**HIST_PARAMS),
        ens.HistGradientBoostingRegressor(
            loss="gamma", monotonic_cst=MONOTONIC_CONSTRAINTS, **HIST_PARAMS
        ),
        ens.HistGradientBoostingClassifier(class_weight="balanced", **HIST_PARAMS),
    ],
    "XGBoost": [
        XGBRegressor(num_parallel_tree=3, subsample=0.6, **XGB_PARAMS),
        XGBRegressor(reg_alpha=0.5, base_score=2, **XGB_PARAMS),
        XGBRegressor(objective="reg:tweedie", base_score=5, **XGB_PARAMS),
        XGBClassifier(num_parallel_tree=2, subsample=0.7, **XGB_PARAMS),
        XGBClassifier(scale_pos_weight=3, monotone_constraints=MONOTONIC_CONSTRAINTS, **XGB_PARAMS),
        XGBRegressor(**XGB_PARAMS | XGB_FOREST_PARAMS),
        XGBClassifier(**XGB_PARAMS | XGB_FOREST_PARAMS),
    ],
    "LightGBM": [
        LGBMRegressor(
            monotone_constraints=MONOTONIC_CONSTRAINTS, **LGBM_BAGGING_PARAMS, **LGBM_PARAMS
        ),
        LGBMRegressor(boosting_type="rf", **LGBM_BAGGING_PARAMS, **LGBM_PARAMS),
        LGBMRegressor(objective="poisson", **LGBM_PARAMS),
        LGBMRegressor(objective="l1", **LGBM_BAGGING_PARAMS, **LGBM_PARAMS),
        LGBMClassifier(reg_alpha=0.1, **LGBM_BAGGING_PARAMS, **LGBM_PARAMS),
    ],
    "CatBoost": [
        catboost.CatBoostRegressor(**CATBOOST_PARAMS),
        catboost.CatBoostClassifier(
            loss_function="Logloss", leaf_estimation_iterations=10, **CATBOOST_PARAMS
        ),
    ]
    if catboost
    else [],
    "Votes": [
        ens.VotingRegressor([("a", FOREST), ("b", "drop"), ("c", TREE)], weights=[2, 5, 1]),
        ens.VotingRegressor([("a", FOREST), ("b", GRADIENT_BOOSTING)]),
    ],
    "Nearest neighbors": [KNeighborsRegressor(4), KNeighborsRegressor(weights="distance")],
    "This package's estimators": [
        sm.SmootherForestRegressor(min_samples_leaf=2, **SMALL_ENSEMBLE_PARAMS),
        sm.SmootherForestClassifier(**SMALL_ENSEMBLE_PARAMS),
        sm.SmootherGradientBoostingRegressor(subsample=0.5, **SMALL_ENSEMBLE_PARAMS),
        sm.SmootherGradientBoostingClassifier(subsample=0.5, **SMALL_ENSEMBLE_PARAMS),
        sm.SmootherRegressor(FOREST),
        sm.SmootherClassifier(ens.ExtraTreesClassifier(**SMALL_ENSEMBLE_PARAMS)),
        sm.SmootherClassifier(LGBMClassifier(**LGBM_PARAMS)),
        *(
            sm.CenteredForestRegressor(aggregation=a, **SMALL_ENSEMBLE_PARAMS)
            for a in ("mean", "void_free", "kernel")
        ),
        sm.CenteredForestRegressor(None, depth=4),
        sm.CenteredForestRegressor(None, depth=40, aggregation="kernel"),
        sm.MedianForestRegressor(**SMALL_ENSEMBLE_PARAMS),
        sm.MedianForestRegressor(max_samples=0.5, min_samples_leaf=2, **SMALL_ENSEMBLE_PARAMS),
        sm.KernelForestRegressor(clone_with_params(FOREST, max_depth=4)),
        sm.SingularKernelRegressor(),
    ],
}
HAS_CATEGORICAL_TREES = "categorical_features" in TREE.get_params()
if HAS_CATEGORICAL_TREES:
    # Each training row has a unique category, and each test row has an unknown category.
    SUPPORTED_MODELS["Random forests and extra trees"] += [
        clone_with_params(FOREST, categorical_features=[3], min_samples_leaf=2),
        ens.ExtraTreesClassifier(categorical_features=[0], max_depth=4, **SMALL_ENSEMBLE_PARAMS),
    ]
    SUPPORTED_MODELS["Bagged trees"].append(
        ens.BaggingRegressor(
            clone_with_params(TREE, categorical_features=[1]),
            max_features=0.6,
            **SMALL_ENSEMBLE_PARAMS,
        )
    )


class ShiftedForestRegressor(ens.RandomForestRegressor):
    def predict(self, X):
        return super().predict(X) + 1


# Pairs of a model and a pattern that its UnsupportedModelError must match.
UNSUPPORTED_MODELS = {
    "AdaBoost": [(ens.AdaBoostRegressor(**SMALL_ENSEMBLE_PARAMS), "median")],
    "Monotonic constraints": [
        (clone_with_params(FOREST, monotonic_cst=[1, 0, 0, 0, 0]), "monotonic_cst"),
        (
            LGBMRegressor(
                monotone_constraints=MONOTONIC_CONSTRAINTS,
                monotone_constraints_method="advanced",
                **LGBM_PARAMS,
            ),
            "monotone_constraints_method",
        ),
    ],
    "Other losses": [
        (XGBRegressor(objective="reg:squaredlogerror", **XGB_PARAMS), "squaredlogerror"),
        *(
            [(catboost.CatBoostRegressor(loss_function="Lq:q=3", **CATBOOST_PARAMS), "Lq")]
            if catboost
            else []
        ),
    ],
    "Other kinds of boosting": [
        (LGBMRegressor(boosting_type="dart", **LGBM_PARAMS), "dart"),
        (LGBMRegressor(data_sample_strategy="goss", **LGBM_PARAMS), "goss"),
        (LGBMRegressor(linear_tree=True, **LGBM_PARAMS), "linear_tree"),
    ],
    "Lost random choices": [
        (
            clone_with_params(GRADIENT_BOOSTING, subsample=0.5, random_state=None),
            "SmootherGradientBoostingRegressor",
        ),
        (
            clone_with_params(
                GRADIENT_BOOSTING, n_iter_no_change=2, random_state=np.random.RandomState(0)
            ),
            "random_state",
        ),
    ],
    "Unsupported parts": [
        (clone_with_params(GRADIENT_BOOSTING, init=LinearRegression()), "init"),
        (ens.BaggingRegressor(LinearRegression(), **SMALL_ENSEMBLE_PARAMS), "LinearRegression"),
        (ens.VotingRegressor([("a", TREE), ("b", LinearRegression())]), "LinearRegression"),
    ],
    "An overridden predict": [(ShiftedForestRegressor(**SMALL_ENSEMBLE_PARAMS), "predict")],
    "Any other class": [(LinearRegression(), "not supported")],
}


@dataclass
class SyntheticDataset:
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    weights: np.ndarray

    @property
    def classes(self):
        return np.array(["a", "b", "c"])[np.digitize(self.y, np.quantile(self.y, [0.2, 0.6]))]

    def get_labels(self, model, n_classes=None):
        if not is_classifier(model):
            return self.y
        labels = self.classes
        if (n_classes or get_class_counts(model)[-1]) == 2:
            labels = np.where(labels == "c", "b", "a")
        # XGBoost only accepts the class labels 0, 1, ..., n_classes - 1.
        needs_integer_labels = get_booster_library(model) == "xgboost"
        return np.unique(labels, return_inverse=True)[1] if needs_integer_labels else labels


def get_class_counts(model):
    """Return the values of n_classes to test. Binary and multiclass boosting use different code."""
    params = model.get_params()
    if params.get("loss") == "exponential" or params.get("loss_function") == "Logloss":
        return [2]
    if params.get("scale_pos_weight"):
        return [2]
    return [2, 3] if get_booster_library(model) and is_classifier(model) else [3]


@cache
def get_synthetic_dataset(n_train=80, n_test=37):
    X, y = sm.datasets.make_marsadd(n_train + n_test, random_state=0)
    weights = np.random.default_rng(1).choice([0, 0.3, 1, 2.5], n_train, p=[0.1, 0.3, 0.3, 0.3])
    arrays = X[:n_train], y[:n_train] + 5, X[n_train:], weights
    for array in arrays:
        array.flags.writeable = False
    return SyntheticDataset(*arrays)


def predict_response(model, X):
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def encode_targets(model, y):
    return (y[:, None] == model.classes_).astype(float) if is_classifier(model) else y


def record_thread_tasks(monkeypatch):
    """Set the cost threshold for threading to 0, and return a list that records submitted tasks."""
    tasks, submit = [], ThreadPoolExecutor.submit
    monkeypatch.setattr("sklearn_smoother._utils.parallel.MIN_PARALLEL_COST_NS", 0)
    monkeypatch.setattr(
        ThreadPoolExecutor, "submit", lambda *call: tasks.append(call[1]) or submit(*call)
    )
    return tasks
