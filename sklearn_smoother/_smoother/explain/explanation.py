"""The `Explanation` result class and its text and HTML formatting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..._native.layout import Array, Float64Array, Int64Array
from ..._utils.dataframes import insert_missing
from ..._utils.formatting import (
    MAX_HTML_FEATURES,
    DisplayTable,
    TableRow,
    format_cells,
    format_count,
    format_names,
    format_numbers,
    format_single_line,
)
from ..._utils.training_data import FORMAT_VERSION, check_format_version
from .feature_rows import (
    FeatureRows,
    append_feature_columns,
    concatenate_feature_rows,
    extract_feature_columns,
    make_frame,
    require_training_rows,
)

if TYPE_CHECKING:
    import pandas as pd

_MAX_PRINTED_QUERIES = 3
# Maximum number of training rows per query in the HTML representation.
_MAX_HTML_ROWS = 100


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Contributions of training rows to predictions, returned by :meth:`Smoother.explain`.

    ``baseline + contributions.sum(axis=1) + remainder == prediction``. For a classifier, a label
    is encoded as 1 for the explained class and as 0 for any other. Indexing an Explanation selects
    queries. The HTML representation shows the features of each query and of its top-k training
    rows. A pickle contains the features of only those queries and rows.

    Attributes
    ----------
    indices : ndarray of shape (n_queries, k)
        Indices of the top-k training rows, or of the top-k groups in the sorted group names.
        Padded with -1 if fewer than k have a nonzero weight for the query.
    weights : ndarray of shape (n_queries, k)
        Smoother weights of the top-k rows or groups, padded with 0.
    contributions : ndarray of shape (n_queries, k)
        ``weight * (label - baseline)``. With a nonlinear target transform, this is computed in
        transformed units and scaled to the original units by one factor per query.
    baseline : ndarray of shape (n_queries,)
        Mean training label, weighted by the ``sample_weight`` passed to ``fit``.
    remainder : ndarray of shape (n_queries,)
        Total contribution of the training rows outside the top k. If the weights do not sum to 1,
        as when boosting is initialized with zero, it includes ``(weight_sum - 1) * baseline``.
    prediction : ndarray of shape (n_queries,)
        The prediction, or the probability of the explained class.
    labels : ndarray of shape (n_queries, k)
        Values of ``y`` for the top-k rows, padded with NaN or None. For a group, the mean label
        weighted by the query's smoother weights, or NaN if the weights are signed or the target
        transform is nonlinear.
    row_labels : ndarray of shape (n_queries, k)
        Group names, or the index labels of ``X_train`` (or of ``y`` if ``X_train`` has no index),
        padded with a missing value. Equal to ``indices`` if neither has an index.
    query_labels : ndarray of shape (n_queries,)
        Index labels of ``X``, or integer row indices if ``X`` has no index.
    explained_class : ndarray of shape (n_queries,) or None
        For a classifier, the class whose probability is explained.
    listed_share : ndarray of shape (n_queries,)
        Fraction of the total absolute weight in the top-k rows or groups.
    remainder_names : tuple of n_parts str
        Names of the parts of the remainder. Rows are partitioned by class, or by whether the label
        is above the baseline. Groups are partitioned by the sign of their contribution.
    remainder_counts, remainder_weights, remainder_contributions : ndarray
        Number of rows or groups, total weight and total contribution of each part of the
        remainder, of shape (n_queries, n_parts).
    if_dropped : ndarray of shape (n_queries, k) or None
        With ``rank_by="influence"``, the estimated change in the prediction after a refit without
        each row. The changed prediction is in [0, 1] for a probability, and nonnegative under a
        log link. None with ``groups``: the sum of the per-row estimates ranks the groups, but is a
        poor estimate of the change after a refit without a whole group.
    group_sizes : ndarray of shape (n_queries, k) or None
        With ``groups``, the number of training rows in each group.
    n_averaged : int or None
        With ``average``, the number of queries whose mean prediction is explained.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from sklearn_smoother import Smoother
    >>> X, y = [[0], [1], [8], [9]], [1, 2, 10, 11]
    >>> stump = DecisionTreeRegressor(max_depth=1).fit(X, y)
    >>> Smoother(stump, X, y).explain([[7]], k=1)
    Query 0: prediction 10.5
      training row                label  weight  contribution
      baseline                                              6
      2                              10     0.5            +2
      remainder                             0.5          +2.5
        1 row with higher labels            0.5          +2.5
      The listed rows hold 50% of the absolute weight.
    """

    indices: Int64Array
    weights: Float64Array
    contributions: Float64Array
    baseline: Float64Array
    remainder: Float64Array
    prediction: Float64Array
    labels: Array
    row_labels: Array
    query_labels: Array
    # Format 1 pickles lack the fields after `explained_class`, which then take their defaults.
    explained_class: Array | None = None
    listed_share: Float64Array | None = None
    remainder_names: tuple[str, ...] = ()
    remainder_counts: Int64Array | None = None
    remainder_weights: Float64Array | None = None
    remainder_contributions: Float64Array | None = None
    if_dropped: Float64Array | None = None
    group_sizes: Int64Array | None = None
    n_averaged: int | None = None
    _training_rows: FeatureRows | None = None
    _query_rows: FeatureRows | None = None

    def __len__(self) -> int:
        return len(self.prediction)

    def __getitem__(self, queries: int | slice | Sequence[int] | Array) -> "Explanation":
        query_indices = np.atleast_1d(np.arange(len(self))[queries])
        query_rows = self._query_rows
        selected_rows = (
            FeatureRows(query_rows.select_rows(query_indices))
            if query_rows is not None and len(query_indices)
            else None
        )
        arrays = {name: getattr(self, name)[query_indices] for name in _get_array_field_names(self)}
        return replace(self, **arrays, _query_rows=selected_rows)

    def __getstate__(self) -> dict[str, object]:
        top_k_rows = self._training_rows and self._training_rows.restrict_to_rows(self.indices)
        query_rows = self._query_rows
        return {
            **vars(self),
            "_training_rows": top_k_rows and top_k_rows.make_compact_copy(query_rows),
            "_query_rows": query_rows and query_rows.make_compact_copy(top_k_rows),
            "format": FORMAT_VERSION,
        }

    def __setstate__(self, state: dict[str, int]) -> None:
        check_format_version(state.pop("format", 1))
        vars(self).update(state)

    def to_frame(self, features: bool = False) -> "pd.DataFrame":
        """Return a DataFrame with one row per query and top-k training row, without padding.

        Parameters
        ----------
        features : bool, default=False
            Whether to add the feature columns, and a row at rank 0 for each query. A feature whose
            name collides with another column gets the suffix ``_feature``.

        Returns
        -------
        DataFrame
            With the columns ``query``, ``rank``, ``train_index``, ``row_label``, ``label``,
            ``weight``, ``contribution``, ``baseline``, ``remainder`` and ``prediction``, and
            ``explained_class``, ``if_dropped`` and ``group_size`` where applicable.

        Examples
        --------
        >>> import pandas as pd
        >>> from sklearn_smoother import SmootherForestRegressor
        >>> houses = pd.DataFrame({"area": [50, 120]}, index=["flat", "villa"])
        >>> forest = SmootherForestRegressor(bootstrap=False).fit(houses, [3.0, 5.0])
        >>> why = forest.smoother_.explain(pd.DataFrame({"area": [110]}))
        >>> why.to_frame(features=True)[["rank", "label", "weight", "area"]]
           rank  label  weight  area
        0     0    NaN     NaN   110
        1     1    5.0     1.0   120
        """
        includes_queries = features and self.n_averaged is None
        row_mask = np.c_[np.full(len(self), includes_queries), self.indices >= 0]
        query_indices, ranks = row_mask.nonzero()

        def gather_top_k_values(values: Array) -> Array:
            return insert_missing(values[query_indices, ranks - 1], ranks == 0)

        train_indices = np.where(ranks == 0, -1, self.indices[query_indices, ranks - 1])
        columns = {
            "query": self.query_labels[query_indices],
            "rank": ranks,
            "train_index": train_indices,
            "row_label": gather_top_k_values(self.row_labels),
            "label": gather_top_k_values(self.labels),
            "weight": gather_top_k_values(self.weights),
            "contribution": gather_top_k_values(self.contributions),
            "baseline": self.baseline[query_indices],
            "remainder": self.remainder[query_indices],
            "prediction": self.prediction[query_indices],
        }
        if self.explained_class is not None:
            columns["explained_class"] = self.explained_class[query_indices]
        for name, values in [("if_dropped", self.if_dropped), ("group_size", self.group_sizes)]:
            if values is not None:
                columns[name] = gather_top_k_values(values)
        frame = make_frame(columns)
        if not features:
            return frame
        training_rows = require_training_rows(self._training_rows, self.group_sizes is not None)
        if includes_queries and self._query_rows is None:
            raise ValueError(
                "features=True requires the query features, but this Explanation did not store "
                "them because X was too large or could not be copied. Call explain with fewer "
                "rows, as an array or a DataFrame."
            )
        query_table = None if self._query_rows is None else self._query_rows.table
        feature_columns = extract_feature_columns(
            training_rows.select_rows(train_indices[ranks > 0]), query_table
        )
        return append_feature_columns(frame, feature_columns, ranks == 0)

    def __repr__(self) -> str:
        table_texts = [
            _build_table(query_explanation).to_text()
            for query_explanation in self._select_printed_queries()
        ]
        return "\n\n".join([*table_texts, *self._format_truncation_notice()])

    def _repr_html_(self) -> str:
        printed_explanations = self._select_printed_queries()
        tables = (
            _add_feature_columns(
                query_explanation, _build_table(query_explanation, _MAX_HTML_ROWS)
            ).to_html()
            for query_explanation in printed_explanations
        )
        return "".join([*tables, *(f"<p>{text}</p>" for text in self._format_truncation_notice())])

    def _select_printed_queries(self) -> list["Explanation"]:
        names = enumerate(format_names(self.query_labels[:_MAX_PRINTED_QUERIES]))
        return [
            replace(self[query_index], query_labels=np.array([name])) for query_index, name in names
        ]

    def _format_truncation_notice(self) -> list[str]:
        n_omitted = len(self) - _MAX_PRINTED_QUERIES
        return [f"... and {n_omitted:,} more; see to_frame()"] if n_omitted > 0 else []


