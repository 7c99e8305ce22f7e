"""Fuzz tests of boosters: each random model is exact or raises a documented error.

Extreme cases add rare classes, 20 classes, label scales from 1e-6 to 1e9 and duplicate rows. Such a
fit may diverge and raise UnsupportedModelError, so the test also counts the exact cases.

FUZZ_DRAWS sets the number of cases, and FUZZ_FIRST the first seed. Seeds are consecutive integers.
"""

import os
import re
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from lightgbm.basic import LightGBMError
from numpy.testing import assert_allclose
from sklearn import ensemble as ens
from xgboost import XGBClassifier, XGBRegressor

from sklearn_smoother import Smoother, UnsupportedModelError
from sklearn_smoother._core.boosting import recurrence

import model_parsers
from booster_assertions import get_class_smoothers, predict_means
from loss_oracle import NoMatchingSampleError
from optional_catboost import SKIP_REASON
from optional_catboost import catboost as catboost_module
from xgboost_emulation import fit_with_formula

FIRST_SEED = int(os.environ.get("FUZZ_FIRST", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("FUZZ_DRAWS", "120")))
N_FEATURES = 3
LABEL_SCALES = (1e-6, 1e-3, 1e3, 1e5, 1e9)
# Patterns of the UnsupportedModelError messages that are documented for extreme fits.
EXTREME_ERROR_PATTERNS = (
    "its boosting recurrence is numerically unstable",
    "its baseline or a leaf value is not finite",
    "the library's rounding error dominates some leaf values",
    r"the library's rounding gave the value \S+ to tree",
    "no leaf can verify y_train",
    r"Its float32 raw predictions start from \S+, which is",
)
FIT_ERRORS = (ValueError, ZeroDivisionError, LightGBMError)
FIT_ERRORS += (catboost_module.CatBoostError,) if catboost_module else ()


class RandomSampler:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose_one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def choose_options(self, *options):
        """Merge the dictionaries in `options`, including each with probability 0.25."""
        return {k: v for group in options if self.rng.random() < 0.25 for k, v in group.items()}

    def sample_constraints(self):
        return tuple(self.rng.integers(-1, 2, N_FEATURES).tolist())


def sample_gradient_boosting(sampler, n_rounds, common_params):
    label_type, loss = sampler.choose_one(
        *(("real", name) for name in ("squared_error", "absolute_error", "huber", "quantile")),
        *(("binary", "log_loss"), ("binary", "exponential"), ("multiclass", "log_loss")),
    )
    options = {
        "n_estimators": n_rounds,
        "loss": loss,
        "max_depth": sampler.choose_one(1, 2, 4),
    } | sampler.choose_options(
        {"subsample": 0.6}, {"init": "zero"}, {"n_iter_no_change": 2}, {"max_features": 1}
    )
    if label_type == "real":
        return label_type, ens.GradientBoostingRegressor(
            alpha=sampler.choose_one(0.3, 0.9), **options, **common_params
        )
    return label_type, ens.GradientBoostingClassifier(**options, **common_params)


def sample_hist_gradient_boosting(sampler, n_rounds, common_params):
    label_type, loss = sampler.choose_one(
        *(("real", name) for name in ("squared_error", "absolute_error", "quantile")),
        *(
            ("counts", "poisson"),
            ("positive", "gamma"),
            ("binary", "log_loss"),
            ("multiclass", "log_loss"),
        ),
    )
    options = {"max_iter": n_rounds, "loss": loss, "min_samples_leaf": sampler.choose_one(2, 5, 20)}
    options |= common_params | sampler.choose_options(
        {"l2_regularization": 1.5},
        {"early_stopping": True},
        {"max_features": 0.5},
        {"monotonic_cst": sampler.sample_constraints()} if label_type != "multiclass" else {},
    )
    if loss == "log_loss":
        options |= sampler.choose_options({"class_weight": "balanced"})
        return label_type, ens.HistGradientBoostingClassifier(**options)
    return label_type, ens.HistGradientBoostingRegressor(
        quantile=sampler.choose_one(0.3, 0.9), **options
    )


