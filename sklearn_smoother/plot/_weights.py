"""Plot one row of the smoother matrix against features of the training rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_consistent_length

from .._native.layout import Float64Array
from .._smoother import Smoother, get_smoother_state
from .._smoother.block_functions import compute_matrix
from .._smoother.evaluation import ConcatenateReducer, map_blocks
from .._utils.dataframes import count_rows
from .._utils.errors import make_row_count_error
from .._utils.formatting import NEGATIVE_COLOR, NEUTRAL_COLOR, POSITIVE_COLOR
from .._utils.types import MatrixLike
from ._arguments import resolve_smoother, select_query
from ._drawing import format_literal_text, get_or_create_axes
from ._features import extract_feature, map_values_to_axis

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colorbar import Colorbar

_MAX_MARKER_AREA = 220


class SmootherWeightsDisplay:
    """The weights of the training rows for one query, plotted against one or two features.

    With one feature, the weights are on the y-axis. With two features, a marker's area encodes the
    absolute weight and its color encodes the signed weight. Rows with zero weight are gray dots.
    Missing values have a separate tick, and the rows of a category are jittered around its tick.
    Create the display with :meth:`from_estimator`.

    Parameters
    ----------
    weights : array-like of shape (n,)
        The query's row of the smoother matrix.
    feature_values : sequence of one or two arrays of shape (n,)
        Each feature's training values.
    query_values : sequence
        Each feature's value in the query.
    feature_names : sequence of str
        Each feature's name.
    categories : sequence, optional
        For each feature, its ordered categories, or None to infer the axis from its values.
    query_label : optional
        The query's name in the title.

    Attributes
    ----------
    scatter_ : matplotlib PathCollection
        The rows with nonzero weight, in increasing order of absolute weight.
    query_ : matplotlib Line2D
        The marker of the query.
    colorbar_ : matplotlib Colorbar or None
        The color bar of the weights. None if there is one feature.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that contain the plot.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, datasets
    >>> from sklearn_smoother.plot import SmootherWeightsDisplay
    >>> X, y = datasets.make_marsadd(100, random_state=0)
    >>> forest = SmootherForestRegressor(20, random_state=0).fit(X, y)
    >>> display = SmootherWeightsDisplay.from_estimator(forest, [[0.5] * 5], features=[0, 1])
    >>> round(float(display.weights.sum()), 9)
    1.0
    """

    def __init__(
        self,
        weights: ArrayLike,
        feature_values: Sequence[ArrayLike],
        query_values: Sequence[object],
        feature_names: Sequence[str],
        *,
        categories: Sequence[Sequence[object] | None] | None = None,
        query_label: object = None,
    ) -> None:
        _check_feature_count(feature_values)
        check_consistent_length(weights, *feature_values)
        self.weights = np.asarray(weights, dtype=np.float64)
        self.feature_values, self.query_values = feature_values, query_values
        self.feature_names, self.query_label = feature_names, query_label
        self.categories = [None] * len(feature_values) if categories is None else categories

    @classmethod
    def from_estimator(
        cls,
        estimator: object,
        X: MatrixLike,
        features: int | str | Sequence[int | str],
        *,
        query: int = 0,
        class_label: object = None,
        output: int | None = None,
        X_train: MatrixLike | None = None,
        y_train: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Compute the weights of one row of ``X``, and draw them.

        Parameters
        ----------
        estimator : fitted model or Smoother
            Any supported model.
        X : array-like, sparse matrix or DataFrame
            The queries.
        features : int, str, or a sequence of one or two
            Column names or indices. For a Pipeline, they refer to the untransformed input.
        query : int, default=0
            The index in ``X`` of the row to draw.
        class_label, output : optional
            The class or output whose weights are drawn, if each has a separate matrix; by default
            the class with the highest predicted probability.
        X_train, y_train, sample_weight : optional
            As for :class:`~sklearn_smoother.Smoother`. A Pipeline does not store its untransformed
            input, so it requires ``X_train``. If ``estimator`` is a Smoother, these are ignored,
            except that ``X_train`` is used if the Smoother stores no untransformed rows.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        SmootherWeightsDisplay

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother.plot import SmootherWeightsDisplay
        >>> model = KNeighborsRegressor(2).fit([[0], [1], [9]], [0.0, 1.0, 2.0])
        >>> SmootherWeightsDisplay.from_estimator(model, [[0.4]], 0).weights
        array([0.5, 0.5, 0. ])
        """
        selected_features = np.atleast_1d(np.array(features, dtype=object)).tolist()
        _check_feature_count(selected_features)
        row, query_label = select_query(X, query)
        smoother = resolve_smoother(estimator, X_train, y_train, sample_weight)
        X_stored = get_smoother_state(smoother).get_training_rows()
        X_features = X_train if X_stored is None else X_stored
        if X_features is None:
            raise ValueError(
                "X_train is None, but the plot requires the untransformed training rows, which a "
                "Pipeline does not store. Pass X_train=."
            )
        if count_rows(X_features) != smoother.n_train:
            raise make_row_count_error(count_rows(X_features), smoother.n_train)
        weights = _compute_query_weights(smoother, row, class_label, output)
        columns = [extract_feature(X_features, row, feature) for feature in selected_features]
        feature_names, feature_values, query_values, categories = zip(*columns, strict=True)
        return cls(
            weights,
            feature_values,
            query_values,
            feature_names,
            categories=categories,
            query_label=query_label,
        ).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw the weights.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        SmootherWeightsDisplay

        Examples
        --------
        >>> from sklearn_smoother.plot import SmootherWeightsDisplay
        >>> display = SmootherWeightsDisplay([0.75, 0.25], [[20, 30]], [22], ["age"]).plot()
        >>> display.scatter_.get_offsets().tolist()
        [[30.0, 0.25], [20.0, 0.75]]
        """
        ax = get_or_create_axes(ax)
        features = zip(
            self.feature_names, self.feature_values, self.query_values, self.categories, strict=True
        )
        coordinates = [
            map_values_to_axis(axis, *feature)
            for axis, feature in zip((ax.xaxis, ax.yaxis), features, strict=False)
        ]
        order = np.argsort(np.abs(self.weights), kind="stable")
        zero_weight_rows, nonzero_weight_rows = np.split(
            order, [np.count_nonzero(self.weights == 0)]
        )
        x, y = coordinates[0], coordinates[1] if len(coordinates) == 2 else self.weights
        ax.scatter(
            x[zero_weight_rows],
            y[zero_weight_rows],
            s=5,
            color=NEUTRAL_COLOR,
            alpha=0.5,
            linewidths=0,
        )
        self.colorbar_: Colorbar | None = None
        if len(coordinates) == 2:
            self._draw_circles(
                ax,
                x[nonzero_weight_rows],
                y[nonzero_weight_rows],
                self.weights[nonzero_weight_rows],
            )
            (self.query_,) = ax.plot(x[-1], y[-1], "*", ms=13, color="gold", mec="black")
        else:
            colors = np.where(y[nonzero_weight_rows] > 0, POSITIVE_COLOR, NEGATIVE_COLOR).tolist()
            ax.vlines(
                x[nonzero_weight_rows], 0, y[nonzero_weight_rows], colors=colors, linewidth=0.8
            )
            self.scatter_ = ax.scatter(
                x[nonzero_weight_rows], y[nonzero_weight_rows], s=14, color=colors
            )
            self.query_ = ax.axvline(x[-1], color="black", linestyle=":")
            ax.set_ylabel("Weight")
        ax.legend([self.query_], ["query"], loc="upper right", fontsize="small")
        if self.query_label is not None:
            ax.set_title(f"Query {format_literal_text(self.query_label)}")
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _draw_circles(
        self, ax: Axes, x: Float64Array, y: Float64Array, weights: Float64Array
    ) -> None:
        max_absolute_weight = np.abs(weights).max(initial=0) or 1
        has_negative_weights = (weights < 0).any()
        self.scatter_ = ax.scatter(
            x,
            y,
            s=4 + _MAX_MARKER_AREA * np.abs(weights) / max_absolute_weight,
            c=weights,
            cmap="RdBu" if has_negative_weights else "Blues",
            vmin=-max_absolute_weight if has_negative_weights else 0,
            vmax=max_absolute_weight,
            edgecolors="dimgray",
            linewidths=0.4,
        )
        self.colorbar_ = ax.figure.colorbar(self.scatter_, ax=ax, label="Weight")


def _compute_query_weights(
    smoother: Smoother, row: MatrixLike, class_label: object, output: int | None
) -> Float64Array:
    """Return the smoother weights of `row`, of shape (n_train,).

    Unlike `Smoother.matrix`, this supports a transformed target, for which the weights are those of
    the inner regressor.
    """
    smoother = smoother.select(class_label=class_label, output=output)
    if not get_smoother_state(smoother).operator.has_single_matrix:
        predicted_classes = smoother.explain(row, k=1).explained_class
        smoother = smoother.select(
            class_label=None if predicted_classes is None else predicted_classes[0]
        )
    reducer = ConcatenateReducer(np.empty((0, smoother.n_train)))
    return np.ravel(
        map_blocks(
            get_smoother_state(smoother), partial(compute_matrix, dense_output=True), row, reducer
        )
    )


def _check_feature_count(features: Sequence[object]) -> None:
    if len(features) not in (1, 2):
        raise ValueError(f"features must have length 1 or 2, got {len(features)}.")
