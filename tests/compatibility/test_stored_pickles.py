"""Tests that pickles written by released versions load with the same fields and results.

`make pickles` stores the pickles of the installed package and scikit-learn version.
Stored files are never overwritten.
"""

import dataclasses
import inspect
import lzma
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin, clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import sklearn_smoother as sm
from sklearn_smoother import diagnostics, ensemble, model_selection
from sklearn_smoother._utils.diagnosis import LeafMismatch
from sklearn_smoother._utils.errors import get_diagnosis
from sklearn_smoother._utils.training_data import FORMAT_VERSION

from model_parsers import get_library_version

PICKLE_DIRECTORY = Path(__file__).parents[1] / "pickles"
# scikit-learn's objects are only guaranteed to load on the version that wrote them.
SKLEARN_TAG = "sklearn-{}.{}".format(*get_library_version("sklearn"))
# Each of these files maps a case name to the pickle of one object and its expected description.
CASE_FILES = sorted(PICKLE_DIRECTORY.glob(f"cases-format-*-{SKLEARN_TAG}.xz"))
# Each of these files is a list of (object, matrix). Files tagged "own" have no scikit-learn model.
MATRIX_FILES = [
    path for tag in ("own", SKLEARN_TAG) for path in PICKLE_DIRECTORY.glob(f"format-*-{tag}.xz")
]

X, y = sm.datasets.make_marsadd(16, random_state=0)
X_TEST, Y_TEST = X + 0.05, y[::-1] / 4 + y
WEIGHTS, GROUPS = 1 + np.arange(16) % 3 / 2, np.array(list("abcd"))[np.arange(16) % 4]


def make_queries(stored_object):
    return (
        pd.DataFrame(X_TEST).add_prefix("x")
        if hasattr(stored_object, "feature_names_in_")
        else X_TEST
    )


def compute_matrix_or_intervals(stored_object):
    if isinstance(stored_object, sm.Intervals):
        return stored_object.predict_interval(X_TEST, coverage=0.5)
    return getattr(stored_object, "smoother_", stored_object).matrix(
        make_queries(stored_object), dense_output=True
    )


def describe_smoother(smoother, queries):
    return {
        "n_train": smoother.n_train,
        "matrix": smoother.matrix(queries[:3], dense_output=True),
        "leverage": smoother.leverage(),
        "effective_parameters": smoother.effective_parameters(queries),
        "explain": smoother.explain(queries[:2], k=2).to_frame(),
    }


def describe_estimator(estimator):
    description = {name: value for name, value in vars(estimator).items() if name[0] != "_"}
    if hasattr(estimator, "n_features_in_"):
        queries = make_queries(estimator)
        for method in ("predict", "predict_proba"):
            if hasattr(estimator, method):
                description[method] = getattr(estimator, method)(queries[:4])
        if smoother := getattr(estimator, "smoother_", None):
            if is_classifier(estimator):
                smoother = smoother.select(class_label=estimator.classes_[-1])
            description["smoother_"] = describe_smoother(smoother, queries)
        if hasattr(estimator, "to_sklearn"):
            description["to_sklearn"] = estimator.to_sklearn().predict(queries[:4])
    return description


def describe_result(result):
    description = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, sm.Explanation):
        description["to_frame"] = result.to_frame(features=result.group_sizes is None)
    if isinstance(result, sm.Influence):
        description["to_frame"] = result.to_frame()
        if result.group_sizes is None:
            description["by_group"] = result.by_group(GROUPS)
    return description


def describe_scorer(scorer):
    model = KNeighborsRegressor(3)
    return {
        "attributes": vars(scorer),
        "requests": scorer.get_metadata_routing().score.requests,
        "score": scorer(sm.SmootherRegressor(model).fit(X, y), X_TEST, Y_TEST, WEIGHTS),
    }