def sample_xgboost(sampler, n_rounds, common_params):
    label_type, loss_params = sampler.choose_one(
        ("real", {}),
        ("real", {"objective": "reg:absoluteerror"}),
        (
            "real",
            {"objective": "reg:quantileerror", "quantile_alpha": sampler.choose_one(0.3, 0.9)},
        ),
        ("real", {"objective": "reg:pseudohubererror", "huber_slope": sampler.choose_one(2, 5)}),
        ("counts", {"objective": "count:poisson"}),
        (
            "counts",
            {"objective": "reg:tweedie", "tweedie_variance_power": sampler.choose_one(1.2, 1.8)},
        ),
        ("positive", {"objective": "reg:gamma"}),
        ("fractions", {"objective": "reg:logistic"}),
        ("binary", sampler.choose_options({"scale_pos_weight": 2.5})),
        ("multiclass", sampler.choose_options({"objective": "multi:softmax"})),
    )
    options = sampler.choose_options(
        {"subsample": 0.7},
        {"reg_alpha": 0.37},
        {"reg_lambda": sampler.choose_one(0.1, 5)},
        {"max_delta_step": 0.43},
        {"base_score": 0.3},
        {"monotone_constraints": sampler.sample_constraints()},
        {"num_parallel_tree": 2},
        {"colsample_bynode": 0.7},
        {"min_child_weight": sampler.choose_one(0.01, 3.3)},
        {"gamma": 0.5},
        {"tree_method": sampler.choose_one("approx", "exact")},
    )
    estimator_class = XGBClassifier if label_type in ("binary", "multiclass") else XGBRegressor
    size_params = {"n_estimators": n_rounds, "max_depth": sampler.choose_one(1, 2, 4), "n_jobs": 1}
    return label_type, estimator_class(**size_params, **loss_params, **options, **common_params)


def sample_lightgbm(sampler, n_rounds, common_params):
    class_bagging_params = {
        "pos_bagging_fraction": 0.8,
        "neg_bagging_fraction": 0.6,
        "subsample_freq": 1,
    }
    balance_params = sampler.choose_one({"is_unbalance": True}, {"scale_pos_weight": 2.5})
    label_type, loss_params = sampler.choose_one(
        *(("real", {"objective": name}) for name in ("l2", "l1", "mape", "fair")),
        *(
            ("real", {"objective": name, "alpha": sampler.choose_one(0.3, 0.9)})
            for name in ("huber", "quantile")
        ),
        ("counts", {"objective": "poisson"}),
        (
            "counts",
            {"objective": "tweedie", "tweedie_variance_power": sampler.choose_one(1.2, 1.8)},
        ),
        ("positive", {"objective": "gamma"}),
        ("fractions", {"objective": "cross_entropy"}),
        (
            "binary",
            sampler.choose_options(
                balance_params,
                class_bagging_params,
                {"sigmoid": 1.75},
                {"class_weight": "balanced"},
            ),
        ),
        (
            "multiclass",
            sampler.choose_options({"class_weight": "balanced"}, {"objective": "multiclassova"}),
        ),
    )
    options = sampler.choose_options(
        {
            "subsample": 0.7,
            "subsample_freq": sampler.choose_one(1, 2),
            **sampler.choose_options({"boosting_type": "rf"}),
        },
        {"reg_alpha": 0.37},
        {"reg_lambda": 1.5},
        {"max_delta_step": 0.43},
        {"boost_from_average": False},
        {"monotone_constraints": sampler.sample_constraints()},
        {"colsample_bytree": 0.7},
        {"extra_trees": True},
    )
    estimator_class = LGBMClassifier if label_type in ("binary", "multiclass") else LGBMRegressor
    size_params = {
        "num_leaves": sampler.choose_one(2, 4, 12),
        "min_child_samples": sampler.choose_one(2, 5, 20),
    }
    return label_type, estimator_class(
        n_estimators=n_rounds,
        n_jobs=1,
        verbose=-1,
        **size_params | loss_params | options | common_params,
    )


