"""Tests that displays plot the values that Smoother computes and render user text literally."""

import io
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot as plt
from matplotlib.backends.backend_agg import RendererAgg
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

import sklearn_smoother as ss
from sklearn_smoother.plot import (
    EffectiveParametersDisplay,
    ExplanationDisplay,
    InfluenceDisplay,
    SmootherWeightsDisplay,
)

matplotlib.use("Agg")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, y = ss.datasets.make_marsadd(60, random_state=0)
QUERIES = ss.datasets.make_marsadd(8, random_state=1)[0]
FRAME = pd.DataFrame(X, columns=list("abcde"))
MODELS = [
    DecisionTreeRegressor(max_depth=2),
    ensemble.RandomForestRegressor(5, random_state=0),
    ensemble.GradientBoostingRegressor(n_estimators=8, learning_rate=0.5, random_state=0),
    ensemble.VotingRegressor([("a", DecisionTreeRegressor()), ("b", KNeighborsRegressor())]),
    make_pipeline(StandardScaler(), KNeighborsRegressor()),
    ss.CenteredForestRegressor(None, depth=2),
    ss.KernelForestRegressor(ss.MedianForestRegressor(5, random_state=0)),
    ss.SingularKernelRegressor(),
]


@pytest.fixture(autouse=True)
def low_resolution_figures():
    with matplotlib.rc_context({"figure.dpi": 40}):
        yield
    plt.close("all")


