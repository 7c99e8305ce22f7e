"""Run scikit-learn's forest and gradient boosting tests against the drop-in estimators."""

import sys
from pathlib import Path

import pytest
from sklearn import ensemble

import sklearn_smoother as sm

DROP_INS = {
    "RandomForestRegressor": sm.SmootherForestRegressor,
    "RandomForestClassifier": sm.SmootherForestClassifier,
    "GradientBoostingRegressor": sm.SmootherGradientBoostingRegressor,
    "GradientBoostingClassifier": sm.SmootherGradientBoostingClassifier,
}
TEST_FILES = ("test_forest.py", "test_gradient_boosting.py")
# These tests match an error message that contains the name of the parent class.
CLASS_NAME_TESTS = (
    "test_unfitted_feature_importances[RandomForestClassifier]",
    "test_unfitted_feature_importances[RandomForestRegressor]",
    "test_raise_if_init_has_no_predict_proba",
)


class ExpectedFailures:
    def pytest_collection_modifyitems(self, items):
        for item in items:
            if item.name in CLASS_NAME_TESTS:
                item.add_marker(pytest.mark.xfail(reason="matches the class name", strict=True))


def main():
    for name, drop_in in DROP_INS.items():
        setattr(ensemble, name, drop_in)
    test_directory = Path(ensemble.__file__).parent / "tests"
    paths = [str(test_directory / name) for name in TEST_FILES]
    return pytest.main(
        ["-q", "-p", "no:cacheprovider", *paths, *sys.argv[1:]], [ExpectedFailures()]
    )


if __name__ == "__main__":
    sys.exit(main())
