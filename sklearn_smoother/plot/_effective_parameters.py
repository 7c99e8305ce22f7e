"""Plot effective parameters against the ensemble size or a hyperparameter."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length
from sklearn.utils.validation import check_is_fitted

from .._native.layout import Float64Array
from .._utils.dataframes import compute_if_lazy
from .._utils.errors import UnsupportedModelError
from .._utils.formatting import format_names
from .._utils.types import MatrixLike
from ._arguments import resolve_smoother
from ._drawing import format_literal_text, get_or_create_axes, set_categorical_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_SCORE_NAME = "neg_effective_parameters"
_UNSET_LABEL = "(not set)"
# The number of distinct colors in matplotlib's default color cycle.
_MAX_CURVES = 10
_MAX_MARKERS = 30


def _format_parameter_value(value: object) -> str:
    """Return a string key for `value`, which may be unhashable. The keys of 1 and 1.0 differ."""
    return f"{value:.6}" if isinstance(value, float) else str(value)


def _is_numeric_scale(values: Sequence[object]) -> bool:
    # Mixed integers and floats are categorical: max_features=1 means 1 feature, 1.0 means all.
    is_numeric = all(isinstance(item, Real) and not isinstance(item, bool) for item in values)
    integral_flags = {isinstance(value, Integral) for value in values}
    return (
        is_numeric
        and len(integral_flags) == 1
        and bool(np.isfinite(np.array(values, dtype=float)).all())
    )


def _resolve_parameter_name(name: str, parameter_names: Sequence[str]) -> str:
    matches = (
        [name]
        if name in parameter_names
        else [
            candidate_name
            for candidate_name in parameter_names
            if candidate_name.endswith(f"__{name}")
        ]
    )
    if len(matches) != 1:
        raise ValueError(f"param_name must be one of {list(parameter_names)}, got {name!r}.")
    return matches[0]


def _strip_pipeline_prefix(name: str, parameter_names: Sequence[str]) -> str:
    """Return `name` without its pipeline prefix, unless the result would be ambiguous."""
    unprefixed_name = name.rpartition("__")[2]
    return (
        unprefixed_name
        if sum(other_name.rpartition("__")[2] == unprefixed_name for other_name in parameter_names)
        == 1
        else name
    )


class EffectiveParametersDisplay:
    """Effective parameters on training and test rows, against ensemble size or a parameter.

    Create it with :meth:`from_estimator` or :meth:`from_search`.

    Parameters
    ----------
    values : sequence
        The x value of each point. Unless the values are all integers or all floats, they are
        spaced evenly in input order.
    train, test : array-like of shape (n_points,), optional
        The effective parameters. NaN values are not drawn.
    train_std, test_std : array-like of shape (n_points,), optional
        The half-lengths of the error bars.
    groups : sequence of str, optional
        The name of each point's curve. With more than 10 curves, the points are not connected.
    name : str, default=""
        The label of the x-axis.

    Attributes
    ----------
    train_lines_, test_lines_ : list of matplotlib Line2D
        One line per group; empty if ``train`` or ``test``, respectively, is None.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that contain the plot.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, datasets
    >>> from sklearn_smoother.plot import EffectiveParametersDisplay
    >>> X, y = datasets.make_marsadd(200, random_state=0)
    >>> forest = SmootherForestRegressor(20, random_state=0).fit(X[:100], y[:100])
    >>> display = EffectiveParametersDisplay.from_estimator(forest, X[100:])
    >>> bool(display.test[-1] < display.train[-1])
    True
    """

    def __init__(
        self,
        values: Sequence[object],
        *,
        train: ArrayLike | None = None,
        test: ArrayLike | None = None,
        train_std: ArrayLike | None = None,
        test_std: ArrayLike | None = None,
        groups: Sequence[str] | None = None,
        name: str = "",
    ) -> None:
        if train is None and test is None:
            raise ValueError("train and test are both None. Pass train=, test= or both.")
        check_consistent_length(values, train, test, train_std, test_std, groups)
        self.values, self.groups, self.name = list(values), groups, name
        self.train, self.test, self.train_std, self.test_std = (
            None if array is None else np.asarray(array, dtype=np.float64)
            for array in (train, test, train_std, test_std)
        )

    @classmethod
    def from_estimator(
        cls,
        estimator: object,
        X: MatrixLike | None = None,
        *,
        X_train: MatrixLike | None = None,
        y_train: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the effective parameters after 1, 2, ... trees or boosting rounds.

        For a model without stages, such as nearest neighbors, each curve has one point.

        Parameters
        ----------
        estimator : fitted model or Smoother
            Any supported model.
        X : array-like, sparse matrix or DataFrame, optional
            The test rows. If None, only the training curve is drawn.
        X_train, y_train, sample_weight : optional
            As for :class:`~sklearn_smoother.Smoother`. Ignored if ``estimator`` is a Smoother.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        EffectiveParametersDisplay

        Examples
        --------
        >>> from sklearn_smoother import MedianForestRegressor
        >>> from sklearn_smoother.plot import EffectiveParametersDisplay
        >>> forest = MedianForestRegressor(3).fit([[0], [1]], [3.0, 5.0])
        >>> EffectiveParametersDisplay.from_estimator(forest).train
        array([2., 2., 2.])
        """
        smoother = resolve_smoother(estimator, X_train, y_train, sample_weight)
        query_sets = [None] if X is None else [None, X]
        values: Sequence[object] = []
        with suppress(UnsupportedModelError):
            curves = [
                compute_if_lazy(smoother.staged_effective_parameters(X_query))
                for X_query in query_sets
            ]
            values, name = range(1, len(curves[0]) + 1), "Trees or boosting rounds"
        if not values:
            curves = [
                np.ravel(compute_if_lazy(smoother.effective_parameters(X_query)))
                for X_query in query_sets
            ]
            values, name = ["whole model"], ""
        test = None if X is None else curves[1]
        return cls(values, train=curves[0], test=test, name=name).plot(ax)

    @classmethod
    def from_search(
        cls, search: object, param_name: str | None = None, *, ax: Axes | None = None
    ) -> Self:
        """Draw the mean and standard deviation over folds of a search's effective parameters.

        Parameters
        ----------
        search : fitted OutOfBagSearch, GridSearchCV or RandomizedSearchCV
            ``GridSearchCV`` and ``RandomizedSearchCV`` require ``scoring=smoother_scores``, and
            also ``return_train_score=True`` for the training curves.
        param_name : str, optional
            The parameter on the x-axis, with or without its pipeline prefix; by default the
            parameter with the most distinct values. Each combination of the other parameters is
            drawn as a separate curve.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        EffectiveParametersDisplay

        Examples
        --------
        >>> from sklearn.model_selection import GridSearchCV
        >>> from sklearn_smoother import SmootherForestRegressor, datasets, smoother_scores
        >>> from sklearn_smoother.plot import EffectiveParametersDisplay
        >>> search = GridSearchCV(
        ...     SmootherForestRegressor(5), {"max_depth": [2, None]}, scoring=smoother_scores,
        ...     refit=False,
        ... ).fit(*datasets.make_marsadd(100, random_state=0))
        >>> EffectiveParametersDisplay.from_search(search).values
        [2, None]
        """
        check_is_fitted(search)
        results = getattr(search, "cv_results_", {})
        if f"mean_test_{_SCORE_NAME}" not in results:
            raise ValueError(
                "search must be fitted with scoring=smoother_scores, but this "
                f"{type(search).__name__} has no cv_results_['mean_test_{_SCORE_NAME}']. For a "
                "single model, use from_estimator."
            )
        candidates = results["params"]
        parameter_names = sorted({name for candidate in candidates for name in candidate})
        if not parameter_names:
            raise ValueError(
                "search must have at least 1 parameter for the x-axis, but every candidate in "
                "cv_results_['params'] is empty. Use from_estimator."
            )
        parameter_values = {
            name: [candidate_params.get(name, _UNSET_LABEL) for candidate_params in candidates]
            for name in parameter_names
        }
        distinct_counts = {
            name: len(set(map(_format_parameter_value, parameter_values[name])))
            for name in parameter_names
        }
        x_parameter = _resolve_parameter_name(
            param_name or max(parameter_names, key=distinct_counts.__getitem__), parameter_names
        )
        groups = [
            ", ".join(
                f"{_strip_pipeline_prefix(name, parameter_names)}="
                f"{_format_parameter_value(candidate[name])}"
                for name in sorted(candidate)
                if name != x_parameter and distinct_counts[name] > 1
            )
            for candidate in candidates
        ]
        train_scores = results.get(f"mean_train_{_SCORE_NAME}")
        return cls(
            parameter_values[x_parameter],
            train=None if train_scores is None else -train_scores,
            test=-results[f"mean_test_{_SCORE_NAME}"],
            train_std=results.get(f"std_train_{_SCORE_NAME}"),
            test_std=results[f"std_test_{_SCORE_NAME}"],
            groups=groups,
            name=_strip_pipeline_prefix(x_parameter, parameter_names),
        ).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw the training and test curves.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        EffectiveParametersDisplay

        Examples
        --------
        >>> from sklearn_smoother.plot import EffectiveParametersDisplay
        >>> display = EffectiveParametersDisplay([1, 2], test=[50, 30], name="Trees").plot()
        >>> display.test_lines_[0].get_ydata()
        array([50., 30.])
        """
        ax = get_or_create_axes(ax)
        x = self._compute_x_coordinates(ax)
        groups = np.array([""] * len(x) if self.groups is None else self.groups)
        connect_points = len(set(groups)) <= _MAX_CURVES
        if not connect_points:
            groups = np.full(len(x), "")
        self.train_lines_: list[Line2D] = []
        self.test_lines_: list[Line2D] = []
        series = [
            ("test", self.test, self.test_std, self.test_lines_, "-", "o"),
            ("train", self.train, self.train_std, self.train_lines_, "--", "s"),
        ]
        unique_groups = dict.fromkeys(groups)
        for group, name in zip(unique_groups, format_names(unique_groups, 80), strict=True):
            point_indices = np.flatnonzero(groups == group)
            point_indices = point_indices[np.argsort(x[point_indices], kind="stable")]
            color = None
            for split_name, means, stds, lines, linestyle, marker in series:
                if means is None:
                    continue
                (line,) = ax.plot(
                    x[point_indices],
                    means[point_indices],
                    color=color,
                    linestyle=linestyle if connect_points else "none",
                    marker=marker
                    if not connect_points or len(point_indices) <= _MAX_MARKERS
                    else "",
                    markersize=4,
                    label=f"{split_name}, {format_literal_text(name, 40, max_lines=2)}"
                    if group
                    else split_name,
                )
                lines.append(line)
                if stds is not None:
                    low, high = (means - stds)[point_indices], (means + stds)[point_indices]
                    ax.vlines(x[point_indices], low, high, color=line.get_color(), linewidth=1)
                # With named groups, color encodes the group and line style encodes train or test.
                color = line.get_color() if group else None
        ax.set(
            xlabel=format_literal_text(self.name, 40, max_lines=2), ylabel="Effective parameters"
        )
        ax.update_datalim([(x[0], 0)])
        ax.autoscale(axis="y")
        ax.set_ylim(bottom=0, auto=None)
        if len(set(groups)) > 2:
            ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
        else:
            ax.legend(fontsize="small")
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _compute_x_coordinates(self, ax: Axes) -> Float64Array:
        if not _is_numeric_scale(self.values):
            formatted_values = list(map(_format_parameter_value, self.values))
            tick_labels = list(dict.fromkeys(formatted_values))
            set_categorical_ticks(ax.xaxis, tick_labels)
            return np.array(list(map(tick_labels.index, formatted_values)), dtype=np.float64)
        x = np.array(self.values, dtype=np.float64)
        # Use a log scale for geometric grids, but not for evenly spaced values such as tree counts.
        if 0 < 100 * x.min() <= x.max() and np.median(x) < x.max() / 4:
            ax.set_xscale("log")
        elif isinstance(self.values[0], Integral) and ax.get_xscale() == "linear":
            ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        return x
