"""
Quickstart
==========

Explain a boosted classifier and a forest, on two datasets that ship with scikit-learn: the breast
cancer data of Street, Wolberg and Mangasarian (1993), and the diabetes data of Efron, Hastie,
Johnstone and Tibshirani (2004).
"""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.model_selection import train_test_split

from sklearn_smoother import Smoother

# %%
# A boosted classifier's probabilities are a weighted sum of its training labels.
X_train, X_test, y_train, y_test = train_test_split(
    *load_breast_cancer(return_X_y=True), random_state=0
)
classifier = HistGradientBoostingClassifier().fit(X_train, y_train)
smoother = Smoother(classifier, X_train, y_train)
max_difference = np.abs(
    smoother.matrix(X_test) @ y_train - classifier.predict_proba(X_test)[:, 1]
).max()
print(f"Largest difference between S @ y_train and predict_proba: {max_difference:.0e}")
print(smoother.explain(X_test[:1], k=4), end="\n\n")

# %%
# For a forest, compute the effective parameters, the influence of each training row, and prediction
# intervals.
X_train, X_test, y_train, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=0)
forest = RandomForestRegressor(max_features=1 / 3, min_samples_leaf=3, random_state=0)
smoother = Smoother(forest.fit(X_train, y_train), X_train, y_train)
print(f"Effective parameters on the training rows: {smoother.effective_parameters():.1f}")
print(f"Effective parameters on the test rows: {smoother.effective_parameters(X_test):.1f}")
print(smoother.influence(X_test, y_test))
low, high = smoother.calibrate().predict_interval(X_test, coverage=0.9).T
print(f"Its 90% intervals cover {np.mean((low <= y_test) & (y_test <= high)):.0%} of the test rows")
