"""
Evaluating influence estimates
==============================

This example evaluates ``Smoother.influence`` on twelve real datasets, for a forest, a boosted
regressor and a boosted classifier. :doc:`/evaluation` gives the method, the results and the sources
of the data. There are three experiments:

1. Corrupt 10% of the labels, drop the 5% of rows that a method ranks worst, and refit. Does the
   test loss decrease, and by more than with the other rankings?
2. Do the estimates agree with actual refits?
3. Does a batch with labels in the wrong unit have the most negative influence?
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor

import _influence_study as study

n_seeds, n_trees, n_datasets = (1, 35, 1) if study.QUICK else (3, 100, None)
forest = RandomForestRegressor(n_trees, max_features=1 / 3, min_samples_leaf=3, random_state=0)
booster_params = {"n_estimators": n_trees, "n_jobs": 1, "verbose": -1}
models = {
    "forest": (forest, study.REGRESSION_DATASETS),
    "booster": (LGBMRegressor(**booster_params), study.REGRESSION_DATASETS),
    "boosted classifier": (LGBMClassifier(**booster_params), study.CLASSIFICATION_DATASETS),
}

loss_ratios, correlations, batch_results = {}, {}, {}
for model_name, (estimator, datasets) in models.items():
    for dataset in datasets[:n_datasets]:
        X, y = study.load_dataset(*dataset)
        for seed in range(n_seeds):
            run_key, rng = (model_name, dataset[1], seed), np.random.default_rng(seed)
            clean_train, validation, test = study.split_dataset(X, y, rng)
            train = clean_train[0], study.corrupt_labels(estimator, clean_train[1], rng)
            model = clone(estimator).fit(*train)
            loss_ratios[run_key] = study.evaluate_row_removal(model, train, validation, test)
            batch_results[run_key] = study.evaluate_batch_detection(
                model, clean_train, validation, rng
            )
            if seed == 0:
                correlations[run_key] = study.correlate_with_refits(model, train, validation)


def print_summary(title, runs):
    """Print the mean over seeds for each dataset, then the mean over datasets."""
    table = pd.DataFrame.from_dict(runs, orient="index").astype(float)
    dataset_means = table.groupby(level=[0, 1], sort=False).mean()
    model_means = dataset_means.groupby(level=0, sort=False).mean()
    print(
        title,
        *(part.round(3).to_string(na_rep="") for part in (dataset_means, model_means)),
        sep="\n\n",
    )
    print()
    return dataset_means


mean_loss_ratios = print_summary(
    "Test loss after dropping 5% of the rows, over the loss before", loss_ratios
)
print_summary("Correlation of the estimates with actual refits", correlations)
print_summary(
    "How often the corrupted batch ranks first, and its fraction of the top label scores",
    batch_results,
)

figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), sharex=True, layout="constrained")
markers = {"influence": "o", "residual": "x", "cleanlab": "+", "BoostIn": "d"}
for ax, model_name in zip(axes, models, strict=True):
    for method, marker in markers.items():
        ax.plot(
            mean_loss_ratios.loc[model_name, method],
            mean_loss_ratios.loc[model_name].index,
            marker,
            label=method,
        )
    ax.axvline(1, color="gray", linewidth=1)
    ax.set(title=model_name, xlabel="Test loss, after over before")
    ax.invert_yaxis()
figure.legend(handles=axes[-1].lines[:-1], loc="outside upper center", ncols=4)
plt.show()
