"""Plot the training rows or groups with the lowest and highest influence as a bar chart."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_scalar

from .._smoother.explain.influence_result import (
    Influence,
    describe_influence_values,
    select_lowest_influence,
)
from .._utils.formatting import (
    NEGATIVE_COLOR,
    POSITIVE_COLOR,
    format_cells,
    format_count,
    format_numbers,
)
from .._utils.types import MatrixLike
from ._arguments import resolve_smoother
from ._drawing import LABEL_WIDTH, annotate_right_margin, format_bar_labels, prepare_bar_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class InfluenceDisplay:
    """A bar chart of the training rows or groups that most increase or reduce the validation loss.

    The value of a group is the sum of the values of its rows.
    Create the display with :meth:`from_estimator` or :meth:`from_influence`.

    Parameters
    ----------
    influence : Influence
        The result of :meth:`~sklearn_smoother.Smoother.influence`, or of its ``by_group`` method.
    k : int, default=10
        The number of bars to draw from each end of the ranking.

    Attributes
    ----------
    indices_ : ndarray of shape (n_bars,)
        The index in ``influence.values`` of each bar, from top to bottom.
    bars_ : matplotlib BarContainer
        The bars, in increasing order of influence: the largest increase in loss is first.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that contain the plot.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, datasets
    >>> from sklearn_smoother.plot import InfluenceDisplay
    >>> X, y = datasets.make_marsadd(400, random_state=0)
    >>> y[17] *= 100
    >>> forest = SmootherForestRegressor(30, random_state=0).fit(X[:200], y[:200])
    >>> int(InfluenceDisplay.from_estimator(forest, X[200:], y[200:]).indices_[0])
    17
    """

    def __init__(self, influence: Influence, k: int = 10) -> None:
        if not isinstance(influence, Influence):
            raise TypeError(
                "influence must be an Influence from Smoother.influence, got "
                f"{type(influence).__name__}. For a model, use InfluenceDisplay.from_estimator."
            )
        self.influence = influence
        self.k = int(check_scalar(k, "k", Integral, min_val=1))

    @classmethod
    def from_influence(cls, influence: Influence, *, k: int = 10, ax: Axes | None = None) -> Self:
        """Draw precomputed influence values.

        Parameters
        ----------
        influence : Influence
            The influence of training rows or of groups.
        k : int, default=10
            The number of bars to draw from each end of the ranking.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        InfluenceDisplay

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> from sklearn_smoother.plot import InfluenceDisplay
        >>> smoother = Smoother(KNeighborsRegressor(2).fit([[0], [1]], [1.0, 9.0]))
        >>> by_source = smoother.influence([[0.5]], [1.0]).by_group(["survey", "web"])
        >>> InfluenceDisplay.from_influence(by_source).bars_.datavalues
        array([-15.2,  16. ])
        """
        return cls(influence, k).plot(ax)

    @classmethod
    def from_estimator(
        cls,
        estimator: object,
        X: MatrixLike,
        y: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        k: int = 10,
        X_train: MatrixLike | None = None,
        y_train: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Estimate and draw the influence of the training rows on the loss on ``(X, y)``.

        Parameters
        ----------
        estimator : fitted model or Smoother
            Any supported model.
        X, y : array-like
            Validation rows and their labels. To weight them, use :meth:`from_influence`.
        groups : array-like of shape (n,), optional
            Each training row's group, to draw groups instead of rows.
        k : int, default=10
            The number of bars to draw from each end of the ranking.
        X_train, y_train, sample_weight : optional
            As for :class:`~sklearn_smoother.Smoother`. Ignored if ``estimator`` is a Smoother.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        InfluenceDisplay

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother.plot import InfluenceDisplay
        >>> model = KNeighborsRegressor(2).fit([[0], [1]], [1.0, 9.0])
        >>> display = InfluenceDisplay.from_estimator(model, [[0.5]], [1.0], groups=["old", "new"])
        >>> display.ax_.get_yticklabels()[0].get_text()
        'new (1 row)'
        """
        influence = resolve_smoother(estimator, X_train, y_train, sample_weight).influence(X, y)
        return cls(influence if groups is None else influence.by_group(groups), k).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw the bars.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        InfluenceDisplay
            This display.

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> from sklearn_smoother.plot import InfluenceDisplay
        >>> smoother = Smoother(KNeighborsRegressor(3).fit([[0], [1], [2]], [1.0, 9.0, 2.0]))
        >>> InfluenceDisplay(smoother.influence([[1]], [1.0]), k=1).plot().indices_
        array([1, 0])
        """
        influence, k = self.influence, self.k
        order = select_lowest_influence(influence, len(influence))
        n_hidden = max(0, len(order) - 2 * k)
        self.indices_ = displayed_indices = np.delete(order, slice(k, k + n_hidden))
        y_coordinates = np.arange(len(displayed_indices))
        # Reserve one y coordinate for the tick label that reports the `n_hidden` omitted rows.
        y_coordinates[k:] += n_hidden > 0
        values = influence.values[displayed_indices]
        ax = prepare_bar_axes(ax, int(y_coordinates[-1]) + 1)
        self.bars_ = ax.barh(
            y_coordinates, values, color=np.where(values < 0, NEGATIVE_COLOR, POSITIVE_COLOR)
        )
        ax.axvline(0, color="black", linewidth=1)
        annotate_right_margin(ax, y_coordinates, format_numbers(values, 3, "+"))
        y_label, details = "Training row", [""] * len(displayed_indices)
        if influence.group_sizes is not None:
            group_sizes = influence.group_sizes[displayed_indices]
            y_label, details = "Group", [format_count(size, "row", "rows") for size in group_sizes]
        elif influence.labels is not None:
            y_label = "Training row (label)"
            details = format_cells(influence.labels[displayed_indices], LABEL_WIDTH)
        tick_labels = format_bar_labels(influence.row_labels[displayed_indices], details)
        if n_hidden:
            tick_labels.insert(k, f"... {n_hidden:,} more")
        ax.set_yticks(range(len(tick_labels)), tick_labels, fontsize="small")
        ax.set_ylim(len(tick_labels) - 0.4, -0.6)
        ax.set(xlabel=f"{describe_influence_values(influence)}\n← harmful    helpful →")
        ax.set_ylabel(y_label)
        self.ax_, self.figure_ = ax, ax.figure
        return self
