"""The `Influence` result class and its text and HTML formatting."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..._native.layout import Array, Float64Array, Int64Array
from ..._utils.alignment import check_row_order
from ..._utils.formatting import (
    MAX_HTML_FEATURES,
    DisplayTable,
    TableRow,
    format_cells,
    format_count,
    format_names,
    format_numbers,
)
from ..._utils.training_data import FORMAT_VERSION, check_format_version
from .arguments import RowOrigins, validate_groups
from .feature_rows import (
    FeatureRows,
    append_feature_columns,
    extract_feature_columns,
    make_frame,
    require_training_rows,
)

if TYPE_CHECKING:
    import pandas as pd

_MAX_PRINTED_ROWS = 10


@dataclass(frozen=True, repr=False, eq=False)
class Influence:
    """Effect of each training row on the validation loss, returned by :meth:`Smoother.influence`.

    The text representation lists the rows with the lowest values, and the HTML representation adds
    their features. A pickle omits the features, because they are the entire training set.

    Attributes
    ----------
    values : ndarray of shape (n,)
        Estimated increase in the mean loss if each row were removed, in training row order. A
        negative value indicates a harmful row; the lower bound is minus the mean loss. After
        :meth:`by_group`, the sum of the values in each group.
    row_labels : ndarray of shape (n,)
        Index labels of ``X_train``, or of ``y_train`` if ``X_train`` has no index, or integer row
        indices if neither has one. After :meth:`by_group`, the group names.
    labels : ndarray of shape (n,) or None
        Values of ``y_train``. None after :meth:`by_group`, and for multiple outputs.
    group_sizes : ndarray of shape (n,) or None
        After :meth:`by_group`, the number of training rows in each group.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsRegressor
    >>> from sklearn_smoother import Smoother
    >>> X, y = [[0], [1], [8], [9]], [1.0, 9.0, 5.0, 5.0]
    >>> smoother = Smoother(KNeighborsRegressor(2).fit(X, y), X, y)
    >>> smoother.influence([[0.5], [8.5]], [1.0, 5.0])
    Change in the validation loss if dropped: 1 of 4 training rows would lower it
      training row  label  influence
      1                 9       -7.6
      2                 5         +0
      3                 5         +0
      0                 1         +8
    """

    values: Float64Array
    row_labels: Array
    labels: Array | None = None
    group_sizes: Int64Array | None = None
    _training_rows: FeatureRows | None = None
    _origins: RowOrigins | None = None
    # The pandas index that `groups` is checked against. Format 2 pickles lack this field.
    _input_labels: Array | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_training_rows": None, "format": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, int]) -> None:
        check_format_version(state.pop("format"))
        vars(self).update(state)

    def by_group(self, groups: ArrayLike) -> "Influence":
        """Sum the values over groups of training rows, such as batches or regions.

        Use the sums to rank the groups. Each term assumes that only one row is removed, so a sum
        does not estimate the change in loss from removing the whole group.

        Parameters
        ----------
        groups : array-like of shape (n,)
            Group of each row, in training row order. Missing values form one group. If a Pipeline
            contains a resampler, pass one value per row of ``X_train``; rows that the resampler
            generated form the group ``"synthetic"``.

        Returns
        -------
        Influence
            One sum per group, with the sorted group names as ``row_labels``.

        Examples
        --------
        >>> from sklearn_smoother import SmootherForestRegressor, datasets
        >>> X, y = datasets.make_marsadd(600, random_state=0)
        >>> batch = ["a", "b", "c", "d"] * 100
        >>> y[:400][2::4] += 5
        >>> forest = SmootherForestRegressor(random_state=0).fit(X[:400], y[:400])
        >>> batches = forest.smoother_.influence(X[400:], y[400:]).by_group(batch)
        >>> batches.row_labels[batches.values.argmin()]
        'c'
        """
        check_row_order(self._input_labels, "X_train", groups=groups)
        group_encoding = validate_groups(groups, len(self), self._origins)
        group_sizes = group_encoding.sum_by_group(self.group_sizes).astype(np.int64)
        return Influence(
            group_encoding.sum_by_group(self.values),
            group_encoding.names,
            group_sizes=group_sizes,
            _input_labels=group_encoding.names,
        )

    def to_frame(self, features: bool = False) -> "pd.DataFrame":
        """Return a DataFrame with one row per training row or group, by ascending influence.

        Parameters
        ----------
        features : bool, default=False
            Whether to add the feature columns of the training rows. A feature whose name collides
            with another column gets the suffix ``_feature``.

        Returns
        -------
        DataFrame of n rows
            With the columns ``train_index``, ``row_label``, ``label`` and ``influence``; for
            groups, ``row_label``, ``group_size`` and ``influence``, the sum of the rows' values.

        Examples
        --------
        >>> from sklearn.neighbors import KNeighborsRegressor
        >>> from sklearn_smoother import Smoother
        >>> X, y = [[0], [1], [8]], [1.0, 9.0, 5.0]
        >>> smoother = Smoother(KNeighborsRegressor(2).fit(X, y), X, y)
        >>> smoother.influence([[0.5]], [1.0]).to_frame(features=True).head(1)
           train_index  row_label  label  influence  x0
        0            1          1    9.0      -15.2   1
        """
        sort_order = select_lowest_influence(self, len(self))
        is_grouped = self.group_sizes is not None
        columns = {
            "train_index": None if is_grouped else np.arange(len(self)),
            "row_label": self.row_labels,
            "label": self.labels,
            "group_size": self.group_sizes,
            "influence": self.values,
        }
        sorted_columns = {
            name: values[sort_order] for name, values in columns.items() if values is not None
        }
        frame = make_frame(sorted_columns)
        if not features:
            return frame
        training_rows = require_training_rows(self._training_rows, is_grouped)
        return append_feature_columns(
            frame, extract_feature_columns(training_rows.select_rows(sort_order), None)
        )

    def __repr__(self) -> str:
        return self._build_table(select_lowest_influence(self, _MAX_PRINTED_ROWS)).to_text()

    def _repr_html_(self) -> str:
        table = self._build_table(row_indices := select_lowest_influence(self, _MAX_PRINTED_ROWS))
        if self._training_rows is not None:
            features = extract_feature_columns(self._training_rows.select_rows(row_indices), None)[
                :MAX_HTML_FEATURES
            ]
            table.feature_names = format_names(feature.name for feature in features)
            columns = [format_cells(feature.training_values) for feature in features]
            for table_row, texts in zip(table.rows, zip(*columns, strict=True), strict=True):
                table_row.feature_cells = texts
        return table.to_html()

    def _build_table(self, row_indices: Array) -> DisplayTable:
        columns = {} if self.labels is None else {"label": format_cells(self.labels[row_indices])}
        item_name = "training row"
        if self.group_sizes is not None:
            item_name = "group"
            columns["rows"] = [f"{group_size:,}" for group_size in self.group_sizes[row_indices]]
        values, names = self.values[row_indices], format_names(self.row_labels[row_indices])
        columns["influence" if self.group_sizes is None else "summed influence"] = format_numbers(
            values, 3, "+"
        )
        table_rows = [
            TableRow(name, dict(zip(columns, texts, strict=True)), bar_value=bar_value)
            for name, bar_value, *texts in zip(names, values, *columns.values(), strict=True)
        ]
        title = (
            f"{describe_influence_values(self)}: {np.count_nonzero(self.values < 0):,} of "
            f"{format_count(len(self), item_name, item_name + 's')} "
            f"{'would lower it' if self.group_sizes is None else 'below 0 (harmful)'}"
        )
        n_omitted = len(self) - len(row_indices)
        footnote = f"... and {n_omitted:,} more; see to_frame()" if n_omitted else ""
        return DisplayTable(title, [item_name, *columns], table_rows, footnote)


def describe_influence_values(influence: Influence) -> str:
    if influence.group_sizes is None:
        return "Change in the validation loss if dropped"
    return "Sum of the rows' influence values"


def select_lowest_influence(influence: Influence, n_rows: int) -> Array:
    return np.argsort(influence.values, kind="stable")[:n_rows]
