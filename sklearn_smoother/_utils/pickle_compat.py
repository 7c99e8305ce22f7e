"""The migration table for pickles that record the module paths of versions 0.1 to 0.3."""

import sys
from pkgutil import resolve_name
from types import ModuleType

_PACKAGE = "sklearn_smoother"
_DIAGNOSIS_CLASSES = ("Cause", "Diagnosis", "LeafMismatch", "Likelihood", "Quantity")

# {stored module: {stored name: current path}}, both relative to the package.
_MIGRATIONS: dict[str, dict[str, str]] = {
    "_calibration": {},
    "_calibration.intervals": {"Intervals": "Intervals"},
    "_diagnosis": {name: f"_utils.diagnosis.{name}" for name in _DIAGNOSIS_CLASSES},
    "_errors": {
        "TrainingDataMismatchError": "TrainingDataMismatchError",
        "UnsupportedModelError": "UnsupportedModelError",
    },
    "_explanation": {"Explanation": "Explanation"},
    "_features": {"KeptRows": "_smoother.explain.feature_rows.FeatureRows"},
    "_influence": {"Influence": "Influence"},
    "_matrix": {"get_smoother_matrix": "get_smoother_matrix"},
    "_out_of_bag_search": {"OutOfBagSearch": "OutOfBagSearch"},
    "ensemble._drop_ins": {
        "SmootherForestClassifier": "SmootherForestClassifier",
        "SmootherForestRegressor": "SmootherForestRegressor",
        "SmootherGradientBoostingRegressor": "SmootherGradientBoostingRegressor",
    },
    "model_selection": {
        "_PenalizedError": "model_selection._scorers._PenalizedErrorScorer",
        "_Scores": "model_selection._scorers._ScoreDict",
        "_SmootherScores": "model_selection._scorers._MultiMetricScorer",
    },
}


def register_pickle_migrations() -> None:
    """Register the stored module paths in `sys.modules`, where `pickle` resolves classes.

    Call this after the package's imports, because it resolves the classes that they define.
    """
    for stored_module, paths in _MIGRATIONS.items():
        module_name = f"{_PACKAGE}.{stored_module}"
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        for stored_name, path in paths.items():
            setattr(module, stored_name, resolve_name(f"{_PACKAGE}:{path}"))
