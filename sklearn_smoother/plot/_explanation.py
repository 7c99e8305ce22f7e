"""Plot the contributions of training rows to one prediction as a waterfall chart."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from .._smoother.explain.explanation import (
    Explanation,
    format_title,
    get_remainder_parts,
    get_waterfall_steps,
)
from .._smoother.explain.top_k import RankingCriterion
from .._utils.dataframes import compute_if_lazy
from .._utils.formatting import (
    NEGATIVE_COLOR,
    NEUTRAL_COLOR,
    POSITIVE_COLOR,
    format_cells,
    format_numbers,
)
from .._utils.types import MatrixLike
from ._arguments import check_query, resolve_smoother, select_query
from ._drawing import (
    LABEL_WIDTH,
    annotate_right_margin,
    format_bar_labels,
    format_literal_text,
    prepare_bar_axes,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ExplanationDisplay:
    """A waterfall chart from the mean label to one prediction, with a bar per top-k training row.

    A final bar shows the remainder, and thinner bars below it show the remainder's components.
    Create the display with :meth:`from_estimator` or :meth:`from_explanation`.

    Parameters
    ----------
    explanation : Explanation
        The result of :meth:`~sklearn_smoother.Smoother.explain`.
    query : int, default=0
        The index of the query to draw.

    Attributes
    ----------
    explanation : Explanation
        The explanation of the selected query.
    bars_ : matplotlib BarContainer
        The contributions from top to bottom, followed by the remainder.
    remainder_bars_ : matplotlib BarContainer
        The components of the remainder.
    ax_, figure_ : matplotlib Axes and Figure
        The axes and the figure that contain the plot.

    Examples
    --------
    >>> from sklearn_smoother import SmootherForestRegressor, datasets
    >>> from sklearn_smoother.plot import ExplanationDisplay
    >>> X, y = datasets.make_marsadd(100, random_state=0)
    >>> forest = SmootherForestRegressor(20, random_state=0).fit(X, y)
    >>> display = ExplanationDisplay.from_estimator(forest, [[0.5] * 5], k=5)
    >>> len(display.bars_)
    6
    """

    def __init__(self, explanation: Explanation, query: int = 0) -> None:
        if not isinstance(explanation, Explanation):
            raise TypeError(
                "explanation must be an Explanation from Smoother.explain, got "
                f"{type(explanation).__name__}. For a model, use ExplanationDisplay.from_estimator."
            )
        self.explanation = explanation[check_query(query, len(explanation))]

    @classmethod
    def from_explanation(
        cls, explanation: Explanation, *, query: int = 0, ax: Axes | None = None
    ) -> Self:
        """Draw one query of a precomputed explanation.

        Parameters
        ----------
        explanation : Explanation
            The result of :meth:`~sklearn_smoother.Smoother.explain`.
        query : int, default=0
            The index of the query to draw.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        ExplanationDisplay

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor
        >>> from sklearn_smoother.plot import ExplanationDisplay
        >>> forest = SmootherForestRegressor(bootstrap=False).fit([[0], [1]], [3.0, 5.0])
        >>> explanation = forest.smoother_.explain([[0], [1]])
        >>> ExplanationDisplay.from_explanation(explanation, query=1).ax_.get_title()
        'Query 1'
        """
        return cls(explanation, query).plot(ax)

    @classmethod
    def from_estimator(
        cls,
        estimator: object,
        X: MatrixLike,
        *,
        query: int = 0,
        k: int = 10,
        rank_by: RankingCriterion = "weight",
        groups: ArrayLike | None = None,
        average: bool | ArrayLike | None = None,
        class_label: object = None,
        output: int | None = None,
        X_train: MatrixLike | None = None,
        y_train: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the explanation of one row of ``X``, or of the mean prediction with ``average``.

        Parameters
        ----------
        estimator : fitted model or Smoother
            Any supported model.
        X : array-like, sparse matrix or DataFrame
            The queries.
        query : int, default=0
            The index in ``X`` of the row to explain.
        k, rank_by, groups, average, class_label, output : optional
            As for :meth:`~sklearn_smoother.Smoother.explain`.
        X_train, y_train, sample_weight : optional
            As for :class:`~sklearn_smoother.Smoother`. Ignored if ``estimator`` is a Smoother.
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        ExplanationDisplay

        Examples
        --------
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from sklearn_smoother.plot import ExplanationDisplay
        >>> X, y = [[0], [1], [8], [9]], ["low", "low", "high", "high"]
        >>> tree = DecisionTreeClassifier().fit(X, y)
        >>> display = ExplanationDisplay.from_estimator(tree, [[7]], X_train=X, y_train=y)
        >>> display.ax_.get_xlabel()
        'Probability of class high'
        """
        is_mean = average is not None and average is not False
        X_query, query_label = (X, "mean") if is_mean else select_query(X, query)
        explanation = resolve_smoother(estimator, X_train, y_train, sample_weight).explain(
            X_query,
            k,
            rank_by=rank_by,
            groups=groups,
            average=average,
            class_label=class_label,
            output=output,
        )
        labeled_explanation = replace(
            compute_if_lazy(explanation), query_labels=np.fromiter([query_label], object)
        )
        return cls(labeled_explanation).plot(ax)

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw the waterfall chart.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        ExplanationDisplay

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor
        >>> from sklearn_smoother.plot import ExplanationDisplay
        >>> forest = SmootherForestRegressor(bootstrap=False).fit([[0], [1]], [3.0, 5.0])
        >>> ExplanationDisplay(forest.smoother_.explain([[1]])).plot().bars_.datavalues
        array([1., 0.])
        """
        explanation = self.explanation
        contributions, parts = get_waterfall_steps(explanation), get_remainder_parts(explanation)
        part_contributions = np.array([part.contribution for part in parts])
        endpoints = explanation.baseline[0], explanation.prediction[0]
        left_edges = endpoints[0] + contributions.cumsum() - contributions
        y_coordinates = np.arange(len(contributions) + len(parts))
        ax = prepare_bar_axes(ax, len(y_coordinates))
        colors = [
            POSITIVE_COLOR if contribution > 0 else NEGATIVE_COLOR
            for contribution in contributions[:-1]
        ] + [NEUTRAL_COLOR]
        self.bars_ = ax.barh(
            y_coordinates[: len(contributions)], contributions, left=left_edges, color=colors
        )
        self.remainder_bars_ = ax.barh(
            y_coordinates[len(contributions) :],
            part_contributions,
            height=0.45,
            left=left_edges[-1] + part_contributions.cumsum() - part_contributions,
            color=[
                POSITIVE_COLOR if part_contribution > 0 else NEGATIVE_COLOR
                for part_contribution in part_contributions
            ],
            alpha=0.45,
        )
        annotations = format_numbers([*contributions, *part_contributions], 3, "+")
        if explanation.if_dropped is not None:
            for bar_index, change in enumerate(
                format_numbers(explanation.if_dropped[explanation.indices >= 0], 3, "+")
            ):
                annotations[bar_index] += f"\nif dropped {change}"
        annotate_right_margin(ax, y_coordinates, annotations)
        reference_lines = [
            ax.axvline(value, color="black", ls=style, lw=1, label=f"{name} {text}")
            for name, value, text, style in zip(
                ["baseline", "prediction"],
                endpoints,
                format_numbers(endpoints, 4),
                ":-",
                strict=True,
            )
        ]
        part_labels = format_bar_labels(
            [part.name for part in parts], [f"{part.weight:.2g}" for part in parts], 30
        )
        ax.set_yticks(
            y_coordinates,
            [*self._format_top_k_labels(), "remainder", *part_labels],
            fontsize="small",
        )
        for label in ax.get_yticklabels()[len(contributions) :]:
            label.set(style="italic", alpha=0.7)
        # Extend the y-axis above the first bar, so that the legend does not overlap the bars.
        ax.set_ylim(len(y_coordinates) - 0.4, -1.7)
        ax.legend(
            handles=reference_lines,
            loc="upper center",
            ncols=2,
            fontsize="small",
            handlelength=1,
            columnspacing=1,
            framealpha=1,
        )
        x_label = "Prediction"
        if explanation.explained_class is not None:
            x_label = f"Probability of class {format_literal_text(explanation.explained_class[0])}"
        y_label = (
            "Training row (label, weight)" if explanation.group_sizes is None else "Group (weight)"
        )
        ax.set(
            xlabel=x_label,
            ylabel=y_label,
            title=format_literal_text(format_title(explanation, 30), 45),
        )
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _format_top_k_labels(self) -> list[str]:
        explanation = self.explanation
        is_valid = explanation.indices >= 0
        details = [f"{weight:.2g}" for weight in explanation.weights[is_valid]]
        if explanation.group_sizes is None:
            details = list(
                map(
                    "{}, {}".format,
                    format_cells(explanation.labels[is_valid], LABEL_WIDTH),
                    details,
                    strict=True,
                )
            )
        return format_bar_labels(explanation.row_labels[is_valid], details)