def describe_value(value):
    """Convert the fields and public results of `value` to built-in types, recursively."""
    match value:
        case np.ndarray() | np.generic():
            # Members of a scikit-learn ensemble are covered by the ensemble's predictions.
            items = [item for item in np.ravel(value).tolist() if not hasattr(item, "tree_")]
            return {"kind": value.dtype.kind, "shape": list(value.shape), "items": items}
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [describe_value(item) for item in value if not hasattr(item, "tree_")]
        case dict():
            return {key: describe_value(item) for key, item in value.items()}
        case pd.DataFrame():
            return describe_value(value.to_dict("split"))
        case Exception():
            return describe_value(value.args)
        case sm.Smoother():
            return describe_value(describe_smoother(value, X_TEST))
        case sm.Intervals():
            return describe_value(
                [value.predict_interval(X_TEST[:4], coverage) for coverage in (0.3, 0.6)]
            )
        case BaseEstimator() if is_package_instance(value) or isinstance(value, GridSearchCV):
            return describe_value(describe_estimator(value))
        case _ if dataclasses.is_dataclass(value):
            return describe_value(describe_result(value))
        case _ if is_package_instance(value) and hasattr(value, "set_score_request"):
            return describe_value(describe_scorer(value))
    return getattr(value, "__name__", type(value).__name__)


def is_package_instance(value):
    return type(value).__module__.startswith("sklearn_smoother")


