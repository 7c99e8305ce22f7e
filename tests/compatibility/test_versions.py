"""Tests of error messages that depend on the version of a model's library."""

import json
import re
from importlib import import_module

import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import GradientBoostingRegressor, VotingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_smoother import Smoother, TrainingDataMismatchError, UnsupportedModelError
from sklearn_smoother._adapters.versions import SUPPORTED_LIBRARIES, parse_version

from booster_assertions import CLASS_LABELS, X, y

NOTICE = "sklearn_smoother is only tested up to"
OBJECTIVE_PARAMETERS = {
    "reg:quantileerror": {"quantile_alpha": 0.3},
    "multi:softprob": {"num_class": 3},
    "multi:softmax": {"num_class": 3},
    "multiclass": {"num_class": 3},
    "multiclassova": {"num_class": 3},
}


def make_model(package, objective=None):
    library = pytest.importorskip(package)
    if package == "sklearn":
        return GradientBoostingRegressor(n_estimators=3)
    if package == "catboost":
        suffix = {"Huber": ":delta=1", "Tweedie": ":variance_power=1.5"}.get(objective, "")
        options = {"iterations": 3, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
        return library.CatBoost(options | {"loss_function": (objective or "RMSE") + suffix})
    options = {"n_estimators": 3, "n_jobs": 1, **OBJECTIVE_PARAMETERS.get(objective, {})}
    if package == "xgboost":
        return library.XGBRegressor(objective=objective or "reg:squarederror", **options)
    return library.LGBMRegressor(objective=objective, verbose=-1, **options)


def get_mismatch_message(model):
    with pytest.raises(TrainingDataMismatchError) as error_info:
        Smoother(model, X, y[::-1])
    assert error_info.type is TrainingDataMismatchError
    return str(error_info.value)


def set_version(monkeypatch, package, minor_offset, suffix=".0"):
    """Patch `package.__version__` to `minor_offset` minor versions after the newest tested one."""
    major, minor = parse_version(SUPPORTED_LIBRARIES[package].max_tested_version)
    version = f"{major}.{minor + minor_offset}{suffix}"
    monkeypatch.setattr(import_module(package), "__version__", version)
    return version


@pytest.mark.parametrize("package", SUPPORTED_LIBRARIES)
@pytest.mark.parametrize(
    ("minor_offset", "suffix"), [(1, ".0-dev"), (1, ".dev0"), (1, ".0rc1"), (10, ".0"), (90, ".2")]
)
def test_mismatch_message_starts_with_untested_version_notice(
    monkeypatch, package, minor_offset, suffix
):
    model = make_model(package).fit(X, y)
    set_version(monkeypatch, package, 0, ".99")
    original_message = get_mismatch_message(model)
    assert NOTICE not in original_message
    version = set_version(monkeypatch, package, minor_offset, suffix)
    message = get_mismatch_message(model)
    assert message.startswith(
        f"{SUPPORTED_LIBRARIES[package].name} {version} is installed, but {NOTICE}"
    )
    assert message.endswith(original_message)
    assert Smoother(model, X, y).n_train == len(y)


@pytest.mark.parametrize("package", ["sklearn", "xgboost"])
def test_nested_models_give_one_notice(monkeypatch, package):
    pipeline = make_pipeline(StandardScaler(), make_model(package))
    model = TransformedTargetRegressor(VotingRegressor([("member", pipeline)])).fit(X, y)
    version = set_version(monkeypatch, package, 1)
    message = get_mismatch_message(model)
    assert message.startswith(f"{SUPPORTED_LIBRARIES[package].name} {version}")
    assert message.count(NOTICE) == 1


@pytest.mark.parametrize("package", ["xgboost", "lightgbm"])
@pytest.mark.parametrize(("arguments", "name"), [((), "X_train="), ((X,), "y_train=")])
def test_missing_argument_has_no_notice(monkeypatch, package, arguments, name):
    model = make_pipeline(StandardScaler(), make_model(package)).fit(X, y)
    set_version(monkeypatch, package, 1)
    with pytest.raises(TrainingDataMismatchError, match=name) as error_info:
        Smoother(model, *arguments)
    assert NOTICE not in str(error_info.value)
    assert "If " not in str(error_info.value)


def test_mismatch_names_xgboost_version_that_wrote_model():
    model = make_model("xgboost").fit(X, y)
    config = json.loads(model.get_booster().save_config()) | {"version": [30, 1, 0]}
    model.get_booster().set_attr(sklearn_smoother_config=json.dumps(config))
    assert get_mismatch_message(model).startswith("XGBoost 30.1.0 wrote this model")


@pytest.mark.parametrize("package", SUPPORTED_LIBRARIES)
def test_minimum_version_is_enforced(monkeypatch, package):
    model, min_version = (
        make_model(package).fit(X, y),
        SUPPORTED_LIBRARIES[package].min_supported_version,
    )
    monkeypatch.setattr(import_module(package), "__version__", min_version)
    assert Smoother(model, X, y).n_train == len(y)
    monkeypatch.setattr(import_module(package), "__version__", "1.2.7")
    with pytest.raises(UnsupportedModelError, match=f"1.2.7 is installed.* {min_version}"):
        Smoother(model, X, y)


@pytest.mark.parametrize(
    ("package", "unsupported_objective"),
    [("xgboost", "reg:squaredlogerror"), ("lightgbm", "xentlambda"), ("catboost", "LogCosh")],
)
def test_every_suggested_objective_is_supported(package, unsupported_objective):
    model = make_model(package, unsupported_objective).fit(X, y > 4)
    with pytest.raises(UnsupportedModelError) as error_info:
        Smoother(model, X, y > 4)
    objectives = re.search(r"Refit with one of (.*)\.$", str(error_info.value))[1].split(", ")
    assert len(objectives) >= 10
    for objective in objectives:
        labels = 1 * (y > 4) if re.search("log|binary|entropy", objective, re.IGNORECASE) else y
        labels = CLASS_LABELS if objective.lower().startswith("multi") else labels
        model = make_model(package, objective).fit(X, labels)
        assert Smoother(model, X, labels).n_train == len(y)
