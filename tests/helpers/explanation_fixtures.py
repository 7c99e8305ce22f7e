"""Fitted models of each family, with the dense reference matrices for the explanation tests."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from sklearn import ensemble as ens
from sklearn.base import clone, is_classifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import sklearn_smoother as sm

from cases import (
    FOREST,
    GRADIENT_BOOSTING,
    SMALL_ENSEMBLE_PARAMS,
    TREE,
    clone_with_params,
    get_synthetic_dataset,
)

DATA = get_synthetic_dataset()
MODELS = {
    "forest": FOREST,
    "forest of classes": ens.RandomForestClassifier(min_samples_leaf=3, **SMALL_ENSEMBLE_PARAMS),
    "forest of two classes": ens.RandomForestClassifier(
        min_samples_leaf=3, **SMALL_ENSEMBLE_PARAMS
    ),
    "extra trees": ens.ExtraTreesRegressor(min_samples_leaf=3, **SMALL_ENSEMBLE_PARAMS),
    "tree of classes": DecisionTreeClassifier(max_depth=2, random_state=0),
    "bagging": ens.BaggingRegressor(TREE, max_samples=0.6, **SMALL_ENSEMBLE_PARAMS),
    "vote": ens.VotingRegressor([("a", FOREST), ("b", GRADIENT_BOOSTING)]),
    "neighbors": make_pipeline(StandardScaler(), KNeighborsRegressor(weights="distance")),
    "centered": sm.CenteredForestRegressor(aggregation="mean", **SMALL_ENSEMBLE_PARAMS),
    "boosting": clone_with_params(GRADIENT_BOOSTING, subsample=0.7),
    "boosting from zero": clone_with_params(GRADIENT_BOOSTING, init="zero"),
    "boosting of two classes": ens.GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS),
    "boosting of classes": ens.GradientBoostingClassifier(subsample=0.8, **SMALL_ENSEMBLE_PARAMS),
    "boosting of counts": ens.HistGradientBoostingRegressor(
        loss="poisson", max_iter=7, min_samples_leaf=5
    ),
}


@dataclass
class FittedCase:
    model: object
    smoother: sm.Smoother
    y: np.ndarray
    # One indicator column per class, or the labels as a single column for a regressor.
    target_matrix: np.ndarray
    # One smoother matrix of DATA.X_test per target column.
    S: np.ndarray

    @property
    def predictions(self):
        return np.einsum("kqi,ik->qk", self.S, self.target_matrix)

    @property
    def is_boosting(self):
        return "Boosting" in type(self.model).__name__

    def compute_residuals(self):
        """Return the residuals, with shape (n_columns, n_queries, n_train)."""
        y, model = self.target_matrix, self.model
        if self.is_boosting:
            staged_predict = (
                model.staged_predict_proba if is_classifier(model) else model.staged_predict
            )
            # The first round fits residuals of the baseline; later rounds, of the previous stage.
            baseline = y.mean(axis=0) * (getattr(model, "init", None) != "zero")
            staged_predictions = np.reshape(list(staged_predict(DATA.X))[:-1], (-1, *y.shape))
            fitted_values = (baseline + staged_predictions.sum(axis=0)) / (
                len(staged_predictions) + 1
            )
        elif getattr(model, "bootstrap", False):
            S = self.smoother.matrix(oob=True, dense_output=True)
            fitted_values = (
                np.where(S.any(axis=1)[:, None], S, self.smoother.matrix().toarray()) @ y
            )
        else:
            return y.T[:, None, :] - self.predictions.T[:, :, None]
        return np.broadcast_to((y - fitted_values).T[:, None, :], self.S.shape)


@cache
def get_fitted_case(name):
    model = clone(MODELS[name])
    y = DATA.y > np.median(DATA.y) if "two classes" in name else DATA.get_labels(model)
    smoother = sm.Smoother(model.fit(DATA.X, y), DATA.X, y)
    classes = model.classes_.tolist() if is_classifier(model) else [None]
    target_matrix = y[:, None] == classes if is_classifier(model) else y[:, None]
    S = [smoother.select(class_label=c).matrix(DATA.X_test, dense_output=True) for c in classes]
    return FittedCase(model, smoother, y, target_matrix.astype(float), np.array(S))