@pytest.fixture
def render_texts(monkeypatch):
    """Return a function that renders a display and returns its non-mathtext strings."""
    draw_text, rendered_texts = RendererAgg.draw_text, []

    def record_text(self, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        if not ismath:
            rendered_texts.append(text)
        draw_text(self, gc, x, y, text, prop, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", record_text)

    def render_texts(display):
        rendered_texts.clear()
        display.figure_.savefig(io.BytesIO(), format="raw")
        return list(rendered_texts)

    return render_texts


def make_forest():
    return ss.SmootherForestRegressor(5, random_state=0)


def fit_grid_search(grid, model=None, **options):
    model = make_forest().set_params(n_estimators=2) if model is None else model
    options = {"scoring": ss.smoother_scores, "refit": False, "cv": 2, **options}
    return GridSearchCV(model, grid, **options).fit(X, y)


def get_tick_locations(axis):
    labels = [label.get_text() for label in axis.get_ticklabels()]
    return dict(zip(labels, axis.get_ticklocs(), strict=True))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_displays_match_smoother_values(model, render_texts):
    model = clone(model).fit(X, y)
    smoother, training_data = ss.Smoother(model, X, y), {"X_train": X, "y_train": y}
    figure, axes = plt.subplots(1, 3)
    explanation_display = ExplanationDisplay.from_estimator(
        model, QUERIES, query=2, k=3, ax=axes[0], **training_data
    )
    parameters_display = EffectiveParametersDisplay.from_estimator(
        model, QUERIES, ax=axes[1], **training_data
    )
    weights_display = SmootherWeightsDisplay.from_estimator(
        smoother, QUERIES, [3, 1], query=2, ax=axes[2]
    )
    assert [
        display.ax_ for display in (explanation_display, parameters_display, weights_display)
    ] == list(axes)
    assert (
        explanation_display.figure_
        is parameters_display.figure_
        is weights_display.figure_
        is figure
    )
    assert render_texts(explanation_display).count("Query 2") == 2

    bar_starts = np.array([bar.get_x() for bar in explanation_display.bars_])
    bar_ends = bar_starts + [bar.get_width() for bar in explanation_display.bars_]
    assert_allclose([*bar_starts, model.predict(QUERIES)[2]], [y.mean(), *bar_ends])
    assert_allclose(
        parameters_display.train_lines_[0].get_ydata()[-1], smoother.effective_parameters()
    )
    assert_allclose(
        parameters_display.test_lines_[0].get_ydata()[-1], smoother.effective_parameters(QUERIES)
    )
    weights = smoother.matrix(QUERIES, dense_output=True)[2]
    actual = np.column_stack(
        [weights_display.scatter_.get_offsets(), weights_display.scatter_.get_array()]
    )
    expected = np.column_stack([X[:, [3, 1]], weights])[weights != 0]
    assert_allclose(np.unique(actual, axis=0), np.unique(expected, axis=0))
    assert_allclose(weights_display.query_.get_xydata(), QUERIES[[2]][:, [3, 1]])


def test_explanation_display_omits_padding_and_shows_remainder(render_texts):
    explanation = make_forest().fit(X, y).smoother_.explain(QUERIES, k=50, rank_by="contribution")
    display = ExplanationDisplay.from_explanation(explanation, query=-1)
    valid_mask = explanation.indices[-1] >= 0
    assert_allclose(display.bars_.datavalues, [*explanation.contributions[-1, valid_mask], 0])
    assert {"remainder", "+0", "Query 7"} <= set(render_texts(display))


def test_remainder_parts_span_remainder_bar(render_texts):
    smoother = make_forest().set_params(min_samples_leaf=9).fit(X, 14 + y / 1000).smoother_
    display = ExplanationDisplay.from_estimator(smoother, QUERIES, k=4, rank_by="influence")
    explanation, remainder_bar, (first_part, last_part) = (
        display.explanation,
        display.bars_[-1],
        display.remainder_bars_,
    )
    assert_allclose(display.remainder_bars_.datavalues, explanation.remainder_contributions[0])
    assert_allclose(
        [first_part.get_x(), last_part.get_x() + last_part.get_width()],
        [remainder_bar.get_x(), *explanation.prediction],
    )
    rendered_texts = render_texts(display)
    assert f"{explanation.remainder_counts[0, 1]} rows with higher labels" in " ".join(
        rendered_texts
    )
    assert len({text.split("(")[1].split(",")[0] for text in rendered_texts if "(14" in text}) == 4


@pytest.mark.parametrize(("k", "n_bars"), [(3, 6), (30, 60), (100, 60)])
def test_influence_display_shows_smallest_and_largest_values(k, n_bars, render_texts):
    influence = (
        make_forest().set_params(n_estimators=30).fit(X, y).smoother_.influence(QUERIES, y[:8])
    )
    display, sorted_values = (
        InfluenceDisplay.from_influence(influence, k=k),
        np.sort(influence.values),
    )
    assert_allclose(
        display.bars_.datavalues, np.r_[sorted_values[: n_bars // 2], sorted_values[-n_bars // 2 :]]
    )
    tick_labels = {
        location: name for name, location in get_tick_locations(display.ax_.yaxis).items()
    }
    for bar, row in zip(display.bars_, display.indices_, strict=True):
        assert tick_labels[round(bar.get_center()[1])].startswith(f"{row} (")
    assert ("... 54 more" in render_texts(display)) == (k == 3)


def test_explanation_display_selects_class_and_output():
    classes = np.column_stack([y > 4, y > 6]).astype(int)
    model = ss.SmootherForestClassifier(5, random_state=0).fit(X, classes)
    display = ExplanationDisplay.from_estimator(model, QUERIES, class_label=0, output=1)
    last_bar = display.bars_[-1]
    assert_allclose(
        last_bar.get_x() + last_bar.get_width(), model.predict_proba(QUERIES)[1][0, 0], atol=1e-12
    )
    assert display.ax_.get_xlabel() == "Probability of class 0"


def test_staged_curve_has_no_test_line_without_queries():
    model = make_forest().fit(X, y)
    display = EffectiveParametersDisplay.from_estimator(model)
    expected = np.column_stack([range(1, 6), model.smoother_.staged_effective_parameters()])
    assert_allclose(display.train_lines_[0].get_xydata(), expected)
    assert display.test_lines_ == []


@pytest.mark.parametrize(
    "model", [make_forest(), KNeighborsRegressor()], ids=["staged", "unstaged"]
)
def test_curve_accepts_dask_queries(model):
    smoother = ss.Smoother(clone(model).fit(X, y))
    dask_queries = pytest.importorskip("dask.array").from_array(QUERIES, chunks=(3, 5))
    display = EffectiveParametersDisplay.from_estimator(smoother, dask_queries)
    assert_allclose(display.test_lines_[0].get_ydata()[-1], smoother.effective_parameters(QUERIES))


def test_pipeline_search_plots_one_curve_per_parameter_group(render_texts):
    prefix = "smootherforestregressor__"
    grid = {prefix + "max_features": [1.0, 0.2, 0.6], prefix + "bootstrap": [True, False]}
    search = fit_grid_search(
        grid, make_pipeline(StandardScaler(), make_forest()), return_train_score=True
    )
    display = EffectiveParametersDisplay.from_search(search)
    assert {"max_features", "test, bootstrap=True", "train, bootstrap=False"} <= set(
        render_texts(display)
    )
    for split_name, lines in [("test", display.test_lines_), ("train", display.train_lines_)]:
        means = -search.cv_results_[f"mean_{split_name}_neg_effective_parameters"].reshape(2, 3)
        assert_allclose([line.get_ydata() for line in lines], means[:, [1, 2, 0]])
        assert_allclose(lines[0].get_xdata(), [0.2, 0.6, 1.0])
    display = EffectiveParametersDisplay.from_search(search, "bootstrap")
    assert list(get_tick_locations(display.ax_.xaxis)) == ["True", "False"]
    assert len(display.test_lines_) == 3
    with pytest.raises(ValueError, match="param_name must be one of"):
        EffectiveParametersDisplay.from_search(search, "depth")


@pytest.mark.parametrize(
    ("grid", "expected_labels"),
    [
        ({"max_features": ["sqrt", None, 2]}, ["sqrt", "None", "2"]),
        ({"max_features": [1, 1.0]}, ["1", "1.0"]),
        ([{"max_depth": [2, 3]}, {"min_samples_leaf": [4]}], ["2", "3", "(not set)"]),
    ],
)
def test_unordered_search_values_use_categorical_axis(grid, expected_labels):
    display = EffectiveParametersDisplay.from_search(fit_grid_search(grid))
    assert list(get_tick_locations(display.ax_.xaxis)) == expected_labels
    assert display.train_lines_ == []
    plotted_points = np.concatenate([line.get_xydata() for line in display.test_lines_])
    assert_allclose(plotted_points, list(enumerate(display.test)))


def test_many_groups_use_markers_and_geometric_values_use_log_scale():
    values = 2.0 ** np.arange(12)
    display = EffectiveParametersDisplay(values, test=values, groups=list("abcdefghijkl")).plot()
    assert [line.get_linestyle() for line in display.test_lines_] == ["None"]
    assert display.ax_.get_xscale() == "log"
    tree_counts = range(1, 201)
    assert (
        EffectiveParametersDisplay(tree_counts, test=tree_counts).plot().ax_.get_xscale()
        == "linear"
    )


@pytest.mark.parametrize(
    ("convert", "feature", "expected_label"),
    [
        (np.ndarray.tolist, 1, "Feature 1"),
        (sparse.coo_array, -4, "Feature 1"),
        (sparse.csc_matrix, [1], "Feature 1"),
        (lambda rows: pd.DataFrame(rows, columns=list("abcde")), "b", "b"),
        (lambda rows: pl.DataFrame(rows, schema=list("abcde")), 1, "b"),
    ],
)
def test_single_feature_weights_display_accepts_any_container(convert, feature, expected_label):
    model = make_forest().fit(convert(X), y)
    display = SmootherWeightsDisplay.from_estimator(model, convert(QUERIES), feature, query=3)
    assert_allclose(display.weights @ y, model.predict(convert(QUERIES))[3])
    plotted_points = dict(display.scatter_.get_offsets().tolist())
    assert plotted_points == {
        x: weight for x, weight in zip(X[:, 1], display.weights, strict=True) if weight
    }
    assert display.query_.get_xdata()[0] == QUERIES[3, 1]
    assert display.ax_.get_xlabel() == expected_label


def test_weights_display_supports_classifier_and_transformed_target():
    classes = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    model = ensemble.GradientBoostingClassifier(n_estimators=4, random_state=0).fit(X, classes)
    weights = SmootherWeightsDisplay.from_estimator(ss.Smoother(model, X, classes), X, 0).weights
    assert_allclose(weights @ (classes == model.predict(X)[0]), model.predict_proba(X)[0].max())
    model = TransformedTargetRegressor(make_forest(), func=np.log, inverse_func=np.exp).fit(
        X, y + 9
    )
    weights = SmootherWeightsDisplay.from_estimator(ss.Smoother(model, X, y + 9), X, 0).weights
    assert_allclose(np.exp(weights @ np.log(y + 9)), model.predict(X)[0])


def test_feature_names_fall_back_to_query_columns():
    model = KNeighborsRegressor().fit(FRAME, y)
    display = SmootherWeightsDisplay.from_estimator(model, FRAME, "d")
    assert_array_equal(display.feature_values[0], X[:, 3])


def test_categories_and_missing_values_have_ticks(render_texts):
    sizes = pd.Categorical(["small", "large", None] * 20, categories=["small", "large"])
    frame = pd.DataFrame({"size": sizes, "x": pd.array(X[:, 0], dtype="Float64")})
    frame.loc[::4, "x"] = pd.NA
    preprocessor = make_column_transformer((OrdinalEncoder(), ["size"]), (StandardScaler(), ["x"]))
    model = make_pipeline(preprocessor, make_forest().set_params(max_depth=1)).fit(frame, y)
    display = SmootherWeightsDisplay.from_estimator(
        ss.Smoother(model), frame[["x", "size"]], ["size", "x"], query=4, X_train=frame
    )
    assert render_texts(display).count("(missing)") == 2
    assert get_tick_locations(display.ax_.xaxis) == {"small": 0, "large": 1, "(missing)": 2}
    missing_location = get_tick_locations(display.ax_.yaxis)["(missing)"]
    assert missing_location < frame["x"].min()
    assert_allclose(display.query_.get_xydata(), [[1, missing_location]])
    plotted_points = np.concatenate(
        [collection.get_offsets() for collection in display.ax_.collections]
    )
    assert_array_equal(np.bincount(plotted_points[:, 0].round().astype(int)), [20, 20, 20])
    assert np.count_nonzero(plotted_points[:, 1] == missing_location) == 15


def test_signed_weights_use_symmetric_color_limits():
    model = ss.SmootherGradientBoostingRegressor(n_estimators=20, random_state=0).fit(X, y)
    display = SmootherWeightsDisplay.from_estimator(model, QUERIES, [0, 1])
    max_abs_weight = np.abs(display.weights).max()
    assert display.scatter_.get_array().min() < 0
    assert display.scatter_.get_clim() == (-max_abs_weight, max_abs_weight)
    assert (np.diff(display.scatter_.get_sizes()) >= 0).all()


@pytest.mark.parametrize("features", [0, [0, 1]])
def test_all_zero_weights_give_empty_scatter(features, render_texts):
    model = ss.CenteredForestRegressor(2, depth=30, aggregation="mean", random_state=0).fit(X, y)
    display = SmootherWeightsDisplay.from_estimator(model, QUERIES, features)
    assert "query" in render_texts(display)
    assert len(display.scatter_.get_offsets()) == 0


@pytest.mark.parametrize("parse_math", [True, False])
def test_user_text_is_rendered_literally(parse_math, render_texts):
    names = ["$5 to $9", r"$\oops{$", r"a\$b$", "_x", "Besançon", "two\nlines", "w" * 500 + "end"]
    expected_texts = {*names[:5], "two lines"}
    frame = pd.DataFrame({names[0]: names}, index=names)
    model = make_pipeline(OrdinalEncoder(), ss.SmootherForestClassifier(1, bootstrap=False))
    model.set_params(smootherforestclassifier__min_samples_leaf=7).fit(frame, names)
    smoother = ss.Smoother(model, frame)
    with matplotlib.rc_context({"text.parse_math": parse_math}):
        for display in [
            ExplanationDisplay.from_estimator(model, frame, X_train=frame, y_train=names),
            ExplanationDisplay.from_estimator(smoother, frame, groups=names, average=True),
            InfluenceDisplay.from_estimator(smoother, frame, names[::-1]),
            SmootherWeightsDisplay.from_estimator(model, frame, names[0], X_train=frame),
            EffectiveParametersDisplay(names, test=range(7), groups=["_$a$"] * 7).plot(),
        ]:
            # matplotlib may rebuild the ticks at any redraw.
            display.ax_.tick_params(reset=True)
            rendered_texts = render_texts(display)
            assert expected_texts <= {text.partition(" (")[0] for text in rendered_texts}
            assert any("w…w" in text and "end" in text for text in rendered_texts)
            assert display.ax_.get_position().width > 0.35
        assert "test, _$a$" in rendered_texts


def test_invalid_arguments_raise_with_remedy():
    model, pipeline = (
        make_forest().fit(FRAME, y),
        make_pipeline(StandardScaler(), make_forest()).fit(X, y),
    )
    plot_weights = SmootherWeightsDisplay.from_estimator
    for error_class, message, call in [
        (
            ValueError,
            "features must have length 1 or 2",
            lambda: plot_weights(model, FRAME, [0, 1, 2]),
        ),
        (
            ValueError,
            "column index below 5 or one of .*, got 'z'",
            lambda: plot_weights(model, FRAME, "z"),
        ),
        (ValueError, "query == 60", lambda: plot_weights(model, FRAME, 0, query=60)),
        (ValueError, "rows in memory", lambda: plot_weights(model, None, 0)),
        (ValueError, "Pass X_train=", lambda: plot_weights(pipeline, X, 0)),
        (
            ValueError,
            "9 rows, but fit received 60",
            lambda: plot_weights(ss.Smoother(pipeline), X, 0, X_train=X[:9]),
        ),
        (NotFittedError, "not fitted", lambda: plot_weights(make_forest(), X, 0)),
        (TypeError, "from_estimator", lambda: ExplanationDisplay.from_explanation(model)),
        (ValueError, "smoother_scores", lambda: EffectiveParametersDisplay.from_search(model)),
    ]:
        with pytest.raises(error_class, match=message):
            call()
    assert not plt.get_fignums()


def test_import_does_not_require_matplotlib():
    code = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "from sklearn_smoother.plot import EffectiveParametersDisplay as Display\n"
        "Display([1], test=[1]).plot()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: Plotting requires matplotlib" in result.stderr.splitlines()[-1]


def test_booster_without_trees_plots_one_point_and_proximity_raises():
    X_train, y_train = ss.datasets.make_marsadd(20, random_state=0)
    smoother = ss.Smoother(XGBRegressor(n_estimators=0).fit(X_train, y_train), X_train, y_train)
    assert EffectiveParametersDisplay.from_estimator(smoother).values == ["whole model"]
    with pytest.raises(ss.UnsupportedModelError, match="got n_trees=0"):
        smoother.proximity()