def _get_array_field_names(explanation: Explanation) -> list[str]:
    return [name for name, value in vars(explanation).items() if isinstance(value, np.ndarray)]


def concatenate_explanations(
    explanations: Sequence[Explanation], training_rows: FeatureRows | None
) -> Explanation:
    arrays = {
        name: [getattr(explanation, name) for explanation in explanations]
        for name in _get_array_field_names(explanations[0])
    }
    concatenated_arrays: dict[str, Any] = {
        name: np.concatenate(field_arrays) for name, field_arrays in arrays.items()
    }
    query_rows = concatenate_feature_rows([explanation._query_rows for explanation in explanations])
    return replace(
        explanations[0], **concatenated_arrays, _training_rows=training_rows, _query_rows=query_rows
    )


# The helpers below take an Explanation of a single query, and are used for tables and plots.


class RemainderPart(NamedTuple):
    name: str
    weight: float
    contribution: float


def get_remainder_parts(explanation: Explanation) -> list[RemainderPart]:
    """Return the nonempty parts of the remainder, whose contributions sum to `remainder`."""
    counts = explanation.remainder_counts
    weights = explanation.remainder_weights
    contributions = explanation.remainder_contributions
    if counts is None or weights is None or contributions is None:
        return []
    nouns = ("row", "rows") if explanation.group_sizes is None else ("group", "groups")
    parts = [
        RemainderPart(f"{format_count(count, *nouns)} {name}", *values)
        for name, count, *values in zip(
            format_names(explanation.remainder_names),
            counts[0],
            weights[0],
            contributions[0],
            strict=True,
        )
        if count
    ]
    if abs(weight_deficit := 1 - explanation.weights.sum() - weights.sum()) > 1e-9:
        parts.append(
            RemainderPart(
                "the model's fixed start",
                weight_deficit,
                explanation.remainder[0] - contributions.sum(),
            )
        )
    return parts