def sample_catboost(sampler, n_rounds, common_params):
    module = catboost_module or pytest.skip(SKIP_REASON)
    label_type, loss = sampler.choose_one(
        *(("real", name) for name in ("RMSE", "Huber:delta=2", "MAE", "Quantile:alpha=0.3")),
        *(("counts", name) for name in ("Poisson", "Tweedie:variance_power=1.4")),
        *(("binary", "Logloss"), ("multiclass", "MultiClass")),
    )
    options = {
        "iterations": n_rounds,
        "depth": sampler.choose_one(1, 3),
        "loss_function": loss,
    } | sampler.choose_options(
        {"l2_leaf_reg": sampler.choose_one(1, 9)},
        {"leaf_estimation_iterations": sampler.choose_one(3, 10)},
        {"bootstrap_type": "Bernoulli", "subsample": 0.7},
        {"grow_policy": "Depthwise"},
        {"auto_class_weights": "Balanced"} if label_type in ("binary", "multiclass") else {},
    )
    estimator_class = (
        module.CatBoostClassifier
        if label_type in ("binary", "multiclass")
        else module.CatBoostRegressor
    )
    return label_type, estimator_class(
        thread_count=1, verbose=0, allow_writing_files=False, **options, **common_params
    )


MODEL_FACTORIES = (
    sample_gradient_boosting,
    sample_hist_gradient_boosting,
    sample_xgboost,
    sample_lightgbm,
    sample_catboost,
)