def assert_matches(actual, expected, path):
    """Compare two descriptions. `actual` may have keys that were added after `expected`."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, item in expected.items():
            assert_matches(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, item in enumerate(expected):
            assert_matches(actual[index], item, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-9, abs=1e-12, nan_ok=True), path
    else:
        assert actual == expected, path


@cache
def load_file(path):
    return pickle.loads(lzma.decompress(path.read_bytes()))


@pytest.mark.parametrize(
    ("path", "name"),
    [
        pytest.param(path, name, id=f"{path.stem}-{name}")
        for path in CASE_FILES
        for name in load_file(path)
    ],
)
def test_stored_object_has_expected_fields_and_results(path, name):
    payload, class_name, expected = load_file(path)[name]
    stored_object = pickle.loads(payload)
    for loaded_object in (stored_object, pickle.loads(pickle.dumps(stored_object))):
        # A private class can be renamed, through the migration table.
        assert type(loaded_object).__name__ == class_name or class_name.startswith("_")
        assert_matches(describe_value(loaded_object), expected, name)


def test_moved_classes_load_in_process_that_has_not_imported_package():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    cases = load_file(PICKLE_DIRECTORY / f"cases-format-3-{SKLEARN_TAG}.xz")
    # The stored path of Intervals is inside a subpackage that no longer exists.
    payload = cases["intervals_held_out"][0]
    output = subprocess.check_output([sys.executable, "-c", code], input=payload)
    assert output.startswith(b"<Intervals of a RandomForestRegressor")


def test_stored_mismatch_error_keeps_its_diagnosis():
    error = load_file(PICKLE_DIRECTORY / "mismatch-error-format-3.xz")
    assert isinstance(error, sm.TrainingDataMismatchError)
    assert str(error).startswith("Verification failed")
    assert isinstance(get_diagnosis(error).evidence, LeafMismatch)
    assert get_diagnosis(error).format_message().startswith("Verification failed")


def test_every_public_class_has_stored_pickle():
    assert CASE_FILES, f"No pickles for {SKLEARN_TAG}. Run `make pickles` to store them."
    # Displays in `plot` are excluded: pickles of their Matplotlib artists are version-specific.
    modules = (sm, sm.datasets, diagnostics, ensemble, model_selection)
    public_objects = [getattr(module, name) for module in modules for name in module.__all__]
    public_objects += [sm.make_effective_parameter_scorer()]
    expected = {item for item in public_objects if inspect.isclass(item)}
    expected |= {type(item) for item in public_objects if is_package_instance(item)}
    cases = [case for path in CASE_FILES for case in load_file(path).values()]
    assert not expected - {type(pickle.loads(payload)) for payload, *_ in cases}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", sorted(MATRIX_FILES), ids=lambda path: path.stem)
def test_stored_objects_reproduce_stored_matrices(path):
    for stored_object, S in load_file(path):
        assert_allclose(compute_matrix_or_intervals(stored_object), S, atol=1e-14)
        if isinstance(stored_object, RegressorMixin):
            assert_allclose(stored_object.predict(make_queries(stored_object)), S @ y)


def make_estimator_cases():
    common_params = {"n_estimators": 2, "random_state": 0}
    forest, classes = (
        sm.SmootherForestRegressor(**common_params),
        np.array(list("xyz"))[np.arange(16) % 3],
    )
    warm_start_booster = sm.SmootherGradientBoostingRegressor(
        subsample=0.5, warm_start=True, **common_params
    )
    regressors = {
        "centered": sm.CenteredForestRegressor(**common_params),
        "centered_infinite": sm.CenteredForestRegressor(None, depth=2),
        "median": sm.MedianForestRegressor(max_samples=9, **common_params),
        "kernel": sm.KernelForestRegressor(sm.MedianForestRegressor(**common_params)),
        "singular": sm.SingularKernelRegressor(),
        "wrapped_regressor": sm.SmootherRegressor(KNeighborsRegressor(3)),
        "boosting_resumed": warm_start_booster.fit(X, y).set_params(n_estimators=3),
        "out_of_bag_search": sm.OutOfBagSearch(forest, {"max_features": [0.4, 1.0]}),
        "grid_search": GridSearchCV(
            forest,
            {"max_features": [0.4, 1.0]},
            scoring=sm.smoother_scores,
            refit=sm.refit_smoothest,
            cv=2,
        ),
    }
    classifiers = {
        "forest_classifier": sm.SmootherForestClassifier(**common_params),
        "boosting_classifier": sm.SmootherGradientBoostingClassifier(max_depth=1, **common_params),
        "wrapped_classifier": sm.SmootherClassifier(sm.SmootherForestClassifier(**common_params)),
    }
    frame = pd.DataFrame(X, index=np.arange(100, 116)).add_prefix("x")
    return {
        **{name: model.fit(X, y) for name, model in regressors.items()},
        **{name: model.fit(X, classes) for name, model in classifiers.items()},
        "forest_unfitted": forest,
        "forest_weighted": clone(forest).fit(X, y, WEIGHTS),
        "forest_dataframe": clone(forest).fit(frame, pd.Series(y, frame.index)),
    }


def make_smoother_cases():
    forest = RandomForestRegressor(4, max_depth=2, random_state=0)
    classes, outputs = np.arange(16) % 3, np.c_[y, y**2]
    classifier = GradientBoostingClassifier(n_estimators=2, max_depth=1).fit(X, classes)
    histogram_booster = HistGradientBoostingRegressor(max_iter=2, min_samples_leaf=4).fit(X, y)
    pipeline = make_pipeline(StandardScaler(), clone(forest)).fit(X, y)
    scaled_target_model = TransformedTargetRegressor(
        clone(forest), transformer=StandardScaler()
    ).fit(X, y)
    smoother = sm.Smoother(clone(forest).fit(X, y, WEIGHTS), X, y, sample_weight=WEIGHTS)
    bagged_smoother = sm.Smoother(clone(forest).set_params(n_estimators=12).fit(X, y), X, y)
    boosted_smoother, multiclass_smoother = (
        sm.Smoother(histogram_booster, X, y),
        sm.Smoother(classifier, X, classes),
    )
    booster = sm.SmootherGradientBoostingRegressor(n_estimators=2, random_state=0)
    booster = TransformedTargetRegressor(booster, func=np.arcsinh, inverse_func=np.sinh)
    nested_smoother = sm.Smoother(make_pipeline(StandardScaler(), booster).fit(X, y), X, y)
    # Only this case embeds a pandas pickle. Object dtype avoids embedding pyarrow objects.
    columns = pd.Index([f"x{index}" for index in range(X.shape[1])], dtype=object)
    frame = pd.DataFrame(X, pd.Index([f"row {index}" for index in range(16)], object), columns)
    dataframe_smoother = sm.Smoother(clone(forest).fit(frame, y), frame, y)
    influence = smoother.influence(X_TEST, Y_TEST)
    return {
        "smoother_weighted": smoother,
        "smoother_histogram": boosted_smoother,
        "smoother_pipeline": sm.Smoother(pipeline, X, y),
        "smoother_scaled_target": sm.Smoother(scaled_target_model, X, y),
        "smoother_class": multiclass_smoother.select(class_label=2),
        "smoother_output": sm.Smoother(clone(forest).fit(X, outputs), X, outputs).select(output=1),
        "intervals_held_out": smoother.calibrate(X - 0.05, Y_TEST, sample_weight=WEIGHTS),
        "intervals_boosting": boosted_smoother.calibrate(X - 0.05, Y_TEST),
        "intervals_boosting_pipeline": nested_smoother.calibrate(X - 0.05, Y_TEST),
        "intervals_pipeline": sm.Smoother(pipeline, X, y).calibrate(X - 0.05, Y_TEST),
        "intervals_groups": bagged_smoother.calibrate(X - 0.05, Y_TEST, groups=np.arange(16) % 12),
        "intervals_out_of_bag": bagged_smoother.calibrate(),
        "explanation": smoother.explain(X_TEST[:2], k=3),
        "explanation_class": multiclass_smoother.explain(X_TEST[:2], k=3),
        "explanation_dataframe": dataframe_smoother.explain(frame[:2] + 0.05, k=3),
        "explanation_groups": smoother.explain(X_TEST, k=2, groups=GROUPS, average=True),
        "explanation_by_influence": smoother.explain(X_TEST[:2], k=3, rank_by="influence"),
        "influence": influence,
        "influence_dataframe": dataframe_smoother.influence(frame + 0.05, Y_TEST),
        "influence_by_group": influence.by_group(GROUPS),
    }


def make_other_cases():
    with sklearn.config_context(enable_metadata_routing=True):
        routed_scorer = sm.make_effective_parameter_scorer().set_score_request(
            sample_weight="exposure"
        )
        routed_scores = sm.smoother_scores.estimated(4).set_score_request(sample_weight=True)
    forest = sm.SmootherForestRegressor(2, random_state=0)
    model_and_data, repeat_params = (forest, X, y), {"n_repeats": 3, "random_state": 0}
    variance = diagnostics.variance_decomposition(
        *model_and_data, X_TEST, Y_TEST, noise=0.5, **repeat_params
    )
    return {
        "scorer": sm.make_effective_parameter_scorer(0.5),
        "scorer_estimated": sm.make_effective_parameter_scorer(n_probes=4, random_state=3),
        "scorer_routed": routed_scorer,
        "scores": sm.smoother_scores,
        "scores_estimated": sm.smoother_scores.estimated(4, random_state=3),
        "scores_routed": routed_scores,
        "scores_result": sm.smoother_scores(clone(forest).fit(X, y), X_TEST, Y_TEST),
        "estimate": variance.variance,
        "variance": variance,
        "degrees_of_freedom": diagnostics.covariance_degrees_of_freedom(
            *model_and_data, noise=1, **repeat_params
        ),
        "dissimilarity": diagnostics.dissimilarity_curve(
            *model_and_data, (0, 0.1), **repeat_params
        ),
        "representation": diagnostics.representation_decomposition(
            *model_and_data, X_TEST, Y_TEST, stages=[1, 2], **repeat_params
        ),
        "unsupported_error": sm.UnsupportedModelError("unsupported loss"),
        "mismatch_error": sm.TrainingDataMismatchError("y_train does not match"),
    }


def store_cases():
    objects = make_estimator_cases() | make_smoother_cases() | make_other_cases()
    cases = {}
    for name, value in objects.items():
        payload = pickle.dumps(value)
        # Pickling drops some private fields by design, so describe the loaded object.
        cases[name] = payload, type(value).__name__, describe_value(pickle.loads(payload))
    file_name = f"cases-format-{FORMAT_VERSION}-v{sm.__version__}-{SKLEARN_TAG}.xz"
    with (PICKLE_DIRECTORY / file_name).open("xb") as file:
        file.write(lzma.compress(pickle.dumps(cases)))


if __name__ == "__main__":
    store_cases()
