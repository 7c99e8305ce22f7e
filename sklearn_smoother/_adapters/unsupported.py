"""Error messages for model classes that have no adapter."""

from collections.abc import Callable, Iterator
from typing import NoReturn

from sklearn import ensemble, multiclass, multioutput
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.linear_model import RANSACRegressor
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.semi_supervised import SelfTrainingClassifier

from .base import get_package_name, raise_unsupported

_CLASS_INDICES_HINT = "with np.searchsorted(model.classes_, y) as y_train"
_MULTICLASS_REMEDY = "Fit the base estimator directly: trees support multiclass targets."

# (classes, cause, remedy). {inner} is replaced by an expression for a supported, fitted submodel.
_UNSUPPORTED_MODELS: list[tuple[type | tuple[type, ...], str, str]] = [
    (
        CalibratedClassifierCV,
        "calibration maps the probabilities nonlinearly",
        "Pass {inner}, with its training rows: all rows with ensemble=False, the rows used "
        "before calibration with a FrozenEstimator, and otherwise the first training fold.",
    ),
    (
        ensemble.StackingRegressor,
        "final_estimator_ is fitted on the members' predictions",
        "Pass a member, such as {inner}.",
    ),
    (
        ensemble.StackingClassifier,
        "final_estimator_ is fitted on the members' predictions",
        f"Pass a member, such as {{inner}}, {_CLASS_INDICES_HINT}.",
    ),
    (
        ensemble.VotingClassifier,
        "voting classifiers are not supported",
        f"Pass a member, such as {{inner}}, {_CLASS_INDICES_HINT}.",
    ),
    (
        multiclass.OneVsRestClassifier,
        "predict_proba normalizes the probabilities of one estimator per class",
        "Pass model.estimators_[k], with model.label_binarizer_.transform(y).toarray()[:, k] as "
        "y_train.",
    ),
    (
        (multiclass.OneVsOneClassifier, multiclass.OutputCodeClassifier),
        "estimators_ are fitted on recoded classes, and predict aggregates their votes",
        _MULTICLASS_REMEDY,
    ),
    (
        (multioutput.RegressorChain, multioutput.ClassifierChain),
        "each estimator in the chain uses the predictions of the preceding ones as features",
        "Pass the first estimator, {inner}, with y[:, model.order_[0]] as y_train, or fit a "
        "MultiOutputRegressor or MultiOutputClassifier.",
    ),
    (
        RFE,
        "estimator_ is fitted on a subset of the features",
        "Pass {inner}, with model.transform(X) for the training rows and the queries.",
    ),
    (
        (TunedThresholdClassifierCV, FixedThresholdClassifier),
        "predict applies a custom decision threshold",
        "Pass {inner}, which predicts the same probabilities, with its training rows.",
    ),
    (
        SelfTrainingClassifier,
        "estimator_ is fitted on pseudo-labels",
        "Pass {inner}, with model.transduction_ as y_train, and only the rows where "
        "model.labeled_iter_ >= 0.",
    ),
    (
        RANSACRegressor,
        "estimator_ is fitted on the inlier rows only",
        "Pass {inner}, with the rows and labels where model.inlier_mask_ is true.",
    ),
    (
        ensemble.AdaBoostRegressor,
        "predict returns a weighted median of the members' predictions",
        "Use gradient boosting.",
    ),
    (
        ensemble.AdaBoostClassifier,
        "predict returns a weighted vote of the members, not a weighted average of labels",
        "Use gradient boosting, with class weights if the classes are imbalanced.",
    ),
]


def _iter_nested_models(model: object) -> Iterator[tuple[str, object]]:
    """Yield (expression, value) for public attributes and members, fitted attributes first."""
    attributes = getattr(model, "__dict__", {})
    for name in sorted(attributes, key=lambda name: not name.endswith("_")):
        value = attributes[name]
        if name == "calibrated_classifiers_":
            yield f"model.{name}[0].estimator", value[0].estimator
        # Third-party ensembles may fit their members on samples that the user cannot reproduce.
        elif name == "estimators_" and get_package_name(type(model)) == "sklearn":
            yield from ((f"model.{name}[{index}]", member) for index, member in enumerate(value))
        elif not name.startswith("_"):
            yield f"model.{name}", value


def raise_unsupported_class(model: object, is_supported: Callable[[object], bool]) -> NoReturn:
    """Raise UnsupportedModelError for a `model` that has no adapter.

    The remedy recommends the first nested model for which `is_supported` returns True.
    """
    inner_expression = next(
        (
            expression
            for expression, nested_model in _iter_nested_models(model)
            if is_supported(nested_model)
        ),
        None,
    )
    general_remedy = (
        "Use a decision tree, a forest, bagged trees, gradient boosting or KNeighborsRegressor, "
        "alone or as the last step of a Pipeline."
    )
    for model_classes, cause, remedy in _UNSUPPORTED_MODELS:
        if isinstance(model, model_classes):
            is_applicable = inner_expression is not None or "{inner}" not in remedy
            raise_unsupported(
                model,
                cause,
                remedy.format(inner=inner_expression) if is_applicable else general_remedy,
            )
    if inner_expression is not None:
        general_remedy += f" Or pass {inner_expression}, with its training data."
    raise_unsupported(model, "the estimator class is not supported", general_remedy)