def make_extreme_data(sampler, label_type, X, y):
    """Return X and y with rare classes or rescaled labels, and possibly duplicate rows."""
    if label_type == "multiclass":
        frequencies = 0.75 ** np.arange(sampler.choose_one(5, 20))
        y = sampler.rng.choice(len(frequencies), len(y), p=frequencies / frequencies.sum())
        y[: len(frequencies)] = range(len(frequencies))
        X = X + 3 * sampler.rng.normal(size=(len(frequencies), N_FEATURES))[y]
    elif label_type == "binary":
        y = y * (y.cumsum() <= sampler.choose_one(2, 5))
    elif label_type != "fractions":
        y = y * sampler.choose_one(*LABEL_SCALES)
    row_indices = np.arange(len(y)) % (len(y) // sampler.choose_one(1, 1, 3))
    return X[row_indices], y[row_indices]


def sample_problem(seed, model_factories=MODEL_FACTORIES, is_extreme=False):
    sampler = RandomSampler(seed)
    rng, n_rows = (
        sampler.rng,
        int(sampler.choose_one(60, 90) if is_extreme else sampler.choose_one(12, 25, 40, 60)),
    )
    make_model = sampler.choose_one(*model_factories)
    common_params = {"learning_rate": sampler.choose_one(0.05, 0.3, 0.7), "random_state": seed}
    label_type, model = make_model(
        sampler,
        sampler.choose_one(4, 7) if is_extreme else sampler.choose_one(1, 2, 5),
        common_params,
    )
    X = rng.normal(size=(n_rows + 5, N_FEATURES))
    signal = (
        X[:n_rows, 0]
        + np.sin(3 * X[:n_rows, 1])
        + sampler.choose_one(0.1, 1) * rng.normal(size=n_rows)
    )
    X = X.round() if rng.random() < 0.25 else X
    if make_model is not sample_gradient_boosting and rng.random() < 0.25:
        X[rng.random(X.shape) < 0.15] = np.nan
    y = {
        "real": signal + sampler.choose_one(0, 1),
        # Perturb the counts: an integer label can differ from its predicted mean by exactly half
        # of that mean, where the prediction coefficient is discontinuous.
        "counts": rng.poisson(np.exp(signal / 2))
        * (sampler.choose_one(1.0, 0.37) + np.sin(range(n_rows)) / 50),
        "positive": np.exp(signal / 2),
        "fractions": 1 / (1 + np.exp(-signal)),
        "binary": 1 * (signal > np.quantile(signal, sampler.choose_one(0.5, 0.8))),
        "multiclass": np.digitize(
            signal, np.quantile(signal, sampler.choose_one([0.3, 0.6], [0.2, 0.5, 0.8]))
        ),
    }[label_type]
    weights = sampler.choose_one(
        None, rng.uniform(0.2, 3, n_rows), rng.choice([0, 0.5, 1, 1, 2.25], n_rows)
    )
    X_train, y = (
        make_extreme_data(sampler, label_type, X[:n_rows], y) if is_extreme else (X[:n_rows], y)
    )
    return model, X_train, y, weights, X[n_rows:]


def get_expected_error_pattern(model):
    """Return the expected error pattern if `model` is documented as unsupported, else ""."""
    options = model.get_params()
    objective, is_xgboost_3_4_or_later = (
        options.get("objective"),
        model_parsers.get_library_version("xgboost") >= (3, 4),
    )
    patterns = []
    if objective == "reg:quantileerror" and is_xgboost_3_4_or_later:
        patterns.append("quantile")
    if options.get("tree_method") == "exact":
        has_refitted_leaves = (
            objective in ("reg:quantileerror", "reg:absoluteerror") and not is_xgboost_3_4_or_later
        )
        patterns += ["exact"] * (has_refitted_leaves or bool(options["subsample"]))
    if options.get("boosting_type") == "rf" and not get_lightgbm_split_mask(model).all():
        is_linear = objective == "l2" and get_lightgbm_split_mask(model).any()
        patterns += ["split"] * (not is_linear)
    elif options.get("boost_from_average") is False:
        patterns += ["boost_from_average"] * (len(set(get_lightgbm_split_mask(model)[0])) > 1)
    return "|".join(patterns)


def get_lightgbm_split_mask(model):
    """Return a (round, class) mask of the trees with a split. Discarded rounds are False."""
    dump = model.booster_.dump_model()
    split_mask = np.zeros((model.n_estimators, dump["num_tree_per_iteration"]), dtype=bool)
    split_mask.flat[: len(dump["tree_info"])] = [
        tree["num_leaves"] > 1 for tree in dump["tree_info"]
    ]
    return split_mask


def has_oracle(model):
    if model_parsers.get_booster_library(model) == "catboost":
        # test_catboost_losses.py compares the other leaf estimators with dense matrices.
        options = model.get_all_params()
        is_newton = not options["loss_function"].startswith(("MAE", "Quantile", "Multi"))
        return is_newton and options["leaf_estimation_iterations"] == 1
    options = model.get_params()
    is_clipped = options.get("max_delta_step") or options.get("objective") == "count:poisson"
    if is_clipped and options.get("monotone_constraints"):
        # A clipped leaf value can equal its monotonic bound, and rounding then determines which
        # rows it depends on.
        return False
    # The oracle does not reproduce the bagging masks of discarded rounds, or unsplit forest trees.
    return not options.get("subsample_freq") or get_lightgbm_split_mask(model).any(axis=1).all()


def has_ambiguous_leaves(model, X):
    """Return whether rounding can change a classifier's leaf coefficients but not predictions."""
    if not model_parsers.is_wrapped_classifier(model):
        return False
    # Leaves without a positive label have nearly equal values, so they tie with their bounds.
    is_constrained = bool(model.get_params().get("monotone_constraints"))
    return is_constrained or model.predict_proba(X).max() > 1 - 1e-12


def assert_methods_match_matrix(smoother, S, X_query):
    tolerances = {"rtol": 1e-7, "atol": 1e-10 * max(1, np.square(S).max())}
    assert_allclose(smoother.squared_norms(X_query), np.square(S).sum(axis=1), **tolerances)
    assert_allclose(smoother.operator(X_query).T @ np.eye(len(S)), S.T, **tolerances)
    assert_allclose(smoother.operator(X_query) @ np.eye(S.shape[1]), S, **tolerances)
    assert_allclose(smoother.leverage(), smoother.matrix().diagonal(), **tolerances)
    assert_allclose(
        np.abs(smoother.top_k(X_query, 1)[1][:, 0]), np.abs(S).max(axis=1), **tolerances
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_model_is_exact_or_unsupported(seed):
    model, *data = sample_problem(seed)
    check_model(model, model.fit, *data)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_random_model_with_emulated_xgboost_hessian(seed):
    sampler, formulas = RandomSampler(seed), None
    while not formulas:
        model, *data = sample_problem(int(sampler.rng.integers(2**31)), [sample_xgboost])
        formulas = model_parsers.XGBOOST_FORMULAS.get(model.objective)
    check_model(model, partial(fit_with_formula, model, sampler.choose_one(*formulas)), *data)


@pytest.mark.parametrize("seed", [37, 310], ids=["samples with equal sums", "gradients cancel"])
def test_xgboost_subsample_with_unsplit_trees(seed):
    model, *data = sample_problem(seed, [sample_xgboost])
    assert check_model(model, model.fit, *data) == "exact"


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_extreme_cases_are_mostly_exact(make_model, monkeypatch):
    # Recompute the working weights in blocks of two rounds, as for a large model.
    monkeypatch.setattr(recurrence, "MAX_COEFFICIENT_ELEMENTS", 0)
    monkeypatch.setattr(recurrence, "MIN_ROUNDS_PER_BATCH", 2)
    monkeypatch.setattr("sklearn_smoother._utils.cost_model.MAX_TREES_PER_BLOCK", 2)
    monkeypatch.setattr("sklearn_smoother._utils.cost_model.MAX_OVERLAPS_PER_ROW", np.inf)
    outcome_counts = Counter()
    for seed in SEEDS[::12]:
        model, *data = sample_problem(seed, [make_model], is_extreme=True)
        try:
            outcome_counts[check_model(model, model.fit, *data, is_extreme=True)] += 1
        except UnsupportedModelError as error:
            assert re.search("|".join(EXTREME_ERROR_PATTERNS), str(error)), f"seed={seed}: {error}"
            outcome_counts["rejected"] += 1
        except Exception as error:
            error.add_note(f"seed={seed}")
            raise
    assert outcome_counts["exact"] >= max(
        8 * outcome_counts["rejected"], outcome_counts.total() / 2
    ), outcome_counts
    assert outcome_counts["no oracle"] <= max(1, outcome_counts.total() / 5), outcome_counts


def check_model(model, fit_model, X, y, weights, X_query, is_extreme=False):
    """Return "exact", or "unsupported" if the model raises its documented error.

    With is_extreme=True, the result can also be "unfitted" or "no oracle". In the latter case, S
    reproduces the predictions, but rounding determines a leaf, so S cannot be compared entrywise.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = predict_means(fit_model(X, y, sample_weight=weights), X_query)
        except FIT_ERRORS as error:
            if is_extreme:
                return "unfitted"
            pytest.skip(f"fit raised an error for this case: {error}")
        if error_pattern := get_expected_error_pattern(model):
            with pytest.raises(UnsupportedModelError, match=error_pattern):
                Smoother(model, X, y, sample_weight=weights)
            return "unsupported"
        smoother = Smoother(model, X, y, sample_weight=weights)
        output_smoothers = get_class_smoothers(smoother, model, expected.shape[1])
        S = np.array(
            [
                output_smoother.matrix(X_query, dense_output=True)
                for output_smoother in output_smoothers
            ]
        )
        label_columns = model_parsers.make_label_matrix(model, y, len(output_smoothers))
        max_magnitude = max(np.abs(label_columns).max(), np.abs(expected).max())
        assert_allclose(
            np.einsum("kqi,ik->qk", S, label_columns), expected, 0, 1e-5 * max_magnitude
        )
        assert_methods_match_matrix(output_smoothers[-1], S[-1], X_query)
        if is_extreme and has_ambiguous_leaves(model, X):
            return "no oracle"
        if has_oracle(model):
            try:
                S_expected = model_parsers.compute_oracle_stages(model, X_query, X, y, weights)[0][
                    -1
                ]
            except NoMatchingSampleError:
                if is_extreme:
                    return "no oracle"
                raise
            oracle_predictions = np.einsum("kqi,ik->qk", S_expected, label_columns)
            if is_extreme and not np.allclose(
                oracle_predictions, expected, 0, 1e-5 * max_magnitude
            ):
                return "no oracle"
            assert_allclose(S, S_expected, 0, 1e-5 * max(1, np.abs(S_expected).max()))
    return "exact"