def get_waterfall_steps(explanation: Explanation) -> Float64Array:
    """Return the top-k contributions, followed by the remainder."""
    steps = np.append(explanation.contributions[explanation.indices >= 0], explanation.remainder)
    # Zero out rounding error, such as the remainder when the top k include every training row.
    steps[
        np.abs(steps) < 1e-13 * max(abs(explanation.baseline[0]), abs(explanation.prediction[0]))
    ] = 0
    return steps


def format_title(explanation: Explanation, max_width: int = 40) -> str:
    if explanation.n_averaged is None:
        return f"Query {format_single_line(explanation.query_labels[0], max_width)}"
    return f"Mean of {format_count(explanation.n_averaged, 'query', 'queries')}"


def _build_table(explanation: Explanation, max_rows: int | None = None) -> DisplayTable:
    valid_mask = explanation.indices >= 0
    parts = get_remainder_parts(explanation)
    steps = get_waterfall_steps(explanation)
    n_entries = len(steps) - 1
    contributions = [*steps, *(part.contribution for part in parts)]
    weights = [*explanation.weights[valid_mask], sum(part.weight for part in parts)]
    weights += [part.weight for part in parts]
    columns: dict[str, list[str]] = {}
    if explanation.group_sizes is not None:
        columns["rows"] = [f"{value:,}" for value in explanation.group_sizes[valid_mask]]
    if explanation.group_sizes is None or not np.isnan(explanation.labels[valid_mask]).all():
        columns["label" if explanation.group_sizes is None else "mean label"] = format_cells(
            explanation.labels[valid_mask]
        )
    columns["weight"] = [f"{weight:.3g}" for weight in weights[: None if parts else n_entries]]
    columns["contribution"] = [format_numbers([value], 4, "+")[0] for value in contributions]
    if explanation.if_dropped is not None:
        columns["if dropped"] = [
            format_numbers([value], 3, "+")[0] for value in explanation.if_dropped[valid_mask]
        ]
    names = [
        *format_names(explanation.row_labels[valid_mask]),
        "remainder",
        *(part.name for part in parts),
    ]
    table_rows = [
        TableRow(name, {}, bar_value=value)
        for name, value in zip(names, contributions, strict=True)
    ]
    for column_name, texts in columns.items():
        for table_row, text in zip(table_rows, texts, strict=False):
            table_row.cells[column_name] = text
    for table_row in table_rows[n_entries:]:
        table_row.kind = "total" if table_row is table_rows[n_entries] else "part"
    if max_rows is not None and n_entries > max_rows:
        table_rows[max_rows:n_entries] = [
            TableRow(f"... {n_entries - max_rows:,} more", {}, "part")
        ]
    baseline, prediction = format_numbers([explanation.baseline[0], explanation.prediction[0]], 5)
    table_rows.insert(0, TableRow("baseline", {"contribution": baseline}, "total"))
    prediction_name = "prediction"
    if explanation.explained_class is not None:
        prediction_name = (
            f"probability of class {format_single_line(explanation.explained_class[0])} is"
        )
    column_name, plural = (
        ("training row", "rows") if explanation.group_sizes is None else ("group", "groups")
    )
    footnote = ""
    if explanation.listed_share is not None:
        percentage_text = f"{100 * explanation.listed_share[0]:.3g}%"
        footnote = f"The listed {plural} hold {percentage_text} of the absolute weight."
    return DisplayTable(
        f"{format_title(explanation)}: {prediction_name} {prediction}",
        [column_name, *columns],
        table_rows,
        footnote,
    )


def _add_feature_columns(explanation: Explanation, table: DisplayTable) -> DisplayTable:
    table_rows = [table_row for table_row in table.rows if table_row.kind == "row"]
    if explanation._training_rows is None or not table_rows:
        return table
    query_table = None if explanation._query_rows is None else explanation._query_rows.table
    features = extract_feature_columns(
        explanation._training_rows.select_rows(explanation.indices[0, : len(table_rows)]),
        query_table,
    )
    if len(features) > MAX_HTML_FEATURES:
        table.footnote += f" to_frame(features=True) has all {len(features):,} features."
    features = features[:MAX_HTML_FEATURES]
    columns = [
        format_cells([*training_values, *([None] if query_values is None else query_values)])
        for _, training_values, query_values in features
    ]
    if query_table is not None:
        table_rows.append(TableRow("query", {}, "query"))
        table.rows.insert(0, table_rows[-1])
    for table_row, texts in zip(table_rows, zip(*columns, strict=True), strict=False):
        table_row.feature_cells = texts
    table.feature_names = format_names(feature.name for feature in features)
    return table
